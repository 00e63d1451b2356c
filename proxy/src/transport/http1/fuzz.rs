//! Compares this module's framing with pingora's, on generated input. `FUZZ_SECONDS` lengthens a run.

use std::time::Duration;

use bytes::{Bytes, BytesMut};
use http::{HeaderMap, Method, Uri, Version};
use pingora::http::RequestHeader;
use pingora::protocols::http::v1::{client, server};
use plimsoll_protocol::fuzz::{self, Fuzzer};
use rand::RngExt;
use rand::seq::IndexedRandom;
use tokio::io::{AsyncWriteExt, duplex};
use tokio::runtime::{Builder, Runtime};
use tokio::time::Instant;

use super::{Http1Connection, empty_stream};
use crate::transport::{Arrival, BodyMemory, HeaderLines, UploadLimits};

const TIMEOUT: Duration = Duration::from_secs(60);
const LIMITS: UploadLimits = UploadLimits {
    max_bytes: 1 << 20,
    max_buffered_bytes: 1 << 30,
    read_timeout: TIMEOUT,
    write_timeout: TIMEOUT,
};

const REQUESTS: Fuzzer = Fuzzer {
    examples: &[
        "POST /a?b HTTP/1.1\r\nhost: h\r\ncontent-length: 5\r\n\r\nhello\r\nGET / HTTP/1.1\r\n\r\n",
        "POST /a HTTP/1.1\r\ntransfer-encoding: chunked\r\n\r\n5;x=y\r\nhello\r\nA\r\n0123456789\r\n\
         0\r\ntrailer: t\r\n\r\nGET /b HTTP/1.1\r\n\r\n",
        "POST / HTTP/1.0\nconnection: keep-alive\ncontent-length: 2\n\nhiHEAD / HTTP/1.0\n\n",
        "POST /a b HTTP/1.1\r\nexpect: 100-continue\r\ncontent-length: 1, 1\r\n\r\nxGET / HTTP/1.1\n\n",
    ],
    dictionary: &[
        "\r\n",
        "\n",
        "\r",
        " ",
        "\t",
        ",",
        ";",
        "+",
        "0",
        "1",
        "f",
        "0\r\n\r\n",
        "1\r\nx\r\n",
        "content-length: 1\r\n",
        "transfer-encoding: chunked\r\n",
        "gzip, ",
        "connection: close\r\n",
        "upgrade: h2c\r\n",
        "GET / HTTP/1.1\r\n\r\n",
    ],
    cases: 2000,
};

type ParsedRequest = (Method, Uri, HeaderMap, Bytes);

#[test]
fn requests_are_cut_where_pingora_cuts_them() {
    let runtime = runtime();
    REQUESTS.run(|input| {
        let expected = runtime.block_on(read_with_pingora(input));
        for pieces in [vec![input], fuzz::pieces(input)] {
            assert_eq!(runtime.block_on(read(&pieces)), expected);
        }
        !expected.is_empty()
    });
}

#[test]
fn pingora_reads_each_response_as_it_was_queued() {
    let runtime = runtime();
    fuzz::repeat(500, |rng| {
        let method = [Method::GET, Method::HEAD].choose(rng).unwrap().clone();
        let version = *[Version::HTTP_10, Version::HTTP_11].choose(rng).unwrap();
        let status = *[200, 200, 204, 304, 404, 599].choose(rng).unwrap();
        let mut body = vec![0; rng.random_range(0..600)];
        body.fill_with(|| *b"0a\r\n".choose(rng).unwrap());
        let length = rng.random_bool(0.5).then_some(body.len());
        let case = format!("{method} {version:?} {status} {length:?} {}", body.escape_ascii());
        let has_body = method != Method::HEAD && !matches!(status, 204 | 304);

        let (server_end, client_end) = duplex(rng.random_range(1..2000));
        let serving = async {
            let mut connection = Http1Connection::new(Box::new(server_end));
            while read_request(&mut connection).await.is_some() {
                connection.queue_head(status, &HeaderLines::default(), length);
                for piece in fuzz::pieces(&body) {
                    connection.queue_body(piece);
                    connection.queue_body(b"");
                }
                connection.end_body();
                connection.flush(TIMEOUT).await.expect(&case);
                if !connection.is_reusable() {
                    break;
                }
            }
        };
        let asking = async {
            let mut session = client::HttpSession::new(Box::new(client_end));
            // A stray byte after the first response would spoil the second.
            for _ in 0..2 {
                let mut request = RequestHeader::build(method.clone(), b"/", None).unwrap();
                request.set_version(version);
                request.insert_header("connection", "keep-alive").unwrap();
                session.write_request_header(Box::new(request)).await.expect(&case);
                session.read_response().await.expect(&case);
                assert_eq!(session.get_status().unwrap(), status, "{case}");
                let mut received = Vec::new();
                while let Some(piece) = session.read_body_ref().await.expect(&case) {
                    received.extend_from_slice(piece);
                }
                assert_eq!(received, if has_body { &body[..] } else { &[] }, "{case}");
                session.respect_keepalive();
                if version == Version::HTTP_10 && length.is_none() && has_body {
                    return assert!(!session.will_keepalive(), "{case}");
                }
                session = client::HttpSession::new(session.reuse().await.expect(&case));
            }
        };
        runtime.block_on(async { tokio::join!(serving, asking) });
    });
}

