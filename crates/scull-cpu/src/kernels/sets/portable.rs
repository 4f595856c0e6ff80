//! The kernels for any CPU.

use crate::kernels::digits::{self, DIGITS, DigitKernels, QUAD, digit_kernels};
use crate::kernels::matrix_unit::dots::Dot;
use crate::kernels::matrix_unit::{MatrixKernels, Pairs, emulated, matrix_kernels};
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

type Tiles = emulated::Tiles<4, false>;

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
        self.add_bytes([PLACE / 2, PLACE % 2], [LEFT, RIGHT], |digit| digit.cast_signed().into());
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
