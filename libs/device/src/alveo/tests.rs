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
    tree.add_files(address, &[("device_bad_state", "0")]);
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
        ("device_bad_state", b"1", Reason::Wedged),
        ("device_bad_state", b"", Reason::Unreadable),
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
fn a_qdma_node_is_required_only_of_a_driver_that_makes_one() {
    let tree = Tree::empty();
    add_user(&tree, USER, 128, U55C, "A");
    tree.add_files(USER, &[("dma.qdma.u.5/uevent", "")]);
    assert_eq!(offered(&tree.host), [format!("{USER} amd.com/{U55C}-0 /dev/dri/renderD128 Healthy")]);
    tree.add_files(USER, &[("dma.qdma.u.5/xrt_user/xfpga!dma.qdma.u33025.0/dev", "234:0")]);
    assert!(tree.host.card(USER).unwrap().fault.unwrap().message.ends_with("dma.qdma.u33025.0 is missing"));
}

/// The reading of a card with these files below `dir`, and with this limit on its management function.
fn reading(dir: &str, files: &[(&str, &str)], limit: &str) -> Reading {
    let (tree, management) = (Tree::empty(), "0000:81:00.0");
    files.iter().for_each(|(file, value)| tree.write(tree.pci(USER).join(dir).join(file), value));
    tree.add_files(USER, &[("xmc.u.9/scaling_critical_temp_threshold", "0")]);
    tree.add_files(management, &[("xmc.m.8/scaling_critical_temp_threshold", limit)]);
    telemetry::read(&tree.pci(USER), Some(&tree.pci(management)))
}

fn summary(Reading { sensors, fault, .. }: Reading) -> (Option<f64>, Option<f64>, Option<Reason>) {
    (sensors.temperature_celsius, sensors.power_watts, fault.map(|fault| fault.reason))
}

#[test]
fn the_temperature_is_the_fpgas_own_and_has_a_limit_even_if_the_card_states_none() {
    for (degrees, limit, is_hot) in [
        (41, "N/A", false),
        (96, "N/A", false),
        (97, "N/A", true),
        (120, "0", true),
        (90, "90", true),
        (99, "105", false),
    ] {
        let input = format!("{degrees}000");
        let files = [
            ("temp1_label", "PCB TOP FRONT"),
            ("temp1_input", "130000"),
            ("temp4_label", "FPGA TEMP"),
            ("temp4_input", &input),
            ("power1_label", "POWER"),
            ("power1_input", "18500000"),
        ];
        let expected = (Some(f64::from(degrees)), Some(18.5), is_hot.then_some(Reason::Overheated));
        assert_eq!(summary(reading("hwmon/hwmon7", &files, limit)), expected, "limit {limit}");
    }
}

#[test]
fn a_versal_card_states_its_own_units_and_its_limits_in_either_order() {
    let read = |input, exponent, [warning, critical]: [&str; 2]| {
        let files = [
            ("temp1_label", "vccint"),
            ("temp1_input", "105"),
            ("temp1_unitm", "0"),
            ("temp2_label", "device"),
            ("temp2_input", input),
            ("temp2_unitm", exponent),
            ("temp2_upper_warn", warning),
            ("temp2_upper_critical", critical),
            ("power1_label", "12v_pex"),
            ("power1_input", "9"),
            ("power2_label", "Total Power"),
            ("power2_input", "23"),
            ("power2_unitm", "0"),
        ];
        summary(reading("hwmon/hwmon7", &files, "N/A"))
    };
    for limits in [["88", "92"], ["92", "88"]] {
        assert_eq!(read("91", "0", limits), (Some(91.0), Some(23.0), None));
        assert_eq!(read("92", "0", limits).2, Some(Reason::Overheated));
    }
    assert_eq!(read("45500", "-3", ["88000", "97000"]), (Some(45.5), Some(23.0), None));
    assert_eq!(read("97", "0", ["0", "0"]).2, Some(Reason::Overheated));
    assert_eq!(read("45", "soon", ["88", "97"]), (None, Some(23.0), None));
}

#[test]
fn only_an_uncorrectable_memory_error_is_a_fault() {
    for (bank, enabled, status, count, has_failed) in [
        ("mig.u.4", "1", "0", "0", false),
        ("mig.u.4", "1", "2", "0", false),
        ("mig.u.4", "1", "1", "0", true),
        ("mig.u.4", "0", "1", "0", false),
        ("mig.u.4", "1", "4294967295", "0", false),
        ("mig.hbm.u.5", "1", "3", "7", true),
        ("mig.hbm.u.5", "1", "3", "4294967295", false),
    ] {
        let files = [("ecc_enabled", enabled), ("ecc_status", status), ("ecc_ue_cnt", count)];
        let Reading { sensors, fault, .. } = reading(bank, &files, "N/A");
        let names_bank = fault.is_some_and(|it| it.reason == Reason::MemoryError && it.message.contains(bank));
        assert_eq!((names_bank, sensors.error_registers_set), (has_failed, has_failed.into()), "{files:?}");
    }
}

