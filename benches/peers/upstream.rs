//! An upstream that does as little as it can, so that the proxy is what gets measured.

use std::convert::Infallible;
use std::time::Duration;

use axum::body::{Body, to_bytes};
use axum::extract::State;
use axum::http::HeaderMap;
use axum::http::header::CONTENT_TYPE;
use axum::response::{AppendHeaders, IntoResponse, Response};
use axum::routing::{get, post};
use axum::serve::ListenerExt;
use axum::{Json, Router};
use clap::ValueEnum;
use futures::{StreamExt, stream};
use plimsoll_protocol::{header, json, resume, sse};
use serde_json::json;
use tokio::task::JoinSet;

use crate::events::EventWriter;

pub const MODEL: &str = "modelled";
const ANSWER: &str = r#"{"id":"chatcmpl-0123456789abcdef","object":"chat.completion","created":1,"model":"modelled","choices":[{"index":0,"message":{"role":"assistant","content":"Paris."},"logprobs":null,"finish_reason":"stop"}],"usage":{"prompt_tokens":250,"completion_tokens":2,"total_tokens":252}}"#;

/// What the upstream poses as, which decides how Plimsoll would continue its streams.
#[derive(Clone, Copy, PartialEq, ValueEnum)]
pub enum Engine {
    /// Writes resume points if asked
    Plimsoll,
    /// Gives token ids if asked
    Vllm,
    /// Does neither, so its streams are replayed if they are greedy
    Unknown,
}

/// How a request with `"stream":true` is answered.
#[derive(Clone, Copy, Default)]
pub struct Pace {
    /// Events with text.
    pub events: usize,
    pub gap: Duration,
    /// The stream stays open after those events.
    pub never_ends: bool,
}

/// Serves until `tasks` is dropped, and returns the port.
pub fn serve(engine: Engine, pace: Pace, tasks: &mut JoinSet<()>) -> anyhow::Result<u16> {
    let socket = tokio::net::TcpSocket::new_v4()?;
    socket.bind(([127, 0, 0, 1], 0).into())?;
    let port = socket.local_addr()?.port();
    let listener = socket.listen(4096)?.tap_io(|socket| drop(socket.set_nodelay(true)));
    let owner = engine.to_possible_value().expect("none is skipped");
    let card = json!({"id": MODEL, "owned_by": owner.get_name()});
    let info =
        get(Json(json!({"model_path": MODEL, "served_model_name": MODEL, "is_generation": true})));
    let routes = Router::new()
        .route("/v1/chat/completions", post(answer))
        .route("/v1/models", get(Json(json!({"object": "list", "data": [card]}))))
        .route("/health", get(()))
        .route("/load", get(Json(json!({"server_load": 0}))))
        .route("/server_info", info.clone())
        .route("/model_info", info)
        .route("/v1/traces", post(discard))
        .with_state((engine, pace));
    tasks.spawn(async { drop(axum::serve(listener, routes).await) });
    Ok(port)
}

async fn discard(body: Body) {
    body.into_data_stream().count().await;
}

async fn answer(
    State((engine, pace)): State<(Engine, Pace)>,
    headers: HeaderMap,
    body: Body,
) -> Response {
    let whole = || ([(CONTENT_TYPE, "application/json")], ANSWER).into_response();
    if pace.events == 0 {
        discard(body).await;
        return whole();
    }
    let body = to_bytes(body, usize::MAX).await.unwrap_or_default();
    let is_true = |object, key| json::member(object, key) == Some(b"true");
    if !is_true(&body, "stream") {
        return whole();
    }
    let writer = EventWriter {
        prompt_tokens: body.len() / 4,
        output_tokens: pace.events,
        has_points: engine == Engine::Plimsoll && headers.contains_key(header::RESUMABLE),
        has_ids: (engine == Engine::Vllm).then(|| is_true(&body, "return_token_ids")),
        has_usage: json::member(&body, "stream_options")
            .is_some_and(|options| is_true(options, "include_usage")),
    };
    let events = stream::iter(0..=pace.events).then(move |index| async move {
        if index == pace.events && pace.never_ends {
            std::future::pending().await
        } else if index > 0 && !pace.gap.is_zero() {
            tokio::time::sleep(pace.gap).await;
        }
        Ok::<_, Infallible>(writer.write(index))
    });
    let resumable =
        AppendHeaders(writer.has_points.then_some((header::RESUMABLE, resume::VERSION)));
    ([(CONTENT_TYPE, sse::CONTENT_TYPE)], resumable, Body::from_stream(events)).into_response()
}
