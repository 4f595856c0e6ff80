//! The AMD dialect. The tests' names start with `amd_`, so that a run on an NVIDIA machine can leave them out.

use scull_device::{Compiler, Libraries};
use scull_ir::Precision;
use scull_testing::cases;

use super::candidates::{check_candidates, has};
use super::cards::{assert_every_file_is_in, large_cases, representatives};
use super::lowering::{plans, target};
use super::{native, options};
use crate::launch::COMPILER_OPTIONS;
use crate::plan::{Scope, Source, Target, Template};

const LDS_BYTES: i64 = 64 << 10;
/// They are written for NVIDIA's matrix instructions.
const NEVER_CHOSEN: [Template; 6] = [
    Template::AttentionWarpgroup,
    Template::AttentionFlash,
    Template::Cells,
    Template::F16x3Weights,
    Template::GemmPersistent,
    Template::Stem,
];

fn amd(precision: Precision) -> Target {
    Target { shared_bytes: LDS_BYTES, ..target(0, precision) }
}

#[test]
fn amd_is_given_only_kernels_that_it_has_and_that_fit() {
    for precision in [Precision::F32, Precision::Tf32, Precision::F16, Precision::Bf16] {
        for plan in large_cases().iter().flat_map(|case| plans(case, amd(precision))) {
            assert!(plan.tasks.iter().all(|task| task.variants.iter().any(|variant| variant.eager)));
            for variant in plan.tasks.iter().flat_map(|task| &task.variants) {
                let Source { template, generated, .. } = plan.sources[variant.source].clone();
                assert!(!NEVER_CHOSEN.contains(&template) && !generated.contains("asm"), "{}", variant.name);
                assert!(template != Template::Gemm || variant.name.starts_with("plain-"), "{}", variant.name);
                assert!(Scope::new(&[]).get(variant.kernel.shared_bytes()) <= LDS_BYTES, "{}", variant.name);
            }
        }
    }
}

#[test]
#[ignore = "needs hipRTC"]
fn amd_compiles_every_kernel_for_both_wavefront_widths() {
    let (compiler, sources) = (Compiler::new(&Libraries::shared()), representatives(amd));
    assert_every_file_is_in(&sources, &NEVER_CHOSEN);

    let mut faults = Vec::new();
    for source in &sources {
        let compile = |architecture| compiler.compile(&source.text(), architecture, &COMPILER_OPTIONS);
        let fault = ["gfx90a", "gfx942", "gfx1100"].into_iter().find_map(|architecture| compile(architecture).err());
        faults.extend(fault.map(|fault| format!("{:?}: {fault}", source.template)));
    }
    println!("{} sources", sources.len());
    assert!(faults.is_empty(), "{}", faults.join("\n"));
}

#[test]
#[ignore = "needs an AMD GPU and MIOpen"]
fn amd_tries_miopen_for_convolutions() {
    for precision in [Precision::F32, Precision::F16] {
        let (backend, all) = (native(options(precision)), cases("conv", 0));
        // It takes only some of them: those with dense tensors and equal padding.
        let mut served = all.iter().step_by(3).filter(|case| has(&check_candidates(case, &backend), "miopen"));
        assert!(served.nth(2).is_some());
    }
}
