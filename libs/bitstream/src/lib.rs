//! Reads FPGA bitstream files, and finds them in a node's bitstream directory.
//!
//! A file is read once. Its digest, its IDs and its payload all come from that one copy, so replacing the file
//! meanwhile cannot make a card load other bytes than those that were checked.

mod aocx;
mod bitstream;
mod error;
mod gbs;
#[cfg(test)]
mod samples;
mod store;

pub use aocx::OpenCl;
pub use bitstream::{Bitstream, Format};
pub use error::{Error, ParseError};
pub use gbs::UserClocks;
pub use store::{Installation, Store};

/// The largest file that is read.
pub const MAX_FILE_BYTES: u64 = 512 << 20;
/// The largest GBS that an AOCX may expand to.
pub const MAX_DECOMPRESSED_BYTES: u64 = 512 << 20;
/// The longest JSON metadata of a GBS. OPAE has the same limit.
pub const MAX_METADATA_BYTES: usize = 8191;
