//! Where a model runs.

use std::fmt;
use std::str::FromStr;

use anyhow::Result;

use crate::backend::cuda::gpu_count;

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub enum Device {
    /// The first GPU if the machine has one, and otherwise the CPU.
    #[default]
    Auto,
    Cpu,
    Cuda(usize),
}

impl Device {
    /// Replaces `Auto` with the device that it stands for.
    pub fn resolve(self) -> Result<Self> {
        Ok(match self {
            Self::Auto if gpu_count()? > 0 => Self::Cuda(0),
            Self::Auto => Self::Cpu,
            chosen => chosen,
        })
    }
}

impl FromStr for Device {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        match text {
            "auto" => Some(Self::Auto),
            "cpu" => Some(Self::Cpu),
            "cuda" => Some(Self::Cuda(0)),
            _ => {
                text.strip_prefix("cuda:").and_then(|ordinal| ordinal.parse().ok()).map(Self::Cuda)
            }
        }
        .ok_or_else(|| format!("`{text}` is not a device; use auto, cpu or cuda:N"))
    }
}

impl fmt::Display for Device {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Self::Auto => f.write_str("auto"),
            Self::Cpu => f.write_str("cpu"),
            Self::Cuda(ordinal) => write!(f, "cuda:{ordinal}"),
        }
    }
}
