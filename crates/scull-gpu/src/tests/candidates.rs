//! Every kernel variant, split and library plan that tuning could pick gives the reference's results.

use std::collections::{BTreeSet, HashMap};
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, Mutex};

use scull_compile::Program;
use scull_compile::backend::{Backend, Call, Executable, Offer, Peaks, Runner, StepTime, Usage, Workspace};
use scull_compile::schedule::Schedule;
use scull_ir::{
    Attention, Binary, Conv, DType, Dim, Graph, Node, Op, Precision, ReduceKind, Result, Rounding, Tensor, Unary,
    ValueId,
};
use scull_testing::{Case, cases};

use super::{backend_for, case, native, options};
use crate::GpuBackend;
use crate::launch::{Named, Pick};
use crate::run::{GpuExecutable, GpuRunner};
use crate::tune::Placement;

#[derive(Default)]
struct Rounds {
    current: AtomicUsize,
    needed: AtomicUsize,
    picked: Mutex<Vec<(String, usize)>>,
    /// If set, runs are left as they are, and this sees the runner after each.
    watch: Option<Box<Watch>>,
}

type Watch = dyn Fn(&GpuRunner) + Send + Sync;

pub fn watched(backend: &GpuBackend, watch: impl Fn(&GpuRunner) + Send + Sync + 'static) -> impl Backend {
    Forced(backend, Arc::new(Rounds { watch: Some(Box::new(watch)), ..Rounds::default() }))
}

/// Runs every task with its candidate number `current`.
struct Forced<T>(T, Arc<Rounds>);

impl Backend for Forced<&GpuBackend> {
    fn description(&self) -> String {
        self.0.description()
    }

    fn offer(&self) -> Offer {
        self.0.offer()
    }

    fn refusal(&self, graph: &Graph, node: &Node) -> Option<String> {
        self.0.refusal(graph, node)
    }

    fn load(&self, schedules: Vec<Schedule>) -> Result<Box<dyn Executable>> {
        Ok(Box::new(Forced(self.0.executable(schedules)?, self.1.clone())))
    }

    fn peaks(&self) -> Result<Peaks> {
        self.0.peaks()
    }
}

impl Executable for Forced<GpuExecutable> {
    fn weight_bytes(&self) -> usize {
        self.0.weight_bytes()
    }

    fn workspace(&self) -> Result<Arc<dyn Workspace>> {
        self.0.workspace()
    }

    fn runner(&self, segment: usize, workspace: &Arc<dyn Workspace>) -> Result<Box<dyn Runner>> {
        Ok(Box::new(Forced((self.0.own_runner(segment, workspace)?, None), self.1.clone())))
    }
}

type Candidates = HashMap<usize, Vec<Named>>;

fn candidates(placement: &Placement) -> Result<Candidates> {
    let binder = placement.binder();
    placement.with_search(&|| false, |search| {
        let mut all = Candidates::new();
        for (index, task) in binder.tasks() {
            let sources = binder.choices(task).into_iter().map(|choice| task.variants[choice.variant].source);
            binder.resident.compile(sources.collect(), usize::MAX, &|| false)?;
            let mut picks: Vec<Named> =
                binder.choices(task).into_iter().map(|choice| (task.name_of(choice), Pick::Own(choice))).collect();
            if let Some(tunable) = &task.tunable {
                picks.extend(search.library_picks(tunable, 3, true));
                picks.retain(|(_, pick)| search.rehearse(task, pick).is_ok());
            }
            all.insert(index, picks);
        }
        Ok(all)
    })
}

