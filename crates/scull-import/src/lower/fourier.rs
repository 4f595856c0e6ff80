//! Fourier transforms.

use scull_ir::Binary::Rem;
use scull_ir::{DType, Dim, Fourier, Op, Relation, Result, ValueId, bail};

use super::{Builder, term};

impl Builder {
    /// Transforms `[.., samples, 1 or 2]`, which is real or complex, to `[.., bins, 2]`, as if zeros filled it to `length`.
    pub fn transform(&mut self, x: ValueId, [bins, length]: [Dim; 2], inverse: bool) -> Result<ValueId> {
        let shape = self.shape(x);
        let [ref outer @ .., samples, parts] = shape[..] else { bail!(Model, "expected a signal of rank 2 or more") };
        let rows = self.graph.dims.product(outer);
        let rows = self.reshape(x, vec![rows, samples, parts])?;
        let spectra = self.add(Op::Fourier(Fourier { length, bins, inverse }), &[rows])?;
        self.reshape(spectra, [outer, &[bins, Dim::Fixed(2)]].concat())
    }

    /// Replaces an axis by `[frames, length]`: every window that fits, a positive `step` apart.
    pub fn frames(&mut self, x: ValueId, axis: usize, length: Dim, step: Dim) -> Result<ValueId> {
        let samples = self.shape(x)[axis];
        self.graph.require(samples, Relation::AtLeast, length, "the signal's length")?;
        let spare = self.graph.dims.sub(samples, length);
        let steps = self.graph.dims.floor_div(spare, step);
        let frames = self.graph.dims.add(steps, Dim::ONE);
        let cells = self.window_cells([frames, length], [step, Dim::ONE], Dim::ZERO)?;
        self.gather(x, cells, axis)
    }

    /// How many bins a real signal of this length needs.
    pub fn one_side(&mut self, length: Dim) -> Dim {
        let half = self.graph.dims.floor_div(length, Dim::Fixed(2));
        self.graph.dims.add(half, Dim::ONE)
    }

    /// One over the length. On one side of a spectrum, a bin that is not its own mirror image counts twice.
    pub fn inverse_weights(&mut self, bins: Dim, length: Dim, onesided: bool) -> Result<ValueId> {
        let bins = self.counting(DType::F64, bins)?;
        self.compute(((term(bins) * 2.0).with(Rem, length).min(f64::from(onesided)) + 1.0) / length)
    }
}
