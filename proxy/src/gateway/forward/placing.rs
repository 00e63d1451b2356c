//! Asking the balancer for a replica, and waiting in its queue.

use plimsoll_protocol::ApiError;
use plimsoll_routing::{Refusal, Request, UpstreamId};

use super::{Forward, Lease, Ticket};
use crate::gateway::client::Gone;

/// Replicas asked for a response id that this proxy has not seen.
const MOST_SEARCHED: usize = 16;

/// The replicas that may hold the response that a request names. The last is tried next.
#[derive(Default)]
pub(super) struct Search(Vec<UpstreamId>);

impl Search {
    pub(super) fn has_more(&self) -> bool {
        !self.0.is_empty()
    }
}

impl Forward<'_, '_> {
    pub(super) fn first_ticket(&mut self) -> Result<Ticket, ApiError> {
        if let Some(id) = &self.call.summary.previous_response_id {
            self.search = Search(self.possible_holders(id)?);
        }
        Ok(self.admit())
    }

    fn possible_holders(&self, id: &str) -> Result<Vec<UpstreamId>, ApiError> {
        let gateway = self.visit.gateway;
        match gateway.stored.holder(id) {
            Some(holder) if holder.owner == self.call.key => Ok(vec![holder.upstream]),
            // Another proxy may have made it. Where keys are checked, its owner would be unknown.
            None if !self.call.key_checked => {
                let upstreams = gateway.fleet.balancer().snapshot().upstreams.into_iter();
                let serving = upstreams.filter(|upstream| upstream.state.can_serve());
                Ok(serving.map(|upstream| upstream.id).take(MOST_SEARCHED).collect())
            }
            _ => Err(ApiError::new(404, "There is no response with this id.")
                .with_param("previous_response_id")
                .with_code("response_not_found")),
        }
    }

    pub(super) fn admit(&mut self) -> Ticket {
        let balancer = self.visit.gateway.fleet.balancer();
        let counted = self.call.route.counts_as_load();
        balancer.admit(Request {
            model: self.visit.record.model.clone(),
            key: self.call.key,
            prompt: (counted && balancer.wants_fingerprint()).then(|| self.call.fingerprint()),
            pin: self.search.0.pop(),
            streamed: self.call.summary.streamed,
            counted,
            max_tokens: self.call.summary.max_tokens,
        })
    }

    pub(super) async fn await_lease(
        &mut self,
        ticket: Ticket,
    ) -> Result<Result<Lease, Refusal>, Gone> {
        let mut verdict = self.await_ticket(ticket).await?;
        if matches!(verdict, Err(Refusal::UnknownModel { .. })) && self.visit.record.attempts == 0 {
            let look = Box::pin(self.visit.gateway.fleet.refresh_models());
            self.visit.client.wait(None, look).await.map_err(|_| Gone)?;
            let ticket = self.first_ticket().unwrap_or_else(|_| self.admit());
            verdict = self.await_ticket(ticket).await?;
        }
        if let Ok(lease) = &verdict {
            self.visit.record.attempt_began(lease);
        }
        Ok(verdict)
    }

    async fn await_ticket(&mut self, ticket: Ticket) -> Result<Result<Lease, Refusal>, Gone> {
        if ticket.is_decided() {
            return Ok(ticket.await);
        }
        self.visit.record.entered_queue();
        let verdict = self.visit.client.wait(None, ticket).await;
        self.visit.record.left_queue();
        verdict.map_err(|_| Gone)
    }
}
