//! The kernels for any CPU.

use crate::kernels::matrix_unit::{MatrixKernels, Unit, matrix_kernels};
use crate::kernels::pairs::{self, PairKernels, Round};
use crate::kernels::tile::{self, Multiply};
use crate::kernels::{Kernels, Rows, kernel_table};
use crate::vector::{Portable, Vector};

kernel_table!(Portable, #[inline(never)], panel_vectors: 2, strassen: None, tiles: [
    1: [1, 2, 3, 4],
    2: [1, 2, 3, 4]
]);

/// Gives the results of bf16 hardware on any CPU, more slowly than f32.
pub(super) static PAIRS: PairKernels = PairKernels {
    name: "emulated bf16",
    kernels: &Kernels {
        tiles: &[
            &[tile::tiles::<Portable, Pairs, 1, 1>, tile::tiles::<Portable, Pairs, 2, 1>],
            &[tile::tiles::<Portable, Pairs, 1, 2>, tile::tiles::<Portable, Pairs, 2, 2>],
        ],
        streaming: None,
        ..KERNELS
    },
    narrow: pairs::narrow::<Portable, Pairs>,
};

struct Pairs;

impl Multiply<Portable> for Pairs {
    #[inline(always)]
    fn add(left: Portable, right: Portable, sum: Portable) -> Portable {
        let first = |pair: f32| f32::from_bits(pair.to_bits() << 16);
        let second = |pair: f32| f32::from_bits(pair.to_bits() & 0xffff_0000);
        sum + left.zip(right, |a, b| second(a) * second(b)) + left.zip(right, |a, b| first(a) * first(b))
    }
}

impl Round<Portable> for Pairs {
    #[inline(always)]
    unsafe fn store(vector: Portable, to: *mut u16) {
        // SAFETY: the caller's promise.
        unsafe { *to.cast() = vector.0.map(half::bf16::from_f32) }
    }
}

/// Gives the results of AMX on any CPU, with tiles of four, so that tests reach its paths.
pub(super) static MATRIX_UNIT: MatrixKernels =
    matrix_kernels!("emulated tiles", Portable, Tiles, #[inline(never)], |_| ());

type Tile = [[f32; 4]; 4];

#[derive(Default)]
struct Tiles {
    sums: [[Tile; 2]; 2],
    left: [Tile; 2],
    right: [Tile; 2],
}

impl Unit<Portable> for Tiles {
    fn zero(&mut self) {
        self.sums = Default::default();
    }

    unsafe fn load_left<const ROW: usize>(&mut self, tile: *const f32, _: bool) {
        // SAFETY: the caller's promise.
        self.left[ROW] = unsafe { *tile.cast() };
    }

    unsafe fn load_right<const COLUMN: usize>(&mut self, tile: *const f32) {
        // SAFETY: the caller's promise.
        self.right[COLUMN] = unsafe { *tile.cast() };
    }

    /// AMX takes subnormal numbers for zero.
    fn add<const ROW: usize, const COLUMN: usize>(&mut self) {
        let flush = |value: f32| if value.is_subnormal() { 0.0 } else { value };
        let halves = |pair: f32| [pair.to_bits() << 16, pair.to_bits() & 0xffff_0000].map(f32::from_bits).map(flush);
        for (sums, left) in self.sums[ROW][COLUMN].iter_mut().zip(self.left[ROW]) {
            for (column, sum) in sums.iter_mut().enumerate() {
                let pairs =
                    left.iter().zip(&self.right[COLUMN]).map(|(&own, line)| (halves(own), halves(line[column])));
                *sum = flush(*sum + pairs.map(|(a, b)| flush(a[0] * b[0]) + flush(a[1] * b[1])).sum::<f32>());
            }
        }
    }

    unsafe fn store<const ROW: usize, const COLUMN: usize>(&self, to: Rows) {
        // SAFETY: the caller's promise.
        (0..4).for_each(|row| unsafe { *to.at(row, 0).cast() = self.sums[ROW][COLUMN][row] });
    }

    fn round(first: Portable, second: Portable) -> Portable {
        let [a, b] = [first, second].map(|own| own.0.map(|value| u32::from(half::bf16::from_f32(value).to_bits())));
        Portable([a[0] | a[1] << 16, a[2] | a[3] << 16, b[0] | b[1] << 16, b[2] | b[3] << 16].map(f32::from_bits))
    }

    fn pair(Portable(a): Portable, Portable(b): Portable) -> Portable {
        Self::round(Portable([a[0], b[0], a[1], b[1]]), Portable([a[2], b[2], a[3], b[3]]))
    }

    unsafe fn widen(from: *const f32) -> Portable {
        // SAFETY: the caller's promise.
        Portable(unsafe { *from.cast::<[half::bf16; 4]>() }.map(f32::from))
    }
}