impl Runner for Forced<(GpuRunner, Option<Candidates>)> {
    fn run(&mut self, mut call: Call<'_>) -> Result<()> {
        let Forced((runner, known), rounds) = self;
        if let Some(watch) = &rounds.watch {
            return runner.run(call).inspect(|()| watch(runner));
        }
        let placement = runner.select(&call)?;
        let mut picks = HashMap::new();
        for (&index, list) in known.get_or_insert_with(|| candidates(&placement).unwrap()).iter() {
            rounds.needed.fetch_max(list.len(), Ordering::Relaxed);
            let named = &list[rounds.current.load(Ordering::Relaxed) % list.len()];
            rounds.picked.lock().unwrap().push((named.0.clone(), named.1.workspace_bytes()));
            picks.insert(index, named.clone());
        }
        runner.install(placement.promote_with(picks)?);
        runner.scribble();
        runner.execute(&placement, &mut call)
    }

    fn profile(&mut self, call: Call<'_>, runs: usize) -> Result<Vec<StepTime>> {
        self.0.0.profile(call, runs)
    }

    fn repeat_resident(&mut self) -> Result<bool> {
        self.0.0.repeat_resident()
    }

    fn usage(&self) -> Usage {
        self.0.0.usage()
    }
}

/// Checks every candidate on a case's second feed, and gives each one's name and workspace.
pub fn check_candidates(case: &Case, backend: &GpuBackend) -> BTreeSet<(String, usize)> {
    check_candidates_to(backend.gpu.options.precision, case, backend)
}

/// The same, to the tolerance of any precision.
pub fn check_candidates_to(precision: Precision, case: &Case, backend: &GpuBackend) -> BTreeSet<(String, usize)> {
    judge_candidates(case, backend, &|expected, actual| case.strictness.compare(expected, actual, precision))
}

/// `judge` gets each output after the reference's.
pub fn judge_candidates(
    case: &Case,
    backend: &GpuBackend,
    judge: &dyn Fn(&Tensor, &Tensor) -> Result<(), String>,
) -> BTreeSet<(String, usize)> {
    let rounds = Arc::new(Rounds::default());
    let program = Program::compile(case.graph.clone(), &Forced(backend, rounds.clone())).unwrap();
    let inputs: Vec<&Tensor> = case.feeds[1.min(case.feeds.len() - 1)].iter().collect();
    let expected = scull_reference::run(&case.graph, &inputs).unwrap();
    let (mut execution, mut all, mut failures) = (program.start().unwrap(), BTreeSet::new(), Vec::new());
    while rounds.current.load(Ordering::Relaxed) < rounds.needed.load(Ordering::Relaxed).max(1) {
        let outputs = execution.run(&inputs).map_err(|error| error.to_string());
        let picked = std::mem::take(&mut *rounds.picked.lock().unwrap());
        let agree = |outputs: Vec<Tensor>| expected.iter().zip(&outputs).try_for_each(|(a, b)| judge(a, b));
        failures.extend(outputs.and_then(agree).err().map(|error| format!("{picked:?}: {error}")));
        all.extend(picked);
        rounds.current.fetch_add(1, Ordering::Relaxed);
    }
    assert!(failures.is_empty(), "{}:\n{}", case.name, failures.join("\n"));
    all
}

pub fn has(names: &BTreeSet<(String, usize)>, part: &str) -> bool {
    names.iter().any(|(name, _)| name.contains(part))
}

/// Builds a case of fixed shapes and seeded values.
pub struct Sample {
    pub graph: Graph,
    feed: Vec<Tensor>,
    random: fastrand::Rng,
    /// Applied to each value that is drawn.
    pub adjust: fn(f32) -> f32,
}

impl Sample {
    pub fn new() -> Self {
        Self { graph: Graph::default(), feed: Vec::new(), random: fastrand::Rng::with_seed(1), adjust: |value| value }
    }

    fn tensor(&mut self, shape: &[usize], bound: f32) -> Tensor {
        let values: Vec<f32> =
            (0..shape.iter().product()).map(|_| (self.random.f32() * 2.0 - 1.0) * bound).map(self.adjust).collect();
        Tensor::from_slice(shape, &values).unwrap()
    }

    pub fn input(&mut self, shape: &[usize]) -> ValueId {
        let (tensor, name) = (self.tensor(shape, 1.7), format!("x{}", self.feed.len()));
        self.feed.push(tensor);
        self.graph.add_input(&name, DType::F32, shape.iter().map(|&size| size.into()).collect()).unwrap()
    }

