//! Aligned, zeroed memory for arenas and packed weights.

use std::sync::{Arc, Mutex, PoisonError};

use memmap2::MmapMut;
use scull_ir::{Result, error};

const HUGE_PAGE: usize = 2 << 20;

/// Everything is placed on a cache line.
pub(crate) const ALIGNMENT: usize = 64;

/// Collects a table whose length follows an input's size.
pub(crate) fn try_collect<T>(items: impl ExactSizeIterator<Item = T>) -> Result<Vec<T>> {
    let (mut table, count) = (Vec::new(), items.len());
    table.try_reserve_exact(count).map_err(|_| error!(Memory, "cannot allocate a table of {count} entries"))?;
    table.extend(items);
    Ok(table)
}

/// The end of each buffer that lies against a page that cannot be touched.
#[derive(Clone, Copy, Debug)]
pub enum Guard {
    Start,
    End,
}

/// Pages straight from the system: zero, costing nothing until touched, and given back on drop.
pub(crate) struct Pages {
    _map: MmapMut,
    start: *mut u8,
    bytes: usize,
}

// SAFETY: this is plain memory, and every access goes through a raw pointer whose user answers for it.
unsafe impl Send for Pages {}
// SAFETY: as above.
unsafe impl Sync for Pages {}

impl Pages {
    /// `None` if the system refuses that much.
    pub fn new(bytes: usize) -> Option<Self> {
        // A huge page is resident as a whole, so the last one must be nearly full or a small part of all.
        let huge = bytes.checked_add((bytes / 8).min(HUGE_PAGE - 1))? / HUGE_PAGE * HUGE_PAGE;
        let alignment = if huge > 0 { HUGE_PAGE } else { ALIGNMENT };
        let mut map = MmapMut::map_anon(bytes.max(huge).checked_add(alignment)?).ok()?;
        let skipped = map.as_ptr().align_offset(alignment);
        #[cfg(target_os = "linux")]
        if huge > 0 {
            // Fewer faults and TLB misses where the system agrees, and no harm where it does not.
            let _ = map.advise_range(memmap2::Advice::HugePage, skipped, huge);
        }
        Some(Self { start: map.as_mut_ptr().wrapping_add(skipped), _map: map, bytes })
    }

    /// With its end guarded, the memory is aligned only as far as `bytes` is. The guards are real only on Unix.
    pub fn guarded(bytes: usize, guard: Guard) -> Option<Self> {
        // A multiple of every system's page.
        const PAGE: usize = 64 << 10;
        let room = bytes.checked_next_multiple_of(PAGE)?;
        let mut map = MmapMut::map_anon(room.checked_add(2 * PAGE)?).ok()?;
        let first = map.as_mut_ptr().wrapping_add(PAGE);
        #[cfg(unix)]
        for page in [first.wrapping_sub(PAGE), first.wrapping_add(room)] {
            // SAFETY: the page belongs to the mapping, which is never borrowed again.
            (unsafe { libc::mprotect(page.cast(), PAGE, libc::PROT_NONE) } == 0).then_some(())?;
        }
        let start = if let Guard::Start = guard { first } else { first.wrapping_add(room - bytes) };
        Some(Self { start, _map: map, bytes })
    }

    pub fn contents(&mut self) -> &mut [u8] {
        // SAFETY: the range is mapped and initialised, and the borrow is exclusive.
        unsafe { std::slice::from_raw_parts_mut(self.start, self.bytes) }
    }

    pub fn start(&self) -> *mut u8 {
        self.start
    }

    pub fn bytes(&self) -> usize {
        self.bytes
    }
}

/// Hands out weights one after another from a few large mappings, so that small ones share huge pages.
pub(crate) struct WeightStore(Mutex<Cursor>);

#[derive(Default)]
struct Cursor {
    guard: Option<Guard>,
    current: Option<Arc<Pages>>,
    used: usize,
    total: usize,
}

impl WeightStore {
    pub fn new(guard: Option<Guard>) -> Self {
        Self(Mutex::new(Cursor { guard, ..Cursor::default() }))
    }

