//! Epilogues: a common prefix of the chain runs in the kernel's registers, and the rest as a vector program over the
//! output while it is still in the cache.

mod program;

use std::ops::Range;
use std::sync::Arc;

use scull_compile::schedule::{Operand, Step};
use scull_ir::{Binary, DType, Dim, Sizes, Tensor, Term, Unary};

use program::Program;
pub(crate) use program::REGISTER_BYTES;

use crate::kernels::matrix_unit::finish::Curve;
use crate::kernels::product::Destination;
use crate::kernels::{Activation, Rows};
use crate::system::subnormals::Subnormals;
use crate::task::{Matrix, Worker};
use crate::vector::MAX_LANES;

/// The widest row for which one number is repeated into a bias. No data in the model backs that width.
const MAX_REPEATS: usize = 1 << 16;

/// What a kernel may do in registers. There it starts a sum with the bias and merges the arithmetic around a hard-swish,
/// which suits only a sum with trained weights.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Fusing {
    Nothing,
    /// That alone is added as the chain would add it, and so suits any step.
    Residual,
    Bias,
    BiasAndActivation,
    Everything,
    /// That, with a residual that may be bf16 in strips of so many columns.
    OnTiles(usize),
}

/// A step's chain, divided between its kernel and a program.
#[derive(Default)]
pub(crate) struct Form {
    /// A value per column, and zeros for a vector beyond. Empty if there is none.
    pub bias: Vec<f32>,
    /// The operand that is added before the activation.
    residual: Option<usize>,
    pub activation: Activation,
    /// Only on tiles.
    pub curve: Option<Curve>,
    program: Option<Program>,
    /// Whether the kernel, but never the program, takes subnormal numbers for zero.
    pub flushes: bool,
}

impl Form {
    /// `constants` has each operand's data, if it is a whole constant.
    pub fn new(step: &Step, constants: &[Option<Tensor>], fusing: Fusing) -> Self {
        let mut form = Self::default();
        let mut walk = Walk { terms: &step.epilogue.terms, current: 0 };
        if walk.terms.is_empty() {
            return form;
        }
        if fusing != Fusing::Nothing {
            while let Some((next, addend)) = walk.next_binary(Binary::Add)
                && form.absorb(addend, step, constants, fusing)
            {
                walk.current = next;
            }
        }
        if !matches!(fusing, Fusing::Nothing | Fusing::Residual | Fusing::Bias) {
            form.activation = walk.take_activation();
        }
        if matches!((fusing, form.residual, form.activation), (Fusing::OnTiles(_), None, Activation::Identity)) {
            form.curve = walk.take_curve();
        }
        let result = (walk.terms[0] == Term::Result).then_some(walk.current);
        form.program = (result != Some(walk.terms.len() - 1)).then(|| Program::new(walk.terms, result));
        form
    }

    pub fn bias_start(&self) -> Option<*const f32> {
        (!self.bias.is_empty()).then_some(self.bias.as_ptr())
    }

    /// Takes an addend as the bias or the residual, if it can be one.
    fn absorb(&mut self, addend: Term, step: &Step, constants: &[Option<Tensor>], fusing: Fusing) -> bool {
        let values = match addend {
            Term::Scalar(value) => vec![value],
            Term::Operand(index) => {
                let Operand { view, modulo, per_column, every_row, .. } = &step.operands[index];
                match constants[index].as_ref().and_then(|tensor| tensor.as_slice::<f32>().ok()) {
                    Some(values) if *modulo == Dim::ONE => values.to_vec(),
                    _ => {
                        let suits = match (view.dtype, fusing) {
                            (DType::F32, Fusing::Residual | Fusing::Everything | Fusing::OnTiles(_)) => true,
                            (DType::BF16, Fusing::OnTiles(width)) => {
                                let is_whole = view.columns().size().is_some_and(|columns| columns % width == 0);
                                is_whole && view.dense && view.offset == Dim::ZERO
                            }
                            _ => false,
                        };
                        let taken = suits && *per_column && *every_row && self.residual.is_none();
                        self.residual = self.residual.or(taken.then_some(index));
                        return taken;
                    }
                }
            }
            _ => return false,
        };
        let fits = |&columns: &usize| {
            fusing != Fusing::Residual && self.bias.is_empty() && columns <= MAX_REPEATS.max(values.len())
        };
        let Some(columns) = step.output.columns().size().filter(fits) else { return false };
        self.bias.extend(values.iter().cycle().take(columns).chain(&[0.0; MAX_LANES]));
        true
    }
}

