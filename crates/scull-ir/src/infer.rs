//! Type and shape inference. Everything a backend may assume about a node is checked here.

use crate::{Binary, Chain, Conv, DType, Dim, Graph, Node, Op, PadMode, Relation, Result, Shape, Term, Unary};
use crate::{ValueId, bail, ensure, error};

mod host;
mod quantized;
mod special;

type Type = (DType, Shape);

/// Strides, dilations, windows and groups stay below this, so that no backend's index arithmetic overflows.
const MAX_WINDOW: usize = 1 << 20;

impl Graph {
    pub(crate) fn infer(&mut self, node: &Node) -> Result<Vec<Type>> {
        let inputs: Vec<Type> = node.inputs.iter().map(|&id| self.type_of(id)).collect();
        let outputs = if node.op.is_host_step() {
            self.infer_host_step(&node.op, &inputs)?
        } else if let Some(output) = self.infer_special(node, &inputs)? {
            vec![output]
        } else {
            vec![self.infer_op(&node.op, &inputs)?]
        };
        outputs.iter().try_for_each(|(_, shape)| self.check_shape(shape))?;
        if !node.epilogue.is_empty() || !node.operands.is_empty() || matches!(node.op, Op::Map(_)) {
            let computes_f32 = outputs[0].0 == DType::F32 || matches!(node.op, Op::QuantizedProduct(_));
            ensure!(node.op.takes_epilogue() && computes_f32, Model, "cannot have an epilogue");
            self.check_epilogue(node, &outputs[0].1)?;
        }
        Ok(outputs)
    }

    fn type_of(&self, value: ValueId) -> Type {
        (self[value].dtype, self[value].shape.clone())
    }

    fn infer_op(&mut self, op: &Op, inputs: &[Type]) -> Result<Type> {
        let same_type = |types: &[Type]| match types.iter().find(|other| other.0 != types[0].0) {
            Some(other) => Err(error!(Model, "operands have different types: {} and {}", types[0].0, other.0)),
            None => Ok(types[0].0),
        };
        let float = |types: &[Type]| {
            ensure!(types[0].0.is_float(), Unsupported, "{} of {} is not supported", op.name(), types[0].0);
            same_type(types)
        };
        Ok(match (op, inputs) {
            (Op::Unary(function), [(dtype, shape)]) => (unary_type(*function, *dtype)?, shape.clone()),
            (Op::Binary(function), [a, b]) => {
                (binary_type(*function, same_type(inputs)?)?, self.elementwise_shape(&a.1, &b.1)?)
            }
            (Op::Select, [condition, a, b]) => {
                ensure!(condition.0 == DType::Bool, Model, "the condition must be bool, found {}", condition.0);
                let shape = self.elementwise_shape(&a.1, &b.1)?;
                (same_type(&inputs[1..])?, self.elementwise_shape(&shape, &condition.1)?)
            }
            (Op::Cast(dtype), [(_, shape)]) => (*dtype, shape.clone()),
            (Op::BitCast(to), [(from, shape)]) => {
                let fits = from.size() == to.size() && ![*from, *to].contains(&DType::Bool);
                ensure!(fits, Unsupported, "the bits of {from} cannot be read as {to}");
                (*to, shape.clone())
            }
            (Op::Quantize | Op::Dequantize, [x, scale, zero]) => self.conversion_type(op, [x, scale, zero])?,
            (Op::QuantizedProduct(product), _) => self.quantized_product_type(product, inputs)?,
            (Op::EncodeF8 { .. }, [(DType::F32, shape)]) => (DType::U8, shape.clone()),
            (Op::Lookup, [table, x]) => quantized::lookup_type(table, x)?,
            (Op::Map(shape), []) => (DType::F32, shape.clone()),
            (Op::Conv(conv), [x, weight]) => (float(inputs)?, self.conv_shape(conv, false, &x.1, &weight.1)?),
            (Op::ConvTranspose(conv), [x, weight]) => (float(inputs)?, self.conv_shape(conv, true, &x.1, &weight.1)?),
            (Op::MatMul, [a, b]) => (same_type(inputs)?, self.matmul_shape(&a.1, &b.1)?),
            (Op::Attention(_), [_, _, _] | [_, _, _, _]) => (float(inputs)?, self.attention_shape(inputs)?),
            (Op::Pool(pool), [(dtype, x)]) => {
                self.check_window(pool.output.len(), &[&pool.kernel, &pool.strides, &pool.dilations], &pool.pads)?;
                self.check_pads(&pool.pads)?;
                (*dtype, spatial_shape(x, &pool.output)?)
            }
            (Op::AdaptivePool { output, .. }, [(_, x)]) => (float(inputs)?, self.sampled_shape(x, output)?),
            (Op::Resize(resize), [(dtype, x)]) => {
                let positive = resize.scales.iter().flatten().all(|scale| scale.is_finite() && *scale > 0.0);
                ensure!(
                    positive && [resize.scales.len(), resize.mappings.len()] == [resize.output.len(); 2],
                    Model,
                    "bad scales {:?}",
                    resize.scales
                );
                (*dtype, self.sampled_shape(x, &resize.output)?)
            }
            (Op::Norm { .. } | Op::Softmax, [(_, shape)]) => {
                check_axis(0, shape)?;
                (float(inputs)?, shape.clone())
            }
            (Op::Reduce { first, end, .. }, [(dtype, shape)]) => {
                ensure!(first < end && *end <= shape.len(), Model, "cannot reduce axes {first}..{end}");
                let mut shape = shape.clone();
                shape[*first..*end].fill(Dim::ONE);
                (*dtype, shape)
            }
            (Op::ArgReduce { axis, .. }, [(_, shape)]) => {
                check_axis(*axis, shape)?;
                self.require(shape[*axis], Relation::AtLeast, Dim::ONE, "the searched axis")?;
                (DType::I64, replaced(shape, *axis, &[Dim::ONE]))
            }
            (Op::Concat { axis }, [_, ..]) => (same_type(inputs)?, self.concat_shape(*axis, inputs)?),
            (Op::Gather { axis } | Op::GatherElements { axis }, [(dtype, data), (index_type, indices)]) => {
                check_axis(*axis, data)?;
                let is_index = matches!(index_type, DType::I32 | DType::I64);
                ensure!(is_index, Model, "indices must be i32 or i64, found {index_type}");
                if let Op::Gather { .. } = op {
                    return Ok((*dtype, replaced(data, *axis, indices)));
                }
                check_ranks(data, indices)?;
                for other in (0..data.len()).filter(|other| other != axis) {
                    self.require(data[other], Relation::AtLeast, indices[other], "the gathered tensor's size")?;
                }
                (*dtype, indices.clone())
            }
            (Op::Iota(length), []) => (DType::I64, vec![*length]),
            (Op::Sizes(values), []) => (DType::I64, vec![values.len().into()]),
            (_, [(dtype, shape)]) => (*dtype, self.rearranged_shape(op, shape)?),
            _ => bail!(Model, "{} cannot take {} operands", op.name(), inputs.len()),
        })
    }

