//! The `Mappings` service.

use std::collections::HashSet;

use gatefold_model::{
    resource::{Meaning, Vocabulary},
    table::{Change, Lookup, Table},
};
use gatefold_proto::v1::{
    ConfirmRequest, ConfirmResponse, ListMappingsRequest, ListMappingsResponse, Mapping, MappingUpdate,
    WatchMappingsRequest, mapping_update::Kind, mappings_server,
};
use tonic::{Request, Response, Status};

use super::{
    Services, Stream, api_failure,
    auth::Access,
    object_name,
    stream::{Interest, Updates},
};
use crate::state::afresh;

const PAGE_SIZE: usize = 1000;
const MAX_CONFIRMED_RESOURCES: usize = 1024;

#[tonic::async_trait]
impl mappings_server::Mappings for Services {
    type WatchStream = Stream<MappingUpdate>;

    async fn list(&self, request: Request<ListMappingsRequest>) -> Result<Response<ListMappingsResponse>, Status> {
        let ListMappingsRequest { namespace, page_token } = request.get_ref();
        if !namespace.is_empty() {
            object_name("namespace", namespace)?;
        }
        self.0
            .auth
            .check(request.metadata(), Access { namespace: namespace.clone(), ..Access::to("list", "mappings") })
            .await?;
        page(&self.0.fit()?.mappings.read().all, namespace, page_token).map(Response::new)
    }

    async fn watch(&self, request: Request<WatchMappingsRequest>) -> Result<Response<Self::WatchStream>, Status> {
        let caller = self.0.auth.check(request.metadata(), Access::to("watch", "mappings")).await?;
        self.0.fit()?;
        let state = self.0.state.clone();
        Ok(Response::new(self.stream("webhook", caller, |outbox| async move {
            state.catch_up().await;
            let mut updates = Updates::new(&state.mappings, Interest::Everything);
            // Room first, so that what is sent is as fresh as can be.
            while let Ok(room) = outbox.reserve().await {
                room.send(Box::new(Ok(updates.next().await)));
            }
            Ok(())
        })))
    }

    async fn confirm(&self, request: Request<ConfirmRequest>) -> Result<Response<ConfirmResponse>, Status> {
        self.0.auth.check(request.metadata(), Access::to("get", "mappings")).await?;
        let ConfirmRequest { namespace, resources } = request.get_ref();
        if resources.len() > MAX_CONFIRMED_RESOURCES {
            return Err(Status::invalid_argument(format!(
                "at most {MAX_CONFIRMED_RESOURCES} resources can be confirmed"
            )));
        }
        let _slot = self.0.read_slot().await?;
        let tables = afresh::read(&self.0.client, object_name("namespace", namespace)?).await.map_err(api_failure)?;
        let table = MappingUpdate::new(Kind::SnapshotEnd, bearing_on(&tables.all, namespace, resources));
        Ok(Response::new(ConfirmResponse { table: Some(table) }))
    }
}

fn page(table: &Table, namespace: &str, token: &str) -> Result<ListMappingsResponse, Status> {
    let after = match token.split_once('/') {
        None if token.is_empty() => (namespace, ""),
        Some(after) if namespace.is_empty() || after.0 == namespace => after,
        _ => return Err(Status::invalid_argument("the page token is not from this listing")),
    };
    let keys: Vec<_> = match namespace {
        "" => table
            .namespaces
            .after(after.0, after.1)
            .take(PAGE_SIZE + 1)
            .map(|(namespace, name, _)| (namespace, name))
            .collect(),
        _ => table
            .namespace(namespace)
            .names_after(after.1, PAGE_SIZE + 1)
            .into_iter()
            .map(|name| (namespace, name))
            .collect(),
    };
    let mappings =
        keys.iter().take(PAGE_SIZE).filter_map(|(namespace, name)| match table.namespace(namespace).lookup(name) {
            Lookup::Found(target, catalog) => Some(Mapping {
                catalog: catalog.unwrap_or_default().to_owned(),
                ..Mapping::new(namespace, name, target)
            }),
            Lookup::Ambiguous(..) | Lookup::Unknown => None,
        });
    let last = keys.get(PAGE_SIZE).and(keys.get(PAGE_SIZE - 1));
    let next_page_token = last.map(|(namespace, name)| format!("{namespace}/{name}")).unwrap_or_default();
    Ok(ListMappingsResponse { mappings: mappings.collect(), next_page_token })
}

