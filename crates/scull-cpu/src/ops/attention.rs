//! Attention, a block of queries at a time, so that the scores never leave the cache.

use std::ops::Range;

use super::Site;
use super::tiled::Computed;
use crate::kernels::Rows;
use crate::kernels::elementwise::{Block, Function, Source};
use crate::kernels::product::{Destination, Left, Panels, ROW_MULTIPLE, Right, multiply};
use crate::kernels::reduce::SoftmaxRow;
use crate::kernels::unpacked::FEW_ROWS;
use crate::task::{Area, Extent, Matrix, Scratch, Task, Worker, blocks, segments};

/// The queries in a block: on the vector units, and on a matrix unit.
const BLOCK_ROWS: [usize; 2] = [ROW_MULTIPLE, 64];

/// A matrix for each head of each sequence.
#[derive(Clone, Copy)]
struct Heads {
    first: Matrix,
    /// By sequence and by head.
    strides: [usize; 2],
}

/// Units are the queries of all heads.
pub(super) struct Attention {
    settings: scull_ir::Attention,
    /// Sequences, heads and queries.
    counts: [usize; 3],
    /// Queries, keys, values and the output.
    tensors: [Heads; 4],
    /// With whether it varies along the keys.
    mask: Option<(Heads, bool)>,
    /// The keys transposed, and the values.
    layouts: [Panels; 2],
    packed: [Area; 2],
    /// Take their place on a matrix unit.
    tiled: Option<[Computed; 2]>,
    block_rows: usize,
    scores: Area,
    table: Area,
    scratch: Scratch,
}

impl Attention {
    pub fn new(site: &Site, settings: scull_ir::Attention) -> Self {
        let (inputs, q, v) = (&site.step.inputs, site.input_shape(0), site.input_shape(2));
        let heads = |view, head_axis: usize| {
            let strides = site.strides(view);
            let first = Matrix { pitch: strides[3 - head_axis], ..Matrix::new(view, site.sizes) };
            Heads { first, strides: [strides[0], strides[head_axis]] }
        };
        let layouts = [Panels::new(site.kernels(), q[3], v[1]), Panels::new(site.kernels(), v[1], v[3])];
        let mut scratch = Scratch::default();
        let unit = site.machine.matrix_unit.filter(|_| site.step.may_round && q[1] > FEW_ROWS && q[3] > 0 && v[1] > 0);
        let block_rows = BLOCK_ROWS[usize::from(unit.is_some())];
        Self {
            settings,
            counts: [q[0], q[2], q[1]],
            tensors: [&inputs[0], &inputs[1], &inputs[2], &site.step.output].map(|view| heads(view, 2)),
            mask: inputs.get(3).map(|view| (heads(view, 1), site.strides(view)[3] != 0)),
            layouts,
            packed: layouts
                .map(|layout| scratch.reserve::<f32>(&[unit.is_none().into(), layout.depth, layout.padded_columns()])),
            tiled: unit
                .map(|unit| layouts.map(|own| Computed::new(unit, [block_rows, own.depth, own.columns], &mut scratch))),
            block_rows,
            scores: scratch.reserve::<f32>(&[block_rows + 1, layouts[0].padded_columns()]),
            table: scratch.reserve::<*const f32>(&[block_rows]),
            scratch,
        }
    }

    /// Turns some queries' scores into weights. `spare` has room for a row.
    unsafe fn weigh(&self, worker: &Worker, scores: Rows, queries: Range<usize>, mask: Option<Rows>, spare: *mut f32) {
        let (keys, scull_ir::Attention { scale, causal, zeroed, rounded }) = (self.layouts[0].columns, self.settings);
        let block = Block {
            arguments: [Source { rows: scores, step: 1 }; 3],
            output: scores,
            rows: queries.len(),
            columns: keys,
        };
        // SAFETY: the scores, the spare row and a mask that varies have a value for every key.
        unsafe {
            let round = |which: usize| {
                rounded[which].inspect(|&own| (worker.kernels.elementwise)(Function::Round(own), &block))
            };
            round(0);
            for (row, query) in queries.enumerate() {
                let (scores, length) = (scores.at(row, 0), if causal { keys.min(query + 1) } else { keys });
                let mut mask = mask.map(|mask| mask.at(query, 0).cast_const());
                if let (Some(value), Some((_, false)), 1..) = (mask, self.mask, length) {
                    std::slice::from_raw_parts_mut(spare, length).fill(*value);
                    mask = Some(spare);
                }
                (worker.kernels.softmax)(&SoftmaxRow {
                    input: scores,
                    output: scores,
                    length,
                    scale,
                    mask,
                    zeroed,
                    is_summed: true,
                });
                if length < keys {
                    scores.add(length).write_bytes(0, keys - length);
                }
            }
            round(1);
        }
    }
}

