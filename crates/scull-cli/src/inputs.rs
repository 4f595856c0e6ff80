//! Inputs from the command line: `.npy` files, or shapes to fill with made-up data.

use std::collections::{HashMap, HashSet};
use std::path::Path;

use clap::Args;
use scull::hosting::{bail, ensure, error};
use scull::{DType, Model, Result, Tensor, TensorInfo};

#[derive(Args)]
pub struct InputArgs {
    /// An input from a file, or one number. NAME= may be left out if the model has one input
    #[arg(long = "input", value_name = "NAME=FILE.npy")]
    files: Vec<String>,
    /// An input of seeded random floats, or of ones if it holds integers. bench and tune also take ranges of sizes,
    /// as in 1x3x48x100..800/4
    #[arg(long = "shape", value_name = "NAME=1x3x640x640", value_parser = shape_argument)]
    shapes: Vec<(Option<String>, Vec<SizeRange>)>,
}

/// `low, low + step, ..`, up to and including `high`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
struct SizeRange {
    low: usize,
    high: usize,
    step: usize,
}

fn shape_argument(text: &str) -> Result<(Option<String>, Vec<SizeRange>), &'static str> {
    let (name, shape) = text.rsplit_once('=').map_or((None, text), |(name, shape)| (Some(name.into()), shape));
    let range = |size: &str| {
        let (bounds, step) = size.split_once('/').unwrap_or((size, "1"));
        let (low, high) = bounds.split_once("..").unwrap_or((bounds, bounds));
        let range = SizeRange { low: low.parse().ok()?, high: high.parse().ok()?, step: step.parse().ok()? };
        (range.low <= range.high && range.step > 0).then_some(range)
    };
    let ranges: Option<_> = shape.split_terminator(['x', 'X', ',']).map(range).collect();
    Ok((name, ranges.ok_or("expected sizes such as 1x3x640x640, or ranges such as 1x3x48x100..800/4")?))
}

/// One run's inputs.
pub struct Feed(Vec<(String, Tensor)>);

impl Feed {
    pub fn named(&self) -> Vec<(&str, &Tensor)> {
        self.0.iter().map(|(name, tensor)| (name.as_str(), tensor)).collect()
    }
}

/// A size for every axis of every `--shape`.
pub type Draw = Vec<Vec<usize>>;

impl InputArgs {
    pub fn is_empty(&self) -> bool {
        self.files.is_empty() && self.shapes.is_empty()
    }

    pub fn has_ranges(&self) -> bool {
        self.shapes.iter().flat_map(|(_, ranges)| ranges).any(|range| range.low != range.high)
    }

    /// Up to `count` different draws from the ranges, in a seeded order. Inputs that have the same range on the same
    /// axis get the same size there, as token ids and their mask must.
    pub fn draws(&self, count: usize) -> Vec<Draw> {
        let mut random = fastrand::Rng::with_seed(0);
        let mut draw = || -> Draw {
            let mut chosen = HashMap::new();
            let mut size = |(axis, &range): (usize, &SizeRange)| {
                let SizeRange { low, high, step } = range;
                *chosen.entry((axis, range)).or_insert_with(|| low + random.usize(..=(high - low) / step) * step)
            };
            self.shapes.iter().map(|(_, ranges)| ranges.iter().enumerate().map(&mut size).collect()).collect()
        };
        let mut seen = HashSet::new();
        (0..count.saturating_mul(20)).map(|_| draw()).filter(|draw| seen.insert(draw.clone())).take(count).collect()
    }

    /// The inputs of a command that runs one shape.
    pub fn feed(&self, model: &Model) -> Result<Feed> {
        ensure!(!self.has_ranges(), Input, "only bench and tune take ranges of sizes");
        self.feed_for(model, &self.draws(1)[0])
    }

    /// The inputs that no `--input` gives.
    pub fn made_up(&self, model: &Model) -> Vec<String> {
        let given = self.files.iter().filter_map(|argument| split_argument(model, argument).ok());
        let given: HashSet<&String> = given.map(|(input, _)| &input.name).collect();
        model.inputs().iter().map(|input| input.name.clone()).filter(|name| !given.contains(name)).collect()
    }

    /// An input of fixed shape that is not mentioned is made up too.
    pub fn feed_for(&self, model: &Model, draw: &Draw) -> Result<Feed> {
        let mut feed = read_files(model, &self.files)?;
        for ((name, _), shape) in self.shapes.iter().zip(draw) {
            let input = find_input(model, name.as_deref())?;
            feed.0.push((input.name.clone(), made_up(input, shape)?));
        }
        let (given, mut missing) = (feed.0.iter().map(|(name, _)| name.clone()).collect::<HashSet<_>>(), Vec::new());
        for input in model.inputs().iter().filter(|input| !given.contains(&input.name)) {
            match input.shape.iter().copied().collect::<Option<Vec<usize>>>().filter(|_| !input.has_any_rank) {
                Some(shape) => feed.0.push((input.name.clone(), made_up(input, &shape)?)),
                None => missing.push(format!("'{}' is {}", input.name, describe(input))),
            }
        }
        match &missing[..] {
            [] => Ok(feed),
            [only] => bail!(Input, "input {only}: give its --shape or an --input"),
            _ => bail!(Input, "give a --shape or an --input for each of these: {}", missing.join("; ")),
        }
    }
}

