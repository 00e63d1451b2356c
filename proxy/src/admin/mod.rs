//! The admin port, and the commands that talk to it.

pub mod command;
mod dashboard;
mod guard;
mod metrics;
mod outages;
mod status;
mod table;

use std::{io, sync::Arc};

use axum::{
    Json, Router,
    body::Bytes,
    extract::{DefaultBodyLimit, Query, State, rejection::QueryRejection},
    http::{StatusCode, header::CONTENT_TYPE},
    middleware,
    response::{IntoResponse, Response},
    routing::{get, post},
};
use plimsoll_protocol::ApiError;
use serde::{Deserialize, Serialize};
use serde_json::json;
use tower_http::{CompressionLevel, compression::CompressionLayer};

use crate::fleet::{Fleet, Search};
use status::Status;

type Shared = State<Arc<Fleet>>;

const MAX_BODY_BYTES: usize = 4096;

/// The body of `POST /drain` and `POST /resume`.
#[derive(Serialize, Deserialize)]
struct Target {
    upstream: String,
}

/// Their answer: the names of the upstreams that it stood for.
#[derive(Serialize, Deserialize)]
struct Affected {
    upstreams: Vec<String>,
}

pub(crate) async fn serve(fleet: Arc<Fleet>, listener: std::net::TcpListener) -> io::Result<()> {
    listener.set_nonblocking(true)?;
    let status = get(async |State(fleet): Shared| Json(Status::of(&fleet)));
    let routes = Router::new()
        .route("/load", status.clone())
        .route("/status", status)
        .route("/activity", get(activity))
        .route("/metrics", get(prometheus))
        .route(
            "/drain",
            post(async |State(fleet): Shared, body| set_drained(&fleet, body, true).await),
        )
        .route(
            "/resume",
            post(async |State(fleet): Shared, body| set_drained(&fleet, body, false).await),
        )
        .route("/reload", post(reload))
        // The dashboard fetches hundreds of KB each second, often through a tunnel.
        .route_layer(CompressionLayer::new().quality(CompressionLevel::Fastest))
        .route_layer(middleware::from_fn_with_state(fleet.clone(), guard::require_token))
        .merge(dashboard::routes())
        .fallback(async || {
            refuse(404, "the admin port has no such route; clients use the proxy's `listen` port")
        })
        .layer(middleware::from_fn_with_state(fleet.clone(), guard::keep_out_other_sites))
        .layer(DefaultBodyLimit::max(MAX_BODY_BYTES))
        .with_state(fleet);
    axum::serve(tokio::net::TcpListener::from_std(listener)?, routes).await
}

async fn activity(State(fleet): Shared, search: Result<Query<Search>, QueryRejection>) -> Response {
    match search {
        Ok(Query(search)) => Json(fleet.journal().activity(&search).await).into_response(),
        Err(why) => refuse(400, why.body_text()),
    }
}

async fn prometheus(State(fleet): Shared) -> Response {
    let kind = [(CONTENT_TYPE, "text/plain; version=0.0.4; charset=utf-8")];
    (kind, metrics::render(&fleet).await).into_response()
}

async fn set_drained(fleet: &Fleet, body: Bytes, drained: bool) -> Response {
    let Ok(Target { upstream }) = serde_json::from_slice(&body) else {
        return refuse(400, r#"the body must be {"upstream": "NAME or URL"}"#);
    };
    match fleet.set_drained(upstream.trim(), drained).await {
        Ok(upstreams) => {
            let verb = if drained { "drained" } else { "resumed" };
            tracing::info!(upstreams = upstreams.join(" "), "{verb} by the operator");
            Json(Affected { upstreams }).into_response()
        }
        Err(why) => refuse(404, why),
    }
}

async fn reload(State(fleet): Shared) -> Response {
    match fleet.reload() {
        Ok(upstreams) => Json(json!({"upstreams": upstreams})).into_response(),
        Err(why) => refuse(422, format!("{why:#}\nThe last good configuration stays.")),
    }
}

fn refuse(status: u16, message: impl Into<String>) -> Response {
    let body = ApiError::new(status, message).body();
    let status = StatusCode::from_u16(status).expect("a status that this module chose");
    (status, [(CONTENT_TYPE, "application/json")], body).into_response()
}
