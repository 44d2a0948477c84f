//! Rewrites a command line that kubectl's parser would take into one that clap takes.
//!
//! kubectl's global flags may stand before the command, and are taken by commands that have no use for them. A switch
//! may have a value, as in `--watch=false`. A name may have underscores, and a value may start with a hyphen.

use std::ffi::OsString;

use clap::{Arg, ArgAction, Args, Command};

use crate::cluster::Connection;

/// kubectl's flags for what the plugin lacks: a cache, compression, preferences, a log buffer and a profiler.
const IGNORED: [&str; 6] = ["cache-dir", "kuberc", "log-flush-frequency", "profile", "profile-output", "vmodule"];
const IGNORED_SWITCH: &str = "disable-compression";

pub struct CommandLine {
    pub words: Vec<OsString>,
    /// The flags for a cluster that were left out, since the command works on files.
    pub unused: Vec<String>,
}

/// A flag with its value, or any other word.
struct Item {
    /// The long name of a flag that is known.
    name: Option<String>,
    word: OsString,
}

/// `words` starts with the program's name.
pub fn normalise(root: &Command, words: impl IntoIterator<Item = OsString>) -> CommandLine {
    let global = Connection::augment_args(Command::new("kubectl"))
        .args(IGNORED.map(|name| Arg::new(name).long(name).action(ArgAction::Set)))
        .arg(Arg::new(IGNORED_SWITCH).long(IGNORED_SWITCH).action(ArgAction::SetTrue));
    let mut words = words.into_iter();
    let (mut command, mut path, mut items) = (root, Vec::from_iter(words.next()), Vec::<Item>::new());
    while let Some(word) = words.next() {
        if word == "--" || (word == "help" && command.has_subcommands()) {
            items.extend([word].into_iter().chain(words.by_ref()).map(|word| Item { name: None, word }));
        } else if let Some(subcommand) = command.find_subcommand(&word) {
            command = subcommand;
            path.push(word);
        } else if let Some((flag, value)) = word.to_str().and_then(|word| find_flag(word, command, &global)) {
            let name = flag.get_long().unwrap_or_default();
            let value = value.map(OsString::from);
            let needs_value = flag.get_action().takes_values() && !flag.is_require_equals_set();
            let value = if needs_value { value.or_else(|| words.next()) } else { value };
            add_flag(&mut items, name, flag.get_action().takes_values(), value);
        } else {
            items.push(Item { name: None, word });
        }
    }

    // On a command that changes this host, a flag for a cluster stays an error: its user means another machine.
    let has = |name: &str| command.get_arguments().any(|flag| flag.get_long() == Some(name));
    let is_for_host = has("state-dir") || has("bitstream-dir");
    let mut unused = Vec::new();
    for Item { name, word } in items {
        match name {
            Some(name) if name == IGNORED_SWITCH || IGNORED.contains(&name.as_str()) => {}
            Some(name) if !has(&name) && !is_for_host => unused.push(format!("--{name}")),
            _ => path.push(word),
        }
    }
    CommandLine { words: path, unused }
}

/// The flag that `word` spells, and the value that is joined to it. Groups such as `-Aw` are left to clap.
fn find_flag<'a>(word: &'a str, command: &'a Command, global: &'a Command) -> Option<(&'a Arg, Option<&'a str>)> {
    let mut flags = command.get_arguments().chain(global.get_arguments());
    if let Some(long) = word.strip_prefix("--") {
        let (name, value) = long.split_once('=').map_or((long, None), |(name, value)| (name, Some(value)));
        let name = name.replace('_', "-");
        return Some((flags.find(|flag| flag.get_long() == Some(&name))?, value));
    }
    let mut letters = word.strip_prefix('-')?.chars();
    let short = letters.next()?;
    let flag = flags.find(|flag| flag.get_short() == Some(short))?;
    match (letters.as_str(), letters.as_str().strip_prefix('=')) {
        ("", _) => Some((flag, None)),
        (_, Some(value)) => Some((flag, Some(value))),
        (value, None) => flag.get_action().takes_values().then_some((flag, Some(value))),
    }
}

fn add_flag(items: &mut Vec<Item>, name: &str, takes_value: bool, value: Option<OsString>) {
    let text = value.as_ref().and_then(|value| value.to_str());
    // Each of these adds to a list, so an empty one takes no earlier one back.
    if name == "filename" && text == Some("") {
        return;
    }
    let is_unset = match text {
        Some("0" | "f" | "F" | "false" | "False" | "FALSE") => !takes_value,
        Some("") => matches!(name, "namespace" | "request-timeout" | "kustomize"),
        _ => false,
    };
    if is_unset {
        return items.retain(|item| item.name.as_deref() != Some(name));
    }
    let is_switched_on = !takes_value && matches!(text, Some("1" | "t" | "T" | "true" | "True" | "TRUE"));
    let mut word = OsString::from(format!("--{name}"));
    if let (Some(value), false) = (value, is_switched_on) {
        word.push("=");
        word.push(value);
    }
    items.push(Item { name: Some(name.to_owned()), word });
}

#[cfg(test)]
mod tests {
    use clap::CommandFactory;

    use super::*;
    use crate::Cli;

    #[test]
    fn kubectls_spellings_become_claps() {
        for (written, meant, unused) in [
            ("-n cards --as -x cards -Aw", "cards --namespace=cards --as=-x -Aw", ""),
            ("cards -w -A=true --watch=false -ojson", "cards --all-namespaces --output=json", ""),
            ("cards -na -n= --request_timeout 0 --cache-dir x", "cards --request-timeout=0", ""),
            ("--context a render -f - -v6 -n b", "render --filename=- --namespace=b", "--context --v"),
            ("card --context a program x y", "card program --context=a x y", ""),
            ("explain --nonsense --context a -- -n", "explain --nonsense --context=a -- -n", ""),
            ("cards --watch=maybe --context", "cards --watch=maybe --context", ""),
            ("help card list", "help card list", ""),
            ("card program --program-ofs x --alveo=false y", "card program --program-ofs x --alveo=false y", ""),
        ] {
            let line = normalise(&Cli::command(), ["fpga"].into_iter().chain(written.split(' ')).map(OsString::from));
            let words = Vec::from_iter(line.words[1..].iter().map(|word| word.to_str().unwrap()));
            assert_eq!([words.join(" "), line.unused.join(" ")], [meant, unused]);
        }
    }
}
