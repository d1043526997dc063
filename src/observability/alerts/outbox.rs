//! The bounded queue of undelivered alerts, with exponential backoff after a failed delivery.

use std::{collections::VecDeque, time::Duration};

use chrono::{DateTime, Utc};

/// An alert that is still undelivered after this time is dropped.
pub(super) const ALERT_TTL: Duration = Duration::from_hours(24);
/// Alerts show absolute times, because they are often read long after they were sent.
pub(super) const TIME_FORMAT: &str = "%F %R UTC";
/// When the outbox is full, the oldest alert is dropped.
const CAPACITY: usize = 1000;
const MIN_BACKOFF: Duration = Duration::from_secs(1);
const MAX_BACKOFF: Duration = Duration::from_secs(60);

#[derive(Default)]
pub(super) struct Outbox {
    /// The alerts in order of arrival, each with its expiry time.
    queue: VecDeque<(Alert, DateTime<Utc>)>,
    next_attempt_time: DateTime<Utc>,
    /// The backoff after the latest attempt, or zero if that attempt succeeded.
    backoff: Duration,
}

#[derive(Clone)]
pub(super) struct Alert {
    pub text: String,
    /// `None` for an alert about this replica, which no other replica sends.
    pub deduplication: Option<DeduplicationKey>,
}

/// The fleet sends only one alert with this `key` before `expires_at`. Replicas of different
/// releases must build the same key for the same alert.
#[derive(Clone)]
pub(super) struct DeduplicationKey {
    pub key: String,
    pub expires_at: DateTime<Utc>,
}

impl Alert {
    pub fn deduplicated(text: String, key: String, expires_at: DateTime<Utc>) -> Self {
        Self { text, deduplication: Some(DeduplicationKey { key, expires_at }) }
    }

    pub fn key(&self) -> Option<&str> {
        Some(&self.deduplication.as_ref()?.key)
    }
}

impl Outbox {
    /// Appends `alert`, unless an alert with the same deduplication key is queued.
    pub fn push(&mut self, alert: Alert, now: DateTime<Utc>) {
        if alert.key().is_some() && self.queue.iter().any(|(other, _)| other.key() == alert.key()) {
            return;
        }
        self.queue.push_back((alert, now + ALERT_TTL));
        if self.queue.len() > CAPACITY {
            self.drop_oldest();
        }
    }

    pub fn drop_expired(&mut self, now: DateTime<Utc>) {
        while self.queue.front().is_some_and(|(_, expires_at)| *expires_at <= now) {
            self.drop_oldest();
        }
    }

    /// Returns the alert at `index`, unless the outbox is backing off.
    pub fn get_due(&self, index: usize, now: DateTime<Utc>) -> Option<&Alert> {
        self.queue.get(index).filter(|_| now >= self.next_attempt_time).map(|(alert, _)| alert)
    }

    pub fn remove(&mut self, index: usize) {
        self.queue.remove(index);
    }

    pub fn record_delivery(&mut self, index: usize) {
        self.backoff = Duration::ZERO;
        self.remove(index);
    }

    /// Returns the delay until the next attempt, which is at least `retry_after`.
    pub fn record_failure(&mut self, retry_after: Duration, now: DateTime<Utc>) -> Duration {
        self.backoff = (self.backoff * 2).clamp(MIN_BACKOFF, MAX_BACKOFF);
        let delay = self.backoff.max(retry_after);
        self.next_attempt_time = now + delay;
        delay
    }

    fn drop_oldest(&mut self) {
        if let Some((alert, _)) = self.queue.pop_front() {
            tracing::error!(alert = alert.text, "dropped an undelivered alert");
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const START: DateTime<Utc> = DateTime::UNIX_EPOCH;

    fn build_local_alert(text: impl ToString) -> Alert {
        Alert { text: text.to_string(), deduplication: None }
    }

    fn list_due_texts(outbox: &Outbox, now: DateTime<Utc>) -> Vec<&str> {
        (0..).map_while(|index| outbox.get_due(index, now)).map(|alert| &*alert.text).collect()
    }

    #[test]
    fn only_alerts_with_a_queued_key_are_ignored() {
        let mut outbox = Outbox::default();
        for (text, key) in [("first", "a"), ("duplicate", "a"), ("second", "b")] {
            outbox.push(Alert::deduplicated(text.to_owned(), key.to_owned(), START), START);
        }
        outbox.push(build_local_alert("local"), START);
        outbox.push(build_local_alert("local"), START);
        assert_eq!(list_due_texts(&outbox, START), ["first", "second", "local", "local"]);
    }

    #[test]
    fn full_outbox_drops_the_oldest_alert() {
        let mut outbox = Outbox::default();
        (0..=CAPACITY).for_each(|number| outbox.push(build_local_alert(number), START));
        let texts = list_due_texts(&outbox, START);
        assert_eq!((texts.len(), texts[0], texts[999]), (1000, "1", "1000"));
    }

    #[test]
    fn alert_expires_after_its_ttl() {
        let mut outbox = Outbox::default();
        outbox.push(build_local_alert("older"), START);
        outbox.push(build_local_alert("newer"), START + Duration::from_secs(1));
        outbox.drop_expired(START + ALERT_TTL);
        assert_eq!(list_due_texts(&outbox, START + ALERT_TTL), ["newer"]);
    }

    #[test]
    fn backoff_doubles_up_to_a_minute_and_resets_after_a_delivery() {
        let mut outbox = Outbox::default();
        let delays = [(); 8].map(|()| outbox.record_failure(Duration::ZERO, START).as_secs());
        assert_eq!(delays, [1, 2, 4, 8, 16, 32, 60, 60]);
        outbox.record_delivery(0);
        assert_eq!(outbox.record_failure(Duration::ZERO, START), MIN_BACKOFF);
    }

    #[test]
    fn no_alert_is_due_before_retry_after() {
        let mut outbox = Outbox::default();
        outbox.push(build_local_alert("pending"), START);
        outbox.record_failure(Duration::from_secs(120), START);
        assert!(list_due_texts(&outbox, START + Duration::from_secs(119)).is_empty());
        assert_eq!(list_due_texts(&outbox, START + Duration::from_secs(120)), ["pending"]);
    }
}
