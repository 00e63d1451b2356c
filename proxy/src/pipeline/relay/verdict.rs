//! Judges a whole response or an error event: good, the request's fault, or worth another try.

use plimsoll_routing::{Failure, Fault, Outcome};

use crate::dialect::{BodyRule, Dialect, ResponseFields, engine_stopped};
use crate::engine::{self, ErrorCause};
use crate::pipeline::buffered::BufferedResponse;
use crate::pipeline::request::ClientRequest;
use crate::transport::ContentKind;

pub const ERROR_EVENT: &str = "it sent an error event";

/// Gives a failure where another upstream might do better. `client_credentials` says whether the
/// upstream got the client's own key. If it did not, a 401 or a 403 is not the client's fault.
pub fn judge(
    response: &BufferedResponse,
    fields: &ResponseFields,
    request: &ClientRequest,
    client_credentials: bool,
) -> Result<Outcome, Failure> {
    let status = response.status;
    let cause = fields.error.map(engine::error_cause);
    let fault = match status {
        ..300 if cause.is_none() || !request.dialect.error_field_means_failure() => {
            return check_success(response, fields, request.dialect).map(|()| Outcome::Success);
        }
        ..300 if cause == Some(ErrorCause::Busy) => Fault::Busy,
        // Anthropic's API answers 529 when it is overloaded.
        429 | 503 | 529 => Fault::Busy,
        401 if !client_credentials => {
            let detail = "it answered 401 to the proxy; check this upstream's `api_key`";
            return Err(Failure::new(Fault::Invalid, detail));
        }
        403 if !client_credentials => Fault::Error,
        // A 404 for a stored response is about that response, and not about the route.
        _ if response.lacks_route() && request.summary.stored_ids.previous.is_none() => {
            let detail = format!("it answered {status} to {}", request.path());
            return Err(Failure::new(Fault::Unsupported, detail));
        }
        300..=499 | 501 => return Ok(Outcome::Rejected),
        _ if cause == Some(ErrorCause::EngineStopped) => return Err(engine_stopped()),
        _ if cause == Some(ErrorCause::Request) => return Ok(Outcome::Rejected),
        _ => Fault::Error,
    };
    let with = if status < 300 { " with an error" } else { "" };
    Err(Failure::new(fault, format!("it answered {status}{with}")))
}

/// Checks that the body under a status of success is one that the API could give.
fn check_success(
    response: &BufferedResponse,
    fields: &ResponseFields,
    dialect: &dyn Dialect,
) -> Result<(), Failure> {
    let rule = dialect.body_rule();
    if rule == BodyRule::Unchecked || response.status != 200 {
        return Ok(());
    }
    let flaw = match response.content_kind {
        ContentKind::Encoded => return Ok(()),
        ContentKind::Html => "a web page",
        _ if !response.is_complete => return Ok(()),
        _ if response.body.is_empty() && rule != BodyRule::MayBeEmpty => "an empty body",
        ContentKind::Json if !fields.is_json => "broken JSON",
        _ if rule == BodyRule::Json && !fields.is_json => "something other than JSON",
        _ if dialect.is_aborted(fields) => return Err(engine_stopped()),
        _ => return Ok(()),
    };
    Err(Failure::new(Fault::Error, format!("it answered 200 with {flaw}")))
}

/// The upstream's failure in sending an error event. `None` if the request is at fault.
pub fn error_event_failure(cause: ErrorCause) -> Option<Failure> {
    let fault = match cause {
        ErrorCause::Request => return None,
        ErrorCause::Busy => Fault::Busy,
        ErrorCause::EngineStopped | ErrorCause::Unknown => Fault::Error,
    };
    Some(Failure::new(fault, ERROR_EVENT))
}
