//! Turns a schedule's steps into kernel launches.

mod algebra;
mod attention;
mod blocks;
mod boxes;
mod cells;
mod convolution;
mod epilogue;
mod f16x3;
mod fourier;
mod image;
mod movement;
mod order;
mod overflow;
mod overlap;
mod phases;
mod product;
mod quantized;
mod rows;
mod sequence;
mod stem;
mod tiles;
mod warpgroup;

use std::cell::RefCell;
use std::collections::{BTreeSet, HashMap, HashSet};
use std::sync::{Arc, OnceLock};

use scull_compile::schedule::{Action, Place, Schedule, Step, View};
use scull_device::Element;
use scull_ir::{DType, Dim, Graph, Node, Op, PoolKind, Result, bail};

use crate::plan::{
    Address, Buffer, Cost, Family, Home, Kernel, Matrix, Plan, Size, Source, Strided, TableBuilder, Target, Task,
    Tunable, Variant,
};

/// `Sizes` travel as kernel arguments, of which there may be 4 KiB.
const MOST_LISTED_SIZES: usize = 256;

/// Why a node has no kernel, if it has none.
pub fn refusal(target: &Target, graph: &Graph, node: &Node) -> Option<String> {
    let dtype = node.inputs.first().map_or(DType::F32, |&input| graph[input].dtype);
    match &node.op {
        Op::Pool(pool) if pool.kind == PoolKind::Max && dtype.is_byte() => None,
        Op::MatMul | Op::Pool(_) | Op::Resize(_) if !dtype.is_float() => {
            Some(format!("{} of {dtype} has no GPU kernel", node.op.name()))
        }
        Op::Recurrent(_) => {
            let most = sequence::most_hidden_units(target);
            let units = graph[node.inputs[1]].shape[0].fixed().filter(|&units| units > most)?;
            Some(format!("the cell has {units} units, and the GPU takes {most}"))
        }
        Op::BitCast(_) | Op::Dequantize | Op::Lookup => Some(format!("{} has no GPU kernel", node.op.name())),
        Op::Sizes(values) if values.len() > MOST_LISTED_SIZES => Some(format!("it lists {} sizes", values.len())),
        Op::Attention(attention) if !target.efficient_attention => {
            let stored = if dtype == DType::F32 { target.narrow() } else { dtype };
            let [head, value_head] = [0, 2].map(|input| graph[node.inputs[input]].shape[3]);
            attention::flash_head(target, attention, stored, head, value_head)
                .is_none()
                .then(|| "flash attention cannot take it, and memory-efficient attention is turned off".into())
        }
        Op::Unary(_)
        | Op::Binary(_)
        | Op::Select
        | Op::Cast(_)
        | Op::Map(_)
        | Op::Conv(_)
        | Op::ConvTranspose(_)
        | Op::MatMul
        | Op::BlockMatMul(_)
        | Op::Quantize
        | Op::EncodeF8 { .. }
        | Op::QuantizedProduct(_)
        | Op::Attention(_)
        | Op::Pool(_)
        | Op::AdaptivePool { .. }
        | Op::Resize(_)
        | Op::Norm { .. }
        | Op::Softmax
        | Op::SoftmaxPeak
        | Op::Reduce { .. }
        | Op::ArgReduce { .. }
        | Op::ArgSort { .. }
        | Op::Accumulate(_)
        | Op::Viterbi
        | Op::Nms(_)
        | Op::RegionPool(_)
        | Op::CropResize(_)
        | Op::Solve
        | Op::Cholesky
        | Op::SparseMatMul
        | Op::Fourier(_)
        | Op::Noise { .. }
        | Op::Pad { .. }
        | Op::Gather { .. }
        | Op::GatherElements { .. }
        | Op::Scatter(_)
        | Op::Iota(_)
        | Op::Sizes(_) => None,
        // The scheduler makes views and copies of these.
        Op::Reshape(_) | Op::Transpose(_) | Op::Slice(_) | Op::Expand(_) | Op::Concat { .. } => None,
        // These are the host's on every device.
        Op::Seed
        | Op::ReadSizes(_)
        | Op::NonZero { .. }
        | Op::Factor(_)
        | Op::List(_)
        | Op::If { .. }
        | Op::While { .. } => None,
    }
}

