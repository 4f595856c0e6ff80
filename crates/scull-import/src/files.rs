//! Reads a model's files into memory of its own. None is mapped: whatever happens to a file later, the model stays as it was.

use std::cell::RefCell;
use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::fs::File;
use std::io::{self, Write};
use std::ops::Range;
use std::path::{Component, Path, PathBuf};
use std::sync::Arc;
use std::time::SystemTime;

use bytes::Bytes;
use scull_ir::{DType, Error, Limit, Result, Tensor, bail, ensure, error};
use twox_hash::XxHash3_128;

/// Smaller tensors are copied out of a caller's bytes, so that a bias or a shape does not keep them all alive.
const SMALLEST_SHARED: usize = 1 << 14;

/// A large tensor is read in pieces, each of which is still in the cache when it joins the digest.
const PIECE: usize = 256 << 10;

/// A model may have a file for each of thousands of parameters.
const MOST_OPEN: usize = 32;

/// Where a file's bytes come from. An open file stays readable after it is renamed or removed.
#[derive(Clone, Debug)]
pub enum Content {
    File(Arc<OpenFile>),
    Memory(Bytes),
}

#[derive(Debug)]
pub struct OpenFile {
    /// Read by position, since a forked child shares its offset.
    file: File,
    path: PathBuf,
    /// Its length and date when it was opened.
    stamp: (u64, Option<SystemTime>),
}

fn stamp(file: &File) -> io::Result<(u64, Option<SystemTime>)> {
    file.metadata().map(|metadata| (metadata.len(), metadata.modified().ok()))
}

#[cfg(unix)]
fn read_at(file: &File, bytes: &mut [u8], start: u64) -> io::Result<()> {
    std::os::unix::fs::FileExt::read_exact_at(file, bytes, start)
}

#[cfg(windows)]
fn read_at(file: &File, bytes: &mut [u8], start: u64) -> io::Result<()> {
    let mut filled = 0;
    while filled < bytes.len() {
        match std::os::windows::fs::FileExt::seek_read(file, &mut bytes[filled..], start + filled as u64)? {
            0 => return Err(io::ErrorKind::UnexpectedEof.into()),
            count => filled += count,
        }
    }
    Ok(())
}

impl OpenFile {
    fn fill(&self, start: usize, bytes: &mut [u8]) -> Result<()> {
        read_at(&self.file, bytes, start as u64).or_else(|cause| {
            self.check_unchanged().and(Err(error!(Model, "cannot read '{}': {cause}", self.path.display())))
        })
    }

    fn check_unchanged(&self) -> Result<()> {
        let now = stamp(&self.file);
        ensure!(now.is_ok_and(|now| now == self.stamp), Model, "'{}' was written to while in use", self.path.display());
        Ok(())
    }
}

impl Content {
    pub fn open(path: &Path) -> Result<Self> {
        Self::open_as(path, path)
    }

    /// `name` is for messages.
    fn open_as(path: &Path, name: &Path) -> Result<Self> {
        let failed = |cause| cannot_open(name, cause);
        // Opening a pipe would wait for a writer.
        ensure!(path.metadata().map_err(failed)?.is_file(), Model, "'{}' is not a regular file", name.display());
        let file = File::open(path).map_err(failed)?;
        let stamp = stamp(&file).map_err(failed)?;
        Limit::FileBytes.check(stamp.0 as usize).map_err(|error| error.at(name.display()))?;
        Ok(Self::File(Arc::new(OpenFile { file, path: name.into(), stamp })))
    }

    /// Only a file that is not shared yet takes the name.
    pub fn rename(&mut self, name: &Path) {
        if let Self::File(file) = self {
            Arc::get_mut(file).into_iter().for_each(|file| file.path = name.into());
        }
    }

    pub fn len(&self) -> usize {
        match self {
            Self::File(file) => file.stamp.0 as usize,
            Self::Memory(bytes) => bytes.len(),
        }
    }

    /// The range is cut off at the end of the file.
    pub fn read(&self, range: Range<usize>) -> Result<Bytes> {
        let range = range.start.min(self.len())..range.end.min(self.len());
        match self {
            Self::Memory(bytes) => Ok(bytes.slice(range)),
            Self::File(file) => {
                let mut bytes = Vec::new();
                let full =
                    |_| error!(Memory, "cannot allocate {} bytes to read '{}'", range.len(), file.path.display());
                bytes.try_reserve_exact(range.len()).map_err(full)?;
                bytes.resize(range.len(), 0);
                file.fill(range.start, &mut bytes).map(|()| bytes.into())
            }
        }
    }

    /// A large file is copied to one without a name, which takes no memory, if the system has room for that.
    pub fn private_copy(&self) -> Result<Self> {
        let Self::File(original) = self else { return Ok(self.clone()) };
        let on_disk = || {
            let mut file = tempfile::tempfile().ok()?;
            let mut pieces = (0..self.len()).step_by(PIECE).map(|start| self.read(start..start + PIECE).ok());
            pieces.try_for_each(|piece| file.write_all(&piece?).ok())?;
            Some(Self::File(Arc::new(OpenFile { stamp: stamp(&file).ok()?, file, path: original.path.clone() })))
        };
        let copy = (self.len() > PIECE).then(on_disk).flatten();
        let copy = copy.map_or_else(|| self.read(0..usize::MAX).map(Self::Memory), Ok)?;
        self.check_unchanged().map(|()| copy)
    }

    /// Enough of the start to tell what kind of file it is.
    pub fn head(&self) -> Result<Bytes> {
        self.read(0..4096)
    }

