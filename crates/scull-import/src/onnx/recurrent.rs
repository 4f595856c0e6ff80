//! `RNN`, `GRU` and `LSTM`.

use scull_ir::{Binary, Cell, DType, Dim, Recurrent, Result, Unary, ValueId, bail, ensure};

use super::Lowering::Many;
use super::call::unsupported;
use super::{Call, Table, math};
use crate::lower::{Builder, Layer, Quantization};

pub const OPERATORS: Table = &[
    ("GRU", Many(|b, c| layer(b, c, Cell::Gru { reset_after: c.flag("linear_before_reset", false)? }))),
    ("LSTM", Many(|b, c| c.expect_int("input_forget", 0).and_then(|()| layer(b, c, Cell::Lstm)))),
    ("RNN", Many(|b, c| layer(b, c, Cell::Simple))),
    ("com.microsoft.DynamicQuantizeLSTM", Many(quantized_lstm)),
];

/// The weights are transposed, with a scale for each direction or each gate. The input is quantised as a whole, and the
/// states stay floats.
fn quantized_lstm(b: &mut Builder, c: &Call) -> Result<Vec<ValueId>> {
    c.input(8)?;
    c.expect_int("input_forget", 0)?;
    layer(b, c, Cell::Lstm)
}

fn is_quantized(c: &Call) -> bool {
    c.optional(8).is_some()
}

/// One direction's weights from these inputs' levels, scale and zero point, with the gates in the IR's order.
fn dequantized(
    b: &mut Builder,
    c: &Call,
    inputs: [usize; 3],
    (order, size): (&[usize], Dim),
    direction: usize,
) -> Result<ValueId> {
    let [weights, scale, zero] = inputs.map(|index| {
        let own = b.pick(c.input(index)?, 0, direction.into())?;
        if b.shape(own).last().is_none_or(|&columns| columns == Dim::ONE) {
            return Ok(own);
        }
        let gates = b.split(own, b.rank(own) - 1, &vec![size; order.len()])?;
        b.concat(&order.iter().map(|&gate| gates[gate]).collect::<Vec<_>>(), -1)
    });
    b.dequantize(weights?, Quantization { scale: scale?, zero: Some(zero?), axis: 1 })
}

/// Gives every step's output, and then each part of the last state.
fn layer(b: &mut Builder, c: &Call, cell: Cell) -> Result<Vec<ValueId>> {
    let directions: &[bool] = match c.text("direction", "forward")? {
        "forward" => &[false],
        "reverse" => &[true],
        "bidirectional" => &[false, true],
        other => return Err(unsupported("direction", other)),
    };
    let [given, rows, columns] = b.shape(c.input(2)?)[..] else { bail!(Model, "expected recurrent weights of rank 3") };
    let size = if is_quantized(c) { rows } else { columns };
    b.graph.require(given, scull_ir::Relation::Equal, directions.len().into(), "the numbers of directions")?;
    let stated = c.optional_int("hidden_size")?.map_or(size, Dim::Fixed);
    b.graph.require(size, scull_ir::Relation::Equal, stated, "hidden sizes")?;
    let batch_axis = usize::from(!c.flag("layout", false)?);
    let (x, functions) = (b.move_axis(c.input(0)?, batch_axis, 1)?, activations(c, cell, directions.len())?);

    let mut results = vec![Vec::new(); 1 + cell.widths()[1]];
    for (direction, (&reverse, recurrent)) in directions.iter().zip(functions).enumerate() {
        let (gates, weights, vector) = gate_operands(b, c, x, (cell, size), direction)?;
        let state = first_state(b, c, (cell, size), [b.shape(x)[1], direction.into()], 1 - batch_axis)?;
        let [states, last] =
            b.recurrent(gates, Layer { recurrent, weights, vector, state, lengths: c.optional(4), reverse })?;
        let outputs = b.take_range(states, 2, Dim::ZERO, size)?;
        results[0].push(b.unsqueeze(outputs, &[1])?);
        for (result, part) in results[1..].iter_mut().zip(b.split(last, 1, &vec![size; cell.widths()[1]])?) {
            result.push(b.unsqueeze(part, &[0])?);
        }
    }
    let join = |(index, parts): (usize, &Vec<ValueId>)| {
        let axis = usize::from(index == 0);
        let joined = b.concat(parts, axis as i64)?;
        if batch_axis == 0 { b.move_axis(joined, axis + 1, 0) } else { Ok(joined) }
    };
    results.iter().enumerate().map(join).collect()
}

