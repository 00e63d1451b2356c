//! A server under measurement, and what the kernel says it has used.

use std::fs;
use std::net::TcpListener;
use std::process::{Child, Command, Stdio};

use anyhow::Context;
use nix::time::{clock_getcpuclockid, clock_gettime};
use nix::unistd::Pid;

/// Killed on drop.
pub struct ServerProcess(Child);

impl ServerProcess {
    pub fn spawn(command: &mut Command) -> anyhow::Result<Self> {
        let child =
            command.stdin(Stdio::null()).stdout(Stdio::null()).stderr(Stdio::null()).spawn();
        Ok(Self(
            child.with_context(|| format!("cannot start {}", command.get_program().display()))?,
        ))
    }

    pub fn is_running(&mut self) -> anyhow::Result<bool> {
        Ok(self.0.try_wait()?.is_none())
    }

    /// User and system time, over all threads.
    pub fn cpu_seconds(&self) -> anyhow::Result<f64> {
        let time = clock_gettime(clock_getcpuclockid(Pid::from_raw(self.0.id() as i32))?)?;
        Ok(std::time::Duration::from(time).as_secs_f64())
    }

    /// `field` is `VmRSS` for now, or `VmHWM` for the peak.
    pub fn memory_kb(&self, field: &str) -> anyhow::Result<f64> {
        let status = fs::read_to_string(format!("/proc/{}/status", self.0.id()))?;
        let value =
            status.lines().find_map(|line| line.strip_prefix(field)?.split_whitespace().nth(1));
        Ok(value.context("the server has exited")?.parse()?)
    }
}

impl Drop for ServerProcess {
    fn drop(&mut self) {
        let _ = self.0.kill();
        let _ = self.0.wait();
    }
}

pub fn free_port() -> anyhow::Result<u16> {
    Ok(TcpListener::bind("127.0.0.1:0")?.local_addr()?.port())
}
