//! Cards other than the one at hand: what is lowered and compiled for them, and their kernels run on this one.

use std::collections::{BTreeSet, HashSet};
use std::sync::Arc;

use scull_compile::Program;
use scull_device::{Compiler, Libraries, OLDEST_CAPABILITY};
use scull_ir::{Cell, DType, Op, Precision, Tensor, Unary};
use scull_testing::{Case, FAMILIES, cases};

use super::candidates::{attention, check_candidates, convolution, linear};
use super::lowering::{plans, target};
use super::operators::{check, recurrent, single};
use super::{backend_for, case, native, older, options};
use crate::GpuBackend;
use crate::launch::COMPILER_OPTIONS;
use crate::plan::{Scope, Source, Target, Template};

pub fn large_cases() -> [Case; 5] {
    let (product, row) = (linear(530, 456, 224, Unary::Gelu), linear(1, 64, 64, Unary::Gelu));
    [product, row, convolution(88, 136, 1), attention(150, 300, 128, true, true), attention(520, 530, 128, true, false)]
}

/// Every kernel, each engine of the products in each precision, and every variant for first sight in f16.
pub fn representatives(target: impl Fn(Precision) -> Target) -> Vec<Source> {
    let all: Vec<_> = large_cases().into_iter().chain(FAMILIES.iter().flat_map(|family| cases(family, 0))).collect();
    let (mut seen, mut sources) = (HashSet::new(), Vec::new());
    for precision in [Precision::F16, Precision::F32, Precision::Tf32, Precision::Bf16] {
        let (target, is_first) = (target(precision), precision == Precision::F16);
        let cases = if matches!(precision, Precision::F16 | Precision::F32) { &all[..] } else { &all[..4] };
        for plan in cases.iter().flat_map(|case| plans(case, target)) {
            let variants = plan.tasks.iter().flat_map(|task| &task.variants);
            let named = variants.filter_map(|variant| {
                let source = &plan.sources[variant.source];
                let engine = variant.name.split('-').next()?;
                let is_product = matches!(source.template, Template::Gemm | Template::GemmPersistent);
                let is_tile = is_product || source.template == Template::AttentionFlash;
                let kind = match source.template {
                    Template::Recurrent => format!("clusters {}", !source.generated.contains("SPLIT 1")),
                    _ if source.generated.contains("FLOAT8 true") => format!("{engine} of e4m3"),
                    _ if source.generated.contains("INTEGERS 1") => format!("{engine} of bytes"),
                    _ if is_tile && is_first && variant.eager => variant.name.clone(),
                    _ if is_tile => format!("{engine} {precision}"),
                    _ => return None,
                };
                Some((source, kind))
            });
            for (source, kind) in named.chain(plan.sources.iter().map(|source| (source, String::new()))) {
                if seen.insert((source.template, kind)) && !sources.contains(source) {
                    sources.push(source.clone());
                }
            }
        }
    }
    sources
}

/// Fails unless the text of each file in `kernels/` is in some source, but for the kernels that are `left_out`.
pub fn assert_every_file_is_in(sources: &[Source], left_out: &[Template]) {
    let texts: Vec<_> = sources.iter().map(Source::text).collect();
    let mut missing = BTreeSet::new();
    for file in std::fs::read_dir(concat!(env!("CARGO_MANIFEST_DIR"), "/kernels")).unwrap().map(Result::unwrap) {
        let (name, code) = (file.file_name().into_string().unwrap(), std::fs::read_to_string(file.path()).unwrap());
        if !name.starts_with('.') && !texts.iter().any(|text| text.contains(&code)) {
            missing.insert(name);
        }
    }
    assert_eq!(missing, left_out.iter().map(|template| format!("{}.cu", template.name())).collect());
}

