//! The ids of stored responses. An id says whose it is, so that proxies need share no state.
//!
//! Some engines let a request choose its id. The proxy chooses one that holds a hint of the upstream,
//! the tag of the model's names, a random part, and a digest of all these with the owner. No other
//! owner can make that digest fit.

use plimsoll_protocol::{ApiError, json, stable_hash, stored};

use crate::config::NamingTag;

const PREFIX: &str = "resp_pl";
/// The lengths of an id's parts after the prefix, in hexadecimal digits.
const HINT: usize = 8;
const TAG: usize = 8;
const RANDOM: usize = 16;
const DIGEST: usize = 16;
/// A longer item is not worth reading to see whether it is a reference.
const MAX_REFERENCE_BYTES: usize = 256;

/// What a request says of stored responses. The default is a request that has nothing to do with them.
#[derive(Debug, Default)]
pub struct StoredIds {
    /// The stored response that the request reads or builds on.
    pub previous: Option<String>,
    /// The upstream may store the response to this request.
    pub may_store: bool,
    /// The id that the client chose for that response. Empty if it is not a string.
    pub(super) chosen: Option<String>,
}

/// Whose stored responses a request may use.
#[derive(Clone, Copy)]
pub struct ResponseOwner {
    pub tenant: u64,
    /// The tenant as a proxy in front of this one named it. To claim another's takes that client's
    /// secret or, for a `[[key]]` of the outer proxy, its name. Clients with no key share one.
    pub outer_tenant: Option<u64>,
}

impl StoredIds {
    /// An engine stores a response under the id that it is given, even if that replaces another
    /// owner's. So a chosen id must be one that a proxy made for this owner.
    pub fn check_chosen(&self, owner: ResponseOwner) -> Result<(), ApiError> {
        let chosen = self.chosen.as_deref().filter(|_| self.may_store);
        if chosen.is_some_and(|id| ResponseId::parse_owned(id, owner).is_none()) {
            let message = "A stored response gets its id from the proxy. Leave out `request_id`, or set `store` to false.";
            return Err(ApiError::invalid("request_id", message));
        }
        Ok(())
    }

    /// Whether the response should be stored under an id of the proxy's choosing.
    pub fn needs_id(&self) -> bool {
        self.may_store && self.chosen.is_none()
    }

    /// The response of the last item that a request's `input` refers to by id alone, if a proxy
    /// chose that response's id. Its holder has the items before it too.
    pub(super) fn referenced_by(input: &[u8]) -> Option<String> {
        memchr::memmem::find(input, PREFIX.as_bytes())?;
        let short = json::elements(input).filter(|item| item.len() <= MAX_REFERENCE_BYTES);
        let references = short.filter(|item| {
            let kind = json::member(item, "type").and_then(json::text);
            kind.map_or(json::member(item, "role").is_none(), |kind| *kind == *b"item_reference")
        });
        let item: String = json::parse(json::member(references.last()?, "id")?)?;
        stored::response_of_item(&item).filter(|id| id.starts_with(PREFIX)).map(str::to_owned)
    }
}

/// An id that a proxy chose.
pub struct ResponseId<'a> {
    /// All that lies between the prefix and the digest.
    start: &'a str,
}

impl<'a> ResponseId<'a> {
    /// The request's field that gives the id under which its response is to be stored.
    pub const FIELD: &'static str = "request_id";

    pub fn generate(tenant: u64, upstream_url: &str, NamingTag(tag): NamingTag) -> String {
        let (hint, random) = (hint(upstream_url), rand::random::<u64>());
        let start = format!("{hint}{tag:0TAG$x}{random:0RANDOM$x}");
        format!("{PREFIX}{start}{}", digest(tenant, &start))
    }

    /// `None` unless a proxy chose `id` for `owner`.
    pub fn parse_owned(id: &'a str, owner: ResponseOwner) -> Option<Self> {
        let rest = id.strip_prefix(PREFIX).filter(|rest| rest.is_ascii())?;
        let (start, given) = rest.split_at_checked(HINT + TAG + RANDOM)?;
        let fits = |tenant| digest(tenant, start) == given;
        let is_owned = fits(owner.tenant) || owner.outer_tenant.is_some_and(fits);
        is_owned.then_some(Self { start })
    }

    pub fn tag(&self) -> NamingTag {
        NamingTag(u32::from_str_radix(&self.start[HINT..][..TAG], 16).unwrap_or_default())
    }

    /// Proxies may reach one upstream by different URLs, so `false` proves nothing.
    pub fn points_to(&self, upstream_url: &str) -> bool {
        self.start.starts_with(&hint(upstream_url))
    }
}

fn hint(upstream_url: &str) -> String {
    format!("{:0HINT$x}", stable_hash(&[upstream_url.as_bytes()]) as u32)
}

fn digest(tenant: u64, start: &str) -> String {
    format!("{:0DIGEST$x}", stable_hash(&[&tenant.to_le_bytes(), start.as_bytes()]))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn parse(id: &str, tenant: u64) -> Option<ResponseId<'_>> {
        ResponseId::parse_owned(id, ResponseOwner { tenant, outer_tenant: None })
    }

    #[test]
    fn an_id_fits_only_its_owner_and_names_its_upstream() {
        let text = ResponseId::generate(7, "http://a:1", NamingTag(9));
        let id = parse(&text, 7).unwrap();
        assert_eq!(id.tag(), NamingTag(9));
        assert!(parse(&text, 8).is_none());
        assert!(id.points_to("http://a:1") && !id.points_to("http://b:1"));
        assert!(parse("resp_b93f8dfeea3cc942", 7).is_none());
    }

    #[test]
    fn ids_from_any_build_stay_valid() {
        assert!(parse("resp_pl000000000000000000000000000000001075885725ce599c", 1).is_some());
    }
}
