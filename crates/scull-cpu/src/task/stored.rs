//! How a matrix unit's inputs and outputs lie in their buffers.

use super::{Matrix, Worker};
use crate::kernels::matrix_unit::Side;

/// A [`Side`] in a buffer. Its matrix counts 32-bit values.
#[derive(Clone, Copy)]
pub(crate) struct Stored {
    pub matrix: Matrix,
    pub strip_pitch: usize,
    pub is_narrow: bool,
}

impl Stored {
    /// Row after row, as every task reads them. `matrix` counts elements.
    pub fn new(matrix: Matrix, is_narrow: bool, lanes: usize) -> Self {
        let [offset, pitch, strip_pitch] = [matrix.offset, matrix.pitch, 2 * lanes].map(|n| n >> u8::from(is_narrow));
        Self { matrix: Matrix { offset, pitch, ..matrix }, strip_pitch, is_narrow }
    }

    /// The rows from `row` on.
    #[inline]
    pub fn at(self, worker: &Worker, row: usize) -> Side {
        Side { rows: worker.rows(self.matrix, row), strip_pitch: self.strip_pitch, is_narrow: self.is_narrow }
    }
}

/// A whole buffer of bf16 that lies strip after strip. Tiles are then read from it as they are, and written in one piece.
#[derive(Clone, Copy, PartialEq)]
pub(crate) struct Striped {
    pub buffer: usize,
    pub rows: usize,
    pub strips: usize,
    pub lanes: usize,
}

impl Striped {
    /// An odd count of rows keeps the strips in different sets of the cache.
    pub fn stored(self) -> Stored {
        let matrix = Matrix { buffer: self.buffer, offset: 0, pitch: self.lanes };
        Stored { matrix, strip_pitch: (self.rows | 1) * self.lanes, is_narrow: true }
    }

    /// With room for a last tile that reaches beyond the rows.
    pub fn bytes(self) -> usize {
        4 * (self.strips * self.stored().strip_pitch + self.lanes * self.lanes)
    }
}
