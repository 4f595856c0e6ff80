//! Takes stored sums to the output. Products of few steps spend most of their instructions here, so each case has its own loop.

use super::{Pairs, Product, Side};
use crate::kernels::activation::for_each_kind;
use crate::kernels::tile::LINE;
use crate::kernels::{Activation, Rows};
use crate::vector::{Vector, math, prefetch};

/// [`finish`], compiled apart from the loop that calls it, which then keeps its values in registers.
pub(crate) type Finish = unsafe fn(&Product, *mut f32, usize, usize, usize);

/// An activation that takes too many instructions to be compiled into every kernel. Here it saves two passes over the sums.
#[derive(Clone, Copy)]
pub(crate) enum Curve {
    Gelu,
    GeluTanh,
    Swish,
}

impl Curve {
    #[inline(always)]
    fn at<V: Vector>(self, x: V) -> V {
        match self {
            Self::Gelu => math::gelu(x),
            Self::GeluTanh => math::gelu_tanh(x),
            Self::Swish => math::swish(x),
        }
    }
}

impl Side {
    /// Also asks for the next strip, unless each is in one piece. A wide image's rows fall in few sets of the first-level
    /// cache, and would push each other out of it.
    #[inline(always)]
    fn row(self, row: usize) -> *mut f32 {
        let lines = if self.is_narrow { usize::from(self.strip_pitch <= LINE) } else { 2 };
        (lines..2 * lines).for_each(|line| prefetch(self.rows.at(row, line * LINE + LINE - 1).cast()));
        self.rows.at(row, 0)
    }
}

#[inline(always)]
unsafe fn load_pair<V: Vector>(from: *const f32, columns: usize) -> [V; 2] {
    // SAFETY: the caller has that many values.
    unsafe {
        let second = if columns > V::LANES { V::load_up_to(from.add(V::LANES), columns - V::LANES) } else { V::zero() };
        [V::load_up_to(from, columns), second]
    }
}

/// Finishes `count` rows of a strip's sums, for the output from `target` and `column` on.
///
/// # Safety
/// Those must lie inside the product.
#[inline(always)]
pub(crate) unsafe fn finish<V: Vector, U: Pairs<V>>(
    job: &Product,
    sums: *mut f32,
    count: usize,
    target: usize,
    column: usize,
) {
    let (sums, width, columns) = (Rows::new(sums, 2 * V::LANES), 2 * V::LANES, job.columns - column);
    let mut bias = [V::zero(); 2];
    // SAFETY: the caller's promise.
    unsafe {
        match job.initial {
            Some(Rows { start, pitch: 0 }) => bias = load_pair(start.add(column), columns),
            Some(initial) => {
                for row in 0..count {
                    for (half, earlier) in load_pair::<V>(initial.at(target + row, column), columns).iter().enumerate()
                    {
                        let sum = sums.at(row, half * V::LANES);
                        (V::load(sum) + *earlier).store(sum);
                    }
                }
            }
            None => {}
        }
        // Macros, since a closure that is not inlined would hide from each loop which case it is for.
        macro_rules! side {
            ($side:expr, $is_narrow:literal) => {
                Side { is_narrow: $is_narrow, ..$side.skip(target, column / width) }
            };
        }
        macro_rules! rows {
            ($residual:expr, $functions:expr) => {{
                let (terms, narrow, wide) = ((bias, $residual), side!(job.output, true), side!(job.output, false));
                match (job.output.is_narrow, columns) {
                    (true, _) => rows::<V, U>(sums, [count, width], terms, $functions, narrow),
                    (false, _) if columns >= width => rows::<V, U>(sums, [count, width], terms, $functions, wide),
                    (false, _) if columns > V::LANES => rows::<V, U>(sums, [count, columns], terms, $functions, wide),
                    (false, _) => rows::<V, U>(sums, [count, columns], terms, $functions, wide),
                }
            }};
        }
        macro_rules! activated {
            ($residual:expr) => {
                for_each_kind!(job.activation, |activation| { rows!($residual, (activation, None)) })
            };
        }
        match (job.residual, job.curve) {
            (None, None) => activated!(None),
            (Some(residual), _) if residual.is_narrow => activated!(Some(side!(residual, true))),
            (Some(residual), _) => activated!(Some(side!(residual, false))),
            (None, Some(Curve::Gelu)) => rows!(None, (Activation::Identity, Some(Curve::Gelu))),
            (None, Some(Curve::GeluTanh)) => rows!(None, (Activation::Identity, Some(Curve::GeluTanh))),
            (None, Some(Curve::Swish)) => rows!(None, (Activation::Identity, Some(Curve::Swish))),
        }
    }
}

#[inline(always)]
unsafe fn rows<V: Vector, U: Pairs<V>>(
    sums: Rows,
    [count, columns]: [usize; 2],
    (bias, residual): ([V; 2], Option<Side>),
    (activation, curve): (Activation, Option<Curve>),
    output: Side,
) {
    for row in 0..count {
        // SAFETY: see `finish`.
        unsafe {
            let mut values = [[V::load(sums.at(row, 0)) + bias[0], V::load(sums.at(row, V::LANES)) + bias[1]]];
            if let Some(residual) = residual {
                let from = residual.row(row);
                let terms = if residual.is_narrow { U::widen(V::load(from)) } else { load_pair(from, columns) };
                values = [[values[0][0] + terms[0], values[0][1] + terms[1]]];
            }
            activation.apply(&mut values);
            if let Some(curve) = curve {
                values = [[curve.at(values[0][0]), curve.at(values[0][1])]];
            }
            let ([[first, second]], to) = (values, output.row(row));
            if output.is_narrow {
                U::round(first, second).store(to);
            } else if columns > V::LANES {
                first.store(to);
                second.store_up_to(to.add(V::LANES), columns - V::LANES);
            } else {
                first.store_up_to(to, columns);
            }
        }
    }
}
