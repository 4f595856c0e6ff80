//! The operator set. Importers decompose everything else into these.
//!
//! Spatial operators are channels-last: `[N, spatial.., C]`, with one to three spatial axes. Elementwise operands have
//! equal ranks, and only a size that is literally `Fixed(1)` broadcasts: any other two sizes are equal at run time,
//! whether or not their expressions are. No operator has a bias; that is an `Add`, fused later into the epilogue.
//!
//! Elementwise arithmetic is IEEE's, rounded after each operator and with subnormal numbers. Sums may take any order.

use std::sync::Arc;

use crate::{Blocks, CropResize, DType, Dim, Graph, QuantizedProduct, Shape, Store};

#[derive(Clone, Debug, PartialEq)]
pub enum Op {
    Unary(Unary),
    /// Both operands have one type.
    Binary(Binary),
    /// `(condition, if true, if false)`.
    Select,
    /// Floats truncate to integers, integers wrap, and anything non-zero is true.
    Cast(DType),
    /// The same bits as another type of the same width. Neither is boolean.
    BitCast(DType),
    /// `(f32 x, f32 scale, zero)`. Gives `x / scale` in f32, rounded with ties to even, plus `zero`, and saturated to
    /// `zero`'s type: an integer of 8 or 16 bits. NaN may give any value.
    Quantize,
    /// `(integer or f32 x, scale, zero of x's type)`. Gives `(x - zero) * scale` in the scale's type. Folding leaves it alone.
    Dequantize,
    /// `(f32 x)`. Gives `x / scale` as u8 codes of [`Float8::E4M3`](crate::Float8). Only passes make it, for a `QuantizedProduct`.
    EncodeF8 {
        scale: f32,
    },
    /// `(table [256], x)`, each of u8 or i8. Replaces every element with the table's entry at its bits.
    Lookup,
    /// No inputs: the f32 result is the node's epilogue alone.
    Map(Shape),

    /// `(x [N, spatial.., C], weight [O, kernel.., C / groups])`.
    Conv(Conv),
    /// `(x [N, spatial.., C], weight [O, kernel.., C / groups])`. Input position `i` and tap `k` add to output position
    /// `i * stride + k * dilation - pad before`. A negative pad extends the output with zeros.
    ConvTranspose(Conv),
    /// `(a [.., M, K], b [K, N])`, or `b [.., K, N]` of `a`'s rank with broadcast leading axes.
    MatMul,
    /// `(f32 a [.., depth], constant u8 weights [N, bytes])`. Gives `[.., N]`.
    BlockMatMul(Blocks),
    /// Only passes make it, for a backend that asks.
    QuantizedProduct(QuantizedProduct),
    /// `(q [B, Sq, H, D], k [B, Sk, H, D], v [B, Sk, H, Dv])` and optionally an additive mask that broadcasts to
    /// `[B, H, Sq, Sk]`. Gives `[B, Sq, H, Dv]`.
    Attention(Attention),
    Pool(Pool),
    /// Output cell `i` of `out` covers inputs `floor(i * in / out) .. ceil((i + 1) * in / out)`.
    AdaptivePool {
        kind: PoolKind,
        output: Shape,
    },
    Resize(Resize),

    /// Over the last axis, with no scale or bias.
    Norm {
        kind: NormKind,
        epsilon: f32,
    },
    /// Over the last axis.
    Softmax,
    /// `(f32 x [.., N])`, with `N` fixed and at most [`Op::MAX_CLASSES`]. Gives `[.., 2]`: the index of the first largest element,
    /// and its softmax. Where that is NaN the index is 0.
    SoftmaxPeak,
    /// Over the adjacent axes `first..end`, which stay as size 1.
    Reduce {
        kind: ReduceKind,
        first: usize,
        end: usize,
    },
    /// The i64 index of the largest or smallest element along `axis`, which stays as size 1. Ties give the first.
    ArgReduce {
        largest: bool,
        axis: usize,
    },

