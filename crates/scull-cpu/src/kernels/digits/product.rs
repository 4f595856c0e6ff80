//! Multiplies digits, and adds their places up to f32.

use super::{PLACES, Unit, step_values};
use crate::kernels::activation::for_each_kind;
use crate::kernels::lookahead::{Prefetcher, Span};
use crate::kernels::product::Destination;
use crate::kernels::{Activation, Rows};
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

/// A tile of outputs whose sums are stored. Each place is a row and a column.
#[derive(Default)]
pub(crate) struct Pending {
    place: [usize; 2],
    rows: usize,
    /// The outputs that are asked for meanwhile.
    upcoming: [usize; 2],
}

/// [`finish`], compiled apart from the loop that calls it, which then keeps its values in registers.
pub(crate) type Finish = unsafe fn(&Product, *const f32, &Pending, usize, usize);

/// Takes the tile's rows `first..end` from the stored sums to the output.
///
/// # Safety
/// They must lie inside the product.
#[inline(always)]
pub(crate) unsafe fn finish<V: Vector, U: Unit<V>>(
    job: &Product,
    sums: *const f32,
    tile: &Pending,
    first: usize,
    end: usize,
) {
    let (Destination { bias, residual, activation, output, .. }, side) = (job.to, V::LANES);
    let (&Pending { place: [top, column], upcoming, .. }, row_factors) = (tile, job.row_factors);
    let places = |rows: Rows| [rows.skip(top, column), rows.skip(upcoming[0], upcoming[1])];
    let (output, lanes) = (places(output), job.columns - column);
    // SAFETY: the caller's promise.
    unsafe {
        let bias = if let Some(bias) = bias { V::load(bias.add(column)) } else { V::zero() };
        let factors = V::load(job.column_factors.add(column));
        // Each case gets a loop of its own.
        macro_rules! rows {
            ($residual:expr, $lanes:expr) => {
                for_each_kind!(activation, |activation| {
                    let residual: Option<[Rows; 2]> = $residual;
                    // A row in doubt is left as it is: it may still hold its residual.
                    for row in (first..end).filter(|row| !(*row_factors.add(top + row)).is_nan()) {
                        let mut sum = U::to_float(V::load(sums.add(((PLACES - 1) * side + row) * side)));
                        for place in (0..PLACES - 1).rev() {
                            let higher = U::to_float(V::load(sums.add((place * side + row) * side)));
                            sum = sum.mul_add(V::splat(1.0 / 256.0), higher);
                        }
                        let mut value = [[(sum * factors).mul_add(V::splat(*row_factors.add(top + row)), bias)]];
                        if let Some([residual, upcoming]) = residual {
                            prefetch_soon(upcoming.at(row, 0).cast());
                            value[0][0] = value[0][0] + V::load_up_to(residual.at(row, 0), $lanes);
                        }
                        activation.apply(&mut value);
                        prefetch_soon(output[1].at(row, 0).cast());
                        value[0][0].store_up_to(output[0].at(row, 0), $lanes);
                    }
                })
            };
        }
        match residual {
            _ if lanes < side => rows!(residual.map(places), lanes),
            Some(residual) => rows!(Some(places(residual)), side),
            None => rows!(None, side),
        }
    }
}

/// While the unit sums one tile of outputs, the vector units finish the one before.
///
/// # Safety
/// Everything that `job` describes must be valid, and the unit claimed.
#[inline(always)]
pub(crate) unsafe fn multiply<V: Vector, U: Unit<V>>(job: &Product, finish: Finish) {
    #[repr(align(64))]
    struct Stored(std::mem::MaybeUninit<[f32; PLACES * MAX_LANES * MAX_LANES]>);
    let (side, step, mut stored) = (V::LANES, step_values(V::LANES), Stored(std::mem::MaybeUninit::uninit()));
    let (sums, mut unit, mut earlier) = (stored.0.as_mut_ptr().cast::<f32>(), U::default(), Pending::default());
    let (pitch, [tiles, panels]) = (job.steps * step, [job.rows, job.columns].map(|count| count.div_ceil(side)));
    let [outer_count, inner_count] = if job.is_cold { [panels, tiles] } else { [tiles, panels] };
    let (is_cold, mut upcoming) = (job.is_cold, Prefetcher::new(job.upcoming, tiles * panels * job.steps));
    // A tile is finished in two turns, or in one if it has one step.
    let (turn, share) = (job.steps.div_ceil(2), side / job.steps.min(2));
    // Along a row, the outputs are asked for a panel early.
    let lead = if job.is_cold { 0 } else { side };
    for outer in 0..outer_count {
        let next = Span { start: job.right.wrapping_add((outer + 1) * pitch).cast(), bytes: 4 * pitch };
        let next = if outer + 1 < outer_count { next } else { job.after };
        let mut weights = Prefetcher::new(if job.is_cold { next } else { Span::EMPTY }, tiles * job.steps);
        for inner in 0..inner_count {
            let [tile, panel] = if job.is_cold { [inner, outer] } else { [outer, inner] };
            let (row, rows, column) = (tile * side, side.min(job.rows - tile * side), panel * side);
            let (mut left, mut right) = (job.left.wrapping_add(tile * pitch), job.right.wrapping_add(panel * pitch));
            earlier.upcoming = [row, column + lead];
            unit.zero();
            // SAFETY: the caller's promise.
            unsafe {
                for (steps, first) in [(turn, 0), (job.steps - turn, share)] {
                    for _ in 0..steps {
                        match is_cold {
                            true => unit.add::<true>(left, right),
                            false => unit.add::<false>(left, right),
                        }
                        (left, right) = (left.add(step), right.add(step));
                        weights.advance();
                        upcoming.advance();
                    }
                    if first < earlier.rows {
                        finish(job, sums, &earlier, first, earlier.rows.min(first + share));
                    }
                }
                unit.store(sums);
            }
            (earlier.place, earlier.rows) = ([row, column], rows);
        }
    }
    // SAFETY: as above.
    unsafe { finish(job, sums, &earlier, 0, earlier.rows) };
}
