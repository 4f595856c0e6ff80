//! Strided views of buffers, and the arithmetic that derives one from another.

use scull_ir::{DType, Dim, Dims, Range, Shape, Sizes};

use super::BufferId;

/// Element `(i0, i1, ..)` is at `offset + i0 * strides[0] + i1 * strides[1] + ..`, counted in elements. The stride of an
/// axis of size 1 means nothing.
#[derive(Clone, Debug, PartialEq)]
pub struct View {
    pub buffer: BufferId,
    /// The buffer's type.
    pub dtype: DType,
    pub offset: Dim,
    pub shape: Shape,
    pub strides: Vec<Dim>,
    /// Set if the last axis has unit stride and the others together count evenly spaced rows that do not overlap.
    pub row_stride: Option<Dim>,
    /// Whether the elements are contiguous and in row-major order. Then `row_stride` is the last axis' size.
    pub dense: bool,
}

/// What an epilogue reads. With the step's output seen as `[rows, last axis]`, the element for `(row, column)` is at
/// `view.offset + (row / divisor) % modulo * stride`, plus `column` if `per_column`.
#[derive(Clone, Debug, PartialEq)]
pub struct Operand {
    pub view: View,
    pub divisor: Dim,
    pub modulo: Dim,
    pub stride: Dim,
    pub per_column: bool,
    /// Whether every row has its own elements, as a residual does: the formula is then `row * stride`. At the other
    /// extreme, a bias has `modulo` 1 and `stride` 0.
    pub every_row: bool,
}

impl View {
    pub(super) fn dense(dims: &mut Dims, buffer: BufferId, dtype: DType, offset: Dim, shape: &[Dim]) -> Self {
        let strides = dense_strides(dims, shape, Dim::ONE);
        let row_stride = Some(shape.last().copied().unwrap_or(Dim::ONE));
        Self { buffer, dtype, offset, shape: shape.to_vec(), strides, row_stride, dense: true }
    }

    /// The size of the last axis, or 1 for a scalar.
    pub fn columns(&self) -> Dim {
        self.shape.last().copied().unwrap_or(Dim::ONE)
    }

    /// The product of all sizes but the last.
    pub fn rows(&self, sizes: &Sizes) -> usize {
        self.shape.iter().rev().skip(1).map(|&size| sizes.size(size)).product()
    }

    pub fn is_empty(&self, sizes: &Sizes) -> bool {
        self.shape.iter().any(|&size| sizes.get(size) == 0)
    }

    /// Another view of the same buffer.
    fn derived(&self, dims: &mut Dims, offset: Dim, shape: Shape, strides: Vec<Dim>) -> Self {
        let mut view = Self { offset, shape, strides, row_stride: None, dense: false, ..*self };
        let leading = view.shape.len().saturating_sub(1);
        let columns = view.columns();
        if view.has_unit_columns() {
            let stride = view.run_stride(dims, 0..leading, columns);
            view.row_stride = stride.filter(|&stride| dims.is_at_least(stride, columns));
        }
        if view.row_stride == Some(columns) {
            Self::dense(dims, view.buffer, view.dtype, offset, &view.shape)
        } else {
            view
        }
    }

    /// Whether a view of the same shape is this one, but for strides that mean nothing.
    pub(super) fn has_same_elements(&self, other: &Self) -> bool {
        let same_step = |axis: usize| self.shape[axis] == Dim::ONE || self.strides[axis] == other.strides[axis];
        (self.buffer, self.offset) == (other.buffer, other.offset)
            && ((self.dense && other.dense) || (0..self.shape.len()).all(same_step))
    }

    pub(super) fn has_unit_columns(&self) -> bool {
        self.columns() == Dim::ONE || self.strides.last() == Some(&Dim::ONE)
    }

    pub(super) fn has_unit_rows(&self) -> bool {
        matches!(self.strides[..], [.., Dim::ONE, _])
    }

