//! A convolution's left side for a matrix unit, with each pixel converted once, and not once for each tap.
//!
//! A *plane* holds one step of channels for one *phase* of the strides, with the padding written out. Its lines are a few
//! positions longer than the output's. So a tile is any run of positions, and a tap only shifts it. Rows of a tile that lie
//! beyond the end of a line are computed and dropped.

use std::ops::Range;

use scull_ir::Conv;

use crate::kernels::Rows;
use crate::kernels::matrix_unit::{Conversion, Converted, Run, Side};
use crate::ops::geometry::{Axis, Geometry};
use crate::task::{Area, Scratch, Stored, Worker, segments};

/// A tap that would shift a tile further along a line gets a phase of its own.
const MOST_SHIFT: usize = 64;

/// The taps along one axis.
#[derive(Default)]
struct Taps {
    /// For each phase, its offset in the input and the largest shift of its taps.
    phases: Vec<[usize; 2]>,
    /// For each tap, its phase and shift.
    places: Vec<[usize; 2]>,
    reach: usize,
}

impl Taps {
    fn new([kernel, stride, dilation]: [usize; 3], most_shift: usize) -> Self {
        let (mut taps, shifts) = (Self::default(), most_shift > 0 && (kernel - 1) * dilation / stride <= most_shift);
        for distance in (0..kernel).map(|tap| tap * dilation) {
            let (offset, shift) = if shifts { (distance % stride, distance / stride) } else { (distance, 0) };
            let phase = taps.phases.iter().position(|own| own[0] == offset).unwrap_or(taps.phases.len());
            taps.phases.resize(taps.phases.len().max(phase + 1), [0; 2]);
            (taps.phases[phase], taps.reach) = ([offset, shift], shift);
            taps.places.push([phase, shift]);
        }
        taps
    }
}

/// What is the same for every shape. Steps go through all taps for one step of channels, which the cache then still has.
pub(super) struct Window {
    axes: [Taps; 3],
    /// The adjacent pixels that count as one tap: a whole row of the kernel, where that saves steps.
    joined: usize,
    /// The values of a tap.
    pub run: usize,
}

impl Window {
    /// `shape` is that of the weights, and `width` the depth of a step.
    pub fn new(conv: &Conv, shape: &[usize], width: usize) -> Self {
        let (mut axes, channels) = ([[1; 3]; 3], shape[shape.len() - 1]);
        for (index, axis) in axes[3 - conv.strides.len()..].iter_mut().enumerate() {
            *axis = [shape[index + 1], conv.strides[index], conv.dilations[index]];
        }
        let [across, _, dilation] = axes[2];
        let joins = dilation == 1 && channels < width && (across * channels).div_ceil(width) < across;
        let joined = if joins { across } else { 1 };
        axes[2][0] /= joined;
        // Every block of rows converts all the lines between its taps, which a large dilation would make most of the image.
        let most_shifts = [0, MOST_SHIFT.min(2 * axes[1][0]), MOST_SHIFT];
        Self { axes: [0, 1, 2].map(|axis| Taps::new(axes[axis], most_shifts[axis])), joined, run: joined * channels }
    }

    pub fn taps(&self) -> usize {
        self.axes.iter().map(|taps| taps.places.len()).product()
    }

    pub fn phases(&self) -> usize {
        self.axes.iter().map(|taps| taps.phases.len()).product()
    }

    /// The lines that a block converts beyond its own.
    pub fn halo(&self) -> usize {
        self.axes[1].reach
    }
}

/// How values get into the planes.
pub(super) struct Filler<'a> {
    pub convert: &'a dyn Fn(&Conversion),
    /// Each byte of the padding.
    pub padding: u8,
}

/// The planes of a block of output rows, for one shape.
pub(super) struct Planes {
    pub geometry: Geometry,
    pub input: Stored,
    /// The rows of a tile, the positions in a line, and the values in a plane.
    side: usize,
    line: usize,
    pitch: usize,
    pub steps: Vec<usize>,
    most_tiles: usize,
    most_lines: usize,
    planes: Area,
    tiles: Area,
    runs: Area,
    /// For a run that does not lie in the input as it is.
    spare: Area,
}

