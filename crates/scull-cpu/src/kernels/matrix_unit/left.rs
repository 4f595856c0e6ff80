//! Where the tiles of a left side lie, and which outputs their rows belong to.

/// Adjacent rows of the tiles that belong to adjacent rows of the output. Rows in no run are dropped.
#[derive(Clone, Copy, Default)]
pub(crate) struct Run {
    pub start: usize,
    pub end: usize,
    /// The output row of the first.
    pub target: usize,
}

impl Run {
    pub const ALL: Self = Self { start: 0, end: usize::MAX, target: 0 };
}

/// A left side in 32-bit values. Each tile lies at the sum of two offsets.
#[derive(Clone, Copy)]
pub(crate) struct Converted<'a> {
    pub start: *const f32,
    /// From one row of a tile to the next.
    pub pitch: usize,
    pub tiles: &'a [usize],
    pub steps: &'a [usize],
    /// Whether several steps read the same rows, as a convolution's taps do.
    pub overlaps: bool,
    /// The rows of all tiles, and their runs in order. The last ends with them, and their targets leave no gap.
    pub rows: usize,
    pub runs: &'a [Run],
}

/// The rows of two tiles, or fewer at the end.
#[derive(Clone, Copy)]
pub(crate) struct Pair {
    pub is_tall: bool,
    /// The offsets of the upper tile and the lower one, which repeats it if there is none.
    pub tiles: [usize; 2],
    pub kept: Kept,
}

/// The rows of a pair that belong to the output.
#[derive(Clone, Copy, Default)]
pub(crate) struct Kept {
    /// A bit for each.
    pub rows: u32,
    /// The output row of the first.
    pub target: usize,
}

impl Converted<'_> {
    #[inline(always)]
    pub fn pairs(self, side: usize) -> impl Iterator<Item = Pair> {
        let (mut runs, tiles) = (self.runs, &self.tiles[..self.rows.div_ceil(side)]);
        tiles.chunks(2).enumerate().map(move |(index, tiles)| {
            let [first, end] = [2 * side * index, self.rows.min(2 * side * (index + 1))];
            while runs[0].end <= first {
                runs = &runs[1..];
            }
            let mut kept = Kept { rows: 0, target: runs[0].target + first.saturating_sub(runs[0].start) };
            for run in runs.iter().take_while(|run| run.start < end) {
                kept.rows |= ((1u64 << (run.end.min(end) - first)) - (1 << run.start.saturating_sub(first))) as u32;
            }
            Pair { is_tall: tiles.len() > 1, tiles: [tiles[0], tiles[tiles.len() - 1]], kept }
        })
    }
}

/// The tables of a plain product's left side, for up to so many rows and steps.
pub(crate) struct Offsets {
    pub pitch: usize,
    pub tiles: Vec<usize>,
    pub steps: Vec<usize>,
}

impl Offsets {
    /// For rows that lie `pitch` values apart, each with its steps in order.
    pub fn of_rows(side: usize, [rows, steps]: [usize; 2], pitch: usize) -> Self {
        let starts = |count: usize, pitch: usize| (0..count).map(|index| index * side * pitch).collect();
        Self { pitch, tiles: starts(rows.div_ceil(side), pitch), steps: starts(steps, 1) }
    }

    pub fn at(&self, start: *const f32, rows: usize, steps: usize) -> Converted<'_> {
        Converted {
            start,
            overlaps: false,
            pitch: self.pitch,
            tiles: &self.tiles,
            steps: &self.steps[..steps],
            rows,
            runs: &[Run::ALL],
        }
    }
}
