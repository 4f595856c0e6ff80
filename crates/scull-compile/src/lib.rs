//! Passes, memory planning and the backend interface. Internal to Scull, with no stable API.

pub mod arena;
mod axes;
pub mod backend;
mod batch;
pub mod bindings;
mod execution;
pub mod fast_memory;
pub mod passes;
mod pieces;
mod program;
pub mod schedule;
pub mod storage;
mod trips;
pub mod tuning;
pub mod weights;

pub use backend::Backend;
pub use execution::{Execution, Request};
pub use program::{Fallback, Program, Summary};
pub use scull_ir::interrupt;
