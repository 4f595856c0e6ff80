//! The innermost loops, each written once over [`Vector`](crate::vector::Vector), and the table that holds one
//! instruction set's compiled copies.

mod activation;
pub(crate) mod blocks;
pub(crate) mod depthwise;
pub(crate) mod digits;
pub(crate) mod elementwise;
pub(crate) mod int8;
pub(crate) mod lookahead;
pub(crate) mod matrix_unit;
pub(crate) mod product;
pub(crate) mod reduce;
mod rows;
mod sets;
pub(crate) mod strassen;
pub(crate) mod tile;
pub(crate) mod transpose;
pub(crate) mod unpacked;
pub(crate) mod window;
pub(crate) mod winograd;

pub(crate) use activation::Activation;
pub(crate) use rows::Rows;
use scull_ir::{Blocks, DType, NormKind, ReduceKind};
#[cfg(target_arch = "x86_64")]
use sets::amx;
pub use sets::{InstructionSet, MatrixUnit};

use crate::kernels::product::Destination;

pub(crate) type TileKernel = unsafe fn(&mut tile::Strip, usize, usize);
pub(crate) type DepthwiseKernel = unsafe fn(&depthwise::DepthwiseLine);

/// Only handed out on a CPU that can run it. Each entry has the contract of the generic function of its name.
pub(crate) struct Kernels {
    pub lanes: usize,
    /// The usual width of a packed panel. The last may be narrower, or one vector wider if `tiles` allows.
    pub panel_vectors: usize,
    /// By vectors, then rows, both counted from one.
    pub tiles: &'static [&'static [TileKernel]],
    /// One row against [`tile::STREAMS`] whole panels.
    pub streaming: Option<TileKernel>,
    /// Only where it was measured to pay.
    pub strassen: Option<&'static strassen::StrassenKernels>,
    /// By kernel width (3, 5, 7), then stride (1, 2).
    pub depthwise: [[DepthwiseKernel; 2]; 3],
    /// For two lines of stride 1, by kernel width. Where the registers hold them, and in the portable set for tests.
    pub depthwise_pairs: Option<[DepthwiseKernel; 3]>,
    pub window: unsafe fn(&window::WindowRun),
    pub stretch: unsafe fn(Rows, &[window::Position], usize, &Destination),
    pub row_by_rows: unsafe fn(*const f32, Rows, [usize; 2], &Destination),
    pub row_by_columns: unsafe fn(*const f32, Rows, [usize; 2], *mut f32),
    pub row_by_blocks: unsafe fn(*const f32, &Blocks, *const f32, usize, &Destination),
    pub row_by_levels: unsafe fn(&[f32], *const i8, *const f32, &Destination),
    pub unpack_blocks: unsafe fn(&Blocks, *const f32, [Rows; blocks::GROUP]),
    pub copy_rows: unsafe fn(Rows, Rows, usize, usize),
    pub transform_input: unsafe fn(&[[*const f32; 6]], usize, Rows),
    pub transform_weights: unsafe fn(Rows, usize, bool, Rows),
    pub transform_output: unsafe fn(&winograd::OutputTile),
    pub elementwise: unsafe fn(elementwise::Function, &elementwise::Block),
    pub convert: unsafe fn(DType, *const u8, &mut [f32]),
    pub reduce_row: unsafe fn(ReduceKind, *const f32, usize) -> f32,
    pub reduce_columns: unsafe fn(ReduceKind, Rows, [usize; 2], f32, *mut f32),
    pub normalize: unsafe fn(NormKind, f32, *const f32, *mut f32, usize),
    pub softmax: unsafe fn(&reduce::SoftmaxRow),
    pub energies: unsafe fn(Rows, &[f32], &mut [f32]),
}