    pub fn weights(&mut self, shape: &[usize], depth: usize) -> ValueId {
        let tensor = self.tensor(shape, (3.0 / depth as f32).sqrt());
        self.graph.constant(tensor)
    }

    /// The negation that follows keeps `y` inside the model, in the storage type, where libraries can write it.
    pub fn finish(mut self, y: ValueId) -> Case {
        let negated = self.graph.unary(Unary::Neg, y).unwrap();
        self.graph.add_output("y", y);
        self.graph.add_output("negated", negated);
        Case { name: "sample".into(), graph: self.graph, feeds: vec![self.feed], strictness: Default::default() }
    }

    pub fn biased(&mut self, y: ValueId, columns: usize, activation: Unary) -> ValueId {
        let bias = self.weights(&[columns], 3);
        let y = self.graph.binary(Binary::Add, y, bias).unwrap();
        self.graph.unary(activation, y).unwrap()
    }
}

/// A 3x3 convolution with a bias and ReLU, on an image large enough for bulk copies.
pub fn convolution(channels: usize, filters: usize, stride: usize) -> Case {
    convolution_with(channels, filters, stride, Some(Unary::Relu))
}

pub fn convolution_with(channels: usize, filters: usize, stride: usize, activation: Option<Unary>) -> Case {
    let mut sample = Sample::new();
    let (x, weights) = (sample.input(&[2, 23, 19, channels]), sample.weights(&[filters, 3, 3, channels], 9 * channels));
    let pads = vec![(Dim::ONE, Dim::ONE), (Dim::ZERO, Dim::ONE)];
    let conv = Conv { strides: vec![stride; 2], dilations: vec![1; 2], pads, groups: 1 };
    let y = sample.graph.add(Op::Conv(conv), &[x, weights]).unwrap();
    let bias = sample.weights(&[filters], 3);
    let y = sample.graph.binary(Binary::Add, y, bias).unwrap();
    let y = activation.map_or(y, |activation| sample.graph.unary(activation, y).unwrap());
    sample.finish(y)
}

pub fn linear(rows: usize, depth: usize, columns: usize, activation: Unary) -> Case {
    let mut sample = Sample::new();
    let (x, weights, residual) =
        (sample.input(&[rows, depth]), sample.weights(&[depth, columns], depth), sample.input(&[rows, columns]));
    // Through a norm, the residual too is in the storage type.
    let residual = sample.graph.add(Op::Norm { kind: scull_ir::NormKind::Rms, epsilon: 1e-5 }, &[residual]).unwrap();
    let y = sample.graph.add(Op::MatMul, &[x, weights]).unwrap();
    let y = sample.graph.binary(Binary::Add, y, residual).unwrap();
    let y = sample.biased(y, columns, activation);
    sample.finish(y)
}

pub fn biased_linear(rows: usize, depth: usize, columns: usize) -> Case {
    let mut sample = Sample::new();
    let (x, weights) = (sample.input(&[rows, depth]), sample.weights(&[depth, columns], depth));
    let (y, bias) = (sample.graph.add(Op::MatMul, &[x, weights]).unwrap(), sample.weights(&[columns], 1));
    let y = sample.graph.binary(Binary::Add, y, bias).unwrap();
    sample.finish(y)
}

pub fn attention(queries: usize, keys: usize, head: usize, causal: bool, masked: bool) -> Case {
    rounded_attention([queries, keys, head], causal, masked, [None; 2])
}

fn rounded_attention(
    [queries, keys, head]: [usize; 3],
    causal: bool,
    masked: bool,
    rounded: [Option<Rounding>; 2],
) -> Case {
    let mut sample = Sample::new();
    if rounded != [None; 2] {
        // Eighths keep their levels in f16.
        sample.adjust = |value| (value * 8.0).round() / 8.0;
    }
    let mut inputs = [queries, keys, keys].map(|length| sample.input(&[2, length, 3, head])).to_vec();
    inputs.extend(masked.then(|| sample.input(&[2, 1, queries, keys])));
    let attention = Attention::new((head as f32).powf(-0.5), causal, scull_ir::ZeroedRows::None);
    let y = sample.graph.add(Op::Attention(Attention { rounded, ..attention }), &inputs).unwrap();
    sample.finish(y)
}

