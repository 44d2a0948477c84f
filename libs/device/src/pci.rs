//! PCI functions, as sysfs shows them whichever driver has them.

use std::path::{Path, PathBuf};

use crate::sysfs;

pub const DEVICES: &str = "sys/bus/pci/devices";
pub const DRIVERS: &str = "sys/bus/pci/drivers";

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Ids {
    pub vendor: u16,
    pub device: u16,
}

pub struct Function<'a> {
    /// Holds the host's `sys` and `dev`.
    pub root: &'a Path,
    pub address: String,
    pub dir: PathBuf,
}

impl<'a> Function<'a> {
    pub fn new(root: &'a Path, address: &str) -> Self {
        Self { root, address: address.to_owned(), dir: root.join(DEVICES).join(address) }
    }

    pub fn ids(&self) -> Option<Ids> {
        Some(Ids { vendor: self.number("vendor")?, device: self.number("device")? })
    }

    pub fn number<T: TryFrom<u64>>(&self, attribute: &str) -> Option<T> {
        sysfs::number(&self.dir.join(attribute))?.try_into().ok()
    }

    pub fn driver(&self) -> Option<String> {
        sysfs::link_name(&self.dir.join("driver"))
    }

    /// The function that this SR-IOV function belongs to. A guest sees none.
    pub fn physical(&self) -> Option<Self> {
        self.linked("physfn").filter(|function| function.dir.exists())
    }

    pub fn virtuals(&self) -> Vec<Self> {
        (0..).map_while(|index: u16| self.linked(&format!("virtfn{index}"))).collect()
    }

    /// Function 0 of the same device, unless this is it.
    pub fn first_sibling(&self) -> Option<Self> {
        let (device, function) = self.address.rsplit_once('.')?;
        (function != "0").then(|| Self::new(self.root, &format!("{device}.0")))
    }

    fn linked(&self, link: &str) -> Option<Self> {
        Some(Self::new(self.root, &sysfs::link_name(&self.dir.join(link))?))
    }
}

/// Whether `text` looks like `0000:b1:00.0`. The domain can be longer.
pub fn is_address(text: &str) -> bool {
    let shape: String = text.chars().map(|c| if c.is_ascii_hexdigit() { '0' } else { c }).collect();
    shape.strip_suffix("0000:00:00.0").is_some_and(|domain| domain.bytes().all(|digit| digit == b'0'))
}
