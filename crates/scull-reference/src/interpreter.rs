//! Walks a graph, and hands each node to the function that computes it.

use scull_ir::{DType, Dim, Doubt, Graph, Node, Op, Result, Sizes, Tensor, ValueId, bail, ensure, error, interrupt};

use crate::number::{Number, collect};
use crate::{
    algebra, boxes, control, elementwise, factors, fourier, image, list, movement, noise, product, quantized, reduce,
    sequence,
};

/// The graph's outputs for these inputs.
pub fn run(graph: &Graph, inputs: &[&Tensor]) -> Result<Vec<Tensor>> {
    run_observed(graph, inputs, &mut |_, _| {})
}

/// As [`run`], showing `observe` every result of every node that is not in a nested graph.
pub fn run_observed(
    graph: &Graph,
    inputs: &[&Tensor],
    observe: &mut dyn FnMut(ValueId, &Tensor),
) -> Result<Vec<Tensor>> {
    walk(graph, inputs, observe, &mut Vec::new())
}

/// As [`run`]. After a failure, `doubts` has its [doubts](Sizes::doubts).
pub fn run_guessed(graph: &Graph, inputs: &[&Tensor], doubts: &mut Vec<Doubt>) -> Result<Vec<Tensor>> {
    walk(graph, inputs, &mut |_, _| {}, doubts)
}

fn walk(
    graph: &Graph,
    inputs: &[&Tensor],
    observe: &mut dyn FnMut(ValueId, &Tensor),
    doubts: &mut Vec<Doubt>,
) -> Result<Vec<Tensor>> {
    let settle = |sizes: &mut Sizes, doubts: &mut Vec<Doubt>| {
        sizes.evaluate(&graph.dims).inspect_err(|_| *doubts = sizes.doubts(&graph.dims))
    };
    let mut sizes = Sizes::new(&graph.dims);
    graph.bind_inputs(inputs, &mut sizes)?;
    settle(&mut sizes, doubts)?;

    let mut uses_left = graph.use_counts();
    let mut live: Vec<Option<Tensor>> = vec![None; graph.value_count()];
    for (port, &tensor) in graph.inputs.iter().zip(inputs) {
        live[port.value.index()] = Some(tensor.clone());
    }
    for node in graph.nodes() {
        interrupt::poll()?;
        let reads = node.reads().map(|value| tensor_of(graph, &live, value, &node.origin));
        let results = step(graph, node, &reads.collect::<Result<Vec<_>>>()?, &mut sizes, doubts)?;
        if node.op.is_host_step() {
            settle(&mut sizes, doubts)?;
        }
        for value in node.reads() {
            uses_left[value.index()] -= 1;
            live[value.index()].take_if(|_| uses_left[value.index()] == 0);
        }
        for (&output, tensor) in node.outputs.iter().zip(results) {
            observe(output, &tensor);
            live[output.index()] = (uses_left[output.index()] > 0).then_some(tensor);
        }
    }
    graph.outputs.iter().map(|port| tensor_of(graph, &live, port.value, &port.name).cloned()).collect()
}

fn tensor_of<'a>(graph: &'a Graph, live: &'a [Option<Tensor>], value: ValueId, reader: &str) -> Result<&'a Tensor> {
    let tensor = live[value.index()].as_ref().or(graph[value].constant.as_ref());
    tensor.ok_or_else(|| error!(Model, "{reader}: reads an undefined value"))
}

/// The results of one node, given tensors in the order of [`Node::reads`] and evaluated sizes. A host step binds its
/// symbols in `sizes`; call [`Sizes::evaluate`] afterwards.
pub fn evaluate(graph: &Graph, node: &Node, reads: &[&Tensor], sizes: &mut Sizes) -> Result<Vec<Tensor>> {
    step(graph, node, reads, sizes, &mut Vec::new())
}

