//! Integer products on AMX, whose tiles of the right side are sixteen quads of a panel as they lie.

use std::arch::asm;

use super::tile::LINE;
use super::vnni::KERNELS_512;
use super::{GROUP, IntegerKernels, PANEL, Strip};
use crate::kernels::amx::{hold, is_granted};
use crate::vector::prefetch;

/// The rows of a tile, and its quads.
const SIDE: usize = 16;

pub(super) fn detect() -> Option<&'static IntegerKernels> {
    static KERNELS: IntegerKernels = IntegerKernels {
        name: "amx",
        density: 360,
        row_multiple: SIDE,
        quad_multiple: SIDE,
        hold,
        multiply,
        ..KERNELS_512
    };
    super::vnni::detect_512().filter(|_| is_granted()).map(|_| &KERNELS)
}

/// One instruction, perhaps on rows in memory.
macro_rules! amx {
    ($text:literal) => {
        asm!($text, options(nomem, nostack, preserves_flags))
    };
    ($text:literal, $start:expr, $pitch:expr) => {
        asm!($text, in(reg) $start, in(reg) $pitch, options(nostack, preserves_flags))
    };
}

/// Up to 32 rows by 32 columns at a time: four tiles of sums, two of the left side and two of the right.
unsafe fn multiply(strip: &Strip) {
    let Strip { left, quads, weights, panels, ref initial, sums } = *strip;
    let lines = (2 * SIDE).div_ceil(left.rows.div_ceil(2 * SIDE));
    // Weights that are few stay in the cache, or soon will.
    let lines = if quads > 4 * SIDE { lines } else { 0 };
    for panel in (0..panels).step_by(2) {
        let (is_wide, right) = (panel + 1 < panels, weights.wrapping_add(panel * quads * LINE));
        let mut upcoming = right.wrapping_add(2 * quads * LINE).cast::<u8>();
        for row in (0..left.rows).step_by(2 * SIDE) {
            let is_tall = row + SIDE < left.rows;
            // SAFETY: the strip is valid, its rows and quads are padded to whole tiles, and the tiles are claimed.
            unsafe {
                let (first, to) = (initial.as_ptr().add(panel * PANEL), sums.add(row * GROUP + panel * PANEL));
                amx!("tileloadd tmm0, [{} + {}]", first, 0usize);
                amx!("tileloadd tmm1, [{} + {}]", first.add(PANEL), 0usize);
                amx!("tileloadd tmm2, [{} + {}]", first, 0usize);
                amx!("tileloadd tmm3, [{} + {}]", first.add(PANEL), 0usize);
                for quad in (0..quads).step_by(SIDE) {
                    let rows = left.start.add(row * left.pitch + 4 * quad);
                    amx!("tileloadd tmm4, [{} + {}]", rows, left.pitch);
                    amx!("tileloadd tmm6, [{} + {}]", right.add(quad * LINE), LINE);
                    amx!("tdpbusd tmm0, tmm4, tmm6");
                    if is_wide {
                        amx!("tileloadd tmm7, [{} + {}]", right.add((quads + quad) * LINE), LINE);
                        amx!("tdpbusd tmm1, tmm4, tmm7");
                    }
                    if is_tall {
                        amx!("tileloadd tmm5, [{} + {}]", rows.add(SIDE * left.pitch), left.pitch);
                        amx!("tdpbusd tmm2, tmm5, tmm6");
                        if is_wide {
                            amx!("tdpbusd tmm3, tmm5, tmm7");
                        }
                    }
                    for _ in 0..lines {
                        prefetch(upcoming);
                        upcoming = upcoming.wrapping_add(LINE);
                    }
                }
                amx!("tilestored [{} + {}], tmm0", to, 4 * GROUP);
                amx!("tilestored [{} + {}], tmm1", to.add(PANEL), 4 * GROUP);
                if is_tall {
                    amx!("tilestored [{} + {}], tmm2", to.add(SIDE * GROUP), 4 * GROUP);
                    amx!("tilestored [{} + {}], tmm3", to.add(SIDE * GROUP + PANEL), 4 * GROUP);
                }
            }
        }
    }
}