    /// The i64 indices of the first `count` elements of the last axis in sorted order. Ties keep their order, and NaN is
    /// the largest value.
    ArgSort {
        descending: bool,
        count: Dim,
    },
    /// Along the last axis, each element combined with all before it by `Add`, `Mul`, `Min` or `Max`.
    Accumulate(Binary),
    /// `(x [T, B, G * H], weights [H, G * H], state [B, S * H])` and perhaps the cell's vector. `x` is the input's share
    /// of each gate, biases included. Gives the state after every step, `[T, B, S * H]`.
    Recurrent(Recurrent),
    /// `(scores [T, B, K], transitions [K + 2, K], i64 lengths [B])`. The transitions' rows are the scores of starting
    /// with each tag, of ending with it, and then of going from each tag to it. Gives the i64 tags `[T, B]` of the best
    /// paths, and 0 past a length, which is clamped to `0..=T`. Ties go to the lowest tag.
    Viterbi,
    /// `(boxes [B, M, 4 or 2 * corners], scores [B, C, M], f64 [score threshold, overlap threshold])`. Gives for each class the i64
    /// indices `[B, C, count]` of the boxes that survive, best first, and then -1.
    Nms(Nms),
    /// `(x [N, H, W, C], regions [R, 4], i64 images [R])`. Gives `[R, height, width, C]`. An image's index is read as in
    /// `Gather`.
    RegionPool(RegionPool),
    /// `(u8 pictures [N, H, W, C])`, or `(u8 picture [1, H, W, C], f32 quads [N, 4, 2])` and perhaps `i32 widths [N]`.
    /// Gives `[N, height, width, channels]`.
    CropResize(CropResize),

    /// `(a [.., N, N], b [.., N, M])` in f64, with equal leading axes. Gives the `x` of `a x = b`. A pivot of exactly
    /// zero under partial pivoting is an input error.
    Solve,
    /// `(a [.., N, N])` in f64, of which the lower triangle is read. Gives the lower triangular factor. A matrix that is
    /// not positive definite is an input error.
    Cholesky,
    /// `(i32 row starts [M + 1], i32 columns [E], values [E], x [K, N])`: a constant matrix in compressed rows times
    /// `x`. Gives `[M, N]`.
    SparseMatMul,
    /// `(x [R, samples, 1 or 2])`, real or complex, in f32 or f64. Gives the first bins `[R, bins, 2]` of the discrete
    /// Fourier transform of each row, computed in f64.
    Fourier(Fourier),
    /// `(i64 seed [1])`. Element `i` of the f32 result comes from output number `i` of SplitMix64 started at the seed.
    /// With `u` and `v` its bits 41 to 63 and 9 to 31, each plus a half and over 2^23, it is `u`, or if `normal`,
    /// `sqrt(-2 ln u) cos(2 pi v)`.
    Noise {
        normal: bool,
        shape: Shape,
    },

    Reshape(Shape),
    /// Output axis `i` is input axis `axes[i]`.
    Transpose(Vec<usize>),
    /// One range per axis, within bounds unless it is empty.
    Slice(Vec<Range>),
    /// Repeats axes of size 1. Unlike elementwise operands, a symbolic size may turn out to be 1.
    Expand(Shape),
    Concat {
        axis: usize,
    },
    /// Amounts before and after every axis, never negative.
    Pad {
        pads: Vec<(Dim, Dim)>,
        mode: PadMode,
    },
    /// `(data, i32 or i64 indices)`. The indices' shape replaces `axis`. Negative indices count from the end, and one
    /// that is out of range is an input error.
    Gather {
        axis: usize,
    },
    /// `(data, i32 or i64 indices of the same rank)`. Each output element takes its own position, with `axis` replaced
    /// by its index. Indices are read as in `Gather`.
    GatherElements {
        axis: usize,
    },
    /// `(data [N, C], i64 indices [K], updates [K, C])`. Gives the data after each update in turn has replaced the row at
    /// its index, or been combined with it by `Add`, `Mul`, `Min` or `Max`. Indices are read as in `Gather`.
    Scatter(Option<Binary>),

    /// The i64 vector `0..length`.
    Iota(Dim),
    /// An i64 vector that the host computes from the input shapes.
    Sizes(Vec<Dim>),

