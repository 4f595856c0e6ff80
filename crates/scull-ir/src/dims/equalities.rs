//! Sizes that are nearly always equal, and what becomes of a graph's other sizes if they are taken to be.

use std::collections::BTreeMap;

use super::{Check, Dim, Dims, Expr, ExprId, Function, Relation};

/// What [`Dims::assume_equal`] assumed.
pub struct Equalities {
    /// For each size that is taken to equal a simpler one, the simplest.
    simplest: BTreeMap<Dim, Dim>,
    /// By expression.
    substituted: Vec<Dim>,
}

impl Equalities {
    pub fn are_equal(&self, a: Dim, b: Dim) -> bool {
        root(&self.simplest, a) == root(&self.simplest, b)
    }

    /// The same size, with no broadcast in it and one symbol for all that are equal.
    pub fn substituted(&self, size: Dim) -> Dim {
        size.id().map_or(size, |id| self.substituted[id.0 as usize])
    }
}

fn root(simpler: &BTreeMap<Dim, Dim>, mut size: Dim) -> Dim {
    while let Some(&next) = simpler.get(&size) {
        size = next;
    }
    size
}

impl Dims {
    /// Notes two sizes that meet where either may be 1, which is rare.
    pub fn expect_equal(&mut self, a: Dim, b: Dim) {
        if a != b {
            self.expected.insert((a.min(b), a.max(b)));
        }
    }

    pub fn expects_equalities(&self) -> bool {
        !self.expected.is_empty()
    }

    /// Turns every expectation into a check. Of the symbols, only those in `replaceable` give way to another size.
    ///
    /// What depends on one of the `counts` of non-zeros is not taken to equal what does not. That seldom holds, and would be
    /// found out late in a run.
    pub fn assume_equal(&mut self, replaceable: &[Dim], counts: &[Dim]) -> Equalities {
        let mut is_counted = vec![false; self.exprs.len()];
        counts.iter().filter_map(|count| count.id()).for_each(|id| is_counted[id.0 as usize] = true);
        for (index, expr) in self.exprs.iter().enumerate() {
            is_counted[index] |= expr.operands().into_iter().any(|id| is_counted[id.0 as usize]);
        }
        let are_alike = |pair: [Dim; 2]| matches!(pair.map(|size| size.id().is_some_and(|id| is_counted[id.0 as usize])), [a, b] if a == b);
        let broadcasts = (0..).zip(&self.exprs).filter_map(|(id, expr)| match *expr {
            Expr::Apply(Function::Broadcast, a, b) if are_alike([a, b]) => Some((a, Dim::Expr(ExprId(id)))),
            _ => None,
        });
        let mut simplest = BTreeMap::new();
        for (a, b) in
            broadcasts.chain(std::mem::take(&mut self.expected).into_iter().filter(|&(a, b)| are_alike([a, b])))
        {
            let (a, b) = (root(&simplest, a), root(&simplest, b));
            // Two fixed sizes cannot be equal, so the size between them is 1 and stays a broadcast.
            if a != b && a.max(b).fixed().is_none() {
                simplest.insert(a.max(b), a.min(b));
            }
        }
        // In ascending order, so that each takes a step or two.
        for size in Vec::from_iter(simplest.keys().copied()) {
            let right = root(&simplest, size);
            simplest.insert(size, right);
            let (relation, subject) = (Relation::AssumedEqual, "broadcast sizes");
            self.require(Check { left: size, relation, right, origin: Default::default(), subject });
        }
        let mut equalities = Equalities { simplest, substituted: Vec::new() };
        let replaceable: std::collections::HashSet<Dim> = replaceable.iter().copied().collect();
        for id in (0..self.exprs.len() as u32).map(ExprId) {
            let size = self.substitute(id, replaceable.contains(&Dim::Expr(id)), &equalities);
            equalities.substituted.push(size);
        }
        equalities
    }

    /// `earlier` covers the expressions before this one.
    fn substitute(&mut self, id: ExprId, is_replaceable: bool, earlier: &Equalities) -> Dim {
        let (own, expr) = (Dim::Expr(id), &self.exprs[id.0 as usize]);
        if is_replaceable || matches!(expr, Expr::Apply(Function::Broadcast, ..)) {
            return earlier.simplest.get(&own).map_or(own, |&simplest| earlier.substituted(simplest));
        }
        if expr.operands().into_iter().map(Dim::Expr).all(|operand| earlier.substituted(operand) == operand) {
            return own;
        }
        match expr.clone() {
            Expr::Symbol { .. } => own,
            Expr::Polynomial(terms) => terms.into_iter().fold(Dim::ZERO, |sum, (factors, count)| {
                let factors = factors.into_iter().map(|id| earlier.substituted(Dim::Expr(id)));
                let term = factors.fold(Dim::Fixed(count), |product, factor| self.mul(product, factor));
                self.add(sum, term)
            }),
            Expr::Apply(function, a, b) => {
                let (a, b) = (earlier.substituted(a), earlier.substituted(b));
                match function {
                    Function::Add => self.add(a, b),
                    Function::Mul => self.mul(a, b),
                    Function::FloorDiv => self.floor_div(a, b),
                    Function::Share => self.share(a, b),
                    Function::Min => self.min(a, b),
                    Function::Max => self.max(a, b),
                    _ => self.opaque(function, a, b),
                }
            }
        }
    }
}
