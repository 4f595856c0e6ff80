//! Recurrent layers and the decoding of tags: `rnn` on padded batches, and Paddle 1.x's operators on sequences.

use scull_ir::{Binary, Cell, DType, Dim, Op, Recurrent, ReduceKind, Relation, Result, Unary, ValueId, bail, ensure};

use super::call::unsupported;
use super::offsets::{Offsets, extreme, vector};
use super::sequence::within;
use super::variable::Variable;
use super::{Call, Operator, Slots, several, whole};
use crate::lower::{Builder, Layer};

pub const OPERATORS: &[Operator] = &[
    several("rnn", "rnn", "Input PreState WeightList SequenceLength DropoutState", "Out DropoutState State", stack),
    several("viterbi_decode", "viterbi_decode", "Input Transition Length", "Scores Path", viterbi),
    whole("gru", "", "", "Hidden", gru).reading_offsets(),
    whole("lstm", "", "", "Hidden Cell", lstm).reading_offsets(),
    whole("crf_decoding", "", "", "ViterbiPath", crf).reading_offsets(),
];

fn function(c: &Call, name: &str, default: &'static str) -> Result<Unary> {
    Ok(match c.text(name, default)? {
        "sigmoid" => Unary::Sigmoid,
        "tanh" => Unary::Tanh,
        "relu" => Unary::Relu,
        "identity" | "" => Unary::LeakyRelu { slope: 1.0 },
        other => return Err(unsupported(name, other)),
    })
}

fn hidden_size(b: &Builder, weights: ValueId) -> Result<Dim> {
    let [size, _] = b.shape(weights)[..] else { bail!(Model, "the hidden weights must be a matrix") };
    Ok(size)
}

/// The layers of `paddle.nn`. The list holds two matrices for each layer and direction, then two biases for each.
fn stack(b: &mut Builder, c: &Call) -> Result<Slots> {
    let (cell, candidate) = match c.text("mode", "RNN_TANH")? {
        "RNN_TANH" => (Cell::Simple, Unary::Tanh),
        "RNN_RELU" => (Cell::Simple, Unary::Relu),
        "GRU" => (Cell::Gru { reset_after: true }, Unary::Tanh),
        "LSTM" => (Cell::Lstm, Unary::Tanh),
        other => return Err(unsupported("mode", other)),
    };
    let recurrent = Recurrent { cell, gate: Unary::Sigmoid, candidate, output: Unary::Tanh };
    let (list, directions) = (c.list("WeightList"), 1 + usize::from(c.flag("is_bidirec", false)?));
    let (count, states) = (list.len() / 4, cell.widths()[1]);
    let layers = c.int("num_layers", 1)?;
    let fits = layers > 0 && list.len() as i64 == layers.saturating_mul(4 * directions as i64);
    ensure!(fits, Model, "{} weights do not make {layers} layers", list.len());
    ensure!(c.list("PreState").len() == states, Model, "expected {states} first states");
    let first = b.concat(c.list("PreState"), -1)?;
    let first = b.split(first, 0, &vec![Dim::ONE; count])?;
    let (mut x, mut last) = (c.x()?, Vec::new());
    for layer in (0..count).step_by(directions) {
        let mut outputs = Vec::new();
        for index in layer..layer + directions {
            let (weights, biases) = (&list[2 * index..], &list[2 * (count + index)..]);
            let (own, weights) = (b.transpose(weights[0], &[1, 0])?, b.transpose(weights[1], &[1, 0])?);
            let size = hidden_size(b, weights)?;
            let (bias, vector) = merged_biases(b, cell, size, [biases[0], biases[1]])?;
            let gates = b.matmul(x, own).and_then(|gates| b.binary(Binary::Add, gates, bias))?;
            let (state, lengths) = (Some(b.squeeze(first[index], &[0])?), c.optional("SequenceLength"));
            let layer = Layer { recurrent, weights, vector, state, lengths, reverse: index > layer };
            let [all, after] = b.recurrent(gates, layer)?;
            outputs.push(b.take_range(all, 2, Dim::ZERO, size)?);
            last.push(b.unsqueeze(after, &[0])?);
        }
        x = b.concat(&outputs, 2)?;
    }
    let (last, size) = (b.concat(&last, 0)?, b.shape(list[1])[1]);
    Ok(vec![vec![x], Vec::new(), b.split(last, 2, &vec![size; states])?])
}

