//! Lowerings that no model format owns: the operators that formats have in common, spelled in the IR's operator set.

mod algebra;
mod array;
mod attention;
mod axes;
mod control;
mod determinant;
mod distinct;
mod einsum;
mod fourier;
mod functions;
mod grid;
mod halves;
mod index;
mod math;
mod norms;
mod order;
mod quantized;
mod recurrent;
mod resample;
mod scan;
mod shape;
mod spatial;
mod symbolic;
mod term;
mod windows;

use std::collections::HashMap;
use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};
use std::rc::Rc;

use scull_ir::{Binary, DType, Dim, Error, Graph, Label, Op, Result, Shape, Tensor, Unary, ValueId};
use scull_ir::{Guess, Limit, Relation, ensure, error};

use crate::variant::Guesses;

pub use array::Contents;
pub use attention::{Reach, Scoring, Stage};
pub use distinct::Distinct;
pub use index::Bounds;
pub use quantized::{Blocked, Quantization};
pub use recurrent::Layer;
pub use resample::{Filter, Placement, Resampling};
pub use spatial::{Divisor, Layout, Padding, Rounding, TransposedSize, Window};
pub use term::{Term, term};

const MAX_INPUTS: usize = 10_000;

/// A graph under construction. Its methods mirror the graph's own, but keep small constants folded and shape
/// arithmetic symbolic, so that either can become an operator's attribute.
#[derive(Default)]
pub struct Builder {
    pub graph: Graph,
    /// The elements of small tensors that depend on the input shapes alone.
    symbolic: HashMap<ValueId, Vec<Dim>>,
    /// The f32 values that the model declares as f16 or bf16, with that type.
    halves: HashMap<ValueId, DType>,
    pub contents: HashMap<ValueId, Contents>,
    /// What each value that is dequantised in blocks was made of.
    pub blocked: HashMap<ValueId, Blocked>,
    depth: usize,
    /// How many were read and added, together. A loop's body can be lowered more than once.
    nodes: usize,
    guesses: Rc<Guesses>,
    /// A hash of the names of the model's node and of those around it, which is the same in every import. Its
    /// guesses count on from there.
    place: u64,
}

/// The type that a model's type is computed in. Narrowing is the precision policy's choice, not the file's.
pub fn computed_type(dtype: DType) -> DType {
    if matches!(dtype, DType::F16 | DType::BF16) { DType::F32 } else { dtype }
}

/// An axis that may count from the end.
pub fn axis(index: i64, rank: usize) -> Result<usize> {
    let position = if index < 0 { index + rank as i64 } else { index };
    let position = usize::try_from(position).ok().filter(|&position| position < rank);
    position.ok_or_else(|| error!(Model, "axis {index} is outside a tensor of rank {rank}"))
}

/// Distinct axes that may count from the end, in the order given.
pub fn axes(indices: &[i64], rank: usize) -> Result<Vec<usize>> {
    Limit::Rank.check(rank)?;
    let mut positions = Vec::new();
    for &index in indices {
        let position = axis(index, rank)?;
        ensure!(!positions.contains(&position), Model, "axis {index} is listed twice");
        positions.push(position);
    }
    Ok(positions)
}

/// A number of axes or parts.
pub fn count(number: i64) -> Result<usize> {
    usize::try_from(number).map_err(|_| error!(Model, "expected a count, found {number}"))
}

pub fn fixed(values: &[i64]) -> Vec<Dim> {
    values.iter().map(|&value| Dim::Fixed(value)).collect()
}

/// The inverse of [`fixed`], if every size is.
pub fn known(sizes: &[Dim]) -> Option<Vec<i64>> {
    sizes.iter().map(|size| size.fixed()).collect()
}

/// Fails with one line that names each unsupported operator once.
pub fn refuse_operators(mut names: Vec<String>) -> Result<()> {
    names.sort();
    names.dedup();
    let plural = if names.len() == 1 { "" } else { "s" };
    ensure!(names.is_empty(), Unsupported, "unsupported operator{plural}: {}", names.join(", "));
    Ok(())
}

