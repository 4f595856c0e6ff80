//! Host steps: the operators that bind symbols to what they find in data.

use scull_ir::{DType, Dim, Graph, Limit, Node, Op, Result, Sizes, Tensor, bail, ensure, error};

use crate::elementwise::cast;
use crate::number::load;
use crate::position::coordinates;

/// Runs the body with this index in [`Op::bodies`] on these inputs.
pub type RunBody<'a> = dyn FnMut(usize, &[&Tensor]) -> Result<Vec<Tensor>> + 'a;

/// Carries out an `If` or a `While`, leaving the running of its bodies to the caller. Binds the symbols of the node's
/// outputs; call [`Sizes::evaluate`] afterwards.
pub fn control_flow(
    graph: &Graph,
    node: &Node,
    reads: &[&Tensor],
    sizes: &mut Sizes,
    run_body: &mut RunBody,
) -> Result<Vec<Tensor>> {
    let results = branch_or_loop(node, reads, run_body).map_err(|error| error.at(&node.origin))?;
    let (origin, expected, found) = (&node.origin, node.outputs.len(), results.len());
    ensure!(expected == found, Model, "{origin}: expected {expected} results, found {found}");
    for (&output, result) in node.outputs.iter().zip(&results) {
        let (dtype, shape) = (graph[output].dtype, &graph[output].shape);
        let fits = |(dim, &size): (&Dim, &usize)| dim.size().is_none_or(|fixed| fixed == size);
        let alike = dtype == result.dtype() && shape.len() == result.shape().len();
        if !alike || !shape.iter().zip(result.shape()).all(fits) {
            let (expected, found) = (graph.dims.show_shape(shape), result.dtype());
            bail!(Input, "{origin}: a result must be {dtype}{expected}, found {found}{:?}", result.shape());
        }
        sizes.bind_shape(shape, result.shape());
    }
    Ok(results)
}

fn branch_or_loop(node: &Node, reads: &[&Tensor], run_body: &mut RunBody) -> Result<Vec<Tensor>> {
    match (&node.op, reads) {
        (Op::If { .. }, [condition, arguments @ ..]) => run_body(usize::from(!is_true(condition)?), arguments),
        (Op::While { outputs, .. }, [condition, arguments @ ..]) if outputs.len() <= arguments.len() => {
            let (carried, invariant) = arguments.split_at(outputs.len());
            let mut carried: Vec<Tensor> = carried.iter().copied().cloned().collect();
            let (mut again, mut trips) = (is_true(condition)?, 0);
            while again {
                Limit::LoopTrips.check(trips + 1)?;
                let arguments: Vec<&Tensor> = carried.iter().chain(invariant.iter().copied()).collect();
                let mut results = run_body(0, &arguments)?.into_iter();
                again = is_true(&results.next().ok_or_else(|| error!(Model, "the loop gives no condition"))?)?;
                (carried, trips) = (results.collect(), trips + 1);
            }
            Ok(carried)
        }
        (op, _) => bail!(Model, "{} of {} operands is not control flow", op.name(), reads.len()),
    }
}

fn is_true(condition: &Tensor) -> Result<bool> {
    match condition.as_slice::<u8>()? {
        [flag] => Ok(*flag != 0),
        _ => bail!(Input, "a condition must have one element, found the shape {:?}", condition.shape()),
    }
}

pub(crate) fn read_sizes(x: &Tensor, symbols: &[Dim], sizes: &mut Sizes) -> Result<()> {
    for (&symbol, value) in symbols.iter().zip(load::<i128>(x)?) {
        sizes.bind(symbol, i64::try_from(value).map_err(|_| error!(Input, "the size {value} is too large"))?);
    }
    Ok(())
}

pub(crate) fn non_zero(x: &Tensor, count: Dim, sizes: &mut Sizes) -> Result<Tensor> {
    let flags = cast(x, DType::Bool)?;
    let offsets = flags.bytes().iter().enumerate().filter(|(_, flag)| **flag != 0).map(|(offset, _)| offset);
    let found = offsets.clone().count();
    let mut result = Tensor::zeros(DType::I64, &[x.shape().len(), found])?;
    let table = result.as_slice_mut::<i64>()?;
    for (column, offset) in offsets.enumerate() {
        for (axis, index) in coordinates(offset, x.shape()).into_iter().enumerate() {
            table[axis * found + column] = index as i64;
        }
    }
    sizes.bind(count, found as i64);
    Ok(result)
}
