//! Chained hashes that identify the contents of KV blocks, for the prefix cache.

use sha2::{Digest, Sha256};

/// Stands for one full block of tokens and all that precedes it. A collision would hand one client
/// another's context, so real tokens are hashed with SHA-256.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Hash)]
pub struct BlockHash(pub u128);

impl BlockHash {
    /// The start of a chain. Prompts share blocks only if all the parts of their salts are equal.
    pub fn salt<'a>(parts: impl IntoIterator<Item = &'a [u8]>) -> Self {
        let mut hasher = Sha256::new();
        for part in parts {
            hasher.update(Sha256::digest(part));
        }
        Self::finish(hasher)
    }

    /// Extends `hashes`, a chain that starts from this salt, to every full block of `tokens`.
    pub fn extend_chain(self, hashes: &mut Vec<Self>, tokens: &[u32], block_tokens: usize) {
        for block in tokens.chunks_exact(block_tokens).skip(hashes.len()) {
            let mut hasher =
                Sha256::new_with_prefix(hashes.last().unwrap_or(&self).0.to_le_bytes());
            for token in block {
                hasher.update(token.to_le_bytes());
            }
            hashes.push(Self::finish(hasher));
        }
    }

    fn finish(hasher: Sha256) -> Self {
        let digest: [u8; 32] = hasher.finalize().into();
        Self(u128::from_le_bytes(std::array::from_fn(|at| digest[at])))
    }
}
