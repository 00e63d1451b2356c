//! `plimsoll status`, `usage`, `drain`, `resume` and `reload`.

use std::{
    io::{self, IsTerminal, Write},
    thread::sleep,
    time::{Duration, Instant},
};

use anyhow::{Context, anyhow, bail};
use reqwest::blocking::{Client, RequestBuilder};
use serde::de::DeserializeOwned;
use serde_json::Value;

use super::{
    api::{DrainRequest, DrainResponse, FleetStatus},
    table,
    usage::UsageReport,
    usage_table,
};
use crate::config::{ADMIN_TOKEN_VARIABLE, BaseUrl, DEFAULT_ADMIN};

const CLEAR_SCREEN: &str = "\x1b[H\x1b[2J";
/// `drain --move` reports what is left once no request has left for this long.
const MOVES_STALL_AFTER: Duration = Duration::from_secs(2);

#[derive(Debug, clap::Args)]
pub struct AdminArgs {
    /// The proxy's admin port; its token, if it has one, is read from PLIMSOLL_ADMIN_TOKEN
    #[arg(long, value_name = "ADDR", default_value = DEFAULT_ADMIN, value_parser = admin_url)]
    admin: BaseUrl,
}

#[derive(Debug, clap::Args)]
pub struct StatusArgs {
    /// Show it again every second
    #[arg(long)]
    watch: bool,
    /// Print one line of JSON
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    admin: AdminArgs,
}

#[derive(Debug, clap::Args)]
pub struct UsageArgs {
    /// Print one line of JSON
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    admin: AdminArgs,
}

#[derive(Debug, clap::Args)]
pub struct UpstreamArgs {
    /// The upstream's URL or name, as `plimsoll status` shows it
    #[arg(value_name = "URL")]
    upstream: String,
    #[command(flatten)]
    admin: AdminArgs,
}

#[derive(Debug, clap::Args)]
pub struct DrainArgs {
    #[command(flatten)]
    target: UpstreamArgs,
    /// Move its open requests to other upstreams, and say how many are left
    #[arg(long = "move")]
    moves: bool,
    /// Return only when this proxy has no request left on it
    #[arg(long)]
    wait: bool,
}

#[derive(Debug, clap::Args)]
pub struct ResumeArgs {
    #[command(flatten)]
    target: UpstreamArgs,
    /// Return only when it can serve
    #[arg(long)]
    wait: bool,
}

pub fn status(args: StatusArgs) -> anyhow::Result<()> {
    let admin = AdminClient::new(&args.admin)?;
    let redraws = args.watch && !args.json && io::stdout().is_terminal();
    loop {
        let shown = admin.status().and_then(|status| match args.json {
            true => Ok(serde_json::to_string(&status)?),
            false => Ok(table::render(&status)),
        });
        // A watch shows an error and goes on, so that it outlasts a restart of the proxy.
        let text = match shown {
            Err(why) if redraws => format!("{why:#}"),
            shown => shown?,
        };
        let clear = if redraws { CLEAR_SCREEN } else { "" };
        if !print(&format!("{clear}{text}"))? || !args.watch {
            return Ok(());
        }
        sleep(Duration::from_secs(1));
    }
}

pub fn usage(args: UsageArgs) -> anyhow::Result<()> {
    let admin = AdminClient::new(&args.admin)?;
    let report: UsageReport = admin.send(admin.client.get(format!("{}/usage", admin.url)))?;
    print(&if args.json { serde_json::to_string(&report)? } else { usage_table::render(&report) })?;
    Ok(())
}

/// Gives `false` if the reader has left, as `head` does, which is no error.
fn print(text: &str) -> io::Result<bool> {
    match writeln!(io::stdout(), "{text}") {
        Err(why) if why.kind() == io::ErrorKind::BrokenPipe => Ok(false),
        written => written.map(|()| true),
    }
}