impl Planes {
    /// `rows` is the largest block.
    pub fn new(
        window: &Window,
        geometry: Geometry,
        input: Stored,
        [rows, side]: [usize; 2],
        scratch: &mut Scratch,
    ) -> Self {
        let ([_, height, width], [planes, lines, pixels]) = (geometry.axes, &window.axes);
        let line = width.output + pixels.reach;
        let line_count = (rows / width.output + 2).min(geometry.lines());
        let images = (line_count / height.output + 2).min(geometry.lines() / height.output);
        // An odd count keeps the planes in different sets of the cache.
        let pitch = ((rows + line_count * pixels.reach + images * lines.reach * line + side) | 1) * side;
        let (chunks, mut steps) = (window.run.div_ceil(2 * side), Vec::new());
        for chunk in 0..chunks {
            for [z, _] in &planes.places {
                for [y, down] in &lines.places {
                    let plane = |x: usize| ((z * lines.phases.len() + y) * pixels.phases.len() + x) * chunks + chunk;
                    steps.extend(
                        pixels.places.iter().map(|&[x, across]| plane(x) * pitch + (down * line + across) * side),
                    );
                }
            }
        }
        let most_tiles = rows / side + line_count + 1;
        Self {
            geometry,
            input,
            side,
            line,
            pitch,
            steps,
            most_tiles,
            most_lines: line_count,
            planes: scratch.reserve::<f32>(&[window.phases(), chunks, pitch]),
            tiles: scratch.reserve::<usize>(&[most_tiles]),
            runs: scratch.reserve::<Run>(&[line_count]),
            spare: scratch.reserve::<f32>(&[window.run]),
        }
    }

    /// What threads should get multiples of. A narrow image is cut between lines, or most parts would spill into one more tile.
    pub fn row_multiple(&self) -> usize {
        let width = self.geometry.axes[2].output;
        if width > 2 * self.side { self.side } else { width * ((self.side + self.line - width) / self.line).max(1) }
    }

