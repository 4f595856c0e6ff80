//! One elementwise function over a block of rows: the instructions of an epilogue's vector program.

use scull_ir::{Binary, DType, Float8, Rounding, Unary};

use super::Rows;
use crate::vector::Vector;
use crate::vector::math::{self, clamp};
use crate::vector::number::{Number, specialise};
use crate::vector::unrolled::{COUNT, Unrolled, each};

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Function {
    Unary(Unary),
    Binary(Binary),
    /// `a * b + c`, rounded twice.
    MulAdd,
    /// `if a != 0 { b } else { c }`.
    Select,
    Copy,
    /// Its bounds are whole numbers under 2^22 in size.
    Round(Rounding),
}

#[derive(Clone, Copy)]
pub(crate) struct Source {
    pub rows: Rows,
    /// 1, or 0 if each row is a single value, repeated to fill a vector.
    pub step: usize,
}

impl Source {
    #[inline(always)]
    fn at(&self, row: usize, column: usize) -> *const f32 {
        self.rows.at(row, column * self.step)
    }
}

pub(crate) struct Block {
    /// Arguments that the function lacks repeat another.
    pub arguments: [Source; 3],
    pub output: Rows,
    pub rows: usize,
    pub columns: usize,
}

/// Goes through whole vectors: down a column of them or along a row.
struct Cursor {
    next: *mut f32,
    step: usize,
}

impl Cursor {
    #[inline(always)]
    fn new(source: Source, lanes: usize, goes_down: bool, line: usize) -> Self {
        let (down, along) = (source.rows.pitch, source.step * lanes);
        let [across, step] = if goes_down { [along, down] } else { [down, along] };
        Self { next: source.rows.start.wrapping_add(line * across), step }
    }

    #[inline(always)]
    fn take(&mut self) -> *mut f32 {
        let following = self.next.wrapping_add(self.step);
        std::mem::replace(&mut self.next, following)
    }
}

/// Stores `$result` for every vector of a block. A macro, since a closure would not inherit the instruction set.
///
/// With `unrolled`, it is a long chain of one argument, which several vectors go through together.
macro_rules! map {
    ($block:expr, unrolled |$name:ident| $result:expr) => {
        map!($block, |$name| $result, $name: $result)
    };
    ($block:expr, |$($name:ident),+| $result:expr $(, $only:ident: $chain:expr)?) => {{
        let Block { arguments: [$($name,)+ ..], output, rows, columns } = *$block;
        let (vectors, rest) = (columns / V::LANES, columns % V::LANES);
        // The inner loop takes the longer way.
        let goes_down = rows > vectors;
        // SAFETY: the block is valid, by `elementwise`'s contract.
        unsafe {
            for line in 0..rows.min(vectors) {
                $(let mut $name = Cursor::new($name, V::LANES, goes_down, line);)+
                let (mut to, count) = (Cursor::new(Source { rows: output, step: 1 }, V::LANES, goes_down, line), rows.max(vectors));
                $(
                    for _ in 0..count / COUNT {
                        let $only = Unrolled(each!(|_index| V::load($only.take())));
                        let Unrolled(results) = $chain;
                        each!(|index| results[index].store(to.take()));
                    }
                    let count = count % COUNT;
                )?
                for _ in 0..count {
                    $(let $name = V::load($name.take());)+
                    V::store($result, to.take());
                }
            }
            for row in 0..if rest > 0 { rows } else { 0 } {
                $(let $name = V::load_partial($name.at(row, columns - rest), rest);)+
                V::store_partial($result, output.at(row, columns - rest), rest);
            }
        }
    }};
}

/// # Safety
/// The block's arguments and output must be valid. The output may be an argument, but not overlap one otherwise.
#[inline(always)]
pub(crate) unsafe fn elementwise<V: Vector>(function: Function, block: &Block) {
    let (zero, one) = (V::zero(), V::splat(1.0));
    match function {
        // SAFETY: the caller's promise.
        Function::Unary(function) => unsafe { unary::<V>(function, block) },
        Function::MulAdd => map!(block, |a, b, c| a * b + c),
        Function::Select => map!(block, |a, b, c| V::select(a.equal(zero), c, b)),
        Function::Copy => map!(block, |a| a),
        // SAFETY: as above.
        Function::Round(rounding) => unsafe { round::<V>(rounding, block) },
        Function::Binary(function) => match function {
            Binary::Add => map!(block, |a, b| a + b),
            Binary::Sub => map!(block, |a, b| a - b),
            Binary::Mul => map!(block, |a, b| a * b),
            Binary::BitAnd => unreachable!("inference admits no BitAnd of floats"),
            Binary::Div => map!(block, |a, b| a / b),
            Binary::Min => map!(block, |a, b| V::select(a.equal(a), a.min(b), a)),
            Binary::Max => map!(block, |a, b| V::select(a.equal(a), a.max(b), a)),
            Binary::Equal => map!(block, |a, b| V::select(a.equal(b), one, zero)),
            Binary::Less => map!(block, |a, b| V::select(a.less(b), one, zero)),
            Binary::LessOrEqual => map!(block, |a, b| V::select(a.less(b), one, V::select(a.equal(b), one, zero))),
            Binary::And => map!(block, |a, b| V::select(a.equal(zero), zero, V::select(b.equal(zero), zero, one))),
            Binary::Or => map!(block, |a, b| V::select(a.equal(zero), V::select(b.equal(zero), zero, one), one)),
            // SAFETY: the caller's promise.
            Binary::Rem => unsafe { one_by_one(block, |a, b| a % b) },
            // SAFETY: as above.
            Binary::Pow => unsafe { one_by_one(block, f32::powf) },
        },
    }
}

