//! Bands: runs of jobs that move down an image together, a few lines at a time.
//!
//! What one job hands to the next never exists whole. It lives in a ring of lines that stays in the core's cache. On
//! each beat the last job makes a few more lines, and every earlier job makes just those that the later ones now need.
//! A thread that starts in the middle of an image first recomputes the lines above that its windows reach.

use std::ops::Range;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Instant;

use crate::kernels::lookahead::Span;
use crate::task::{Access, Grid, Job, Lines, Machine, Worker, segments};

const MAX_JOBS: usize = 12;

/// A thread that goes on with the next part repeats nothing, so parts can be small.
const PARTS_PER_THREAD: usize = 8;

/// Beats before the first output line, over which early jobs get ahead without needing larger rings.
const LEAD_BEATS: isize = 8;

/// Bounds the table of beats. No real image is this tall.
const MAX_BEATS: usize = 1 << 14;

/// A line number for each job.
type Front = [isize; MAX_JOBS];

pub(crate) struct Band {
    pub jobs: Range<usize>,
    pub parts: usize,
    stages: Vec<Stage>,
    lines_per_beat: usize,
    /// For one image.
    beats: usize,
    /// How far each job has got after each beat, from `-LEAD_BEATS` on.
    fronts: Vec<Front>,
}

struct Stage {
    lines: Lines,
    buffer: usize,
    grid: Grid,
    slices: usize,
    /// Later stages that read this one's buffer, and whether through a window.
    readers: Vec<(usize, bool)>,
    /// Zero if the output outlives the band.
    ring_lines: usize,
    /// The sizes of the rings whose lines the job takes to be adjacent.
    wraps: Vec<usize>,
    /// The images outside the band that the job touches, and whether through its window.
    outside: Vec<(usize, Grid, bool)>,
}

/// The bytes beyond which an image is worth a band. While all images fit the last-level cache, a lone thread saves less
/// on those of middling size than the short calls cost it. Several threads also save their joins.
fn large_bytes(jobs: &[Job], machine: &Machine) -> usize {
    let is_near = |job: &Job| job.write.grid.is_none_or(|grid| grid.bytes() / 4 <= machine.cache_bytes);
    if machine.pool.threads() == 1 && jobs.iter().all(is_near) { machine.cache_bytes } else { machine.cache_bytes / 4 }
}

/// Whether a job makes an image by lines, and of more than these bytes.
fn is_large(job: &Job, large_bytes: usize) -> bool {
    job.task.lines().is_some() && job.write.grid.is_some_and(|grid| grid.bytes() > large_bytes)
}

/// Moves each job that makes a large image out of no larger ones to just before its first reader, where the two can
/// share a band.
pub(crate) fn delay_producers(jobs: &mut [Job], machine: &Machine) {
    let large_bytes = large_bytes(jobs, machine);
    for index in (0..jobs.len()).rev() {
        let (job, bytes) = (&jobs[index], |access: &Access| access.grid.map_or(0, Grid::bytes));
        if is_large(job, large_bytes) && job.reads.iter().all(|read| bytes(read) <= bytes(&job.write)) {
            let reads_it = |other: &Job| other.reads.iter().any(|read| read.buffer == job.write.buffer);
            let distance = jobs[index + 1..].iter().position(reads_it).unwrap_or(0);
            jobs[index..=index + distance].rotate_left(1);
        }
    }
}

/// Chooses the bands that keep the most bytes out of memory. `lifetimes` has the first and last job of arena buffers.
pub(crate) fn find(jobs: &[Job], lifetimes: &[Option<(usize, usize)>], machine: &Machine) -> Vec<Band> {
    // For each position, the best saving from there on, and where the band that starts there ends.
    let mut best = vec![(0, 0); jobs.len() + 1];
    let large_bytes = large_bytes(jobs, machine);
    for start in (0..jobs.len()).rev() {
        best[start] = (best[start + 1].0, start);
        if !is_large(&jobs[start], large_bytes) {
            continue;
        }
        let streams = |job: &&Job| job.write.grid.is_some() && job.task.lines().is_some();
        for end in start + 1..=start + jobs[start..].iter().take(MAX_JOBS).take_while(streams).count() {
            let saving = Band::outline(jobs, start..end, lifetimes).and_then(|band| band.saving(jobs, machine));
            // Even a band of one job, which saves nothing, gains the lookahead.
            if let Some(total) = saving.map(|saving| saving + 1 + best[end].0).filter(|&total| total > best[start].0) {
                best[start] = (total, end);
            }
        }
    }
    let (mut bands, mut start) = (Vec::new(), 0);
    while start < jobs.len() {
        let end = best[start].1;
        if end > start {
            bands.extend(
                Band::outline(jobs, start..end, lifetimes)
                    .map(|band| band.lengthen_beats(jobs, machine).complete(jobs, machine)),
            );
        }
        start = end.max(start + 1);
    }
    bands
}

