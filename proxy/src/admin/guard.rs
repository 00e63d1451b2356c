//! Who may use the admin port: the token's holder, and never a page from another site that is open in
//! the operator's browser.

use std::{net::IpAddr, sync::Arc};

use axum::{
    extract::{Request, State},
    http::{
        HeaderMap, HeaderName, HeaderValue,
        header::{
            AUTHORIZATION, CACHE_CONTROL, CONTENT_SECURITY_POLICY, HOST, ORIGIN, WWW_AUTHENTICATE,
            X_CONTENT_TYPE_OPTIONS,
        },
        uri::Authority,
    },
    middleware::Next,
    response::Response,
};
use plimsoll_protocol::bearer_token;

use super::error::refuse;
use crate::fleet::Fleet;

/// The dashboard loads only its own files, and no other page may frame it.
const RESPONSE_HEADERS: [(HeaderName, &str); 3] = [
    (
        CONTENT_SECURITY_POLICY,
        "default-src 'self'; base-uri 'none'; form-action 'none'; frame-ancestors 'none'",
    ),
    (X_CONTENT_TYPE_OPTIONS, "nosniff"),
    (CACHE_CONTROL, "no-store"),
];

pub async fn require_token(fleet: State<Arc<Fleet>>, request: Request, next: Next) -> Response {
    let is_allowed = {
        let token = &fleet.config().admin.token;
        let authorization = request.headers().get(AUTHORIZATION);
        let presented = authorization.and_then(|value| bearer_token(value.as_bytes()));
        token.is_empty() || presented.is_some_and(|key| token.accepts(key))
    };
    if is_allowed {
        return next.run(request).await;
    }
    let mut response = refuse(401, "the admin token is missing or wrong");
    response.headers_mut().insert(WWW_AUTHENTICATE, HeaderValue::from_static("Bearer"));
    response
}

/// Guards against cross-site requests and DNS rebinding, and adds the security headers. When a token
/// is set nothing is refused here, since a browser never attaches one by itself.
pub async fn refuse_cross_site(fleet: State<Arc<Fleet>>, request: Request, next: Next) -> Response {
    let is_open = fleet.config().admin.token.is_empty();
    let mut response = match cross_site_reason(request.headers()) {
        Some(why) if is_open => refuse(403, why),
        _ => next.run(request).await,
    };
    for (name, value) in RESPONSE_HEADERS {
        response.headers_mut().insert(name, HeaderValue::from_static(value));
    }
    response
}

fn cross_site_reason(headers: &HeaderMap) -> Option<&'static str> {
    let host = headers.get(HOST).map(HeaderValue::as_bytes);
    // Another site can point its own name at loopback, and is then the same origin as this port.
    if !host.is_none_or(is_local) {
        return Some(
            "without a token, the admin port answers only as localhost or a loopback address",
        );
    }
    // Browsers send `Origin` with every POST, and pages cannot remove it.
    let origin = headers.get(ORIGIN)?.as_bytes();
    let is_own = host.is_some() && origin.strip_prefix(b"http://") == host;
    (!is_own).then_some("the admin port takes no requests from other sites")
}

fn is_local(host: &[u8]) -> bool {
    Authority::try_from(host).is_ok_and(|authority| {
        let name = authority.host().trim_matches(['[', ']']);
        name.eq_ignore_ascii_case("localhost")
            || name.parse().is_ok_and(|ip: IpAddr| ip.is_loopback())
    })
}
