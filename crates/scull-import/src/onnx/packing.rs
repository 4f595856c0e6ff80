//! `Pack` and `Unpack`: small codes as digits of groups, and the groups' bits as a stream of words.

use scull_ir::{Binary, DType, Dim, PadMode, ReduceKind, Relation, Result, ValueId, bail, ensure};

use super::Lowering::One;
use super::{Call, Table};
use crate::lower::Builder;

pub const OPERATORS: Table = &[("Pack", One(pack)), ("Unpack", One(unpack))];

/// So many digits in some base, the least significant first.
#[derive(Clone, Copy)]
struct Digits {
    radix: i64,
    count: u32,
}

impl Digits {
    fn bits(count: u32) -> Self {
        Self { radix: 2, count }
    }

    fn place_values(self, b: &mut Builder) -> Result<ValueId> {
        let values = (0..self.count).map(|place| Dim::Fixed(self.radix.pow(place))).collect();
        b.tensor_of(DType::I64, &[self.count as usize], values)
    }

    /// Replaces each run of digits on the last axis by its number. Zeros complete the last run.
    fn join(self, b: &mut Builder, x: ValueId) -> Result<ValueId> {
        let (mut shape, last, count) = (b.shape(x), b.rank(x) - 1, Dim::Fixed(self.count.into()));
        let numbers = b.graph.dims.ceil_div(shape[last], count);
        let (whole, mut pads) = (b.graph.dims.mul(numbers, count), vec![(Dim::ZERO, Dim::ZERO); last + 1]);
        pads[last].1 = b.graph.dims.sub(whole, shape[last]);
        let padded = b.pad(x, &pads, PadMode::Constant(0.0))?;
        shape.splice(last.., [numbers, count]);
        let (runs, values) = (b.reshape(padded, shape)?, self.place_values(b)?);
        let terms = b.binary(Binary::Mul, runs, values)?;
        b.reduce(ReduceKind::Sum, terms, &[last + 1], false)
    }

    /// Replaces each number on the last axis by its digits.
    fn spell(self, b: &mut Builder, x: ValueId) -> Result<ValueId> {
        let (numbers, values) = (b.unsqueeze(x, &[-1])?, self.place_values(b)?);
        let shifted = b.binary(Binary::Div, numbers, values)?;
        let digits = b.binary_with(Binary::Rem, shifted, self.radix as f64)?;
        b.flatten(digits, b.rank(x) - 1, b.rank(digits))
    }
}

/// A group as codes and as bits.
fn group(c: &Call) -> Result<[Digits; 2]> {
    let (radix, count) = match (c.optional_int("bits")?, c.optional_int("radix")?, c.optional_int("group_size")?) {
        (Some(bits @ 1..=8), None, None) => (1 << bits, 1),
        (None, Some(radix @ 2..=256), Some(count @ 1..=62)) => (radix, count as u32),
        _ => bail!(Model, "expected 1 to 8 bits, or else a radix of 2 to 256 and a group size"),
    };
    let Some(numbers) = radix.checked_pow(count) else { bail!(Model, "a group does not fit 63 bits") };
    Ok([Digits { radix, count }, Digits::bits((numbers - 1).ilog2() + 1)])
}

fn word(dtype: DType) -> Result<Digits> {
    ensure!(matches!(dtype, DType::U8 | DType::U32), Model, "words must be u8 or u32, found {dtype}");
    Ok(Digits::bits(8 * dtype.size() as u32))
}

/// Runs `change` on i64 rows, with the node's axis last.
fn on_rows(
    b: &mut Builder,
    c: &Call,
    dtype: DType,
    change: &dyn Fn(&mut Builder, ValueId) -> Result<ValueId>,
) -> Result<ValueId> {
    let (x, axis) = (b.cast(c.input(0)?, DType::I64)?, c.axis(b, -1)?);
    let rows = b.move_axis(x, axis, b.rank(x) - 1)?;
    let rows = change(b, rows)?;
    let y = b.move_axis(rows, b.rank(x) - 1, axis)?;
    b.cast(y, dtype)
}

fn pack(b: &mut Builder, c: &Call) -> Result<ValueId> {
    let ([codes, bits], dtype) = (group(c)?, c.optional_dtype("output_type")?.unwrap_or(DType::U8));
    on_rows(b, c, dtype, &|b, rows| {
        let groups = codes.join(b, rows)?;
        let stream = bits.spell(b, groups)?;
        word(dtype)?.join(b, stream)
    })
}

fn unpack(b: &mut Builder, c: &Call) -> Result<ValueId> {
    let ([codes, bits], word, count) = (group(c)?, word(b.dtype(c.input(0)?))?, b.size(c.input(1)?)?);
    on_rows(b, c, DType::U8, &|b, rows| {
        let (last, [per_group, width, per_word]) =
            (b.rank(rows) - 1, [codes, bits, word].map(|own| Dim::Fixed(own.count.into())));
        let groups = b.graph.dims.ceil_div(count, per_group);
        let used = b.graph.dims.mul(groups, width);
        let words = b.graph.dims.ceil_div(used, per_word);
        b.graph.require(b.shape(rows)[last], Relation::Equal, words, "the numbers of packed words")?;
        let stream = word.spell(b, rows)?;
        let groups = bits.join(b, stream)?;
        let all = codes.spell(b, groups)?;
        b.take_range(all, last, Dim::ZERO, count)
    })
}
