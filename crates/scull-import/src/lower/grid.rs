//! Sampling an image at positions that are data, as gathers of whole pixels.

use scull_ir::{Binary, DType, Dim, Op, Relation, Result, Unary, ValueId, bail, ensure};

use super::Builder;

/// One of the cells that a position reads along one axis.
struct Tap {
    /// Always inside the image.
    index: ValueId,
    weight: ValueId,
}

impl Builder {
    /// Samples an NCHW image at `grid [N, H, W, (x, y)]`, where -1 and 1 are the image's edges, or with
    /// `align_corners` the centres of its outer pixels. Both formats name the modes alike.
    pub fn grid_sample(
        &mut self,
        x: ValueId,
        grid: ValueId,
        mode: &str,
        padding: &str,
        align_corners: bool,
    ) -> Result<ValueId> {
        ensure!(matches!(mode, "bilinear" | "linear" | "nearest"), Unsupported, "mode = {mode} is not supported");
        ensure!(matches!(padding, "zeros" | "border"), Unsupported, "padding_mode = {padding} is not supported");
        let (&[batch, _, height, width], &[grids, _, _, pair]) = (&self.shape(x)[..], &self.shape(grid)[..]) else {
            bail!(Unsupported, "only images with two spatial axes can be sampled");
        };
        self.graph.require(batch, Relation::Equal, grids, "batch sizes")?;
        self.graph.require(pair, Relation::Equal, Dim::Fixed(2), "the numbers of coordinates")?;
        let grid = self.cast(grid, self.dtype(x))?;
        let mut taps = |coordinate: usize, size| {
            let position = self.pick(grid, 3, coordinate.into())?;
            self.taps(position, size, mode == "nearest", padding == "zeros", align_corners)
        };
        let (columns, rows) = (taps(0, width)?, taps(1, height)?);

        let pixels = self.move_axis(x, 1, 3)?;
        let pixels = self.flatten(pixels, 0, 3)?;
        let images = self.add(Op::Iota(batch), &[])?;
        let images = self.align(images, 0, 3)?;
        let mut sum = None;
        for row in &rows {
            let line = self.offset(images, height, row.index)?;
            for column in &columns {
                let index = self.offset(line, width, column.index)?;
                let (values, weight) =
                    (self.gather(pixels, index, 0)?, self.binary(Binary::Mul, row.weight, column.weight)?);
                let weight = self.align(weight, 0, 4)?;
                let term = self.binary(Binary::Mul, values, weight)?;
                sum = Some(sum.map_or(Ok(term), |sum| self.binary(Binary::Add, sum, term))?);
            }
        }
        self.move_axis(sum.expect("every position has a tap"), 3, 1)
    }

    fn taps(&mut self, position: ValueId, size: Dim, nearest: bool, zeros: bool, align: bool) -> Result<Vec<Tap>> {
        let (dtype, last) = (self.dtype(position), self.graph.dims.sub(size, Dim::ONE));
        let span = self.tensor_of(dtype, &[], vec![if align { last } else { size }])?;
        let (first, last) = (self.scalar(dtype, 0.0)?, self.tensor_of(dtype, &[], vec![last])?);
        let fraction = self.affine(position, 0.5, 0.5)?;
        let position = self.binary(Binary::Mul, fraction, span)?;
        let position = self.affine(position, 1.0, if align { 0.0 } else { -0.5 })?;
        let cell = self.unary(if nearest { Unary::Round } else { Unary::Floor }, position)?;
        let cells = if nearest {
            vec![(cell, self.scalar(dtype, 1.0)?)]
        } else {
            let beyond = self.binary(Binary::Sub, position, cell)?;
            vec![(cell, self.affine(beyond, -1.0, 1.0)?), (self.affine(cell, 1.0, 1.0)?, beyond)]
        };
        let tap = |(cell, mut weight)| {
            let inside = self.clip(cell, Some(first), Some(last))?;
            if zeros {
                let unmoved = self.binary(Binary::Equal, inside, cell)?;
                weight = self.select(unmoved, weight, first)?;
            }
            Ok(Tap { index: self.cast(inside, DType::I64)?, weight })
        };
        cells.into_iter().map(tap).collect()
    }
}
