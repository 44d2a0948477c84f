//! Turns the names that a pod asks for into hardware, and decides whether it may have that hardware.
//!
//! docs/mappings.md states the rules. The same pod and table always give the same answer.

mod affinity;
mod container;
mod patch;
mod refusal;
mod variables;

pub use self::{
    container::MAX_UNITS,
    patch::Operation,
    refusal::{Problem, Refusal},
};
use crate::{
    mapping::Grant,
    mode::Mode,
    pod::{Container, Place, Spec},
    resource::GuardedDomains,
    table::Namespace,
};

#[derive(Debug, Default, PartialEq)]
pub struct Translation {
    /// A JSON Patch for the pod or template that holds the spec. Empty if nothing changes.
    pub patch: Vec<Operation>,
    pub warning: Option<String>,
}

/// What the mutating webhook does.
pub fn translate(spec: &Spec, namespace: Namespace, domains: &GuardedDomains) -> Result<Translation, Refusal> {
    let mut patch = Vec::new();
    let mut modes = Vec::new();
    for (place, container) in spec.containers() {
        let plan = container::plan(place, container, namespace, domains)?;
        patch::container(place, container, &plan, &mut patch);
        modes.extend(plan.mode.filter(|mode| !modes.contains(mode)));
    }
    modes.sort_unstable();
    let avoided: Vec<_> = modes.iter().filter_map(|mode| mode.namesake()).collect();
    affinity::avoid(spec, &avoided, &mut patch);
    let warning = match modes[..] {
        [first, second, ..] => {
            Some(format!("this pod's containers need the modes {first} and {second}, and no node serves two modes"))
        }
        _ => None,
    };
    Ok(Translation { patch, warning })
}

/// What the validating webhook does, to the pod as every mutator left it.
pub fn validate(spec: &Spec, namespace: Namespace, domains: &GuardedDomains) -> Result<(), Refusal> {
    spec.containers().try_for_each(|(place, container)| holding(place, container, namespace, domains).map(drop))
}

/// The regions that a translated container is entitled to.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Holding {
    /// `None` if it holds nothing that depends on a mode.
    pub mode: Option<Mode>,
    /// In mode `region`, one for each unit.
    pub grants: Vec<Grant>,
}

/// Checks one container of a pod that should already be translated.
pub fn holding(
    place: Place,
    container: &Container,
    namespace: Namespace,
    domains: &GuardedDomains,
) -> Result<Holding, Refusal> {
    let plan = container::plan(place, container, namespace, domains)?;
    match plan.asks.iter().find(|ask| ask.is_renamed()) {
        Some(ask) => Err(Refusal::new(container, ask.written, Problem::Untranslated)),
        None => Ok(Holding { mode: plan.mode, grants: plan.written_grants }),
    }
}

/// The resources of a pod that the table has a say in, without repeats.
pub fn governed_resources<'a>(spec: &'a Spec, domains: &GuardedDomains) -> Vec<&'a str> {
    let limits = spec.containers().flat_map(|(_, container)| container.limits());
    let mut resources: Vec<_> =
        limits.map(|(name, _)| &**name).filter(|name| domains.meaning(name).is_some()).collect();
    resources.sort_unstable();
    resources.dedup();
    resources
}

#[cfg(test)]
mod properties;
#[cfg(test)]
mod tests;