#[test]
fn a_card_whose_sensors_do_not_answer_is_healthy_and_its_health_is_still_read() {
    let tree = Tree::empty();
    add_user(&tree, USER, 128, U55C, "A");
    tree.add_files(USER, &[("hwmon/hwmon7/temp4_label", "FPGA TEMP")]);
    // Opening a pipe blocks until it has a writer.
    let input = tree.pci(USER).join("hwmon/hwmon7/temp4_input");
    assert!(std::process::Command::new("mkfifo").arg(&input).status().unwrap().success());
    let card = tree.host.card(USER).unwrap();
    assert_eq!((card.fault, card.sensors.temperature_celsius), (None, None));
    tree.add_files(USER, &[("device_bad_state", "1")]);
    assert_eq!(tree.host.card(USER).unwrap().fault.unwrap().reason, Reason::Wedged);
    drop(fs::File::options().write(true).open(input).unwrap());
}

#[test]
fn a_card_without_a_driver_is_listed_once_with_the_driver_that_it_needs() {
    for (devices, listed, model, driver) in [
        (&["0x500c", "0x500d"][..], 1, Some("AMD Alveo U280"), "xocl"),
        (&["0x5048", "0x5049"], 1, Some("AMD VCK5000"), "xocl"),
        (&["0x6a90", "0x6a8f"], 0, None, "xocl"),
        (&["0x505c"], 0, Some("AMD Alveo U55C"), "xclmgmt"),
        (&["0xd004"], 0, Some("AMD Alveo U250"), "xclmgmt"),
    ] {
        let (tree, address) = (Tree::empty(), |number: usize| format!("0000:3b:00.{number}"));
        for (number, device) in devices.iter().enumerate() {
            tree.add_files(&address(number), &[("vendor", "0x10ee"), ("device", device)]);
        }
        // A V80 and a design of the user's own are no business of XRT's.
        tree.add_files("0000:21:00.0", &[("vendor", "0x10ee"), ("device", "0x50b4")]);
        tree.add_files("0000:22:00.0", &[("vendor", "0x10ee"), ("device", "0x7024")]);
        let [card] = &tree.host.cards().unwrap()[..] else { panic!("expected one card for {devices:?}") };
        let expected = format!("NoDriver: no driver is bound to {}; it needs {driver}", address(listed));
        assert_eq!((card.model.as_deref(), card.fault.as_ref().unwrap().to_string()), (model, expected));
    }
}

#[test]
fn a_card_with_its_factory_image_says_so() {
    let tree = Tree::empty();
    tree.add_files("0000:3b:00.0", &[("vendor", "0x10ee"), ("device", "0xd020"), ("mgmt_pf", "")]);
    let card = tree.host.card("0000:3b:00.0").unwrap();
    assert!(card.fault.is_none() && card.fixed_devices.is_empty() && card.note.unwrap().contains("factory image"));
}

#[test]
fn an_f2_slot_is_one_card_whatever_it_holds_and_its_mailbox_is_none() {
    let tree = Tree::empty();
    let slots =
        [("0000:34:00", "0x1d0f", "0xf010"), ("0000:36:00", "0x1d0f", "0xf001"), ("0000:38:00", "0xfeed", "0x1")];
    for minor in [0, 1] {
        add_user(&tree, &format!("0000:34:00.{minor}"), 128 + minor, "f2", "");
    }
    for (slot, vendor, device) in slots {
        tree.add_files(&format!("{slot}.0"), &[("vendor", vendor), ("device", device)]);
        tree.add_files(&format!("{slot}.1"), &[("vendor", "0x1d0f"), ("device", "0x9248")]);
    }
    // A load removes function 0 for a moment.
    tree.add_files("0000:35:00.1", &[("vendor", "0x1d0f"), ("device", "0x9248")]);
    let describe = |card: &Card| {
        let (model, slot) = (card.model.as_deref().unwrap(), &tree.host.attributes(card)["awsSlot"]);
        format!("{} {model} {slot} {:?}", card.pci_address, card.fault.as_ref().map(|fault| fault.reason))
    };
    assert_eq!(
        Vec::from_iter(tree.host.cards().unwrap().iter().map(describe)),
        ["0000:34:00.0 AWS F2 0 None", "0000:36:00.0 AWS F2 2 Some(NoDriver)", "0000:38:00.0 AWS F2 3 Some(NoDriver)"]
    );
    assert_eq!(offered(&tree.host), ["0000:34:00.0 amd.com/f2-0 /dev/dri/renderD128 Healthy"]);
    let refusal = tree.host.check_recover(&tree.host.cards().unwrap()[0]).unwrap_err().to_string();
    assert!(refusal.contains("it is a slot on AWS"), "{refusal}");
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
    assert!(tree.host.recover(f1).unwrap_err().to_string().contains("cannot be asked for a reset"));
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
