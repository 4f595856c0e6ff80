//! Multiplies digits, and adds their places up to f32.

use super::{PLACES, Unit, step_values};
use crate::kernels::lookahead::{Prefetcher, Span};
use crate::kernels::product::Destination;
use crate::vector::{MAX_LANES, Vector, prefetch_soon};

/// Split rows against some panels.
pub(crate) struct Product {
    /// In whole tiles.
    pub left: *const f32,
    pub right: *const f32,
    pub rows: usize,
    pub columns: usize,
    pub steps: usize,
    pub row_factors: *const f32,
    /// In whole vectors, as the bias is.
    pub column_factors: *const f32,
    pub to: Destination,
    /// Whether the weights come from afar. All rows then meet one panel while the next is fetched.
    pub is_cold: bool,
    /// What is fetched in place of the panel after the last.
    pub after: Span,
    /// Prefetched evenly over the work.
    pub upcoming: Span,
}

/// Takes `ROWS` rows from the stored sums to the output, from its row `first` on.
#[inline(always)]
unsafe fn finish<V: Vector, U: Unit<V>, const ROWS: usize>(
    job: &Product,
    sums: *const f32,
    [first, column]: [usize; 2],
    lanes: usize,
) {
    let (Destination { bias, residual, activation, output, .. }, side) = (&job.to, V::LANES);
    let mut values = [[V::zero()]; ROWS];
    // SAFETY: these rows lie inside the product.
    unsafe {
        let bias = if let Some(bias) = bias { V::load(bias.add(column)) } else { V::zero() };
        let factors = V::load(job.column_factors.add(column));
        for (row, [value]) in values.iter_mut().enumerate() {
            let mut sum = U::to_float(V::load(sums.add(((PLACES - 1) * side + row) * side)));
            for place in (0..PLACES - 1).rev() {
                sum = sum.mul_add(V::splat(1.0 / 256.0), U::to_float(V::load(sums.add((place * side + row) * side))));
            }
            *value = (sum * factors).mul_add(V::splat(*job.row_factors.add(first + row)), bias);
        }
        if let Some(residual) = residual {
            for (row, [value]) in values.iter_mut().enumerate() {
                *value = *value + V::load_up_to(residual.at(first + row, column), lanes);
            }
        }
        activation.apply(&mut values);
        for (row, [value]) in values.iter().enumerate() {
            value.store_up_to(output.at(first + row, column), lanes);
        }
    }
}

/// A tile of outputs whose sums are stored, and how many of its rows are finished.
#[derive(Default)]
struct Pending {
    row: usize,
    rows: usize,
    column: usize,
    done: usize,
}

impl Pending {
    /// Finishes so many rows, or a few more.
    #[inline(always)]
    unsafe fn finish<V: Vector, U: Unit<V>>(&mut self, job: &Product, sums: *const f32, rows: usize) {
        let (end, lanes) = (self.rows.min(self.done + rows), job.columns - self.column);
        while self.done < end {
            let (sums, place) = (sums.wrapping_add(self.done * V::LANES), [self.row + self.done, self.column]);
            // SAFETY: see `multiply`.
            self.done += unsafe {
                match (self.done + 4 <= self.rows, lanes >= V::LANES) {
                    (true, true) => (finish::<V, U, 4>(job, sums, place, V::LANES), 4).1,
                    (true, false) => (finish::<V, U, 4>(job, sums, place, lanes), 4).1,
                    (false, _) => (finish::<V, U, 1>(job, sums, place, lanes), 1).1,
                }
            };
        }
    }
}

/// While the unit sums one tile of outputs, the vector units finish the one before.
///
/// # Safety
/// Everything that `job` describes must be valid, and the unit claimed.
#[inline(always)]
pub(crate) unsafe fn multiply<V: Vector, U: Unit<V>>(job: &Product) {
    #[repr(align(64))]
    struct Stored(std::mem::MaybeUninit<[f32; PLACES * MAX_LANES * MAX_LANES]>);
    let (side, step, mut stored) = (V::LANES, step_values(V::LANES), Stored(std::mem::MaybeUninit::uninit()));
    let (sums, mut unit, mut earlier) = (stored.0.as_mut_ptr().cast::<f32>(), U::default(), Pending::default());
    let (pitch, [tiles, panels]) = (job.steps * step, [job.rows, job.columns].map(|count| count.div_ceil(side)));
    let [outer_count, inner_count] = if job.is_cold { [panels, tiles] } else { [tiles, panels] };
    let (share, mut upcoming) = (side.div_ceil(job.steps), Prefetcher::new(job.upcoming, tiles * panels * job.steps));
    // Along a row, the outputs are asked for a panel early.
    let lead = if job.is_cold { 0 } else { side };
    for outer in 0..outer_count {
        let next = Span { start: job.right.wrapping_add((outer + 1) * pitch).cast(), bytes: 4 * pitch };
        let next = if outer + 1 < outer_count { next } else { job.after };
        let mut weights = Prefetcher::new(if job.is_cold { next } else { Span::EMPTY }, tiles * job.steps);
        for inner in 0..inner_count {
            let [tile, panel] = if job.is_cold { [inner, outer] } else { [outer, inner] };
            let (row, rows, column) = (tile * side, side.min(job.rows - tile * side), panel * side);
            unit.zero();
            // SAFETY: the caller's promise.
            unsafe {
                for index in 0..job.steps {
                    let [left, right] = [job.left.add(tile * pitch), job.right.add(panel * pitch)];
                    match job.is_cold {
                        true => unit.add::<true>(left.add(index * step), right.add(index * step)),
                        false => unit.add::<false>(left.add(index * step), right.add(index * step)),
                    }
                    weights.advance();
                    upcoming.advance();
                    for row in row + index * share..row + rows.min((index + 1) * share) {
                        job.to.residual.inspect(|residual| prefetch_soon(residual.at(row, column + lead).cast()));
                        prefetch_soon(job.to.output.at(row, column + lead).cast());
                    }
                    earlier.finish::<V, U>(job, sums, share);
                }
                unit.store(sums);
            }
            earlier = Pending { row, rows, column, done: 0 };
        }
    }
    // SAFETY: as above.
    unsafe { earlier.finish::<V, U>(job, sums, side) };
}