/// Follows the terms that depend on the result in a single line.
struct Walk<'a> {
    terms: &'a [Term],
    current: usize,
}

impl Walk<'_> {
    /// The only term that reads the current one.
    fn next(&self) -> Option<(usize, Term)> {
        let reads = |&(_, term): &(usize, Term)| term.arguments().contains(&self.current);
        let mut readers = self.terms.iter().copied().enumerate().filter(reads);
        readers.next().filter(|_| readers.next().is_none())
    }

    /// The next term's index and other argument, if it is this commutative function.
    fn next_binary(&self, function: Binary) -> Option<(usize, Term)> {
        match self.next()? {
            (index, Term::Binary(found, a, b)) if found == function && a != b => {
                Some((index, self.terms[if a == self.current { b } else { a }]))
            }
            _ => None,
        }
    }

    fn take_scalar(&mut self, function: Binary) -> Option<f32> {
        match self.next_binary(function)? {
            (next, Term::Scalar(value)) if (1e-6..1e6).contains(&value.abs()) => {
                self.current = next;
                Some(value)
            }
            _ => None,
        }
    }

    fn take_curve(&mut self) -> Option<Curve> {
        let (next, curve) = match self.next()? {
            (next, Term::Unary(Unary::Gelu, _)) => (next, Curve::Gelu),
            (next, Term::Unary(Unary::GeluTanh, _)) => (next, Curve::GeluTanh),
            (next, Term::Unary(Unary::Swish, _)) => (next, Curve::Swish),
            _ => return None,
        };
        self.current = next;
        Some(curve)
    }

    fn take_activation(&mut self) -> Activation {
        let Some((next, Term::Unary(function @ (Unary::Relu | Unary::Clip { .. } | Unary::HardSwish), _))) =
            self.next()
        else {
            return Activation::Identity;
        };
        if matches!(function, Unary::Clip { low, high } if low.is_subnormal() || high.is_subnormal()) {
            return Activation::Identity;
        }
        self.current = next;
        match function {
            Unary::Relu => Activation::Relu,
            Unary::Clip { low, high } => Activation::Clamp { low, high },
            _ => {
                let scale = self.take_scalar(Binary::Mul).unwrap_or(1.0);
                let shift = self.take_scalar(Binary::Add).unwrap_or(0.0);
                let (low, high) = (scale.min(0.0), scale.max(0.0));
                Activation::Gate { slope: scale / 6.0, offset: scale / 2.0, low, high, shift }
            }
        }
    }
}

/// An [`Operand`] with its sizes evaluated.
#[derive(Clone, Copy)]
pub(crate) struct Argument {
    pub dtype: DType,
    buffer: usize,
    offset: usize,
    divisor: usize,
    modulo: usize,
    stride: usize,
    pub per_column: bool,
}

impl Argument {
    pub fn new(operand: &Operand, sizes: &Sizes) -> Self {
        let Operand { view, divisor, modulo, stride, per_column, .. } = operand;
        let [offset, divisor, modulo, stride] = [view.offset, *divisor, *modulo, *stride].map(|dim| sizes.size(dim));
        Self { dtype: view.dtype, buffer: view.buffer.0, offset, divisor, modulo, stride, per_column: *per_column }
    }

    /// A row's first element, the elements from it to the next row's, and for how many rows that holds.
    #[inline]
    pub fn locate(&self, worker: &Worker, row: usize) -> (*const u8, usize, usize) {
        let (index, pitch, rows) = match (self.divisor, self.modulo) {
            (_, 1) => (0, 0, usize::MAX),
            (1, modulo) => (row % modulo, self.stride, modulo - row % modulo),
            (divisor, modulo) => (row / divisor % modulo, 0, divisor - row % divisor),
        };
        (worker.address(self.buffer, (self.offset + index * self.stride) * self.dtype.size()), pitch, rows)
    }
}

