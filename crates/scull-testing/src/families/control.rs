//! Host steps, which cut a graph into segments.

use std::sync::Arc;

use scull_ir::{Binary, Body, DType, Dim, Op, Range, Unary, ValueId};

use super::Recipe;
use crate::builder::{Builder, Fill, fixed};

pub(super) const RECIPES: &[Recipe] = &[
    ("if", 1, branch),
    ("while", 1, repeat),
    ("non_zero", 1, non_zero),
    ("read_sizes", 1, read_sizes),
    ("collect", 1, collect),
];

const WIDTH: usize = 12;

fn body(b: &Builder, build: impl Fn(&Builder)) -> Body {
    let inner = Builder::new(b.between(0..=1 << 30) as u64, 0);
    build(&inner);
    Body(Arc::new(inner.finish(String::new()).graph))
}

fn rows(b: &Builder) -> ValueId {
    b.input(&[[3, 4, 1], fixed(WIDTH)])
}

/// The number of rows, as data.
fn row_count(b: &Builder, x: ValueId) -> ValueId {
    b.node(Op::Sizes(vec![b.shape(x)[0]]), &[])
}

fn unknown_rows(b: &Builder) -> Vec<Dim> {
    vec![b.dims(|dims| dims.symbol("rows")), WIDTH.into()]
}

/// The branches give different shapes, and a value from before them is read after them.
fn branch(b: &Builder) {
    let x = b.linear(rows(b), WIDTH);
    let branches = [
        body(b, |b| b.output(b.activated(b.linear(rows(b), WIDTH)))),
        body(b, |b| b.output(b.concat(&[rows(b); 2], 0))),
    ];
    let condition = b.with(Binary::Less, row_count(b, x), 4.0);
    let y = b.node(Op::If { branches, outputs: vec![unknown_rows(b)] }, &[condition, x]);
    b.output(b.concat(&[b.linear(y, WIDTH), x], 0));
}

/// The carried tensor grows on every trip, by rows that could be computed before the loop. One feed makes no trip at all.
fn repeat(b: &Builder) {
    let body = body(b, |b| {
        let (left, carried, invariant) = (b.typed_input(DType::I64, &[fixed(1)], Fill::Whole(0, 0)), rows(b), rows(b));
        let left = b.with(Binary::Sub, left, 1.0);
        b.output(b.binary(Binary::Less, b.scalar(DType::I64, 1.0), left));
        b.output(left);
        let same = b.transpose(b.activated(b.linear(invariant, WIDTH)), &[1, 0]);
        let same = b.transpose(b.softmax(same, 0), &[1, 0]);
        b.output(b.concat(&[b.unary(Unary::Tanh, b.linear(carried, WIDTH)), same, invariant], 0));
    });
    let x = rows(b);
    let count = row_count(b, x);
    let condition = b.binary(Binary::Less, b.scalar(DType::I64, 1.0), count);
    let op = Op::While { body, outputs: vec![vec![Dim::ONE], unknown_rows(b)], collected: 0 };
    let results = b.node_with_results(op, &[condition, count, x, b.unary(Unary::Neg, x)]);
    b.output(results[0]);
    b.output(b.linear(results[1], 5));
}

/// Collects a value that is carried too, one that is not, and an invariant.
fn collect(b: &Builder) {
    let body = body(b, |b| {
        let (left, carried, invariant) = (b.typed_input(DType::I64, &[fixed(1)], Fill::Whole(0, 0)), rows(b), rows(b));
        let (left, next) = (b.with(Binary::Sub, left, 1.0), b.unary(Unary::Tanh, b.linear(carried, WIDTH)));
        let again = b.binary(Binary::Less, b.scalar(DType::I64, 1.0), left);
        [again, left, next, next, b.softmax(next, 1), invariant].into_iter().for_each(|value| b.output(value));
    });
    let x = b.linear(rows(b), WIDTH);
    let count = row_count(b, x);
    let condition = b.binary(Binary::Less, b.scalar(DType::I64, 1.0), count);
    let stacked = || [vec![b.dims(|dims| dims.symbol("trips"))], unknown_rows(b)].concat();
    let outputs = vec![vec![Dim::ONE], unknown_rows(b), stacked(), stacked(), stacked()];
    let results = b.node_with_results(Op::While { body, outputs, collected: 3 }, &[condition, count, x, x]);
    results.iter().for_each(|&value| b.output(value));
    b.output(b.linear(results[2], 5));
}

fn non_zero(b: &Builder) {
    let x = b.input(&[b.varying(1, 30), fixed(WIDTH)]);
    let flags = b.typed_input(b.float, &[b.sizes(x)[0]], Fill::Whole(-1, 1));
    let found = b.node(Op::NonZero { count: b.dims(|dims| dims.symbol("found")) }, &[b.unary(Unary::Relu, flags)]);
    b.output(found);
    b.output(b.linear(b.node(Op::Gather { axis: 0 }, &[x, b.merged(found, 0, 2)]), 7));
}

/// The input shapes are fixed, so only the data tells one run's sizes from another's.
fn read_sizes(b: &Builder) {
    let x = b.linear(b.input(&[fixed(20), fixed(WIDTH)]), WIDTH);
    let [start, length] = ["start", "length"].map(|name| b.dims(|dims| dims.signed_symbol(name)));
    let bounds = b.typed_input(DType::I32, &[fixed(2)], Fill::Whole(0, 9));
    b.node_with_results(Op::ReadSizes(vec![start, length]), &[b.with(Binary::Add, bounds, 1.0)]);
    b.output(b.activated(b.slice(x, 0, Range { start, step: 1, length })));
}
