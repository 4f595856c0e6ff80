//! The numbers that a graph's symbolic sizes take in one run.

use std::collections::BTreeSet;

use crate::dims::Expr;
use crate::{Check, Dim, Dims, ExprId, Guess, Relation, Result, bail, error};

/// A value for every expression of one [`Dims`] table whose symbols are bound.
#[derive(Clone, Debug, Default)]
pub struct Sizes {
    values: Vec<Result<i64, Missing>>,
    /// The table's numbers of expressions and checks, if all of them were evaluated and passed.
    passed: Option<(usize, usize)>,
    /// The symbols that have had new values since then.
    changed: BTreeSet<ExprId>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum Missing {
    /// A symbol has no value yet.
    Unbound,
    /// The arithmetic overflowed or divided by zero.
    Undefined,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Doubt {
    /// With the true value.
    Wrong(Guess, i64),
    /// It comes before the failure, and data has yet to decide it. With the value that was assumed.
    Undecided(Guess, i64),
}

/// A check that fails, with its two sides unless one is undefined.
type Failure<'a> = (&'a Check, Option<(i64, i64)>);

impl Sizes {
    /// No symbol bound yet.
    pub fn new(dims: &Dims) -> Self {
        Self { values: vec![Err(Missing::Unbound); dims.exprs.len()], ..Self::default() }
    }

    /// Forgets every value, keeping the allocation.
    pub fn clear(&mut self) {
        self.values.fill(Err(Missing::Unbound));
        self.passed = None;
    }

    /// Gives a symbol its value; a fixed size is left alone. Call [`Sizes::evaluate`] afterwards.
    pub fn bind(&mut self, symbol: Dim, value: i64) {
        if let Dim::Expr(id) = symbol
            && self.set(id, Ok(value))
            && self.passed.is_some()
        {
            self.changed.insert(id);
        }
    }

    /// Gives whether the value is new.
    fn set(&mut self, id: ExprId, value: Result<i64, Missing>) -> bool {
        std::mem::replace(&mut self.values[id.0 as usize], value) != value
    }

    /// Binds the symbols of a shape that is made of symbols and fixed sizes.
    pub fn bind_shape(&mut self, shape: &[Dim], actual: &[usize]) {
        for (&dim, &size) in shape.iter().zip(actual) {
            self.bind(dim, size as i64);
        }
    }

    /// Computes every expression whose symbols are bound, and runs the checks on them. A later call costs only what
    /// depends on the symbols bound in between, so a run is linear however many host steps it has.
    pub fn evaluate(&mut self, dims: &Dims) -> Result<()> {
        let (extent, changed) = (Some((dims.exprs.len(), dims.checks.len())), std::mem::take(&mut self.changed));
        let failure = if self.passed.take() == extent {
            self.propagate(dims, changed).into_iter().find_map(|check| self.failure(&dims.checks[check]))
        } else {
            self.compute_all(dims);
            self.first_failure(dims)
        };
        match failure {
            None => self.passed = extent,
            Some((check, Some((left, right)))) => bail!(Input, "{}: {}", check.origin, check.failure(left, right)),
            Some((check, None)) => bail!(Input, "{}: {}", check.origin, check.undefined()),
        }
        Ok(())
    }

    fn compute_all(&mut self, dims: &Dims) {
        self.values.resize(dims.exprs.len(), Err(Missing::Unbound));
        for (index, expr) in dims.exprs.iter().enumerate() {
            if !matches!(expr, Expr::Symbol { .. }) {
                self.values[index] = self.compute(expr);
            }
        }
    }

    /// Computes what depends on some symbols, operands first. Gives the checks that read a new value.
    fn propagate(&mut self, dims: &Dims, mut pending: BTreeSet<ExprId>) -> BTreeSet<usize> {
        let mut checks = BTreeSet::new();
        while let Some(id) = pending.pop_first() {
            let (expr, readers) = (&dims.exprs[id.0 as usize], &dims.readers[id.0 as usize]);
            if matches!(expr, Expr::Symbol { .. }) || self.set(id, self.compute(expr)) {
                pending.extend(&readers.exprs);
                checks.extend(&readers.checks);
            }
        }
        checks
    }

    fn compute(&self, expr: &Expr) -> Result<i64, Missing> {
        match expr {
            Expr::Symbol { .. } => Err(Missing::Unbound),
            Expr::Polynomial(terms) => terms.iter().try_fold(0i64, |sum, (factors, &count)| {
                let times = |term: i64, &id| term.checked_mul(self.lookup(Dim::Expr(id))?).ok_or(Missing::Undefined);
                sum.checked_add(factors.iter().try_fold(count, times)?).ok_or(Missing::Undefined)
            }),
            Expr::Apply(function, a, b) => function.apply(self.lookup(*a)?, self.lookup(*b)?).ok_or(Missing::Undefined),
        }
    }

    /// Whether [`Sizes::evaluate`] failed on sizes that were only assumed to be equal.
    pub fn breaks_an_assumption(&self, dims: &Dims) -> bool {
        matches!(self.first_failure(dims), Some((Check { relation: Relation::AssumedEqual, .. }, _)))
    }

