//! The kernels for AVX-512F.

use crate::kernels::{Kernels, kernel_table};
use crate::vector::{Avx512, Vector};

kernel_table!(Avx512, #[target_feature(enable = "avx512f,avx2,fma")], panel_vectors: 3, strassen: None, pairs_lines: true, tiles: [
    1: [1, 2, 3, 4, 5, 6, 7, 8],
    2: [1, 2, 3, 4, 5, 6, 7, 8],
    3: [1, 2, 3, 4, 5, 6, 7, 8],
    4: [1, 2, 3, 4, 5, 6]
]);

pub(super) fn detect() -> Option<&'static Kernels> {
    (is_x86_feature_detected!("avx512f") && super::avx2::detect().is_some()).then_some(&KERNELS)
}
