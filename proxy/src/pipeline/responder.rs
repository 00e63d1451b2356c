//! The client's side of a request. It writes the response, and keeps the record in step with it.

use std::time::Duration;

use pingora::protocols::http::date::get_cached_date;
use plimsoll_protocol::{ApiError, ErrorShape, header};

use super::buffered::BufferedResponse;
use super::headers;
use super::keep_alive::KeepAlive;
use super::limit::KeyCharge;
use crate::config::ProxyConfig;
use crate::telemetry::{RefusalReason, RequestRecorder, ResponseEnding};
use crate::transport::{ClientGone, Exchange, HeaderLines};

pub struct Responder<'a> {
    pub exchange: Exchange<'a>,
    pub record: RequestRecorder<'a>,
    /// A failed attempt's own response, which the client gets if no better one comes.
    pub saved_error: Option<Box<BufferedResponse<'a>>>,
    pub error_shape: ErrorShape,
    /// Headers that the response gets, whatever it turns out to be.
    pub added_headers: HeaderLines,
    pub keep_alive: Option<KeepAlive>,
    /// Set for a request with a `[[key]]`.
    pub charge: Option<Box<KeyCharge<'a>>>,
    write_timeout: Duration,
}

impl<'a> Responder<'a> {
    pub fn new(exchange: Exchange<'a>, record: RequestRecorder<'a>, config: &ProxyConfig) -> Self {
        let (error_shape, write_timeout) = (ErrorShape::default(), config.timeouts.client_write);
        Self {
            exchange,
            record,
            added_headers: HeaderLines::default(),
            saved_error: None,
            keep_alive: None,
            charge: None,
            error_shape,
            write_timeout,
        }
    }

    /// Queues a head, with the headers that every response carries.
    pub fn queue_head(&mut self, status: u16, mut headers: HeaderLines, length: Option<usize>) {
        if self.record.id.is_empty() {
            self.record.id = headers::request_id(None);
        }
        headers.push(header::REQUEST_ID, self.record.id.as_bytes());
        if self.error_shape == ErrorShape::Anthropic {
            headers.push(header::ANTHROPIC_REQUEST_ID, self.record.id.as_bytes());
        }
        if let Some(upstream) = &self.record.upstream {
            headers.push(header::UPSTREAM, upstream.name_header.as_bytes());
            if let Some(model) = &self.record.served_model {
                headers.push(header::MODEL, model.as_bytes());
            }
        }
        if let Some(charge) = &self.charge {
            charge.add_headers(&mut headers, self.error_shape);
        }
        headers.append(&std::mem::take(&mut self.added_headers));
        self.record.status = Some(status);
        self.saved_error = None;
        self.exchange.queue_head(status, &headers, length);
    }

    /// Queues a whole response of the proxy's own.
    pub fn queue_json(&mut self, status: u16, mut headers: HeaderLines, json: &[u8]) {
        headers.push("content-type", b"application/json");
        headers.push("date", get_cached_date().as_bytes());
        self.queue_head(status, headers, Some(json.len()));
        self.exchange.queue_body(json);
    }

    /// Queues an error of the proxy's own. Without `headers`, it gets those that its status calls for.
    pub fn queue_error(&mut self, error: &ApiError, headers: Option<HeaderLines>) {
        let headers = headers.unwrap_or_else(|| match error.status {
            401 => HeaderLines::of("www-authenticate", "Bearer"),
            429 | 503 => HeaderLines::of("retry-after", 1),
            _ => HeaderLines::default(),
        });
        // A message may quote the client, so the log gets the code.
        let why = || error.code.map_or_else(|| error.message.clone(), str::to_owned);
        self.record.error.get_or_insert_with(why);
        self.record.refusal = self.record.refusal.or(error.code.and_then(RefusalReason::of_code));
        self.record.status = Some(error.status);
        self.settle();
        self.queue_json(error.status, headers, &error.body_in(self.error_shape));
    }

    /// Writes a whole response, which keeps its memory reservation until the client has taken it.
    pub async fn send(&mut self, response: BufferedResponse<'_>) {
        self.record.status = Some(response.status);
        self.settle();
        self.queue_head(response.status, response.headers, Some(response.body.len()));
        self.exchange.queue_body(&response.body);
        drop(response.body);
        let _ = self.flush().await;
    }

    /// Ends the request's claim on its key's allowance, once the record has all that it used.
    pub fn settle(&mut self) {
        if let Some(charge) = &mut self.charge {
            charge.settle(&self.record);
        }
    }

    /// Writes what is queued. A client that is gone is recorded as such.
    pub async fn flush(&mut self) -> Result<(), ClientGone> {
        if self.record.ending == ResponseEnding::Cancelled {
            return Err(ClientGone);
        }
        if let Some(keep_alive) = &mut self.keep_alive
            && self.exchange.queued_bytes() > 0
        {
            keep_alive.postpone();
        }
        self.exchange.flush(self.write_timeout).await.inspect_err(|ClientGone| self.cancel())
    }

    /// Notes that the client has left. Nothing more is written.
    pub fn cancel(&mut self) {
        self.record.ending = ResponseEnding::Cancelled;
        self.exchange.abort();
    }
}