    /// One i64, different in every run.
    Seed,
    /// Binds one fresh symbol to each element of an integer tensor. Has no outputs.
    ReadSizes(Vec<Dim>),
    /// The i64 coordinates `[rank, count]` of the non-zero elements. Binds the fresh symbol `count`.
    NonZero {
        count: Dim,
    },
    /// `(a [.., M, N])` in f64.
    Factor(Factorization),
    List(ListOp),
    /// `(one boolean, arguments..)`. Both branches take all the arguments. `outputs` holds fixed sizes and fresh
    /// symbols, which are bound to what the branch gives.
    If {
        branches: [Body; 2],
        outputs: Vec<Shape>,
    },
    /// `(one boolean, carried.., invariant..)`. While the boolean is true, `body` maps `(carried.., invariant..)` to
    /// `(one boolean, carried.., collected..)`. Gives the carried values, and then each collected one from all trips,
    /// stacked along a new first axis. `outputs` is as in `If`. With no trip, a collection's open sizes are 0.
    While {
        body: Body,
        outputs: Vec<Shape>,
        /// How many of the outputs are collected.
        collected: usize,
    },
}

/// The results follow LAPACK's conventions, but for the signs of singular vectors and eigenvectors and the order of a general
/// matrix's eigenvalues, which it leaves open. `K` is the lesser of `M` and `N`. The last three refuse what is not finite.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Factorization {
    /// Gives both triangles in one matrix, the i32 rows `[.., K]` that were swapped in, and the i32 step `[..]` of the first
    /// zero pivot, or 0. Both count from 1.
    Lu { pivoting: bool },
    /// Gives `Q [.., M, K]` and `R [.., K, N]`, with `M` for `K` if complete.
    Qr { complete: bool },
    /// Gives `U [.., M, K]`, the falling values `[.., K]` and the transpose `[.., K, N]` of `V`. Complete ones are square.
    Singular { complete: bool },
    /// Reads the lower triangle. Gives the rising eigenvalues `[.., N]`, and their vectors as columns.
    SymmetricEigen,
    /// Gives the eigenvalues and their vectors as columns, each with a last axis of the real and the imaginary part.
    Eigen,
}

/// A step on a list of tensors of one type and rank, which is its first input. No step copies an element but `Join`.
///
/// A list is an empty tensor `[length, 0, element..]` that carries its elements in host memory, so only these steps,
/// branches and loops can pass it on. Any such tensor of length 0 is an empty list. Every element has the sizes that
/// `element` fixes. Its open sizes mean nothing, and each shape below holds fresh symbols for them, as in [`Op::If`].
#[derive(Clone, Debug, PartialEq)]
pub enum ListOp {
    /// `(list, x)`. Gives the list with `x` at the index, lengthened if need be.
    Write { index: Dim, element: Shape },
    /// Gives an element. One that was never written is an input error, here and in `Join`.
    Read { index: Dim, element: Shape },
    /// Gives a shorter list.
    Range { start: Dim, length: Dim },
    /// Gives the elements joined along an axis, or else stacked along a new first one, and their i64 shapes
    /// `[length, rank]`.
    Join { axis: Option<usize>, output: Shape },
}

