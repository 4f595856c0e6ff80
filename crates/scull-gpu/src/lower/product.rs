//! Matrix products, and the kernel variants that they share with convolutions.

use scull_compile::schedule::Step;
use scull_device::Element;
use scull_ir::DType;

use super::Lowering;
use super::f16x3::{GROUP, Parts};
use super::movement::Staging;
use super::phases::Phases;
use super::tiles::{f16x3_tiles, tiles};
use super::warpgroup::{Form, warpgroup_multiply};
use crate::plan::{
    Address, Argument, Cost, Engine, Family, Kernel, Mapped, Matrix, Operation, Problem, ProductCost, Size, Strided,
    Task, Template, Tile, Tunable, Variant, Window, widest,
};

/// `batches` products of `a [rows, depth]` and `b [columns, depth]`.
pub struct Product {
    /// One batch's matrix, or with a window its image as `[pixels, channels]`.
    pub a: Matrix,
    /// One batch's weights. Rows start on 16 bytes and are padded with zeros up to there. Bytes are signed, whatever their type.
    pub b: Matrix,
    pub rows: Size,
    pub batches: Size,
    /// From one batch to the next: the elements of `a` and of `b`, and the rows and the columns of the output.
    pub batch_steps: [Size; 4],
    pub window: Option<Window>,
    /// Set if the columns are the phases of a transposed convolution.
    pub phases: Option<Phases>,
}

/// A product, with its weights in parts if the tile takes them so.
type Operands<'a> = (&'a Product, Option<&'a Parts>);

impl Product {
    pub fn single(a: Matrix, b: Matrix) -> Self {
        Self {
            rows: a.rows.clone(),
            a,
            b,
            batches: Size::ONE,
            batch_steps: [Size::ZERO; 4],
            window: None,
            phases: None,
        }
    }

    /// A pair's second tile may lie wholly past the end.
    fn row_tiles(&self, tile: Tile) -> Size {
        self.rows.divide_up(tile.rows).round_up(tile.sharers())
    }

    fn tiles(&self, tile: Tile) -> Size {
        Size::product(&[self.row_tiles(tile), self.b.rows.divide_up(tile.columns), self.batches.clone()])
    }

    fn steps_over(&self, depth: &Size) -> Size {
        depth.divide_up(128 / self.a.address.dtype.size() as i64)
    }

    /// TMA starts each tap on a step of its own.
    fn steps(&self, tile: Tile) -> Size {
        match self.window.as_ref().filter(|_| tile.uses_tma()) {
            Some(window) => &self.steps_over(&self.a.columns) * window.taps.iter().product::<i64>(),
            None => self.steps_over(&self.b.columns),
        }
    }

    /// Whether TMA can load both operands.
    fn is_reachable(&self) -> bool {
        let Self { a, b, batches, .. } = self;
        let has_depth = b.columns.fixed().is_some_and(|depth| depth > 0);
        // With fewer channels than half a step, the engine would mostly copy zeros.
        let is_wide = a.columns.fixed().is_some_and(|channels| channels >= 4 * widest(a.address.dtype));
        let can_gather = self.window.as_ref().is_none_or(|window| is_wide && window.corners().is_some());
        *batches == Size::ONE && a.width() == widest(a.address.dtype) && has_depth && can_gather
    }
}

