//! A TCP relay before a replica, which breaks off streams where a test says.

use std::collections::VecDeque;
use std::io;
use std::sync::{Arc, Mutex};

use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpListener, TcpStream};

const LAST_CHUNK: &[u8] = b"\r\n0\r\n\r\n";

/// Relays that share their orders, since the proxy chooses which of them gets a stream.
#[derive(Clone, Default)]
pub struct Cutter(Arc<Mutex<Orders>>);

#[derive(Default)]
struct Orders {
    /// One for each of the next streams, in halves of an event. Points count as events.
    cuts: VecDeque<usize>,
    /// All that the replicas wrote for the streams since the last orders.
    bodies: Vec<String>,
}

impl Cutter {
    /// Starts a relay to the replica at `url`, and gives its own URL.
    pub async fn relay_to(&self, url: &str) -> String {
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let own_url = format!("http://{}", listener.local_addr().unwrap());
        let (cutter, address) = (self.clone(), url["http://".len()..].to_owned());
        tokio::spawn(async move {
            while let Ok((client, _)) = listener.accept().await {
                tokio::spawn(cutter.clone().serve(client, address.clone()));
            }
        });
        own_url
    }

    pub fn order(&self, cuts: &[usize]) {
        *self.0.lock().unwrap() = Orders { cuts: cuts.to_vec().into(), bodies: Vec::new() };
    }

    pub fn bodies(&self) -> Vec<String> {
        self.0.lock().unwrap().bodies.clone()
    }

    async fn serve(self, mut client: TcpStream, address: String) -> io::Result<()> {
        let mut replica = TcpStream::connect(address).await?;
        client.set_nodelay(true)?;
        replica.set_nodelay(true)?;
        let (mut from_client, mut to_client) = client.split();
        let (mut from_replica, mut to_replica) = replica.split();
        let responses = async {
            let mut bytes = Vec::with_capacity(1 << 16);
            while from_replica.read_buf(&mut bytes).await? > 0 {
                let is_stream = is_resumable_stream(&bytes);
                if is_stream && !bytes.ends_with(LAST_CHUNK) {
                    continue;
                }
                if let Some(cut) = is_stream.then(|| self.take_cut(&bytes)).flatten() {
                    return to_client.write_all(&bytes[..cut]).await;
                }
                to_client.write_all(&bytes).await?;
                bytes.clear();
            }
            Ok(())
        };
        tokio::select! {
            copied = tokio::io::copy(&mut from_client, &mut to_replica) => copied.map(drop),
            relayed = responses => relayed,
        }
    }

    /// Records a whole response, and gives the offset at which to cut it, if any.
    fn take_cut(&self, response: &[u8]) -> Option<usize> {
        let response = str::from_utf8(response).unwrap();
        let (head, chunks) = response.split_once("\r\n\r\n").unwrap();
        let mut orders = self.0.lock().unwrap();
        orders.bodies.push(chunks.split("\r\n").skip(1).step_by(2).collect());
        let halves = orders.cuts.pop_front()?;
        let ends = response.match_indices("\n\n").map(|(at, _)| at + 2);
        let bounds = Vec::from_iter([head.len() + 4].into_iter().chain(ends));
        // The last point always stays behind, so that the stream has to be continued.
        let halves = halves.min(2 * (bounds.len() - 1) - 1);
        Some(bounds[halves / 2].midpoint(bounds[halves.div_ceil(2)]))
    }
}

fn is_resumable_stream(response: &[u8]) -> bool {
    let head = String::from_utf8_lossy(&response[..response.len().min(400)]);
    head.starts_with("HTTP/1.1 200")
        && head.contains("x-plimsoll-resumable")
        && head.contains("text/event-stream")
}
