//! A strided convolution over a few channels, as a network's first is, turned into a plain one over *cells* of pixels
//! (space to depth), which load sixteen bytes at a time.
//!
//! In bytes, the window grows to whole cells, with weights of zero. In floats those would let in a NaN beside it. So there the
//! windows must be patches that tile the image, and a cell is one column of a patch.

use scull_compile::schedule::Step;
use scull_ir::{Conv, Result, Tensor};

use super::Lowering;
use super::product::Product;
use crate::plan::{Address, Family, Home, Kernel, Matrix, Size, Strided, Template, Window};

/// The bytes of a cell, if the convolution gains from cells.
pub fn cell_bytes(conv: &Conv, weights: &Tensor) -> Option<usize> {
    let (&[_, height, width, channels @ 1..8], &[down, across]) = (weights.shape(), &conv.strides[..]) else {
        return None;
    };
    let suits = conv.dilations == [1, 1] && height >= down && width >= across;
    Some((down * across * channels).next_multiple_of(16))
        .filter(|&bytes| suits && bytes < 8 * down * across && bytes <= 64)
}

/// Without its input's address and type. `size` is a cell's height, width and items, and `cells` has their counts as z, y and x.
fn cells_kernel(window: &Window, source: &Strided, size: [i64; 3], cells: &[Size; 3], out: &Address) -> Kernel {
    let items = &window.images * Size::product(cells);
    let mut kernel = Kernel::for_items(Template::Cells, &items);
    kernel.define("CELL_Y", size[0]).define("CELL_X", size[1]).define("CELL", size[2]);
    kernel.define("STRIDE_Y", window.strides[1]).define("CHANNELS", source.shape[3].fixed().unwrap_or(0));
    kernel.ints("strides", &source.strides).output("out", out).int("items", items);
    for (axis, name) in [(1, "y"), (2, "x")] {
        kernel.divisor(&format!("cells_{name}"), &cells[axis]).int(&format!("in_{name}"), &window.input[axis]);
        kernel.int(&format!("pad_{name}"), &window.before[axis]);
    }
    kernel
}

impl Lowering<'_> {
    /// Gives false, and does nothing, unless the convolution is one of patches.
    pub(super) fn patch_convolution(&mut self, step: &Step, window: &Window, weights: &Strided) -> bool {
        let ([_, height, width], dtype) = (window.taps, step.inputs[0].dtype);
        let (filters, channels) = (&weights.shape[0], weights.shape[2].fixed().unwrap_or(0));
        if window.strides != window.taps || !(12..=64).contains(&(height * channels)) {
            return false;
        }
        let cell = (height * channels + 7) / 8 * 8;
        let depth = Size::Fixed(width * cell);
        let address = self.spread_weights(weights, window, [width * cell, channels, cell], dtype);
        let b = Matrix { address, rows: filters.clone(), columns: depth.clone(), stride: depth.clone() };

        let rows = &window.images * Size::product(&window.output);
        let source = self.take_over_copy(step).unwrap_or_else(|| self.strided(&step.inputs[0]));
        let address = self.buffer(dtype, &rows * &depth, Home::Arena);
        let cells = [Size::ONE, window.output[1].clone(), &window.output[2] * width];
        let mut kernel = cells_kernel(window, &source, [height, 1, cell], &cells, &address);
        let watch = self.watch(&mut kernel, &source.address, &address).unwrap_or("Unwatched");
        kernel.define("STORE(to, values)", "store(to, values)").define("WATCH", watch);
        kernel.define_type("T", source.address.dtype).input("x", &source.address).int("zero", 0);
        self.push_part(kernel, rows.clone(), false);

        let a = Matrix { address, rows, columns: depth.clone(), stride: depth };
        self.product(step, &Product::single(a, b), Family::Convolution, Vec::new());
        true
    }

    pub(super) fn cell_convolution(
        &mut self,
        step: &Step,
        conv: &Conv,
        weights: &Tensor,
        [cell, zero]: [i64; 2],
    ) -> Result<()> {
        let (window, dtype) = (self.window(step, conv, false), step.inputs[0].dtype);
        let ([_, down, across], [_, height, width]) = (window.strides, window.taps);
        let [filters, channels] = [0, 3].map(|axis| weights.shape()[axis] as i64);
        let taps = [1, (height + down - 1) / down, (width + across - 1) / across];
        let depth = taps[1] * taps[2] * cell;
        let mut spread = vec![0i8; (filters * depth) as usize];
        for (index, tap) in (0..).zip(weights.as_slice::<i8>()?.chunks_exact(channels as usize)) {
            let (filter, y, x) = (index / width / height, index / width % height, index % width);
            let start =
                filter * depth + (y / down * taps[2] + x / across) * cell + (y % down * across + x % across) * channels;
            spread[start as usize..][..tap.len()].copy_from_slice(tap);
        }
        let spread = Home::Constant(Some(Tensor::from_slice(&[spread.len()], &spread)?));
        let address = self.buffer(dtype, (filters * depth).into(), spread);
        let b = Matrix { address, rows: filters.into(), columns: depth.into(), stride: depth.into() };

        let input = [0, 1, 2].map(|axis| &window.output[axis] + (taps[axis] - 1));
        let (cells, source) = (&window.images * Size::product(&input), self.take_over_copy(step));
        let source = source.unwrap_or_else(|| self.strided(&step.inputs[0]));
        let address = self.buffer(dtype, &cells * cell, Home::Arena);
        let mut kernel = cells_kernel(&window, &source, [down, across, cell], &input, &address);
        let (x, store, zero) = match self.take_over_quantizer(&source.address, zero) {
            Some((floats, levels)) => (floats, format!("{}(p, to, values)", levels.storer(&mut kernel, false)), 0),
            None => (source.address, "store(to, values)".into(), zero),
        };
        kernel.define("STORE(to, values)", store).define("WATCH", "Unwatched");
        kernel.define_type("T", x.dtype).input("x", &x).int("zero", zero);
        let rows = &window.images * Size::product(&window.output);
        self.push_part(kernel, rows.clone(), false);

        let a = Matrix { address, rows: cells, columns: cell.into(), stride: cell.into() };
        let window = Window { input, taps, strides: [1; 3], before: [Size::ZERO; 3], after: [Size::ZERO; 3], ..window };
        self.product(
            step,
            &Product { rows, window: Some(window), ..Product::single(a, b) },
            Family::Convolution,
            Vec::new(),
        );
        Ok(())
    }
}
