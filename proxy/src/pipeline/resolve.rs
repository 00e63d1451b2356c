//! The resolve stage: which upstreams a request is for, going by the model or the stored response
//! that it names. Choosing among them is the balancer's job.

use plimsoll_protocol::ApiError;
use plimsoll_routing::{UpstreamId, UpstreamState};

use super::request::ClientRequest;
use super::stored::{ResponseHolder, StoredResponses};
use crate::dialect::{ResponseId, ResponseOwner, StoredIds};
use crate::engine::{self, EngineKind};
use crate::fleet::Fleet;

/// The most upstreams that are asked for a stored response whose holder is unknown.
const MAX_HOLDERS: usize = 16;

/// Where a request may go, among the upstreams that serve its model.
#[derive(Default)]
pub struct RoutingTarget {
    /// The upstreams that may hold the stored response that it names. The last is asked first.
    holders: Vec<UpstreamId>,
}

impl RoutingTarget {
    /// The one upstream that the next attempt must go to, if there is one.
    pub fn pin(&self) -> Option<UpstreamId> {
        self.holders.last().copied()
    }

    pub fn has_other_holder(&self) -> bool {
        self.holders.len() > 1
    }

    /// Moves on from a pinned upstream that does not hold the stored response.
    pub fn skip_holder(&mut self) {
        self.holders.pop();
    }
}

/// Refuses a request that could reach the wrong model or another owner's stored response. A model
/// that no upstream lists is refused later, by the balancer.
pub async fn target(
    fleet: &Fleet,
    stored: &StoredResponses,
    request: &ClientRequest<'_>,
) -> Result<RoutingTarget, ApiError> {
    let model = request.summary.model.as_deref();
    if let Some(model) = model.filter(|model| fleet.needs_model_lookup(model)) {
        Box::pin(fleet.look_up_model(model)).await;
    }
    let (ids, owner) = (&request.summary.stored_ids, request.identity.owner());
    ids.check_chosen(owner)?;
    if let Some(id) = &ids.previous {
        return Ok(RoutingTarget { holders: possible_holders(fleet, stored, id, owner)? });
    }
    if model.is_none() {
        check_any_model_will_do(fleet, request)?;
    }
    Ok(RoutingTarget::default())
}

/// A request that could have named a model and names none may go to any upstream. But if its model
/// is unreadable, or its API has no place for one, the upstreams must have a model in common.
fn check_any_model_will_do(fleet: &Fleet, request: &ClientRequest) -> Result<(), ApiError> {
    let path = request.path();
    let api_lacks_model = engine::native_route(path).is_some_and(|route| !route.names_model);
    let problem = if request.summary.is_model_unreadable {
        "The proxy cannot read this body's `model`: send JSON in UTF-8 or a multipart form, uncompressed."
    } else if api_lacks_model {
        "Add `model` to this body."
    } else {
        return Ok(());
    };
    let is_candidate = |engine: EngineKind| !api_lacks_model || engine.may_serve(path);
    let Some(models) = fleet.ambiguous_models(is_candidate) else {
        return Ok(());
    };
    let message = format!("{problem} The replicas serve different models: {}.", models.join(", "));
    Err(ApiError::invalid("model", message).with_code("model_required"))
}

fn possible_holders(
    fleet: &Fleet,
    stored: &StoredResponses,
    id: &str,
    owner: ResponseOwner,
) -> Result<Vec<UpstreamId>, ApiError> {
    let known = stored.holder(id).filter(|holder| holder.owner == owner.tenant);
    if let Some(ResponseHolder { upstream: Some(upstream), .. }) = known {
        return Ok(vec![upstream]);
    }
    let parsed = ResponseId::parse_owned(id, owner);
    if known.is_none() && parsed.is_none() {
        return Err(StoredIds::not_found());
    }
    let mut upstreams = fleet.balancer().snapshot().upstreams;
    let is_named = |url| parsed.as_ref().is_some_and(|id| id.points_to(url));
    if let Some(named) = upstreams.iter().find(|it| is_named(&it.upstream.url)) {
        return Ok(vec![named.id]);
    }
    upstreams.retain(|it| it.state.can_serve() || it.state == UpstreamState::Draining);
    Ok(upstreams.iter().map(|it| it.id).take(MAX_HOLDERS).collect())
}
