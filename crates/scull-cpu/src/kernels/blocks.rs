//! Products with weights of a few bits, which stay packed.
//!
//! Columns lie in groups of [`GROUP`] vectors. For each block a group has its scales, perhaps its zero points, and then
//! words of 32 bits, each with the next few levels of its lane's column.

use scull_ir::Blocks;

use super::Rows;
use crate::kernels::product::Destination;
use crate::vector::{Vector, prefetch_soon};

pub(crate) const GROUP: usize = 3;

/// In values. Far enough for the memory to answer in time.
const AHEAD: usize = 512;

/// The 32-bit values of one group, over its vectors' width.
pub(crate) fn group_lines(blocks: &Blocks) -> usize {
    blocks.count() * (1 + usize::from(blocks.has_zeros)) + blocks.depth * blocks.bits / 32
}

/// What is done with a group's levels, less their zero points, as they go by in order of depth.
trait Reader<V> {
    /// `place` counts within the word.
    unsafe fn level(&mut self, k: usize, place: usize, vector: usize, level: V, scale: *const f32);
    unsafe fn end_block(&mut self, scales: *const f32);
}

#[inline(always)]
unsafe fn walk<V: Vector, const BITS: usize>(blocks: &Blocks, mut from: *const f32, reader: &mut impl Reader<V>) {
    let (width, half) = (GROUP * V::LANES, 16 / BITS);
    let mut offsets = [V::splat(-blocks.middle()); GROUP];
    // SAFETY: the walk covers one group's lines.
    unsafe {
        for start in (0..blocks.depth).step_by(blocks.size) {
            let scales = from;
            from = from.add(width);
            if blocks.has_zeros {
                for (vector, offset) in offsets.iter_mut().enumerate() {
                    *offset = V::zero() - V::load(from.add(vector * V::LANES));
                }
                from = from.add(width);
            }
            let (mut k, end) = (start, blocks.depth.min(start + blocks.size));
            while k < end {
                for line in 0..width.div_ceil(16) {
                    prefetch_soon(from.wrapping_add(AHEAD + 16 * line).cast());
                }
                let mut words = [V::zero(); GROUP];
                for (vector, word) in words.iter_mut().enumerate() {
                    *word = V::load(from.add(vector * V::LANES));
                }
                for first in [0, half] {
                    for place in 0..half {
                        let (mask, unit) = (((1 << BITS) - 1) << (place * BITS), 1.0 / (1 << (place * BITS)) as f32);
                        for vector in 0..GROUP {
                            let level = words[vector].field(mask).mul_add(V::splat(unit), offsets[vector]);
                            reader.level(k + first + place, place, vector, level, scales.add(vector * V::LANES));
                        }
                    }
                    for word in &mut words {
                        *word = word.upper_bits();
                    }
                }
                (k, from) = (k + 2 * half, from.add(width));
            }
            reader.end_block(scales);
        }
    }
}

#[inline(always)]
unsafe fn read<V: Vector>(blocks: &Blocks, group: *const f32, reader: &mut impl Reader<V>) {
    // SAFETY: the caller's promise.
    unsafe {
        match blocks.bits {
            2 => walk::<V, 2>(blocks, group, reader),
            4 => walk::<V, 4>(blocks, group, reader),
            _ => walk::<V, 8>(blocks, group, reader),
        }
    }
}

struct Sums<V> {
    row: *const f32,
    /// Two for each vector, since one would wait for itself.
    of_block: [[V; GROUP]; 2],
    whole: [V; GROUP],
}

impl<V: Vector> Reader<V> for Sums<V> {
    #[inline(always)]
    unsafe fn level(&mut self, k: usize, place: usize, vector: usize, level: V, _: *const f32) {
        let sum = &mut self.of_block[place % 2][vector];
        // SAFETY: the row is as long as the depth.
        *sum = V::splat(unsafe { *self.row.add(k) }).mul_add(level, *sum);
    }

    #[inline(always)]
    unsafe fn end_block(&mut self, scales: *const f32) {
        for (vector, whole) in self.whole.iter_mut().enumerate() {
            // SAFETY: there is a scale for each lane.
            let scale = unsafe { V::load(scales.add(vector * V::LANES)) };
            *whole = (self.of_block[0][vector] + self.of_block[1][vector]).mul_add(scale, *whole);
        }
        self.of_block = [[V::zero(); GROUP]; 2];
    }
}

/// Multiplies one row by the first `columns` of a group.
///
/// # Safety
/// The row, the whole group and those columns of the destination must be valid.
#[inline(always)]
pub(crate) unsafe fn row_by_blocks<V: Vector>(
    row: *const f32,
    blocks: &Blocks,
    group: *const f32,
    columns: usize,
    to: &Destination,
) {
    let mut sums = Sums { row, of_block: [[V::zero(); GROUP]; 2], whole: [V::zero(); GROUP] };
    // SAFETY: the caller's promise.
    unsafe {
        read::<V>(blocks, group, &mut sums);
        for (first, mut sum) in (0..columns).step_by(V::LANES).zip(sums.whole) {
            for added in [to.bias, to.residual.map(|residual| residual.start.cast_const())].into_iter().flatten() {
                sum = sum + V::load_up_to(added.add(first), columns - first);
            }
            to.activation.at(sum).store_up_to(to.output.at(0, first), columns - first);
        }
    }
}

impl<V: Vector> Reader<V> for [Rows; GROUP] {
    #[inline(always)]
    unsafe fn level(&mut self, k: usize, _: usize, vector: usize, level: V, scale: *const f32) {
        // SAFETY: see `unpack_blocks`.
        unsafe { (level * V::load(scale)).store(self[vector].at(k, 0)) }
    }

    #[inline(always)]
    unsafe fn end_block(&mut self, _: *const f32) {}
}

/// Writes each vector of a group's weights as f32.
///
/// # Safety
/// The group must be valid, and each target must have a vector's room in each of `depth` rows.
#[inline(always)]
pub(crate) unsafe fn unpack_blocks<V: Vector>(blocks: &Blocks, group: *const f32, mut targets: [Rows; GROUP]) {
    // SAFETY: the caller's promise.
    unsafe { read::<V>(blocks, group, &mut targets) }
}

/// The vectors of columns that [`row_by_levels`] takes.
pub(crate) const LEVEL_VECTORS: usize = 4;

/// Multiplies one row by `[depth][LEVEL_VECTORS * LANES]` bytes, each column of which has a scale, and adds the residual.
///
/// # Safety
/// All four must be valid, and the depth even.
#[inline(always)]
pub(crate) unsafe fn row_by_levels<V: Vector>(
    row: &[f32],
    mut levels: *const i8,
    scales: *const f32,
    to: &Destination,
) {
    let mut sums = [[V::zero(); LEVEL_VECTORS]; 2];
    // SAFETY: the caller's promise.
    unsafe {
        for pair in row.as_chunks::<2>().0 {
            for (sums, &value) in sums.iter_mut().zip(pair) {
                for sum in sums {
                    *sum = V::splat(value).mul_add(V::load_levels(levels), *sum);
                    levels = levels.add(V::LANES);
                }
            }
        }
        for (vector, first) in (0..LEVEL_VECTORS).map(|vector| (vector, vector * V::LANES)) {
            let added = match to.residual {
                Some(residual) => V::load(residual.at(0, first)),
                None => V::zero(),
            };
            (sums[0][vector] + sums[1][vector])
                .mul_add(V::load(scales.add(first)), added)
                .store(to.output.at(0, first));
        }
    }
}
