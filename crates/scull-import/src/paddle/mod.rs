//! The Paddle importers. `legacy` and `pir` decode a format each, into calls of one table of operators.

mod algebra;
mod alignments;
mod arrays;
mod blocks;
mod boxes;
mod call;
mod control;
mod factors;
mod fused;
mod index;
mod json;
pub mod legacy;
mod losses;
mod math;
mod matrices;
mod messages;
mod network;
mod offsets;
mod parameters;
pub mod pir;
pub mod proto;
mod quantized;
mod random;
mod recurrent;
mod regions;
mod resize;
mod sequence;
mod shape;
mod signal;
mod special;
mod statistics;
mod subscript;
mod suppression;
mod variable;

use std::collections::{BTreeSet, HashMap};

use scull_ir::{Dim, Result, ValueId, error};

use crate::lower::Builder;
use call::Call;
pub use parameters::Parameters;
use variable::{Kind, Variable};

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
    /// Whether it works along an axis, and takes a scalar for a vector of one element.
    takes_scalars: bool,
}

enum Lowering {
    One(fn(&mut Builder, &Call) -> Result<ValueId>),
    List(fn(&mut Builder, &Call) -> Result<Vec<ValueId>>),
    Several(fn(&mut Builder, &Call) -> Result<Slots>),
    /// For results that are sequences or arrays.
    Whole(fn(&mut Builder, &Call) -> Result<Vec<Variable>>),
}

/// The tensors of each result. An empty slot was not computed.
type Slots = Vec<Vec<ValueId>>;

const fn one(
    legacy: &'static str,
    pir: &'static str,
    operands: &'static str,
    lower: fn(&mut Builder, &Call) -> Result<ValueId>,
) -> Operator {
    Operator {
        legacy,
        pir,
        operands,
        results: "Out",
        lowering: Lowering::One(lower),
        reads_offsets: false,
        takes_scalars: false,
    }
}

const fn list(
    legacy: &'static str,
    pir: &'static str,
    operands: &'static str,
    lower: fn(&mut Builder, &Call) -> Result<Vec<ValueId>>,
) -> Operator {
    Operator {
        legacy,
        pir,
        operands,
        results: "Out",
        lowering: Lowering::List(lower),
        reads_offsets: false,
        takes_scalars: false,
    }
}

const fn several(
    legacy: &'static str,
    pir: &'static str,
    operands: &'static str,
    results: &'static str,
    lower: fn(&mut Builder, &Call) -> Result<Slots>,
) -> Operator {
    Operator {
        legacy,
        pir,
        operands,
        results,
        lowering: Lowering::Several(lower),
        reads_offsets: false,
        takes_scalars: false,
    }
}

const fn whole(
    legacy: &'static str,
    pir: &'static str,
    operands: &'static str,
    results: &'static str,
    lower: fn(&mut Builder, &Call) -> Result<Vec<Variable>>,
) -> Operator {
    Operator {
        legacy,
        pir,
        operands,
        results,
        lowering: Lowering::Whole(lower),
        reads_offsets: false,
        takes_scalars: false,
    }
}

impl Operator {
    const fn giving(self, result: &'static str) -> Self {
        Self { results: result, ..self }
    }

    const fn reading_offsets(self) -> Self {
        Self { reads_offsets: true, ..self }
    }

    const fn taking_scalars(self) -> Self {
        Self { takes_scalars: true, ..self }
    }

    fn lower(&self, b: &mut Builder, call: &Call) -> Result<Vec<Variable>> {
        self.lower_strictly(b, call).or_else(|error| {
            let stand_in = b.tolerate(error, call.operands.iter().find_map(|(_, values)| values.first().copied()))?;
            Ok(self.results.split(' ').map(|_| stand_in.into()).collect())
        })
    }