impl Lowering<'_> {
    pub(super) fn matmul(&mut self, step: &Step) {
        let b = self.strided(&step.inputs[1]);
        if b.shape.len() > 2 { self.batched_matmul(step, b) } else { self.matmul_by(step, &b) }
    }

    /// `b` is `[depth, columns]`.
    pub(super) fn matmul_by(&mut self, step: &Step, b: &Strided) {
        let (mut a, dtype) = (self.matrix(&step.inputs[0]), step.inputs[0].dtype);
        // The two depths are equal at run time, but only a fixed one lets weights be packed at load.
        if b.shape[0].fixed().is_some() {
            a.columns = b.shape[0].clone();
        }
        let padded = a.columns.round_up(widest(dtype));
        if a.width() * (dtype.size() as i64) < 4 {
            let staged = self.stage(&a.strided(), Staging { dtype, columns: padded.clone(), is_weights: false });
            a = Matrix { address: staged.address, rows: a.rows, columns: padded.clone(), stride: padded.clone() };
        }
        let weights = self.stage(&b.permuted(&[1, 0]), Staging { dtype, columns: padded.clone(), is_weights: true });
        let b =
            Matrix { address: weights.address, rows: b.shape[1].clone(), columns: a.columns.clone(), stride: padded };
        let operation = Operation::Matmul { a: a.clone(), b: b.clone(), output: self.matrix(&step.output) };
        self.product(step, &Product::single(a, b), Family::Matmul, vec![operation]);
    }

    /// Both operands become dense, with their broadcast axes written out.
    fn batched_matmul(&mut self, step: &Step, b: Strided) {
        let (mut a, dtype, rank) = (self.strided(&step.inputs[0]), step.inputs[0].dtype, b.shape.len());
        let batch = self.sizes(&step.output.shape[..rank - 2]);
        let (rows, columns, depth) =
            (a.shape[rank - 2].clone(), b.shape[rank - 1].clone(), a.shape[rank - 1].round_up(widest(dtype)));
        let mut b = b.permuted(&(0..rank - 2).chain([rank - 1, rank - 2]).collect::<Vec<_>>());
        if !(step.inputs[0].dense && a.shape[..rank - 2] == batch && a.width() == widest(dtype)) {
            a.shape[..rank - 2].clone_from_slice(&batch);
            a = self.stage(&a, Staging { dtype, columns: depth.clone(), is_weights: false });
        }
        b.shape[..rank - 2].clone_from_slice(&batch);
        let b = self.stage(&b, Staging { dtype, columns: depth.clone(), is_weights: true });
        let batch_steps = [&rows * &depth, &columns * &depth, rows.clone(), Size::ZERO];
        let matrix = |address, rows| Matrix { address, rows, columns: depth.clone(), stride: depth.clone() };
        let product = Product::single(matrix(a.address, rows), matrix(b.address, columns));
        self.product(
            step,
            &Product { batches: Size::product(&batch), batch_steps, ..product },
            Family::Matmul,
            Vec::new(),
        );
    }

    /// Adds a product's task. `operations` are the ways to put it to a library.
    pub(super) fn product(&mut self, step: &Step, product: &Product, family: Family, operations: Vec<Operation>) {
        let Product { a, b, rows, batches, window, phases, .. } = product;
        let element = self.element(a.address.dtype);
        let adjacent = phases.as_ref().map_or(&b.rows, |phases| &phases.filters);
        let width = self.epilogue_width(step, adjacent.alignment().min(8));
        let follows_product =
            self.plan.tasks.last().is_some_and(|task| task.variants.iter().any(|v| v.kernel.can_prefetch()));
        self.backwards = !(follows_product && self.backwards);
        let mut variants = Vec::from_iter(self.gemv_variant(step, product));
        // When the only row count is a small one, no other kernel needs compiling at load.
        let only_gemv = !variants.is_empty() && rows.fixed().is_some_and(|rows| rows <= 2);
        let parts = if only_gemv { None } else { self.weights_in_parts(step, product) };
        let upcoming = parts.as_ref().filter(|_| variants.is_empty()).map_or(b, |parts| &parts.matrix).address.clone();
        let mut menu = tiles(self.target, element, &b.rows, product.is_reachable());
        if parts.is_some() {
            // Only a short sum may be quicker in plain arithmetic.
            menu.retain(|&(_, eager)| eager && b.columns.fixed() <= Some(96));
            menu.iter_mut().for_each(|(_, eager)| *eager = false);
            let has_whole_groups = window.is_none() || a.columns.fixed().is_some_and(|channels| channels % GROUP == 0);
            menu.splice(..0, f16x3_tiles(self.target, &b.rows, product.is_reachable() && has_whole_groups));
        }
        for (tile, eager) in menu {
            let operands = (product, parts.as_ref().filter(|_| tile.f16x3));
            let kernel = match tile.engine {
                Engine::Persistent | Engine::Direct => self.persistent_kernel(step, operands, tile, width),
                _ => Some(self.tiled_kernel(step, operands, tile, width.min(widest(a.address.dtype).max(4)))),
            };
            if let Some(mut kernel) = kernel {
                self.scaling.as_ref().inspect(|scaling| scaling.add_padding_arguments(&mut kernel, window.as_ref()));
                kernel.int("backwards", i64::from(self.backwards)).field("overlaps", Argument::Overlap(Size::ZERO));
                let (tiles, steps) = (product.tiles(tile), product.steps(tile));
                let cost = ProductCost { tile, tiles, steps, shared_bytes: kernel.shared_bytes().unsplit(), element };
                variants.push(self.variant(tile.name(), kernel, eager && !only_gemv, Cost::Product(cost)));
            }
        }
        let mut sizes = vec![rows.clone(), b.rows.clone(), b.columns.clone(), batches.clone(), a.stride.clone()];
        sizes.extend(window.iter().flat_map(Window::sizes).chain(phases.iter().flat_map(Phases::sizes)));
        let method = if parts.is_some() {
            " as f16x3"
        } else if self.multiplies_float8() {
            " as e4m3"
        } else {
            ""
        };
        let description = format!("{} {element:?}{method} into {}", step.name(), step.output.dtype);
        // At f32's accuracy the libraries have only plain arithmetic.
        let operations = operations.into_iter().filter(|_| parts.is_none());
        let libraries = operations.flat_map(|operation| self.library_problems(step, element, operation)).collect();
        self.prefetch_in_previous_product(&upcoming);
        let flops = vec![2.into(), rows.clone(), b.rows.clone(), b.columns.clone(), batches.clone()];
        self.push(variants, Some(Tunable { family, description, sizes, flops, libraries }));
    }

    /// At a small batch, a product spends longer waiting for its weights than multiplying them. So the product
    /// before it has them brought to L2.
    fn prefetch_in_previous_product(&mut self, weights: &Address) {
        const MOST_BYTES: i64 = 8 << 20;
        let buffer = &self.plan.buffers[weights.buffer];
        let Some(elements) = buffer.elements.fixed().filter(|_| buffer.is_constant()) else { return };
        let bytes = (elements * weights.dtype.size() as i64).min(MOST_BYTES);
        let has_room = |task: &&mut Task| task.variants.iter().any(|variant| variant.kernel.can_prefetch());
        if let Some(previous) = self.plan.tasks.iter_mut().rfind(has_room) {
            previous.variants.iter_mut().for_each(|variant| variant.kernel.set_upcoming(weights, bytes));
        }
    }

    /// The operation with the epilogue fused, where a library can, and bare with our own kernel after it.
    pub(super) fn library_problems(&mut self, step: &Step, element: Element, operation: Operation) -> Vec<Problem> {
        let dtype = step.inputs[0].dtype;
        let mut bare = Problem::bare(element, operation);
        if step.output.dtype != dtype || self.levels.is_some() {
            return Vec::new();
        } else if step.epilogue.is_empty() {
            return vec![bare];
        }
        let mut problems = Vec::new();
        if let Some(simple) = self.simple_epilogue(step) {
            let output = self.matrix(&step.output);
            let bias = simple.bias.map(|bias| {
                let source = Strided::dense(self.address(&bias.view), vec![output.columns.clone()]);
                self.stage(&source, Staging { dtype, columns: output.columns.clone(), is_weights: false }).address
            });
            let residual = simple.residual.map(|residual| Matrix {
                address: self.address(&residual.view),
                stride: self.size(residual.stride),
                ..output.clone()
            });
            problems.push(Problem { bias, residual, ..Problem::bare(element, bare.operation.clone()) });
        }
        let finish = self.map_kernel(step, 2, Some(self.matrix(&step.output)));
        bare.finish = Some(self.variant("map", finish, false, Cost::Default));
        problems.push(bare);
        problems
    }

    fn gemv_variant(&mut self, step: &Step, product: &Product) -> Option<Variant> {
        let Product { a, b, rows, .. } = product;
        let width = a.width();
        let items = b.columns.divide_up(32 * width).fixed().filter(|items| (1..=16).contains(items))?;
        // Only the batch may count the rows, or they will hardly ever be few.
        let counts_batch = step.output.shape.iter().rev().skip(1).filter(|size| size.fixed() != Some(1)).count() <= 1;
        let plain = product.window.is_none()
            && self.scaling.is_none()
            && product.phases.is_none()
            && product.batches == Size::ONE
            && self.is_constant(&b.address);
        if !(plain && counts_batch && rows.fixed().is_none_or(|rows| rows <= 64)) {
            return None;
        }
        let mut kernel = Kernel::new(Template::Gemv, 128);
        let results = rows * &b.rows;
        kernel.blocks = results.divide_up(4);
        kernel.define("WIDTH", width).define("ITEMS", items).define_type("T", a.address.dtype);
        kernel.input("a", &a.address).int("a_stride", &a.stride).input("b", &b.address).int("b_stride", &b.stride);
        kernel.int("rows", rows).divisor("columns", &b.rows).int("depth", &b.columns);
        kernel.prefetch_upcoming(&b.address);
        self.add_epilogue(&mut kernel, step, 1);
        let limit = b.rows.fixed().map_or(0, |columns| (32 * self.target.multiprocessors / columns.max(1)).max(2));
        Some(self.variant("gemv", kernel, true, Cost::OnlyUpTo(rows.clone(), limit)))
    }

    fn tiled_kernel(&self, step: &Step, (product, parts): Operands, tile: Tile, width: i64) -> Kernel {
        let Product { a, b, batch_steps, phases, .. } = product;
        let (dtype, element) = (a.address.dtype, self.element(a.address.dtype));
        let mut kernel = product_kernel(Template::Gemm, (product, parts), tile, (element, self.multiplies_float8()));
        let slots = product.steps(tile).divide_up(Size::Split).min(tile.stages);
        kernel.blocks = &product.tiles(tile) * Size::Split;
        kernel.shared_memory(&tile.shared_memory(element, &slots)).define("BLOCKS", tile.blocks(element));
        kernel.define("WORKERS", tile.threads()).define("DIRECT", false);
        kernel
            .define("CLUSTERS", self.target.has_clusters())
            .int("b_constant", i64::from(self.is_constant(&b.address)));
        kernel.divisor("split", Size::Split);
        let mut batch_steps = batch_steps.clone();
        parts.inspect(|parts| batch_steps[1] = &b.rows * &parts.matrix.stride);
        for (name, size) in ["a_batch", "b_batch", "batch_rows", "batch_columns"].into_iter().zip(batch_steps) {
            kernel.int(name, size);
        }
        match phases {
            Some(phases) => phases.add_arguments(&mut kernel, a, b),
            None => _ = kernel.define("PHASE_AXES", 0).define("GAPS", 0),
        }
        if tile.engine == Engine::Tma {
            kernel.threads += 32;
        } else {
            let in_flight =
                tile.engine == Engine::Warpgroup && !tile.f16x3 && (tile.stages > 4 || tile.blocks(element) == 1);
            kernel.define("IN_FLIGHT", u8::from(in_flight)).define("A_BYTES", a.width() * dtype.size() as i64);
        }
        kernel.prefetch_upcoming(&b.address);
        self.add_epilogue(&mut kernel, step, width);
        kernel
    }

    fn persistent_kernel(&self, step: &Step, (product, parts): Operands, tile: Tile, width: i64) -> Option<Kernel> {
        let (is_direct, blocks) =
            (tile.engine == Engine::Direct, self.target.multiprocessors / tile.sharers() * tile.sharers());
        if width != 8
            || product.phases.is_some()
            || (tile.is_paired && !(self.target.has_clusters() && blocks > 0 && product.window.is_none()))
            || (is_direct && product.b.rows.fixed().is_none_or(|columns| columns % 32 != 0))
        {
            return None;
        }
        let element = self.element(product.a.address.dtype);
        let mut kernel =
            product_kernel(Template::GemmPersistent, (product, parts), tile, (element, self.multiplies_float8()));
        kernel.define("DIRECT", is_direct).blocks = product.tiles(tile).min(blocks);
        kernel.shared_memory(&tile.shared_memory(element, &tile.stages.into())).int("tiles", product.tiles(tile));
        self.add_epilogue(&mut kernel, step, width);
        Some(kernel)
    }
}

