//! Lowering and compiling, which need no GPU.

use std::collections::HashSet;
use std::sync::{Arc, Mutex};

use scull_compile::Program;
use scull_compile::backend::{Backend, Executable, Offer, Peaks, Runner, Workspace};
use scull_compile::schedule::Schedule;
use scull_device::{Compiler, Libraries};
use scull_ir::{DType, Dim, Graph, Node, Op, Precision, Result, Sizes, Unary, bail};
use scull_testing::{Case, FAMILIES, cases};

use super::candidates::{Sample, attention, convolution, linear};
use super::{MAY_FALL_BACK, case};
use crate::launch::COMPILER_OPTIONS;
use crate::lower;
use crate::plan::{Plan, Scope, Size, Target};

/// Keeps the plans instead of loading them.
struct Lowerer(Target, Mutex<Vec<Plan>>);

struct Unloaded;

impl Backend for Lowerer {
    fn description(&self) -> String {
        format!("{:?}", self.0)
    }

    fn offer(&self) -> Offer {
        self.0.offer()
    }

    fn refusal(&self, graph: &Graph, node: &Node) -> Option<String> {
        lower::refusal(&self.0, graph, node)
    }

    fn load(&self, schedules: Vec<Schedule>) -> Result<Box<dyn Executable>> {
        *self.1.lock().unwrap() =
            schedules.into_iter().map(|schedule| lower::lower(schedule, &self.0)).collect::<Result<_>>()?;
        Ok(Box::new(Unloaded))
    }

    fn peaks(&self) -> Result<Peaks> {
        bail!(Device, "there is no device")
    }
}

impl Executable for Unloaded {
    fn weight_bytes(&self) -> usize {
        0
    }

    fn workspace(&self) -> Result<Arc<dyn Workspace>> {
        bail!(Device, "there is no device")
    }

    fn runner(&self, _: usize, _: &Arc<dyn Workspace>) -> Result<Box<dyn Runner>> {
        bail!(Device, "there is no device")
    }
}

pub(super) fn target(capability: u32, precision: Precision) -> Target {
    let shared_bytes = match capability {
        90 | 100 => 227,
        80 | 87 => 163,
        75 => 64,
        70 => 96,
        ..70 => 48,
        _ => 99,
    } << 10;
    let flash_attention = capability >= 75;
    Target {
        capability,
        multiprocessors: 132,
        shared_bytes,
        largest_cluster: if capability >= 90 { 8 } else { 1 },
        precision,
        conv_tf32: precision == Precision::Tf32,
        matmul_tf32: precision == Precision::Tf32,
        tensor_cores: true,
        mixes_signs: true,
        flash_attention,
        efficient_attention: true,
        narrows_everything: true,
        pieces: None,
    }
}

pub(super) fn plans(case: &Case, target: Target) -> Vec<Plan> {
    lowered(case, target).1
}

pub(super) fn lowered(case: &Case, target: Target) -> (Program, Vec<Plan>) {
    let lowerer = Lowerer(target, Mutex::default());
    let program = Program::compile(case.graph.clone(), &lowerer).unwrap();
    for fallback in &program.summary().fallbacks {
        assert!(MAY_FALL_BACK.iter().any(|name| fallback.reason.starts_with(name)), "{}: {fallback:?}", case.name);
    }
    (program, lowerer.1.into_inner().unwrap())
}

#[test]
fn every_task_has_a_kernel_for_first_sight_on_every_card() {
    for case in FAMILIES.iter().flat_map(|family| cases(family, 0)) {
        for target in [target(90, Precision::F16), target(86, Precision::Tf32), target(75, Precision::Bf16)] {
            for task in plans(&case, target).iter().flat_map(|plan| &plan.tasks) {
                let names: HashSet<_> = task.variants.iter().map(|variant| &variant.name).collect();
                assert!(task.variants.iter().any(|variant| variant.eager), "{}", case.name);
                assert_eq!(names.len(), task.variants.len(), "{}", case.name);
            }
        }
    }
}

pub(super) fn first_choices(case: &Case, target: Target) -> Vec<String> {
    let sizes = Sizes::default();
    let mut names = Vec::new();
    for plan in plans(case, target) {
        let table = plan.table.evaluate(&sizes);
        let tasks = plan.tasks.iter().filter(|task| task.tunable.is_some());
        names.extend(tasks.map(|task| task.name_of(task.first_choice(Scope::new(&table), &target, |_| true))));
    }
    names
}

