//! Downloads on their way into the cache. A model's files enter it together, once all have arrived, so that a failure
//! never leaves a new graph beside old weights.

use std::fs::{self, File};
use std::io::{self, Read, Write};
use std::path::{Path, PathBuf};

use indicatif::{ProgressBar, ProgressStyle};
use scull_ir::{Error, Result, error, interrupt};
use tempfile::TempDir;

/// In the cache, with a folder for each download in progress. No repository's owner can have this name.
const PARTIAL: &str = ".partial";
/// In a download's folder: locked while its process lives, and empty until it is locked.
const LOCK: &str = "lock";

/// Dropping it discards what was not committed.
pub(super) struct Staging<'a> {
    cache: &'a Path,
    /// Made for the first file, so that a cache that is current need not be writable.
    folder: Option<(TempDir, File)>,
    files: Vec<Staged>,
}

struct Staged {
    path: PathBuf,
    target: PathBuf,
    tag: String,
}

/// The hub's tag for the content of a cached file.
pub(super) fn known_tag(cached: &Path) -> Option<String> {
    fs::read_to_string(tag_file(cached)).ok().filter(|tag| !tag.is_empty())
}

fn tag_file(cached: &Path) -> PathBuf {
    cached.with_added_extension("etag")
}

impl<'a> Staging<'a> {
    pub fn new(cache: &'a Path) -> Self {
        Self { cache, folder: None, files: Vec::new() }
    }

    /// The only errors of the kind `Option` that a download gives.
    fn unwritable(&self, cause: io::Error) -> Error {
        error!(Option, "cannot write to {}: {cause}", self.cache.display())
    }

    /// Receives the next content of `target`, and gives where it lies until the commit.
    pub fn receive(&mut self, body: ureq::Body, target: PathBuf, tag: String) -> Result<PathBuf> {
        let folder = match self.folder.take() {
            Some(folder) => folder,
            None => claim_folder(&self.cache.join(PARTIAL)).map_err(|cause| self.unwritable(cause))?,
        };
        let path = self.folder.insert(folder).0.path().join(self.files.len().to_string());
        let style = ProgressStyle::with_template("{msg} {wide_bar} {bytes}/{total_bytes} {bytes_per_sec} {eta}");
        let bar = body.content_length().map_or_else(ProgressBar::no_length, ProgressBar::new);
        let bar = bar.with_style(style.expect("the template is valid"));
        bar.set_message(target.file_name().unwrap_or_default().to_string_lossy().into_owned());
        let written = self.write(bar.wrap_read(body.into_reader()), &path);
        bar.finish_and_clear();
        written?;
        self.files.push(Staged { path: path.clone(), target, tag });
        Ok(path)
    }

    fn write(&self, mut body: impl Read, path: &Path) -> Result<()> {
        let unwritable = |cause| self.unwritable(cause);
        let (mut file, mut buffer) = (File::create(path).map_err(unwritable)?, vec![0; 1 << 16]);
        loop {
            interrupt::poll()?;
            match body.read(&mut buffer) {
                Ok(0) => return file.sync_all().map_err(unwritable),
                Ok(length) => file.write_all(&buffer[..length]).map_err(unwritable)?,
                Err(cause) if cause.kind() == io::ErrorKind::Interrupted => {}
                Err(cause) => return Err(error!(Model, "{cause}")),
            }
        }
    }

    pub fn commit(self) -> Result<()> {
        // All that needs room on the disk comes before the first rename. A file without a tag is fetched again.
        for Staged { target, .. } in &self.files {
            fs::create_dir_all(target.parent().unwrap_or(self.cache)).map_err(|cause| self.unwritable(cause))?;
            _ = fs::remove_file(tag_file(target));
        }
        for Staged { path, target, .. } in &self.files {
            fs::rename(path, target).map_err(|cause| self.unwritable(cause))?;
        }
        self.files.iter().for_each(|Staged { target, tag, .. }| _ = fs::write(tag_file(target), tag));
        Ok(())
    }
}

/// Makes and locks a folder in `root`, after removing those of processes that were killed.
fn claim_folder(root: &Path) -> io::Result<(TempDir, File)> {
    fs::create_dir_all(root)?;
    for other in fs::read_dir(root)?.flatten().map(|entry| entry.path()) {
        let is_abandoned = |lock: File| lock.metadata().is_ok_and(|file| file.len() > 0) && lock.try_lock().is_ok();
        if File::open(other.join(LOCK)).is_ok_and(is_abandoned) {
            _ = fs::remove_dir_all(other);
        }
    }
    let folder = tempfile::tempdir_in(root)?;
    let mut lock = File::create(folder.path().join(LOCK))?;
    // On a file system without locks the file stays empty, and the folder is never taken for abandoned.
    if lock.try_lock().is_ok() {
        lock.write_all(b"locked")?;
    }
    Ok((folder, lock))
}
