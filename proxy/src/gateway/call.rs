//! A request that has been read and is to be sent on, perhaps more than once.

use std::io::Write;

use http::Method;
use http::header::CONTENT_TYPE;
use plimsoll_protocol::{ApiError, Route, header, stable_hash};
use plimsoll_routing::Fingerprint;

use super::client::{Body, Head};
use super::headers::{self, Outbound, put};
use super::response_id::{self, ResponseId};
use super::summary::Summary;
use crate::fleet::{Engine, Fleet, Upstream};

pub struct Call<'a> {
    pub route: Route,
    pub summary: Summary,
    /// Stands for the client's key, checked or not.
    pub key: u64,
    key_checked: bool,
    /// Whose prefix cache and stored responses it may use.
    tenant: Option<u64>,
    /// The tenant as a proxy in front of this one named it.
    outer_tenant: Option<u64>,
    /// Path and query.
    pub target: String,
    method: Method,
    headers: Outbound,
    /// Released once it cannot be sent again.
    body: Option<Body<'a>>,
}

impl<'a> Call<'a> {
    pub fn new(
        route: Route,
        head: &Head,
        body: Body<'a>,
        key: Option<u64>,
    ) -> Result<Self, ApiError> {
        let content_type = head.headers.get(CONTENT_TYPE).and_then(|it| it.to_str().ok());
        let mut summary = Summary::of(route, content_type.unwrap_or_default(), &body.bytes)?;
        if let Some(id) = Route::stored_response_id(head.method.as_str(), head.uri.path()) {
            summary.previous_response_id = Some(id.to_owned());
        }
        let key_checked = key.is_some();
        let key = key.or_else(|| headers::credential(&head.headers).map(|it| stable_hash(&[it])));
        // A proxy in front of this one names its own clients, who must stay apart. Whatever a
        // client puts here, it only divides its own key's share.
        let behind = head.headers.get(header::TENANT);
        let tenant = behind
            .map(|behind| stable_hash(&[&key.unwrap_or(0).to_le_bytes(), behind.as_bytes()]))
            .or(key);
        let outer_tenant = behind.and_then(|it| u64::from_str_radix(it.to_str().ok()?, 16).ok());
        Ok(Self {
            route,
            summary,
            key: key.unwrap_or(0),
            key_checked,
            tenant,
            outer_tenant,
            target: head.uri.path_and_query().map_or("/", |target| target.as_str()).to_owned(),
            method: head.method.clone(),
            headers: Outbound::of(&head.headers),
            body: Some(body),
        })
    }

    pub fn body(&self) -> &[u8] {
        self.body.as_ref().map_or(&[], |body| &body.bytes)
    }

    pub fn path(&self) -> &str {
        self.target.split_once('?').map_or(&self.target, |(path, _)| path)
    }

    /// Whether `upstream` gets the client's own credentials.
    pub fn passes_credentials(&self, upstream: &Upstream) -> bool {
        !self.key_checked && upstream.authorization.is_none()
    }

    /// Stands for whoever may read the responses that it stores.
    pub fn owner(&self) -> u64 {
        self.tenant.unwrap_or(0)
    }

    /// Nobody can name another's tenant, which is a hash of that key, but for the tenant of no key.
    pub fn owns(&self, id: &ResponseId) -> bool {
        id.belongs_to(self.owner()) || self.outer_tenant.is_some_and(|it| id.belongs_to(it))
    }

    /// The body with an id of the proxy's choosing, if `upstream` may store the answer under it.
    pub fn body_with_response_id(&self, upstream: &Upstream) -> Option<Vec<u8>> {
        let is_wanted = self.summary.may_be_stored && self.summary.chosen_id.is_none();
        if !is_wanted || !matches!(upstream.engine(), Engine::Vllm | Engine::Sglang) {
            return None;
        }
        // It goes last, where it overrides a null.
        let (members, closing) = self.body().split_at(memchr::memrchr(b'}', self.body())?);
        let comma = if members.trim_ascii_end().ends_with(b"{") { "" } else { "," };
        let id = response_id::new(self.owner(), &upstream.url);
        Some([members, format!(r#"{comma}"request_id":"{id}""#).as_bytes(), closing].concat())
    }

    pub fn release_body(&mut self) {
        self.body = None;
    }

    pub fn fingerprint(&self) -> Fingerprint {
        let parts = self.summary.prompt.clone().map(|place| &self.body()[place]);
        Fingerprint::new(self.owner(), &parts)
    }

    /// The head of a request to `upstream`, for a body of `length` bytes.
    pub fn head(
        &self,
        fleet: &Fleet,
        upstream: &Upstream,
        id: &str,
        target: &str,
        length: usize,
    ) -> Vec<u8> {
        let mut head = Vec::with_capacity(self.headers.common.len() + 512);
        for piece in [self.method.as_str(), " ", &upstream.base_path, target, " HTTP/1.1\r\n"] {
            head.extend_from_slice(piece.as_bytes());
        }
        put(&mut head, "host", upstream.host.as_bytes());
        head.extend_from_slice(&self.headers.common);
        put(&mut head, header::REQUEST_ID, id.as_bytes());
        put(&mut head, header::PROXY, fleet.proxy_id().as_bytes());
        if let Some(authorization) = &upstream.authorization {
            put(&mut head, "authorization", authorization.as_bytes());
        }
        if self.passes_credentials(upstream) {
            head.extend_from_slice(&self.headers.identity);
        } else if let Some(tenant) = self.tenant {
            let _ = write!(head, "{}: {tenant:016x}\r\n", header::TENANT);
        }
        let _ = write!(head, "content-length: {length}\r\n\r\n");
        head
    }
}
