//! A static segment as a flat list of steps over views of buffers, for any input shape.
//!
//! Reshape, transpose, slice and expand become views and leave no step. A concat's producers write into its buffer.
//! Where a view does not have the form that its reader needs, a [`Action::Copy`] comes first.
//!
//! | Step | Inputs | Output |
//! |---|---|---|
//! | `Copy` | any strides, negative and zero too | any positive strides |
//! | `Conv`, `ConvTranspose` | rows; weights dense | rows |
//! | `QuantizedProduct`, `BlockMatMul` | rows; the others dense | rows |
//! | `MatMul`, `b` of rank 2 | both rows | rows |
//! | `MatMul`, batched | unit stride on the last axis, or for `b` on the one before if the backend offers that; a broadcast axis has size `Fixed(1)` or stride 0 | rows |
//! | `Attention` | unit stride on the last axis; the mask's may be 0, and broadcast axes are as in `MatMul` | unit stride on the last axis |
//! | `Pool`, `Resize`, `Norm`, `Softmax` | rows | rows |
//! | `Reduce` | rows if it reduces only the last axis or ends just before it, and otherwise dense | dense |
//! | `Map` | none | rows |
//! | `Unary`, `Binary`, `Select`, `Cast` | none: they arrive as `operands`, in order, with an empty epilogue | dense |
//! | the rest | dense | dense |
//!
//! "Rows" means that [`View::row_stride`] is set. Elementwise steps remain only where the result is not f32 or the
//! arithmetic is on integers or f64. `Quantize` remains only beside a `QuantizedProduct`, per tensor and to 8 bits, as
//! does `EncodeF8`. `Dequantize` never does.
//!
//! Types: [`crate::storage`] gives each f32 value its own. All of a step's float `inputs` have one type, and so has its output,
//! unless the step takes an epilogue or is a `Softmax`, an `AdaptivePool`, a `RegionPool` or a `CropResize`. The exceptions are
//! `Copy`, which converts, `operands` and what is quantised, which may have any type, regions and quads, and constant weights (input 1 of a
//! convolution or `MatMul`, input 0 of `Gather`), which stay f32 for the backend to pack.
//!
//! A step's output shares no element with what it reads, except that a `Map` may overwrite an operand that has the very
//! same view. A step with an empty output must be skipped.

mod build;
mod view;

use std::collections::BTreeMap;
use std::sync::Arc;

use scull_ir::{Chain, DType, Dim, Op, QuantizedProduct, Sizes, Tensor};

pub(crate) use build::{Narrowed, build, is_free};
pub use view::{Operand, View};

use crate::arena::Block;
use crate::backend::Work;

#[derive(Clone, Debug, Default)]
pub struct Schedule {
    pub buffers: Vec<Buffer>,
    pub steps: Vec<Step>,
    /// By every dim in the schedule.
    known_factors: BTreeMap<Dim, u64>,
}

/// An index into [`Schedule::buffers`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct BufferId(pub usize);

#[derive(Clone, Debug)]
pub struct Buffer {
    pub dtype: DType,
    pub elements: Dim,
    pub place: Place,
}

#[derive(Clone, Debug)]
pub enum Place {
    /// Never written.
    Input(usize),
    /// Later steps may read it.
    Output(usize),
    Constant(Tensor),
    Arena,
}

#[derive(Clone, Debug)]
pub struct Step {
    pub action: Action,
    pub inputs: Vec<View>,
    pub epilogue: Chain,
    pub operands: Vec<Operand>,
    pub output: View,
    /// Whether a product may round f32 operands to a narrower type, if the precision asks for that.
    pub may_round: bool,
    /// Whether its f32 result may be stored in a narrower type.
    pub may_narrow: bool,
    pub origin: Arc<str>,
}

#[derive(Clone, Debug, PartialEq)]
pub enum Action {
    /// Between views of one shape. The types are equal, or one is f32 and the other the narrow type.
    Copy,
    /// Never a view, a `Concat` or a host step.
    Op(Op),
}

impl Schedule {
    /// The tensor behind a view that covers a whole constant in its own shape.
    pub fn constant(&self, view: &View) -> Option<&Tensor> {
        let Place::Constant(tensor) = &self.buffers[view.buffer.0].place else { return None };
        let same_shape = view.shape.iter().map(|size| size.size()).eq(tensor.shape().iter().copied().map(Some));
        (same_shape && view.dense).then_some(tensor)
    }

    /// Whether a dim is a multiple of `factor` for every input, which tells how a view is aligned.
    pub fn is_multiple_of(&self, dim: Dim, factor: u64) -> bool {
        let known = dim.fixed().map(i64::unsigned_abs).or_else(|| self.known_factors.get(&dim).copied());
        known.unwrap_or(1).is_multiple_of(factor)
    }

