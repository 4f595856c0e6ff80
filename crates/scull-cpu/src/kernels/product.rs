//! Matrix products on top of the micro-kernel: the packed layout of the right side, and blocking for the caches.

use std::ops::Range;

use crate::kernels::lookahead::{Lookahead, Span};
use crate::kernels::tile::{LINE, STREAMS, Strip, prefetches};
use crate::kernels::transpose::transpose;
use crate::kernels::{Activation, Kernels, Rows, TileKernel};
use crate::vector::MAX_LANES;

/// A multiple of every tile's height.
pub(crate) const ROW_MULTIPLE: usize = 24;

/// The bytes of a panel that one pass over the rows uses. Deeper products take several passes. With AVX-512 half as many
/// are quicker, since they stay in the first-level cache.
const PASS_BYTES: usize = 64 << 10;

/// A right side smaller than this stays in the cache between row blocks, so it needs no prefetching.
const RESIDENT_BYTES: usize = 128 << 10;

/// The bytes that a prefetch for the lookahead moves on: under a line, which keeps it below the memory's speed.
const LOOKAHEAD_STEP: usize = 48;

static NO_BIAS: [f32; 4 * STREAMS * MAX_LANES] = [0.0; _];

/// The layout of a packed right side: panels of a few vectors' width, one after another, each `[depth][width]`.
/// Columns are padded with zeros to whole vectors.
#[derive(Clone, Copy)]
pub(crate) struct Panels {
    pub kernels: &'static Kernels,
    pub depth: usize,
    pub columns: usize,
    pub count: usize,
}

impl Panels {
    pub fn new(kernels: &'static Kernels, depth: usize, columns: usize) -> Self {
        let (vectors, usual) = (columns.div_ceil(kernels.lanes), kernels.panel_vectors);
        // A lone last vector would leave its tile short of arithmetic per load, so it joins the panel before.
        let joins = vectors > usual && vectors % usual == 1 && kernels.tiles.len() > usual;
        Self { kernels, depth, columns, count: vectors.div_ceil(usual) - usize::from(joins) }
    }

    pub fn padded_columns(&self) -> usize {
        self.padded(self.columns)
    }

    /// Rounds up to whole vectors without a division, which a shallow product would notice.
    fn padded(&self, columns: usize) -> usize {
        (columns + self.kernels.lanes - 1) & !(self.kernels.lanes - 1)
    }

    /// The number of values in the layout.
    pub fn len(&self) -> usize {
        self.depth * self.padded_columns()
    }

    /// Whether the layout is too large to stay in the core's own caches.
    pub fn is_cold(&self) -> bool {
        self.len() * 4 > RESIDENT_BYTES
    }

    pub fn usual_width(&self) -> usize {
        self.kernels.panel_vectors * self.kernels.lanes
    }

    /// The rows in a full tile of the first panel.
    pub fn tile_height(&self) -> usize {
        self.kernels.tiles[(self.panel(0).1 / self.kernels.lanes).max(1) - 1].len()
    }

    /// The columns of some panels, without padding.
    pub fn columns_of(&self, panels: Range<usize>) -> Range<usize> {
        let edge = |panel| if panel < self.count { panel * self.usual_width() } else { self.columns };
        edge(panels.start)..edge(panels.end)
    }

    /// A panel's first column and padded width.
    pub fn panel(&self, panel: usize) -> (usize, usize) {
        let columns = self.columns_of(panel..panel + 1);
        (columns.start, self.padded(columns.len()))
    }

    /// Packs the matrix whose element `(k, column)` is at `k * strides[0] + column * strides[1]`. One stride is 1.
    ///
    /// # Safety
    /// The matrix must be readable, and `packed` must have room for the whole layout.
    pub unsafe fn pack(&self, matrix: *const f32, strides: [usize; 2], packed: *mut f32) {
        // In runs of depth short enough for both sides' cache lines to stay put while they are used up.
        let run = if strides[1] == 1 { 16 } else { 128 };
        for start in (0..self.depth).step_by(run) {
            let depth = run.min(self.depth - start);
            for panel in 0..self.count {
                let (first, width) = self.panel(panel);
                let used = width.min(self.columns - first);
                let from = Rows::new(matrix, strides[0]).skip(start, first * strides[1]);
                let to = Rows::new(packed.wrapping_add(first * self.depth), width).skip(start, 0);
                // SAFETY: the caller's promise.
                unsafe {
                    if used < width {
                        to.start.write_bytes(0, width * depth);
                    }
                    if strides[1] == 1 {
                        (self.kernels.copy_rows)(from, to, depth, used);
                    } else {
                        transpose(Rows::new(from.start, strides[1]), to, used, depth);
                    }
                }
            }
        }
    }
}

