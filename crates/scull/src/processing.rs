//! What a caller has done to a model's inputs and outputs. It becomes part of the graph, before the passes.

use std::fmt;

use scull_ir::{Binary, Channel, CropResize, DType, Dim, Graph, Op, Port, Range, Relation, Tensor, ValueId};
use scull_ir::{bail, ensure, error};

use crate::{Result, TensorInfo};

/// An input or an output of the model's file, by its name or its position.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Selector {
    /// The name.
    Name(String),
    /// The position, from 0.
    Index(usize),
}

impl From<&str> for Selector {
    fn from(name: &str) -> Self {
        Self::Name(name.into())
    }
}

impl From<usize> for Selector {
    fn from(index: usize) -> Self {
        Self::Index(index)
    }
}

impl fmt::Display for Selector {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Name(name) => write!(f, "'{name}'"),
            Self::Index(index) => write!(f, "{index}"),
        }
    }
}

/// How an input is made of pictures, for [`Options::prepare`](crate::Options::prepare). The input `NAME` then takes u8
/// `[N, height, width, channels]` of any size, which is resized to the model's size as OpenCV's bilinear `resize` does.
#[derive(Clone, Debug, Default, PartialEq)]
#[must_use]
pub struct Preparation {
    size: Size,
    channels: Option<Vec<usize>>,
    mean: Vec<f32>,
    std: Vec<f32>,
    crops: bool,
    pads: bool,
}

#[derive(Clone, Copy, Debug, Default, PartialEq)]
enum Size {
    #[default]
    Own,
    Fixed([usize; 2]),
    PerRun,
}

impl Preparation {
    /// Keeps the order of the channels and values from 0 to 255. Where the model's size is open, it is the picture's.
    pub fn new() -> Self {
        Self::default()
    }

    /// The size that the model gets.
    pub fn size(self, height: usize, width: usize) -> Self {
        Self { size: Size::Fixed([height, width]), ..self }
    }

    /// Adds the input `NAME.size`: the height and the width for this run, as two i64.
    pub fn size_per_run(self) -> Self {
        Self { size: Size::PerRun, ..self }
    }

    /// For each of the model's channels, the picture's that it reads: `[2, 1, 0]` makes BGR of RGB.
    pub fn channels(self, sources: &[usize]) -> Self {
        Self { channels: Some(sources.into()), ..self }
    }

    /// Gives the model `(value - mean) / std`, for values from 0 to 255. Each list has one number, or one for each of the
    /// model's channels.
    pub fn normalize(self, mean: &[f32], std: &[f32]) -> Self {
        Self { mean: mean.into(), std: std.into(), ..self }
    }

    /// Makes the batch of crops from one picture. Adds the input `NAME.quads`: f32 `[N, 4, 2]`, the `x, y` of each crop's top
    /// left, top right, bottom right and bottom left. A crop is as large as its longer edges, and is sampled as by OpenCV's
    /// bicubic `warpPerspective`, with the picture's edge repeated.
    pub fn crop(self) -> Self {
        Self { crops: true, ..self }
    }

    /// As [`Preparation::crop`], and adds the input `NAME.widths`: i32 `[N]`, the columns that each crop is resized to fill.
    /// The model gets zeros in the rest.
    pub fn crop_and_pad(self) -> Self {
        Self { crops: true, pads: true, ..self }
    }

    fn of_channels(&self, count: usize) -> Result<Vec<Channel>> {
        let sources = self.channels.clone().unwrap_or_else(|| (0..count).collect());
        ensure!(sources.len() == count, Option, "the model takes {count} channels, and {} are named", sources.len());
        let pick = |name: &str, values: &[f32], index: usize, default: f32| match values {
            [] => Ok(default),
            [only] => Ok(*only),
            _ if values.len() == count => Ok(values[index]),
            _ => Err(error!(Option, "the model takes {count} channels, and {name} has {}", values.len())),
        };
        let channel = |(index, source)| {
            let (mean, std) = (pick("mean", &self.mean, index, 0.0)?, pick("std", &self.std, index, 1.0)?);
            let (gain, offset) = (1.0 / std, -mean / std);
            ensure!(
                gain.is_normal() && offset.is_finite(),
                Option,
                "a mean of {mean} and a std of {std} give no numbers"
            );
            Ok(Channel { source, gain, offset })
        };
        sources.into_iter().enumerate().map(channel).collect()
    }

