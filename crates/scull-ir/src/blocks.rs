//! Weights of a few bits, with a scale for each block along the depth.

use crate::{DType, Result, Tensor, ensure};

/// How each column's weights lie in a row of bytes: the levels of whole blocks, the least significant bits first, then an
/// f32 scale for each block, then perhaps an f32 zero point for each, and padding up to a multiple of 16 bytes. A weight
/// is `(level - zero) * scale`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Blocks {
    /// 2, 4 or 8.
    pub bits: usize,
    /// The weights in a block. This and the depth are multiples of [`Blocks::STEP`].
    pub size: usize,
    pub depth: usize,
    /// Without them, the zero point is [`Blocks::middle`].
    pub has_zeros: bool,
}

impl Blocks {
    pub const STEP: usize = 16;

    pub fn is_valid(&self) -> bool {
        let fits = |count: usize| (1..1 << 28).contains(&count) && count.is_multiple_of(Self::STEP);
        matches!(self.bits, 2 | 4 | 8) && fits(self.size) && fits(self.depth)
    }

    /// In a column.
    pub fn count(&self) -> usize {
        self.depth.div_ceil(self.size)
    }

    pub fn middle(&self) -> f32 {
        (1 << (self.bits - 1)) as f32
    }

    /// Where in a row the scales start.
    pub fn level_bytes(&self) -> usize {
        self.count() * self.size * self.bits / 8
    }

    pub fn row_bytes(&self) -> usize {
        (self.level_bytes() + 4 * self.count() * (1 + usize::from(self.has_zeros))).next_multiple_of(16)
    }

    /// Joins the levels, the scales and the zero points, each of which has one column after another.
    pub fn join(&self, levels: &[u8], scales: &[f32], zeros: &[f32]) -> Result<Tensor> {
        let (count, columns) = (self.count(), scales.len() / self.count());
        let lengths = [columns * self.level_bytes(), columns * count, if self.has_zeros { scales.len() } else { 0 }];
        let fits = columns > 0 && [levels.len(), scales.len(), zeros.len()] == lengths;
        ensure!(fits, Model, "the sizes of the levels, scales and zero points do not fit {count} blocks in a column");
        let mut joined = Tensor::zeroed_weights(DType::U8, &[columns, self.row_bytes()])?;
        for (column, row) in joined.bytes_mut().chunks_exact_mut(self.row_bytes()).enumerate() {
            let (own, rest) = row.split_at_mut(self.level_bytes());
            own.copy_from_slice(&levels[column * own.len()..][..own.len()]);
            let numbers = [scales, zeros].into_iter().flat_map(|all| all.iter().skip(column * count).take(count));
            rest.chunks_exact_mut(4).zip(numbers).for_each(|(to, number)| to.copy_from_slice(&number.to_le_bytes()));
        }
        Ok(joined)
    }

    /// The scale and the zero point of one of a row's blocks.
    pub fn parameters(&self, row: &[u8], block: usize) -> [f32; 2] {
        let number = |index: usize| f32::from_le_bytes(row[self.level_bytes()..].as_chunks().0[index]);
        [number(block), if self.has_zeros { number(self.count() + block) } else { self.middle() }]
    }
}
