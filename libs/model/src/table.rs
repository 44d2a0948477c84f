//! The mappings of every namespace and catalog. A change costs the same however large the table is.

use std::{
    collections::{BTreeMap, BTreeSet},
    ops::Bound,
    sync::Arc,
};

use rapidfuzz::distance::osa;

use crate::{
    id::Digest,
    mapping::{Grant, Target},
    resource,
    scope::{Scope, Scopes},
};

/// A part of the table as it now is. Without a target, a mapping is gone.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Change {
    Mapping { namespace: String, name: String, target: Option<Arc<Target>> },
    Member { catalog: String, name: String, target: Option<Arc<Target>> },
    Binding { namespace: String, catalog: String, bound: bool },
}

#[derive(Debug, Default, PartialEq)]
pub struct Table {
    pub namespaces: Scopes,
    /// Each catalog is held once, however many namespaces bind it.
    pub catalogs: Scopes,
    /// The catalogs of each namespace.
    bindings: BTreeMap<Box<str>, BTreeSet<Box<str>>>,
}

impl Table {
    /// Returns whether a binding was added or removed.
    pub fn bind(&mut self, namespace: &str, catalog: &str, bound: bool) -> bool {
        let catalogs = self.bindings.entry(namespace.into()).or_default();
        let changed = if bound { catalogs.insert(catalog.into()) } else { catalogs.remove(catalog) };
        if catalogs.is_empty() {
            self.bindings.remove(namespace);
        }
        changed
    }

    pub fn apply(&mut self, change: Change) {
        match change {
            Change::Mapping { namespace, name, target } => drop(self.namespaces.set(&namespace, &name, target)),
            Change::Member { catalog, name, target } => drop(self.catalogs.set(&catalog, &name, target)),
            Change::Binding { namespace, catalog, bound } => drop(self.bind(&namespace, &catalog, bound)),
        }
    }

    /// Applies a part of a snapshot. Scopes that come out as they are in `earlier` are held once, so that a table and
    /// its successor take little more memory than one.
    pub fn apply_sharing(&mut self, changes: Vec<Change>, earlier: &Self) {
        let mut touched = BTreeSet::new();
        for change in changes {
            if let Change::Mapping { namespace: scope, .. } | Change::Member { catalog: scope, .. } = &change {
                touched.insert(scope.clone());
            }
            self.apply(change);
        }
        for scope in touched {
            self.namespaces.share(&scope, &earlier.namespaces);
            self.catalogs.share(&scope, &earlier.catalogs);
        }
    }

    /// Takes the namespaces, with their bindings, and the catalogs whose names are chosen from `earlier`.
    pub fn adopt(&mut self, earlier: &Self, is_chosen: impl Fn(&str) -> bool) {
        self.namespaces.adopt(&earlier.namespaces, &is_chosen);
        self.catalogs.adopt(&earlier.catalogs, &is_chosen);
        let bindings = earlier.bindings.iter().filter(|(namespace, _)| is_chosen(namespace));
        self.bindings.extend(bindings.map(|(namespace, catalogs)| (namespace.clone(), catalogs.clone())));
    }

    /// The number of mappings, counting each once.
    pub fn len(&self) -> usize {
        self.namespaces.len()
    }

    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    /// The `(namespace, catalog)` pairs that sort after this one, in order. Two empty strings give them all.
    pub fn bindings_after<'a>(
        &'a self,
        namespace: &'a str,
        catalog: &'a str,
    ) -> impl Iterator<Item = (&'a str, &'a str)> {
        let later = self.bindings.range::<str, _>((Bound::Included(namespace), Bound::Unbounded));
        let pairs = later.flat_map(|(namespace, catalogs)| catalogs.iter().map(|catalog| (&**namespace, &**catalog)));
        pairs.skip_while(move |pair| *pair <= (namespace, catalog))
    }

    pub fn namespace<'a>(&'a self, name: &'a str) -> Namespace<'a> {
        Namespace {
            name,
            own: self.namespaces.get(name),
            bound: self.bindings.get(name),
            catalogs: &self.catalogs,
            extra: None,
        }
    }
}

impl FromIterator<Change> for Table {
    fn from_iter<I: IntoIterator<Item = Change>>(changes: I) -> Self {
        let mut table = Self::default();
        changes.into_iter().for_each(|change| table.apply(change));
        table
    }
}

