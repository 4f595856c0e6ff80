//! What is known about small tensors while a model loads: constants fold, and arithmetic on shapes stays symbolic.
//!
//! A symbolic tensor's elements are whole numbers, whatever its type. Booleans are 0 or 1, so comparisons and
//! selections are arithmetic too, and never need the host to read a tensor.

use scull_ir::{Binary, DType, Dim, Dims, Graph, Node, Op, ReduceKind, Relation, Result, Tensor, Unary, ValueId};
use scull_ir::{bail, ensure};

use super::Builder;

/// The longest list of sizes, such as a shape or the parts of a split.
const MAX_INTEGERS: usize = 1024;
/// Longer float constants are weights, which the compiler folds.
const MAX_FLOATS: usize = 64;

impl Builder {
    /// The number of elements, if the value is small enough to follow.
    fn small_length(&self, value: ValueId) -> Option<usize> {
        let limit = if self.dtype(value).is_float() { MAX_FLOATS } else { MAX_INTEGERS };
        let mut sizes = self.graph[value].shape.iter();
        sizes.try_fold(1usize, |length, size| length.checked_mul(size.size()?)).filter(|&length| length <= limit)
    }

    /// The elements of a small tensor of whole numbers, if they do not depend on data.
    pub fn elements(&self, value: ValueId) -> Option<Vec<Dim>> {
        let Some(tensor) = &self.graph[value].constant else {
            return self.symbolic.get(&value).cloned();
        };
        self.small_length(value)?;
        let whole = match tensor.dtype() {
            DType::U64 => tensor.to_i64().iter().all(|&x| x >= 0),
            dtype => !dtype.is_float() || tensor.to_f64().iter().all(|x| x.fract() == 0.0 && x.abs() < 1e15),
        };
        whole.then(|| super::fixed(&tensor.to_i64()))
    }

    /// The elements of a tensor that is used as sizes. Adds a host step if they depend on data.
    pub fn sizes(&mut self, value: ValueId) -> Result<Vec<Dim>> {
        if let Some(elements) = self.elements(value) {
            return Ok(elements);
        }
        let Some(length) = self.small_length(value) else {
            bail!(Unsupported, "a list of sizes must have a fixed length of at most {MAX_INTEGERS}");
        };
        let integers = self.cast(value, DType::I64)?;
        if let Some(elements) = self.elements(integers) {
            return Ok(elements);
        }
        let symbols: Vec<Dim> = (0..length).map(|_| self.graph.dims.signed_symbol("read")).collect();
        if length > 0 {
            self.graph.add_node(Op::ReadSizes(symbols.clone()), &[integers], Default::default(), &[])?;
        }
        Ok(symbols)
    }

    /// [`Builder::sizes`] for a tensor of one element.
    pub fn size(&mut self, value: ValueId) -> Result<Dim> {
        match self.sizes(value)?[..] {
            [size] => Ok(size),
            ref sizes => bail!(Model, "expected one number, found {}", sizes.len()),
        }
    }

    /// The elements of an operand that the graph's form depends on. Those that only a run knows are guessed, and `likely`
    /// gives the first guess for each position.
    pub fn integers(&mut self, value: ValueId, likely: fn(i64) -> i64) -> Result<Vec<i64>> {
        let guess = |b: &mut Self, (number, place)| b.guess(number, [likely(place), likely(place) + 1], "an attribute");
        self.sizes(value)?.into_iter().zip(0..).map(|entry| guess(self, entry)).collect()
    }

    /// As [`Builder::integers`]. The first guess is 1.
    pub fn floats(&mut self, value: ValueId) -> Result<Vec<f64>> {
        if let Some(numbers) = self.constant_floats(value) {
            return Ok(numbers);
        }
        let bits = self.cast(value, DType::F64).and_then(|wide| self.add(Op::BitCast(DType::I64), &[wide]))?;
        let bits = self.integers(bits, |_| 1f64.to_bits() as i64)?;
        Ok(bits.into_iter().map(|bits| f64::from_bits(bits as u64)).collect())
    }

    fn constant_floats(&self, value: ValueId) -> Option<Vec<f64>> {
        self.graph[value].constant.as_ref().filter(|tensor| tensor.len() <= MAX_INTEGERS).map(Tensor::to_f64)
    }

