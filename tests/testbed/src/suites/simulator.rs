//! The simulator itself, under real opens, reads and ioctls. None of the product's code takes part.

use std::{
    fs::{self, File},
    io,
    os::{fd::AsRawFd, unix::fs::OpenOptionsExt},
    path::{Path, PathBuf},
    thread,
    time::Duration,
};

use anyhow::{Context, Result, anyhow, ensure};
use libc::{EACCES, EBUSY, EFAULT, EINVAL, EIO, ENODATA, ENOENT, ETIMEDOUT};

use crate::{
    Testbed,
    bitstream::Gbs,
    cluster::Level,
    ids::{ARRIA10, FACTORY_FUNCTION, NLB0, NLB3},
    runner::Suite,
    simulator::{CardSpec, Driver, SimulatedCard},
    testbed::Setup,
    tests,
    wait::consistently,
};

pub const SUITE: Suite = Suite {
    name: "simulator",
    setup: Setup { level: Level::ControlPlane, cards: true, gatefold: None },
    tests: tests![
        a_dfl_card_has_the_layout_of_the_driver,
        an_intel_fpga_card_has_the_layout_of_the_driver,
        an_exclusive_open_excludes_and_the_last_close_resets,
        a_port_describes_itself_and_can_be_reset,
        a_load_changes_the_function_of_one_port,
        a_malformed_request_loads_nothing,
        only_a_whole_payload_without_its_header_loads,
        a_load_holds_the_fme_lock_and_leaves_other_cards_alone,
        a_failed_dfl_load_disables_the_port_until_a_rebind,
        a_failed_intel_fpga_load_reports_its_status_and_enables_the_port,
        errors_are_cleared_by_writing_them_back,
        sensors_and_alarms_follow_the_temperature,
        a_dead_card_reads_all_ones,
        a_released_port_moves_to_a_virtual_function_and_back,
        cards_and_drivers_come_and_go,
        a_reboot_swaps_the_nodes_and_drops_the_functions,
    ],
};

const FIRST: &str = "0000:3b:00.0";
const SECOND: &str = "0000:af:00.0";
const DRIVERS: [Driver; 2] = [Driver::Dfl, Driver::IntelFpga];

/// A system call's value, or its errno.
type Raw<T = ()> = std::result::Result<T, i32>;

fn raw<T>(result: io::Result<T>) -> Raw<T> {
    result.map_err(|error| error.raw_os_error().unwrap_or_default())
}

fn read(path: impl AsRef<Path>) -> Raw<String> {
    raw(fs::read_to_string(path))
}

fn line(text: &str) -> Raw<String> {
    Ok(format!("{text}\n"))
}

pub(super) fn open_exclusively(node: &Path) -> io::Result<File> {
    File::options().read(true).write(true).custom_flags(libc::O_EXCL).open(node)
}

/// An empty `argument` is passed as 0.
#[allow(unsafe_code)]
fn ioctl(file: &File, request: u32, argument: &mut [u32]) -> Raw {
    let pointer = if argument.is_empty() { std::ptr::null_mut() } else { argument.as_mut_ptr() };
    // SAFETY: each caller passes as many words as its request takes.
    let result = unsafe { libc::ioctl(file.as_raw_fd(), request as _, pointer) };
    if result == 0 { Ok(()) } else { raw(Err(io::Error::last_os_error())) }
}

/// A plugged card, as a program on the host finds it.
struct Probe {
    card: SimulatedCard,
    driver: Driver,
    sys: PathBuf,
}

impl Probe {
    fn plug(bed: &Testbed, driver: Driver, address: &str, functions: &[&str]) -> Result<Self> {
        let card = bed.cards()?.plug(CardSpec::new(driver, address).holding(functions))?;
        Ok(Self { card, driver, sys: bed.cards()?.root().join("sys") })
    }

    fn request(&self, low_byte: u32) -> u32 {
        low_byte | if self.driver == Driver::Dfl { 0xb600 } else { 0xb500 }
    }

    fn folder(&self, node: PathBuf) -> Result<PathBuf> {
        Ok(self.sys.join("bus/platform/devices").join(node.file_name().context("the node has no name")?))
    }

