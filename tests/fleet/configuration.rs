//! Configuration files, `plimsoll check` and the shipped examples.

use std::path::Path;

use serde_json::json;

use crate::common::*;
use crate::support::{Mock, Process, client};

async fn check(path: &Path) -> Result<String, String> {
    let mut command = Process::command();
    command.envs([("PLIMSOLL_ADMIN_TOKEN", "token"), ("REPLICA_KEY", "key")]);
    command.envs(["SEARCH_KEY", "SUPPORT_KEY", "BATCH_KEY"].map(|name| (name, name)));
    run(command.args(["check", "--config"]).arg(path)).await
}

#[tokio::test]
async fn every_example_is_valid_also_as_windows_saves_it() {
    let folder = tempfile::tempdir().unwrap();
    let in_folder = |name: &str| folder.path().join(name);
    write_certificate(folder.path(), "cert");
    write_certificate(folder.path(), "ca");
    std::fs::rename(in_folder("cert-key.pem"), in_folder("key.pem")).unwrap();
    std::fs::write(in_folder("client-keys.txt"), "one\ntwo\n").unwrap();

    let paths =
        std::fs::read_dir(repository("configs")).unwrap().map(|entry| entry.unwrap().path());
    let examples: Vec<_> = paths.filter(|path| path.extension() == Some("toml".as_ref())).collect();
    assert!(examples.len() >= 6);
    for example in examples {
        let text = std::fs::read_to_string(&example).unwrap();
        std::fs::write(in_folder("clean.toml"), &text).unwrap();
        std::fs::write(in_folder("saved.toml"), format!("\u{feff}{}", text.replace('\n', "\r\n")))
            .unwrap();
        let clean = check(&in_folder("clean.toml")).await;
        assert!(clean.is_ok(), "{example:?}: {clean:?}");
        assert_eq!(check(&in_folder("saved.toml")).await, clean);
    }

    std::fs::copy(repository("configs/secure.toml"), in_folder("clean.toml")).unwrap();
    std::fs::rename(in_folder("ca-key.pem"), in_folder("key.pem")).unwrap();
    let mismatch = check(&in_folder("clean.toml")).await.unwrap_err();
    assert!(mismatch.contains("does not go with `cert`"), "{mismatch}");
}

#[tokio::test]
async fn check_fails_with_every_mistake_of_a_proxy_or_a_replica() {
    let file = tempfile::NamedTempFile::new().unwrap();
    for (text, expected) in [
        (
            "polcy = 'x'\n[[upstream]]\nurl = http://a\n",
            [":1: unknown key `polcy`", ":3: text must be quoted"],
        ),
        ("model = 'm'\nthreds = 2\ndevice = 'tpu'\n", [":2: unknown key `threds`", ":3: `device`"]),
    ] {
        std::fs::write(&file, text).unwrap();
        let report = check(file.path()).await.unwrap_err();
        assert!(expected.iter().all(|mistake| report.contains(mistake)), "{report}");
    }
}

#[tokio::test]
async fn flags_and_variables_are_enough_without_a_file() {
    let [a, b] = [Mock::start().await, Mock::start().await];
    let mut command = Process::command();
    command.args(["proxy", "--listen", "0", "--admin", "localhost:0", "--upstream"]);
    command.args([format!("localhost:{}/v1", a.address.port()), b.url() + "/"]);
    command.envs([("PLIMSOLL_API_KEY", "client"), ("PLIMSOLL_UPSTREAM_API_KEY", "replica")]);
    let proxy = Process::spawn(&mut command);
    let url = proxy.word_after("listening on ").await + "/v1/chat/completions";
    let chat = || client().post(&url).json(&json!({"messages": []}));

    assert_eq!(chat().send().await.unwrap().status(), 401);
    crate::support::eventually("both have served", async || {
        assert_eq!(chat().bearer_auth("client").send().await.unwrap().status(), 200);
        !a.posts().is_empty() && !b.posts().is_empty()
    })
    .await;
    assert_eq!(a.posts()[0].path, "/v1/chat/completions");
    assert_eq!(a.posts()[0].header("authorization"), Some("Bearer replica"));
}