fn round_down(line: isize, group: usize) -> isize {
    if group == 1 { line } else { line - line.rem_euclid(group as isize) }
}

impl Band {
    /// The stages, if these jobs can run as a band. Rings are marked by a size of one line.
    fn outline(all: &[Job], range: Range<usize>, lifetimes: &[Option<(usize, usize)>]) -> Option<Self> {
        let jobs = &all[range.clone()];
        let last = jobs.last()?.write.grid?;
        let mut stages = Vec::with_capacity(jobs.len());
        for (index, job) in jobs.iter().enumerate() {
            let (lines, buffer, grid) = (job.task.lines()?, job.write.buffer, job.write.grid?);
            let mut readers = Vec::new();
            for (other, other_job) in jobs.iter().enumerate() {
                let touches = other_job.reads.iter().chain([&other_job.write]).enumerate();
                for (position, access) in touches.filter(|(_, access)| access.buffer == buffer) {
                    access.grid.filter(|&seen| seen == grid && grid.images == last.images)?;
                    if other > index && position < other_job.reads.len() {
                        readers.push((other, position == 0 && other_job.task.lines()?.windowed));
                    }
                }
            }
            let is_inside = lifetimes[buffer].is_some_and(|(a, b)| range.contains(&a) && range.contains(&b));
            if is_inside && readers.is_empty() {
                return None;
            }
            let slices = job.task.extent().slices;
            stages.push(Stage {
                lines,
                buffer,
                grid,
                slices,
                readers,
                ring_lines: is_inside.into(),
                wraps: Vec::new(),
                outside: Vec::new(),
            });
        }
        // A line that outlives the band must be written by one thread only: nothing after it may look sideways.
        let first_kept = stages.iter().position(|stage| stage.ring_lines == 0)?;
        let in_step = |stage: &Stage| stage.grid.height == last.height && stage.readers.iter().all(|reader| !reader.1);
        let (kept, later) = (&stages[first_kept], &stages[first_kept + 1..]);
        if !in_step(kept) || !later.iter().all(|stage| in_step(stage) && stage.lines.group == 1) {
            return None;
        }
        let wanted = |stage: &Stage| {
            let Lines { group, units_per_group, least_units, .. } = stage.lines;
            (least_units.div_ceil(units_per_group) * group * last.height).div_ceil(stage.grid.height)
        };
        let lines_per_beat = stages.iter().map(wanted).max()?.max(1).next_multiple_of(kept.lines.group);
        let beats = last.height.div_ceil(lines_per_beat);
        (beats <= MAX_BEATS).then_some(Self {
            jobs: range,
            parts: 1,
            stages,
            lines_per_beat,
            beats,
            fronts: Vec::new(),
        })
    }

    /// The end of the lines that each job has made after a beat. It is negative before the job starts.
    fn front(&self, jobs: &[Job], beat: isize) -> Front {
        let mut ends = [0; MAX_JOBS];
        for (index, stage) in self.stages.iter().enumerate().rev() {
            let needed = |&(reader, windowed): &(usize, bool)| match windowed {
                true => jobs[self.jobs.start + reader].task.reach(ends[reader] - 1).end,
                false => ends[reader],
            };
            let needed = stage.readers.iter().map(needed).max().filter(|_| stage.ring_lines > 0);
            let end = needed.unwrap_or((beat + 1) * self.lines_per_beat as isize);
            ends[index] = (-round_down(-end, stage.lines.group)).min(stage.grid.height as isize);
        }
        ends
    }

    /// The first of a stage's lines that is needed if its readers go on from `lines`.
    fn oldest_needed(&self, jobs: &[Job], stage: &Stage, lines: &Front) -> Option<isize> {
        let needed = |&(reader, windowed): &(usize, bool)| match windowed {
            true => jobs[self.jobs.start + reader].task.reach(lines[reader].max(0)).start.max(0),
            false => lines[reader].max(0),
        };
        stage.readers.iter().map(needed).min()
    }

