//! Why a bitstream was refused. Each message is complete, so none has a `source`.

use std::{
    io,
    path::{Path, PathBuf},
};

use gatefold_model::id::{AfuId, InterfaceId};

use crate::{MAX_DECOMPRESSED_BYTES, MAX_FILE_BYTES, MAX_METADATA_BYTES};

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("{path}: {cause}")]
    Io { path: PathBuf, cause: io::Error },
    #[error("{path}: not a regular file")]
    NotAFile { path: PathBuf },
    #[error("{path}: {cause}")]
    Invalid { path: PathBuf, cause: ParseError },
    #[error("no bitstream for function {id} on interface {interface}: tried {}", list(tried))]
    NotFound { interface: InterfaceId, id: AfuId, tried: Vec<PathBuf> },
    #[error("{path}: the file holds function {id} for interface {interface}, which is not what its path says")]
    Misplaced { path: PathBuf, interface: InterfaceId, id: AfuId },
    #[error("{path}: a different file is already installed")]
    Exists { path: PathBuf },
}

impl Error {
    pub(crate) fn io(path: &Path) -> impl Fn(io::Error) -> Self {
        |cause| Self::Io { path: path.to_owned(), cause }
    }
}

fn list(paths: &[PathBuf]) -> String {
    paths.iter().map(|path| path.display().to_string()).collect::<Vec<_>>().join(" and ")
}

#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum ParseError {
    #[error("the file is empty")]
    Empty,
    #[error("the file has {0} bytes, over the limit of {limit} MiB", limit = MAX_FILE_BYTES >> 20)]
    TooLarge(u64),
    #[error("not a GBS, AOCX or xclbin bitstream: it starts with \"{}\"", .0.escape_ascii())]
    UnknownFormat(Vec<u8>),
    #[error("this is a flash update ({0}), which fpgasupdate writes; only a GBS or AOCX can be loaded into a port")]
    FlashUpdate(&'static str),
    #[error("this GBS has the legacy header, which names no function; package it again with OPAE's packager")]
    LegacyHeader,
    #[error("the GBS is truncated: it ends {0}")]
    Truncated(&'static str),
    #[error("the GBS header gives {0} bytes of metadata; it must be 1 to {MAX_METADATA_BYTES}")]
    MetadataLength(u32),
    #[error("invalid GBS metadata: {0}")]
    Metadata(String),
    #[error("invalid AOCX: {0}")]
    Aocx(String),
    #[error("the GBS in the AOCX expands to more than the limit of {} MiB", MAX_DECOMPRESSED_BYTES >> 20)]
    ExpandsTooFar,
    #[error("in the AOCX's section .acl.gbs.gz: {0}")]
    Embedded(Box<ParseError>),
    #[error("invalid xclbin: {0}")]
    Xclbin(String),
    #[error("this is an xclbin, which the workload loads itself; only a GBS or AOCX can be loaded into a port")]
    LoadedByWorkload,
}