fn compile_for(capability: u32, architecture: &str, left_out: &[Template]) {
    let mixes_signs = Target::compiler_mixes_signs(Libraries::shared().runtime_version().ok());
    let sources = representatives(|precision| Target { mixes_signs, ..target(capability, precision) });
    assert_every_file_is_in(&sources, left_out);
    let (compiler, mut faults) = (Compiler::with_cache(&Libraries::shared(), None), Vec::new());
    let options = [&COMPILER_OPTIONS[..], &["--ptxas-options=-v"]].concat();
    for source in &sources {
        let fault = match compiler.compile_with_log(&source.text(), architecture, &options) {
            Ok((code, _)) if code.starts_with(b"\x7fELF") != architecture.starts_with("sm_") => {
                "wrong kind of code".into()
            }
            // Launches ask for up to all of a block's shared memory, so none may be static.
            Ok((_, log)) if log.contains("bytes smem") => log,
            Ok(_) => continue,
            Err(error) => error.to_string(),
        };
        faults.push(format!("{:?}: {fault}", source.template));
    }
    println!("{} sources", sources.len());
    assert!(faults.is_empty(), "{}", faults.join("\n"));
}

#[test]
#[ignore = "needs the NVRTC of CUDA 12"]
fn compile_for_the_oldest_card() {
    let architecture = format!("sm_{OLDEST_CAPABILITY}");
    compile_for(
        OLDEST_CAPABILITY,
        &architecture,
        &[
            Template::AttentionFlash,
            Template::AttentionWarpgroup,
            Template::Cells,
            Template::F16x3Weights,
            Template::GemmPersistent,
            Template::Stem,
        ],
    );
}

#[test]
#[ignore = "needs NVRTC"]
fn compile_for_turing() {
    compile_for(75, "sm_75", &[Template::AttentionWarpgroup, Template::F16x3Weights, Template::GemmPersistent]);
}

#[test]
#[ignore = "needs NVRTC"]
fn compile_for_ampere() {
    compile_for(86, "sm_86", &[Template::AttentionWarpgroup, Template::GemmPersistent]);
}

#[test]
#[ignore = "needs NVRTC"]
fn compile_for_hopper() {
    compile_for(90, "sm_90a", &[]);
}

#[test]
#[ignore = "needs NVRTC 12.8"]
fn compile_for_blackwell() {
    compile_for(120, "sm_120", &[Template::AttentionWarpgroup, Template::GemmPersistent]);
}

#[test]
#[ignore = "needs NVRTC"]
fn compile_for_a_card_that_nvrtc_does_not_know() {
    compile_for(120, "compute_90", &[Template::AttentionWarpgroup, Template::GemmPersistent]);
}

#[test]
fn every_kernel_fits_every_cards_shared_memory() {
    let zeros = |dtype, shape: &[usize]| Tensor::zeros(dtype, shape).unwrap();
    let heads = scull_ir::Attention::new(1.0, false, scull_ir::ZeroedRows::None);
    let mut all = Vec::from(large_cases());
    all.extend([
        single(Op::MatMul, vec![zeros(DType::F64, &[300, 300]); 2]),
        single(Op::Attention(heads), vec![zeros(DType::F64, &[1, 40, 1, 256]); 3]),
        single(Op::ArgSort { descending: false, count: 200_000.into() }, vec![zeros(DType::F64, &[200_000])]),
        recurrent(Cell::Lstm, 256),
        recurrent(Cell::Simple, 2456),
    ]);
    for capability in [OLDEST_CAPABILITY, 70, 75, 80, 86, 90, 100, 120] {
        for target in [Precision::F32, Precision::Tf32, Precision::F16].map(|precision| target(capability, precision)) {
            for task in all.iter().flat_map(|case| plans(case, target)).flat_map(|plan| plan.tasks) {
                assert!(task.variants.iter().any(|variant| variant.eager), "{capability} {}", task.step.name());
                for variant in &task.variants {
                    let bytes = Scope::new(&[]).get(variant.kernel.shared_bytes());
                    assert!(bytes <= target.shared_bytes, "{capability} {}: {bytes}", variant.name);
                }
            }
        }
    }
    let graph = recurrent(Cell::Simple, 2457).graph;
    let refuses = |capability| {
        let target = target(capability, Precision::F32);
        graph.nodes().iter().any(|node| crate::lower::refusal(&target, &graph, node).is_some())
    };
    assert_eq!([OLDEST_CAPABILITY, 75].map(refuses), [true, false]);
}

