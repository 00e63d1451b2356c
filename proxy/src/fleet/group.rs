//! One `[[upstream]]` and the replicas that it stands for at present.

use std::{net::SocketAddr, sync::Arc};

use sha2::{Digest, Sha256};
use tokio::task::JoinSet;

use super::{
    discovery::{Endpoint, Found, Standing},
    listing::Listing,
};
use crate::config::{BaseUrl, Discovery, UpstreamConfig};

/// The address of a stand-in, which is never probed and never ready.
const NOWHERE: ([u8; 4], u16) = ([0, 0, 0, 0], 0);

pub struct Group {
    pub config: Arc<UpstreamConfig>,
    /// The last that discovery could find; `None` until it first succeeds.
    endpoints: Option<Vec<Endpoint>>,
    /// Why discovery fails at present.
    pub problem: Option<String>,
    /// What its members last served, which is assumed of new ones until they say.
    pub listing: Arc<Listing>,
    /// The task that follows its name, which ends with the group.
    pub discovery: JoinSet<()>,
}

/// A replica that the fleet should have.
#[derive(PartialEq)]
pub struct Wanted {
    pub config: Arc<UpstreamConfig>,
    pub endpoint: Endpoint,
    pub name: String,
    /// The configured URL if this is all that it stands for, and otherwise this address's.
    pub url: BaseUrl,
}

impl Group {
    pub fn new(config: Arc<UpstreamConfig>) -> Self {
        let fixed = config.url.address();
        Self {
            config,
            endpoints: fixed.map(|address| vec![Endpoint::at(address)]),
            problem: None,
            listing: Arc::default(),
            discovery: JoinSet::new(),
        }
    }

    /// Takes what discovery found, and says whether anything changed.
    pub fn update(&mut self, found: Found) -> bool {
        let problem = found.as_ref().err().cloned();
        let is_news = problem != self.problem;
        if let Some(problem) = problem.as_ref().filter(|_| is_news) {
            tracing::warn!("discovery failed, the last addresses stay: {problem}");
        }
        self.problem = problem;
        match found {
            Ok(found) if self.endpoints.as_ref() != Some(&found) => {
                self.endpoints = Some(found);
                true
            }
            _ => is_news,
        }
    }

    /// With no endpoints it has one stand-in, so that the operator sees why and its models'
    /// requests wait in the queue.
    pub fn wanted(&self) -> Vec<Wanted> {
        match self.endpoints.as_deref() {
            Some([only]) if self.config.discovery == Discovery::Dns => {
                vec![self.whole(only.clone())]
            }
            Some(several @ [_, ..]) => several.iter().map(|one| self.part(one.clone())).collect(),
            none => {
                let why = match (&self.problem, none) {
                    (Some(problem), _) => problem,
                    (None, Some(_)) => "the Service has no pods",
                    (None, None) => "its addresses are being looked up",
                };
                let standing = Standing::Withheld(why.to_owned());
                let nowhere = Endpoint::at(SocketAddr::from(NOWHERE));
                vec![self.whole(Endpoint { standing, ..nowhere })]
            }
        }
    }

    fn whole(&self, endpoint: Endpoint) -> Wanted {
        let (config, url) = (self.config.clone(), self.config.url.clone());
        let name = config.name.clone();
        Wanted {
            name: name.unwrap_or_else(|| format!("replica-{}", tag(&url.to_string()))),
            config,
            endpoint,
            url,
        }
    }

    fn part(&self, endpoint: Endpoint) -> Wanted {
        let config = self.config.clone();
        let stem = config.name.as_deref().unwrap_or("replica");
        let is_header_safe = |name: &String| name.bytes().all(|byte| byte.is_ascii_graphic());
        let pod = endpoint.name.clone().filter(is_header_safe);
        Wanted {
            name: pod.unwrap_or_else(|| format!("{stem}-{}", tag(&identity(&config, &endpoint)))),
            url: config.url.at(endpoint.address),
            config,
            endpoint,
        }
    }
}

impl Wanted {
    /// Counts and health carry over while this stays the same.
    pub fn identity(&self) -> String {
        identity(&self.config, &self.endpoint)
    }

    pub fn address_url(&self) -> BaseUrl {
        self.config.url.at(self.endpoint.address)
    }
}

fn identity(config: &UpstreamConfig, endpoint: &Endpoint) -> String {
    let pod = endpoint.name.as_deref().unwrap_or_default();
    format!("{} {} {pod}", config.url, endpoint.address)
}

/// The same in every proxy and after every restart, so that logs and metric series line up.
fn tag(text: &str) -> String {
    let digest = Sha256::digest(text);
    digest[..4].iter().map(|byte| format!("{byte:02x}")).collect()
}
