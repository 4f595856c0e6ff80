//! How the sums of an integer product become its output.

use std::ops::Range;
use std::slice::{from_raw_parts, from_raw_parts_mut};
use std::sync::Arc;

use scull_compile::schedule::Step;
use scull_ir::{DType, QuantizedProduct, Store, Tensor};

use super::byte_rows;
use crate::kernels::Rows;
use crate::kernels::int8::bytes::{ByteRows, Quantization, flip_of};
use crate::kernels::int8::finish::{Finish, Side};
use crate::kernels::int8::squares::Squares;
use crate::kernels::int8::tail::Tail;
use crate::kernels::int8::{GROUP, IntegerKernels};
use crate::ops::Site;
use crate::task::epilogue::{Argument, Form, Fusing, Output};
use crate::task::{Area, Scratch, Worker};

/// How finished sums reach the output.
#[derive(Clone, Copy)]
enum Ending {
    Sums,
    Floats,
    /// The tail rounds them, to this zero point.
    Bytes(u8),
    /// As f32 in scratch memory, for the rest of the epilogue, and then quantised.
    Staged(Quantization),
}

/// What a product does to its sums, for all shapes.
pub(super) struct Stages {
    tail: Tail,
    ending: Ending,
}

impl Stages {
    /// Also gives the part of the epilogue that the tail leaves.
    pub fn new(step: &Step, product: &QuantizedProduct, constants: &[Option<Tensor>]) -> (Self, Form) {
        let (mut tail, rest) = Tail::new(step, constants, &product.scales);
        let ending = match product.store {
            Store::Sums => Ending::Sums,
            Store::Float => Ending::Floats,
            Store::Quantized { dtype, scale, zero } => {
                let quantization = Quantization::new(dtype, scale, zero as u8);
                let joins = rest.is_empty() && tail.quantize(&quantization);
                if joins { Ending::Bytes(quantization.zero) } else { Ending::Staged(quantization) }
            }
        };
        (Self { tail, ending }, Form::new(&Step { epilogue: rest, ..step.clone() }, constants, Fusing::Nothing))
    }

    /// Whether sums may be finished while they are multiplied.
    pub fn takes_pending(&self) -> bool {
        !matches!(self.ending, Ending::Sums)
    }
}

/// Where a block's sums come from.
#[derive(Clone, Copy)]
pub(super) enum Sums<'a> {
    /// One group's, as `[rows][GROUP]`.
    Stored(&'a [i32]),
    /// The kernel that makes and finishes them, and its product.
    Pending(unsafe fn(Squares, &Finish), Squares<'a>),
}

/// The stages at one shape.
pub(super) struct Finisher {
    kernels: &'static IntegerKernels,
    stages: Arc<Stages>,
    residual: Option<Argument>,
    pub output: Output,
    floats: Area,
}

impl Finisher {
    /// `rows` is the largest block.
    pub fn new(site: &Site, stages: &Arc<Stages>, rows: usize, scratch: &mut Scratch) -> Self {
        Self {
            kernels: site.machine.integers,
            stages: Arc::clone(stages),
            residual: stages.tail.residual.map(|index| Argument::new(&site.step.operands[index], site.sizes)),
            output: site.output(),
            floats: scratch.reserve::<f32>(&[rows, GROUP]),
        }
    }

    /// How many groups of pending sums it takes at once, if it takes any.
    pub fn most_pending_groups(&self) -> usize {
        match self.stages.ending {
            Ending::Floats if !self.output.has_program() => usize::MAX,
            Ending::Bytes(_) => usize::MAX,
            Ending::Sums | Ending::Floats | Ending::Staged(_) => 1,
        }
    }

    pub fn twin(&self) -> Option<usize> {
        self.output.twin(self.stages.tail.residual?)
    }

    /// Takes some groups' sums for a block of rows to the output. `scale` is the input's.
    ///
    /// # Safety
    /// As for [`Task::run`](crate::task::Task::run); the block must belong to this thread.
    pub unsafe fn finish(&self, worker: &Worker, sums: Sums, rows: Range<usize>, groups: Range<usize>, scale: f32) {
        let Stages { tail, ending } = &*self.stages;
        let columns = groups.start * GROUP..self.output.columns.min(groups.end * GROUP);
        let output =
            |size: usize| byte_rows(worker, self.output.matrix, rows.start, size).skip(0, columns.start * size);
        let staged = ByteRows { start: worker.scratch(self.floats), pitch: 4 * GROUP };
        let residual = self.residual.map(|residual| {
            let ((start, pitch, _), size) = (residual.locate(worker, rows.start), residual.dtype.size());
            let rows = ByteRows { start: start.cast_mut(), pitch: pitch * size }.skip(0, columns.start * size);
            if residual.dtype == DType::F32 { Side::Floats(rows) } else { Side::Bytes(rows, flip_of(residual.dtype)) }
        });
        let block = |output| Finish {
            columns: columns.len(),
            scale,
            gains: &tail.gains[columns.start..],
            biases: &tail.biases[columns.start..],
            bounds: tail.bounds,
            second: tail.second,
            residual,
            output,
        };
        // SAFETY: the block belongs to this thread, and the scratch memory was sized for one.
        unsafe {
            let finish = |output| match sums {
                Sums::Stored(sums) => (self.kernels.finish)(sums, &block(output)),
                Sums::Pending(kernel, squares) => kernel(squares, &block(output)),
            };
            match ending {
                Ending::Sums => {
                    let Sums::Stored(sums) = sums else { unreachable!("it takes no pending sums") };
                    let sums = ByteRows { start: sums.as_ptr().cast_mut().cast(), pitch: 4 * GROUP };
                    (self.kernels.copy_rows)(sums, output(4), [rows.len(), 4 * columns.len()], 0);
                }
                Ending::Floats => {
                    finish(Side::Floats(output(4)));
                    self.output.finish(worker, rows.clone(), columns.clone());
                }
                Ending::Bytes(zero) => finish(Side::Bytes(output(1), *zero)),
                Ending::Staged(quantization) => {
                    finish(Side::Floats(staged));
                    let origin = staged.start.cast::<f32>().wrapping_sub(rows.start * GROUP + columns.start);
                    self.output.finish_in(worker, Rows::new(origin, GROUP), rows.clone(), columns.clone());
                    for row in 0..rows.len() {
                        let from = from_raw_parts(staged.at(row, 0).cast(), columns.len());
                        (self.kernels.quantize)(
                            from,
                            quantization,
                            from_raw_parts_mut(output(1).at(row, 0), columns.len()),
                        );
                    }
                }
            }
        }
    }
}