    fn rearranged_shape(&mut self, op: &Op, input: &[Dim]) -> Result<Shape> {
        match op {
            Op::Reshape(shape) => {
                self.check_shape(shape)?;
                let (before, after) = (self.dims.product(input), self.dims.product(shape));
                self.require(before, Relation::Equal, after, "the element counts of a reshape")?;
                Ok(shape.clone())
            }
            Op::Transpose(axes) => {
                let is_permutation = axes.len() == input.len() && (0..input.len()).all(|axis| axes.contains(&axis));
                ensure!(is_permutation, Model, "{axes:?} is not an order of {} axes", input.len());
                Ok(axes.iter().map(|&axis| input[axis]).collect())
            }
            Op::Slice(ranges) => {
                check_ranks(input, ranges)?;
                for (range, &size) in ranges.iter().zip(input) {
                    ensure!(range.step != 0, Model, "a slice's step cannot be 0");
                    let steps = self.dims.sub(range.length, Dim::ONE);
                    let span = self.dims.mul(steps, Dim::Fixed(range.step));
                    let last = self.dims.add(range.start, span);
                    let (low, high) = if range.step > 0 { (range.start, last) } else { (last, range.start) };
                    let end = self.dims.add(high, Dim::ONE);
                    let room = self.dims.sub(size, end);
                    for margin in [low, room] {
                        if !self.dims.is_nonnegative(margin) {
                            let occupied = self.dims.min(range.length, Dim::ONE);
                            let margin = self.dims.mul(margin, occupied);
                            self.require(margin, Relation::AtLeast, Dim::ZERO, "the room around a slice")?;
                        }
                    }
                }
                Ok(ranges.iter().map(|range| range.length).collect())
            }
            Op::Expand(shape) => {
                check_ranks(input, shape)?;
                for (&from, &to) in input.iter().zip(shape).filter(|(from, _)| **from != Dim::ONE) {
                    self.require(from, Relation::BroadcastsTo, to, "broadcast sizes")?;
                }
                Ok(shape.clone())
            }
            Op::Pad { pads, mode } => {
                check_ranks(input, pads)?;
                self.check_pads(pads)?;
                let mut shape = Shape::new();
                for (&size, &(before, after)) in input.iter().zip(pads) {
                    let widest = self.dims.max(before, after);
                    let padded = self.dims.min(widest, Dim::ONE);
                    let needed = match mode {
                        PadMode::Constant(_) => Dim::ZERO,
                        PadMode::Edge => padded,
                        PadMode::Reflect => self.dims.add(widest, padded),
                    };
                    self.require(size, Relation::AtLeast, needed, "the padded axis")?;
                    let total = self.dims.add(before, after);
                    shape.push(self.dims.add(size, total));
                }
                Ok(shape)
            }
            _ => bail!(Model, "{} cannot take 1 operand", op.name()),
        }
    }

