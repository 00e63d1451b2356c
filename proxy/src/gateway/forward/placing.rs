//! Asking the balancer for a replica, and waiting in its queue.

use plimsoll_protocol::ApiError;
use plimsoll_routing::{Refusal, Request, State, UpstreamId};
use xxhash_rust::xxh3::xxh3_64;

use super::{Forward, Lease, Ticket};
use crate::gateway::client::Gone;
use crate::gateway::response_id::ResponseId;
use crate::gateway::routes;
use crate::gateway::stored::Holder;

/// Replicas asked for a response whose holder is unknown.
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
        // An engine stores under the id that it is given, whoever had that id before.
        let chosen =
            self.call.summary.chosen_id.as_deref().filter(|_| self.call.summary.may_be_stored);
        if chosen.is_some_and(|id| !ResponseId::parse(id).is_some_and(|id| self.call.owns(&id))) {
            let message = "A stored response gets its id from the proxy. Leave out `request_id`, or set `store` to false.";
            return Err(ApiError::invalid("request_id", message));
        }
        if let Some(id) = &self.call.summary.previous_response_id {
            self.search = Search(self.possible_holders(id)?);
        } else if self.visit.record.model.is_none() {
            self.refuse_to_guess_model()?;
        }
        Ok(self.admit())
    }

    /// A request that could have named a model and names none is content with any.
    fn refuse_to_guess_model(&self) -> Result<(), ApiError> {
        let engines = routes::engines_without_model(self.call.path());
        let problem = match engines {
            _ if self.call.summary.is_model_unreadable => {
                "The proxy cannot read this body's `model`: send JSON in UTF-8 or a multipart form, uncompressed."
            }
            Some(_) => "Add `model` to this body.",
            None => return Ok(()),
        };
        let is_candidate = |engine| engines.is_none_or(|engines| engines.contains(&engine));
        let Some(models) = self.visit.gateway.fleet.rival_models(is_candidate) else {
            return Ok(());
        };
        let message =
            format!("{problem} The replicas serve different models: {}.", models.join(", "));
        Err(ApiError::invalid("model", message).with_code("model_required"))
    }

    fn possible_holders(&self, id: &str) -> Result<Vec<UpstreamId>, ApiError> {
        let gateway = self.visit.gateway;
        let known = gateway.stored.holder(id).filter(|holder| holder.owner == self.call.owner());
        if let Some(Holder { upstream: Some(upstream), .. }) = known {
            return Ok(vec![upstream]);
        }
        let ours = ResponseId::parse(id).filter(|id| self.call.owns(id));
        if known.is_none() && ours.is_none() {
            return Err(ApiError::new(404, "There is no response with this id.")
                .with_param("previous_response_id")
                .with_code("response_not_found"));
        }
        let mut upstreams = gateway.fleet.balancer().snapshot().upstreams;
        let is_named = |url| ours.as_ref().is_some_and(|id| id.points_to(url));
        if let Some(named) = upstreams.iter().find(|it| is_named(&it.upstream.url)) {
            return Ok(vec![named.id]);
        }
        upstreams.retain(|it| it.state.can_serve() || it.state == State::Draining);
        Ok(upstreams.iter().map(|it| it.id).take(MOST_SEARCHED).collect())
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
            route: xxh3_64(self.call.path().as_bytes()),
            body_bytes: self.call.body().len() as u64,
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
