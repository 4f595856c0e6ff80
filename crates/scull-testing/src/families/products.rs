//! Matrix products and attention.

use scull_ir::{Binary, Blocks, DType, Op, ValueId};

use super::Recipe;
use crate::builder::{Builder, Fill, Size, fixed};

pub(super) const MATMUL: &[Recipe] = &[
    ("linear", 8, linear),
    ("few_rows", 3, few_rows),
    ("long", 2, long),
    ("large", 1, large),
    ("transposed", 4, transposed),
    ("batched", 6, batched),
    ("keys", 6, keys),
    ("constant_batches", 2, constant_batches),
    ("constant_left", 1, constant_left),
    ("sliced", 2, sliced),
    ("permuted", 3, permuted),
    ("integers", 1, integers),
    ("block_weights", 8, block_weights),
];

pub(super) const ATTENTION: &[Recipe] = &[
    ("heads", 7, heads),
    ("long", 2, long_attention),
    ("cross", 3, cross),
    ("masked", 6, masked),
    ("causal", 3, causal),
    ("masked_rows", 4, masked_rows),
    ("packed", 6, packed),
];

fn linear(b: &Builder) {
    let (depth, width) = b.in_turn(&[(64, 64), (120, 360), (1, 9), (7, 1), (33, 47), (256, 16), (15, 130), (96, 200)]);
    let y = b.linear(b.sequence(70, depth), width);
    b.output(if b.chance(0.5) { b.activated(y) } else { y });
}

fn few_rows(b: &Builder) {
    let (depth, width) = b.in_turn(&[(512, 1000), (200, 2), (77, 333)]);
    b.output(b.linear(b.input(&[[1, 5, 2], fixed(depth)]), width));
}

fn long(b: &Builder) {
    b.output(b.linear(b.input(&[b.varying(1, 40), fixed(b.in_turn(&[4096, 2311]))]), b.in_turn(&[48, 35])));
}

fn large(b: &Builder) {
    b.output(b.linear(b.input(&[b.varying(100, 400), fixed(136)]), 264));
}

/// Both sides are inputs with symbolic sizes, stored either way round.
fn transposed(b: &Builder) {
    let (rows, depth, columns) = (b.varying(1, 80), b.varying(1, 90), b.varying(1, 80));
    let side = |rows, columns, flipped: bool| {
        if flipped { b.transpose(b.input(&[columns, rows]), &[1, 0]) } else { b.input(&[rows, columns]) }
    };
    b.output(b.matmul(side(rows, depth, b.variant & 1 != 0), side(depth, columns, b.variant & 2 != 0)));
}

pub(super) fn batched(b: &Builder) {
    let (rows, depth, columns) = (b.varying(1, 40), fixed(b.pick(&[8, 15, 64])), b.varying(1, 40));
    let (n, h, one) = (b.batch, fixed(3), fixed(1));
    let leading: [[&[Size]; 2]; 6] = [
        [&[n, h], &[n, h]],
        [&[n], &[n]],
        [&[n, h], &[one, h]],
        [&[n, one], &[one, h]],
        [&[one, one], &[n, h]],
        [&[n, h], &[]],
    ];
    let [left, right] = b.in_turn(&leading);
    b.output(b.matmul(b.input(&[left, &[rows, depth]].concat()), b.input(&[right, &[depth, columns]].concat())));
}

