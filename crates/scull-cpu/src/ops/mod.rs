//! The operators: what each does once at load, and the tasks that it makes for a shape.

mod attention;
mod blocks;
mod checked;
mod computed;
mod conv;
mod copy;
mod depthwise;
mod digits;
mod exact;
mod geometry;
mod guard;
mod matmul;
mod packing;
mod peak;
mod planes;
mod quantized;
mod recurrent;
mod reduce;
mod resize;
mod rows;
mod sample;
mod strassen;
mod tiled;
mod transposed;
mod typed;
mod viterbi;
mod winograd;

use std::sync::Arc;

use packing::Packed;
pub(crate) use packing::{Packer, packs_weights};
use scull_compile::schedule::{Action, Step, View};
use scull_ir::{DType, Graph, Node, Op, PoolKind, Result, Sizes, Tensor};
pub(crate) use tiled::Tiling;

use crate::kernels::Kernels;
use crate::task::checked::Sliced;
use crate::task::epilogue::{Form, Fusing, Output};
use crate::task::{Access, Dense, Job, Machine, Matrix, Task};
use crate::vector::number::Number;

/// Why a node cannot be a step.
pub(crate) fn refusal(graph: &Graph, node: &Node) -> Option<String> {
    let mut types = node.inputs.iter().map(|&input| graph[input].dtype);
    if let Some(other) = types.find(|&dtype| dtype != DType::F32 && !takes(&node.op, dtype)) {
        return Some(format!("the CPU has no {} for {other}", node.op.name()));
    }
    let Op::ConvTranspose(conv) = &node.op else { return None };
    let Some(weights) = &graph[node.inputs[1]].constant else {
        return Some("the CPU transposes convolutions only with constant weights".into());
    };
    transposed::is_too_sparse(conv, weights).then(|| "its strides or dilations are far larger than its kernel".into())
}

/// Whether an operator's task takes an input of this type, which inference admitted and is not f32.
// Inlined in a loop, it has one variant's fields tested whatever the variant, which valgrind reports to C users.
#[inline(never)]
fn takes(op: &Op, dtype: DType) -> bool {
    match op {
        Op::Unary(function) => Number::has_unary(*function),
        Op::Pool(pool) => pool.kind == PoolKind::Max && dtype.is_byte(),
        Op::Binary(_) | Op::Select | Op::Cast(_) | Op::BitCast(_) | Op::Map(_) => true,
        Op::Quantize | Op::Dequantize | Op::QuantizedProduct(_) | Op::Lookup | Op::BlockMatMul(_) => true,
        Op::MatMul | Op::Reduce { .. } | Op::ArgReduce { .. } | Op::ArgSort { .. } | Op::Accumulate(_) => true,
        Op::Pad { .. } | Op::Gather { .. } | Op::GatherElements { .. } | Op::Scatter(_) => true,
        Op::Viterbi | Op::Nms(_) | Op::RegionPool(_) | Op::Noise { .. } | Op::Iota(_) | Op::Sizes(_) => true,
        Op::Solve | Op::Cholesky | Op::SparseMatMul | Op::Fourier(_) | Op::CropResize(_) => true,
        Op::Conv(_) | Op::ConvTranspose(_) | Op::Attention(_) | Op::Recurrent(_) => false,
        Op::AdaptivePool { .. } | Op::Resize(_) | Op::Norm { .. } | Op::Softmax | Op::SoftmaxPeak => false,
        // The CPU does not ask for it.
        Op::EncodeF8 { .. } => false,
        // Views and host steps have no task.
        Op::Reshape(_) | Op::Transpose(_) | Op::Slice(_) | Op::Expand(_) | Op::Concat { .. } => false,
        Op::Seed
        | Op::ReadSizes(_)
        | Op::NonZero { .. }
        | Op::Factor(_)
        | Op::List(_)
        | Op::If { .. }
        | Op::While { .. } => false,
    }
}

/// What a step keeps for all shapes.
pub(crate) struct Prepared {
    form: Arc<Form>,
    packed: Option<Packed>,
}

impl Prepared {
    /// For a step without packed weights. `operands` has the data of those that are constants.
    pub fn new(step: &Step, operands: &[Option<Tensor>]) -> Self {
        let fusing = if matches!(step.action, Action::Op(Op::Resize(_))) { Fusing::Residual } else { Fusing::Nothing };
        Self { form: Form::new(step, operands, fusing).into(), packed: None }
    }

