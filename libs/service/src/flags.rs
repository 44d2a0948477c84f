//! Accepts flags as Go programs spell them, so that the arguments in Intel's manifests keep working.

use std::ffi::OsString;

/// Turns `-mode=af` into `--mode=af`, for the long flags that `command` has. Everything else is left to clap.
pub fn with_double_dashes(command: &clap::Command, arguments: impl IntoIterator<Item = OsString>) -> Vec<OsString> {
    let is_long_flag = |argument: &str| {
        let name = argument.strip_prefix('-').and_then(|flag| flag.split('=').next());
        name.is_some() && command.get_arguments().any(|known| known.get_long() == name)
    };
    let respell = |argument: OsString| match argument.to_str() {
        Some(flag) if is_long_flag(flag) => format!("-{flag}").into(),
        _ => argument,
    };
    arguments.into_iter().map(respell).collect()
}

#[cfg(test)]
mod tests {
    use clap::{Arg, Command};

    use super::*;

    #[test]
    fn only_known_long_flags_gain_a_dash() {
        let command = Command::new("x").arg(Arg::new("mode").long("mode")).arg(Arg::new("v").short('v'));
        let given = ["x", "-mode=af", "-mode", "mode", "--mode", "-v=4", "-model"].map(OsString::from);
        assert_eq!(
            with_double_dashes(&command, given),
            ["x", "--mode=af", "--mode", "mode", "--mode", "-v=4", "-model"]
        );
    }
}
