//! Judges an answer that is not an event stream: good, the request's fault, or worth another try.

use plimsoll_protocol::Route;
use plimsoll_protocol::skip::ScanError;
use plimsoll_routing::{Failure, Fault, Outcome};

use super::whole::Whole;
use crate::gateway::engine_error::{self, Cause};
use crate::gateway::exchange::Format;
use crate::gateway::json;

/// What the proxy reads of a JSON answer's top level, in one pass.
#[derive(Default)]
pub(super) struct Contents<'a> {
    pub id: Option<&'a [u8]>,
    pub usage: Option<&'a [u8]>,
    pub error: Option<&'a [u8]>,
    is_message: bool,
    is_json: bool,
}

/// What was asked, as far as the verdict depends on it.
pub(super) struct Asked<'a> {
    pub route: Route,
    pub path: &'a str,
    /// The client's credentials were not passed on, so they cannot be what was refused.
    pub under_own_key: bool,
    pub names_stored_response: bool,
}

impl<'a> Contents<'a> {
    /// Of a body that is only a start, it has what comes before the cut.
    pub fn of(body: &'a [u8]) -> Self {
        let mut contents = Self::default();
        let scanned = json::members(body, |key, value| match key {
            b"id" => contents.id = Some(value),
            b"usage" => contents.usage = Some(value),
            b"error" if json::is_set(value) => contents.error = Some(value),
            b"type" => contents.is_message = value == b"\"message\"",
            _ => {}
        });
        contents.is_json = scanned != Err(ScanError::Malformed) || json::is_array(body);
        contents
    }
}

/// A failure where another replica might do better.
pub(super) fn judge(whole: &Whole, contents: &Contents, asked: &Asked) -> Result<Outcome, Failure> {
    let status = whole.status;
    let cause = contents.error.map(engine_error::cause);
    let fault = match status {
        // A response that failed is still an answer, and other APIs are not known.
        ..300
            if cause.is_none()
                || matches!(
                    asked.route,
                    Route::Responses | Route::StoredResponse | Route::Native | Route::Custom
                ) =>
        {
            return judge_success(whole, contents, asked.route);
        }
        ..300 if cause == Some(Cause::Busy) => Fault::Busy,
        429 | 503 => Fault::Busy,
        401 if asked.under_own_key => {
            let detail = "it answered 401 to the proxy; check this upstream's `api_key`";
            return Err(Failure::new(Fault::Invalid, detail));
        }
        403 if asked.under_own_key => Fault::Error,
        _ if whole.lacks_route() && !asked.names_stored_response => {
            let detail = format!("it answered {status} to {}", asked.path);
            return Err(Failure::new(Fault::Unserved, detail));
        }
        300..=499 | 501 => return Ok(Outcome::Rejected),
        _ if cause == Some(Cause::Stopped) => return Err(engine_error::stopped()),
        _ if cause == Some(Cause::Request) => return Ok(Outcome::Rejected),
        _ => Fault::Error,
    };
    let with = if status < 300 { " with an error" } else { "" };
    Err(Failure::new(fault, format!("it answered {status}{with}")))
}

/// Whether a good answer can only be JSON or an event stream.
pub(super) fn generates(route: Route) -> bool {
    matches!(route, Route::Chat | Route::Completions | Route::Responses | Route::Messages)
}

fn judge_success(whole: &Whole, contents: &Contents, route: Route) -> Result<Outcome, Failure> {
    let body = &whole.body[..];
    // Nothing is known of what an added route answers.
    if route == Route::Custom || whole.status != 200 || whole.format == Format::Encoded {
        return Ok(Outcome::Success);
    }
    let flaw = match whole.format {
        Format::Html => Some("a web page"),
        _ if !whole.is_complete => None,
        // A transcript of silence is empty.
        _ if body.is_empty() && route != Route::Audio => Some("an empty body"),
        Format::Json if !contents.is_json => Some("broken JSON"),
        _ if generates(route) && !contents.is_json => Some("something other than JSON"),
        _ => None,
    };
    if let Some(flaw) = flaw {
        return Err(Failure::new(Fault::Error, format!("it answered 200 with {flaw}")));
    }
    let is_aborted = match route {
        _ if !whole.is_complete => false,
        Route::Messages => contents.is_message && !engine_error::has_stop_reason(body),
        Route::Responses => engine_error::is_cancelled(body),
        _ => engine_error::is_aborted(body),
    };
    if is_aborted { Err(engine_error::stopped()) } else { Ok(Outcome::Success) }
}
