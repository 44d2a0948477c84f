//! The `Mappings` service.

use std::collections::HashSet;

use gatefold_model::{
    resource::{GuardedDomains, Meaning},
    table::Table,
};
use gatefold_proto::v1::{
    ConfirmRequest, ConfirmResponse, ListMappingsRequest, ListMappingsResponse, Mapping, MappingUpdate,
    WatchMappingsRequest, mappings_server,
};
use tonic::{Request, Response, Status};

use super::{
    Services, Stream, api_failure,
    auth::Access,
    object_name,
    stream::{Interest, Updates},
};
use crate::state::mappings::read_afresh;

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
                room.send(Ok(updates.next().await));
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
        let table = read_afresh(&self.0.client, object_name("namespace", namespace)?).await.map_err(api_failure)?;
        Ok(Response::new(ConfirmResponse { mappings: bearing_on(&table, resources) }))
    }
}

fn page(table: &Table, namespace: &str, token: &str) -> Result<ListMappingsResponse, Status> {
    let in_scope = |other: &str| namespace.is_empty() || other == namespace;
    let (after_namespace, after_name) = match token.split_once('/') {
        None if token.is_empty() => (namespace, ""),
        Some(after) if in_scope(after.0) => after,
        _ => return Err(Status::invalid_argument("the page token is not from this listing")),
    };
    let mut rest = table.after(after_namespace, after_name).take_while(|(namespace, ..)| in_scope(namespace));
    let mappings: Vec<_> =
        rest.by_ref().take(PAGE_SIZE).map(|(namespace, name, target)| Mapping::new(namespace, name, target)).collect();
    let last = rest.next().and(mappings.last());
    Ok(ListMappingsResponse {
        next_page_token: last.map(|last| format!("{}/{}", last.namespace, last.name)).unwrap_or_default(),
        mappings,
    })
}

/// The part of a namespace's table that decides about a pod with these resources.
fn bearing_on(table: &Table, resources: &[String]) -> Vec<Mapping> {
    let (mut names, mut hardware, mut seen) = (HashSet::new(), HashSet::new(), HashSet::new());
    for resource in resources {
        match GuardedDomains::default().meaning(resource) {
            Some(Meaning::Mapping(name)) => names.insert(name),
            _ => hardware.insert(&**resource),
        };
    }
    table
        .after("", "")
        .filter(|(_, name, target)| {
            names.contains(name) || (hardware.contains(&*target.resource()) && seen.insert(*target))
        })
        .map(|(namespace, name, target)| Mapping::new(namespace, name, target))
        .collect()
}

#[cfg(test)]
mod tests {
    use gatefold_model::mapping::Target;

    use super::*;

    fn table(entries: impl IntoIterator<Item = (&'static str, String, &'static str)>) -> Table {
        let mut table = Table::default();
        for (namespace, name, interface) in entries {
            table.set(namespace, &name, Some(Target::Region(interface.parse().unwrap()).into()));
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
        let found = bearing_on(&table, &["gatefold.dev/named".into(), "fpga.intel.com/region-bbbbbbbb".into()]);
        assert_eq!(found.iter().map(|mapping| &mapping.name).collect::<Vec<_>>(), ["named", "reason"]);
    }
}
