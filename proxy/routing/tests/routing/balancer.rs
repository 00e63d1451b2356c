//! The balancer under real threads and a real clock.

use std::pin::pin;
use std::sync::Arc;
use std::task::{Context, Poll, Wake, Waker};
use std::thread::{self, Thread};
use std::time::{Duration, Instant};

use plimsoll_routing::{
    Balancer, DrainMode, Failure, Fault, Lease, LeaseSignal, Outcome, ProbeResult, Refusal,
    RouterSettings, RoutingRequest, UpstreamSpec,
};

use crate::harness::{capped, specs};

struct Unpark(Thread);

impl Wake for Unpark {
    fn wake(self: Arc<Self>) {
        self.0.unpark();
    }
}

/// Fails, instead of hanging, if the wake-up is lost.
fn wait<F: Future>(future: F) -> F::Output {
    let (mut future, waker) = (pin!(future), Waker::from(Arc::new(Unpark(thread::current()))));
    let deadline = Instant::now() + Duration::from_secs(60);
    loop {
        if let Poll::Ready(output) = future.as_mut().poll(&mut Context::from_waker(&waker)) {
            return output;
        }
        thread::park_timeout(deadline.saturating_duration_since(Instant::now()));
        assert!(Instant::now() < deadline, "never woken");
    }
}

fn balancer(settings: RouterSettings, fleet: Vec<UpstreamSpec>) -> Balancer<usize> {
    let balancer = Balancer::new(settings);
    for id in balancer.set_fleet(fleet.into_iter().zip((0..).map(Arc::new)).collect()) {
        balancer.probed(id, ProbeResult::Ready);
    }
    balancer
}

fn lease(balancer: &Balancer<usize>) -> Lease<usize> {
    wait(balancer.admit(RoutingRequest::default())).unwrap()
}

fn counts(balancer: &Balancer<usize>) -> Vec<u32> {
    balancer.snapshot().upstreams.iter().map(|status| status.in_flight).collect()
}

#[test]
fn many_threads_at_once_fill_the_fleet_exactly_evenly() {
    let balancer = balancer(RouterSettings::default(), specs(4));
    let leases: Vec<_> = thread::scope(|scope| {
        let threads: Vec<_> = (0..64).map(|_| scope.spawn(|| lease(&balancer))).collect();
        threads.into_iter().map(|thread| thread.join().unwrap()).collect()
    });
    assert_eq!(counts(&balancer), [16; 4]);
    drop(leases);
    assert_eq!(counts(&balancer), [0; 4]);
}

#[test]
fn tickets_that_are_awaited_or_dropped_at_any_moment_leak_nothing() {
    let balancer = balancer(RouterSettings::default(), capped(2, 1));
    let work = || {
        for round in 0..300 {
            let ticket = balancer.admit(RoutingRequest::default());
            if round % 3 > 0 {
                let lease = wait(ticket).unwrap();
                assert!(counts(&balancer).iter().all(|&count| count <= 1));
                lease.finish(Outcome::Success);
            }
        }
    };
    thread::scope(|scope| (0..8).for_each(|_| drop(scope.spawn(work))));
    assert_eq!(balancer.load(), 0);
}

#[test]
fn a_panic_releases_the_lease() {
    let balancer = balancer(RouterSettings::default(), specs(1));
    let held = lease(&balancer);
    let panicked = thread::spawn(move || {
        let _held = held;
        panic!("in a hook");
    });
    assert!(panicked.join().is_err());
    assert_eq!(balancer.load(), 0);
}

#[test]
fn the_timer_ends_a_wait_at_its_deadline() {
    let balancer = balancer(
        RouterSettings { queue_timeout: Duration::from_millis(20), ..RouterSettings::default() },
        Vec::new(),
    );
    assert!(matches!(
        wait(balancer.admit(RoutingRequest::default())),
        Err(Refusal::Deadline { .. })
    ));
    assert_eq!(balancer.load(), 0);
}

#[test]
fn a_lease_on_a_frozen_upstream_is_evicted_and_moves() {
    let balancer = balancer(
        RouterSettings { frozen_after: Duration::from_millis(20), ..RouterSettings::default() },
        specs(2),
    );
    let first = lease(&balancer);
    let frozen = **first.upstream();
    (0..2).for_each(|_| balancer.probed(first.id(), ProbeResult::Stalled("timed out".into())));
    wait(first.evicted());
    let second = wait(first.retry(Failure::new(Fault::Frozen, "frozen"))).unwrap();
    assert_eq!(
        (**second.upstream(), second.placement().attempt, balancer.load()),
        (1 - frozen, 2, 1)
    );
    assert!(pin!(second.evicted()).poll(&mut Context::from_waker(Waker::noop())).is_pending());
}

#[test]
fn a_lease_is_woken_for_each_chance_to_move() {
    let balancer = balancer(RouterSettings::default(), specs(3));
    let old = lease(&balancer);
    balancer.set_drain(old.id(), Some(DrainMode::Move));
    assert_eq!(wait(old.signal()), LeaseSignal::Move);
    let unfit = old.try_move(None).unwrap();
    let refuser = unfit.id();
    old.abandon_move(unfit, Failure::new(Fault::Unfit, "another template"));
    assert_eq!(wait(old.signal()), LeaseSignal::Move);
    let new = old.try_move(None).unwrap();
    assert!(new.id() != refuser && balancer.load() == 2);
    old.finish(Outcome::Moved);
    assert_eq!(counts(&balancer)[**new.upstream()], 1);
    drop(new);
    assert_eq!(balancer.load(), 0);
}
