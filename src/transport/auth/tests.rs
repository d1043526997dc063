//! Tests authentication, authorization and the CSRF checks.

use std::path::Path;

use super::*;

const TOKENS: &str = "tokens.ops = { role = 'admin', env = 'OPS' }";
const AUTHORIZED: (&str, &str) = ("authorization", "Bearer OPS-0123456789abcdef");

fn parse_config(settings: &str) -> Config {
    let text = format!("store = 'embedded'\nproviders.p = {{}}\n{settings}");
    let read_variable = |name: &str| (name == "OPS").then(|| "OPS-0123456789abcdef".to_owned());
    Config::parse(&text, Path::new("quotakeeper.toml"), &read_variable).unwrap()
}

fn build_head(headers: &[(&'static str, &str)]) -> Parts {
    let (mut head, ()) = http::Request::new(()).into_parts();
    for &(name, value) in headers {
        head.headers.insert(name, value.parse().unwrap());
    }
    head
}

fn get_principal_name(
    authenticator: &Authenticator,
    headers: &[(&'static str, &str)],
) -> Result<String, AuthError> {
    Ok(authenticator.authenticate_http(&build_head(headers))?.name.clone())
}

#[test]
fn bearer_token_must_match_exactly() {
    let authenticator = Authenticator::new(&parse_config(TOKENS));
    assert_eq!(get_principal_name(&authenticator, &[]), Err(AuthError::MissingToken));
    for (value, expected) in [
        ("Bearer OPS-0123456789abcdef", Ok("ops".to_owned())),
        ("bEARER   OPS-0123456789abcdef ", Ok("ops".to_owned())),
        ("Bearer OPS-0123456789abcde", Err(AuthError::UnknownToken)),
        ("Bearer ops-0123456789abcdef", Err(AuthError::UnknownToken)),
        ("Basic OPS-0123456789abcdef", Err(AuthError::MissingToken)),
        ("Bearer", Err(AuthError::MissingToken)),
    ] {
        let result = get_principal_name(&authenticator, &[("authorization", value)]);
        assert_eq!(result, expected, "{value}");
    }
}

#[test]
fn reload_can_enable_authentication_but_not_disable_it() {
    let authenticator = Authenticator::new(&parse_config(""));
    authenticator.reload(&parse_config(""));
    assert_eq!(get_principal_name(&authenticator, &[]).unwrap(), "anonymous");
    authenticator.reload(&parse_config(TOKENS));
    assert_eq!(get_principal_name(&authenticator, &[AUTHORIZED]).unwrap(), "ops");
    authenticator.reload(&parse_config(""));
    assert_eq!(get_principal_name(&authenticator, &[]), Err(AuthError::MissingToken));
    assert_eq!(get_principal_name(&authenticator, &[AUTHORIZED]), Err(AuthError::UnknownToken));
}

#[test]
fn host_is_checked_without_tokens_or_with_allowed_hosts() {
    let with_both = format!("{TOKENS}\nserver.allowed_hosts = ['quota.example']");
    for (settings, is_allowed) in [("", false), (TOKENS, true), (&with_both, false)] {
        let authenticator = Authenticator::new(&parse_config(settings));
        let head = build_head(&[AUTHORIZED, ("host", "other.example")]);
        assert_eq!(authenticator.authenticate_http(&head).is_ok(), is_allowed, "{settings}");
        assert!(authenticator.authenticate(&head).is_ok(), "{settings}");
    }
}

#[test]
fn host_must_be_localhost_an_address_or_listed() {
    for (host, user_agent, is_allowed) in [
        ("LOCALHOST:8080", "Mozilla/5.0", true),
        ("127.0.0.1", "Mozilla/5.0", true),
        ("[::1]", "Mozilla/5.0", true),
        ("Quota.Example:443", "Mozilla/5.0", true),
        ("0.0.0.0:8080", "curl/8", true),
        ("0.0.0.0:8080", "Mozilla/5.0", false),
        ("[::ffff:127.0.0.1]:8080", "Mozilla/5.0", false),
        ("localhost.other.example", "curl/8", false),
    ] {
        let head = build_head(&[("host", host), ("user-agent", user_agent)]);
        let result = csrf::check_host(&head, &["quota.example".to_owned()]);
        assert_eq!(result.is_ok(), is_allowed, "{host} {user_agent}");
    }
}

#[test]
fn sec_fetch_site_takes_precedence_over_origin() {
    let (same_origin, other_origin) = (("origin", "http://localhost:1"), ("origin", "http://a.b"));
    for (headers, is_allowed) in [
        (&[][..], true),
        (&[same_origin], true),
        (&[other_origin], false),
        (&[("origin", "http://localhost:2")], false),
        (&[("origin", "null")], false),
        (&[("sec-fetch-site", "none")], true),
        (&[("sec-fetch-site", "same-origin"), other_origin], true),
        (&[("sec-fetch-site", "same-site"), same_origin], false),
    ] {
        let head = build_head(&[headers, &[("host", "localhost:1")]].concat());
        assert_eq!(csrf::check_origin(&head).is_ok(), is_allowed, "{headers:?}");
    }
}

#[test]
fn each_role_has_its_documented_permissions() {
    use Permission::*;
    for (role, expected) in [
        (Role::Worker, [true, true, false, false]),
        (Role::Viewer, [true, false, true, false]),
        (Role::Admin, [true; 4]),
    ] {
        let principal = Principal { name: "token".into(), role, consumer: None };
        let is_granted = |permission| principal.require_permission(permission).is_ok();
        assert_eq!([Read, Spend, ReadAll, Admin].map(is_granted), expected, "{role:?}");
    }
}

#[test]
fn bound_consumer_is_the_default_and_the_only_one_allowed() {
    let consumer = Some("nightly".to_owned());
    let principal = Principal { name: "batch".into(), role: Role::Worker, consumer };
    for mut requested in [String::new(), "nightly".to_owned()] {
        principal.bind_consumer(&mut requested).unwrap();
        assert_eq!(requested, "nightly");
    }
    assert_eq!(
        principal.bind_consumer(&mut "analyst".to_owned()),
        Err(AuthError::ConsumerMismatch { token: "batch".into(), consumer: "nightly".into() })
    );
}
