//! Chooses how to multiply by a tensor of weights, which decides their layout and how much of the epilogue the kernel takes.

use std::sync::Arc;

use scull_compile::schedule::{Action, Step};
use scull_compile::weights::are_trained;
use scull_ir::{Conv, DType, Op, Result, Tensor};

use super::{
    Prepared, Tiling, blocks, conv, depthwise, digits, guard, quantized, recurrent, sample, strassen, tiled,
    transposed, winograd,
};
use crate::system::memory::WeightStore;
use crate::task::Machine;
use crate::task::epilogue::{Form, Fusing};

/// Whether the step's second input is packed at load, if it is a constant.
pub(crate) fn packs_weights(step: &Step) -> bool {
    match step.action {
        Action::Op(Op::Conv(_) | Op::ConvTranspose(_) | Op::QuantizedProduct(_) | Op::BlockMatMul(_)) => true,
        Action::Op(Op::Recurrent(_)) => true,
        Action::Op(Op::MatMul) => step.inputs[1].shape.len() == 2 && step.inputs[1].dtype == DType::F32,
        _ => false,
    }
}

type Purpose = (Vec<f32>, bool);

#[derive(Clone)]
pub(super) enum Packed {
    Dense(Arc<conv::Filters>),
    Tiled(Arc<tiled::Filters>),
    Digits(Arc<digits::Filters>),
    Winograd(Arc<winograd::Filters>),
    Deferred(Arc<winograd::Deferred>),
    Strassen(Arc<strassen::Filters>),
    Depthwise(Arc<depthwise::Filters>),
    /// For a depthwise convolution with no kernel of its own.
    Channelwise(Arc<sample::Filters>),
    Transposed(Arc<transposed::Filters>),
    Blocks(Arc<blocks::Filters>),
    Recurrent(Arc<recurrent::Filters>),
    Integers(quantized::Filters),
}

/// Packs one tensor for all the steps that read it, which share a copy where they can.
pub(crate) struct Packer<'a> {
    weights: Tensor,
    machine: &'a Machine,
    store: &'a WeightStore,
    /// Whether sums with trained weights take subnormal numbers for zero.
    flushes: bool,
    /// Each copy, after the operator that it was made for, its bias and whether it is in bf16.
    made: Vec<(Op, Purpose, Packed)>,
}

impl<'a> Packer<'a> {
    pub fn new(weights: Tensor, machine: &'a Machine, store: &'a WeightStore, flushes: bool) -> Self {
        Self { weights, machine, store, flushes, made: Vec::new() }
    }

    /// `operands` has the data of those that are constants. `shrinkage` is how many times fewer pixels than the model's input
    /// the step makes.
    pub fn prepare(&mut self, step: &Step, op: &Op, operands: &[Option<Tensor>], shrinkage: usize) -> Result<Prepared> {
        // No layout depends on the padding.
        let mut unpadded = op.clone();
        unpadded.sizes_mut().into_iter().for_each(|size| *size = scull_ir::Dim::ZERO);
        if let Op::QuantizedProduct(product) = op {
            let earlier = self.made.iter().find_map(|made| match made {
                (Op::QuantizedProduct(other), _, Packed::Integers(filters)) => {
                    let groups = [product, other].map(|product| product.conv.as_ref().map(|conv| conv.groups));
                    (groups[0] == groups[1] && other.zeros == product.zeros).then_some(filters)
                }
                _ => None,
            });
            let (kernels, weights) = (self.machine.integers, (&self.weights, earlier));
            let (filters, form) = quantized::Filters::new(step, product, weights, operands, kernels, self.store)?;
            self.made
                .extend(earlier.is_none().then(|| (unpadded, Default::default(), Packed::Integers(filters.clone()))));
            return Ok(Prepared { form: form.into(), packed: Some(Packed::Integers(filters)) });
        }
        let is_trained = matches!(op, Op::BlockMatMul(_)) || are_trained(op, &self.weights);
        let mut form = Form::new(step, operands, if is_trained { self.fusing(step, op) } else { Fusing::Nothing });
        form.flushes = self.flushes && is_trained;
        let holds_bias = matches!(op, Op::ConvTranspose(_)) || matches!(op, Op::Conv(conv) if self.is_depthwise(conv));
        let bias = if holds_bias { form.bias.clone() } else { Vec::new() };
        let rounds = step.may_round && self.machine.matrix_unit.is_some();
        let known = self.made.iter().position(|(op, held, _)| *op == unpadded && held.0 == bias && held.1 == rounds);
        if known.is_none() {
            let packed = self.pack(step, op, &bias, is_trained.then_some(shrinkage))?;
            self.made.push((unpadded, (bias, rounds), packed));
        }
        Ok(Prepared { form: form.into(), packed: Some(self.made[known.unwrap_or(self.made.len() - 1)].2.clone()) })
    }

