//! A network's first convolution in 16 bits, straight from the picture.
//!
//! As a product it would need a copy of the picture, and then fetch each pixel once for every window that it lies in.

use scull_compile::schedule::Step;

use super::Lowering;
use crate::plan::{Cost, Family, Kernel, SharedMemory, Size, Strided, Template, Tunable, Window};

/// A block's warps, and each one's lines of sixteen pixels. The first two serve small and large pictures at first sight.
const GRIDS: [[i64; 2]; 4] = [[4, 1], [4, 2], [8, 2], [4, 4]];

impl Lowering<'_> {
    /// Gives false, and does nothing, unless the kernel takes this convolution.
    pub(super) fn stem(&mut self, step: &Step, window: &Window, weights: &Strided) -> bool {
        let ([_, down, across], [_, height, width], dtype) = (window.strides, window.taps, step.inputs[0].dtype);
        let filters = weights.shape[0].fixed().filter(|filters| filters % 8 == 0 && (8..=64).contains(filters));
        let adjacent =
            filters.map_or(0, |filters| self.epilogue_width(step, Size::Fixed(filters / 4).alignment().min(8)));
        let Some(filters) = filters.filter(|_| adjacent > 1 && across == 2 && down <= 2 && height.max(width) <= 8)
        else {
            return false;
        };
        // Every pixel has room for four channels, and a line of the window for whole steps of a product.
        let (run, slots) = ((width + 3) / 4 * 16, (filters + 15) / 16 * 16);
        let packed = self.spread_weights(weights, window, [height * run, run, 4], dtype);
        let source = self.take_over_copy(step).unwrap_or_else(|| self.strided(&step.inputs[0]));
        let mut variants = Vec::new();
        for (index, [warps, lines]) in GRIDS.into_iter().enumerate() {
            let (mut kernel, mut memory) = (Kernel::new(Template::Stem, 32 * warps), SharedMemory::default());
            let patch = [(warps * lines - 1) * down + height, 30 + run / 4];
            // Sixteen spare bytes keep the filters out of each other's banks.
            kernel.shared_memory(memory.region("Filters", 2 * height * run + 16, slots).region(
                "Lines",
                8 * patch[1],
                patch[0],
            ));
            // By the sums that a thread holds.
            let registers = match lines * slots / 2 {
                ..64 => 128,
                64..96 => 168,
                _ => 256,
            };
            let resident = (65536 / registers / kernel.threads)
                .min(self.target.shared_bytes / memory.bytes().fixed().unwrap_or(1));
            let counts = [window.output[1].divide_up(warps * lines), window.output[2].divide_up(16)];
            let tiles = &window.images * Size::product(&counts);
            kernel.blocks = tiles.min(resident * self.target.multiprocessors);
            kernel.define("BLOCKS", resident).define("LINES", lines).define("FILTERS", filters).define("RUN", run);
            kernel.define("TAPS_Y", height).define("TAPS_X", width).define("STRIDE_Y", down);
            kernel.define("CHANNELS", source.shape[3].fixed().unwrap_or(0)).define_type("T", dtype);
            kernel.define_type("X", source.address.dtype).input("x", &source.address).ints("strides", &source.strides);
            kernel.input("weights", &packed).int("tiles", &tiles);
            for (axis, name) in [(1, "y"), (2, "x")] {
                kernel
                    .divisor(&format!("tiles_{name}"), &counts[axis - 1])
                    .int(&format!("pad_{name}"), &window.before[axis]);
                kernel
                    .int(&format!("in_{name}"), &window.input[axis])
                    .int(&format!("out_{name}"), &window.output[axis]);
            }
            let watch = self.watch(&mut kernel, &source.address, &self.address(&step.inputs[0]));
            kernel.define("WATCH", watch.unwrap_or("Unwatched"));
            self.add_epilogue(&mut kernel, step, adjacent);
            let cost = if index == 0 { Cost::UpTo(tiles, 8 * self.target.multiprocessors) } else { Cost::Default };
            variants.push(self.variant(format!("stem-{warps}x{lines}"), kernel, index < 2, cost));
        }
        let sizes = [vec![window.images.clone(), filters.into(), weights.shape[2].clone()], window.sizes()].concat();
        let flops = [self.sizes(&step.output.shape), weights.shape[1..].into(), vec![2.into()]].concat();
        let description = format!("{} of a picture in {dtype} into {}", step.name(), step.output.dtype);
        self.push(
            variants,
            Some(Tunable { family: Family::Convolution, description, sizes, flops, libraries: Vec::new() }),
        );
        true
    }
}
