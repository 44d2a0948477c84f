//! The end-to-end tests.
//!
//! A suite is a module with a `SUITE`, listed below. A test is a `fn(&Testbed) -> Result<()>`, listed in its
//! suite's `tests![…]`. Each test gets a new namespace and a host with no cards. Whatever it stopped is
//! running again for the next, and its pods, mappings, agents and bitstreams are gone.

mod local_cluster;
mod simulator;

use crate::runner::Suite;

pub const SUITES: &[Suite] = &[simulator::SUITE, local_cluster::SUITE];
