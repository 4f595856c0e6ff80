//! Loops that make and move 8-bit values, written for the compiler to vectorise.

use std::ops::BitXorAssign;

use scull_ir::DType;

use crate::vector::math::has_reciprocal;

/// Adding this rounds a number below 2^22 in size, with ties to even, and leaves the integer in the lowest bits.
pub(super) const ROUNDER: f32 = 12_582_912.0;

/// What to exclusive-or a u8 or i8 with, to get a u8 in the same order.
pub(crate) fn flip_of(dtype: DType) -> u8 {
    if dtype == DType::I8 { 0x80 } else { 0 }
}

#[derive(Clone, Copy, PartialEq)]
pub(crate) struct Bounds {
    pub low: f32,
    pub high: f32,
}

impl Bounds {
    pub const NONE: Self = Self { low: f32::NEG_INFINITY, high: f32::INFINITY };

    /// Keeps NaN.
    #[inline(always)]
    pub fn clamp(self, x: f32) -> f32 {
        let x = if x < self.low { self.low } else { x };
        if x > self.high { self.high } else { x }
    }
}

#[derive(Clone, Copy)]
pub(crate) struct Quantization {
    pub scale: f32,
    /// The type's range, less the zero point.
    pub bounds: Bounds,
    /// The zero point's bits.
    pub zero: u8,
}

impl Quantization {
    pub fn new(dtype: DType, scale: f32, zero: u8) -> Self {
        let below = f32::from(zero ^ flip_of(dtype));
        Self { scale, bounds: Bounds { low: -below, high: 255.0 - below }, zero }
    }
}

/// Rounds a number that is within its type's range once the zero point is added.
#[inline(always)]
pub(super) fn level(steps: f32, zero: u8) -> u8 {
    ((steps + ROUNDER).to_bits() as u8).wrapping_add(zero)
}

/// `fuses` says whether the instruction set has a fused multiply-add.
#[inline(always)]
pub(super) fn quantize(from: &[f32], quantization: &Quantization, to: &mut [u8], fuses: bool) {
    let Quantization { scale, bounds, zero } = *quantization;
    if !fuses || !has_reciprocal(scale) {
        return to.iter_mut().zip(from).for_each(|(to, from)| *to = level(bounds.clamp(from / scale), zero));
    }
    let (bounds, reciprocal) = (Bounds { low: bounds.low * scale, high: bounds.high * scale }, 1.0 / scale);
    for (to, from) in to.iter_mut().zip(from) {
        let x = bounds.clamp(*from);
        let near = x * reciprocal;
        *to = level(near.mul_add(-scale, x).mul_add(reciprocal, near), zero);
    }
}

/// Runs of bytes, each `pitch` after the one before.
#[derive(Clone, Copy)]
pub(crate) struct ByteRows {
    pub start: *mut u8,
    pub pitch: usize,
}

impl ByteRows {
    #[inline(always)]
    pub fn at(self, row: usize, column: usize) -> *mut u8 {
        self.start.wrapping_add(row.wrapping_mul(self.pitch)).wrapping_add(column)
    }

    #[inline(always)]
    pub fn skip(self, rows: usize, columns: usize) -> Self {
        Self { start: self.at(rows, columns), ..self }
    }
}

/// Copies rows, with an exclusive-or by `flip`.
///
/// # Safety
/// Both sides must be valid, and apart.
#[inline(always)]
pub(super) unsafe fn copy_rows(from: ByteRows, to: ByteRows, [rows, length]: [usize; 2], flip: u8) {
    let wide = u64::from_ne_bytes([flip; 8]);
    // SAFETY: the caller's promise; each piece is no longer than a row.
    unsafe {
        match length {
            64.. => copy_pieces::<u64, 8>(from, to, rows, length, wide),
            32.. => copy_pieces::<u64, 4>(from, to, rows, length, wide),
            16.. => copy_pieces::<u64, 2>(from, to, rows, length, wide),
            8.. => copy_pieces::<u64, 1>(from, to, rows, length, wide),
            4.. => copy_pieces::<u32, 1>(from, to, rows, length, wide as u32),
            1.. => copy_pieces::<u8, 1>(from, to, rows, length, flip),
            0 => {}
        }
    }
}

/// A row's last piece overlaps the one before, so short rows need neither a call nor a tail.
#[inline(always)]
unsafe fn copy_pieces<Word: Copy + BitXorAssign, const WORDS: usize>(
    from: ByteRows,
    to: ByteRows,
    rows: usize,
    length: usize,
    flip: Word,
) {
    let (piece, last) = (size_of::<[Word; WORDS]>(), length - size_of::<[Word; WORDS]>());
    for row in 0..rows {
        let mut start = 0;
        loop {
            // SAFETY: the piece lies inside its row.
            unsafe {
                let mut words = from.at(row, start).cast::<[Word; WORDS]>().read_unaligned();
                for word in &mut words {
                    *word ^= flip;
                }
                to.at(row, start).cast::<[Word; WORDS]>().write_unaligned(words);
            }
            if start == last {
                break;
            }
            start = last.min(start + piece);
        }
    }
}

/// Raises each value of `to` to that of `from`. Both have the type that `flip` stands for.
///
/// # Safety
/// Both sides must be valid, and apart.
#[inline(always)]
pub(super) unsafe fn keep_larger(from: ByteRows, to: ByteRows, size @ [_, length]: [usize; 2], flip: u8) {
    // SAFETY: the caller's promise; each piece is no longer than a row.
    unsafe {
        match length {
            64.. => keep_larger_pieces::<64>(from, to, size, flip),
            32.. => keep_larger_pieces::<32>(from, to, size, flip),
            16.. => keep_larger_pieces::<16>(from, to, size, flip),
            _ => keep_larger_pieces::<1>(from, to, size, flip),
        }
    }
}

#[inline(always)]
unsafe fn keep_larger_pieces<const PIECE: usize>(from: ByteRows, to: ByteRows, [rows, length]: [usize; 2], flip: u8) {
    for start in (0..length.div_ceil(PIECE)).map(|piece| (piece * PIECE).min(length - PIECE)) {
        for row in 0..rows {
            let [from, to] = [from, to].map(|side| side.at(row, start).cast::<[u8; PIECE]>());
            // SAFETY: the piece lies inside its row.
            let (from, to) = unsafe { (*from, &mut *to) };
            to.iter_mut().zip(from).for_each(|(to, from)| *to = (*to ^ flip).max(from ^ flip) ^ flip);
        }
    }
}

pub(super) fn look_up(table: &[u8; 256], from: &[u8], to: &mut [u8]) {
    to.iter_mut().zip(from).for_each(|(to, &from)| *to = table[usize::from(from)]);
}
