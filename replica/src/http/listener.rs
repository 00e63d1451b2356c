//! Accepts connections, and on draining waits for those that are in the middle of a request.

use std::convert::Infallible;
use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use futures::FutureExt;
use hyper::server::conn::http1;
use hyper::service::service_fn;
use hyper_util::rt::TokioIo;
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::watch;

use super::connection::ClientStream;
use super::timeout::ClientTimer;
use super::{ServerState, routes};

/// Bounds a request's head, and the response bytes queued for a client that reads slowly.
const MAX_CONNECTION_BUFFER: usize = 64 << 10;
/// Lets descriptors free up after `accept` fails for lack of them.
const ACCEPT_BACKOFF: Duration = Duration::from_millis(100);

/// Returns when the server has drained. It accepts until then, so that probes get an answer.
pub async fn serve(server: Arc<ServerState>, listener: TcpListener) {
    // Each connection holds a receiver, so the channel is closed when none is open.
    let connections = watch::Sender::new(());
    let mut drained = pin!(async {
        server.draining.cancelled().await;
        connections.closed().await;
    });
    loop {
        let accepted = tokio::select! {
            () = &mut drained => return,
            accepted = listener.accept() => accepted,
        };
        match accepted {
            // A connection made while draining gets only probes and 503s, so it is not waited for.
            Ok((stream, _)) if server.draining.is_cancelled() => {
                tokio::spawn(serve_connection(server.clone(), stream, None));
            }
            Ok((stream, _)) => {
                tokio::spawn(serve_connection(
                    server.clone(),
                    stream,
                    Some(connections.subscribe()),
                ));
            }
            Err(error) => {
                tracing::warn!("cannot accept a connection: {error}");
                tokio::time::sleep(ACCEPT_BACKOFF).await;
            }
        }
    }
}

/// The drain waits for the connection while `open_guard` lives. Without one, it serves one request.
async fn serve_connection(
    server: Arc<ServerState>,
    stream: TcpStream,
    open_guard: Option<watch::Receiver<()>>,
) {
    let keep_alive = open_guard.is_some();
    let timer = ClientTimer::default();
    let io = TokioIo::new(ClientStream::new(stream, timer.clone(), server.client_timeout));
    let service =
        service_fn(|request| routes::respond(&server, &timer, request).map(Ok::<_, Infallible>));
    let mut connection = pin!(
        http1::Builder::new()
            .timer(timer.clone())
            .header_read_timeout(server.client_timeout)
            .max_header_size(MAX_CONNECTION_BUFFER)
            .max_buf_size(MAX_CONNECTION_BUFFER)
            .keep_alive(keep_alive)
            .serve_connection(io, service)
    );
    // The connection has a token of its own, since polling the shared one
    // would take a shared lock for every event sent.
    let draining = server.draining.child_token();
    let ended = tokio::select! {
        biased;
        ended = &mut connection => ended,
        () = draining.cancelled(), if keep_alive => {
            connection.as_mut().graceful_shutdown();
            connection.await
        }
    };
    if let Err(error) = ended {
        tracing::debug!("a connection ended: {error}");
    }
}
