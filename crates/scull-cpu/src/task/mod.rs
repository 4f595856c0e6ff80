//! A step made concrete for one shape, and the memory it sees while it runs.

pub(crate) mod checked;
mod dense;
pub(crate) mod epilogue;
mod fenced;
mod job;
mod machine;
mod stored;

use std::cell::Cell;
use std::ops::Range;
use std::sync::OnceLock;

use scull_compile::schedule::View;
use scull_ir::{Error, Sizes};

pub(crate) use self::dense::Dense;
pub(crate) use self::fenced::{Fenced, Part, poisoned};
pub(crate) use self::job::{Access, Grid, Job};
pub(crate) use self::machine::Machine;
pub(crate) use self::stored::{Stored, Striped};
use crate::kernels::lookahead::{Lookahead, Span};
use crate::kernels::matrix_unit::Claim;
use crate::kernels::{Kernels, Rows};
use crate::system::memory::ALIGNMENT;

/// Work that is cut into units, such as rows, and sometimes across into slices, such as panels of columns.
pub(crate) trait Task: Send + Sync {
    fn extent(&self) -> Extent;

    /// # Safety
    /// The worker's buffers must be those that the task was planned for, with the scratch memory that it asked for, and
    /// no other thread may run the same units and slices.
    unsafe fn run(&self, units: Range<usize>, slices: Range<usize>, worker: &Worker);

    /// The weights that a call with these slices starts on, if they are worth fetching during the call before.
    fn first_weights(&self, _slices: &Range<usize>) -> Span {
        Span::EMPTY
    }

    /// A buffer that the output may lie on, since each of its elements is read once, just before the same place is written.
    fn twin(&self) -> Option<usize> {
        None
    }

    /// The buffers that the task could take striped, once for each time that it reads or writes them.
    fn striped(&self) -> [Option<Striped>; 3] {
        [None; 3]
    }

    /// Makes it take some of those so.
    fn stripe(&mut self, _chosen: [bool; 3]) {}

    /// Set if the task can make its output, an image, a few lines at a time.
    fn lines(&self) -> Option<Lines> {
        None
    }

    /// The lines of the first input that a windowed task reads for an output line. Both ends grow with the line, and
    /// may lie outside the image.
    fn reach(&self, line: isize) -> Range<isize> {
        line..line + 1
    }

    /// The algorithm's name for profiles, where the step has a choice.
    fn method(&self) -> Option<&'static str> {
        None
    }
}

#[derive(Clone, Copy)]
pub(crate) struct Extent {
    pub units: usize,
    /// Threads get multiples of this many units.
    pub unit_multiple: usize,
    pub slices: usize,
    /// Roughly the vector instructions in one unit, over all slices. The costs below are in the same measure.
    pub cost: usize,
    /// What each cut between slices repeats, for each unit: fetching its input.
    pub unit_setup: usize,
    /// What each cut between units repeats, over all slices: fetching their weights.
    pub slices_setup: usize,
    /// Up to so many units, what is set up for them stays in the scratch memory. See [`Worker::has_units`].
    pub kept_units: usize,
    /// Writing a unit's slice beside those of other threads. Only a task on a matrix unit gives it, and is then cut by a model
    /// of its own.
    pub scatter_cost: usize,
    pub scratch_bytes: usize,
}

/// The [`Extent::scatter_cost`] of a cache line.
pub(crate) const SCATTER_COST: usize = 48;

/// The cost of fetching values that another core or the memory holds, in the measure of [`Extent::cost`].
pub(crate) fn fetch_cost(values: usize) -> usize {
    values / 4
}

impl Extent {
    pub fn new(units: usize, cost: usize) -> Self {
        Self {
            units,
            unit_multiple: 1,
            slices: 1,
            cost,
            unit_setup: 0,
            slices_setup: 0,
            kept_units: 0,
            scatter_cost: 0,
            scratch_bytes: 0,
        }
    }
}

/// How a task's units map to lines of its output.
#[derive(Clone, Copy)]
pub(crate) struct Lines {
    /// Lines are made in groups of this many. With more than one, the task looks up each line's address on its own.
    pub group: usize,
    pub units_per_group: usize,
    /// Whether the first input is read through [`Task::reach`], each line's address looked up on its own.
    pub windowed: bool,
    /// The weights that every line needs.
    pub weight_bytes: usize,
    /// The units that a call needs to be efficient.
    pub least_units: usize,
}

impl Lines {
    /// For a task whose units are rows, each made from the same row of its inputs.
    pub fn of_rows(width: usize) -> Self {
        Self { group: 1, units_per_group: width, windowed: false, weight_bytes: 0, least_units: 1 }
    }

    /// For a task whose units are lines.
    pub fn of_windows() -> Self {
        Self { windowed: true, ..Self::of_rows(1) }
    }
}

/// Rows of f32 in a buffer.
#[derive(Clone, Copy)]
pub(crate) struct Matrix {
    pub buffer: usize,
    pub offset: usize,
    pub pitch: usize,
}

impl Matrix {
    /// A view without evenly spaced rows gets a pitch of zero, as does an empty one, whose offset means nothing.
    pub fn new(view: &View, sizes: &Sizes) -> Self {
        if view.is_empty(sizes) {
            return Self { buffer: view.buffer.0, offset: 0, pitch: 0 };
        }
        let pitch = view.row_stride.map_or(0, |stride| sizes.size(stride));
        Self { buffer: view.buffer.0, offset: sizes.size(view.offset), pitch }
    }
}

