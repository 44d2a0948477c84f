//! Finds the cards of a host.

use std::{
    collections::{BTreeMap, BTreeSet, HashMap},
    ffi::OsString,
    fs,
    io::ErrorKind,
    os::unix::fs::DirEntryExt,
    path::{Path, PathBuf},
    sync::Arc,
};

use gatefold_model::card::{Card, Fault, Reason};
use parking_lot::Mutex;

use crate::{
    Error,
    family::Family,
    intel::{DFL, Intel, OPAE},
    pci::{self, Function},
    sysfs,
};

/// A host's cards. Keep one and clone it: clones share what it remembers to make scans cheap.
#[derive(Clone)]
pub struct Host {
    root: Arc<Path>,
    families: Arc<[Box<dyn Family>]>,
    /// Whether a PCI function has supported IDs. A server has hundreds, too many to read each second. The key is name
    /// and inode, so a function that is removed and found again is read again.
    supported: Arc<Mutex<HashMap<(OsString, u64), bool>>>,
}

impl Host {
    /// `root` holds the host's `sys` and `dev`.
    pub fn new(root: impl Into<PathBuf>) -> Self {
        Self::with_families(root.into(), vec![Box::new(Intel::new(DFL)), Box::new(Intel::new(OPAE))])
    }

    pub(crate) fn with_families(root: PathBuf, families: Vec<Box<dyn Family>>) -> Self {
        Self { root: root.into(), families: families.into(), supported: Arc::default() }
    }

    pub fn root(&self) -> &Path {
        &self.root
    }

    /// The PCI addresses of the cards, sorted. Reads no register, so a hung card cannot block it.
    pub fn addresses(&self) -> Result<Vec<String>, Error> {
        let mut candidates = self.supported_functions()?;
        candidates.extend(self.bound_functions());
        let is_card = |address: &String| {
            let function = self.function(address);
            self.families.iter().any(|family| family.has_card(&function)) || self.intended_family(&function).is_some()
        };
        Ok(candidates.into_iter().filter(is_card).collect())
    }

    /// Scans one card, or returns `None` if it is gone. What is wrong with it is in the result. Opens no device.
    ///
    /// A load that starts in the middle of a scan can block that scan until the load ends.
    pub fn card(&self, address: &str) -> Option<Card> {
        let function = pci::is_address(address).then(|| self.function(address))?;
        self.families.iter().find_map(|family| family.scan(&function)).or_else(|| self.driverless_card(&function))
    }

    pub fn cards(&self) -> Result<Vec<Card>, Error> {
        Ok(self.addresses()?.iter().filter_map(|address| self.card(address)).collect())
    }

