//! Forwarding requests to a provider, and metering them against its limits.

use std::{fs, sync::Arc};

use futures_util::future::join_all;
use serde_json::json;

use super::NO_WAIT;
use crate::support::{
    gateway::{API_KEY, Gateway, PROVIDER_CONFIG},
    mock_provider::{MockProvider, MockResponse},
    redis::Redis,
    server_process::ServerProcess,
    wait::wait_until,
};

#[tokio::test]
async fn get_and_post_are_forwarded_with_the_key_and_recorded() {
    let provider = MockProvider::start(|request| {
        MockResponse::with_status(201, request.body.clone()).with_header("x-id", 7)
    });
    let config = PROVIDER_CONFIG.replace("URL", "URL/v2/")
        + "upstream.key = { query = 'api_key', env = 'KEY' }
           upstream.headers = { X-Version = '3' }
           [providers.h]
           upstream = { url = 'URL', key = { header = 'Authorization', prefix = 'Bearer', env = 'KEY' } }";
    let gateway = Gateway::start(&provider, &config);

    let options = [("x-quotakeeper-consumer", "nightly"), ("x-quotakeeper-units", "2.5")];
    let headers = [&options[..], &[("x-version", "1"), ("x-own", "kept")]].concat();
    let response =
        gateway.get_with_headers("/p/a%20b/?z=1+2&api_key=placeholder&a", &headers).await;
    assert_eq!((response.status, response.get_header("x-id")), (201, "7"));
    assert_eq!(
        ["provider", "cost-micros", "cache"].map(|name| response.get_quotakeeper_header(name)),
        ["p", "25000", "off"]
    );
    assert_eq!(gateway.post("/h", "text/csv", "a,ü\n").await.body, "a,ü\n");

    let [get, post] = &provider.list_requests()[..] else {
        panic!("{:?}", provider.list_requests())
    };
    assert_eq!(get.target, "/v2/a%20b/?z=1+2&a&api_key=s3cr3t%2FProvider%2BKey");
    assert_eq!((get.get_header("x-version"), get.get_header("x-own")), (Some("3"), Some("kept")));
    assert_eq!(get.get_header("host"), provider.url.strip_prefix("http://"));
    assert_eq!((post.method.as_str(), post.target.as_str()), ("POST", "/"));
    assert_eq!(post.get_header("authorization").unwrap(), format!("Bearer {API_KEY}"));
    assert_eq!(post.get_header("content-type"), Some("text/csv"));
    wait_until("the records", async || gateway.replica.get_total().await.unconfirmed_calls == 0)
        .await;
    let rows = gateway.replica.get_ledger("consumer").await.rows;
    let row = rows.iter().find(|row| row.consumer == "nightly").unwrap();
    assert_eq!((row.calls, row.units, row.cost_micros), (1, 2.5, 25000));
}

#[tokio::test]
async fn short_throttling_delays_a_request_and_other_denials_are_a_429() {
    let provider = MockProvider::echo();
    let limits = "limits.rate = { rate = 20, per = '1s' }
        limits.slots = { concurrent = 1 }
        limits.hourly = { rolling = 5, per = '1h' }
        [providers.slow]
        upstream = 'URL'
        limits.rate = { rate = 1, per = '1m' }";
    let gateway = Gateway::start(&provider, &format!("{PROVIDER_CONFIG}{limits}"));
    let responses = join_all((0..5).map(|_| gateway.get("/p/a"))).await;
    assert!(responses.iter().all(|response| response.status == 200), "{responses:?}");

    let denied = gateway.get("/p/a").await;
    assert_eq!(
        (
            denied.status,
            denied.get_quotakeeper_header("denied"),
            denied.get_quotakeeper_header("cost-micros")
        ),
        (429, "throttled", "0")
    );
    assert!(denied.get_header("retry-after").parse::<u32>().unwrap() > 120);
    assert_eq!(denied.json()["denials"][0]["limit"], "hourly");
    let too_large = gateway.get_with_headers("/p/a", &[("x-quotakeeper-units", "6")]).await;
    assert_eq!(
        (too_large.get_quotakeeper_header("denied"), too_large.get_header("retry-after")),
        ("too_large", "")
    );

    assert_eq!(gateway.get_with_headers("/slow", NO_WAIT).await.status, 200);
    assert_eq!(
        gateway.get_with_headers("/slow", NO_WAIT).await.get_quotakeeper_header("denied"),
        "throttled"
    );
    assert_eq!((provider.count_requests(), gateway.get_spend().await), (6, (6, 50_000)));
}