/// Float operators, unless noted.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Unary {
    /// Integers too.
    Neg,
    /// Integers too.
    Abs,
    /// Integers too.
    Sign,
    Floor,
    Ceil,
    /// Ties go to even.
    Round,
    Sqrt,
    Reciprocal,
    Exp,
    Log,
    Sin,
    Cos,
    Atan,
    Tanh,
    Erf,
    Sigmoid,
    /// `log(1 + exp(x))`.
    Softplus,
    Relu,
    LeakyRelu {
        slope: f32,
    },
    /// `min(max(x, low), high)`.
    Clip {
        low: f32,
        high: f32,
    },
    /// `clip(slope * x + offset, 0, 1)`.
    HardSigmoid {
        slope: f32,
        offset: f32,
    },
    /// `x * clip(x / 6 + 1 / 2, 0, 1)`.
    HardSwish,
    /// `x * sigmoid(x)`.
    Swish,
    /// `x / 2 * (1 + erf(x / sqrt(2)))`.
    Gelu,
    /// `x / 2 * (1 + tanh(sqrt(2 / pi) * (x + 0.044715 * x^3)))`.
    GeluTanh,
    /// Rounds to the nearest f16, which may be infinite, and keeps the type.
    RoundToF16,
    /// Likewise.
    RoundToBf16,
    /// As [`Float8::round`](crate::Float8::round), which saturates.
    RoundToF8(crate::Float8),
    /// Gives a boolean.
    IsNan,
    /// Boolean to boolean.
    Not,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Binary {
    /// Integers wrap, here and below.
    Add,
    Sub,
    Mul,
    /// Integers truncate, and give 0 for a divisor of 0.
    Div,
    /// The remainder of truncating division, with the dividend's sign. Integers give 0 for a divisor of 0.
    Rem,
    Pow,
    Min,
    Max,
    /// Takes integers.
    BitAnd,
    /// Gives a boolean, as do the rest.
    Equal,
    Less,
    LessOrEqual,
    /// Takes booleans.
    And,
    /// Takes booleans.
    Or,
}

impl Binary {
    pub fn gives_boolean(self) -> bool {
        matches!(self, Self::Equal | Self::Less | Self::LessOrEqual | Self::And | Self::Or)
    }
}

/// One entry per spatial axis in each list.
#[derive(Clone, Debug, PartialEq)]
pub struct Conv {
    pub strides: Vec<usize>,
    pub dilations: Vec<usize>,
    /// Before and after.
    pub pads: Vec<(Dim, Dim)>,
    pub groups: usize,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Attention {
    /// Multiplies `q . k` before the mask is added.
    pub scale: f32,
    /// Query `i` sees only keys `0..=i`.
    pub causal: bool,
    pub zeroed: ZeroedRows,
    /// In a quantised model: how `q . k` is rounded before the scale, and how the weights are.
    pub rounded: [Option<Rounding>; 2],
}

impl Attention {
    pub fn new(scale: f32, causal: bool, zeroed: ZeroedRows) -> Self {
        Self { scale, causal, zeroed, rounded: [None; 2] }
    }
}

/// A `Quantize` to 8 bits and its `Dequantize`: to the nearest of `low..=high` times `step`, with ties to even.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Rounding {
    pub step: f32,
    pub low: f32,
    pub high: f32,
}

impl Rounding {
    pub fn apply(self, value: f32) -> f32 {
        (value / self.step).clamp(self.low, self.high).round_ties_even() * self.step
    }
}

/// Which queries get weights of zero where a softmax gives NaN.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ZeroedRows {
    None,
    /// Those whose scores are all minus infinity.
    Masked,
    /// Those with an infinite or NaN score too.
    All,
}

