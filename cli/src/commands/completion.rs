use clap::CommandFactory;
use clap_complete::Shell;

use crate::{Cli, output};

/// Print a shell's completion script for kubectl-fpga
#[derive(clap::Args)]
#[command(after_help = "Examples:\n  kubectl fpga completion bash > /etc/bash_completion.d/kubectl-fpga")]
pub struct Completion {
    shell: Shell,
}

impl Completion {
    pub fn run(self) -> anyhow::Result<()> {
        output::write(match self.shell {
            // The bash generator spells a hyphenated name in two ways, and its script then completes nothing.
            Shell::Bash => script(Shell::Bash, "kubectl_fpga").replace(" kubectl_fpga\n", " kubectl-fpga\n"),
            shell => script(shell, "kubectl-fpga"),
        })
    }
}

/// Into memory, because the generator panics if a write fails.
fn script(shell: Shell, name: &str) -> String {
    let mut script = Vec::new();
    clap_complete::generate(shell, &mut Cli::command(), name, &mut script);
    String::from_utf8_lossy(&script).into_owned()
}