    /// The first and last step that touch each buffer.
    pub fn lifetimes(&self) -> Vec<Option<(usize, usize)>> {
        let mut lifetimes = vec![None; self.buffers.len()];
        for (index, step) in self.steps.iter().enumerate() {
            for view in step.views() {
                lifetimes[view.buffer.0].get_or_insert((index, index)).1 = index;
            }
        }
        lifetimes
    }

    /// What [`plan_arena`](crate::arena::plan_arena) needs, by buffer. Buffers outside the arena are empty. A backend
    /// that merges steps stretches the lifetimes over them, and appends its own scratch blocks.
    pub fn blocks(&self, sizes: &Sizes) -> Vec<Block> {
        let block = |(buffer, lifetime): (&Buffer, _)| match (&buffer.place, lifetime) {
            (Place::Arena, Some((first, last))) => Block { bytes: buffer.bytes(sizes), first, last },
            _ => Block::default(),
        };
        self.buffers.iter().zip(self.lifetimes()).map(block).collect()
    }

    /// Every dim that a backend may evaluate, without repeats.
    pub(crate) fn dims(&self) -> Vec<Dim> {
        let mut dims: Vec<Dim> = self.buffers.iter().map(|buffer| buffer.elements).collect();
        for step in &self.steps {
            for view in step.views() {
                dims.extend(view.shape.iter().chain(&view.strides).chain(&view.row_stride).chain([&view.offset]));
            }
            dims.extend(step.operands.iter().flat_map(|operand| [operand.divisor, operand.modulo, operand.stride]));
            if let Action::Op(op) = &step.action {
                dims.extend(op.parameters());
            }
        }
        dims.sort();
        dims.dedup();
        dims
    }
}

impl Buffer {
    pub fn bytes(&self, sizes: &Sizes) -> usize {
        sizes.size(self.elements) * self.dtype.size()
    }
}

impl Step {
    /// The inputs, then the epilogue's operands.
    pub fn reads(&self) -> impl Iterator<Item = &View> {
        self.inputs.iter().chain(self.operands.iter().map(|operand| &operand.view))
    }

    /// All that the step reads, then its output.
    pub fn views(&self) -> impl Iterator<Item = &View> {
        self.reads().chain([&self.output])
    }

    /// A short description, such as `Conv 3x3 + Add.Relu`.
    pub fn name(&self) -> String {
        let Action::Op(op) = &self.action else { return "Copy".into() };
        let mut name = match op {
            Op::QuantizedProduct(QuantizedProduct { conv: Some(_), .. }) => "QuantizedConv".into(),
            Op::QuantizedProduct(_) => "QuantizedMatMul".into(),
            _ => op.name(),
        };
        if let Op::Conv(conv)
        | Op::ConvTranspose(conv)
        | Op::QuantizedProduct(QuantizedProduct { conv: Some(conv), .. }) = op
        {
            let weight = &self.inputs[1].shape;
            let kernel = weight[1..weight.len() - 1].iter().filter_map(|taps| Some(taps.size()?.to_string()));
            let kind = match (conv.groups, weight[weight.len() - 1]) {
                (1, _) => "",
                (_, Dim::ONE) => " depthwise",
                _ => " grouped",
            };
            name = format!("{name} {}{kind}", kernel.collect::<Vec<_>>().join("x"));
        }
        let functions = self.epilogue.function_names();
        if functions.is_empty() { name } else { format!("{name} + {}", functions.join(".")) }
    }

    /// The arithmetic of the plain algorithm, and the bytes of touching every view once.
    pub fn work(&self, sizes: &Sizes) -> Work {
        let count = |shape: &[Dim]| shape.iter().map(|&size| sizes.get(size) as f64).product::<f64>();
        let input = |index: usize| self.inputs[index].shape.as_slice();
        let last = |shape: &[Dim]| count(&shape[shape.len() - 1..]);
        let outputs = count(&self.output.shape);
        let flops = match &self.action {
            Action::Op(Op::Conv(_) | Op::QuantizedProduct(_)) => 2.0 * outputs * count(&input(1)[1..]),
            Action::Op(Op::ConvTranspose(_)) => 2.0 * count(&input(0)[..input(0).len() - 1]) * count(input(1)),
            Action::Op(Op::MatMul | Op::BlockMatMul(_)) => 2.0 * outputs * last(input(0)),
            Action::Op(Op::Attention(_)) => 2.0 * (count(input(0)) + outputs) * count(&input(1)[1..2]),
            Action::Op(Op::Reduce { .. }) => count(input(0)),
            _ => outputs * self.epilogue.function_names().len() as f64,
        };
        let bytes = |view: &View| count(&view.shape) * view.dtype.size() as f64;
        let bytes = match self.action {
            Action::Op(Op::Gather { .. }) => 2.0 * bytes(&self.output),
            _ => self.views().map(bytes).sum(),
        };
        Work { flops, bytes }
    }
}
