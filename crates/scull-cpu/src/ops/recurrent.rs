//! Recurrent layers. Threads take different sequences or, where the weights are large, different units of each state.

use std::ops::Range;
use std::sync::Arc;

use scull_ir::fork::Brief;
use scull_ir::{Binary, Cell, DType, Result, Tensor, Unary};

use super::Site;
use crate::kernels::blocks::LEVEL_VECTORS;
use crate::kernels::elementwise::{Block, Function, Source};
use crate::kernels::product::{Destination, Left, Panels, ROW_MULTIPLE, Right, multiply};
use crate::kernels::tile::STREAMS;
use crate::kernels::{Kernels, Rows};
use crate::system::memory::{Guard, WeightStore, Weights};
use crate::task::{Area, Dense, Extent, Scratch, Task, Worker, blocks, fetch_cost};

/// The sequences that advance together.
const BLOCK_ROWS: usize = 2 * ROW_MULTIPLE;
/// With so many weights, a step is worth a meeting of the threads, and each gate a matrix of its own.
const LARGE: usize = 1 << 17;
/// Each step that threads share is a job in the plan.
const MOST_SHARED_STEPS: usize = 4096;

/// The packed weights: `count` matrices, side by side in the original.
#[derive(Clone, Copy)]
struct Layout {
    panels: Panels,
    count: usize,
}

impl Layout {
    fn new(cell: Cell, size: usize, kernels: &'static Kernels) -> Self {
        let gates = cell.widths()[0];
        // A GRU's candidate has a product of its own.
        let count = if matches!(cell, Cell::Gru { .. }) || gates * size * size >= LARGE { gates } else { 1 };
        Self { panels: Panels::new(kernels, size, gates / count * size), count }
    }

    fn len(&self) -> usize {
        self.count * self.panels.len()
    }

    fn packed(&self, weights: &Tensor, store: &WeightStore) -> Result<Arc<Weights>> {
        let mut packed = store.take(self.len())?;
        // SAFETY: inference checked the weights' shape, and the room is the layout's.
        unsafe { self.pack(weights.as_slice()?.as_ptr(), packed.values_mut().as_mut_ptr()) };
        Ok(packed.into())
    }

    /// # Safety
    /// The weights must be readable, and `packed` must have room for them.
    unsafe fn pack(&self, weights: *const f32, packed: *mut f32) {
        let Self { panels, count } = *self;
        for index in 0..count {
            // SAFETY: the caller's promise.
            unsafe {
                panels.pack(
                    weights.add(index * panels.columns),
                    [count * panels.columns, 1],
                    packed.add(index * panels.len()),
                )
            };
        }
    }
}

pub(super) struct Filters {
    /// Beside levels, it waits for the first batch of several sequences.
    packed: Brief<Option<Arc<Weights>>>,
    /// For a lone sequence, which waits on the weights.
    levels: Option<Levels>,
}

/// Weights that were dequantised, as bytes again, in groups of columns for `row_by_levels`.
struct Levels {
    bytes: Weights,
    scales: Vec<f32>,
}

impl Levels {
    /// `None` unless each column is exactly its least size times bytes.
    fn new(weights: &Tensor, width: usize, store: &WeightStore) -> Result<Option<Self>> {
        let ([depth, columns], values) = ([0, 1].map(|axis| weights.shape()[axis]), weights.as_slice::<f32>()?);
        let mut scales = vec![f32::MAX; columns];
        for line in values.chunks_exact(columns) {
            for (scale, value) in scales.iter_mut().zip(line) {
                *scale = if *value != 0.0 && value.abs() < *scale { value.abs() } else { *scale };
            }
        }
        let level = |(&value, &scale): (&f32, &f32)| {
            Some((value / scale + 0.5f32.copysign(value)) as i8).filter(|&level| f32::from(level) * scale == value)
        };
        let levels: Option<Vec<i8>> = values.iter().zip(scales.iter().cycle()).map(level).collect();
        let Some(levels) = levels else { return Ok(None) };
        let mut bytes = store.take(levels.len() / 4)?;
        for (index, to) in bytemuck::cast_slice_mut::<_, i8>(bytes.values_mut()).chunks_exact_mut(width).enumerate() {
            to.copy_from_slice(&levels[index % depth * columns + index / depth * width..][..width]);
        }
        Ok(Some(Self { bytes, scales }))
    }

    /// The weights as they were.
    fn widened(&self, depth: usize, width: usize) -> Result<Tensor> {
        let mut weights = Tensor::zeroed_weights(DType::F32, &[depth, self.scales.len()])?;
        let values = weights.as_slice_mut::<f32>()?;
        for (index, from) in bytemuck::cast_slice::<_, i8>(self.bytes.values()).chunks_exact(width).enumerate() {
            let (row, first) = (index % depth * self.scales.len(), index / depth * width);
            (first..)
                .zip(from)
                .for_each(|(column, &level)| values[row + column] = f32::from(level) * self.scales[column]);
        }
        Ok(weights)
    }
}

