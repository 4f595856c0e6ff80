//! The kernels for any CPU.

use crate::kernels::digits::{self, DIGITS, DigitKernels, QUAD, digit_kernels};
use crate::kernels::matrix_unit::dots::Dot;
use crate::kernels::matrix_unit::pipeline::Registers;
use crate::kernels::matrix_unit::{MatrixKernels, Pairs, matrix_kernels};
use crate::kernels::{Kernels, Rows, kernel_table};
use crate::vector::{Portable, Vector};

kernel_table!(Portable, #[inline(never)], panel_vectors: 2, strassen: None, pairs_lines: true, tiles: [
    1: [1, 2, 3, 4],
    2: [1, 2, 3, 4]
]);

/// Gives the results of bf16 hardware on any CPU, more slowly than f32.
pub(super) static DOT_PRODUCTS: MatrixKernels =
    matrix_kernels!("emulated bf16", Portable, dots: Tiles, #[inline(never)]);

impl Dot<Portable> for Tiles {
    #[inline(always)]
    fn add(left: Portable, right: Portable, sum: Portable) -> Portable {
        let first = |pair: f32| f32::from_bits(pair.to_bits() << 16);
        let second = |pair: f32| f32::from_bits(pair.to_bits() & 0xffff_0000);
        sum + left.zip(right, |a, b| second(a) * second(b)) + left.zip(right, |a, b| first(a) * first(b))
    }
}

/// Gives the results of AMX on any CPU, with tiles of four, so that tests reach its paths.
pub(super) static MATRIX_UNIT: MatrixKernels =
    matrix_kernels!("emulated tiles", Portable, tiles: Tiles, #[inline(never)], |_| ());

type Tile = [[f32; 4]; 4];

#[derive(Default)]
struct Tiles {
    sums: [[Tile; 2]; 2],
    left: [Tile; 2],
    right: [Tile; 2],
}

impl Registers for Tiles {
    const SIDE: usize = 4;

    fn zero<const ROW: usize, const COLUMN: usize>(&mut self) {
        self.sums[ROW][COLUMN] = Tile::default();
    }

    unsafe fn load_left<const ROW: usize>(&mut self, tile: Rows, _: bool) {
        // SAFETY: the caller's promise.
        self.left[ROW] = std::array::from_fn(|row| unsafe { *tile.at(row, 0).cast() });
    }

    unsafe fn load_right<const COLUMN: usize>(&mut self, tile: *const f32, _: bool) {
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
}

impl Pairs<Portable> for Tiles {
    fn round(first: Portable, second: Portable) -> Portable {
        let [a, b] = [first, second].map(|own| own.0.map(|value| u32::from(half::bf16::from_f32(value).to_bits())));
        Portable([a[0] | a[1] << 16, a[2] | a[3] << 16, b[0] | b[1] << 16, b[2] | b[3] << 16].map(f32::from_bits))
    }

    fn pair(Portable(a): Portable, Portable(b): Portable) -> Portable {
        Self::round(Portable([a[0], b[0], a[1], b[1]]), Portable([a[2], b[2], a[3], b[3]]))
    }

    fn widen(Portable(pairs): Portable) -> [Portable; 2] {
        let value = |index: usize| f32::from_bits(pairs[index / 2].to_bits() >> (index % 2 * 16) << 16);
        [[0, 1, 2, 3], [4, 5, 6, 7]].map(|indices| Portable(indices.map(value)))
    }
}

/// The same for its products in digits.
pub(super) static DIGIT_UNIT: DigitKernels =
    digit_kernels!("emulated tiles", Portable, Tiles, #[inline(never)], |_| ());

impl digits::Unit<Portable> for Tiles {
    fn add_digits<const PLACE: usize, const LEFT: usize, const RIGHT: usize>(&mut self) {
        let digits = |quad: f32| quad.to_ne_bytes().map(|digit| i32::from(digit.cast_signed()));
        for (sums, left) in self.sums[PLACE / 2][PLACE % 2].iter_mut().zip(self.left[LEFT]) {
            for (quad, line) in left.into_iter().zip(self.right[RIGHT]) {
                for (sum, other) in sums.iter_mut().zip(line) {
                    let terms = digits(quad).into_iter().zip(digits(other)).map(|(a, b)| a * b);
                    *sum = f32::from_bits((sum.to_bits().cast_signed() + terms.sum::<i32>()).cast_unsigned());
                }
            }
        }
    }

    fn split(values: [Portable; QUAD]) -> [Portable; DIGITS] {
        let digit = |value: f32, shift: u32| {
            ((value.round_ties_even() as i32).wrapping_add(0x8080 & ((1 << shift) - 1)) >> shift) as u8
        };
        let lane = |lane: usize, shift| f32::from_ne_bytes(values.map(|own| digit(own.0[lane], shift)));
        [16, 8, 0].map(|shift| Portable(std::array::from_fn(|index| lane(index, shift))))
    }

    fn join(digits: [Portable; DIGITS]) -> [Portable; QUAD] {
        let digit =
            |own: &Portable, lane: usize, index: usize| f32::from(own.0[lane].to_ne_bytes()[index].cast_signed());
        let number = |lane, index| digits.iter().fold(0.0, |number, own| 256.0 * number + digit(own, lane, index));
        std::array::from_fn(|index| Portable(std::array::from_fn(|lane| number(lane, index))))
    }

    fn to_float(sums: Portable) -> Portable {
        Portable(sums.0.map(|sum| sum.to_bits().cast_signed() as f32))
    }
}