/// Reads `NAME=FILE` and `NAME=NUMBER` arguments. A file that has a number's name is still a file.
pub fn read_files(model: &Model, arguments: &[String]) -> Result<Feed> {
    let read = |argument: &String| {
        let (input, value) = split_argument(model, argument)?;
        let number = value.parse().ok().or(value.parse::<bool>().ok().map(f64::from));
        let tensor = match number.filter(|_| !Path::new(value).is_file()) {
            Some(number) => one_element(input, value, number)?,
            None => crate::npy::read(value.as_ref())?,
        };
        Ok((input.name.clone(), tensor))
    };
    arguments.iter().map(read).collect::<Result<_>>().map(Feed)
}

/// Both a name and a path may hold `=`, so the model's own names decide where one ends.
fn split_argument<'a>(model: &'a Model, argument: &'a str) -> Result<(&'a TensorInfo, &'a str)> {
    let is_input = |name: &str| find_input(model, Some(name)).is_ok();
    let mut splits = argument.match_indices('=').map(|(at, _)| (&argument[..at], &argument[at + 1..]));
    let guess = || argument.split_once('=').filter(|_| !Path::new(argument).is_file());
    let split = splits.rfind(|(name, _)| is_input(name)).or_else(guess);
    Ok((find_input(model, split.map(|(name, _)| name))?, split.map_or(argument, |(_, value)| value)))
}

/// At the input's own rank and type.
fn one_element(input: &TensorInfo, text: &str, number: f64) -> Result<Tensor> {
    let (name, shape) = (&input.name, vec![1; input.shape.len()]);
    let is_single = input.shape.iter().all(|size| size.is_none_or(|size| size == 1));
    ensure!(is_single, Input, "input '{name}' is {}, not one number", describe(input));
    if let (DType::I64, Ok(whole)) = (input.dtype, text.parse::<i64>()) {
        return Tensor::new(&shape, &[whole]);
    }
    let tensor = Tensor::from_f64(input.dtype, &shape, &[number])?;
    let is_exact = number.abs() < 2f64.powi(53) && tensor.to_f64() == [number];
    ensure!(input.dtype.is_float() || is_exact, Input, "input '{name}' is {}, which cannot be {text}", input.dtype);
    Ok(tensor)
}

fn find_input<'a>(model: &'a Model, name: Option<&str>) -> Result<&'a TensorInfo> {
    let names = || model.inputs().iter().map(|input| format!("'{}'", input.name)).collect::<Vec<_>>().join(", ");
    match (name, model.inputs()) {
        (None, [only]) => Ok(only),
        (None, _) => bail!(Input, "say which input is meant, with NAME=: the model takes {}", names()),
        (Some(name), inputs) => {
            let found = inputs.iter().chain(model.optional_inputs()).find(|input| input.name == name);
            found.ok_or_else(|| error!(Input, "the model has no input '{name}': it takes {}", names()))
        }
    }
}

/// Ones are valid as token ids, segment ids and masks alike.
fn made_up(input: &TensorInfo, shape: &[usize]) -> Result<Tensor> {
    let mut tensor = Tensor::zeros(input.dtype, shape)?;
    let mut random = fastrand::Rng::with_seed(0);
    let value = |_| if input.dtype.is_float() { random.f64() * 2.0 - 1.0 } else { 1.0 };
    // A prime period, so that no row of an image repeats the one before.
    let period: Vec<f64> = (0..shape.iter().product::<usize>().clamp(1, 65_521)).map(value).collect();
    let period = Tensor::from_f64(input.dtype, &[period.len()], &period)?;
    for part in tensor.as_bytes_mut().chunks_mut(period.as_bytes().len()) {
        part.copy_from_slice(&period.as_bytes()[..part.len()]);
    }
    Ok(tensor)
}

/// A type and shape, such as `f32 [batch, 3, 48, ?]`.
pub fn describe(info: &TensorInfo) -> String {
    if info.has_any_rank {
        return format!("{} of any rank", info.dtype);
    }
    let size = |(size, name): (&Option<usize>, &Option<String>)| size.map(|size| size.to_string()).or(name.clone());
    let sizes: Vec<String> =
        info.shape.iter().zip(&info.axis_names).map(|axis| size(axis).unwrap_or("?".into())).collect();
    format!("{} [{}]", info.dtype, sizes.join(", "))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn ranges_give_distinct_shapes_that_agree_between_inputs() {
        let shapes = ["ids=1x8..24/8", "mask=1x8..24/8"].map(|text| shape_argument(text).unwrap()).into();
        let mut draws = InputArgs { files: vec![], shapes }.draws(10);
        draws.sort();
        assert_eq!(draws, [8, 16, 24].map(|length| vec![vec![1, length]; 2]));
    }

    #[test]
    fn malformed_shapes_are_refused() {
        for text in ["x=1xx3", "x=-1x3", "x=9..3", "x=1..3/0", "x=two"] {
            assert!(shape_argument(text).is_err(), "{text}");
        }
        assert_eq!(shape_argument("scalar="), Ok((Some("scalar".into()), vec![])));
    }
}
