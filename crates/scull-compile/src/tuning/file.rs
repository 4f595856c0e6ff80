//! The tuning file: JSON with one result on each line, oldest first. `sample-v1.json` shows version 1.
//!
//! A file is replaced by renaming, so readers need no lock. Writers lock `<file>.lock`, which is never replaced, and
//! write `<file>.partial`, which is thereby cleared away if a killed writer left it.

use std::fs::{self, File, TryLockError};
use std::io::{self, ErrorKind, Write};
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use serde::Deserialize;
use serde::de::IgnoredAny;
use tempfile::{NamedTempFile, TempPath};

use super::table::{LIMIT_BYTES, Record, Table};

const FORMAT: &str = "scull-tuning";
const VERSION: u64 = 1;
/// Leaves room for a full table that someone has reformatted.
const FILE_LIMIT_BYTES: u64 = 2 * LIMIT_BYTES as u64;
/// A writer holds the lock for milliseconds; one that has been stopped must not hang the others.
const LOCK_PATIENCE: Duration = Duration::from_secs(10);

/// The part that every version has.
#[derive(Deserialize)]
struct Header {
    format: String,
    version: u64,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Contents {
    #[serde(rename = "format")]
    _format: IgnoredAny,
    #[serde(rename = "version")]
    _version: IgnoredAny,
    entries: Vec<Record>,
}

/// A missing or empty file holds no results.
pub(super) fn read(path: &Path) -> io::Result<Table> {
    let metadata = match fs::metadata(path) {
        Err(error) if error.kind() == ErrorKind::NotFound => return Ok(Table::default()),
        metadata => metadata?,
    };
    if !metadata.is_file() {
        return Err(io::Error::other("it is not a regular file"));
    }
    if metadata.len() > FILE_LIMIT_BYTES {
        return Err(io::Error::other(format!("it is larger than {} MiB", FILE_LIMIT_BYTES >> 20)));
    }
    let bytes = fs::read(path)?;
    let mut table = Table::default();
    if !bytes.is_empty() {
        parse(&bytes).map_err(io::Error::other)?.into_iter().for_each(|record| table.insert(record));
    }
    Ok(table)
}

fn parse(bytes: &[u8]) -> Result<Vec<Record>, String> {
    let header: Header =
        serde_json::from_slice(bytes).map_err(|error| format!("it is damaged or not Scull's ({error})"))?;
    if header.format != FORMAT {
        return Err("it is not Scull's".to_owned());
    }
    if header.version != VERSION {
        return Err(format!("it has version {}, and this Scull reads version {VERSION}", header.version));
    }
    let contents: Contents = serde_json::from_slice(bytes).map_err(|error| format!("it is damaged ({error})"))?;
    if contents.entries.iter().any(|record| !record.microseconds.is_finite()) {
        return Err("it is damaged (a time is out of range)".to_owned());
    }
    Ok(contents.entries)
}

fn render(table: &Table) -> String {
    let lines: Vec<_> = table.records().map(Record::to_json).collect();
    format!("{{\"format\":\"{FORMAT}\",\"version\":{VERSION},\"entries\":[\n{}\n]}}\n", lines.join(",\n"))
}

/// Adds results to the file, creating it and its folder if need be.
pub(super) fn merge(path: &Path, additions: &Table) -> io::Result<()> {
    write_beside(path, additions, replace)
}

/// Windows replaces no file while a reader has it open, which is for a moment.
fn replace(file: NamedTempFile, path: &Path) -> io::Result<()> {
    let (mut partial, start) = (file.into_temp_path(), Instant::now());
    while let Err(failure) = partial.persist(path) {
        if !cfg!(windows) || failure.error.kind() != ErrorKind::PermissionDenied || start.elapsed() > LOCK_PATIENCE {
            return Err(failure.error);
        }
        partial = failure.path;
        std::thread::sleep(Duration::from_millis(2));
    }
    Ok(())
}

/// Does all that `merge` does, short of replacing the file.
pub(super) fn rehearse(path: &Path) -> io::Result<()> {
    write_beside(path, &Table::default(), |_, _| Ok(()))
}

/// Writes the merged results to a temporary file, which `finish` gets with the real path while the lock is held.
fn write_beside(path: &Path, additions: &Table, finish: fn(NamedTempFile, &Path) -> io::Result<()>) -> io::Result<()> {
    let path = follow_links(path)?;
    // Checked first, so that no lock file is left beside a file that is not ours to change.
    let permissions = writable_permissions(&path)?;
    read(&path)?;

    let folder = path.parent().unwrap_or(&path);
    fs::create_dir_all(folder)?;
    let _lock = lock(&path)?;
    let mut table = read(&path)?;
    table.extend(additions);

    let partial = path.with_added_extension("partial");
    _ = fs::remove_file(&partial);
    let mut file = NamedTempFile::from_parts(File::create_new(&partial)?, TempPath::try_from_path(partial)?);
    if let Some(permissions) = permissions {
        file.as_file().set_permissions(permissions)?;
    }
    file.write_all(render(&table).as_bytes())?;
    file.as_file().sync_all()?;
    finish(file, &path)
}

/// The file that `path` leads to, existing or not. Renaming onto a link would replace the link.
fn follow_links(path: &Path) -> io::Result<PathBuf> {
    const MOST_LINKS: usize = 40;
    let mut path = std::path::absolute(path)?;
    for _ in 0..MOST_LINKS {
        let Ok(target) = fs::read_link(&path) else { return Ok(path) };
        path.pop();
        path.push(target);
    }
    Err(io::Error::other("its links form a loop"))
}

/// Renaming ignores a file's own permissions, so they are honoured here.
fn writable_permissions(path: &Path) -> io::Result<Option<fs::Permissions>> {
    let Some(metadata) = fs::metadata(path).ok().filter(fs::Metadata::is_file) else { return Ok(None) };
    if metadata.permissions().readonly() {
        return Err(io::Error::other("it is read-only"));
    }
    File::options().write(true).open(path)?;
    Ok(Some(metadata.permissions()))
}

fn lock(path: &Path) -> io::Result<File> {
    let path = path.with_added_extension("lock");
    // Another user's lock file may be open to reading only, which is enough to lock it.
    let file =
        File::options().append(true).create(true).open(&path).or_else(|error| File::open(&path).or(Err(error)))?;
    let start = Instant::now();
    loop {
        match file.try_lock() {
            Ok(()) => return Ok(file),
            Err(TryLockError::Error(error)) => return Err(error),
            Err(TryLockError::WouldBlock) if start.elapsed() > LOCK_PATIENCE => {
                return Err(io::Error::other(format!("another writer does not release {}", path.display())));
            }
            Err(TryLockError::WouldBlock) => std::thread::sleep(Duration::from_millis(2)),
        }
    }
}