    /// The tensor of a value that a few steps make of constants, whatever its size.
    pub fn evaluated(&self, value: ValueId) -> Option<Tensor> {
        self.evaluated_within(value, &mut 32)
    }

    fn evaluated_within(&self, value: ValueId, steps: &mut usize) -> Option<Tensor> {
        let Some(node) = self.graph.producer(value) else { return self.graph[value].constant.clone() };
        *steps = steps.checked_sub(1).filter(|_| !node.op.is_host_step())?;
        let reads = node.reads().map(|read| self.evaluated_within(read, steps)).collect::<Option<Vec<_>>>()?;
        scull_reference::evaluate(&self.graph, node, &Vec::from_iter(&reads), &mut Default::default()).ok()?.pop()
    }

    /// A tensor with these elements, for use as data.
    pub fn tensor_of(&mut self, dtype: DType, shape: &[usize], elements: Vec<Dim>) -> Result<ValueId> {
        if let Some(numbers) = super::known(&elements) {
            return Ok(self.graph.constant(Tensor::from_i64(dtype, shape, &numbers)?));
        }
        let vector = self.graph.add(Op::Sizes(elements.clone()), &[])?;
        let shaped = self.graph.reshape(vector, shape.iter().map(|&size| size.into()).collect())?;
        let value = self.graph.cast(shaped, dtype)?;
        if matches!(dtype, DType::I32 | DType::I64 | DType::F32 | DType::F64 | DType::Bool) {
            self.symbolic.insert(value, elements);
        }
        Ok(value)
    }

    /// A size as a scalar, for use as data.
    pub fn number(&mut self, dtype: DType, size: Dim) -> Result<ValueId> {
        self.tensor_of(dtype, &[], vec![size])
    }

    /// A value that was just added, or a constant or symbolic equal of it.
    pub(super) fn simplify(&mut self, value: ValueId) -> Result<ValueId> {
        let (Some(length), Some(node)) = (self.small_length(value), self.graph.producer(value)) else {
            return Ok(value);
        };
        let fixed_parameters = node.op.parameters().iter().all(|dim| dim.fixed().is_some());
        if !fixed_parameters || node.inputs.iter().any(|&input| self.small_length(input).is_none()) {
            return Ok(value);
        }
        if node.inputs.iter().all(|&input| self.graph[input].constant.is_some()) {
            let folded = scull_reference::fold(&self.graph, node)?;
            return Ok(folded.map_or(value, |tensor| self.graph.constant(tensor)));
        }
        let node = node.clone();
        let shape = self.fixed_shape(value);
        match self.evaluate(&node, &shape)? {
            Some(elements) if elements.len() == length => self.tensor_of(self.dtype(value), &shape, elements),
            _ => Ok(value),
        }
    }

    fn fixed_shape(&self, small: ValueId) -> Vec<usize> {
        self.graph[small].shape.iter().filter_map(|size| size.size()).collect()
    }

    fn evaluate(&mut self, node: &Node, shape: &[usize]) -> Result<Option<Vec<Dim>>> {
        let Some(operands) = node.inputs.iter().map(|&input| self.elements(input)).collect::<Option<Vec<_>>>() else {
            let rounds = matches!(node.op, Op::Unary(Unary::Floor | Unary::Ceil) | Op::Cast(DType::I32 | DType::I64));
            return Ok(if rounds { self.round_ratio(node, shape) } else { None });
        };
        let dtype = self.dtype(node.outputs[0]);
        Ok(match &node.op {
            Op::Reshape(_) => operands.into_iter().next(),
            Op::Transpose(_) | Op::Slice(_) | Op::Expand(_) | Op::Concat { .. } => self.moved(node, &operands)?,
            Op::Gather { .. } | Op::GatherElements { .. } if self.graph[node.inputs[1]].constant.is_some() => {
                self.moved(node, &operands[..1])?
            }
            Op::Reduce { kind, .. } if shape.iter().all(|&size| size == 1) => {
                let combine = match kind {
                    ReduceKind::Sum if dtype != DType::Bool => Dims::add,
                    ReduceKind::Product => Dims::mul,
                    ReduceKind::Max => Dims::max,
                    ReduceKind::Min => Dims::min,
                    _ => return Ok(None),
                };
                operands[0].iter().copied().reduce(|a, b| combine(&mut self.graph.dims, a, b)).map(|dim| vec![dim])
            }
            op if op.is_elementwise() => {
                let spread = |(&input, elements): (&ValueId, &Vec<Dim>)| self.spread(input, elements, shape);
                let operands: Vec<Vec<Dim>> = node.inputs.iter().zip(&operands).map(spread).collect();
                let at = |index: usize| operands.iter().map(|operand| operand[index]).collect::<Vec<_>>();
                (0..operands[0].len()).map(|index| self.apply(op, dtype, &at(index))).collect()
            }
            _ => None,
        })
    }

