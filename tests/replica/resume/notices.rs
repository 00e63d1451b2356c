//! What a stream says between its tokens: that the replica is draining, or still there.

use std::time::Duration;

use nix::sys::signal::Signal;
use plimsoll_protocol::resume::DRAINING_EVENT;

use super::*;

#[tokio::test]
async fn running_and_waiting_streams_announce_the_drain_and_go_on() {
    let mut replica = start(&["--max-running", "1"]).await;
    let notice = str::from_utf8(DRAINING_EVENT).unwrap();
    let mut running = resumable(&replica, &endless()).send().await.unwrap();
    let kind = kinds::completion(json!({}), "[DONE]");
    let waiting = tokio::spawn(resumable(&replica, &kind).send());
    let plain = tokio::spawn(replica.post(kind.path).json(&kind.body).send());
    replica.wait_for("waiting", 2).await;

    replica.process.signal(Signal::SIGTERM);
    let waiting = waiting.await.unwrap().unwrap();
    let mut seen = Vec::new();
    let goes_on = |seen: &[u8]| {
        let seen = String::from_utf8_lossy(seen);
        seen.split_once(notice).is_some_and(|(_, after)| after.contains("data: "))
    };
    while !goes_on(&seen) {
        seen.extend(running.chunk().await.unwrap().unwrap());
    }
    // It comes between groups.
    groups_of(String::from_utf8_lossy(&seen).split_once(notice).unwrap().0);
    drop(running);

    let stream = waiting.text().await.unwrap();
    kind.check(&shown(&groups_of(stream.strip_prefix(notice).unwrap())));
    let stream = plain.await.unwrap().unwrap().text().await.unwrap();
    assert!(stream.lines().all(|line| !line.starts_with(':')), "{stream}");
    assert!(replica.process.exit_status().await.success());
}

#[tokio::test]
async fn a_message_that_waits_gets_a_ping_that_leaves_the_state_alone() {
    let replica = start(&["--max-running", "1"]).await;
    let running = resumable(&replica, &endless()).send().await.unwrap();
    let kind = kinds::message(json!({}), "message_stop");
    let waiting = tokio::spawn(resumable(&replica, &kind).send());
    replica.wait_for("waiting", 1).await;
    // Stopped, the replica leaves the CPU to other tests while its timer runs out.
    replica.process.signal(Signal::SIGSTOP);
    tokio::time::sleep(Duration::from_secs(10)).await;
    replica.process.signal(Signal::SIGCONT);
    let waiting = waiting.await.unwrap().unwrap();
    drop(running);

    let whole = groups_of(&waiting.text().await.unwrap());
    assert!(whole[0].events.starts_with("event: ping"), "{}", whole[0].events);
    assert_eq!(state_of(&whole[..1]), state_of(&[]));
    kind.check(&shown(&whole));
    assert_eq!(shown(&finish(&replica, &kind, &whole[..4]).await), shown(&whole));
}
