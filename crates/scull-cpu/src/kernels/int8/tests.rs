//! Every kernel that this CPU can run, against sums in i64.

use std::collections::BTreeSet;

use scull_ir::Tensor;

use super::*;
use crate::system::memory::WeightStore;

/// Checks one product, and gives the tier that it took and whether there were outliers.
fn check(
    kernels: &IntegerKernels,
    [rows, depth, columns]: [usize; 3],
    mut left: impl FnMut() -> u8,
    mut weight: impl FnMut() -> i8,
    [left_zero, weight_zero]: [i32; 2],
) -> (usize, bool) {
    let weights: Vec<i8> = (0..columns * depth).map(|_| weight()).collect();
    let tensor = Tensor::from_slice(&[columns, depth], &weights).unwrap();
    let packed = Packed::new(&tensor, &vec![weight_zero; columns], kernels, &WeightStore::new(None)).unwrap();
    let pitch = packed.pitch();
    let original: Vec<u8> = (0..rows * pitch).map(|_| left()).collect();
    let totals: Vec<i32> = original.chunks(pitch).map(|row| row[..depth].iter().map(|&x| i32::from(x)).sum()).collect();
    let room = rows.next_multiple_of(kernels.row_multiple);
    let (mut block, mut sums) = (original.clone(), vec![0; room * GROUP]);
    block.resize(room * pitch, 0xa5);
    // SAFETY: it is the table's own.
    let _claim = unsafe { crate::kernels::matrix_unit::Claim::new(kernels.hold) };
    let mut list = vec![Outlier { row: 0, quad: 0, values: 0 }; Outlier::capacity(rows, pitch)];
    let left = Left { start: block.as_mut_ptr(), pitch, rows };
    // SAFETY: the block has that many rows.
    let method = unsafe { kernels.prepare(&left, &packed, 0, &mut list) };
    for group in 0..packed.groups() {
        // SAFETY: there are sums for every row.
        unsafe { kernels.sum(&packed.strip(left, left_zero as u8, group, sums.as_mut_ptr()), method) };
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
    (method.tier, !method.outliers.is_empty())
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
fn every_value_is_exact_on_both_sides_of_every_limit() {
    for kernels in tables() {
        for weight in [-128, -127, -65, -64, -33, -32, -17, -16, 16, 17, 32, 33, 64, 65, 100, 127] {
            for value in 0..=255 {
                // As outliers, and as the whole block.
                for count in [16, 1024] {
                    let mut bytes = (0..).map(|index| if index < count { value } else { 0 });
                    check(kernels, [1, 1024, 1], || bytes.next().unwrap(), || weight, [0, 0]);
                }
            }
        }
    }
}

#[test]
fn random_products_are_exact_by_every_method() {
    for kernels in tables() {
        let (mut random, mut methods) = (fastrand::Rng::with_seed(0), BTreeSet::new());
        for _ in 0..300 {
            let sizes = [random.usize(1..30), random.usize(1..200), random.usize(1..150)];
            let (usual, large_share) = ([32, 64, 128, 255][random.usize(..4)], [0.0, 0.004][random.usize(..2)]);
            let zeros = [random.i32(0..256), if random.bool() { 0 } else { random.i32(-128..128) }];
            let mut other = random.fork();
            let left = || if random.f32() < large_share { random.u8(..) } else { random.u8(..usual) };
            methods.insert(check(kernels, sizes, left, || other.i8(..), zeros));
        }
        assert_eq!(methods.len(), 2 * kernels.tiers().len() + 1, "{}: {methods:?}", kernels.name);
    }
}

#[test]
fn a_table_gives_every_entry() {
    let mut table: [u8; 256] = std::array::from_fn(|index| index as u8);
    fastrand::Rng::with_seed(0).shuffle(&mut table);
    for kernels in tables() {
        let (from, mut to): (Vec<u8>, _) = ((0..=255).cycle().take(300).collect(), [0; 300]);
        // SAFETY: this CPU has the kernels.
        unsafe { (kernels.look_up)(&table, &from, &mut to) };
        assert!(to.iter().eq(table.iter().cycle().take(300)), "{}", kernels.name);
    }
}
