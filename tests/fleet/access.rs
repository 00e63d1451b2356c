//! Who may use the admin port.

use crate::common::*;
use crate::support::{Mock, Proxy};

#[tokio::test]
async fn a_token_guards_everything_but_the_dashboards_files() {
    let mock = Mock::start().await;
    let config = format!("[admin]\ntoken = 'hunter2'\n{}api_key = 'hunter3'", named("a", &mock));
    let proxy = Proxy::with_config(&config).await;
    let url = |path: &str| format!("{}{path}", proxy.admin_url);
    let gets =
        ["/load", "/status", "/activity", "/metrics"].map(|path| proxy.client.get(url(path)));
    let posts = ["/drain", "/resume", "/reload"].map(|path| proxy.client.post(url(path)));
    for request in gets.into_iter().chain(posts) {
        let send = |token| {
            let request = request.try_clone().unwrap().body(r#"{"upstream": "a"}"#);
            request.bearer_auth(token).send()
        };
        assert_eq!(request.try_clone().unwrap().send().await.unwrap().status(), 401);
        assert_eq!(send("hunter").await.unwrap().status(), 401);
        let answer = send("hunter2").await.unwrap().error_for_status().unwrap();
        assert!(!answer.text().await.unwrap().contains("hunter"));
    }
    assert!(proxy.admin_text("/").await.contains("<title>Plimsoll</title>"));

    let refusal = run_admin_command(&proxy, &["status"]).await.unwrap_err();
    assert!(refusal.contains("PLIMSOLL_ADMIN_TOKEN"), "{refusal}");
    run(admin_command(&proxy, &["status"]).env("PLIMSOLL_ADMIN_TOKEN", "hunter2")).await.unwrap();
    assert!(!proxy.process.log().contains("hunter"));
}

#[tokio::test]
async fn what_a_page_from_another_site_can_send_is_refused() {
    let mock = Mock::start().await;
    let proxy = Proxy::with_config(&named("a", &mock)).await;
    let drain = |headers: &[(&'static str, &str)]| {
        let request = proxy.client.post(format!("{}/drain", proxy.admin_url));
        let request =
            headers.iter().fold(request, |request, (name, value)| request.header(*name, *value));
        request.body(r#"{"upstream": "a"}"#).send()
    };
    for headers in [
        &[("origin", "https://site.test")][..],
        &[("origin", "null")],
        &[("origin", "http://127.0.0.1:1")],
        &[("host", "site.test:9090"), ("origin", "http://site.test:9090")],
        &[("host", "localhost.site.test")],
    ] {
        assert_eq!(drain(headers).await.unwrap().status(), 403, "{headers:?}");
    }
    assert_ne!(proxy.column("state").await, ["draining"]);

    let own =
        drain(&[("host", "localhost:7000"), ("origin", "http://localhost:7000")]).await.unwrap();
    assert_eq!(own.status(), 200);
    let policy = own.headers()["content-security-policy"].to_str().unwrap();
    assert!(policy.contains("frame-ancestors 'none'"));
}