    /// Appends the jobs of step number `index`, whose output is not empty, and any buffers between them.
    pub fn add_jobs(
        &self,
        index: usize,
        step: &Step,
        sizes: &Sizes,
        machine: &Machine,
        buffer_bytes: &mut Vec<usize>,
        jobs: &mut Vec<Job>,
    ) -> Result<()> {
        let site = Site { step, sizes, machine, form: &self.form };
        if let Some(Packed::Deferred(deferred)) = &self.packed
            && let Some(filters) = deferred.filters(&site)?
        {
            let prepared = Self { form: Arc::clone(&self.form), packed: Some(Packed::Winograd(filters)) };
            return prepared.add_jobs(index, step, sizes, machine, buffer_bytes, jobs);
        }
        let takes_narrow =
            matches!((&self.packed, &step.action), (Some(Packed::Tiled(_)), _) | (_, Action::Op(Op::Pool(_))));
        let access = |view: &View| Access::new(view, sizes, buffer_bytes, takes_narrow);
        let inputs = step.inputs.iter().enumerate().filter(|&(index, _)| index != 1 || self.packed.is_none());
        let mut reads: Vec<Access> = inputs.map(|(_, view)| access(view)).collect();
        for operand in &step.operands {
            let Access { buffer, grid } = access(&operand.view);
            reads.push(Access {
                buffer,
                grid: grid.filter(|_| operand.every_row && site.shape(&operand.view) == site.shape(&step.output)),
            });
        }
        let write = access(&step.output);
        if let Action::Op(Op::Reduce { kind, first, end }) = step.action
            && step.output.dtype == DType::F32
        {
            jobs.extend(reduce::jobs(&site, index, (kind, first..end), (reads, write), buffer_bytes));
        } else if let (Action::Op(op), Some(Packed::Tiled(filters))) = (&step.action, &self.packed)
            && let Some([converter, product]) = tiled::shared_tasks(
                &site,
                if let Op::Conv(conv) = op { Some(conv) } else { None },
                filters,
                buffer_bytes,
            )
        {
            let between = Access { buffer: buffer_bytes.len() - 1, grid: None };
            jobs.push(Job {
                step: index,
                task: converter,
                reads: vec![std::mem::replace(&mut reads[0], between)],
                write: between,
            });
            jobs.push(Job { step: index, task: product, reads, write });
        } else if let (Action::Op(Op::Conv(conv)), Some(Packed::Winograd(filters))) = (&step.action, &self.packed)
            && let Some([inputs, products, outputs]) = filters.stages(&site, conv, buffer_bytes)
        {
            let [transformed, sums] = [2, 1].map(|back| Access { buffer: buffer_bytes.len() - back, grid: None });
            jobs.push(Job { step: index, task: inputs, reads: vec![reads[0]], write: transformed });
            jobs.push(Job { step: index, task: products, reads: vec![transformed], write: sums });
            reads.push(sums);
            jobs.push(Job { step: index, task: outputs, reads, write });
        } else if let Action::Op(Op::Recurrent(settings)) = step.action {
            let filters = if let Some(Packed::Recurrent(filters)) = &self.packed { Some(filters) } else { None };
            let tasks = recurrent::tasks(&site, settings, filters)?;
            jobs.extend(tasks.map(|task| Job { step: index, task, reads: reads.clone(), write }));
        } else {
            jobs.push(Job {
                step: index,
                task: self.task(&site).map_err(|error| error.at(&step.origin))?,
                reads,
                write,
            });
        }
        Ok(())
    }

