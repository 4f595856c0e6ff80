//! Symbolic sizes: interned polynomials over symbols and a few opaque functions.
//!
//! The algebra is weak on purpose. Equal [`Dim`]s are equal numbers, but unequal ones may be too; whatever a graph
//! needs and the algebra cannot prove becomes a [`Check`] that runs when a shape arrives.

mod equalities;
#[cfg(test)]
mod tests;

use std::collections::{BTreeMap, BTreeSet, HashMap, HashSet};
use std::sync::Arc;

pub use equalities::Equalities;

/// A size or index that is either known now or computed from the input shapes.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub enum Dim {
    Fixed(i64),
    Expr(ExprId),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct ExprId(pub(crate) u32);

pub type Shape = Vec<Dim>;

impl Dim {
    pub const ZERO: Self = Self::Fixed(0);
    pub const ONE: Self = Self::Fixed(1);

    pub fn fixed(self) -> Option<i64> {
        match self {
            Self::Fixed(value) => Some(value),
            Self::Expr(_) => None,
        }
    }

    fn id(self) -> Option<ExprId> {
        match self {
            Self::Fixed(_) => None,
            Self::Expr(id) => Some(id),
        }
    }

    /// The value of a fixed, non-negative size.
    pub fn size(self) -> Option<usize> {
        self.fixed().and_then(|value| usize::try_from(value).ok())
    }
}

impl From<usize> for Dim {
    fn from(size: usize) -> Self {
        Self::Fixed(i64::try_from(size).unwrap_or(i64::MAX))
    }
}

/// Coefficients by sorted list of factors. The empty list is the constant term, and no coefficient is zero.
type Polynomial = BTreeMap<Vec<ExprId>, i64>;

/// Polynomials that could grow past this many terms or factors stay opaque, which bounds the work per operation.
const MAX_TERMS: usize = 16;

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Expr {
    Symbol { serial: usize, name: Arc<str>, signed: bool },
    Polynomial(Polynomial),
    Apply(Function, Dim, Dim),
}

impl Expr {
    /// The earlier expressions that this one is made of, perhaps with repeats.
    fn operands(&self) -> Vec<ExprId> {
        match self {
            Self::Symbol { .. } => Vec::new(),
            Self::Polynomial(terms) => terms.keys().flatten().copied().collect(),
            Self::Apply(_, a, b) => a.id().into_iter().chain(b.id()).collect(),
        }
    }
}

