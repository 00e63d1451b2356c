//! API keys, compared in constant time.

use std::fmt;

use sha2::{Digest, Sha256};
use subtle::{Choice, ConditionallySelectable, ConstantTimeEq};

/// A set of accepted keys. Only their digests are kept, so that neither a key nor its length can leak.
#[derive(Clone, Default, PartialEq, Eq)]
pub struct ApiKeys {
    digests: Vec<[u8; 32]>,
}

impl ApiKeys {
    pub fn new(keys: impl IntoIterator<Item = impl AsRef<[u8]>>) -> Self {
        Self { digests: keys.into_iter().map(|key| Sha256::digest(key).into()).collect() }
    }

    pub fn is_empty(&self) -> bool {
        self.digests.is_empty()
    }

    /// The [`stable_hash`] of `key`, if the key is accepted.
    pub fn identify(&self, key: &[u8]) -> Option<u64> {
        let presented: [u8; 32] = Sha256::digest(key).into();
        let mut found = Choice::from(0);
        for digest in &self.digests {
            found.conditional_assign(&Choice::from(1), digest.ct_eq(&presented));
        }
        bool::from(found).then(|| truncate(presented))
    }
}

impl fmt::Debug for ApiKeys {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "ApiKeys({} hidden)", self.digests.len())
    }
}

/// A one-way hash of `parts` joined, the same in every process and every build.
pub fn stable_hash(parts: &[&[u8]]) -> u64 {
    truncate(parts.iter().fold(Sha256::new(), Sha256::chain_update).finalize().into())
}

fn truncate(digest: [u8; 32]) -> u64 {
    u64::from_le_bytes(*digest.first_chunk().expect("a digest has over 8 bytes"))
}

/// The token in an `Authorization: Bearer ...` value. The scheme's case does not matter.
pub fn bearer_token(authorization: &[u8]) -> Option<&[u8]> {
    let (scheme, token) = authorization.split_at_checked(b"bearer ".len())?;
    scheme.eq_ignore_ascii_case(b"bearer ").then(|| token.trim_ascii())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_whole_keys_are_accepted() {
        let keys = ApiKeys::new(["alpha", "beta"]);
        let ids = [keys.identify(b"alpha").unwrap(), keys.identify(b"beta").unwrap()];
        assert_ne!(ids[0], ids[1]);
        assert_eq!(ApiKeys::new(["beta"]).identify(b"beta"), Some(ids[1]));
        for wrong in ["", "alph", "alphaa", "ALPHA"] {
            assert_eq!(keys.identify(wrong.as_bytes()), None, "{wrong}");
        }
    }

    #[test]
    fn the_scheme_is_bearer_in_any_case() {
        assert_eq!(bearer_token(b"bEARER  key "), Some(&b"key"[..]));
        assert_eq!(bearer_token(b"Basic a2V5a2V5"), None);
        assert_eq!(bearer_token(b"key"), None);
    }
}
