//! The values that a configuration file yields, and the errors for an invalid one.

use std::time::Duration;

use quotakeeper::{config::*, domain::*};

use super::{parse_config, parse_provider, parse_with_provider};

fn get_digest(table: &str) -> u64 {
    parse_with_provider(table).unwrap().policy.digest
}

#[test]
fn example_parses_to_expected_values() {
    let Config { policy, store, server, .. } = parse_config(EXAMPLE, &[]).unwrap();
    assert_eq!(store, StoreSettings::Embedded);
    let cpu_count = std::thread::available_parallelism().unwrap().get();
    let expected_server = ServerSettings {
        call_log: false,
        max_call_log_size: 1 << 30,
        grpc: "127.0.0.1:50051".parse().unwrap(),
        http: "127.0.0.1:8080".parse().unwrap(),
        gateway: "127.0.0.1:8081".parse().unwrap(),
        data_dir: "etc/data".into(),
        threads: (cpu_count / 2).clamp(1, 8),
        spare_threads: cpu_count.min(8) - (cpu_count / 2).clamp(1, 8),
        id_memory: 512 << 20,
        max_log_size: 1 << 30,
        max_waiters: 20_000,
        max_connections: 10_000,
        drain_timeout: Duration::from_secs(25),
        provider_memory: 192 << 20,
        provider_disk: 8 << 30,
        tls: None,
        allow_unauthenticated: false,
        allowed_hosts: Vec::new(),
        log_format: LogFormat::Text,
    };
    assert_eq!(server, expected_server);
    assert_eq!((policy.currency.as_str(), policy.history_days), ("USD", 400));
    assert_eq!(policy.routes["geocode"].providers, [0, 1, 2]);
    assert_eq!(policy.pools["geocoding"].limits[0].max_amount, 200_000_000);
    let google = &policy.providers["google"];
    let rate = LimitKind::Rate { window: Duration::from_secs(60), burst: 50_000 };
    assert_eq!((google.limits[1].kind, google.limits[1].max_amount), (rate, 2_950_000));
    let tier = Tier { up_to: Some(Units(100_000_000)), amount: Micros(5_000_000) };
    assert_eq!(google.price.as_ref().unwrap().tiers[1], tier);
}

#[test]
fn bom_and_crlf_are_accepted() {
    let crlf_text = format!("\u{feff}{}", EXAMPLE.replace('\n', "\r\n"));
    assert_eq!(
        parse_config(&crlf_text, &[]).unwrap().policy.digest,
        parse_config(EXAMPLE, &[]).unwrap().policy.digest
    );
    assert_eq!(
        parse_config("\u{feff}store = 'embedded'\r\n\r\nx = 1", &[]).unwrap_err().line,
        Some(3)
    );
}

#[test]
fn amounts_are_exact_in_every_notation() {
    let parse_budget = |text| {
        parse_provider(&format!("limits.a = {{ budget = {text}, per = 'day' }}")).limits[0]
            .max_amount
    };
    for text in ["5", "5.00", "'5.00'", "' 5 '", "+5", "0.5e1", "5E0"] {
        assert_eq!(parse_budget(text), 5_000_000, "{text}");
    }
    assert_eq!(parse_budget("999_999_999.999_999"), 999_999_999_999_999);
    assert_eq!(parse_budget("0"), 0);
}

#[test]
fn durations_and_enum_values_accept_common_formats() {
    for text in ["90s", "90 S", "1m30s", "1.5m", "1 Minute 30 secs", "90000 milliseconds"] {
        assert_eq!(
            parse_provider(&format!("lease = '{text}'")).lease,
            Duration::from_secs(90),
            "{text}"
        );
    }
    assert_eq!(
        get_digest(
            "timezone = 'asia/tokyo'\non_outage = 'DENY'\nlimits.a = { rate = 1, per = 'Second' }\nlimits.b = { quota = 1, per = 'Daily' }"
        ),
        get_digest(
            "timezone = 'Asia/Tokyo'\non_outage = 'deny'\nlimits.a = { rate = 1, per = '1s' }\nlimits.b = { quota = 1, per = 'day' }"
        ),
    );
}

