//! Quantised models: products of bytes, and results that are stored as bytes by the kernel that makes them.

use std::collections::HashMap;

use scull_compile::schedule::{Action, Place, Step, View};
use scull_ir::{DType, Dim, Op, QuantizedProduct, Result, Store, Tensor, error};

use super::Lowering;
use super::cells::cell_bytes;
use crate::plan::{Address, Argument, Home, Kernel, Matrix, Size, Window, computed};

/// Where a step's results go as levels, and how they are rounded.
pub struct Levels {
    pub matrix: Matrix,
    grid: Grid,
    /// Whether other steps read the floats too.
    pub keeps_floats: bool,
}

#[derive(Clone, Copy)]
enum Grid {
    /// A scale and a zero point.
    Integers(f32, i32),
    E4m3,
}

/// What turns a column's sums into floats.
pub struct Scaling {
    scales: Address,
    /// If the input has a zero point: see [`excesses`].
    excesses: Option<Address>,
}

impl Levels {
    /// Gives the statement that stores `values`. With `multiplies` the division is a product, as it is on the CPU after integer sums.
    pub fn store(&self, kernel: &mut Kernel, multiplies: bool) -> String {
        kernel.output("levels", &self.matrix.address).int("levels_stride", &self.matrix.stride);
        let Grid::Integers(scale, zero) = self.grid else {
            return "store_e4m3(p.levels + (row * p.levels_stride + column), values);".into();
        };
        let factor = Some(scale.recip()).filter(|factor| multiplies && (1e-30..1e30).contains(factor));
        let (low, high) = self.matrix.address.dtype.levels().unwrap_or_default();
        kernel.field("level_scale", Argument::Float(factor.unwrap_or(scale)));
        // An even zero point can be added before the rounding, whose ties go to even.
        kernel.field("level_offset", Argument::Float((zero & !1) as f32));
        let unit = if factor.is_some() { scale } else { 1.0 };
        kernel.array("level_limits", [low, high].map(|level| Argument::Float((level - zero) as f32 * unit)));
        format!(
            "store_levels<{}, {}>(p, p.levels + (row * p.levels_stride + column), values);",
            factor.is_some(),
            zero & 1
        )
    }
}

impl Scaling {
    /// Gives the members, the loads and the method that it adds to `Epilogue`.
    pub fn code(&self, kernel: &mut Kernel) -> [String; 3] {
        kernel.input("scales", &self.scales);
        let (mut members, mut loads, mut sum) = (
            " Pack<float, V> scales;".to_owned(),
            "        scales = load<V>(p.scales + column);\n".to_owned(),
            "sums[j]",
        );
        if let Some(excesses) = &self.excesses {
            kernel.input("excesses", excesses);
            members += " Pack<int, V> excesses;";
            loads += "        excesses = load<V>(p.excesses + column);\n";
            sum = "(sums[j] - excesses[j])";
        }
        [
            members,
            loads,
            format!(
                "    template <class S> DEVICE real scaled(const S (&sums)[V], int j) const {{ return {sum} * scales[j]; }}\n"
            ),
        ]
    }

    /// Loads fill the padding with zeros, where the zero point belongs.
    pub fn add_padding_arguments(&self, kernel: &mut Kernel, window: Option<&Window>) {
        let is_padded = |window: &&Window| window.before.iter().chain(&window.after).any(|pad| *pad != Size::ZERO);
        let window = window.filter(is_padded).filter(|_| self.excesses.is_some());
        kernel.define("PADDED_AXES", window.map_or(0, |window| window.axes));
        if let Some(Window { input, output, taps, strides, dilations, before, .. }) = window {
            kernel.ints("window_inputs", input).divisors("window_outputs", output).ints("window_before", before);
            kernel.ints("window_taps", &taps.map(Size::Fixed)).ints("window_strides", &strides.map(Size::Fixed));
            kernel.divisors("window_dilations", &dilations.map(Size::Fixed));
        }
    }
}

/// What the input's zero point adds to each column: a row for the whole sum, and then one for each box of taps that starts
/// at the first, the empty ones too.
fn excesses(weights: &Tensor, zero: i32) -> Result<Tensor> {
    let &[columns, ref taps @ .., channels] = weights.shape() else {
        return Err(error!(Model, "weights need two axes"));
    };
    let strides: Vec<usize> = (0..=taps.len()).map(|axis| taps[axis..].iter().map(|taps| taps + 1).product()).collect();
    let (count, mut table) = (taps.iter().product::<usize>(), vec![0; (1 + strides[0]) * columns]);
    let (whole, boxes) = table.split_at_mut(columns);
    for (index, tap) in weights.as_slice::<i8>()?.chunks_exact(channels).enumerate() {
        let (mut rest, mut place) = (index, 0);
        for (taps, stride) in taps.iter().zip(&strides[1..]).rev() {
            (rest, place) = (rest / taps, place + (rest % taps + 1) * stride);
        }
        let excess = zero * tap.iter().map(|&weight| i32::from(weight)).sum::<i32>();
        whole[index / count] += excess;
        boxes[place * columns + index / count] = excess;
    }
    for pair in strides.windows(2) {
        for line in boxes.chunks_exact_mut(pair[0] * columns) {
            (pair[1] * columns..line.len()).for_each(|at| line[at] += line[at - pair[1] * columns]);
        }
    }
    Tensor::from_slice(&[table.len()], &table)
}

