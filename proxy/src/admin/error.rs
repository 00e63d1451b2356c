//! The admin port's error responses, in OpenAI's shape.

use axum::{
    http::{StatusCode, header::CONTENT_TYPE},
    response::{IntoResponse, Response},
};
use plimsoll_protocol::ApiError;

pub fn refuse(status: u16, message: impl Into<String>) -> Response {
    let body = ApiError::new(status, message).body();
    let status = StatusCode::from_u16(status).expect("a status that this module chose");
    (status, [(CONTENT_TYPE, "application/json")], body).into_response()
}