    /// The first line that each job must make for a thread that starts at this beat.
    fn origin(&self, jobs: &[Job], beat: usize) -> Front {
        let mut starts = [0; MAX_JOBS];
        for (index, stage) in self.stages.iter().enumerate().rev() {
            let needed = self.oldest_needed(jobs, stage, &starts).filter(|_| stage.ring_lines > 0);
            starts[index] = round_down(needed.unwrap_or((beat * self.lines_per_beat) as isize), stage.lines.group);
        }
        starts
    }

    /// The lines of a stage that are live during the beat from one front to the next.
    fn live_lines(&self, jobs: &[Job], index: usize, before: &Front, after: &Front) -> usize {
        let oldest = self.oldest_needed(jobs, &self.stages[index], before).unwrap_or(0).min(before[index].max(0));
        (after[index] - oldest).max(1) as usize
    }

    /// The memory traffic that the band saves, or `None` if it would overflow the cache or keep threads idle.
    fn saving(&self, jobs: &[Job], machine: &Machine) -> Option<usize> {
        let (threads, images, middle) = (machine.pool.threads(), self.stages[0].grid.images, self.beats / 2);
        // The busiest thread may have a tenth more lines than its share, or a fifth where a matrix unit makes memory count for more.
        let tenths = if machine.digits.is_some() { 12 } else { 11 };
        let busiest = (images * self.beats).div_ceil(threads) * self.lines_per_beat;
        if threads > 1 && busiest * threads * 10 > images * self.stages[self.stages.len() - 1].grid.height * tenths {
            return None;
        }
        // A matrix unit's speed differs threefold between cores, and with a single beat each none could help another.
        if threads > 1 && machine.digits.is_some() && 2 * images * self.beats < 3 * threads {
            return None;
        }
        let [before, after] = [-1, 0].map(|offset| self.front(jobs, middle as isize + offset));
        let origin = self.origin(jobs, middle);
        let (mut footprint, mut saved) = (0, 0);
        for (index, Stage { grid, lines, readers, ring_lines, buffer, .. }) in self.stages.iter().enumerate() {
            let repeated = (before[index] - origin[index]).max(0) as usize * 2 * (threads - 1);
            if repeated * 8 > images * grid.height {
                return None;
            }
            footprint += lines.weight_bytes;
            if self.stages[..index].iter().all(|earlier| earlier.buffer != *buffer) {
                footprint += self.live_lines(jobs, index, &before, &after) * grid.line_bytes * ring_lines;
                saved += images * grid.height * grid.line_bytes * (readers.len() + 2 * ring_lines);
            }
        }
        (footprint <= machine.cache_bytes).then_some(saved)
    }

    /// A matrix unit's calls are short, and each converts some lines again. So its beats grow while the cache has room.
    fn lengthen_beats(mut self, jobs: &[Job], machine: &Machine) -> Self {
        let (threads, Grid { images, height, .. }) = (machine.pool.threads(), self.stages[self.stages.len() - 1].grid);
        for _ in 0..if machine.digits.is_some() { 2 } else { 0 } {
            let before = (self.lines_per_beat, self.beats);
            (self.lines_per_beat, self.beats) = (2 * before.0, height.div_ceil(2 * before.0));
            if self.beats < 2
                || (threads > 1 && images * self.beats < 4 * threads)
                || self.saving(jobs, machine).is_none()
            {
                (self.lines_per_beat, self.beats) = before;
                break;
            }
        }
        self
    }

    /// Works out every beat, and from them the rings' sizes.
    fn complete(mut self, jobs: &[Job], machine: &Machine) -> Self {
        self.fronts = (-LEAD_BEATS..self.beats as isize).map(|beat| self.front(jobs, beat)).collect();
        let largest = |index: usize| {
            let beats = [[0; MAX_JOBS]].iter().chain(&self.fronts).zip(&self.fronts);
            beats.map(|(before, after)| self.live_lines(jobs, index, before, after)).max().unwrap_or(1)
        };
        let sizes: Vec<_> = self
            .stages
            .iter()
            .enumerate()
            .map(|(index, stage)| (stage.buffer, largest(index) * stage.ring_lines))
            .collect();
        let ring_lines =
            |buffer: usize| sizes.iter().filter(|size| size.0 == buffer).map(|size| size.1).max().unwrap_or(0);
        for (stage, job) in self.stages.iter_mut().zip(&jobs[self.jobs.clone()]) {
            stage.ring_lines = ring_lines(stage.buffer);
            for (position, access) in job.reads.iter().chain([&job.write]).enumerate() {
                let windowed = position == 0 && stage.lines.windowed;
                let grid = access.grid.filter(|_| ring_lines(access.buffer) == 0);
                stage.outside.extend(grid.map(|grid| (access.buffer, grid, windowed)));
            }
            if stage.lines.group == 1 {
                let adjacent = job.reads.iter().skip(stage.lines.windowed.into()).chain([&job.write]);
                stage.wraps = adjacent.map(|access| ring_lines(access.buffer)).filter(|&lines| lines > 0).collect();
            }
        }
        let threads = machine.pool.threads();
        if threads > 1 {
            self.parts = (self.stages[0].grid.images * self.beats).min(PARTS_PER_THREAD * threads);
        }
        self
    }

