//! Convolutions: depthwise ones directly, and all others as products.

use scull_compile::schedule::{Action, Place, Step};
use scull_ir::{Conv, DType};

use super::Lowering;
use super::image::{three_axes, window_axes};
use super::movement::Staging;
use super::phases::Phases;
use super::product::Product;
use crate::plan::{
    Address, Cost, Family, Home, Kernel, Mapped, Matrix, Operation, Problem, Size, Strided, Template, Tunable, Variant,
    Window, widest,
};

const AXES: [&str; 3] = ["z", "y", "x"];

impl Window {
    /// What tells two problems of one name apart.
    pub fn sizes(&self) -> Vec<Size> {
        let fixed = [self.strides, self.dilations].into_iter().flatten().map(Size::Fixed);
        let lists: Vec<Size> =
            [&self.input, &self.before, &self.after].into_iter().flatten().cloned().chain(fixed).collect();
        lists.chunks(3).flat_map(|list| &list[3 - self.axes..]).cloned().collect()
    }

    fn is_pointwise(&self) -> bool {
        let is_unpadded = self.before.iter().chain(&self.after).all(|pad| *pad == Size::ZERO);
        self.taps == [1; 3] && self.strides == [1; 3] && is_unpadded
    }

    /// For loads by the block's threads.
    pub(super) fn add_arguments(&self, kernel: &mut Kernel, channels: &Size) {
        kernel.divisor("taps_x", self.taps[2]);
        kernel.define("VOLUME", self.axes == 3).divisor("channels", channels).divisor("taps_y", self.taps[1]);
        for (axis, name) in AXES.into_iter().enumerate() {
            kernel.int(&format!("in_{name}"), &self.input[axis]).divisor(&format!("out_{name}"), &self.output[axis]);
            kernel
                .int(&format!("pad_{name}"), &self.before[axis])
                .divisor(&format!("stride_{name}"), self.strides[axis]);
            kernel.int(&format!("dilation_{name}"), self.dilations[axis]);
        }
    }

    /// These windows as [`Mapped::windows`], if TMA can walk them.
    pub(super) fn corners(&self) -> Option<[[i32; 2]; 3]> {
        let crops = self.before.iter().chain(&self.after).any(|pad| pad.fixed().is_some_and(|pad| pad < 0));
        if self.transposed || crops || self.axes == 3 || self.strides.iter().any(|&stride| stride > 8) {
            return None;
        }
        let mut lists = [[0; 2]; 3];
        for (index, axis) in [2, 1].into_iter().enumerate() {
            let reach = i8::try_from((self.taps[axis] - 1) * self.dilations[axis]).ok()?;
            let values =
                [-self.before[axis].fixed()?, self.after[axis].fixed()? - i64::from(reach), self.strides[axis]];
            for (list, value) in lists.iter_mut().zip(values) {
                list[index] = i8::try_from(value).ok()?.into();
            }
        }
        Some(lists)
    }

    /// For loads by TMA. Turns the map of the image's pixels into one of its windows.
    pub(super) fn add_tma_arguments(&self, kernel: &mut Kernel, map: &mut Mapped) {
        for (axis, name) in AXES.into_iter().enumerate().skip(1) {
            kernel.divisor(&format!("out_{name}"), &self.output[axis]).int(&format!("pad_{name}"), &self.before[axis]);
            kernel.int(&format!("stride_{name}"), self.strides[axis]);
            kernel.int(&format!("dilation_{name}"), self.dilations[axis]);
        }
        kernel.divisor("taps_x", self.taps[2]);
        let [_, height, width] = self.input.clone();
        let line = &map.strides[0] * &width;
        map.strides.extend([line.clone(), &line * &height]);
        map.shape = vec![map.shape[0].clone(), width, height, self.images.clone()];
        map.windows = self.corners();
    }

