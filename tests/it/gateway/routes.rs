//! Routes: request templates, and fallback to the next provider.

use serde_json::{Value, json};

use super::{JSON, inject_fault};
use crate::support::{
    gateway::Gateway,
    mock_provider::{MockProvider, MockResponse},
};

const ROUTE_CONFIG: &str = r#"
[providers.first]
limits.balance = { quota = 100, per = "ever" }
upstream = { url = "URL/first", retries.backoff = "1ms" }
breaker.failures = 0
cache.ttl = "1h"

[providers.second]
price.amount = "0.01"
upstream = { url = "URL/second", retries.backoff = "1ms" }
breaker.failures = 0

[routes.geocode]
providers = ["first", "second"]
requests.first = "/find/{address}.json?country={country?}&n=1"
requests.second = { path = "/q", body = { text = "{address}", near = ["{lat:number?}"] } }
"#;

#[tokio::test]
async fn route_falls_back_on_failure_and_exhaustion() {
    let provider = MockProvider::start(inject_fault);
    let gateway = Gateway::start(&provider, ROUTE_CONFIG);
    for (address, status, expected_provider, calls) in [
        ("a", 200, "first", 1),
        ("a", 200, "first", 1),
        ("404", 404, "first", 2),
        ("500", 200, "second", 4),
        ("reset", 200, "second", 6),
        ("401", 200, "second", 8),
    ] {
        let response = gateway.get(&format!("/geocode?address={address}")).await;
        let actual = (
            response.status,
            response.get_quotakeeper_header("provider"),
            provider.count_requests(),
        );
        assert_eq!(actual, (status, expected_provider, calls), "{address}");
    }
    let remaining_units = [("x-quotakeeper-units", "95")];
    assert_eq!(
        gateway
            .get_with_headers("/geocode?address=b", &remaining_units)
            .await
            .get_quotakeeper_header("provider"),
        "first"
    );
    let response = gateway.get("/geocode?address=c").await;
    assert_eq!(
        (
            response.get_quotakeeper_header("provider"),
            response.get_quotakeeper_header("cost-micros")
        ),
        ("second", "10000")
    );
    assert_eq!(
        response.json(),
        json!({"target": "/second/q", "body": r#"{"text":"c","near":[]}"#})
    );

    assert_eq!(gateway.get("/geocode?address=a").await.get_cache_status(), "hit");
    gateway.get_with_headers("/geocode?address=a", &[("cache-control", "no-cache")]).await;
    assert_eq!(
        gateway.get("/geocode?address=a").await.get_quotakeeper_header("provider"),
        "second"
    );

    assert!(gateway.replica.run_cli(&["pause", "second"]).status.success());
    let denied = gateway.get("/geocode?address=d").await;
    assert_eq!((denied.status, denied.json()["denials"].as_array().unwrap().len()), (429, 2));
}

#[tokio::test]
async fn template_values_are_validated_and_escaped() {
    let provider = MockProvider::start(|request| match request.method.as_str() {
        "GET" => MockResponse::with_status(401, ""),
        _ => request.echo(),
    });
    let gateway = Gateway::start(&provider, ROUTE_CONFIG);
    let body = json!({"address": "a/b?c&d=\"{lat}\" #ü", "country": "x&n=2", "lat": "39.70"});
    gateway.post("/geocode", JSON, &body.to_string()).await;
    let calls = provider.list_requests();
    assert_eq!(
        calls[0].target,
        "/first/find/a%2Fb%3Fc%26d%3D%22%7Blat%7D%22%20%23%C3%BC.json?country=x%26n%3D2&n=1"
    );
    let sent: Value = serde_json::from_str(&calls[1].body).unwrap();
    assert_eq!(sent, json!({"text": body["address"], "near": [39.7]}));

    for (query, expected_message) in [
        ("", "needs a value for `address`"),
        ("?adress=a", "did you mean `address`"),
        ("?address=a&address=b", "given twice"),
        ("?address=a&lat=1,5", "must be a number"),
        ("?address=%FF", "UTF-8"),
        ("?address=../a", "may not contain a `..`"),
        ("/more?address=a", "no further path"),
    ] {
        let response = gateway.get(&format!("/geocode{query}")).await;
        assert!(
            response.status == 400 && response.body.contains(expected_message),
            "{query}: {response:?}"
        );
    }
    assert_eq!(provider.count_requests(), 2);
}

#[tokio::test]
async fn post_that_may_have_taken_effect_does_not_fall_back() {
    let provider = MockProvider::start(|_| MockResponse::with_status(500, ""));
    let config = ROUTE_CONFIG.replace(r#"["first", "second"]"#, r#"["second", "first"]"#);
    let gateway = Gateway::start(&provider, &config);
    assert_eq!(gateway.post("/geocode", JSON, r#"{"address": "a"}"#).await.status, 500);
    assert_eq!(provider.list_targets(), ["/second/q"]);
}
