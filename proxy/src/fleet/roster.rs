//! Keeps the balancer's fleet, and one probe task a member, in step with config and discovery.

use std::{
    collections::{HashMap, HashSet},
    mem::{replace, take},
    sync::{Arc, atomic::Ordering::Relaxed},
    time::{Duration, Instant},
};

use plimsoll_routing::{Probe, UpstreamSpec};
use plimsoll_settings::closest;
use tokio::{
    runtime::Handle,
    task::{JoinHandle, JoinSet},
};

use super::{
    Fleet, Upstream,
    discovery::{self, Found, Standing},
    group::{Group, Wanted},
    probe::Prober,
};
use crate::config::BaseUrl;

/// Reconciling visits every member, and a thousand names can resolve at once.
const GATHER_NEWS_FOR: Duration = Duration::from_millis(10);
/// Time for discovery to find the members that a predecessor had drained.
const INHERITED_FOR: Duration = Duration::from_secs(60);

#[derive(Default)]
pub struct Roster {
    /// Where tasks run, whichever thread asks for a reload. Set by [`Self::start`].
    runtime: Option<Handle>,
    groups: Vec<Group>,
    members: Vec<Member>,
    /// Configured URLs and single addresses that the operator has drained.
    drained: HashSet<BaseUrl>,
    /// Drains that have yet to meet their member, and when each is forgotten.
    inherited: HashMap<BaseUrl, Instant>,
    is_reconcile_due: bool,
}

struct Member {
    wanted: Wanted,
    prober: Arc<Prober>,
    /// Dropping it ends the probes.
    _probing: JoinSet<()>,
}

impl Roster {
    pub fn start(&mut self, fleet: &Arc<Fleet>) {
        self.runtime = Some(Handle::current());
        self.follow_config(fleet);
    }

    pub fn follow_config(&mut self, fleet: &Arc<Fleet>) {
        let Some(runtime) = self.runtime.clone() else { return };
        let keyed = |group: Group| (group.config.url.clone(), group);
        let mut old: HashMap<_, _> = take(&mut self.groups).into_iter().map(keyed).collect();
        for config in &fleet.config().upstreams {
            let kept = old.remove(&config.url);
            let kept = kept.filter(|group| group.config.discovery == config.discovery);
            let mut group = kept.unwrap_or_else(|| Group::new(config.clone()));
            group.config = config.clone();
            if group.discovery.is_empty() && config.url.address().is_none() {
                let following =
                    discovery::follow(fleet.clone(), config.url.clone(), config.discovery);
                group.discovery.spawn_on(following, &runtime);
            }
            self.groups.push(group);
        }
        self.reconcile(fleet);
    }

    pub fn discovered(&mut self, fleet: &Arc<Fleet>, url: &BaseUrl, found: Found) {
        let group = self.groups.iter_mut().find(|group| group.config.url == *url);
        let has_changed = group.is_some_and(|group| group.update(found));
        if has_changed && !replace(&mut self.is_reconcile_due, true) {
            let fleet = fleet.clone();
            self.spawn(async move {
                tokio::time::sleep(GATHER_NEWS_FOR).await;
                fleet.roster.lock().reconcile(&fleet);
            });
        }
    }

    /// A member whose description is unchanged keeps its task and its connections.
    fn reconcile(&mut self, fleet: &Arc<Fleet>) {
        self.is_reconcile_due = false;
        self.remember_listings();
        let keyed = |member: Member| (member.wanted.identity(), member);
        let mut old: HashMap<_, _> = take(&mut self.members).into_iter().map(keyed).collect();
        let (mut planned, mut specs) = (Vec::new(), Vec::new());
        for group in &self.groups {
            for wanted in group.wanted() {
                for url in [wanted.config.url.clone(), wanted.address_url()] {
                    if self.inherited.remove(&url).is_some_and(|until| Instant::now() < until) {
                        self.drained.insert(url);
                    }
                }
                let identity = wanted.identity();
                let previous = old.remove(&identity);
                let upstream = match previous.as_ref().map(|m| (m, &m.prober.upstream)) {
                    Some((member, upstream)) if member.wanted == wanted => upstream.clone(),
                    Some((_, upstream)) => Upstream::new(&wanted, upstream.listing.load_full()),
                    None => Upstream::new(&wanted, group.listing.clone()),
                };
                let spec = UpstreamSpec {
                    identity,
                    weight: group.config.weight,
                    max_in_flight: group.config.max_in_flight,
                };
                specs.push((spec, upstream.clone()));
                planned.push((previous.filter(|m| m.wanted == wanted), wanted, upstream));
            }
        }
        let ids = fleet.balancer.set_fleet(specs);
        for ((kept, wanted, upstream), id) in planned.into_iter().zip(ids) {
            let member =
                kept.unwrap_or_else(|| self.enlist(fleet, wanted, Prober::new(id, upstream)));
            self.members.push(member);
        }
        fleet.size.store(self.members.len(), Relaxed);
        self.apply_drains(fleet);
    }