/// Adds the hidden bias to the input's, but for the part that a GRU's reset gate multiplies.
fn merged_biases(
    b: &mut Builder,
    cell: Cell,
    size: Dim,
    [own, hidden]: [ValueId; 2],
) -> Result<(ValueId, Option<ValueId>)> {
    let Cell::Gru { .. } = cell else { return Ok((b.binary(Binary::Add, own, hidden)?, None)) };
    let ([reset, update, candidate], zero) = (b.split_last(hidden, size)?, b.scalar(b.dtype(hidden), 0.0)?);
    let zeros = b.fill(zero, vec![size])?;
    let outside = b.concat(&[reset, update, zeros], 0)?;
    Ok((b.binary(Binary::Add, own, outside)?, Some(candidate)))
}

/// Runs a layer along each sequence of the gates' inputs.
fn walk(b: &mut Builder, own: Offsets, gates: ValueId, layer: Layer) -> Result<ValueId> {
    let steps = own.longest(b)?;
    let gates = own.by_step(b, gates, steps, layer.reverse)?;
    // The padding comes after each sequence, so it changes no state that is kept.
    let [states, _] = b.recurrent(gates, Layer { reverse: false, ..layer })?;
    own.by_row(b, states, layer.reverse)
}

/// Its gates are update, reset and candidate. The weights' memory holds `[H, 2 H]` and then the candidate's `[H, H]`.
fn gru(b: &mut Builder, c: &Call) -> Result<Vec<Variable>> {
    let ((x, own), stored) = (Offsets::of(b, c, "Input")?, c.input("Weight")?);
    let (size, gate) = (hidden_size(b, stored)?, function(c, "gate_activation", "sigmoid")?);
    // Outside `origin_mode` the update gate weighs the candidate, and `1 - sigmoid(z)` is `sigmoid(-z)`.
    let sign = if c.flag("origin_mode", false)? { 1.0 } else { -1.0 };
    ensure!(sign > 0.0 || gate == Unary::Sigmoid, Unsupported, "without origin_mode, the gates must be sigmoids");
    let arranged = |b: &mut Builder, [update, reset, candidate]: [ValueId; 3]| {
        let update = b.affine(update, sign, 0.0)?;
        b.concat(&[reset, update, candidate], -1)
    };
    let twice = b.graph.dims.add(size, size);
    let blocks = b.reshape_inferring(stored, &[Dim::Fixed(-1), size], false)?;
    let blocks = b.split(blocks, 0, &[twice, size])?;
    let [update, reset] = b.reshape(blocks[0], vec![size, twice]).and_then(|pair| b.split_last(pair, size))?;
    let weights = arranged(b, [update, reset, blocks[1]])?;
    let x = c.optional("Bias").map_or(Ok(x), |bias| b.binary(Binary::Add, x, bias))?;
    let gates = b.split_last(x, size).and_then(|gates| arranged(b, gates))?;
    let (cell, candidate) = (Cell::Gru { reset_after: false }, function(c, "activation", "tanh")?);
    let recurrent = Recurrent { cell, gate, candidate, output: Unary::Tanh };
    let (state, reverse) = (c.optional("H0"), c.flag("is_reverse", false)?);
    let states = walk(b, own, gates, Layer { recurrent, weights, vector: None, state, lengths: None, reverse })?;
    Ok(vec![own.attach(states)])
}

/// Its gates are candidate, input, forget and output. The peepholes follow the bias.
fn lstm(b: &mut Builder, c: &Call) -> Result<Vec<Variable>> {
    let ((x, own), stored) = (Offsets::of(b, c, "Input")?, c.input("Weight")?);
    let size = hidden_size(b, stored)?;
    let arranged = |b: &mut Builder, gates| {
        let [candidate, input, forget, output] = b.split_last(gates, size)?;
        b.concat(&[input, forget, candidate, output], -1)
    };
    let bias = c.input("Bias")?;
    let (mut bias, mut vector) = (b.flatten(bias, 0, b.rank(bias))?, None);
    if c.flag("use_peepholes", true)? {
        let sizes = [4, 3].map(|count| b.graph.dims.mul(size, Dim::Fixed(count)));
        let both = b.split(bias, 0, &sizes)?;
        (bias, vector) = (both[0], Some(both[1]));
    }
    let state = c.optional("H0").map(|hidden| b.concat(&[hidden, c.input("C0")?], -1)).transpose()?;
    let recurrent = Recurrent {
        cell: Cell::Lstm,
        gate: function(c, "gate_activation", "sigmoid")?,
        candidate: function(c, "candidate_activation", "tanh")?,
        output: function(c, "cell_activation", "tanh")?,
    };
    let (x, reverse) = (b.binary(Binary::Add, x, bias)?, c.flag("is_reverse", false)?);
    let (gates, weights) = (arranged(b, x)?, arranged(b, stored)?);
    let states = walk(b, own, gates, Layer { recurrent, weights, vector, state, lengths: None, reverse })?;
    Ok(b.split_last::<2>(states, size)?.map(|rows| own.attach(rows)).to_vec())
}

