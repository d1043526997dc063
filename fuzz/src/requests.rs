//! Targets for the parsers of HTTP requests: JSON bodies, route templates and cache keys.

use http::{HeaderMap, Method, header::CONTENT_TYPE};
use quotakeeper::{
    gateway::{cache::UpstreamRequest, template::render_templates},
    transport::http::decode::parse_json,
};
use quotakeeper_proto as pb;

use crate::{CONFIG, NOW, parse_config};

/// Each line is a request body.
pub fn fuzz_json(bytes: &[u8]) {
    for body in bytes.split(|&byte| byte == b'\n') {
        _ = parse_json::<pb::AcquireTokenRequest>(body);
        _ = parse_json::<pb::BatchRecordSpendRequest>(body);
        _ = parse_json::<pb::OverrideLimitRequest>(body);
    }
}

/// The lines are a query, a body, and a route's template in TOML. No value may add a query
/// parameter or produce invalid JSON.
pub fn fuzz_route(bytes: &[u8]) {
    let (request, template) = split_request(bytes);
    let prefix = "store = 'embedded'\nproviders.p.upstream = 'http://p.test'\n[routes.r]";
    let text = format!("{prefix}\nproviders = ['p']\nrequests.p = {template}");
    let Some(config) = parse_config(&text) else { return };
    let templates = [config.gateway.routes["r"][0].clone()];
    for rendered in render_templates(&templates, &request).unwrap_or_default() {
        assert!(!rendered.path.contains('?'));
        assert!(rendered.query.matches('&').count() <= templates[0].query.len());
        let target = format!("{}?{}", rendered.path, rendered.query);
        assert_eq!(target.parse::<http::uri::PathAndQuery>().unwrap(), *target);
        if !rendered.body.is_empty() {
            serde_json::from_slice::<&serde_json::value::RawValue>(&rendered.body).unwrap();
        }
    }
}

/// The lines are a query, a body and a path. Canonicalization must not change the key again.
pub fn fuzz_cache_key(bytes: &[u8]) {
    let (request, path) = split_request(bytes);
    let mut request = UpstreamRequest { path, ..request };
    let upstream = &CONFIG.gateway.upstreams[0];
    let policy = upstream.cache.as_ref().unwrap();
    let (digest, ttl_policy) = request.canonicalize(upstream, policy);
    ttl_policy.get_ttl(NOW);
    assert_eq!(request.clone().canonicalize(upstream, policy).0, digest, "{request:?}");
}

/// Builds a request from the first two lines, and returns it with the remaining text.
fn split_request(bytes: &[u8]) -> (UpstreamRequest, String) {
    let mut lines = bytes.splitn(3, |&byte| byte == b'\n');
    let [query, body, rest] = [(); 3].map(|()| lines.next().unwrap_or_default());
    let content_type = "application/x-www-form-urlencoded".parse().unwrap();
    let request = UpstreamRequest {
        method: Method::POST,
        path: String::new(),
        query: String::from_utf8_lossy(query).into_owned(),
        headers: HeaderMap::from_iter([(CONTENT_TYPE, content_type)]),
        body: body.to_vec().into(),
    };
    (request, String::from_utf8_lossy(rest).into_owned())
}
