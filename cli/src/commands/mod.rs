//! One file for each command.

mod bitstream;
mod card;
mod completion;
mod inventory;
mod render;
mod translate;

#[derive(clap::Subcommand)]
pub enum Command {
    Inventory(inventory::Inventory),
    Translate(translate::Translate),
    Render(render::Render),
    /// Inspect and install bitstream files
    #[command(subcommand)]
    Bitstream(bitstream::Command),
    /// Inspect, program and repair this host's cards
    #[command(subcommand)]
    Card(card::Command),
    Completion(completion::Completion),
}

impl Command {
    pub fn run(self) -> anyhow::Result<()> {
        match self {
            Self::Inventory(command) => command.run(),
            Self::Translate(command) => command.run(),
            Self::Render(command) => command.run(),
            Self::Bitstream(command) => command.run(),
            Self::Card(command) => command.run(),
            Self::Completion(command) => command.run(),
        }
    }
}
