//! The ways in which a node can offer its cards.

use std::{fmt, str::FromStr};

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

/// The node label that states an agent's mode.
pub const MODE_LABEL: &str = "gatefold.dev/mode";
/// The node annotation that overrides an agent's `--mode`.
pub const MODE_ANNOTATION: &str = "fpga.intel.com/device-plugin-mode";

/// How a node offers its cards: by the function that a port already holds (af), as ports that are programmed before
/// the container starts (region), or as whole cards that the workload programs itself (regiondevel).
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum Mode {
    Af,
    Region,
    RegionDevel,
}

#[derive(Debug, PartialEq, Eq, thiserror::Error)]
#[error("mode {0:?} must be af, region or regiondevel")]
pub struct UnknownMode(String);

impl Mode {
    pub fn as_str(self) -> &'static str {
        match self {
            Self::Af => "af",
            Self::Region => "region",
            Self::RegionDevel => "regiondevel",
        }
    }

    /// The other mode that advertises the same resource names.
    pub fn namesake(self) -> Option<Self> {
        match self {
            Self::Af => None,
            Self::Region => Some(Self::RegionDevel),
            Self::RegionDevel => Some(Self::Region),
        }
    }
}

impl FromStr for Mode {
    type Err = UnknownMode;

    fn from_str(text: &str) -> Result<Self, UnknownMode> {
        [Self::Af, Self::Region, Self::RegionDevel]
            .into_iter()
            .find(|mode| mode.as_str() == text)
            .ok_or_else(|| UnknownMode(crate::excerpt(text)))
    }
}

impl fmt::Display for Mode {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.as_str())
    }
}