/// Long enough for warpgroups at first sight.
pub fn long_attention() -> Case {
    let mut sample = Sample::new();
    let inputs = [530, 520, 520].map(|length| sample.input(&[1, length, 1, 16]));
    let y = sample.graph.add(Op::Attention(Attention::new(0.25, false, scull_ir::ZeroedRows::All)), &inputs).unwrap();
    sample.finish(y)
}

/// So few multiprocessors that small problems reach the persistent kernel, and give each of its blocks several tiles.
fn small_chip(precision: Precision) -> GpuBackend {
    backend_for(options(precision), |target| target.multiprocessors = 2)
}

#[test]
#[ignore = "needs a GPU"]
fn split_sums() {
    let backend = native(options(Precision::F16));
    let names = check_candidates(&linear(70, 1048, 136, Unary::Relu), &backend);
    assert_eq!(has(&names, "/8"), backend.gpu.target.has_clusters());
}

#[test]
#[ignore = "needs a GPU"]
fn persistent_products() {
    let backend = small_chip(Precision::F16);
    let names = check_candidates(&linear(530, 456, 200, Unary::Gelu), &backend);
    assert_eq!(has(&names, "persistent"), backend.gpu.target.has_warpgroups());
    assert_eq!(has(&names, "paired"), backend.gpu.target.has_warpgroups() && backend.gpu.target.has_clusters());
}

/// A NaN in the first pixel that a window leaves out must not reach it.
#[test]
#[ignore = "needs a GPU"]
fn stems_and_patches() {
    let windows =
        [(7, 2, 3, 3, 64), (3, 2, 1, 3, 24), (5, 2, 1, 4, 48), (2, 2, 0, 1, 8), (8, 2, 2, 2, 32), (4, 4, 0, 3, 40)];
    for (taps, stride, pad, channels, filters) in windows {
        let mut sample = Sample::new();
        let x = sample.input(&[2, channels, 39, 36]);
        let weights = sample.weights(&[filters, taps, taps, channels], taps * taps * channels);
        let x = sample.graph.add(Op::Transpose(vec![0, 2, 3, 1]), &[x]).unwrap();
        let pads = vec![(Dim::from(pad), Dim::from(pad)); 2];
        let conv = Conv { strides: vec![stride; 2], dilations: vec![1; 2], pads, groups: 1 };
        let y = sample.graph.add(Op::Conv(conv), &[x, weights]).unwrap();
        let y = sample.biased(y, filters, Unary::HardSwish);
        let mut case = sample.finish(y);
        case.feeds[0][0].as_slice_mut::<f32>().unwrap()[(taps - pad) * 37] = f32::NAN;
        let backend = small_chip(Precision::F16);
        let has_cores = backend.gpu.target.has_tensor_cores_for(scull_device::Element::F16);
        assert_eq!(has(&check_candidates(&case, &backend), "stem"), has_cores && stride == 2);
    }
}

#[test]
#[ignore = "needs a GPU"]
fn persistent_convolutions() {
    let backend = small_chip(Precision::F16);
    for stride in [1, 2] {
        let names = check_candidates(&convolution(88, 136, stride), &backend);
        assert_eq!(has(&names, "persistent"), backend.gpu.target.has_warpgroups());
    }
}

#[test]
#[ignore = "needs a GPU"]
fn direct_epilogues() {
    let backend = small_chip(Precision::F16);
    for case in [linear(530, 200, 288, Unary::Gelu), convolution(88, 96, 1)] {
        assert_eq!(has(&check_candidates(&case, &backend), "direct"), backend.gpu.target.has_warpgroups());
    }
}

