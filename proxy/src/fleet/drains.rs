//! Which upstreams the operator has drained. Drains are kept by URL, so they outlast a reload.

use std::{
    collections::HashMap,
    time::{Duration, Instant},
};

use plimsoll_routing::DrainMode;
use plimsoll_settings::closest;
use serde::{Deserialize, Serialize};

use super::{group::MemberSpec, upstream::Upstream};
use crate::config::{BaseUrl, UpstreamConfig};

/// Time for discovery to find the upstreams that the previous process had drained.
const INHERITED_FOR: Duration = Duration::from_secs(60);

/// The name or the URL of one member, or of an `[[upstream]]` with all its members.
pub struct DrainTarget<'a> {
    name: &'a str,
    url: Option<BaseUrl>,
}

impl<'a> DrainTarget<'a> {
    pub fn new(text: &'a str) -> Self {
        Self { name: text, url: text.parse().ok() }
    }

    pub fn names_upstream(&self, upstream: &Upstream) -> bool {
        self.names_group(&upstream.config)
            || *upstream.name == *self.name
            || self.url.as_ref().is_some_and(|url| url.to_string() == upstream.url)
    }

    fn names_group(&self, config: &UpstreamConfig) -> bool {
        self.url.as_ref() == Some(&config.url) || config.name.as_deref() == Some(self.name)
    }

    pub fn not_found<'m>(&self, members: impl Iterator<Item = &'m MemberSpec>) -> String {
        let known: Vec<_> = members.flat_map(|it| [it.name.clone(), it.url.to_string()]).collect();
        match closest(self.name, known.iter().map(String::as_str)) {
            Some(near) => format!("no upstream has that name or URL; did you mean {near}?"),
            None => "no upstream has that name or URL; `plimsoll status` lists them".into(),
        }
    }
}

/// The drains, for the process that takes over from this one.
#[derive(Default, Serialize, Deserialize)]
#[serde(default)]
pub struct SavedDrains {
    drained: Vec<String>,
    /// Those of `drained` whose requests are moved.
    moving: Vec<String>,
}

#[derive(Default)]
pub struct Drains {
    /// By configured URL, or by the URL of a single address.
    drained: HashMap<BaseUrl, DrainMode>,
    /// The previous process's drains that match no member yet, and when each is forgotten.
    inherited: HashMap<BaseUrl, (DrainMode, Instant)>,
}

impl Drains {
    pub fn mode(&self, member: &MemberSpec) -> Option<DrainMode> {
        self.drained.get(&member.config.url).max(self.drained.get(&member.address_url())).copied()
    }

    /// Drains what `target` names, or resumes it if `drain` is `None`, and returns the members' names.
    pub fn set<'a>(
        &mut self,
        members: impl Iterator<Item = &'a MemberSpec>,
        target: &DrainTarget,
        drain: Option<DrainMode>,
    ) -> Vec<String> {
        let mut names = Vec::new();
        for member in members {
            let (config, address) = (&member.config, member.address_url());
            let is_group = target.names_group(config);
            if !is_group && member.name != target.name && target.url.as_ref() != Some(&address) {
                continue;
            }
            names.push(member.name.clone());
            if let Some(mode) = drain {
                // A host name is kept where there is one, so that the drain follows it to a new address.
                self.add(if is_group { &config.url } else { &member.url }.clone(), mode);
            } else {
                self.drained.remove(&address);
                self.drained.remove(&config.url);
            }
        }
        names
    }

    /// A plain drain does not end the moves that an earlier one began.
    fn add(&mut self, url: BaseUrl, mode: DrainMode) {
        let known = self.drained.entry(url).or_insert(mode);
        *known = mode.max(*known);
    }

    /// Forgets the drains of upstreams that have left. It also notes each drained member by its own
    /// URL, so that the member stays drained when another of its group is resumed.
    pub fn retain<'a>(&mut self, members: impl Iterator<Item = &'a MemberSpec>) {
        let mut kept = HashMap::new();
        for member in members {
            let group = &member.config.url;
            kept.extend(self.drained.get(group).map(|&mode| (group.clone(), mode)));
            kept.extend(self.mode(member).map(|mode| (member.url.clone(), mode)));
        }
        self.drained = kept;
    }

    pub fn save(&self) -> SavedDrains {
        let urls = |least| {
            let drained = self.drained.iter().filter(|&(_, &mode)| mode >= least);
            drained.map(|(url, _)| url.to_string()).collect()
        };
        SavedDrains { drained: urls(DrainMode::Finish), moving: urls(DrainMode::Move) }
    }

    pub fn inherit(&mut self, saved: &SavedDrains) {
        let until = Instant::now() + INHERITED_FOR;
        for (urls, mode) in [(&saved.drained, DrainMode::Finish), (&saved.moving, DrainMode::Move)]
        {
            let urls = urls.iter().filter_map(|url| url.parse().ok());
            self.inherited.extend(urls.map(|url| (url, (mode, until))));
        }
    }

    /// Puts into force the inherited drains that apply to `member`.
    pub fn claim_inherited(&mut self, member: &MemberSpec) {
        for url in [member.config.url.clone(), member.address_url()] {
            if let Some((mode, until)) = self.inherited.remove(&url)
                && Instant::now() < until
            {
                self.add(url, mode);
            }
        }
    }
}