    fn fme(&self, file: &str) -> Result<PathBuf> {
        Ok(self.folder(self.card.fme_node()?)?.join(file))
    }

    fn port(&self, port: usize, file: &str) -> Result<PathBuf> {
        Ok(self.folder(self.card.port_node(port)?)?.join(file))
    }

    fn pci(&self, file: &str) -> PathBuf {
        self.sys.join("bus/pci/devices").join(&self.card.address).join(file)
    }

    /// DFL takes the first six words. The status is in the seventh.
    fn load_argument(&self, port: u32, payload: &[u8]) -> [u32; 8] {
        let (size, address) = (if self.driver == Driver::Dfl { 24 } else { 32 }, payload.as_ptr() as u64);
        [size, 0, port, payload.len() as u32, address as u32, (address >> 32) as u32, 0, 0]
    }

    fn load(&self, port: u32, payload: &[u8]) -> Result<Raw> {
        Ok(ioctl(&File::open(self.card.fme_node()?)?, self.request(0x80), &mut self.load_argument(port, payload)))
    }

    /// Releases (0x81) or assigns (0x82).
    fn move_port(&self, low_byte: u32, port: u32) -> Result<Raw> {
        let fme = File::open(self.card.fme_node()?)?;
        Ok(match self.driver {
            Driver::Dfl => ioctl(&fme, 0x4004_0000 | self.request(low_byte), &mut [port]),
            Driver::IntelFpga => ioctl(&fme, self.request(low_byte), &mut [12, 0, port]),
        })
    }
}

fn for_both_drivers(bed: &Testbed, test: impl Fn(&Probe) -> Result<()>) -> Result<()> {
    DRIVERS.into_iter().try_for_each(|driver| {
        let probe = Probe::plug(bed, driver, FIRST, &[NLB0, NLB0])?;
        test(&probe).with_context(|| format!("with {driver:?}"))?;
        probe.card.unplug()
    })
}

fn nlb3() -> Gbs {
    Gbs::new(ARRIA10, NLB3)
}

fn names_in(folder: impl AsRef<Path>) -> Result<Vec<String>> {
    fs::read_dir(folder)?.map(|entry| Ok(entry?.file_name().to_string_lossy().into_owned())).collect()
}

fn a_dfl_card_has_the_layout_of_the_driver(bed: &Testbed) -> Result<()> {
    bed.cards()?.plug(CardSpec::dfl(FIRST).holding(&[NLB0, NLB3]).numa_node(1))?;
    let root = bed.cards()?.root();
    let class = root.join("sys/class/fpga_region");
    assert_eq!(names_in(root.join("dev"))?, ["dfl-fme.0", "dfl-port.0", "dfl-port.1"]);
    assert_eq!(names_in(&class)?, ["region0", "region1", "region2"]);
    assert_eq!(fs::read_link(class.join("region0/device"))?, Path::new("../../../0000:3b:00.0"));
    assert_eq!(read(class.join("region0/compat_id")), Err(ENOENT));
    assert_eq!(read(class.join("region2/compat_id")), line(ARRIA10));
    assert_eq!(read(class.join("region0/dfl-port.1/afu_id")), line(NLB3));
    assert_eq!(read(class.join("region0/dfl-port.1/id")), line("1"));
    assert_eq!(raw(fs::write(class.join("region0/dfl-port.1/id"), "2")), Err(EACCES));
    assert_eq!(read(class.join("region0/dfl-fme.0/ports_num")), line("2"));

    let pci = root.join("sys/bus/pci/devices").join(FIRST);
    assert_eq!(read(pci.join("numa_node")), line("1"));
    assert_eq!(pci.join("driver").canonicalize()?, root.canonicalize()?.join("sys/bus/pci/drivers/dfl-pci"));
    let numbers = fs::read_to_string(class.join("region0/dfl-fme.0/dev"))?;
    let by_numbers = root.join("sys/dev/char").join(numbers.trim());
    assert_eq!(by_numbers.canonicalize()?, pci.join("fpga_region/region0/dfl-fme.0").canonicalize()?);
    Ok(())
}

