mod info;
mod install;
mod login;
mod push;
mod quarantine;

#[derive(clap::Subcommand)]
pub enum Command {
    Info(info::Info),
    Install(install::Install),
    Push(push::Push),
    /// See and lift this node's bans on bitstreams whose load failed
    #[command(subcommand)]
    Quarantine(quarantine::Command),
}

impl Command {
    pub fn run(self) -> anyhow::Result<()> {
        match self {
            Self::Info(command) => command.run(),
            Self::Install(command) => command.run(),
            Self::Push(command) => command.run(),
            Self::Quarantine(command) => command.run(),
        }
    }
}
