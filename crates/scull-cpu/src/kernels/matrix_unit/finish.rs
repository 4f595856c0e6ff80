//! Takes stored sums to the output. Products of few steps spend most of their instructions here, so each usual case has its own loop.

use std::marker::PhantomData;

use super::pipeline::Finisher;
use super::{Pairs, Product, Side};
use crate::kernels::tile::LINE;
use crate::kernels::{Activation, Rows};
use crate::vector::{Vector, math, prefetch};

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
    /// Steps over a row, and says if it is narrow. Also asks for the next strip, unless each is in one piece. A wide image's
    /// rows fall in few sets of the first-level cache, and would push each other out of it.
    #[inline(always)]
    fn take_row<const KIND: u8>(&mut self) -> (*mut f32, bool) {
        let is_narrow = if KIND == ANY { self.is_narrow } else { KIND == NARROW };
        let (lines, row) = (if is_narrow { usize::from(self.strip_pitch <= LINE) } else { 2 }, self.rows.start);
        (lines..2 * lines).for_each(|line| prefetch(row.wrapping_add(line * LINE + LINE - 1).cast()));
        self.rows = self.rows.skip(1, 0);
        (row, is_narrow)
    }
}

#[inline(always)]
unsafe fn load_pair<V: Vector>(from: *const f32, columns: usize) -> [V; 2] {
    // SAFETY: the caller has that many values.
    unsafe {
        if columns >= 2 * V::LANES {
            return [V::load(from), V::load(from.add(V::LANES))];
        }
        let second = if columns > V::LANES { V::load_up_to(from.add(V::LANES), columns - V::LANES) } else { V::zero() };
        [V::load_up_to(from, columns), second]
    }
}

/// A loop over sums, which is compiled for each case of what follows them.
pub(super) trait Walk {
    /// # Safety
    /// As for [`visit`].
    unsafe fn walk(self, finisher: impl Finisher);
}

/// # Safety
/// Everything that `job` describes must be valid.
#[inline(always)]
pub(super) unsafe fn visit<V: Vector, U: Pairs<V>>(job: &Product, walk: impl Walk) {
    macro_rules! walk {
        ($residual:ident, $output:ident, |$x:ident| $function:expr) => {
            walk.walk(Cursor::<V, U, _, $residual, $output>::new(
                job,
                #[inline(always)]
                move |$x: V| $function,
            ))
        };
        ($residual:ident, |$x:ident| $function:expr) => {
            match job.output.is_narrow {
                true => walk!($residual, NARROW, |$x| $function),
                false => walk!($residual, WIDE, |$x| $function),
            }
        };
    }
    let residual = job.residual.map_or(NONE, |own| if own.is_narrow { NARROW } else { WIDE });
    let (activation, curve) = (job.activation, job.curve);
    // SAFETY: the caller's promise.
    unsafe {
        match (if job.earlier.is_some() { ANY } else { residual }, activation, curve) {
            (NONE, _, Some(Curve::Gelu)) => walk!(NONE, |x| math::gelu(x)),
            (NONE, _, Some(Curve::GeluTanh)) => walk!(NONE, |x| math::gelu_tanh(x)),
            (NONE, _, Some(Curve::Swish)) => walk!(NONE, |x| math::swish(x)),
            (NONE, Activation::Identity, _) => walk!(NONE, |x| x),
            (NONE, Activation::Relu, _) => walk!(NONE, |x| Activation::Relu.at(x)),
            (NONE, Activation::Clamp { low, high }, _) => walk!(NONE, |x| Activation::Clamp { low, high }.at(x)),
            (NONE, Activation::Gate { slope, offset, low, high, shift }, _) => {
                walk!(NONE, |x| Activation::Gate { slope, offset, low, high, shift }.at(x))
            }
            (NARROW, Activation::Identity, _) => walk!(NARROW, |x| x),
            (NARROW, Activation::Relu, _) => walk!(NARROW, |x| Activation::Relu.at(x)),
            (WIDE, Activation::Identity, _) => walk!(WIDE, |x| x),
            (WIDE, Activation::Relu, _) => walk!(WIDE, |x| Activation::Relu.at(x)),
            _ => walk!(ANY, ANY, |x| if let Some(curve) = curve { curve.at(x) } else { activation.at(x) }),
        }
    }
}

