//! Enforces `grpc-timeout`. tonic does so only in its own `Server`, which the event loops replace.

use std::time::Duration;

use futures_util::future::BoxFuture;
use http::HeaderMap;
use tonic::Status;

/// A call that exceeds `timeout` is cancelled, or continues in the background if `must_complete`.
pub(super) async fn enforce_timeout<T: Send + 'static>(
    timeout: Option<Duration>,
    must_complete: bool,
    mut call: BoxFuture<'static, Result<T, Status>>,
) -> Result<T, Status> {
    let Some(timeout) = timeout else { return call.await };
    tokio::time::timeout(timeout, &mut call).await.unwrap_or_else(|_| {
        if must_complete {
            tokio::spawn(call);
        }
        Err(Status::deadline_exceeded(format!("the `grpc-timeout` of {timeout:?} expired")))
    })
}

/// Parses up to eight digits and a unit. Like tonic's `Server`, it ignores a malformed value.
pub(super) fn parse_timeout(headers: &HeaderMap) -> Option<Duration> {
    let (unit, digits) = headers.get("grpc-timeout")?.as_bytes().split_last()?;
    let amount = str::from_utf8(digits).ok().filter(|text| text.len() <= 8)?.parse().ok()?;
    match unit {
        b'H' => Some(Duration::from_hours(amount)),
        b'M' => Some(Duration::from_mins(amount)),
        b'S' => Some(Duration::from_secs(amount)),
        b'm' => Some(Duration::from_millis(amount)),
        b'u' => Some(Duration::from_micros(amount)),
        b'n' => Some(Duration::from_nanos(amount)),
        _ => None,
    }
}

#[cfg(test)]
mod tests {
    use tokio::{
        sync::oneshot,
        time::{Instant, sleep},
    };
    use tonic::Code;

    use super::*;

    fn parse_value(value: &str) -> Option<Duration> {
        let mut headers = HeaderMap::new();
        headers.insert("grpc-timeout", value.parse().unwrap());
        parse_timeout(&headers)
    }

    /// Runs a call of 5 s. Returns its status code, its response time, and whether it completed.
    async fn run_call(timeout: &str, must_complete: bool) -> (Code, u64, bool) {
        let (start, (sender, receiver)) = (Instant::now(), oneshot::channel());
        let call = Box::pin(async move {
            sleep(Duration::from_secs(5)).await;
            sender.send(()).unwrap();
            Ok(())
        });
        let result = enforce_timeout(parse_value(timeout), must_complete, call).await;
        let code = result.err().map_or(Code::Ok, |status| status.code());
        (code, start.elapsed().as_secs(), receiver.await.is_ok())
    }

    #[test]
    fn every_unit_is_parsed() {
        let nanos = ["2H", "2M", "2S", "2m", "2u", "2n", "0n"]
            .map(|value| parse_value(value).unwrap().as_nanos());
        assert_eq!(
            nanos,
            [7_200_000_000_000, 120_000_000_000, 2_000_000_000, 2_000_000, 2000, 2, 0]
        );
    }

    #[test]
    fn missing_or_malformed_timeout_is_ignored() {
        assert_eq!(parse_timeout(&HeaderMap::new()), None);
        for value in ["", "S", "5", "5s", "-5S", "1.5S", "123456789n"] {
            assert_eq!(parse_value(value), None, "{value}");
        }
    }

    #[tokio::test(start_paused = true)]
    async fn call_within_its_timeout_succeeds() {
        for timeout in ["", "6S", "99999999H"] {
            assert_eq!(run_call(timeout, false).await, (Code::Ok, 5, true));
        }
    }

    #[tokio::test(start_paused = true)]
    async fn expired_call_continues_only_if_it_must_complete() {
        assert_eq!(run_call("2S", false).await, (Code::DeadlineExceeded, 2, false));
        assert_eq!(run_call("2S", true).await, (Code::DeadlineExceeded, 2, true));
    }
}
