//! Which routes pass, and which replica gets them.

use serde_json::json;

use crate::helpers::*;
use crate::support::{Mock, Proxy};

fn serve(mock: &Mock, model: &str, engine: &str) {
    mock.set("/v1/models", 200, json!({"data": [{"id": model, "owned_by": engine}]}));
}

#[tokio::test]
async fn engines_own_routes_and_added_ones_pass_as_load() {
    let mock = Mock::start().await;
    let default = Proxy::start("", &[&mock]).await;
    assert_eq!(refusal(default.post("/predict")).await, (404, "unknown_route".into()));
    let proxy = Proxy::start("routes = ['POST /predict']", &[&mock]).await;
    for path in
        ["/embed", "/generate", "/infill", "/api/chat", "/v1/chat/completions/batch", "/predict"]
    {
        mock.hold();
        let answer = tokio::spawn(fetch(proxy.post(path).body("{}")));
        proxy.wait_for_load(1).await;
        mock.release();
        assert_eq!((answer.await.unwrap().0, &*mock.posts().pop().unwrap().path), (200, path));
        proxy.wait_for_load(0).await;
    }
    for closed in ["/api/pull", "/api/delete", "/flush_cache", "/slots/0", "/props", "/predict/"] {
        assert_eq!(refusal(proxy.post(closed)).await, (404, "unknown_route".into()));
    }
}

#[tokio::test]
async fn a_route_goes_to_an_upstream_that_serves_it() {
    let [lacking, serving] = mocks().await;
    lacking.set("/v1/messages", 404, r#"{"detail":"Not Found"}"#);
    let proxy = proxy_preferring("", &lacking, &serving).await;
    let ask = || fetch(proxy.post("/v1/messages").json(&json!({"model": "mock"})));
    for _ in 0..10 {
        assert_eq!(ask().await.0, 200);
    }
    assert_eq!(lacking.posts().len(), 3);
    assert!(proxy.column("reason").await[0].as_str().unwrap().contains("404 to /v1/messages"));
    chat_in_turn(&proxy, 3).await;
    assert_eq!(lacking.posts().len(), 6);

    serving.set("/v1/messages", 404, "nobody has it");
    assert_eq!(ask().await, (404, "nobody has it".into()));
}

#[tokio::test]
async fn the_model_is_never_guessed_among_several() {
    let [chat, whisper] = mocks().await;
    serve(&chat, "chat", "sglang");
    serve(&whisper, "whisper", "vllm");
    let proxy = Proxy::start("", &[&chat, &whisper]).await;
    let form = "--b\r\nContent-Type: text/plain; charset=utf-8\r\nContent-Disposition: form-data; name=model\r\n\r\nwhisper\r\n--b--\r\n";
    for _ in 0..4 {
        let request = proxy.post("/v1/audio/transcriptions").body(form);
        let request = request.header("content-type", "multipart/form-data; boundary=\"b\"");
        assert_eq!(fetch(request).await.0, 200);
    }
    let utf16 = r#"{"model":"chat"}"#.encode_utf16().flat_map(u16::to_le_bytes).collect();
    for body in [utf16, b"\x1f\x8b\x08".to_vec(), br#"{"model":["chat"]}"#.to_vec()] {
        let request = proxy.post("/v1/completions").body(body);
        assert_eq!(refusal(request).await, (400, "model_required".into()));
    }
    assert_eq!([chat.posts().len(), whisper.posts().len()], [0, 4]);

    // Only SGLang has this route, whose body names no model.
    whisper.set("/generate", 404, "{}");
    assert_eq!(fetch(proxy.post("/generate").body("{}")).await.0, 200);
    serve(&whisper, "other", "sglang");
    let proxy = Proxy::start("", &[&chat, &whisper]).await;
    assert_eq!(refusal(proxy.post("/generate").body("{}")).await, (400, "model_required".into()));
}