    /// Broadcasts a small value's elements to a shape of its rank.
    fn spread<T: Copy>(&self, value: ValueId, elements: &[T], shape: &[usize]) -> Vec<T> {
        let own = self.fixed_shape(value);
        let source = |mut index: usize| {
            let (mut offset, mut stride) = (0, 1);
            for (&size, &own) in shape.iter().zip(&own).rev() {
                offset += index % size % own * stride;
                (index, stride) = (index / size, stride * own);
            }
            elements[offset]
        };
        (0..shape.iter().product()).map(source).collect()
    }

    /// Runs an operator that only moves elements on their positions, in place of the leading `operands`.
    fn moved(&self, node: &Node, operands: &[Vec<Dim>]) -> Result<Option<Vec<Dim>>> {
        let (mut scratch, mut pool, mut inputs) = (Graph::default(), Vec::new(), Vec::new());
        scratch.origin = node.origin.clone();
        for (&input, elements) in node.inputs.iter().zip(operands) {
            let positions: Vec<i64> = (pool.len() as i64..).take(elements.len()).collect();
            inputs.push(scratch.constant(Tensor::from_slice(&self.fixed_shape(input), &positions)?));
            pool.extend(elements);
        }
        let rest = node.inputs[operands.len()..].iter().filter_map(|&input| self.graph[input].constant.clone());
        inputs.extend(rest.map(|tensor| scratch.constant(tensor)));
        scratch.add(node.op.clone(), &inputs)?;
        let positions = scull_reference::fold(&scratch, &scratch.nodes()[0])?;
        Ok(positions.map(|positions| positions.to_i64().iter().map(|&position| pool[position as usize]).collect()))
    }

    /// Rounds a float product or quotient of sizes, which is how exporters scale an image's size.
    fn round_ratio(&mut self, rounding: &Node, shape: &[usize]) -> Option<Vec<Dim>> {
        let ratio = self.graph.producer(rounding.inputs[0])?;
        let (Op::Binary(function), &[a, b]) = (ratio.op.clone(), &ratio.inputs[..]) else { return None };
        let (a, b) = if function == Binary::Mul && self.graph[a].constant.is_some() { (b, a) } else { (a, b) };
        let sizes = self.spread(a, &self.elements(a)?, shape);
        let factors = self.spread(b, &self.constant_floats(b)?, shape);
        let (up, single) = (rounding.op == Op::Unary(Unary::Ceil), self.dtype(a) == DType::F32);
        let dims = &mut self.graph.dims;
        let round = |(size, factor): (Dim, f64)| match function {
            _ if !(dims.is_nonnegative(size) && factor > 0.0 && factor < 1e6) => None,
            Binary::Mul if !up && single => Some(dims.scale(size, factor as f32)),
            Binary::Div if factor.fract() == 0.0 && up => Some(dims.ceil_div(size, Dim::Fixed(factor as i64))),
            Binary::Div if factor.fract() == 0.0 => Some(dims.floor_div(size, Dim::Fixed(factor as i64))),
            _ => None,
        };
        sizes.into_iter().zip(factors).map(round).collect()
    }

