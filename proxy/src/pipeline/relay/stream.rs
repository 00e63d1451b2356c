//! A client's event stream, over all the upstreams that write it.

use plimsoll_routing::ContinuationSpec;

use crate::dialect::{Obstacle, StreamTracker, Way};
use crate::pipeline::attempt::UpstreamAttempt;
use crate::pipeline::request::ClientRequest;
use crate::pipeline::stored::StoredResponses;

pub struct ClientStream {
    pub tracker: StreamTracker,
    pub way: Result<Box<dyn Way>, Obstacle>,
    /// The client has had more than keep-alives, so the request cannot simply be sent again.
    pub has_begun: bool,
}

impl ClientStream {
    /// The way in which another upstream can go on from here, if there is anything left to write.
    pub fn continuable_way(&self, request: &ClientRequest) -> Result<&dyn Way, Obstacle> {
        let way = self.way.as_deref().map_err(|obstacle| *obstacle)?;
        if self.tracker.is_closed() || self.tracker.lacks_nothing(&request.summary) {
            return Err("Nothing of it is missing.");
        }
        way.obstacle().map_or(Ok(way), Err)
    }

    /// What the balancer must know to choose the next upstream.
    pub fn continuation_spec(&self, request: &ClientRequest) -> Result<ContinuationSpec, Obstacle> {
        let way = self.continuable_way(request)?;
        Ok(ContinuationSpec {
            engine: way.required_engine().and_then(|engine| engine.id()),
            output_tokens: self.tracker.outputs().try_into().unwrap_or(u32::MAX),
            is_replay: way.regenerates_output(),
        })
    }

    /// Whether the request's body may be needed again.
    pub fn needs_body(&self) -> bool {
        self.way.as_ref().is_ok_and(|way| way.obstacle().is_none())
    }

    pub fn has_resume_points(&self) -> bool {
        self.way.as_ref().is_ok_and(|way| way.reads_resume_points())
    }

    /// Notes that the upstream of `attempt` is the one to store the response.
    pub fn note_holder(
        &self,
        attempt: &UpstreamAttempt,
        stored: &StoredResponses,
        request: &ClientRequest,
    ) {
        let id = || self.tracker.response_id().map(str::to_owned);
        stored.note_response(request, attempt.lease.id(), id);
        if let (Ok(way), Some(id)) = (&self.way, self.tracker.response_id())
            && request.summary.stored_ids.may_store
        {
            stored.replayed.note(request, id, way.renamed_ids());
        }
    }
}
