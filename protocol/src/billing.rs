//! The block that Claude Code puts first in `system`, for Anthropic's accounts.
//!
//! It differs between conversations, so no two would share a cached prefix. The replica leaves it out
//! of the prompt, as vLLM does, and the proxy leaves it out of the prompt's fingerprint.

/// `text` may have JSON's escapes or not. A text of several lines holds more than the header.
#[inline]
pub fn is_billing_header(text: &[u8]) -> bool {
    text.starts_with(b"x-anthropic-billing-header:")
        && memchr::memchr2(b'\n', b'\\', text).is_none()
}