/// What a loop knows of a [`Side`]. One that takes any residual also takes earlier sums.
const NONE: u8 = 0;
const NARROW: u8 = 1;
const WIDE: u8 = 2;
const ANY: u8 = 3;

/// A place in the output. Its sides start at the next row.
struct Cursor<'a, V, U, F, const RESIDUAL: u8, const OUTPUT: u8> {
    job: &'a Product<'a>,
    /// Those from here to the last.
    columns: usize,
    bias: [V; 2],
    earlier: Option<Rows>,
    residual: Side,
    output: Side,
    function: F,
    unit: PhantomData<U>,
}

impl<'a, V: Vector, U, F, const RESIDUAL: u8, const OUTPUT: u8> Cursor<'a, V, U, F, RESIDUAL, OUTPUT> {
    #[inline(always)]
    fn new(job: &'a Product, function: F) -> Self {
        let (bias, output) = ([V::zero(); 2], job.output);
        let residual = job.residual.unwrap_or(output);
        Self { job, columns: 0, bias, earlier: None, residual, output, function, unit: PhantomData }
    }
}

impl<V: Vector, U: Pairs<V>, F: Fn(V) -> V, const RESIDUAL: u8, const OUTPUT: u8> Finisher
    for Cursor<'_, V, U, F, RESIDUAL, OUTPUT>
{
    #[inline(always)]
    unsafe fn move_to(&mut self, row: usize, column: usize) {
        let (job, strip) = (self.job, column / (2 * V::LANES));
        (self.columns, self.output.rows.start) = (job.columns - column, job.output.skip(row, strip).rows.start);
        self.bias = if let Some(bias) = job.bias {
            // SAFETY: the caller's promise.
            unsafe { load_pair(bias.add(column), self.columns) }
        } else {
            [V::zero(); 2]
        };
        if RESIDUAL != NONE
            && let Some(residual) = job.residual
        {
            self.residual.rows.start = residual.skip(row, strip).rows.start;
        }
        if RESIDUAL == ANY {
            self.earlier = job.earlier.map(|earlier| earlier.skip(row, column));
        }
    }

    #[inline(always)]
    unsafe fn finish(&mut self, sums: *const f32) {
        let columns = self.columns;
        // SAFETY: the caller's promise.
        unsafe {
            let (mut first, mut second) = (V::load(sums) + self.bias[0], V::load(sums.add(V::LANES)) + self.bias[1]);
            if RESIDUAL == ANY
                && let Some(earlier) = &mut self.earlier
            {
                let terms = load_pair::<V>(earlier.start, columns);
                (first, second, *earlier) = (first + terms[0], second + terms[1], earlier.skip(1, 0));
            }
            if RESIDUAL != NONE && (RESIDUAL != ANY || self.job.residual.is_some()) {
                let (from, is_narrow) = self.residual.take_row::<RESIDUAL>();
                let terms = if is_narrow { U::widen(V::load(from)) } else { load_pair(from, columns) };
                (first, second) = (first + terms[0], second + terms[1]);
            }
            let (first, second) = ((self.function)(first), (self.function)(second));
            let (to, is_narrow) = self.output.take_row::<OUTPUT>();
            if is_narrow {
                U::round(first, second).store(to);
            } else if columns >= 2 * V::LANES {
                first.store(to);
                second.store(to.add(V::LANES));
            } else if columns > V::LANES {
                first.store(to);
                second.store_up_to(to.add(V::LANES), columns - V::LANES);
            } else {
                first.store_up_to(to, columns);
            }
        }
    }
}