/// Each direction's functions. Those that take numbers draw them in turn from two lists.
fn activations(c: &Call, cell: Cell, directions: usize) -> Result<Vec<Recurrent>> {
    let defaults: &[&str] = match cell {
        Cell::Simple => &["Tanh"],
        Cell::Gru { .. } => &["Sigmoid", "Tanh"],
        Cell::Lstm => &["Sigmoid", "Tanh", "Tanh"],
    };
    let (names, needed) = (c.texts("activations")?.unwrap_or(defaults.repeat(directions)), defaults.len() * directions);
    ensure!(names.len() >= needed, Model, "expected {needed} activations, found {}", names.len());
    let mut alphas = c.floats("activation_alpha")?.unwrap_or_default().into_iter();
    let mut betas = c.floats("activation_beta")?.unwrap_or_default().into_iter();
    let function = |&name: &&str| {
        let numbers = match &*name.to_ascii_lowercase() {
            "leakyrelu" => [alphas.next(), None],
            "hardsigmoid" => [alphas.next(), betas.next()],
            _ => [None; 2],
        };
        math::activation(name, numbers).ok_or_else(|| unsupported("activations", name))
    };
    let functions: Vec<Unary> = names[..needed].iter().map(function).collect::<Result<_>>()?;
    let recurrent = |own: &[Unary]| {
        let last = own[own.len() - 1];
        Recurrent { cell, gate: own[0], candidate: own.get(1).copied().unwrap_or(last), output: last }
    };
    Ok(functions.chunks(defaults.len()).map(recurrent).collect())
}

/// One direction's part of an input, cut into `count` blocks of rows.
fn blocks(b: &mut Builder, x: ValueId, direction: usize, size: Dim, count: usize) -> Result<Vec<ValueId>> {
    ensure!(b.rank(x) >= 2, Model, "expected an operand of rank 2 or more, found {}", b.rank(x));
    let own = b.pick(x, 0, direction.into())?;
    b.split(own, 0, &vec![size; count])
}

fn join(b: &mut Builder, blocks: &[ValueId], order: &[usize]) -> Result<ValueId> {
    b.concat(&order.iter().map(|&block| blocks[block]).collect::<Vec<_>>(), 0)
}

/// The input's share of the gates, the recurrent weights and the cell's vector, with the gates in the IR's order.
fn gate_operands(
    b: &mut Builder,
    c: &Call,
    x: ValueId,
    (cell, size): (Cell, Dim),
    direction: usize,
) -> Result<(ValueId, ValueId, Option<ValueId>)> {
    let order: &[usize] = match cell {
        Cell::Simple => &[0],
        Cell::Gru { .. } => &[1, 0, 2],
        Cell::Lstm => &[0, 2, 3, 1],
    };
    let ordered = |b: &mut Builder, index: usize| {
        let rows = blocks(b, c.input(index)?, direction, size, order.len())?;
        let rows = join(b, &rows, order)?;
        b.transpose(rows, &[1, 0])
    };
    let (mut gates, of_state) = if is_quantized(c) {
        let [of_input, of_state] =
            [[1, 8, 9], [2, 10, 11]].map(|inputs| dequantized(b, c, inputs, (order, size), direction));
        let by = b.fitted_quantization(x)?;
        let levels = b.quantize(x, by, DType::U8)?;
        let x = b.dequantize(levels, by)?;
        (b.matmul(x, of_input?)?, of_state)
    } else {
        (ordered(b, 1).and_then(|weights| b.matmul(x, weights))?, ordered(b, 2))
    };
    let mut vector = None;
    if let Some(biases) = c.optional(3) {
        let mut biases = blocks(b, biases, direction, size, 2 * order.len())?;
        let mut of_state = biases.split_off(order.len());
        if let Cell::Gru { .. } = cell {
            vector = of_state.pop();
        }
        for (bias, other) in biases.iter_mut().zip(of_state) {
            *bias = b.binary(Binary::Add, *bias, other)?;
        }
        let bias = join(b, &biases, order)?;
        gates = b.binary(Binary::Add, gates, bias)?;
    }
    if let (Cell::Lstm, Some(peepholes)) = (cell, c.optional(7)) {
        let peepholes = blocks(b, peepholes, direction, size, 3)?;
        vector = Some(join(b, &peepholes, &[0, 2, 1])?);
    }
    Ok((gates, of_state?, vector))
}

fn first_state(
    b: &mut Builder,
    c: &Call,
    (cell, size): (Cell, Dim),
    [batch, direction]: [Dim; 2],
    direction_axis: usize,
) -> Result<Option<ValueId>> {
    let given: Vec<Option<ValueId>> = (0..cell.widths()[1]).map(|part| c.optional(5 + part)).collect();
    if given.iter().all(Option::is_none) {
        return Ok(None);
    }
    let mut parts = Vec::new();
    for part in given {
        let own = match part {
            Some(all) if b.rank(all) == 3 => b.pick(all, direction_axis, direction)?,
            Some(all) => bail!(Model, "expected a first state of rank 3, found {}", b.rank(all)),
            None => b.scalar(b.dtype(c.input(0)?), 0.0)?,
        };
        parts.push(b.expand(own, vec![batch, size])?);
    }
    b.concat(&parts, 1).map(Some)
}