/// One entry per spatial axis in each list. Window `i` starts at `i * stride - pad before` and may hang over the padded
/// edge, as in ceil mode; the overhang never counts. A window with no input in it gives 0 as its average and the most
/// negative finite number as its maximum.
#[derive(Clone, Debug, PartialEq)]
pub struct Pool {
    pub kind: PoolKind,
    pub kernel: Vec<usize>,
    pub strides: Vec<usize>,
    pub dilations: Vec<usize>,
    /// Before and after.
    pub pads: Vec<(Dim, Dim)>,
    /// Whether an average's divisor includes taps that fall in the padding.
    pub count_padding: bool,
    pub output: Shape,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum PoolKind {
    Max,
    Average,
}

/// Source positions are clamped to the input, and a pixel whose weight is zero is not read. If no size changes, the
/// result is the input, whatever the scales.
#[derive(Clone, Debug, PartialEq)]
pub struct Resize {
    pub sampling: Sampling,
    /// One per spatial axis, here and below.
    pub mappings: Vec<Mapping>,
    pub output: Shape,
    /// The `scale` or `step` of [`Mapping`], where the model gave one. Otherwise a scale is `out / in` and a step
    /// `in / out`. Where it is 1, the position of `i` is `i`.
    pub scales: Vec<Option<f32>>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Sampling {
    Linear,
    Floor,
    Ceil,
    /// Nearest, with an exact half going up.
    Round,
    /// Nearest, with a fraction within [`Sampling::TIE`] of a half going down.
    RoundDown,
    /// Nearest, with such a fraction going up.
    RoundUp,
}

impl Sampling {
    pub const TIE: f32 = 1e-6;
}

/// The source position of output index `i`. Every operation is rounded to f32 in the order written, since the last bit
/// can decide which pixel is nearest.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Mapping {
    /// `i / scale`.
    Asymmetric,
    /// `(i + 0.5) / scale - 0.5`.
    HalfPixel,
    /// As `HalfPixel`, but 0 when `out` is 1.
    HalfPixelOrZero,
    /// `i * (in - 1) / (out - 1)`, and 0 when `out` is 1.
    AlignCorners,
    /// `i * step`.
    Steps,
    /// `(i + 0.5) * step - 0.5`.
    HalfSteps {
        /// The product is not rounded.
        fused: bool,
        /// It is 0 when `out` is 1.
        or_zero: bool,
    },
    /// `i * ((in - 1) / (out - 1))`, and 0 when `out` is 1.
    CornerSteps,
}

impl Mapping {
    /// Whether it has a step, and not a scale.
    pub fn multiplies(self) -> bool {
        matches!(self, Self::Steps | Self::HalfSteps { .. } | Self::CornerSteps)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum NormKind {
    /// `(x - mean) / sqrt(variance + epsilon)`.
    Layer,
    /// `x / sqrt(mean(x^2) + epsilon)`.
    Rms,
}

/// Over no elements: 0 for `Sum`, NaN for a float `Mean`, 1 for `Product`, and the far end of the type's range for
/// `Max` and `Min`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ReduceKind {
    Sum,
    Mean,
    Product,
    Max,
    Min,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Recurrent {
    pub cell: Cell,
    /// The functions written `gate`, `candidate` and `output` in [`Cell`]: usually sigmoid, tanh and tanh.
    pub gate: Unary,
    pub candidate: Unary,
    pub output: Unary,
}

/// One step from the state `h`. A gate's capital letter stands for its columns of `x + h weights`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Cell {
    /// `h = candidate(N)`.
    Simple,
    /// The gates are `R, Z, N`, and `h = gate(Z) h + (1 - gate(Z)) candidate(n)`. With `w` the weights of `N` and `b` the
    /// cell's vector `[H]`, `n = x + gate(R) (h w + b)` if `reset_after`, and otherwise `x + (gate(R) h) w + b`.
    Gru { reset_after: bool },
    /// The gates are `I, F, N, O` and the state is `h, c`. The cell's vector `[3 H]` is the peepholes `i, f, o`:
    /// `c = gate(F + f c) c + gate(I + i c) candidate(N)`, and with that new `c`, `h = gate(O + o c) output(c)`.
    Lstm,
}

impl Cell {
    /// How many times `H` values there are in the gates, the state and the cell's vector. Without a vector it is zeros.
    pub fn widths(self) -> [usize; 3] {
        match self {
            Self::Simple => [1, 1, 0],
            Self::Gru { .. } => [3, 1, 1],
            Self::Lstm => [4, 2, 3],
        }
    }
}

/// Greedy non-max suppression of boxes `left, top, right, bottom`. The best `candidates` boxes whose scores are above
/// the score threshold are taken in order, ties by index. One is dropped if its intersection over union with a kept box
/// is above the overlap threshold. Boxes that are apart or inside out have no overlap.
///
/// In place of a box there may be the `x, y` of each corner of a polygon that does not cross itself. Polygons have no
/// margin, and none overlaps that has no area.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Nms {
    pub candidates: Dim,
    pub count: Dim,
    /// Added to every width and height: 1 where coordinates name pixels, and otherwise 0.
    pub margin: f32,
    /// Multiplies the overlap threshold after each kept box, while that is above a half.
    pub decay: f32,
    /// Whether boxes that touch and have no area, whose overlap is 0 / 0, count as above the threshold.
    pub drop_degenerate: bool,
}

/// Cuts a region `left, top, right, bottom`, in pixels, into equal cells, and gives each the mean of bilinear samples at
/// the centres of an even grid over it. A sample outside `-1..=size` is zero, and others are clamped to the image.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct RegionPool {
    pub height: usize,
    pub width: usize,
    /// Along each axis of a cell. Zero stands for the cell's extent, rounded up. A cell with no samples gives zero.
    pub samples: usize,
}

