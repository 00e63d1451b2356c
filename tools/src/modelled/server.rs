//! `plimsoll modelled-replica`: the part of the OpenAI API that benchmarks and routers need.

use std::net::SocketAddr;
use std::sync::Arc;
use std::sync::atomic::{AtomicI64, AtomicU64, Ordering::Relaxed};

use anyhow::Context;
use axum::body::Bytes;
use axum::extract::{DefaultBodyLimit, State};
use axum::http::{HeaderMap, StatusCode, header::CONTENT_TYPE};
use axum::response::{IntoResponse, Response};
use axum::routing::{get, post};
use axum::serve::ListenerExt;
use axum::{Json, Router};
use plimsoll_protocol::{ApiError, LoadReport};
use plimsoll_scheduler::{BlockHash, SchedulerConfig, SequenceSpec};
use serde_json::json;

use super::realtime::RealTimeReplica;
use super::response::{MODEL, ModelledResponse};
use super::resume;
use super::text::{self, GenerateRequest};
use super::{CostModel, H100_8B_KV_TOKENS, ModelledReplica, limits};
use crate::flags::positive;

const BLOCK_TOKENS: usize = 64;
const DEFAULT_MAX_TOKENS: usize = 16;
const MAX_BODY_BYTES: usize = 64 << 20;

#[derive(Debug, clap::Args)]
#[command(after_help = "Example:\n  plimsoll modelled-replica --listen 127.0.0.1:8001 --speed 4")]
pub struct Args {
    /// The address to serve on
    #[arg(long, value_name = "ADDR", default_value = "127.0.0.1:8001")]
    listen: SocketAddr,
    /// How many times faster than the modelled 8B model on an H100 to run
    #[arg(long, default_value_t = 1.0, value_parser = positive)]
    speed: f64,
    /// The size of the modelled KV cache
    #[arg(long, value_name = "N", default_value_t = H100_8B_KV_TOKENS as u32)]
    #[arg(value_parser = clap::value_parser!(u32).range(BLOCK_TOKENS as i64..=100_000_000))]
    kv_cache_tokens: u32,
    /// Write no resume points, like an engine other than Plimsoll's
    #[arg(long)]
    no_resume_points: bool,
}

struct ModelledServer {
    replica: RealTimeReplica,
    limits: SchedulerConfig,
    load: Arc<AtomicI64>,
    requests: AtomicU64,
    writes_resume_points: bool,
}

#[tokio::main(flavor = "current_thread")]
pub async fn run(args: Args) -> anyhow::Result<()> {
    let limits = limits(args.kv_cache_tokens as usize, BLOCK_TOKENS);
    let replica = RealTimeReplica::start(ModelledReplica::new(
        limits,
        CostModel::H100_8B.slowed(1.0 / args.speed),
    ));
    let models = json!({"object": "list", "data": [{"id": MODEL, "object": "model", "owned_by": "plimsoll"}]});
    // SGLang's router will not start without these two routes.
    let info =
        get(Json(json!({"model_path": MODEL, "served_model_name": MODEL, "is_generation": true})));
    let routes = Router::new()
        .route(
            "/v1/chat/completions",
            post(|server, headers, body| async {
                respond(generate(server, headers, body, true).await)
            }),
        )
        .route(
            "/v1/completions",
            post(|server, headers, body| async {
                respond(generate(server, headers, body, false).await)
            }),
        )
        .route("/v1/models", get(Json(models)))
        .route("/health", get(()))
        .route("/ready", get(()))
        .route("/load", get(load))
        .route("/metrics", get(metrics))
        .route("/server_info", info.clone())
        .route("/model_info", info)
        .layer(DefaultBodyLimit::max(MAX_BODY_BYTES))
        .with_state(Arc::new(ModelledServer {
            replica,
            limits,
            load: Arc::default(),
            requests: 0.into(),
            writes_resume_points: !args.no_resume_points,
        }));
    let listener = tokio::net::TcpListener::bind(args.listen).await;
    let listener = listener.with_context(|| format!("cannot listen on {}", args.listen))?;
    tracing::info!(
        "a modelled replica, which runs no model, is listening on http://{}",
        listener.local_addr()?
    );
    Ok(axum::serve(listener.tap_io(|socket| drop(socket.set_nodelay(true))), routes).await?)
}

