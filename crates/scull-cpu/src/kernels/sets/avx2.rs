//! The kernels for AVX2 with FMA.

use crate::kernels::strassen::{self, StrassenKernels};
use crate::kernels::{Kernels, kernel_table};
use crate::vector::{Avx2, Vector};

kernel_table!(Avx2, #[target_feature(enable = "avx2,fma")], panel_vectors: 2, strassen: Some(&STRASSEN), pairs_lines: false, tiles: [
    1: [1, 2, 3, 4, 5, 6, 7, 8],
    2: [1, 2, 3, 4, 5, 6],
    3: [1, 2, 3, 4]
]);

static STRASSEN: StrassenKernels = StrassenKernels { combine, sweeps: [sweep::<2>, sweep::<3>] };

#[target_feature(enable = "avx2,fma")]
unsafe fn combine(combination: &strassen::Combination) {
    // SAFETY: the contract is the same.
    unsafe { strassen::combine::<Avx2>(combination) }
}

#[target_feature(enable = "avx2,fma")]
unsafe fn sweep<const VECTORS: usize>(sweep: &strassen::Sweep) {
    // SAFETY: the contract is the same.
    unsafe { strassen::sweep::<Avx2, VECTORS>(sweep) }
}

pub(super) fn detect() -> Option<&'static Kernels> {
    (is_x86_feature_detected!("avx2") && is_x86_feature_detected!("fma")).then_some(&KERNELS)
}