/// The left side of a product: for each tap, a pointer to each row's values.
#[derive(Clone, Copy)]
pub(crate) struct Left {
    /// `[taps][rows]`.
    pub table: *const *const f32,
    pub rows: usize,
    pub taps: usize,
    /// Where the values start in each row.
    pub offset: usize,
}

impl Left {
    /// The left side of a plain matrix product.
    ///
    /// # Safety
    /// `table` must have room for `rows` pointers.
    pub unsafe fn plain(table: *mut *const f32, matrix: Rows, rows: usize) -> Self {
        for row in 0..rows {
            // SAFETY: the caller's promise.
            unsafe { *table.add(row) = matrix.at(row, 0) };
        }
        Self { table, rows, taps: 1, offset: 0 }
    }
}

/// Where a product goes, and what happens to it on the way. All start at column zero.
#[derive(Clone, Copy)]
pub(crate) struct Destination {
    pub bias: Option<*const f32>,
    pub residual: Option<Rows>,
    pub activation: Activation,
    pub output: Rows,
    /// Whether the output is likely to be outside the cache.
    pub cold: bool,
}

impl Destination {
    pub fn plain(output: Rows) -> Self {
        Self { bias: None, residual: None, activation: Activation::Identity, output, cold: false }
    }

    /// The same from a later column on.
    pub fn skip_columns(self, columns: usize) -> Self {
        Self {
            bias: self.bias.map(|bias| bias.wrapping_add(columns)),
            residual: self.residual.map(|residual| residual.skip(0, columns)),
            output: self.output.skip(0, columns),
            ..self
        }
    }
}

/// The right side of a product.
#[derive(Clone)]
pub(crate) struct Right {
    pub layout: Panels,
    pub packed: *const f32,
    pub panels: Range<usize>,
    /// Whether the weights are likely to be outside the core's own caches. What follows them is prefetched too.
    pub cold: bool,
}

impl Right {
    pub fn new(layout: Panels, packed: *const f32, panels: Range<usize>) -> Self {
        Self { layout, packed, panels, cold: layout.is_cold() }
    }
}

/// A slice of the depth: whole taps, or part of one.
#[derive(Clone, Copy)]
struct Pass {
    tap: usize,
    taps: usize,
    offset: usize,
    depth: usize,
}

impl Pass {
    /// The pass from `position` on, in a depth of `taps` runs of `run`.
    fn at(position: usize, taps: usize, run: usize, limit: usize) -> Self {
        if taps * run <= limit {
            return Self { tap: 0, taps, offset: 0, depth: run };
        }
        let (tap, offset) = (position / run, position % run);
        if run <= limit {
            let even = taps.div_ceil(taps.div_ceil(limit / run));
            return Self { tap, taps: even.min(taps - tap), offset, depth: run };
        }
        let even = run.div_ceil(run.div_ceil(limit)).next_multiple_of(LINE);
        Self { tap, taps: 1, offset, depth: even.min(run - offset) }
    }
}

/// Multiplies a block of rows by some panels. Each sum is formed in order of depth however the work is divided, so
/// results do not depend on the number of threads.
///
/// # Safety
/// All three sides must be valid, and the output must overlap nothing that is read.
pub(crate) unsafe fn multiply(left: Left, right: &Right, to: &Destination, lookahead: &Lookahead) {
    // SAFETY: the caller's promise.
    unsafe { multiply_taps(left, 0..left.taps, right, to, lookahead) }
}

/// As [`multiply`], with all other taps left out.
///
/// # Safety
/// As there. The taps must be some of the left side's, and at least one.
pub(crate) unsafe fn multiply_taps(
    left: Left,
    taps: Range<usize>,
    right: &Right,
    to: &Destination,
    lookahead: &Lookahead,
) {
    let Right { layout, packed, cold, .. } = *right;
    let (kernels, run) = (layout.kernels, layout.depth / left.taps);
    let (skipped, depth) = (taps.start * run, taps.len() * run);
    let left = Left { table: left.table.wrapping_add(taps.start * left.rows), taps: taps.len(), ..left };
    let mut panels = right.panels.clone();
    if left.rows == 1 {
        // SAFETY: the caller's promise.
        panels = unsafe { stream_panels(left, [skipped, run], right, to) };
    }
    let limit = (PASS_BYTES >> u8::from(kernels.lanes == LINE)) / 4 / layout.usual_width();
    let mut position = 0;
    loop {
        let pass = Pass::at(position, left.taps, run, limit);
        let end = position + pass.taps * pass.depth;
        let is_last = end == depth;
        for panel in panels.clone() {
            let (column, width) = layout.panel(panel);
            let tiles = kernels.tiles[(width >> kernels.lanes.trailing_zeros()) - 1];
            let (next_column, next_position) = match (panel + 1 < panels.end, is_last) {
                (true, _) => (column + width, position),
                (false, false) => (layout.panel(panels.start).0, end),
                (false, true) => (column + width, 0),
            };
            let output = to.output.skip(0, column);
            let bias = to.bias.map_or(NO_BIAS.as_ptr(), |bias| bias.wrapping_add(column));
            let next =
                packed.wrapping_add(next_column * layout.depth + (skipped + next_position) * layout.usual_width());
            let weights = Span { start: next.cast(), bytes: if cold { (end - position) * width * 4 } else { 0 } };
            let mut strip = Strip {
                table: left.table.wrapping_add(pass.tap * left.rows),
                table_pitch: left.rows,
                taps: pass.taps,
                offset: left.offset + pass.offset,
                depth: pass.depth,
                panel: packed.wrapping_add(column * layout.depth + (skipped + position) * width),
                whole_depth: layout.depth,
                initial: if position == 0 { Rows::new(bias, 0) } else { output },
                residual: to.residual.filter(|_| is_last).map(|residual| residual.skip(0, column)),
                activation: if is_last { to.activation } else { Activation::Identity },
                output,
                last_lanes: kernels.lanes - (column + width).saturating_sub(layout.columns),
                upcoming: packed.cast(),
                upcoming_step: 0,
                cold_output: to.cold,
            };
            let slots = pass.taps * (pass.depth / 4) * prefetches(width);
            // SAFETY: the caller's promise.
            unsafe { run_tiles(tiles, &mut strip, left.rows, slots, weights, lookahead) };
        }
        if is_last {
            return;
        }
        position = end;
    }
}

