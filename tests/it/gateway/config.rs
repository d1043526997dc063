//! Validation of the gateway's configuration.

use crate::support::gateway::API_KEY;

#[test]
fn configuration_errors_give_a_fix_and_omit_secrets() {
    let parse = |text: &str| {
        let env = |name: &str| (name == "KEY").then(|| API_KEY.to_owned());
        quotakeeper::config::Config::parse(
            &format!("store = 'embedded'\n{text}"),
            "q".as_ref(),
            &env,
        )
    };
    let upstream = "[providers.p]\nupstream.url = 'https://a.example'\n";
    let route = "[routes.r]\nproviders = ['p']\n";
    for (text, expected_message) in [
        ("providers.p.upstream = 'a.example'".to_owned(), "starts with https://"),
        ("providers.p.upstream = 'https://a.example/?key=hunter2'".into(), "environment"),
        ("providers.p.upstream = 'https://u:hunter2@a.example'".into(), "environment"),
        ("providers.p.cache.ttl = '1h'".into(), "add `upstream"),
        (
            format!("{upstream}upstream.key = {{ query = 'k', env = 'NO_KEY' }}"),
            "NO_KEY, which is unset",
        ),
        (format!("{upstream}upstream.key = {{ query = 'k', env = 'hunter2' }}"), "not its value"),
        (format!("{upstream}upstream.timout = '1s'"), "`timeout`"),
        (format!("{upstream}cache.round.lat = 4"), "`ttl`"),
        (format!("{upstream}cache.rules = [{{ older_than = '5d', ttl = '1h' }}]"), "`param`"),
        (format!("{upstream}cache = {{ ttl = '1h', round.lat = 0.0 }}"), "above 0"),
        (format!("{upstream}{route}requests.p = 'search'"), "must start with `/`"),
        (format!("{upstream}{route}requests.p = '/?q={{a b}}'"), "that starts no"),
        (format!("[providers.p]\n{route}requests.p = '/'"), "needs an `upstream`"),
        (format!("{upstream}[cache]\ns3.bucket = 'b'"), "needs credentials"),
    ] {
        let error = parse(&text).unwrap_err().to_string();
        assert!(error.contains(expected_message) && !error.contains("hunter2"), "{text}: {error}");
    }
    let keyed =
        parse(&format!("{upstream}upstream.key = {{ header = 'X-Key', env = 'KEY' }}")).unwrap();
    assert!(!format!("{keyed:?}").contains("s3cr3t"));
}