    fn depthwise_kernel(&self, x: &Matrix, width: i64, run: i64) -> Kernel {
        let (packs, runs) = (x.columns.divide_up(width), self.output[2].divide_up(run));
        let items = &(&self.images * Size::product(&self.output[..2])) * (&runs * &packs);
        let mut kernel = Kernel::new(Template::Depthwise, 128);
        kernel.blocks = items.divide_up(kernel.threads);
        kernel.define("RUN", run).define("VOLUME", self.axes == 3).define_type("T", x.address.dtype);
        kernel.define("TAPS_Z", self.taps[0]).define("TAPS_Y", self.taps[1]).define("TAPS_X", self.taps[2]);
        kernel.define("STRIDE_X", self.strides[2]).define("DILATION_X", self.dilations[2]);
        kernel.input("x", &x.address).int("x_stride", &x.stride).int("channels", &x.columns);
        kernel.int("items", items).divisor("packs", packs).divisor("runs", runs).int("out_x", &self.output[2]);
        for (axis, name) in AXES.into_iter().enumerate() {
            kernel.int(&format!("in_{name}"), &self.input[axis]).int(&format!("pad_{name}"), &self.before[axis]);
            if axis < 2 {
                kernel.divisor(&format!("out_{name}"), &self.output[axis]);
                kernel.int(&format!("stride_{name}"), self.strides[axis]);
                kernel.int(&format!("dilation_{name}"), self.dilations[axis]);
            }
        }
        kernel
    }
}

