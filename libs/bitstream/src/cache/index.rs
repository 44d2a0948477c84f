//! What the cache holds, and what may go to make room.

use std::collections::{BTreeMap, BTreeSet};

use gatefold_model::id::Digest;

#[derive(Default)]
pub(super) struct Index {
    entries: BTreeMap<Digest, Entry>,
    /// How many [`Cached`](super::Cached) there are of each digest.
    pins: BTreeMap<Digest, usize>,
    pub kept: BTreeSet<Digest>,
    /// The bytes promised to downloads under way.
    pub reserved: u64,
    pub hits: u64,
    pub misses: u64,
    clock: u64,
}

struct Entry {
    size: u64,
    last_used: u64,
}

impl Index {
    /// Adds an entry or replaces it, as the most recently used.
    pub fn touch(&mut self, digest: Digest, size: u64) {
        self.clock += 1;
        self.entries.insert(digest, Entry { size, last_used: self.clock });
    }

    pub fn remove(&mut self, digest: Digest) {
        self.entries.remove(&digest);
    }

    pub fn size_of(&self, digest: Digest) -> Option<u64> {
        self.entries.get(&digest).map(|entry| entry.size)
    }

    pub fn entries(&self) -> u64 {
        self.entries.len() as u64
    }

    pub fn bytes(&self) -> u64 {
        self.entries.values().map(|entry| entry.size).sum()
    }

    pub fn pin(&mut self, digest: Digest) {
        *self.pins.entry(digest).or_default() += 1;
    }

    pub fn unpin(&mut self, digest: Digest) {
        if let Some(count @ 2..) = self.pins.remove(&digest) {
            self.pins.insert(digest, count - 1);
        }
    }

    /// The entries that must go for `size` more bytes to fit. If that cannot be, how many bytes are in use.
    pub fn victims(&self, size: u64, max_bytes: u64) -> Result<Vec<Digest>, u64> {
        let in_use = |digest| self.pins.contains_key(digest) || self.kept.contains(digest);
        let mut idle: Vec<_> = self.entries.iter().filter(|(digest, _)| !in_use(*digest)).collect();
        idle.sort_by_key(|(_, entry)| entry.last_used);
        let (mut idle, mut victims, mut used) = (idle.into_iter(), Vec::new(), self.bytes() + self.reserved);
        while used.saturating_add(size) > max_bytes {
            let (digest, entry) = idle.next().ok_or(used)?;
            victims.push(*digest);
            used -= entry.size;
        }
        Ok(victims)
    }
}