impl Lowering<'_> {
    fn number(&self, view: &View) -> Option<f64> {
        self.schedule.constant(view)?.to_f64().first().copied()
    }

    pub(super) fn multiplies_float8(&self) -> bool {
        matches!(self.step.action, Action::Op(Op::QuantizedProduct(QuantizedProduct { is_float8: true, .. })))
    }

    /// Of an `EncodeF8`, or a `Quantize` with a constant scale and zero point.
    fn rounding(&self, step: &Step) -> Option<Grid> {
        if step.action == Action::Op(Op::EncodeF8) {
            return Some(Grid::E4m3);
        }
        let [_, scale, zero] = step.inputs.first_chunk().filter(|_| step.action == Action::Op(Op::Quantize))?;
        Some(Grid::Integers(self.number(scale)? as f32, self.number(zero)? as i32))
    }

    /// By step: the later `Quantize` of its whole result, which it can do in passing.
    pub(super) fn quantizers_to_take_over(&self) -> HashMap<usize, usize> {
        let (steps, mut writers, mut pairs) = (&self.schedule.steps, HashMap::new(), HashMap::new());
        let extent = |view: &View| view.dense.then(|| (view.offset, Size::product(&self.sizes(&view.shape))));
        for (index, step) in steps.iter().enumerate() {
            if self.rounding(step).is_some()
                && let Some(&writer) = writers.get(&step.inputs[0].buffer.0)
                && let Step { action: Action::Op(op), output, .. } = &steps[writer]
                && op.takes_epilogue()
                && output.dense
                && extent(output) == extent(&step.inputs[0])
                && step.output.offset == Dim::ZERO
            {
                pairs.entry(writer).or_insert(index);
            }
            writers.insert(step.output.buffer.0, index);
        }
        pairs
    }

    pub(super) fn levels_of(&self, step: &Step, quantizer: Option<&Step>) -> Option<Levels> {
        let own = self.matrix(&step.output);
        if let Some(quantizer) = quantizer {
            let (grid, floats) = (self.rounding(quantizer)?, step.output.buffer.0);
            let keeps_floats = self.uses[floats] > 2 || !matches!(self.schedule.buffers[floats].place, Place::Arena);
            return Some(Levels {
                matrix: Matrix { address: self.address(&quantizer.output), stride: own.columns.clone(), ..own },
                grid,
                keeps_floats,
            });
        }
        let grid = match &step.action {
            Action::Op(Op::QuantizedProduct(QuantizedProduct {
                store: Store::Quantized { scale, zero, .. }, ..
            })) => Grid::Integers(*scale, *zero),
            Action::Op(Op::Pool(_)) if step.output.dtype.is_byte() => Grid::Integers(1.0, 0),
            _ => self.rounding(step)?,
        };
        Some(Levels { matrix: own, grid, keeps_floats: false })
    }

    pub(super) fn quantize(&mut self, step: &Step) {
        if self.levels.is_none() {
            let function = "level_of<Out>(a / b, c)";
            return self.elementwise_kernel(
                step,
                &Vec::from_iter(&step.inputs),
                |_| function.into(),
                [computed(step.inputs[0].dtype); 2],
            );
        }
        self.push_kernel(self.map_kernel(step, 2, Some(self.matrix(&step.inputs[0]))));
    }

    pub(super) fn integer_product(&mut self, step: &Step, product: &QuantizedProduct) -> Result<()> {
        let known =
            self.schedule.constant(&step.inputs[1]).zip(self.number(&step.inputs[2]).zip(self.number(&step.inputs[3])));
        let (weights, (scale, zero)) = known
            .ok_or_else(|| error!(Unsupported, "the GPU multiplies bytes only with constant weights and scales"))?;
        let (columns, excesses) =
            (product.scales.len(), (zero != 0.0).then(|| excesses(weights, zero as i32)).transpose()?);
        let scales: Vec<f32> = product.scales.iter().map(|own| own * scale as f32).collect();
        let mut constant = |tensor: Tensor| {
            self.buffer(tensor.dtype(), Size::Fixed(tensor.len() as i64), Home::Constant(Some(tensor)))
        };
        self.scaling = Some(Scaling {
            scales: constant(Tensor::from_slice(&[columns], &scales)?),
            excesses: excesses.map(constant),
        });
        match &product.conv {
            Some(conv) if let Some(cell) = cell_bytes(conv, weights).filter(|_| !product.is_float8) => {
                self.cell_convolution(step, conv, weights, [cell as i64, zero as i64])?
            }
            Some(conv) => self.convolution(step, conv, false),
            None => self.matmul_by(step, &self.strided(&step.inputs[1]).permuted(&[1, 0])),
        }
        Ok(())
    }

    /// The type in which the step's epilogue computes.
    pub(super) fn real(&self, step: &Step) -> DType {
        if self.levels.is_some() { DType::F32 } else { computed(step.output.dtype) }
    }
}
