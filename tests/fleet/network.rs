//! Host names and loopback machines that a test controls, through the library in network.c.

use std::ffi::OsString;
use std::process::Command;

use tempfile::TempDir;

use crate::common::{repository, run};
use crate::support::{Mock, Proxy};

pub struct Network {
    folder: TempDir,
}

impl Network {
    pub async fn new() -> Self {
        let folder = tempfile::tempdir().unwrap();
        let mut compile = Command::new("cc");
        compile.args(["-shared", "-fPIC", "-Wall", "-Wextra", "-Werror", "-o"]);
        compile.arg(folder.path().join("network.so")).arg(repository("tests/fleet/network.c"));
        run(compile.arg("-ldl")).await.unwrap();
        Self { folder }
    }

    /// Mocks on one port of 127.0.0.1, 127.0.0.2 and so on.
    pub async fn machines<const N: usize>() -> [Mock; N] {
        let mut mocks = vec![Mock::start().await];
        let port = mocks[0].address.port();
        for last in 2..=N as u8 {
            mocks.push(Mock::start_at(([127, 0, 0, last], port).into()).await);
        }
        mocks.try_into().ok().unwrap()
    }

    /// Makes `name` resolve to `machines`. With none, the name stops resolving.
    pub fn point(&self, name: &str, machines: &[&Mock]) {
        let lines: String =
            machines.iter().map(|mock| format!("{}\n", mock.address.ip())).collect();
        let draft = self.folder.path().join("draft");
        std::fs::write(&draft, lines).unwrap();
        std::fs::rename(draft, self.folder.path().join(name)).unwrap();
    }

    pub fn environment(&self) -> Vec<(&'static str, OsString)> {
        let folder = self.folder.path();
        vec![("LD_PRELOAD", folder.join("network.so").into()), ("TEST_HOSTS", folder.into())]
    }

    pub async fn proxy(&self, config: &str) -> Proxy {
        Proxy::with_environment(config, &self.environment()).await
    }
}
