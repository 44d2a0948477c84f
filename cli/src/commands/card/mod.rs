mod assign;
mod info;
mod list;
mod program;
mod recover;
mod release;
mod trust;
mod view;

use gatefold_model::card::Card;

use crate::{
    node::{CardName, Node},
    output::Output,
};

#[derive(clap::Subcommand)]
pub enum Command {
    List(list::List),
    Info(info::Info),
    Program(program::Program),
    Release(release::Release),
    Assign(assign::Assign),
    Recover(recover::Recover),
    Trust(trust::Trust),
}

impl Command {
    pub fn run(self) -> anyhow::Result<()> {
        match self {
            Self::List(command) => command.run(),
            Self::Info(command) => command.run(),
            Self::Program(command) => command.run(),
            Self::Release(command) => command.run(),
            Self::Assign(command) => command.run(),
            Self::Recover(command) => command.run(),
            Self::Trust(command) => command.run(),
        }
    }
}

/// The arguments of every command that changes a card.
#[derive(clap::Args)]
struct Change {
    #[command(flatten)]
    name: CardName,
    /// Make the checks that need no device, and say what would happen. Opens, resets and changes nothing
    #[arg(long)]
    dry_run: bool,
    #[command(flatten)]
    node: Node,
    #[command(flatten)]
    output: Output,
}

impl Change {
    fn report(&self, card: &Card, port: Option<u32>, result: &str) -> anyhow::Result<()> {
        let address = &card.pci_address;
        let report = serde_json::json!({"pciAddress": address, "port": port, "result": result, "dryRun": self.dry_run});
        self.output.print(&report, |_| {
            let port = port.map(|port| format!(" port {port}")).unwrap_or_default();
            format!("{address}{port} {result}{}", if self.dry_run { " (dry run)" } else { "" })
        })
    }
}
