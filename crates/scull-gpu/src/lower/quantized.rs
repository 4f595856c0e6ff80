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
    /// A scale.
    E4m3(f32),
}

/// Lays 256 whole numbers on an unsigned byte, to which a card rounds and clips in one instruction.
///
/// Ties go to even, so the offset must be even. Where the least number is odd, the byte counts down from the greatest.
#[derive(Clone, Copy)]
pub struct Ruler {
    sign: f32,
    offset: f32,
}

impl Ruler {
    pub fn from_least(least: i32) -> Self {
        let (sign, offset) = if least % 2 == 0 { (1.0, -least) } else { (-1.0, least + 255) };
        Self { sign, offset: offset as f32 }
    }

    /// For `round_to_bytes` in `math.cuh`, whose byte arrives added to `SHIFTER`.
    pub fn grid(self, factor: f32) -> [Argument; 4] {
        let (Self { sign, offset }, shifter) = (self, (3 << 22) as f32);
        [sign * factor, offset, sign, -sign * (shifter + offset)].map(Argument::Float)
    }
}

/// What turns a column's sums into floats.
pub struct Scaling {
    scales: Address,
    /// If the input has a zero point: see [`excesses`].
    excesses: Option<Address>,
}

impl Levels {
    /// Gives the function that stores values. With `multiplies` the division is a product, as it is on the CPU after integer sums.
    pub fn storer(&self, kernel: &mut Kernel, multiplies: bool) -> String {
        let (Grid::Integers(scale, _) | Grid::E4m3(scale)) = self.grid;
        let factor = Some(scale.recip()).filter(|factor| multiplies && (1e-30..1e30).contains(factor));
        let (name, sign) = match self.grid {
            Grid::E4m3(_) => ("store_e4m3", 1.0),
            Grid::Integers(_, zero) => {
                let (low, _) = self.matrix.address.dtype.levels().unwrap_or_default();
                let Ruler { sign, offset } = Ruler::from_least(low - zero);
                let flips = i32::from_ne_bytes([if sign < 0.0 { 255 } else { 0 } ^ low.unsigned_abs() as u8; 4]);
                kernel.field("level_offset", Argument::Float(offset)).int("level_flips", i64::from(flips));
                ("store_levels", sign)
            }
        };
        kernel.field("level_scale", Argument::Float(sign * factor.unwrap_or(scale)));
        format!("{name}<{}>", factor.is_some())
    }

    /// Gives the statement that stores `values` at `row` and `column`.
    pub fn store(&self, kernel: &mut Kernel, multiplies: bool) -> String {
        kernel.output("levels", &self.matrix.address).int("levels_stride", &self.matrix.stride);
        format!("{}(p, p.levels + (row * p.levels_stride + column), values);", self.storer(kernel, multiplies))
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
        if let Action::Op(Op::EncodeF8 { scale }) = step.action {
            return Some(Grid::E4m3(scale));
        }
        let [_, scale, zero] = step.inputs.first_chunk().filter(|_| step.action == Action::Op(Op::Quantize))?;
        Some(Grid::Integers(self.number(scale)? as f32, self.number(zero)? as i32))
    }

    fn has_one_reader(&self, view: &View) -> bool {
        self.uses[view.buffer.0] <= 2 && matches!(self.schedule.buffers[view.buffer.0].place, Place::Arena)
    }

    /// By step: the later `Quantize` of its whole result, which it can do in passing.
    pub(super) fn quantizers_to_take_over(&self) -> HashMap<usize, usize> {
        let (steps, mut writers, mut pairs) = (&self.schedule.steps, HashMap::new(), HashMap::new());
        let extent = |view: &View| {
            let fixed: usize = view.shape.iter().filter_map(|size| size.size()).product();
            let open: Vec<Dim> = view.shape.iter().copied().filter(|size| size.size().is_none()).collect();
            view.dense.then_some((view.offset, fixed, open))
        };
        for (index, step) in steps.iter().enumerate() {
            if self.rounding(step).is_some()
                && let Some(&writer) = writers.get(&step.inputs[0].buffer.0)
                && let Step { action: Action::Op(op), output, .. } = &steps[writer]
                && (op.takes_epilogue() || (matches!(op, Op::Attention(_)) && self.has_one_reader(output)))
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
            let (grid, keeps_floats) = (self.rounding(quantizer)?, !self.has_one_reader(&step.output));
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

    /// If the last task only quantised f32 into the buffer of `bytes`, with this zero point, removes it. Gives the same place among
    /// the floats, and how to round them.
    pub(super) fn take_over_quantizer(&mut self, bytes: &Address, zero: i64) -> Option<(Address, Levels)> {
        let step = self.plan.tasks.last()?.step.clone();
        let (grid, floats) = (self.rounding(&step)?, &step.inputs[0]);
        let suits = matches!(grid, Grid::Integers(_, own) if i64::from(own) == zero)
            && (floats.dtype, floats.dense, floats.offset) == (DType::F32, true, Dim::ZERO)
            && (step.output.buffer.0, step.output.dense, step.output.offset) == (bytes.buffer, true, Dim::ZERO)
            && step.epilogue.is_empty()
            && self.has_one_reader(&step.output);
        suits.then(|| self.plan.tasks.pop())?;
        Some((Address { offset: bytes.offset.clone(), ..self.address(floats) }, self.levels_of(&step, None)?))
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