    fn lower_strictly(&self, b: &mut Builder, call: &Call) -> Result<Vec<Variable>> {
        call.refuse_fusions()?;
        if let Some(x) = call.optional("X").filter(|&x| self.takes_scalars && b.rank(x) == 0) {
            let on_vector = call.with(&[("X", b.raise_rank(x, 1)?)]);
            // Running totals of a flattened tensor stay a vector.
            let shape =
                vec![Dim::ONE; usize::from(call.flag("flatten", false)? && call.attribute("reverse").is_some())];
            let results = self.lower(b, &on_vector)?;
            return results.iter().map(|result| Ok(b.reshape(result.tensor()?, shape.clone())?.into())).collect();
        }
        match self.lowering {
            Lowering::One(lower) => Ok(vec![lower(b, call)?.into()]),
            Lowering::List(lower) => Ok(vec![lower(b, call)?.into()]),
            Lowering::Whole(lower) => lower(b, call),
            Lowering::Several(lower) => {
                let mut results: Vec<Variable> = lower(b, call)?.into_iter().map(Variable::from).collect();
                let position = self.results.split(' ').position(|slot| slot == "LoD");
                let offsets = position.filter(|&position| position < results.len()).map(|last| results.remove(last));
                if let Some(&[offsets]) = offsets.as_ref().map(Variable::tensors) {
                    results[0] = Variable::sequences(results[0].tensor()?, offsets, None);
                }
                Ok(results)
            }
        }
    }
}

const TABLES: &[&[Operator]] = &[
    math::OPERATORS,
    network::OPERATORS,
    quantized::OPERATORS,
    shape::OPERATORS,
    algebra::OPERATORS,
    alignments::OPERATORS,
    factors::OPERATORS,
    fused::OPERATORS,
    boxes::OPERATORS,
    index::OPERATORS,
    recurrent::OPERATORS,
    regions::OPERATORS,
    resize::OPERATORS,
    sequence::OPERATORS,
    signal::OPERATORS,
    statistics::OPERATORS,
    losses::OPERATORS,
    matrices::OPERATORS,
    messages::OPERATORS,
    random::OPERATORS,
    special::OPERATORS,
    subscript::OPERATORS,
    suppression::OPERATORS,
];

/// Lowers a call as the operator on tensors that has this name in either format.
fn lower_as(b: &mut Builder, call: &Call, name: &str) -> Result<Vec<Variable>> {
    let is_named = |own: &&Operator| own.pir.split(' ').chain(own.legacy.split(' ')).any(|own| own == name);
    TABLES.iter().copied().flatten().find(is_named).ok_or_else(|| call::missing(name))?.lower_strictly(b, call)
}

/// The first result of [`lower_as`].
fn tensor_as(b: &mut Builder, call: &Call, name: &str) -> Result<ValueId> {
    lower_as(b, call, name)?.first().ok_or_else(|| call::missing("Out"))?.tensor()
}

/// The operators by one format's names.
struct Index {
    tensors: HashMap<&'static str, &'static Operator>,
    arrays: HashMap<&'static str, &'static Operator>,
    complex: HashMap<&'static str, &'static Operator>,
}

impl Index {
    fn new(names: fn(&Operator) -> &'static str) -> Self {
        let named = |operator| names(operator).split_whitespace().map(move |name| (name, operator));
        let tensors = TABLES.iter().copied().flatten().flat_map(named).collect();
        let [arrays, complex] = [arrays::OPERATORS, signal::ON_COMPLEX].map(|own| own.iter().flat_map(named).collect());
        Self { tensors, arrays, complex }
    }

    fn names(&self) -> impl Iterator<Item = &'static str> {
        let all = [&self.tensors, &self.arrays, &self.complex].into_iter().flat_map(HashMap::keys);
        all.copied().collect::<BTreeSet<_>>().into_iter()
    }

    fn get(&self, name: &str) -> Option<&'static Operator> {
        self.tensors.get(name).or(self.arrays.get(name)).or(self.complex.get(name)).copied()
    }

    /// Some names stand for one operator on tensors and another on arrays or complex numbers.
    fn for_call(&self, name: &str, call: &Call) -> Result<&'static Operator> {
        if call.variables.iter().any(|(_, variable)| variable.kind == Kind::Complex) {
            return self
                .complex
                .get(name)
                .copied()
                .ok_or_else(|| error!(Unsupported, "it cannot take complex numbers"));
        }
        let found = if call.array().is_ok() { self.arrays.get(name).copied() } else { self.get(name) };
        found.ok_or_else(|| error!(Unsupported, "it cannot take a tensor array"))
    }
}
