//! A seeded sample of the families' cases, small enough for the emulator.

use std::collections::HashSet;

use scull_ir::{Precision, Tensor, Unary};
use scull_testing::{Case, FAMILIES, cases};

use super::candidates::{attention, convolution, linear};
use super::lowering::lowered;
use super::operators::check;
use super::{backend_for, options};

/// Of a case's inputs, in all its feeds.
const MOST_ELEMENTS: usize = 100_000;
const CASES_PER_FAMILY: usize = 3;

/// A few cases of each family, and any more that add a kernel. `SCULL_SAMPLE_SEED` draws others.
#[test]
#[ignore = "needs a GPU"]
fn every_family_and_kernel() {
    let seed =
        std::env::var("SCULL_SAMPLE_SEED").map_or(0, |seed| seed.parse().expect("SCULL_SAMPLE_SEED is a number"));
    // So few multiprocessors that the first product below reaches the persistent kernel.
    let [narrow, wide] = [Precision::F16, Precision::F32]
        .map(|precision| backend_for(options(precision), |target| target.multiprocessors = 2));
    for case in [
        linear(260, 200, 256, Unary::Gelu),
        convolution(40, 24, 2),
        super::case("conv/stem/0"),
        attention(40, 70, 32, true, true),
        super::candidates::long_attention(),
    ] {
        check(&case, &narrow);
    }
    let (mut random, mut seen) = (fastrand::Rng::with_seed(seed), HashSet::new());
    for family in FAMILIES {
        let mut all: Vec<Case> = cases(family, seed);
        all.retain(|case| case.feeds.iter().flatten().map(Tensor::len).sum::<usize>() <= MOST_ELEMENTS);
        random.shuffle(&mut all);
        let mut checked = 0;
        for case in &all {
            // These families' results are judged only in f32.
            let is_exact = ["quantized", "control", "f64", "exact", "outliers"].contains(family);
            let backend = if is_exact || checked % 2 == 1 { &wide } else { &narrow };
            let (program, plans) = lowered(case, backend.gpu.target);
            if !program.summary().fallbacks.is_empty() {
                continue;
            }
            let known = seen.len();
            seen.extend(plans.iter().flat_map(|plan| &plan.sources).map(|source| source.template));
            if checked < CASES_PER_FAMILY || seen.len() > known {
                check(case, backend);
                checked += 1;
            }
        }
        assert!(checked > 0, "no case of {family} was run");
    }
}