    fn task(&self, site: &Site) -> Result<Box<dyn Task>> {
        let Action::Op(op) = &site.step.action else { return Ok(Box::new(copy::Copy::new(site))) };
        Ok(match (op, &self.packed) {
            (Op::Conv(conv) | Op::ConvTranspose(conv), Some(packed)) => match packed {
                Packed::Dense(filters) => Box::new(conv::Convolution::new(site, Some(conv), filters)),
                Packed::Tiled(filters) => Box::new(tiled::Tiled::new(site, Some(conv), filters)),
                Packed::Digits(filters) => Box::new(digits::Digits::new(site, Some(conv), filters)),
                Packed::Winograd(filters) => filters.task(site, conv),
                Packed::Deferred(own) => Box::new(conv::Convolution::new(site, Some(conv), &own.direct)),
                Packed::Strassen(filters) => Box::new(strassen::Strassen::new(site, conv, filters)),
                Packed::Depthwise(filters) => Box::new(depthwise::Depthwise::new(site, conv, filters)),
                Packed::Channelwise(filters) => Box::new(sample::Sample::convolution(site, conv, filters)?),
                Packed::Transposed(filters) => Box::new(transposed::Transposed::new(site, conv, filters)),
                Packed::Integers(_) | Packed::Blocks(_) | Packed::Recurrent(_) => {
                    unreachable!("these are for other products")
                }
            },
            (Op::MatMul, Some(Packed::Dense(filters))) => Box::new(conv::Convolution::new(site, None, filters)),
            (Op::MatMul, Some(Packed::Tiled(filters))) => Box::new(tiled::Tiled::new(site, None, filters)),
            (Op::MatMul, Some(Packed::Digits(filters))) => Box::new(digits::Digits::new(site, None, filters)),
            (Op::BlockMatMul(_), Some(Packed::Blocks(filters))) => Box::new(blocks::BlockMatMul::new(site, filters)),
            (Op::Conv(conv), None) => Box::new(computed::Convolution::new(site, conv)),
            (Op::MatMul, _) if site.step.output.dtype != DType::F32 => Box::new(exact::Fold::product(site)),
            (Op::Reduce { kind, first, end }, _) => Box::new(exact::Fold::reduce(site, *kind, *first..*end)),
            (Op::BitCast(_), _) => Box::new(copy::Copy::new(site)),
            (Op::MatMul, _) => Box::new(matmul::MatMul::new(site)),
            (Op::Attention(attention), _) => Box::new(attention::Attention::new(site, *attention)),
            (Op::QuantizedProduct(product), Some(Packed::Integers(filters))) => filters.task(site, product),
            (Op::Lookup, _) => Box::new(quantized::Lookup::new(site)),
            (Op::Quantize, _) => Box::new(quantized::Quantize::new(site)),
            (Op::Pool(pool), _) if site.step.output.dtype.is_byte() => Box::new(quantized::MaxPool::new(site, pool)),
            (Op::Pool(pool), _) => Box::new(sample::Sample::pool(site, pool)?),
            (Op::AdaptivePool { kind, .. }, _) => Box::new(sample::Sample::adaptive_pool(site, *kind)?),
            (Op::Resize(resize), _) => Box::new(resize::Resize::new(site, resize)?),
            (Op::Map(_), _) => Box::new(rows::RowByRow::map(site)),
            (Op::Norm { kind, epsilon }, _) => Box::new(rows::RowByRow::norm(site, *kind, *epsilon)),
            (Op::SoftmaxPeak, _) => Box::new(peak::SoftmaxPeak::new(site)),
            (Op::Softmax, _) => Box::new(rows::RowByRow::softmax(site)),
            (Op::Unary(_) | Op::Binary(_) | Op::Select | Op::Cast(_), _) => Box::new(typed::Elementwise::new(site, op)),
            (Op::ArgReduce { largest, axis }, _) => Box::new(typed::ArgReduce::new(site, *largest, *axis)),
            (Op::Iota(_), _) => Box::new(typed::Integers::new(site, None)),
            (Op::Sizes(values), _) => Box::new(typed::Integers::new(site, Some(values))),
            (Op::Viterbi, _) => Box::new(viterbi::Viterbi::new(site)),
            _ => Box::new(Sliced::new(checked::operator(site, op)?, site.step, site.sizes)),
        })
    }
}

/// A step at one shape.
struct Site<'a> {
    step: &'a Step,
    sizes: &'a Sizes,
    machine: &'a Machine,
    form: &'a Arc<Form>,
}

impl Site<'_> {
    fn shape(&self, view: &View) -> Vec<usize> {
        view.shape.iter().map(|&size| self.sizes.size(size)).collect()
    }

    fn input_shape(&self, index: usize) -> Vec<usize> {
        self.shape(&self.step.inputs[index])
    }

    /// The strides of a view that never steps backwards, with zero along axes of size one.
    fn strides(&self, view: &View) -> Vec<usize> {
        let stride =
            |(&size, &stride)| if self.sizes.size(size) > 1 { self.sizes.get(stride).max(0) as usize } else { 0 };
        view.shape.iter().zip(&view.strides).map(stride).collect()
    }

    fn input(&self, index: usize) -> Matrix {
        Matrix::new(&self.step.inputs[index], self.sizes)
    }

    fn dense_input(&self, index: usize) -> Dense {
        Dense::new(&self.step.inputs[index], self.sizes)
    }

    fn dense_output(&self) -> Dense {
        Dense::new(&self.step.output, self.sizes)
    }

    fn output(&self) -> Output {
        Output::new(self.step, self.form, self.sizes, self.machine.cache_bytes)
    }

    fn kernels(&self) -> &'static Kernels {
        self.machine.kernels
    }
}

/// The offset of the `index`th position in row-major order of a shape with these strides.
fn offset_of(mut index: usize, shape: &[usize], strides: &[usize]) -> usize {
    let mut offset = 0;
    for (size, stride) in shape.iter().zip(strides).rev() {
        (offset, index) = (offset + index % size * stride, index / size);
    }
    offset
}
