//! Recurrent cells and Viterbi decoding.

use scull_compile::schedule::Step;
use scull_ir::{Cell, DType, Recurrent};

use super::epilogue::unary_call;
use super::movement::Staging;
use super::{Lowering, widest};
use crate::kernel::{Kernel, Template};
use crate::plan::{Cost, Home};
use crate::size::Size;

/// Five floats for each unit of a cell must fit in shared memory, of which every card has 64 KiB.
pub const MOST_HIDDEN_UNITS: i64 = 3072;
/// The threads that share a unit in `recurrent.cu`.
const LANES: i64 = 8;

impl Lowering<'_> {
    pub(super) fn recurrent(&mut self, step: &Step, recurrent: &Recurrent) {
        let (x, weights) = (self.matrix(&step.inputs[0]), self.strided(&step.inputs[1]));
        let (dtype, gates) = (x.address.dtype, recurrent.cell.widths()[0] as i64);
        let hidden = weights.shape[0].fixed().unwrap_or(1);
        let depth = (hidden + widest(dtype) - 1) / widest(dtype) * widest(dtype);
        let staging = Staging { dtype, columns: depth.into(), is_weights: false };
        let weights = self.stage(&weights.permuted(&[1, 0]), staging).address;

        let units_of = |split: i64| (hidden + split - 1) / split;
        let weight_bytes = |split| gates * units_of(split) * depth * dtype.size() as i64;
        // A step takes as long as a block needs to read its weights, unless they are so few that barriers cost more.
        let most_blocks = if self.target.has_clusters() { 8 } else { 1 };
        let split = [1, 2, 4].into_iter().find(|&split| weight_bytes(split) <= 64 << 10).unwrap_or(8).min(most_blocks);
        let (units, state_bytes) = (units_of(split), 4 * (depth + 4 * units_of(split)));
        let resident = weight_bytes(split) + state_bytes <= self.target.shared_bytes;

        let (mut kernel, batch) =
            (Kernel::new(Template::Recurrent, ((units + 3) / 4 * 4 * LANES).min(512)), self.size(step.output.shape[1]));
        kernel.blocks = &batch * split;
        kernel.shared_bytes = Size::Fixed(state_bytes + if resident { weight_bytes(split) } else { 0 });
        let cell = match recurrent.cell {
            Cell::Simple => 0,
            Cell::Gru { reset_after } => 1 + i32::from(reset_after),
            Cell::Lstm => 3,
        };
        kernel.define("CELL", cell).define("GATES", gates).define("HIDDEN", hidden).define("DEPTH", depth);
        kernel.define("SPLIT", split).define("UNITS", units).define("RESIDENT", resident).define_type("T", dtype);
        let functions = [("gate", recurrent.gate), ("candidate", recurrent.candidate), ("output", recurrent.output)];
        for (name, function) in functions {
            let call = unary_call(&mut kernel, function, "float", "x", name);
            kernel.define(&name.to_uppercase(), call);
        }
        kernel.input("x", &x.address).input("weights", &weights).input("state", &self.address(&step.inputs[2]));
        kernel.output("out", &self.address(&step.output)).int("rows", x.rows).int("batch", batch);
        kernel.define("HAS_VECTOR", step.inputs.len() > 3);
        if let Some(vector) = step.inputs.get(3) {
            kernel.input("vector", &self.address(vector));
        }
        let variant = self.variant("recurrent", kernel, true, Cost::Clusters(split));
        self.push(vec![variant], None);
    }

    pub(super) fn viterbi(&mut self, step: &Step) {
        let sizes = self.sizes(&step.inputs[0].shape);
        let mut kernel = Kernel::new(Template::Viterbi, 128);
        kernel.blocks = sizes[1].clone();
        for (name, input) in ["scores", "transitions", "lengths"].into_iter().zip(&step.inputs) {
            kernel.input(name, &self.address(input));
        }
        for (name, dtype) in [("totals", DType::F32), ("sources", DType::I32)] {
            kernel.output(name, &self.buffer(dtype, Size::product(&sizes), Home::Arena));
        }
        kernel.define_type("X", step.inputs[0].dtype).output("out", &self.address(&step.output));
        kernel.int("steps", &sizes[0]).int("batch", &sizes[1]).int("tags", &sizes[2]);
        self.push_kernel(kernel);
    }
}
