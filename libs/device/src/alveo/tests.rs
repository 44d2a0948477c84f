use std::fs;

use super::*;
use crate::{Host, configured::Configured, fixture::Tree};

const U55C: &str = "xilinx_u55c_gen3x16_xdma_base_3";
const U30_SHELL: &str = "xilinx_u30_gen3x4_base_2";
const USER: &str = "0000:81:00.1";
const SECOND: &str = "0000:82:00.1";

fn add_user(tree: &Tree, address: &str, minor: u32, shell: &str, serial: &str) {
    let device = if name::is_u30(shell) { "0x513d" } else { "0x505d" };
    tree.add_files(address, &[("vendor", "0x10ee"), ("device", device), ("user_pf", ""), ("ready", "0x1")]);
    tree.add_files(address, &[("dev_offline", "0"), ("rom.u.3/VBNV", shell), ("rom.u.3/timestamp", "0")]);
    tree.add_files(address, &[("xmc.u.9/serial_num", serial), (&format!("drm/renderD{minor}/dev"), "")]);
    tree.add_node(&format!("/dev/dri/renderD{minor}"));
}

fn add_management(tree: &Tree) {
    let files = [("vendor", "0x10ee"), ("device", "0x505c"), ("mgmt_pf", ""), ("ready", "1"), ("instance", "33024")];
    tree.add_files("0000:81:00.0", &files);
    tree.add_node("/dev/xclmgmt33024");
}

fn host(tree: &Tree, settings: Settings) -> Host {
    Host::with_settings(tree.host.root().into(), Some(settings), Configured::default())
}

/// Each device as `<ID> <resource> <nodes> <reason>`.
fn offered(host: &Host) -> Vec<String> {
    let describe = |card: &Card, device: &FixedDevice| {
        let reason = card.first_fault().map_or("Healthy".to_owned(), |fault| fault.reason.to_string());
        format!("{} {} {} {reason}", device.id, device.resource, device.nodes.join(","))
    };
    let cards = host.cards().unwrap();
    cards.iter().flat_map(|card| card.fixed_devices.iter().map(|device| describe(card, device))).collect()
}

#[test]
fn a_card_is_its_user_function_and_comes_with_its_management_node_only_on_request() {
    let tree = Tree::empty();
    add_user(&tree, USER, 128, U55C, "A");
    add_management(&tree);
    tree.add_files(USER, &[("dma.qdma.u.5/x", "")]);
    tree.add_node("/dev/xfpga/dma.qdma.u33025.0");
    let start = format!("{USER} amd.com/{U55C}-0 /dev/dri/renderD128,/dev/xfpga/dma.qdma.u33025.0");
    assert_eq!(tree.host.addresses().unwrap(), [USER]);
    assert_eq!(offered(&tree.host), [format!("{start} Healthy")]);
    let generous = host(&tree, Settings { management_node: true, ..Settings::default() });
    assert_eq!(offered(&generous), [format!("{start},/dev/xclmgmt33024 Healthy")]);
    assert_eq!(Host::with_settings(tree.host.root().into(), None, Configured::default()).cards().unwrap(), []);
}

#[test]
fn a_bad_value_is_a_fault_of_that_card_alone_which_names_the_file() {
    let tree = Tree::empty();
    add_user(&tree, USER, 128, U55C, "A");
    add_user(&tree, SECOND, 129, U55C, "B");
    add_management(&tree);
    for (file, value, reason) in [
        ("ready", &b"0x0"[..], Reason::NotReady),
        ("../0000:81:00.0/ready", b"0", Reason::NotReady),
        ("ready", b"", Reason::Unreadable),
        ("dev_offline", b"-19", Reason::NotReady),
        ("rom.u.3/VBNV", b"", Reason::Unreadable),
        ("rom.u.3/VBNV", b"xilinx\xff\xfe", Reason::Unreadable),
        ("rom.u.3/timestamp", b"soon", Reason::Unreadable),
    ] {
        let path = tree.pci(USER).join(file);
        let good = fs::read(&path).unwrap();
        fs::write(&path, value).unwrap();
        let cards = tree.host.cards().unwrap();
        let fault = cards[0].fault.clone().unwrap();
        assert!(fault.reason == reason && fault.message.contains(sysfs::name(&path)), "{file}: {fault}");
        assert_eq!((&cards[1].fault, cards[1].fixed_devices.len()), (&None, 1));
        fs::write(&path, good).unwrap();
    }
    fs::remove_dir_all(tree.pci(USER).join("drm")).unwrap();
    assert!(tree.host.card(USER).unwrap().fault.unwrap().message.ends_with("drm/renderD* is missing"));
}

