//! The mapping, catalog and binding objects, and the table that they add up to.

use std::{
    collections::{BTreeMap, BTreeSet, HashMap},
    sync::Arc,
};

use gatefold_crds::{
    Bitstream, CatalogStatus, FpgaCatalog, FpgaCatalogBinding, FpgaCatalogSpec, Mapping, MappingStatus, declare,
};
use gatefold_model::{
    declaration::{self, Declaration, Kind},
    mapping::{Concern, Target},
    mode::Mode,
    scope::Scopes,
    table::Table,
};
use kube::{Resource, ResourceExt, api::ObjectMeta, core::DeserializeGuard};

use crate::reconcile::Job;

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Key {
    pub namespace: String,
    pub name: String,
}

impl Key {
    pub fn new(namespace: &str, name: &str) -> Self {
        Self { namespace: namespace.to_owned(), name: name.to_owned() }
    }
}

/// What a status write must know of its object.
#[derive(Clone, Debug, Default)]
pub struct Revision {
    pub generation: Option<i64>,
    pub resource_version: Option<String>,
}

impl Revision {
    pub fn of(meta: &ObjectMeta) -> Self {
        Self { generation: meta.generation, resource_version: meta.resource_version.clone() }
    }
}

/// One mapping object.
#[derive(Clone, Debug)]
pub struct Entry {
    pub declaration: Declaration,
    pub revision: Revision,
    pub status: MappingStatus,
    pub bitstream: Option<Arc<Bitstream>>,
    labels: BTreeMap<String, String>,
}

impl Entry {
    /// An object that cannot be decoded becomes an invalid mapping, and holds no other up.
    pub fn of<K: Mapping>(mut object: DeserializeGuard<K>) -> Self {
        let (revision, labels) = (Revision::of(object.meta()), object.labels().clone());
        object.meta_mut().managed_fields = None;
        let (declaration, status, bitstream) = match object.0 {
            Ok(mapping) => (mapping.declaration(), mapping.mapping_status().cloned(), mapping.into_bitstream()),
            Err(invalid) => {
                (declare(K::KIND, &invalid.metadata, Err(format!("it cannot be read: {}", invalid.error))), None, None)
            }
        };
        Self { declaration, revision, status: status.unwrap_or_default(), bitstream: bitstream.map(Arc::new), labels }
    }

    pub fn key(&self) -> Key {
        Key::new(&self.declaration.namespace, &self.declaration.name)
    }
}

/// A catalog or a binding. `spec` is `None` if the object cannot be used, and then it gives access to nothing.
#[derive(Clone, Debug)]
pub struct Sharing<S> {
    pub key: Key,
    pub spec: Option<S>,
    pub revision: Revision,
    pub status: CatalogStatus,
}

pub type Catalog = Sharing<FpgaCatalogSpec>;
pub type Binding = Sharing<()>;

impl<S> Sharing<S> {
    fn of<K: Resource>(object: DeserializeGuard<K>, parts: fn(K) -> (Option<S>, Option<CatalogStatus>)) -> Self {
        let (key, revision) =
            (Key::new(&object.namespace().unwrap_or_default(), &object.name_any()), Revision::of(object.meta()));
        let (spec, status) = object.0.map_or((None, None), parts);
        Self { key, spec, revision, status: status.unwrap_or_default() }
    }
}

pub fn catalog(object: DeserializeGuard<FpgaCatalog>) -> Catalog {
    Sharing::of(object, |catalog| (Some(catalog.spec), catalog.status))
}

/// The right to bind was checked for the binding's name, so the name is what counts.
pub fn binding(object: DeserializeGuard<FpgaCatalogBinding>) -> Binding {
    Sharing::of(object, |binding| ((binding.name_any() == binding.spec.catalog).then_some(()), binding.status))
}

/// Says what changed, and not how. A stream sends what it is by then, and so never goes back in time.
#[derive(Debug, PartialEq, Eq, Hash)]
pub enum News {
    /// With what it concerned before and after.
    Mapping(Key, [Option<Concern>; 2]),
    Member {
        catalog: String,
        name: String,
    },
    Binding(Key),
}

/// What follows from a change.
#[derive(Default)]
pub struct Effects {
    pub news: Vec<News>,
    pub jobs: Vec<Job>,
}

