//! A shell in which to type the manual's commands as they are printed.

use std::{env, fs, path::PathBuf, process::Command};

use anyhow::{Context, Result};

use crate::{Testbed, checkout, process};

/// The one thing that is added to the commands: where the simulated cards are.
const HELM_WITH_SIMULATOR: &str = r#"helm() { command helm "$@" --set "agent.hostRoot=$SIMULATOR"; }"#;

/// Has a checkout's `deploy`, the plugin, and a kubeconfig for the test's namespace.
pub struct Reader<'a> {
    bed: &'a Testbed,
    home: PathBuf,
    kubeconfig: String,
}

impl<'a> Reader<'a> {
    pub fn new(bed: &'a Testbed) -> Result<Self> {
        let kubeconfig = bed.sandbox.write("reader/kubeconfig", fs::read(&bed.kube.kubeconfig)?)?;
        let reader = Self { bed, home: bed.sandbox.folder.join("reader"), kubeconfig };
        // A suite's tests have the same home.
        let deploy = reader.home.join("deploy");
        if !deploy.exists() {
            std::os::unix::fs::symlink(checkout("deploy"), deploy)?;
        }
        reader.run(&format!("kubectl config set-context --current --namespace={}", bed.kube.namespace))?;
        Ok(reader)
    }

    pub fn save(&self, name: &str, content: impl AsRef<[u8]>) -> Result<()> {
        Ok(fs::write(self.home.join(name), content)?)
    }

    /// A program in the reader's home, with the reader's path and kubeconfig.
    pub fn command(&self, program: &str) -> Result<Command> {
        let path = format!("{}:{}", env::current_exe()?.with_file_name("").display(), env::var("PATH")?);
        let mut command = process::command(program)?;
        command.current_dir(&self.home).env("HOME", &self.home).env("PATH", path).env("KUBECONFIG", &self.kubeconfig);
        Ok(command)
    }

    pub fn run(&self, commands: &str) -> Result<String> {
        let mut shell = self.command("sh")?;
        shell.env("SIMULATOR", self.bed.cards()?.root()).args(["-ec", &format!("{HELM_WITH_SIMULATOR}\n{commands}")]);
        process::output(&mut shell, "").with_context(|| commands.to_owned())
    }
}

/// The language and the body of each of a page's fenced blocks.
pub fn fenced(page: &str) -> impl Iterator<Item = (&str, &str)> {
    page.split("```").skip(1).step_by(2).filter_map(|block| block.split_once('\n'))
}

/// The bodies of a page's fenced blocks in one language.
pub fn blocks<'a>(page: &'a str, language: &'a str) -> impl Iterator<Item = &'a str> {
    fenced(page).filter(move |(own, _)| *own == language).map(|(_, body)| body)
}
