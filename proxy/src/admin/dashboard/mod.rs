//! The dashboard's files, embedded. They hold no data, so they need no token.

use axum::{Router, http::header::CONTENT_TYPE, routing::get};

const SCRIPT: &str = "text/javascript; charset=utf-8";
const FILES: [(&str, &str, &str); 15] = [
    ("/", "text/html; charset=utf-8", include_str!("index.html")),
    ("/style.css", "text/css; charset=utf-8", include_str!("style.css")),
    ("/icon.svg", "image/svg+xml", include_str!("icon.svg")),
    ("/main.js", SCRIPT, include_str!("main.js")),
    ("/page.js", SCRIPT, include_str!("page.js")),
    ("/api.js", SCRIPT, include_str!("api.js")),
    ("/banners.js", SCRIPT, include_str!("banners.js")),
    ("/states.js", SCRIPT, include_str!("states.js")),
    ("/freeze.js", SCRIPT, include_str!("freeze.js")),
    ("/drain.js", SCRIPT, include_str!("drain.js")),
    ("/overview.js", SCRIPT, include_str!("overview.js")),
    ("/charts.js", SCRIPT, include_str!("charts.js")),
    ("/replicas.js", SCRIPT, include_str!("replicas.js")),
    ("/requests.js", SCRIPT, include_str!("requests.js")),
    ("/usage.js", SCRIPT, include_str!("usage.js")),
];

pub fn routes<S: Clone + Send + Sync + 'static>() -> Router<S> {
    FILES.into_iter().fold(Router::new(), |routes, (path, kind, text)| {
        routes.route(path, get(async move || ([(CONTENT_TYPE, kind)], text)))
    })
}