fn an_intel_fpga_card_has_the_layout_of_the_driver(bed: &Testbed) -> Result<()> {
    bed.cards()?.plug(CardSpec::intel_fpga(FIRST))?;
    let card = bed.cards()?.root().join("sys/class/fpga/intel-fpga-dev.0");
    assert_eq!(names_in(bed.cards()?.root().join("dev"))?, ["intel-fpga-fme.0", "intel-fpga-port.0"]);
    assert_eq!(read(card.join("device/class")), line("0x120000"));
    assert!(fs::read_link(card.join("device/driver"))?.ends_with("intel-fpga-pci"));
    assert_eq!(read(card.join("intel-fpga-fme.0/pr/interface_id")), line(ARRIA10));
    assert_eq!(read(card.join("intel-fpga-fme.0/errors/fme-errors/errors")), line("0x0"));
    assert_eq!(read(card.join("intel-fpga-fme.0/power_mgmt/consumed")), line("0x17"));
    assert_eq!(read(card.join("intel-fpga-port.0/afu_id")), line(NLB0));
    Ok(())
}

fn an_exclusive_open_excludes_and_the_last_close_resets(bed: &Testbed) -> Result<()> {
    for_both_drivers(bed, |Probe { card, .. }| {
        let node = card.port_node(0)?;
        let (first, second) = (card.hold_port(0)?, card.hold_port(0)?);
        assert_eq!(raw(open_exclusively(&node)).err(), Some(EBUSY));
        drop(first);
        assert_eq!((card.port(0)?.holders, card.port(0)?.resets), (1, 0));
        drop(second);
        assert_eq!((card.port(0)?.holders, card.port(0)?.resets), (0, 1));

        // Again and again, since FUSE reports a close late.
        for _ in 0..100 {
            let _exclusive = open_exclusively(&node)?;
            assert_eq!(raw(File::open(&node)).err(), Some(EBUSY));
        }
        assert_eq!((card.port(0)?.opens, card.port(0)?.resets, card.port(1)?.opens), (102, 101, 0));
        Ok(())
    })
}

fn a_port_describes_itself_and_can_be_reset(bed: &Testbed) -> Result<()> {
    for_both_drivers(bed, |probe| {
        let port = probe.card.hold_port(0)?;
        assert_eq!(ioctl(&port, probe.request(0x00), &mut []), Ok(()));
        let (mut info, regions) = ([24, 9, 9, 9, 9, 9], if probe.driver == Driver::Dfl { 2 } else { 3 });
        assert_eq!((ioctl(&port, probe.request(0x41), &mut info), info[regions]), (Ok(()), 2));
        let mut region = [32, 0, 1, 0, 0, 0, 0, 0];
        assert_eq!((ioctl(&port, probe.request(0x42), &mut region), region[4]), (Ok(()), 0x4_0000));

        assert_eq!(ioctl(&port, probe.request(0x40), &mut [1]), Err(EINVAL));
        assert_eq!(ioctl(&port, probe.request(0x40), &mut []), Ok(()));
        assert_eq!(probe.card.port(0)?.resets, 1);
        assert_eq!(ioctl(&port, probe.request(0x80), &mut [0; 8]), Err(EINVAL), "only the FME loads");
        Ok(())
    })
}

fn a_load_changes_the_function_of_one_port(bed: &Testbed) -> Result<()> {
    for_both_drivers(bed, |probe| {
        assert_eq!(probe.load(1, &nlb3().marker("v2").padding(8 << 20).payload())?, Ok(()));
        assert_eq!((read(probe.port(0, "afu_id")?), read(probe.port(1, "afu_id")?)), (line(NLB0), line(NLB3)));
        let port = probe.card.port(1)?;
        assert_eq!((port.marker.as_deref(), port.loads, port.loads_while_shared), (Some("v2"), 1, 0));

        let _user = probe.card.hold_port(0)?;
        assert_eq!(probe.load(0, &nlb3().signed().payload())?, Ok(()), "the kernel does not protect a user");
        assert_eq!(probe.card.port(0)?.loads_while_shared, 1);
        Ok(())
    })
}

