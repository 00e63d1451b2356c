//! A modelled replica's [resume points](plimsoll_protocol::resume). The log has a digit for each
//! token, which is its rank, and the digest is the response's id.

use axum::http::HeaderMap;
use plimsoll_protocol::resume::{ResumePoint, VERSION};
use plimsoll_protocol::{ApiError, header};

use super::text::{CHOICES, OutputToken};

/// What another replica has written of a response.
#[derive(Default)]
pub struct WrittenOutput {
    pub id: Option<String>,
    pub ranks: Vec<u8>,
}

pub fn is_asked_for(headers: &HeaderMap) -> bool {
    headers.get(header::RESUMABLE).is_some_and(|version| version == VERSION)
}

/// Parts any resume state from the JSON that follows it.
pub fn split_body<'b>(
    headers: &HeaderMap,
    body: &'b [u8],
) -> Result<(WrittenOutput, &'b [u8]), ApiError> {
    let Some(length) = headers.get(header::RESUME) else {
        return Ok((WrittenOutput::default(), body));
    };
    let split = || {
        let (state, json) = body.split_at_checked(length.to_str().ok()?.parse().ok()?)?;
        let ResumePoint { log, digest } = ResumePoint::split(state)?;
        let rank = |digit: &u8| digit.checked_sub(b'0').filter(|rank| *rank < CHOICES);
        let id = Some(str::from_utf8(digest).ok()?.to_owned()).filter(|id| !id.is_empty());
        Some((WrittenOutput { id, ranks: log.iter().map(rank).collect::<Option<_>>()? }, json))
    };
    split().ok_or_else(|| ApiError::new(400, "the resume state is not a modelled replica's"))
}

/// Only a stream's first point needs the `id`.
pub fn write_point(token: OutputToken, id: Option<&str>, out: &mut Vec<u8>) {
    ResumePoint { log: &[b'0' + token.rank], digest: id.unwrap_or_default().as_bytes() }.write(out);
}
