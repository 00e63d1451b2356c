//! The start of a state's log: all that decides a response beside its request and its tokens.

use base64::Engine;
use base64::engine::general_purpose::STANDARD_NO_PAD as BASE64;
use bytes::{Buf, BufMut};

use crate::dialect::identity::ResponseIdentity;
use crate::inference::{PlanDigests, RequestOrigin};

/// Ends the header. It is not in base64's alphabet.
const END: u8 = b'.';
/// A proxy takes events of up to 32 MiB. Rather than break the stream, a header drops what its codec
/// carries beyond this, and the stream then cannot be resumed.
const MAX_CARRIED_BYTES: usize = 16 << 20;

pub struct StateHeader {
    pub identity: ResponseIdentity,
    pub origin: RequestOrigin,
    pub digests: PlanDigests,
    pub carried: Vec<u8>,
}

impl StateHeader {
    pub fn to_log(&self) -> Vec<u8> {
        let Self { identity, origin, digests, carried } = self;
        let chosen_id = identity.chosen_id.as_deref();
        let mut bytes = Vec::with_capacity(128);
        bytes.put_u128(identity.random);
        bytes.put_u64(identity.created);
        bytes.put_u64(origin.random_seed);
        bytes.put_i64(origin.time.timestamp().as_second());
        bytes.put_i32(origin.time.offset().seconds());
        for digest in [digests.checkpoint, digests.prompts, digests.options] {
            bytes.put_u64(digest);
        }
        bytes.put_u32(chosen_id.map_or(0, |id| id.len() as u32 + 1));
        bytes.put_slice(chosen_id.unwrap_or_default().as_bytes());
        if carried.len() <= MAX_CARRIED_BYTES {
            bytes.put_slice(carried);
        }
        let mut log = BASE64.encode(bytes).into_bytes();
        log.push(END);
        log
    }

    /// The header at the start of `log`, and the rest.
    pub fn parse(log: &[u8]) -> Option<(Self, &[u8])> {
        let end = log.iter().position(|&byte| byte == END)?;
        let decoded = BASE64.decode(&log[..end]).ok()?;
        let mut bytes = &decoded[..];
        let (random, created) = (bytes.try_get_u128().ok()?, bytes.try_get_u64().ok()?);
        let random_seed = bytes.try_get_u64().ok()?;
        let (seconds, offset) = (bytes.try_get_i64().ok()?, bytes.try_get_i32().ok()?);
        let mut digest = || bytes.try_get_u64().ok();
        let digests = PlanDigests { checkpoint: digest()?, prompts: digest()?, options: digest()? };
        let chosen_id = match bytes.try_get_u32().ok()?.checked_sub(1) {
            Some(length) => Some(str::from_utf8(bytes.split_off(..length as usize)?).ok()?.into()),
            None => None,
        };
        let header = Self {
            identity: ResponseIdentity { random, created, chosen_id },
            origin: RequestOrigin::new(random_seed, seconds, offset)?,
            digests,
            carried: bytes.to_vec(),
        };
        Some((header, &log[end + 1..]))
    }
}
