//! The routes of a stored response: read it, list its input, delete it or cancel it.

use hyper::{Method, Uri};
use plimsoll_protocol::{ApiError, Route, stored};
use serde::Serialize;
use serde_json::json;

use super::item_json::{ItemJson, Status};
use super::text_logprobs::LogprobList;
use crate::dialect::Payload;
use crate::inference::{ServedModel, unsupported};
use crate::store::{ResponseKey, Turn};

const DEFAULT_PAGE_ITEMS: usize = 20;
const MAX_PAGE_ITEMS: usize = 100;

#[derive(Serialize)]
struct ItemPage<'a> {
    object: &'static str,
    data: Vec<ItemJson<'a>>,
    first_id: Option<&'a str>,
    last_id: Option<&'a str>,
    has_more: bool,
}

/// Serves a request on [`Route::StoredResponse`]. `owner` is the caller's identity.
pub fn serve_stored(
    model: &ServedModel,
    method: &Method,
    uri: &Uri,
    owner: u64,
) -> Result<Payload, ApiError> {
    let id = Route::stored_response_id(method.as_str(), uri.path()).unwrap_or_default();
    let key = ResponseKey { owner, id: id.to_owned() };
    if method == Method::DELETE {
        let deleted = json!({"id": id, "object": "response", "deleted": true});
        let removed = model.responses.remove(&key).then(|| Payload::json(&deleted));
        return removed.ok_or_else(stored::not_found);
    }
    let response = model.responses.get(&key).ok_or_else(stored::not_found)?;
    if method == Method::POST {
        let message = "This response has ended. To cancel one that has not, close its connection.";
        return Err(ApiError::new(400, message));
    }
    if Route::lists_input_items(uri.path()) {
        return list_input(&response.turn, uri);
    }
    if parameter(uri, "stream") == Some("true") {
        return Err(unsupported("stream", "`stream` for a stored response"));
    }
    Ok(Payload::Json(response.json))
}

/// A page of all that the model was given for the response, earlier turns included.
fn list_input(turn: &Turn, uri: &Uri) -> Result<Payload, ApiError> {
    let invalid = |name, problem: &str| ApiError::invalid(name, format!("`{name}` {problem}."));
    let mut items = turn.conversation();
    items.truncate(items.len() - turn.output.len());
    match parameter(uri, "order") {
        Some("asc") => {}
        Some("desc") | None => items.reverse(),
        Some(_) => return Err(invalid("order", "must be `asc` or `desc`")),
    }
    let limit = parameter(uri, "limit").map_or(Some(DEFAULT_PAGE_ITEMS), |text| text.parse().ok());
    let limit = (limit.filter(|limit| (1..=MAX_PAGE_ITEMS).contains(limit)))
        .ok_or_else(|| invalid("limit", &format!("must be from 1 to {MAX_PAGE_ITEMS}")))?;
    if let Some(after) = parameter(uri, "after") {
        // Clients may give several items one id. Going by the last of them, paging always ends.
        let position = items.iter().rposition(|item| item.id == after);
        items.drain(..=position.ok_or_else(|| invalid("after", "is not the id of an item"))?);
    }
    let page = &items[..limit.min(items.len())];
    let (status, logprobs) = (Status::Completed, LogprobList(None));
    let json = |&item| ItemJson { item, status, logprobs, encodes_reasoning: false };
    Ok(Payload::json(&ItemPage {
        object: "list",
        data: page.iter().map(json).collect(),
        first_id: page.first().map(|item| item.id.as_str()),
        last_id: page.last().map(|item| item.id.as_str()),
        has_more: items.len() > limit,
    }))
}

fn parameter<'a>(uri: &'a Uri, name: &str) -> Option<&'a str> {
    uri.query()?.split('&').find_map(|pair| pair.strip_prefix(name)?.strip_prefix('='))
}