    /// Adds what takes the place of an input, and gives its value.
    fn build(&self, graph: &mut Graph, Port { name, value }: &Port) -> Result<ValueId> {
        let (dtype, shape) = (graph[*value].dtype, graph[*value].shape.clone());
        let colours = |size: Dim| size.size().filter(|count| (1..=CropResize::MAX_CHANNELS).contains(count));
        let (count, sides, depth, is_planar) = match shape[..] {
            [count, depth, height, width] if colours(depth).is_some() => (count, [height, width], depth, true),
            [count, height, width, depth] if colours(depth).is_some() => (count, [height, width], depth, false),
            _ => bail!(Option, "the input is no batch of pictures with 1 to 4 channels"),
        };
        ensure!(dtype.is_float(), Option, "the input takes {dtype}, and pictures become floats");
        let is_open = sides.iter().any(|side| side.fixed().is_none());
        ensure!(
            !(is_open && self.crops && self.size == Size::Own),
            Option,
            "crops need a size, which the model leaves open"
        );
        let mut open = |axis: &str| graph.dims.symbol(&format!("{name}.{axis}"));
        let [height, width] = [(sides[0], "height"), (sides[1], "width")]
            .map(|(side, axis)| if self.size == Size::Own && side.fixed().is_none() { side } else { open(axis) });
        let given = vec![if self.crops { Dim::ONE } else { count }, height, width, open("channels")];
        let count_of_widths = self.pads.then(|| open("widths"));
        let mut inputs = vec![graph.add_input(name, DType::U8, given)?];
        if self.crops {
            inputs.push(graph.add_input(&format!("{name}.quads"), DType::F32, vec![count, 4.into(), 2.into()])?);
        }
        if let Some(count) = count_of_widths {
            inputs.push(graph.add_input(&format!("{name}.widths"), DType::I32, vec![count])?);
        }
        self.bind_sides(graph, name, sides)?;
        let settings =
            CropResize { height: sides[0], width: sides[1], channels: self.of_channels(depth.size().unwrap_or(0))? };
        let pictures = graph.add(Op::CropResize(settings), &inputs)?;
        let pictures = graph.transpose(pictures, if is_planar { &[0, 3, 1, 2] } else { &[0, 1, 2, 3] })?;
        graph.cast(pictures, dtype)
    }

    fn bind_sides(&self, graph: &mut Graph, name: &str, sides: [Dim; 2]) -> Result<()> {
        let size = match self.size {
            Size::Own => return Ok(()),
            Size::PerRun => graph.add_input(&format!("{name}.size"), DType::I64, vec![2.into()])?,
            Size::Fixed(size) => {
                let fits = |(side, size): (&Dim, usize)| side.size().is_none_or(|own| own == size);
                let is_possible = size.iter().all(|side| (1..=CropResize::MAX_SIDE).contains(side));
                ensure!(
                    is_possible && sides.iter().zip(size).all(fits),
                    Option,
                    "the model cannot take the size {size:?}"
                );
                graph.constant(Tensor::from_slice(&[2], &size.map(|side| side as i64))?)
            }
        };
        let mut symbols = Vec::new();
        for side in sides {
            let symbol = if side.fixed().is_some() { graph.dims.symbol(&format!("{name}.size")) } else { side };
            graph.require(symbol, Relation::Equal, side, "the size given and the model's")?;
            symbols.push(symbol);
        }
        graph.add_node(Op::ReadSizes(symbols), &[size], Default::default(), &[]).map(drop)
    }
}

/// What is wanted of an output, for [`Options::reduce`](crate::Options::reduce). It takes the place of the output `NAME`.
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub enum Reduction {
    /// `NAME.mask`: booleans that are true where a value is above this.
    Threshold(f32),
    /// `NAME.indices` in i64 and `NAME.values`, of the largest along this axis, which is dropped. A negative axis counts from
    /// the end, and ties give the first.
    ArgMax(isize),
    /// `NAME.indices` and `NAME.values` of so many of the largest along the last axis, the largest first.
    TopK(usize),
}