/// Queries by transposed keys, as in an attention whose weights are an output. A decoder has few queries.
fn keys(b: &Builder) {
    let (queries, keys) = (b.varying(1, b.in_turn(&[3, 60])), b.varying(1, 230));
    let (depth, heads) = (b.in_turn(&[fixed(64), fixed(15), b.varying(1, 20)]), fixed(3));
    let stored = match b.variant / 2 {
        0 => b.transpose(b.input(&[b.batch, heads, keys, depth]), &[0, 1, 3, 2]),
        1 => b.transpose(b.input(&[b.batch, keys, heads, depth]), &[0, 2, 3, 1]),
        _ => b.transpose(b.input(&[b.batch, fixed(1), keys, depth]), &[0, 1, 3, 2]),
    };
    // Scaled as attention scales them, which keeps the scores near 1.
    let scaled = b.typed_input(b.float, &[b.batch, heads, queries, depth], Fill::Uniform(-0.2, 0.2));
    let scores = b.matmul(scaled, stored);
    let sum = b.binary(Binary::Add, scores, b.input(&[b.batch, heads, queries, keys]));
    b.output(if b.chance(0.5) { b.activated(sum) } else { sum });
}

fn constant_batches(b: &Builder) {
    let x = b.input(&[b.batch, fixed(3), b.varying(1, 30), fixed(20)]);
    b.output(b.shifted(b.matmul(x, b.weights(&[1, b.in_turn(&[3, 1]), 20, 18], 20)), 3));
}

fn constant_left(b: &Builder) {
    let x = b.input(&[b.batch, fixed(24), b.varying(1, 50)]);
    b.output(b.shifted(b.matmul(b.weights(&[1, 19, 24], 24), x), 1));
}

/// The left side's rows are neither dense nor aligned, and the weights are stored transposed.
fn sliced(b: &Builder) {
    let (start, depth) = b.in_turn(&[(3, 29), (16, 32)]);
    let x = b.part(b.sequence(40, 64), 2, start, depth);
    b.output(b.matmul(x, b.transpose(b.weights(&[24, depth], depth), &[1, 0])));
}

/// All sizes are equal, so a transpose absorbed without a look at its order still gives the right shape.
fn permuted(b: &Builder) {
    let size = b.varying(2, 12);
    let side = |axes: &[usize]| b.transpose(b.input(&[size; 3]), axes);
    let product = b.matmul(side(&b.in_turn(&[[0, 1, 2], [1, 0, 2], [2, 1, 0]])), side(&b.permutation(3)));
    b.output(b.transpose(product, &b.permutation(3)));
}

fn integers(b: &Builder) {
    let x = b.typed_input(DType::I32, &[b.varying(1, 9), fixed(13)], Fill::Whole(-30000, 30000));
    b.output(b.matmul(x, b.typed_constant(DType::I32, &[13, 5], Fill::Whole(-999, 999))));
}

fn block_weights(b: &Builder) {
    let (bits, size, depth, columns) =
        b.in_turn(&[(4, 32, 96, 100), (8, 16, 48, 7), (2, 64, 80, 49), (4, 128, 2400, 26), (4, 16, 16, 1)]);
    let blocks = Blocks { bits, size, depth, has_zeros: b.variant % 2 == 1 };
    let numbers = |count: usize, fill| b.tensor(DType::F32, &[count], fill).as_slice::<f32>().unwrap().to_vec();
    let mut scales = numbers(columns * blocks.count(), Fill::UNIT);
    scales.iter_mut().for_each(|scale| *scale *= 2.0 / blocks.middle() / (depth as f32).sqrt());
    let zeros = numbers(if blocks.has_zeros { scales.len() } else { 0 }, Fill::Whole(0, (1 << bits) - 1));
    let levels = b.tensor(DType::U8, &[columns * blocks.level_bytes()], Fill::Whole(0, 255));
    let x = b.part(b.input(&[[1, b.between(2..=4), b.between(5..=250)], fixed(depth + 8)]), 1, b.pick(&[0, 1]), depth);
    let y = b.node(Op::BlockMatMul(blocks), &[x, b.given(blocks.join(levels.bytes(), &scales, &zeros).unwrap())]);
    b.output(if b.variant < 2 { y } else { b.activated(b.shifted(y, 1)) });
}

fn operands(b: &Builder, queries: Size, keys: Size, heads: usize, size: usize) -> [ValueId; 3] {
    [queries, keys, keys].map(|tokens| b.input(&[b.batch, tokens, fixed(heads), fixed(size)]))
}

