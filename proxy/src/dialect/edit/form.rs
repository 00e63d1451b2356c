//! Replaces the `model` of a multipart form.

use bytes::Bytes;
use futures::FutureExt;
use memchr::memmem;

/// `body` with `model` in each field of that name. `None` if it is not a whole form.
pub fn with_form_model(content_type: &str, body: &Bytes, model: &str) -> Option<Vec<u8>> {
    let boundary = multer::parse_boundary(content_type).ok()?;
    let delimiter = format!("\r\n--{boundary}");
    let first = memmem::find(body, &delimiter.as_bytes()[2..])?;
    let whole = futures::stream::iter([Ok::<_, multer::Error>(body.clone())]);
    let mut form = multer::Multipart::new(whole, boundary);
    let (mut out, mut copied) = (Vec::with_capacity(body.len() + model.len()), 0);
    // The parser gives no offsets, but each field ends at the next delimiter.
    let mut ends = memmem::find_iter(&body[first..], &delimiter).map(|end| first + end);
    while let Some(field) = form.next_field().now_or_never()?.ok()? {
        let end = ends.next()?;
        if field.name() == Some("model") {
            let old = field.bytes().now_or_never()?.ok()?;
            out.extend_from_slice(body.get(copied..end)?.strip_suffix(&old[..])?);
            out.extend_from_slice(model.as_bytes());
            copied = end;
        }
    }
    out.extend_from_slice(&body[copied..]);
    Some(out)
}