impl Lowering<'_> {
    pub(super) fn convolution(&mut self, step: &Step, conv: &Conv, transposed: bool) {
        let (weights, groups, dtype) = (self.strided(&step.inputs[1]), conv.groups as i64, step.inputs[0].dtype);
        let window = self.window(step, conv, transposed);
        let (filters, channels) = (weights.shape[0].clone(), weights.shape[weights.shape.len() - 1].clone());
        let taps: i64 = window.taps.iter().product();
        let weights = Strided::dense(weights.address, vec![filters.clone(), taps.into(), channels.clone()]);
        if groups > 1 && !transposed && filters == Size::Fixed(groups) && channels == Size::ONE {
            return self.depthwise(step, &window, &weights);
        }
        let reads_picture = (groups, window.axes, window.dilations, transposed) == (1, 2, [1; 3], false)
            && channels.fixed().is_some_and(|channels| (1..=4).contains(&channels))
            && (dtype.size() == 2 && self.target.has_tensor_cores_for(self.element(dtype)))
            && self.is_fixed_constant(&weights);
        if reads_picture && (self.stem(step, &window, &weights) || self.patch_convolution(step, &window, &weights)) {
            return;
        }
        let (is_constant, columns) = (self.is_fixed_constant(&weights), filters.divide_up(groups));
        // Only packed weights start out as zeros, which a phase with fewer taps than the others needs.
        let fills_phases = (0..3).all(|axis| window.taps[axis] % window.strides[axis] == 0);
        let phases = (transposed && (is_constant || fills_phases)).then(|| Phases::new(&window, &columns)).flatten();
        let gathered = phases.as_ref().map_or(&window, |phases| &phases.window).clone();

        // Weights that change are padded by a copy, which knows nothing of the taps and so needs whole packs.
        let least_bytes = match (is_constant, gathered.is_pointwise()) {
            (false, _) => 16,
            (true, true) => 4,
            (true, false) => 8,
        };
        let a = self.loadable_image(step, groups, &channels, least_bytes);
        let staging = |is_weights| Staging { dtype, columns: a.columns.clone(), is_weights };
        let b = if let Some(phases) = &phases {
            self.phase_weights(&weights.address, (phases, window.taps), [&groups.into(), &channels, &a.columns], dtype)
        } else {
            let Strided { address, strides, .. } = self.stage(&weights, staging(true));
            Matrix { address, rows: columns.clone(), columns: &a.columns * taps, stride: strides[0].clone() }
        };

        let (output, mut operations) = (self.matrix(&step.output), Vec::new());
        if window.is_pointwise() && groups == 1 {
            operations.push(Operation::Matmul { a: a.clone(), b: b.clone(), output: output.clone() });
        }
        let for_library = if transposed {
            // cuDNN reads these as `[channel, tap.., filter of the group]`.
            let shape = vec![groups.into(), columns.clone(), taps.into(), channels.clone()];
            let source = Strided::dense(weights.address.clone(), shape).permuted(&[0, 3, 2, 1]);
            let staging = Staging { dtype, columns: columns.clone(), is_weights: false };
            (is_constant && a.columns == channels).then(|| self.stage(&source, staging).address)
        } else if b.stride == b.columns {
            Some(b.address.clone())
        } else {
            // cuDNN wants no gaps between filters, which only very narrow ones have.
            Some(self.stage(&weights, staging(false)).address)
        };
        operations.extend(for_library.map(|weights| Operation::Convolution {
            x: a.clone(),
            weights,
            output,
            window: Box::new(window),
            groups,
        }));
        let batch_steps = [a.columns.clone(), &b.rows * &b.stride, Size::ZERO, columns];
        let rows =
            if gathered.is_pointwise() { a.rows.clone() } else { &gathered.images * Size::product(&gathered.output) };
        let window = (!gathered.is_pointwise()).then_some(gathered);
        let product = Product { a, b, rows, batches: groups.into(), batch_steps, window, phases };
        self.product(step, &product, Family::Convolution, operations);
    }

    pub(super) fn window(&self, step: &Step, conv: &Conv, transposed: bool) -> Window {
        let kernel = &step.inputs[1].shape[1..=conv.strides.len()];
        Window {
            axes: conv.strides.len(),
            images: self.size(step.output.shape[0]),
            input: three_axes(self.spatial(&step.inputs[0]), Size::ONE),
            output: three_axes(self.spatial(&step.output), Size::ONE),
            taps: three_axes(kernel.iter().filter_map(|taps| taps.fixed()), 1),
            strides: window_axes(&conv.strides),
            dilations: window_axes(&conv.dilations),
            before: three_axes(conv.pads.iter().map(|pad| self.size(pad.0)), Size::ZERO),
            after: three_axes(conv.pads.iter().map(|pad| self.size(pad.1)), Size::ZERO),
            transposed,
        }
    }

    /// The first group of the step's input, with channels padded if it could not be loaded `least_bytes` at a time.
    fn loadable_image(&mut self, step: &Step, groups: i64, channels: &Size, least_bytes: i64) -> Matrix {
        let x = Matrix { columns: channels.clone(), ..self.matrix(&step.inputs[0]) };
        let (dtype, item_bytes) = (x.address.dtype, x.address.dtype.size() as i64);
        if x.width() * item_bytes >= least_bytes && !(channels.fixed() == Some(3) && item_bytes == 4) {
            return x;
        }
        let narrow = least_bytes <= 8 && channels.fixed().is_some_and(|channels| channels * item_bytes <= 8);
        let columns = channels.round_up(if narrow { 8 / item_bytes } else { widest(dtype) });
        let source = (groups == 1).then(|| self.take_over_copy(step)).flatten().unwrap_or_else(|| Strided {
            address: x.address.clone(),
            shape: vec![x.rows.clone(), groups.into(), channels.clone()],
            strides: vec![x.stride.clone(), channels.clone(), Size::ONE],
        });
        let staged = self.stage(&source, Staging { dtype, columns: columns.clone(), is_weights: false });
        Matrix { address: staged.address, rows: x.rows, stride: &columns * groups, columns }
    }

    /// If the last task only copied this step's input into place, removes it and gives what it read. So an image
    /// changes its layout, type and channel count in one pass.
    pub(super) fn take_over_copy(&mut self, step: &Step) -> Option<Strided> {
        let (last, input) = (self.plan.tasks.last()?, &step.inputs[0]);
        let is_private =
            self.uses[input.buffer.0] == 2 && matches!(self.schedule.buffers[input.buffer.0].place, Place::Arena);
        let source = (last.step.action == Action::Copy && last.step.output == *input && is_private)
            .then(|| self.strided(&last.step.inputs[0]))?;
        self.plan.tasks.pop();
        Some(source)
    }

    /// Packs 2-D weights of `[filters, taps, channels]` with these strides from filter to filter, down and across, and zeros between.
    pub(super) fn spread_weights(
        &mut self,
        weights: &Strided,
        window: &Window,
        strides: [i64; 3],
        dtype: DType,
    ) -> Address {
        let shape =
            vec![weights.shape[0].clone(), window.taps[1].into(), window.taps[2].into(), weights.shape[2].clone()];
        let (elements, from) = (&shape[0] * strides[0], Strided::dense(weights.address.clone(), shape.clone()));
        let strides = strides.into_iter().chain([1]).map(Size::Fixed).collect();
        let to = Strided { address: self.buffer(dtype, elements.clone(), Home::Packed), shape, strides };
        self.push_staging(self.copy_kernel(&from, &to, false), true, &elements);
        to.address
    }

    /// `weights` are `[channels, taps, 1]`.
    fn depthwise(&mut self, step: &Step, window: &Window, weights: &Strided) {
        /// Channels and pixels per thread. The first is within a fifth of the best at most sizes.
        const SHARES: [(i64, i64); 6] = [(4, 2), (4, 1), (2, 2), (2, 4), (4, 4), (8, 2)];
        let x = Matrix { columns: weights.shape[0].clone(), ..self.matrix(&step.inputs[0]) };
        let staging = Staging { dtype: x.address.dtype, columns: x.columns.clone(), is_weights: false };
        let libraries = self.depthwise_problems(step, &x, window, weights);
        let weights = self.stage(&weights.permuted(&[1, 0]), staging).address;
        let widest = self.epilogue_width(step, x.width());
        let long_runs = window.dilations[2] == 1 && window.strides[2] <= 2 && window.taps[2] <= 9;
        let mut variants: Vec<Variant> = Vec::new();
        for (width, run) in SHARES {
            let (width, run) = (widest.min(width), if long_runs { run } else { 1 });
            let name = format!("depthwise-{width}x{run}");
            if variants.iter().all(|variant| variant.name != name) {
                let mut kernel = window.depthwise_kernel(&x, width, run);
                kernel.define("CONSTANT_WEIGHTS", self.is_constant(&weights)).input("weights", &weights);
                self.add_epilogue(&mut kernel, step, width);
                variants.push(self.variant(name, kernel, variants.is_empty(), Cost::Default));
            }
        }
        let sizes = [vec![window.images.clone(), x.columns.clone()], window.sizes()].concat();
        let into =
            if step.output.dtype == x.address.dtype { String::new() } else { format!(" into {}", step.output.dtype) };
        let description = format!("{} {}{into}", step.name(), x.address.dtype);
        let flops = [self.sizes(&step.output.shape), window.taps.map(Size::Fixed).into(), vec![2.into()]].concat();
        self.push(variants, Some(Tunable { family: Family::Convolution, description, sizes, flops, libraries }));
    }

    fn depthwise_problems(&mut self, step: &Step, x: &Matrix, window: &Window, weights: &Strided) -> Vec<Problem> {
        let Some(groups) = x.columns.fixed().filter(|_| self.is_fixed_constant(weights)) else { return Vec::new() };
        let (dtype, columns) = (x.address.dtype, Size::product(&weights.shape));
        let flat = Strided::dense(weights.address.clone(), vec![columns.clone()]);
        let weights = self.stage(&flat, Staging { dtype, columns, is_weights: false }).address;
        let (x, output) = (Matrix { columns: Size::ONE, ..x.clone() }, self.matrix(&step.output));
        let operation = Operation::Convolution { x, weights, output, window: Box::new(window.clone()), groups };
        self.library_problems(step, self.element(dtype), operation)
    }
}
