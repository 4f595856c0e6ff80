//! Gives each f32 value its storage type.
//!
//! A narrow type is for what a network's layers hand each other, where its rounding drowns among the others. The rest stays
//! f32: what is computed beside the layers, such as positions and masks, and what is made of their results, such as boxes.

use std::collections::HashMap;

use scull_ir::{Binary, DType, Graph, Node, NormKind, Op, Term, Unary, ValueId};

use crate::backend::Offer;
use crate::schedule::is_free;
use crate::weights::are_trained;

/// With fewer columns a tensor may be coordinates, even if a layer reads it.
const LEAST_FEATURES: i64 = 16;
/// A product is plain arithmetic if it has this few weights that are not trained, or sums this few computed terms.
const FEW_WEIGHTS: usize = 1024;
const FEW_TERMS: i64 = 4;

/// How much a value's digits matter.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
enum Need {
    #[default]
    None,
    /// The caller gets it, after arithmetic at most.
    Output,
    /// It leads to an index, an order, a comparison or a function whose range a narrow type lacks.
    Decisive,
    /// It is rounded to a size, which the slightest error could change. All that it depends on is computed in f32.
    Exact,
}

#[derive(Clone, Copy, Debug, Default)]
struct Demand {
    need: Need,
    /// It becomes a size by arithmetic, and not by a selection, whose near ties no precision could settle.
    is_size: bool,
    feeds_layer: bool,
}

/// The types of one graph's values.
#[derive(Debug)]
pub(crate) struct Storage {
    pub offer: Offer,
    /// By value.
    demands: Vec<Demand>,
    is_narrow: Vec<bool>,
    /// By value: whether a layer computes it.
    is_layer: Vec<bool>,
    /// By node.
    bodies: HashMap<usize, Vec<Storage>>,
}

impl Demand {
    fn at_least(self, need: Need) -> Self {
        Self { need: self.need.max(need), is_size: self.is_size, feeds_layer: false }
    }

    /// What passes through a step that the trail ends at.
    fn stopped(self) -> Self {
        Self { need: if self.need == Need::Exact { Need::Exact } else { Need::None }, ..Self::default() }
    }

    fn rounded(self) -> Self {
        self.at_least(if self.is_size { Need::Exact } else { Need::Decisive })
    }

    fn join(&mut self, other: Self) {
        self.need = self.need.max(other.need);
        self.is_size |= other.is_size;
        self.feeds_layer |= other.feeds_layer;
    }

    fn before_unary(self, function: Unary) -> Self {
        match function {
            Unary::Floor | Unary::Ceil | Unary::Round => self.rounded(),
            Unary::Sign | Unary::IsNan => self.stopped().at_least(Need::Decisive),
            Unary::Log | Unary::Sqrt | Unary::Reciprocal | Unary::Sin | Unary::Cos => self.at_least(Need::Decisive),
            _ => self.at_least(Need::None),
        }
    }

    fn before_binary(self, function: Binary, argument: usize) -> Self {
        match (function, argument) {
            (Binary::Equal | Binary::Less | Binary::LessOrEqual, _) => self.stopped().at_least(Need::Decisive),
            (Binary::Rem, _) | (Binary::Div, 1) => self.at_least(Need::Decisive),
            _ => self.at_least(Need::None),
        }
    }

    /// Of one input, given that of the operator's own result.
    fn before(self, graph: &Graph, node: &Node, input: usize) -> Self {
        let (passed, decisive) = (self.at_least(Need::None), self.stopped().at_least(Need::Decisive));
        match &node.op {
            op if is_free(op) => self,
            Op::Unary(function) => self.before_unary(*function),
            Op::Binary(function) => self.before_binary(*function, input),
            Op::Cast(dtype) if !dtype.is_float() && graph[node.inputs[0]].dtype.is_float() => match dtype {
                DType::Bool => decisive,
                _ => self.rounded(),
            },
            Op::ReadSizes(_) => Self { is_size: true, ..decisive },
            Op::ArgReduce { .. } | Op::ArgSort { .. } | Op::Nms(_) | Op::Viterbi => decisive,
            Op::NonZero { .. } | Op::Factor(_) | Op::BitCast(_) | Op::SoftmaxPeak => decisive,
            Op::RegionPool(_) | Op::CropResize(_) if input == 1 => decisive,
            Op::Gather { .. } | Op::GatherElements { .. } | Op::Scatter(_) if input == 1 => self.stopped(),
            // Networks that use it let their residual stream grow past the range of f16.
            Op::Norm { kind: NormKind::Rms, .. } => decisive,
            Op::Norm { .. } | Op::RegionPool(_) => self.stopped(),
            // These gain little from a wider input, and read a large one.
            Op::Softmax | Op::Reduce { .. } | Op::Pool(_) | Op::AdaptivePool { .. } | Op::Resize(_)
                if self.need == Need::Output =>
            {
                Self { need: Need::None, ..passed }
            }
            _ => passed,
        }
    }
}

