//! Mappings on the wire, and the receiving end of their stream.

use std::{mem, sync::Arc};

use gatefold_model::{
    mapping::{Grant, Target},
    mode::Mode,
    table::{Change, Table},
};
use parking_lot::{RwLock, RwLockReadGuard};

use crate::{
    Malformed, optional, text,
    v1::{self, mapping_update::Kind},
};

impl v1::Mapping {
    pub fn new(namespace: &str, name: &str, target: &Target) -> Self {
        let (afu, digest) = match target {
            Target::Preprogrammed { afu, .. } => (Some(afu), None),
            Target::Orchestrated(grant) => (Some(&grant.afu), grant.digest),
            Target::Region(_) => (None, None),
        };
        Self {
            namespace: namespace.to_owned(),
            name: name.to_owned(),
            resource: target.resource(),
            mode: target.mode().to_string(),
            interface_id: target.interface().to_string(),
            afu_id: text(afu),
            digest: text(digest),
        }
    }

    pub fn target(&self) -> Result<Target, Malformed> {
        let interface = self.interface_id.parse()?;
        Ok(match self.mode.parse()? {
            Mode::Af => Target::preprogrammed(interface, self.afu_id.parse()?)?,
            Mode::Region => {
                Target::Orchestrated(Grant { interface, afu: self.afu_id.parse()?, digest: optional(&self.digest)? })
            }
            Mode::RegionDevel => Target::Region(interface),
        })
    }
}

impl From<v1::Mapping> for Change {
    /// A mapping that this release cannot read, as one from a later release may be, counts as absent.
    fn from(mapping: v1::Mapping) -> Self {
        let target = mapping.target().inspect_err(|error| {
            tracing::warn!(mapping.namespace, mapping.name, %error, "ignoring a mapping that cannot be read");
        });
        Self { target: target.ok().map(Arc::new), namespace: mapping.namespace, name: mapping.name }
    }
}

impl From<Grant> for v1::Grant {
    fn from(grant: Grant) -> Self {
        Self { interface_id: grant.interface.to_string(), afu_id: grant.afu.to_string(), digest: text(grant.digest) }
    }
}

impl TryFrom<v1::Grant> for Grant {
    type Error = Malformed;

    fn try_from(grant: v1::Grant) -> Result<Self, Malformed> {
        Ok(Self {
            interface: grant.interface_id.parse()?,
            afu: grant.afu_id.parse()?,
            digest: optional(&grant.digest)?,
        })
    }
}

/// The last complete table that a controller sent.
#[derive(Default)]
pub struct Mirror {
    table: RwLock<Option<Table>>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Applied {
    Nothing,
    Snapshot,
    Changes,
}

impl Mirror {
    /// `None` until the first snapshot is complete.
    pub fn read(&self) -> RwLockReadGuard<'_, Option<Table>> {
        self.table.read()
    }

    /// `partial` gathers the parts of a snapshot. It belongs to one stream, and is lost with it.
    pub fn apply(&self, update: v1::MappingUpdate, partial: &mut Table) -> Applied {
        let kind = update.kind();
        let removed =
            update.removed.into_iter().map(|key| Change { namespace: key.namespace, name: key.name, target: None });
        let changes: Vec<_> = removed.chain(update.mappings.into_iter().map(Change::from)).collect();
        let apply_to = |table: &mut Table| changes.into_iter().for_each(|change| table.apply(change));
        match kind {
            Kind::SnapshotPart => {
                apply_to(partial);
                Applied::Nothing
            }
            Kind::SnapshotEnd => {
                apply_to(partial);
                // Bound to a name, so that the old table is freed after the lock is released.
                let _old = self.table.write().replace(mem::take(partial));
                Applied::Snapshot
            }
            Kind::Changes => self.table.write().as_mut().map(apply_to).map_or(Applied::Nothing, |()| Applied::Changes),
            Kind::Unspecified => Applied::Nothing,
        }
    }
}

#[cfg(test)]
mod tests {
    use gatefold_model::id::Digest;

    use super::*;

    fn targets() -> [Target; 3] {
        let (interface, afu) = ("a".repeat(32).parse().unwrap(), "b".repeat(32).parse().unwrap());
        let grant = Grant { interface, afu, digest: Some(Digest([1; 32])) };
        [Target::preprogrammed(interface, afu).unwrap(), Target::Orchestrated(grant), Target::Region(interface)]
    }

    fn update(kind: Kind, names: &[&str]) -> v1::MappingUpdate {
        let mappings = names.iter().map(|name| v1::Mapping::new("team", name, &targets()[0])).collect();
        v1::MappingUpdate { kind: kind.into(), mappings, removed: Vec::new() }
    }

    fn names(mirror: &Mirror) -> Option<Vec<String>> {
        mirror.read().as_ref().map(|table| table.after("", "").map(|(_, name, _)| name.to_owned()).collect())
    }

    #[test]
    fn every_target_survives_the_wire() {
        for target in targets() {
            assert_eq!(v1::Mapping::new("team", "name", &target).target().unwrap(), target);
        }
    }

    #[test]
    fn a_stream_cut_in_mid_snapshot_leaves_the_previous_table_in_force() {
        let (mirror, mut first_stream) = (Mirror::default(), Table::default());
        mirror.apply(update(Kind::SnapshotPart, &["a"]), &mut first_stream);
        assert_eq!(names(&mirror), None);
        mirror.apply(update(Kind::SnapshotEnd, &["b"]), &mut first_stream);
        mirror.apply(update(Kind::SnapshotPart, &["c"]), &mut first_stream);
        assert_eq!(names(&mirror).unwrap(), ["a", "b"]);
        mirror.apply(update(Kind::SnapshotEnd, &["d"]), &mut Table::default());
        assert_eq!(names(&mirror).unwrap(), ["d"]);
    }

    #[test]
    fn an_unreadable_mapping_withdraws_only_its_own_name() {
        let mirror = Mirror::default();
        mirror.apply(update(Kind::SnapshotEnd, &["a", "b"]), &mut Table::default());
        let mut changes = update(Kind::Changes, &["a", "c"]);
        changes.mappings[0].mode = "from-the-future".into();
        mirror.apply(changes, &mut Table::default());
        assert_eq!(names(&mirror).unwrap(), ["b", "c"]);
    }
}
