//! Before and after, on printed graphs. Scales are powers of two, so that no rounding can go the other way.

use scull_ir::{Binary, DType, Dim, Graph, Op, Pool, PoolKind, Result, Tensor, Unary, ValueId};

use super::form_integer_products;
use crate::passes::optimise;
use crate::passes::testing::Sketch;

fn with_integers(graph: Graph) -> Result<Graph> {
    optimise(form_integer_products(graph, crate::backend::Integers::All)?)
}

fn filled(s: &Sketch, dtype: DType, rank: usize, value: f64) -> ValueId {
    s.tensor(Tensor::from_f64(dtype, &vec![1; rank], &[value]).unwrap())
}

fn rounded(s: &Sketch, x: ValueId, scale: f32, zero: f64) -> ValueId {
    let (scale, zero) = (s.scalar(4, scale), filled(s, DType::U8, 4, zero));
    s.op(Op::Dequantize, &[s.op(Op::Quantize, &[x, scale, zero]), scale, zero])
}

fn weights(s: &Sketch, shape: &[usize], scale: ValueId) -> ValueId {
    let values: Vec<i8> = (0..shape.iter().product()).map(|index: usize| (index * 37) as i8).collect();
    let zero = filled(s, DType::I8, shape.len(), 0.0);
    s.op(Op::Dequantize, &[s.tensor(Tensor::from_slice(shape, &values).unwrap()), scale, zero])
}

fn conv(s: &Sketch, x: ValueId) -> ValueId {
    s.op(Op::Conv(Sketch::window(0, 1)), &[x, weights(s, &[4, 1, 1, 4], s.scalar(4, 1.0 / 128.0))])
}

fn residual_block(s: &Sketch) -> ValueId {
    let x = rounded(s, s.input("x", &[2, 2, 4]), 1.0 / 64.0, 100.0);
    let shortcut = rounded(s, conv(s, x), 1.0 / 32.0, 121.0);
    let main = rounded(s, conv(s, rounded(s, s.unary(Unary::Relu, conv(s, x)), 1.0 / 64.0, 0.0)), 1.0 / 16.0, 7.0);
    let scull_ir::Conv { strides, dilations, pads, .. } = Sketch::window(0, 1);
    let (kernel, output) = (vec![2, 2], vec![Dim::ONE; 2]);
    let pool = Pool { kind: PoolKind::Max, kernel, strides, dilations, pads, count_padding: false, output };
    let sum = rounded(s, s.add(main, shortcut), 1.0 / 32.0, 0.0);
    rounded(s, s.op(Op::Pool(pool), &[sum]), 1.0 / 32.0, 0.0)
}

#[test]
fn a_residual_block_stays_in_8_bits() {
    let s = Sketch::default();
    let printed = [
        "%0: u8[n, 2, 2, 4] = Quantize(x, 0.015625, 100)",
        "%1: u8[n, 2, 2, 4] = QuantizedProduct(%0, const[4, 1, 1, 4], 0.015625, 100)",
        "%2: u8[n, 2, 2, 4] = QuantizedProduct(%0, const[4, 1, 1, 4], 0.015625, 100) + Relu()",
        "%3: u8[n, 2, 2, 4] = QuantizedProduct(%2, const[4, 1, 1, 4], 0.015625, 0) + Add.Mul.Mul.Clip.Round.Mul.Add(%1)",
        "%4: u8[n, 1, 1, 4] = Pool[Max](%3)",
        "%5: f32[n, 1, 1, 4] = Map() + Mul(%4)",
        "return %5",
    ];
    s.expect(with_integers, &[residual_block(&s)], &printed);
}