    /// The guesses that may explain why [`Sizes::evaluate`] failed.
    pub fn doubts(&self, dims: &Dims) -> Vec<Doubt> {
        let Some(first) = dims.checks.iter().position(|check| self.failure(check).is_some()) else { return Vec::new() };
        let doubt = |check: &Check| match (check.relation, self.try_get(check.left), check.right.fixed()?) {
            (Relation::Guessed(guess), None, assumed) => Some(Doubt::Undecided(guess, assumed)),
            (Relation::Guessed(guess), Some(found), assumed) if found != assumed => Some(Doubt::Wrong(guess, found)),
            _ => None,
        };
        let (before, from) = dims.checks.split_at(first);
        match doubt(&from[0]) {
            Some(_) => from.iter().filter_map(doubt).filter(|doubt| matches!(doubt, Doubt::Wrong(..))).collect(),
            None => Vec::from_iter(before.iter().rev().find_map(doubt)),
        }
    }

    fn first_failure<'a>(&self, dims: &'a Dims) -> Option<Failure<'a>> {
        dims.checks.iter().find_map(|check| self.failure(check))
    }

    fn failure<'a>(&self, check: &'a Check) -> Option<Failure<'a>> {
        match (self.lookup(check.left), self.lookup(check.right)) {
            (Ok(left), Ok(right)) => (!check.relation.holds(left, right)).then_some((check, Some((left, right)))),
            (Err(Missing::Undefined), _) | (_, Err(Missing::Undefined)) => Some((check, None)),
            _ => None,
        }
    }

    fn lookup(&self, dim: Dim) -> Result<i64, Missing> {
        match dim {
            Dim::Fixed(value) => Ok(value),
            Dim::Expr(id) => self.values.get(id.0 as usize).copied().unwrap_or(Err(Missing::Unbound)),
        }
    }

    /// `None` if a symbol is unbound or the arithmetic overflowed.
    pub fn try_get(&self, dim: Dim) -> Option<i64> {
        self.lookup(dim).ok()
    }

    /// The value of a dim that is known to have one. A backend may call this for every dim of its schedule.
    pub fn get(&self, dim: Dim) -> i64 {
        self.try_get(dim).expect("sizes are validated before they are used")
    }

    /// [`Sizes::get`] for a size, which is never negative.
    pub fn size(&self, dim: Dim) -> usize {
        usize::try_from(self.get(dim)).expect("sizes are validated before they are used")
    }

    /// A whole shape, validated.
    pub fn shape(&self, shape: &[Dim]) -> Result<Vec<usize>> {
        let size = |&dim| self.try_get(dim).and_then(|value| usize::try_from(value).ok());
        let sizes: Option<_> = shape.iter().map(size).collect();
        sizes.ok_or_else(|| error!(Input, "the input shapes make a tensor's size negative, undefined or too large"))
    }
}

impl Check {
    pub(crate) fn undefined(&self) -> String {
        format!("computing {} overflows or divides by zero", self.subject)
    }

    pub(crate) fn failure(&self, left: i64, right: i64) -> String {
        match self.relation {
            Relation::AtLeast => format!("{} must be at least {right}, found {left}", self.subject),
            Relation::Guessed(_) => format!("{} changes from one trip of a loop to the next", self.subject),
            _ => format!("{} do not match: {left} and {right}", self.subject),
        }
    }
}

#[cfg(test)]
mod tests {
    use crate::{DType, Dim, Graph, Op, Range, Relation, Sizes, Tensor};

    /// Evaluating the whole table after each symbol would take minutes.
    #[test]
    fn a_hundred_thousand_symbols_are_bound_one_by_one() {
        let mut graph = Graph::default();
        let symbols: Vec<Dim> = (0..100_000).map(|_| graph.dims.symbol("count")).collect();
        let least = symbols.iter().fold(Dim::Fixed(1 << 20), |least, &symbol| graph.dims.min(least, symbol));
        graph.require(least, Relation::AtLeast, Dim::ONE, "the least count").unwrap();
        let mut sizes = Sizes::new(&graph.dims);
        for (value, &symbol) in (5..).zip(&symbols) {
            sizes.bind(symbol, value);
            sizes.evaluate(&graph.dims).unwrap();
        }
        assert_eq!(sizes.try_get(least), Some(5));
        sizes.bind(symbols[7], 0);
        for _ in 0..2 {
            assert!(sizes.evaluate(&graph.dims).unwrap_err().to_string().ends_with("must be at least 1, found 0"));
        }
    }

    #[test]
    fn a_check_that_overflows_fails() {
        let mut graph = Graph::default();
        let length = graph.dims.symbol("n");
        let x = graph.add_input("x", DType::F32, vec![length]).unwrap();
        let range = Range { start: Dim::Fixed(i64::MAX), step: 1, length: Dim::Fixed(2) };
        let constant = graph.constant(Tensor::zeros(DType::F32, &[3]).unwrap());
        assert!(graph.add(Op::Slice(vec![range]), &[constant]).unwrap_err().to_string().contains("overflows"));

        graph.add(Op::Slice(vec![Range { start: Dim::ZERO, step: 1 << 62, length }]), &[x]).unwrap();
        let mut sizes = Sizes::new(&graph.dims);
        assert!(sizes.evaluate(&graph.dims).is_ok(), "nothing is known yet");
        sizes.bind(length, 5);
        assert!(sizes.evaluate(&graph.dims).unwrap_err().to_string().contains("overflows"));
    }
}