impl Task for Attention {
    fn extent(&self) -> Extent {
        let [keys, values] = &self.layouts;
        let density =
            self.tiled.as_ref().map_or(keys.kernels.lanes, |[own, _]| own.unit.density().min(6 * own.unit.lanes));
        let cost = (keys.len() + values.len()) / density + 24 * keys.columns / keys.kernels.lanes;
        let unit_multiple = self.counts[2].div_ceil(self.counts[2].div_ceil(self.block_rows + self.block_rows / 2));
        // A part packs its head's keys and values anew.
        let (slices_setup, scratch_bytes) = (2 * keys.len() + values.len(), self.scratch.bytes);
        Extent { unit_multiple, slices_setup, scratch_bytes, ..Extent::new(self.counts.iter().product(), cost) }
    }

    unsafe fn run(&self, units: Range<usize>, _: Range<usize>, worker: &Worker) {
        let scores = Rows::new(worker.scratch(self.scores), self.layouts[0].padded_columns());
        let [keys, values] = [0, 1].map(|index| {
            let layout = self.layouts[index];
            Right::new(layout, worker.scratch(self.packed[index]), 0..layout.count)
        });
        for (head, queries) in segments(units, self.counts[2]) {
            let of_head = |Heads { first, strides }: Heads| {
                worker.rows(first, 0).skip(0, head / self.counts[1] * strides[0] + head % self.counts[1] * strides[1])
            };
            let ([q, k, v, output], mask) = (self.tensors.map(of_head), self.mask.map(|(mask, _)| of_head(mask)));
            // SAFETY: the caller's promise; the scratch memory was sized for a head and a block.
            unsafe {
                if self.counts[2] <= FEW_ROWS {
                    let ([keys, values], spare) = (self.layouts, scores.at(1, 0));
                    for query in queries {
                        (worker.kernels.row_by_columns)(q.at(query, 0), k, [keys.columns, keys.depth], scores.start);
                        self.weigh(worker, scores, query..query + 1, mask, spare);
                        let to = Destination::plain(output.skip(query, 0));
                        (worker.kernels.row_by_rows)(scores.start, v, [values.depth, values.columns], &to);
                    }
                    continue;
                }
                let weigh = |queries: &Range<usize>| {
                    self.weigh(worker, scores, queries.clone(), mask, scores.at(self.block_rows, 0))
                };
                if let Some([keys, values]) = &self.tiled {
                    worker.claim(keys.unit.hold);
                    keys.pack_transposed(worker, k);
                    values.pack(worker, v);
                    for queries in blocks(queries, self.block_rows, keys.unit.lanes) {
                        keys.multiply(worker, q.skip(queries.start, 0), queries.len(), scores);
                        weigh(&queries);
                        values.multiply(worker, scores, queries.len(), output.skip(queries.start, 0));
                    }
                    continue;
                }
                keys.layout.pack(k.start, [1, k.pitch], keys.packed.cast_mut());
                values.layout.pack(v.start, [v.pitch, 1], values.packed.cast_mut());
                for queries in blocks(queries, self.block_rows, keys.layout.tile_height()) {
                    let left = |rows| Left::plain(worker.scratch(self.table), rows, queries.len());
                    multiply(left(q.skip(queries.start, 0)), &keys, &Destination::plain(scores), &worker.lookahead);
                    weigh(&queries);
                    multiply(
                        left(scores),
                        &values,
                        &Destination::plain(output.skip(queries.start, 0)),
                        &worker.lookahead,
                    );
                }
            }
        }
    }
}