impl Storage {
    pub fn assign(graph: &Graph, offer: Offer) -> Self {
        Self::assign_within(graph, offer, None)
    }

    /// `outer` is the demand on the results of the branch or loop that the graph is a body of.
    fn assign_within(graph: &Graph, offer: Offer, outer: Option<Demand>) -> Self {
        let count = graph.value_count();
        let (mut is_layer, mut is_learned) = (vec![false; count], vec![false; count]);
        graph.inputs.iter().for_each(|port| is_learned[port.value.index()] = outer.is_some());
        let is_broad =
            |value: ValueId| graph[value].shape.last().is_some_and(|n| n.fixed().is_none_or(|n| n >= LEAST_FEATURES));
        for node in graph.nodes() {
            let layer = is_a_layer(graph, node);
            let is_table = matches!(node.op, Op::Gather { .. }) && graph[node.inputs[0]].constant.is_some();
            let learned = layer
                || (is_table && graph.rank(node.inputs[0]) > 1 && is_broad(node.inputs[0]))
                || node.reads().any(|value| is_learned[value.index()] && graph[value].dtype.is_float());
            node.outputs
                .iter()
                .for_each(|value| (is_layer[value.index()], is_learned[value.index()]) = (layer, learned));
        }

        let (demands, is_narrow, bodies) = (vec![Demand::default(); count], vec![false; count], HashMap::new());
        let mut storage = Self { offer, demands, is_narrow, is_layer, bodies };
        let of_results = outer.unwrap_or_default().at_least(Need::Output);
        graph.outputs.iter().for_each(|port| storage.demands[port.value.index()].join(of_results));
        let settle = |storage: &mut Self, value: ValueId, op: Option<&Op>| {
            let (demand, is_learned) = (&mut storage.demands[value.index()], is_learned[value.index()]);
            let is_feature = demand.feeds_layer && is_learned && is_broad(value);
            // Attention and cells write the type that they read.
            if is_feature || matches!(op, Some(Op::Attention(_) | Op::Recurrent(_))) {
                *demand = Demand { feeds_layer: demand.feeds_layer, is_size: demand.is_size, ..demand.stopped() };
            }
            let is_narrow = demand.need == Need::None && (is_learned || demand.feeds_layer);
            storage.is_narrow[value.index()] = is_narrow;
            // The parts of a narrow concat are written straight into it.
            Demand {
                feeds_layer: demand.feeds_layer || (is_narrow && matches!(op, Some(Op::Concat { .. }))),
                ..*demand
            }
        };
        for (index, node) in graph.nodes().iter().enumerate().rev() {
            let mut demand = Demand::default();
            node.outputs.iter().for_each(|&value| demand.join(settle(&mut storage, value, Some(&node.op))));
            let own = storage.trace_epilogue(node, demand);
            if node.op.bodies().is_empty() {
                storage.trace_inputs(graph, node, own);
            } else {
                storage.trace_bodies(index, node, own);
            }
        }
        graph.inputs.iter().for_each(|port| _ = settle(&mut storage, port.value, None));
        storage
    }

