//! Tests that need a GPU or NVRTC are ignored by default. `scripts/gpu/` runs them on a GPU or on an emulated one.

mod amd;
mod candidates;
mod cards;
mod f16x3;
mod flags;
mod hidden;
mod lowering;
mod operators;
mod ordering;
mod pieces;
mod quantized;
mod sample;
mod sorting;
mod tf32;

use std::sync::Arc;

use scull_ir::Precision;
use scull_testing::{Case, cases, check_family};

use crate::plan::Target;
use crate::{GpuBackend, GpuOptions};

/// Operators whose integer forms run on the host.
const MAY_FALL_BACK: &[&str] = &["MatMul", "Pool", "Resize"];

fn options(precision: Precision) -> GpuOptions {
    GpuOptions { precision, ..GpuOptions::default() }
}

/// A backend that stores every value in the precision's type, and may lower for a lesser card than the one it runs on.
fn backend_for(options: GpuOptions, change: impl FnOnce(&mut Target)) -> GpuBackend {
    let mut backend = GpuBackend::new(options).unwrap();
    let target = &mut Arc::get_mut(&mut backend.gpu).unwrap().target;
    target.narrows_everything = true;
    change(target);
    backend
}

/// As users have it: each value gets the type that suits it, and an overflow is a fault.
fn mixed(options: GpuOptions) -> GpuBackend {
    backend_for(options, |target| target.narrows_everything = false)
}

fn older(capability: u32) -> impl FnOnce(&mut Target) {
    move |target| {
        target.capability = target.capability.min(capability);
        target.flash_attention &= capability >= 75;
        let card = lowering::target(capability, target.precision);
        target.shared_bytes = target.shared_bytes.min(card.shared_bytes);
        target.largest_cluster = target.largest_cluster.min(card.largest_cluster);
    }
}

/// The case named `family/recipe/variant`.
fn case(name: &str) -> Case {
    let family = name.split('/').next().unwrap();
    cases(family, 0).into_iter().find(|case| case.name == format!("{name} seed 0")).expect(name)
}

macro_rules! families {
    ($module:ident, $backend:expr, $precision:ident: $($family:ident)*) => {
        mod $module {
            use super::*;
            $(
                #[test]
                #[ignore = "needs a GPU"]
                fn $family() {
                    let backend = $backend(options(Precision::$precision));
                    check_family(stringify!($family), 0..1, &backend, Precision::$precision, MAY_FALL_BACK);
                }
            )*
        }
    };
}

fn native(options: GpuOptions) -> GpuBackend {
    backend_for(options, |_| ())
}

families!(in_f32, native, F32: conv depthwise conv_transpose matmul attention norm softmax pool resize reduce
    elementwise movement epilogues blocks control empty f64 random order sequence boxes pictures algebra quantized exact outliers);
families!(in_f16, native, F16: conv depthwise conv_transpose matmul attention norm softmax pool resize reduce
    elementwise movement epilogues blocks empty random order sequence boxes pictures algebra outliers);
families!(mixed_with_f16, mixed, F16: conv depthwise conv_transpose matmul attention blocks control random boxes outliers);
families!(mixed_with_bf16, mixed, Bf16: blocks);
families!(in_bf16, native, Bf16: depthwise matmul attention);
families!(in_tf32, native, Tf32: conv_transpose matmul);
families!(as_ampere, |options| backend_for(options, older(80)), F16: matmul);
families!(as_turing, |options| backend_for(options, older(75)), F16: attention matmul);
families!(as_turing_in_f32, |options| backend_for(options, older(75)), F32: quantized);