#[test]
fn the_engine_follows_the_card_and_the_precision() {
    let case = linear(256, 64, 256, Unary::Relu);
    for (capability, precision, engine) in [
        (90, Precision::F16, "bulk-"),
        (90, Precision::Tf32, "bulk-"),
        (90, Precision::F32, "bulk_f16x3-"),
        (86, Precision::F32, "warp_f16x3-"),
        (75, Precision::F32, "plain-"),
        (86, Precision::Bf16, "warp-"),
        (100, Precision::F16, "warp-"),
        (75, Precision::F16, "warp-"),
        (75, Precision::Bf16, "plain-"),
        (70, Precision::F16, "plain-"),
    ] {
        let choice = first_choices(&case, target(capability, precision)).remove(0);
        assert!(choice.starts_with(engine), "{capability} {precision}: {choice}");
    }
}

#[test]
fn a_deep_product_with_few_tiles_is_split_where_clusters_exist() {
    let case = linear(49, 4096, 256, Unary::Relu);
    assert!(first_choices(&case, target(90, Precision::F16))[0].contains('/'));
    assert!(!first_choices(&case, target(80, Precision::F16))[0].contains('/'));
}

#[test]
fn a_transposed_convolution_multiplies_only_the_taps_that_reach_an_output() {
    let case = super::operators::transposed(&[(70, 16, 8, 4, 4)], 64, 24, 1);
    let plan = plans(&case, target(90, Precision::F16)).remove(0);
    let product = plan.tasks.iter().find_map(|task| task.tunable.as_ref()).unwrap();
    // Rows, columns and depth.
    assert_eq!(product.sizes[..3], [2 * 71, 8 * 24, 2 * 64].map(Size::Fixed));
}

#[test]
fn only_fixed_sizes_reach_the_copies_that_run_at_load() {
    for weights in [&[12, 5][..], &[2, 12, 5]] {
        let mut sample = Sample::new();
        let dims = &mut sample.graph.dims;
        let depth = dims.symbol("depth");
        let shape = vec![Dim::Fixed(2), Dim::Fixed(3), dims.mul(depth, depth)];
        let inputs = [sample.graph.add_input("x", DType::F32, shape).unwrap(), sample.weights(weights, 12)];
        let y = sample.graph.add(Op::MatMul, &inputs).unwrap();
        let plan = plans(&sample.finish(y), target(90, Precision::F16)).remove(0);
        assert!(plan.packing.iter().all(|copy| copy.kernel.blocks.fixed().is_some()));
        assert!(weights.len() > 2 || !plan.packing.is_empty());
    }
}

#[test]
fn an_image_is_copied_at_most_once_before_its_convolution() {
    for (variant, copies) in [0, 0, 1].into_iter().enumerate() {
        let plan = plans(&case(&format!("conv/stem/{variant}")), target(90, Precision::F16)).remove(0);
        assert_eq!(plan.tasks.iter().position(|task| task.tunable.is_some()), Some(copies));
    }
}

#[test]
#[ignore = "needs NVRTC"]
fn no_hot_kernel_spills_registers_or_serialises_its_products() {
    let (compiler, options) =
        (Compiler::new(&Libraries::shared()), [&COMPILER_OPTIONS[..], &["--ptxas-options=-v"]].concat());
    let all = [
        linear(530, 456, 224, Unary::Gelu),
        convolution(88, 136, 1),
        attention(20, 30, 64, false, false),
        attention(20, 30, 128, true, false),
        case("depthwise/square/3"),
        case("conv/stem/1"),
        super::quantized::block(DType::U8, 128),
        super::quantized::block_above(0, DType::U8, 128),
        super::quantized::float8_block(),
        super::quantized::attention_into_bytes(64),
    ];
    let mut faults = Vec::new();
    let wide = [linear(530, 456, 200, Unary::Gelu), convolution(96, 136, 1), attention(20, 30, 64, false, false)];
    let in_f16 = all.iter().flat_map(|case| plans(case, target(90, Precision::F16)));
    for plan in in_f16.chain(wide.iter().flat_map(|case| plans(case, target(90, Precision::F32)))) {
        for variant in plan.tasks.iter().filter(|task| task.tunable.is_some()).flat_map(|task| &task.variants) {
            let (_, log) = compiler.compile_with_log(&plan.sources[variant.source].text(), "sm_90a", &options).unwrap();
            // A known fault: these two spill some 100 bytes where they mend an image's edge for a zero point.
            let is_known = plan.sources[variant.source].generated.contains("PADDED_AXES 2")
                && ["persistent-128x128x6", "direct-128x128x7"].contains(&&*variant.name);
            let spills = !log.contains(" 0 bytes stack frame, 0 bytes spill stores");
            if (spills && !is_known) || log.contains("Performance Loss") {
                faults.push(format!("{}: {log}", variant.name));
            }
        }
    }
    assert!(faults.is_empty(), "{}", faults.join("\n"));
}
