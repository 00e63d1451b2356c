//! A port that is reserved for a child process, across its restarts.

use std::net::{Ipv4Addr, SocketAddr};
use std::time::Duration;

use anyhow::Context;
use tokio::net::TcpSocket;

/// The socket is bound but never listens, so the child can bind the port too, while the kernel
/// gives it to no outgoing connection between restarts.
pub struct ReservedPort {
    pub address: SocketAddr,
    has_tls: bool,
    _socket: TcpSocket,
}

impl ReservedPort {
    pub fn reserve(address: SocketAddr, has_tls: bool) -> anyhow::Result<Self> {
        let socket = if address.is_ipv4() { TcpSocket::new_v4() } else { TcpSocket::new_v6() }?;
        socket.set_reuseaddr(true)?;
        socket.bind(address).with_context(|| format!("cannot listen on {address}"))?;
        Ok(Self { address: socket.local_addr()?, has_tls, _socket: socket })
    }

    pub fn url(&self) -> String {
        let mut address = self.address;
        if address.ip().is_unspecified() {
            address.set_ip(Ipv4Addr::LOCALHOST.into());
        }
        format!("{}://{address}", if self.has_tls { "https" } else { "http" })
    }

    pub async fn until_ready(&self, client: &reqwest::Client) {
        let url = format!("{}/ready", self.url());
        while !client.get(&url).send().await.is_ok_and(|response| response.status().is_success()) {
            tokio::time::sleep(Duration::from_millis(25)).await;
        }
    }
}