/// What a name stands for in a namespace.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Lookup<'a> {
    /// With the catalog that it comes from, unless it is the namespace's own.
    Found(&'a Arc<Target>, Option<&'a str>),
    /// These two catalogs define it differently.
    Ambiguous(&'a str, &'a str),
    Unknown,
}

/// What the pods of one namespace may use.
#[derive(Clone, Copy)]
pub struct Namespace<'a> {
    pub name: &'a str,
    own: Option<&'a Scope>,
    bound: Option<&'a BTreeSet<Box<str>>>,
    catalogs: &'a Scopes,
    extra: Option<&'a Scope>,
}

impl<'a> Namespace<'a> {
    /// The same namespace, with access to the targets of `extra` as well.
    pub fn also_granting(self, extra: &'a Scope) -> Self {
        Self { extra: Some(extra), ..self }
    }

    /// The catalogs that it binds, whether or not they exist.
    pub fn catalogs(&self) -> impl Iterator<Item = &'a str> + use<'a> {
        self.bound.into_iter().flatten().map(|catalog| &**catalog)
    }

    fn scopes(&self) -> impl Iterator<Item = &'a Scope> + use<'a> {
        let catalogs = self.catalogs;
        self.own.into_iter().chain(self.catalogs().filter_map(|catalog| catalogs.get(catalog))).chain(self.extra)
    }