pub fn drain(args: DrainArgs) -> anyhow::Result<()> {
    let admin = AdminClient::new(&args.target.admin)?;
    let request = DrainRequest { upstream: args.target.upstream, moves: args.moves };
    let names = admin.set_drained("/drain", &request)?;
    let listed = names.join(", ");
    println!("{listed}: no new requests");
    let in_flight = |status: &FleetStatus| -> u32 {
        let rows = status.upstreams.iter().filter(|row| names.contains(&row.name));
        rows.map(|row| row.in_flight).sum()
    };
    if args.moves {
        let (mut left, mut fell_at) = (u32::MAX, Instant::now());
        admin.wait_until(|status| {
            if std::mem::replace(&mut left, in_flight(status)) > left {
                fell_at = Instant::now();
            }
            left == 0 || fell_at.elapsed() > MOVES_STALL_AFTER
        })?;
        if left > 0 {
            println!(
                "{listed}: {left} still in flight, which will move when they can or finish there"
            );
            if !args.wait {
                return Ok(());
            }
        }
    } else if !args.wait {
        return Ok(());
    }
    admin.wait_until(|status| in_flight(status) == 0)?;
    println!("{listed}: nothing in flight");
    Ok(())
}

pub fn resume(args: ResumeArgs) -> anyhow::Result<()> {
    let admin = AdminClient::new(&args.target.admin)?;
    let request = DrainRequest { upstream: args.target.upstream, moves: false };
    let names = admin.set_drained("/resume", &request)?;
    if args.wait {
        admin.wait_until(|status| {
            let mut rows = status.upstreams.iter();
            rows.all(|row| row.state.can_serve() || !names.contains(&row.name))
        })?;
    }
    println!("{}: resumed", names.join(", "));
    Ok(())
}

pub fn reload(args: AdminArgs) -> anyhow::Result<()> {
    let admin = AdminClient::new(&args)?;
    let response: Value = admin.send(admin.client.post(format!("{}/reload", admin.url)))?;
    println!("reloaded; upstreams in the file: {}", response["upstreams"]);
    Ok(())
}

/// Parses `--admin`, which takes a host name too, besides all that the proxy's own `--admin` takes.
fn admin_url(text: &str) -> Result<BaseUrl, String> {
    let address = plimsoll_settings::listen_address(text);
    address.map_or(text.to_owned(), |address| address.to_string()).parse()
}

struct AdminClient {
    url: BaseUrl,
    client: Client,
}

impl AdminClient {
    fn new(args: &AdminArgs) -> anyhow::Result<Self> {
        // The token must not pass through whatever HTTP_PROXY names.
        let mut client = Client::builder().no_proxy().timeout(Duration::from_secs(30));
        if !args.admin.tls {
            // This spares loading the system's certificates, which a small image may lack.
            client = client.tls_certs_only([]);
        }
        Ok(Self { url: args.admin.clone(), client: client.build()? })
    }

    fn status(&self) -> anyhow::Result<FleetStatus> {
        self.send(self.client.get(format!("{}/status", self.url)))
    }

    fn set_drained(&self, path: &str, body: &DrainRequest) -> anyhow::Result<Vec<String>> {
        let request = self.client.post(format!("{}{path}", self.url));
        let response: DrainResponse = self.send(request.json(body))?;
        Ok(response.upstreams)
    }

    fn wait_until(&self, mut condition: impl FnMut(&FleetStatus) -> bool) -> anyhow::Result<()> {
        while !condition(&self.status()?) {
            sleep(Duration::from_millis(50));
        }
        Ok(())
    }

    fn send<T: DeserializeOwned>(&self, mut request: RequestBuilder) -> anyhow::Result<T> {
        let url = &self.url;
        if let Ok(token) = std::env::var(ADMIN_TOKEN_VARIABLE) {
            request = request.bearer_auth(token.trim());
        }
        let response = request.send().map_err(|why| {
            let cause = anyhow!(why).root_cause().to_string();
            anyhow!("no proxy answers at {url} ({cause}); give its admin port with --admin")
        })?;
        let not_admin = || format!("{url} is not a Plimsoll admin port; give that with --admin");
        if response.status().is_success() {
            return response.json().with_context(not_admin);
        }
        // Every response of the admin port has this header, and none of the public port's has.
        if !response.headers().contains_key(http::header::CONTENT_SECURITY_POLICY) {
            bail!(not_admin());
        }
        let wants_token = response.status() == 401;
        let body: Value = response.json().with_context(not_admin)?;
        let message = body["error"]["message"].as_str().with_context(not_admin)?;
        match wants_token {
            true => bail!("{message}; put it in {ADMIN_TOKEN_VARIABLE}"),
            false => bail!("{message}"),
        }
    }
}
