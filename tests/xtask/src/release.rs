//! The one optimised build, so that the benchmarks measure the very binaries that are packaged.

use std::{env, path::PathBuf};

use anyhow::{Context, Result};

use crate::command::{cargo, run};

const TARGET: &str = "x86_64-unknown-linux-gnu";
/// Always all of them, since the set of packages decides the features of their dependencies.
const PACKAGES: [&str; 5] =
    ["gatefold-agent", "gatefold-bench", "gatefold-controller", "gatefold-webhook", "kubectl-fpga"];

/// Returns the folder that holds the binaries, which are static.
pub fn build(binaries: &[&str]) -> Result<PathBuf> {
    // With --target, the flag spares build scripts and macros, which cannot be static.
    run(cargo("build")
        .args(["--locked", "--release", "--target", TARGET])
        .args(PACKAGES.iter().flat_map(|name| ["--package", name]))
        .args(binaries.iter().flat_map(|name| ["--bin", name]))
        .env("CARGO_ENCODED_RUSTFLAGS", "-Ctarget-feature=+crt-static"))?;
    let xtask = env::current_exe()?;
    Ok(xtask.ancestors().nth(2).context("cannot find the target folder")?.join(TARGET).join("release"))
}
