//! Paddle's LoD: sequences that lie end to end in a tensor's rows, with a vector of where each begins.
//!
//! The IR knows nothing of it. The offsets are an i64 tensor, and all that uses them is spelled as gathers.

use scull_ir::{Binary, DType, Dim, Op, ReduceKind, Relation, Result, ValueId, bail, ensure, error};

use super::Call;
use super::variable::{Kind, Variable};
use crate::lower::Builder;

/// Ends the name of the input or output that holds another's offsets.
pub const SUFFIX: &str = ".lod";

/// Offsets that rise from 0 to `rows`.
#[derive(Clone, Copy)]
pub struct Offsets {
    pub offsets: ValueId,
    /// The number of sequences, which is the size of `starts` and `lengths`.
    pub count: Dim,
    pub starts: ValueId,
    pub lengths: ValueId,
    pub rows: Dim,
    longest: Option<Dim>,
}

pub fn row_count(b: &Builder, x: ValueId) -> Result<Dim> {
    b.shape(x).first().copied().ok_or_else(|| error!(Model, "a scalar cannot hold sequences"))
}

/// Integers of any shape, as an i64 vector.
pub fn vector(b: &mut Builder, x: ValueId) -> Result<ValueId> {
    let x = b.cast(x, DType::I64)?;
    b.flatten(x, 0, b.rank(x))
}

/// The least or greatest element of a vector, as a vector.
pub fn extreme(b: &mut Builder, kind: ReduceKind, x: ValueId) -> Result<ValueId> {
    b.reduce(kind, x, &[0], true)
}

/// The offsets of runs of these lengths.
pub fn running_offsets(b: &mut Builder, lengths: ValueId) -> Result<ValueId> {
    let (lengths, zero) = (vector(b, lengths)?, b.tensor_of(DType::I64, &[1], vec![Dim::ZERO])?);
    let ends = b.cumulative_sum(lengths, 0, false, false)?;
    b.concat(&[zero, ends], 0)
}

/// For each of `rows`, the number of runs that end at or before it, which is the number of its own.
pub fn run_numbers(b: &mut Builder, ends: ValueId, rows: Dim) -> Result<ValueId> {
    let (zero, one) = (b.scalar(DType::I64, 0.0)?, b.scalar(DType::I64, 1.0)?);
    let slots = b.graph.dims.add(rows, Dim::ONE);
    let marks = b.fill(zero, vec![slots])?;
    let marks = b.scatter_rows(marks, ends, one, Some(Binary::Add))?;
    let marks = b.take_range(marks, 0, Dim::ZERO, rows)?;
    b.cumulative_sum(marks, 0, false, false)
}

impl Offsets {
    fn new(b: &mut Builder, offsets: ValueId, rows: Dim, longest: Option<Dim>) -> Result<Self> {
        let [size] = b.shape(offsets)[..] else { bail!(Model, "sequence offsets must be a vector") };
        b.graph.require(size, Relation::AtLeast, Dim::Fixed(2), "the number of sequence offsets")?;
        let count = b.graph.dims.sub(size, Dim::ONE);
        let (starts, ends) = (b.take_range(offsets, 0, Dim::ZERO, count)?, b.take_range(offsets, 0, Dim::ONE, count)?);
        Ok(Self { offsets, count, starts, lengths: b.binary(Binary::Sub, ends, starts)?, rows, longest })
    }

    /// An operand and its offsets.
    pub fn of(b: &mut Builder, c: &Call, slots: &str) -> Result<(ValueId, Self)> {
        let x = c.input(slots)?;
        Ok((x, Self::of_variable(b, c.variable(slots).unwrap_or(&x.into()))?))
    }

    pub fn of_variable(b: &mut Builder, variable: &Variable) -> Result<Self> {
        let (Kind::Sequences { longest }, &[x, offsets]) = (variable.kind, &variable.values[..]) else {
            bail!(Model, "an operand has no sequence offsets (LoD)");
        };
        Self::new(b, offsets, row_count(b, x)?, longest)
    }

    /// Checks offsets that come from data, in one visit to the host. Unless `rows` is given, they decide it.
    pub fn checked(b: &mut Builder, offsets: ValueId, rows: Option<Dim>) -> Result<Self> {
        let offsets = vector(b, offsets)?;
        let given = Self::new(b, offsets, Dim::ZERO, None)?;
        let facts = [
            b.take_range(offsets, 0, Dim::ZERO, Dim::ONE)?,
            b.take_range(offsets, 0, given.count, Dim::ONE)?,
            extreme(b, ReduceKind::Min, given.lengths)?,
            extreme(b, ReduceKind::Max, given.lengths)?,
        ];
        let facts = b.concat(&facts, 0)?;
        let facts = b.sizes(facts)?;
        let rows = rows.unwrap_or(facts[1]);
        b.graph.require(facts[0], Relation::Equal, Dim::ZERO, "the first sequence offset and zero")?;
        b.graph.require(facts[1], Relation::Equal, rows, "the last sequence offset and the number of rows")?;
        b.graph.require(facts[2], Relation::AtLeast, Dim::ZERO, "the shortest sequence's length")?;
        b.graph.require(rows, Relation::AtLeast, facts[3], "the number of rows")?;
        Ok(Self { rows, longest: Some(facts[3]), ..given })
    }