    /// The one stride that steps through adjacent axes as if they were one, or `if_single` if all have size 1.
    fn run_stride(&self, dims: &mut Dims, axes: std::ops::Range<usize>, if_single: Dim) -> Option<Dim> {
        let axes: Vec<usize> = axes.filter(|&axis| self.shape[axis] != Dim::ONE).collect();
        let nests = |pair: &[usize]| self.strides[pair[0]] == dims.mul(self.strides[pair[1]], self.shape[pair[1]]);
        axes.windows(2).all(nests).then(|| axes.last().map_or(if_single, |&axis| self.strides[axis]))
    }

    pub(super) fn transposed(&self, dims: &mut Dims, axes: &[usize]) -> Self {
        let pick = |from: &[Dim]| axes.iter().map(|&axis| from[axis]).collect();
        self.derived(dims, self.offset, pick(&self.shape), pick(&self.strides))
    }

    pub(super) fn sliced(&self, dims: &mut Dims, ranges: &[Range]) -> Self {
        let (mut offset, mut strides) = (self.offset, Vec::new());
        for (range, &stride) in ranges.iter().zip(&self.strides) {
            let skipped = dims.mul(range.start, stride);
            offset = dims.add(offset, skipped);
            // A huge step is legal where it is never taken.
            strides.push(if range.length == Dim::ONE { stride } else { dims.mul(stride, Dim::Fixed(range.step)) });
        }
        self.derived(dims, offset, ranges.iter().map(|range| range.length).collect(), strides)
    }

    pub(super) fn expanded(&self, dims: &mut Dims, shape: &[Dim]) -> Self {
        let stride = |axis: usize| match self.shape[axis] {
            size if size == shape[axis] => self.strides[axis],
            size => {
                // 0 where the size is 1 at run time, and otherwise the same stride.
                let beyond_first = dims.sub(size, Dim::ONE);
                let varies = dims.min(beyond_first, Dim::ONE);
                let varies = dims.max(varies, Dim::ZERO);
                dims.mul(self.strides[axis], varies)
            }
        };
        let strides = (0..shape.len()).map(stride).collect();
        self.derived(dims, self.offset, shape.to_vec(), strides)
    }

    /// `None` if the elements would have to move.
    pub(super) fn reshaped(&self, dims: &mut Dims, shape: &[Dim]) -> Option<Self> {
        if self.dense {
            return Some(Self::dense(dims, self.buffer, self.dtype, self.offset, shape));
        }
        let mut strides = vec![Dim::ONE; shape.len()];
        for (from, to) in crate::axes::reshape_groups(dims, &self.shape, shape) {
            let innermost = self.run_stride(dims, from, Dim::ONE)?;
            strides.splice(to.clone(), dense_strides(dims, &shape[to], innermost));
        }
        Some(self.derived(dims, self.offset, shape.to_vec(), strides))
    }

    /// This view as an operand of a step with this output shape, if it has that form.
    pub(super) fn operand(&self, dims: &mut Dims, output: &[Dim]) -> Option<Operand> {
        let varies = |axis: usize| self.shape[axis] != Dim::ONE && self.strides[axis] != Dim::ZERO;
        let leading = output.len().saturating_sub(1);
        let per_column = !output.is_empty() && varies(leading);
        if per_column && self.strides[leading] != Dim::ONE {
            return None;
        }
        let run = crate::axes::varying_run(&output[..leading], varies)?;
        let stride = self.run_stride(dims, run.clone(), Dim::ZERO).filter(|&stride| dims.is_nonnegative(stride))?;
        let divisor = if run.is_empty() { Dim::ONE } else { dims.product(&output[run.end..leading]) };
        let every_row = !run.is_empty() && divisor == Dim::ONE && output[..run.start].iter().all(|&n| n == Dim::ONE);
        let modulo = dims.product(&output[run]);
        Some(Operand { view: self.clone(), divisor, modulo, stride, per_column, every_row })
    }
}

fn dense_strides(dims: &mut Dims, shape: &[Dim], innermost: Dim) -> Vec<Dim> {
    let mut strides = vec![innermost; shape.len()];
    for axis in (1..shape.len()).rev() {
        strides[axis - 1] = dims.mul(strides[axis], shape[axis]);
    }
    strides
}
