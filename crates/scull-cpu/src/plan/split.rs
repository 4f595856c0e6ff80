//! How one task is shared between threads.

use std::ops::Range;

use crate::task::Extent;

/// Starting and joining the threads, in the measure of [`Extent::cost`].
const JOIN_COST: usize = 10_000;

/// Claiming and setting up one part.
const PART_COST: usize = 1_000;

/// A task cut into a grid of parts.
pub(crate) struct Split {
    pub job: usize,
    extent: Extent,
    unit_parts: usize,
    slice_parts: usize,
    are_kept: bool,
}

impl Split {
    /// Picks the grid that should finish first. `spread_bytes` of the input were written by all threads together.
    pub fn new(job: usize, extent: Extent, threads: usize, spread_bytes: usize) -> Self {
        // Alone, a thread first fetches the others' shares, and a byte from another core takes about an instruction.
        let gathering = (spread_bytes - spread_bytes / threads) as f32;
        let groups = extent.units.div_ceil(extent.unit_multiple);
        let units_of = |unit_parts: usize| extent.units.min(groups.div_ceil(unit_parts) * extent.unit_multiple);
        let time = |(unit_parts, slice_parts): (usize, usize)| {
            let (units, parts) = (units_of(unit_parts), unit_parts * slice_parts);
            let all = units as f32 * extent.cost as f32 + extent.slices_setup as f32;
            let work = |slices: f32| all * slices / extent.slices as f32 + PART_COST as f32;
            let (most, setup) =
                (work(extent.slices.div_ceil(slice_parts) as f32), units as f32 * extent.unit_setup as f32);
            // Cores differ in speed from moment to moment, and the others then wait for some of the last part. Where parts are
            // cheap, count all of it: a matrix unit's speed differs threefold.
            let rounds = parts.div_ceil(threads);
            match parts {
                1 => most + setup + gathering,
                _ if units <= extent.kept_units => {
                    // A thread that takes over a part with other units must set those up too.
                    let lag = if rounds > 1 && unit_parts > 1 { 1.0 } else { 0.25 };
                    let setups = rounds.div_ceil(slice_parts) as f32 + lag;
                    work(extent.slices as f32 / slice_parts as f32) * rounds as f32
                        + most
                        + setup * setups
                        + JOIN_COST as f32
                }
                _ => (most + setup) * (rounds as f32 + 0.25) + JOIN_COST as f32,
            }
        };
        let mut best = ((1, 1), time((1, 1)));
        if threads > 1 && best.1 > JOIN_COST as f32 {
            for parts in [1, 2, 4, 8].map(|rounds| rounds * threads) {
                for slice_parts in
                    (0..=parts.min(2 * extent.slices - 1).ilog2()).map(|power| extent.slices.min(1 << power))
                {
                    let grid = ((parts / slice_parts).min(groups), slice_parts);
                    let time = time(grid);
                    best = if time < best.1 { (grid, time) } else { best };
                }
            }
        }
        let (unit_parts, slice_parts) = best.0;
        Self { job, extent, unit_parts, slice_parts, are_kept: units_of(unit_parts) <= extent.kept_units }
    }

    /// Whether a thread's next part may find its units set up.
    pub fn keeps_units(&self) -> bool {
        self.are_kept && self.slice_parts > 1
    }

    pub fn parts(&self) -> usize {
        self.unit_parts * self.slice_parts
    }

    /// All units and slices.
    pub fn whole(&self) -> (Range<usize>, Range<usize>) {
        (0..self.extent.units, 0..self.extent.slices)
    }

    /// Its units and slices. Neighbouring parts go to one thread, so they share the weights or the input: the one that
    /// is kept, or else the larger.
    pub fn part(&self, part: usize) -> (Range<usize>, Range<usize>) {
        let Extent { units, unit_multiple, slices, unit_setup, slices_setup, .. } = self.extent;
        let (unit_part, slice_part) = if !self.are_kept && slices_setup > unit_setup.saturating_mul(units) {
            (part % self.unit_parts, part / self.unit_parts)
        } else {
            (part / self.slice_parts, part % self.slice_parts)
        };
        let unit = |part: usize| units.min(part * units.div_ceil(unit_multiple) / self.unit_parts * unit_multiple);
        let slice = |part: usize| part * slices / self.slice_parts;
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
        assert!(split.unit_parts == 1 && split.parts() >= 4);
    }
}