    fn remember_listings(&mut self) {
        let mut listings = HashMap::new();
        for member in &self.members {
            let listing = member.prober.upstream.listing.load_full();
            if !listing.is_empty() {
                listings.insert(&member.wanted.config.url, listing);
            }
        }
        for group in &mut self.groups {
            if let Some(listing) = listings.remove(&group.config.url) {
                group.listing = listing;
            }
        }
    }

    fn enlist(&self, fleet: &Arc<Fleet>, wanted: Wanted, prober: Prober) -> Member {
        let prober = Arc::new(prober);
        prober.publish_models(fleet);
        fleet.balancer.set_draining(prober.id, self.is_drained(&wanted));
        let mut probing = JoinSet::new();
        if let Standing::Withheld(why) = &wanted.endpoint.standing {
            fleet.balancer.probed(prober.id, Probe::Withheld(why.clone()));
        } else if let Some(runtime) = &self.runtime {
            probing.spawn_on(prober.clone().run(fleet.clone()), runtime);
        }
        Member { wanted, prober, _probing: probing }
    }

    pub fn spawn(&self, task: impl Future<Output = ()> + Send + 'static) -> Option<JoinHandle<()>> {
        Some(self.runtime.as_ref()?.spawn(task))
    }

    pub fn probers(&self) -> impl Iterator<Item = &Arc<Prober>> {
        self.members.iter().map(|member| &member.prober)
    }

    /// The members with these names that discovery leaves to their probes.
    pub fn probed_among(&self, names: &[String]) -> Vec<Arc<Prober>> {
        let is_wanted = |member: &&Member| {
            member.wanted.endpoint.standing == Standing::Listed
                && names.contains(&member.wanted.name)
        };
        self.members.iter().filter(is_wanted).map(|member| member.prober.clone()).collect()
    }

    pub fn problems(&self) -> Vec<String> {
        self.groups.iter().filter_map(|group| group.problem.clone()).collect()
    }

    /// `target` is a name or URL, of one member or of an `[[upstream]]` with all its members.
    pub fn set_drained(
        &mut self,
        fleet: &Fleet,
        target: &str,
        drained: bool,
    ) -> Result<Vec<String>, String> {
        let url = target.parse::<BaseUrl>().ok();
        let mut names = Vec::new();
        for Member { wanted, .. } in &self.members {
            let (config, address) = (&wanted.config, wanted.address_url());
            let is_whole =
                url.as_ref() == Some(&config.url) || config.name.as_deref() == Some(target);
            if !is_whole && wanted.name != target && url.as_ref() != Some(&address) {
                continue;
            }
            names.push(wanted.name.clone());
            if drained {
                // By its URL where it has one, so that the drain follows a name that moves.
                self.drained.insert(if is_whole { &config.url } else { &wanted.url }.clone());
            } else {
                self.drained.remove(&address);
                self.drained.remove(&config.url);
            }
        }
        if names.is_empty() {
            return Err(self.no_such_upstream(target));
        }
        self.apply_drains(fleet);
        Ok(names)
    }

    pub fn drained(&self) -> Vec<String> {
        self.drained.iter().map(BaseUrl::to_string).collect()
    }

    pub fn inherit_drains(&mut self, urls: &[String]) {
        let until = Instant::now() + INHERITED_FOR;
        self.inherited.extend(urls.iter().filter_map(|url| Some((url.parse().ok()?, until))));
    }

    fn is_drained(&self, wanted: &Wanted) -> bool {
        self.drained.contains(&wanted.config.url) || self.drained.contains(&wanted.address_url())
    }

    /// Forgets drains of what has left, and notes each drained member by its own address too, so
    /// that it stays drained when a sibling is resumed.
    fn apply_drains(&mut self, fleet: &Fleet) {
        let mut still = HashSet::new();
        for Member { wanted, prober, .. } in &self.members {
            let is_drained = self.is_drained(wanted);
            fleet.balancer.set_draining(prober.id, is_drained);
            if is_drained {
                still.insert(wanted.url.clone());
                still.extend(self.drained.get(&wanted.config.url).cloned());
            }
        }
        self.drained = still;
    }

    fn no_such_upstream(&self, target: &str) -> String {
        let upstreams = self.probers().map(|prober| &prober.upstream);
        let known = upstreams.flat_map(|upstream| [upstream.name.as_str(), &upstream.url]);
        match closest(target, known) {
            Some(near) => format!("no upstream has that name or URL; did you mean {near}?"),
            None => "no upstream has that name or URL; `plimsoll status` lists them".into(),
        }
    }
}
