//! Discovery by DNS: a host name stands for all its addresses of one family.

use std::{net::SocketAddr, time::Duration};

use futures::future::select_ok;
use tokio::net::{TcpStream, lookup_host};

use super::{DiscoveryResult, Endpoint};
use crate::{config::BaseUrl, fleet::pacing::Pacing};

const RESOLVE_EVERY: Duration = Duration::from_secs(2);
const CONNECT_TIMEOUT: Duration = Duration::from_secs(1);

pub async fn watch(pacing: &Pacing, url: &BaseUrl, report: impl Fn(DiscoveryResult)) {
    let mut family = FamilyChoice::default();
    loop {
        report(match lookup_host((url.host.as_str(), url.port)).await {
            Ok(addresses) => Ok(family.choose(addresses.collect()).await),
            Err(why) => Err(format!("{} does not resolve: {why}", url.host)),
        });
        pacing.pause(RESOLVE_EVERY).await;
    }
}

/// A name with both families, such as `localhost`, lists each machine twice, and a server often
/// listens on only one. IPv4 is used unless only IPv6 accepts connections.
#[derive(Default)]
struct FamilyChoice {
    uses_ipv6: bool,
}

impl FamilyChoice {
    async fn choose(&mut self, mut addresses: Vec<SocketAddr>) -> Vec<Endpoint> {
        addresses.sort();
        addresses.dedup();
        let (used, other): (Vec<_>, Vec<_>) =
            addresses.into_iter().partition(|address| address.is_ipv6() == self.uses_ipv6);
        let switch = used.is_empty()
            || !other.is_empty() && !any_accepts(&used).await && any_accepts(&other).await;
        self.uses_ipv6 ^= switch;
        let chosen = if switch { other } else { used };
        chosen.into_iter().map(Endpoint::at).collect()
    }
}

async fn any_accepts(addresses: &[SocketAddr]) -> bool {
    let connections = addresses.iter().map(|a| Box::pin(TcpStream::connect(*a)));
    let first = tokio::time::timeout(CONNECT_TIMEOUT, select_ok(connections)).await;
    matches!(first, Ok(Ok(_)))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn the_family_that_answers_is_used() {
        let server = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
        let ipv4 = server.local_addr().unwrap();
        // A socket that is bound and never listens refuses connections, and keeps its port.
        let closed = tokio::net::TcpSocket::new_v4().unwrap();
        closed.bind("127.0.0.1:0".parse().unwrap()).unwrap();
        let port = closed.local_addr().unwrap().port();
        let ipv6 = format!("[::ffff:127.0.0.1]:{port}").parse().unwrap();
        for uses_ipv6 in [false, true] {
            let chosen = FamilyChoice { uses_ipv6 }.choose(vec![ipv6, ipv4, ipv4]).await;
            assert_eq!(chosen, [Endpoint::at(ipv4)]);
        }
        let only = FamilyChoice::default().choose(vec![ipv6]).await;
        assert_eq!(only, [Endpoint::at(ipv6)]);
    }
}
