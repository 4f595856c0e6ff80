//! The form in which kernels take a matrix.

/// Rows of values, each `pitch` after the one before. Moving it is safe; only reading and writing need care.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Rows {
    pub start: *mut f32,
    pub pitch: usize,
}

impl Rows {
    pub fn new(start: *const f32, pitch: usize) -> Self {
        Self { start: start.cast_mut(), pitch }
    }

    #[inline(always)]
    pub fn at(self, row: usize, column: usize) -> *mut f32 {
        self.start.wrapping_add(row * self.pitch + column)
    }

    /// The rows that start at the given element.
    #[inline(always)]
    pub fn skip(self, rows: usize, columns: usize) -> Self {
        Self { start: self.at(rows, columns), pitch: self.pitch }
    }
}
