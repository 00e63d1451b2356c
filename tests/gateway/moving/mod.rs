//! Moving requests off real replicas, by `drain --move` and by SIGTERM.

mod replicas;

use nix::sys::signal::Signal;

use crate::support::{Process, Proxy, eventually};
use replicas::{ENDLESS, EndlessStreams, TEMPLATE, TinyReplica, ask};

const STREAMS: usize = 16;

async fn operate(proxy: &Proxy, words: &[&str]) {
    let mut command = Process::command();
    command.args(words).args(["--admin", &proxy.admin_url]);
    assert!(Process::spawn(&mut command).exit_status().await.success());
}

/// A proxy that has opened `count` streams on the first of `fleet`.
async fn streams_on_the_first(fleet: [&TinyReplica; 2], count: usize) -> (Proxy, EndlessStreams) {
    let proxy = Proxy::with_config(&(fleet[0].table(0) + &fleet[1].table(1))).await;
    proxy.wait_for_upstreams(2).await;
    operate(&proxy, &["drain", "1"]).await;
    let streams = EndlessStreams::open(&proxy, count).await;
    (proxy, streams)
}

/// Once every request has ended: this many moves, and no blame on the replica that they left.
async fn assert_only_moves(proxy: &Proxy, moves: usize) {
    proxy.wait_for_load(0).await;
    let counted = format!("plimsoll_moves_total {moves}\n");
    eventually(&counted, async || proxy.admin_text("/metrics").await.contains(&counted)).await;
    let metrics = proxy.admin_text("/metrics").await;
    for name in ["retries", "continuations"] {
        assert!(metrics.contains(&format!("plimsoll_{name}_total 0\n")), "{metrics}");
    }
    assert_eq!(proxy.column("failures").await[0], 0);
}

#[tokio::test]
async fn a_drain_or_sigterm_empties_a_replica_and_changes_no_answer() {
    let new = TinyReplica::start(TEMPLATE, &[]).await;
    for by_signal in [false, true] {
        // The streams take every seat, so the unstreamed requests would wait here for hours.
        let mut old = TinyReplica::start(TEMPLATE, &["--max-running", &STREAMS.to_string()]).await;
        let (proxy, streams) = streams_on_the_first([&old, &new], STREAMS).await;
        let answers: Vec<_> = (0..4).map(|seed| ask(&proxy, seed, 50)).collect();
        proxy.wait_for_report(0, STREAMS as u64 + 4).await;
        operate(&proxy, &["resume", "1"]).await;

        if by_signal {
            old.process.signal(Signal::SIGTERM);
            assert!(old.process.exit_status().await.success());
        } else {
            // Otherwise they could finish here, in the seats that the streams leave.
            old.process.signal(Signal::SIGSTOP);
            operate(&proxy, &["drain", "0", "--move", "--wait"]).await;
            old.process.signal(Signal::SIGCONT);
            proxy.wait_for_report(0, 0).await;
        }
        streams.assert_undisturbed(&new).await;
        for (seed, answer) in answers.into_iter().enumerate() {
            assert_eq!(answer.await.unwrap(), new.answer(seed, 50).await);
        }
        assert_only_moves(&proxy, STREAMS + if by_signal { 0 } else { 4 }).await;
        let has_all = async || proxy.usage().await["total"]["requests"] == STREAMS + 4;
        eventually("each request is counted", has_all).await;
        // A prompt is `user:SEED;`, and each character is a token.
        let prompts = (0..STREAMS).chain(0..4).map(|seed| format!("user:{seed};").len());
        assert_eq!(proxy.usage().await["total"]["prompt_tokens"], prompts.sum::<usize>());
    }
}

#[tokio::test]
async fn sigterm_moves_a_stream_that_has_not_started_and_lets_an_unstreamed_request_finish() {
    let (mut old, new) = tokio::join!(
        TinyReplica::start(TEMPLATE, &["--max-running", "1"]),
        TinyReplica::start(TEMPLATE, &[])
    );
    let (proxy, _) = streams_on_the_first([&old, &new], 0).await;
    let endless = ask(&proxy, 0, ENDLESS);
    old.wait_until_it_runs_one().await;
    let (stream, ()) = tokio::join!(EndlessStreams::open(&proxy, 1), async {
        proxy.wait_for_report(0, 2).await;
        operate(&proxy, &["resume", "1"]).await;
        old.process.signal(Signal::SIGTERM);
    });
    assert_eq!(proxy.column("in_flight").await, [1, 1]);
    endless.abort();
    assert!(old.process.exit_status().await.success());
    stream.assert_undisturbed(&new).await;
    assert_only_moves(&proxy, 1).await;
}

#[tokio::test]
async fn streams_that_no_other_replica_can_take_stay_where_they_are() {
    let reference = TinyReplica::start(TEMPLATE, &[]).await;
    let other_template = TEMPLATE.replace(';', "|");
    for (template, stops_too) in [(other_template.as_str(), false), (TEMPLATE, true)] {
        let (mut old, other) =
            tokio::join!(TinyReplica::start(TEMPLATE, &[]), TinyReplica::start(template, &[]));
        let (proxy, mut streams) = streams_on_the_first([&old, &other], 4).await;
        operate(&proxy, &["resume", "1"]).await;
        if stops_too {
            other.process.signal(Signal::SIGTERM);
            other.process.word_after("draining").await;
        }
        old.process.signal(Signal::SIGTERM);
        eventually("the moves have been refused", async || {
            let is_refused = stops_too || proxy.column("requests").await[1].as_u64() >= Some(4);
            is_refused
                && proxy.column("state").await[0] == "down"
                && proxy.column("in_flight").await == [4, 0]
        })
        .await;
        streams.grow().await;
        assert!(old.process.is_running());
        assert!(proxy.column("requests").await[1].as_u64() <= Some(12), "few moves are tried");
        streams.assert_undisturbed(&reference).await;
        assert!(old.process.exit_status().await.success());
        assert_only_moves(&proxy, 0).await;
    }
}

#[tokio::test]
async fn a_rolling_restart_of_every_replica_loses_nothing() {
    let starting = (0..3).map(|_| TinyReplica::start(TEMPLATE, &[]));
    let mut fleet = futures::future::join_all(starting).await;
    let tables: String = fleet.iter().zip(0..).map(|(replica, name)| replica.table(name)).collect();
    let proxy = Proxy::with_config(&tables).await;
    proxy.wait_for_upstreams(3).await;
    let mut streams = EndlessStreams::open(&proxy, 6).await;
    let mut answers = Vec::new();
    for (index, replica) in fleet.iter_mut().enumerate() {
        replica.process.signal(Signal::SIGTERM);
        answers.push(ask(&proxy, index, 50));
        assert!(replica.process.exit_status().await.success());
        replica.restart();
        operate(&proxy, &["resume", &index.to_string(), "--wait"]).await;
        streams.grow().await;
    }
    streams.assert_undisturbed(&fleet[0]).await;
    for (seed, answer) in answers.into_iter().enumerate() {
        assert_eq!(answer.await.unwrap(), fleet[0].answer(seed, 50).await);
    }
    proxy.wait_for_load(0).await;
    assert_eq!(proxy.column("in_flight").await, [0, 0, 0]);
}
