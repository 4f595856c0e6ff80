//! The memory behind a tensor.

use std::sync::Arc;

use bytes::Bytes;
use memmap2::MmapMut;

const HUGE_PAGE: usize = 2 << 20;

/// Aligned for any element type, except that borrowed bytes need only suit their own. May be longer than asked.
#[derive(Clone)]
pub(crate) enum Storage {
    Heap(Arc<Vec<u128>>),
    Pages(Arc<MmapMut>),
    /// Part of a mapped file or a caller's buffer.
    Borrowed(Bytes),
}

impl Storage {
    /// Zeroed memory from the allocator, which reuses it from run to run.
    pub fn on_heap(bytes: usize) -> Option<Self> {
        bytemuck::allocation::try_zeroed_vec(bytes.div_ceil(16)).ok().map(|words| Self::Heap(Arc::new(words)))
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
            Self::Heap(words) => bytemuck::cast_slice(words),
            Self::Pages(pages) => pages,
            Self::Borrowed(bytes) => bytes,
        }
    }

    /// Copies the data first if it is shared.
    pub fn bytes_mut(&mut self) -> &mut [u8] {
        let is_own = match self {
            Self::Heap(_) => true,
            Self::Pages(pages) => Arc::get_mut(pages).is_some(),
            Self::Borrowed(_) => false,
        };
        if !is_own {
            let length = self.bytes().len();
            let mut copy =
                Self::for_weights(length).unwrap_or_else(|| Self::Heap(Arc::new(vec![0; length.div_ceil(16)])));
            copy.bytes_mut()[..length].copy_from_slice(self.bytes());
            *self = copy;
        }
        match self {
            Self::Heap(words) => bytemuck::cast_slice_mut(Arc::make_mut(words).as_mut_slice()),
            Self::Pages(pages) => &mut Arc::get_mut(pages).expect("shared pages were just copied")[..],
            Self::Borrowed(_) => unreachable!("borrowed bytes were just copied"),
        }
    }
}