    /// Each ring's buffer and bytes.
    pub fn rings(&self) -> impl Iterator<Item = (usize, usize)> {
        let is_first =
            |&(index, stage): &(usize, &Stage)| self.stages[..index].iter().all(|s| s.buffer != stage.buffer);
        let rings = self.stages.iter().enumerate().filter(is_first).filter(|(_, stage)| stage.ring_lines > 0);
        rings.map(|(_, stage)| (stage.buffer, stage.ring_lines * stage.grid.line_bytes))
    }

    /// Queues what the stages after this one will touch outside the band, up to the next that multiplies matrices.
    fn look_ahead(&self, jobs: &[Job], image: usize, beat: usize, index: usize, worker: &Worker) {
        worker.lookahead.clear();
        let count = self.stages.len();
        for (beat, index) in (index + 1..=index + count).map(|next| (beat + next / count, next % count)) {
            let Some([before, after]) = self.fronts.get(beat.wrapping_sub(1)..beat + 1) else { return };
            for &(buffer, grid, windowed) in &self.stages[index].outside {
                let [start, end] = [before[index], after[index]].map(|end| {
                    let end = if windowed { jobs[self.jobs.start + index].task.reach(end - 1).end } else { end };
                    (image * grid.height + end.clamp(0, grid.height as isize) as usize) * grid.line_bytes
                });
                worker.lookahead.push(Span { start: worker.address(buffer, start), bytes: end.saturating_sub(start) });
            }
            if self.stages[index].lines.weight_bytes > 0 {
                return;
            }
        }
    }

    /// Runs a part. `continues` says that this worker has just run the one before, so its rings are filled.
    ///
    /// # Safety
    /// As for [`Task::run`](crate::task::Task::run), for all the jobs.
    pub unsafe fn run(
        &self,
        jobs: &[Job],
        part: usize,
        continues: bool,
        worker: &Worker,
        clocks: Option<&[AtomicU64]>,
    ) {
        let edge = |part: usize| part * self.stages[0].grid.images * self.beats / self.parts;
        for (image, beats) in segments(edge(part)..edge(part + 1), self.beats) {
            let lead = LEAD_BEATS as usize;
            let (mut done, first) = match continues && beats.start > 0 {
                true => (self.fronts[lead + beats.start - 1].map(|line| line.max(0)), lead + beats.start),
                false => (self.origin(jobs, beats.start), 0),
            };
            for (beat, front) in self.fronts.iter().enumerate().take(lead + beats.end).skip(first) {
                for (index, stage) in self.stages.iter().enumerate() {
                    if front[index] <= done[index] {
                        continue;
                    }
                    if stage.lines.weight_bytes > 0 {
                        self.look_ahead(jobs, image, beat, index, worker);
                    }
                    let (job, start) = (self.jobs.start + index, clocks.map(|_| Instant::now()));
                    // SAFETY: the caller's promise; the rings hold every line that is still needed.
                    unsafe { stage.run(&jobs[job], image, done[index] as usize..front[index] as usize, worker) };
                    done[index] = front[index];
                    if let Some((clocks, start)) = clocks.zip(start) {
                        clocks[job].fetch_add(start.elapsed().as_nanos() as u64, Ordering::Relaxed);
                    }
                }
            }
        }
    }
}

impl Stage {
    unsafe fn run(&self, job: &Job, image: usize, mut lines: Range<usize>, worker: &Worker) {
        let Lines { group, units_per_group, .. } = self.lines;
        let unit = |line: usize| (image * self.grid.height.div_ceil(group) + line.div_ceil(group)) * units_per_group;
        while !lines.is_empty() {
            let to_wrap = self.wraps.iter().map(|ring| ring - (image * self.grid.height + lines.start) % ring);
            let end = lines.start + to_wrap.fold(lines.len(), usize::min);
            // SAFETY: see `Band::run`.
            unsafe { job.task.run(unit(lines.start)..unit(end), 0..self.slices, worker) };
            lines.start = end;
        }
    }
}
