//! The statuses of catalogs and of their bindings.

use anyhow::Result;
use gatefold_crds::{CatalogStatus, FpgaCatalog, FpgaCatalogBinding, condition::Readiness};
use gatefold_model::table::Lookup;
use k8s_openapi::jiff::Timestamp;
use kube::{Client, Resource};

use super::{Job, Subject, write_status};
use crate::state::{
    State,
    tables::{Binding, Key, Sharing, Tables},
};

const MAX_NAMES_LISTED: usize = 10;

pub async fn reconcile(client: &Client, state: &State, name: &str) -> Result<()> {
    let (catalog, members) = {
        let tables = state.mappings.read();
        state.queue.extend(tables.bindings_near(name).into_iter().map(Job::Binding));
        (tables.catalogs.get(name).cloned(), members(&tables, name))
    };
    let Some(catalog) = catalog else { return Ok(()) };
    let readiness = match &catalog.spec {
        Some(spec) => {
            Readiness::yes("Published", format!("{members} mapping(s) of namespace {}", spec.source_namespace))
        }
        None => Readiness::no("Invalid", "the object cannot be read"),
    };
    write::<FpgaCatalog, _>(client, &catalog, members, readiness).await
}

pub async fn reconcile_binding(client: &Client, state: &State, key: &Key) -> Result<()> {
    let (binding, members, readiness) = {
        let tables = state.mappings.read();
        let Some(binding) = tables.bindings.get(key) else { return Ok(()) };
        (binding.clone(), members(&tables, &key.name), readiness(&tables, binding))
    };
    write::<FpgaCatalogBinding, _>(client, &binding, members, readiness).await
}

fn members(tables: &Tables, catalog: &str) -> u32 {
    tables.all.catalogs.get(catalog).map_or(0, |members| members.len().try_into().unwrap_or(u32::MAX))
}

fn readiness(tables: &Tables, binding: &Binding) -> Readiness {
    let Key { namespace, name: catalog } = &binding.key;
    if binding.spec.is_none() {
        return Readiness::no("Invalid", "a binding must be named after its catalog");
    }
    if !tables.catalogs.contains_key(catalog) {
        return Readiness::no("CatalogNotFound", format!("there is no FpgaCatalog {catalog}"));
    }
    let namespace = tables.all.namespace(namespace);
    let clash = |(name, _)| match namespace.lookup(name) {
        Lookup::Ambiguous(first, second) => Some(format!("{name} ({first} and {second})")),
        _ => None,
    };
    // One catalog alone cannot clash, however large it is.
    let members = tables.all.catalogs.members(catalog).take_while(|_| namespace.catalogs().nth(1).is_some());
    match members.filter_map(clash).take(MAX_NAMES_LISTED).collect::<Vec<_>>().join(", ") {
        none if none.is_empty() => Readiness::yes("Bound", "pods may ask for the catalog's mappings"),
        names => Readiness::no(
            "Ambiguous",
            format!("pods are refused the names that two catalogs define differently: {names}"),
        ),
    }
}

async fn write<K: Resource<DynamicType = ()>, S>(
    client: &Client,
    object: &Sharing<S>,
    members: u32,
    readiness: Readiness,
) -> Result<()> {
    let conditions = readiness.conditions(object.revision.generation, &object.status.conditions, Timestamp::now());
    let subject = Subject::of::<K>(&object.key.namespace, &object.key.name, &object.revision);
    write_status(client, subject, &object.status, &CatalogStatus { members, conditions }).await
}
