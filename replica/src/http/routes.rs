//! Decides what a request is, whether it may proceed, and whether it counts as load.

use std::hash::BuildHasher;
use std::sync::Arc;
use std::time::Instant;

use bytes::Bytes;
use hyper::body::Incoming;
use hyper::header::{ACCEPT, AUTHORIZATION, EXPECT, HeaderValue};
use hyper::http::request::Parts;
use hyper::{Request, Response};
use plimsoll_protocol::resume::VERSION;
use plimsoll_protocol::{ApiError, ErrorShape, Priority, Route, bearer_token, header, sse};

use super::response::{ResponseBody, to_response};
use super::timeout::ClientTimer;
use super::{ServerState, load_report, resume, upload};
use crate::dialect::{ApiRoute, Payload, list_models, retrieve_model, serve_stored};
use crate::inference::{Caller, ServedModel};

/// The header in which Anthropic's clients send their key.
const API_KEY_HEADER: &str = "x-api-key";

pub async fn respond(
    server: &ServerState,
    timer: &ClientTimer,
    request: Request<Incoming>,
) -> Response<ResponseBody> {
    let (head, mut body) = request.into_parts();
    let route = Route::of(head.method.as_str(), head.uri.path());
    let allowed = authorize(server, route, &head);
    let has_access = allowed.is_ok() && route.is_some_and(Route::needs_key);
    timer.set_proxy(has_access && head.headers.contains_key(header::PROXY));
    let counts = allowed.is_ok() && route.is_some_and(Route::counts_as_load);
    let guard =
        server.load.as_ref().filter(|_| counts).map(|load| load.enter(proxy_id(server, &head)));
    let work = async {
        allowed?;
        dispatch(server, route, &head, &mut body).await
    };
    let mut response = to_response(work, ErrorShape::of_path(head.uri.path()), guard).await;
    if resume::wants_points(&head.headers) {
        response.headers_mut().insert(header::RESUMABLE, HeaderValue::from_static(VERSION));
    }
    // A client that sent `Expect: 100-continue` is waiting, and a read would tell it to send its body.
    if !head.headers.contains_key(EXPECT) {
        upload::discard(body);
    }
    response
}

fn authorize(server: &ServerState, route: Option<Route>, head: &Parts) -> Result<(), ApiError> {
    let open = server.keys.is_empty() || route.is_some_and(|route| !route.needs_key());
    if open || presented_keys(head).iter().flatten().any(|key| server.keys.accepts(key)) {
        return Ok(());
    }
    let message = "The API key is missing or wrong. Send it as `Authorization: Bearer KEY`.";
    Err(ApiError::new(401, message).with_code("invalid_api_key"))
}

async fn dispatch(
    server: &ServerState,
    route: Option<Route>,
    head: &Parts,
    body: &mut Incoming,
) -> Result<Payload, ApiError> {
    let healthy = |_| Payload::Json(Bytes::from_static(br#"{"status":"ok"}"#));
    let path = head.uri.path();
    let api_route = match route {
        Some(Route::Health) => return loaded_model(server).map(healthy),
        Some(Route::Ready) => return ready_model(server).map(healthy),
        Some(Route::Models) => return loaded_model(server).map(|model| list_models(model)),
        Some(Route::Model) => {
            return retrieve_model(
                loaded_model(server)?,
                &Route::model_id(path).unwrap_or_default(),
            );
        }
        Some(Route::Load) => {
            let accept = head.headers.get(ACCEPT).and_then(|accept| accept.to_str().ok());
            let pushed = accept.is_some_and(|accept| accept.contains(sse::CONTENT_TYPE));
            return load_report::respond(server, proxy_id(server, head), pushed);
        }
        None if path == "/metrics" && head.method == "GET" => {
            let load = server.load.as_ref().map(|load| load.read(None).0);
            let store_bytes = server.model.get().map_or(0, |model| model.responses.used_bytes());
            return Ok(Payload::Metrics(server.metrics.render(load, store_bytes)));
        }
        Some(Route::StoredResponse) => {
            let owner = identity(server, head);
            return serve_stored(loaded_model(server)?, &head.method, &head.uri, owner);
        }
        _ => {
            route.and_then(|route| ApiRoute::of(route, path)).ok_or_else(|| no_such_route(head))?
        }
    };
    let caller = Caller {
        identity: identity(server, head),
        arrived: Instant::now(),
        wants_points: resume::wants_points(&head.headers),
        state_bytes: resume::state_bytes(&head.headers)?,
        priority: priority(head)?,
    };
    let model = ready_model(server)?;
    let body = upload::read(server, body, caller.state_bytes.unwrap_or(0)).await?;
    api_route.respond(model, body, caller).await
}

fn loaded_model(server: &ServerState) -> Result<&Arc<ServedModel>, ApiError> {
    let loading = || ApiError::new(503, "The model is loading.").with_code("loading");
    server.model.get().ok_or_else(loading)
}

fn ready_model(server: &ServerState) -> Result<&Arc<ServedModel>, ApiError> {
    if server.draining.is_cancelled() {
        return Err(ApiError::new(503, "The replica is shutting down.").with_code("draining"));
    }
    loaded_model(server)
}

fn no_such_route(head: &Parts) -> ApiError {
    let (method, path) = (head.method.as_str(), head.uri.path());
    let other = if method == "POST" { "GET" } else { "POST" };
    if Route::of(method, path).is_none() && Route::of(other, path).is_some() {
        return ApiError::new(405, format!("{path} takes {other}, not {method}."));
    }
    ApiError::new(404, format!("This replica does not serve {method} {path}."))
}

/// The credentials in `Authorization`, in any scheme, and in `x-api-key`. They have not been checked.
fn presented_keys(head: &Parts) -> [Option<&[u8]>; 2] {
    let authorization = head.headers.get(AUTHORIZATION).map(HeaderValue::as_bytes);
    let api_key = head.headers.get(API_KEY_HEADER).map(HeaderValue::as_bytes);
    [authorization.map(|value| bearer_token(value).unwrap_or(value)), api_key]
}

/// Stands for the caller. A key gives the same identity in either header, or in both.
fn identity(server: &ServerState, head: &Parts) -> u64 {
    let keys = match presented_keys(head) {
        [None, key] => [key, None],
        [key, again] if key == again => [key, None],
        keys => keys,
    };
    server.hasher.hash_one((keys, head.headers.get(header::TENANT)))
}

fn priority(head: &Parts) -> Result<Option<i64>, ApiError> {
    let Some(name) = head.headers.get(header::PRIORITY) else { return Ok(None) };
    let priority = Priority::from_name(name.as_bytes()).map(Priority::number);
    let message = || format!("The header `{}` must be high, normal or low.", header::PRIORITY);
    priority.map(Some).ok_or_else(|| ApiError::new(400, message()))
}

fn proxy_id(server: &ServerState, head: &Parts) -> Option<u64> {
    head.headers.get(header::PROXY).map(|id| server.hasher.hash_one(id.as_bytes()))
}