    /// Two sizes that must be equal, as the better known of them.
    fn unified(&mut self, a: Dim, b: Dim, subject: &'static str) -> Result<Dim> {
        self.require(a, Relation::Equal, b, subject)?;
        Ok(a.min(b))
    }

    fn elementwise_shape(&mut self, a: &[Dim], b: &[Dim]) -> Result<Shape> {
        check_ranks(a, b)?;
        let size = |(&a, &b)| match (a, b) {
            (Dim::ONE, other) | (other, Dim::ONE) => Ok(other),
            _ => self.unified(a, b, "broadcast sizes"),
        };
        a.iter().zip(b).map(size).collect()
    }

    fn check_window(&mut self, axes: usize, lists: &[&[usize]], pads: &[(Dim, Dim)]) -> Result<()> {
        ensure!(pads.len() == axes, Model, "expected pads for {axes} axes, found {}", pads.len());
        for list in lists {
            let valid = list.len() == axes && list.iter().all(|size| (1..MAX_WINDOW).contains(size));
            ensure!(
                valid,
                Model,
                "expected {axes} window sizes, strides or dilations below {MAX_WINDOW}, found {list:?}"
            );
        }
        Ok(())
    }

    fn check_pads(&mut self, pads: &[(Dim, Dim)]) -> Result<()> {
        let mut amounts = pads.iter().flat_map(|&(before, after)| [before, after]);
        amounts.try_for_each(|amount| self.require(amount, Relation::AtLeast, Dim::ZERO, "padding"))
    }

    fn conv_shape(&mut self, conv: &Conv, transposed: bool, x: &[Dim], weight: &[Dim]) -> Result<Shape> {
        check_ranks(x, weight)?;
        let Some(weight) = weight.iter().map(|size| size.size().filter(|&size| size > 0)).collect::<Option<Vec<_>>>()
        else {
            bail!(Unsupported, "a convolution's weights must have a fixed, non-empty shape");
        };
        let [filters, ref kernel @ .., channels] = weight[..] else { bail!(Model, "the weights' rank is too low") };
        self.check_window(kernel.len(), &[kernel, &conv.strides, &conv.dilations], &conv.pads)?;
        let groups = conv.groups;
        ensure!(groups > 0 && filters % groups == 0, Model, "{filters} filters cannot form {groups} groups");
        self.require(x[x.len() - 1], Relation::Equal, (channels * groups).into(), "channel counts")?;
        if !transposed {
            self.check_pads(&conv.pads)?;
        }
        let mut output = Shape::new();
        for (axis, &taps) in kernel.iter().enumerate() {
            let (size, stride) = (x[axis + 1], Dim::from(conv.strides[axis]));
            let reach = Dim::from((taps - 1) * conv.dilations[axis] + 1);
            let padding = self.dims.add(conv.pads[axis].0, conv.pads[axis].1);
            let lost = self.dims.sub(reach, padding);
            output.push(if transposed {
                let steps = self.dims.sub(size, Dim::ONE);
                let span = self.dims.mul(steps, stride);
                self.dims.add(span, lost)
            } else {
                self.require(size, Relation::AtLeast, lost, "the image size")?;
                let span = self.dims.sub(size, lost);
                let steps = self.dims.floor_div(span, stride);
                self.dims.add(steps, Dim::ONE)
            });
        }
        Ok(replaced(&spatial_shape(x, &output)?, x.len() - 1, &[filters.into()]))
    }

    fn sampled_shape(&mut self, x: &[Dim], output: &[Dim]) -> Result<Shape> {
        let shape = spatial_shape(x, output)?;
        for &size in &x[1..x.len() - 1] {
            self.require(size, Relation::AtLeast, Dim::ONE, "the image size")?;
        }
        Ok(shape)
    }

    fn matmul_shape(&mut self, a: &[Dim], b: &[Dim]) -> Result<Shape> {
        let ([a_batch @ .., rows, a_depth], [b_batch @ .., b_depth, columns]) = (a, b) else {
            bail!(Model, "a matrix product needs operands of rank 2 or more");
        };
        self.require(*a_depth, Relation::Equal, *b_depth, "the inner sizes of a matrix product")?;
        let mut shape = if b_batch.is_empty() { a_batch.to_vec() } else { self.elementwise_shape(a_batch, b_batch)? };
        shape.extend([*rows, *columns]);
        Ok(shape)
    }

