//! A cluster of real parts on one machine, simulated cards, and the demo and tests that run on them.
//!
//! The [`runner`] executes each suite again inside a [`sandbox`], where it starts one [`Testbed`]: a
//! [`cluster`], and on request the card [`simulator`] and Gatefold's [`daemons`]. The tests are in [`suites`].
//!
//! The scenarios of a [`rig`] need no cluster. They run on the simulator, and in a [`guest`] on Linux's own driver.

pub mod bitstream;
pub mod card_spec;
pub mod chart;
pub mod cluster;
pub mod daemons;
pub mod demo;
pub mod emulator;
pub mod expect;
mod forward_proxy;
pub mod guest;
pub mod hardware;
pub mod https;
pub mod ids;
pub mod image;
pub mod kubectl;
pub mod machine;
pub mod manifest;
pub mod net;
pub mod playground;
pub mod plugin;
pub mod process;
pub mod proxy;
mod reader;
pub mod registry;
pub mod rendered_chart;
mod responder;
mod rest;
pub mod rig;
pub mod runner;
pub mod sandbox;
mod scenario;
pub mod simulator;
pub mod stand_in_kubelet;
pub mod suites;
pub mod testbed;
mod token_service;
pub mod wait;
pub mod worker;

pub use testbed::Testbed;

/// A path in the checkout that this program was built from.
pub fn checkout(path: &str) -> std::path::PathBuf {
    std::path::Path::new(env!("CARGO_MANIFEST_DIR")).join("../..").join(path)
}