impl Filters {
    pub fn new(cell: Cell, weights: &Tensor, kernels: &'static Kernels, store: &WeightStore) -> Result<Self> {
        let (layout, width) = (Layout::new(cell, weights.shape()[0], kernels), LEVEL_VECTORS * kernels.lanes);
        let suits = layout.len() >= LARGE && layout.panels.depth.is_multiple_of(width);
        let levels = if suits { Levels::new(weights, width, store)? } else { None };
        let packed = levels.is_none().then(|| layout.packed(weights, store)).transpose()?;
        Ok(Self { packed: Brief::new(packed), levels })
    }

    fn held(self: &Arc<Self>, layout: Layout, batch: usize, guard: Option<Guard>) -> Result<Held> {
        let packed = self.packed.lock().clone();
        match (&self.levels, packed) {
            (Some(_), _) if batch == 1 => Ok(Held::Levels(Arc::clone(self))),
            (_, Some(packed)) => Ok(Held::Packed(packed)),
            (Some(levels), None) => {
                let weights = levels.widened(layout.panels.depth, LEVEL_VECTORS * layout.panels.kernels.lanes)?;
                // Outside the lock, for which a fork waits. Of two copies made at once, the first stays.
                let own = layout.packed(&weights, &WeightStore::new(guard))?;
                Ok(Held::Packed(Arc::clone(self.packed.lock().get_or_insert(own))))
            }
            (None, None) => unreachable!("weights without levels are packed at load"),
        }
    }
}

#[derive(Clone)]
enum Held {
    Packed(Arc<Weights>),
    Levels(Arc<Filters>),
    /// Packed for each run, in scratch memory.
    Computed(Dense, Area),
}

/// Units are sequences, and slices are runs of a state's units.
#[derive(Clone)]
struct Recurrent {
    settings: scull_ir::Recurrent,
    /// The gates' inputs and the first state.
    inputs: [Dense; 2],
    weights: Held,
    vector: Option<Dense>,
    output: Dense,
    steps: Range<usize>,
    batch: usize,
    size: usize,
    layout: Layout,
    slices: usize,
    gates: Area,
    spare: Area,
    table: Area,
    scratch_bytes: usize,
}

/// One task for all steps, or one for each.
pub(super) fn tasks(
    site: &Site,
    settings: scull_ir::Recurrent,
    filters: Option<&Arc<Filters>>,
) -> Result<impl Iterator<Item = Box<dyn Task>> + use<>> {
    let (shape, size, mut scratch) = (site.input_shape(0), site.input_shape(1)[0], Scratch::default());
    let (layout, steps, threads) =
        (Layout::new(settings.cell, size, site.kernels()), shape[0], site.machine.pool.threads());
    let is_shared = filters.is_some()
        && layout.len() >= LARGE
        && layout.panels.columns == size
        && settings.cell != Cell::Gru { reset_after: false }
        && threads > 1
        && shape[1] < threads * ROW_MULTIPLE
        && steps <= MOST_SHARED_STEPS;
    let whole = Recurrent {
        settings,
        inputs: [0, 2].map(|index| site.dense_input(index)),
        weights: match filters {
            Some(filters) => filters.held(layout, shape[1], site.machine.guard)?,
            None => Held::Computed(site.dense_input(1), scratch.reserve::<f32>(&[layout.len()])),
        },
        vector: (site.step.inputs.len() > 3).then(|| site.dense_input(3)),
        output: site.dense_output(),
        steps: 0..steps,
        batch: shape[1],
        size,
        layout,
        slices: if is_shared { layout.panels.count.div_ceil(STREAMS) } else { 1 },
        gates: scratch.reserve::<f32>(&[BLOCK_ROWS, shape[2]]),
        spare: scratch.reserve::<f32>(&[BLOCK_ROWS, size]),
        table: scratch.reserve::<*const f32>(&[BLOCK_ROWS]),
        scratch_bytes: scratch.bytes,
    };
    let parts = blocks(0..steps, if is_shared { 1 } else { steps }, 1);
    Ok(parts.map(move |steps| Box::new(Recurrent { steps, ..whole.clone() }) as _))
}

