//! One subscriber's mapping updates: a snapshot in parts, then changes.
//!
//! No copy of the table is made. Parts are read from the live table, and whatever changed meanwhile follows as changes.

use std::{
    collections::{BTreeSet, HashSet},
    sync::Arc,
};

use gatefold_model::{id::InterfaceId, table::Table};
use gatefold_proto::v1::{Mapping, MappingKey, MappingUpdate, mapping_update::Kind};
use tokio::sync::broadcast::{
    Receiver,
    error::{RecvError, TryRecvError},
};

use crate::state::mappings::{Mappings, News};

/// About 100 KB, and at most 200 KB.
const MAX_PER_MESSAGE: usize = 500;

#[derive(Clone, PartialEq)]
pub enum Interest {
    Everything,
    Interfaces(BTreeSet<InterfaceId>),
}

impl Interest {
    fn covers(&self, interface: InterfaceId) -> bool {
        match self {
            Self::Everything => true,
            Self::Interfaces(interfaces) => interfaces.contains(&interface),
        }
    }
}

/// How far a snapshot has come.
struct Cursor {
    /// The tables still to be sent, the current one last. `None` is the whole table.
    tables: Vec<Option<InterfaceId>>,
    after: MappingKey,
}

pub struct Updates<'a> {
    mappings: &'a Mappings,
    interest: Interest,
    news: Receiver<Arc<News>>,
    snapshot: Option<Cursor>,
}

impl<'a> Updates<'a> {
    pub fn new(mappings: &'a Mappings, interest: Interest) -> Self {
        let tables = match &interest {
            Interest::Everything => vec![None],
            Interest::Interfaces(interfaces) => interfaces.iter().copied().map(Some).collect(),
        };
        Self {
            mappings,
            interest,
            news: mappings.subscribe(),
            snapshot: Some(Cursor { tables, after: MappingKey::default() }),
        }
    }

    /// Safe to cancel.
    pub async fn next(&mut self) -> MappingUpdate {
        loop {
            if let Some(cursor) = self.snapshot.take() {
                return self.snapshot_part(cursor);
            }
            let batch = match self.news.recv().await {
                Ok(first) => self.batch(first),
                Err(RecvError::Lagged(_)) => None,
                Err(RecvError::Closed) => std::future::pending().await,
            };
            match batch {
                Some(batch) if batch.is_empty() => {}
                Some(batch) => return self.changes(&batch),
                None => *self = Self::new(self.mappings, self.interest.clone()),
            }
        }
    }

    fn snapshot_part(&mut self, mut cursor: Cursor) -> MappingUpdate {
        let (tables, empty) = (self.mappings.read(), Table::default());
        let table = match cursor.tables.last() {
            Some(None) => &tables.all,
            Some(Some(interface)) => tables.by_interface.get(interface).unwrap_or(&empty),
            None => &empty,
        };
        let page = table.after(&cursor.after.namespace, &cursor.after.name).take(MAX_PER_MESSAGE);
        let mappings: Vec<_> = page.map(|(namespace, name, target)| Mapping::new(namespace, name, target)).collect();
        cursor.after = match mappings.get(MAX_PER_MESSAGE - 1) {
            Some(last) => MappingKey { namespace: last.namespace.clone(), name: last.name.clone() },
            None => {
                cursor.tables.pop();
                MappingKey::default()
            }
        };
        let kind = if cursor.tables.is_empty() { Kind::SnapshotEnd } else { Kind::SnapshotPart };
        self.snapshot = Some(cursor).filter(|_| kind == Kind::SnapshotPart);
        MappingUpdate { kind: kind.into(), mappings, removed: Vec::new() }
    }