impl Builder {
    pub fn guessing(guesses: Rc<Guesses>) -> Self {
        Self { guesses, ..Self::default() }
    }

    /// Takes a number to be the first of the `likely` ones, unless a run has shown otherwise.
    pub fn guess(&mut self, number: Dim, likely: [i64; 2], subject: &'static str) -> Result<i64> {
        if let Some(fixed) = number.fixed() {
            return Ok(fixed);
        }
        self.place = self.place.wrapping_add(1);
        let guess = Guess(self.place);
        let (known, mut made) = (self.guesses.known.get(&guess).copied(), self.guesses.made.borrow_mut());
        if known.is_none() && made.last() != Some(&(guess, likely[1])) {
            made.push((guess, likely[1]));
        }
        let assumed = known.unwrap_or(likely[0]);
        self.graph.require(number, Relation::Guessed(guess), Dim::Fixed(assumed), subject).map(|()| assumed)
    }

    pub fn lists_faults(&self) -> bool {
        self.guesses.faults.is_some()
    }

    /// Gives the error back, unless faults are listed. Then `stand_in` takes the place of the node's results, which may
    /// make later nodes inconsistent, so only what is unsupported counts.
    pub fn tolerate(&self, error: Error, stand_in: Option<ValueId>) -> Result<ValueId> {
        let Some(faults) = &self.guesses.faults else { return Err(error) };
        let (origin, text) = (&*self.graph.origin, error.to_string());
        if error.kind() == scull_ir::ErrorKind::Unsupported {
            faults.borrow_mut().push(if text.starts_with(origin) { text } else { format!("{origin}: {text}") });
        }
        stand_in.ok_or(error)
    }

    pub fn finish(mut self) -> Graph {
        self.graph.remove_dead_nodes();
        self.graph
    }

    /// Lowers one of the model's nodes, so that what it adds and any error bear its name.
    pub fn node<T>(&mut self, operator: &str, name: &str, lower: impl FnOnce(&mut Self) -> Result<T>) -> Result<T> {
        self.count_node()?;
        let origin: std::sync::Arc<str> = format!("{operator} '{name}'").into();
        self.graph.origin = origin.clone();
        let around = self.place;
        self.place = BuildHasherDefault::<DefaultHasher>::new().hash_one((around, &origin));
        let lowered = lower(self);
        self.place = around;
        lowered.map_err(|error| {
            let escaped = Error::new(error.kind(), &origin).to_string();
            if error.to_string().starts_with(&escaped) { error } else { error.at(origin) }
        })
    }

    pub fn count_node(&mut self) -> Result<()> {
        self.nodes += 1;
        Limit::Nodes.check(self.nodes)
    }

    /// Records which of the model's tensors a computed float value is. The first name stays.
    pub fn label(&mut self, value: ValueId, name: &str) {
        let known = &self.graph[value];
        if known.dtype.is_float() && known.producer.is_some() && known.label.is_none() {
            self.graph.set_label(value, Label { name: name.into(), axes: None });
        }
    }

    /// A negative size is dynamic, and gets a symbol of its own.
    pub fn input(&mut self, name: &str, dtype: DType, sizes: &[i64]) -> Result<ValueId> {
        ensure!(
            self.graph.inputs.len() < MAX_INPUTS,
            Unsupported,
            "the model is over the limit of {MAX_INPUTS} inputs"
        );
        ensure!(self.graph.inputs.iter().all(|port| port.name != name), Model, "two inputs are named '{name}'");
        let size = |(axis, &size): (usize, &i64)| match size {
            ..0 => self.graph.dims.symbol(&format!("{name}.{axis}")),
            _ => Dim::Fixed(size),
        };
        let shape = sizes.iter().enumerate().map(size).collect();
        let value = self.graph.add_input(name, dtype, shape)?;
        self.node("input", name, |b| b.widened(value))
    }

