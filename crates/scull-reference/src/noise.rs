//! Random numbers.

use std::f64::consts::TAU;
use std::hash::{BuildHasher, RandomState};

use scull_ir::{DType, Result, Tensor};

use crate::number::collect;
use crate::position::count;

/// The standard library keys each `RandomState` differently, from the system's randomness.
pub(crate) fn seed() -> Result<Tensor> {
    Tensor::from_slice(&[1], &[RandomState::new().hash_one(std::process::id()) as i64])
}

pub(crate) fn noise(seed: &Tensor, normal: bool, shape: &[usize]) -> Result<Tensor> {
    let mut state = seed.as_slice::<i64>()?[0] as u64;
    let next = |_| {
        state = state.wrapping_add(0x9e37_79b9_7f4a_7c15);
        let bits = (state ^ state >> 30).wrapping_mul(0xbf58_476d_1ce4_e5b9);
        let bits = (bits ^ bits >> 27).wrapping_mul(0x94d0_49bb_1331_11eb);
        let bits = bits ^ bits >> 31;
        let [u, v] = [41, 9].map(|first| ((bits >> first) % (1 << 23)) as f64 + 0.5).map(|x| x / f64::from(1 << 23));
        if normal { (-2.0 * u.ln()).sqrt() * (TAU * v).cos() } else { u }
    };
    Tensor::from_f64(DType::F32, shape, &collect(count(shape), (0..count(shape)).map(next))?)
}
