//! What a name or a number stands for while a graph is read.

use scull_ir::{Dim, Result, ValueId, bail};

/// The default is a variable that nothing has written.
#[derive(Clone, Default)]
pub struct Variable {
    pub kind: Kind,
    pub values: Vec<ValueId>,
}

#[derive(Clone, Copy, Default, PartialEq)]
pub enum Kind {
    /// A tensor, or in PIR a list of them.
    #[default]
    Tensors,
    /// A tensor, then the offsets of the sequences in its rows. `longest` saves reading their greatest length again.
    Sequences { longest: Option<Dim> },
    /// One of the IR's lists, or none until the first write shows what its elements are.
    Array,
    /// The real parts, then the imaginary ones.
    Complex,
}

impl From<Vec<ValueId>> for Variable {
    fn from(values: Vec<ValueId>) -> Self {
        Self { kind: Kind::Tensors, values }
    }
}

impl From<ValueId> for Variable {
    fn from(value: ValueId) -> Self {
        vec![value].into()
    }
}

impl Variable {
    pub const EMPTY_ARRAY: Self = Self { kind: Kind::Array, values: Vec::new() };

    pub fn of_array(list: ValueId) -> Self {
        Self { kind: Kind::Array, values: vec![list] }
    }

    pub fn sequences(rows: ValueId, offsets: ValueId, longest: Option<Dim>) -> Self {
        Self { kind: Kind::Sequences { longest }, values: vec![rows, offsets] }
    }

    /// Only `assign` may read such a variable: that is how a branch passes on one that it does not write.
    pub fn is_unset(&self) -> bool {
        self.values.is_empty() && !self.is_array()
    }

    pub fn is_array(&self) -> bool {
        self.kind == Kind::Array
    }

    /// The tensors that an operator sees: neither offsets nor an array's list.
    pub fn tensors(&self) -> &[ValueId] {
        match self.kind {
            Kind::Tensors => &self.values,
            Kind::Sequences { .. } => &self.values[..1],
            Kind::Array | Kind::Complex => &[],
        }
    }

    pub fn tensor(&self) -> Result<ValueId> {
        match self.tensors() {
            &[value] => Ok(value),
            _ if self.is_array() => bail!(Unsupported, "expected a tensor, found a tensor array"),
            _ if self.kind == Kind::Complex => bail!(Unsupported, "it is complex: take its parts, or use as_real"),
            values => bail!(Model, "expected one tensor, found {}", values.len()),
        }
    }

    pub fn offsets(&self) -> Option<ValueId> {
        matches!(self.kind, Kind::Sequences { .. }).then(|| self.values[1])
    }

    /// Another tensor of as many rows, in the same sequences.
    pub fn with_rows(&self, rows: ValueId) -> Self {
        self.offsets().map_or(rows.into(), |offsets| Self { kind: self.kind, values: vec![rows, offsets] })
    }

    pub fn array(&self) -> Option<ValueId> {
        self.values.first().copied().filter(|_| self.is_array())
    }
}
