//! The Paddle importers. `legacy` and `pir` decode a format each, into calls of one table of operators.

mod boxes;
mod call;
mod json;
pub mod legacy;
mod math;
mod network;
mod parameters;
pub mod pir;
pub mod proto;
mod quantized;
mod regions;
mod shape;
mod subscript;
mod suppression;

use std::collections::HashMap;

use scull_ir::{Result, ValueId};

use crate::lower::Builder;
use call::Call;
pub use parameters::Parameters;

/// Lists of names are separated by spaces.
struct Operator {
    legacy: &'static str,
    pir: &'static str,
    /// The legacy slots that PIR's operands stand for, in order.
    operands: &'static str,
    /// The legacy slots of the results that are computed, which are PIR's first ones. The rest serve training.
    /// A last slot named `LoD` holds the sequence offsets of the first.
    results: &'static str,
    lowering: Lowering,
    /// Whether it uses [`Call::offsets`].
    reads_offsets: bool,
}

enum Lowering {
    One(fn(&mut Builder, &Call) -> Result<ValueId>),
    List(fn(&mut Builder, &Call) -> Result<Vec<ValueId>>),
    Several(fn(&mut Builder, &Call) -> Result<Slots>),
}

/// The tensors of each result. An empty slot was not computed.
type Slots = Vec<Vec<ValueId>>;

const fn one(
    legacy: &'static str,
    pir: &'static str,
    operands: &'static str,
    lower: fn(&mut Builder, &Call) -> Result<ValueId>,
) -> Operator {
    Operator { legacy, pir, operands, results: "Out", lowering: Lowering::One(lower), reads_offsets: false }
}

const fn list(
    legacy: &'static str,
    pir: &'static str,
    operands: &'static str,
    lower: fn(&mut Builder, &Call) -> Result<Vec<ValueId>>,
) -> Operator {
    Operator { legacy, pir, operands, results: "Out", lowering: Lowering::List(lower), reads_offsets: false }
}

const fn several(
    legacy: &'static str,
    pir: &'static str,
    operands: &'static str,
    results: &'static str,
    lower: fn(&mut Builder, &Call) -> Result<Slots>,
) -> Operator {
    Operator { legacy, pir, operands, results, lowering: Lowering::Several(lower), reads_offsets: false }
}

impl Operator {
    const fn giving(self, result: &'static str) -> Self {
        Self { results: result, ..self }
    }

    const fn reading_offsets(self) -> Self {
        Self { reads_offsets: true, ..self }
    }

    fn lower(&self, b: &mut Builder, call: &Call) -> Result<Slots> {
        match self.lowering {
            Lowering::One(lower) => Ok(vec![vec![lower(b, call)?]]),
            Lowering::List(lower) => Ok(vec![lower(b, call)?]),
            Lowering::Several(lower) => lower(b, call),
        }
    }
}

const TABLES: &[&[Operator]] = &[
    math::OPERATORS,
    network::OPERATORS, quantized::OPERATORS,
    shape::OPERATORS,
    boxes::OPERATORS,
    regions::OPERATORS,
    subscript::OPERATORS,
    suppression::OPERATORS,
];

type Index = HashMap<&'static str, &'static Operator>;

/// The operators by one format's names.
fn index(names: fn(&Operator) -> &'static str) -> Index {
    let operators = TABLES.iter().copied().flatten();
    operators.flat_map(|operator| names(operator).split_whitespace().map(move |name| (name, operator))).collect()
}
