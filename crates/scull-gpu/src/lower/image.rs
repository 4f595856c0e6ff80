//! Pooling, resizing and cropping.

use scull_compile::schedule::{Step, View};
use scull_ir::{Channel, CropResize, DType, Mapping, Pool, PoolKind, Resize, Sampling};

use super::Lowering;
use crate::plan::{Argument, Kernel, Size, Template};

/// One to three values per spatial axis as z, y and x, with `missing` for the axes that are not there.
pub fn three_axes<T: Clone>(values: impl IntoIterator<Item = T>, missing: T) -> [T; 3] {
    let values: Vec<T> = values.into_iter().collect();
    std::array::from_fn(|axis| (axis + values.len()).checked_sub(3).map_or(&missing, |index| &values[index]).clone())
}

/// A window's sizes, strides or dilations as z, y and x.
pub fn window_axes(values: &[usize]) -> [i64; 3] {
    three_axes(values.iter().map(|&value| value as i64), 1)
}

impl Lowering<'_> {
    pub(super) fn spatial(&self, view: &View) -> Vec<Size> {
        self.sizes(&view.shape[1..view.shape.len() - 1])
    }

    /// A kernel with one thread for each pack of each output pixel.
    pub(super) fn pixel_kernel(&self, template: Template, step: &Step) -> Kernel {
        let (x, output) = (self.matrix(&step.inputs[0]), self.matrix(&step.output));
        let width = self.epilogue_width(step, x.width().min(if output.address.dtype.is_byte() { 16 } else { 8 }));
        let packs = output.columns.divide_up(width);
        let mut kernel = Kernel::for_items(template, &(&output.rows * &packs));
        kernel.define_type("X", x.address.dtype).input("x", &x.address).int("x_stride", x.stride);
        kernel.int("rows", output.rows).divisor("packs", packs);
        self.add_epilogue(&mut kernel, step, width);
        kernel
    }

    /// Adaptive if `window` is `None`.
    pub(super) fn pool(&mut self, step: &Step, kind: PoolKind, window: Option<&Pool>) {
        let mut kernel = self.pixel_kernel(Template::Pool, step);
        let lowest =
            if step.inputs[0].dtype == DType::F64 { format!("{:e}", f64::MIN) } else { format!("{:e}f", f32::MIN) };
        kernel
            .define("ADAPTIVE", window.is_none())
            .define("AVERAGE", kind == PoolKind::Average)
            .define("LOWEST_FINITE", lowest);
        kernel.ints("in_sizes", &three_axes(self.spatial(&step.inputs[0]), Size::ONE));
        kernel.divisors("out_sizes", &three_axes(self.spatial(&step.output), Size::ONE));
        let [z, y, x] = window_axes(window.map_or(&[], |pool| &pool.kernel));
        kernel.define("TAPS_Z", z).define("TAPS_Y", y).define("TAPS_X", x);
        if let Some(pool) = window {
            kernel.ints("strides", &window_axes(&pool.strides).map(Size::Fixed));
            kernel.ints("dilations", &window_axes(&pool.dilations).map(Size::Fixed));
            kernel.ints("before", &three_axes(pool.pads.iter().map(|pad| self.size(pad.0)), Size::ZERO));
            kernel.ints("after", &three_axes(pool.pads.iter().map(|pad| self.size(pad.1)), Size::ZERO));
            kernel.int("count_padding", i64::from(pool.count_padding));
        }
        self.push_kernel(kernel);
    }

    pub(super) fn crop_resize(&mut self, step: &Step, channels: &[Channel]) {
        let (from, to) = (self.sizes(&step.inputs[0].shape), self.sizes(&step.output.shape));
        let items = Size::product(&to[..3]);
        let mut kernel = Kernel::for_items(Template::CropResize, &items);
        kernel.define("CHANNELS", channels.len()).define("MOST_SIDE", CropResize::MAX_SIDE);
        kernel.define("HAS_QUADS", step.inputs.len() > 1).define("HAS_WIDTHS", step.inputs.len() > 2);
        for (name, view) in ["pictures", "quads", "widths"].into_iter().zip(&step.inputs) {
            kernel.input(name, &self.address(view));
        }
        kernel.define_type("Out", step.output.dtype).output("out", &self.address(&step.output)).int("items", items);
        kernel.int("in_y", &from[1]).int("in_x", &from[2]).int("depth", &from[3]);
        kernel.divisor("out_y", &to[1]).divisor("out_x", &to[2]);
        kernel.array("sources", channels.iter().map(|channel| Argument::Int(Size::Fixed(channel.source as i64))));
        kernel.array("gains", channels.iter().map(|channel| Argument::Float(channel.gain)));
        kernel.array("offsets", channels.iter().map(|channel| Argument::Float(channel.offset)));
        self.push_kernel(kernel);
    }

    pub(super) fn resize(&mut self, step: &Step, resize: &Resize) {
        let spelled = |mapping: &Mapping| {
            let (formula, or_zero) = match *mapping {
                Mapping::Asymmetric => ("Asymmetric", false),
                Mapping::HalfPixel => ("HalfPixel", false),
                Mapping::HalfPixelOrZero => ("HalfPixel", true),
                Mapping::AlignCorners => ("AlignCorners", true),
                Mapping::Steps => ("Steps", false),
                Mapping::HalfSteps { fused, or_zero } => (if fused { "FusedHalfSteps" } else { "HalfSteps" }, or_zero),
                Mapping::CornerSteps => ("CornerSteps", true),
            };
            format!("{{Formula::{formula}, {or_zero}}}")
        };
        let mappings: Vec<String> = resize.mappings.iter().map(spelled).collect();
        let mut kernel = self.pixel_kernel(Template::Resize, step);
        kernel.define("AXES", mappings.len()).define("MAPPINGS", format!("{{{}}}", mappings.join(", ")));
        use Sampling::{Ceil, Floor, Linear, Round, RoundDown, RoundUp};
        kernel.switch("SAMPLING", &[Linear, Floor, Ceil, Round, RoundDown, RoundUp], resize.sampling);
        kernel.define("TIE", format!("{:e}f", Sampling::TIE));
        kernel.ints("in_sizes", &self.spatial(&step.inputs[0])).divisors("out_sizes", &self.spatial(&step.output));
        kernel.array("scales", resize.scales.iter().map(|scale| Argument::Float(scale.unwrap_or(0.0))));
        self.push_kernel(kernel);
    }
}
