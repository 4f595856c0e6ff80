//! Kernels for products of 8-bit integers, and for the steps around them.
//!
//! The left side is always u8 and the weights i8: the other types have their top bit flipped, which moves values and
//! zero points alike by 128. Four steps of depth make a *quad*, the unit that one lane multiplies and sums.

#[cfg(target_arch = "x86_64")]
mod amx;
#[cfg(target_arch = "x86_64")]
mod avx2;
pub(crate) mod bytes;
pub(crate) mod depthwise;
pub(crate) mod finish;
#[cfg(target_arch = "aarch64")]
mod neon;
mod portable;
#[cfg_attr(not(target_arch = "x86_64"), allow(dead_code, reason = "only x86-64 has a matrix unit"))]
pub(crate) mod squares;
pub(crate) mod tail;
#[cfg(test)]
mod tests;
mod tile;
#[cfg(target_arch = "x86_64")]
mod vnni;
pub(crate) mod weights;

pub(crate) use tile::Strip;
use weights::Packed;

use crate::kernels::InstructionSet;

/// The columns of a panel of weights, whose quads fill a cache line.
pub(crate) const PANEL: usize = 16;

/// The columns whose sums are finished together.
pub(crate) const GROUP: usize = 4 * PANEL;

/// Rows of the left side are a multiple of this many bytes apart.
pub(crate) const PITCH_MULTIPLE: usize = 32;

/// One group's share of a product's columns.
pub(crate) fn columns_of(group: usize, columns: usize) -> std::ops::Range<usize> {
    group * GROUP..columns.min((group + 1) * GROUP)
}

/// Only handed out on a CPU that can run it.
pub(crate) struct IntegerKernels {
    pub name: &'static str,
    /// Roughly the products that take as long as one f32 vector instruction.
    pub density: usize,
    /// A multiple of its tiles' heights. A block has room for that many rows, and sums, whatever they hold.
    pub row_multiple: usize,
    /// The weights' quads are padded with zeros to a multiple of this.
    quad_multiple: usize,
    /// What its products take off each left value.
    left_offset: i32,
    /// Called with true before a thread multiplies, and with false after.
    pub hold: unsafe fn(bool),
    /// Right for any values.
    multiply: unsafe fn(&Strip),
    narrow: Option<Narrow>,
    pub pair: unsafe fn(&depthwise::Pairing),
    pub sum_pairs: unsafe fn(&depthwise::PairRun),
    /// Takes one group's sums, as `[rows][GROUP]`.
    pub finish: unsafe fn(&[i32], &finish::Finish),
    /// On a matrix unit, both at once.
    pub multiply_and_finish: Option<unsafe fn(squares::Squares, &finish::Finish)>,
    pub quantize: unsafe fn(&[f32], &bytes::Quantization, &mut [u8]),
    pub copy_rows: unsafe fn(bytes::ByteRows, bytes::ByteRows, [usize; 2], u8),
    pub keep_larger: unsafe fn(bytes::ByteRows, bytes::ByteRows, [usize; 2], u8),
    pub look_up: unsafe fn(&[u8; 256], &[u8], &mut [u8]),
}

/// Faster kernels that sum in 16 bits at first, and what makes them exact.
#[derive(Clone, Copy)]
struct Narrow {
    /// The fastest first.
    tiers: [Tier; 3],
    /// Lists the quads with a value over its limit and gives their number, or `None` if the list is too short.
    find: unsafe fn(&Left, &[u8], &mut [Outlier]) -> Option<usize>,
    /// Adds the listed quads' products to the sums.
    add: unsafe fn(&Strip, &[Outlier]),
}

#[derive(Clone, Copy)]
struct Tier {
    /// How many quads are summed in 16 bits: the first two products of each in one sum, and the last two in another.
    run: usize,
    /// With more outliers than one in this many quads, the next kernel is faster.
    quads_per_outlier: usize,
    multiply: unsafe fn(&Strip),
}

/// A block of the left side, in a worker's own memory. Bytes between a row's end and the next row may be anything.
#[derive(Clone, Copy)]
pub(crate) struct Left {
    pub start: *mut u8,
    pub pitch: usize,
    pub rows: usize,
}

/// A quad that was taken out of the left side.
#[derive(Clone, Copy)]
pub(crate) struct Outlier {
    row: u16,
    quad: u16,
    #[cfg_attr(not(target_arch = "x86_64"), allow(dead_code, reason = "only the AVX2 kernels have outliers"))]
    values: u32,
}

impl Outlier {
    /// The most that any tier lists.
    pub fn capacity(rows: usize, pitch: usize) -> usize {
        rows * pitch / 4 / 8
    }
}

/// How one block is multiplied. Every way gives the same sums.
#[derive(Clone, Copy)]
pub(crate) struct Method<'a> {
    /// Past the last for the kernel that needs no limits.
    pub tier: usize,
    outliers: &'a [Outlier],
}

