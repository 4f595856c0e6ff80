//! Rows that travel along a graph's edges or back along a beam's, and rows that are pooled by segment.

use scull_ir::{Binary, DType, Dim, Op, ReduceKind, Result, ValueId, bail, ensure};

use super::call::unsupported;
use super::{Call, Operator, one};
use crate::lower::{Builder, term};

pub const OPERATORS: &[Operator] = &[
    one("graph_send_recv", "send_u_recv", "X Src_index Dst_index Out_size", |b, c| {
        b.gather(c.x()?, c.input("Src_index")?, 0).and_then(|messages| receive(b, c, messages))
    }),
    one("graph_send_ue_recv", "send_ue_recv", "X Y Src_index Dst_index Out_size", |b, c| {
        let sent = b.gather(c.x()?, c.input("Src_index")?, 0)?;
        joined(b, c, [sent, c.input("Y")?]).and_then(|messages| receive(b, c, messages))
    }),
    one("graph_send_uv", "send_uv", "x y src_index dst_index", |b, c| {
        let ends =
            [b.gather(c.input("x")?, c.input("src_index")?, 0)?, b.gather(c.input("y")?, c.input("dst_index")?, 0)?];
        joined(b, c, ends)
    })
    .giving("out"),
    one("segment_pool", "segment_pool", "X SegmentIds", |b, c| {
        let ids = b.flatten(c.input("SegmentIds")?, 0, b.rank(c.input("SegmentIds")?))?;
        let last = b.reduce(ReduceKind::Max, ids, &[0], false)?;
        let count = b.compute(term(last).max(-1.0) + 1.0).and_then(|count| b.size(count))?;
        pooled(b, c.x()?, (ids, count), c.text("pooltype", "SUM")?)
    }),
    one("gather_tree", "gather_tree", "Ids Parents", trace_back),
];

/// The axes after the first broadcast.
fn joined(b: &mut Builder, c: &Call, mut sides: [ValueId; 2]) -> Result<ValueId> {
    let rank = b.rank(sides[0]).max(b.rank(sides[1]));
    for side in &mut sides {
        *side = b.unsqueeze(*side, &Vec::from_iter(1..=(rank - b.rank(*side)) as i64))?;
    }
    match c.text("message_op", "ADD")? {
        "ADD" => b.binary(Binary::Add, sides[0], sides[1]),
        "MUL" => b.binary(Binary::Mul, sides[0], sides[1]),
        other => Err(unsupported("message_op", other)),
    }
}

fn receive(b: &mut Builder, c: &Call, messages: ValueId) -> Result<ValueId> {
    let stated = c.sizes(b, "Out_size out_size")?.and_then(|sizes| sizes.first().copied()).unwrap_or(Dim::ZERO);
    let below = b.graph.dims.sub(stated, Dim::ONE);
    let nodes = b.graph.dims.sub(b.shape(c.x()?)[0], Dim::ONE);
    let last = b.unless_negative(below, nodes);
    let count = b.graph.dims.add(last, Dim::ONE);
    pooled(b, messages, (c.input("Dst_index")?, count), c.text("reduce_op pool_type", "SUM")?)
}

/// A target that gets no row is zero.
fn pooled(b: &mut Builder, rows: ValueId, (targets, count): (ValueId, Dim), kind: &str) -> Result<ValueId> {
    ensure!(b.rank(rows) > 0, Model, "expected rows, found a scalar");
    let (zero, one) = (b.scalar(b.dtype(rows), 0.0)?, b.scalar(b.dtype(rows), 1.0)?);
    let blank = b.fill(zero, [&[count], &b.shape(rows)[1..]].concat())?;
    match kind {
        "SUM" => b.scatter_rows(blank, targets, rows, Some(Binary::Add)),
        "MEAN" => {
            let (sums, counts) = (b.scatter_rows(blank, targets, rows, Some(Binary::Add))?, b.fill(zero, vec![count])?);
            let counts = b.scatter_rows(counts, targets, one, Some(Binary::Add))?;
            b.align(counts, 0, b.rank(rows)).and_then(|counts| b.compute(term(sums) / term(counts).max(1.0)))
        }
        "MAX" | "MIN" => {
            let any = b.scatter_rows(blank, targets, rows, None)?;
            b.scatter_rows(any, targets, rows, Some(if kind == "MAX" { Binary::Max } else { Binary::Min }))
        }
        other => Err(unsupported("reduce_op", other)),
    }
}

fn trace_back(b: &mut Builder, c: &Call) -> Result<ValueId> {
    let [_, batch, width] = b.shape(c.input("Ids")?)[..] else { bail!(Model, "expected ids of rank 3") };
    let beams = b.positions(DType::I64, width, 1, 2).and_then(|beams| b.expand(beams, vec![batch, width]))?;
    let steps = [b.flip(c.input("Ids")?, &[0])?, b.flip(c.input("Parents")?, &[0])?];
    let results = b.scan((&[beams], 1), &steps, &[], &mut |b, beams, step, _| {
        let [ids, parents] = [0, 1].map(|index| b.add(Op::GatherElements { axis: 1 }, &[step[index], beams[0]]));
        Ok(vec![b.cast(parents?, DType::I64)?, ids?])
    })?;
    b.flip(results[1], &[0])
}