    /// # Safety
    /// The worker must have this task's input and scratch memory, which the result borrows.
    pub unsafe fn left(&self, filler: &Filler, window: &Window, worker: &Worker, rows: Range<usize>) -> Converted<'_> {
        let ([_, height, width], side, start) = (&self.geometry.axes, self.side, worker.scratch::<f32>(self.planes));
        // SAFETY: the caller's promise.
        let (tiles, runs) = unsafe {
            (
                worker.scratch_slice::<usize>(self.tiles, self.most_tiles),
                worker.scratch_slice(self.runs, self.most_lines),
            )
        };
        let (mut origin, mut count, mut tile_end, mut lines, mut end, mut target) = (0, 0, 0, 0, 0, 0);
        for (image, pixels) in segments(rows, height.output * width.output) {
            if !worker.has_units {
                // SAFETY: the caller's promise; the planes have room for every image of a block.
                unsafe { self.fill(filler, window, worker, (image, pixels.clone()), start.add(origin * side)) };
            }
            let mut position = origin;
            for (_, own) in segments(pixels, width.output) {
                tile_end = position.max(tile_end);
                let first = count * side + position - tile_end;
                while tile_end < position + own.len() {
                    (tiles[count], count, tile_end) = (tile_end * side, count + 1, tile_end + side);
                }
                // With no positions between them, lines make one run.
                if lines == 0 || first != end {
                    (runs[lines], lines) = (Run { start: first, end: first, target }, lines + 1);
                }
                (end, target) = (first + own.len(), target + own.len());
                runs[lines - 1].end = end;
                position += own.len() + window.axes[2].reach;
            }
            origin = position + window.halo() * self.line;
        }
        Converted {
            start,
            pitch: side,
            tiles,
            steps: &self.steps,
            overlaps: window.taps() > window.phases(),
            rows: end,
            runs: &runs[..lines],
        }
    }

    /// Converts all that some pixels of one output image read. The first of them goes to `to`.
    unsafe fn fill(
        &self,
        filler: &Filler,
        window: &Window,
        worker: &Worker,
        (image, pixels): (usize, Range<usize>),
        mut to: *mut f32,
    ) {
        let ([depth, height, width], side) = (&self.geometry.axes, self.side);
        let (lines, ends) = (
            [pixels.start, pixels.end - 1].map(|at| at / width.output),
            [pixels.start, pixels.end - 1].map(|at| at % width.output),
        );
        for &[dz, _] in &window.axes[0].phases {
            let z = Axis { dilation: 1, ..*depth }.source(image % depth.output, dz);
            for &[dy, down] in &window.axes[1].phases {
                for &[dx, across] in &window.axes[2].phases {
                    let along = Axis {
                        output: self.line,
                        kernel: window.joined,
                        dilation: 1,
                        padding: width.padding - dx as isize,
                        ..*width
                    };
                    for y in lines[0]..=lines[1] + down {
                        let source = z.zip(Axis { dilation: 1, ..*height }.source(y, dy));
                        let source = source.map(|(z, y)| {
                            worker.rows(self.input.matrix, self.geometry.first_row(image / depth.output, z, y))
                        });
                        let first = if y == lines[0] || lines[0] == lines[1] { ends[0] } else { 0 };
                        let last =
                            if y == lines[1] + down || lines[0] == lines[1] { ends[1] } else { width.output - 1 };
                        let line = Rows::new(to.wrapping_sub(ends[0] * side), side).skip((y - lines[0]) * self.line, 0);
                        // SAFETY: the caller's promise.
                        unsafe {
                            self.fill_line(filler, (window, &along), worker, (source, line), first..last + across + 1)
                        };
                    }
                    to = to.wrapping_add(window.run.div_ceil(2 * side) * self.pitch);
                }
            }
        }
    }

    unsafe fn fill_line(
        &self,
        filler: &Filler,
        (window, along): (&Window, &Axis),
        worker: &Worker,
        (source, to): (Option<Rows>, Rows),
        all: Range<usize>,
    ) {
        let (depth, channels, step_pitch) = (window.run, window.run / window.joined, self.pitch);
        let source_of = |source: Rows, x: usize, tap: usize| source.at(along.position(x, tap) as usize, 0);
        let mut whole = all.end..all.end;
        // SAFETY: only pixels inside the input are read, and the caller has room for all positions.
        unsafe {
            let convert = |from, is_narrow, positions: Range<usize>| {
                (filler.convert)(&Conversion {
                    from: Side { rows: from, strip_pitch: self.input.strip_pitch, is_narrow },
                    rows: positions.len(),
                    depth,
                    to: to.skip(positions.start, 0),
                    step_pitch,
                })
            };
            if let Some(source) = source.filter(|source| window.joined == 1 || source.pitch == channels) {
                let start = along.outputs_of(0).start.clamp(all.start, all.end);
                whole = start..along.outputs_of(window.joined - 1).end.clamp(start, all.end);
                if !whole.is_empty() {
                    convert(
                        Rows::new(source_of(source, start, 0), along.stride * source.pitch),
                        self.input.is_narrow,
                        whole.clone(),
                    );
                }
            }
            let edges = [all.start..whole.start, whole.end..all.end].into_iter().filter(|edge| !edge.is_empty());
            let Some(source) = source.filter(|_| window.joined > 1) else {
                for edge in edges {
                    for step in 0..depth.div_ceil(2 * self.side) {
                        to.at(edge.start, step * step_pitch).write_bytes(filler.padding, edge.len() * self.side);
                    }
                }
                return;
            };
            let spare = worker.scratch::<f32>(self.spare);
            for x in edges.flatten() {
                spare.write_bytes(0, depth);
                // Where pixels are adjacent, the taps move as one.
                let taps = along.taps_of(x);
                let count = if source.pitch == channels { taps.len().max(1) } else { 1 };
                for tap in taps.step_by(count) {
                    spare.add(tap * channels).copy_from_nonoverlapping(source_of(source, x, tap), count * channels);
                }
                convert(Rows::new(spare, 0), false, x..x + 1);
            }
        }
    }
}
