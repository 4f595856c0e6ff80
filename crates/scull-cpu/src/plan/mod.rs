//! Everything that is worked out once for a shape: tasks, how they are shared between threads, and where buffers lie.

mod band;
mod in_place;
mod load;
mod narrow;
mod split;

use std::ops::Range;

use scull_compile::arena::{Block, Packing, plan_arena};
use scull_compile::schedule::Place;
use scull_ir::{Result, Sizes, ensure};

use self::band::Band;
pub(crate) use self::load::{Loaded, load};
use self::split::Split;
use crate::kernels::lookahead::Span;
use crate::system::memory::{ALIGNMENT, Pages};
use crate::task::Job;

/// In the measure of [`Extent::cost`](crate::task::Extent::cost): about 20 µs.
const LIGHT_PHASE: usize = 100_000;

/// What runs between two joins of the threads.
pub(crate) enum Phase {
    Split(Split),
    Band(Band),
}

impl Phase {
    pub fn jobs(&self) -> Range<usize> {
        match self {
            Self::Split(split) => split.job..split.job + 1,
            Self::Band(band) => band.jobs.clone(),
        }
    }

    fn parts(&self) -> usize {
        match self {
            Self::Split(split) => split.parts(),
            Self::Band(band) => band.parts,
        }
    }

    fn ring_bytes(&self) -> usize {
        let Self::Band(band) = self else { return 0 };
        band.rings().map(|(_, bytes)| bytes.next_multiple_of(ALIGNMENT)).sum()
    }
}

#[derive(Clone, Copy)]
pub(crate) enum Location {
    /// An input, an output or a constant.
    Outside,
    Arena {
        offset: usize,
    },
    Ring {
        offset: usize,
        bytes: usize,
    },
}

pub(crate) struct Plan {
    pub jobs: Vec<Job>,
    pub phases: Vec<Phase>,
    /// By job.
    phase_of: Vec<usize>,
    /// By buffer: the schedule's, then the jobs' own.
    pub locations: Vec<Location>,
    pub buffer_bytes: Vec<usize>,
    /// The buffer whose memory each uses, which for most is itself.
    pub homes: Vec<usize>,
    pub packing: Packing,
    /// For each thread.
    pub scratch_bytes: usize,
    pub ring_bytes: usize,
    /// The cost of all jobs, if threads share some and the phases are so short that this may not pay.
    pub light_cost: Option<usize>,
}