#[test]
fn the_temperature_is_the_fpgas_own() {
    let tree = Tree::empty();
    add_user(&tree, USER, 128, U55C, "A");
    let set = |file, value| tree.write(tree.pci(USER).join("hwmon/hwmon7").join(file), value);
    for (file, value) in [("temp1_label", "PCB TOP FRONT"), ("temp1_input", "70000"), ("temp4_label", "FPGA TEMP")] {
        set(file, value);
    }
    set("temp4_input", "41000");
    set("power1_input", "18500000");
    let sensors = tree.host.card(USER).unwrap().sensors;
    assert_eq!((sensors.temperature_celsius, sensors.power_watts), (Some(41.0), Some(18.5)));
}

#[test]
fn a_card_without_a_driver_or_a_shell_is_listed_and_other_devices_of_its_vendor_are_not() {
    let tree = Tree::empty();
    tree.add_files("0000:00:1d.0", &[("vendor", "0x1d0f"), ("device", "0x1042")]);
    tree.add_files("0000:00:05.0", &[("vendor", "0x1d0f"), ("device", "0xec20")]);
    add_management(&tree);
    let [f1, blank] = &tree.host.cards().unwrap()[..] else { panic!("expected two cards") };
    assert_eq!(f1.fault.as_ref().unwrap().to_string(), "NoDriver: no driver is bound to 0000:00:1d.0; it needs xocl");
    assert!(blank.note.as_ref().unwrap().contains("no user function"));
    assert!(tree.host.recover(f1).unwrap_err().to_string().contains("does not program"));
}

#[test]
fn a_u30_is_named_and_counted_as_the_settings_say() {
    let tree = Tree::empty();
    add_user(&tree, USER, 128, U30_SHELL, "A");
    add_user(&tree, SECOND, 129, U30_SHELL, "A");
    assert_eq!(
        offered(&tree.host),
        [format!("{USER} amd.com/ama_u30 /dev/dri/renderD128,/dev/dri/renderD129 Healthy")]
    );
    let apart = Settings { u30_name: U30Name::ExactName, u30_unit: U30Unit::Device, ..Settings::default() };
    assert_eq!(
        offered(&host(&tree, apart)),
        [(USER, 128), (SECOND, 129)].map(|(id, n)| format!("{id} amd.com/{U30_SHELL}-0 /dev/dri/renderD{n} Healthy"))
    );
}

#[test]
fn half_of_a_u30_is_never_offered_as_a_card() {
    let tree = Tree::empty();
    let healthy = || offered(&tree.host).iter().filter(|device| device.ends_with("Healthy")).count();
    add_user(&tree, USER, 128, U30_SHELL, "A");
    add_user(&tree, SECOND, 129, U30_SHELL, "");
    assert_eq!(healthy(), 0);
    for (address, minor) in [(SECOND, 130), (USER, 131)] {
        fs::remove_dir_all(tree.pci(address)).unwrap();
        add_user(&tree, address, minor, U30_SHELL, "A");
        assert_eq!(healthy(), 1);
        tree.add_files(address, &[("ready", "0x0")]);
        assert_eq!(healthy(), 0);
        fs::remove_dir_all(tree.pci(address)).unwrap();
        assert_eq!(healthy(), 0);
        add_user(&tree, address, minor, U30_SHELL, "A");
    }
}
