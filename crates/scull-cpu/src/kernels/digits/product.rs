//! Multiplies digits, and adds their places up to f32.

use std::marker::PhantomData;

use super::{PLACES, Unit, step_values};
use crate::kernels::lookahead::{Prefetcher, Span};
use crate::kernels::matrix_unit::Kept;
use crate::kernels::matrix_unit::pipeline::{Finisher, Pipeline, Place, Room};
use crate::kernels::product::Destination;
use crate::kernels::{Activation, Rows};
use crate::vector::{Vector, prefetch_soon};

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

/// # Safety
/// Everything that `job` describes must be valid, and the unit claimed.
pub(crate) unsafe fn multiply<V: Vector, U: Unit<V>>(job: &Product) {
    // Each case gets a loop of its own.
    macro_rules! run {
        ($has_residual:literal, $activation:expr) => {
            U::apart(
                #[inline(always)]
                move || {
                    run::<V, U, $has_residual>(
                        job,
                        #[inline(always)]
                        move |x| $activation.at(x),
                    )
                },
            )
        };
    }
    // SAFETY: the contract is the same.
    unsafe {
        match (job.to.residual, job.to.activation) {
            (None, Activation::Identity) => run!(false, Activation::Identity),
            (None, Activation::Relu) => run!(false, Activation::Relu),
            (None, Activation::Gate { slope, offset, low, high, shift }) => {
                run!(false, Activation::Gate { slope, offset, low, high, shift })
            }
            (None, activation) => run!(false, activation),
            (Some(_), Activation::Identity) => run!(true, Activation::Identity),
            (Some(_), Activation::Relu) => run!(true, Activation::Relu),
            (Some(_), activation) => run!(true, activation),
        }
    }
}

/// The four places of a tile of outputs make a square of the pipeline.
#[inline(always)]
unsafe fn run<V: Vector, U: Unit<V>, const RESIDUAL: bool>(job: &Product, function: impl Fn(V) -> V) {
    let (side, step, mut room) = (V::LANES, step_values(V::LANES), Room::EMPTY);
    let cursor = Cursor::<V, U, _, RESIDUAL> {
        job,
        lanes: 0,
        bias: V::zero(),
        factors: V::zero(),
        row_factor: job.row_factors,
        residual: Ahead::of(job.to.residual.unwrap_or(job.to.output)),
        output: Ahead::of(job.to.output),
        function,
        unit: PhantomData,
    };
    let mut pipeline = Pipeline::<U, _>::new(cursor, [job.steps, side], &mut room);
    let (pitch, [tiles, panels]) = (job.steps * step, [job.rows, job.columns].map(|count| count.div_ceil(side)));
    let [outer_count, inner_count] = if job.is_cold { [panels, tiles] } else { [tiles, panels] };
    let (is_cold, mut upcoming) = (job.is_cold, Prefetcher::new(job.upcoming, tiles * panels * job.steps));
    for outer in 0..outer_count {
        let next = Span { start: job.right.wrapping_add((outer + 1) * pitch).cast(), bytes: 4 * pitch };
        let next = if outer + 1 < outer_count { next } else { job.after };
        let mut weights = Prefetcher::new(if is_cold { next } else { Span::EMPTY }, tiles * job.steps);
        for inner in 0..inner_count {
            let [tile, panel] = if is_cold { [inner, outer] } else { [outer, inner] };
            let (mut left, mut right) = (job.left.wrapping_add(tile * pitch), job.right.wrapping_add(panel * pitch));
            // SAFETY: the caller's promise.
            unsafe {
                pipeline.begin();
                add_step::<V, U, true>(&mut pipeline, left, right, is_cold);
                for _ in 1..job.steps {
                    weights.advance();
                    upcoming.advance();
                    (left, right) = (left.add(step), right.add(step));
                    add_step::<V, U, false>(&mut pipeline, left, right, is_cold);
                }
            }
            weights.advance();
            upcoming.advance();
            let kept = Kept { rows: (1 << side.min(job.rows - tile * side)) - 1, target: tile * side };
            pipeline.end(Place { kept, column: panel * side, is_tall: true });
        }
    }
    // SAFETY: as above.
    unsafe { pipeline.drain() };
}

