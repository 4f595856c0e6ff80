//! Kernels that sum over an axis: reductions, norms and softmax.

use scull_ir::{NormKind, ReduceKind, ZeroedRows};

use super::Rows;
use super::tile::LINE;
use crate::vector::math::{EXP_LIFT, lifted_exp};
use crate::vector::unrolled::{COUNT, Unrolled, each};
use crate::vector::{Arithmetic, MAX_LANES, Vector, prefetch};

/// Sums run in this many independent chains, for speed and for less rounding.
const CHAINS: usize = 4;

fn identity(kind: ReduceKind) -> f32 {
    match kind {
        ReduceKind::Sum | ReduceKind::Mean => 0.0,
        ReduceKind::Product => 1.0,
        ReduceKind::Max => f32::NEG_INFINITY,
        ReduceKind::Min => f32::INFINITY,
    }
}

/// A NaN on either side is kept.
#[inline(always)]
fn combine<V: Vector>(kind: ReduceKind, total: V, value: V) -> V {
    match kind {
        ReduceKind::Sum | ReduceKind::Mean => total + value,
        ReduceKind::Product => total * value,
        ReduceKind::Max => V::select(total.equal(total), total.max(value), total),
        ReduceKind::Min => V::select(total.equal(total), total.min(value), total),
    }
}

/// The first `count < LANES` lanes of `value`, and `filler` in the others.
#[inline(always)]
fn first_lanes<V: Vector>(value: V, count: usize, filler: f32) -> V {
    const INDICES: [f32; MAX_LANES] = [0., 1., 2., 3., 4., 5., 6., 7., 8., 9., 10., 11., 12., 13., 14., 15.];
    // SAFETY: no vector is wider than the table.
    let indices = unsafe { V::load(INDICES.as_ptr()) };
    V::select(indices.less(V::splat(count as f32)), value, V::splat(filler))
}

/// Folds `$term`, a function of each vector `$x` of a row, into one vector. `$combine` is called with any `$leading`
/// argument and then two vectors.
macro_rules! fold {
    ($start:expr, $combine:path $([$leading:expr])?, $row:expr, $length:expr, |$x:ident| $term:expr) => {{
        let mut totals = [V::splat($start); CHAINS];
        let mut index = 0;
        while index + CHAINS * V::LANES <= $length {
            for total in &mut totals {
                let $x = V::load($row.add(index));
                *total = $combine($($leading,)? *total, $term);
                index += V::LANES;
            }
        }
        let halves = [$combine($($leading,)? totals[0], totals[1]), $combine($($leading,)? totals[2], totals[3])];
        let mut total = $combine($($leading,)? halves[0], halves[1]);
        while index + V::LANES <= $length {
            let $x = V::load($row.add(index));
            total = $combine($($leading,)? total, $term);
            index += V::LANES;
        }
        if index < $length {
            let $x = V::load_partial($row.add(index), $length - index);
            total = $combine($($leading,)? total, first_lanes($term, $length - index, $start));
        }
        total
    }};
}

/// Stores `$value` for each vector of a row, given the index of its first lane and how many it has.
macro_rules! store_row {
    ($output:expr, $length:expr, |$index:ident, $lanes:ident| $value:expr) => {{
        for $index in (0..$length / V::LANES).map(|vector| vector * V::LANES) {
            let $lanes = V::LANES;
            V::store($value, $output.add($index));
        }
        let ($index, $lanes) = ($length - $length % V::LANES, $length % V::LANES);
        if $lanes > 0 {
            V::store_partial($value, $output.add($index), $lanes);
        }
    }};
}

/// Reduces adjacent values. A mean is left as a sum.
///
/// # Safety
/// `length` values must be readable.
#[inline(always)]
pub(crate) unsafe fn reduce_row<V: Vector>(kind: ReduceKind, row: *const f32, length: usize) -> f32 {
    // SAFETY: the caller's promise.
    unsafe {
        if matches!(kind, ReduceKind::Sum | ReduceKind::Mean) {
            return fold!(0.0, V::add, row, length, |x| x).sum_lanes();
        }
        let mut total = V::splat(identity(kind));
        for &lane in &fold!(identity(kind), combine[kind], row, length, |x| x).to_array(0.0)[..V::LANES] {
            total = combine(kind, total, V::splat(lane));
        }
        total.to_array(0.0)[0]
    }
}