fn step(
    graph: &Graph,
    node: &Node,
    reads: &[&Tensor],
    sizes: &mut Sizes,
    doubts: &mut Vec<Doubt>,
) -> Result<Vec<Tensor>> {
    check_reads(graph, node, reads, sizes).map_err(|error| error.at(&node.origin))?;
    let results = match &node.op {
        Op::If { .. } | Op::While { .. } => {
            let bodies = node.op.bodies();
            return control::control_flow(graph, node, reads, sizes, &mut |body, inputs| {
                run_guessed(&bodies[body].0, inputs, doubts)
            });
        }
        Op::List(step) => {
            let results = list::step(step, reads, sizes).map_err(|error| error.at(&node.origin))?;
            return control::bind_results(graph, node, results, sizes);
        }
        Op::Seed => noise::seed().map(|result| vec![result]),
        Op::ReadSizes(symbols) => control::read_sizes(reads[0], symbols, sizes).map(|()| Vec::new()),
        Op::NonZero { count } => control::non_zero(reads[0], *count, sizes).map(|result| vec![result]),
        Op::Factor(kind) => {
            let types = node.outputs.iter().map(|&value| Ok((graph[value].dtype, sizes.shape(&graph[value].shape)?)));
            factors::factor(*kind, reads[0], types.collect::<Result<_>>()?)
        }
        _ => compute(graph, node, reads, sizes).map(|result| vec![result]),
    };
    results.map_err(|error| error.at(&node.origin))
}

/// The result of a node that depends on no input, or `None` for any other node, for host steps and for
/// `Dequantize`, whose integers a backend may want.
pub fn fold(graph: &Graph, node: &Node) -> Result<Option<Tensor>> {
    let Some(reads) = node.reads().map(|value| graph[value].constant.as_ref()).collect::<Option<Vec<_>>>() else {
        return Ok(None);
    };
    let all_fixed = |dims: &[Dim]| dims.iter().all(|dim| dim.fixed().is_some());
    let must_stay = node.op.is_host_step() || node.op == Op::Dequantize;
    if must_stay || !all_fixed(&graph[node.outputs[0]].shape) || !all_fixed(&node.op.parameters()) {
        return Ok(None);
    }
    compute(graph, node, &reads, &Sizes::default()).map(Some).map_err(|error| error.at(&node.origin))
}

/// The operators index without checks of their own, trusting that tensors are what inference took them for.
fn check_reads(graph: &Graph, node: &Node, reads: &[&Tensor], sizes: &Sizes) -> Result<()> {
    let (expected, found) = (node.reads().count(), reads.len());
    ensure!(expected == found, Input, "expected {expected} operands, found {found}");
    for (value, tensor) in node.reads().zip(reads) {
        let (dtype, shape) = (graph[value].dtype, sizes.shape(&graph[value].shape)?);
        if dtype != tensor.dtype() || shape != tensor.shape() {
            bail!(Input, "an operand must be {dtype}{shape:?}, found {}{:?}", tensor.dtype(), tensor.shape());
        }
    }
    Ok(())
}

/// The one result of a node that is not a host step.
fn compute(graph: &Graph, node: &Node, reads: &[&Tensor], sizes: &Sizes) -> Result<Tensor> {
    let output = &graph[node.outputs[0]];
    let (dtype, shape) = (output.dtype, sizes.shape(&output.shape)?);
    // From here on, no operator has to think of an empty result or of one whose element count overflows.
    if Tensor::byte_size(dtype, &shape)? == 0 {
        return Tensor::zeros(dtype, &shape);
    }
    let parameters = node.op.parameters().into_iter().map(|dim| sizes.try_get(dim)).collect::<Option<Vec<_>>>();
    let parameters = parameters.ok_or_else(|| error!(Input, "the input shapes make a size undefined or too large"))?;
    let (inputs, operands) = reads.split_at(node.inputs.len());
    let result = if inputs.first().is_some_and(|first| first.dtype().is_float()) {
        apply::<f64>(&node.op, inputs, &parameters, dtype, &shape)?
    } else {
        apply::<i128>(&node.op, inputs, &parameters, dtype, &shape)?
    };
    let result =
        if node.epilogue.is_empty() { result } else { elementwise::epilogue(&node.epilogue, result, operands)? };
    if let Op::QuantizedProduct(product) = &node.op { quantized::stored(result, product.store) } else { Ok(result) }
}