    fn is_depthwise(&self, conv: &Conv) -> bool {
        matches!(*self.weights.shape(), [filters, .., 1] if filters == conv.groups)
    }

    fn is_channelwise(&self, conv: &Conv) -> bool {
        self.is_depthwise(conv) && depthwise::kernel(self.machine.kernels, conv, self.weights.shape()).is_none()
    }

    fn fusing(&self, step: &Step, op: &Op) -> Fusing {
        match op {
            Op::ConvTranspose(_) => Fusing::BiasAndActivation,
            Op::Conv(conv) if self.is_channelwise(conv) => Fusing::Bias,
            _ => Tiling::of(self.machine, step, &self.weights)
                .map_or(Fusing::Everything, |tiling| Fusing::OnTiles(tiling.width())),
        }
    }

    /// Trained weights as digits, if they suit those and no other method should be quicker.
    fn in_digits(&self, step: &Step, op: &Op, shrinkage: usize) -> Result<Option<digits::Filters>> {
        let (shape, is_conv) = (self.weights.shape(), matches!(op, Op::Conv(Conv { groups: 1, .. })));
        let Some(unit) = self.machine.digits.filter(|_| is_conv || *op == Op::MatMul) else { return Ok(None) };
        let rival = match op {
            Op::Conv(conv) if winograd::pays(conv, shape, &step.output, shrinkage) => {
                winograd::relative_cost(shape, shrinkage)
            }
            // The unit slows the core's clock, and on a shared host it may give under half its rate.
            _ => 0.75,
        };
        let columns = shape[usize::from(!is_conv)];
        if digits::relative_cost(unit, self.weights.len() / columns, columns) > rival {
            return Ok(None);
        }
        digits::Filters::new((&self.weights, is_conv), unit, self.machine.kernels, self.store)
    }

    /// `shrinkage` is given if the weights are trained. Only then may a method save multiplications, and round more.
    fn pack(&self, step: &Step, op: &Op, bias: &[f32], shrinkage: Option<usize>) -> Result<Packed> {
        let (weights, kernels, store) = (&self.weights, self.machine.kernels, self.store);
        if let Some(tiling) = Tiling::of(self.machine, step, weights) {
            return Ok(Packed::Tiled(tiled::Filters::new(tiling, weights, store)?.into()));
        }
        if let Some(shrinkage) = shrinkage
            && let Some(filters) = self.in_digits(step, op, shrinkage)?
        {
            return Ok(Packed::Digits(filters.into()));
        }
        let conv = match op {
            Op::Conv(conv) if self.is_channelwise(conv) => {
                return Ok(Packed::Channelwise(sample::Filters::new(weights, bias, store)?.into()));
            }
            Op::Conv(conv) if self.is_depthwise(conv) => {
                return Ok(Packed::Depthwise(depthwise::Filters::new(weights, bias, kernels, store)?.into()));
            }
            Op::Conv(conv) => conv,
            Op::Recurrent(settings) => {
                return Ok(Packed::Recurrent(recurrent::Filters::new(settings.cell, weights, kernels, store)?.into()));
            }
            Op::BlockMatMul(form) => {
                return Ok(Packed::Blocks(blocks::Filters::new(*form, weights, kernels, store)?.into()));
            }
            Op::ConvTranspose(conv) => {
                return Ok(Packed::Transposed(transposed::Filters::new(conv, weights, bias, kernels, store)?.into()));
            }
            _ => return Ok(Packed::Dense(conv::Filters::of_matrix(weights, kernels, store)?.into())),
        };
        let direct = conv::Filters::of_conv(weights, conv.groups, kernels, store)?;
        let Some(shrinkage) = shrinkage else { return Ok(Packed::Dense(direct.into())) };
        if winograd::pays(conv, weights.shape(), &step.output, shrinkage)
            && let Some(gains) = guard::channel_gains(weights)?
        {
            return Ok(match winograd::defers(weights.shape(), shrinkage) {
                true => Packed::Deferred(winograd::Deferred::new(direct, gains).into()),
                false => Packed::Winograd(winograd::Filters::new(weights, direct.into(), gains, store)?.into()),
            });
        }
        match strassen::kernels_for(kernels, conv, weights, &step.output, shrinkage) {
            Some(kernels) if guard::channel_gains(weights)?.is_some() => {
                Ok(Packed::Strassen(strassen::Filters::new(weights, direct, kernels, store)?.into()))
            }
            _ => Ok(Packed::Dense(direct.into())),
        }
    }
}
