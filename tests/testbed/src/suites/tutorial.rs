//! The playground, and docs/tutorial.md in it.

use std::fs;

use anyhow::{Context, Result, ensure};

use crate::{
    Testbed, checkout,
    playground::{Playground, SETUP},
    process,
    reader::fenced,
    runner::Suite,
    tests,
    wait::{PATIENCE, within},
};

pub const SUITE: Suite =
    Suite { name: "tutorial", setup: SETUP, tests: tests![the_tutorials_commands_print_what_it_shows] };

/// A block of only these is repeated until it prints what is shown, as a reader would repeat it.
const LOOKS: [&str; 5] =
    ["kubectl get ", "kubectl events ", "kubectl fpga cards", "kubectl fpga functions", "kubectl fpga doctor"];

/// An `sh` block, and the `text` block that follows it.
struct Step<'a> {
    commands: &'a str,
    shown: &'a str,
}

fn the_tutorials_commands_print_what_it_shows(bed: &Testbed) -> Result<()> {
    let playground = Playground::set_up(bed, |_| ())?;
    let page = fs::read_to_string(checkout("docs/tutorial.md"))?;
    let steps = steps(&page);
    ensure!(steps.len() > 10, "the tutorial has only {} steps", steps.len());
    for Step { commands, shown } in steps {
        // Each step has a shell of its own, and gets the variables of the last.
        let script = format!("touch .state; . ./.state; set -aeo pipefail; {{\n{commands}}} 2>&1\nexport -p > .state");
        let run = || {
            let output = process::command("sh")?.args([&playground.shell, "-c", &script]).output()?;
            let printed = String::from_utf8_lossy(&output.stdout);
            ensure!(output.status.success() && shows(&printed, shown), "it printed ({}):\n{printed}", output.status);
            Ok(())
        };
        let only_looks = commands.lines().all(|line| LOOKS.iter().any(|look| line.starts_with(look)));
        if only_looks { within(PATIENCE * 2, shown, run) } else { run() }.with_context(|| commands.to_owned())?;
    }
    Ok(())
}

fn steps(page: &str) -> Vec<Step<'_>> {
    let mut steps = Vec::new();
    for (language, body) in fenced(page) {
        match (language, steps.last_mut()) {
            ("sh", _) => steps.push(Step { commands: body, shown: "" }),
            ("text", Some(last)) => last.shown = body,
            _ => {}
        }
    }
    steps
}

/// Each line that is shown must have been printed, with any spacing. `…` stands for any text.
fn shows(printed: &str, shown: &str) -> bool {
    let squeezed = |line: &str| Vec::from_iter(line.split_whitespace()).join(" ");
    let has = |line: &str, pattern: &str| {
        let line = squeezed(line);
        let mut parts = pattern.split('…').map(squeezed);
        parts.try_fold(&*line, |rest, part| Some(rest.split_once(&*part)?.1)).is_some()
    };
    shown.lines().all(|pattern| printed.lines().any(|line| has(line, pattern)))
}
