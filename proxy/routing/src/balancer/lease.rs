//! A request's claim on the router: a ticket while it waits, and a lease once it is placed.

use std::future::poll_fn;
use std::pin::Pin;
use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, OnceLock};
use std::task::{Context, Poll, Waker};

use parking_lot::Mutex;

use super::shared::{Assignment, LockedState, SharedRouter};
use super::signals::{LeaseSignal, PendingSignals};
use crate::{
    ContinuationSpec, Failure, Outcome, Placement, Refusal, RequestId, RoutingRequest, TokenUsage,
    UpstreamId,
};

/// The one owner of a request's entry in the router. Dropping it ends the request.
struct RequestClaim<T> {
    shared: Arc<SharedRouter<T>>,
    request: RequestId,
    outcome: Outcome,
    events: AtomicU32,
    usage: Mutex<Option<TokenUsage>>,
    signals: Arc<PendingSignals>,
}

impl<T> RequestClaim<T> {
    /// Claims a new entry, and takes the decision about it if there is one yet.
    fn collect(
        shared: Arc<SharedRouter<T>>,
        inner: &mut LockedState<T>,
        request: RequestId,
    ) -> (Self, Option<Result<Assignment<T>, Refusal>>) {
        let mailbox = inner.mailbox(request);
        let claim = Self {
            shared,
            request,
            outcome: Outcome::Cancelled,
            events: AtomicU32::new(0),
            usage: Mutex::new(None),
            signals: mailbox.signals.clone(),
        };
        (claim, mailbox.result.take())
    }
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
    pub(super) fn admit(shared: &Arc<SharedRouter<T>>, request: RoutingRequest) -> Self {
        let (claim, result) = shared.with_then(
            |inner, now| inner.router.admit(request, now),
            |inner, request| RequestClaim::collect(shared.clone(), inner, request),
        );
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
    /// The waker that the mailbox holds, so that polling for a signal seldom takes the router's lock.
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

    /// Resolves at the next signal. Cheap enough to select on for every read. One task must do all of a
    /// lease's polling.
    pub fn signal(&self) -> impl Future<Output = LeaseSignal> {
        poll_fn(|context| self.watch(context).take().map_or(Poll::Pending, Poll::Ready))
    }

    /// As [`signal`](Self::signal), but leaves a [`LeaseSignal::Move`] for later.
    pub fn evicted(&self) -> impl Future<Output = ()> {
        poll_fn(
            |context| {
                if self.watch(context).is_evicted() { Poll::Ready(()) } else { Poll::Pending }
            },
        )
    }

    #[inline]
    fn watch(&self, context: &Context) -> &PendingSignals {
        let waker = context.waker();
        if !self.registered.get().is_some_and(|registered| registered.will_wake(waker)) {
            self.registered.get_or_init(|| waker.clone());
            let keep = |inner: &mut LockedState<T>, _| {
                inner.mailbox(self.claim.request).waker.replace(waker.clone())
            };
            self.claim.shared.with(keep);
        }
        &self.claim.signals
    }

    /// The upstream has said that it is shutting down. It gets no more requests, and all its streams are
    /// told to move.
    pub fn upstream_is_stopping(&self) {
        self.claim.shared.with(|inner, now| inner.router.stopping_under(self.claim.request, now));
    }

    /// A second lease for this request, on another upstream that can serve it now. Commit by finishing
    /// this one as [`Outcome::Moved`]. See [`Router::try_move`](crate::Router::try_move).
    pub fn try_move(&self, continuation: Option<ContinuationSpec>) -> Option<Self> {
        let shared = &self.claim.shared;
        let (claim, result) = shared.with_then(
            |inner, now| inner.router.try_move(self.claim.request, continuation, now),
            |inner, moved| Some(RequestClaim::collect(shared.clone(), inner, moved?)),
        )?;
        Some(Self { claim, assignment: result?.ok()?, registered: OnceLock::new() })
    }

    /// Gives up the lease that [`try_move`](Self::try_move) gave. [`LeaseSignal::Move`] comes again
    /// once there is somewhere else to go.
    pub fn abandon_move(&self, moved: Self, failure: Failure) {
        let (from, to) = (self.claim.request, moved.claim.request);
        moved.finish(
            self.claim.shared.with(|inner, now| inner.router.move_failed(from, to, failure, now)),
        );
    }

    /// Keeps the request on its model, whatever becomes of this attempt.
    pub fn forgo_fallbacks(&self) {
        self.claim.shared.with(|inner, _| inner.router.forgo_fallbacks(self.claim.request));
    }

    pub fn finish(mut self, outcome: Outcome) {
        self.claim.outcome = outcome;
    }

    /// Gives this attempt up and seeks an upstream not yet tried.
    pub fn retry(self, failure: Failure) -> Ticket<T> {
        self.try_again(failure, None)
    }

    /// As [`retry`](Self::retry), for a stream of which the client has had a part.
    pub fn continue_stream(self, failure: Failure, continuation: ContinuationSpec) -> Ticket<T> {
        self.try_again(failure, Some(continuation))
    }

    fn try_again(self, failure: Failure, continuation: Option<ContinuationSpec>) -> Ticket<T> {
        let mut claim = self.claim;
        let events = std::mem::take(claim.events.get_mut());
        *claim.usage.get_mut() = None;
        let result = claim.shared.with_then(
            |inner, now| {
                inner.router.broke_after(claim.request, events);
                inner.router.retry(claim.request, failure, continuation, now);
            },
            |inner, ()| inner.mailbox(claim.request).result.take(),
        );
        Ticket { claim: Some(claim), result }
    }
}
