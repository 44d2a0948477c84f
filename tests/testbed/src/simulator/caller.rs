//! The system call that a FUSE request stems from.
//!
//! FUSE drops `O_EXCL`, and gives an ioctl's argument only if the request number encodes a size. The caller
//! is blocked until we reply, so both can be read from `/proc`.

use std::{
    fs::{self, File},
    os::unix::fs::FileExt,
    thread::sleep,
    time::Duration,
};

use fuser::Errno;

type Result<T> = std::result::Result<T, Errno>;

pub struct Caller {
    number: i64,
    arguments: Vec<u64>,
    /// Opened at once, so that it is the same process's however late it is used.
    memory: File,
}

impl Caller {
    pub fn of(thread: u32) -> Result<Self> {
        for _ in 0..20_000 {
            let text = fs::read_to_string(format!("/proc/{thread}/syscall")).map_err(|_| Errno::EIO)?;
            let mut words = text.split_whitespace();
            // It says "running" until the thread has gone to sleep.
            let Some(Ok(number)) = words.next().map(str::parse) else {
                sleep(Duration::from_micros(500));
                continue;
            };
            let arguments = words.filter_map(|word| u64::from_str_radix(word.strip_prefix("0x")?, 16).ok()).collect();
            let memory = File::options().read(true).write(true).open(format!("/proc/{thread}/mem"));
            return Ok(Self { number, arguments, memory: memory.map_err(|_| Errno::EIO)? });
        }
        Err(Errno::EIO)
    }

    pub fn opens_exclusively(&self) -> Result<bool> {
        let flags = match self.number {
            #[cfg(target_arch = "x86_64")]
            libc::SYS_open => self.argument(1)?,
            libc::SYS_openat => self.argument(2)?,
            libc::SYS_openat2 => self.read_u64(self.argument(2)?)?,
            _ => return Err(Errno::ENOSYS),
        };
        Ok(flags & libc::O_EXCL as u64 != 0)
    }

    pub fn ioctl_argument(&self) -> Result<u64> {
        if self.number == libc::SYS_ioctl { self.argument(2) } else { Err(Errno::ENOSYS) }
    }

    pub fn read(&self, address: u64, buffer: &mut [u8]) -> Result<()> {
        self.memory.read_exact_at(buffer, address).map_err(|_| Errno::EFAULT)
    }

    pub fn read_u32s<const N: usize>(&self, address: u64) -> Result<[u32; N]> {
        let mut words = [[0; 4]; N];
        self.read(address, words.as_flattened_mut())?;
        Ok(words.map(u32::from_le_bytes))
    }

    pub fn read_u64(&self, address: u64) -> Result<u64> {
        let [low, high] = self.read_u32s(address)?;
        Ok(u64::from(high) << 32 | u64::from(low))
    }

    pub fn write_u32s(&self, address: u64, words: &[u32]) -> Result<()> {
        let bytes: Vec<_> = words.iter().flat_map(|word| word.to_le_bytes()).collect();
        self.memory.write_all_at(&bytes, address).map_err(|_| Errno::EFAULT)
    }

    fn argument(&self, index: usize) -> Result<u64> {
        self.arguments.get(index).copied().ok_or(Errno::EIO)
    }
}
