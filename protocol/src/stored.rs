//! What the proxy and the replica agree on about stored responses.

use std::fmt::Display;

use crate::ApiError;

/// An item's id holds its response's, so that a reference to the item leads to the replica that has
/// it. Neither `kind` nor `position` may hold an underscore.
pub fn item_id(kind: &str, response_id: &str, position: impl Display) -> String {
    format!("{kind}_{response_id}_{position}")
}

/// The response's id in what [`item_id`] gave.
pub fn response_of_item(item_id: &str) -> Option<&str> {
    Some(item_id.split_once('_')?.1.rsplit_once('_')?.0)
}

/// The refusal of an id that is unknown or is another key's, which a client must not tell apart.
pub fn not_found() -> ApiError {
    let message = "There is no response with this id. A stored response is lost when its replica \
                   stops or needs the room. To go on, send the whole conversation as `input`.";
    ApiError::new(404, message).with_param("previous_response_id").with_code("response_not_found")
}
