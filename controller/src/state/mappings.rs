//! The mapping objects, the tables that they make, and news of changes to those.

use std::{
    collections::{HashMap, HashSet},
    sync::Arc,
};

use gatefold_crds::{AcceleratorFunction, FpgaRegion, Mapping, MappingStatus, declare};
use gatefold_model::{
    declaration::{self, Declaration, Kind},
    id::InterfaceId,
    mode::Mode,
    table::Table,
};
use kube::{
    Api, Client, Resource,
    api::ListParams,
    core::{DeserializeGuard, NamespaceResourceScope},
};
use parking_lot::{RwLock, RwLockReadGuard};
use tokio::sync::broadcast;

use crate::{
    feed::{self, Event, Object},
    reconcile::{Job, Queue},
};

/// A stream that falls further behind than this is sent a new snapshot instead.
const MAX_BACKLOG: usize = 16_384;

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Key {
    pub namespace: String,
    pub name: String,
}

/// One mapping object.
#[derive(Clone, Debug)]
pub struct Entry {
    pub declaration: Declaration,
    pub generation: Option<i64>,
    pub resource_version: Option<String>,
    pub status: MappingStatus,
}

impl Entry {
    /// An object that cannot be decoded becomes an invalid mapping, and holds no other up.
    pub fn of<K: Mapping>(object: DeserializeGuard<K>) -> Self {
        let (declaration, status) = match &object.0 {
            Ok(mapping) => (mapping.declaration(), mapping.mapping_status().cloned()),
            Err(invalid) => {
                (declare(K::KIND, &invalid.metadata, Err(format!("it cannot be read: {}", invalid.error))), None)
            }
        };
        let meta = object.meta();
        Self {
            declaration,
            generation: meta.generation,
            resource_version: meta.resource_version.clone(),
            status: status.unwrap_or_default(),
        }
    }

    fn key(&self) -> Key {
        Key { namespace: self.declaration.namespace.clone(), name: self.declaration.name.clone() }
    }
}

/// Says which mapping changed, and not how. A stream sends what it is by then, and so never goes back in time.
pub struct News {
    pub key: Key,
    /// What it concerned before and after.
    pub interfaces: [Option<InterfaceId>; 2],
}

#[derive(Default)]
pub struct Tables {
    pub all: Table,
    /// The same mappings again, so that an agent's snapshot costs no more than its size.
    pub by_interface: HashMap<InterfaceId, Table>,
    /// Objects of different kinds may share a name.
    objects: HashMap<Key, Vec<Entry>>,
}

impl Tables {
    /// The object of this kind, and the kind of the one that the name belongs to.
    pub fn object(&self, kind: Kind, key: &Key) -> Option<(&Entry, Option<Kind>)> {
        let namesakes = self.objects.get(key)?;
        let owner = declaration::owner(namesakes.iter().map(|entry| &entry.declaration));
        Some((namesakes.iter().find(|entry| entry.declaration.kind == kind)?, owner.map(|owner| owner.kind)))
    }

    pub fn jobs_for(&self, key: &Key) -> impl Iterator<Item = Job> {
        self.objects.get(key).into_iter().flatten().map(|entry| Job::MappingStatus(entry.declaration.kind, entry.key()))
    }

    pub fn all_jobs(&self) -> impl Iterator<Item = Job> {
        self.objects.keys().flat_map(|key| self.jobs_for(key))
    }

    /// The mappings that devices of this resource and mode serve.
    pub fn served_by(&self, resource: &str, mode: Option<Mode>) -> Vec<Key> {
        let candidates = self.by_interface.iter().filter(|(interface, _)| resource.contains(&interface.as_str()[..3]));
        candidates
            .flat_map(|(_, table)| table.after("", ""))
            .filter(|(_, _, target)| Some(target.mode()) == mode && target.resource() == resource)
            .map(|(namespace, name, _)| Key { namespace: namespace.to_owned(), name: name.to_owned() })
            .collect()
    }

    fn set(&mut self, kind: Kind, key: &Key, entry: Option<Entry>) -> Option<News> {
        let mut namesakes = self.objects.remove(key).unwrap_or_default();
        namesakes.retain(|other| other.declaration.kind != kind);
        namesakes.extend(entry);
        namesakes.shrink_to_fit();
        let owner = declaration::owner(namesakes.iter().map(|entry| &entry.declaration));
        let new = owner.and_then(|owner| owner.target.clone().ok());
        if !namesakes.is_empty() {
            self.objects.insert(key.clone(), namesakes);
        }

        let old = self.all.set(&key.namespace, &key.name, new.clone());
        let interfaces = [&old, &new].map(|target| target.as_ref().map(|target| target.interface()));
        for (interface, target) in interfaces.into_iter().zip([None, new.clone()]) {
            let Some(interface) = interface else { continue };
            let table = self.by_interface.entry(interface).or_default();
            table.set(&key.namespace, &key.name, target);
            if table.is_empty() {
                self.by_interface.remove(&interface);
            }
        }
        (old != new).then(|| News { key: key.clone(), interfaces })
    }
}

