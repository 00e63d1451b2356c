//! One request: who sent it, whether it may pass, and the answers that the proxy gives itself.

use std::sync::Arc;

use pingora::protocols::http::date::get_cached_date;
use plimsoll_protocol::{ApiError, Route, header};

use super::Gateway;
use super::call::Call;
use super::client::{Client, Head, Unread};
use super::forward::Forward;
use super::headers::{self, put};
use super::routes;
use crate::config::Config;
use crate::fleet::{Ending, Record};

pub struct Visit<'a> {
    pub gateway: &'a Gateway,
    pub client: &'a mut Client,
    pub config: Arc<Config>,
    pub record: Record<'a>,
}

impl<'a> Visit<'a> {
    pub fn new(gateway: &'a Gateway, client: &'a mut Client) -> Self {
        let config = gateway.fleet.config().clone();
        Self { gateway, client, config, record: gateway.fleet.new_record() }
    }

    pub async fn serve(&mut self, is_last: bool, is_surplus: bool) {
        match self.receive(is_last, is_surplus).await {
            Ok(Some(call)) => Forward::new(self, call).run().await,
            Ok(None) => {}
            Err(Unread::Refused(error)) => self.refuse(&error, &[]),
            Err(Unread::Gone) => self.abandon(),
        }
        self.flush().await;
        self.record.end();
    }

    /// Reads the request. Gives it back if a replica must answer, or else queues the answer.
    async fn receive(
        &mut self,
        is_last: bool,
        is_surplus: bool,
    ) -> Result<Option<Call<'a>>, Unread> {
        let fleet = &self.gateway.fleet;
        let head =
            self.client.read_head(self.record.arrived + self.config.timeouts.client_header).await?;
        if is_last {
            self.client.close_after_answer();
        }
        self.record.id = headers::request_id(Some(&head.headers));
        self.record.route = routes::resolve(head.method.as_str(), head.uri.path(), &self.config);
        let key = self.check_key(&head)?;
        let route = self.record.route.ok_or_else(|| no_such_route(&head, &self.config))?;
        let own_answer = match route {
            Route::Health => Some(r#"{"status":"ok"}"#.into()),
            Route::Load => Some(format!(r#"{{"server_load":{}}}"#, fleet.balancer().load()).into()),
            _ if is_last && fleet.is_draining() => {
                return Err(unavailable("The proxy is shutting down.", "shutting_down"));
            }
            Route::Ready if fleet.is_ready() => Some(r#"{"status":"ready"}"#.into()),
            Route::Ready => return Err(unavailable("No replica is ready.", "no_replica_ready")),
            _ if is_surplus => {
                let message = "The proxy has as many connections as its open-file limit allows.";
                return Err(ApiError::new(429, message).with_code("too_many_connections").into());
            }
            Route::Models => fleet.models_json(),
            Route::Model => {
                let card = Route::model_id(head.uri.path()).and_then(|id| fleet.model_json(&id));
                let unknown = || ApiError::new(404, "No upstream lists this model.");
                Some(card.ok_or_else(|| unknown().with_code("model_not_found"))?)
            }
            _ => None,
        };
        if let Some(body) = own_answer {
            self.answer(200, &[], &body);
            return Ok(None);
        }
        let body = self.client.read_body(&head, &self.gateway.budget, &self.config).await?;
        self.record.upload = self.record.arrived.elapsed();
        Ok(Some(Call::new(route, &head, body, key)?))
    }

    /// The id of the client's key, where one is needed.
    fn check_key(&self, head: &Head) -> Result<Option<u64>, ApiError> {
        let keys = &self.config.api_keys;
        if keys.is_empty() || self.record.route.is_some_and(|route| !route.needs_key()) {
            return Ok(None);
        }
        let key = headers::presented_keys(&head.headers).find_map(|key| keys.identify(key));
        let message = "Send a valid API key, as `Authorization: Bearer KEY`.";
        key.map(Some).ok_or_else(|| ApiError::new(401, message).with_code("invalid_api_key"))
    }

    /// Queues an error. `headers` are whole lines; without any, it gets those its status calls for.
    pub fn refuse(&mut self, error: &ApiError, headers: &[u8]) {
        let headers: &[u8] = match (headers, error.status) {
            ([], 401) => b"www-authenticate: Bearer\r\n",
            ([], 429 | 503) => b"retry-after: 1\r\n",
            _ => headers,
        };
        // A message may quote the client, so the log gets the code.
        let why = || error.code.map_or_else(|| error.message.clone(), str::to_owned);
        self.record.error.get_or_insert_with(why);
        self.answer(error.status, headers, &error.body());
    }

    fn answer(&mut self, status: u16, headers: &[u8], json: &[u8]) {
        let mut lines = headers.to_vec();
        put(&mut lines, "content-type", b"application/json");
        put(&mut lines, "date", get_cached_date().as_bytes());
        self.queue_head(status, lines, Some(json.len()));
        self.client.queue_body(json);
    }

    /// Queues a head, with the headers that every answer carries.
    pub fn queue_head(&mut self, status: u16, mut lines: Vec<u8>, length: Option<usize>) {
        if self.record.id.is_empty() {
            self.record.id = headers::request_id(None);
        }
        put(&mut lines, header::REQUEST_ID, self.record.id.as_bytes());
        if let Some(upstream) = &self.record.upstream {
            put(&mut lines, header::UPSTREAM, upstream.name_header.as_bytes());
        }
        self.record.status = Some(status);
        self.client.queue_head(status, &lines, length);
    }

    /// Writes what is queued, and says whether the client is still there.
    pub async fn flush(&mut self) -> bool {
        let is_there = self.record.ending != Ending::Cancelled
            && self.client.flush(self.config.timeouts.client_write).await.is_ok();
        if !is_there {
            self.abandon();
        }
        is_there
    }

    pub fn abandon(&mut self) {
        self.record.ending = Ending::Cancelled;
        self.client.close_after_answer();
    }
}

fn unavailable(message: &str, code: &'static str) -> Unread {
    ApiError::new(503, message).with_code(code).into()
}

fn no_such_route(head: &Head, config: &Config) -> ApiError {
    let (method, path) = (&head.method, head.uri.path());
    let other_method =
        ["POST", "GET"].into_iter().find(|other| routes::resolve(other, path, config).is_some());
    let lacks_v1 = Route::of(method.as_str(), &format!("/v1{path}")).is_some();
    let hint = match other_method {
        Some(other) => format!("Use {other}."),
        None if lacks_v1 => format!("Did you mean /v1{path}? A client's base URL must end in /v1."),
        None => "Only inference routes pass, such as POST /v1/chat/completions, and those in the proxy's `routes`.".to_owned(),
    };
    let path = &path[..path.floor_char_boundary(200)];
    ApiError::new(404, format!("There is no route {method} {path}. {hint}"))
        .with_code("unknown_route")
}
