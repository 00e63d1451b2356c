//! A mock that speaks the framing of `plimsoll_protocol::resume`, with a toy state: the log has a
//! letter for each group, and the digest is the name of the mock that began the stream.

use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::SeqCst;

use serde_json::json;
use tokio::sync::broadcast;

use crate::engine_samples::*;
use crate::helpers::mocks;
use crate::support::wire::{Answered, chat_chunk};
use crate::support::{Mock, Reply, Request};

const ECHO: &str = "x-plimsoll-resumable: 1";
/// It follows a keep-alive or an error.
pub const EMPTY_POINT: &str = ":r  \n\n";
pub const CHAT: &str = "/v1/chat/completions";

pub fn name_engine(mock: &Mock, engine: &str) {
    mock.set("/v1/models", 200, json!({"data": [{"id": "mock", "owned_by": engine}]}));
}

pub async fn replicas<const N: usize>() -> [Mock; N] {
    let fleet = mocks().await;
    fleet.iter().for_each(|mock| name_engine(mock, "plimsoll"));
    fleet
}

/// The groups of events that the toy model always writes on the route at `path`.
pub fn groups(path: &str) -> Vec<String> {
    let chunk =
        |text: &str, reason| format!("data: {}\n\n", chat_chunk(json!({"content": text}), reason));
    match path {
        "/v1/messages" => {
            let opening = [MESSAGE_START, MESSAGE_BLOCK, MESSAGE_DELTA];
            [&opening[..], &[MESSAGE_DELTA], &[MESSAGE_END, MESSAGE_STOP]].map(typed_events).into()
        }
        "/v1/responses" => {
            let next = RESPONSE_DELTA.replace('4', "5");
            [&[RESPONSE_CREATED, RESPONSE_DELTA][..], &[&next], &[RESPONSE_END]]
                .map(typed_events)
                .into()
        }
        _ => vec![
            chunk("", None) + &chunk("One", None),
            chunk(" two", None) + &chunk(" three", None),
            // A token that a parser holds back.
            String::new(),
            chunk(" four", None),
            chunk("", Some("stop")) + "data: [DONE]\n\n",
        ],
    }
}

pub fn with_point(group: &str) -> String {
    format!("{group}:r g first\n\n")
}

/// The state and the client's body, if `request` resumes a stream.
pub fn split_state(request: &Request) -> Option<(&str, &[u8])> {
    let (state, body) =
        request.body.split_at(request.header("x-plimsoll-resume")?.parse().unwrap());
    Some((str::from_utf8(state).unwrap(), body))
}

/// The events and points that answer `request`, after the groups that its state covers.
pub fn rest(request: &Request) -> String {
    let sent =
        split_state(request).map_or(0, |(state, _)| state.strip_suffix(" first").unwrap().len());
    groups(&request.path)[sent..].iter().map(|group| with_point(group)).collect()
}

pub async fn start_events(reply: &mut Reply) {
    let kind = "content-type: text/event-stream\r\ntransfer-encoding: chunked";
    reply.raw(format!("HTTP/1.1 200 OK\r\n{ECHO}\r\n{kind}\r\n\r\n")).await;
}

pub async fn finish(request: Request, mut reply: Reply) -> Option<Answered> {
    start_events(&mut reply).await;
    reply.chunk(&rest(&request)).await;
    reply.end_chunks().await
}

pub async fn refuse(mut reply: Reply, status: u16, message: &str) -> Option<Answered> {
    let body = json!({"error": {"message": message}}).to_string();
    let kind = format!("content-type: application/json\r\ncontent-length: {}", body.len());
    reply
        .raw(format!(
            "HTTP/1.1 {status} Mock\r\n{ECHO}\r\nconnection: close\r\n{kind}\r\n\r\n{body}"
        ))
        .await;
    None
}

/// Has the first attempts at a request die after the numbers of events, points included, in its
/// `x-lifetimes` header. The caller resets the count of attempts that this returns.
pub fn die_as_asked(fleet: &[Mock]) -> Arc<AtomicUsize> {
    let attempts = Arc::new(AtomicUsize::new(0));
    for mock in fleet {
        let attempts = attempts.clone();
        mock.on_post(move |request, mut reply| {
            let lifetimes = request.header("x-lifetimes").unwrap_or_default();
            let lifetime = lifetimes.split(',').nth(attempts.fetch_add(1, SeqCst));
            let lifetime = lifetime.and_then(|events| events.parse::<usize>().ok());
            async move {
                let Some(lifetime) = lifetime else { return finish(request, reply).await };
                start_events(&mut reply).await;
                let events: String =
                    rest(&request).split_inclusive("\n\n").take(lifetime).collect();
                reply.chunk(&(events + "data: {\"cut mid-ev")).await;
                None
            }
        });
    }
    attempts
}

/// Has `mock` write the first group, and then whatever is given to the sender, up to an empty text.
pub fn hold_after_first_group(mock: &Mock) -> broadcast::Sender<String> {
    let sender = broadcast::Sender::<String>::new(16);
    let texts = sender.clone();
    mock.on_post(move |request, mut reply| {
        let mut texts = texts.subscribe();
        async move {
            start_events(&mut reply).await;
            let mut text = with_point(&groups(&request.path)[0]);
            while !text.is_empty() {
                reply.chunk(&text).await;
                text = texts.recv().await.ok()?;
            }
            reply.end_chunks().await
        }
    });
    sender
}
