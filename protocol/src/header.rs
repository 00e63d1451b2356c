//! Names of the headers that Plimsoll sets.

/// On a request and its response: the id that the logs of the proxy and the replica share.
pub const REQUEST_ID: &str = "x-request-id";
/// On a response of the Messages API: the same id, where Anthropic's clients look for it.
pub const ANTHROPIC_REQUEST_ID: &str = "request-id";
/// On a response: the name, never the address, of the upstream that answered.
pub const UPSTREAM: &str = "x-plimsoll-upstream";
/// On a response to a request for a `[[model]]`: the upstream's name for the model that answered.
pub const MODEL: &str = "x-plimsoll-model";
/// On a replica's stream: its prompt's tokens, a space, and how many of them were cached. The
/// proxy counts these if the stream does not reach its usage.
pub const PROMPT_TOKENS: &str = "x-plimsoll-prompt-tokens";
/// On a request: a random id of the sending proxy, so that a replica can report that proxy's share.
pub const PROXY: &str = "x-plimsoll-proxy";
/// On a request: a hash of the client key that the proxy removed. It keeps prefix caches apart.
pub const TENANT: &str = "x-plimsoll-tenant";
/// On a request: the name of its key's [`Priority`](crate::Priority), which wins over the body's.
pub const PRIORITY: &str = "x-plimsoll-priority";
/// On a request: the [version](crate::resume::VERSION) of the resume points that the proxy wants.
/// On a response: the replica speaks that version, and a stream has resume points.
pub const RESUMABLE: &str = "x-plimsoll-resumable";
/// On a request: the body starts with this many bytes of [resume state](crate::resume::ResumeState).
pub const RESUME: &str = "x-plimsoll-resume";
