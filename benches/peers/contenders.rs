//! How each proxy is started: one thread, loopback only, tuned for streaming.

use std::fmt;
use std::path::Path;
use std::process::Command;
use std::time::{Duration, Instant};

use anyhow::ensure;
use clap::ValueEnum;
use serde_json::json;
use tempfile::TempDir;

use crate::process::{ServerProcess, free_port};
use crate::tls::{self, CERTIFICATE_FILE, KEY_FILE};

pub const PLIMSOLL: &str = env!("CARGO_BIN_EXE_plimsoll");
pub const MODEL: &str = "modelled";
const TOOLS: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/target/tools");

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, ValueEnum)]
pub enum Contender {
    /// least_loaded, with the default log line for each request
    Plimsoll,
    PlimsollLeastDelay,
    /// least_loaded with no access log, as the peers run
    PlimsollQuiet,
    /// least_conn
    Nginx,
    /// leastconn
    Haproxy,
    /// power_of_two
    VllmRouter,
    /// cache_aware
    SglangRouter,
    /// cache_aware
    Smg,
    /// Another Plimsoll binary, with its defaults
    #[value(skip)]
    Build(&'static str),
}

impl fmt::Display for Contender {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Build(path) => f.pad(path),
            _ => f.pad(self.to_possible_value().expect("only builds are skipped").get_name()),
        }
    }
}

pub struct RunningProxy {
    pub server: ServerProcess,
    pub url: String,
    _folder: TempDir,
}

impl Contender {
    pub fn serves_tls(self) -> bool {
        self != Self::VllmRouter
    }

    /// Returns once a request has gone through. `cores` is a list for `taskset`.
    pub async fn start(
        self,
        upstreams: &[u16],
        cores: &str,
        tls: bool,
    ) -> anyhow::Result<RunningProxy> {
        let (folder, port) = (tempfile::tempdir()?, free_port()?);
        let mut command = Command::new("taskset");
        command.args(["--cpu-list", cores]).env("TOKIO_WORKER_THREADS", "1").current_dir(&folder);
        self.configure(&mut command, folder.path(), port, upstreams, tls)?;
        tls::write_files(folder.path())?;
        let mut proxy = RunningProxy {
            server: ServerProcess::spawn(&mut command)?,
            url: format!("{}://127.0.0.1:{port}", if tls { "https" } else { "http" }),
            _folder: folder,
        };

        let client = tls::client()?.timeout(Duration::from_secs(5)).build()?;
        let body = json!({"model": MODEL, "messages": [{"role": "user", "content": "Hello"}], "max_tokens": 1});
        let deadline = Instant::now() + Duration::from_secs(30);
        let url = format!("{}/v1/chat/completions", proxy.url);
        let request = || client.post(&url).json(&body).send();
        while !request().await.is_ok_and(|response| response.status().is_success()) {
            let may_yet = proxy.server.is_running()? && Instant::now() < deadline;
            ensure!(may_yet, "{self} did not start; `./run peers` installs it");
            tokio::time::sleep(Duration::from_millis(50)).await;
        }
        Ok(proxy)
    }

    fn configure(
        self,
        command: &mut Command,
        folder: &Path,
        port: u16,
        upstreams: &[u16],
        tls: bool,
    ) -> anyhow::Result<()> {
        let with_tls = |setting: String| if tls { setting } else { String::new() };
        let each = |line: fn(&u16) -> String| upstreams.iter().map(line).collect::<String>();
        let config = folder.join("config");
        match self {
            Self::Plimsoll | Self::PlimsollLeastDelay | Self::PlimsollQuiet | Self::Build(_) => {
                let policy =
                    if self == Self::PlimsollLeastDelay { "least_delay" } else { "least_loaded" };
                let tables = each(|port| format!("[[upstream]]\nurl = '127.0.0.1:{port}'\n"));
                let settings = format!(
                    "listen = '127.0.0.1:{port}'\npolicy = '{policy}'\nthreads = 1\nadmin.listen = '127.0.0.1:0'"
                );
                let tls =
                    with_tls(format!("[tls]\ncert = '{CERTIFICATE_FILE}'\nkey = '{KEY_FILE}'"));
                std::fs::write(&config, format!("{settings}\n{tls}\n{tables}"))?;
                let binary = if let Self::Build(path) = self { path } else { PLIMSOLL };
                command.args([binary, "proxy", "--config"]).arg(config);
                command.envs(
                    (self == Self::PlimsollQuiet).then_some(("PLIMSOLL_LOG", "plimsoll=warn")),
                );
            }
            Self::Nginx => {
                let servers = each(|port| format!("server 127.0.0.1:{port};"));
                let tls = with_tls(format!(
                    "ssl; ssl_certificate {CERTIFICATE_FILE}; ssl_certificate_key {KEY_FILE}"
                ));
                let text = format!(
                    "daemon off; master_process off; user root; pid pid; events {{ worker_connections 30000; }}
                    http {{
                        access_log off; keepalive_requests 100000000;
                        client_max_body_size 64m; client_body_buffer_size 16m;
                        upstream fleet {{ least_conn; {servers} keepalive 256; keepalive_requests 100000000; }}
                        server {{ listen 127.0.0.1:{port} backlog=4096 {tls}; location / {{
                            proxy_pass http://fleet; proxy_http_version 1.1; proxy_set_header Connection '';
                            proxy_buffering off; proxy_read_timeout 1h;
                        }} }}
                    }}"
                );
                std::fs::write(&config, text)?;
                std::fs::create_dir_all(folder.join("var/tmp/nginx"))?;
                command
                    .arg(format!("{TOOLS}/nginx/sbin/nginx"))
                    .args(["-e", "stderr", "-p"])
                    .arg(folder)
                    .arg("-c")
                    .arg(config);
            }
            Self::Haproxy => {
                let servers = each(|port| format!(" server s{port} 127.0.0.1:{port}\n"));
                let tls = with_tls(format!("ssl crt {CERTIFICATE_FILE}"));
                let text = format!(
                    "global\n nbthread 1\nlisten fleet\n bind 127.0.0.1:{port} {tls}\n mode http\n option http-no-delay\n \
                     balance leastconn\n timeout connect 5s\n timeout client 1h\n timeout server 1h\n{servers}"
                );
                std::fs::write(&config, text)?;
                command.args(["haproxy", "-db", "-f"]).arg(config);
            }
            Self::VllmRouter | Self::SglangRouter | Self::Smg => {
                let (program, flags) = match self {
                    Self::VllmRouter => ("vllm-router", "--policy power_of_two"),
                    Self::SglangRouter => {
                        ("python", "-m sglang_router.launch_router --policy cache_aware")
                    }
                    _ => (
                        "python",
                        "-m smg.launch_router --disable-tokenizer-autoload --policy cache_aware",
                    ),
                };
                command
                    .arg(format!("{TOOLS}/{self}/bin/{program}"))
                    .args(flags.split(' '))
                    .env("HF_HUB_OFFLINE", "1");
                command.args([
                    "--host",
                    "127.0.0.1",
                    "--port",
                    &port.to_string(),
                    "--log-level",
                    "error",
                ]);
                command.args([
                    "--prometheus-host",
                    "127.0.0.1",
                    "--prometheus-port",
                    &free_port()?.to_string(),
                ]);
                if tls {
                    command.args(["--tls-cert-path", CERTIFICATE_FILE, "--tls-key-path", KEY_FILE]);
                }
                command.args(["--worker-startup-check-interval", "1", "--worker-urls"]);
                command.args(upstreams.iter().map(|port| format!("http://127.0.0.1:{port}")));
            }
        }
        Ok(())
    }
}