/// A step's output and epilogue, for one shape.
pub(crate) struct Output {
    pub matrix: Matrix,
    pub rows: usize,
    pub columns: usize,
    /// Rows in one line, if the output is an image.
    pub width: usize,
    pub form: Arc<Form>,
    arguments: Vec<Argument>,
    outgrows_cache: bool,
    dtype: DType,
}

impl Output {
    pub fn new(step: &Step, form: &Arc<Form>, sizes: &Sizes, cache_bytes: usize) -> Self {
        let view = &step.output;
        let (rows, columns) = (view.rows(sizes), sizes.size(view.columns()));
        Self {
            matrix: Matrix::new(view, sizes),
            rows,
            columns,
            dtype: view.dtype,
            outgrows_cache: rows * columns * 4 > 2 * cache_bytes,
            width: view.shape.iter().rev().nth(1).map_or(1, |&width| sizes.size(width)),
            form: Arc::clone(form),
            arguments: step.operands.iter().map(|operand| Argument::new(operand, sizes)).collect(),
        }
    }

    /// Where a kernel puts the rows from `row` on, and what it does to them first.
    pub fn destination(&self, worker: &Worker, row: usize) -> Destination {
        let residual = self.form.residual.map(|index| {
            let (start, pitch, _) = self.arguments[index].locate(worker, row);
            Rows::new(start.cast(), pitch)
        });
        let (bias, cold) = (self.form.bias_start(), self.outgrows_cache && !worker.in_band);
        Destination { bias, residual, activation: self.form.activation, output: worker.rows(self.matrix, row), cold }
    }

    /// Roughly the vector instructions that the program spends on a row.
    pub fn cost(&self, lanes: usize) -> usize {
        self.form.program.as_ref().map_or(0, |program| program.cost() * self.columns.div_ceil(lanes))
    }

    /// The buffer of a residual that only the kernel reads, if both it and the output fill theirs from the start, in one type.
    pub fn twin(&self, operand: usize) -> Option<usize> {
        let Argument { dtype, buffer, offset, stride, .. } = self.arguments[operand];
        let are_alike = [(offset, stride), (self.matrix.offset, self.matrix.pitch)] == [(0, self.columns); 2];
        (are_alike && dtype == self.dtype && !self.has_program()).then_some(buffer)
    }

    pub fn twin_residual(&self) -> Option<usize> {
        self.twin(self.form.residual?)
    }

    /// The operand that the kernel adds, and where its rows lie.
    pub fn residual(&self) -> Option<(usize, Matrix)> {
        let (index, Argument { buffer, offset, stride, .. }) = self.form.residual.map(|at| (at, self.arguments[at]))?;
        Some((index, Matrix { buffer, offset, pitch: stride }))
    }

    pub fn has_program(&self) -> bool {
        self.form.program.is_some()
    }

    /// To be held while the kernel runs.
    pub fn kernel_mode(&self) -> Option<Subnormals> {
        self.form.flushes.then(Subnormals::flushed)
    }

    /// Runs the rest of the chain over a block that the kernel has stored.
    ///
    /// # Safety
    /// As for [`Task::run`](crate::task::Task::run); the block must belong to this thread.
    pub unsafe fn finish(&self, worker: &Worker, rows: Range<usize>, columns: Range<usize>) {
        if let Some(program) = &self.form.program {
            let _mode = self.form.flushes.then(Subnormals::kept);
            // SAFETY: the caller's promise.
            unsafe { program.run(worker, &self.arguments, &|row| worker.rows(self.matrix, row), rows, columns) };
        }
    }

    /// As [`Self::finish`], for a block that lies elsewhere: element `(row, column)` is at `origin.at(row, column)`.
    ///
    /// # Safety
    /// As for [`Self::finish`].
    pub unsafe fn finish_in(&self, worker: &Worker, origin: Rows, rows: Range<usize>, columns: Range<usize>) {
        if let Some(program) = &self.form.program {
            // SAFETY: the caller's promise.
            unsafe { program.run(worker, &self.arguments, &|row| origin.skip(row, 0), rows, columns) };
        }
    }
}