impl Reduction {
    fn build(self, graph: &mut Graph, Port { name, value }: &Port) -> Result<Vec<Port>> {
        let (x, mut shape) = (*value, graph[*value].shape.clone());
        ensure!(graph[x].dtype.is_float(), Option, "the output holds {}, and not floats", graph[x].dtype);
        let port = |ending: &str, value| Port { name: format!("{name}.{ending}"), value };
        let axis_at = |axis: isize| {
            let found = if axis < 0 { shape.len().checked_add_signed(axis) } else { Some(axis.unsigned_abs()) };
            found.filter(|&axis| axis < shape.len()).ok_or_else(|| error!(Option, "the output has no axis {axis}"))
        };
        let (axis, indices) = match self {
            Self::Threshold(threshold) => {
                let threshold = graph.scalar(graph[x].dtype, threshold.into())?;
                return Ok(vec![port("mask", graph.binary(Binary::Less, threshold, x)?)]);
            }
            Self::ArgMax(axis) => {
                let axis = axis_at(axis)?;
                if let Some(scores) = scores_of_softmax(graph, x).filter(|_| axis + 1 == shape.len()) {
                    let [indices, values] = softmax_peak(graph, scores)?;
                    return Ok(vec![port("indices", indices), port("values", values)]);
                }
                (axis, graph.add(Op::ArgReduce { largest: true, axis }, &[x])?)
            }
            Self::TopK(count) => {
                (axis_at(-1)?, graph.add(Op::ArgSort { descending: true, count: count.into() }, &[x])?)
            }
        };
        let mut results = [indices, graph.add(Op::GatherElements { axis }, &[x, indices])?];
        if matches!(self, Self::ArgMax(_)) {
            shape.remove(axis);
            results = [graph.reshape(results[0], shape.clone())?, graph.reshape(results[1], shape)?];
        }
        Ok(vec![port("indices", results[0]), port("values", results[1])])
    }
}

/// What a value is the softmax of, if its peak can be found without storing it.
fn scores_of_softmax(graph: &Graph, value: ValueId) -> Option<ValueId> {
    let classes = graph[value].shape.last()?.size()?;
    let is_possible = graph[value].dtype == DType::F32 && (1..=Op::MAX_CLASSES).contains(&classes);
    graph.producer(value).filter(|node| is_possible && node.op == Op::Softmax).map(|node| node.inputs[0])
}

fn softmax_peak(graph: &mut Graph, scores: ValueId) -> Result<[ValueId; 2]> {
    let peaks = graph.add(Op::SoftmaxPeak, &[scores])?;
    let rows = graph[peaks].shape[..graph.rank(peaks) - 1].to_vec();
    let mut column = |start: usize| {
        let ranges =
            rows.iter().map(|&size| Range::all(size)).chain([Range { start: start.into(), ..Range::all(Dim::ONE) }]);
        graph.add(Op::Slice(ranges.collect()), &[peaks]).and_then(|part| graph.reshape(part, rows.clone()))
    };
    let (indices, values) = (column(0)?, column(1)?);
    Ok([graph.cast(indices, DType::I64)?, values])
}

#[derive(Clone, Debug, Default)]
pub(crate) struct Processing {
    pub preparations: Vec<(Selector, Preparation)>,
    pub reductions: Vec<(Selector, Reduction)>,
    pub outputs: Option<Vec<String>>,
}

impl Processing {
    pub fn is_empty(&self) -> bool {
        self.preparations.is_empty() && self.reductions.is_empty() && self.outputs.is_none()
    }

    /// The names of those among a file's inputs that are prepared.
    pub fn prepared(&self, inputs: &[TensorInfo]) -> Vec<String> {
        let name = |(selector, _): &(Selector, _)| match selector {
            Selector::Name(name) => Some(name.clone()),
            Selector::Index(index) => inputs.get(*index).map(|input| input.name.clone()),
        };
        self.preparations.iter().filter_map(name).collect()
    }

