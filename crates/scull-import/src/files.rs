//! Model files in memory, and tensors that point into them.

use std::cell::RefCell;
use std::collections::HashMap;
use std::fs::File;
use std::ops::Range;
use std::path::{Component, Path, PathBuf};
use std::sync::{Arc, Weak};

use bytes::Bytes;
use memmap2::Mmap;
use scull_ir::{DType, Limit, Result, Tensor, bail, ensure, error};

/// Smaller tensors are copied, so that a bias or a shape does not keep a whole file mapped.
const SMALLEST_SHARED: usize = 1 << 14;

/// Where a file's bytes come from. An open file stays readable after it is renamed or removed.
#[derive(Clone, Debug)]
pub enum Content {
    File(Arc<File>, Arc<Path>),
    Memory(Bytes),
}

/// A file's bytes during one import. The mapping lasts as long as a tensor points into it.
pub struct View {
    pub bytes: Bytes,
    mapping: Option<Arc<Mmap>>,
}

struct Owner(Arc<Mmap>);

impl AsRef<[u8]> for Owner {
    fn as_ref(&self) -> &[u8] {
        &self.0
    }
}

thread_local! {
    /// The files that this thread's imports have mapped. Parsers pass on plain bytes, which do not tell their source.
    static MAPPINGS: RefCell<Vec<Weak<Mmap>>> = const { RefCell::new(Vec::new()) };
}

/// A tensor's part of a mapped file. Its pages leave memory once it has been packed or copied, although other tensors
/// keep the file mapped.
struct Part {
    mapping: Arc<Mmap>,
    range: Range<usize>,
}

impl Part {
    fn of(bytes: &[u8]) -> Option<Self> {
        let within = |mapping: Arc<Mmap>| {
            let start = bytes.as_ptr().addr().checked_sub(mapping.as_ptr().addr())?;
            (start + bytes.len() <= mapping.len()).then(|| Self { mapping, range: start..start + bytes.len() })
        };
        MAPPINGS.with_borrow(|mappings| mappings.iter().rev().filter_map(Weak::upgrade).find_map(within))
    }
}

impl AsRef<[u8]> for Part {
    fn as_ref(&self) -> &[u8] {
        &self.mapping[self.range.clone()]
    }
}

impl Drop for Part {
    fn drop(&mut self) {
        #[cfg(unix)]
        // SAFETY: as for a whole `View`.
        let _ = unsafe {
            self.mapping.unchecked_advise_range(memmap2::UncheckedAdvice::DontNeed, self.range.start, self.range.len())
        };
    }
}

impl Content {
    pub fn open(path: &Path) -> Result<Self> {
        let failed = |cause| error!(Model, "cannot open '{}': {cause}", path.display());
        // Opening a pipe would wait for a writer.
        let metadata = path.metadata().map_err(failed)?;
        ensure!(metadata.is_file(), Model, "'{}' is not a regular file", path.display());
        Limit::FileBytes.check(metadata.len() as usize).map_err(|error| error.at(path.display()))?;
        Ok(Self::File(Arc::new(File::open(path).map_err(failed)?), path.into()))
    }

    pub fn view(&self) -> Result<View> {
        let (file, path) = match self {
            Self::Memory(bytes) => return Ok(View { bytes: bytes.clone(), mapping: None }),
            Self::File(file, path) => (file, path),
        };
        // SAFETY: the mapping is read-only. Like every loader that maps weights, this relies on no other process
        // rewriting the file in place while the model is in use.
        let mapping = unsafe { Mmap::map(&**file) };
        let mapping = Arc::new(mapping.map_err(|cause| error!(Model, "cannot read '{}': {cause}", path.display()))?);
        MAPPINGS.with_borrow_mut(|mappings| {
            if mappings.len() == mappings.capacity() {
                mappings.retain(|earlier| earlier.strong_count() > 0);
            }
            mappings.push(Arc::downgrade(&mapping));
        });
        Ok(View { bytes: Bytes::from_owner(Owner(mapping.clone())), mapping: Some(mapping) })
    }

    /// Names the file, if there is one, in an error about its bytes.
    pub fn blame(&self, error: scull_ir::Error) -> scull_ir::Error {
        match self {
            Self::File(_, path) => error.at(path.display()),
            Self::Memory(_) => error,
        }
    }
}

impl Drop for View {
    /// Gives back the pages that were read only to be parsed or copied.
    fn drop(&mut self) {
        #[cfg(unix)]
        if let Some(mapping) = &self.mapping {
            // SAFETY: the mapping is shared and never written, so a dropped page reads back from the file unchanged.
            // Failure only leaves the pages resident.
            let _ = unsafe { mapping.unchecked_advise(memmap2::UncheckedAdvice::DontNeed) };
        }
    }
}

/// Whether a path written in a model stays inside the model's folder, on any system.
pub fn is_contained(name: &str) -> bool {
    let plain = Path::new(name).components().all(|part| matches!(part, Component::Normal(_) | Component::CurDir));
    plain && !name.is_empty() && !name.starts_with('\\') && !name.split(['/', '\\']).any(|part| part == "..")
}

/// The files beside a model that it refers to by name.
pub struct Folder {
    path: Option<PathBuf>,
    views: RefCell<HashMap<String, View>>,
}

impl Folder {
    pub fn new(path: Option<PathBuf>) -> Self {
        Self { path, views: RefCell::default() }
    }

    pub fn read(&self, name: &str) -> Result<Bytes> {
        ensure!(is_contained(name), Model, "the path '{name}' must be relative and must not contain '..'");
        if let Some(view) = self.views.borrow().get(name) {
            return Ok(view.bytes.clone());
        }
        let Some(folder) = &self.path else {
            bail!(Model, "its data is in '{name}', so it must be loaded from a path")
        };
        let content = Content::open(&folder.join(name))?;
        let view = content.view()?;
        crate::sniff::refuse_pointer(&view.bytes).map_err(|error| content.blame(error))?;
        Ok(self.views.borrow_mut().entry(name.into()).or_insert(view).bytes.clone())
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
        Tensor::from_bytes(dtype, shape, Part::of(&bytes).map_or(bytes, Bytes::from_owner))
    }
}