impl Plan {
    pub fn new(loaded: &Loaded, sizes: &Sizes) -> Result<Self> {
        let Loaded { machine, schedule, prepared, .. } = loaded;
        let mut buffer_bytes: Vec<usize> = schedule.buffers.iter().map(|buffer| buffer.bytes(sizes)).collect();
        check_addressable(buffer_bytes.iter().copied().max().unwrap_or(0))?;
        let mut jobs = Vec::with_capacity(schedule.steps.len());
        for (index, (step, prepared)) in schedule.steps.iter().zip(prepared).enumerate() {
            if !step.output.is_empty(sizes) {
                prepared.add_jobs(index, step, sizes, machine, &mut buffer_bytes, &mut jobs)?;
            }
        }
        band::delay_producers(&mut jobs, machine);
        let is_outside = |buffer: usize| schedule.buffers.get(buffer).is_some_and(|b| !matches!(b.place, Place::Arena));
        let mut lifetimes = vec![None; buffer_bytes.len()];
        for (index, job) in jobs.iter().enumerate() {
            for access in job.reads.iter().chain([&job.write]).filter(|access| !is_outside(access.buffer)) {
                lifetimes[access.buffer].get_or_insert((index, index)).1 = index;
            }
        }

        let mut locations = vec![Location::Outside; buffer_bytes.len()];
        let bands = band::find(&jobs, &lifetimes, machine);
        let is_in_band = |job| {
            bands.get(bands.partition_point(|band| band.jobs.end <= job)).is_some_and(|band| band.jobs.start <= job)
        };
        if machine.matrix_unit.is_some() {
            narrow::stripe(&mut jobs, is_in_band, &mut buffer_bytes);
        }
        let mut bands = bands.into_iter().peekable();
        // By buffer, whether several threads wrote it.
        let mut is_spread = vec![false; buffer_bytes.len()];
        let (mut phases, mut phase_of) = (Vec::new(), Vec::new());
        while let Some(job) = jobs.get(phase_of.len()) {
            let Some(band) = bands.next_if(|band| band.jobs.start == phase_of.len()) else {
                let spread = job.reads.iter().filter(|read| is_spread[read.buffer]);
                let spread_bytes = spread.fold(0, |bytes, read| buffer_bytes[read.buffer].saturating_add(bytes));
                let split = Split::new(phase_of.len(), job.task.extent(), machine.pool.threads(), spread_bytes);
                is_spread[job.write.buffer] = split.parts() > 1;
                phases.push(Phase::Split(split));
                phase_of.push(phases.len() - 1);
                continue;
            };
            jobs[band.jobs.clone()].iter().for_each(|job| is_spread[job.write.buffer] = band.parts > 1);
            let mut offset = 0;
            for (buffer, bytes) in band.rings() {
                (locations[buffer], lifetimes[buffer]) = (Location::Ring { offset, bytes }, None);
                offset += bytes.next_multiple_of(ALIGNMENT);
            }
            phase_of.resize(band.jobs.end, phases.len());
            phases.push(Phase::Band(band));
        }

        let homes = in_place::overwrite_residuals((&jobs, &phase_of), &buffer_bytes, &mut lifetimes);
        let block = |(lifetime, &bytes): (&Option<(usize, usize)>, _)| {
            lifetime.map_or_else(Block::default, |(a, b)| Block { bytes, first: phase_of[a], last: phase_of[b] })
        };
        let arena = plan_arena(&lifetimes.iter().zip(&buffer_bytes).map(block).collect::<Vec<_>>(), ALIGNMENT)?;
        let packing = arena.packing();
        for (buffer, offset) in arena.offsets.into_iter().enumerate().filter(|&(index, _)| lifetimes[index].is_some()) {
            locations[buffer] = Location::Arena { offset };
        }
        let locations = homes.iter().map(|&home| locations[home]).collect();
        let scratch_bytes = jobs.iter().map(|job| job.task.extent().scratch_bytes).max().unwrap_or(0);
        let ring_bytes = phases.iter().map(Phase::ring_bytes).max().unwrap_or(0);
        let costs = jobs.iter().map(|job| job.task.extent()).map(|extent| extent.units.saturating_mul(extent.cost));
        let light_cost = phases.iter().any(|phase| phase.parts() > 1).then(|| costs.fold(1, usize::saturating_add));
        let light_cost = light_cost.filter(|&cost| cost / phases.len() < LIGHT_PHASE);
        Ok(Self {
            jobs,
            phases,
            phase_of,
            locations,
            buffer_bytes,
            homes,
            packing,
            scratch_bytes,
            ring_bytes,
            light_cost,
        })
    }

    /// The weights that a thread should start on after this part. `share` gives its own among so many parts.
    pub fn next_weights(&self, split: &Split, part: usize, share: impl Fn(usize) -> Range<usize>) -> Option<Span> {
        let of = |split: &Split, part: usize| self.jobs[split.job].task.first_weights(&split.part(part).1);
        let own = share(split.parts());
        if own.contains(&part) && own.contains(&(part + 1)) {
            return Some(of(split, part + 1));
        }
        let of_phase = |phase: &Phase| match phase {
            Phase::Split(split) => share(split.parts()).next().map(|part| of(split, part)),
            Phase::Band(_) => None,
        };
        // A norm and a conversion may lie between two products.
        let later = self.phases[self.phase_of[split.job] + 1..].iter().take(3);
        Some(later.map_while(of_phase).find(|span| span.bytes > 0).unwrap_or(Span::EMPTY))
    }
}

/// Refuses a tensor that could never be held before planning spends time and memory in proportion to its sizes.
fn check_addressable(bytes: usize) -> Result<()> {
    ensure!(
        bytes < 1 << 30 || Pages::new(bytes).is_some(),
        Memory,
        "cannot allocate {bytes} bytes for these input shapes"
    );
    Ok(())
}