#[test]
fn errors_give_line_number_and_hint() {
    for (line, expected) in [
        ("limit.a = { quota = 1, per = 'day' }", "did you mean `limits`?"),
        ("limits.a = { qouta = 1, per = 'day' }", "did you mean `quota`?"),
        ("limits.a = { quota = 1 }", "needs `per`"),
        ("limits.a = {}", "needs one of `quota`"),
        ("limits.a = 5", "must be a limit"),
        ("limits.a = false", "no preset has a limit of that name"),
        ("limits.'a b' = { concurrent = 1 }", "ASCII letters"),
        ("limits.a = { quota = 1, rate = 1, per = 'day' }", "keep one"),
        ("limits.a = { quota = -1, per = 'day' }", "negative"),
        ("limits.a = { quota = inf, per = 'day' }", "not a number"),
        ("limits.a = { quota = '2,500', per = 'day' }", "thousands separator"),
        ("limits.a = { quota = 1e13, per = 'day' }", "larger than"),
        ("limits.a = { quota = 1, per = '24h' }", "not a calendar period"),
        ("limits.a = { quota = 1, per = 'day', anchor_day = 3 }", "only to a month"),
        ("limits.a = { quota = 1, per = 'month', anchor_day = 32 }", "from 1 to 31"),
        ("limits.a = { quota = 1, per = 'day', reserve = 2 }", "exceeds `quota`"),
        ("limits.a = { budget = 0.0000001, per = 'day' }", "6 decimal places"),
        ("limits.a = { rate = 1, per = '1s', reserve = 1 }", "does not apply"),
        ("limits.a = { rate = 1000000001, per = '1s' }", "larger than"),
        ("limits.a = { rate = 1, per = '1s', burst = 0 }", "deny every call"),
        ("limits.a = { rate = 1, per = 60 }", "a number and a unit"),
        ("limits.a = { rate = 1, per = '1M' }", "may mean months"),
        ("limits.a = { rate = 1, per = '1000001ns' }", "microseconds"),
        ("limits.a = { rolling = 1, per = '32d' }", "from 1ms to 31d"),
        ("limits.a = { concurrent = 1.5 }", "whole number"),
        ("lease = 30s", "not valid TOML"),
        ("lease =\u{a0}'1s'", "retype the line"),
        ("lease = '0s'", "from 1ms to 1d"),
        ("currency = 'EUR'", "top of the file"),
        ("timezone = 'America/Los_Angles'", "did you mean `America/Los_Angeles`?"),
        ("timezone = 'Tokyo'", "did you mean `Asia/Tokyo`?"),
        ("price = { amount = -1 }", "negative"),
        ("price = { amount = 1, per_units = 0 }", "above zero"),
        ("price.tiers = [{ up_to = 5, amount = 0 }]", "have no price"),
        ("price.tiers = [{ up_to = 5, amount = 0 }, { amount = 1 }]", "needs `per`"),
        ("price.tiers = [{ up_to = 5, amount = 0 }, { up_to = 5, amount = 0 }, {}]", "ascending"),
        ("preset = 'google-geocode'", "did you mean `google-geocoding`?"),
        ("rules = [{ status = 402, means = 'spent' }]", "how long"),
        ("rules = [{ means = 'failed' }]", "every response"),
        ("rules = [{ status = 402 }]", "no effect"),
        ("rules = [{ status = 402, wait = '1s' }]", "needs `means`"),
    ] {
        let error = parse_with_provider(line).unwrap_err().to_string();
        assert!(error.starts_with("etc/q.toml:3: ") && error.contains(expected), "{line}: {error}");
    }
}

