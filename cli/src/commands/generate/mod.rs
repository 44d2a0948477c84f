mod mappings;
mod resources;

#[derive(clap::Subcommand)]
pub enum Command {
    Mappings(mappings::Mappings),
    QuotaKey(resources::QuotaKey),
    NodeTemplate(resources::NodeTemplate),
}

impl Command {
    pub fn run(self) -> anyhow::Result<()> {
        match self {
            Self::Mappings(command) => command.run(),
            Self::QuotaKey(command) => command.run(),
            Self::NodeTemplate(command) => command.run(),
        }
    }
}