/// Reduces each column of `rows` rows, and divides by `divisor`.
///
/// # Safety
/// The input must hold `rows` rows of `columns` values, and the output one.
#[inline(always)]
pub(crate) unsafe fn reduce_columns<V: Vector>(
    kind: ReduceKind,
    input: Rows,
    [rows, columns]: [usize; 2],
    divisor: f32,
    output: *mut f32,
) {
    // Some rows at a time from left to right: memory is read nearly in order, and sums form a tree of three levels.
    let height = if columns <= 2 * LINE { 32 } else { 8 };
    for first in (0..rows.max(1)).step_by(height) {
        let count = (rows - first).min(height);
        for column in (0..columns).step_by(V::LANES) {
            let (lanes, input) = (columns - column, input.skip(first, column));
            let (mut total, mut row) = (V::splat(identity(kind)), 0);
            // SAFETY: the caller's promise.
            unsafe {
                macro_rules! eights {
                    ($lanes:expr) => {
                        while row + 8 <= count {
                            let [a, b, c, d] = each!(|pair| {
                                let [a, b] = [input.at(row + 2 * pair, 0), input.at(row + 2 * pair + 1, 0)];
                                V::load_up_to(a, $lanes) + V::load_up_to(b, $lanes)
                            });
                            (total, row) = (total + (a + b + (c + d)), row + 8);
                        }
                    };
                }
                match kind {
                    ReduceKind::Sum | ReduceKind::Mean if lanes >= V::LANES => eights!(V::LANES),
                    ReduceKind::Sum | ReduceKind::Mean => eights!(lanes),
                    _ => {}
                }
                for row in row..count {
                    total = combine(kind, total, V::load_up_to(input.at(row, 0), lanes));
                }
                if first > 0 {
                    total = combine(kind, V::load_up_to(output.add(column), lanes), total);
                }
                if first + count == rows && divisor != 1.0 {
                    total = total / V::splat(divisor);
                }
                total.store_up_to(output.add(column), lanes);
            }
        }
    }
}

/// Normalises one row. The variance is taken around the mean, so a large mean cannot cancel it.
///
/// # Safety
/// Both rows must hold `length` values. They may be the same row.
#[inline(always)]
pub(crate) unsafe fn normalize<V: Vector>(
    kind: NormKind,
    epsilon: f32,
    input: *const f32,
    output: *mut f32,
    length: usize,
) {
    // SAFETY: the caller's promise.
    unsafe {
        let mean = match kind {
            NormKind::Layer => V::splat(fold!(0.0, V::add, input, length, |x| x).sum_lanes() / length as f32),
            NormKind::Rms => V::zero(),
        };
        let squares = fold!(0.0, V::add, input, length, |x| (x - mean) * (x - mean)).sum_lanes();
        let factor = V::splat(1.0 / (squares / length as f32 + epsilon).sqrt());
        store_row!(output, length, |index, lanes| (V::load_up_to(input.add(index), lanes) - mean) * factor);
    }
}

/// `softmax(input * scale + mask)` of one row.
pub(crate) struct SoftmaxRow {
    pub input: *const f32,
    /// May be the input.
    pub output: *mut f32,
    pub length: usize,
    pub scale: f32,
    pub mask: Option<*const f32>,
    pub zeroed: ZeroedRows,
    /// Set if the weights only serve a sum. Those below 1e-30 of the largest are then zero, so that none is subnormal.
    pub is_summed: bool,
}

