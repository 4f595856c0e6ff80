//! Branches and loops. A nested graph is closed, so the outer values that it reads (`captured`) become arguments.

use std::sync::Arc;

use scull_ir::{Body, DType, Dim, Op, Result, Shape, ValueId, bail, ensure};

use super::Builder;

const MAX_NESTING: usize = 16;

/// The fixed sizes of a value that crosses into or out of a nested graph.
type Outline = Vec<Option<i64>>;

/// Lowers a nested graph from its own inputs and the captured values.
type Lowering<'a> = &'a mut dyn FnMut(&mut Builder, &[ValueId], &[ValueId]) -> Result<Vec<ValueId>>;

/// Lowers branch 0, for true, or branch 1 from the captured values.
type Branches<'a> = &'a mut dyn FnMut(&mut Builder, usize, &[ValueId]) -> Result<Vec<ValueId>>;

fn outline(shape: &[Dim]) -> Outline {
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
            ensure!(self.depth < MAX_NESTING, Unsupported, "graphs are nested more than {MAX_NESTING} deep");
            self.depth += 1;
            let results = lower(self, usize::from(truth == 0.0), captured);
            self.depth -= 1;
            return results;
        }
        let mut body = |index| self.nested(&[], captured, &mut |inner, _, captured| lower(inner, index, captured));
        let branches = [body(0)?, body(1)?];
        let outputs = self.result_shapes(&agreement(&output_outlines(&branches[0]), &output_outlines(&branches[1]))?);
        self.host_step(Op::If { branches, outputs }, &[condition], captured)
    }

    /// `lower` gives the next condition, then the next carried values.
    pub fn repeat(
        &mut self,
        condition: ValueId,
        carried: &[ValueId],
        captured: &[ValueId],
        lower: Lowering,
    ) -> Result<Vec<ValueId>> {
        let mut outlines: Vec<Outline> = carried.iter().map(|&value| outline(&self.shape(value))).collect();
        // A size is taken as fixed until the body is seen to change it.
        let body = loop {
            let inputs: Vec<_> = carried.iter().map(|&value| self.dtype(value)).zip(outlines.clone()).collect();
            let body = self.nested(&inputs, captured, lower)?;
            let [_, results @ ..] = &output_outlines(&body)[..] else { bail!(Model, "a loop gives no condition") };
            let common = agreement(&outlines, results)?;
            if common == outlines {
                break body;
            }
            outlines = common;
        };
        let outputs = self.result_shapes(&outlines);
        self.host_step(Op::While { body, outputs }, &[&[condition], carried].concat(), captured)
    }

    fn nested(&mut self, inputs: &[(DType, Outline)], captured: &[ValueId], lower: Lowering) -> Result<Body> {
        ensure!(self.depth < MAX_NESTING, Unsupported, "graphs are nested more than {MAX_NESTING} deep");
        let mut inner =
            Self { depth: self.depth + 1, nodes_left: self.nodes_left, ..Self::new(self.graph.broadcasting) };
        inner.graph.origin = self.graph.origin.clone();
        let own = inputs.iter().map(|(dtype, outline)| inner.argument(*dtype, outline)).collect::<Result<Vec<_>>>()?;
        let capture = |&value: &ValueId| match &self.graph[value].constant {
            Some(tensor) => Ok(inner.graph.constant(tensor.clone())),
            None => inner.argument(self.dtype(value), &outline(&self.shape(value))),
        };
        let captured = captured.iter().map(capture).collect::<Result<Vec<_>>>()?;
        for (index, value) in lower(&mut inner, &own, &captured)?.into_iter().enumerate() {
            inner.graph.add_output(&format!("result{index}"), value);
        }
        self.nodes_left = inner.nodes_left;
        Ok(Body(Arc::new(inner.finish())))
    }

    fn argument(&mut self, dtype: DType, outline: &Outline) -> Result<ValueId> {
        let name = format!("argument{}", self.graph.inputs.len());
        let shape = self.shape_from(outline, &name);
        self.graph.add_input(&name, dtype, shape)
    }

    fn shape_from(&mut self, outline: &Outline, name: &str) -> Shape {
        outline.iter().map(|size| size.map_or_else(|| self.graph.dims.symbol(name), Dim::Fixed)).collect()
    }

    fn result_shapes(&mut self, outlines: &[Outline]) -> Vec<Shape> {
        outlines.iter().map(|outline| self.shape_from(outline, "result")).collect()
    }

    fn host_step(&mut self, op: Op, own: &[ValueId], captured: &[ValueId]) -> Result<Vec<ValueId>> {
        let passed = captured.iter().filter(|&&value| self.graph[value].constant.is_none());
        let inputs: Vec<ValueId> = own.iter().chain(passed).copied().collect();
        self.graph.add_node(op, &inputs, Default::default(), &[])
    }
}