fn respond(result: Result<Response, ApiError>) -> Response {
    let refuse = |error: ApiError| {
        (StatusCode::BAD_REQUEST, [(CONTENT_TYPE, "application/json")], error.body())
    };
    result.map_err(refuse).into_response()
}

async fn load(State(server): State<Arc<ModelledServer>>) -> Json<LoadReport> {
    let stats = server.replica.gauges().stats;
    Json(LoadReport {
        server_load: server.load.load(Relaxed),
        running: Some(stats.running as u64),
        waiting: Some(stats.waiting as u64),
        kv_tokens_used: Some(stats.kv_tokens_used as u64),
        kv_tokens_total: Some(stats.kv_tokens_total as u64),
        prefill_tokens_waiting: Some(stats.prefill_tokens_waiting as u64),
        ..LoadReport::default()
    })
}

async fn metrics(State(server): State<Arc<ModelledServer>>) -> String {
    let gauges = server.replica.gauges();
    let stats = gauges.stats;
    let series = [
        ("running", stats.running as u64),
        ("waiting", stats.waiting as u64),
        ("kv_tokens_used", stats.kv_tokens_used as u64),
        ("kv_tokens_capacity", stats.kv_tokens_total as u64),
        ("prompt_tokens_total", stats.prompt_tokens_total - stats.cached_tokens_total),
        ("generation_tokens_total", gauges.generated_tokens),
    ];
    series.map(|(name, value)| format!("plimsoll_replica_{name} {value}\n")).concat()
}

async fn generate(
    State(server): State<Arc<ModelledServer>>,
    headers: HeaderMap,
    body: Bytes,
    is_chat: bool,
) -> Result<Response, ApiError> {
    let (written, body) = resume::split_body(&headers, &body)?;
    let body: GenerateRequest =
        serde_json::from_slice(body).map_err(|error| ApiError::new(400, error.to_string()))?;
    let mut tokens = body.tokens();
    let prompt_tokens = tokens.len();
    let max_new_tokens =
        body.max_completion_tokens.or(body.max_tokens).unwrap_or(DEFAULT_MAX_TOKENS);
    let (produced, capacity) = (written.ranks.len(), server.limits.kv_tokens());
    if prompt_tokens == 0
        || max_new_tokens <= produced
        || prompt_tokens.saturating_add(max_new_tokens) > capacity
    {
        let message =
            format!("the prompt and the answer each need a token, and at most {capacity} together");
        return Err(ApiError::new(400, message));
    }
    let output = text::extend(&mut tokens, max_new_tokens, &written.ranks, body.sampling_seed());
    let mut block_hashes = Vec::new();
    BlockHash::default().extend_chain(&mut block_hashes, &tokens, BLOCK_TOKENS);
    let spec = SequenceSpec {
        prompt_tokens: prompt_tokens + produced,
        max_new_tokens: max_new_tokens - produced,
        block_hashes,
        reads_cache: true,
        priority: 0,
    };
    let id = written.id.unwrap_or_else(|| {
        format!("modelled-{}-{}", std::process::id(), server.requests.fetch_add(1, Relaxed))
    });
    let (generated, load) = (server.replica.submit(spec), server.load.clone());
    let response =
        ModelledResponse::new(id, is_chat, prompt_tokens, output, produced, generated, load);
    if body.stream != Some(true) {
        return Ok(response.into_whole().await);
    }
    let with_usage = body.stream_options.and_then(|options| options.include_usage) == Some(true);
    Ok(response
        .into_stream(with_usage, server.writes_resume_points && resume::is_asked_for(&headers)))
}
