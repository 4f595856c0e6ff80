//! Compiled kernels on disk. No failure here is an error: the kernel is simply compiled again.
//!
//! An entry is the file `cubins-v1/<key in hex>.entry`, holding the SHA-256 of the key and the cubin, then the cubin.

use std::ffi::OsString;
use std::fs::{self, File};
use std::io::{self, Read, Write};
use std::path::{Path, PathBuf};
use std::sync::Once;
use std::time::SystemTime;

use sha2::{Digest, Sha256};

const DEFAULT_LIMIT_BYTES: u64 = 256 << 20;
const CHECKSUM_BYTES: usize = 32;
const ENTRY: &str = ".entry";
const UNFINISHED: &str = ".partial";

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Key([u8; 32]);

impl Key {
    pub fn new<'a>(parts: impl IntoIterator<Item = &'a str>) -> Self {
        let mut hash = Sha256::new();
        for part in parts {
            // With the lengths, moving text from one part to the next changes the key.
            hash.update((part.len() as u64).to_le_bytes());
            hash.update(part);
        }
        Self(hash.finalize().into())
    }

    fn checksum(&self, cubin: &[u8]) -> [u8; CHECKSUM_BYTES] {
        Sha256::new().chain_update(self.0).chain_update(cubin).finalize().into()
    }
}

/// A folder of cubins that several processes may share. The least recently used go when it outgrows its limit.
#[derive(Clone, Debug)]
pub struct CubinCache {
    folder: PathBuf,
    limit_bytes: u64,
}

impl CubinCache {
    pub fn new(root: &Path, limit_bytes: u64) -> Self {
        Self { folder: root.join("cubins-v1"), limit_bytes }
    }

    /// The cache in [`cache_folder`].
    pub fn from_env() -> Option<Self> {
        cache_folder().map(|root| Self::new(&root, DEFAULT_LIMIT_BYTES))
    }

    fn path(&self, key: &Key) -> PathBuf {
        self.folder.join(key.0.map(|byte| format!("{byte:02x}")).concat() + ENTRY)
    }

    pub(crate) fn get(&self, key: &Key) -> Option<Vec<u8>> {
        let path = self.path(key);
        let file = File::open(&path).ok()?;
        let mut entry = Vec::new();
        (&file).take(self.limit_bytes).read_to_end(&mut entry).ok()?;
        match entry.split_at_checked(CHECKSUM_BYTES) {
            Some((checksum, cubin)) if checksum == key.checksum(cubin) => {
                // The date orders eviction; a read-only cache evicts nothing and needs none.
                _ = file.set_modified(SystemTime::now());
                Some(cubin.to_vec())
            }
            _ => {
                tracing::warn!("the cached kernel {} is damaged, and is compiled again", path.display());
                None
            }
        }
    }

    pub(crate) fn put(&self, key: &Key, cubin: &[u8]) {
        if (CHECKSUM_BYTES + cubin.len()) as u64 > self.limit_bytes {
            return;
        }
        if let Err(error) = self.write(key, cubin).and_then(|()| self.evict()) {
            static WARNED: Once = Once::new();
            WARNED.call_once(|| {
                let folder = self.folder.display();
                tracing::warn!("kernels cannot be cached in {folder} ({error}); set SCULL_CACHE_DIR to start faster");
            });
        }
    }

    /// There is no flush to disk: an entry torn by a power cut fails its checksum.
    fn write(&self, key: &Key, cubin: &[u8]) -> io::Result<()> {
        fs::create_dir_all(&self.folder)?;
        // Unlike the default, `create_new` follows the umask, so a cache built into an image serves other users.
        let mut builder = tempfile::Builder::new();
        let mut file = builder.suffix(UNFINISHED).make_in(&self.folder, |path| File::create_new(path))?;
        file.write_all(&key.checksum(cubin))?;
        file.write_all(cubin)?;
        file.persist(self.path(key))?;
        Ok(())
    }

    fn evict(&self) -> io::Result<()> {
        let is_ours = |entry: &fs::DirEntry| {
            [ENTRY, UNFINISHED].iter().any(|suffix| entry.file_name().to_string_lossy().ends_with(suffix))
        };
        let described = |entry: fs::DirEntry| {
            let file = entry.metadata().ok()?;
            Some((file.modified().ok()?, file.len(), entry.path()))
        };
        let mut files: Vec<_> = fs::read_dir(&self.folder)?.flatten().filter(is_ours).filter_map(described).collect();
        files.sort();
        let mut kept = 0u64;
        for (_, bytes, path) in files.into_iter().rev() {
            kept = kept.saturating_add(bytes);
            if kept > self.limit_bytes {
                // Another process may have removed it first.
                _ = fs::remove_file(path);
            }
        }
        Ok(())
    }
}

/// Where Scull keeps all its caches: `$SCULL_CACHE_DIR`, `$XDG_CACHE_HOME/scull` or `~/.cache/scull`, whichever is set
/// first.
pub fn cache_folder() -> Option<PathBuf> {
    root(&|name| if name == "HOME" { std::env::home_dir().map(Into::into) } else { std::env::var_os(name) })
}