#[inline(always)]
unsafe fn unary<V: Vector>(function: Unary, block: &Block) {
    let (zero, one) = (V::zero(), V::splat(1.0));
    match function {
        Unary::Neg => map!(block, |x| x * V::splat(-1.0)),
        Unary::Abs => map!(block, |x| x.abs()),
        Unary::Sqrt => map!(block, |x| x.sqrt()),
        Unary::Reciprocal => map!(block, |x| one / x),
        Unary::Exp => map!(block, unrolled | x | math::exp(x)),
        Unary::Tanh => map!(block, unrolled | x | math::tanh(x)),
        Unary::Erf => map!(block, unrolled | x | math::erf(x)),
        Unary::Sigmoid => map!(block, unrolled | x | math::sigmoid(x)),
        Unary::Relu => map!(block, |x| zero.max(x)),
        Unary::LeakyRelu { slope } => map!(block, |x| V::select(x.less(zero), x * V::splat(slope), x)),
        Unary::Clip { low, high } => map!(block, |x| clamp(x, low, high)),
        Unary::HardSigmoid { slope, offset } => {
            map!(block, |x| clamp(x.mul_add(V::splat(slope), V::splat(offset)), 0.0, 1.0))
        }
        Unary::HardSwish => map!(block, |x| x * clamp(x.mul_add(V::splat(1.0 / 6.0), V::splat(0.5)), 0.0, 1.0)),
        Unary::Swish => map!(block, unrolled | x | math::swish(x)),
        Unary::Gelu => map!(block, unrolled | x | math::gelu(x)),
        Unary::GeluTanh => map!(block, unrolled | x | math::gelu_tanh(x)),
        Unary::Round => map!(block, |x| math::round(x)),
        Unary::Floor => map!(block, |x| math::floor(x)),
        Unary::Ceil => map!(block, |x| math::floor(x * V::splat(-1.0)) * V::splat(-1.0)),
        Unary::RoundToF16 => map!(block, |x| math::by_lanes(x, math::round_to_f16)),
        Unary::RoundToF8(Float8::E4M3) => map!(block, |x| math::by_lanes(x, |x| Float8::E4M3.round(x))),
        Unary::RoundToF8(Float8::E5M2) => map!(block, |x| math::by_lanes(x, |x| Float8::E5M2.round(x))),
        Unary::RoundToBf16 => map!(block, |x| math::by_lanes(x, math::round_to_bf16)),
        Unary::IsNan => map!(block, |x| V::select(x.equal(x), zero, one)),
        Unary::Not => map!(block, |x| V::select(x.equal(zero), one, zero)),
        Unary::Sign => {
            map!(block, |x| V::select(zero.less(x), one, V::select(x.less(zero), V::splat(-1.0), x.abs())))
        }
        Unary::Log => map!(block, |x| math::by_lanes(x, math::log)),
        Unary::Sin => map!(block, |x| periodic(x, math::sine::<false>, f32::sin)),
        Unary::Cos => map!(block, |x| periodic(x, math::sine::<true>, f32::cos)),
        Unary::Atan => map!(block, |x| math::atan(x)),
        Unary::Softplus => map!(block, |x| math::softplus(x)),
    }
}

/// `far` takes the values that `near` cannot, so that none depends on its neighbours.
#[inline(always)]
fn periodic<V: Vector>(x: V, near: fn(f32) -> f32, far: fn(f32) -> f32) -> V {
    let (result, is_near) = (math::by_lanes(x, near), x.abs().less(V::splat(math::SINE_REACH)));
    let has_far = V::select(is_near, V::zero(), V::splat(1.0)).max_lanes() > 0.0;
    if has_far { V::select(is_near, result, math::by_lanes(x, far)) } else { result }
}

/// For functions too rare to have a vector form.
unsafe fn one_by_one(block: &Block, function: fn(f32, f32) -> f32) {
    let [a, b, _] = &block.arguments;
    for row in 0..block.rows {
        for column in 0..block.columns {
            // SAFETY: the block is valid, by `elementwise`'s contract.
            unsafe { *block.output.at(row, column) = function(*a.at(row, column), *b.at(row, column)) };
        }
    }
}

/// Converts to f32, in loops for the compiler to vectorise.
///
/// # Safety
/// `from` must hold as many values of this type as `to` does.
#[inline(always)]
pub(crate) unsafe fn convert(dtype: DType, from: *const u8, to: &mut [f32]) {
    specialise!(dtype, [DType::U8, DType::I8, DType::Bool, DType::I32, DType::I64], {
        for (index, to) in to.iter_mut().enumerate() {
            // SAFETY: the caller's promise.
            *to = unsafe { Number::read(dtype, from, index) }.to_f32();
        }
    });
}

#[inline(always)]
unsafe fn round<V: Vector>(Rounding { step, low, high }: Rounding, block: &Block) {
    let [factor, negated, reciprocal] = [V::splat(step), V::splat(-step), V::splat(1.0 / step)];
    if !V::FUSES || !math::has_reciprocal(step) {
        return map!(block, |x| math::round(clamp(x / factor, low, high)) * factor);
    }
    // Its neighbours are whole numbers.
    let (shifter, zero) = (V::splat(12_582_912.0), V::zero());
    map!(block, |x| {
        let x = clamp(x, low * step, high * step);
        let near = x * reciprocal;
        let level = near.mul_add(negated, x).mul_add(reciprocal, near) + shifter - shifter;
        // A zero keeps its sign.
        V::select(level.equal(zero), x * zero, level * factor)
    })
}