/// # Safety
/// The input, the output and any mask must hold `length` values.
#[inline(always)]
pub(crate) unsafe fn softmax<V: Vector>(row: &SoftmaxRow) {
    let SoftmaxRow { input, output, length, scale, mask, zeroed, is_summed } = *row;
    // The weights are all lifted or lowered alike, which the division by their total undoes.
    let (lift, least) = if is_summed { (-26.0, -69.25) } else { (EXP_LIFT, -109.75) };
    macro_rules! exp {
        ($x:expr) => {
            lifted_exp(Arithmetic::max(Arithmetic::splat(least), $x), Arithmetic::splat(lift))
        };
    }
    let whole = length - length % V::LANES;
    // SAFETY: the caller's promise.
    unsafe {
        let (scores, factor) = (if scale != 1.0 || mask.is_some() { output } else { input }, V::splat(scale));
        if let Some(mask) = mask {
            store_row!(output, length, |index, lanes| {
                V::load_up_to(input.add(index), lanes).mul_add(factor, V::load_up_to(mask.add(index), lanes))
            });
        } else if scale != 1.0 {
            store_row!(output, length, |index, lanes| V::load_up_to(input.add(index), lanes) * factor);
        }
        // A NaN may be lost here; it returns in the sum. With no finite score, subtracting zero leaves a sum of zero.
        let peak = fold!(f32::NEG_INFINITY, V::max, scores, length, |x| x).max_lanes();
        let peak = V::splat(if peak == f32::NEG_INFINITY { 0.0 } else { peak });
        let (mut total, mut index) = (V::zero(), 0);
        while index + COUNT * V::LANES <= length {
            // The next row, as a rule: this pass has the memory to itself.
            (0..COUNT * V::LANES)
                .step_by(LINE)
                .for_each(|line| prefetch(input.wrapping_add(length + index + line).cast()));
            let Unrolled(weights) = exp!(Unrolled(each!(|own| V::load(scores.add(index + own * V::LANES)) - peak)));
            each!(|own| weights[own].store(output.add(index + own * V::LANES)));
            (total, index) = (total + (weights[0] + weights[1] + (weights[2] + weights[3])), index + COUNT * V::LANES);
        }
        for index in (index..whole).step_by(V::LANES) {
            let weight = exp!(V::load(scores.add(index)) - peak);
            weight.store(output.add(index));
            total = total + weight;
        }
        let mut tail = V::zero();
        if whole < length {
            tail = first_lanes(exp!(V::load_partial(scores.add(whole), length - whole) - peak), length - whole, 0.0);
        }
        let total = (total + tail).sum_lanes();
        if (total == 0.0 && zeroed != ZeroedRows::None) || (total.is_nan() && zeroed == ZeroedRows::All) {
            return output.write_bytes(0, length);
        }
        let factor = V::splat(1.0 / total);
        for index in (0..whole).step_by(V::LANES) {
            (V::load(output.add(index)) * factor).store(output.add(index));
        }
        if whole < length {
            (tail * factor).store_partial(output.add(whole), length - whole);
        }
    }
}

/// The sum of the squares of each row's values times the gains. A NaN or an infinity shows in it.
///
/// # Safety
/// There must be a row for each energy, with a value for each gain.
#[inline(always)]
pub(crate) unsafe fn energies<V: Vector>(rows: Rows, gains: &[f32], energies: &mut [f32]) {
    let (count, whole) = (energies.len(), gains.len() - gains.len() % V::LANES);
    // Several rows at a time, so that none waits for its own sum. The last may repeat one.
    for first in (0..count).step_by(COUNT) {
        let (indices, mut totals) = (each!(|index| (first + index).min(count - 1)), [V::zero(); COUNT]);
        let starts = each!(|index| rows.at(indices[index], 0));
        macro_rules! add {
            ($column:expr, $lanes:expr) => {
                // SAFETY: the caller's promise.
                unsafe {
                    let gains = V::load_up_to(gains.as_ptr().add($column), $lanes);
                    let values = each!(|index| V::load_up_to(starts[index].add($column), $lanes) * gains);
                    totals = each!(|index| values[index].mul_add(values[index], totals[index]));
                }
            };
        }
        for column in (0..whole).step_by(V::LANES) {
            add!(column, V::LANES);
        }
        if whole < gains.len() {
            add!(whole, gains.len() - whole);
        }
        each!(|index| energies[indices[index]] = totals[index].sum_lanes());
    }
}
