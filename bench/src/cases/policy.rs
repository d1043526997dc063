//! Builds the TOML policies that the cases use.

/// A limit that no run reaches.
pub const UNLIMITED: u32 = 1_000_000_000;

/// Defines a priced provider with a rate limit, a budget and a daily quota.
pub fn build_provider(name: &str, daily_quota: u32) -> String {
    build_unpriced_provider(name, daily_quota) + "price = { amount = '0.75', per_units = 1000 }\n"
}

fn build_unpriced_provider(name: &str, daily_quota: u32) -> String {
    format!(
        "[providers.{name}]
         limits.rate = {{ rate = 10_000_000, per = '1s', burst = 10_000_000 }}
         limits.daily = {{ quota = {daily_quota}, per = 'day' }}
         limits.spend = {{ budget = '1000000', per = 'month' }}\n"
    )
}

pub fn build_plain() -> String {
    build_provider("plain", UNLIMITED)
}

/// Defines `plain` and the providers `p0`, `p1` and so on.
pub fn build_many_providers(count: usize) -> String {
    let providers = (0..count).map(|index| build_provider(&format!("p{index}"), UNLIMITED));
    providers.chain([build_plain()]).collect()
}

/// Defines the route `spread`: `first` and `second`, with `daily_quota` each, and then `plain`.
pub fn build_route(daily_quota: u32) -> String {
    let route = "[routes.spread]\nproviders = ['first', 'second', 'plain']\n";
    let providers = ["first", "second"].map(|name| build_provider(name, daily_quota));
    providers.concat() + &build_plain() + route
}

/// Defines `plain` with price tiers and a pool, and the consumer `capped` with a budget.
pub fn build_tiered() -> String {
    build_unpriced_provider("plain", UNLIMITED)
        + "price.per_units = 1000
           price.per = 'month'
           price.tiers = [
             { up_to = 10_000, amount = '0' },
             { up_to = 100_000, amount = '5.00' },
             { amount = '4.00' },
           ]
           [pools.all]
           providers = ['plain']
           limits.total = { budget = '1000000', per = 'day' }
           [consumers.capped]
           limits.cap = { budget = '1000000', per = 'day' }\n"
}

/// Defines `plain`, and `limited` with only a rate limit.
pub fn build_rate_limited(rate: u32) -> String {
    build_plain() + &format!("[providers.limited]\nlimits.rate = {{ rate = {rate}, per = '1s' }}\n")
}

/// Defines `plain` with an additional concurrency limit.
pub fn build_concurrency_limited() -> String {
    build_plain() + "limits.in_flight = { concurrent = 100_000_000 }\n"
}