/// The tags `[B, T]` for scores `[B, T, K]`.
fn best_paths(b: &mut Builder, scores: ValueId, transitions: ValueId, lengths: ValueId) -> Result<ValueId> {
    let scores = b.move_axis(scores, 1, 0)?;
    let tags = b.add(Op::Viterbi, &[scores, transitions, lengths])?;
    b.transpose(tags, &[1, 0])
}

fn crf(b: &mut Builder, c: &Call) -> Result<Vec<Variable>> {
    ensure!(c.optional("Label").is_none(), Unsupported, "comparing with labels is not supported");
    let transitions = c.input("Transition")?;
    if let Some(lengths) = c.optional("Length") {
        let lengths = vector(b, lengths)?;
        return Ok(vec![best_paths(b, c.input("Emission")?, transitions, lengths)?.into()]);
    }
    let (scores, own) = Offsets::of(b, c, "Emission")?;
    let scores = own.longest(b).and_then(|steps| own.by_step(b, scores, steps, false))?;
    let tags = b.add(Op::Viterbi, &[scores, transitions, own.lengths])?;
    let tags = own.by_row(b, tags, false)?;
    Ok(vec![own.attach(b.unsqueeze(tags, &[1])?)])
}

/// The best paths' scores, and their tags up to the greatest length.
fn viterbi(b: &mut Builder, c: &Call) -> Result<Slots> {
    let (moves, lengths) = (c.input("Transition")?, vector(b, c.input("Length")?)?);
    let [batch, steps, tags] = b.shape(c.x()?)[..] else { bail!(Model, "expected scores of rank 3") };
    let longest = extreme(b, ReduceKind::Max, lengths).and_then(|longest| b.size(longest))?;
    b.graph.require(steps, Relation::AtLeast, longest, "the number of steps")?;
    let scores = b.take_range(c.x()?, 1, Dim::ZERO, longest)?;
    ensure!(b.rank(moves) == 2, Model, "the transitions must be a matrix");
    // The last row holds the scores of starting, and the one before it those of ending.
    let (start, end, zero) =
        (b.take_one(moves, 0, Dim::Fixed(-1)), b.take_one(moves, 0, Dim::Fixed(-2)), b.scalar(b.dtype(moves), 0.0)?);
    let ends = match c.flag("include_bos_eos_tag", true)? {
        true => b.concat(&[start?, end?], 0)?,
        false => b.fill(zero, vec![Dim::Fixed(2), tags])?,
    };
    let transitions = b.concat(&[ends, moves], 0)?;
    let paths = best_paths(b, scores, transitions, lengths)?;

    // A step earns its own score and that of arriving: from row 0 at first, and later from the last tag's row.
    let (table, rows) = (b.flatten(transitions, 0, 2)?, b.binary_with(Binary::Add, paths, 2.0)?);
    let rows = b.pad(rows, &[(Dim::ZERO, Dim::ZERO), (Dim::ONE, Dim::Fixed(-1))], scull_ir::PadMode::Constant(0.0))?;
    let arriving = b.offset(rows, tags, paths).and_then(|cells| b.gather(table, cells, 0))?;
    let own = b.unsqueeze(paths, &[2]).and_then(|paths| b.add(Op::GatherElements { axis: 2 }, &[scores, paths]))?;
    let earned = b.reshape(own, vec![batch, longest]).and_then(|own| b.binary(Binary::Add, own, arriving))?;
    let earlier = b.binary_with(Binary::Sub, lengths, 1.0)?;
    let (inside, continues) = (within(b, lengths, longest)?, within(b, earlier, longest)?);
    let second = b.scalar(DType::I64, 1.0)?;
    let leaving = b.offset(second, tags, paths).and_then(|cells| b.gather(table, cells, 0))?;
    let earned = b.select(continues, zero, leaving).and_then(|leaving| b.binary(Binary::Add, earned, leaving))?;
    let earned = b.select(inside, earned, zero)?;
    Ok(vec![vec![b.reduce(ReduceKind::Sum, earned, &[1], false)?], vec![paths]])
}