/// Six tiles pass through four registers, each loaded anew only after its last use. The side that does not stream should stay in the
/// first-level cache.
#[inline(always)]
unsafe fn add_step<V: Vector, U: Unit<V>, const FIRST: bool>(
    pipeline: &mut Pipeline<U, impl Finisher>,
    left: *const f32,
    right: *const f32,
    left_streams: bool,
) {
    let (left, side) = (Rows::new(left, V::LANES), V::LANES);
    macro_rules! work {
        ($($verb:ident $($number:literal)+;)+) => { $(work!(@$verb $($number)+);)+ };
        (@left $register:literal $digit:literal) => {
            pipeline.unit.load_left::<$register>(left.skip($digit * side, 0), left_streams)
        };
        (@right $register:literal $digit:literal) => {
            pipeline.unit.load_right::<$register>(right.add($digit * side * side), !left_streams)
        };
        (@renew $place:literal) => { if FIRST { pipeline.renew::<{ $place / 2 }, { $place % 2 }>() } };
        (@add $place:literal $left:literal $right:literal) => { pipeline.unit.add_digits::<$place, $left, $right>() };
        (@turn $index:literal) => { pipeline.turn($index) };
    }
    // SAFETY: both sides have a tile for each digit, the highest first.
    unsafe {
        work! {
            left 0 2; right 1 1; renew 3; add 3 0 1;
            right 0 0; renew 2; add 2 0 0; turn 0;
            left 1 0; renew 1; add 1 1 1;
            renew 0; add 0 1 0; turn 1;
            left 0 1; add 2 0 1;
            right 1 2; add 1 0 0; turn 2;
            add 3 0 1;
            add 2 1 1; turn 3;
        }
    }
}

/// The next row of the residual or the output, and the values from there to the one that is asked for meanwhile.
#[derive(Clone, Copy)]
struct Ahead {
    rows: Rows,
    lead: usize,
}

impl Ahead {
    #[inline(always)]
    fn of(rows: Rows) -> Self {
        Self { rows, lead: 0 }
    }

    #[inline(always)]
    fn move_to(&mut self, all: Rows, [own, upcoming]: [[usize; 2]; 2]) {
        self.rows.start = all.at(own[0], own[1]);
        self.lead = (upcoming[0] * all.pitch + upcoming[1]).wrapping_sub(own[0] * all.pitch + own[1]);
    }

    #[inline(always)]
    fn take_row(&mut self) -> *mut f32 {
        let row = self.rows.start;
        prefetch_soon(row.wrapping_add(self.lead).cast());
        self.rows = self.rows.skip(1, 0);
        row
    }
}

/// A place in the output.
struct Cursor<'a, V, U, F, const RESIDUAL: bool> {
    job: &'a Product,
    /// The columns from here to the last.
    lanes: usize,
    bias: V,
    factors: V,
    row_factor: *const f32,
    residual: Ahead,
    output: Ahead,
    function: F,
    unit: PhantomData<U>,
}

impl<V: Vector, U: Unit<V>, F: Fn(V) -> V, const RESIDUAL: bool> Finisher for Cursor<'_, V, U, F, RESIDUAL> {
    #[inline(always)]
    unsafe fn move_to(&mut self, row: usize, column: usize) {
        let (job, side) = (self.job, V::LANES);
        // Along a row, the outputs are asked for a panel early.
        let upcoming = match job.is_cold {
            true if row + side < job.rows => [row + side, column],
            true => [0, column + side],
            false if column + side < job.columns => [row, column + 2 * side],
            false => [row + side, side],
        };
        self.output.move_to(job.to.output, [[row, column], upcoming]);
        if RESIDUAL && let Some(residual) = job.to.residual {
            self.residual.move_to(residual, [[row, column], upcoming]);
        }
        // SAFETY: the caller's promise.
        unsafe {
            self.bias = if let Some(bias) = job.to.bias { V::load(bias.add(column)) } else { V::zero() };
            self.factors = V::load(job.column_factors.add(column));
            (self.lanes, self.row_factor) = (job.columns - column, job.row_factors.add(row));
        }
    }

    #[inline(always)]
    unsafe fn finish(&mut self, sums: *const f32) {
        let (side, output) = (V::LANES, self.output.take_row());
        let residual = if RESIDUAL { self.residual.take_row() } else { output };
        // SAFETY: the caller's promise.
        unsafe {
            let factor = *self.row_factor;
            self.row_factor = self.row_factor.add(1);
            // A row in doubt is left as it is: it may still hold its residual.
            if factor.is_nan() {
                return;
            }
            let [higher @ .., lowest]: [usize; PLACES] = [0, side, 2 * side * side, (2 * side + 1) * side];
            let mut sum = U::to_float(V::load(sums.add(lowest)));
            for place in higher.into_iter().rev() {
                sum = sum.mul_add(V::splat(1.0 / 256.0), U::to_float(V::load(sums.add(place))));
            }
            let mut value = (sum * self.factors).mul_add(V::splat(factor), self.bias);
            if RESIDUAL {
                value = value + V::load_up_to(residual, self.lanes);
            }
            (self.function)(value).store_up_to(output, self.lanes);
        }
    }
}
