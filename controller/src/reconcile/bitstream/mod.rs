//! Follows each `Bitstream`'s registry, and records what is found there.

mod downloads;
mod events;
mod fit;
mod history;
mod prefetch;
mod pulls;
mod revisions;
mod signatures;
mod status;
mod verifier;

pub use self::{pulls::Pulls, status::reconcile};
