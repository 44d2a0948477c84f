//! The guarded load.
//!
//! The port's record says `Loading` from before the driver is called until the result is verified, so a crash at any
//! point leaves no record that would let a later load be skipped.

use gatefold_bitstream::Bitstream;
use gatefold_model::{
    card::{Afu, Card, Port},
    id::Digest,
};

use crate::{
    Error, Host, LoadError, Record, Records, boot_id,
    control::{find_port, management_node},
    family::Rejection,
};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Outcome {
    Loaded,
    AlreadyLoaded,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct LoadOptions {
    /// Load even if the port [`holds`] the file.
    pub force_reload: bool,
    /// Kept in the port's [`Record`].
    pub from_tenant: bool,
}

/// Whether this very file was loaded into the port since the host booted, and the port as scanned in `card` still
/// shows its function. A record that cannot be read proves nothing. Opens no device.
pub fn holds(records: &Records, card: &Card, port: u32, digest: Digest) -> bool {
    let Ok(Some(Record::Loaded { digest: loaded, afu, boot_id: boot, .. })) = records.get(&card.pci_address, port)
    else {
        return false;
    };
    loaded == digest
        && find_port(card, port).is_ok_and(|port| port.afu == Afu::Loaded(afu))
        && boot_id().is_ok_and(|now| now == boot)
}

impl Host {
    /// What [`Self::load`] would do to the card as scanned. Opens nothing, so it cannot tell that a port is in use.
    pub fn check_load(
        &self,
        records: &Records,
        card: &Card,
        port: u32,
        bitstream: &Bitstream,
        force_reload: bool,
    ) -> Result<Outcome, Error> {
        self.programmer(card)?;
        check_interface(card, bitstream)?;
        if !force_reload && holds(records, card, port, bitstream.digest()) {
            return Ok(Outcome::AlreadyLoaded);
        }
        self.check_dependants(card)?;
        check_port(card, find_port(card, port)?)?;
        Ok(Outcome::Loaded)
    }

    /// Loads a bitstream into a port that no process holds open, and verifies it. Blocks until the load ends.
    ///
    /// A port that [`holds`] the file is not even opened, unless `force_reload` is set.
    pub fn load(
        &self,
        records: &Records,
        card: &Card,
        port: u32,
        bitstream: &Bitstream,
        LoadOptions { force_reload, from_tenant }: LoadOptions,
    ) -> Result<Outcome, LoadError> {
        let card = &self.rescan(card)?;
        if self.check_load(records, card, port, bitstream, force_reload)? == Outcome::AlreadyLoaded {
            return Ok(Outcome::AlreadyLoaded);
        }
        let (address, digest, afu) = (&card.pci_address, bitstream.digest(), bitstream.afu());
        let (family, target, boot_id) = (self.programmer(card)?, find_port(card, port)?, boot_id()?);

        // First, since merely closing the port again would reset them.
        let _dependants = self.lock_dependants(card)?;
        // Held until the record is final, which also keeps any other loader from writing it.
        let _exclusive = self.open_exclusively(target)?;
        let (management_path, management) = self.open_management(card)?;
        family.clear_errors(&self.function(&target.pci_address), target)?;
        if let Some(clocks) = bitstream.user_clocks() {
            tracing::warn!(card = %address, port, %digest, "the bitstream asks for user clocks ({clocks}), which are not set");
        }

        let previous = records.get(address, port).unwrap_or(Some(Record::Loading));
        records.set(address, port, &Record::Loading)?;
        let result = family.program(&self.function(address), &management, port, bitstream.payload());
        let now = self.card(address).and_then(|card| card.ports.into_iter().find(|other| other.number == port));

        let cause = match result {
            Ok(()) if now.as_ref().is_some_and(|now| now.afu == Afu::Loaded(afu)) => {
                let record = Record::Loaded { digest, afu, boot_id, from_tenant };
                records.set(address, port, &record).map_err(LoadError::Unrecorded)?;
                return Ok(Outcome::Loaded);
            }
            Ok(()) => format!("the port should hold function {afu}, but {}", describe(now.as_ref())),
            Err(rejection) if came_before_the_load(&rejection) && now.is_some_and(|now| now.afu == target.afu) => {
                match previous {
                    Some(record) => records.set(address, port, &record)?,
                    None => records.remove(address, port)?,
                }
                return Err(Error::io("start a load through", &management_path)(rejection.error).into());
            }
            Err(Rejection { error, status }) if status.is_empty() => error.to_string(),
            Err(Rejection { error, status }) => format!("{status} ({error})"),
        };
        Err(LoadError::Failed { card: address.clone(), port, digest, cause })
    }
}

fn check_interface(card: &Card, bitstream: &Bitstream) -> Result<(), Error> {
    management_node(card)?;
    let address = card.pci_address.clone();
    match (card.interface, &card.fault) {
        (Some(found), _) if found == bitstream.interface() => Ok(()),
        (Some(found), _) => Err(Error::WrongInterface { card: address, found, bitstream: bitstream.interface() }),
        (None, Some(fault)) => Err(Error::Faulty { card: address, fault: fault.clone() }),
        (None, None) => Err(Error::refused(&address, "has no interface ID, so it takes no bitstreams")),
    }
}

/// Refuses a load that could not be verified, since its failure would be blamed on the bitstream.
fn check_port(card: &Card, port: &Port) -> Result<(), Error> {
    let (address, number) = (&card.pci_address, port.number);
    match (port.afu, &port.fault) {
        (Afu::Loaded(_), _) => Ok(()),
        (Afu::Disabled, _) if card.loading => Err(Error::Loading { card: address.clone() }),
        // The driver counts how often a port was disabled, so not even a good load enables it again.
        (Afu::Disabled, _) => {
            Err(Error::refused(address, format!("has port {number} disabled; run `kubectl fpga card recover`")))
        }
        (Afu::Absent, Some(fault)) => Err(Error::Faulty { card: address.clone(), fault: fault.clone() }),
        (Afu::Absent, None) => {
            Err(Error::refused(address, format!("shows no AFU ID on port {number}, so a load could not be verified")))
        }
    }
}

/// Whether the error is one that the drivers give while they check and copy the request.
fn came_before_the_load(rejection: &Rejection) -> bool {
    use libc::{EBUSY, EFAULT, EINVAL, ENOMEM, ENOTTY, EPERM};
    matches!(rejection.error.raw_os_error(), Some(EBUSY | EFAULT | EINVAL | ENOMEM | ENOTTY | EPERM))
}

fn describe(port: Option<&Port>) -> String {
    match port {
        None => "it is gone".to_owned(),
        Some(Port { afu: Afu::Loaded(id), .. }) => format!("it holds {id}"),
        Some(Port { fault: Some(fault), .. }) => fault.message.clone(),
        Some(_) => "it shows none".to_owned(),
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::fixture::{CARD, INTERFACE, NLB0, NLB3, Tree, gbs};

    fn load(tree: &Tree, bitstream: &Bitstream, force_reload: bool) -> Result<Outcome, LoadError> {
        let options = LoadOptions { force_reload, from_tenant: false };
        tree.programmable_host().load(&tree.records, &tree.card(), 0, bitstream, options)
    }

    #[test]
    fn a_load_is_skipped_only_for_the_same_file_in_the_same_boot_with_its_function_showing() {
        let (tree, nlb3) = (Tree::dfl(), gbs(INTERFACE, NLB3, NLB3));
        let reloads = |force| load(&tree, &nlb3, force).unwrap() == Outcome::Loaded;
        assert!(reloads(false));
        assert_eq!(tree.card().ports[0].afu, Afu::Loaded(nlb3.afu()));
        assert!(!reloads(false));
        assert!(reloads(true));

        let loaded = |digest, boot_id| Record::Loaded { digest, afu: nlb3.afu(), boot_id, from_tenant: false };
        let another_build = loaded(Digest([0; 32]), boot_id().unwrap());
        for record in [another_build, loaded(nlb3.digest(), "earlier".into()), Record::Tenant, Record::Loading] {
            tree.records.set(CARD, 0, &record).unwrap();
            assert!(reloads(false), "{record:?}");
        }
        tree.write(tree.port("afu_id"), NLB0);
        assert!(reloads(false));
    }

    #[test]
    fn a_bitstream_for_another_interface_is_refused_before_any_device_is_opened() {
        let tree = Tree::dfl();
        std::fs::remove_dir_all(tree.host.root().join("dev")).unwrap();
        let result = load(&tree, &gbs(NLB0, NLB3, NLB3), false);
        assert!(matches!(result, Err(LoadError::Untouched(Error::WrongInterface { .. }))), "{result:?}");
        assert_eq!(tree.records.get(CARD, 0).unwrap(), None);
    }

    #[test]
    fn a_failed_or_unverified_load_leaves_the_port_recorded_as_loading() {
        for (payload, expected) in [("corrupt", "reconfig CRC error".to_owned()), (NLB0, format!("it holds {NLB0}"))] {
            let tree = Tree::dfl();
            let result = load(&tree, &gbs(INTERFACE, NLB3, payload), false);
            assert!(matches!(&result, Err(LoadError::Failed { cause, .. }) if cause.contains(&expected)), "{result:?}");
            assert_eq!(tree.records.get(CARD, 0).unwrap(), Some(Record::Loading));
        }
    }

    #[test]
    fn a_request_that_the_driver_does_not_take_keeps_the_record() {
        for record in [None, Some(Record::Tenant)] {
            let tree = Tree::dfl();
            record.iter().for_each(|record| tree.records.set(CARD, 0, record).unwrap());
            // The real ioctl, which a plain file answers with ENOTTY.
            let result =
                tree.host.load(&tree.records, &tree.card(), 0, &gbs(INTERFACE, NLB3, NLB3), LoadOptions::default());
            assert!(matches!(result, Err(LoadError::Untouched(Error::Io { .. }))), "{result:?}");
            assert_eq!(tree.records.get(CARD, 0).unwrap(), record);
        }
    }

    #[test]
    fn a_port_that_could_not_show_the_result_is_not_loaded() {
        let tree = Tree::dfl();
        for (afu, loading, why) in [
            (Afu::Disabled, false, "card recover"),
            (Afu::Disabled, true, "is loading"),
            (Afu::Absent, false, "could not be verified"),
        ] {
            let mut card = Card { loading, ..tree.card() };
            card.ports[0].afu = afu;
            let error = tree.host.check_load(&tree.records, &card, 0, &gbs(INTERFACE, NLB3, NLB3), true).unwrap_err();
            assert!(error.to_string().contains(why), "{error}");
        }
    }
}