pub fn lower(schedule: Schedule, target: &Target) -> Result<Plan> {
    let Some(first) = schedule.steps.first() else { return Ok(Plan::default()) };
    let (plan, table, source_ids, packed) = Default::default();
    let (step, uses, masks) = (Arc::new(first.clone()), count_uses(&schedule), overflow::masks(&schedule));
    let mut lowering = Lowering {
        schedule: &schedule,
        target,
        plan,
        table,
        source_ids,
        uses,
        masks,
        packed,
        step,
        backwards: false,
        levels: None,
        scaling: None,
    };
    for buffer in &schedule.buffers {
        let home = match &buffer.place {
            Place::Input(index) => Home::Input(*index),
            Place::Output(index) => Home::Output(*index),
            Place::Constant(tensor) => Home::Constant(Some(tensor.clone())),
            Place::Arena => Home::Arena,
        };
        lowering.buffer(buffer.dtype, lowering.size(buffer.elements), home);
    }
    let taken_over = lowering.quantizers_to_take_over();
    let taken: HashSet<usize> = taken_over.values().copied().collect();
    for (index, step) in schedule.steps.iter().enumerate().filter(|(index, _)| !taken.contains(index)) {
        (lowering.step, lowering.scaling) = (Arc::new(step.clone()), None);
        lowering.levels = lowering.levels_of(step, taken_over.get(&index).map(|&other| &schedule.steps[other]));
        lowering.lower_step(step).map_err(|error| error.at(&step.origin))?;
    }
    let mut plan = lowering.plan;
    plan.touched = plan.tasks.iter().map(|task| Vec::from_iter(task.buffers().collect::<BTreeSet<_>>())).collect();
    for (index, touched) in plan.touched.iter().enumerate() {
        for &buffer in touched {
            plan.buffers[buffer].lifetime.get_or_insert((index, index)).1 = index;
        }
    }
    if target.overlaps_kernels() {
        overlap::overlap_products(&mut plan);
    }
    plan.tabulate(lowering.table.into_inner());
    Ok(plan)
}

struct Lowering<'a> {
    schedule: &'a Schedule,
    target: &'a Target,
    plan: Plan,
    table: RefCell<TableBuilder>,
    source_ids: HashMap<Source, usize>,
    /// By buffer: see [`count_uses`].
    uses: Vec<usize>,
    masks: HashSet<usize>,
    /// By buffer and whether it is rounded to TF32: each packed copy after its source, so that steps which share weights
    /// share the copy.
    packed: HashMap<(usize, bool), Vec<(Strided, Strided)>>,
    step: Arc<Step>,
    /// Whether the latest product walks its rows backwards. All other kernels walk forwards.
    backwards: bool,
    /// Set if the step stores its results in 8 bits.
    levels: Option<quantized::Levels>,
    /// Set if the step's sums are integers.
    scaling: Option<quantized::Scaling>,
}

