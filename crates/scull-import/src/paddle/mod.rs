//! The Paddle importers. `legacy` and `pir` decode a format each, into calls of one table of operators.

mod call;
mod json;
pub mod legacy;
mod math;
mod network;
mod parameters;
pub mod pir;
pub mod proto;
mod shape;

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
    /// The legacy slot of the one result that is computed, which is PIR's first. The rest serve training.
    result: &'static str,
    lowering: Lowering,
}

enum Lowering {
    One(fn(&mut Builder, &Call) -> Result<ValueId>),
    List(fn(&mut Builder, &Call) -> Result<Vec<ValueId>>),
}

const fn one(
    legacy: &'static str,
    pir: &'static str,
    operands: &'static str,
    lower: fn(&mut Builder, &Call) -> Result<ValueId>,
) -> Operator {
    Operator { legacy, pir, operands, result: "Out", lowering: Lowering::One(lower) }
}

const fn list(
    legacy: &'static str,
    pir: &'static str,
    operands: &'static str,
    lower: fn(&mut Builder, &Call) -> Result<Vec<ValueId>>,
) -> Operator {
    Operator { legacy, pir, operands, result: "Out", lowering: Lowering::List(lower) }
}

impl Operator {
    const fn giving(self, result: &'static str) -> Self {
        Self { result, ..self }
    }

    fn lower(&self, b: &mut Builder, call: &Call) -> Result<Vec<ValueId>> {
        match self.lowering {
            Lowering::One(lower) => Ok(vec![lower(b, call)?]),
            Lowering::List(lower) => lower(b, call),
        }
    }
}

type Index = HashMap<&'static str, &'static Operator>;

/// The operators by one format's names.
fn index(names: fn(&Operator) -> &'static str) -> Index {
    let operators = [math::OPERATORS, network::OPERATORS, shape::OPERATORS].into_iter().flatten();
    operators.flat_map(|operator| names(operator).split_whitespace().map(move |name| (name, operator))).collect()
}