/// What must be looked at again when an expression's value changes.
#[derive(Clone, Debug, Default)]
pub(crate) struct Readers {
    pub exprs: Vec<ExprId>,
    pub checks: Vec<usize>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Function {
    Add,
    Mul,
    FloorDiv,
    Share,
    Min,
    Max,
    Broadcast,
    /// The second operand holds the bits of an f32.
    Scale,
    /// The second operand holds the bits of an f64.
    WideScale,
}

impl Function {
    /// `None` on overflow or division by zero.
    pub(crate) fn apply(self, a: i64, b: i64) -> Option<i64> {
        match self {
            Self::Add => a.checked_add(b),
            Self::Mul => a.checked_mul(b),
            Self::FloorDiv => a.checked_div(b).map(|q| q - i64::from(a % b != 0 && (a < 0) != (b < 0))),
            Self::Share => Self::FloorDiv.apply(a, b.max(1)),
            Self::Min => Some(a.min(b)),
            Self::Max => Some(a.max(b)),
            Self::Broadcast => Some(if a == 1 { b } else { a }),
            Self::Scale => Some((a as f32 * f32::from_bits(b as u32)).floor() as i64),
            Self::WideScale => Some((a as f64 * f64::from_bits(b as u64)).floor() as i64),
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Relation {
    Equal,
    AtLeast,
    /// Inputs that break this may well be valid, but need the graph as it was before [`Dims::assume_equal`].
    AssumedEqual,
    /// The left size equals the right one or is 1.
    BroadcastsTo,
    /// The two are equal, unless the model must be imported again with the left size as this guess.
    Guessed(Guess),
}

/// Names a place where a rank or an attribute depends on a number that only a run knows, and the importer assumed one.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct Guess(pub u64);

/// A condition on the input shapes.
#[derive(Clone, Debug)]
pub struct Check {
    pub left: Dim,
    pub relation: Relation,
    pub right: Dim,
    /// The model's node that needs it.
    pub origin: Arc<str>,
    /// What is compared, such as "channel counts".
    pub subject: &'static str,
}

impl Relation {
    pub fn holds(self, left: i64, right: i64) -> bool {
        match self {
            Self::Equal | Self::AssumedEqual | Self::Guessed(_) => left == right,
            Self::AtLeast => left >= right,
            Self::BroadcastsTo => left == right || left == 1,
        }
    }
}

/// The expressions and checks of one graph. An expression refers only to earlier ones.
#[derive(Clone, Debug, Default)]
pub struct Dims {
    pub(crate) exprs: Vec<Expr>,
    /// By expression.
    pub(crate) readers: Vec<Readers>,
    ids: HashMap<Expr, ExprId>,
    /// Every pass infers every shape again, so nearly all sums and products have been worked out before.
    results: HashMap<(Function, Dim, Dim), Dim>,
    nonnegative: Vec<bool>,
    /// Expressions that hold arithmetic on fixed numbers which overflows or divides by zero.
    undefined: HashSet<Dim>,
    pub(crate) checks: Vec<Check>,
    checked: HashSet<(Dim, Relation, Dim)>,
    /// See [`Dims::expect_equal`].
    expected: BTreeSet<(Dim, Dim)>,
}

impl Dims {
    /// A fresh size, never negative.
    pub fn symbol(&mut self, name: &str) -> Dim {
        self.intern(Expr::Symbol { serial: self.exprs.len(), name: name.into(), signed: false })
    }

    /// A fresh integer that is read from data, and so may be negative.
    pub fn signed_symbol(&mut self, name: &str) -> Dim {
        self.intern(Expr::Symbol { serial: self.exprs.len(), name: name.into(), signed: true })
    }

    pub fn add(&mut self, a: Dim, b: Dim) -> Dim {
        match (a, b) {
            (Dim::ZERO, other) | (other, Dim::ZERO) => other,
            _ => self.remembered(Function::Add, a, b, Self::expanded_sum),
        }
    }

    pub fn mul(&mut self, a: Dim, b: Dim) -> Dim {
        match (a, b) {
            (Dim::ONE, other) | (other, Dim::ONE) => other,
            _ => self.remembered(Function::Mul, a, b, Self::expanded_product),
        }
    }

    fn remembered(&mut self, function: Function, a: Dim, b: Dim, compute: fn(&mut Self, Dim, Dim) -> Dim) -> Dim {
        if let (Dim::Fixed(_), Dim::Fixed(_)) = (a, b) {
            return self.opaque(function, a, b);
        }
        if let Some(&result) = self.results.get(&(function, a, b)) {
            return result;
        }
        let result = compute(self, a, b);
        self.results.insert((function, a, b), result);
        result
    }

    fn expanded_sum(&mut self, a: Dim, b: Dim) -> Dim {
        let mut sum = self.polynomial(a);
        let fits = self.polynomial(b).into_iter().all(|(factors, count)| accumulate(&mut sum, factors, count));
        if fits && sum.len() <= MAX_TERMS { self.intern_polynomial(sum) } else { self.opaque(Function::Add, a, b) }
    }

    pub fn sub(&mut self, a: Dim, b: Dim) -> Dim {
        let negated = self.mul(b, Dim::Fixed(-1));
        self.add(a, negated)
    }

    fn expanded_product(&mut self, a: Dim, b: Dim) -> Dim {
        let (left, right) = (self.polynomial(a), self.polynomial(b));
        let mut product = Polynomial::new();
        for (x, m) in &left {
            for (y, n) in &right {
                let mut factors = [x.as_slice(), y].concat();
                factors.sort();
                let fits = factors.len() <= MAX_TERMS && product.len() < MAX_TERMS;
                if !(fits && m.checked_mul(*n).is_some_and(|count| accumulate(&mut product, factors, count))) {
                    return self.opaque(Function::Mul, a, b);
                }
            }
        }
        self.intern_polynomial(product)
    }

    pub fn product(&mut self, sizes: &[Dim]) -> Dim {
        sizes.iter().fold(Dim::ONE, |product, &size| self.mul(product, size))
    }

    /// Division rounding down. Common symbolic factors cancel, even though they could be zero: that is what lets an
    /// empty batch pass through a reshape with an inferred size.
    pub fn floor_div(&mut self, a: Dim, b: Dim) -> Dim {
        match b {
            Dim::Fixed(divisor) if divisor > 0 => self.floor_div_fixed(a, divisor),
            _ => self.exact_div(a, b).unwrap_or_else(|| self.opaque(Function::FloorDiv, a, b)),
        }
    }

    /// The size that a reshape infers: as [`Self::floor_div`], but any size will do if `given` is zero.
    pub fn share(&mut self, total: Dim, given: Dim) -> Dim {
        match given {
            Dim::Fixed(given) => self.floor_div_fixed(total, given.max(1)),
            _ => self.exact_div(total, given).unwrap_or_else(|| self.opaque(Function::Share, total, given)),
        }
    }

    /// Division rounding up, by a positive number.
    pub fn ceil_div(&mut self, a: Dim, b: Dim) -> Dim {
        let slack = self.sub(b, Dim::ONE);
        let raised = self.add(a, slack);
        self.floor_div(raised, b)
    }

    fn floor_div_fixed(&mut self, a: Dim, divisor: i64) -> Dim {
        // (divisor * whole + rest) / divisor = whole + rest / divisor, with the constant in `rest` in 0..divisor, so
        // that the same size reached through different paddings gets the same expression.
        let (mut whole, mut rest) = (Polynomial::new(), Polynomial::new());
        for (factors, count) in self.polynomial(a) {
            let quotient = if factors.is_empty() || count % divisor == 0 { count.div_euclid(divisor) } else { 0 };
            let remainder = if quotient == 0 { count } else { count.rem_euclid(divisor) };
            accumulate(&mut whole, factors.clone(), quotient);
            accumulate(&mut rest, factors, remainder);
        }
        let (whole, rest) = (self.intern_polynomial(whole), self.intern_polynomial(rest));
        let fraction = self.opaque(Function::FloorDiv, rest, Dim::Fixed(divisor));
        self.add(whole, fraction)
    }

    /// `a / b`, if the algebra can show that there is no remainder.
    pub fn exact_div(&mut self, a: Dim, b: Dim) -> Option<Dim> {
        // Long division, with terms ordered by degree first so that the leading term shrinks on every round.
        let leading = |p: &Polynomial| p.iter().max_by_key(|(f, _)| (f.len(), *f)).map(|(f, n)| (f.clone(), *n));
        let (divisor_factors, divisor_count) = leading(&self.polynomial(b))?;
        let (mut quotient, mut rest) = (Dim::ZERO, a);
        for _ in 0..=MAX_TERMS {
            let Some((mut factors, count)) = leading(&self.polynomial(rest)) else { return Some(quotient) };
            for factor in &divisor_factors {
                factors.remove(factors.iter().position(|other| other == factor)?);
            }
            if count.checked_rem(divisor_count)? != 0 {
                return None;
            }
            let term = self.intern_polynomial(Polynomial::from([(factors, count / divisor_count)]));
            let taken = self.mul(term, b);
            (quotient, rest) = (self.add(quotient, term), self.sub(rest, taken));
        }
        None
    }

    pub fn min(&mut self, a: Dim, b: Dim) -> Dim {
        match (self.is_at_least(a, b), self.is_at_least(b, a)) {
            (true, _) => b,
            (_, true) => a,
            _ => self.opaque(Function::Min, a.min(b), a.max(b)),
        }
    }

    pub fn max(&mut self, a: Dim, b: Dim) -> Dim {
        match (self.is_at_least(a, b), self.is_at_least(b, a)) {
            (true, _) => a,
            (_, true) => b,
            _ => self.opaque(Function::Max, a.min(b), a.max(b)),
        }
    }

    /// `floor(a * factor)` in f32 arithmetic, as ONNX Runtime and Paddle before 3.3 size a resized image.
    pub fn scale(&mut self, a: Dim, factor: f32) -> Dim {
        if factor.fract() == 0.0 && factor.abs() < 1e6 {
            return self.mul(a, Dim::Fixed(factor as i64));
        }
        self.opaque(Function::Scale, a, Dim::Fixed(factor.to_bits().into()))
    }

    /// [`Dims::scale`] in f64 arithmetic.
    pub fn wide_scale(&mut self, a: Dim, factor: f64) -> Dim {
        if factor.fract() == 0.0 && factor.abs() < 1e6 {
            return self.mul(a, Dim::Fixed(factor as i64));
        }
        self.opaque(Function::WideScale, a, Dim::Fixed(factor.to_bits() as i64))
    }

    /// Whichever of two sizes is not 1.
    pub(crate) fn broadcast(&mut self, a: Dim, b: Dim) -> Dim {
        let covers = |&(whole, part): &(Dim, Dim)| self.checked.contains(&(part, Relation::BroadcastsTo, whole));
        let known = [(a, b), (b, a)].into_iter().find(covers);
        known.map_or_else(|| self.opaque(Function::Broadcast, a.min(b), a.max(b)), |(whole, _)| whole)
    }

    /// Whether `a >= b` can be shown for all inputs.
    pub fn is_at_least(&mut self, a: Dim, b: Dim) -> bool {
        if let (Dim::Fixed(a), Dim::Fixed(b)) = (a, b) {
            return a >= b;
        }
        let difference = self.sub(a, b);
        self.is_nonnegative(difference)
    }

    /// Whether `dim >= 0` can be shown for all inputs that pass the checks.
    pub fn is_nonnegative(&self, dim: Dim) -> bool {
        match dim {
            Dim::Fixed(value) => value >= 0,
            Dim::Expr(id) => self.nonnegative[id.0 as usize],
        }
    }

    /// The largest number that is known to divide a size. Zero, which everything divides, gives 0.
    pub fn known_factor(&self, dim: Dim) -> u64 {
        self.polynomial(dim).into_values().map(i64::unsigned_abs).fold(0, |mut a, mut b| {
            while b != 0 {
                (a, b) = (b, a % b);
            }
            a
        })
    }

    /// Tells the sizes that are made from any of `symbols`.
    pub fn dependence_on(&self, symbols: &[Dim]) -> impl Fn(Dim) -> bool + use<> {
        let mut depends = vec![false; self.exprs.len()];
        symbols.iter().filter_map(|symbol| symbol.id()).for_each(|id| depends[id.0 as usize] = true);
        for (index, expr) in self.exprs.iter().enumerate() {
            depends[index] |= expr.operands().into_iter().any(|id| depends[id.0 as usize]);
        }
        move |size| size.id().is_some_and(|id| depends[id.0 as usize])
    }

    /// Expressions whose values decide those of `sizes`: the symbols behind them, or the sizes themselves if those lie
    /// far away. So a long chain of sizes, each made from the last, is not walked again for every link.
    pub fn determinants(&self, sizes: &[Dim]) -> Vec<Dim> {
        let own: Vec<ExprId> = sizes.iter().filter_map(|size| size.id()).collect();
        let (mut seen, mut symbols, mut pending) = (HashSet::new(), Vec::new(), own.clone());
        while let Some(id) = pending.pop() {
            if seen.len() > 8 * own.len() {
                return own.into_iter().map(Dim::Expr).collect();
            }
            match &self.exprs[id.0 as usize] {
                _ if !seen.insert(id) => {}
                Expr::Symbol { .. } => symbols.push(Dim::Expr(id)),
                expr => pending.extend(expr.operands()),
            }
        }
        symbols.sort();
        symbols
    }

    /// Adds some sizes to a set, with all that they are computed from.
    pub(crate) fn reach(&self, sizes: impl IntoIterator<Item = Dim>, reached: &mut HashSet<Dim>) {
        let mut pending = Vec::from_iter(sizes);
        while let Some(size) = pending.pop() {
            if let Some(id) = size.id().filter(|_| reached.insert(size)) {
                pending.extend(self.exprs[id.0 as usize].operands().into_iter().map(Dim::Expr));
            }
        }
    }

    /// The sizes that the importer's guesses are about.
    pub(crate) fn guessed(&self) -> impl Iterator<Item = Dim> {
        self.checks.iter().filter(|check| matches!(check.relation, Relation::Guessed(_))).map(|check| check.left)
    }

    /// Makes a guess's check fail, and forgets those after it. Gives whether there is such a guess.
    pub(crate) fn stop_at(&mut self, guess: Guess) -> bool {
        let Some(place) = self.checks.iter().position(|check| check.relation == Relation::Guessed(guess)) else {
            return false;
        };
        self.checks[place].right = Dim::Fixed(i64::MIN);
        for check in &mut self.checks[place + 1..] {
            self.checked.remove(&(check.left, check.relation, check.right));
            (check.left, check.relation, check.right) = (Dim::ONE, Relation::Equal, Dim::ONE);
        }
        true
    }

    pub(crate) fn is_undefined(&self, dim: Dim) -> bool {
        self.undefined.contains(&dim)
    }

    /// Records a check, unless it is known to hold. Returns false if it is known to fail.
    pub(crate) fn require(&mut self, check: Check) -> bool {
        if let (Dim::Fixed(left), Dim::Fixed(right)) = (check.left, check.right) {
            return check.relation.holds(left, right);
        }
        let at_least = check.relation == Relation::AtLeast;
        if check.left == check.right || (at_least && self.is_at_least(check.left, check.right)) {
            return true;
        }
        if let (true, Dim::Expr(id)) = (at_least && self.is_nonnegative(check.right), check.left) {
            self.nonnegative[id.0 as usize] = true;
        }
        if self.checked.insert((check.left, check.relation, check.right)) {
            for id in check.left.id().into_iter().chain(check.right.id()) {
                self.readers[id.0 as usize].checks.push(self.checks.len());
            }
            self.checks.push(check);
        }
        true
    }

    fn opaque(&mut self, function: Function, a: Dim, b: Dim) -> Dim {
        let folded = a.fixed().zip(b.fixed()).and_then(|(a, b)| function.apply(a, b));
        folded.map_or_else(|| self.intern(Expr::Apply(function, a, b)), Dim::Fixed)
    }

    fn polynomial(&self, dim: Dim) -> Polynomial {
        match dim {
            Dim::Fixed(0) => Polynomial::new(),
            Dim::Fixed(value) => Polynomial::from([(vec![], value)]),
            Dim::Expr(id) => match &self.exprs[id.0 as usize] {
                Expr::Polynomial(polynomial) => polynomial.clone(),
                _ => Polynomial::from([(vec![id], 1)]),
            },
        }
    }

    fn intern_polynomial(&mut self, polynomial: Polynomial) -> Dim {
        match polynomial.first_key_value().map(|(factors, &count)| (factors.as_slice(), count, polynomial.len())) {
            None => Dim::ZERO,
            Some(([], value, 1)) => Dim::Fixed(value),
            Some((&[id], 1, 1)) => Dim::Expr(id),
            _ => self.intern(Expr::Polynomial(polynomial)),
        }
    }

    fn intern(&mut self, expr: Expr) -> Dim {
        if let Some(&id) = self.ids.get(&expr) {
            return Dim::Expr(id);
        }
        let nonnegative = match &expr {
            Expr::Symbol { signed, .. } => !signed,
            Expr::Polynomial(terms) => {
                terms.iter().all(|(ids, &count)| count > 0 && ids.iter().all(|id| self.nonnegative[id.0 as usize]))
            }
            Expr::Apply(Function::Max, a, b) => self.is_nonnegative(*a) || self.is_nonnegative(*b),
            Expr::Apply(Function::Scale, a, bits) => self.is_nonnegative(*a) && *bits < Dim::Fixed(1 << 31),
            Expr::Apply(_, a, b) => self.is_nonnegative(*a) && self.is_nonnegative(*b),
        };
        let (id, operands) = (ExprId(self.exprs.len() as u32), expr.operands());
        let undefined = matches!(expr, Expr::Apply(_, Dim::Fixed(_), Dim::Fixed(_)))
            || operands.iter().any(|&operand| self.is_undefined(Dim::Expr(operand)));
        operands.iter().for_each(|operand| self.readers[operand.0 as usize].exprs.push(id));
        self.readers.push(Readers::default());
        self.undefined.extend(undefined.then_some(Dim::Expr(id)));
        self.ids.insert(expr.clone(), id);
        self.exprs.push(expr);
        self.nonnegative.push(nonnegative && !undefined);
        Dim::Expr(id)
    }
}

/// Adds one term. Returns false on overflow.
fn accumulate(polynomial: &mut Polynomial, factors: Vec<ExprId>, count: i64) -> bool {
    let total = polynomial.remove(&factors).unwrap_or(0).checked_add(count);
    if let Some(total) = total.filter(|&total| total != 0) {
        polynomial.insert(factors, total);
    }
    total.is_some()
}