/// The part of the table that decides about a pod with these resources.
fn bearing_on(table: &Table, namespace: &str, resources: &[String]) -> Vec<Change> {
    let (view, vocabulary) =
        (table.namespace(namespace), Vocabulary { guarded_domains: Vec::new(), legacy_names: true });
    let (mut names, mut hardware) = (HashSet::new(), HashSet::new());
    for resource in resources {
        if let Some(Meaning::Mapping(name)) = vocabulary.meaning(resource) {
            names.insert(name);
            // A container with an alias may also state xclbins for what the alias stands for.
            match view.lookup(name) {
                Lookup::Found(target, _) if target.mode().is_none() => drop(hardware.insert(target.resource())),
                _ => {}
            }
        } else {
            hardware.insert(resource.clone());
        }
    }
    let (mut changes, mut seen) = (Vec::new(), HashSet::new());
    for catalog in [None].into_iter().chain(view.catalogs().map(Some)) {
        let members = catalog.map_or(table.namespaces.members(namespace), |catalog| table.catalogs.members(catalog));
        for (name, target) in members.filter(|(name, target)| {
            names.contains(name) || (hardware.contains(&target.resource()) && seen.insert(*target))
        }) {
            let (name, target) = (name.to_owned(), Some(target.clone()));
            changes.push(match catalog {
                None => Change::Mapping { namespace: namespace.to_owned(), name, target },
                Some(catalog) => Change::Member { catalog: catalog.to_owned(), name, target },
            });
        }
        changes.extend(catalog.map(|catalog| Change::Binding {
            namespace: namespace.to_owned(),
            catalog: catalog.to_owned(),
            bound: true,
        }));
    }
    changes
}

#[cfg(test)]
mod tests {
    use gatefold_model::mapping::Target;

    use super::*;

    fn table(entries: impl IntoIterator<Item = (&'static str, String, &'static str)>) -> Table {
        let mut table = Table::default();
        for (namespace, name, interface) in entries {
            table.namespaces.set(namespace, &name, Some(Target::Region(interface.parse().unwrap()).into()));
        }
        table
    }

    #[test]
    fn a_listing_stays_inside_the_namespace_that_was_authorised() {
        let table =
            table(["a", "b", "c"].into_iter().flat_map(|ns| (0..1001).map(move |n| (ns, n.to_string(), "aaaaaaaa"))));
        let first = page(&table, "b", "").unwrap();
        let second = page(&table, "b", &first.next_page_token).unwrap();
        assert_eq!((first.mappings.len(), second.mappings.len(), &*second.next_page_token), (1000, 1, ""));
        assert!(first.mappings.iter().chain(&second.mappings).all(|mapping| mapping.namespace == "b"));
        assert!(page(&table, "b", "a/1").is_err());
    }

    #[test]
    fn a_confirmation_holds_what_the_pod_names_and_one_reason_for_its_hardware() {
        let entries =
            [("named", "aaaaaaaa"), ("other", "aaaaaaaa"), ("reason", "bbbbbbbb"), ("same-reason", "bbbbbbbb")];
        let table = table(entries.map(|(name, interface)| ("team", name.to_owned(), interface)));
        let found = bearing_on(&table, "team", &["gatefold.dev/named".into(), "fpga.intel.com/region-bbbbbbbb".into()]);
        assert_eq!(Table::from_iter(found).namespace("team").names_after("", 9), ["named", "reason"]);
    }
}
