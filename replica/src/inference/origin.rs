//! What a request takes from the replica that first serves it, and keeps on any other.

use jiff::tz::Offset;
use jiff::{Timestamp, ZonedDateTime};

pub struct RequestOrigin {
    /// The seed of a request that has none. No client may learn it.
    pub random_seed: u64,
    /// The chat template's clock. It has whole seconds, and an offset in place of a named zone.
    pub time: ZonedDateTime,
}

impl RequestOrigin {
    pub fn here() -> Self {
        let now = ZonedDateTime::now();
        let origin = Self::new(rand::random(), now.timestamp().as_second(), now.offset().seconds());
        origin.expect("the clock's time is valid")
    }

    /// `None` if the time is out of range.
    pub fn new(random_seed: u64, unix_seconds: i64, offset_seconds: i32) -> Option<Self> {
        let zone = Offset::from_seconds(offset_seconds).ok()?.to_time_zone();
        let time = Timestamp::from_second(unix_seconds).ok()?.to_zoned_datetime(zone);
        Some(Self { random_seed, time })
    }
}
