//! Branches and loops. A nested graph is closed, so the outer values that it reads (`captured`) become arguments.

use std::sync::Arc;

use scull_ir::{Body, DType, Dim, Limit, Op, Port, Result, Shape, ValueId, bail, ensure};

use super::{Builder, Contents};

/// The fixed sizes of a value that crosses into or out of a nested graph.
type Outline = Vec<Option<i64>>;

/// Lowers a nested graph from its own inputs and the captured values.
type Lowering<'a> = &'a mut dyn FnMut(&mut Builder, &[ValueId], &[ValueId]) -> Result<Vec<ValueId>>;

/// Lowers branch 0, for true, or branch 1 from the captured values.
type Branches<'a> = &'a mut dyn FnMut(&mut Builder, usize, &[ValueId]) -> Result<Vec<ValueId>>;

pub(super) fn outline(shape: &[Dim]) -> Outline {
    shape.iter().map(|size| size.fixed()).collect()
}

fn output_outlines(Body(graph): &Body) -> Vec<Outline> {
    graph.outputs.iter().map(|port| outline(&graph[port.value].shape)).collect()
}

/// Keeps the sizes that both lists fix alike.
fn agreement(a: &[Outline], b: &[Outline]) -> Result<Vec<Outline>> {
    ensure!(a.len() == b.len(), Model, "expected {} results, found {}", a.len(), b.len());
    let common = |(a, b): (&Outline, &Outline)| {
        ensure!(a.len() == b.len(), Unsupported, "a result has rank {} or {}, depending on data", a.len(), b.len());
        Ok(a.iter().zip(b).map(|(a, b)| a.filter(|_| a == b)).collect())
    };
    a.iter().zip(b).map(common).collect()
}

impl Builder {
    /// A constant condition leaves only its branch.
    pub fn branch(&mut self, condition: ValueId, captured: &[ValueId], lower: Branches) -> Result<Vec<ValueId>> {
        if let Some(truth) = self.graph.scalar_value(condition) {
            return self.deeper(|b| lower(b, usize::from(truth == 0.0), captured));
        }
        let mut body = |index| self.nested(&[], captured, &mut |inner, _, captured| lower(inner, index, captured));
        let branches = [body(0)?, body(1)?];
        let outputs = self.result_shapes(&agreement(&output_outlines(&branches[0]), &output_outlines(&branches[1]))?);
        if let Some(results) = self.as_selection(condition, &branches, captured)? {
            return Ok(results);
        }
        self.host_step(Op::If { branches, outputs }, &[condition], captured)
    }

    /// Lowers a nested graph of the model straight into this one.
    pub fn deeper<T>(&mut self, lower: impl FnOnce(&mut Self) -> Result<T>) -> Result<T> {
        Limit::Nesting.check(self.depth + 1)?;
        self.depth += 1;
        let results = lower(self);
        self.depth -= 1;
        results
    }

    /// Branches that compute nothing, and agree in their shapes, need no host step.
    fn as_selection(
        &mut self,
        condition: ValueId,
        branches: &[Body; 2],
        captured: &[ValueId],
    ) -> Result<Option<Vec<ValueId>>> {
        if branches.iter().any(|Body(graph)| !graph.nodes().is_empty()) {
            return Ok(None);
        }
        let passed = self.passed(captured);
        let [first, second] = branches.each_ref().map(|Body(graph)| {
            let outer = |port: &Port| match graph.inputs.iter().position(|input| input.value == port.value) {
                Some(index) => Some(passed[index]),
                None => graph[port.value].constant.clone().map(|tensor| self.graph.constant(tensor)),
            };
            graph.outputs.iter().map(outer).collect::<Option<Vec<_>>>()
        });
        let Some((first, second)) = first.zip(second) else { return Ok(None) };
        // An empty tensor may carry a list, which a selection would lose.
        if first
            .iter()
            .zip(&second)
            .any(|(&a, &b)| self.shape(a) != self.shape(b) || self.shape(a).contains(&Dim::ZERO))
        {
            return Ok(None);
        }
        let condition = self.reshape(condition, Shape::new())?;
        first.into_iter().zip(second).map(|(a, b)| self.select(condition, a, b).map(Some)).collect()
    }

    /// `lower` gives the next condition, then the next carried values.
    pub fn repeat(
        &mut self,
        condition: ValueId,
        carried: &[ValueId],
        captured: &[ValueId],
        lower: Lowering,
    ) -> Result<Vec<ValueId>> {
        self.repeat_collecting(condition, (carried, 0), captured, lower)
    }

