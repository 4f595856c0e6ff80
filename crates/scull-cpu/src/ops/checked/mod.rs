//! The operators that need no vector kernel, and so no `unsafe`.

#![forbid(unsafe_code)]

mod algebra;
mod boxes;
mod fourier;
mod index;
mod noise;
mod order;
mod picture;
mod polygons;

use scull_ir::{Op, Result, bail};

use super::Site;
use crate::task::checked::Checked;

pub(super) fn operator(site: &Site, op: &Op) -> Result<Box<dyn Checked>> {
    Ok(match op {
        Op::Gather { axis } => Box::new(index::Gather::slices(site, *axis)),
        Op::GatherElements { axis } => Box::new(index::Gather::elements(site, *axis)),
        Op::Pad { pads, mode } => Box::new(index::Pad::new(site, pads, *mode)?),
        Op::Scatter(function) => Box::new(order::Scatter::new(site, *function)),
        Op::ArgSort { descending, .. } => Box::new(order::ArgSort::new(site, *descending)),
        Op::Accumulate(function) => Box::new(order::Accumulate::new(site, *function)),
        Op::Nms(settings) => Box::new(boxes::Nms::new(site, *settings)),
        Op::RegionPool(pool) => Box::new(boxes::RegionPool::new(site, *pool)),
        Op::CropResize(settings) => Box::new(picture::CropResize::new(site, &settings.channels)),
        Op::Solve => Box::new(algebra::Solve::new(site)),
        Op::Cholesky => Box::new(algebra::Cholesky::new(site)),
        Op::SparseMatMul => Box::new(algebra::SparseMatMul::new(site)),
        Op::Fourier(settings) => Box::new(fourier::Fourier::new(site, settings)?),
        Op::Noise { normal, .. } => Box::new(noise::Noise::new(site, *normal)),
        _ => bail!(Unsupported, "{} cannot be a step on the CPU", op.name()),
    })
}