fn a_malformed_request_loads_nothing(bed: &Testbed) -> Result<()> {
    for_both_drivers(bed, |probe| {
        let (fme, payload) = (File::open(probe.card.fme_node()?)?, nlb3().payload());
        // A short argsz, a flag, a port that is not there, and a pointer to nowhere.
        for (word, value, errno) in [(0, 20, EINVAL), (1, 1, EINVAL), (2, 2, EINVAL), (5, 0x7fff_0000, EFAULT)] {
            let mut argument = probe.load_argument(0, &payload);
            argument[word] = value;
            assert_eq!(ioctl(&fme, probe.request(0x80), &mut argument), Err(errno), "word {word}");
        }
        let other_drivers = probe.request(0x80) ^ 0x300;
        assert_eq!(ioctl(&fme, other_drivers, &mut probe.load_argument(0, &payload)), Err(EINVAL));
        assert_eq!(probe.card.port(0)?.loads, 0);
        Ok(())
    })
}

fn only_a_whole_payload_without_its_header_loads(bed: &Testbed) -> Result<()> {
    for_both_drivers(bed, |probe| {
        for payload in [&nlb3().bytes(), &nlb3().payload()[..1000], &nlb3().bad().payload()] {
            assert_eq!(probe.load(0, payload)?, Err(EIO));
        }
        assert_eq!((probe.card.port(0)?.failed_loads, probe.card.port(0)?.afu), (3, NLB0.to_owned()));
        Ok(())
    })
}

fn a_load_holds_the_fme_lock_and_leaves_other_cards_alone(bed: &Testbed) -> Result<()> {
    let (slow, other) =
        (Probe::plug(bed, Driver::Dfl, FIRST, &[NLB0])?, Probe::plug(bed, Driver::Dfl, SECOND, &[NLB0])?);
    let (fme, errors) = (slow.card.fme_node()?, slow.fme("errors/fme_errors")?);
    slow.card.stall_loads()?;
    // Not scoped threads: after a failed assertion, the scope would wait for the stalled load.
    let loader = Probe { card: slow.card.clone(), driver: slow.driver, sys: slow.sys.clone() };
    let load = thread::spawn(move || loader.load(0, &nlb3().payload()));
    slow.card.wait_until_loading()?;
    let blocked = [thread::spawn(move || File::open(fme).is_ok()), thread::spawn(move || read(errors).is_ok())];

    assert_eq!(read(slow.port(0, "afu_id")?), Err(EBUSY));
    assert_eq!(read(slow.fme("dfl-fme-mgr.0/fpga_manager/fpga0/state")?), line("write"));
    assert_eq!(read(slow.fme("errors/catfatal_errors")?), line("0x0"));
    assert_eq!(other.load(0, &nlb3().payload())?, Ok(()));
    consistently(Duration::from_millis(500), "all wait for the load", || {
        ensure!(!load.is_finished() && !blocked.iter().any(|thread| thread.is_finished()));
        Ok(())
    })?;

    slow.card.finish_loads()?;
    assert_eq!(load.join().map_err(|_| anyhow!("the load panicked"))??, Ok(()));
    assert_eq!(blocked.map(|thread| thread.join().ok()), [Some(true); 2]);
    assert_eq!(read(slow.port(0, "afu_id")?), line(NLB3));
    assert_eq!(read(slow.fme("dfl-fme-mgr.0/fpga_manager/fpga0/state")?), line("operating"));
    Ok(())
}

fn a_failed_dfl_load_disables_the_port_until_a_rebind(bed: &Testbed) -> Result<()> {
    let probe = Probe::plug(bed, Driver::Dfl, FIRST, &[NLB0, NLB0])?;
    let manager = probe.fme("dfl-fme-mgr.0/fpga_manager/fpga0")?;
    assert_eq!((read(manager.join("state")), read(manager.join("status"))), (line("unknown"), Ok(String::new())));
    probe.card.fail_next_load()?;
    assert_eq!(probe.load(0, &nlb3().payload())?, Err(EIO));
    assert_eq!(read(manager.join("state")), line("write complete error"));
    assert_eq!(read(manager.join("status")), line("reconfig CRC error"));
    assert_eq!(read(probe.port(1, "afu_id")?), line(NLB0));

    assert_eq!(probe.load(0, &nlb3().payload())?, Ok(()));
    assert_eq!(read(probe.port(0, "afu_id")?), Err(EBUSY));
    probe.card.rebind()?;
    assert_eq!(read(probe.port(0, "afu_id")?), line(NLB3));
    Ok(())
}

