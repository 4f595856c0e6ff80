//! Epilogues: elementwise arithmetic that runs on an operator's result before it is stored.

use crate::{Binary, Unary};

/// A straight-line f32 program, run once per output element. Its last term is what gets stored. Booleans are 0 or 1.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Chain {
    pub terms: Vec<Term>,
}

/// One value of a [`Chain`]. Indices refer to earlier terms.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Term {
    /// The operator's own result. It is the first term, and only that, except in a `Map`, which has none.
    Result,
    /// An element of the node's operand with this index, of any type, converted to f32.
    Operand(usize),
    Scalar(f32),
    Unary(Unary, usize),
    Binary(Binary, usize, usize),
    /// `(condition, if non-zero, if zero)`.
    Select(usize, usize, usize),
}

impl Chain {
    /// Backends may size fixed tables by these limits.
    pub const MAX_TERMS: usize = 24;
    pub const MAX_OPERANDS: usize = 6;

    pub fn is_empty(&self) -> bool {
        self.terms.is_empty()
    }

    /// The term that reads this one, if only one does.
    pub fn sole_reader(&self, term: usize) -> Option<usize> {
        let mut readers = (0..self.terms.len()).filter(|&index| self.terms[index].arguments().contains(&term));
        readers.next().filter(|_| readers.next().is_none())
    }

    /// What is left to do if the operator's result is already the term `done`. Later terms must depend on the result
    /// through that term alone. Those that it made unnecessary stay, unread.
    pub fn resumed_at(&self, done: usize) -> Self {
        let renamed = |index: usize| if index == done { 0 } else { index };
        let resumed = |&term: &Term| match term {
            Term::Unary(function, a) => Term::Unary(function, renamed(a)),
            Term::Binary(function, a, b) => Term::Binary(function, renamed(a), renamed(b)),
            Term::Select(condition, a, b) => Term::Select(renamed(condition), renamed(a), renamed(b)),
            Term::Result | Term::Operand(_) | Term::Scalar(_) => term,
        };
        Self { terms: if done + 1 < self.terms.len() { self.terms.iter().map(resumed).collect() } else { Vec::new() } }
    }
}

impl Term {
    /// The earlier terms that this one reads.
    pub fn arguments(self) -> Vec<usize> {
        match self {
            Self::Result | Self::Operand(_) | Self::Scalar(_) => vec![],
            Self::Unary(_, a) => vec![a],
            Self::Binary(_, a, b) => vec![a, b],
            Self::Select(condition, a, b) => vec![condition, a, b],
        }
    }
}
