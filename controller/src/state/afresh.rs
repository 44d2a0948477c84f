//! One namespace's part of the tables, read from the API server instead of from the watches.

use std::collections::BTreeSet;

use futures::future::try_join_all;
use gatefold_crds::{AcceleratorFunction, Bitstream, FpgaAlias, FpgaCatalog, FpgaRegion, Mapping};
use kube::{
    Api, Client,
    api::ListParams,
    core::{DeserializeGuard, NamespaceResourceScope},
};

use super::tables::{self, Effects, Entry, Tables};
use crate::feed::{self, Object};

/// Complete for `namespace`, with the catalogs that it binds.
pub async fn read(client: &Client, namespace: &str) -> kube::Result<Tables> {
    let bindings = Api::namespaced(client.clone(), namespace);
    let ((bindings, _), mut entries) =
        tokio::try_join!(feed::list(&bindings, ListParams::default(), tables::binding), mappings(client, namespace))?;
    let api = Api::<DeserializeGuard<FpgaCatalog>>::all(client.clone());
    let catalogs = try_join_all(bindings.iter().map(|binding| api.get_opt(&binding.key.name))).await?;
    let catalogs: Vec<_> = catalogs.into_iter().flatten().map(tables::catalog).collect();
    let sources: BTreeSet<_> =
        catalogs.iter().flat_map(|catalog| &catalog.spec).map(|spec| &spec.source_namespace).collect();
    for source in sources.into_iter().filter(|source| *source != namespace) {
        entries.extend(mappings(client, source).await?);
    }

    let (mut tables, effects) = (Tables::default(), &mut Effects::default());
    entries
        .into_iter()
        .for_each(|entry| tables.set_mapping(entry.declaration.kind, &entry.key(), Some(entry), effects));
    catalogs.into_iter().for_each(|catalog| tables.set_catalog(&catalog.key.name.clone(), Some(catalog), effects));
    bindings.into_iter().for_each(|binding| tables.set_binding(&binding.key.clone(), Some(binding), effects));
    Ok(tables)
}

async fn mappings(client: &Client, namespace: &str) -> kube::Result<Vec<Entry>> {
    async fn of_kind<K: Object + Mapping<Scope = NamespaceResourceScope>>(
        client: &Client,
        namespace: &str,
    ) -> kube::Result<Vec<Entry>> {
        let api = Api::<DeserializeGuard<K>>::namespaced(client.clone(), namespace);
        Ok(feed::list(&api, ListParams::default(), Entry::of).await?.0)
    }
    let kinds = tokio::try_join!(
        of_kind::<AcceleratorFunction>(client, namespace),
        of_kind::<FpgaRegion>(client, namespace),
        of_kind::<Bitstream>(client, namespace),
        of_kind::<FpgaAlias>(client, namespace),
    )?;
    Ok(<[_; 4]>::from(kinds).into_iter().flatten().collect())
}
