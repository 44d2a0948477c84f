//! The ledger on disk, and the lock that makes this the only agent to use it.

use std::{
    fs::{self, File, TryLockError},
    io::ErrorKind,
    path::{Path, PathBuf},
    sync::Arc,
    time::Duration,
};

use anyhow::{Context, Result};
use gatefold_device::write_atomically;
use gatefold_model::ledger::Ledger;
use gatefold_service::probes::Probes;
use tracing::info;

pub struct Books {
    ledger: Ledger,
    file: PathBuf,
    _lock: File,
}

impl Books {
    /// Waits for any earlier agent to exit. A ledger that cannot be read is an error, and is left as it is: starting
    /// without it could give one port to two pods.
    pub async fn open(directory: &Path, probes: &Probes) -> Result<Self> {
        let unusable = || format!("cannot use the state directory {}", directory.display());
        fs::create_dir_all(directory).with_context(unusable)?;
        let lock = File::create(directory.join("agent.lock")).with_context(unusable)?;

        let waiting = Arc::new(format!("waiting for another agent to let go of {}", directory.display()));
        let obstacle = Arc::downgrade(&waiting);
        probes.ready_unless(move || obstacle.upgrade().map(|message| message.to_string()));
        for attempt in 0u64.. {
            match lock.try_lock() {
                Ok(()) => break,
                Err(TryLockError::WouldBlock) if attempt == 0 => info!("{waiting}"),
                Err(TryLockError::WouldBlock) => tokio::time::sleep(Duration::from_millis(100)).await,
                Err(TryLockError::Error(error)) => return Err(error).with_context(unusable),
            }
        }

        let file = directory.join("ledger.json");
        let ledger = match fs::read(&file) {
            Err(error) if error.kind() == ErrorKind::NotFound => Ok(Ledger::default()),
            read => read.map_err(anyhow::Error::from).and_then(|json| Ok(Ledger::from_json(&json)?)),
        };
        let advice = || format!("cannot use {}, which may be removed once the node is drained", file.display());
        Ok(Self { ledger: ledger.with_context(advice)?, file, _lock: lock })
    }

    pub fn ledger(&self) -> &Ledger {
        &self.ledger
    }

    /// Makes a change durable before it takes effect. On an error, nothing has changed.
    pub fn amend<T>(&mut self, change: impl FnOnce(&mut Ledger) -> Result<T>) -> Result<T> {
        let mut draft = self.ledger.clone();
        let result = change(&mut draft)?;
        if draft != self.ledger {
            let json = serde_json::to_vec_pretty(&draft)?;
            write_atomically(&self.file, &json).with_context(|| format!("cannot write {}", self.file.display()))?;
            self.ledger = draft;
        }
        Ok(result)
    }
}

#[cfg(test)]
mod tests {
    use gatefold_model::mode::Mode;

    use super::*;

    fn set_mode(books: &mut Books, mode: Mode) -> Result<Option<Mode>> {
        books.amend(|ledger| Ok(ledger.mode_override.replace(mode)))
    }

    #[tokio::test(start_paused = true)]
    async fn a_second_agent_is_unready_until_the_first_has_gone_and_then_reads_its_ledger() {
        let (directory, probes) = (tempfile::tempdir().unwrap(), Probes::default());
        let mut first = Books::open(directory.path(), &Probes::default()).await.unwrap();
        let (second, ()) = tokio::join!(Books::open(directory.path(), &probes), async {
            tokio::time::sleep(Duration::from_secs(1)).await;
            assert!(!probes.is_ready());
            set_mode(&mut first, Mode::Region).unwrap();
            drop(first);
        });
        assert_eq!(second.unwrap().ledger().mode_override, Some(Mode::Region));
        assert!(probes.is_ready());
    }

    #[tokio::test]
    async fn a_change_that_cannot_be_written_does_not_take_effect() {
        let directory = tempfile::tempdir().unwrap();
        let mut books = Books::open(directory.path(), &Probes::default()).await.unwrap();
        fs::create_dir(directory.path().join("ledger.json")).unwrap();
        assert!(set_mode(&mut books, Mode::Region).unwrap_err().to_string().starts_with("cannot write "));
        assert_eq!(books.ledger().mode_override, None);
    }

    #[tokio::test]
    async fn a_damaged_ledger_stops_the_agent_and_is_kept() {
        let directory = tempfile::tempdir().unwrap();
        fs::write(directory.path().join("ledger.json"), "{").unwrap();
        let error = Books::open(directory.path(), &Probes::default()).await.err().unwrap();
        assert!(format!("{error:#}").contains("ledger.json, which may be removed once the node is drained: it is not"));
        assert_eq!(fs::read(directory.path().join("ledger.json")).unwrap(), b"{");
    }
}
