//! Web pages calling the proxy, in a real browser.

use serde_json::{Value, json};

use crate::browser::Browser;
use crate::support::tools::installed;
use crate::support::{Mock, Proxy};

/// Gives the status, the request id's presence and the body, or "blocked".
const FETCH: &str = r#"
    const [url, headers, body] = JSON.parse(arguments[0]);
    return fetch(url, {method: "POST", headers, body}).then(
        async (it) => [it.status, it.headers.has("x-request-id"), await it.text()],
        () => "blocked",
    );"#;

/// An upstream that, like vLLM, lets any page read its answers.
async fn permissive_upstream() -> Mock {
    let mock = Mock::start().await;
    mock.on_post(|_, mut reply| async move {
        let headers = "access-control-allow-origin: *\r\ncontent-type: application/json";
        reply.raw(format!("HTTP/1.1 200 OK\r\n{headers}\r\ncontent-length: 2\r\n\r\n{{}}")).await;
        None
    });
    mock
}

#[tokio::test]
async fn only_a_listed_origin_reads_answers_and_errors() {
    if !installed(&["chromedriver"]) {
        return;
    }
    let (upstream, listed, other) =
        (permissive_upstream().await, Mock::start().await, Mock::start().await);
    let settings = format!("api_keys = ['key']\n[cors]\norigins = ['{}/']", listed.url());
    let (proxy, by_default) =
        (Proxy::start(&settings, &[&upstream]).await, Proxy::start("", &[&upstream]).await);
    let browser = Browser::start().await;
    let call = async |proxy: &Proxy, path: &str, headers: Value| {
        let arguments = json!([format!("{}{path}", proxy.url), headers, r#"{"model":"mock"}"#]);
        browser.run(FETCH, &arguments.to_string()).await
    };
    let with_key =
        |key| json!({"authorization": format!("Bearer {key}"), "x-stainless-lang": "js"});
    let chat = "/v1/chat/completions";

    browser.open(&format!("{}/health", listed.url())).await;
    assert_eq!(call(&proxy, chat, with_key("key")).await, json!([200, true, "{}"]));
    assert_eq!(upstream.posts()[0].header("origin"), None);
    assert_eq!(call(&proxy, chat, with_key("wrong")).await[0], 401);
    assert_eq!(call(&proxy, "/v1/chat", with_key("key")).await[0], 404);
    // A request with no special header has no preflight, so it reaches the upstream.
    assert_eq!(call(&by_default, chat, json!({})).await, "blocked");
    assert_eq!(upstream.posts().len(), 2);

    browser.open(&format!("{}/health", other.url())).await;
    assert_eq!(call(&proxy, chat, with_key("key")).await, "blocked");
    assert_eq!(upstream.posts().len(), 2);
}

#[tokio::test]
async fn a_refused_preflight_names_the_setting_and_a_star_allows_all() {
    let upstream = Mock::start().await;
    for (settings, status) in [("", 403), ("[cors]\norigins = ['*']", 204)] {
        let proxy = Proxy::start(settings, &[&upstream]).await;
        let request =
            proxy.client.request(http::Method::OPTIONS, format!("{}/v1/models", proxy.url));
        let request = request.header("origin", "https://a.example");
        let response = request.header("access-control-request-method", "GET").send().await.unwrap();
        assert_eq!(response.status(), status);
        assert_eq!(response.text().await.unwrap().contains("[cors]"), status == 403);
    }
}
