//! Paddle 1.x's operators on sequences.

use scull_ir::{Binary, DType, Dim, Op, ReduceKind, Relation, Result, Tensor, Unary, ValueId, bail, ensure};

use super::call::{missing, unsupported};
use super::offsets::{Offsets, extreme, row_count, vector};
use super::variable::Variable;
use super::{Call, Operator, one, whole};
use crate::lower::Builder;

type Results = Result<Vec<Variable>>;

pub const OPERATORS: &[Operator] = &[
    one("sequence_mask", "sequence_mask", "X MaxLenTensor", mask).giving("Y"),
    whole("lod_reset", "", "", "Out", reset).reading_offsets(),
    whole("sequence_concat", "", "", "Out", concat).reading_offsets(),
    whole("sequence_conv", "", "", "Out", conv).reading_offsets(),
    whole("sequence_enumerate", "", "", "Out", enumerate).reading_offsets(),
    whole("sequence_erase", "", "", "Out", erase).reading_offsets(),
    whole("sequence_expand", "", "", "Out", expand).reading_offsets(),
    whole("sequence_expand_as", "", "", "Out", expand_as).reading_offsets(),
    whole("sequence_pad", "", "", "Out Length", pad).reading_offsets(),
    whole("sequence_pool", "", "", "Out", pool).reading_offsets(),
    whole("sequence_reshape", "", "", "Out", reshape).reading_offsets(),
    whole("sequence_reverse", "", "", "Y", reverse).reading_offsets(),
    whole("sequence_slice", "", "", "Out", slice).reading_offsets(),
    whole("sequence_softmax", "", "", "Out", softmax).reading_offsets(),
    whole("sequence_unpad", "", "", "Out", unpad),
];

/// Booleans with a new last axis of `size`, true at the positions below each length.
pub fn within(b: &mut Builder, lengths: ValueId, size: Dim) -> Result<ValueId> {
    let (lengths, positions) = (b.unsqueeze(lengths, &[-1])?, b.add(Op::Iota(size), &[])?);
    let positions = b.cast(positions, b.dtype(lengths))?;
    b.binary(Binary::Less, positions, lengths)
}

/// `x` where the condition, which has its leading axes, holds.
fn keep(b: &mut Builder, condition: ValueId, x: ValueId, otherwise: ValueId) -> Result<ValueId> {
    let condition = b.align(condition, 0, b.rank(x))?;
    b.select(condition, x, otherwise)
}

fn require_nonnegative(b: &mut Builder, numbers: ValueId, subject: &'static str) -> Result<()> {
    let least = extreme(b, ReduceKind::Min, numbers)?;
    let least = b.size(least)?;
    b.graph.require(least, Relation::AtLeast, Dim::ZERO, subject)
}

fn mask(b: &mut Builder, c: &Call) -> Result<ValueId> {
    let size = match c.sizes(b, "MaxLenTensor maxlen")?.as_deref() {
        None | Some([Dim::Fixed(..0)]) => {
            let lengths = vector(b, c.x()?)?;
            extreme(b, ReduceKind::Max, lengths).and_then(|longest| b.size(longest))?
        }
        Some(&[size]) => size,
        Some(_) => bail!(Model, "'maxlen' must be one number"),
    };
    let inside = within(b, c.x()?, size)?;
    b.cast(inside, c.dtype("out_dtype")?.unwrap_or(DType::I64))
}

/// The new offsets are `Y`'s, or else its elements, or else an attribute.
fn reset(b: &mut Builder, c: &Call) -> Results {
    ensure!(!c.flag("append", false)?, Unsupported, "only one level of sequence offsets is supported");
    let rows = row_count(b, c.x()?)?;
    let offsets = match c.optional("Y") {
        Some(_) if c.offsets("Y").is_some() => Offsets::of(b, c, "Y")?.1,
        Some(offsets) => Offsets::checked(b, offsets, Some(rows))?,
        None => {
            let offsets = c.ints("target_lod")?.ok_or_else(|| missing("target_lod"))?;
            let offsets = b.constant(Tensor::from_slice(&[offsets.len()], &offsets)?)?;
            Offsets::checked(b, offsets, Some(rows))?
        }
    };
    b.graph.require(offsets.rows, Relation::Equal, rows, "the last sequence offset and the number of rows")?;
    Ok(vec![offsets.attach(c.x()?)])
}

