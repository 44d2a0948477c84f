//! Small, versioned JSON files that survive a crash.

use std::{
    fs::{self, File, Permissions},
    io::{self, ErrorKind, Read, Write},
    os::unix::fs::PermissionsExt,
    path::Path,
};

use serde::{Deserialize, Serialize, de::DeserializeOwned};

use crate::Error;

const VERSION: u32 = 1;
const MAX_BYTES: u64 = 64 << 10;

#[derive(Serialize, Deserialize)]
struct Versioned<T> {
    version: u32,
    #[serde(flatten)]
    content: T,
}

/// Replaces a file, creating its directory if need be. After a crash or a power cut the file is the old one or the
/// new one, and once this returns it is the new one.
pub fn write_atomically(path: &Path, bytes: &[u8]) -> io::Result<()> {
    let dir = parent(path);
    create_dir_durably(dir)?;
    let mut file = tempfile::Builder::new().permissions(Permissions::from_mode(0o644)).tempfile_in(dir)?;
    file.write_all(bytes)?;
    file.as_file().sync_all()?;
    file.persist(path)?;
    File::open(dir)?.sync_all()
}

fn create_dir_durably(dir: &Path) -> io::Result<()> {
    if dir.is_dir() || dir == parent(dir) {
        return Ok(());
    }
    create_dir_durably(parent(dir))?;
    fs::create_dir_all(dir)?;
    File::open(parent(dir))?.sync_all()
}

fn parent(path: &Path) -> &Path {
    path.parent().filter(|dir| !dir.as_os_str().is_empty()).unwrap_or(Path::new("."))
}

pub fn write(path: &Path, content: &impl Serialize) -> Result<(), Error> {
    let json = serde_json::to_vec(&Versioned { version: VERSION, content }).map_err(io::Error::from);
    json.and_then(|json| write_atomically(path, &json)).map_err(Error::io("write", path))
}

pub fn read<T: DeserializeOwned>(path: &Path) -> Result<Option<T>, Error> {
    let mut json = Vec::new();
    match File::open(path).and_then(|file| file.take(MAX_BYTES).read_to_end(&mut json)) {
        Err(error) if error.kind() == ErrorKind::NotFound => return Ok(None),
        result => result.map_err(Error::io("read", path))?,
    };
    let bad = |why| Error::BadState { path: path.to_owned(), why };
    let corrupt = |error| bad(format!("it is corrupt: {error}"));
    let Versioned { version, content } = serde_json::from_slice(&json).map_err(corrupt)?;
    if version != VERSION {
        return Err(bad(format!("it has format version {version}, and this release reads version {VERSION}")));
    }
    serde_json::from_value(content).map(Some).map_err(corrupt)
}

/// Returns whether the file existed.
pub fn remove(path: &Path) -> Result<bool, Error> {
    match fs::remove_file(path).and_then(|()| File::open(parent(path))?.sync_all()) {
        Err(error) if error.kind() == ErrorKind::NotFound => Ok(false),
        result => result.map(|()| true).map_err(Error::io("remove", path)),
    }
}