#[tokio::test]
async fn two_replicas_enforce_one_budget() {
    let (provider, redis) = (MockProvider::echo(), Redis::start());
    let config = format!(
        "redis = {{ url = '{}', timeout = '10s' }}\n{}limits.spend = {{ budget = '0.10', per = 'ever' }}",
        redis.url(),
        PROVIDER_CONFIG.replace("URL", &provider.url)
    );
    let replicas = [ServerProcess::start(&config), ServerProcess::start(&config)];
    crate::support::process_cluster::wait_until_synchronized(&replicas).await;
    let gateways = replicas.map(Gateway::new);
    let responses = join_all((0..60).map(|index| gateways[index % 2].get("/p/a"))).await;
    assert_eq!(
        responses
            .iter()
            .filter(|response| response.get_quotakeeper_header("denied") == "budget")
            .count(),
        50
    );
    assert_eq!((provider.count_requests(), gateways[0].get_spend().await), (10, (10, 100_000)));
}

#[tokio::test]
async fn remaining_quota_header_adjusts_the_limit() {
    let provider = MockProvider::start(|request| {
        request
            .echo()
            .with_header("x-ratelimit-limit", 1000)
            .with_header("x-ratelimit-remaining", 0)
    });
    let gateway = Gateway::start(
        &provider,
        &format!("{PROVIDER_CONFIG}limits.h = {{ rolling = 1000, per = '1h' }}"),
    );
    assert_eq!(gateway.get("/p").await.get_header("x-ratelimit-remaining"), "0");
    assert_eq!(gateway.get_with_headers("/p", NO_WAIT).await.json()["denials"][0]["limit"], "h");
}

#[tokio::test]
async fn reload_changes_the_upstream_url() {
    let (old, new) = (MockProvider::echo(), MockProvider::echo());
    let gateway = Gateway::start(&old, &format!("{PROVIDER_CONFIG}cache.ttl = '1h'"));
    gateway.get("/p").await;
    let path = gateway.replica.config_path();
    fs::write(&path, fs::read_to_string(&path).unwrap().replace(&old.url, &new.url)).unwrap();
    gateway.replica.wait_for_log("reloaded");
    assert_eq!(
        (gateway.get("/p").await.get_cache_status(), old.count_requests(), new.count_requests()),
        ("miss", 1, 1)
    );
}

#[tokio::test]
async fn https_requires_a_trusted_certificate() {
    let provider = MockProvider::echo();
    let certificate = rcgen::generate_simple_self_signed(["127.0.0.1".to_owned()]).unwrap();
    let roots = tempfile::NamedTempFile::new().unwrap();
    fs::write(&roots, certificate.cert.pem()).unwrap();
    quotakeeper::server::install_crypto();
    let ring = rustls::crypto::CryptoProvider::get_default().unwrap().clone();
    let tls = rustls::ServerConfig::builder_with_provider(ring);
    let tls = tls.with_safe_default_protocol_versions().unwrap().with_no_client_auth();
    let tls =
        tls.with_single_cert(vec![certificate.cert.der().clone()], certificate.signing_key.into());
    let tls = tokio_rustls::TlsAcceptor::from(Arc::new(tls.unwrap()));
    let listener = tokio::net::TcpListener::bind("127.0.0.1:0").await.unwrap();
    let config =
        PROVIDER_CONFIG.replace("URL", &format!("https://{}", listener.local_addr().unwrap()));
    let plain_address = provider.url.replace("http://", "");
    tokio::spawn(async move {
        while let Ok((socket, _)) = listener.accept().await {
            if let Ok(mut outer) = tls.accept(socket).await {
                let mut inner = tokio::net::TcpStream::connect(&plain_address).await.unwrap();
                let _ = tokio::io::copy_bidirectional(&mut outer, &mut inner).await;
            }
        }
    });

    let untrusting = Gateway::start(&provider, &config);
    let refused = untrusting.get("/p/a").await;
    assert_eq!(
        (refused.status, provider.count_requests(), untrusting.get_spend().await),
        (502, 0, (0, 0))
    );
    assert!(refused.body.contains("certificate"), "{}", refused.body);
    let env = [("SSL_CERT_FILE", roots.path().to_str().unwrap())];
    let trusting = Gateway::start_with_env(&provider, &config, &env);
    assert_eq!(trusting.get("/p/a").await.json(), json!({"target": "/a", "body": ""}));
}