/// Sequence `i` of the result is every operand's sequence `i`.
fn concat(b: &mut Builder, c: &Call) -> Results {
    let (mut starts, mut lengths, mut before) = (Vec::new(), Vec::new(), Dim::ZERO);
    for (_, part) in c.variables.iter().filter(|(slot, _)| *slot == "X") {
        let (part, shift) = (Offsets::of_variable(b, part)?, b.number(DType::I64, before)?);
        let shifted = b.binary(Binary::Add, part.starts, shift)?;
        starts.push(b.unsqueeze(shifted, &[1])?);
        lengths.push(b.unsqueeze(part.lengths, &[1])?);
        before = b.graph.dims.add(before, part.rows);
    }
    let (starts, lengths, rows) = (b.concat(&starts, 1)?, b.concat(&lengths, 1)?, b.concat(c.list("X"), 0)?);
    let (starts, runs) = (vector(b, starts)?, vector(b, lengths)?);
    let joined = Offsets::from_lengths(b, runs)?.runs(b, rows, starts)?;
    let totals = b.reduce(ReduceKind::Sum, lengths, &[1], false)?;
    Ok(vec![Offsets::from_lengths(b, totals)?.attach(joined)])
}

/// `[rows, size, ..]`: each row's neighbours from `first` on, with `filler` for those outside its sequence.
fn windows(b: &mut Builder, (x, own): (ValueId, Offsets), first: i64, size: i64, filler: i64) -> Result<ValueId> {
    let [sequences, positions] = own.places(b)?;
    let shifts = b.add(Op::Iota(Dim::Fixed(size)), &[])?;
    let shifts = b.binary_with(Binary::Add, shifts, first as f64)?;
    let positions = b.unsqueeze(positions, &[1]).and_then(|column| b.binary(Binary::Add, column, shifts))?;
    let sequences = b.unsqueeze(sequences, &[1])?;
    let (starts, lengths) = (b.gather(own.starts, sequences, 0)?, b.gather(own.lengths, sequences, 0)?);
    let (early, short) = (b.binary_with(Binary::Less, positions, 0.0)?, b.binary(Binary::Less, positions, lengths)?);
    let inside = b.unary(Unary::Not, early).and_then(|begun| b.binary(Binary::And, begun, short))?;
    let numbers = b.binary(Binary::Add, starts, positions)?;
    let (rows, filler) = (own.nearest_rows(b, x, numbers)?, b.scalar(b.dtype(x), filler as f64)?);
    let rows = keep(b, inside, rows, filler)?;
    b.as_matrix(rows, 1)
}

fn conv(b: &mut Builder, c: &Call) -> Results {
    ensure!(!c.flag("paddingTrainable", false)?, Unsupported, "trained padding is not supported");
    ensure!(c.int("contextStride", 1)? == 1, Unsupported, "contextStride must be 1");
    let (x, own) = Offsets::of(b, c, "X")?;
    let context = windows(b, (x, own), c.int("contextStart", 0)?, c.int("contextLength", 1)?, 0)?;
    Ok(vec![own.attach(b.matmul(context, c.input("Filter")?)?)])
}

fn enumerate(b: &mut Builder, c: &Call) -> Results {
    let (x, own) = Offsets::of(b, c, "X")?;
    Ok(vec![own.attach(windows(b, (x, own), 0, c.int("win_size", 1)?, c.int("pad_value", 0)?)?)])
}

