//! Which shapes earn graphs and tuning, and the search for their fastest kernels.

mod promotion;
mod retention;
mod search;
mod shapes;
mod trial;

pub use promotion::Placement;
pub use search::{Tuner, time};
pub use shapes::{Shape, Shapes};
