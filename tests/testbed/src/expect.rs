//! Checks on messages.

use std::fmt::Debug;

use anyhow::{Result, bail, ensure};

pub fn mentions(text: &str, words: &[&str]) -> Result<()> {
    for word in words {
        ensure!(text.contains(word), "{word:?} is not in: {text}");
    }
    Ok(())
}

/// Requires an error whose cause mentions all of `words`.
pub fn fails_with(result: Result<impl Debug>, words: &[&str]) -> Result<()> {
    match result {
        Ok(value) => bail!("expected a failure with {words:?}, and got {value:?}"),
        Err(error) => mentions(&error.root_cause().to_string(), words),
    }
}
