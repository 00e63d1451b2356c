//! API keys, found by their digest.

use std::collections::HashMap;
use std::fmt;
use std::hash::{Hash, Hasher};

use sha2::{Digest, Sha256};
use subtle::ConstantTimeEq;

/// A set of accepted keys, each with a `T`. Only their digests are kept, so that neither a key nor
/// its length can leak. The map's hasher has a random seed, and digests are compared in constant
/// time, so the time that a lookup takes says nothing of how near a guess was.
#[derive(Clone, Default)]
pub struct ApiKeys<T = ()> {
    digests: HashMap<KeyDigest, T>,
}

impl<T> ApiKeys<T> {
    pub fn new(keys: impl IntoIterator<Item = impl AsRef<[u8]>>) -> Self
    where
        T: Default,
    {
        let entry = |key| (KeyDigest::of(key), T::default());
        Self { digests: keys.into_iter().map(entry).collect() }
    }

    /// Returns the value that `key` had, if it was already in the set.
    pub fn insert(&mut self, key: impl AsRef<[u8]>, value: T) -> Option<T> {
        self.digests.insert(KeyDigest::of(key), value)
    }

    pub fn is_empty(&self) -> bool {
        self.digests.is_empty()
    }

    /// The [`stable_hash`] of `key` and its value, if the key is accepted.
    pub fn find(&self, key: &[u8]) -> Option<(u64, &T)> {
        let digest = KeyDigest::of(key);
        self.digests.get(&digest).map(|value| (truncate(digest.0), value))
    }

    pub fn accepts(&self, key: &[u8]) -> bool {
        self.find(key).is_some()
    }
}

impl<T> fmt::Debug for ApiKeys<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "ApiKeys({} hidden)", self.digests.len())
    }
}

#[derive(Clone, Eq)]
struct KeyDigest([u8; 32]);

impl KeyDigest {
    fn of(key: impl AsRef<[u8]>) -> Self {
        Self(Sha256::digest(key).into())
    }
}

impl PartialEq for KeyDigest {
    #[inline]
    fn eq(&self, other: &Self) -> bool {
        let difference = self.0.iter().zip(other.0).fold(0, |bits, (a, b)| bits | (a ^ b));
        difference.ct_eq(&0).into()
    }
}

impl Hash for KeyDigest {
    fn hash<H: Hasher>(&self, state: &mut H) {
        state.write_u64(truncate(self.0));
    }
}

/// A one-way hash of `parts` joined, the same in every process and every build.
pub fn stable_hash(parts: &[&[u8]]) -> u64 {
    truncate(parts.iter().fold(Sha256::new(), Sha256::chain_update).finalize().into())
}

#[inline]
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
        let mut keys = ApiKeys::new(["alpha", "beta"]);
        assert_eq!(keys.insert("beta", 7), Some(0));
        assert_eq!(keys.find(b"alpha"), Some((stable_hash(&[b"alpha"]), &0)));
        assert_eq!(keys.find(b"beta"), Some((stable_hash(&[b"beta"]), &7)));
        for wrong in ["", "alph", "alphaa", "ALPHA"] {
            assert!(!keys.accepts(wrong.as_bytes()), "{wrong}");
        }
    }

    #[test]
    fn the_scheme_is_bearer_in_any_case() {
        assert_eq!(bearer_token(b"bEARER  key "), Some(&b"key"[..]));
        assert_eq!(bearer_token(b"Basic a2V5a2V5"), None);
        assert_eq!(bearer_token(b"key"), None);
    }
}