impl Nms {
    pub const MAX_CORNERS: usize = 16;
}

impl RegionPool {
    /// Caps the samples along an axis, so that a wild region cannot take for ever.
    pub const MAX_SAMPLES: usize = 1024;
}

/// Bin `k` is the sum of `x[n] exp(-2 pi i n k / length)`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Fourier {
    /// At least the numbers of samples and of bins.
    pub length: Dim,
    pub bins: Dim,
    /// Turns the exponent's sign. It does not divide by the length.
    pub inverse: bool,
}

/// The indices `start + i * step` for `i` in `0..length`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Range {
    pub start: Dim,
    pub step: i64,
    pub length: Dim,
}

impl Range {
    /// A whole axis.
    pub fn all(length: Dim) -> Self {
        Self { start: Dim::ZERO, step: 1, length }
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum PadMode {
    Constant(f64),
    /// Mirrors without repeating the edge.
    Reflect,
    Edge,
}

/// A closed graph with its own sizes: all that it needs from outside arrives as inputs.
#[derive(Clone, Debug)]
pub struct Body(pub Arc<Graph>);

impl PartialEq for Body {
    fn eq(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.0, &other.0)
    }
}

impl Op {
    /// An f32 holds every index below this.
    pub const MAX_CLASSES: usize = 1 << 24;

    /// The variant's name, or the function's for elementwise operators.
    pub fn name(&self) -> String {
        let text = match self {
            Self::Unary(function) => format!("{function:?}"),
            Self::Binary(function) => format!("{function:?}"),
            Self::QuantizedProduct(_) => "QuantizedProduct".into(),
            Self::List(step) => format!("List{step:?}"),
            Self::If { .. } => "If".into(),
            Self::While { .. } => "While".into(),
            _ => format!("{self:?}"),
        };
        text.chars().take_while(char::is_ascii_alphanumeric).collect()
    }

    /// Whether each output element depends only on the inputs' elements at its own position.
    pub fn is_elementwise(&self) -> bool {
        matches!(
            self,
            Self::Unary(_) | Self::Binary(_) | Self::Select | Self::Cast(_) | Self::Quantize | Self::Dequantize
        )
    }

    /// Whether the host must see data to run this, which ends a segment.
    pub fn is_host_step(&self) -> bool {
        matches!(
            self,
            Self::Seed
                | Self::ReadSizes(_)
                | Self::NonZero { .. }
                | Self::Factor(_)
                | Self::List(_)
                | Self::If { .. }
                | Self::While { .. }
        )
    }

    /// Whether a node of this operator may carry an epilogue.
    pub fn takes_epilogue(&self) -> bool {
        matches!(
            self,
            Self::Map(_)
                | Self::Conv(_)
                | Self::ConvTranspose(_)
                | Self::MatMul
                | Self::BlockMatMul(_)
                | Self::QuantizedProduct(QuantizedProduct { store: Store::Float | Store::Quantized { .. }, .. })
                | Self::Norm { .. }
                | Self::Resize(_)
                | Self::Pool(_)
                | Self::Reduce { .. }
        )
    }