    pub fn output(&mut self, name: &str, value: ValueId, declared: Option<DType>) -> Result<()> {
        let dtype = declared.filter(|&dtype| computed_type(dtype) == self.dtype(value)).unwrap_or(self.dtype(value));
        let value = self.node("output", name, |b| b.cast(value, dtype))?;
        self.graph.add_output(name, value);
        Ok(())
    }

    pub fn constant(&mut self, tensor: Tensor) -> Result<ValueId> {
        let value = self.graph.constant(tensor);
        self.widened(value)
    }

    pub fn scalar(&mut self, dtype: DType, number: f64) -> Result<ValueId> {
        self.graph.scalar(dtype, number)
    }

    /// Standard normal values, or uniform ones between 0 and 1. With a seed, every run gives the same.
    pub fn noise(&mut self, seed: Option<i64>, normal: bool, shape: Shape, dtype: DType) -> Result<ValueId> {
        let seed = match seed {
            Some(seed) => self.constant(Tensor::from_slice(&[1], &[seed])?)?,
            None => self.add(Op::Seed, &[])?,
        };
        self.add(Op::Noise { normal, shape }, &[seed]).and_then(|values| self.cast(values, dtype))
    }

    pub fn shape(&self, value: ValueId) -> Shape {
        self.graph[value].shape.clone()
    }

    pub fn rank(&self, value: ValueId) -> usize {
        self.graph.rank(value)
    }

    pub fn dtype(&self, value: ValueId) -> DType {
        self.graph[value].dtype
    }

    pub fn add(&mut self, op: Op, inputs: &[ValueId]) -> Result<ValueId> {
        self.count_node()?;
        let value = self.graph.add(op, inputs)?;
        self.simplify(value)
    }

    pub fn unary(&mut self, function: Unary, x: ValueId) -> Result<ValueId> {
        self.add(Op::Unary(function), &[x])
    }

    pub fn binary(&mut self, function: Binary, a: ValueId, b: ValueId) -> Result<ValueId> {
        let operands = self.broadcast(&[a, b], 0)?;
        self.add(Op::Binary(function), &operands)
    }

    /// `function(x, number)`.
    pub fn binary_with(&mut self, function: Binary, x: ValueId, number: f64) -> Result<ValueId> {
        let number = self.scalar(self.dtype(x), number)?;
        self.binary(function, x, number)
    }

    pub fn select(&mut self, condition: ValueId, a: ValueId, b: ValueId) -> Result<ValueId> {
        let operands = self.broadcast(&[condition, a, b], 0)?;
        self.add(Op::Select, &operands)
    }

    pub fn cast(&mut self, x: ValueId, dtype: DType) -> Result<ValueId> {
        if self.dtype(x) == dtype { Ok(x) } else { self.add(Op::Cast(dtype), &[x]) }
    }

    pub fn reshape(&mut self, x: ValueId, shape: Shape) -> Result<ValueId> {
        let value = self.graph.reshape(x, shape)?;
        if value == x { Ok(x) } else { self.simplify(value) }
    }

    pub fn transpose(&mut self, x: ValueId, order: &[usize]) -> Result<ValueId> {
        let value = self.graph.transpose(x, order)?;
        if value == x { Ok(x) } else { self.simplify(value) }
    }

    pub fn raise_rank(&mut self, x: ValueId, rank: usize) -> Result<ValueId> {
        let ones = vec![Dim::ONE; rank.saturating_sub(self.rank(x))];
        self.reshape(x, [ones, self.shape(x)].concat())
    }

    fn broadcast(&mut self, values: &[ValueId], own_axes: usize) -> Result<Vec<ValueId>> {
        let rank = values.iter().map(|&value| self.rank(value)).max().unwrap_or(0);
        let values = values.iter().map(|&value| self.raise_rank(value, rank)).collect::<Result<Vec<_>>>()?;
        self.graph.broadcast(&values, own_axes)
    }

    /// The size that two sizes broadcast to.
    pub fn broadcast_size(&mut self, a: Dim, b: Dim) -> Result<Dim> {
        self.graph.broadcast_size(a, b)
    }
}