#[derive(Default)]
pub struct Tables {
    pub all: Table,
    /// The namespaces' mappings again, so that an agent's snapshot costs no more than its size.
    pub by_concern: HashMap<Concern, Scopes>,
    pub catalogs: BTreeMap<String, Catalog>,
    pub bindings: BTreeMap<Key, Binding>,
    pub bitstreams: BTreeMap<Key, Arc<Bitstream>>,
    /// Objects of different kinds may share a name.
    objects: BTreeMap<Key, Vec<Entry>>,
}

impl Tables {
    pub fn keys(&self) -> impl Iterator<Item = &Key> {
        self.objects.keys()
    }

    pub fn object(&self, kind: Kind, key: &Key) -> Option<&Entry> {
        self.objects.get(key)?.iter().find(|entry| entry.declaration.kind == kind)
    }

    /// The object that the name belongs to.
    pub fn owner(&self, key: &Key) -> Option<&Entry> {
        self.object(declaration::owner(self.objects.get(key)?.iter().map(|entry| &entry.declaration))?.kind, key)
    }

    pub fn jobs_for(&self, key: &Key) -> impl Iterator<Item = Job> {
        self.objects.get(key).into_iter().flatten().map(|entry| Job::Mapping(entry.declaration.kind, entry.key()))
    }

    pub fn all_jobs(&self) -> impl Iterator<Item = Job> {
        let mappings = self.keys().flat_map(|key| self.jobs_for(key));
        mappings
            .chain(self.catalogs.keys().cloned().map(Job::Catalog))
            .chain(self.bindings.keys().cloned().map(Job::Binding))
    }

    /// The mappings that devices of this resource and mode serve.
    pub fn served_by(&self, resource: &str, mode: Option<Mode>) -> Vec<Key> {
        let may_be_served = |concern: &Concern| match concern {
            Concern::Interface(interface) => resource.contains(&interface.as_str()[..3]),
            Concern::Resource(name) => **name == *resource,
        };
        (self
            .by_concern
            .iter()
            .filter(|(concern, _)| may_be_served(concern))
            .flat_map(|(_, scopes)| scopes.after("", "")))
        .filter(|(_, _, target)| target.mode() == mode && target.resource() == resource)
        .map(|(namespace, name, _)| Key::new(namespace, name))
        .collect()
    }

    /// The `Bitstream`s that the pods of a namespace may use.
    pub fn bitstreams_for<'a>(&'a self, namespace: &'a str) -> impl Iterator<Item = &'a Arc<Bitstream>> {
        self.bitstreams
            .keys()
            .filter(move |key| key.namespace == namespace || self.shared_with(key).contains(namespace))
            .filter_map(|key| self.owner(key)?.bitstream.as_ref())
    }

    /// The namespaces that have a mapping through a catalog.
    pub fn shared_with(&self, key: &Key) -> BTreeSet<&str> {
        let catalogs: BTreeSet<_> = self
            .catalogs_of(&key.namespace)
            .filter(|catalog| self.all.catalogs.target(catalog, &key.name).is_some())
            .collect();
        self.all
            .bindings_after("", "")
            .filter(|(_, catalog)| catalogs.contains(catalog))
            .map(|(namespace, _)| namespace)
            .collect()
    }

    /// The bindings whose status depends on a catalog: its own, and those beside them that it may clash with.
    pub fn bindings_near(&self, catalog: &str) -> Vec<Key> {
        let namespaces: BTreeSet<_> =
            self.bindings.keys().filter(|key| key.name == catalog).map(|key| &key.namespace).collect();
        self.bindings.keys().filter(|key| namespaces.contains(&key.namespace)).cloned().collect()
    }

    pub fn set_mapping(&mut self, kind: Kind, key: &Key, entry: Option<Entry>, effects: &mut Effects) {
        if kind == Kind::Bitstream {
            match entry.as_ref().and_then(|entry| entry.bitstream.clone()) {
                Some(bitstream) => self.bitstreams.insert(key.clone(), bitstream),
                None => self.bitstreams.remove(key),
            };
        }
        let mut namesakes = self.objects.remove(key).unwrap_or_default();
        namesakes.retain(|other| other.declaration.kind != kind);
        namesakes.extend(entry);
        namesakes.shrink_to_fit();
        if !namesakes.is_empty() {
            self.objects.insert(key.clone(), namesakes);
        }
        // Also for an object that is gone, since its reconciler may have work to stop.
        effects.jobs.push(Job::Mapping(kind, key.clone()));
        self.resolve(key, effects);

        if kind == Kind::FpgaRegion {
            let prefix = Key::new(&key.namespace, &format!("{}-", key.name));
            let named_after = |other: &Key| other.namespace == key.namespace && other.name.starts_with(&prefix.name);
            let dependants = self.objects.range(&prefix..).take_while(|(other, _)| named_after(other));
            let dependants: Vec<_> = dependants
                .filter(|(_, entries)| entries.iter().any(|entry| entry.declaration.legacy.is_some()))
                .map(|(key, _)| key.clone())
                .collect();
            dependants.iter().for_each(|key| self.resolve(key, effects));
        }
    }