/// Defines `KERNELS` for a vector type, compiling every kernel under the given attribute.
macro_rules! kernel_table {
    (
        $vector:ty, #[$attribute:meta],
        panel_vectors: $panel_vectors:literal,
        strassen: $strassen:expr,
        pairs_lines: $pairs_lines:literal,
        tiles: [$($vectors:literal: [$($rows:literal),+]),+]
    ) => {
        pub(super) static KERNELS: Kernels = {
            use scull_ir::{Blocks, DType, NormKind, ReduceKind};
            use $crate::kernels::*;
            use $crate::kernels::product::Destination;

            #[$attribute]
            unsafe fn tiles<const ROWS: usize, const VECTORS: usize>(strip: &mut tile::Strip, row: usize, count: usize) {
                // SAFETY: the contract is the same.
                unsafe { tile::tiles::<$vector, ROWS, VECTORS>(strip, row, count) }
            }

            #[$attribute]
            unsafe fn streaming(strip: &mut tile::Strip, row: usize, _: usize) {
                // SAFETY: the contract is the same.
                unsafe { tile::streaming::<$vector, { tile::STREAMS * $panel_vectors }>(strip, row) }
            }

            #[$attribute]
            unsafe fn line<const WIDTH: usize, const STRIDE: usize, const LINES: usize>(line: &depthwise::DepthwiseLine) {
                // SAFETY: the contract is the same.
                unsafe { depthwise::depthwise::<$vector, WIDTH, STRIDE, LINES>(line) }
            }

            #[$attribute]
            unsafe fn convert(dtype: DType, from: *const u8, to: &mut [f32]) {
                // SAFETY: the contract is the same.
                unsafe { elementwise::convert(dtype, from, to) }
            }

            kernel_table!(@fill $vector, #[$attribute], {
                convert,
                lanes: <$vector as Vector>::LANES,
                panel_vectors: $panel_vectors,
                tiles: &[$(&[$(tiles::<$rows, $vectors>),+]),+],
                streaming: Some(streaming),
                strassen: $strassen,
                depthwise: [
                    [line::<3, 1, 1>, line::<3, 2, 1>],
                    [line::<5, 1, 1>, line::<5, 2, 1>],
                    [line::<7, 1, 1>, line::<7, 2, 1>],
                ],
                depthwise_pairs: if $pairs_lines { Some([line::<3, 1, 2>, line::<5, 1, 2>, line::<7, 1, 2>]) } else { None },
            }
                window::window(run: &window::WindowRun) -> ();
                window::stretch(line: Rows, positions: &[window::Position], channels: usize, to: &Destination) -> ();
                unpacked::row_by_rows(row: *const f32, matrix: Rows, size: [usize; 2], to: &Destination) -> ();
                unpacked::row_by_columns(row: *const f32, matrix: Rows, size: [usize; 2], to: *mut f32) -> ();
                blocks::row_by_blocks(row: *const f32, form: &Blocks, group: *const f32, columns: usize, to: &Destination) -> ();
                blocks::row_by_levels(row: &[f32], levels: *const i8, scales: *const f32, to: &Destination) -> ();
                blocks::unpack_blocks(form: &Blocks, group: *const f32, targets: [Rows; blocks::GROUP]) -> ();
                window::copy_rows(from: Rows, to: Rows, rows: usize, columns: usize) -> ();
                winograd::transform_input(pixels: &[[*const f32; 6]], channels: usize, output: Rows) -> ();
                winograd::transform_weights(weights: Rows, count: usize, is_line: bool, output: Rows) -> ();
                winograd::transform_output(tile: &winograd::OutputTile) -> ();
                elementwise::elementwise(function: elementwise::Function, block: &elementwise::Block) -> ();
                reduce::reduce_row(kind: ReduceKind, row: *const f32, length: usize) -> f32;
                reduce::reduce_columns(kind: ReduceKind, input: Rows, size: [usize; 2], divisor: f32, to: *mut f32) -> ();
                reduce::normalize(kind: NormKind, epsilon: f32, from: *const f32, to: *mut f32, length: usize) -> ();
                reduce::softmax(row: &reduce::SoftmaxRow) -> ();
                reduce::energies(rows: Rows, gains: &[f32], to: &mut [f32]) -> ();
            )
        };
    };
    (
        @fill $vector:ty, #[$attribute:meta], { $($fields:tt)+ }
        $($module:ident::$name:ident($($argument:ident: $type:ty),+) -> $result:ty;)+
    ) => {
        Kernels {
            $($fields)+
            $($name: {
                #[$attribute]
                unsafe fn $name($($argument: $type),+) -> $result {
                    // SAFETY: the contract is the same.
                    unsafe { $module::$name::<$vector>($($argument),+) }
                }
                $name
            },)+
        }
    };
}
pub(crate) use kernel_table;
