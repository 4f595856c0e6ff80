//! Resizing one axis with any filter, as a gather of each output's taps and a weighted sum. It serves what the IR's
//! `Resize` does not: cubic and antialiased filters, crops, and scales that are data.

use scull_ir::{DType, Dim, Mapping, ReduceKind, Result, Sampling, Unary, ValueId};

use super::{Builder, Term, term};

#[derive(Clone, Copy)]
pub struct Filter {
    /// How to round, or `Linear` to interpolate.
    pub sampling: Sampling,
    /// Interpolates with Keys's cubic, of this coefficient.
    pub cubic: Option<f64>,
    /// Widens the filter by as much as the axis shrinks.
    pub antialias: bool,
    /// Taps outside the input get no weight, where they would otherwise repeat its edge.
    pub exclude_outside: bool,
}

/// Where output cells lie in the input.
#[derive(Clone, Copy)]
pub enum Placement {
    Mapped(Mapping),
    /// Half-pixel, centred when the scale does not give a whole size.
    Symmetric,
    /// From `start` to `end`, two f32 fractions of the input. What falls outside the input becomes `outside`.
    Cropped {
        start: ValueId,
        end: ValueId,
        outside: f64,
    },
}

/// The weight of a tap at this distance.
fn weight(distance: ValueId, cubic: Option<f64>) -> Term {
    let Some(a) = cubic else { return (term(1.0) - distance).max(0.0) };
    // Both pieces are factored, so that they are exactly 0 at whole distances.
    let (near, short) = ((term(distance) * (a + 2.0) - 1.0) * distance - 1.0, || (term(2.0) - distance).max(0.0));
    term(distance).above(1.0).select(short() * short() * a, near) * (term(distance) - 1.0)
}

impl Builder {
    /// `scale` is an f32 scalar.
    pub fn resample(
        &mut self,
        x: ValueId,
        axis: usize,
        (output, scale): (Dim, ValueId),
        placement: Placement,
        filter: Filter,
    ) -> Result<ValueId> {
        let size = self.shape(x)[axis];
        let (positions, last) =
            (self.source_positions(size, output, scale, placement)?, self.graph.dims.sub(size, Dim::ONE));
        let cells = self.compute(match filter.sampling {
            Sampling::Linear | Sampling::Floor => term(positions).apply(Unary::Floor),
            Sampling::Ceil => term(positions).apply(Unary::Ceil),
            Sampling::RoundDown => (term(positions) - 0.5).apply(Unary::Ceil),
            Sampling::RoundUp => (term(positions) + 0.5).apply(Unary::Floor),
        })?;
        let y = if filter.sampling == Sampling::Linear {
            self.interpolate(x, axis, [positions, cells, scale], last, filter)?
        } else {
            self.gather_clamped(x, axis, cells, last)?
        };
        let Placement::Cropped { outside, .. } = placement else { return Ok(y) };
        let positions = self.align(positions, axis, self.rank(y))?;
        self.compute((term(positions).below(0.0) | term(positions).above(last)).select(outside, y))
    }

    fn source_positions(&mut self, size: Dim, output: Dim, scale: ValueId, placement: Placement) -> Result<ValueId> {
        let cells = self.counting(DType::F32, output)?;
        let (half_pixel, single) = ((term(cells) + 0.5) / scale - 0.5, term(output).equals(1.0));
        let (last, gaps) = (term(size) - 1.0, (term(output) - 1.0).max(1.0));
        self.compute(match placement {
            Placement::Mapped(Mapping::Asymmetric) => term(cells) / scale,
            Placement::Mapped(Mapping::HalfPixel) => half_pixel,
            Placement::Mapped(Mapping::HalfPixelOrZero) => single.select(0.0, half_pixel),
            Placement::Mapped(Mapping::AlignCorners) => term(cells) * last / gaps,
            Placement::Symmetric => half_pixel + (term(size) - term(output) / scale) * 0.5,
            Placement::Cropped { start, end, .. } => {
                (single.select(0.5, term(cells) / gaps) * (term(end) - start) + start) * last
            }
        })
    }

    /// The elements at these f32 cells, moved into `0..=last`.
    fn gather_clamped(&mut self, x: ValueId, axis: usize, cells: ValueId, last: Dim) -> Result<ValueId> {
        let indices = self.compute(term(cells).max(0.0).min(last).cast(DType::I64))?;
        self.gather(x, indices, axis)
    }

    fn interpolate(
        &mut self,
        x: ValueId,
        axis: usize,
        along: [ValueId; 3],
        last: Dim,
        filter: Filter,
    ) -> Result<ValueId> {
        let [positions, cells, scale] = along;
        let stretch = self.compute(if filter.antialias { term(scale).min(1.0) } else { term(1.0) })?;
        let radius =
            self.compute((term(if filter.cubic.is_some() { 2.0 } else { 1.0 }) / stretch).apply(Unary::Ceil))?;
        let taps = self.compute(term(radius) * 2.0).and_then(|taps| self.size(taps))?;
        let (offsets, cells) = (self.counting(DType::F32, taps)?, self.align(cells, 0, 2)?);
        let (cells, positions) = (self.compute(term(offsets) + 1.0 - radius + cells)?, self.align(positions, 0, 2)?);
        let distances = self.compute((term(cells) - positions).apply(Unary::Abs) * stretch)?;
        let mut weights = self.compute(weight(distances, filter.cubic))?;
        if filter.exclude_outside {
            weights = self.compute((term(cells).below(0.0) | term(cells).above(last)).select(0.0, weights))?;
        }
        if filter.exclude_outside || filter.antialias {
            let totals = self.reduce(ReduceKind::Sum, weights, &[1], true)?;
            weights = self.compute(term(weights) / term(totals).equals(0.0).select(1.0, totals))?;
        }
        let values = self.gather_clamped(x, axis, cells, last)?;
        let terms = self.scale_and_shift(values, axis, [Some(weights), None])?;
        self.reduce(ReduceKind::Sum, terms, &[axis + 1], false)
    }
}
