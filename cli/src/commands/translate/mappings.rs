//! The mappings that files declare.

use std::collections::HashMap;

use anyhow::{Result, bail, ensure};
use gatefold_crds::{AcceleratorFunction, FpgaRegion, Mapping};
use gatefold_model::{
    declaration::{self, Declaration},
    table::Table,
};
use serde::de::DeserializeOwned;
use serde_json::Value;

use crate::manifest::{Manifest, Object};

const API_VERSION: &str = "fpga.intel.com/v2";

#[derive(Default)]
pub struct Mappings {
    /// Each with its place. Those that name no namespace have an empty one.
    declarations: Vec<(String, Declaration)>,
    pub warnings: Vec<String>,
}

impl Mappings {
    /// Objects of other kinds are passed over. As in a cluster, an invalid mapping takes no other down.
    pub fn add(&mut self, manifest: &Manifest) -> Result<()> {
        let found = manifest.documents()?.iter().map(|object| self.add_object(object)).sum::<Result<usize>>()?;
        ensure!(found > 0, "{}: the file holds no AcceleratorFunction or FpgaRegion", manifest.name);
        Ok(())
    }

    fn add_object(&mut self, object: &Object) -> Result<usize> {
        if let Some(items) = object.items()? {
            return items.iter().map(|item| self.add_object(item)).sum();
        }
        let declaration = match object.kind.as_str() {
            "AcceleratorFunction" => self.declare::<AcceleratorFunction>(object),
            "FpgaRegion" => self.declare::<FpgaRegion>(object),
            _ => return Ok(0),
        };
        match declaration {
            Ok(declaration) => self.declarations.push((object.place(&[]), declaration)),
            Err(error) => self.warnings.push(format!("{error}; this {} is ignored", object.kind)),
        }
        Ok(1)
    }

    fn declare<M: Mapping + DeserializeOwned>(&mut self, object: &Object) -> Result<Declaration> {
        if let Some(version) = object.text(&["apiVersion"]).filter(|version| *version != API_VERSION) {
            bail!("{}: apiVersion {version:?} must be {API_VERSION}", object.place(&["apiVersion"]));
        }
        let mut value = object.to_value();
        for field in ["afuId", "interfaceId"] {
            let path = ["spec", field];
            let (Some(written), Some(id)) = (object.text(&path), value.pointer_mut(&format!("/spec/{field}"))) else {
                continue;
            };
            let canonical = Value::from(written.trim().replace('-', "").to_lowercase());
            if *id != canonical {
                let place = object.place(&path);
                self.warnings.push(format!("{place}: the API server takes this {field} only as {canonical}"));
                *id = canonical;
            }
        }
        let mut declaration = object.decode::<M>(&[], &value)?.declaration();
        if let Err(problem) = &declaration.target {
            bail!("{}: {problem}", object.place(&[]));
        }
        declaration.namespace = object.text(&["metadata", "namespace"]).unwrap_or_default().to_owned();
        Ok(declaration)
    }

    /// The table of `namespace`, which is where mappings that name none are taken to be.
    pub fn table(&self, namespace: &str) -> Result<Table> {
        let (mut seen, mut declarations) = (HashMap::new(), Vec::new());
        for (place, one) in self.declarations.iter().filter(|(_, one)| ["", namespace].contains(&&*one.namespace)) {
            if let Some((first, target)) = seen.insert((one.kind, &one.name), (place, &one.target)) {
                ensure!(*target == one.target, "{place}: {} {} differs from the one at {first}", one.kind, one.name);
            }
            declarations.push(Declaration { namespace: namespace.to_owned(), ..one.clone() });
        }
        Ok(declaration::table(&declarations))
    }
}
