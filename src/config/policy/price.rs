//! Parses a provider's `price`.

use crate::config::{Node, Result, scalar::parse_month};
use crate::domain::{Period, Price, Tier, Units};

const MAX_TIERS: usize = 32;

pub fn parse_price(node: &Node) -> Result<Price> {
    node.ensure(node.is_table(), "must be a table, like `{ amount = 0.75, per_units = 1000 }`")?;
    node.check_keys("amount tiers per_units per anchor_day")?;
    let per_units =
        node.parse_or("per_units", Units::ONE, |n| n.parse_units(Units::MAX_PER_CALL))?;
    node.get_or_empty("per_units").ensure_value(per_units > Units(0), "must be above zero")?;
    let tiers = match node.require_one_of(&["amount", "tiers"])? {
        ("amount", amount) => vec![Tier { up_to: None, amount: amount.parse_money()? }],
        (_, list) => parse_tiers(list)?,
    };
    // Tiers have no default period, because daily tiers applied monthly would give wrong costs.
    if tiers.len() > 1 {
        node.require_key("per", "\"month\"")?;
    }
    let anchor_day = node.get("anchor_day");
    let period = match node.get("per") {
        Some(per) => per.parse_period(anchor_day)?,
        None => parse_month(anchor_day)?,
    };
    let is_valid = matches!(period, Period::Day | Period::Week | Period::Month { .. });
    node.get_or_empty("per").ensure_value(is_valid, "must be \"day\", \"week\" or \"month\"")?;
    Ok(Price { per_units, period, tiers })
}

fn parse_tiers(list: &Node) -> Result<Vec<Tier>> {
    let items = list.as_items();
    list.ensure((1..=MAX_TIERS).contains(&items.len()), format!("needs 1 to {MAX_TIERS} tiers"))?;
    let mut tiers: Vec<Tier> = Vec::new();
    for node in items {
        node.check_keys("up_to amount")?;
        let start = tiers.last().and_then(|previous| previous.up_to).unwrap_or_default();
        let up_to = node.parse_optional("up_to", |n| n.parse_units(Units::MAX))?;
        if tiers.len() + 1 == items.len() {
            let problem = "is the last tier, so units above its `up_to` have no price; add a tier";
            node.ensure(up_to.is_none(), problem)?;
        } else {
            let problem = format!("needs `up_to` above {start}; list the tiers in ascending order");
            node.ensure(up_to > Some(start), problem)?;
        }
        tiers.push(Tier { up_to, amount: node.require_key("amount", "\"5.00\"")?.parse_money()? });
    }
    Ok(tiers)
}