pub struct Mappings {
    tables: RwLock<Tables>,
    news: broadcast::Sender<Arc<News>>,
    queue: Arc<Queue>,
}

impl Mappings {
    pub fn new(queue: Arc<Queue>) -> Self {
        Self { tables: RwLock::default(), news: broadcast::Sender::new(MAX_BACKLOG), queue }
    }

    pub fn read(&self) -> RwLockReadGuard<'_, Tables> {
        self.tables.read()
    }

    pub fn subscribe(&self) -> broadcast::Receiver<Arc<News>> {
        self.news.subscribe()
    }

    pub fn update(&self, kind: Kind, event: Event<Entry>) {
        match event {
            Event::Changed(entry) => self.set(kind, &entry.key(), Some(entry)),
            Event::Deleted(entry) => self.set(kind, &entry.key(), None),
            Event::Listed(entries) => {
                let listed: HashSet<_> = entries.iter().map(Entry::key).collect();
                let gone: Vec<_> = self.read().objects.keys().filter(|key| !listed.contains(key)).cloned().collect();
                gone.iter().for_each(|key| self.set(kind, key, None));
                entries.into_iter().for_each(|entry| self.set(kind, &entry.key(), Some(entry)));
            }
        }
    }

    fn set(&self, kind: Kind, key: &Key, entry: Option<Entry>) {
        let news = self.tables.write().set(kind, key, entry);
        if let Some(news) = news {
            // An error means only that nobody is listening.
            let _ = self.news.send(Arc::new(news));
        }
        self.queue.extend(self.read().jobs_for(key));
    }
}

/// One namespace's table, read from the API server just now.
pub async fn read_afresh(client: &Client, namespace: &str) -> kube::Result<Table> {
    async fn declared<K>(client: &Client, namespace: &str) -> kube::Result<Vec<Declaration>>
    where
        K: Object + Mapping<Scope = NamespaceResourceScope>,
    {
        let api = Api::<DeserializeGuard<K>>::namespaced(client.clone(), namespace);
        Ok(feed::list(&api, ListParams::default(), |object| Entry::of(object).declaration).await?.0)
    }
    let (functions, regions) = tokio::try_join!(
        declared::<AcceleratorFunction>(client, namespace),
        declared::<FpgaRegion>(client, namespace)
    )?;
    Ok(declaration::table(&[functions, regions].concat()))
}

#[cfg(test)]
pub mod tests {
    use serde_json::json;

    use super::*;

    pub fn region(name: &str, interface: &str) -> Entry {
        let object = json!({"metadata": {"namespace": "team", "name": name}, "spec": {"interfaceId": interface}});
        Entry::of::<FpgaRegion>(serde_json::from_value(object).unwrap())
    }

    #[test]
    fn a_new_list_announces_only_what_differs() {
        let mappings = Mappings::new(Arc::default());
        let list = |entries| mappings.update(Kind::FpgaRegion, Event::Listed(entries));
        list(vec![region("same", "aaaaaaaa"), region("gone", "aaaaaaaa"), region("moved", "bbbbbbbb")]);
        let mut news = mappings.subscribe();
        list(vec![region("same", "aaaaaaaa"), region("moved", "aaaaaaaa")]);
        let announced: Vec<_> = std::iter::from_fn(|| Some(news.try_recv().ok()?.key.name.clone())).collect();
        assert_eq!(announced, ["gone", "moved"]);
        let tables = mappings.read();
        assert_eq!(tables.by_interface.values().collect::<Vec<_>>(), [&tables.all]);
    }

    #[test]
    fn an_object_that_cannot_be_decoded_is_an_invalid_mapping() {
        let object = json!({"metadata": {"namespace": "team", "name": "odd"}, "spec": {"interfaceId": 7}});
        let entry = Entry::of::<FpgaRegion>(serde_json::from_value(object).unwrap());
        assert_eq!(entry.key().name, "odd");
        assert!(entry.declaration.target.unwrap_err().starts_with("it cannot be read: "));
    }
}