#[test]
fn lists_reject_unknown_duplicate_and_excess_items() {
    let get_error = |text: &str| parse_with_provider(text).unwrap_err().to_string();
    assert_eq!(
        get_error("[routes.r]\nproviders = [\n'gogle']"),
        "etc/q.toml:5: `routes.r.providers[0]` is `gogle`, which is an unknown provider; did you mean `google`?"
    );
    assert!(get_error("[pools.p]\nproviders = ['google', 'google']").contains("name it once"));
    assert!(get_error("[routes.r]\nproviders = []").contains("at least one"));
    let repeat_33_times =
        |item: &str| -> String { (0..33).map(|n| item.replace('#', &n.to_string())).collect() };
    assert!(
        get_error(&repeat_33_times("limits.l# = { concurrent = 1 }\n")).contains("more than 32")
    );
    assert!(get_error(&format!("price.tiers = [{}]", repeat_33_times("{},"))).contains("1 to 32"));
    let route = format!(
        "{}[routes.r]\nproviders = [{}]",
        repeat_33_times("[providers.p#]\n"),
        repeat_33_times("'p#',")
    );
    assert!(get_error(&route).contains("more than 32"));
}

#[test]
fn exactly_one_store_is_required() {
    let url = [("QUOTAKEEPER_REDIS_URL", "redis://other")];
    let get_error = |text, env| parse_config(text, env).unwrap_err().message;
    assert!(get_error("", &[]).contains("no store"));
    assert!(get_error("store = 'embedded'\n[redis]", &[]).contains("remove one"));
    assert!(get_error("store = 'embedded'", &url).contains("QUOTAKEEPER_REDIS_URL"));
    assert!(get_error("redis.cluster = ['redis://a']", &url).contains("QUOTAKEEPER_REDIS_URL"));
    assert!(get_error("redis = { url = 'redis://a', namespace = '{x}' }", &[]).contains("ASCII"));

    let parse_topology = |text, env| match parse_config(text, env).unwrap().store {
        StoreSettings::Redis(redis) => redis.topology,
        StoreSettings::Embedded => panic!("{text} is embedded"),
    };
    let urls = vec![Secret::new("redis://a")];
    assert_eq!(
        parse_topology("redis.url = 'redis://a'", &url),
        Topology::Standalone(Secret::new(url[0].1))
    );
    assert_eq!(
        parse_topology("redis.cluster = ['redis://a']", &[]),
        Topology::Cluster(urls.clone())
    );
    assert_eq!(
        parse_topology("redis.sentinel = { urls = ['redis://a'], master = 'm' }", &[]),
        Topology::Sentinel { urls, master: "m".into(), tls: false }
    );
}

#[test]
fn variables_override_the_file_and_paths_are_relative_to_it() {
    let text = "store = 'embedded'\n[server]\nhttp = 'localhost:1'\ngrpc = '[::1]:2'\nid_memory = '1 MiB'\ntls = { cert = 'c.pem', key = '/k.pem' }";
    let env = [
        ("QUOTAKEEPER_HTTP", "127.0.0.1:3"),
        ("QUOTAKEEPER_GRPC", ""),
        ("QUOTAKEEPER_DATA_DIR", "state"),
        ("QUOTAKEEPER_LOG_FORMAT", "JSON"),
    ];
    let server = parse_config(text, &env).unwrap().server;
    assert_eq!((server.http.port(), server.grpc.port(), server.id_memory), (3, 2, 1 << 20));
    assert_eq!((server.data_dir, server.log_format), ("state".into(), LogFormat::Json));
    assert_eq!(server.tls, Some(Tls { cert: "etc/c.pem".into(), key: "/k.pem".into() }));
}