/// Multiplies a single row by whole groups of panels, and gives the panels that are left.
unsafe fn stream_panels(left: Left, [skipped, run]: [usize; 2], right: &Right, to: &Destination) -> Range<usize> {
    let (layout, mut panels) = (right.layout, right.panels.clone());
    while let Some(kernel) = layout.kernels.streaming
        && panels.len() >= STREAMS
        && let columns = layout.columns_of(panels.start..panels.start + STREAMS)
        && columns.len() == STREAMS * layout.usual_width()
    {
        let to = to.skip_columns(columns.start);
        let mut strip = Strip {
            table: left.table,
            table_pitch: 1,
            taps: left.taps,
            offset: left.offset,
            depth: run,
            panel: right.packed.wrapping_add(columns.start * layout.depth + skipped * layout.usual_width()),
            whole_depth: layout.depth,
            initial: Rows::new(to.bias.unwrap_or(NO_BIAS.as_ptr()), 0),
            residual: to.residual,
            activation: to.activation,
            output: to.output,
            last_lanes: layout.kernels.lanes,
            upcoming: right.packed.cast(),
            upcoming_step: 0,
            cold_output: false,
        };
        // SAFETY: as for `multiply`.
        unsafe { kernel(&mut strip, 0, 1) };
        panels.start += STREAMS;
    }
    panels
}

/// Covers the rows with tiles, each of which has `slots` prefetches to spend on the next weights or the lookahead.
unsafe fn run_tiles(
    tiles: &[TileKernel],
    strip: &mut Strip,
    rows: usize,
    slots: usize,
    weights: Span,
    lookahead: &Lookahead,
) {
    let (height, count) = (tiles.len(), rows.div_ceil(tiles.len()));
    if rows == count * height && weights.bytes == 0 && lookahead.is_empty() {
        strip.upcoming = strip.panel.cast();
        // SAFETY: the tiles add up to `rows`.
        return unsafe { tiles[height - 1](strip, 0, count) };
    }
    // Prefetches are spread thinly: a burst fills the queue of misses and stalls the multiplications behind it.
    let aim = |strip: &mut Strip, span: Span, tiles: usize| {
        strip.upcoming = if span.bytes > 0 { span.start } else { strip.panel.cast() };
        strip.upcoming_step =
            if span.bytes > 0 { span.bytes.div_ceil((tiles * slots).max(1)).min(LINE * 4) } else { 0 };
    };
    let for_lookahead = match (lookahead.is_empty(), weights.bytes) {
        (true, _) => 0,
        (false, 0) => count,
        (false, _) => count.saturating_sub(4).min(count / 2),
    };
    // A remainder shares the last full tile's rows, since very short tiles wait on their own sums.
    let full = if rows == count * height { count } else { count.saturating_sub(2) };
    let (ahead, rest) = (for_lookahead.min(full), rows - full * height);
    let first = if rest > height { rest.div_ceil(2) } else { rest };
    // SAFETY: the runs of tiles add up to `rows`.
    unsafe {
        if ahead > 0 {
            aim(strip, lookahead.take(ahead * slots * LOOKAHEAD_STEP), ahead);
            tiles[height - 1](strip, 0, ahead);
        }
        aim(strip, weights, count - ahead);
        if full > ahead {
            tiles[height - 1](strip, ahead * height, full - ahead);
        }
        for (row, height) in [(rows - rest, first), (rows - rest + first, rest - first)] {
            if height > 0 {
                tiles[height - 1](strip, row, 1);
            }
        }
    }
}
