//! Winograd's weights for a layer whose image is usually too small to be worth their memory. The first large one makes them.

use std::sync::Arc;

use scull_ir::fork::Brief;
use scull_ir::{Result, Tensor};

use super::Filters;
use crate::ops::{Site, conv};
use crate::system::memory::WeightStore;

/// Below this, the larger weights take most of the time that the method saves.
const LEAST_PIXELS: usize = 128;

pub(in crate::ops) struct Deferred {
    pub direct: Arc<conv::Filters>,
    gains: Vec<f32>,
    made: Brief<Option<Arc<Filters>>>,
}

impl Deferred {
    pub fn new(direct: conv::Filters, gains: Vec<f32>) -> Self {
        Self { direct: direct.into(), gains, made: Brief::new(None) }
    }

    /// `None` for a small image.
    pub fn filters(&self, site: &Site) -> Result<Option<Arc<Filters>>> {
        let shape = site.shape(&site.step.output);
        if shape[1..shape.len() - 1].iter().product::<usize>() < LEAST_PIXELS {
            return Ok(None);
        } else if let Some(made) = &*self.made.lock() {
            return Ok(Some(Arc::clone(made)));
        }
        let (layout, packed) = (self.direct.layout, self.direct.packed.values());
        let mut weights = Tensor::zeroed_weights(scull_ir::DType::F32, &site.input_shape(1))?;
        for (filter, values) in weights.as_slice_mut::<f32>()?.chunks_exact_mut(layout.depth).enumerate() {
            let (first, width) = layout.panel((filter / layout.usual_width()).min(layout.count - 1));
            let column = packed[first * layout.depth + filter - first..].iter().step_by(width);
            values.iter_mut().zip(column).for_each(|(value, weight)| *value = *weight);
        }
        // Outside the lock, for which a fork waits. Of two copies made at once, the first stays.
        let store = WeightStore::new(site.machine.guard);
        let own = Filters::new(&weights, Arc::clone(&self.direct), self.gains.clone(), &store)?;
        Ok(Some(Arc::clone(self.made.lock().get_or_insert(own.into()))))
    }
}
