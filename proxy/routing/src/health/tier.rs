//! Priority levels of upstreams, by health and by room.

/// A request goes to the best tier that has an upstream for it, or waits if that tier is full.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Tier {
    Preferred,
    /// Warming up and at its allowance, or with failures whose requests are being tried elsewhere.
    Overflow,
    /// Healthy but without room, and worth waiting for.
    Full,
    /// Ejected, or its probes stall or fail.
    LastResort,
    LastResortFull,
    #[default]
    Out,
}

impl Tier {
    pub fn is_open(self) -> bool {
        matches!(self, Self::Preferred | Self::Overflow | Self::LastResort)
    }

    pub fn is_healthy(self) -> bool {
        self <= Self::Full
    }
}
