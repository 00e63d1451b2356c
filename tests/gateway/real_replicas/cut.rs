//! The client of a stream that is cut gets the very bytes that its first replica wrote.

use plimsoll_protocol::header;
use plimsoll_protocol::resume::{ResumePoint, ResumeState, VERSION};
use serde_json::{Value, json};
use tempfile::TempDir;

use super::checkpoint;
use super::cutter::Cutter;
use super::kinds::{self, StreamKind, by_choice};
use crate::helpers::{fetch, text_of};
use crate::support::{Charge, Process, Proxy};

struct CutFleet {
    proxy: Proxy,
    cutter: Cutter,
    _replicas: Vec<Process>,
    _folder: TempDir,
}

impl CutFleet {
    async fn start() -> Self {
        let folder = checkpoint::write(&checkpoint::tokenizer(), checkpoint::TEMPLATE);
        let (cutter, mut config, mut replicas) = (Cutter::default(), String::new(), Vec::new());
        for _ in 0..3 {
            // A stream that starts again would otherwise report another count of cached tokens.
            let replica = Process::spawn(checkpoint::command(&folder).arg("--no-prefix-cache"));
            let url = cutter.relay_to(&replica.word_after("listening on ").await).await;
            config += &format!("[[upstream]]\nurl = {url:?}\n");
            replicas.push(replica);
        }
        let proxy = Proxy::with_config(&config).await;
        proxy.wait_for_upstreams(replicas.len()).await;
        Self { proxy, cutter, _replicas: replicas, _folder: folder }
    }

    /// Checks the stream that a client gets with these cuts, and gives the first replica's.
    async fn survive(&self, kind: &StreamKind, cuts: &[usize]) -> String {
        self.cutter.order(cuts);
        let (status, seen) = fetch(self.proxy.post(kind.path).json(&kind.body)).await;
        assert_eq!(status, 200, "{cuts:?}: {seen}");
        let bodies = self.cutter.bodies();
        assert_eq!(bodies.len(), cuts.len() + 1, "{cuts:?}: {seen}");
        let events = bodies[0].split_inclusive("\n\n");
        let written: String = events.filter(|event| !event.starts_with(':')).collect();
        assert_eq!(by_choice(&seen), by_choice(&written), "{cuts:?}: {}", kind.body);
        bodies[0].clone()
    }

    /// Cuts after each event and each point, and within each. Every third cut is followed by another.
    async fn cut_everywhere(&self, mut kind: StreamKind) {
        // A stream whose first token shows nothing would be started again, with other ids.
        kind.body["allowed_token_ids"] = Value::from_iter(b'a'..=b'z');
        let whole = self.survive(&kind, &[]).await;
        kind.check(&whole);
        let events = Vec::from_iter(whole.split_inclusive("\n\n"));
        // Until the first point the client has had nothing, and the request is simply sent again.
        let first_point = events.iter().position(|event| event.starts_with(':')).unwrap();
        for halves in 2 * (first_point + 1)..2 * events.len() {
            let cuts = [halves, halves % 11];
            self.survive(&kind, &cuts[..if halves % 3 == 0 { 2 } else { 1 }]).await;
        }
        self.proxy.wait_for_load(0).await;
    }
}

#[tokio::test]
async fn chats_and_completions_survive_a_cut_anywhere() {
    let fleet = CutFleet::start().await;
    let more = json!({"n": 2, "max_tokens": 4, "logprobs": true, "frequency_penalty": 1});
    fleet.cut_everywhere(kinds::chat(more, "top_logprobs")).await;
    fleet.cut_everywhere(kinds::completion(json!({"echo": true, "max_tokens": 6}), "sea")).await;
}

#[tokio::test]
async fn every_kind_of_stream_survives_two_cuts() {
    let fleet = CutFleet::start().await;
    let all = [kinds::chats(), kinds::completions(), kinds::messages(), kinds::responses()];
    for mut kind in all.into_iter().flatten() {
        kind.body.as_object_mut().unwrap().entry("seed").or_insert(1.into());
        let events = fleet.survive(&kind, &[]).await.matches("\n\n").count();
        // The first cut is late, since a tool call shows nothing until its name is whole.
        fleet.survive(&kind, &[events / 4 * 6 + 1, events / 6]).await;
    }
}

#[tokio::test]
async fn a_resumed_stream_is_charged_once_and_gets_no_usage_that_it_did_not_ask_for() {
    let fleet = CutFleet::start().await;
    let kind = kinds::chat(json!({"stream_options": null, "allowed_token_ids": [97, 98]}), "");
    let mut charges = Vec::new();
    for cuts in [&[][..], &[20, 12], &[usize::MAX]] {
        fleet.cutter.order(cuts);
        let request = fetch(fleet.proxy.post(kind.path).json(&kind.body));
        let ((_, seen), charge) = fleet.proxy.charge_for(request).await;
        assert!(text_of(&seen).len() == 20 && !seen.contains("usage"), "{cuts:?}: {seen}");
        assert_eq!(fleet.cutter.bodies().len(), cuts.len() + 1);
        charges.push(charge);
    }
    assert_eq!(charges, [Charge::exact(charges[0].prompt, 0, 20); 3]);
}

#[tokio::test]
async fn messages_survive_a_cut_anywhere() {
    let more = json!({"thinking": {"type": "adaptive"}, "max_tokens": 6});
    CutFleet::start().await.cut_everywhere(kinds::message(more, "thinking_delta")).await;
}

#[tokio::test]
async fn responses_survive_a_cut_anywhere() {
    let more = json!({"top_logprobs": 1, "max_output_tokens": 6});
    CutFleet::start().await.cut_everywhere(kinds::response(more, "output_text.delta")).await;
}

#[tokio::test]
async fn a_client_can_neither_ask_for_points_nor_send_a_state() {
    let fleet = CutFleet::start().await;
    let kind = kinds::chat(json!({}), "[DONE]");
    let written = fleet.survive(&kind, &[]).await;
    let mut state = ResumeState::default();
    let points = written.split_inclusive("\n\n").filter_map(|at| ResumePoint::parse(at.as_bytes()));
    points.take(3).for_each(|point| state.push(point));
    let state = state.to_bytes();

    let request = || fleet.proxy.post(kind.path).header(header::RESUMABLE, VERSION);
    let forged = [&state, kind.body.to_string().as_bytes()].concat();
    assert_eq!(fetch(request().header(header::RESUME, state.len()).body(forged)).await.0, 400);
    // A replica that saw this header would answer 409.
    let response = request().header(header::RESUME, 5).json(&kind.body).send().await.unwrap();
    assert!(!response.headers().contains_key(header::RESUMABLE));
    let seen = response.text().await.unwrap();
    kind.check(&seen);
    assert!(seen.lines().all(|line| !line.starts_with(':')), "{seen}");
}