    /// Room for `count` values, all zero.
    pub fn take(&self, count: usize) -> Result<Weights> {
        let mut cursor = self.0.lock().unwrap_or_else(PoisonError::into_inner);
        cursor.take(count).ok_or_else(|| error!(Memory, "cannot allocate room for {count} weights"))
    }

    pub fn copy(&self, values: &[f32]) -> Result<Weights> {
        let mut weights = self.take(values.len())?;
        weights.values_mut().copy_from_slice(values);
        Ok(weights)
    }

    pub fn bytes(&self) -> usize {
        self.0.lock().unwrap_or_else(PoisonError::into_inner).total
    }
}

impl Cursor {
    fn take(&mut self, count: usize) -> Option<Weights> {
        let bytes = count.checked_mul(4)?.checked_next_multiple_of(ALIGNMENT)?;
        if let Some(guard) = self.guard {
            return Some(Weights { pages: Arc::new(Pages::guarded(count * 4, guard)?), offset: 0, count });
        }
        let pages = match self.current.take().filter(|pages| bytes <= pages.bytes() - self.used) {
            Some(pages) => pages,
            None => {
                // Mappings grow with the model: a tiny one stays off huge pages, a large one wastes little.
                self.used = 0;
                let roomy = bytes.max(self.total.saturating_mul(32).clamp(1 << 20, 128 << 20));
                Arc::new(Pages::new(roomy).or_else(|| Pages::new(bytes))?)
            }
        };
        let weights = Weights { pages: Arc::clone(self.current.insert(pages)), offset: self.used, count };
        self.used += bytes;
        self.total += bytes;
        Some(weights)
    }
}

/// The only handle to its part of a [`WeightStore`].
pub(crate) struct Weights {
    pages: Arc<Pages>,
    offset: usize,
    count: usize,
}

impl Weights {
    pub fn start(&self) -> *const f32 {
        self.pages.start().wrapping_add(self.offset).cast()
    }

    pub fn bytes(&self) -> usize {
        self.count * 4
    }

    pub fn values(&self) -> &[f32] {
        // SAFETY: as in `values_mut`.
        unsafe { std::slice::from_raw_parts(self.start(), self.count) }
    }

    pub fn values_mut(&mut self) -> &mut [f32] {
        // SAFETY: the range lies in the pages, is initialised and aligned, and belongs to this handle alone.
        unsafe { std::slice::from_raw_parts_mut(self.start().cast_mut(), self.count) }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn threads_get_weights_that_are_zero_aligned_and_apart() {
        let store = WeightStore::new(None);
        let take = |mark: u8| {
            let mut random = fastrand::Rng::with_seed(mark.into());
            let fill = |_| {
                let mut weights = store.take(random.usize(..30_000)).unwrap();
                assert!(weights.start().addr().is_multiple_of(ALIGNMENT));
                weights.values_mut().iter_mut().for_each(|value| *value += f32::from(mark));
                (mark, weights)
            };
            (0..40).map(fill).collect::<Vec<_>>()
        };
        let taken = std::thread::scope(|scope| {
            [1, 2, 4].map(|mark| scope.spawn(move || take(mark))).map(|thread| thread.join().unwrap())
        });
        drop(store);
        for (mark, mut weights) in taken.into_iter().flatten() {
            assert!(weights.values_mut().iter().all(|&value| value == f32::from(mark)));
        }
    }

    /// The kernel reports an address that it cannot read as an error, where this process would crash.
    #[test]
    #[cfg(unix)]
    fn the_byte_beyond_a_guarded_end_cannot_be_read() {
        use std::os::fd::AsRawFd;
        let (_reader, writer) = std::io::pipe().unwrap();
        for bytes in [1, 100, 64 << 10] {
            for (guard, beyond) in [(Guard::Start, -1), (Guard::End, bytes)] {
                let pages = Pages::guarded(bytes as usize, guard).unwrap();
                // SAFETY: the call reads one byte at most, and checks its address.
                let send = |at| unsafe { libc::write(writer.as_raw_fd(), pages.start().wrapping_offset(at).cast(), 1) };
                assert_eq!([0, bytes - 1, beyond].map(send), [1, 1, -1], "{bytes} bytes, guarded at the {guard:?}");
            }
        }
    }
}