    /// Gives the demand on the operator's own result.
    fn trace_epilogue(&mut self, node: &Node, last: Demand) -> Demand {
        let terms = &node.epilogue.terms;
        let mut demands = vec![Demand::default(); terms.len()];
        let Some(end) = demands.last_mut() else { return last };
        *end = last.at_least(Need::None);
        for (index, term) in terms.iter().enumerate().rev() {
            let demand = demands[index];
            match *term {
                Term::Result | Term::Scalar(_) => {}
                Term::Operand(operand) => self.demands[node.operands[operand].index()].join(demand),
                Term::Unary(function, x) => demands[x].join(demand.before_unary(function)),
                Term::Binary(function, a, b) => {
                    demands[a].join(demand.before_binary(function, 0));
                    demands[b].join(demand.before_binary(function, 1));
                }
                Term::Select(condition, a, b) => {
                    demands[condition].join(demand.stopped());
                    [a, b].into_iter().for_each(|side| demands[side].join(demand));
                }
            }
        }
        // Where the epilogue itself rounds to a size, that decides how the operator computes.
        self.demands[node.outputs[0].index()].join(demands[0].stopped());
        self.is_narrow[node.outputs[0].index()] &= demands[0].need != Need::Exact;
        demands[0]
    }

    fn trace_inputs(&mut self, graph: &Graph, node: &Node, own: Demand) {
        let is_layer = node.outputs.first().is_some_and(|value| self.is_layer[value.index()]);
        for (index, value) in node.inputs.iter().enumerate() {
            let of_layer = Demand { feeds_layer: own.need != Need::Exact, ..own.stopped() };
            let demand = if is_layer { of_layer } else { own.before(graph, node, index) };
            // With eight bits, the noise of a whole network moves a box by a pixel.
            let places_boxes = self.offer.is_coarse && matches!(node.op, Op::Nms(_)) && index == 0;
            self.demands[value.index()].join(if places_boxes { demand.at_least(Need::Exact) } else { demand });
        }
    }

    fn trace_bodies(&mut self, index: usize, node: &Node, results: Demand) {
        self.demands[node.inputs[0].index()].join(results.stopped());
        for body in node.op.bodies() {
            let inner = Self::assign_within(&body.0, self.offer, Some(results));
            for (port, argument) in body.0.inputs.iter().zip(&node.inputs[1..]) {
                self.demands[argument.index()].join(inner.demands[port.value.index()]);
            }
            self.bodies.entry(index).or_default().push(inner);
        }
    }

    pub fn of_bodies(&self, node: usize) -> &[Self] {
        self.bodies.get(&node).map_or(&[], Vec::as_slice)
    }

    pub fn may_narrow(&self, value: ValueId) -> bool {
        self.offer.narrows_everything || self.is_narrow[value.index()]
    }

    /// The type in which a value lies in the arena.
    pub fn of(&self, graph: &Graph, value: ValueId) -> DType {
        let is_narrow = self.may_narrow(value);
        let has_indices = graph.producer(value).is_some_and(|node| node.op == Op::SoftmaxPeak);
        if graph[value].dtype == DType::F32 && is_narrow && !has_indices {
            self.offer.narrow
        } else {
            graph[value].dtype
        }
    }

    /// Whether a product may round its f32 operands, as to TF32 or bf16.
    pub fn may_round(&self, node: &Node) -> bool {
        let result = node.outputs[0].index();
        self.offer.narrows_everything || (self.is_layer[result] && self.demands[result].need != Need::Exact)
    }

    /// The type in which a step must find one of its inputs. `None` if any will do.
    pub fn read_by(&self, graph: &Graph, node: &Node, input: usize) -> Option<DType> {
        let (dtype, result) = (graph[node.inputs[input]].dtype, node.outputs[0]);
        Some(match &node.op {
            _ if dtype != DType::F32 => dtype,
            Op::RegionPool(_) | Op::CropResize(_) if input == 1 => dtype,
            Op::SoftmaxPeak | Op::QuantizedProduct(_) => dtype,
            Op::Quantize | Op::EncodeF8 { .. } => return (input > 0).then_some(dtype),
            _ if self.may_round(node) => self.offer.narrow,
            Op::Pool(_) | Op::AdaptivePool { .. } | Op::Resize(_) | Op::RegionPool(_) => return None,
            Op::Norm { .. } | Op::Softmax | Op::Reduce { .. } => return None,
            _ if graph[result].dtype == DType::F32 => self.of(graph, result),
            _ => dtype,
        })
    }
}

