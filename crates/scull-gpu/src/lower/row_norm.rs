//! A layer norm inside the product after it: see `row_norm.cuh`. Large shapes keep the two apart, since every tile of a row
//! repeats its statistics.

use scull_compile::schedule::{Action, Step};
use scull_ir::{DType, NormKind, Op};

use super::Lowering;
use super::product::Product;
use crate::plan::{Address, Argument, Home, Kernel, Matrix, Size, Template};

/// Of the product, for each multiprocessor. Beyond this, persistent kernels win.
const MOST_RESULTS: i64 = 128 * 64;
/// A block takes a whole sum.
const MOST_DEPTH: i64 = 2048;

pub struct RowNorm {
    pub task: usize,
    /// What the norm reads.
    pub x: Matrix,
    pub is_large: Size,
    /// Its result, if other steps read that.
    kept: Option<Matrix>,
    epsilon: f32,
    column_sums: Address,
}

impl Lowering<'_> {
    pub(super) fn norm_before(
        &mut self,
        step: &Step,
        Product { a, b, window, phases, .. }: &Product,
    ) -> Option<RowNorm> {
        let (task, norm) = (self.plan.tasks.len().checked_sub(1)?, self.plan.tasks.last()?.step.clone());
        let Action::Op(Op::Norm { kind: NormKind::Layer, epsilon }) = norm.action else { return None };
        let (x, normal, [columns, depth]) =
            (self.matrix(&norm.inputs[0]), self.matrix(&norm.output), [b.rows.fixed()?, b.columns.fixed()?]);
        let writes_levels =
            self.plan.tasks[task].variants.iter().any(|own| own.kernel.written != [normal.address.buffer]);
        let reads_whole = norm.output.dense && step.inputs[0] == norm.output && a.address == normal.address;
        let suits = self.target.has_warpgroups()
            && (reads_whole && window.is_none() && phases.is_none() && self.scaling.is_none())
            && (norm.epilogue.is_empty() && !writes_levels && epsilon > 0.0)
            && (self.is_narrow(&x.address) && self.is_narrow(&a.address) && x.width() == 8 && depth <= MOST_DEPTH)
            && matches!(self.plan.buffers[b.address.buffer].home, Home::Packed)
            && step.operands.iter().all(|operand| operand.view.buffer != norm.output.buffer);
        let is_large = (&x.rows * columns).exceeds(MOST_RESULTS * self.target.multiprocessors);
        if !suits || is_large == Size::ONE {
            return None;
        }
        let column_sums = self.buffer(DType::F32, columns.into(), Home::Packed);
        let mut kernel = Kernel::new(Template::ColumnSums, 128);
        kernel.blocks = Size::Fixed(columns).divide_up(4);
        kernel.output("sums", &column_sums).input("weights", &b.address).int("weights_stride", &b.stride);
        kernel.int("columns", columns).int("depth", depth);
        self.push_staging(kernel, true, &Size::ONE);
        let kept = Some(normal).filter(|_| !self.has_one_reader(&norm.output));
        Some(RowNorm { task, x, is_large, kept, epsilon, column_sums })
    }
}

impl RowNorm {
    pub fn add_arguments(&self, kernel: &mut Kernel, weights: &Matrix) {
        kernel.input("x", &self.x.address).int("x_stride", &self.x.stride).baked("depth", &weights.columns);
        kernel.input("weights", &weights.address).int("weights_stride", &weights.stride);
        kernel.input("column_sums", &self.column_sums).field("epsilon", Argument::Float(self.epsilon));
        kernel.define("KEEPS_NORMAL", u8::from(self.kept.is_some()));
        self.kept.as_ref().inspect(|kept| _ = kernel.output("normal", &kept.address));
    }
}