    /// One element of an elementwise operator whose result has type `dtype`.
    fn apply(&mut self, op: &Op, dtype: DType, operands: &[Dim]) -> Option<Dim> {
        let dims = &mut self.graph.dims;
        Some(match (op, operands) {
            (Op::Cast(DType::Bool), &[a]) => {
                let zero = self.is_equal(a, Dim::ZERO);
                self.graph.dims.sub(Dim::ONE, zero)
            }
            (Op::Cast(_) | Op::Unary(Unary::Floor | Unary::Ceil | Unary::Round), &[a]) => a,
            (Op::Unary(Unary::Not), &[a]) => dims.sub(Dim::ONE, a),
            (Op::Unary(Unary::Neg), &[a]) => dims.sub(Dim::ZERO, a),
            (Op::Unary(Unary::Abs), &[a]) => self.magnitude(a).0,
            (Op::Select, &[condition, a, b]) => self.choose(condition, a, b),
            (Op::Binary(function), &[a, b]) => match function {
                Binary::Add => dims.add(a, b),
                Binary::Sub => dims.sub(a, b),
                Binary::Mul | Binary::And => dims.mul(a, b),
                Binary::Min => dims.min(a, b),
                Binary::Max | Binary::Or => dims.max(a, b),
                Binary::Equal => self.is_equal(a, b),
                Binary::Less => self.is_less(a, b),
                Binary::LessOrEqual => {
                    let greater = self.is_less(b, a);
                    self.graph.dims.sub(Dim::ONE, greater)
                }
                Binary::Div | Binary::Rem if dtype.is_integer() && b != Dim::ZERO => {
                    let quotient = self.truncating_quotient(a, b).ok()?;
                    let taken = self.graph.dims.mul(quotient, b);
                    if *function == Binary::Div { quotient } else { self.graph.dims.sub(a, taken) }
                }
                _ => return None,
            },
            _ => return None,
        })
    }

    pub fn truncating_quotient(&mut self, a: Dim, b: Dim) -> Result<Dim> {
        let ((a, a_sign), (b, b_sign)) = (self.magnitude(a), self.magnitude(b));
        let quotient = self.graph.dims.floor_div(a, b);
        // Always true, but the algebra learns it only when told.
        self.graph.require(quotient, Relation::AtLeast, Dim::ZERO, "a quotient of sizes")?;
        Ok(self.graph.dims.product(&[quotient, a_sign, b_sign]))
    }

    /// The absolute value, and the sign as 1 or -1.
    pub(super) fn magnitude(&mut self, a: Dim) -> (Dim, Dim) {
        let negative = self.is_less(a, Dim::ZERO);
        let sign = self.choose(negative, Dim::Fixed(-1), Dim::ONE);
        (self.graph.dims.mul(a, sign), sign)
    }

    /// 1 if `a < b`, and otherwise 0.
    pub(super) fn is_less(&mut self, a: Dim, b: Dim) -> Dim {
        let dims = &mut self.graph.dims;
        match (a, b) {
            (Dim::Fixed(a), Dim::Fixed(b)) => Dim::Fixed((a < b).into()),
            (Dim::Fixed(..0), _) if dims.is_nonnegative(b) => Dim::ONE,
            (_, Dim::Fixed(..=0)) if dims.is_nonnegative(a) => Dim::ZERO,
            _ => {
                let lead = dims.sub(b, a);
                let lead = dims.max(lead, Dim::ZERO);
                dims.min(lead, Dim::ONE)
            }
        }
    }

    /// 1 if `a == b`, and otherwise 0.
    pub fn is_equal(&mut self, a: Dim, b: Dim) -> Dim {
        let (less, greater) = (self.is_less(a, b), self.is_less(b, a));
        let differ = self.graph.dims.add(less, greater);
        self.graph.dims.sub(Dim::ONE, differ)
    }

    /// `a` where the condition is 1, and `b` where it is 0.
    pub fn choose(&mut self, condition: Dim, a: Dim, b: Dim) -> Dim {
        let dims = &mut self.graph.dims;
        let otherwise = dims.sub(Dim::ONE, condition);
        let (a, b) = (dims.mul(condition, a), dims.mul(otherwise, b));
        dims.add(a, b)
    }

    /// `size`, or `otherwise` where a negative one stands for it.
    pub fn unless_negative(&mut self, size: Dim, otherwise: Dim) -> Dim {
        let negative = self.is_less(size, Dim::ZERO);
        self.choose(negative, otherwise, size)
    }

    /// The sizes of a value's axes, as a vector.
    pub fn shape_tensor(&mut self, sizes: &[Dim], dtype: DType) -> Result<ValueId> {
        ensure!(dtype.is_integer(), Model, "a shape cannot have type {dtype}");
        self.tensor_of(dtype, &[sizes.len()], sizes.to_vec())
    }
}