fn a_failed_intel_fpga_load_reports_its_status_and_enables_the_port(bed: &Testbed) -> Result<()> {
    let probe = Probe::plug(bed, Driver::IntelFpga, FIRST, &[NLB0])?;
    let payload = nlb3().bad().payload();
    let mut argument = probe.load_argument(0, &payload);
    assert_eq!(ioctl(&File::open(probe.card.fme_node()?)?, 0xb580, &mut argument), Err(EIO));
    assert_eq!(argument[6], 0b10, "a CRC error");
    assert_eq!(read(probe.port(0, "afu_id")?), line(NLB0));
    Ok(())
}

fn errors_are_cleared_by_writing_them_back(bed: &Testbed) -> Result<()> {
    for_both_drivers(bed, |probe| {
        let pcie = probe.fme("errors/pcie0_errors")?;
        probe.card.set_fme_error("pcie0_errors", 0x14)?;
        assert_eq!((raw(fs::write(&pcie, "0x4")), read(&pcie)), (Err(EINVAL), line("0x14")));
        assert_eq!((raw(fs::write(&pcie, "0x14\n")), read(&pcie)), (Ok(()), line("0x0")));

        let errors = probe.port(0, "errors/errors")?;
        let clear = if probe.driver == Driver::Dfl { errors.clone() } else { probe.port(0, "errors/clear")? };
        probe.card.set_port_error(0, 0x30)?;
        assert_eq!(read(probe.port(0, "errors/first_error")?), line("0x10"));
        probe.card.set_power_state(6)?;
        assert_eq!(raw(fs::write(&clear, "0x30")), Err(EBUSY));
        probe.card.set_power_state(0)?;
        assert_eq!((raw(fs::write(&clear, "48")), read(&errors)), (Ok(()), line("0x0")));
        assert_eq!(probe.card.port(0)?.resets, 1);
        Ok(())
    })
}

fn sensors_and_alarms_follow_the_temperature(bed: &Testbed) -> Result<()> {
    let hwmon = bed.cards()?.root().join("sys/class/hwmon");
    let plain = bed.cards()?.plug(CardSpec::dfl(FIRST))?;
    let thermal = || ["temp1_input", "temp1_crit_alarm"].map(|file| read(hwmon.join("hwmon0").join(file)));
    assert_eq!(thermal(), [line("38000"), line("0")]);
    plain.overheat()?;
    assert_eq!(thermal(), [line("97000"), line("1")]);
    plain.cool_down()?;
    assert_eq!(thermal(), [line("38000"), line("0")]);

    bed.cards()?.plug(CardSpec::dfl(SECOND).with_bmc())?.set_temperature(50)?;
    assert_eq!(read(hwmon.join("hwmon2/temp1_input")), line("0"));
    assert_eq!(read(hwmon.join("hwmon3/temp1_input")), Err(ENODATA));
    assert_eq!(read(hwmon.join("hwmon3/temp2_input")), line("50000"));

    let older = Probe::plug(bed, Driver::IntelFpga, "0000:d8:00.0", &[NLB0])?;
    older.card.overheat()?;
    assert_eq!(read(older.fme("thermal_mgmt/temperature")?), line("97"));
    Ok(())
}

fn a_dead_card_reads_all_ones(bed: &Testbed) -> Result<()> {
    for_both_drivers(bed, |probe| {
        let ones = "f".repeat(32);
        probe.card.set_all_ones(true)?;
        assert_eq!(read(probe.port(0, "afu_id")?), line(&ones));
        assert_eq!(read(probe.port(0, "errors/errors")?), line("0xffffffffffffffff"));
        let (interface, expected, errno) = match probe.driver {
            Driver::Dfl => ("dfl-fme-region.1/fpga_region/region1/compat_id", ARRIA10, ETIMEDOUT),
            Driver::IntelFpga => ("pr/interface_id", ones.as_str(), EIO),
        };
        assert_eq!(read(probe.fme(interface)?), line(expected));
        assert_eq!(probe.load(1, &nlb3().payload())?, Err(errno));
        probe.card.set_all_ones(false)?;
        assert_eq!(read(probe.port(0, "afu_id")?), line(NLB0));
        Ok(())
    })
}

