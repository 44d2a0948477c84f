//! What a mapping's name stands for.

use std::fmt;

use serde::{Deserialize, Serialize};

use crate::{
    id::{AfuId, Digest, InterfaceId},
    mode::Mode,
    resource::{self, NameError},
};

/// The right to have one function loaded into one port.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct Grant {
    pub interface: InterfaceId,
    pub afu: AfuId,
    /// `None` stands for the file that the node's administrator installed under these IDs.
    pub digest: Option<Digest>,
}

impl fmt::Display for Grant {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "function {} on interface {}", self.afu, self.interface)?;
        self.digest.map_or(Ok(()), |digest| write!(f, " from bitstream {digest}"))
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum Target {
    /// A port that already holds the function. Build it with [`Target::preprogrammed`].
    Preprogrammed { interface: InterfaceId, afu: AfuId, resource: Box<str> },
    /// A port that is programmed before the container starts.
    Orchestrated(Grant),
    /// A whole card that the workload programs itself.
    Region(InterfaceId),
}

impl Target {
    pub fn preprogrammed(interface: InterfaceId, afu: AfuId) -> Result<Self, NameError> {
        Ok(Self::Preprogrammed { interface, afu, resource: resource::function(interface, afu)?.into() })
    }

    /// The name under which nodes advertise the hardware.
    pub fn resource(&self) -> String {
        match self {
            Self::Preprogrammed { resource, .. } => resource.to_string(),
            Self::Orchestrated(Grant { interface, .. }) | Self::Region(interface) => resource::region(*interface),
        }
    }

    /// The mode of the nodes that can serve it.
    pub fn mode(&self) -> Mode {
        match self {
            Self::Preprogrammed { .. } => Mode::Af,
            Self::Orchestrated(_) => Mode::Region,
            Self::Region(_) => Mode::RegionDevel,
        }
    }

    pub fn interface(&self) -> InterfaceId {
        match self {
            Self::Preprogrammed { interface, .. }
            | Self::Orchestrated(Grant { interface, .. })
            | Self::Region(interface) => *interface,
        }
    }
}

#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum BadName {
    #[error("pods cannot ask for this name, because {0}")]
    NotAResource(#[from] NameError),
    #[error("the name {0} has the form of one that nodes advertise; choose another")]
    Hardware(String),
}

/// Checks that pods can ask for a mapping called `name`.
pub fn check_name(name: &str) -> Result<(), BadName> {
    resource::check(&format!("{}/{name}", resource::INTEL_DOMAIN))?;
    if resource::is_hardware_name(name) { Err(BadName::Hardware(name.to_owned())) } else { Ok(()) }
}
