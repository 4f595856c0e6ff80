//! Turns a block of sums into outputs in one pass, written for the compiler to vectorise.
//!
//! A first stage scales, shifts and clamps each column. A second may round that, as quantising does, then scale it, add a
//! residual and clamp again. The result is stored as f32 or rounded to 8 bits.

use std::marker::PhantomData;

use super::GROUP;
use super::bytes::{Bounds, ByteRows, ROUNDER, level};
use crate::vector::prefetch_soon;

#[derive(Clone, Copy)]
pub(crate) struct Second {
    /// Only after a first stage whose bounds are below 2^22 in size.
    pub rounds: bool,
    pub gain: f32,
    pub residual_gain: f32,
    pub offset: f32,
    pub bounds: Bounds,
}

impl Second {
    pub const IDENTITY: Self = Self { rounds: false, gain: 1.0, residual_gain: 0.0, offset: 0.0, bounds: Bounds::NONE };
}

/// Rows of a tensor that is read or written.
#[derive(Clone, Copy)]
pub(crate) enum Side {
    Floats(ByteRows),
    /// With the [flip](super::bytes::flip_of) of a residual, or the zero point of an output.
    Bytes(ByteRows, u8),
}

pub(crate) struct Finish<'a> {
    pub columns: usize,
    /// The input's scale, which multiplies the gains.
    pub scale: f32,
    pub gains: &'a [f32],
    pub biases: &'a [f32],
    pub bounds: Bounds,
    pub second: Option<Second>,
    /// Only with a second stage.
    pub residual: Option<Side>,
    pub output: Side,
}

/// An element of a [`Side`].
pub(super) trait Element: Copy {
    fn read(self) -> f32;
    fn written<L: Levels<WIDTH>, const WIDTH: usize>(values: [f32; WIDTH], zero: u8) -> [Self; WIDTH];
}

/// Gives the [`level`] of each of so many values.
pub(super) trait Levels<const WIDTH: usize> {
    #[inline(always)]
    fn levels(values: [f32; WIDTH], zero: u8) -> [u8; WIDTH] {
        let mut levels = [0; WIDTH];
        for index in 0..WIDTH {
            levels[index] = level(values[index], zero);
        }
        levels
    }
}

impl<const WIDTH: usize> Levels<WIDTH> for Stored<'_> {}

/// No residual.
impl Element for () {
    #[inline(always)]
    fn read(self) -> f32 {
        0.0
    }

    #[inline(always)]
    fn written<L: Levels<WIDTH>, const WIDTH: usize>(_: [f32; WIDTH], _: u8) -> [Self; WIDTH] {
        [(); WIDTH]
    }
}

impl Element for f32 {
    #[inline(always)]
    fn read(self) -> f32 {
        self
    }

    #[inline(always)]
    fn written<L: Levels<WIDTH>, const WIDTH: usize>(values: [f32; WIDTH], _: u8) -> [Self; WIDTH] {
        values
    }
}

/// A byte that is read with an exclusive-or by `FLIP`.
#[derive(Clone, Copy)]
#[repr(transparent)]
struct Byte<const FLIP: u8>(u8);

impl<const FLIP: u8> Element for Byte<FLIP> {
    #[inline(always)]
    fn read(self) -> f32 {
        f32::from(self.0 ^ FLIP)
    }

    #[inline(always)]
    fn written<L: Levels<WIDTH>, const WIDTH: usize>(values: [f32; WIDTH], zero: u8) -> [Self; WIDTH] {
        // SAFETY: the type is transparent.
        unsafe { std::mem::transmute_copy(&L::levels(values, zero)) }
    }
}

/// Goes through a block, in code that is made for the block's types.
pub(super) trait Walk {
    /// # Safety
    /// The block's residual and output must be valid, and apart.
    unsafe fn walk<R: Element, O: Element, const SECOND: bool>(self, block: &Typed<R, O, SECOND>);
}

/// A block whose residual has the type `R` and whose output has `O`.
#[derive(Clone, Copy)]
pub(super) struct Typed<'a, R, O, const SECOND: bool> {
    pub columns: usize,
    scale: f32,
    gains: &'a [f32],
    biases: &'a [f32],
    bounds: Bounds,
    second: Second,
    /// What is added and taken away again between the stages.
    rounder: f32,
    residual: ByteRows,
    output: (ByteRows, u8),
    types: PhantomData<(R, O)>,
}

/// The gains and biases of `WIDTH` columns from `first` on. A fixed width unrolls into several independent vectors, which hides
/// the latency of the long chain.
pub(super) struct Columns<const WIDTH: usize> {
    first: usize,
    gains: [f32; WIDTH],
    biases: [f32; WIDTH],
}

impl<const WIDTH: usize> Columns<WIDTH> {
    pub const ZERO: Self = Self { first: 0, gains: [0.0; WIDTH], biases: [0.0; WIDTH] };
}

