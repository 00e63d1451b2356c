//! The read stage. The head is read first, so that a request can be refused before its body is sent.

use http::header::CONTENT_TYPE;
use plimsoll_protocol::{ApiError, ErrorShape, Route};

use super::authorise::ClientIdentity;
use super::cors;
use super::error::RequestError;
use super::headers::{self, ForwardedHeaders};
use super::priority;
use super::request::ClientRequest;
use super::responder::Responder;
use crate::config::ProxyConfig;
use crate::dialect::{self, FieldEdits, RawRequest};
use crate::engine;
use crate::telemetry::TRACE_PARENT;
use crate::transport::{BodyMemory, RequestHead, UploadLimits};

/// How much of an unknown path an error quotes.
const MAX_QUOTED_PATH: usize = 200;

/// The request's head, and its route if the proxy serves one there.
pub async fn head(
    config: &ProxyConfig,
    responder: &mut Responder<'_>,
) -> Result<(RequestHead, Option<Route>), RequestError> {
    let deadline = responder.record.arrived + config.timeouts.client_header;
    let head = responder.exchange.read_head(deadline).await?;
    let route = find_route(config, head.method.as_str(), head.uri.path());
    responder.record.id = headers::request_id(Some(&head.headers));
    responder.record.route = route;
    responder.record.begin_trace(&head.headers);
    responder.error_shape = ErrorShape::of_path(head.uri.path());
    Ok((head, route))
}

/// Reads the body, and has the route's dialect summarise it.
pub async fn body<'m>(
    config: &ProxyConfig,
    memory: &'m BodyMemory,
    route: Route,
    head: RequestHead,
    identity: ClientIdentity<'m>,
    responder: &mut Responder<'_>,
) -> Result<ClientRequest<'m>, RequestError> {
    let limits = UploadLimits {
        max_bytes: config.limits.max_body_bytes,
        max_buffered_bytes: config.limits.max_buffered_bytes,
        read_timeout: config.timeouts.client_body,
        write_timeout: config.timeouts.client_write,
    };
    let body = responder.exchange.read_body(&head, memory, &limits).await?;
    responder.record.upload = responder.record.arrived.elapsed();
    let content_type = head.headers.get(CONTENT_TYPE).and_then(|value| value.to_str().ok());
    let dialect = dialect::of_route(route);
    let summary = dialect.read_request(&RawRequest {
        method: head.method.as_str(),
        path: head.uri.path(),
        content_type: content_type.unwrap_or_default(),
        body: &body.bytes,
    })?;
    responder.record.model = summary.model.clone();
    responder.record.streamed = summary.streamed;
    let is_consumed = |name: &str| match name {
        // Ollama would judge an allowed origin again, by a list of its own.
        "origin" => cors::allowed_origin(config, &head).is_some(),
        TRACE_PARENT => responder.record.is_traced(),
        _ => priority::is_set_by_key(config) && priority::is_header(name),
    };
    Ok(ClientRequest {
        route,
        dialect,
        summary,
        naming: None,
        identity,
        method: head.method.clone(),
        path_and_query: head.uri.path_and_query().map_or("/", |it| it.as_str()).to_owned(),
        headers: ForwardedHeaders::of(&head.headers, is_consumed),
        body: Some(body),
        edits: FieldEdits::default(),
    })
}

/// Looks among the common routes, the engines' own, and those that the operator added.
fn find_route(config: &ProxyConfig, method: &str, path: &str) -> Option<Route> {
    let native = || engine::native_route(path).filter(|_| method == "POST");
    let is_custom = || config.routes.iter().any(|it| it.method == method && it.path == path);
    Route::of(method, path)
        .or_else(|| native().map(|native| native.route))
        .or_else(|| is_custom().then_some(Route::Custom))
}

/// The refusal of a request that has no route, with the likely fix.
pub fn unknown_route(config: &ProxyConfig, head: &RequestHead) -> ApiError {
    let (method, path) = (&head.method, head.uri.path());
    let other_method =
        ["POST", "GET"].into_iter().find(|other| find_route(config, other, path).is_some());
    let lacks_v1 = Route::of(method.as_str(), &format!("/v1{path}")).is_some();
    let hint = match other_method {
        Some(other) => format!("Use {other}."),
        None if lacks_v1 => format!("Did you mean /v1{path}? A client's base URL must end in /v1."),
        None if path.starts_with("/v1/v1/") => "This client adds /v1 itself, so its base URL must not end in /v1.".to_owned(),
        None => "Only inference routes pass, such as POST /v1/chat/completions, and those in the proxy's `routes`.".to_owned(),
    };
    let path = &path[..path.floor_char_boundary(MAX_QUOTED_PATH)];
    ApiError::new(404, format!("There is no route {method} {path}. {hint}"))
        .with_code("unknown_route")
}