fn erase(b: &mut Builder, c: &Call) -> Results {
    let ((x, own), tokens) = (Offsets::of(b, c, "X")?, c.ints("tokens")?.unwrap_or_default());
    let (column, tokens) =
        (b.reshape(x, vec![own.rows, Dim::ONE])?, Tensor::from_i64(b.dtype(x), &[tokens.len()], &tokens)?);
    let others = b.constant(tokens).and_then(|tokens| b.not_equal(column, tokens))?;
    let kept = b.reduce(ReduceKind::Min, others, &[1], false)?;
    let ([sequences, _], counted) = (own.places(b)?, b.cast(kept, DType::I64)?);
    let lengths = combine(b, (counted, own), sequences, Binary::Add)?;
    let numbers = b.true_positions(kept)?;
    Ok(vec![Offsets::from_lengths(b, lengths)?.attach(b.gather(column, numbers, 0)?)])
}

/// Repeats each sequence of `X`, or each row if it has none, as often as `Y`'s sequence is long.
fn expand(b: &mut Builder, c: &Call) -> Results {
    let level = c.int("ref_level", -1)?;
    ensure!(matches!(level, -1 | 0), Unsupported, "only one level of sequence offsets is supported");
    if c.offsets("X").is_none() {
        return Ok(vec![expand_as(b, c)?[0].tensor()?.into()]);
    }
    let ((x, own), (_, repeats)) = (Offsets::of(b, c, "X")?, Offsets::of(b, c, "Y")?);
    repeats.require_one_each(b, own.starts)?;
    let [sources, _] = repeats.places(b)?;
    let (starts, lengths) = (b.gather(own.starts, sources, 0)?, b.gather(own.lengths, sources, 0)?);
    let result = Offsets::from_lengths(b, lengths)?;
    Ok(vec![result.attach(result.runs(b, x, starts)?)])
}

fn expand_as(b: &mut Builder, c: &Call) -> Results {
    let (_, repeats) = Offsets::of(b, c, "Y")?;
    repeats.require_one_each(b, c.x()?)?;
    let [sources, _] = repeats.places(b)?;
    Ok(vec![repeats.attach(b.gather(c.x()?, sources, 0)?)])
}

fn pad(b: &mut Builder, c: &Call) -> Results {
    let (x, own) = Offsets::of(b, c, "X")?;
    let longest = own.longest(b)?;
    let steps = b.unless_negative(Dim::Fixed(c.int("padded_length", -1)?), longest);
    b.graph.require(steps, Relation::AtLeast, longest, "padded_length")?;
    let padded = own.by_step(b, x, steps, false)?;
    let (padded, inside) = (b.move_axis(padded, 0, 1)?, within(b, own.lengths, steps)?);
    Ok(vec![keep(b, inside, padded, c.input("PadValue")?)?.into(), own.lengths.into()])
}

fn unpad(b: &mut Builder, c: &Call) -> Results {
    let (x, lengths) = (c.x()?, vector(b, c.input("Length")?)?);
    let [count, steps, ..] = b.shape(x)[..] else { bail!(Model, "expected rank 2 or more") };
    let result = Offsets::from_lengths(b, lengths)?;
    let longest = result.longest(b)?;
    b.graph.require(steps, Relation::AtLeast, longest, "the padded length")?;
    // Rows of single numbers become a column.
    let rows = b.align(x, 0, b.rank(x).max(3)).and_then(|x| b.flatten(x, 0, 2))?;
    let (sequences, stride) = (b.add(Op::Iota(count), &[])?, b.number(DType::I64, steps)?);
    let starts = b.binary(Binary::Mul, sequences, stride)?;
    Ok(vec![result.attach(result.runs(b, rows, starts)?)])
}

/// One row for each sequence: the sum or the maximum of its rows.
fn combine(b: &mut Builder, (x, own): (ValueId, Offsets), sequences: ValueId, function: Binary) -> Result<ValueId> {
    let identity = b.scalar(b.dtype(x), if function == Binary::Max { f64::NEG_INFINITY } else { 0.0 })?;
    let totals = b.fill(identity, [&[own.count], &b.shape(x)[1..]].concat())?;
    b.scatter_rows(totals, sequences, x, Some(function))
}

