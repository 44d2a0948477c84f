//! The ioctls of both drivers.

use std::time::Instant;

use fuser::Errno;

use super::{
    Shared,
    caller::Caller,
    card::{Driver, Target},
    host::{Device, Fault, Host},
};
use crate::bitstream::Payload;

type Result<T = ()> = std::result::Result<T, Errno>;

const REGION_READ_WRITE_MMAP: u32 = 7;
const REGION_SIZE: u32 = 0x4_0000;

/// Serves one request, for as long as it takes.
pub(super) fn serve(shared: &Shared, device: Device, request: u32, caller: &Caller) -> Result {
    // Both drivers turn ENODEV into EINVAL.
    dispatch(shared, device, request, caller)
        .map_err(|errno| if errno == Errno::ENODEV { Errno::EINVAL } else { errno })
}

fn dispatch(shared: &Shared, device: Device, request: u32, caller: &Caller) -> Result {
    use Driver::{Dfl, IntelFpga};
    use Target::{Fme, Port};

    let driver = shared.state.lock().host.card_of(device)?.spec.driver;
    let argument = caller.ioctl_argument()?;
    match (driver, device.target, request) {
        (Dfl, _, 0xb600 | 0xb601) | (IntelFpga, _, 0xb500 | 0xb501) => Ok(()),
        (Dfl, Port(port), 0xb640) | (IntelFpga, Port(port), 0xb540) if argument == 0 => shared.change(|host| {
            let card = host.card_of(device)?;
            card.ports[port].state.resets += 1;
            if card.all_ones || card.fails_resets { Err(Errno::ETIMEDOUT) } else { Ok(()) }
        }),
        // Flags, regions, UMsgs.
        (Dfl, Port(_), 0xb641) => fill(caller, argument, &[0, 2, 0]),
        // Flags, capability, regions, UMsgs, interrupts.
        (IntelFpga, Port(_), 0xb541) => fill(caller, argument, &[0, 0, 2, 0, 0]),
        (Dfl, Port(_), 0xb642) | (IntelFpga, Port(_), 0xb542) => match caller.read_u32s(argument)? {
            [_, _, index @ 0..2, 0] => {
                fill(caller, argument, &[REGION_READ_WRITE_MMAP, index, 0, REGION_SIZE, 0, index * REGION_SIZE, 0])
            }
            _ => Err(Errno::EINVAL),
        },
        (Dfl, Fme, 0xb680) | (IntelFpga, Fme, 0xb580) => load(shared, device, driver, caller, argument),
        (Dfl, Fme, 0x4004_b681) | (IntelFpga, Fme, 0xb581) => {
            let port = port_argument(driver, caller, argument)?;
            shared.with_fme_lock(device.slot, |host| host.release_port(device, port))
        }
        (Dfl, Fme, 0x4004_b682) | (IntelFpga, Fme, 0xb582) => {
            let port = port_argument(driver, caller, argument)?;
            shared.with_fme_lock(device.slot, |host| host.assign_port(device, port))
        }
        _ => Err(Errno::EINVAL),
    }
}

/// Fills in the fields after `argsz`, if that leaves room for them.
fn fill(caller: &Caller, address: u64, fields: &[u32]) -> Result {
    let [size] = caller.read_u32s(address)?;
    if (size as usize) < 4 + 4 * fields.len() {
        return Err(Errno::EINVAL);
    }
    caller.write_u32s(address + 4, fields)
}

fn port_argument(driver: Driver, caller: &Caller, address: u64) -> Result<usize> {
    match driver {
        Driver::Dfl => caller.read_u32s(address).map(|[port]| port as usize),
        Driver::IntelFpga => match caller.read_u32s(address)? {
            [size, 0, port] if size >= 12 => Ok(port as usize),
            _ => Err(Errno::EINVAL),
        },
    }
}

fn load(shared: &Shared, fme: Device, driver: Driver, caller: &Caller, address: u64) -> Result {
    let [size, flags, port, length] = caller.read_u32s(address)?;
    if size < if driver == Driver::Dfl { 24 } else { 32 } || flags != 0 {
        return Err(Errno::EINVAL);
    }
    if length == 0 {
        return Err(Errno::ENOMEM);
    }
    let mut bytes = vec![0; length as usize];
    caller.read(caller.read_u64(address + 16)?, &mut bytes)?;

    shared.with_fme_lock(fme.slot, |host| host.begin_load(fme, port as usize))?;
    let (began, mut state) = (Instant::now(), shared.state.lock());
    loop {
        // A card that vanishes stops answering. A test may change the load time meanwhile.
        let end = began + state.host.card_of(fme).map_err(|_| Errno::ETIMEDOUT)?.load_time;
        if Instant::now() >= end {
            break;
        }
        shared.changed.wait_until(&mut state, end);
    }
    let fault = shared.change_locked(&mut state, |host| host.finish_load(fme, Payload::decode(&bytes)))?;
    drop(state);

    let (status, outcome) = match (fault, driver) {
        (None, _) => (0, Ok(())),
        (Some(Fault::Crc), _) => (1 << 1, Err(Errno::EIO)),
        (Some(Fault::Incompatible), _) => (1 << 2, Err(Errno::EIO)),
        (Some(Fault::Timeout), Driver::IntelFpga) => (1 << 5, Err(Errno::EIO)),
        (Some(Fault::Timeout), Driver::Dfl) => (0, Err(Errno::ETIMEDOUT)),
    };
    if driver == Driver::IntelFpga {
        caller.write_u32s(address + 24, &[status, 0])?;
    }
    outcome
}

impl Shared {
    fn with_fme_lock<T>(&self, slot: usize, change: impl FnOnce(&mut Host) -> T) -> T {
        let mut state = self.state.lock();
        self.changed.wait_while(&mut state, |state| state.host.is_locked(slot));
        self.change_locked(&mut state, change)
    }
}
