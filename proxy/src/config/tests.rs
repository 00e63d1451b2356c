//! Loading a configuration, and the report of each mistake.

use std::time::Duration;

use plimsoll_routing::PolicyKind;

use super::{BaseUrl, ConfigSource, ProxyConfig};

pub const UPSTREAM: &str = "[[upstream]]\nurl = '127.0.0.1:8001'\n";

fn load_with(flags: ConfigSource, text: &str) -> Result<ProxyConfig, String> {
    let file = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&file, text).unwrap();
    let config = Some(file.path().to_owned());
    let loaded = ConfigSource { config, ..flags }.load();
    loaded.map_err(|why| why.to_string().replace(file.path().to_str().unwrap(), "f"))
}

pub fn load(text: &str) -> Result<ProxyConfig, String> {
    load_with(ConfigSource::default(), text)
}

#[test]
fn a_url_is_read_as_people_write_it() {
    for (written, meant) in [
        ("gpu1:8001", "http://gpu1:8001"),
        (" HTTP://GPU1:8001/ ", "http://gpu1:8001"),
        ("http://gpu1:8001/v1", "http://gpu1:8001"),
        ("gpu1:8001/v1/", "http://gpu1:8001"),
        ("https://gpu1:443/team/v1", "https://gpu1/team"),
        ("[::1]:8001", "http://[::1]:8001"),
    ] {
        assert_eq!(written.parse::<BaseUrl>().unwrap().to_string(), meant);
    }
    for wrong in [
        "8001",
        ":8001",
        "http//gpu1:8001",
        "http:/gpu1:8001",
        "grpc://gpu1:8001",
        "gpu1:80010",
        "gpu1:0",
        "gpu1,gpu2",
        "http://${HOST}:8001",
        "gpu1:8001/v1/chat/completions",
        "http://me:hunter2@gpu1",
        "http://gpu1?key=hunter2",
    ] {
        let why = wrong.parse::<BaseUrl>().expect_err(wrong);
        assert!(!why.contains("hunter2"), "{why}");
    }
}

#[test]
fn flags_override_the_file_and_the_file_overrides_defaults() {
    let text = format!(
        "listen = 81\npolicy = 'round_robin'\n[queue]\nmax_requests = 0\n\
         [timeouts]\nidle = '5s'\n[limits]\nmax_body_bytes = '1MiB'\n{UPSTREAM}weight = 2\n"
    );
    let listen = Some(([127, 0, 0, 1], 82).into());
    let flags = ConfigSource { listen, ..ConfigSource::default() };
    let config = load_with(flags, &text).unwrap();
    assert_eq!(Some(config.listen), listen);
    assert_eq!(config.routing.policy, PolicyKind::RoundRobin);
    assert_eq!(config.routing.max_queued, 0);
    assert_eq!(config.timeouts.idle, Duration::from_secs(5));
    assert_eq!(config.timeouts.connect, ProxyConfig::default().timeouts.connect);
    assert_eq!(config.limits.max_body_bytes, 1 << 20);
    assert_eq!(config.upstreams[0].weight, 2.0);
}

#[test]
fn the_example_of_defaults_is_true() {
    let example = load(include_str!("../../../configs/defaults.toml")).unwrap();
    assert_eq!(format!("{example:#?}"), format!("{:#?}", load(UPSTREAM).unwrap()));
}

#[test]
fn each_mistake_is_reported_once_at_its_line() {
    for (before, after, line, says) in [
        ("policy = 'least-loaded'\n", "", 1, r#"mean "least_loaded""#),
        ("threads = 0\n", "", 1, "from 1 to"),
        ("[admin]\nlisten = '0.0.0.0:9090'\n", "", 1, "needs a token"),
        ("[admin]\nlisten = '0.0.0.0:1'\ntoken = ''\n", "", 3, "empty"),
        ("[admin]\nlisten = 8080\n", "", 1, "cannot both listen"),
        ("listen = '0.0.0.0:8001'\n", "", 3, "is this proxy"),
        ("[limits]\nmax_body_bytes = 64\n", "", 2, "write the unit"),
        ("[limits]\nmax_body_bytes = '2GB'\n", "", 1, "at least"),
        ("", "weight = 0\n", 3, "plimsoll drain"),
        ("", "max_in_flight = '8'\n", 3, "without quotes"),
        ("", "name = 'a b'\n", 3, "letters"),
        ("", "ca_file = 'missing.pem'\n", 3, "cannot read"),
        ("", "discovery = 'kubernetes'\n", 2, "must name a Service"),
        ("", "policy = 'round_robin'\n", 3, "belongs at the top"),
        ("", "[[upstream]]\nurl = '127.0.0.1:8001/v1'\n", 4, "twice"),
    ] {
        let report = load(&format!("{before}{UPSTREAM}{after}")).unwrap_err();
        assert!(report.starts_with(&format!("f:{line}: ")), "{report}");
        assert!(report.contains(says), "{report}");
    }
}

#[test]
fn each_mistake_in_a_key_is_reported_without_its_secret() {
    const KEY: &str = "[[key]]\nname = 'a'\nsecret = 'hunter2'\n";
    for (before, after, line, says) in [
        ("", "tokens_per_min = 1", 4, "mean `tokens_per_minute`"),
        ("", "requests_per_minute = 0", 4, "leave it out"),
        ("", "priority = 'hihg'", 4, r#"mean "high""#),
        ("", "models = []", 4, "is empty"),
        ("", "models = ['gpt-*']", 4, "wildcard"),
        ("", "[[key]]\nname = 'a'\nsecret = 'b'", 5, "several secrets"),
        ("", "[[key]]\nname = 'b'\nsecret = 'hunter2'", 6, "that of the key a"),
        ("", "[[key]]\nname = 'b'", 4, "`secret` in [[key]]: is required"),
        ("api_keys = 'hunter2'\n", "", 4, "`api_keys`"),
    ] {
        let report = load(&format!("{before}{KEY}{after}\n{UPSTREAM}")).unwrap_err();
        assert!(report.starts_with(&format!("f:{line}: ")), "{report}");
        assert!(report.contains(says) && !report.contains("hunter2"), "{report}");
    }
    let misspelt = load(&format!("{KEY}models = 'chta'\n{UPSTREAM}models = 'chat'")).unwrap();
    assert!(misspelt.warnings()[0].ends_with("did you mean `chat`?"));
}

#[test]
fn a_file_without_upstreams_is_refused() {
    for text in ["", "upstream = []"] {
        assert!(load(text).unwrap_err().contains("one is required"));
    }
}

#[test]
fn a_flag_cannot_open_the_admin_port_without_a_token() {
    let flags = || ConfigSource {
        admin: Some(([0, 0, 0, 0], 9090).into()),
        upstream: vec!["127.0.0.1:8002".into()],
        ..ConfigSource::default()
    };
    assert!(flags().load().unwrap_err().to_string().contains("token"));
    assert!(load_with(flags(), UPSTREAM).unwrap_err().contains("token"));
    load_with(flags(), &format!("[admin]\ntoken = 't'\n{UPSTREAM}")).unwrap();
}
