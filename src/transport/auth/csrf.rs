//! Rejects cross-site request forgery and DNS rebinding, by headers that scripts cannot set.

use std::net::IpAddr;

use http::{
    HeaderName,
    header::{HOST, ORIGIN, USER_AGENT},
    request::Parts,
};

use super::AuthError;

static SEC_FETCH_SITE: HeaderName = HeaderName::from_static("sec-fetch-site");

/// Accepts non-browser clients, same-origin pages, and navigations that the user started.
pub(super) fn check_origin(head: &Parts) -> Result<(), AuthError> {
    let is_allowed = match (head.headers.get(&SEC_FETCH_SITE), head.headers.get(ORIGIN)) {
        // `Sec-Fetch-Site` takes precedence, since it is valid behind a proxy that rewrites `Host`.
        (Some(site), _) => site == "same-origin" || site == "none",
        (None, Some(origin)) => origin
            .to_str()
            .ok()
            .and_then(|origin| origin.split_once("://"))
            .is_some_and(|(_, authority)| authority.eq_ignore_ascii_case(get_authority(head))),
        (None, None) => true,
    };
    if is_allowed { Ok(()) } else { Err(AuthError::CrossSiteRequest) }
}

/// After DNS rebinding a page is same-origin, but its requests still carry its own host name.
pub(super) fn check_host(head: &Parts, allowed_hosts: &[String]) -> Result<(), AuthError> {
    let host = strip_port(get_authority(head));
    let is_always_allowed = match host.trim_matches(['[', ']']).parse() {
        Ok(address) => !(is_loopback_alias(address) && is_browser(head)),
        Err(_) => host.is_empty() || host.eq_ignore_ascii_case("localhost"),
    };
    if is_always_allowed || allowed_hosts.iter().any(|name| name.eq_ignore_ascii_case(host)) {
        return Ok(());
    }
    Err(AuthError::HostNotAllowed(host.to_owned()))
}

/// These addresses reach a loopback listener, but browsers send no `Sec-Fetch-Site` to them.
fn is_loopback_alias(address: IpAddr) -> bool {
    address.is_unspecified() || address.to_canonical() != address
}

fn is_browser(head: &Parts) -> bool {
    head.headers.get(USER_AGENT).is_some_and(|agent| agent.as_bytes().starts_with(b"Mozilla/"))
}

fn get_authority(head: &Parts) -> &str {
    match head.headers.get(HOST) {
        Some(host) => host.to_str().unwrap_or("?"),
        None => head.uri.authority().map_or("", |authority| authority.as_str()),
    }
}

fn strip_port(authority: &str) -> &str {
    match authority.rsplit_once(':') {
        Some((host, port)) if port.bytes().all(|byte| byte.is_ascii_digit()) => host,
        _ => authority,
    }
}
