use clap::CommandFactory;

use crate::{Cli, output};

/// Print a shell's completion script for kubectl-fpga
#[derive(clap::Args)]
#[command(after_help = "Examples:\n  kubectl fpga completion bash > /etc/bash_completion.d/kubectl-fpga")]
pub struct Completion {
    shell: clap_complete::Shell,
}

impl Completion {
    pub fn run(self) -> anyhow::Result<()> {
        // The generator panics if a write fails.
        let mut script = Vec::new();
        clap_complete::generate(self.shell, &mut Cli::command(), "kubectl-fpga", &mut script);
        output::write(script)
    }
}
