//! Computes by how much the replicas' reservations exceed what remains of a limit.

use itertools::Itertools;

use super::protocol::LimitUsage;
use crate::domain::{Measure, Micros, Policy, Units};

/// What remains of a limit, and what each replica has reserved of it.
pub(crate) struct Reservations {
    pub remaining: i64,
    pub amounts: Vec<(String, i64)>,
}

impl Reservations {
    pub fn new(usage: &LimitUsage) -> Self {
        let amounts = usage.reservations.iter().filter(|(_, amount)| *amount > 0);
        Self { remaining: (usage.size - usage.used).max(0), amounts: amounts.cloned().collect() }
    }

    /// Returns how far the reservations of the replicas that `is_counted` selects exceed the limit.
    pub fn compute_excess(&self, is_counted: impl Fn(&String) -> bool) -> Option<i64> {
        let counted = self.amounts.iter().filter(|(id, _)| is_counted(id));
        Some(counted.map(|(_, amount)| amount).sum::<i64>() - self.remaining).filter(|n| *n > 0)
    }

    /// Returns a warning that lacks only its subject, if there is an excess.
    pub fn describe_excess(&self, measure: Measure, policy: &Policy) -> Option<String> {
        Some(format!(
            "can still be exceeded by up to {}, because these unreachable replicas keep their \
             reservations: {}",
            format_amount(self.compute_excess(|_| true)?, measure, policy),
            self.amounts.iter().map(|(id, _)| id).join(", ")
        ))
    }
}

pub(crate) fn format_amount(amount: i64, measure: Measure, policy: &Policy) -> String {
    match measure {
        Measure::Cost => format!("{} {}", Micros(amount), policy.currency),
        Measure::Calls | Measure::Units => Units(amount).to_string(),
    }
}
