//! Every kernel that this CPU can run, against sums in i64.

use scull_ir::{DType, Tensor};

use super::weights::Packed;
use super::*;
use crate::memory::WeightStore;

/// Checks one product, and gives the number of outliers, or `None` if the block was widened.
fn check(
    kernels: &IntegerKernels,
    [rows, depth, columns]: [usize; 3],
    mut left: impl FnMut() -> u8,
    mut weight: impl FnMut() -> i8,
    [left_zero, weight_zero]: [i32; 2],
) -> Option<usize> {
    let weights: Vec<i8> = (0..columns * depth).map(|_| weight()).collect();
    let tensor = Tensor::from_slice(&[columns, depth], &weights).unwrap();
    assert_eq!(tensor.dtype(), DType::I8);
    let packed = Packed::new(&tensor, &vec![weight_zero; columns], kernels, &WeightStore::default()).unwrap();
    let pitch = packed.pitch();
    let original: Vec<u8> = (0..rows * pitch).map(|_| left()).collect();
    let totals: Vec<i32> = original.chunks(pitch).map(|row| row[..depth].iter().map(|&x| i32::from(x)).sum()).collect();
    let (mut block, mut sums) = (original.clone(), vec![0; rows * GROUP]);
    let mut list = vec![Outlier { row: 0, quad: 0, values: 0 }; Outlier::capacity(rows, pitch)];
    let left = Left { start: block.as_mut_ptr(), pitch, rows };
    // SAFETY: the block has that many rows.
    let method = unsafe { kernels.prepare(&left, &packed.limits, &mut list) };
    for group in 0..packed.groups() {
        // SAFETY: there are sums for every row.
        unsafe { kernels.sum(&packed.strip(left, left_zero as u8, group, sums.as_mut_ptr()), &method) };
        if packed.has_zeros() {
            packed.remove_zeros(group, &totals, &mut sums);
        }
        for (row, column) in (0..rows).flat_map(|row| packed.columns_of(group).map(move |column| (row, column))) {
            let pairs = original[row * pitch..][..depth].iter().zip(&weights[column * depth..]);
            let exact: i64 =
                pairs.map(|(&x, &w)| i64::from((i32::from(x) - left_zero) * (i32::from(w) - weight_zero))).sum();
            let found = i64::from(sums[row * GROUP + column % GROUP]);
            assert_eq!(found, exact, "{}: [{rows}, {depth}, {columns}] at [{row}, {column}]", kernels.name);
        }
    }
    if let Method::Direct(outliers) = method { Some(outliers.len()) } else { None }
}

fn tables() -> impl Iterator<Item = &'static IntegerKernels> {
    IntegerKernels::available(InstructionSet::available().last().unwrap())
        .inspect(|kernels| println!("{}", kernels.name))
}

#[test]
fn the_largest_products_do_not_saturate() {
    for kernels in tables() {
        for depth in [2, 67, scull_ir::QuantizedProduct::MAX_DEPTH] {
            for (weight, weight_zero) in [(127, 0), (-128, 0), (127, -128), (-128, 127)] {
                for (left, left_zero) in [(255, 0), (0, 255), (129, 0), (128, 0)] {
                    check(kernels, [1 + 300 / depth, depth, 3], || left, || weight, [left_zero, weight_zero]);
                }
            }
        }
    }
}

#[test]
fn every_value_is_exact_against_pairs_around_its_limit() {
    for kernels in tables() {
        for weight in [-128, -127, -100, -65, -64, 64, 65, 100, 127] {
            for value in 120..=255 {
                // One quad in sixteen is set, so that the block is not widened.
                let mut bytes = (0..).map(|index| if index < 4 { value } else { 0 });
                assert!(check(kernels, [1, 64, 1], || bytes.next().unwrap(), || weight, [0, 0]).is_some());
            }
        }
    }
}

#[test]
fn random_products_are_exact_by_every_method() {
    for kernels in tables() {
        let (mut random, mut methods) = (fastrand::Rng::with_seed(0), [false; 3]);
        for _ in 0..150 {
            let sizes = [random.usize(1..30), random.usize(1..200), random.usize(1..150)];
            let large_share = [0.0, 0.01, 1.0][random.usize(..3)];
            let zeros = [random.i32(0..256), if random.bool() { 0 } else { random.i32(-128..128) }];
            let mut other = random.fork();
            let left = || if random.f32() < large_share { random.u8(..) } else { random.u8(..128) };
            methods[check(kernels, sizes, left, || other.i8(..), zeros).map_or(2, |count| count.min(1))] = true;
        }
        assert_eq!(methods, [true, kernels.guard.is_some(), kernels.guard.is_some()], "{}", kernels.name);
    }
}