impl Lowering<'_> {
    fn lower_step(&mut self, step: &Step) -> Result<()> {
        let Action::Op(op) = &step.action else {
            self.copy_step(step);
            return Ok(());
        };
        match op {
            Op::Unary(_) | Op::Binary(_) | Op::Select | Op::Cast(_) => self.elementwise(step, op),
            Op::Map(_) => self.map(step),
            Op::Conv(conv) => self.convolution(step, conv, false),
            Op::ConvTranspose(conv) => self.convolution(step, conv, true),
            Op::MatMul => self.matmul(step),
            Op::BlockMatMul(blocks) => self.block_matmul(step, blocks),
            Op::QuantizedProduct(product) => self.integer_product(step, product)?,
            Op::Quantize | Op::EncodeF8 { .. } => self.quantize(step),
            Op::Attention(attention) => self.attention(step, attention),
            Op::Pool(pool) => self.pool(step, pool.kind, Some(pool)),
            Op::AdaptivePool { kind, .. } => self.pool(step, *kind, None),
            Op::Resize(resize) => self.resize(step, resize),
            Op::Norm { kind, epsilon } => self.normalize(step, Some(*kind), *epsilon),
            Op::SoftmaxPeak => self.softmax_peak(step),
            Op::Softmax => self.normalize(step, None, 0.0),
            Op::Reduce { kind, first, end } => self.reduce(step, rows::Reduction::Value(*kind), *first..*end),
            Op::ArgReduce { largest, axis } => {
                self.reduce(step, rows::Reduction::Index { largest: *largest }, *axis..axis + 1)
            }
            Op::Pad { pads, mode } => self.pad(step, pads, *mode),
            Op::Gather { axis } => self.gather(step, *axis, false),
            Op::GatherElements { axis } => self.gather(step, *axis, true),
            Op::Iota(_) => self.sequence(step, &[]),
            Op::Sizes(values) => self.sequence(step, values),
            Op::ArgSort { descending, .. } => self.arg_sort(step, *descending),
            Op::Accumulate(function) => self.accumulate(step, *function),
            Op::Scatter(function) => self.scatter(step, *function),
            Op::Recurrent(recurrent) => self.recurrent(step, recurrent),
            Op::Viterbi => self.viterbi(step),
            Op::Nms(nms) => self.nms(step, nms),
            Op::RegionPool(pool) => self.region_pool(step, pool),
            Op::CropResize(settings) => self.crop_resize(step, &settings.channels),
            Op::Solve | Op::Cholesky => self.solver(step),
            Op::SparseMatMul => self.sparse_matmul(step),
            Op::Fourier(fourier) => self.fourier(step, fourier),
            Op::Noise { normal, .. } => self.noise(step, *normal),
            _ => bail!(Unsupported, "{} cannot be a step on the GPU", op.name()),
        }
        Ok(())
    }

    /// How the current step's products of a type are computed.
    fn element(&self, dtype: DType) -> Element {
        let is_convolution = matches!(self.step.action, Action::Op(Op::Conv(_) | Op::ConvTranspose(_)));
        match self.target.element(dtype, if is_convolution { Family::Convolution } else { Family::Matmul }) {
            Element::Tf32 if !self.step.may_round => Element::F32,
            element => element,
        }
    }

    fn size(&self, dim: Dim) -> Size {
        let factor = || [16, 8, 4, 2].into_iter().find(|&factor| self.schedule.is_multiple_of(dim, factor));
        dim.fixed().map_or_else(|| self.table.borrow_mut().symbolic(dim, factor().unwrap_or(1) as i64), Size::Fixed)
    }

    fn sizes(&self, dims: &[Dim]) -> Vec<Size> {
        dims.iter().map(|&dim| self.size(dim)).collect()
    }

    fn address(&self, view: &View) -> Address {
        Address { buffer: view.buffer.0, dtype: view.dtype, offset: self.size(view.offset) }
    }

    fn strided(&self, view: &View) -> Strided {
        let stride = |(&size, &stride)| if size == Dim::ONE { Size::ZERO } else { self.size(stride) };
        let strides = view.shape.iter().zip(&view.strides).map(stride).collect();
        Strided { address: self.address(view), shape: self.sizes(&view.shape), strides }
    }

    /// A view that the schedule promises to be rows.
    fn matrix(&self, view: &View) -> Matrix {
        let rows = Size::product(&self.sizes(&view.shape[..view.shape.len().saturating_sub(1)]));
        let stride = self.size(view.row_stride.unwrap_or(view.columns()));
        Matrix { address: self.address(view), rows, columns: self.size(view.columns()), stride }
    }

    fn is_constant(&self, address: &Address) -> bool {
        self.plan.buffers[address.buffer].is_constant()
    }

    fn buffer(&mut self, dtype: DType, elements: Size, home: Home) -> Address {
        self.plan.buffers.push(Buffer { dtype, elements, home, lifetime: None });
        Address { buffer: self.plan.buffers.len() - 1, dtype, offset: Size::ZERO }
    }

    fn variant(&mut self, name: impl Into<String>, mut kernel: Kernel, eager: bool, cost: Cost) -> Variant {
        let fast_math = (self.scaling.is_some() && self.levels.is_some() && self.target.narrow() != DType::F32)
            || self.step.inputs.iter().chain([&self.step.output]).any(|view| self.is_narrow(&self.address(view)));
        let source = *self.source_ids.entry(kernel.take_source(fast_math)).or_insert_with_key(|source| {
            self.plan.sources.push(source.clone());
            self.plan.sources.len() - 1
        });
        Variant { name: name.into(), kernel, source, eager, cost, prepared: OnceLock::new() }
    }

    fn only_variant(&mut self, kernel: Kernel) -> Variant {
        self.variant(kernel.template.name(), kernel, true, Cost::Default)
    }

    /// Adds the current step's main task.
    fn push(&mut self, variants: Vec<Variant>, tunable: Option<Tunable>) {
        let outputs = Size::product(&self.sizes(&self.step.output.shape));
        self.plan.tasks.push(Task {
            step: self.step.clone(),
            is_staging: false,
            outputs,
            variants,
            tunable,
            linalg: None,
        });
    }

    /// Adds one of several tasks of the current step, which is skipped when `outputs` is zero.
    fn push_part(&mut self, kernel: Kernel, outputs: Size, is_main: bool) {
        let (step, variants) = (self.step.clone(), vec![self.only_variant(kernel)]);
        self.plan.tasks.push(Task { step, is_staging: !is_main, outputs, variants, tunable: None, linalg: None });
    }

    /// Lets the kernel of the next task report bad input.
    fn add_fault_report(&self, kernel: &mut Kernel) {
        kernel.fault_report(self.plan.tasks.len());
    }

    fn push_kernel(&mut self, kernel: Kernel) {
        let variant = self.only_variant(kernel);
        self.push(vec![variant], None);
    }
}

/// How many times the schedule names each buffer.
fn count_uses(schedule: &Schedule) -> Vec<usize> {
    let mut uses = vec![0; schedule.buffers.len()];
    schedule.steps.iter().flat_map(Step::views).for_each(|view| uses[view.buffer.0] += 1);
    uses
}
