//! The numbers that a graph's symbolic sizes take in one run.

use crate::dims::Expr;
use crate::{Check, Dim, Dims, Relation, Result, error};

/// A value for every expression of one [`Dims`] table whose symbols are bound.
#[derive(Clone, Debug, Default)]
pub struct Sizes {
    values: Vec<Option<i64>>,
}

impl Sizes {
    /// No symbol bound yet.
    pub fn new(dims: &Dims) -> Self {
        Self { values: vec![None; dims.exprs.len()] }
    }

    /// Forgets every value, keeping the allocation.
    pub fn clear(&mut self) {
        self.values.fill(None);
    }

    /// Gives a symbol its value; a fixed size is left alone. Call [`Sizes::evaluate`] afterwards.
    pub fn bind(&mut self, symbol: Dim, value: i64) {
        if let Dim::Expr(id) = symbol {
            self.values[id.0 as usize] = Some(value);
        }
    }

    /// Binds the symbols of a shape that is made of symbols and fixed sizes.
    pub fn bind_shape(&mut self, shape: &[Dim], actual: &[usize]) {
        for (&dim, &size) in shape.iter().zip(actual) {
            self.bind(dim, size as i64);
        }
    }

    /// Computes every expression whose symbols are bound, and runs the checks on them.
    pub fn evaluate(&mut self, dims: &Dims) -> Result<()> {
        self.values.resize(dims.exprs.len(), None);
        for (index, expr) in dims.exprs.iter().enumerate() {
            self.values[index] = match expr {
                Expr::Symbol { .. } => continue,
                Expr::Polynomial(terms) => terms.iter().try_fold(0i64, |sum, (factors, &count)| {
                    let term = factors.iter().try_fold(count, |term, id| term.checked_mul(self.values[id.0 as usize]?));
                    sum.checked_add(term?)
                }),
                Expr::Apply(function, a, b) => {
                    self.try_get(*a).zip(self.try_get(*b)).and_then(|(a, b)| function.apply(a, b))
                }
            };
        }
        let Some((check, left, right)) = self.first_failure(dims) else { return Ok(()) };
        Err(error!(Input, "{}: {}", check.origin, check.failure(left, right)))
    }

    /// Whether [`Sizes::evaluate`] failed only because a size that was assumed equal to another broadcasts instead.
    pub fn needs_exact_broadcasting(&self, dims: &Dims) -> bool {
        self.first_failure(dims)
            .is_some_and(|(check, left, right)| check.relation == Relation::AssumedEqual && (left == 1 || right == 1))
    }

    fn first_failure<'a>(&self, dims: &'a Dims) -> Option<(&'a Check, i64, i64)> {
        dims.checks.iter().find_map(|check| {
            let (left, right) = (self.try_get(check.left)?, self.try_get(check.right)?);
            (!check.relation.holds(left, right)).then_some((check, left, right))
        })
    }

    /// `None` if a symbol is unbound or the arithmetic overflowed.
    pub fn try_get(&self, dim: Dim) -> Option<i64> {
        match dim {
            Dim::Fixed(value) => Some(value),
            Dim::Expr(id) => self.values.get(id.0 as usize).copied().flatten(),
        }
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
    pub(crate) fn failure(&self, left: i64, right: i64) -> String {
        match self.relation {
            Relation::AtLeast => format!("{} must be at least {right}, found {left}", self.subject),
            _ => format!("{} do not match: {left} and {right}", self.subject),
        }
    }
}