#[test]
fn non_loopback_listener_requires_tokens_or_allow_unauthenticated() {
    let env = [("QUOTAKEEPER_HTTP", "0.0.0.0:80"), ("TOKEN", "s3cret\n")];
    let parse_exposed = |rest| parse_config(&format!("store = 'embedded'\n{rest}"), &env);
    assert_eq!(parse_exposed("").unwrap_err().source_name, "QUOTAKEEPER_HTTP");
    assert!(parse_exposed("server.allow_unauthenticated = true").is_ok());
    let tokens = parse_exposed("tokens.t = { role = 'Worker', consumer = 'job', env = 'TOKEN' }")
        .unwrap()
        .tokens;
    let [Token { name, role, consumer, digest, .. }] = &tokens[..] else { panic!("{tokens:?}") };
    assert_eq!((&**name, *role, consumer.as_deref()), ("t", Role::Worker, Some("job")));
    assert_eq!(*digest, quotakeeper::config::TokenDigest::compute(b"s3cret"));
    let unset = parse_exposed("tokens.t = { role = 'admin', env = 'MY_TOKEN' }").unwrap_err();
    assert!(unset.message.contains("MY_TOKEN, which is unset"));
    let duplicates = "tokens.a = { role = 'admin', env = 'TOKEN' }\ntokens.b = { role = 'viewer', env = 'TOKEN' }";
    assert!(parse_exposed(duplicates).unwrap_err().message.contains("same secret"));
}

#[test]
fn errors_and_debug_output_omit_secrets() {
    let env = [("QUOTAKEEPER_REDIS_PASSWORD", "hunter2")];
    for (text, is_valid) in [
        ("redis.url = 'redis://:hunter2@host'\nalerts.webhook = 'https://host/hunter2'", true),
        ("redis.url = 'redis://:hunter2@host", false),
        ("redis.url = redis://:hunter2@host", false),
        ("redis.url = 'http://:hunter2@host'", false),
        ("redis.url = 'redis://:hunter2@host/x'", false),
        ("redis.password = 'hunter2'", false),
        ("store = 'redis://:hunter2@host'", false),
        ("store = 'embedded'\nalerts.webhook = 'host/hunter2'", false),
        ("store = 'embedded'\ntokens.t = { role = 'admin', env = 'hunter2' }", false),
    ] {
        let result = parse_config(text, &env);
        assert_eq!(result.is_ok(), is_valid, "{text}");
        assert!(!format!("{result:?}").contains("hunter2"), "{result:?}");
    }
}

#[test]
fn digest_depends_on_values_and_not_on_layout() {
    let (a, b) = ("limits.a = { concurrent = 1 }", "limits.b = { quota = 5, per = 'day' }");
    let build_config = |first: &str, second: &str, route: &str, pool: &str| {
        format!(
            "store = 'embedded'\n{first}\n{second}\n[routes.r]\nproviders = {route}\n[pools.p]\nproviders = {pool}"
        )
    };
    let compute_digest = |text: String| parse_config(&text, &[]).unwrap().policy.digest;
    let (x, y) = (format!("[providers.x]\n{a}\n{b}"), "[providers.y]");
    let (xy, yx) = ("['x', 'y']", "['y', 'x']");
    let base = compute_digest(build_config(&x, y, xy, xy));
    assert_eq!(
        base,
        compute_digest(build_config(y, &format!("[providers.x]\n{b}\n{a}\nlease = '2m'"), xy, yx))
    );
    assert_ne!(base, compute_digest(build_config(&x, y, yx, xy)));
    assert_ne!(base, compute_digest(build_config(&x.replace('5', "6"), y, xy, xy)));
    // Replicas of different releases compare digests, so this value must not change.
    assert_eq!(base, 13_079_872_071_825_929_646);
}

#[test]
fn unreadable_file_error_gives_the_cause() {
    let directory = tempfile::tempdir().unwrap();
    let path = directory.path().join("q.toml");
    assert!(Config::load(&path).unwrap_err().message.contains("quotakeeper init"));
    std::fs::write(&path, b"\xff\xfes\0").unwrap();
    assert!(Config::load(&path).unwrap_err().message.contains("save it as UTF-8"));
}

/// Release 0.1.0 begins Vancouver's winter days an hour later, and hashes only the zone's name.
#[test]
fn digest_covers_the_zone_rules() {
    let text = "store = 'embedded'\nproviders.v.timezone = 'America/Vancouver'";
    assert_ne!(parse_config(text, &[]).unwrap().policy.digest, 0xd9ef_3c4d_d87c_a7ba);
}