    /// The symbolic attributes that running the operator reads, beyond its inputs' and outputs' shapes.
    pub fn parameters(&self) -> Vec<Dim> {
        match self {
            Self::Conv(Conv { pads, .. })
            | Self::ConvTranspose(Conv { pads, .. })
            | Self::QuantizedProduct(QuantizedProduct { conv: Some(Conv { pads, .. }), .. })
            | Self::Pool(Pool { pads, .. })
            | Self::Pad { pads, .. } => pads.iter().flat_map(|&(before, after)| [before, after]).collect(),
            Self::Slice(ranges) => ranges.iter().map(|range| range.start).collect(),
            Self::Sizes(values) => values.clone(),
            Self::Nms(suppress) => vec![suppress.candidates],
            Self::Fourier(fourier) => vec![fourier.length],
            Self::List(ListOp::Write { index, .. } | ListOp::Read { index, .. }) => vec![*index],
            Self::List(ListOp::Range { start, length }) => vec![*start, *length],
            _ => Vec::new(),
        }
    }

    /// Every size that the operator computes with. The symbols that a host step binds are not among them.
    pub fn sizes_mut(&mut self) -> Vec<&mut Dim> {
        fn amounts(pads: &mut [(Dim, Dim)]) -> impl Iterator<Item = &mut Dim> {
            pads.iter_mut().flat_map(|(before, after)| [before, after])
        }
        match self {
            Self::Conv(Conv { pads, .. }) | Self::ConvTranspose(Conv { pads, .. }) | Self::Pad { pads, .. } => {
                amounts(pads).collect()
            }
            Self::QuantizedProduct(product) => {
                product.conv.iter_mut().flat_map(|conv| amounts(&mut conv.pads)).collect()
            }
            Self::Pool(Pool { pads, output, .. }) => amounts(pads).chain(output).collect(),
            Self::Map(sizes) | Self::Reshape(sizes) | Self::Expand(sizes) | Self::Sizes(sizes) => {
                sizes.iter_mut().collect()
            }
            Self::AdaptivePool { output: sizes, .. }
            | Self::Resize(Resize { output: sizes, .. })
            | Self::Noise { shape: sizes, .. } => sizes.iter_mut().collect(),
            Self::Slice(ranges) => ranges.iter_mut().flat_map(|range| [&mut range.start, &mut range.length]).collect(),
            Self::ArgSort { count, .. } | Self::Iota(count) => vec![count],
            Self::Nms(Nms { candidates, count, .. }) => vec![candidates, count],
            Self::CropResize(CropResize { height, width, .. }) => vec![height, width],
            Self::Fourier(Fourier { length, bins, .. }) => vec![length, bins],
            Self::List(ListOp::Write { index, .. } | ListOp::Read { index, .. }) => vec![index],
            Self::List(ListOp::Range { start, length }) => vec![start, length],
            Self::List(ListOp::Join { .. }) => Vec::new(),
            Self::Unary(_) | Self::Binary(_) | Self::Select | Self::Cast(_) | Self::BitCast(_) => Vec::new(),
            Self::Quantize | Self::Dequantize | Self::Lookup | Self::MatMul | Self::Attention(_) => Vec::new(),
            Self::Norm { .. } | Self::Softmax | Self::Reduce { .. } | Self::ArgReduce { .. } => Vec::new(),
            Self::SoftmaxPeak | Self::BlockMatMul(_) | Self::EncodeF8 { .. } => Vec::new(),
            Self::Accumulate(_) | Self::Recurrent(_) | Self::Viterbi | Self::RegionPool(_) => Vec::new(),
            Self::Solve | Self::Cholesky | Self::SparseMatMul | Self::Transpose(_) | Self::Concat { .. } => Vec::new(),
            Self::Gather { .. } | Self::GatherElements { .. } | Self::Scatter(_) | Self::Factor(_) => Vec::new(),
            Self::Seed | Self::ReadSizes(_) | Self::NonZero { .. } | Self::If { .. } | Self::While { .. } => Vec::new(),
        }
    }

    /// The graphs nested in this operator.
    pub fn bodies(&self) -> &[Body] {
        match self {
            Self::If { branches, .. } => branches,
            Self::While { body, .. } => std::slice::from_ref(body),
            _ => &[],
        }
    }

    pub fn bodies_mut(&mut self) -> &mut [Body] {
        match self {
            Self::If { branches, .. } => branches,
            Self::While { body, .. } => std::slice::from_mut(body),
            _ => &mut [],
        }
    }
}
