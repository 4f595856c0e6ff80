//! Gives AMX's results on any CPU, so that tests reach its paths.

use super::pipeline::Registers;
use crate::kernels::Rows;

/// Tiles of so many rows, which multiply bf16, or unsigned `BYTES` by signed ones.
pub(crate) struct Tiles<const SIDE: usize, const BYTES: bool> {
    pub sums: [[[[f32; SIDE]; SIDE]; 2]; 2],
    left: [[[f32; SIDE]; SIDE]; 2],
    right: [[[f32; SIDE]; SIDE]; 2],
}

impl<const SIDE: usize, const BYTES: bool> Default for Tiles<SIDE, BYTES> {
    fn default() -> Self {
        let two = [[[0.0; SIDE]; SIDE]; 2];
        Self { sums: [two; 2], left: two, right: two }
    }
}

impl<const SIDE: usize, const BYTES: bool> Tiles<SIDE, BYTES> {
    /// Adds the product of two tiles of bytes to a tile of integers. The right ones are signed, and `read` gives the left ones.
    #[inline(never)]
    pub fn add_bytes(&mut self, [row, column]: [usize; 2], [left, right]: [usize; 2], read: impl Fn(u8) -> i32) {
        for (sums, left) in self.sums[row][column].iter_mut().zip(&self.left[left]) {
            for (quad, line) in left.iter().zip(&self.right[right]) {
                for (sum, other) in sums.iter_mut().zip(line) {
                    let pairs = quad.to_ne_bytes().into_iter().zip(other.to_ne_bytes());
                    let term: i32 = pairs.map(|(a, b)| read(a) * i32::from(b.cast_signed())).sum();
                    *sum = f32::from_bits(sum.to_bits().wrapping_add_signed(term));
                }
            }
        }
    }
}

impl<const SIDE: usize, const BYTES: bool> Registers for Tiles<SIDE, BYTES> {
    const SIDE: usize = SIDE;

    fn zero<const ROW: usize, const COLUMN: usize>(&mut self) {
        self.sums[ROW][COLUMN] = [[0.0; SIDE]; SIDE];
    }

    unsafe fn load_left<const ROW: usize>(&mut self, tile: Rows, _: bool) {
        // SAFETY: the caller's promise. Rows of bytes may lie anywhere.
        self.left[ROW] = std::array::from_fn(|row| unsafe { tile.at(row, 0).cast::<[f32; SIDE]>().read_unaligned() });
    }

    unsafe fn load_right<const COLUMN: usize>(&mut self, tile: *const f32, _: bool) {
        // SAFETY: the caller's promise.
        self.right[COLUMN] = unsafe { *tile.cast() };
    }

    /// AMX takes subnormal numbers for zero.
    fn add<const ROW: usize, const COLUMN: usize>(&mut self) {
        if BYTES {
            return self.add_bytes([ROW, COLUMN], [ROW, COLUMN], i32::from);
        }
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
        (0..SIDE).for_each(|row| unsafe { *to.at(row, 0).cast() = self.sums[ROW][COLUMN][row] });
    }
}