    pub fn apply(&self, graph: &mut Graph) -> Result<()> {
        self.outputs.iter().try_for_each(|names| choose_outputs(graph, names))?;
        for (index, preparation) in located(&self.preparations, &graph.inputs, "input")? {
            let port = graph.inputs[index].clone();
            graph.origin = format!("the preparation of '{}'", port.name).into();
            let built = graph.replace_input(index, |graph| preparation.build(graph, &port));
            built.map_err(|error| error.at(format_args!("cannot prepare '{}'", port.name)))?;
        }
        for (index, reduction) in located(&self.reductions, &graph.outputs, "output")? {
            let port = graph.outputs[index].clone();
            graph.origin = format!("the reduction of '{}'", port.name).into();
            let built = reduction.build(graph, &port);
            let ports = built.map_err(|error| error.at(format_args!("cannot reduce '{}'", port.name)))?;
            graph.outputs.splice(index..=index, ports);
        }
        Ok(())
    }
}

fn choose_outputs(graph: &mut Graph, names: &[String]) -> Result<()> {
    ensure!(!names.is_empty(), Option, "at least one output must be chosen");
    let own = std::mem::take(&mut graph.outputs);
    for name in names {
        ensure!(graph.outputs.iter().all(|port| port.name != *name), Option, "output '{name}' is chosen twice");
        let is_it = |&value: &ValueId| graph[value].label.as_ref().is_some_and(|label| *label.name == **name);
        let inner = || graph.nodes().iter().flat_map(|node| node.outputs.iter().copied()).rfind(is_it);
        let value = own.iter().find(|port| port.name == *name).map(|port| port.value).or_else(inner);
        let value = value.ok_or_else(|| error!(Option, "the model has no output '{name}': it has {}", listed(&own)))?;
        graph.add_output(name, value);
    }
    graph.remove_dead_nodes_and_steps();
    Ok(())
}

fn listed(ports: &[Port]) -> String {
    ports.iter().map(|port| format!("'{}'", port.name)).collect::<Vec<_>>().join(", ")
}

/// The last first, so that each position still holds when its turn comes.
fn located<'a, T>(steps: &'a [(Selector, T)], ports: &[Port], kind: &str) -> Result<Vec<(usize, &'a T)>> {
    let mut found = std::collections::BTreeMap::new();
    for (selector, step) in steps {
        let index = match selector {
            Selector::Name(name) => ports.iter().position(|port| port.name == *name),
            Selector::Index(index) => Some(*index).filter(|&index| index < ports.len()),
        };
        let index =
            index.ok_or_else(|| error!(Option, "the model has no {kind} {selector}: it has {}", listed(ports)))?;
        ensure!(found.insert(index, step).is_none(), Option, "{kind} {selector} is processed twice");
    }
    Ok(found.into_iter().rev().collect())
}

#[cfg(test)]
mod tests {
    use scull_compile::Program;
    use scull_cpu::{CpuBackend, CpuOptions};
    use scull_ir::Precision;

    use super::*;

    #[test]
    fn a_pictures_way_in_is_one_step_and_a_softmax_is_never_stored() {
        let mut graph = Graph::default();
        let (count, width) = (graph.dims.symbol("n"), graph.dims.symbol("w"));
        let x = graph.add_input("x", DType::F32, vec![count, 3.into(), 8.into(), width]).unwrap();
        let (pixels, weights) = (graph.transpose(x, &[0, 2, 3, 1]), Tensor::zeros(DType::F32, &[3, 50]));
        let operands = [pixels.unwrap(), graph.constant(weights.unwrap())];
        let y = graph.add(Op::MatMul, &operands).and_then(|scores| graph.add(Op::Softmax, &[scores])).unwrap();
        graph.add_output("y", y);
        let preparation =
            Preparation::new().channels(&[2, 1, 0]).normalize(&[9.0], &[7.0]).crop_and_pad().size_per_run();
        let (preparations, reductions) = (vec![("x".into(), preparation)], vec![(0.into(), Reduction::ArgMax(-1))]);
        Processing { preparations, reductions, outputs: None }.apply(&mut graph).unwrap();
        graph.verify().unwrap();
        let backend = CpuBackend::new(CpuOptions { threads: Some(1), precision: Precision::F32 }).unwrap();
        let program = Program::compile(graph, &backend).unwrap();
        assert_eq!(program.summary().steps[..4], ["ReadSizes on the host", "CropResize", "MatMul", "SoftmaxPeak"]);
        assert_eq!(program.summary().segments, 1);
    }
}
