//! The end-to-end tests.
//!
//! A suite is a module with a `SUITE`, listed below. A test is a `fn(&Testbed) -> Result<()>`, listed in its
//! suite's `tests![…]`. Each test gets a new namespace and a host with no cards. Whatever it stopped is
//! running again for the next, and its pods, mappings, agents and bitstreams are gone.

mod admission;
mod alerts;
mod alveo;
mod amd_guide;
mod amd_plugin;
mod applications;
mod availability;
mod card_labels;
mod chart_values;
mod cli;
mod dashboard;
mod delivery;
mod delivery_status;
mod devices;
mod dra;
pub mod driver;
mod exposition;
mod families;
mod faults;
mod from_intel;
mod health;
mod holders;
mod install;
mod isolation;
mod local_cluster;
mod manual;
mod modes;
mod outages;
mod placement;
mod pod_examples;
mod programming;
mod published;
mod queues;
mod readme;
mod repairs;
mod restarts;
mod rollouts;
mod serving;
mod several_nodes;
mod sharing;
mod signatures;
mod simulator;
mod static_pods;
mod statuses;
mod tenants;
mod tokens;
mod tutorial;
mod uninstall;
mod warm_ports;
mod xclbin_fit;

use crate::runner::Suite;

/// Longest first, so that the suites which run side by side end at about the same time.
pub const SUITES: &[Suite] = &[
    install::SUITE,
    dra::RECOVERY,
    queues::SUITE,
    dra::NODES,
    dra::PODS,
    several_nodes::SUITE,
    signatures::SUITE,
    holders::SUITE,
    applications::SUITE,
    availability::SUITE,
    programming::SUITE,
    outages::SUITE,
    restarts::SUITE,
    faults::SUITE,
    repairs::SUITE,
    rollouts::SUITE,
    sharing::SUITE,
    delivery::SUITE,
    tutorial::SUITE,
    amd_guide::SUITE,
    cli::EXPLAIN,
    cli::DRA,
    published::SUITE,
    devices::SUITE,
    families::SUITE,
    alveo::SUITE,
    health::SUITE,
    placement::SUITE,
    tenants::SUITE,
    warm_ports::SUITE,
    modes::SUITE,
    delivery_status::SUITE,
    isolation::SUITE,
    local_cluster::SUITE,
    serving::SUITE,
    statuses::SUITE,
    applications::POOLS,
    admission::SUITE,
    cli::SUITE,
    tokens::SUITE,
    chart_values::SUITE,
    families::GUARDED,
    simulator::SUITE,
];
