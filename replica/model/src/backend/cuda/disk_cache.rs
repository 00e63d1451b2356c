//! The folder that keeps compiled kernels and tuning's choices between starts. Any file in it may
//! be missing, damaged or unwritable, and several replicas may use it at once.

use std::fs::{self, File, TryLockError};
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use sha2::{Digest, Sha256};

/// `$XDG_CACHE_HOME/plimsoll/kernels`, or the same under `~/.cache`.
pub fn folder() -> Option<PathBuf> {
    let chosen = std::env::var_os("XDG_CACHE_HOME").map(PathBuf::from);
    let base = chosen.filter(|path| path.is_absolute());
    Some(base.or_else(|| Some(std::env::home_dir()?.join(".cache")))?.join("plimsoll/kernels"))
}

/// A file name that changes with any of `inputs`, so that a stale entry is never found.
pub fn name<'a>(prefix: &str, inputs: impl IntoIterator<Item = &'a str>) -> String {
    let key = inputs.into_iter().fold(Sha256::new(), Sha256::chain_update).finalize();
    let key: String = key[..16].iter().map(|byte| format!("{byte:02x}")).collect();
    format!("{prefix}-{key}")
}

/// An entry starts with the digest of the rest. One that is damaged, or that another replica is
/// still writing, is a miss: the driver takes no length, and would read past a kernel's end.
pub fn read(path: &Path) -> Option<Vec<u8>> {
    let entry = fs::read(path).ok()?;
    let (digest, contents) = entry.split_at_checked(Sha256::output_size())?;
    (Sha256::digest(contents)[..] == *digest).then(|| contents.to_vec())
}

/// A failure costs only the next start's time, so it is a warning.
pub fn write(path: &Path, contents: &[u8]) {
    let entry = [&Sha256::digest(contents)[..], contents].concat();
    if let Err(error) = create_folder(path).and_then(|()| fs::write(path, entry)) {
        tracing::warn!("cannot keep {} for the next start: {error}", path.display());
    }
}

/// Locks an entry until the result is dropped. `None` if it cannot be locked, or if another
/// replica still holds it at `deadline`.
pub fn lock(path: &Path, deadline: Instant) -> Option<File> {
    create_folder(path).ok()?;
    let file = File::options().create(true).append(true).open(path).ok()?;
    loop {
        match file.try_lock() {
            Ok(()) => return Some(file),
            Err(TryLockError::WouldBlock) if Instant::now() < deadline => {
                std::thread::sleep(Duration::from_millis(10));
            }
            Err(_) => return None,
        }
    }
}

fn create_folder(path: &Path) -> std::io::Result<()> {
    path.parent().map_or(Ok(()), fs::create_dir_all)
}
