//! `plimsoll bench`, against a modelled replica.

use serde_json::{Value, json};

use crate::support::{Process, Proxy};

async fn modelled_replica() -> (Process, String) {
    let process = Process::spawn(Process::command().args([
        "modelled-replica",
        "--listen",
        "127.0.0.1:0",
        "--speed",
        "20",
    ]));
    let url = process.word_after("listening on ").await;
    (process, url)
}

fn bench(url: &str, flags: &str) -> (bool, Value) {
    let output = Process::command()
        .args(["bench", "--json", "--url", url])
        .args(flags.split(' '))
        .output()
        .unwrap();
    let report = serde_json::from_slice(&output.stdout);
    (
        output.status.success(),
        report.unwrap_or_else(|_| panic!("{}", String::from_utf8_lossy(&output.stderr))),
    )
}

#[tokio::test]
async fn tokens_and_cache_hits_are_counted_exactly_on_each_api() {
    let (_replica, url) = modelled_replica().await;
    for api in ["chat", "completions", "token-ids", "chat --no-stream"] {
        let sizes =
            "--requests 6 --concurrency 2 --prefix-tokens 128 --input-tokens 22 --output-tokens 7";
        let (succeeded, report) = bench(&url, &format!("{sizes} --api {api}"));
        let counts = ["completed", "input_tokens", "output_tokens", "cached_tokens"]
            .map(|name| &report[name]);
        assert!(succeeded);
        assert_eq!(json!(counts), json!([6, 900, 42, 5 * 128]), "{api}");
        assert_eq!(report["ttft_ms"].is_null(), api.ends_with("--no-stream"));
    }
}

#[tokio::test]
async fn a_run_through_the_proxy_shows_the_spread_and_draws_a_plot() {
    let replicas = [modelled_replica().await, modelled_replica().await];
    let tables = format!(
        "[[upstream]]\nurl = '{}'\nname = 'a'\n[[upstream]]\nurl = '{}'\nname = 'b'",
        replicas[0].1, replicas[1].1
    );
    let proxy = Proxy::with_config(&format!("policy = 'round_robin'\n{tables}")).await;
    proxy.wait_for_upstreams(2).await;
    let plot = proxy.config_path.with_file_name("run.svg");
    let flags = format!(
        "--workload chat --requests 10 --output-tokens 5 --concurrency 1 --plot {}",
        plot.display()
    );
    assert_eq!(
        bench(&format!("{}/v1/", proxy.url), &flags).1["upstreams"],
        json!({"a": 5, "b": 5})
    );
    assert!(std::fs::read_to_string(plot).unwrap().contains("TTFT"));
}

#[tokio::test]
async fn failures_are_grouped_by_cause_and_fail_the_command() {
    let (_replica, url) = modelled_replica().await;
    let (succeeded, report) = bench(&url, "--requests 3 --rate 1000 --output-tokens 500000");
    assert!(!succeeded);
    let cause =
        "HTTP 400: the prompt and the answer each need a token, and at most 419968 together";
    assert_eq!(report["errors"], json!({cause: 3}));
}

#[tokio::test]
async fn least_delay_follows_a_prefix_and_learns_the_replicas_from_real_answers() {
    let replicas = [modelled_replica().await, modelled_replica().await];
    let tables = replicas.iter().map(|(_, url)| format!("[[upstream]]\nurl = '{url}'\n"));
    let proxy =
        Proxy::with_config(&format!("policy = 'least_delay'\n{}", String::from_iter(tables))).await;
    proxy.wait_for_upstreams(2).await;
    let flags =
        "--requests 2 --concurrency 1 --prefix-tokens 8192 --input-tokens 22 --output-tokens 2";
    assert_eq!(bench(&proxy.url, flags).1["cached_tokens"], 8192);
    proxy.wait_for_load(0).await;
    let learned = &proxy.column("learned").await[0];
    assert!((4.0..6.0).contains(&learned["bytes_per_token"].as_f64().unwrap()), "{learned}");
}