    /// Further facts about a card, for people to read. Opens no device.
    pub fn attributes(&self, card: &Card) -> BTreeMap<&'static str, String> {
        let function = self.function(&card.pci_address);
        let mut attributes = self.family(card).map(|family| family.attributes(&function)).unwrap_or_default();
        let files = [
            ("pciVendor", "vendor"),
            ("pciDevice", "device"),
            ("pciClass", "class"),
            ("localCpus", "local_cpulist"),
            ("virtualFunctions", "sriov_numvfs"),
            ("maxVirtualFunctions", "sriov_totalvfs"),
        ];
        attributes
            .extend(files.iter().filter_map(|(name, file)| Some((*name, sysfs::read(&function.dir.join(file)).ok()?))));
        attributes.extend(function.dir.canonicalize().map(|path| ("sysfsPath", path.display().to_string())));
        attributes
    }

    pub(crate) fn function(&self, address: &str) -> Function<'_> {
        Function::new(&self.root, address)
    }

    pub(crate) fn family(&self, card: &Card) -> Result<&dyn Family, Error> {
        let family = self.families.iter().find(|family| family.name() == card.driver);
        family.map(Box::as_ref).ok_or_else(|| Error::refused(&card.pci_address, "has no supported driver"))
    }

    fn supported_functions(&self) -> Result<BTreeSet<String>, Error> {
        let dir = self.root.join(pci::DEVICES);
        let entries = match fs::read_dir(&dir) {
            Ok(entries) => entries,
            // A host can lack a PCI bus. A root without `sys` is a mistake.
            Err(error) if error.kind() == ErrorKind::NotFound && self.root.join("sys").is_dir() => {
                return Ok(BTreeSet::new());
            }
            Err(error) => return Err(Error::io("list", &dir)(error)),
        };
        let known = std::mem::take(&mut *self.supported.lock());
        let (mut seen, mut addresses) = (HashMap::with_capacity(known.len()), BTreeSet::new());
        for entry in entries {
            let entry = entry.map_err(Error::io("list", &dir))?;
            let key = (entry.file_name(), entry.ino());
            let address = key.0.to_string_lossy();
            let read = || Some(self.supports(self.function(&address).ids()?));
            let Some(supported) = known.get(&key).copied().or_else(read) else { continue };
            if supported {
                addresses.insert(address.into_owned());
            }
            seen.insert(key, supported);
        }
        *self.supported.lock() = seen;
        Ok(addresses)
    }

    /// Finds cards of any vendor, provided that one of the drivers took them.
    fn bound_functions(&self) -> impl Iterator<Item = String> {
        let classes = self.root.join("sys/class");
        let links = self.families.iter().flat_map(move |family| sysfs::children(&classes.join(family.class()), ""));
        links.filter_map(|link| {
            fs::read_link(link).ok()?.to_str()?.rsplit('/').find(|part| pci::is_address(part)).map(str::to_owned)
        })
    }

    fn supports(&self, ids: pci::Ids) -> bool {
        self.families.iter().any(|family| family.supports(ids))
    }

    /// The family that should have this function, if it is a card's main one. One whose driver is loaded is preferred.
    fn intended_family(&self, function: &Function) -> Option<&dyn Family> {
        let ids = function.ids()?;
        let is_secondary = function.physical().is_some()
            || function.first_sibling().and_then(|first| first.ids()).is_some_and(|ids| self.supports(ids));
        let families = self.families.iter().filter(|family| !is_secondary && family.supports(ids));
        families.min_by_key(|family| !self.root.join(pci::DRIVERS).join(family.pci_driver()).exists()).map(Box::as_ref)
    }

    fn driverless_card(&self, function: &Function) -> Option<Card> {
        let family = self.intended_family(function)?;
        let (address, wanted) = (&function.address, family.pci_driver());
        let message = match function.driver() {
            None => format!("no driver is bound to {address}; it needs {wanted}"),
            Some(driver) if driver == wanted => format!("{driver} shows no management device or port for {address}"),
            Some(driver) => format!("{address} is bound to {driver}, not {wanted}"),
        };
        Some(Card {
            pci_address: address.clone(),
            driver: family.name().to_owned(),
            model: family.model(function),
            numa_node: function.number("numa_node"),
            fault: Some(Fault::new(Reason::NoDriver, message)),
            ..Card::default()
        })
    }
}

#[cfg(test)]
mod tests {
    use gatefold_model::card::{Afu, Port};

    use super::*;
    use crate::fixture::{CARD, INTERFACE, NLB0, Tree};

    #[test]
    fn both_drivers_describe_the_same_card() {
        for (tree, driver, prefix) in [(Tree::dfl(), "dfl", "/dev/dfl"), (Tree::opae(), "opae", "/dev/intel-fpga")] {
            let port = Port {
                number: 0,
                pci_address: CARD.into(),
                node: format!("{prefix}-port.0"),
                afu: Afu::Loaded(NLB0.parse().unwrap()),
                ..Port::default()
            };
            let card = Card {
                pci_address: CARD.into(),
                driver: driver.into(),
                model: Some("Intel PAC with Arria 10 GX".into()),
                interface: INTERFACE.parse().ok(),
                numa_node: Some(1),
                management_node: Some(format!("{prefix}-fme.0")),
                ports: vec![port],
                ..Card::default()
            };
            assert_eq!(tree.host.cards().unwrap(), [card]);
        }
    }