impl IntegerKernels {
    /// Every table that this CPU can run at this level, slowest first.
    pub fn available(set: InstructionSet) -> impl Iterator<Item = &'static Self> {
        let faster = match set {
            #[cfg(target_arch = "x86_64")]
            InstructionSet::Avx2 => [avx2::detect(), vnni::detect_256(), None, None],
            #[cfg(target_arch = "x86_64")]
            InstructionSet::Avx512 => [avx2::detect(), vnni::detect_256(), vnni::detect_512(), amx::detect()],
            #[cfg(target_arch = "aarch64")]
            InstructionSet::Neon => [neon::detect_dot(), neon::detect_i8mm(), None, None],
            _ => [None; 4],
        };
        #[cfg(not(test))]
        let anywhere = [&portable::KERNELS];
        #[cfg(test)]
        let anywhere = [&squares::emulated::KERNELS, &portable::KERNELS];
        anywhere.into_iter().chain(faster.into_iter().flatten())
    }

    pub fn best(set: InstructionSet) -> &'static Self {
        Self::available(set).last().unwrap_or(&portable::KERNELS)
    }

    /// Whether the kernels only read the left side.
    pub fn keeps_left(&self) -> bool {
        self.narrow.is_none()
    }

    fn tiers(&self) -> &[Tier] {
        self.narrow.as_ref().map_or(&[], |narrow| &narrow.tiers)
    }

    /// Picks the first tier from `first` on for which a block has few outliers, and moves those from the block to `list`.
    ///
    /// # Safety
    /// The block must be valid, and have the weights' pitch.
    pub unsafe fn prepare<'a>(
        &self,
        left: &Left,
        weights: &Packed,
        first: usize,
        list: &'a mut [Outlier],
    ) -> Method<'a> {
        let Some(narrow) = &self.narrow else { return Method { tier: 0, outliers: &[] } };
        for (tier, limits) in weights.limits.iter().enumerate().skip(first) {
            let most = left.rows * left.pitch / 4 / narrow.tiers[tier].quads_per_outlier;
            // SAFETY: the caller's promise; outliers lie inside the block.
            unsafe {
                let Some(count) = (narrow.find)(left, limits, &mut list[..most]) else { continue };
                for outlier in &list[..count] {
                    left.start
                        .add(usize::from(outlier.row) * left.pitch + 4 * usize::from(outlier.quad))
                        .write_bytes(0, 4);
                }
                return Method { tier, outliers: &list[..count] };
            }
        }
        Method { tier: narrow.tiers.len(), outliers: &[] }
    }

    /// # Safety
    /// The strip must be valid, and `method` what [`Self::prepare`] gave for its left side.
    pub unsafe fn sum(&self, strip: &Strip, method: Method) {
        // SAFETY: the caller's promise.
        unsafe {
            self.tiers().get(method.tier).map_or(self.multiply, |tier| tier.multiply)(strip);
            if let Some(narrow) = &self.narrow {
                (narrow.add)(strip, method.outliers);
            }
        }
    }
}

/// Defines a table, compiling its kernels under the given attribute. The brackets hold a tile's rows and panels.
macro_rules! integer_kernels {
    (
        $table:ident, $name:literal, #[$attribute:meta], $lanes:ty, [$rows:literal, $panels:literal],
        density: $density:literal, narrow: $narrow:expr, look_up: $look_up:path
    ) => {
        pub(super) static $table: $crate::kernels::int8::IntegerKernels = {
            use $crate::kernels::int8::{IntegerKernels, Strip, bytes, depthwise, finish, tile};

            #[$attribute]
            unsafe fn multiply(strip: &Strip) {
                // SAFETY: the contract is the same.
                unsafe { tile::multiply::<$lanes, $rows, $panels>(strip) }
            }

            #[$attribute]
            unsafe fn pair(job: &depthwise::Pairing) {
                // SAFETY: the contract is the same.
                unsafe { depthwise::pair::<$lanes>(job) }
            }

            #[$attribute]
            unsafe fn sum_pairs(run: &depthwise::PairRun) {
                // SAFETY: the contract is the same.
                unsafe { depthwise::sum_pairs::<$lanes>(run) }
            }

            #[$attribute]
            unsafe fn finish(sums: &[i32], block: &finish::Finish) {
                // SAFETY: the contract is the same.
                unsafe { block.visit(finish::Stored(sums)) }
            }

            #[$attribute]
            unsafe fn quantize(from: &[f32], quantization: &bytes::Quantization, to: &mut [u8]) {
                bytes::quantize(from, quantization, to, <$lanes as tile::Lanes>::FUSES);
            }

            #[$attribute]
            unsafe fn copy_rows(from: bytes::ByteRows, to: bytes::ByteRows, size: [usize; 2], flip: u8) {
                // SAFETY: the contract is the same.
                unsafe { bytes::copy_rows(from, to, size, flip) }
            }

            #[$attribute]
            unsafe fn keep_larger(from: bytes::ByteRows, to: bytes::ByteRows, size: [usize; 2], flip: u8) {
                // SAFETY: the contract is the same.
                unsafe { bytes::keep_larger(from, to, size, flip) }
            }

            let (name, density, narrow, look_up) = ($name, $density, $narrow, $look_up);
            let (row_multiple, quad_multiple, left_offset, hold) = (12, 1, 0, |_| ());
            IntegerKernels {
                name,
                density,
                row_multiple,
                quad_multiple,
                left_offset,
                hold,
                multiply,
                narrow,
                pair,
                sum_pairs,
                finish,
                multiply_and_finish: None,
                quantize,
                copy_rows,
                keep_larger,
                look_up,
            }
        };
    };
}
use integer_kernels;
