//! A request's claim on the router: a ticket while it waits, and a lease once it is placed.

use std::future::poll_fn;
use std::pin::Pin;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU32};
use std::sync::{Arc, OnceLock};
use std::task::{Context, Poll, Waker};

use parking_lot::Mutex;

use super::shared::{Assignment, LockedState, SharedRouter};
use crate::{
    Failure, Outcome, Placement, Refusal, RequestId, RoutingRequest, TokenUsage, UpstreamId,
};

/// The one owner of a request's entry in the router. Dropping it ends the request.
struct RequestClaim<T> {
    shared: Arc<SharedRouter<T>>,
    request: RequestId,
    outcome: Outcome,
    events: AtomicU32,
    usage: Mutex<Option<TokenUsage>>,
    evicted: Arc<AtomicBool>,
}

impl<T> Drop for RequestClaim<T> {
    fn drop(&mut self) {
        let (events, usage) = (*self.events.get_mut(), *self.usage.get_mut());
        // What the mailbox held is dropped after the lock is released.
        let _leftovers = self.shared.with(|inner, now| {
            if self.outcome == Outcome::Success {
                inner.router.measured(self.request, events, usage, now);
            }
            inner.router.end(self.request, &self.outcome, now);
            let mailbox = inner.mailbox(self.request);
            (mailbox.result.take(), mailbox.waker.take())
        });
    }
}

/// Resolves when the request is placed or refused. Dropping it leaves the queue.
#[must_use = "dropping a ticket withdraws the request"]
pub struct Ticket<T> {
    claim: Option<RequestClaim<T>>,
    result: Option<Result<Assignment<T>, Refusal>>,
}

impl<T> Ticket<T> {
    pub(super) fn admit(shared: Arc<SharedRouter<T>>, request: RoutingRequest) -> Self {
        let collect = |inner: &mut LockedState<T>, request| {
            let mailbox = inner.mailbox(request);
            (request, mailbox.result.take(), mailbox.evicted.clone())
        };
        let (request, result, evicted) =
            shared.with_then(|inner, now| inner.router.admit(request, now), collect);
        let claim = RequestClaim {
            shared,
            request,
            outcome: Outcome::Cancelled,
            events: AtomicU32::new(0),
            usage: Mutex::new(None),
            evicted,
        };
        Self { claim: Some(claim), result }
    }

    /// Whether the request never had to queue, so that the first poll resolves the ticket.
    pub fn is_decided(&self) -> bool {
        self.result.is_some()
    }
}

impl<T> Future for Ticket<T> {
    type Output = Result<Lease<T>, Refusal>;

    fn poll(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Self::Output> {
        let claim = self.claim.take().expect("a ticket is not polled after it resolves");
        let result = self.result.take().or_else(|| {
            claim.shared.with(|inner, _| {
                let mailbox = inner.mailbox(claim.request);
                mailbox.waker = mailbox.result.is_none().then(|| context.waker().clone());
                mailbox.result.take()
            })
        });
        match result {
            Some(result) => Poll::Ready(result.map(|assignment| Lease {
                claim,
                assignment,
                registered: OnceLock::new(),
            })),
            None => {
                self.claim = Some(claim);
                Poll::Pending
            }
        }
    }
}

/// A request counted on one upstream. Keep it until the response's last byte, since dropping it is
/// the only decrement. Dropped without [`finish`](Self::finish), it means that the client left.
#[must_use = "dropping a lease ends the request"]
pub struct Lease<T> {
    claim: RequestClaim<T>,
    assignment: Assignment<T>,
    /// The waker that the mailbox holds, so that polling for eviction seldom takes the router's lock.
    registered: OnceLock<Waker>,
}

impl<T> Lease<T> {
    pub fn id(&self) -> UpstreamId {
        self.assignment.id
    }

    pub fn upstream(&self) -> &Arc<T> {
        &self.assignment.member.upstream
    }

    pub fn placement(&self) -> Placement {
        self.assignment.placement
    }

    /// The first event of a stream arrived, or the head of a successful response that is not streamed.
    pub fn first_token(&self) {
        self.claim.shared.with(|inner, now| inner.router.first_token(self.claim.request, now));
    }

    /// Notes that bytes have arrived, holding this many events. Takes no lock.
    pub fn progress(&self, events: u32) {
        self.claim.events.store(self.claim.events.load(Relaxed).saturating_add(events), Relaxed);
        let progressed = &self.assignment.member.progressed;
        // Reading before writing keeps the cache line shared between cores.
        if !progressed.load(Relaxed) {
            progressed.store(true, Relaxed);
        }
    }

    /// The client has stopped reading the response, or has begun again.
    pub fn set_paused(&self, paused: bool) {
        self.claim.shared.with(|inner, _| inner.router.set_paused(self.claim.request, paused));
    }

    pub fn usage(&self, usage: TokenUsage) {
        *self.claim.usage.lock() = Some(usage);
    }

    /// Resolves if the upstream is found frozen; then retry with [`Fault::Frozen`](crate::Fault::Frozen).
    /// Cheap enough to select on for every read. One task must do all of a lease's polling.
    pub fn evicted(&self) -> impl Future<Output = ()> {
        poll_fn(|context| {
            let waker = context.waker();
            if !self.registered.get().is_some_and(|registered| registered.will_wake(waker)) {
                self.registered.get_or_init(|| waker.clone());
                let keep = |inner: &mut LockedState<T>, _| {
                    inner.mailbox(self.claim.request).waker.replace(waker.clone())
                };
                self.claim.shared.with(keep);
            }
            if self.claim.evicted.load(Relaxed) { Poll::Ready(()) } else { Poll::Pending }
        })
    }

    pub fn finish(mut self, outcome: Outcome) {
        self.claim.outcome = outcome;
    }

    /// Gives this attempt up and seeks an upstream not yet tried.
    pub fn retry(self, failure: Failure) -> Ticket<T> {
        self.try_again(failure, false)
    }

    /// As [`retry`](Self::retry), among the upstreams that can continue a broken stream.
    pub fn continue_stream(self, failure: Failure) -> Ticket<T> {
        self.try_again(failure, true)
    }

    fn try_again(self, failure: Failure, continuing: bool) -> Ticket<T> {
        let mut claim = self.claim;
        (*claim.events.get_mut(), *claim.usage.get_mut()) = (0, None);
        let result = claim.shared.with_then(
            |inner, now| inner.router.retry(claim.request, failure, continuing, now),
            |inner, ()| inner.mailbox(claim.request).result.take(),
        );
        Ticket { claim: Some(claim), result }
    }
}