fn a_released_port_moves_to_a_virtual_function_and_back(bed: &Testbed) -> Result<()> {
    for_both_drivers(bed, |probe| {
        let (release, assign) = (|port| probe.move_port(0x81, port), |port| probe.move_port(0x82, port));
        let set_count = |count| raw(fs::write(probe.pci("sriov_numvfs"), count));
        let (node, holder) = (probe.card.port_node(1)?, probe.card.hold_port(1)?);
        assert_eq!((release(1)?, assign(1)?, release(2)?), (Err(EBUSY), Err(EBUSY), Err(EINVAL)));
        drop(holder);
        assert_eq!((release(1)?, release(1)?), (Ok(()), Err(EBUSY)));
        assert!(!node.exists());

        assert_eq!(set_count("2"), Err(if probe.driver == Driver::Dfl { EINVAL } else { EBUSY }));
        assert_eq!(set_count("1"), Ok(()));
        let function = probe.pci("virtfn0").canonicalize()?;
        assert!(function.ends_with("0000:3b:00.1"));
        assert_eq!(function.join("physfn").canonicalize()?, probe.pci("").canonicalize()?);
        let port = probe.port(1, "")?.canonicalize()?;
        assert!(port.starts_with(&function));
        assert!(!names_in(port.join(".."))?.iter().any(|name| name.contains("fme")));
        assert_eq!(probe.load(1, &nlb3().payload())?, Ok(()));
        assert_eq!(read(port.join("afu_id")), line(NLB3));

        assert_eq!((assign(1)?, set_count("0"), assign(1)?), (Err(EBUSY), Ok(()), Ok(())));
        assert!(!function.exists());
        assert!(probe.port(1, "")?.canonicalize()?.starts_with(probe.pci("").canonicalize()?));
        Ok(())
    })
}

fn cards_and_drivers_come_and_go(bed: &Testbed) -> Result<()> {
    let root = bed.cards()?.root();
    let listing =
        || Ok::<_, anyhow::Error>((names_in(root.join("sys/bus/pci/devices"))?.len(), names_in(root.join("dev"))?));
    let card = bed.cards()?.plug(CardSpec::dfl(FIRST).unbound())?;
    assert_eq!(listing()?, (1, vec![]));
    card.bind()?;
    assert_eq!(listing()?, (1, vec!["dfl-fme.0".into(), "dfl-port.0".into()]));
    assert!(card.bind().is_err());

    let stale = card.hold_port(0)?;
    card.renumber_at_next_bind()?;
    card.rebind()?;
    assert_eq!(listing()?, (1, vec!["dfl-fme.1".into(), "dfl-port.1".into()]));
    assert_eq!(ioctl(&stale, 0xb640, &mut []), Err(EINVAL));
    drop(stale);
    assert_eq!(card.port(0)?.resets, 0);

    card.unplug()?;
    assert_eq!(listing()?, (0, vec![]));
    Ok(())
}

fn a_reboot_swaps_the_nodes_and_drops_the_functions(bed: &Testbed) -> Result<()> {
    let (first, second) =
        (Probe::plug(bed, Driver::Dfl, FIRST, &[NLB0])?, Probe::plug(bed, Driver::Dfl, SECOND, &[NLB3])?);
    let boot_id = || fs::read_to_string("/proc/sys/kernel/random/boot_id");
    let (old_id, old_nodes) = (boot_id()?, [first.card.port_node(0)?, second.card.port_node(0)?]);
    bed.cards()?.reboot()?;
    assert_ne!(boot_id()?, old_id);
    assert_eq!([second.card.port_node(0)?, first.card.port_node(0)?], old_nodes);
    assert_eq!(read(second.port(0, "afu_id")?), line(FACTORY_FUNCTION));
    Ok(())
}