    pub fn set_catalog(&mut self, name: &str, catalog: Option<Catalog>, effects: &mut Effects) {
        let old = match catalog {
            Some(catalog) => self.catalogs.insert(name.to_owned(), catalog),
            None => self.catalogs.remove(name),
        };
        effects.jobs.push(Job::Catalog(name.to_owned()));
        let spec = self.catalogs.get(name).and_then(|catalog| catalog.spec.as_ref());
        if spec != old.and_then(|old| old.spec).as_ref() {
            let candidates = spec.into_iter().flat_map(|spec| self.all.namespaces.members(&spec.source_namespace));
            let affected: BTreeSet<_> =
                candidates.chain(self.all.catalogs.members(name)).map(|(name, _)| name.to_owned()).collect();
            affected.iter().for_each(|member| self.publish(name, member, effects));
        }
    }

    pub fn set_binding(&mut self, key: &Key, binding: Option<Binding>, effects: &mut Effects) {
        if self.all.bind(&key.namespace, &key.name, binding.as_ref().is_some_and(|binding| binding.spec.is_some())) {
            effects.news.push(News::Binding(key.clone()));
        }
        match binding {
            Some(binding) => self.bindings.insert(key.clone(), binding),
            None => self.bindings.remove(key),
        };
        effects.jobs.extend(self.binding_jobs(&key.namespace));
    }

    fn binding_jobs<'a>(&'a self, namespace: &'a str) -> impl Iterator<Item = Job> {
        let keys = self.bindings.range(Key::new(namespace, "")..).map(|(key, _)| key);
        keys.take_while(move |key| key.namespace == namespace).cloned().map(Job::Binding)
    }

    /// Works out anew what a name stands for.
    fn resolve(&mut self, key: &Key, effects: &mut Effects) {
        if let Some((key, mut namesakes)) = self.objects.remove_entry(key) {
            let region =
                |name: &str| Some(&self.object(Kind::FpgaRegion, &Key::new(&key.namespace, name))?.declaration);
            namesakes.iter_mut().for_each(|entry| entry.declaration.find_interface(region));
            self.objects.insert(key, namesakes);
        }
        effects.jobs.extend(self.jobs_for(key));

        let new = self.owner(key).and_then(|owner| owner.declaration.target.clone().ok());
        let old = self.all.namespaces.set(&key.namespace, &key.name, new.clone());
        if old != new {
            let concerns = [&old, &new].map(|target| target.as_deref().map(Target::concern));
            for (concern, target) in
                concerns.iter().zip([None, new]).filter_map(|(concern, target)| Some((concern.as_ref()?, target)))
            {
                let scopes = self.by_concern.entry(concern.clone()).or_default();
                scopes.set(&key.namespace, &key.name, target);
                if scopes.is_empty() {
                    self.by_concern.remove(concern);
                }
            }
            effects.news.push(News::Mapping(key.clone(), concerns));
            // An own mapping settles a name that two catalogs dispute.
            effects.jobs.extend(self.binding_jobs(&key.namespace));
        }
        // Even if the target is the same, the labels may not be.
        for catalog in self.catalogs_of(&key.namespace).map(str::to_owned).collect::<Vec<_>>() {
            self.publish(&catalog, &key.name, effects);
        }
    }

    fn catalogs_of<'a>(&'a self, source: &'a str) -> impl Iterator<Item = &'a str> {
        let draws_on =
            move |catalog: &&Catalog| catalog.spec.as_ref().is_some_and(|spec| spec.source_namespace == source);
        self.catalogs.values().filter(draws_on).map(|catalog| &*catalog.key.name)
    }

    /// Works out anew whether a catalog has a member of this name.
    fn publish(&mut self, catalog: &str, name: &str, effects: &mut Effects) {
        let member = self.catalogs.get(catalog).and_then(|catalog| catalog.spec.as_ref()).and_then(|spec| {
            let owner = self.owner(&Key::new(&spec.source_namespace, name))?;
            owner.declaration.target.clone().ok().filter(|_| spec.selector.matches(&owner.labels))
        });
        if self.all.catalogs.set(catalog, name, member.clone()) != member {
            effects.news.push(News::Member { catalog: catalog.to_owned(), name: name.to_owned() });
            effects.jobs.push(Job::Catalog(catalog.to_owned()));
        }
    }
}