    #[test]
    fn padding_capitals_and_an_unknown_numa_node_are_understood() {
        let tree = Tree::dfl();
        tree.write(tree.port("afu_id"), &format!("{}\n\0\0\0", NLB0.to_uppercase()));
        tree.write(tree.pci(CARD).join("numa_node"), "-1");
        assert_eq!((tree.card().ports[0].afu.id(), tree.card().numa_node), (NLB0.parse().ok(), None));
    }

    #[test]
    fn the_port_of_a_virtual_function_belongs_to_its_parents_card() {
        let tree = Tree::dfl();
        tree.add_virtual("0000:05:00.1", 7, 1);
        let cards = tree.host.cards().unwrap();
        let ports: Vec<_> = cards[0].ports.iter().map(|port| (port.number, &*port.pci_address, &*port.node)).collect();
        assert_eq!(ports, [(0, CARD, "/dev/dfl-port.0"), (1, "0000:05:00.1", "/dev/dfl-port.7")]);
        assert_eq!((cards.len(), tree.host.card("0000:05:00.1")), (1, None));
    }

    #[test]
    fn a_virtual_function_in_a_guest_is_a_card_without_management() {
        let tree = Tree::dfl();
        tree.add_virtual("0000:00:07.0", 7, 0);
        fs::remove_dir_all(tree.pci(CARD)).unwrap();
        let [card] = &tree.host.cards().unwrap()[..] else { panic!("expected one card") };
        assert_eq!((&*card.pci_address, card.ports.len()), ("0000:00:07.0", 1));
        assert_eq!((&card.management_node, card.interface, &card.fault), (&None, None, &None));
    }

    #[test]
    fn further_functions_of_a_card_and_other_devices_are_not_cards() {
        let tree = Tree::dfl();
        fs::create_dir_all(tree.add_function("0000:05:00.1", "0xbcce").join("fpga_region/region5")).unwrap();
        tree.add_function("0000:05:00.2", "0xbcce");
        tree.add_function("0000:07:00.0", "0x1572");
        assert_eq!(tree.host.addresses().unwrap(), [CARD]);
        assert_eq!(tree.host.card("../devices/0000:05:00.0"), None);
    }

    #[test]
    fn a_card_is_reported_without_its_driver_and_follows_it_under_new_numbers() {
        let tree = Tree::dfl();
        assert_eq!(tree.card().fault, None);
        fs::remove_dir_all(tree.pci(CARD).join("fpga_region")).unwrap();
        let fault = tree.host.cards().unwrap()[0].fault.clone().unwrap();
        assert_eq!(fault.to_string(), "NoDriver: no driver is bound to 0000:05:00.0; it needs dfl-pci");
        tree.add_dfl(CARD, 3);
        assert_eq!((tree.card().fault, &*tree.card().ports[0].node), (None, "/dev/dfl-port.3"));
    }

    #[test]
    fn a_card_of_unknown_ids_is_found_through_its_driver() {
        let tree = Tree::dfl();
        tree.write(tree.pci(CARD).join("vendor"), "0x1c2c");
        assert_eq!(tree.host.addresses().unwrap(), [CARD]);
        assert_eq!(tree.card().model, None);
    }

    #[test]
    fn a_root_without_sys_is_an_error_and_one_without_pci_has_no_cards() {
        let dir = tempfile::tempdir().unwrap();
        assert!(Host::new(dir.path()).cards().unwrap_err().to_string().contains("sys/bus/pci/devices"));
        fs::create_dir(dir.path().join("sys")).unwrap();
        assert_eq!(Host::new(dir.path()).cards().unwrap(), []);
    }
}
