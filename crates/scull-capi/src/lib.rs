//! Paddle Inference's C interface, on Scull. `docs/c.md` is the manual, and `include/` has the headers.
//!
//! Every exported function does its work inside [`call::guard`]. Configs, predictors and tensors cross the boundary as
//! [`handles`], which are checked. Any other pointer must be null or valid for the length that goes with it: that is
//! the contract of each `unsafe` function here. cbindgen does not expand macros, so each function is written out.

#![allow(non_camel_case_types)]

mod arrays;
mod call;
mod config;
mod handles;
mod place;
mod predictor;
mod slot;
mod tensor;
mod types;