fn pool(b: &mut Builder, c: &Call) -> Results {
    let (x, own) = Offsets::of(b, c, "X")?;
    let ([sequences, _], lengths) = (own.places(b)?, b.cast(own.lengths, b.dtype(x))?);
    let lengths = b.align(lengths, 0, b.rank(x))?;
    let pooled = match c.text("pooltype", "AVERAGE")? {
        "SUM" => combine(b, (x, own), sequences, Binary::Add)?,
        "MAX" => combine(b, (x, own), sequences, Binary::Max)?,
        kind @ ("AVERAGE" | "SQRT") => {
            let divisor = if kind == "SQRT" { b.unary(Unary::Sqrt, lengths)? } else { lengths };
            combine(b, (x, own), sequences, Binary::Add).and_then(|sum| b.binary(Binary::Div, sum, divisor))?
        }
        kind @ ("FIRST" | "LAST") => own.by_step(b, x, Dim::ONE, kind == "LAST").and_then(|x| b.squeeze(x, &[0]))?,
        other => return Err(unsupported("pooltype", other)),
    };
    let (empty, filler) =
        (b.binary_with(Binary::Equal, lengths, 0.0)?, b.scalar(b.dtype(x), c.float("pad_value", 0.0)?)?);
    Ok(vec![b.select(empty, filler, pooled)?.into()])
}

fn reshape(b: &mut Builder, c: &Call) -> Results {
    let ((x, own), width) = (Offsets::of(b, c, "X")?, c.int("new_dim", 0)?);
    let [_, old] = b.shape(x)[..] else { bail!(Model, "expected rank 2, found {}", b.rank(x)) };
    ensure!(width > 0, Model, "new_dim must be positive, found {width}");
    let old = b.number(DType::I64, old)?;
    let elements = b.binary(Binary::Mul, own.lengths, old)?;
    // If a sequence does not divide, the rows come up short and the reshape says so.
    let lengths = b.binary_with(Binary::Div, elements, width as f64)?;
    let result = Offsets::from_lengths(b, lengths)?;
    Ok(vec![result.attach(b.reshape(x, vec![result.rows, Dim::Fixed(width)])?)])
}

fn reverse(b: &mut Builder, c: &Call) -> Results {
    let (x, own) = Offsets::of(b, c, "X")?;
    let [sequences, positions] = own.directed_places(b, true)?;
    let numbers = b.gather(own.starts, sequences, 0).and_then(|starts| b.binary(Binary::Add, starts, positions))?;
    Ok(vec![own.attach(b.gather(x, numbers, 0)?)])
}

fn slice(b: &mut Builder, c: &Call) -> Results {
    let (x, own) = Offsets::of(b, c, "X")?;
    let (skipped, lengths) = (vector(b, c.input("Offset")?)?, vector(b, c.input("Length")?)?);
    let spare = b.binary(Binary::Add, skipped, lengths).and_then(|end| b.binary(Binary::Sub, own.lengths, end))?;
    let margins = b.binary(Binary::Min, skipped, spare)?;
    require_nonnegative(b, margins, "the distance from a slice to its sequence's ends")?;
    let (result, starts) = (Offsets::from_lengths(b, lengths)?, b.binary(Binary::Add, own.starts, skipped)?);
    Ok(vec![result.attach(result.runs(b, x, starts)?)])
}

fn softmax(b: &mut Builder, c: &Call) -> Results {
    let (x, own) = Offsets::of(b, c, "X")?;
    let [sequences, _] = own.places(b)?;
    let across = |b: &mut Builder, x, function| {
        combine(b, (x, own), sequences, function).and_then(|totals| b.gather(totals, sequences, 0))
    };
    let lowered = across(b, x, Binary::Max).and_then(|most| b.binary(Binary::Sub, x, most))?;
    let powers = b.unary(Unary::Exp, lowered)?;
    Ok(vec![own.attach(across(b, powers, Binary::Add).and_then(|sum| b.binary(Binary::Div, powers, sum))?)])
}