    /// Fails if what was read may be a mixture of two files.
    pub fn check_unchanged(&self) -> Result<()> {
        if let Self::File(file) = self { file.check_unchanged() } else { Ok(()) }
    }

    /// Names the file, if there is one, in an error about its bytes.
    pub fn blame(&self, error: Error) -> Error {
        match self {
            Self::File(file) => error.at(file.path.display()),
            Self::Memory(_) => error,
        }
    }
}

fn cannot_open(path: &Path, cause: io::Error) -> Error {
    error!(Model, "cannot open '{}': {cause}", path.display())
}

pub fn folder_of(file: &Path) -> &Path {
    file.parent().filter(|folder| !folder.as_os_str().is_empty()).unwrap_or(Path::new("."))
}

/// Whether a path written in a model stays inside the model's folder, on any system.
pub fn is_contained(name: &str) -> bool {
    let plain = Path::new(name).components().all(|part| matches!(part, Component::Normal(_) | Component::CurDir));
    plain && !name.is_empty() && !name.starts_with('\\') && !name.split(['/', '\\']).any(|part| part == "..")
}

/// Opens a file that belongs to the graph in the file `graph`. A link could turn any readable file into weights, and so into
/// an output. So it must lead into the graph's folder, or into the one that the graph's own link leads to, as in a Hugging
/// Face cache.
pub fn open_companion(graph: &Path, path: &Path) -> Result<Content> {
    let target = path.canonicalize().map_err(|cause| cannot_open(path, cause))?;
    let homes = [folder_of(graph).canonicalize(), graph.canonicalize().map(|graph| folder_of(&graph).into())];
    let is_home = homes.iter().flatten().any(|home| target.starts_with(home));
    ensure!(is_home, Model, "'{}' is a link that leads out of the model's folder: copy the file there", path.display());
    Content::open_as(&target, path)
}

/// What one import reads: the graph's file, and those that it names.
pub struct Files {
    pub graph: Content,
    path: Option<PathBuf>,
    copies: BTreeMap<String, Content>,
    named: RefCell<HashMap<String, Content>>,
    /// Also of those that were closed again.
    names: RefCell<BTreeSet<String>>,
    digest: RefCell<XxHash3_128>,
}

impl Files {
    /// `path` is where the graph's file is, if it has one.
    pub fn new(graph: Content, path: Option<PathBuf>) -> Self {
        let (copies, named, names, digest) = Default::default();
        Self { graph, path, copies, named, names, digest }
    }

    pub fn with_copies(self, copies: BTreeMap<String, Content>) -> Self {
        Self { copies, ..self }
    }

    pub fn open(&self, name: &str) -> Result<Content> {
        ensure!(is_contained(name), Model, "the path '{name}' must be relative and must not contain '..'");
        let mut named = self.named.borrow_mut();
        if let Some(content) = self.copies.get(name).or(named.get(name)) {
            return Ok(content.clone());
        }
        let Some(graph) = &self.path else { bail!(Model, "its data is in '{name}', so it must be loaded from a path") };
        let content = open_companion(graph, &folder_of(graph).join(name))?;
        crate::sniff::refuse_pointer(&content.head()?).map_err(|error| content.blame(error))?;
        if named.len() == MOST_OPEN {
            named.drain().try_for_each(|(_, earlier)| earlier.check_unchanged())?;
        }
        self.names.borrow_mut().insert(name.into());
        Ok(named.entry(name.into()).or_insert(content).clone())
    }

    /// Adds bytes that were read to the digest.
    pub fn record(&self, bytes: &[u8]) {
        self.digest.borrow_mut().write(bytes);
    }

    /// The tensor whose elements are in a range of a file, which must have them.
    pub fn tensor(&self, content: &Content, range: Range<usize>, dtype: DType, shape: &[usize]) -> Result<Tensor> {
        let is_whole = range.len() == stored_size(dtype, shape)? && dtype != DType::Bool;
        let (Content::File(file), true) = (content, is_whole) else {
            return stored_tensor(dtype, shape, content.read(range).inspect(|bytes| self.record(bytes))?);
        };
        let mut tensor = Tensor::zeroed_weights(dtype, shape)?;
        for (piece, start) in tensor.bytes_mut().chunks_mut(PIECE).zip(range.step_by(PIECE)) {
            file.fill(start, piece)?;
            self.record(piece);
        }
        Ok(tensor)
    }

    /// The digest of all that was read, and the names of the other files.
    pub fn finish(self) -> Result<(u128, BTreeSet<String>)> {
        self.named.borrow().values().chain([&self.graph]).try_for_each(Content::check_unchanged)?;
        Ok((self.digest.borrow().finish_128(), self.names.take()))
    }
}

pub fn stored_shape(sizes: &[i64]) -> Result<Vec<usize>> {
    Limit::Rank.check(sizes.len())?;
    let shape: Option<_> = sizes.iter().map(|&size| usize::try_from(size).ok()).collect();
    shape.ok_or_else(|| error!(Model, "the shape {sizes:?} has a negative size"))
}

pub fn stored_size(dtype: DType, shape: &[usize]) -> Result<usize> {
    Tensor::byte_size(dtype, shape).map_err(|error| error!(Model, "{error}"))
}

pub fn stored_tensor(dtype: DType, shape: &[usize], bytes: Bytes) -> Result<Tensor> {
    if bytes.len() < SMALLEST_SHARED {
        Tensor::copy_from_bytes(dtype, shape, &bytes)
    } else {
        Tensor::from_bytes(dtype, shape, bytes)
    }
}