/// Where a buffer is during one run.
#[derive(Clone, Copy)]
pub(crate) enum Slot {
    Whole(*mut u8),
    /// Only the latest lines exist, in each worker's own memory: byte `i` of the buffer is at `i % bytes`.
    Ring {
        offset: usize,
        bytes: usize,
    },
}

// SAFETY: a slot is an address and no more; tasks answer for what they read and write through it.
unsafe impl Send for Slot {}
// SAFETY: as above.
unsafe impl Sync for Slot {}

/// Where one thread's own memory starts.
#[derive(Clone, Copy)]
pub(crate) struct Private {
    pub registers: *mut u8,
    pub rings: *mut u8,
    pub scratch: *mut u8,
}

// SAFETY: as for `Slot`.
unsafe impl Send for Private {}
// SAFETY: as above.
unsafe impl Sync for Private {}

/// One thread's view of a run.
pub(crate) struct Worker<'a> {
    pub kernels: &'static Kernels,
    pub slots: &'a [Slot],
    /// For the epilogue's vector program.
    pub registers: *mut f32,
    pub scratch: *mut u8,
    pub rings: *mut u8,
    /// Set in tests, where it stands in for the scratch memory and the rings.
    pub fenced: Option<&'a Fenced>,
    /// A band fills the lookahead; a task on its own must prefetch for itself.
    pub in_band: bool,
    /// Whether this thread has just run other slices of the same units, which are few enough for the task to keep.
    pub has_units: bool,
    /// See [`Self::next_weights`].
    pub next: &'a dyn Fn() -> Option<Span>,
    pub lookahead: Lookahead,
    /// See [`Self::claim`].
    pub claim: Cell<Option<Claim>>,
    /// The first fault found in the input's contents.
    pub failure: &'a OnceLock<Error>,
}

impl Worker<'_> {
    /// Claims the matrix unit for the rest of this part. A band's calls are too short for a claim each.
    ///
    /// # Safety
    /// As for [`Claim::new`].
    pub unsafe fn claim(&self, hold: unsafe fn(bool)) {
        let held = self.claim.take().filter(|claim| claim.is_of(hold));
        // SAFETY: the caller's promise.
        self.claim.set(Some(held.unwrap_or_else(|| unsafe { Claim::new(hold) })));
    }

    /// The weights that this thread should start on after this call, perhaps in a later step. `None` if that is not known.
    pub fn next_weights(&self) -> Option<Span> {
        (self.next)()
    }

    #[inline]
    pub fn address(&self, buffer: usize, byte: usize) -> *mut u8 {
        match self.slots[buffer] {
            Slot::Whole(start) => start.wrapping_add(byte),
            Slot::Ring { offset, bytes } => {
                let fenced = self.fenced.map(|fenced| fenced.start(Part::Ring(offset), bytes));
                fenced.unwrap_or(self.rings.wrapping_add(offset)).wrapping_add(byte % bytes)
            }
        }
    }

    /// The rows from `row` on.
    #[inline]
    pub fn rows(&self, matrix: Matrix, row: usize) -> Rows {
        Rows::new(self.address(matrix.buffer, (matrix.offset + row * matrix.pitch) * 4).cast(), matrix.pitch)
    }

    pub fn scratch<T>(&self, area: Area) -> *mut T {
        let fenced = self.fenced.map(|fenced| fenced.start(Part::Area(area.offset), area.bytes));
        fenced.unwrap_or(self.scratch.wrapping_add(area.offset)).cast()
    }

    /// # Safety
    /// The area must have been reserved for at least `length` values, and not be borrowed already. Any bytes must be a `T`.
    pub unsafe fn scratch_slice<'a, T>(&self, area: Area, length: usize) -> &'a mut [T] {
        // SAFETY: the caller's promise; scratch memory is mapped.
        if length == 0 { &mut [] } else { unsafe { std::slice::from_raw_parts_mut(self.scratch(area), length) } }
    }
}

/// A place in each worker's scratch memory.
#[derive(Clone, Copy)]
pub(crate) struct Area {
    offset: usize,
    bytes: usize,
}

/// Lays out a task's scratch memory. Sizes saturate, which later fails as an allocation.
#[derive(Default)]
pub(crate) struct Scratch {
    pub bytes: usize,
}

impl Scratch {
    /// Room for the product of `counts` values.
    pub fn reserve<T>(&mut self, counts: &[usize]) -> Area {
        let bytes = counts.iter().fold(size_of::<T>(), |bytes, &count| bytes.saturating_mul(count));
        let area = Area { offset: self.bytes, bytes };
        self.bytes = self.bytes.saturating_add(bytes.div_ceil(ALIGNMENT).saturating_mul(ALIGNMENT));
        area
    }
}

/// Cuts a range into nearly equal blocks of at most `limit`, which is a multiple of `multiple`.
pub(crate) fn blocks(range: Range<usize>, limit: usize, multiple: usize) -> impl Iterator<Item = Range<usize>> {
    let size = range.len().div_ceil(range.len().div_ceil(limit).max(1)).next_multiple_of(multiple).max(1);
    range.clone().step_by(size).map(move |start| start..range.end.min(start + size))
}

/// Cuts a range of `outer * length + inner` where `outer` changes, giving it with the range of `inner`.
pub(crate) fn segments(range: Range<usize>, length: usize) -> impl Iterator<Item = (usize, Range<usize>)> {
    (range.start / length..range.end.div_ceil(length)).map(move |outer| {
        let start = outer * length;
        (outer, range.start.saturating_sub(start)..length.min(range.end - start))
    })
}
