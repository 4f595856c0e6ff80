//! How one task is shared between threads.

use std::ops::Range;

use crate::task::Extent;

/// Starting and joining the threads, in the measure of [`Extent::cost`].
const JOIN_COST: usize = 10_000;

/// Claiming and setting up one part.
const PART_COST: usize = 1_000;

/// A way to cut a task.
#[derive(Clone, Copy)]
struct Grid {
    unit_parts: usize,
    slice_parts: usize,
    /// Whether neighbouring parts, which go to one thread, have the same slices and not the same units.
    shares_weights: bool,
}

impl Grid {
    fn parts(self) -> usize {
        self.unit_parts * self.slice_parts
    }

    /// Those of the largest part.
    fn units(self, extent: &Extent) -> usize {
        extent.units.min(extent.units.div_ceil(extent.unit_multiple).div_ceil(self.unit_parts) * extent.unit_multiple)
    }

    fn are_kept(self, extent: &Extent) -> bool {
        !self.shares_weights && self.units(extent) <= extent.kept_units
    }

    /// Cores differ in speed from moment to moment, and the others then wait for some of the last part.
    fn time(self, extent: &Extent, threads: usize) -> f32 {
        let (units, rounds) = (self.units(extent) as f32, self.parts().div_ceil(threads));
        let all = units * extent.cost as f32 + extent.slices_setup as f32;
        let work = |slices: f32| all * slices / extent.slices as f32 + PART_COST as f32;
        let (most, setup) = (work(extent.slices.div_ceil(self.slice_parts) as f32), units * extent.unit_setup as f32);
        if self.parts() == 1 {
            most + setup
        } else if self.are_kept(extent) {
            // A thread that takes over a part with other units must set those up too.
            let lag = if rounds > 1 && self.unit_parts > 1 { 1.0 } else { 0.25 };
            let setups = rounds.div_ceil(self.slice_parts) as f32 + lag;
            work(extent.slices as f32 / self.slice_parts as f32) * rounds as f32 + most + setup * setups
        } else {
            (most + setup) * (rounds as f32 + 0.25)
        }
    }

    /// The same on a matrix unit. The factors were fitted to the time of every grid, for the layers of three models on a Xeon.
    fn tiled_time(self, extent: &Extent, threads: usize) -> f32 {
        let [units, all_units, slices, cost, unit_parts, slice_parts, threads] =
            [self.units(extent), extent.units, extent.slices, extent.cost, self.unit_parts, self.slice_parts, threads]
                .map(|count| count as f32);
        let (weights, setup) = (extent.slices_setup as f32, units * extent.unit_setup as f32);
        let rounds = (unit_parts * slice_parts / threads).max(1.0);
        let work = rounds * (all_units * cost / (unit_parts * slice_parts) + PART_COST as f32);
        let setups = if self.are_kept(extent) { (rounds / slice_parts).max(1.0) } else { rounds };
        let fetches =
            if self.shares_weights || self.slice_parts == 1 { (rounds / unit_parts).max(1.0) } else { rounds };
        // Weights that a thread has had before are in its second-level cache.
        let fetching = weights / slice_parts * (fetches + 0.3 * (rounds - fetches));
        let scattering = extent.scatter_cost as f32 * all_units * slices / threads * (1.0 - 1.0 / slice_parts);
        let last = (units * cost + weights) * (slices / slice_parts).ceil() / slices + setup;
        work + setup * setups + fetching + scattering + last / 2.0
    }
}

/// A task cut into a grid of parts.
pub(crate) struct Split {
    pub job: usize,
    extent: Extent,
    grid: Grid,
}