/// The operator itself, or its spelling.
fn attend(b: &Builder, operands: [ValueId; 3], mask: Option<ValueId>, guard: bool) -> ValueId {
    if b.chance(0.5) { b.attention(operands, mask, false, guard) } else { b.spelled_attention(operands, mask, guard) }
}

fn heads(b: &Builder) {
    let (heads, size) = b.in_turn(&[(8, 15), (4, 32), (2, 64), (3, 7), (1, 128), (2, 41), (1, 1)]);
    let tokens = b.varying(1, 75);
    b.output(attend(b, operands(b, tokens, tokens, heads, size), None, false));
}

/// Several tiles of keys, with scores sharp enough that the running maximum matters.
fn long_attention(b: &Builder) {
    let [q, k, v] = operands(b, b.varying(40, 150), b.varying(130, 330), 1, b.in_turn(&[64, 15]));
    b.output(attend(b, [b.with(Binary::Mul, q, 3.0), k, v], None, false));
}

fn cross(b: &Builder) {
    let (queries, size, value_size) = b.in_turn(&[(b.varying(1, 40), 32, 16), (fixed(1), 64, 64), (fixed(5), 12, 35)]);
    let keys = b.varying(1, 90);
    let input = |tokens, size| b.input(&[b.batch, tokens, fixed(2), fixed(size)]);
    b.output(attend(b, [input(queries, size), input(keys, size), input(keys, value_size)], None, false));
}

pub(super) fn masked(b: &Builder) {
    let (queries, keys, heads, one) = (b.varying(1, 50), b.varying(2, 80), fixed(2), fixed(1));
    let operands = operands(b, queries, keys, 2, b.pick(&[15, 32, 64]));
    // Only the last keys are visible, so whole tiles of a row are minus infinity.
    let late = Fill::Pattern(|offset, keys| if offset % keys + 4 < keys { f64::NEG_INFINITY } else { 0.0 });
    let (sizes, fill) = b.in_turn(&[
        ([b.batch, heads, queries, keys], Fill::UNIT),
        ([b.batch, one, one, keys], late),
        ([one, one, queries, keys], late),
        ([one, heads, queries, keys], Fill::UNIT),
        ([b.batch, one, queries, one], Fill::UNIT),
        ([one, one, one, keys], Fill::UNIT),
    ]);
    b.output(attend(b, operands, Some(b.typed_input(b.float, &sizes, fill)), false));
}

fn causal(b: &Builder) {
    let queries = b.varying(1, 140);
    let keys = b.in_turn(&[queries, queries, b.varying(20, 100)]);
    let operands = operands(b, queries, keys, 2, b.in_turn(&[64, 15, 32]));
    let mask = (b.variant == 1).then(|| b.padding_mask(operands[1]));
    b.output(b.attention(operands, mask, true, false));
}

/// Every third query sees no key at all.
fn masked_rows(b: &Builder) {
    let (tokens, guard) = (b.varying(2, 70), b.variant < 2);
    let fill = Fill::Pattern(|offset, keys| if offset / keys % 3 == 1 { f64::NEG_INFINITY } else { 0.0 });
    let mask = Some(b.typed_input(b.float, &[b.batch, fixed(1), tokens, tokens], fill));
    let operands = operands(b, tokens, tokens, 2, b.pick(&[15, 32]));
    b.output(match b.variant % 2 {
        0 => b.attention(operands, mask, false, guard),
        _ => b.spelled_attention(operands, mask, guard),
    });
}

fn packed(b: &Builder) {
    let (heads, size) = b.in_turn(&[(8, 15), (2, 32), (2, 64)]);
    let x = b.sequence(60, 40);
    let mask = b.chance(0.5).then(|| b.padding_mask(x));
    b.output(b.merged(attend(b, b.projections(x, heads, size), mask, false), 2, 4));
}
