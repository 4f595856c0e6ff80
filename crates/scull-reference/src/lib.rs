//! Internal to Scull, with no stable API: the reference interpreter.
//!
//! It is the test oracle, the constant folder and the home of rare operators, so it is written to be obviously right
//! and shares no arithmetic with the fast kernels. Floats are computed in f64 and rounded once per operator; integers
//! are computed exactly and wrap when they are stored. Minima and maxima pass NaN on.

#![forbid(unsafe_code)]

mod algebra;
mod boxes;
mod control;
mod eigen;
mod elementwise;
mod factors;
mod fourier;
mod image;
mod interpreter;
mod list;
mod movement;
mod noise;
mod number;
mod picture;
mod position;
mod product;
mod quantized;
mod reduce;
mod sequence;

pub use control::{RunBody, control_flow};
pub use interpreter::{evaluate, fold, run, run_guessed, run_observed};