impl Split {
    /// Picks the grid that should finish first. `spread_bytes` of the input were written by all threads together.
    pub fn new(job: usize, extent: Extent, threads: usize, spread_bytes: usize) -> Self {
        let whole = Grid { unit_parts: 1, slice_parts: 1, shares_weights: false };
        // Alone, a thread first fetches the others' shares, and a byte from another core takes about an instruction.
        let mut best = (whole, whole.time(&extent, threads) + (spread_bytes - spread_bytes / threads) as f32);
        if threads == 1 || best.1 <= JOIN_COST as f32 {
            return Self { job, extent, grid: whole };
        }
        let groups = extent.units.div_ceil(extent.unit_multiple);
        let are_weights_larger = extent.slices_setup > extent.unit_setup.saturating_mul(extent.units);
        for parts in [1, 2, 4, 8].map(|rounds| rounds * threads) {
            for slice_parts in (0..=parts.min(2 * extent.slices - 1).ilog2()).map(|power| extent.slices.min(1 << power))
            {
                let grid = Grid { unit_parts: (parts / slice_parts).min(groups), slice_parts, ..whole };
                let mut weigh = |shares_weights, time: fn(Grid, &Extent, usize) -> f32| {
                    let grid = Grid { shares_weights, ..grid };
                    let time = time(grid, &extent, threads) + JOIN_COST as f32;
                    best = if grid.parts() > 1 && time < best.1 { (grid, time) } else { best };
                };
                if extent.scatter_cost > 0 {
                    weigh(false, Grid::tiled_time);
                    weigh(true, Grid::tiled_time);
                } else {
                    weigh(are_weights_larger && !grid.are_kept(&extent), Grid::time);
                }
            }
        }
        Self { job, extent, grid: best.0 }
    }

    /// Whether a thread's next part may find its units set up.
    pub fn keeps_units(&self) -> bool {
        self.grid.are_kept(&self.extent) && self.grid.slice_parts > 1
    }

    pub fn parts(&self) -> usize {
        self.grid.parts()
    }

    /// All units and slices.
    pub fn whole(&self) -> (Range<usize>, Range<usize>) {
        (0..self.extent.units, 0..self.extent.slices)
    }

    /// Its units and slices.
    pub fn part(&self, part: usize) -> (Range<usize>, Range<usize>) {
        let Extent { units, unit_multiple, slices, .. } = self.extent;
        let Grid { unit_parts, slice_parts, shares_weights } = self.grid;
        let (unit_part, slice_part) = if shares_weights {
            (part % unit_parts, part / unit_parts)
        } else {
            (part / slice_parts, part % slice_parts)
        };
        let unit = |part: usize| units.min(part * units.div_ceil(unit_multiple) / unit_parts * unit_multiple);
        let slice = |part: usize| part * slices / slice_parts;
        (unit(unit_part)..unit(unit_part + 1), slice(slice_part)..slice(slice_part + 1))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn parts_cover_the_work_once() {
        let mut random = fastrand::Rng::with_seed(0);
        for _ in 0..2000 {
            let extent = Extent {
                unit_multiple: random.usize(1..30),
                slices: random.usize(1..20),
                unit_setup: random.usize(..100),
                slices_setup: random.usize(..20_000),
                kept_units: random.usize(..100),
                scatter_cost: 48 * random.usize(..2),
                ..Extent::new(random.usize(1..200), random.usize(..10_000))
            };
            let split = Split::new(0, extent, random.usize(1..20), random.usize(..50_000));
            let mut counts = vec![0; extent.units * extent.slices];
            for (units, slices) in (0..split.parts()).map(|part| split.part(part)) {
                assert!(!units.is_empty() && !slices.is_empty());
                units.for_each(|unit| slices.clone().for_each(|slice| counts[unit * extent.slices + slice] += 1));
            }
            assert!(counts.iter().all(|&count| count == 1));
        }
    }

    #[test]
    fn light_work_stays_with_the_threads_that_hold_its_input() {
        let parts = |spread_bytes| Split::new(0, Extent::new(200, 100), 2, spread_bytes).parts();
        assert!(parts(0) == 1 && parts(150_000) > 1);
    }

    #[test]
    fn small_work_stays_whole_and_heavy_weights_are_not_read_twice() {
        assert_eq!(Split::new(0, Extent::new(10, 100), 8, 0).parts(), 1);
        let extent = Extent { slices: 64, unit_setup: 400, slices_setup: 400_000, ..Extent::new(48, 100_000) };
        let split = Split::new(0, extent, 4, 0);
        assert!(split.grid.unit_parts == 1 && split.parts() >= 4);
    }
}