#[tokio::test]
async fn a_response_that_cannot_have_a_body_gets_no_chunks() {
    for (request, status) in [("HEAD", 200), ("GET", 204), ("GET", 304)] {
        let mut connection = Http1Connection::new(empty_stream());
        connection.input.extend_from_slice(format!("{request} / HTTP/1.1\r\n\r\n").as_bytes());
        read_request(&mut connection).await.unwrap();
        connection.queue_head(status, &HeaderLines::default(), None);
        let head_length = connection.queued_bytes();
        connection.queue_body(b"text");
        connection.end_body();
        assert_eq!(connection.queued_bytes(), head_length, "{request} {status}");
    }
}

fn runtime() -> Runtime {
    Builder::new_current_thread().enable_time().build().unwrap()
}

async fn read_request(connection: &mut Http1Connection) -> Option<ParsedRequest> {
    connection.await_request(TIMEOUT).await.ok()?;
    connection.begin(Arrival::default(), false);
    let head = connection.read_head(Instant::now() + TIMEOUT).await.ok()?;
    let body = connection.read_body(&head, &BodyMemory::default(), &LIMITS).await.ok()?.bytes;
    Some((head.method.clone(), head.uri.clone(), head.headers.clone(), body))
}

/// The requests up to the first fault or the end of keep-alive, with each piece in a read of its own.
async fn read(pieces: &[&[u8]]) -> Vec<ParsedRequest> {
    let (server_end, mut client_end) = duplex(1 << 20);
    let sending = async {
        for piece in pieces {
            let _ = client_end.write_all(piece).await;
            tokio::task::yield_now().await;
        }
        let _ = client_end.shutdown().await;
    };
    let reading = async {
        let (mut connection, mut requests) =
            (Http1Connection::new(Box::new(server_end)), Vec::new());
        while let Some(request) = read_request(&mut connection).await {
            requests.push(request);
            if !connection.is_reusable() {
                break;
            }
        }
        requests
    };
    tokio::join!(sending, reading).1
}

/// Like [`read`], with pingora's session finding the end of each head and body.
async fn read_with_pingora(input: &[u8]) -> Vec<ParsedRequest> {
    let (mut rest, mut requests) = (BytesMut::from(input), Vec::new());
    let reading = async {
        loop {
            let mut session = server::HttpSession::new(empty_stream());
            session.set_pipelining_enabled(true);
            // pingora skips only line breaks before a request, and the proxy any white space.
            session.set_pipelined_prefix(rest.trim_ascii_start().into());
            session.read_request().await.ok()??;
            let mut body = Vec::new();
            while let Some(piece) = session.read_body_bytes().await.ok()? {
                body.extend_from_slice(&piece);
            }
            let head = session.req_header();
            requests.push((
                head.method.clone(),
                head.uri.clone(),
                head.headers.clone(),
                body.into(),
            ));
            rest = session.reuse().await.ok()??.into_parts().1?;
        }
    };
    let _: Option<()> = reading.await;
    requests
}