/// Whether a node is one of the products that a narrow type speeds up.
fn is_a_layer(graph: &Graph, node: &Node) -> bool {
    match node.op {
        Op::Attention(_) | Op::Recurrent(_) | Op::BlockMatMul(_) | Op::QuantizedProduct(_) => true,
        Op::Conv(_) | Op::ConvTranspose(_) | Op::MatMul => match &graph[node.inputs[1]].constant {
            Some(weights) => weights.len() > FEW_WEIGHTS || are_trained(&node.op, weights),
            None => {
                let terms = graph[node.inputs[0]].shape.last().and_then(|size| size.fixed());
                node.op != Op::MatMul || terms.is_none_or(|terms| terms > FEW_TERMS)
            }
        },
        _ => false,
    }
}

#[cfg(test)]
mod tests {
    use scull_ir::Tensor;

    use super::*;
    use crate::passes::testing::Sketch;

    const HALF: Offer = Offer { narrow: DType::F16, ..Offer::PLAIN };

    fn layer(s: &Sketch, x: ValueId, depth: usize, columns: usize) -> ValueId {
        let values: Vec<f32> = (0..depth * columns).map(|index| (index as f32).sin()).collect();
        s.op(Op::MatMul, &[x, s.tensor(Tensor::from_slice(&[depth, columns], &values).unwrap())])
    }

    fn narrow<const N: usize>(s: &Sketch, outputs: &[ValueId], values: [ValueId; N]) -> [bool; N] {
        let graph = s.finish(outputs);
        let storage = Storage::assign(&graph, HALF);
        values.map(|value| storage.of(&graph, value) == DType::F16)
    }

    #[test]
    fn boxes_and_what_is_sorted_are_wide_back_to_the_last_layer() {
        let s = Sketch::default();
        let features = layer(&s, s.input("x", &[16]), 16, 16);
        let (bins, scores) = (layer(&s, features, 16, 8), layer(&s, features, 16, 32));
        let places = s.tensor(Tensor::from_slice(&[8, 1], &[0f32, 1., 2., 3., 4., 5., 6., 7.]).unwrap());
        let shares = s.op(Op::Softmax, &[bins]);
        let distances = s.op(Op::MatMul, &[shares, places]);
        let order = s.op(Op::ArgSort { descending: true, count: 4.into() }, &[s.unary(Unary::Sigmoid, scores)]);
        let outputs = [s.with(Binary::Mul, distances, 64.0), order, features];
        let found = narrow(&s, &outputs, [features, bins, shares, distances, scores]);
        assert_eq!(found, [true, true, false, false, false]);
    }

    #[test]
    fn all_that_is_rounded_to_a_size_is_wide_but_not_what_selects_a_count() {
        for is_selection in [false, true] {
            let s = Sketch::default();
            let features = layer(&s, s.input("x", &[16]), 16, 16);
            let length = s.mean(s.unary(Unary::Exp, layer(&s, features, 16, 16)), 0, 2);
            let whole = if is_selection { s.with(Binary::Less, length, 1.0) } else { s.unary(Unary::Ceil, length) };
            let size = s.op(Op::Cast(DType::I64), &[whole]);
            let sound = layer(&s, features, 16, 16);
            let mut graph = s.finish(&[layer(&s, sound, 16, 16)]);
            let symbol = graph.dims.symbol("length");
            graph.add_node(Op::ReadSizes(vec![symbol]), &[size], Default::default(), &[]).unwrap();
            let storage = Storage::assign(&graph, HALF);
            assert_eq!([features, sound].map(|value| storage.of(&graph, value) == DType::F16), [is_selection, true]);
            assert_eq!(storage.may_round(graph.producer(features).unwrap()), is_selection);
        }
    }

    #[test]
    fn positions_and_a_stream_under_rms_norms_are_wide() {
        let s = Sketch::default();
        let norm = |x| s.op(Op::Norm { kind: NormKind::Rms, epsilon: 1e-6 }, &[x]);
        let angles = s.with(Binary::Mul, s.input("positions", &[16]), 0.37);
        let first = s.add(layer(&s, s.input("x", &[16]), 16, 16), s.unary(Unary::Sin, angles));
        let normed = norm(first);
        let second = s.add(layer(&s, normed, 16, 16), first);
        let found = narrow(&s, &[layer(&s, norm(second), 16, 16)], [angles, first, normed, second]);
        assert_eq!(found, [false, false, true, false]);
    }
}
