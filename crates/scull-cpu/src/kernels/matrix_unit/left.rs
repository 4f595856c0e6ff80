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

    /// Its part of these rows, counted from their first. That may be empty.
    #[inline(always)]
    fn within(self, [first, end]: [usize; 2]) -> Self {
        let start = self.start.max(first);
        Self { start: start - first, end: self.end.min(end) - first, target: self.target + start - self.start }
    }
}

/// A left side in 32-bit values. Each tile lies at the sum of two offsets.
#[derive(Clone, Copy)]
pub(crate) struct Converted<'a> {
    pub start: *const f32,
    /// From one row of a tile to the next.
    pub pitch: usize,
    pub tiles: &'a [usize],
    pub steps: &'a [usize],
    /// The rows of all tiles, and their runs in order. The last ends with them, and their targets leave no gap.
    pub rows: usize,
    pub runs: &'a [Run],
}

/// The rows of two tiles, or fewer at the end.
#[derive(Clone, Copy)]
pub(crate) struct Pair<'a> {
    pub is_tall: bool,
    /// The offsets of the upper tile and the lower one, which repeats it if there is none.
    pub tiles: [usize; 2],
    pub pending: Pending<'a>,
}

/// The rows of a pair that are still to be finished, counted from its first.
#[derive(Clone, Copy, Default)]
pub(crate) struct Pending<'a> {
    current: Run,
    /// The runs after that one, and the pair's rows as they count them.
    later: &'a [Run],
    rows: [usize; 2],
}

impl<'a> Converted<'a> {
    #[inline(always)]
    pub fn pairs(self, side: usize) -> impl Iterator<Item = Pair<'a>> {
        let (mut runs, tiles) = (self.runs, &self.tiles[..self.rows.div_ceil(side)]);
        tiles.chunks(2).enumerate().map(move |(index, tiles)| {
            let rows = [2 * side * index, self.rows.min(2 * side * (index + 1))];
            while runs[0].end <= rows[0] {
                runs = &runs[1..];
            }
            let later = if runs[0].end < rows[1] { &runs[1..] } else { &[] };
            let pending = Pending { current: runs[0].within(rows), later, rows };
            Pair { is_tall: tiles.len() > 1, tiles: [tiles[0], tiles[tiles.len() - 1]], pending }
        })
    }
}

impl Pending<'_> {
    /// The next run of those below a row.
    #[inline(always)]
    pub fn take(&mut self, until: usize) -> Option<Run> {
        if self.current.start >= self.current.end {
            let (next, later) = self.later.split_first()?;
            (self.current, self.later) = (next.within(self.rows), if next.end < self.rows[1] { later } else { &[] });
        }
        let Run { start, end, target } = self.current;
        let taken = Run { start, end: end.min(until), target };
        (taken.start < taken.end).then(|| {
            self.current = Run { start: taken.end, end, target: target + taken.end - start };
            taken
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
        Converted { start, pitch: self.pitch, tiles: &self.tiles, steps: &self.steps[..steps], rows, runs: &[Run::ALL] }
    }
}
