//! The xclbins that a container's variables ask for. They come without a region, since the workload loads them.

use super::{Problem, variables};
use crate::{id::Digest, mapping::Target, pod::Container, table::Namespace};

/// An xclbin that a container is entitled to.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Xclbin {
    /// The number of its variable.
    pub unit: u32,
    pub digest: Digest,
    /// The one of the container's resources that it is for.
    pub resource: String,
}

/// Each digest must be one that a mapping grants for one of `resources`.
pub fn granted<'a>(
    container: &Container,
    resources: impl Iterator<Item = &'a str> + Clone,
    namespace: Namespace,
) -> Result<Vec<Xclbin>, Problem> {
    let mut xclbins = Vec::new();
    for (unit, digest) in (1..).zip(variables::digests(container).map_err(Problem::Variables)?) {
        let known = xclbins.len();
        let fitting = resources
            .clone()
            .filter(|resource| namespace.grants(&Target::Xclbin { resource: (*resource).into(), digest }));
        xclbins.extend(fitting.map(|resource| Xclbin { unit, digest, resource: resource.to_owned() }));
        if xclbins.len() == known {
            return Err(Problem::XclbinNotGranted(digest));
        }
    }
    Ok(xclbins)
}