    /// The waiting news that concerns this subscriber. `None` if some was missed.
    fn batch(&mut self, first: Arc<News>) -> Option<Vec<Arc<News>>> {
        let (mut batch, mut news) = (Vec::new(), first);
        loop {
            if news.interfaces.iter().flatten().any(|interface| self.interest.covers(*interface)) {
                batch.push(news);
            }
            if batch.len() == MAX_PER_MESSAGE {
                return Some(batch);
            }
            news = match self.news.try_recv() {
                Ok(news) => news,
                Err(TryRecvError::Lagged(_)) => return None,
                Err(TryRecvError::Empty | TryRecvError::Closed) => return Some(batch),
            };
        }
    }

    fn changes(&self, batch: &[Arc<News>]) -> MappingUpdate {
        let (tables, mut seen) = (self.mappings.read(), HashSet::new());
        let mut update = MappingUpdate { kind: Kind::Changes.into(), ..MappingUpdate::default() };
        for key in batch.iter().map(|news| &news.key).filter(|key| seen.insert(*key)) {
            match tables.all.namespace(&key.namespace).get(&key.name) {
                Some(target) if self.interest.covers(target.interface()) => {
                    update.mappings.push(Mapping::new(&key.namespace, &key.name, target));
                }
                _ => update.removed.push(MappingKey { namespace: key.namespace.clone(), name: key.name.clone() }),
            }
        }
        update
    }
}

#[cfg(test)]
mod tests {
    use futures::FutureExt;
    use gatefold_model::declaration::Kind::FpgaRegion;
    use gatefold_proto::Mirror;
    use prost::Message;
    use tokio::task::coop::unconstrained;

    use super::*;
    use crate::{feed::Event, state::mappings::tests::region};

    const A: &str = "aaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaa";
    const B: &str = "bbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbb";

    fn fill(mappings: &Mappings, count: usize, interface: &str) {
        (0..count).for_each(|n| mappings.update(FpgaRegion, Event::Changed(region(&format!("{n:063}"), interface))));
    }

    /// Applies all that is waiting, and returns the size of each message.
    fn drain(updates: &mut Updates, mirror: &Mirror, partial: &mut Table) -> Vec<usize> {
        let waiting = std::iter::from_fn(|| unconstrained(updates.next()).now_or_never());
        waiting.map(|update| (update.encoded_len(), mirror.apply(update, partial)).0).collect()
    }

    #[test]
    fn a_table_of_20_mib_that_changes_in_mid_snapshot_arrives_whole_in_small_messages() {
        let (mappings, mirror, mut partial) = (Mappings::new(Arc::default()), Mirror::default(), Table::default());
        fill(&mappings, 120_000, A);
        let mut updates = Updates::new(&mappings, Interest::Everything);
        mirror.apply(updates.next().now_or_never().unwrap(), &mut partial);
        fill(&mappings, 3, B);
        mappings.update(FpgaRegion, Event::Deleted(region(&format!("{:063}", 7), A)));
        let sizes = drain(&mut updates, &mirror, &mut partial);
        assert!(sizes.iter().sum::<usize>() > 20 << 20 && sizes.iter().all(|size| *size < 200_000));
        assert!(mirror.read().as_ref() == Some(&mappings.read().all));
    }

    #[test]
    fn an_agent_hears_only_of_its_interfaces_and_catches_up_after_falling_behind() {
        let (mappings, mirror, mut partial) = (Mappings::new(Arc::default()), Mirror::default(), Table::default());
        let mut updates = Updates::new(&mappings, Interest::Interfaces([A.parse().unwrap()].into()));
        let mut messages_and_size =
            || (drain(&mut updates, &mirror, &mut partial).len(), mirror.read().as_ref().unwrap().len());
        assert_eq!(messages_and_size(), (1, 0));
        fill(&mappings, 10, B);
        assert_eq!(messages_and_size(), (0, 0));
        fill(&mappings, 20_000, A);
        assert_eq!(messages_and_size().1, 20_000);
        fill(&mappings, 10, B);
        assert_eq!(messages_and_size(), (1, 19_990));
    }
}
