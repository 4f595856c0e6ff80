//! The memory behind a tensor.

use std::any::Any;
use std::sync::{Arc, Mutex, Weak};

use bytes::Bytes;
use memmap2::MmapMut;

const HUGE_PAGE: usize = 2 << 20;

/// Memory on a device, which only its backend understands.
pub type DeviceMemory = Arc<dyn Any + Send + Sync>;

/// Aligned for any element type, except that borrowed bytes need only suit their own. May be longer than asked.
#[derive(Clone)]
pub(crate) enum Storage {
    Heap(Arc<Words>),
    Pages(Arc<MmapMut>),
    /// Part of a mapped file or a caller's buffer.
    Borrowed(Bytes),
    Device(DeviceMemory),
}

/// Heap memory, which goes back to its recycler if it has one.
#[derive(Clone)]
pub(crate) struct Words {
    words: Vec<u128>,
    home: Weak<Mutex<Vec<u128>>>,
}

impl Drop for Words {
    fn drop(&mut self) {
        // Never waits, here or below: a miss costs only an allocation, and a lock held across a fork cannot hang it.
        if let Some(home) = self.home.upgrade()
            && let Ok(mut spare) = home.try_lock()
            && spare.len() < self.words.len()
        {
            std::mem::swap(&mut *spare, &mut self.words);
        }
    }
}

/// Keeps the largest dropped tensor's memory for the next one. When sizes change from run to run, the allocator would
/// give a large output fresh pages each time, whose faults can cost more than a GPU's whole run.
#[derive(Default)]
pub struct Recycler(Arc<Mutex<Vec<u128>>>);

impl Recycler {
    /// Memory that holds zeros or an earlier tensor's bytes.
    pub(crate) fn take(&self, bytes: usize) -> Option<Storage> {
        let spare = self.0.try_lock().map(|mut spare| std::mem::take(&mut *spare)).unwrap_or_default();
        let needed = bytes.div_ceil(16);
        // Having outgrown one buffer, it may well outgrow the next. Pages that are never touched cost nothing.
        let roomy = if spare.is_empty() { needed } else { needed + needed / 2 };
        let words = if spare.len() >= needed { spare } else { zeroed(roomy).or_else(|| zeroed(needed))? };
        Some(Storage::heap(words, Arc::downgrade(&self.0)))
    }
}

fn zeroed(words: usize) -> Option<Vec<u128>> {
    bytemuck::allocation::try_zeroed_vec(words).ok()
}

impl Storage {
    fn heap(words: Vec<u128>, home: Weak<Mutex<Vec<u128>>>) -> Self {
        Self::Heap(Arc::new(Words { words, home }))
    }

    /// Zeroed memory from the allocator.
    pub fn on_heap(bytes: usize) -> Option<Self> {
        zeroed(bytes.div_ceil(16)).map(|words| Self::heap(words, Weak::new()))
    }

    /// Zeroed memory for a weight on its way to a backend. It is touched once, so page faults are most of its cost, and
    /// must go back to the system afterwards.
    pub fn for_weights(bytes: usize) -> Option<Self> {
        if bytes < HUGE_PAGE {
            return Self::on_heap(bytes);
        }
        let pages = MmapMut::map_anon(bytes.checked_next_multiple_of(HUGE_PAGE)?).ok()?;
        // Only a hint: without huge pages the memory works all the same.
        #[cfg(target_os = "linux")]
        let _ = pages.advise(memmap2::Advice::HugePage);
        Some(Self::Pages(Arc::new(pages)))
    }

    pub fn bytes(&self) -> &[u8] {
        match self {
            Self::Heap(heap) => bytemuck::cast_slice(&heap.words),
            Self::Pages(pages) => pages,
            Self::Borrowed(bytes) => bytes,
            Self::Device(_) => unreachable!("a tensor is downloaded before the host reads it"),
        }
    }

    /// Copies the data first if it is shared.
    pub fn bytes_mut(&mut self) -> &mut [u8] {
        let is_own = match self {
            Self::Heap(_) => true,
            Self::Pages(pages) => Arc::get_mut(pages).is_some(),
            Self::Borrowed(_) | Self::Device(_) => false,
        };
        if !is_own {
            let length = self.bytes().len();
            let mut copy =
                Self::for_weights(length).unwrap_or_else(|| Self::heap(vec![0; length.div_ceil(16)], Weak::new()));
            copy.bytes_mut()[..length].copy_from_slice(self.bytes());
            *self = copy;
        }
        match self {
            Self::Heap(heap) => bytemuck::cast_slice_mut(&mut Arc::make_mut(heap).words),
            Self::Pages(pages) => &mut Arc::get_mut(pages).expect("shared pages were just copied")[..],
            Self::Borrowed(_) | Self::Device(_) => unreachable!("borrowed bytes were just copied"),
        }
    }
}