    /// The namespace's own mapping wins over any catalog's.
    pub fn lookup(&self, name: &str) -> Lookup<'a> {
        if let Some(target) = self.own.and_then(|own| own.get(name)) {
            return Lookup::Found(target, None);
        }
        let mut offered = self.catalogs().filter_map(|catalog| Some((catalog, self.catalogs.get(catalog)?.get(name)?)));
        let Some((first, target)) = offered.next() else { return Lookup::Unknown };
        match offered.find(|(_, other)| *other != target) {
            Some((second, _)) => Lookup::Ambiguous(first, second),
            None => Lookup::Found(target, Some(first)),
        }
    }

    /// Whether some mapping gives this very grant or xclbin, or this region for development.
    ///
    /// A catalog's mapping counts even where its name is taken: the binding is what gives access, and not the name.
    pub fn grants(&self, target: &Target) -> bool {
        self.scopes().any(|scope| scope.grants(target))
    }

    /// The resources for which some mapping grants this xclbin. They may repeat.
    pub(crate) fn xclbin_resources(&self, digest: Digest) -> impl Iterator<Item = &'a str> + use<'a> {
        self.scopes().flat_map(move |scope| scope.xclbin_resources(digest))
    }

    /// Whether some mapping resolves to `resource`, which is not a region.
    pub fn allows_resource(&self, resource: &str) -> bool {
        self.scopes().any(|scope| scope.allows_resource(resource))
    }

    /// The other namespace whose pods share the cards of this name. No mapping gives those.
    pub fn foreign_sharer<'r>(&self, resource: &'r str) -> Option<&'r str> {
        resource::shared_within(resource).filter(|sharer| *sharer != self.name)
    }

    /// What an entry of a choice stands for. `None` if that is unknown, ambiguous, or another choice.
    pub fn member_of_choice(&self, name: &str) -> Option<&'a Arc<Target>> {
        match self.lookup(name) {
            Lookup::Found(target, _) if !matches!(**target, Target::Choice(_)) => Some(target),
            _ => None,
        }
    }

    /// The resources, other than regions, that some mapping resolves to. They may repeat.
    pub(crate) fn plain_resources(&self) -> impl Iterator<Item = &'a str> + use<'a> {
        self.scopes().flat_map(Scope::plain_resources)
    }

    /// The functions that its mappings give now, so without those of [`Self::also_granting`]. They may repeat.
    pub(crate) fn function_grants(&self) -> impl Iterator<Item = Grant> + use<'a> {
        let targets = Self { extra: None, ..*self }.scopes().flat_map(Scope::granted_targets);
        targets.filter_map(|target| if let Target::Orchestrated(grant) = target { Some(*grant) } else { None })
    }

    /// The first `count` names that sort after `name`.
    pub fn names_after(&self, name: &str, count: usize) -> Vec<&'a str> {
        let names: BTreeSet<_> =
            self.scopes().flat_map(|scope| scope.after(name).take(count)).map(|(name, _)| name).collect();
        names.into_iter().take(count).collect()
    }

    /// The names most like `name`, nearest first. The work is bounded: only neighbours in sort order are compared.
    pub fn nearest(&self, name: &str, count: usize) -> Vec<&'a str> {
        const NEIGHBOURS: usize = 128;
        let name = crate::excerpt(name);
        let each_side = (NEIGHBOURS / self.scopes().count().max(1)).max(1);
        let before = BTreeSet::from_iter(
            self.scopes().flat_map(|scope| scope.before(&name).take(each_side)).map(|(other, _)| other),
        );
        let after = BTreeSet::from_iter(
            self.scopes().flat_map(|scope| scope.after(&name).take(each_side)).map(|(other, _)| other),
        );
        // Each scope gives at least one name, and a namespace may bind more catalogs than there are neighbours.
        let neighbours = before.into_iter().rev().take(NEIGHBOURS).chain(after.into_iter().take(NEIGHBOURS));
        // A tenant chooses how often this runs, and with what names. The textbook distance would take milliseconds.
        let from_name = osa::BatchComparator::new(name.chars());
        let ranked: BTreeSet<_> = neighbours.map(|other| (from_name.distance(other.chars()), other)).collect();
        ranked.into_iter().take(count).map(|(_, name)| name).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::samples::*;

    #[test]
    fn a_snapshot_shares_equal_scopes_and_never_alters_the_earlier_table() {
        let set = |namespace: &str, name: &str, afu| Change::Mapping {
            namespace: namespace.into(),
            name: name.into(),
            target: Some(preprogrammed(afu).into()),
        };
        let before = [set("same", "a", NLB0), set("changed", "a", NLB0), set("grown", "a", NLB0)];
        let after =
            [set("same", "a", NLB0), set("changed", "a", NLB3), set("grown", "a", NLB0), set("grown", "b", NLB3)];
        let (earlier, mut later) = (Table::from_iter(before.clone()), Table::default());
        after.chunks(3).for_each(|part| later.apply_sharing(part.to_vec(), &earlier));
        assert!(std::ptr::eq(earlier.namespaces.get("same").unwrap(), later.namespaces.get("same").unwrap()));
        assert_eq!((earlier, later), (Table::from_iter(before), Table::from_iter(after)));
    }

    #[test]
    fn swapped_letters_are_one_mistake_in_a_name_of_any_length() {
        for start in [String::new(), "x".repeat(62), "é".repeat(100)] {
            let names = ["abcd", "aaad", "zzzzzz"].map(|end| format!("{start}{end}"));
            let table = Table::from_iter(names.iter().map(|name| Change::Mapping {
                namespace: "team".into(),
                name: name.clone(),
                target: Some(preprogrammed(NLB0).into()),
            }));
            assert_eq!(table.namespace("team").nearest(&format!("{start}acbd"), 2), names[..2]);
        }
    }

    #[test]
    fn an_own_mapping_wins_and_only_catalogs_that_differ_are_ambiguous() {
        let (nlb0, nlb3) = (Arc::new(preprogrammed(NLB0)), Arc::new(preprogrammed(NLB3)));
        let mut table = Table::default();
        for (catalog, differing) in [("a", &nlb0), ("b", &nlb3)] {
            table.catalogs.set(catalog, "same", Some(nlb0.clone()));
            table.catalogs.set(catalog, "differs", Some(differing.clone()));
            table.catalogs.set(catalog, "own", Some(differing.clone()));
            table.bind("team", catalog, true);
        }
        table.namespaces.set("team", "own", Some(nlb3.clone()));
        let team = table.namespace("team");
        assert_eq!(team.lookup("same"), Lookup::Found(&nlb0, Some("a")));
        assert_eq!(team.lookup("differs"), Lookup::Ambiguous("a", "b"));
        assert_eq!(team.lookup("own"), Lookup::Found(&nlb3, None));
        assert_eq!(team.names_after("differs", 9), ["own", "same"]);
        assert!(team.allows_resource(AF_NLB0) && !table.namespace("other").allows_resource(AF_NLB0));
        assert_eq!(table.bindings_after("team", "a").collect::<Vec<_>>(), [("team", "b")]);

        table.bind("team", "a", false);
        assert_eq!(table.namespace("team").lookup("differs"), Lookup::Found(&nlb3, Some("b")));
    }
}
