//! Which upstreams the operator has drained. Drains are kept by URL, so they outlast a reload.

use std::{
    collections::{HashMap, HashSet},
    time::{Duration, Instant},
};

use plimsoll_settings::closest;

use super::group::MemberSpec;
use crate::config::BaseUrl;

/// Time for discovery to find the upstreams that the previous process had drained.
const INHERITED_FOR: Duration = Duration::from_secs(60);

#[derive(Default)]
pub struct Drains {
    /// Configured URLs, and the URLs of single addresses.
    drained: HashSet<BaseUrl>,
    /// The previous process's drains that match no member yet, and when each is forgotten.
    inherited: HashMap<BaseUrl, Instant>,
}

impl Drains {
    pub fn contains(&self, member: &MemberSpec) -> bool {
        self.drained.contains(&member.config.url) || self.drained.contains(&member.address_url())
    }

    /// Drains or resumes what `target` names, and returns the members' names. `target` is the name or
    /// the URL of one member, or of an `[[upstream]]` with all its members.
    pub fn set<'a>(
        &mut self,
        members: impl Iterator<Item = &'a MemberSpec> + Clone,
        target: &str,
        drained: bool,
    ) -> Result<Vec<String>, String> {
        let url = target.parse::<BaseUrl>().ok();
        let mut names = Vec::new();
        for member in members.clone() {
            let (config, address) = (&member.config, member.address_url());
            let is_group =
                url.as_ref() == Some(&config.url) || config.name.as_deref() == Some(target);
            if !is_group && member.name != target && url.as_ref() != Some(&address) {
                continue;
            }
            names.push(member.name.clone());
            if drained {
                // A host name is kept where there is one, so that the drain follows it to a new address.
                self.drained.insert(if is_group { &config.url } else { &member.url }.clone());
            } else {
                self.drained.remove(&address);
                self.drained.remove(&config.url);
            }
        }
        if names.is_empty() { Err(no_such_upstream(members, target)) } else { Ok(names) }
    }

    /// Forgets the drains of upstreams that have left. It also notes each drained member by its own
    /// URL, so that the member stays drained when another of its group is resumed.
    pub fn retain<'a>(&mut self, members: impl Iterator<Item = &'a MemberSpec>) {
        let mut kept = HashSet::new();
        for member in members.filter(|member| self.contains(member)) {
            kept.insert(member.url.clone());
            kept.extend(self.drained.get(&member.config.url).cloned());
        }
        self.drained = kept;
    }

    pub fn urls(&self) -> Vec<String> {
        self.drained.iter().map(BaseUrl::to_string).collect()
    }

    pub fn inherit(&mut self, urls: &[String]) {
        let until = Instant::now() + INHERITED_FOR;
        self.inherited.extend(urls.iter().filter_map(|url| Some((url.parse().ok()?, until))));
    }

    /// Puts into force the inherited drains that apply to `member`.
    pub fn claim_inherited(&mut self, member: &MemberSpec) {
        for url in [member.config.url.clone(), member.address_url()] {
            if self.inherited.remove(&url).is_some_and(|until| Instant::now() < until) {
                self.drained.insert(url);
            }
        }
    }
}

fn no_such_upstream<'a>(members: impl Iterator<Item = &'a MemberSpec>, target: &str) -> String {
    let known: Vec<_> = members.flat_map(|it| [it.name.clone(), it.url.to_string()]).collect();
    match closest(target, known.iter().map(String::as_str)) {
        Some(near) => format!("no upstream has that name or URL; did you mean {near}?"),
        None => "no upstream has that name or URL; `plimsoll status` lists them".into(),
    }
}
