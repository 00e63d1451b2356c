//! Settings, loading, draining and exit.

use nix::sys::signal::Signal;
use nix::sys::stat::Mode;
use plimsoll_protocol::sse;
use tokio::io::{AsyncReadExt, AsyncWriteExt};

use crate::replica::{TestReplica, answer, command, completion, head, model_folder, refusal};
use crate::support::{Process, eventually};

#[tokio::test]
async fn it_listens_but_is_unhealthy_until_the_model_is_loaded() {
    let folder = model_folder();
    // Loading waits at this pipe until the test writes the template into it.
    let pipe = folder.path().join("chat_template.jinja");
    nix::unistd::mkfifo(&pipe, Mode::S_IRWXU).unwrap();
    let replica = TestReplica::spawn(&mut command(folder.path()), folder).await;
    for request in
        [replica.get("/health"), replica.get("/ready"), replica.complete(&completion(1, false))]
    {
        assert_eq!(refusal(request, 503).await, "The model is loading.");
    }
    replica.wait_for("server_load", 0).await;
    std::fs::write(pipe, "{{ messages }}").unwrap();
    let replica = replica.ready().await;
    assert_eq!(replica.status("/health").await, 200);
    let models = answer(replica.get("/v1/models")).await;
    assert_eq!([&models["data"][0]["id"], &models["data"][0]["owned_by"]], ["tiny", "plimsoll"]);
}

#[tokio::test]
async fn sigterm_refuses_new_work_and_exits_when_the_last_request_ends() {
    let mut replica = TestReplica::start(&["--max-running", "1"]).await;
    let blocker = replica.open_endless_stream().await;
    let queued = tokio::spawn(replica.complete(&completion(20, true)).send());
    let body = completion(2, false).to_string();
    let mut uploading = replica.send_raw(head(body.len())).await;
    let _idle = replica.send_raw("").await;
    let _pushed = replica.get("/load").header("accept", sse::CONTENT_TYPE).send().await.unwrap();
    replica.wait_for("server_load", 3).await;

    replica.process.signal(Signal::SIGTERM);
    let unready = async || replica.get("/ready").send().await.is_ok_and(|r| r.status() == 503);
    eventually("it is unready", unready).await;
    replica.client = crate::support::client();
    assert_eq!(replica.status("/health").await, 200);
    assert!(refusal(replica.complete(&completion(1, false)), 503).await.contains("shutting down"));
    drop(blocker);
    assert!(queued.await.unwrap().unwrap().text().await.unwrap().ends_with("data: [DONE]\n\n"));

    assert!(replica.process.is_running());
    uploading.write_all(body.as_bytes()).await.unwrap();
    let mut response = String::new();
    uploading.read_to_string(&mut response).await.unwrap();
    assert!(response.contains(r#""completion_tokens":2"#), "{response}");
    assert!(replica.process.exit_status().await.success());
}

#[tokio::test]
async fn sigterm_does_not_wait_for_a_model_that_is_loading() {
    let folder = model_folder();
    nix::unistd::mkfifo(&folder.path().join("chat_template.jinja"), Mode::S_IRWXU).unwrap();
    let mut replica = TestReplica::spawn(&mut command(folder.path()), folder).await;
    replica.process.signal(Signal::SIGTERM);
    assert!(replica.process.exit_status().await.success());
}

#[tokio::test]
async fn a_stream_that_outlasts_the_drain_is_broken_not_ended() {
    let mut replica = TestReplica::start(&["--drain-timeout", "100ms"]).await;
    let stream = replica.open_endless_stream().await;
    replica.process.signal(Signal::SIGTERM);
    assert!(stream.bytes().await.is_err());
    assert!(!replica.process.exit_status().await.success());
}

#[tokio::test]
async fn a_model_that_cannot_load_ends_the_process_with_the_reason() {
    let folder = model_folder();
    std::fs::write(folder.path().join("generation_config.json"), "{").unwrap();
    let mut process = Process::spawn(&mut command(folder.path()));
    assert!(!process.exit_status().await.success());
    eventually("it names the file", async || process.log().contains("generation_config.json"))
        .await;
}

#[tokio::test]
async fn a_settings_file_works_from_any_folder_and_flags_override_it() {
    let folder = model_folder();
    let path = folder.path().join("replica.toml");
    let settings = "\u{feff}model = \".\"\r\nlisten = \"127.0.0.1:0\"\r\nrandom_weights = true\r\n\
                    threads = 1\r\nserved_model_name = [\"a\", \"b\"]\r\nmax_model_len = 64\r\n\
                    device = \"cpu\"\r\napi_keys = [\"one\", \"two\"]\r\n";
    std::fs::write(&path, settings).unwrap();
    let mut command = Process::command();
    command.args(["replica", "--max-model-len", "32", "--config"]).arg(&path);
    let replica = TestReplica::spawn(&mut command, folder).await.ready().await;
    refusal(replica.get("/v1/models"), 401).await;
    let models = answer(replica.get("/v1/models").bearer_auth("two")).await;
    assert_eq!(models["data"][1]["id"], "b");
    assert_eq!(models["data"][1]["max_model_len"], 32);
}

#[test]
fn every_mistake_in_a_settings_file_is_reported_at_once() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("replica.toml");
    std::fs::write(&path, "model = \"m\"\nthread = 2\ndevice = \"tpu\"\nmax_running = 0\n")
        .unwrap();
    for subcommand in ["replica", "check"] {
        let output = Process::command().args([subcommand, "--config"]).arg(&path).output().unwrap();
        let errors = String::from_utf8_lossy(&output.stderr);
        assert!(!output.status.success());
        for expected in ["replica.toml:2", "threads", "replica.toml:3", "replica.toml:4"] {
            assert!(errors.contains(expected), "{expected} is not in {errors}");
        }
    }
}
