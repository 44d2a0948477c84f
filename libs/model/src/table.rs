//! The mappings of every namespace. A change costs the same however large the table is.

use std::{
    borrow::Borrow,
    collections::{BTreeMap, HashMap},
    hash::Hash,
    ops::Bound,
    sync::Arc,
};

use crate::mapping::Target;

/// A mapping as it now is. Without a target, it is gone.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Change {
    pub namespace: String,
    pub name: String,
    pub target: Option<Arc<Target>>,
}

#[derive(Debug, Default, PartialEq)]
pub struct Table {
    namespaces: BTreeMap<Box<str>, Scope>,
    len: usize,
}

#[derive(Debug, Default, PartialEq)]
struct Scope {
    names: BTreeMap<Box<str>, Arc<Target>>,
    /// How many names give each region grant.
    regions: Counts<Arc<Target>>,
    /// How many names give each resource that needs no grant.
    resources: Counts<Box<str>>,
}

#[derive(Debug)]
struct Counts<K>(HashMap<K, u32>);

impl<K> Default for Counts<K> {
    fn default() -> Self {
        Self(HashMap::new())
    }
}

impl<K: Eq + Hash> PartialEq for Counts<K> {
    fn eq(&self, other: &Self) -> bool {
        self.0 == other.0
    }
}

impl<K: Eq + Hash> Counts<K> {
    fn add(&mut self, key: K) {
        *self.0.entry(key).or_default() += 1;
    }

    fn remove<Q: Eq + Hash + ?Sized>(&mut self, key: &Q)
    where
        K: Borrow<Q>,
    {
        match self.0.get_mut(key) {
            Some(count) if *count > 1 => *count -= 1,
            _ => drop(self.0.remove(key)),
        }
    }
}

impl Scope {
    fn set(&mut self, name: &str, target: Option<Arc<Target>>) -> Option<Arc<Target>> {
        match target.as_deref() {
            Some(Target::Preprogrammed { resource, .. }) => self.resources.add(resource.clone()),
            _ => target.iter().for_each(|target| self.regions.add(target.clone())),
        }
        let old = match target {
            Some(target) => self.names.insert(name.into(), target),
            None => self.names.remove(name),
        };
        match old.as_deref() {
            Some(Target::Preprogrammed { resource, .. }) => self.resources.remove(&**resource),
            Some(region) => self.regions.remove(region),
            None => {}
        }
        old
    }
}

impl Table {
    /// Returns what the name stood for before.
    pub fn set(&mut self, namespace: &str, name: &str, target: Option<Arc<Target>>) -> Option<Arc<Target>> {
        let scope = self.namespaces.entry(namespace.into()).or_default();
        self.len -= scope.names.len();
        let old = scope.set(name, target);
        self.len += scope.names.len();
        if scope.names.is_empty() {
            self.namespaces.remove(namespace);
        }
        old
    }

    pub fn apply(&mut self, change: Change) {
        self.set(&change.namespace, &change.name, change.target);
    }

    pub fn len(&self) -> usize {
        self.len
    }

    pub fn is_empty(&self) -> bool {
        self.len == 0
    }

    pub fn namespace<'a>(&'a self, name: &'a str) -> Namespace<'a> {
        Namespace { name, scope: self.namespaces.get(name) }
    }

    /// The mappings that sort after `(namespace, name)`, in order. Two empty strings give them all.
    pub fn after<'a>(
        &'a self,
        namespace: &'a str,
        name: &'a str,
    ) -> impl Iterator<Item = (&'a str, &'a str, &'a Arc<Target>)> {
        self.namespaces.range::<str, _>((Bound::Included(namespace), Bound::Unbounded)).flat_map(move |(key, scope)| {
            let start = if **key == *namespace { Bound::Excluded(name) } else { Bound::Unbounded };
            scope.names.range::<str, _>((start, Bound::Unbounded)).map(move |(name, target)| (&**key, &**name, target))
        })
    }
}

impl FromIterator<Change> for Table {
    fn from_iter<I: IntoIterator<Item = Change>>(changes: I) -> Self {
        let mut table = Self::default();
        changes.into_iter().for_each(|change| table.apply(change));
        table
    }
}

/// What the pods of one namespace may use.
#[derive(Clone, Copy)]
pub struct Namespace<'a> {
    pub name: &'a str,
    scope: Option<&'a Scope>,
}

impl<'a> Namespace<'a> {
    pub fn get(&self, name: &str) -> Option<&'a Arc<Target>> {
        self.scope?.names.get(name)
    }

    /// Whether some mapping gives this very grant, or this region for development.
    pub fn allows_region(&self, target: &Target) -> bool {
        self.scope.is_some_and(|scope| scope.regions.0.contains_key(target))
    }

    /// Whether some mapping resolves to `resource`, which is not a region.
    pub fn allows_resource(&self, resource: &str) -> bool {
        self.scope.is_some_and(|scope| scope.resources.0.contains_key(resource))
    }

    /// The names most like `name`, nearest first. The work is bounded: only neighbours in sort order are compared.
    pub fn nearest(&self, name: &str, count: usize) -> Vec<&'a str> {
        const NEIGHBOURS: usize = 128;
        let Some(scope) = self.scope else { return Vec::new() };
        let name = crate::excerpt(name);
        let before = scope.names.range::<str, _>((Bound::Unbounded, Bound::Excluded(&*name))).rev().take(NEIGHBOURS);
        let after = scope.names.range::<str, _>((Bound::Excluded(&*name), Bound::Unbounded)).take(NEIGHBOURS);
        let mut names: Vec<_> =
            before.chain(after).map(|(key, _)| (strsim::osa_distance(&name, key), &**key)).collect();
        names.sort_unstable();
        names.into_iter().take(count).map(|(_, name)| name).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::samples::*;

    #[test]
    fn access_lasts_until_the_last_name_that_gives_it_is_gone() {
        let mut table = Table::default();
        let orchestrated = Target::Orchestrated(grant(NLB3));
        for (name, target) in [("a", preprogrammed(NLB0)), ("b", preprogrammed(NLB0)), ("c", orchestrated.clone())] {
            table.set("team", name, Some(target.into()));
        }
        table.set("team", "a", Some(orchestrated.clone().into()));
        assert!(table.namespace("team").allows_resource(AF_NLB0));
        table.set("team", "b", None);
        assert!(!table.namespace("team").allows_resource(AF_NLB0));
        table.set("team", "c", None);
        assert!(table.namespace("team").allows_region(&orchestrated));
        assert!(!table.namespace("other").allows_region(&orchestrated));
        table.set("team", "a", None);
        table.set("team", "never-there", None);
        assert_eq!(table, Table::default());
    }

    #[test]
    fn a_listing_resumes_after_any_mapping() {
        let mut table = Table::default();
        for (namespace, name) in [("b", "x"), ("a", "y"), ("a", "x"), ("c", "a")] {
            table.set(namespace, name, Some(preprogrammed(NLB0).into()));
        }
        let after = |namespace, name| table.after(namespace, name).map(|m| [m.0, m.1].concat()).collect::<Vec<_>>();
        assert_eq!(after("", ""), ["ax", "ay", "bx", "ca"]);
        assert_eq!(after("a", "x"), ["ay", "bx", "ca"]);
        assert_eq!(after("b", ""), ["bx", "ca"]);
    }
}
