//! `[::]`, which the chart gives both servers, on machines with and without IPv6.

use crate::network::Network;
use crate::replica::model_folder;
use crate::support::{Mock, Process, client};

#[tokio::test]
async fn the_ipv6_wildcard_takes_every_family_that_the_machine_has() {
    let (network, folder) = (Network::new().await, model_folder());
    let model = folder.path().to_str().unwrap();
    let upstream = Mock::start().await;
    let url = upstream.url();
    let proxy = ["proxy", "--upstream", &url, "--admin", "0"];
    let replica = ["replica", "--device=cpu", "--random-weights", "--model", model];
    let has_ipv6 = std::net::TcpListener::bind("[::1]:0").is_ok();
    for (args, hides_ipv6) in [(proxy, false), (proxy, true), (replica, false), (replica, true)] {
        let mut command = Process::command();
        command.args(args).args(["--listen", "[::]:0"]).envs(network.environment());
        let process = Process::spawn(command.envs(hides_ipv6.then_some(("TEST_NO_IPV6", "1"))));
        let url = process.word_after("listening on ").await;
        let (_, port) = url.rsplit_once(':').unwrap();
        for (host, is_served) in [("127.0.0.1", true), ("[::1]", has_ipv6 && !hides_ipv6)] {
            let answer = client().get(format!("http://{host}:{port}/load")).send().await;
            assert_eq!(answer.is_ok(), is_served, "{args:?} at {host}");
        }
    }
}