fn root(variable: &dyn Fn(&str) -> Option<OsString>) -> Option<PathBuf> {
    let folder = |name| variable(name).filter(|value| !value.is_empty()).map(PathBuf::from);
    folder("SCULL_CACHE_DIR")
        .or_else(|| folder("XDG_CACHE_HOME").filter(|cache| cache.is_absolute()).map(|cache| cache.join("scull")))
        .or_else(|| folder("HOME").map(|home| home.join(".cache/scull")))
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::*;

    #[test]
    #[cfg(unix)]
    fn the_folder_follows_the_variables_in_order() {
        let with = |set: &[(&str, &str)]| root(&|name| set.iter().find(|(key, _)| *key == name).map(|v| v.1.into()));
        let all = [("SCULL_CACHE_DIR", "/own"), ("XDG_CACHE_HOME", "/xdg"), ("HOME", "/home")];
        assert_eq!(with(&all), Some("/own".into()));
        assert_eq!(with(&all[1..]), Some("/xdg/scull".into()));
        assert_eq!(with(&[("SCULL_CACHE_DIR", ""), all[2]]), Some("/home/.cache/scull".into()));
        assert_eq!(with(&[]), None);
    }

    #[test]
    fn a_damaged_or_misplaced_entry_is_a_miss_and_is_replaced() {
        let root = tempfile::tempdir().unwrap();
        let cache = CubinCache::new(root.path(), 1000);
        let (key, other) = (Key::new(["ab", "c"]), Key::new(["a", "bc"]));
        cache.put(&key, b"cubin");
        let whole = fs::read(cache.path(&key)).unwrap();
        fs::write(cache.path(&other), &whole).unwrap();
        assert_eq!(cache.get(&other), None);
        for position in 0..whole.len() {
            let mut flipped = whole.clone();
            flipped[position] ^= 1;
            for damaged in [&flipped[..], &whole[..position]] {
                fs::write(cache.path(&key), damaged).unwrap();
                assert_eq!(cache.get(&key), None);
            }
        }
        cache.put(&key, b"cubin");
        assert_eq!(cache.get(&key).unwrap(), b"cubin");
    }

    #[test]
    fn the_least_recently_used_entry_goes_and_other_files_stay() {
        let root = tempfile::tempdir().unwrap();
        let cache = CubinCache::new(root.path(), 300);
        let keys = ["used", "idle", "new", "huge"].map(|name| Key::new([name]));
        for (age, key) in [(200, &keys[0]), (100, &keys[1])] {
            cache.put(key, &[0; 100]);
            let date = SystemTime::now() - Duration::from_secs(age);
            File::open(cache.path(key)).unwrap().set_modified(date).unwrap();
        }
        fs::write(cache.folder.join("notes.txt"), [0; 1000]).unwrap();
        cache.get(&keys[0]).unwrap();
        cache.put(&keys[2], &[0; 100]);
        cache.put(&keys[3], &[0; 300]);
        assert_eq!(keys.map(|key| cache.get(&key).is_some()), [true, false, true, false]);
        assert!(cache.folder.join("notes.txt").exists());
    }

    /// The test runs itself under a limit on file size. The limit's signal kills it in mid-write; with the signal
    /// ignored, the write fails as on a full disk.
    #[cfg(unix)]
    #[test]
    fn a_killed_writer_and_a_full_disk_lose_nothing() {
        const VARIABLE: &str = "CUBIN_CACHE_UNDER_TEST";
        let (old, new, cubin) = (Key::new(["old"]), Key::new(["new"]), [7; 5000]);
        if let Some(root) = std::env::var_os(VARIABLE) {
            let cache = CubinCache::new(root.as_ref(), 1 << 20);
            cache.put(&old, &cubin);
            cache.put(&new, &cubin);
            return;
        }
        let root = tempfile::tempdir().unwrap();
        let cache = CubinCache::new(root.path(), 1 << 20);
        cache.put(&old, &cubin);
        for (setting, survives) in [("", false), ("trap '' XFSZ;", true)] {
            let script = format!("{setting} ulimit -c 0; ulimit -f 1; exec \"$0\" a_killed_writer");
            let mut shell = std::process::Command::new("sh");
            let child = shell.args(["-c", &script]).arg(std::env::current_exe().unwrap()).env(VARIABLE, root.path());
            assert_eq!(child.output().unwrap().status.code(), survives.then_some(0));
            assert_eq!((cache.get(&old), cache.get(&new)), (Some(cubin.to_vec()), None));
        }
        // What the killed writer left is the oldest file, and the first to go.
        let tight = CubinCache::new(root.path(), 2 * (CHECKSUM_BYTES + cubin.len()) as u64);
        tight.put(&new, &cubin);
        assert!(tight.get(&old).is_some() && tight.get(&new).is_some());
        assert_eq!(fs::read_dir(&cache.folder).unwrap().count(), 2);
    }

    #[test]
    fn a_folder_that_cannot_be_written_only_misses() {
        let file = tempfile::NamedTempFile::new().unwrap();
        let (cache, key) = (CubinCache::new(file.path(), 1000), Key::new(["source"]));
        cache.put(&key, b"cubin");
        assert_eq!(cache.get(&key), None);
    }
}
