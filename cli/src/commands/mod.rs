//! One file for each command.

mod bitstream;
mod card;
mod cards;
pub mod completion;
mod cordon;
mod dismiss;
mod doctor;
mod drain;
mod explain;
mod functions;
mod generate;
mod inventory;
mod remote_card;
mod render;
mod share;
mod translate;
mod usage;

#[derive(clap::Subcommand)]
pub enum Command {
    Functions(functions::Functions),
    Cards(cards::Cards),
    Usage(usage::Usage),
    Explain(explain::Explain),
    Doctor(doctor::Doctor),
    Cordon(cordon::Cordon),
    Uncordon(cordon::Uncordon),
    Drain(drain::Drain),
    Dismiss(dismiss::Dismiss),
    Share(share::Share),
    Unshare(share::Unshare),
    /// Print mappings, quota keys and node templates
    #[command(subcommand)]
    Generate(generate::Command),
    Inventory(inventory::Inventory),
    Translate(translate::Translate),
    Render(render::Render),
    /// Inspect, install, publish, verify and roll back bitstreams
    #[command(subcommand)]
    Bitstream(bitstream::Command),
    /// Inspect, program and repair this host's cards
    #[command(subcommand)]
    Card(card::Command),
    Completion(completion::Completion),
}

impl Command {
    /// `root` describes the whole command line, for completions.
    pub fn run(self, root: fn() -> clap::Command) -> anyhow::Result<()> {
        match self {
            Self::Functions(command) => command.run(),
            Self::Cards(command) => command.run(),
            Self::Usage(command) => command.run(),
            Self::Explain(command) => command.run(),
            Self::Doctor(command) => command.run(),
            Self::Cordon(command) => command.run(),
            Self::Uncordon(command) => command.run(),
            Self::Drain(command) => command.run(),
            Self::Dismiss(command) => command.run(),
            Self::Share(command) => command.run(),
            Self::Unshare(command) => command.run(),
            Self::Generate(command) => command.run(),
            Self::Inventory(command) => command.run(),
            Self::Translate(command) => command.run(),
            Self::Render(command) => command.run(),
            Self::Bitstream(command) => command.run(),
            Self::Card(command) => command.run(),
            Self::Completion(command) => command.run(root()),
        }
    }
}