#[cfg(test)]
pub mod tests {
    use gatefold_crds::{AcceleratorFunction, FpgaRegion};
    use gatefold_model::{legacy, table::Lookup};
    use serde_json::{Value, from_value, json};

    use super::*;

    fn entry<K: Mapping + serde::de::DeserializeOwned>(name: &str, mut metadata: Value, spec: Value) -> Entry {
        (metadata["namespace"], metadata["name"]) = ("team".into(), name.into());
        Entry::of::<K>(from_value(json!({"metadata": metadata, "spec": spec})).unwrap())
    }

    pub fn region(name: &str, interface: &str) -> Entry {
        entry::<FpgaRegion>(name, json!({}), json!({"interfaceId": interface}))
    }

    pub fn catalog_of(source: &str, name: &str, selector: Value) -> Catalog {
        catalog(
            from_value(json!({"metadata": {"name": name}, "spec": {"sourceNamespace": source, "selector": selector}}))
                .unwrap(),
        )
    }

    pub fn binding_of(namespace: &str, name: &str) -> Binding {
        binding(
            from_value(json!({"metadata": {"namespace": namespace, "name": name}, "spec": {"catalog": name}})).unwrap(),
        )
    }

    fn set(tables: &mut Tables, entry: Entry) {
        tables.set_mapping(entry.declaration.kind, &entry.key(), Some(entry), &mut Effects::default());
    }

    #[test]
    fn an_object_that_cannot_be_decoded_is_an_invalid_mapping() {
        let odd = entry::<FpgaRegion>("odd", json!({}), json!({"interfaceId": 7}));
        assert_eq!(odd.key().name, "odd");
        assert!(odd.declaration.target.unwrap_err().starts_with("it cannot be read: "));
    }

    #[test]
    fn a_catalog_follows_labels_and_does_not_pass_on_what_its_source_binds() {
        let (mut tables, effects) = (Tables::default(), &mut Effects::default());
        let labelled =
            |tier| entry::<FpgaRegion>("x", json!({"labels": {"tier": tier}}), json!({"interfaceId": "aaaaaaaa"}));
        set(&mut tables, labelled("approved"));
        tables.set_catalog(
            "first",
            Some(catalog_of("team", "first", json!({"matchLabels": {"tier": "approved"}}))),
            effects,
        );
        tables.set_catalog("second", Some(catalog_of("middle", "second", json!({}))), effects);
        for binding in [binding_of("middle", "first"), binding_of("end", "second")] {
            tables.set_binding(&binding.key.clone(), Some(binding), effects);
        }
        let has_it = |tables: &Tables, namespace| tables.all.namespace(namespace).lookup("x") != Lookup::Unknown;
        assert!(has_it(&tables, "middle") && !has_it(&tables, "end"));
        set(&mut tables, labelled("draft"));
        assert!(!has_it(&tables, "middle"));
        set(&mut tables, labelled("approved"));
        tables.set_catalog("first", None, effects);
        assert!(tables.all.catalogs.is_empty());
    }

    #[test]
    fn a_v1_function_follows_its_region_whichever_comes_first() {
        let mut tables = Tables::default();
        let concern =
            |tables: &Tables| tables.all.namespaces.target("team", "pac-a10-nlb0").map(|target| target.concern());
        let spec = json!({"afuId": "12345678", "interfaceId": legacy::NO_INTERFACE, "mode": "region"});
        set(
            &mut tables,
            entry::<AcceleratorFunction>(
                "pac-a10-nlb0",
                json!({"annotations": {legacy::MARK_ANNOTATION: "true"}}),
                spec,
            ),
        );
        assert_eq!(concern(&tables), None);
        set(&mut tables, region("pac-a10", "aaaaaaaa"));
        set(&mut tables, region("pac", "bbbbbbbb"));
        assert_eq!(concern(&tables), Some(Concern::Interface("aaaaaaaa".parse().unwrap())));
        tables.set_mapping(Kind::FpgaRegion, &Key::new("team", "pac-a10"), None, &mut Effects::default());
        assert_eq!(concern(&tables), Some(Concern::Interface("bbbbbbbb".parse().unwrap())));
    }
}