impl Recurrent {
    /// Takes `rows` sequences from one state to the next, in the units that some panels make.
    ///
    /// # Safety
    /// The weights must be packed, and the three matrices valid.
    unsafe fn advance(&self, worker: &Worker, weights: &Right, rows: usize, [x, state, next]: [Rows; 3]) {
        let (scull_ir::Recurrent { cell, gate, candidate, output }, size) = (self.settings, self.size);
        let own = if self.slices > 1 { weights.layout.columns_of(weights.panels.clone()) } else { 0..size };
        let (gates, spare) =
            (Rows::new(worker.scratch(self.gates), x.pitch), Rows::new(worker.scratch(self.spare), size));
        let vector = self.vector.map(|vector| Rows::new(vector.at(worker, 0).cast::<f32>(), 0));
        let part = |matrix: Rows, index: usize| matrix.skip(0, index * size);
        // SAFETY: the caller's promise; the scratch memory was sized for a block.
        unsafe {
            let apply = |function, arguments: [Rows; 3], output: Rows| {
                let arguments = arguments.map(|rows| Source { rows: rows.skip(0, own.start), step: 1 });
                (worker.kernels.elementwise)(
                    function,
                    &Block { arguments, output: output.skip(0, own.start), rows, columns: own.len() },
                );
            };
            let unary = |function: Unary, x, to| apply(Function::Unary(function), [x; 3], to);
            let binary = |function, a, b, to| apply(Function::Binary(function), [a, b, b], to);
            let add_product = |a, b, to| apply(Function::MulAdd, [a, b, to], to);
            let product = |left: Rows, index: usize, residual: Option<Rows>, to: Rows| {
                let right =
                    Right { packed: weights.packed.wrapping_add(index * weights.layout.len()), ..weights.clone() };
                let to = Destination { residual, ..Destination::plain(to) };
                if let Held::Levels(filters) = &self.weights
                    && let Some(Levels { bytes, scales }) = &filters.levels
                {
                    for first in own.clone().step_by(LEVEL_VECTORS * worker.kernels.lanes) {
                        let (row, column) = (std::slice::from_raw_parts(left.start, size), index * size + first);
                        (worker.kernels.row_by_levels)(
                            row,
                            bytes.start().cast::<i8>().add(column * size),
                            scales[column..].as_ptr(),
                            &to.skip_columns(first),
                        );
                    }
                    return;
                }
                multiply(Left::plain(worker.scratch(self.table), left, rows), &right, &to, &worker.lookahead);
            };
            for index in 0..self.layout.count - usize::from(matches!(cell, Cell::Gru { .. })) {
                product(state, index, Some(part(x, index)), part(gates, index));
            }
            match cell {
                Cell::Simple => unary(candidate, gates, next),
                Cell::Gru { reset_after } => {
                    let [reset, kept, fresh] = [0, 1, 2].map(|index| part(gates, index));
                    [reset, kept].into_iter().for_each(|sums| unary(gate, sums, sums));
                    if reset_after {
                        product(state, 2, vector, spare);
                        apply(Function::MulAdd, [reset, spare, part(x, 2)], fresh);
                    } else {
                        binary(Binary::Mul, reset, state, spare);
                        product(spare, 2, Some(part(x, 2)), fresh);
                        vector.inspect(|&bias| binary(Binary::Add, fresh, bias, fresh));
                    }
                    unary(candidate, fresh, fresh);
                    binary(Binary::Sub, state, fresh, spare);
                    apply(Function::MulAdd, [kept, spare, fresh], next);
                }
                Cell::Lstm => {
                    let [taken, kept, fresh, shown] = [0, 1, 2, 3].map(|index| part(gates, index));
                    let open = |sums, peephole: usize, memory| {
                        vector.inspect(|&peepholes| add_product(part(peepholes, peephole), memory, sums));
                        unary(gate, sums, sums);
                    };
                    let (memory, next_memory) = (part(state, 1), part(next, 1));
                    open(taken, 0, memory);
                    open(kept, 1, memory);
                    unary(candidate, fresh, fresh);
                    binary(Binary::Mul, kept, memory, next_memory);
                    add_product(taken, fresh, next_memory);
                    open(shown, 2, next_memory);
                    unary(output, next_memory, spare);
                    binary(Binary::Mul, shown, spare, next);
                }
            }
        }
    }
}

impl Task for Recurrent {
    fn extent(&self) -> Extent {
        let weights = self.layout.len();
        let cost = self.steps.len().saturating_mul(weights / self.layout.panels.kernels.lanes + 10 * self.size);
        Extent {
            slices: self.slices,
            slices_setup: fetch_cost(weights),
            scratch_bytes: self.scratch_bytes,
            ..Extent::new(self.batch, cost)
        }
    }

    unsafe fn run(&self, units: Range<usize>, slices: Range<usize>, worker: &Worker) {
        let ([x, first], [gates, states, _], layout) = (&self.inputs, self.settings.cell.widths(), self.layout.panels);
        let rows = |tensor: &Dense, row: usize, parts: usize| {
            Rows::new(tensor.at(worker, row * parts * self.size).cast::<f32>(), parts * self.size)
        };
        let panels = STREAMS * slices.start..if slices.end < self.slices { STREAMS * slices.end } else { layout.count };
        // SAFETY: the caller's promise; the scratch memory was sized for the weights.
        unsafe {
            let packed = match &self.weights {
                Held::Packed(packed) => packed.start(),
                Held::Levels(_) => std::ptr::null(),
                Held::Computed(weights, area) => {
                    self.layout.pack(weights.at(worker, 0).cast(), worker.scratch(*area));
                    worker.scratch(*area)
                }
            };
            let weights = Right { layout, packed, panels, cold: false };
            for block in blocks(units, BLOCK_ROWS, 1) {
                for row in self.steps.clone().map(|step| step * self.batch + block.start) {
                    let state = row
                        .checked_sub(self.batch)
                        .map_or(rows(first, block.start, states), |row| rows(&self.output, row, states));
                    self.advance(
                        worker,
                        &weights,
                        block.len(),
                        [rows(x, row, gates), state, rows(&self.output, row, states)],
                    );
                }
            }
        }
    }
}
