//! The request that is sent for a row, and the result that is written for its response.

use std::{
    fs,
    process::{Command, Stdio},
};

use serde_json::{Value, json};

use super::{
    CommandOutput, FAILURES_FILE, FetchFixture, NUMBERS_ARGS, RESULTS_FILE, TOKEN, collect_sorted,
    wait_for_output,
};
use crate::support::{
    mock_provider::{Latch, MockResponse},
    wait::poll_until,
};

#[test]
fn each_result_has_its_input_row_and_its_cost() {
    let fixture = FetchFixture::start_echo(r#"cache = { ttl = "1h" }"#);
    fixture.write_file("in.csv", "id,address\n007,\"A & B, #1\"\n=1+1,Tromsø\n9,Tromsø\n");
    let run = fixture.run_fetch("in.csv --url /geo/find?q={address} -j 1").assert_exit_code(0);
    run.assert_prints("3 of 3 requests succeeded")
        .assert_prints("cost 0.02 USD, had 1 from the cache");

    let results = fixture.read_json_lines(RESULTS_FILE);
    let get_fields = |entry: &Value| {
        json!([entry["line"], entry["input"], entry["cache"], entry["cost_micros"]])
    };
    assert_eq!(
        results.iter().map(get_fields).collect::<Vec<_>>(),
        [
            json!([2, {"id": "007", "address": "A & B, #1"}, "miss", 10_000]),
            json!([3, {"id": "=1+1", "address": "Tromsø"}, "miss", 10_000]),
            json!([4, {"id": "9", "address": "Tromsø"}, "hit", 0]),
        ]
    );
    assert_eq!(results[2]["body"]["target"], "/find?q=Troms%C3%B8");
    assert_eq!(fixture.provider.list_requests()[0].get_param("q").unwrap(), "A & B, #1");
    assert_eq!((fixture.get_spend_micros(), fixture.read_file(FAILURES_FILE)), (20_000, None));
}

#[test]
fn body_is_rendered_as_json_or_as_a_form() {
    let fixture = FetchFixture::start_echo("");
    fixture.write_file("in.csv", "to;seats;pets;note\n\"a\"\",\"\"b&c=d\";2,5;TRUE;\n");
    fixture
        .write_file("body.json", r#"{"to":"{to}","seats":{seats},"pets":{pets},"note":{note?}}"#);
    fixture
        .write_file("rows.jsonl", r#"{"to":"x","seats":12345678901234567890.10,"pets":["cat"]}"#);
    fixture
        .run_fetch("in.csv --url /geo/plan --body @body.json --units {seats}")
        .assert_exit_code(0);
    fixture.run_fetch("rows.jsonl --url /geo/plan --body @body.json").assert_exit_code(0);
    fixture
        .run_fetch("in.csv --url /geo/plan --body to={to} -H X-Team:maps -o form.jsonl")
        .assert_exit_code(0);

    let calls = fixture.provider.list_requests();
    assert_eq!(calls[0].body, r#"{"to":"a\",\"b&c=d","seats":2.5,"pets":true,"note":null}"#);
    assert_eq!(calls[0].get_header("content-type"), Some("application/json"));
    assert_eq!(fixture.read_json_lines(RESULTS_FILE)[0]["cost_micros"], 25_000);
    let exact = r#"{"to":"x","seats":12345678901234567890.10,"pets":["cat"],"note":null}"#;
    assert_eq!(calls[1].body, exact);
    assert_eq!(calls[2].body, "to=a%22%2C%22b%26c%3Dd");
    assert_eq!(calls[2].get_header("content-type"), Some("application/x-www-form-urlencoded"));
    assert_eq!(calls[2].get_header("x-team"), Some("maps"));
}

#[test]
fn ranges_are_split_at_the_ends_of_months_and_years() {
    let fixture = FetchFixture::start_echo("");
    fixture.write_file("in.csv", "Start Date,End Date\n15.12.2023,2024-03-01\n");
    let command = "in.csv -j 1 --url /geo/{start_date}/{end_date:%Y%m%d} --split";
    fixture.run_fetch(&format!("{command} month")).assert_exit_code(0);
    fixture.run_fetch(&format!("{command} year -o years.jsonl")).assert_exit_code(0);
    assert_eq!(
        fixture.provider.list_targets(),
        [
            "/2023-12-15/20231231",
            "/2024-01-01/20240131",
            "/2024-02-01/20240229",
            "/2024-03-01/20240301",
            "/2023-12-15/20231231",
            "/2024-01-01/20240301",
        ]
    );
    let february = &fixture.read_json_lines(RESULTS_FILE)[2];
    assert_eq!(february["range"], json!({"Start Date": "2024-02-01", "End Date": "2024-02-29"}));
    assert_eq!(february["input"]["Start Date"], "15.12.2023");
}

#[test]
fn route_falls_back_and_each_result_names_its_provider() {
    let fixture = FetchFixture::start_echo(
        r#"[providers.free]
        upstream = "UPSTREAM"
        limits.trial = { quota = 2, per = "ever" }
        [routes.find]
        providers = ["free", "geo"]
        requests = { free = "/free?n={n}", geo = "/geo?n={n}" }"#,
    );
    fixture.write_numbers(5);
    let plan = fixture
        .run_fetch("in.csv --url /find?n={n} --dry-run --json")
        .assert_exit_code(0)
        .parse_json();
    let run = fixture.run_fetch("in.csv --url /find?n={n} --json").assert_exit_code(0).parse_json();
    assert_eq!([&plan["cost_micros"], &run["cost_micros"]], [30_000, 30_000]);
    let results = fixture.read_json_lines(RESULTS_FILE);
    let providers = collect_sorted(results.iter().map(|entry| entry["provider"].as_str().unwrap()));
    assert_eq!(providers, ["free", "free", "geo", "geo", "geo"]);
}

#[test]
fn requests_in_flight_are_bounded_by_the_concurrency() {
    let latch = Latch::default();
    let provider_latch = latch.clone();
    let fixture =
        FetchFixture::start_with_handler("", move |call| call.echo().with_latch(&provider_latch));
    fixture.write_numbers(20);
    let run = fixture.spawn_fetch(&format!("{NUMBERS_ARGS} --concurrency 3"));
    fixture.wait_for_calls(3);
    fixture.run_fetch(NUMBERS_ARGS).assert_exit_code(2).assert_prints("another run is writing");
    assert_eq!(fixture.get_requested_numbers(), [1, 2, 3]);
    latch.open();
    wait_for_output(run).assert_exit_code(0);
    assert_eq!(fixture.read_result_numbers(), Vec::from_iter(1..=20));
}

#[test]
fn terminal_shows_progress_with_the_current_cost() {
    let latch = Latch::default();
    let provider_latch = latch.clone();
    let fixture = FetchFixture::start_with_handler("", move |call| match call.index {
        2 => call.echo().with_latch(&provider_latch),
        _ => call.echo(),
    });
    fixture.write_numbers(3);
    let fetch = fixture.build_command("");
    let line = format!("'{}' fetch in.csv --url '/geo/{{n}}'", fetch.get_program().display());
    // `script` runs the command in a pseudo-terminal, and copies its output to a file.
    let mut script = Command::new("script");
    script.args(["-qefc", &line, "screen"]).current_dir(fixture.replica.directory());
    script.envs(fetch.get_envs().map(|(name, value)| (name, value.unwrap()))).env("TERM", "xterm");
    let null_stream = Stdio::null;
    let mut run =
        script.env_remove("NO_COLOR").stdin(null_stream()).stdout(null_stream()).spawn().unwrap();
    poll_until("the progress bar", || {
        fixture
            .read_file("screen")
            .filter(|text| text.contains(" 2/3, ") && text.contains("cost 0.02 USD"))
    });
    latch.open();
    assert!(run.wait().unwrap().success());
}

#[test]
fn json_text_binary_and_large_bodies_are_stored_completely() {
    const LARGE_BODY_BYTES: usize = 9 << 20;
    let fixture = FetchFixture::start_with_handler("", |call| match call.index {
        0 => MockResponse::json("{\r\n  \"a\": 1.10\n}"),
        1 => MockResponse::ok("a,b\n1,2\n"),
        2 => MockResponse::ok(vec![0xFF, 0, 1]),
        _ => MockResponse::ok(vec![b'x'; LARGE_BODY_BYTES]),
    });
    fixture.write_numbers(4);
    fixture.run_fetch(&format!("{NUMBERS_ARGS} -j 1")).assert_exit_code(0);
    let results = fixture.read_json_lines(RESULTS_FILE);
    assert!(fixture.read_file(RESULTS_FILE).unwrap().contains(r#""body":{  "a": 1.10}"#));
    assert_eq!(results[1]["body"], "a,b\n1,2\n");
    let get_body_path = |index: usize| {
        fixture.replica.directory().join(results[index]["body_file"].as_str().unwrap())
    };
    assert_eq!(fs::read(get_body_path(2)).unwrap(), [0xFF, 0, 1]);
    assert!(fs::read(get_body_path(3)).unwrap() == vec![b'x'; LARGE_BODY_BYTES]);
}

#[test]
fn token_is_sent_to_the_gateway_but_not_to_the_provider() {
    let fixture = FetchFixture::start_echo("[tokens.nightly]\nrole = \"worker\"\nenv = \"WORKER\"");
    fixture.write_numbers(1);
    fixture.run_fetch(NUMBERS_ARGS).assert_exit_code(77).assert_prints("QUOTAKEEPER_TOKEN");
    let mut command = fixture.build_command(&format!("{NUMBERS_ARGS} --consumer maps"));
    CommandOutput::from(command.env("QUOTAKEEPER_TOKEN", TOKEN).output().unwrap())
        .assert_exit_code(0);
    assert_eq!(fixture.provider.list_requests()[0].get_header("authorization"), None);
    assert!(!fixture.read_file(RESULTS_FILE).unwrap().contains(TOKEN));
    let spend = CommandOutput::from(fixture.replica.run_cli(&[
        "spend",
        "--from",
        "yesterday",
        "--json",
        "--token",
        TOKEN,
    ]))
    .parse_json();
    assert_eq!(spend["rows"][0]["consumer"], "maps");
}
