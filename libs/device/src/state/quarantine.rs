//! Bitstreams whose load failed on this node. Refusing them keeps one bad file from disabling card after card.

use std::{
    fs,
    io::ErrorKind,
    path::{Path, PathBuf},
};

use gatefold_model::id::Digest;
use serde::{Deserialize, Serialize};

use super::file;
use crate::{Error, sysfs};

/// Beyond this many, the oldest entry makes room.
const MAX_ENTRIES: usize = 1024;
const MAX_CAUSE_CHARS: usize = 1024;

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Entry {
    /// The PCI address of the card on which the load failed.
    pub card: String,
    pub cause: String,
}

/// The files `<state dir>/quarantine/<hex digest>.json`.
#[derive(Clone, Debug)]
pub struct Quarantine {
    dir: PathBuf,
    capacity: usize,
}

impl Quarantine {
    pub fn new(state_dir: impl AsRef<Path>) -> Self {
        Self { dir: state_dir.as_ref().join("quarantine"), capacity: MAX_ENTRIES }
    }

    pub fn get(&self, digest: Digest) -> Result<Option<Entry>, Error> {
        file::read(&self.path(digest))
    }

    pub fn add(&self, digest: Digest, entry: &Entry) -> Result<(), Error> {
        let cause = entry.cause.chars().take(MAX_CAUSE_CHARS).collect();
        file::write(&self.path(digest), &Entry { card: entry.card.clone(), cause })?;

        let mut others = self.digests()?;
        others.retain(|other| *other != digest);
        others.sort_by_cached_key(|other| fs::metadata(self.path(*other)).and_then(|file| file.modified()).ok());
        let excess = (others.len() + 1).saturating_sub(self.capacity);
        others.into_iter().take(excess).try_for_each(|oldest| self.lift(oldest).map(drop))
    }

    /// Returns whether the digest was quarantined. Works on a corrupt entry too.
    pub fn lift(&self, digest: Digest) -> Result<bool, Error> {
        file::remove(&self.path(digest))
    }

    /// Sorted by digest. An entry that cannot be read is listed with that as its cause.
    pub fn list(&self) -> Result<Vec<(Digest, Entry)>, Error> {
        let entry = |digest| {
            self.get(digest).unwrap_or_else(|error| Some(Entry { card: String::new(), cause: error.to_string() }))
        };
        Ok(self.digests()?.into_iter().filter_map(|digest| Some((digest, entry(digest)?))).collect())
    }

    fn digests(&self) -> Result<Vec<Digest>, Error> {
        let files = match fs::read_dir(&self.dir).and_then(Iterator::collect::<Result<Vec<_>, _>>) {
            Err(error) if error.kind() == ErrorKind::NotFound => Vec::new(),
            files => files.map_err(Error::io("list", &self.dir))?,
        };
        let digest = |path: PathBuf| format!("sha256:{}", sysfs::name(&path).strip_suffix(".json")?).parse().ok();
        let mut digests: Vec<_> = files.iter().filter_map(|file| digest(file.path())).collect();
        digests.sort();
        Ok(digests)
    }

    fn path(&self, digest: Digest) -> PathBuf {
        self.dir.join(format!("{}.json", digest.hex()))
    }
}

#[cfg(test)]
mod tests {
    use std::time::SystemTime;

    use super::*;

    fn entry() -> Entry {
        Entry { card: "0000:05:00.0".into(), cause: "reconfig CRC error".into() }
    }

    #[test]
    fn a_digest_is_quarantined_until_it_is_lifted() {
        let dir = tempfile::tempdir().unwrap();
        let (quarantine, digest) = (Quarantine::new(dir.path()), Digest([1; 32]));
        assert_eq!(quarantine.list().unwrap(), []);
        quarantine.add(digest, &entry()).unwrap();
        assert_eq!(Quarantine::new(dir.path()).get(digest).unwrap(), Some(entry()));
        assert!(quarantine.lift(digest).unwrap());
        assert_eq!((quarantine.lift(digest).unwrap(), quarantine.get(digest).unwrap()), (false, None));
    }

    #[test]
    fn the_oldest_entry_makes_room() {
        let dir = tempfile::tempdir().unwrap();
        let quarantine = Quarantine { capacity: 2, ..Quarantine::new(dir.path()) };
        let [first, oldest, last] = [1, 2, 3].map(|byte| Digest([byte; 32]));
        quarantine.add(first, &entry()).unwrap();
        quarantine.add(oldest, &entry()).unwrap();
        fs::File::open(quarantine.path(oldest)).unwrap().set_modified(SystemTime::UNIX_EPOCH).unwrap();
        quarantine.add(last, &entry()).unwrap();
        assert_eq!(quarantine.list().unwrap(), [(first, entry()), (last, entry())]);
    }
}
