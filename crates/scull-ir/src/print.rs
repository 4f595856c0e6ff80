//! Graphs as text, for tests and for `scull inspect`.

use std::collections::HashMap;
use std::fmt::{self, Write};

use crate::dims::Expr;
use crate::{Chain, Dim, Dims, Graph, Op, Term, ValueId};

impl Dims {
    /// A size as a formula. Deeply nested parts are shown as `..`.
    pub fn show(&self, dim: Dim) -> String {
        self.show_within(dim, 3)
    }

    pub fn show_shape(&self, shape: &[Dim]) -> String {
        format!("[{}]", join(shape.iter().map(|&dim| self.show(dim))))
    }

    fn show_within(&self, dim: Dim, depth: usize) -> String {
        let id = match dim {
            Dim::Fixed(value) => return value.to_string(),
            Dim::Expr(id) => id,
        };
        match &self.exprs[id.0 as usize] {
            Expr::Symbol { name, .. } => name.escape_debug().to_string(),
            _ if depth == 0 => "..".into(),
            Expr::Apply(function, a, b) => {
                format!("{function:?}({}, {})", self.show_within(*a, depth - 1), self.show_within(*b, depth - 1))
            }
            Expr::Polynomial(terms) => {
                let term = |(factors, count): (&Vec<_>, &i64)| {
                    let number = (*count != 1 || factors.is_empty()).then(|| count.to_string());
                    let factors = factors.iter().map(|&id| self.show_within(Dim::Expr(id), depth - 1));
                    number.into_iter().chain(factors).collect::<Vec<_>>().join("*")
                };
                terms.iter().rev().map(term).collect::<Vec<_>>().join("+").replace("+-", "-")
            }
        }
    }
}

fn join(parts: impl Iterator<Item = String>) -> String {
    parts.collect::<Vec<_>>().join(", ")
}

impl Chain {
    /// The names of the functions that the chain applies, in order.
    pub fn function_names(&self) -> Vec<String> {
        let name = |term: &Term| match *term {
            Term::Unary(function, _) => Some(Op::Unary(function).name()),
            Term::Binary(function, ..) => Some(Op::Binary(function).name()),
            Term::Select(..) => Some(Op::Select.name()),
            Term::Result | Term::Operand(_) | Term::Scalar(_) => None,
        };
        self.terms.iter().filter_map(name).collect()
    }
}

/// The attributes that the operands and the result's shape do not show.
fn attributes(op: &Op) -> String {
    match op {
        Op::Unary(function) => format!("{function:?}").trim_start_matches(&op.name()).replace(' ', ""),
        Op::Transpose(axes) => format!("{axes:?}"),
        Op::Concat { axis } | Op::Gather { axis } | Op::GatherElements { axis } => format!("[{axis}]"),
        Op::Reduce { kind, .. } => format!("[{kind:?}]"),
        Op::Norm { kind, .. } => format!("[{kind:?}]"),
        Op::Pool(pool) => format!("[{:?}]", pool.kind),
        Op::Attention(attention) => format!("[{}]", attention.scale),
        _ => String::new(),
    }
}

/// One line per node. Inputs go by name, constants by value or shape, and results are numbered in order.
impl fmt::Display for Graph {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut names: HashMap<ValueId, String> =
            self.inputs.iter().map(|port| (port.value, port.name.escape_debug().to_string())).collect();
        let name = |names: &HashMap<ValueId, String>, id: ValueId| match (names.get(&id), self.scalar_value(id)) {
            (Some(name), _) => name.clone(),
            (None, Some(number)) => (number as f32).to_string(),
            (None, None) => format!("const{}", self.dims.show_shape(&self[id].shape)),
        };
        for node in self.nodes() {
            let inputs = join(node.inputs.iter().map(|&id| name(&names, id)));
            let mut line = format!("{}{}({inputs})", node.op.name(), attributes(&node.op));
            if !node.epilogue.is_empty() {
                let operands = join(node.operands.iter().map(|&id| name(&names, id)));
                write!(line, " + {}({operands})", node.epilogue.function_names().join("."))?;
            }
            for &output in &node.outputs {
                let number = format!("%{}", names.len() - self.inputs.len());
                write!(f, "{number}: {}{} ", self[output].dtype, self.dims.show_shape(&self[output].shape))?;
                names.insert(output, number);
            }
            writeln!(f, "= {line}")?;
            for body in node.op.bodies() {
                body.0.to_string().lines().try_for_each(|line| writeln!(f, "    {line}"))?;
            }
        }
        writeln!(f, "return {}", join(self.outputs.iter().map(|port| name(&names, port.value))))
    }
}