#[test]
fn a_depthwise_block_and_its_activation_stay_in_8_bits() {
    let s = Sketch::default();
    let x = rounded(&s, s.input("x", &[2, 2, 4]), 1.0 / 64.0, 100.0);
    let filters = weights(&s, &[4, 1, 1, 1], s.scalar(4, 1.0 / 128.0));
    let y = s.op(Op::Conv(scull_ir::Conv { groups: 4, ..Sketch::window(0, 1) }), &[x, filters]);
    let y = rounded(&s, y, 1.0 / 32.0, 121.0);
    let gate = rounded(&s, s.unary(Unary::HardSigmoid { slope: 0.25, offset: 0.5 }, y), 1.0 / 256.0, 0.0);
    let printed = [
        "%0: u8[n, 2, 2, 4] = Quantize(x, 0.015625, 100)",
        "%1: u8[n, 2, 2, 4] = QuantizedProduct(%0, const[4, 1, 1, 1], 0.015625, 100)",
        "%2: u8[n, 2, 2, 4] = Lookup(const[256], %1)",
        "%3: f32[n, 2, 2, 4] = QuantizedProduct(%2, const[4, 1, 1, 4], 0.03125, 12)",
        "return %3",
    ];
    s.expect(with_integers, &[conv(&s, rounded(&s, s.mul(y, gate), 1.0 / 32.0, 12.0))], &printed);
}

#[test]
fn without_integer_products_only_floats_remain() {
    let s = Sketch::default();
    let y = rounded(&s, conv(&s, rounded(&s, s.input("x", &[2, 2, 4]), 1.0 / 64.0, 100.0)), 1.0 / 32.0, 121.0);
    let printed = [
        "%0: f32[n, 2, 2, 4] = Map() + Mul.Clip.Round.Mul(x)",
        "%1: f32[n, 2, 2, 4] = Conv(%0, const[4, 1, 1, 4]) + Mul.Clip.Round.Mul()",
        "return %1",
    ];
    s.expect(optimise, &[y], &printed);
}

#[test]
fn scales_after_exact_sums_move_to_the_operands() {
    let s = Sketch::default();
    let x = s.input("x", &[4]);
    let (scale, zero, one) =
        (s.mean(s.unary(Unary::Abs, x), 0, 2), filled(&s, DType::U8, 2, 9.0), filled(&s, DType::F64, 2, 1.0));
    let levels = s.op(Op::Dequantize, &[s.op(Op::Quantize, &[x, scale, zero]), one, zero]);
    let sums = s.op(Op::Cast(DType::I32), &[s.op(Op::MatMul, &[levels, weights(&s, &[4, 3], one)])]);
    let scales = s.binary(Binary::Mul, scale, s.with(Binary::Mul, s.constant(&[3]), 0.01));
    let y = s.mul(scales, s.op(Op::Cast(DType::F32), &[sums]));
    let start = ["%0: f32[n, 4] = Map() + Abs(x)", "%1: f32[1, 1] = Reduce[Mean](%0)"];
    let integers = ["%2: u8[n, 4] = Quantize(x, %1, 9)", "%3: f32[n, 3] = QuantizedProduct(%2, const[3, 4], %1, 9)"];
    s.expect(with_integers, &[y], &[&start[..], &integers, &["return %3"]].concat());
    let floats =
        ["%2: f32[n, 4] = Map() + Div.Equal.Select.Clip.Round.Mul(x, %1)", "%3: f32[n, 3] = MatMul(%2, const[4, 3])"];
    s.expect(optimise, &[y], &[&start[..], &floats, &["return %3"]].concat());
}

#[test]
fn layers_that_share_levels_share_their_copy() {
    for integers in [crate::backend::Integers::All, crate::backend::Integers::Static] {
        let s = Sketch::default();
        let levels: Vec<u8> = (0..300 * 300).map(|index: usize| (index * 37) as u8).collect();
        let levels = s.tensor(Tensor::from_slice(&[300, 300], &levels).unwrap());
        let y = (0..3).fold(s.input("x", &[1, 1, 300]), |x, _| {
            let weights = s.op(Op::Dequantize, &[levels, s.scalar(2, 1.0 / 1024.0), filled(&s, DType::U8, 2, 128.0)]);
            s.op(Op::MatMul, &[rounded(&s, x, 0.25, 128.0), weights])
        });
        let graph =
            form_integer_products(crate::passes::simplify::simplify(s.finish(&[y])).unwrap(), integers).unwrap();
        let products = graph.nodes().iter().filter(|node| matches!(node.op, Op::QuantizedProduct(_)));
        let weights: Vec<ValueId> = products.map(|node| node.inputs[1]).collect();
        assert_eq!(weights, [weights[0]; 3]);
    }
}