/// The clusters of a deep product and of a large cell, at first sight and once tuned.
fn check_clusters(backend: &GpuBackend, most: i64) {
    let blocks = |name: &str| name.split_once('/').map_or(1, |(_, split)| split.parse().unwrap());
    let (product, cell) = (linear(20, 1048, 16, Unary::Relu), recurrent(Cell::Lstm, 256));
    for case in [&product, &cell] {
        check(case, backend);
        Program::compile(case.graph.clone(), backend)
            .unwrap()
            .start()
            .unwrap()
            .tune(&Vec::from_iter(&case.feeds[0]))
            .unwrap();
    }
    let largest = |case| check_candidates(case, backend).iter().map(|(name, _)| blocks(name)).max();
    assert_eq!([&product, &cell].map(largest), [Some(most), Some(1 << most.ilog2())]);
}

#[test]
#[ignore = "needs a GPU"]
fn clusters_are_as_large_as_the_driver_allows() {
    let (backend, mut allowed) = (native(options(Precision::F16)), 1);
    if backend.gpu.target.has_clusters() {
        let sources = plans(&recurrent(Cell::Lstm, 256), backend.gpu.target).remove(0).sources;
        let source = sources.iter().find(|source| source.forms_clusters()).unwrap();
        let kernel = backend.gpu.load(source, &backend.gpu.compile(source).unwrap()).unwrap();
        allowed = kernel.function.largest_cluster(32, 0).unwrap().min(8).into();
    }
    println!("clusters of {allowed}");
    check_clusters(&backend, allowed);
}

#[test]
#[ignore = "needs a GPU"]
fn smaller_clusters_serve_where_eight_are_refused() {
    let backend = backend_for(options(Precision::F16), |target| target.largest_cluster = target.largest_cluster.min(3));
    check_clusters(&backend, backend.gpu.target.largest_cluster);
}

/// Runs what another card is given, from PTX, so that its branches of `intrinsics.cuh` are the ones compiled.
fn check_through_ptx(architecture: &str, change: impl Fn(&mut Target)) {
    for precision in [Precision::F16, Precision::Bf16, Precision::Tf32] {
        let mut backend = backend_for(options(precision), &change);
        Arc::get_mut(&mut backend.gpu).unwrap().architecture = architecture.into();
        let products = [linear(70, 1048, 136, Unary::Relu), convolution(88, 136, 1), attention(40, 90, 64, true, true)];
        products
            .iter()
            .chain([&recurrent(Cell::Lstm, 256), &case("order/top/2")])
            .for_each(|case| check(case, &backend));
        [DType::U8, DType::I8].into_iter().for_each(|dtype| check(&super::quantized::block(dtype, 64), &backend));
    }
}

/// CUDA 13 makes no PTX for anything older than Turing.
#[test]
#[ignore = "needs a GPU of compute capability 7.5"]
fn maxwells_kernels_run_from_ptx() {
    check_through_ptx("compute_75", |target| older(OLDEST_CAPABILITY)(target));
}

#[test]
#[ignore = "needs a GPU of compute capability 7.5"]
fn turings_kernels_run_from_ptx() {
    check_through_ptx("compute_75", |target| older(75)(target));
}

#[test]
#[ignore = "needs a GPU of compute capability 9.0"]
fn blackwells_kernels_run_from_ptx() {
    check_through_ptx("compute_90", |target| (target.capability, target.shared_bytes) = (120, 99 << 10));
}
