//! A child process that is restarted when it dies, and never outlives `up`.

use std::process::Stdio;
use std::time::{Duration, Instant};

use anyhow::{Context, bail};
use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;
use tokio::process::{Child, Command};

const MIN_BACKOFF: Duration = Duration::from_millis(250);
/// The backoff doubles up to this, and starts over after a child has run for this long.
const MAX_BACKOFF: Duration = Duration::from_secs(30);

pub struct SupervisedProcess {
    name: String,
    command: Command,
    child: Option<Child>,
}

impl SupervisedProcess {
    pub fn new(name: String, mut command: Command) -> Self {
        // The child has a process group of its own, so that Ctrl-C reaches only `up`, which then
        // stops the children in order.
        command.stdin(Stdio::null()).process_group(0);
        // SAFETY: prctl is async-signal-safe, and the closure allocates nothing.
        unsafe { command.pre_exec(|| Ok(nix::sys::prctl::set_pdeathsig(Signal::SIGTERM)?)) };
        Self { name, command, child: None }
    }

    /// A child that dies before it is first `ready` would die again, so that is an error.
    pub async fn start(&mut self, ready: impl Future<Output = ()>) -> anyhow::Result<()> {
        let child = self.spawn()?;
        let status = tokio::select! {
            () = ready => return Ok(()),
            status = child.wait() => status?,
        };
        bail!("{} stopped before it was ready ({status})", self.name)
    }

    /// Restarts the child whenever it exits. It never returns.
    pub async fn keep_running(&mut self) {
        let mut backoff = MIN_BACKOFF;
        loop {
            let since = Instant::now();
            let exit = match self.child.as_mut().map(Child::wait) {
                Some(wait) => {
                    wait.await.map_or_else(|error| error.to_string(), |status| status.to_string())
                }
                None => "it did not start".into(),
            };
            self.child = None;
            if since.elapsed() > MAX_BACKOFF {
                backoff = MIN_BACKOFF;
            }
            tracing::warn!("{} stopped ({exit}); restarting it in {backoff:?}", self.name);
            tokio::time::sleep(backoff).await;
            backoff = MAX_BACKOFF.min(backoff * 2);
            if let Err(error) = self.spawn() {
                tracing::error!("{error:#}");
            }
        }
    }

    /// Asks the child to finish its work, and waits until it has.
    pub async fn stop(&mut self) {
        let Some(child) = &mut self.child else { return };
        if let Some(pid) = child.id() {
            let _ = kill(Pid::from_raw(pid as i32), Signal::SIGTERM);
            let _ = child.wait().await;
        }
    }

    pub async fn kill(&mut self) {
        if let Some(child) = &mut self.child {
            let _ = child.kill().await;
        }
    }

    fn spawn(&mut self) -> anyhow::Result<&mut Child> {
        let child = self.command.spawn().with_context(|| format!("cannot start {}", self.name))?;
        tracing::info!("started {} as process {}", self.name, child.id().unwrap_or_default());
        Ok(self.child.insert(child))
    }
}