    pub fn from_lengths(b: &mut Builder, lengths: ValueId) -> Result<Self> {
        let offsets = running_offsets(b, lengths)?;
        Self::checked(b, offsets, None)
    }

    /// Makes sequences of a tensor's rows.
    pub fn attach(self, x: ValueId) -> Variable {
        Variable::sequences(x, self.offsets, self.longest)
    }

    pub fn longest(self, b: &mut Builder) -> Result<Dim> {
        self.longest.map_or_else(|| extreme(b, ReduceKind::Max, self.lengths).and_then(|most| b.size(most)), Ok)
    }

    /// For each row, the number of its sequence and its position there.
    pub fn places(self, b: &mut Builder) -> Result<[ValueId; 2]> {
        let ends = b.take_range(self.offsets, 0, Dim::ONE, self.count)?;
        let sequences = run_numbers(b, ends, self.rows)?;
        let (rows, starts) = (b.add(Op::Iota(self.rows), &[])?, b.gather(self.starts, sequences, 0)?);
        Ok([sequences, b.binary(Binary::Sub, rows, starts)?])
    }

    /// Each sequence's positions, counted from its other end.
    fn mirrored(b: &mut Builder, positions: ValueId, lengths: ValueId) -> Result<ValueId> {
        let last = b.binary_with(Binary::Sub, lengths, 1.0)?;
        b.binary(Binary::Sub, last, positions)
    }

    /// As [`Offsets::places`], with positions that count from the end if `reverse`.
    pub fn directed_places(self, b: &mut Builder, reverse: bool) -> Result<[ValueId; 2]> {
        let [sequences, positions] = self.places(b)?;
        if !reverse {
            return Ok([sequences, positions]);
        }
        let lengths = b.gather(self.lengths, sequences, 0)?;
        Ok([sequences, Self::mirrored(b, positions, lengths)?])
    }

    /// The rows that `numbers` names. One that is out of range gives the nearest, for the caller to mask.
    pub fn nearest_rows(self, b: &mut Builder, x: ValueId, numbers: ValueId) -> Result<ValueId> {
        let last = b.graph.dims.sub(self.rows, Dim::ONE);
        let last = b.number(DType::I64, last)?;
        let numbers = b.binary(Binary::Min, numbers, last)?;
        let numbers = b.binary_with(Binary::Max, numbers, 0.0)?;
        b.gather(x, numbers, 0)
    }

    /// `[steps, count, ..]`, with arbitrary rows past each sequence's end.
    pub fn by_step(self, b: &mut Builder, x: ValueId, steps: Dim, reverse: bool) -> Result<ValueId> {
        let times = b.add(Op::Iota(steps), &[])?;
        let times = b.align(times, 0, 2)?;
        let times = if reverse { Self::mirrored(b, times, self.lengths)? } else { times };
        let numbers = b.binary(Binary::Add, times, self.starts)?;
        self.nearest_rows(b, x, numbers)
    }

    /// The inverse of [`Offsets::by_step`].
    pub fn by_row(self, b: &mut Builder, x: ValueId, reverse: bool) -> Result<ValueId> {
        let [sequences, times] = self.directed_places(b, reverse)?;
        let (rows, numbers) = (b.flatten(x, 0, 2)?, b.offset(times, self.count, sequences)?);
        b.gather(rows, numbers, 0)
    }

    /// Fills these sequences with runs of `x`'s rows, which begin at `starts`.
    pub fn runs(self, b: &mut Builder, x: ValueId, starts: ValueId) -> Result<ValueId> {
        ensure!(b.rank(x) > 0, Model, "a scalar cannot hold sequences");
        self.require_one_each(b, starts)?;
        let [sequences, positions] = self.places(b)?;
        let starts = b.gather(starts, sequences, 0)?;
        let numbers = b.binary(Binary::Add, starts, positions)?;
        b.gather(x, numbers, 0)
    }

    pub fn require_one_each(self, b: &mut Builder, x: ValueId) -> Result<()> {
        b.graph.require(row_count(b, x)?, Relation::Equal, self.count, "the numbers of sequences")
    }
}