#[test]
#[ignore = "needs a GPU"]
fn other_precisions() {
    for precision in [Precision::F32, Precision::Tf32, Precision::Bf16] {
        check_candidates(&convolution(80, 72, 2), &small_chip(precision));
    }
}

#[test]
#[ignore = "needs a GPU"]
fn narrow_and_depthwise() {
    for name in ["conv/stem/1", "depthwise/square/0", "depthwise/square/3", "conv_transpose/doubling/0"] {
        assert!(check_candidates(&case(name), &native(options(Precision::F16))).len() > 1);
    }
}

/// No library may bring a method that mixes pixels, or a rectifier that drops a NaN.
#[test]
#[ignore = "needs a GPU"]
fn outliers_and_whole_numbers() {
    let backend = native(options(Precision::F32));
    let sums = cases("exact", 0).into_iter().filter(|case| case.name.starts_with("exact/sums")).take(5);
    let spoilt = [0, 1, 7, 8, 10, 11].map(|variant| case(&format!("outliers/conv/{variant}")));
    for case in sums.chain(spoilt).chain([case("outliers/transposed/0")]) {
        check_candidates(&case, &backend);
    }
    for name in ["outliers/conv/5", "outliers/conv/10", "outliers/transposed/11", "outliers/attention/0"] {
        check_candidates(&case(name), &native(options(Precision::F16)));
    }
}

#[test]
#[ignore = "needs a GPU"]
fn attention_grids() {
    let backend = native(options(Precision::F16));
    for case in [attention(150, 300, 64, false, false), attention(200, 200, 40, true, true)] {
        assert!(has(&check_candidates(&case, &backend), "flash-4x2"));
    }
}

#[test]
#[ignore = "needs a GPU"]
fn attention_by_warpgroups() {
    let mut rising = attention(70, 420, 64, false, false);
    // Later keys outweigh the earlier by far, again and again.
    let keys = rising.feeds[0][1].as_slice_mut::<f32>().unwrap();
    keys.iter_mut().enumerate().for_each(|(index, key)| *key *= (1 + index / (3 * 64) % 420 / 60) as f32);
    let others = [
        attention(270, 290, 40, true, false),
        attention(140, 200, 128, false, true),
        attention(33, 97, 80, true, true),
    ];
    for (case, precision) in
        others.iter().chain([&rising]).zip([Precision::Bf16, Precision::F16, Precision::F16, Precision::F16])
    {
        let backend = small_chip(precision);
        assert_eq!(has(&check_candidates(case, &backend), "warpgroup"), backend.gpu.target.has_warpgroups());
    }
}

#[test]
#[ignore = "needs a GPU"]
fn attention_that_rounds() {
    let products = Some(Rounding { step: 0.125, low: -100.0, high: 155.0 });
    let weights = Some(Rounding { step: 1.0 / 2048.0, low: 0.0, high: 255.0 });
    let backend = small_chip(Precision::F16);
    for (keys, masked, rounded) in
        [(128, false, [products, weights]), (70, true, [None, weights]), (150, true, [products, None])]
    {
        assert!(!check_candidates(&rounded_attention([90, keys, 64], masked, masked, rounded), &backend).is_empty());
    }
}

#[test]
#[ignore = "needs a GPU"]
fn reductions_in_parts_and_over_many_slots() {
    let mut sample = Sample::new();
    let x = sample.input(&[2, 9001, 12]);
    let y = sample.graph.add(Op::Reduce { kind: ReduceKind::Mean, first: 1, end: 2 }, &[x]).unwrap();
    assert!(has(&check_candidates(&sample.finish(y), &native(options(Precision::F32))), "reduce"));
    let mut sample = Sample::new();
    let x = sample.input(&[9, 49, 136]);
    let y = sample.graph.add(Op::Reduce { kind: ReduceKind::Max, first: 1, end: 2 }, &[x]).unwrap();
    assert!(has(&check_candidates(&sample.finish(y), &small_chip(Precision::F16)), "reduce-many"));
}