    /// As [`Builder::repeat`], where `lower` also gives `collected` values to keep from every trip. They follow the
    /// carried ones in the result, stacked along a new first axis.
    pub fn repeat_collecting(
        &mut self,
        condition: ValueId,
        (carried, collected): (&[ValueId], usize),
        captured: &[ValueId],
        lower: Lowering,
    ) -> Result<Vec<ValueId>> {
        ensure!(!carried.iter().any(|&value| self.is_absent(value)), Unsupported, "a loop carries an empty optional");
        let mut outlines: Vec<Outline> = carried.iter().map(|&value| outline(&self.shape(value))).collect();
        // A size is taken as fixed until the body is seen to change it.
        let (body, kept) = loop {
            let inputs: Vec<_> = carried.iter().map(|&value| self.dtype(value)).zip(outlines.clone()).collect();
            let body = self.nested(&inputs, captured, lower)?;
            let [_, results @ ..] = &output_outlines(&body)[..] else { bail!(Model, "a loop gives no condition") };
            let (expected, found) = (carried.len() + collected, results.len());
            ensure!(expected == found, Model, "expected {expected} results, found {found}");
            let (next, kept) = results.split_at(carried.len());
            let common = agreement(&outlines, next)?;
            if common == outlines {
                break (body, kept.to_vec());
            }
            outlines = common;
        };
        let (mut outputs, trips) = (self.result_shapes(&outlines), self.graph.dims.symbol("trips"));
        outputs.extend(self.result_shapes(&kept).into_iter().map(|shape| [vec![trips], shape].concat()));
        self.host_step(Op::While { body, outputs, collected }, &[&[condition], carried].concat(), captured)
    }

    fn nested(&mut self, inputs: &[(DType, Outline)], captured: &[ValueId], lower: Lowering) -> Result<Body> {
        Limit::Nesting.check(self.depth + 1)?;
        let mut inner = Self {
            depth: self.depth + 1,
            nodes: self.nodes,
            place: self.place,
            ..Self::guessing(self.guesses.clone())
        };
        inner.graph.origin = self.graph.origin.clone();
        let own = inputs.iter().map(|(dtype, outline)| inner.argument(*dtype, outline)).collect::<Result<Vec<_>>>()?;
        let capture = |&value: &ValueId| match &self.graph[value].constant {
            Some(tensor) => Ok(inner.graph.constant(tensor.clone())),
            None => inner.argument(self.dtype(value), &outline(&self.shape(value))),
        };
        let inside = captured.iter().map(capture).collect::<Result<Vec<_>>>()?;
        inner
            .halves
            .extend(captured.iter().zip(&inside).filter_map(|(outer, &own)| Some((own, *self.halves.get(outer)?))));
        let absent = captured.iter().zip(&inside).filter(|(outer, _)| self.is_absent(**outer));
        inner.contents.extend(absent.map(|(_, &own)| (own, Contents::Absent)));
        let results = lower(&mut inner, &own, &inside);
        // An attempt that fails may be made again, and counts too.
        self.nodes = inner.nodes;
        for (index, value) in results?.into_iter().enumerate() {
            ensure!(!inner.is_absent(value), Unsupported, "whether an optional is empty depends on data");
            inner.graph.add_output(&format!("result{index}"), value);
        }
        Ok(Body(Arc::new(inner.finish())))
    }

    fn argument(&mut self, dtype: DType, outline: &Outline) -> Result<ValueId> {
        let name = format!("argument{}", self.graph.inputs.len());
        let shape = self.shape_from(outline, &name);
        self.graph.add_input(&name, dtype, shape)
    }

    pub(super) fn shape_from(&mut self, outline: &Outline, name: &str) -> Shape {
        outline.iter().map(|size| size.map_or_else(|| self.graph.dims.symbol(name), Dim::Fixed)).collect()
    }

    fn result_shapes(&mut self, outlines: &[Outline]) -> Vec<Shape> {
        outlines.iter().map(|outline| self.shape_from(outline, "result")).collect()
    }

    /// A constant is copied into a nested graph, and the rest are its arguments.
    fn passed(&self, captured: &[ValueId]) -> Vec<ValueId> {
        captured.iter().copied().filter(|&value| self.graph[value].constant.is_none()).collect()
    }

    fn host_step(&mut self, op: Op, own: &[ValueId], captured: &[ValueId]) -> Result<Vec<ValueId>> {
        let inputs = [own, &self.passed(captured)].concat();
        self.graph.add_node(op, &inputs, Default::default(), &[])
    }
}
