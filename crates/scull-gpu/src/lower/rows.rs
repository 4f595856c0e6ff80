//! Norms, softmax and reductions.

use std::ops::Range;

use scull_compile::schedule::Step;
use scull_ir::{DType, NormKind, ReduceKind};

use super::Lowering;
use crate::plan::{Argument, Cost, Home, Kernel, MOST_COUNTERS, Matrix, SharedMemory, Size, Template, computed};

#[derive(Clone, Copy)]
pub enum Reduction {
    Value(ReduceKind),
    Index { largest: bool },
}

#[derive(Debug, PartialEq)]
enum Kind {
    Sum,
    Mean,
    Product,
    Max,
    Min,
    ArgMax,
    ArgMin,
}

#[derive(Debug, PartialEq)]
enum Mode {
    LayerNorm,
    RmsNorm,
    Softmax,
}

pub fn power_of_two_above(value: i64) -> i64 {
    (value.max(1) as u64).next_power_of_two() as i64
}

impl Lowering<'_> {
    /// Softmax if `kind` is `None`.
    pub(super) fn normalize(&mut self, step: &Step, kind: Option<NormKind>, epsilon: f32) {
        let x = self.matrix(&step.inputs[0]);
        let width = self.epilogue_width(step, x.width());
        let kernel = |lanes: i64, items: i64| {
            let mut kernel = Kernel::new(Template::Normalize, if lanes > 32 { lanes } else { 128 });
            kernel.blocks = x.rows.divide_up(kernel.threads / lanes);
            kernel.shared_memory(SharedMemory::default().for_lanes(kernel.threads));
            let mode =
                kind.map_or(Mode::Softmax, |kind| if kind == NormKind::Rms { Mode::RmsNorm } else { Mode::LayerNorm });
            kernel.switch("MODE", &[Mode::LayerNorm, Mode::RmsNorm, Mode::Softmax], mode);
            kernel.define("LANES", lanes).define("ITEMS", items).define_type("X", x.address.dtype);
            kernel.input("x", &x.address).int("x_stride", &x.stride).int("rows", &x.rows).baked("columns", &x.columns);
            kernel.field("epsilon", Argument::Float(epsilon));
            self.excuse_masked_rows(&mut kernel, kind.is_none());
            self.add_epilogue(&mut kernel, step, width);
            kernel
        };
        let kernels = match x.columns.fixed().map(|columns| columns / width) {
            Some(packs) if packs * width <= 32 * 512 => {
                let holding = |lanes: i64| kernel(lanes, (packs + lanes - 1) / lanes);
                // Many rows want few lanes each, and few rows want all their loads in flight at once.
                let few = power_of_two_above(packs).min(32).max(power_of_two_above(packs * width / 32)).min(512);
                let many = power_of_two_above(packs).min(if packs > 2048 { 512 } else { 256 }).max(few);
                let wide = (many > few && packs > 128)
                    .then(|| ("normalize-wide", holding(many), Cost::UpTo(x.rows.clone(), 512)));
                wide.into_iter().chain([("normalize", holding(few), Cost::Default)]).collect()
            }
            Some(_) => vec![("normalize-streaming", kernel(512, 0), Cost::Default)],
            None => vec![
                ("normalize-short", kernel(32, 0), Cost::UpTo(x.columns.clone(), 256 * width)),
                ("normalize-streaming", kernel(256, 0), Cost::Default),
            ],
        };
        let variants = kernels.into_iter().map(|(name, kernel, cost)| self.variant(name, kernel, true, cost)).collect();
        self.push(variants, None);
    }

    pub(super) fn softmax_peak(&mut self, step: &Step) {
        let x = self.matrix(&step.inputs[0]);
        let width = x.width().min(4);
        let lanes = power_of_two_above(x.columns.fixed().unwrap_or(1) / width / 8).min(256);
        let mut kernel = Kernel::new(Template::SoftmaxPeak, if lanes > 32 { lanes } else { 128 });
        kernel.blocks = x.rows.divide_up(kernel.threads / lanes);
        kernel
            .shared_memory(SharedMemory::default().for_lanes(kernel.threads))
            .define("LANES", lanes)
            .define("V", width);
        kernel.input("x", &x.address).int("rows", &x.rows).baked("columns", &x.columns);
        kernel.output("out", &self.address(&step.output));
        self.push_kernel(kernel);
    }

    pub(super) fn reduce(&mut self, step: &Step, reduction: Reduction, axes: Range<usize>) {
        let (view, shape) = (&step.inputs[0], self.sizes(&step.inputs[0].shape));
        let [outer, length, inner] =
            [&shape[..axes.start], &shape[axes.clone()], &shape[axes.end..]].map(Size::product);
        // Only a view that is reduced along or just before its last axis may have gaps between its rows.
        let row_stride = self.matrix(view).stride;
        let length_stride = if axes.end + 1 == shape.len() { row_stride.clone() } else { inner.clone() };
        let outer_stride = if axes.start + 1 == shape.len() { row_stride } else { &length * &length_stride };
        let x =
            Matrix { address: self.address(view), rows: length.clone(), columns: inner.clone(), stride: length_stride };
        let width = self.epilogue_width(step, x.width().min(4));
        let problem = ReduceProblem { reduction, slots: &outer * inner.divide_up(width), outer_stride, x, width };

        let (short, long) = if inner == Size::ONE { (32, 256) } else { (32, 128) };
        let mut variants = Vec::new();
        // With slots enough to fill the chip, sharing each among many threads only adds work.
        let plenty = 128 * self.target.multiprocessors;
        if inner != Size::ONE && problem.slots.fixed().is_none_or(|slots| slots >= plenty) {
            let (kernel, shortfall) =
                (self.reduce_kernel(step, &problem, 4, false), Size::Fixed(plenty).divide_up(&problem.slots));
            variants.push(self.variant("reduce-many", kernel, true, Cost::UpTo(shortfall, 1)));
        }
        if length.fixed().is_none_or(|length| length <= 8 * short) {
            let down = length.fixed().map_or(short, |length| power_of_two_above(length / 4).min(short));
            let kernel = self.reduce_kernel(step, &problem, down, false);
            variants.push(self.variant("reduce-short", kernel, true, Cost::UpTo(length.clone(), 8 * short)));
        }
        if length.fixed().is_none_or(|length| length > 8 * short) {
            let kernel = self.reduce_kernel(step, &problem, long, true);
            variants.push(self.variant("reduce", kernel, true, Cost::Default));
        }
        self.push(variants, None);
    }

    fn reduce_kernel(&mut self, step: &Step, problem: &ReduceProblem, down: i64, in_parts: bool) -> Kernel {
        let ReduceProblem { reduction, slots, outer_stride, x, width } = problem;
        let mut kernel = Kernel::new(Template::Reduce, if in_parts { 512 } else { 256 });
        let (block_slots, dtype) = (kernel.threads / down, x.address.dtype);
        let groups = slots.divide_up(block_slots);
        // Parts cost a second phase, which pays once a thread would loop more than twice.
        let wanted = Size::Fixed((2 * self.target.multiprocessors).min(MOST_COUNTERS)).divide_up(&groups);
        let parts = if in_parts { x.rows.divide_up(16 * down).min(wanted).max(1) } else { Size::ONE };
        let (sum, lowest, highest) = accumulator(dtype);
        // A `State` has sums and then indices, of which there is one even where none is wanted.
        let (sum_bytes, indices) =
            (sum.size() as i64, if matches!(reduction, Reduction::Index { .. }) { *width } else { 1 });
        let state_bytes = (width * sum_bytes + indices * 4 + sum_bytes - 1) / sum_bytes * sum_bytes;
        let partial_bytes = &(&groups * &parts).min(2 * MOST_COUNTERS) * (block_slots * state_bytes);
        let partials = self.buffer(DType::U8, if in_parts { partial_bytes } else { Size::ZERO }, Home::Arena);
        kernel.blocks = &groups * &parts;
        kernel.shared_memory(SharedMemory::default().region("States", state_bytes, kernel.threads));
        let kind = match reduction {
            Reduction::Value(ReduceKind::Sum) => Kind::Sum,
            Reduction::Value(ReduceKind::Mean) => Kind::Mean,
            Reduction::Value(ReduceKind::Product) => Kind::Product,
            Reduction::Value(ReduceKind::Max) => Kind::Max,
            Reduction::Value(ReduceKind::Min) => Kind::Min,
            Reduction::Index { largest: true } => Kind::ArgMax,
            Reduction::Index { largest: false } => Kind::ArgMin,
        };
        kernel.switch(
            "KIND",
            &[Kind::Sum, Kind::Mean, Kind::Product, Kind::Max, Kind::Min, Kind::ArgMax, Kind::ArgMin],
            kind,
        );
        kernel.define("DOWN", down).define("SLOTS", block_slots).define("ALONG", x.columns == Size::ONE);
        kernel.define("LOWEST", lowest).define("HIGHEST", highest).define_type("Sum", sum).define_type("X", dtype);
        kernel.input("x", &x.address).int("outer_stride", outer_stride).int("length_stride", &x.stride);
        kernel.int("length", &x.rows).int("slots", slots).divisor("packs", x.columns.divide_up(*width));
        kernel.divisor("columns", self.size(step.output.columns())).divisor("parts", parts);
        kernel.output("partials", &partials).field("counters", Argument::Counters);
        self.add_epilogue(&mut kernel, step, *width);
        kernel
    }
}

struct ReduceProblem {
    reduction: Reduction,
    slots: Size,
    outer_stride: Size,
    /// One entry of the outer axis, as `[length, inner]`.
    x: Matrix,
    width: i64,
}

/// The type that sums are kept in, and the two ends of the stored type's range.
pub fn accumulator(dtype: DType) -> (DType, String, String) {
    let bits = 8 * dtype.size() as u32;
    match dtype {
        _ if dtype.is_float() => (computed(dtype), "(Sum)-INFINITE".into(), "(Sum)INFINITE".into()),
        DType::I8 | DType::I16 | DType::I32 | DType::I64 => {
            let highest = i64::MAX >> (64 - bits);
            (DType::I64, format!("(-{highest}ll - 1)"), format!("{highest}ll"))
        }
        DType::Bool => (DType::U64, "0ull".into(), "1ull".into()),
        _ => (DType::U64, "0ull".into(), format!("{}ull", u64::MAX >> (64 - bits))),
    }
}
