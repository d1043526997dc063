//! Shows a run's progress on standard error: a bar on a terminal, and otherwise periodic lines.

use std::{
    cell::Cell,
    time::{Duration, Instant},
};

use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};

use super::{stats::FetchStats, stop_reason::StopReason};
use crate::cli::{format::format_money, output::print_stderr};

const BAR_TEMPLATE: &str = "{bar:24} {human_pos}/{human_len}, {eta} left{wide_msg}";
const REDRAW_INTERVAL: Duration = Duration::from_millis(250);
const LOG_INTERVAL: Duration = Duration::from_secs(30);

pub(crate) struct Progress<'a> {
    bar: ProgressBar,
    currency: &'a str,
    last_log_time: Cell<Instant>,
    /// Concurrent requests wait for the same reset, which is reported only once.
    is_wait_reported: Cell<bool>,
}

impl<'a> Progress<'a> {
    pub fn new(stats: &FetchStats, currency: &'a str) -> Self {
        let bar = create_progress_bar(stats.requests - stats.remaining, stats.requests);
        let last_log_time = Cell::new(Instant::now());
        let progress = Self { bar, currency, last_log_time, is_wait_reported: Cell::new(false) };
        // An early warning lets the user stop a long run that has a wrong template.
        if !stats.errors.is_empty() && stats.remaining > 0 {
            progress.print_line(&format!("Some rows are invalid, such as {}", stats.errors[0]));
        }
        progress.show_stats(stats);
        progress
    }

    pub fn show_stats(&self, stats: &FetchStats) {
        let FetchStats { requests, remaining, cache_hits, failed, .. } = *stats;
        let cost = format_money(stats.cost_micros, self.currency);
        let message = format!(", cost {cost}, {cache_hits} cached, {failed} failed");
        if self.last_log_time.get().elapsed() > LOG_INTERVAL {
            self.last_log_time.set(Instant::now());
            self.is_wait_reported.set(false);
            if self.bar.is_hidden() {
                self.print_line(&format!("{}/{requests}{message}", requests - remaining));
            }
        }
        self.bar.set_position(requests - remaining);
        self.bar.set_message(message);
    }

    pub fn show_wait(&self, reason: &StopReason) {
        match reason {
            _ if self.is_wait_reported.replace(true) => {}
            StopReason::Denied(denial) => {
                let time = denial.format_retry_time().unwrap_or("when the denial ends".to_owned());
                self.print_line(&format!("{denial} Waiting to resume {time}."));
            }
            _ => self.print_line("The gateway is unreachable. Waiting to reconnect."),
        }
    }

    pub fn print_line(&self, line: &str) {
        self.bar.suspend(|| print_stderr(line));
    }
}

/// Creates a bar that is cleared from the terminal when it is dropped.
pub(crate) fn create_progress_bar(position: u64, length: u64) -> ProgressBar {
    let bar = ProgressBar::new(length)
        .with_style(ProgressStyle::with_template(BAR_TEMPLATE).expect("the template is valid"))
        .with_position(position)
        .with_finish(ProgressFinish::AndClear);
    bar.reset_eta();
    bar.enable_steady_tick(REDRAW_INTERVAL);
    bar
}