/// What the rows of `a` are.
#[derive(Debug, PartialEq)]
enum Rows {
    Matrix,
    Windows,
    TransposedWindows,
}

/// What both product kernels need: the tile, the sizes and the way to the operands.
fn product_kernel(
    template: Template,
    (product, parts): Operands,
    tile: Tile,
    (element, is_float8): (Element, bool),
) -> Kernel {
    let (Product { a, rows, .. }, b) = (product, parts.map_or(&product.b, |parts| &parts.matrix));
    let mut kernel = Kernel::new(template, tile.threads());
    parts.inspect(|parts| parts.add_arguments(&mut kernel, product));
    define_tile(&mut kernel, tile, a.address.dtype, is_float8);
    let rows_are = product.window.as_ref().map_or(Rows::Matrix, |window| match window.transposed {
        false => Rows::Windows,
        true => Rows::TransposedWindows,
    });
    kernel.switch("ROWS", &[Rows::Matrix, Rows::Windows, Rows::TransposedWindows], rows_are);
    kernel.int("rows", rows).int("columns", &b.rows).int("steps", product.steps(tile));
    kernel.divisor("row_tiles", product.row_tiles(tile)).divisor("column_tiles", b.rows.divide_up(tile.columns));
    if !tile.uses_tma() {
        kernel.input("a", &a.address).input("b", &b.address).int("a_stride", &a.stride).int("b_stride", &b.stride);
        kernel.int("depth", &product.b.columns);
        product.window.as_ref().inspect(|window| window.add_arguments(&mut kernel, &a.columns));
        return kernel;
    }
    let [mut a_map, mut b_map] = [(a, tile.rows), (b, tile.columns / tile.sharers())].map(|(matrix, rows)| {
        let (shape, strides) = (vec![matrix.columns.clone(), matrix.rows.clone()], vec![matrix.stride.clone()]);
        Mapped { element, address: matrix.address.clone(), shape, strides, rows: [rows as u32, 1, 1, 1], windows: None }
    });
    if tile.engine == Engine::Direct {
        // A lane's sums are pairs that lie eight columns apart. Read in this order, its four pairs in every 32 are adjacent.
        b_map.shape = vec![b.columns.clone(), 2.into(), 4.into(), 4.into(), b.rows.divide_up(32)];
        (b_map.strides, b_map.rows) =
            ([1, 8, 2, 32].map(|rows| &b.stride * rows).into(), [2, 4, 4, b_map.rows[0] / 32]);
    }
    if let Some(window) = &product.window {
        window.add_tma_arguments(&mut kernel, &mut a_map);
        kernel.divisor("steps_per_tap", product.steps_over(&a.columns)).int("channels", &a.columns);
    }
    kernel.field("a", Argument::Map(Box::new(a_map))).field("b", Argument::Map(Box::new(b_map)));
    kernel
}

fn define_tile(kernel: &mut Kernel, tile: Tile, dtype: DType, is_float8: bool) {
    kernel.define("TILE_ROWS", tile.rows).define("TILE_COLUMNS", tile.columns).define("STAGES", tile.stages);
    kernel
        .define("PAIRED", tile.is_paired)
        .define("TMA", tile.uses_tma())
        .define("F16X3", u8::from(tile.f16x3))
        .define_type("T", dtype);
    kernel.define("INTEGERS", u8::from(dtype.is_byte() && !is_float8)).define("FLOAT8", is_float8);
    kernel.switch("ENGINE", &[Engine::Plain, Engine::Warp, Engine::Warpgroup], tile.engine.min(Engine::Warpgroup));
    if tile.engine >= Engine::Warpgroup {
        let form = if is_float8 { Form::Float8 } else { Form::Shared };
        let (form, dtype) = if tile.f16x3 { (Form::Held, DType::F16) } else { (form, dtype) };
        kernel.code(&warpgroup_multiply(form, tile.columns, dtype));
    }
}