/// `T` suits the first input, and `parameters` holds the values of [`Op::parameters`].
fn apply<T: Number>(op: &Op, inputs: &[&Tensor], parameters: &[i64], dtype: DType, shape: &[usize]) -> Result<Tensor> {
    let pads = || parameters.chunks_exact(2).map(|pair| (pair[0], pair[1])).collect::<Vec<_>>();
    match op {
        Op::Unary(function) => elementwise::unary(*function, inputs[0], dtype),
        Op::Binary(function) => elementwise::binary(*function, inputs[0], inputs[1], dtype, shape),
        Op::Select => elementwise::select(inputs[0], inputs[1], inputs[2], shape),
        Op::Cast(_) => elementwise::cast(inputs[0], dtype),
        Op::BitCast(_) => Tensor::copy_from_bytes(dtype, shape, inputs[0].bytes()),
        Op::Quantize => quantized::quantize([inputs[0], inputs[1], inputs[2]], shape),
        Op::Dequantize => quantized::dequantize([inputs[0], inputs[1], inputs[2]], shape),
        Op::EncodeF8 { scale } => quantized::encode(inputs[0], *scale),
        Op::Lookup => quantized::look_up(inputs[0], inputs[1]),
        Op::Map(_) => Tensor::zeros(dtype, shape),

        Op::Conv(conv) => product::conv(inputs[0], inputs[1], conv, &pads(), false, shape),
        Op::ConvTranspose(conv) => product::conv(inputs[0], inputs[1], conv, &pads(), true, shape),
        Op::MatMul => product::matmul::<T>(inputs[0], inputs[1], shape),
        Op::BlockMatMul(blocks) => quantized::block_product(inputs[0], inputs[1], blocks, shape),
        Op::QuantizedProduct(product) => quantized::product(inputs, product, &pads(), shape),
        Op::Attention(attention) => product::attention(inputs, *attention, shape),
        Op::Pool(pool) => image::pool::<T>(inputs[0], pool, &pads(), shape),
        Op::AdaptivePool { kind, .. } => image::adaptive_pool(inputs[0], *kind, shape),
        Op::Resize(resize) => image::resize(inputs[0], resize, shape),

        Op::Norm { kind, epsilon } => reduce::norm(inputs[0], *kind, *epsilon),
        Op::SoftmaxPeak => reduce::softmax_peak(inputs[0], shape),
        Op::Softmax => reduce::softmax(inputs[0]),
        Op::Reduce { kind, first, end } => reduce::reduce::<T>(inputs[0], *kind, *first, *end, shape),
        Op::ArgReduce { largest, axis } => reduce::arg_reduce::<T>(inputs[0], *largest, *axis, shape),

        Op::ArgSort { descending, .. } => reduce::arg_sort::<T>(inputs[0], *descending, shape),
        Op::Accumulate(function) => reduce::accumulate::<T>(inputs[0], *function),
        Op::Recurrent(recurrent) => sequence::recurrent(inputs, recurrent, shape),
        Op::Viterbi => sequence::viterbi(inputs, shape),
        Op::Nms(suppress) => boxes::suppress(inputs, suppress, parameters[0] as usize, shape),
        Op::CropResize(settings) => crate::picture::crop_resize(inputs, &settings.channels, shape),
        Op::RegionPool(pool) => boxes::region_pool(inputs, pool.samples, shape),

        Op::Solve => algebra::solve(inputs[0], inputs[1]),
        Op::Cholesky => algebra::cholesky(inputs[0]),
        Op::SparseMatMul => algebra::sparse_matmul(inputs, shape),
        Op::Fourier(settings) => fourier::transform(inputs[0], parameters[0] as usize, settings.inverse, shape),
        Op::Noise { normal, .. } => noise::noise(inputs[0], *normal, shape),

        Op::Reshape(_) => inputs[0].reshaped(shape),
        Op::Transpose(axes) => inputs[0].transposed(axes),
        Op::Slice(ranges) => {
            let ranges: Vec<_> = parameters.iter().zip(ranges).map(|(&start, range)| (start, range.step)).collect();
            movement::slice(inputs[0], &ranges, shape)
        }
        Op::Expand(_) => movement::expand(inputs[0], shape),
        Op::Concat { axis } => movement::concat(inputs, *axis, shape),
        Op::Pad { mode, .. } => movement::pad(inputs[0], &pads(), *mode, shape),
        Op::Gather { axis } => movement::gather(inputs[0], inputs[1], *axis, shape),
        Op::GatherElements { axis } => movement::gather_elements(inputs[0], inputs[1], *axis),
        Op::Scatter(function) => movement::scatter::<T>(inputs[0], inputs[1], inputs[2], *function),

        Op::Iota(_) => Tensor::from_slice(shape, &collect(shape[0], 0..shape[0] as i64)?),
        Op::Sizes(_) => Tensor::from_slice(shape, parameters),

        Op::Seed
        | Op::ReadSizes(_)
        | Op::NonZero { .. }
        | Op::Factor(_)
        | Op::List(_)
        | Op::If { .. }
        | Op::While { .. } => {
            unreachable!("host steps have no single result to compute")
        }
    }
}
