//! Why a transfer failed. Tenants read these messages, so none holds a credential, a query string or a whole reply.

use std::{io, path::Path};

#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Error {
    #[error("{0}")]
    NotFound(String),
    #[error("{0}")]
    Unauthorized(String),
    /// The reference, the settings or the artifact cannot work as they are.
    #[error("{0}")]
    Invalid(String),
    /// The registry gave no usable answer. It may later.
    #[error("{0}")]
    Unreachable(String),
    /// The local disk, or the cache on it, is full or failing.
    #[error("{0}")]
    Storage(String),
}

impl Error {
    /// The reason of a condition that reports this error.
    pub fn reason(&self) -> &'static str {
        match self {
            Self::NotFound(_) => "NotFound",
            Self::Unauthorized(_) => "Unauthorized",
            Self::Invalid(_) => "Invalid",
            Self::Unreachable(_) => "Unreachable",
            Self::Storage(_) => "Storage",
        }
    }

    pub(crate) fn storage(path: &Path) -> impl Fn(io::Error) -> Self {
        |cause| Self::Storage(format!("cannot store {}: {cause}", path.display()))
    }
}

/// For a downloaded file, whose path would tell the reader nothing.
impl From<crate::Error> for Error {
    fn from(error: crate::Error) -> Self {
        match error {
            crate::Error::Invalid { cause, .. } => Self::Invalid(cause.to_string()),
            error => Self::Storage(error.to_string()),
        }
    }
}