    fn attention_shape(&mut self, inputs: &[Type]) -> Result<Shape> {
        ensure!(inputs.iter().all(|input| input.1.len() == 4), Model, "attention needs operands of rank 4");
        let (q, k, v) = (&inputs[0].1, &inputs[1].1, &inputs[2].1);
        for (a, b) in [(q[0], k[0]), (q[0], v[0]), (q[2], k[2]), (q[2], v[2])] {
            self.require(a, Relation::Equal, b, "batch or head counts")?;
        }
        self.require(q[3], Relation::Equal, k[3], "head sizes")?;
        self.require(k[1], Relation::Equal, v[1], "key and value counts")?;
        if let Some((_, mask)) = inputs.get(3) {
            self.check_broadcasts_to(mask, &[q[0], q[2], q[1], k[1]])?;
        }
        Ok(replaced(q, 3, &[v[3]]))
    }

    fn check_broadcasts_to(&mut self, from: &[Dim], to: &[Dim]) -> Result<()> {
        check_ranks(from, to)?;
        let mut sizes = from.iter().zip(to).filter(|(from, _)| **from != Dim::ONE);
        sizes.try_for_each(|(&from, &to)| self.require(from, Relation::Equal, to, "broadcast sizes"))
    }

    fn concat_shape(&mut self, axis: usize, inputs: &[Type]) -> Result<Shape> {
        let mut shape = inputs[0].1.clone();
        check_axis(axis, &shape)?;
        for (_, part) in &inputs[1..] {
            check_ranks(&shape, part)?;
            for (index, size) in shape.iter_mut().enumerate() {
                *size = if index == axis {
                    self.dims.add(*size, part[index])
                } else {
                    self.unified(*size, part[index], "the sizes of joined tensors")?
                };
            }
        }
        Ok(shape)
    }

    fn check_epilogue(&mut self, node: &Node, output: &[Dim]) -> Result<()> {
        let terms = &node.epilogue.terms;
        let within_limits = (1..=Chain::MAX_TERMS).contains(&terms.len()) && node.operands.len() <= Chain::MAX_OPERANDS;
        let well_formed = terms.iter().enumerate().all(|(index, term)| {
            (*term == Term::Result) == (index == 0 && !matches!(node.op, Op::Map(_)))
                && term.arguments().iter().all(|&argument| argument < index)
                && !matches!(term, Term::Operand(operand) if *operand >= node.operands.len())
        });
        ensure!(within_limits && well_formed, Model, "malformed epilogue {terms:?}");
        node.operands.iter().try_for_each(|&operand| self.check_broadcasts_to(&self[operand].shape.clone(), output))
    }
}

fn unary_type(function: Unary, dtype: DType) -> Result<DType> {
    let accepted = match function {
        Unary::Not => dtype == DType::Bool,
        Unary::Neg | Unary::Abs | Unary::Sign => dtype != DType::Bool,
        Unary::RoundToF16 | Unary::RoundToBf16 | Unary::RoundToF8(_) => dtype == DType::F32,
        _ => dtype.is_float(),
    };
    ensure!(accepted, Unsupported, "{function:?} of {dtype} is not supported");
    Ok(if function == Unary::IsNan { DType::Bool } else { dtype })
}

fn binary_type(function: Binary, dtype: DType) -> Result<DType> {
    let accepted = match function {
        Binary::And | Binary::Or => dtype == DType::Bool,
        Binary::BitAnd => dtype.is_integer(),
        Binary::Equal => true,
        _ => dtype != DType::Bool,
    };
    ensure!(accepted, Unsupported, "{function:?} of {dtype} is not supported");
    Ok(if function.gives_boolean() { DType::Bool } else { dtype })
}

fn check_axis(axis: usize, shape: &[Dim]) -> Result<()> {
    ensure!(axis < shape.len(), Model, "axis {axis} is outside a tensor of rank {}", shape.len());
    Ok(())
}

fn check_ranks<T>(shape: &[Dim], other: &[T]) -> Result<()> {
    ensure!(shape.len() == other.len(), Model, "ranks do not match: {} and {}", shape.len(), other.len());
    Ok(())
}

fn replaced(shape: &[Dim], axis: usize, sizes: &[Dim]) -> Shape {
    [&shape[..axis], sizes, &shape[axis + 1..]].concat()
}

fn spatial_shape(x: &[Dim], spatial: &[Dim]) -> Result<Shape> {
    ensure!((1..=3).contains(&spatial.len()), Unsupported, "expected 1 to 3 spatial axes, found {}", spatial.len());
    ensure!(x.len() == spatial.len() + 2, Model, "expected an image of rank {}, found {}", spatial.len() + 2, x.len());
    Ok([&x[..1], spatial, &x[x.len() - 1..]].concat())
}
