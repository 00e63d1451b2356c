//! The resolve stage: which upstreams a request is for, going by the model or the stored response
//! that it names. Choosing among them is the balancer's job.

use plimsoll_protocol::ApiError;
use plimsoll_protocol::stored::not_found;
use plimsoll_routing::{ANY_MODEL, UpstreamId, UpstreamState};

use super::permit::AllowedModels;
use super::request::ClientRequest;
use super::stored::{ResponseHolder, StoredResponses};
use crate::dialect::{ResponseId, ResponseOwner};
use crate::engine::{self, EngineKind};
use crate::fleet::{Fleet, Upstream};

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
        let mut holders = possible_holders(fleet, stored, id, owner, model)?;
        // A holder gets the request whatever it serves, and may ignore the model's name.
        if AllowedModels::of(&request.identity).is_some() && !holders.is_empty() {
            let status = |&holder: &UpstreamId| fleet.balancer().status(holder);
            holders.retain(|it| status(it).is_none_or(|it| takes_model(&it.upstream, model)));
            holders.first().ok_or_else(not_found)?;
        }
        return Ok(RoutingTarget { holders });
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

/// The upstream that this proxy saw finish the response. Failing that, the one that the id names,
/// and after it others, since the stream may have been continued on any of them.
fn possible_holders(
    fleet: &Fleet,
    stored: &StoredResponses,
    id: &str,
    owner: ResponseOwner,
    model: Option<&str>,
) -> Result<Vec<UpstreamId>, ApiError> {
    let known = stored.holder(id).filter(|holder| holder.owner == owner.tenant);
    if let Some(ResponseHolder { upstream: Some(upstream), .. }) = known {
        return Ok(vec![upstream]);
    }
    let parsed = ResponseId::parse_owned(id, owner);
    if known.is_none() && parsed.is_none() {
        return Err(not_found());
    }
    let is_named = |it: &Upstream| parsed.as_ref().is_some_and(|id| id.points_to(&it.url));
    let mut upstreams = fleet.balancer().snapshot().upstreams;
    upstreams.retain(|it| is_named(&it.upstream) || takes_model(&it.upstream, model));
    // A drained upstream still answers. One that is down or stopping would only refuse.
    upstreams.retain(|it| {
        let state = it.undrained.as_ref().map_or(it.state, |(state, _)| *state);
        state.can_serve() || state == UpstreamState::Draining
    });
    upstreams.sort_by_cached_key(|it| !is_named(&it.upstream));
    Ok(upstreams.iter().take(MAX_HOLDERS).rev().map(|it| it.id).collect())
}

fn takes_model(upstream: &Upstream, model: Option<&str>) -> bool {
    let serves = |(model, names): (&str, Vec<String>)| {
        names.iter().any(|name| name == model || name == ANY_MODEL)
    };
    model.zip(upstream.models()).is_none_or(serves)
}
