//! One server behind the proxy: how a request or a probe reaches it, and which models it serves.

use std::{
    hash::{DefaultHasher, Hash, Hasher},
    net::SocketAddr,
    sync::Arc,
};

use arc_swap::ArcSwap;
use http::HeaderValue;
use pingora::{
    upstreams::peer::HttpPeer,
    utils::tls::{WrappedX509, parse_x509},
};
use plimsoll_routing::ANY_MODEL;

use super::{group::MemberSpec, habits::UpstreamHabits, model_list::ModelList};
use crate::{config::UpstreamConfig, engine::EngineKind, transport::HeaderLines};

/// The version that Anthropic's SDKs send.
const ANTHROPIC_VERSION: &[u8] = b"2023-06-01";

pub struct Upstream {
    /// Clients see the name, so it is never an address.
    pub name: Arc<str>,
    pub name_header: HeaderValue,
    /// For operators: the configured URL, or this address's if the URL stands for several.
    pub url: String,
    /// The address and TLS settings, without timeouts.
    pub peer: HttpPeer,
    pub host: HeaderValue,
    pub authorization: Option<HeaderValue>,
    pub(crate) habits: UpstreamHabits,
    pub(crate) config: Arc<UpstreamConfig>,
    pub(super) model_list: ArcSwap<ModelList>,
}

impl Upstream {
    pub(super) fn new(spec: &MemberSpec, model_list: Arc<ModelList>) -> Arc<Self> {
        let config = spec.config.clone();
        let header = |text: &str| HeaderValue::from_str(text).expect("checked with the config");
        let authorization = config.api_key.as_ref().map(|key| {
            let mut value = header(&format!("Bearer {}", key.expose()));
            value.set_sensitive(true);
            value
        });
        Arc::new(Self {
            name: spec.name.as_str().into(),
            name_header: header(&spec.name),
            url: spec.url.to_string(),
            peer: peer(&config, spec.endpoint.address),
            host: header(&config.url.authority()),
            authorization,
            habits: UpstreamHabits::default(),
            config,
            model_list: ArcSwap::new(model_list),
        })
    }

    pub fn engine(&self) -> EngineKind {
        self.model_list.load().engine
    }

    #[inline]
    pub fn is_hosted(&self) -> bool {
        self.can_be_hosted() && self.engine() == EngineKind::HOSTED
    }

    /// Whether the upstream is a hosted API, or may yet turn out to be one.
    pub(super) fn may_be_hosted(&self) -> bool {
        self.can_be_hosted() && self.engine().is_nameless()
    }

    fn can_be_hosted(&self) -> bool {
        self.config.hosted.unwrap_or(self.authorization.is_some())
    }

    /// The two parts of the request target for one of the proxy's paths.
    pub fn target<'p>(&'p self, path: &'p str) -> [&'p str; 2] {
        let url = &self.config.url;
        let drops_version = url.has_own_version && self.can_be_hosted() && path.starts_with("/v1/");
        [&url.path, if drops_version { &path["/v1".len()..] } else { path }]
    }

    pub fn add_key(&self, headers: &mut HeaderLines) {
        if let Some(authorization) = &self.authorization {
            headers.push("authorization", authorization.as_bytes());
        }
    }

    /// What Anthropic's API, and those that copy it, may need besides a bearer token.
    pub fn add_anthropic_headers(&self, headers: &mut HeaderLines, has_version: bool) {
        // Anthropic refuses one of its OAuth tokens in this header.
        let key = self.config.api_key.as_ref().map(|key| key.expose());
        if let Some(key) = key.filter(|key| !key.starts_with("sk-ant-oat")) {
            headers.push("x-api-key", key.as_bytes());
        }
        if !has_version {
            headers.push("anthropic-version", ANTHROPIC_VERSION);
        }
    }

    /// Whether the upstream is known to serve `model`, as opposed to taking any name.
    pub(crate) fn lists(&self, model: &str) -> bool {
        match self.configured_models() {
            Some(names) => model != ANY_MODEL && names.iter().any(|name| name == model),
            None => self.model_list.load().has(model),
        }
    }

    /// The model names that the upstream takes, or `None` if it takes any.
    pub(crate) fn models(&self) -> Option<Vec<String>> {
        let own = || self.model_list.load().names();
        match &self.config.models {
            None => own(),
            Some(names) if self.configured_models().is_some() => Some(names.clone()),
            Some(_) => Some(own().into_iter().flatten().chain([ANY_MODEL.to_owned()]).collect()),
        }
    }

    /// The configured names, if they replace the upstream's own list. `["*"]` only adds to it.
    pub(super) fn configured_models(&self) -> Option<&[String]> {
        self.config.models.as_deref().filter(|names| *names != [ANY_MODEL])
    }

    /// Whether the upstream serves any name with its one model, and is not configured otherwise.
    pub(super) fn ignores_name(&self) -> bool {
        let list = self.model_list.load();
        self.config.models.is_none() && list.engine.ignores_model_name(&list.cards)
    }
}

fn peer(config: &UpstreamConfig, address: SocketAddr) -> HttpPeer {
    // pingora verifies nothing when the server name is empty, so an IP address is given too.
    let server_name = config.url.tls.then(|| config.url.host.clone());
    let mut peer = HttpPeer::new(address, config.url.tls, server_name.unwrap_or_default());
    if let Some(certificates) = &config.ca_certificates {
        let wrap = |der: &[u8]| WrappedX509::new(der.to_vec(), parse_x509);
        peer.options.ca = Some(certificates.0.iter().map(|der| wrap(der)).collect());
        // pingora's pool ignores the CA, and would reuse a connection that an earlier CA vouched for.
        let mut hasher = DefaultHasher::new();
        certificates.hash(&mut hasher);
        peer.group_key = hasher.finish();
    }
    peer
}