impl Finish<'_> {
    /// # Safety
    /// As for [`Walk::walk`].
    #[inline(always)]
    pub(super) unsafe fn visit(&self, walk: impl Walk) {
        // SAFETY: the caller's promise.
        unsafe {
            match self.output {
                Side::Floats(output) => self.visit_to::<f32>(walk, (output, 0)),
                Side::Bytes(output, zero) => self.visit_to::<Byte<0>>(walk, (output, zero)),
            }
        }
    }

    #[inline(always)]
    unsafe fn visit_to<O: Element>(&self, walk: impl Walk, output: (ByteRows, u8)) {
        // SAFETY: the caller's promise.
        unsafe {
            match (self.second, self.residual) {
                (None, _) => walk.walk::<(), O, false>(&self.typed(output.0, output)),
                (_, None) => walk.walk::<(), O, true>(&self.typed(output.0, output)),
                (_, Some(Side::Floats(rows))) => walk.walk::<f32, O, true>(&self.typed(rows, output)),
                (_, Some(Side::Bytes(rows, 0))) => walk.walk::<Byte<0>, O, true>(&self.typed(rows, output)),
                (_, Some(Side::Bytes(rows, _))) => walk.walk::<Byte<0x80>, O, true>(&self.typed(rows, output)),
            }
        }
    }

    #[inline(always)]
    fn typed<R, O, const SECOND: bool>(&self, residual: ByteRows, output: (ByteRows, u8)) -> Typed<'_, R, O, SECOND> {
        let Self { columns, scale, gains, biases, bounds, second, .. } = *self;
        let second = second.unwrap_or(Second::IDENTITY);
        let rounder = if second.rounds { ROUNDER } else { 0.0 };
        Typed { columns, scale, gains, biases, bounds, second, rounder, residual, output, types: PhantomData }
    }
}

impl<R: Element, O: Element, const SECOND: bool> Typed<'_, R, O, SECOND> {
    #[inline(always)]
    pub fn columns<const WIDTH: usize>(&self, first: usize) -> Columns<WIDTH> {
        let (mut gains, mut biases) = ([0.0; WIDTH], [0.0; WIDTH]);
        biases.copy_from_slice(&self.biases[first..first + WIDTH]);
        for (to, gain) in gains.iter_mut().zip(&self.gains[first..first + WIDTH]) {
            *to = gain * self.scale;
        }
        Columns { first, gains, biases }
    }

    /// The block without its first rows.
    #[inline(always)]
    pub fn skip(self, rows: usize) -> Self {
        Self { residual: self.residual.skip(rows, 0), output: (self.output.0.skip(rows, 0), self.output.1), ..self }
    }

    /// Asks for the cache lines of the residual and the output.
    #[inline(always)]
    pub fn request<const WIDTH: usize>(&self, row: usize, columns: &Columns<WIDTH>) {
        for (rows, size) in [(self.residual, size_of::<R>()), (self.output.0, size_of::<O>())] {
            for line in 0..(WIDTH * size).div_ceil(64) {
                prefetch_soon(rows.at(row, columns.first * size + 64 * line));
            }
        }
    }

    /// # Safety
    /// The row and the columns must lie inside the block.
    #[inline(always)]
    pub unsafe fn finish<L: Levels<WIDTH>, const WIDTH: usize>(
        &self,
        row: usize,
        columns: &Columns<WIDTH>,
        sums: [i32; WIDTH],
    ) {
        let Self { bounds, second, rounder, residual, output: (output, zero), .. } = *self;
        let Columns { first, gains, biases } = columns;
        // SAFETY: the caller's promise.
        let residual = unsafe { residual.at(row, first * size_of::<R>()).cast::<[R; WIDTH]>().read() };
        let mut results = [0.0; WIDTH];
        for index in 0..WIDTH {
            let mut value = bounds.clamp((sums[index] as f32).mul_add(gains[index], biases[index]));
            if SECOND {
                let addend = residual[index].read().mul_add(second.residual_gain, second.offset);
                value = second.bounds.clamp((value + rounder - rounder).mul_add(second.gain, addend));
            }
            results[index] = value;
        }
        // SAFETY: the caller's promise.
        unsafe {
            output.at(row, first * size_of::<O>()).cast::<[O; WIDTH]>().write(O::written::<L, WIDTH>(results, zero))
        };
    }
}

/// `[rows][GROUP]`.
pub(super) struct Stored<'a>(pub &'a [i32]);

impl Stored<'_> {
    /// Gives the next column.
    #[inline(always)]
    unsafe fn run<R: Element, O: Element, const SECOND: bool, const WIDTH: usize>(
        &self,
        block: &Typed<R, O, SECOND>,
        first: usize,
    ) -> usize {
        let columns = block.columns::<WIDTH>(first);
        for (row, sums) in self.0.as_chunks::<GROUP>().0.iter().enumerate() {
            // SAFETY: the caller's promise.
            unsafe { block.finish::<Self, WIDTH>(row, &columns, sums[first..].as_chunks().0[0]) };
        }
        first + WIDTH
    }
}

impl Walk for Stored<'_> {
    #[inline(always)]
    unsafe fn walk<R: Element, O: Element, const SECOND: bool>(self, block: &Typed<R, O, SECOND>) {
        let (mut done, all) = (0, block.columns);
        while done < all {
            // SAFETY: the caller's promise. A last run may overlap the one before, and then writes the same values again.
            done = unsafe {
                match all - done {
                    32.. => self.run::<R, O, SECOND, 32>(block, done),
                    9.. if all >= 16 => self.run::<R, O, SECOND, 16>(block, done.min(all - 16)),
                    _ if all >= 8 => self.run::<R, O, SECOND, 8>(block, done.min(all - 8)),
                    _ => self.run::<R, O, SECOND, 1>(block, done),
                }
            };
        }
    }
}
