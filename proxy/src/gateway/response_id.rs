//! Ids for stored responses that say whose they are, so that proxies need share nothing.
//!
//! vLLM and SGLang let a request choose its id. The proxy chooses one that holds a random part, a
//! hint of the replica, and a digest of both with the owner. No other owner can make that digest fit.

use plimsoll_protocol::stable_hash;

const PREFIX: &str = "resp_pl";
/// In hexadecimal digits, after the prefix.
const HINT: usize = 8;
const RANDOM: usize = 24;
const DIGEST: usize = 16;

pub struct ResponseId<'a> {
    hint_and_random: &'a str,
    digest: &'a str,
}

pub fn new(owner: u64, upstream_url: &str) -> String {
    let start = format!("{}{:024x}", hint(upstream_url), rand::random::<u128>() >> 32);
    format!("{PREFIX}{start}{}", digest(owner, &start))
}

impl<'a> ResponseId<'a> {
    /// `None` for an id that no proxy chose.
    pub fn parse(id: &'a str) -> Option<Self> {
        let rest = id.strip_prefix(PREFIX).filter(|rest| rest.is_ascii())?;
        let (hint_and_random, digest) = rest.split_at_checked(HINT + RANDOM)?;
        (digest.len() == DIGEST).then_some(Self { hint_and_random, digest })
    }

    pub fn belongs_to(&self, owner: u64) -> bool {
        digest(owner, self.hint_and_random) == self.digest
    }

    /// Proxies may reach one replica by different URLs, so a miss proves nothing.
    pub fn points_to(&self, upstream_url: &str) -> bool {
        self.hint_and_random.starts_with(&hint(upstream_url))
    }
}

fn hint(upstream_url: &str) -> String {
    format!("{:08x}", stable_hash(&[upstream_url.as_bytes()]) as u32)
}

fn digest(owner: u64, start: &str) -> String {
    format!("{:016x}", stable_hash(&[&owner.to_le_bytes(), start.as_bytes()]))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_id_fits_only_its_owner_and_names_its_replica() {
        let text = new(7, "http://a:1");
        let id = ResponseId::parse(&text).unwrap();
        assert!(id.belongs_to(7) && !id.belongs_to(8));
        assert!(id.points_to("http://a:1") && !id.points_to("http://b:1"));
        assert!(ResponseId::parse("resp_b93f8dfeea3cc942").is_none());
    }

    #[test]
    fn ids_from_any_build_stay_valid() {
        let id =
            ResponseId::parse("resp_pl000000000000000000000000000000001075885725ce599c").unwrap();
        assert!(id.belongs_to(1));
    }
}
