//! Steps that move or combine single elements, and the copies that put operands in the form a kernel needs.

use scull_compile::schedule::{Step, View};
use scull_device::Element;
use scull_ir::{DType, Dim, Op, PadMode};

use super::Lowering;
use super::epilogue::{binary_function, unary_call};
use crate::plan::{Argument, Home, Kernel, Size, Strided, Template, computed, widest};

/// That of a 2-D convolution's weights.
const PACKING_RANK: usize = 4;

/// The layout of a staged copy: dense, with the last axis padded with zeros to `columns`.
pub struct Staging {
    pub dtype: DType,
    pub columns: Size,
    /// Whether it is the weights of a product. Each entry of the first axis then starts on 16 bytes, with zeros in
    /// between if it is constant.
    pub is_weights: bool,
}

#[derive(Debug, PartialEq)]
enum Padding {
    Constant,
    Reflect,
    Edge,
}

impl Lowering<'_> {
    pub(super) fn copy_step(&mut self, step: &Step) {
        let views = [&step.inputs[0], &step.output];
        let [source, target] = if views.iter().all(|view| view.dense) {
            views.map(|view| Strided::dense(self.address(view), vec![Size::product(&self.sizes(&view.shape))]))
        } else if views.iter().all(|view| view.row_stride.is_some()) {
            views.map(|view| self.matrix(view).strided())
        } else {
            views.map(|view| self.strided(view))
        };
        self.push_kernel(self.copy_kernel(&source, &target, false));
    }

    /// A copy of `source`, made once at load if it is constant, and otherwise just before the current step.
    pub(super) fn stage(&mut self, source: &Strided, staging: Staging) -> Strided {
        let is_constant = self.is_fixed_constant(source) && staging.columns.fixed().is_some();
        let mut shape = source.shape.clone();
        shape.pop();
        shape.push(staging.columns);
        let mut target = Strided::dense(source.address.clone(), shape);
        if staging.is_weights {
            target.strides[0] = target.strides[0].round_up(widest(staging.dtype));
        }
        let is_same = |(from, to): &&(Strided, Strided)| {
            from == source
                && (to.address.dtype, &to.shape, &to.strides) == (staging.dtype, &target.shape, &target.strides)
        };
        let rounds = staging.is_weights && self.rounds_weights(staging.dtype);
        if let Some((_, known)) = self.packed.get(&(source.address.buffer, rounds)).into_iter().flatten().find(is_same)
        {
            return known.clone();
        }
        let elements = &target.shape[0] * &target.strides[0];
        target.address =
            self.buffer(staging.dtype, elements.clone(), if is_constant { Home::Packed } else { Home::Arena });
        self.push_staging(self.copy_kernel(source, &target, rounds), is_constant, &elements);
        if is_constant {
            self.packed.entry((source.address.buffer, rounds)).or_default().push((source.clone(), target.clone()));
        }
        target
    }

    /// Whether a view holds the same items for every input.
    pub(super) fn is_fixed_constant(&self, view: &Strided) -> bool {
        let mut sizes = view.shape.iter().chain(&view.strides).chain([&view.address.offset]);
        self.is_constant(&view.address) && sizes.all(|size| size.fixed().is_some())
    }

    pub(super) fn rounds_weights(&self, dtype: DType) -> bool {
        self.element(dtype) == Element::Tf32
    }

    pub(super) fn push_staging(&mut self, copy: Kernel, at_load: bool, elements: &Size) {
        if at_load {
            let variant = self.only_variant(copy);
            self.plan.packing.push(variant);
        } else {
            self.push_part(copy, elements.clone(), false);
        }
    }

    /// The two have one shape, but for the last axis, where `target` may be longer and gets zeros.
    pub(super) fn copy_kernel(&self, source: &Strided, target: &Strided, round_to_tf32: bool) -> Kernel {
        let last = target.shape.len() - 1;
        let mut axes: Vec<usize> = (0..last).filter(|&axis| target.shape[axis] != Size::ONE).collect();
        // A lone item is no axis to pack along.
        axes.extend((target.shape[last] != Size::ONE || axes.is_empty()).then_some(last));
        let (mut source, mut target) = (source.permuted(&axes), target.permuted(&axes));
        let mut width = target.width();
        // A copy that runs once takes far less time than its compilation, so all such get one of two forms.
        let is_once = self.is_constant(&target.address);
        if is_once {
            for view in [&mut source, &mut target] {
                let missing = PACKING_RANK.saturating_sub(view.shape.len());
                view.shape.splice(..0, vec![Size::ONE; missing]);
                view.strides.splice(..0, vec![Size::ZERO; missing]);
            }
            width = if width == widest(target.address.dtype) { width } else { 1 };
        }
        let last = target.shape.len() - 1;
        let packed_reads = !is_once
            && source.width() >= width.min(widest(source.address.dtype))
            && source.shape[last].alignment() >= width;

        let mut order: Vec<usize> = (0..=last).collect();
        if let Some(adjacent) = source.strides.iter().rposition(|stride| *stride == Size::ONE).filter(|_| !is_once) {
            order[adjacent..].rotate_left(1);
        }
        let mut packs = target.clone();
        packs.shape[last] = target.shape[last].divide_up(width);
        let packs = packs.permuted(&order);
        let mut kernel = strided_kernel(Template::Copy, &packs.shape, &packs);
        kernel.define("V", width).define("PACKED_READS", packed_reads).define("ROUND_TO_TF32", round_to_tf32);
        kernel.define("PACK_AXIS", order.iter().position(|&axis| axis == last).unwrap_or(last));
        kernel.define_type("X", source.address.dtype).input("x", &source.address);
        kernel.ints("x_strides", &source.permuted(&order).strides).int("filled", &source.shape[last]);
        let watch = self.watch(&mut kernel, &source.address, &target.address).unwrap_or("Unwatched");
        kernel.define("WATCH", watch).define("IS_MASK", self.is_mask(&target.address));
        kernel
    }

    /// A view of any rank as one of rank 1 or more.
    fn strided_or_single(&self, view: &View) -> Strided {
        let strided = self.strided(view);
        if view.shape.is_empty() { Strided::dense(strided.address, vec![Size::ONE]) } else { strided }
    }

    pub(super) fn elementwise(&mut self, step: &Step, op: &Op) {
        let views: Vec<&View> = step.operands.iter().map(|operand| &operand.view).collect();
        let function = |kernel: &mut Kernel| match op {
            Op::Unary(function) => unary_call(kernel, *function, "A", "a", "number"),
            Op::Binary(function) => format!("{}(a, b)", binary_function(*function)),
            Op::Select => "(B)(a ? b : c)".into(),
            _ => "a".into(),
        };
        self.elementwise_kernel(step, &views, function, [0, views.len() - 1].map(|index| computed(views[index].dtype)));
    }

    /// The first operand is read as the type `a`, and the others as `b`.
    pub(super) fn elementwise_kernel(
        &mut self,
        step: &Step,
        views: &[&View],
        function: impl FnOnce(&mut Kernel) -> String,
        [a, b]: [DType; 2],
    ) {
        let output = self.strided_or_single(&step.output);
        let mut kernel = strided_kernel(Template::Elementwise, &output.shape, &output);
        for (index, name) in ["a", "b", "c"].into_iter().enumerate() {
            let operand = self.strided_or_single(views[index.min(views.len() - 1)]);
            kernel.input(name, &operand.address).ints(&format!("{name}_strides"), &operand.strides);
        }
        let function = function(&mut kernel);
        kernel.define("FUNCTION", function).define_type("A", a).define_type("B", b);
        self.push_kernel(kernel);
    }

    pub(super) fn pad(&mut self, step: &Step, pads: &[(Dim, Dim)], mode: PadMode) {
        let (x, output) = (self.strided_or_single(&step.inputs[0]), self.strided_or_single(&step.output));
        let mut before: Vec<Size> = pads.iter().map(|&(before, _)| self.size(before)).collect();
        before.resize(x.shape.len(), Size::ZERO);
        let (mode, value) = match mode {
            PadMode::Constant(value) => (Padding::Constant, value),
            PadMode::Reflect => (Padding::Reflect, 0.0),
            PadMode::Edge => (Padding::Edge, 0.0),
        };
        let mut kernel = strided_kernel(Template::Pad, &output.shape, &output);
        kernel.switch("MODE", &[Padding::Constant, Padding::Reflect, Padding::Edge], mode);
        kernel.input("x", &x.address).ints("x_strides", &x.strides).ints("in_sizes", &x.shape);
        kernel.ints("before", &before).field("value", Argument::Double(value));
        self.push_kernel(kernel);
    }

    pub(super) fn gather(&mut self, step: &Step, axis: usize, by_element: bool) {
        let (mut data, indices) = (self.strided(&step.inputs[0]), self.strided(&step.inputs[1]));
        let (size, mut output) = (data.shape[axis].clone(), self.strided(&step.output));
        if data.address.dtype != output.address.dtype {
            let columns = data.shape[data.shape.len() - 1].clone();
            data = self.stage(&data, Staging { dtype: output.address.dtype, columns, is_weights: false });
        }
        let (stride, mut lookups) = (data.strides[axis].clone(), indices.strides);
        let mut width = 1;
        if by_element {
            data.strides[axis] = Size::ZERO;
        } else {
            // All three are dense, so the axes before, of and after the indices each merge into one.
            let [outer, count, inner] =
                [&data.shape[..axis], &indices.shape, &data.shape[axis + 1..]].map(Size::product);
            data.strides = vec![&size * &inner, Size::ZERO, Size::ONE];
            (output, lookups) =
                (Strided::dense(output.address, vec![outer, count, inner]), vec![Size::ZERO, Size::ONE, Size::ZERO]);
            width = output.width().min(data.address.offset.alignment());
        }
        let mut shape = output.shape.clone();
        let packs = shape.pop().map(|columns| columns.divide_up(width));
        shape.extend(packs);
        let mut kernel = strided_kernel(Template::Gather, &shape, &output);
        kernel.define("V", width).define_type("X", data.address.dtype);
        kernel.input("x", &data.address).ints("x_strides", &data.strides).int("size", size).int("stride", stride);
        kernel.input("indices", &indices.address).ints("index_strides", &lookups);
        self.add_fault_report(&mut kernel);
        self.push_kernel(kernel);
    }

    /// Counts up from zero unless `values` lists the elements.
    pub(super) fn sequence(&mut self, step: &Step, values: &[Dim]) {
        let items = self.size(step.output.columns());
        let mut kernel = Kernel::for_items(Template::Sequence, &items);
        kernel.define("LISTED", !values.is_empty()).output("out", &self.address(&step.output)).int("items", items);
        if !values.is_empty() {
            kernel.array("values", self.sizes(values).into_iter().map(Argument::Long));
        }
        self.push_kernel(kernel);
    }
}

/// A kernel with one thread for each position in `shape`.
fn strided_kernel(template: Template, shape: &[Size], output: &Strided) -> Kernel {
    let items = Size::product(shape);
    let mut kernel = Kernel::for_items(template, &items);
    kernel.define("RANK", shape.len()).define_type("Out", output.address.dtype).int("items", items);
    kernel.divisors("shape", shape).output("out", &output.address).ints("out_strides", &output.strides);
    kernel
}
