//! A schedule lowered to kernels, still for any shape. Making one needs no GPU.

mod fault;
mod kernel;
mod library;
mod shared;
mod size;
mod table;
mod target;
mod tile;
mod views;

use std::sync::{Arc, OnceLock};

use scull_compile::schedule::Step;
use scull_ir::{DType, Tensor};

pub use self::fault::FaultRecord;
pub use self::kernel::{Argument, Kernel, Mapped, Prepared, Source, Template, c_type, computed, lay_out};
pub use self::library::{Call, Linalg, Operation, Problem};
pub use self::shared::SharedMemory;
pub use self::size::{Scope, Size, division_constants};
pub use self::table::{Table, TableBuilder};
pub use self::target::Target;
pub use self::tile::{Engine, ProductCost, Tile};
pub use self::views::{Address, Matrix, Strided, Window, widest};

/// Of every buffer, in bytes.
pub const ALIGNMENT: usize = 256;
/// Kernels index with 32-bit integers, and a grid's spare threads count on a little past the end.
pub const MOST_ELEMENTS: i64 = (1 << 31) - (1 << 20);
/// A reduction is cut into parts only while it has fewer blocks than this, which bounds the counters it needs.
pub const MOST_COUNTERS: i64 = 1024;

#[derive(Default)]
pub struct Plan {
    /// The schedule's buffers, then those that lowering added.
    pub buffers: Vec<Buffer>,
    pub sources: Vec<Source>,
    /// Copies that pack constants, run once at load. Each reads one constant and writes one packed buffer.
    pub packing: Vec<Variant>,
    pub tasks: Vec<Task>,
    /// By task: the buffers that it may touch, each once.
    pub touched: Vec<Vec<usize>>,
    pub table: Table,
}

impl Plan {
    /// Completes the table with what a shape needs at first sight.
    pub fn tabulate(&mut self, mut builder: TableBuilder) {
        self.buffers.iter_mut().for_each(|buffer| builder.absorb(&mut buffer.elements));
        for task in &mut self.tasks {
            builder.absorb(&mut task.outputs);
            for Variant { kernel, cost, .. } in task.variants.iter_mut().filter(|variant| variant.eager) {
                let mut sizes = match cost {
                    Cost::UpTo(size, _) | Cost::OnlyUpTo(size, _) | Cost::OnlyFrom(size, _) => vec![size],
                    Cost::Default | Cost::Clusters(_) => Vec::new(),
                    Cost::Product(cost) => vec![&mut cost.tiles, &mut cost.steps, &mut cost.shared_bytes],
                };
                sizes.extend(kernel.sizes_mut());
                sizes.into_iter().for_each(|size| builder.absorb(size));
            }
        }
        self.table = builder.table;
    }
}

pub struct Buffer {
    pub dtype: DType,
    pub elements: Size,
    pub home: Home,
    /// The first and last task that use it.
    pub lifetime: Option<(usize, usize)>,
}

pub enum Home {
    Input(usize),
    Output(usize),
    Arena,
    /// The data is dropped once it is on the device.
    Constant(Option<Tensor>),
    Packed,
}

impl Buffer {
    pub fn is_constant(&self) -> bool {
        matches!(self.home, Home::Constant(_) | Home::Packed)
    }
}

/// One launch of a run, with the ways to do it.
pub struct Task {
    /// The step that it serves.
    pub step: Arc<Step>,
    /// Whether it only serves the step's main task, such as by rearranging or sorting an operand.
    pub is_staging: bool,
    /// It is skipped when this is zero.
    pub outputs: Size,
    pub variants: Vec<Variant>,
    pub tunable: Option<Tunable>,
    /// Takes the place of the variants where its library is there.
    pub linalg: Option<Box<Linalg>>,
}

/// Which tuning and TF32 settings apply.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Family {
    Convolution,
    /// Attention too.
    Matmul,
}

pub struct Tunable {
    pub family: Family,
    /// Together these two identify the problem.
    pub description: String,
    pub sizes: Vec<Size>,
    /// Their product is the number of operations.
    pub flops: Vec<Size>,
    pub libraries: Vec<Problem>,
}

pub struct Variant {
    /// Unique within its task, and stored in tuning files.
    pub name: String,
    pub kernel: Kernel,
    /// An index into [`Plan::sources`].
    pub source: usize,
    /// Compiled at load, and so able to serve a shape at first sight.
    pub eager: bool,
    pub cost: Cost,
    /// Set at its first launch.
    pub prepared: OnceLock<Prepared>,
}

/// Ranks a task's variants for a shape.
pub enum Cost {
    /// The first choice while the size is at most the limit, and a late one otherwise.
    UpTo(Size, i64),
    /// As `UpTo`, but of no use beyond the limit.
    OnlyUpTo(Size, i64),
    /// Of use only once the size is at least the first limit, and the first choice from the second.
    OnlyFrom(Size, [i64; 2]),
    /// After any variant within its limit, and in the order of the list.
    Default,
    /// As `Default`, in clusters of so many blocks. Loading keeps the first such variant that the device can launch.
    Clusters(i64),
    Product(ProductCost),
}

/// One of a task's own kernels, as it would be launched.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Choice {
    pub variant: usize,
    pub split: i64,
}

impl Task {
    /// All that it may touch, however it is carried out.
    pub fn buffers(&self) -> impl Iterator<Item = usize> {
        let own = self.variants.iter().flat_map(|variant| variant.kernel.buffers());
        let tuned = self.tunable.iter().flat_map(|tunable| &tunable.libraries).flat_map(Problem::buffers);
        own.chain(tuned).chain(self.linalg.iter().flat_map(|linalg| linalg.buffers()))
    }

    pub fn eager_sources(&self) -> impl Iterator<Item = usize> {
        self.variants.iter().filter(|variant| variant.eager).map(|variant| variant.source)
    }

    /// Whether it has results for a shape.
    pub fn is_needed(&self, scope: Scope) -> bool {
        scope.get(&self.outputs) > 0
    }

    /// Whether it may use a solver or sparse handle, and so must be queued by the caller's thread and never captured.
    pub fn needs_handle(&self) -> bool {
        self.linalg.is_some()
    }

    /// Visits the choices that suit a shape, each with an estimate that is only good for ranking them.
    fn estimate(&self, scope: Scope, target: &Target, eager_only: bool, mut visit: impl FnMut(Choice, f64)) {
        for (variant, Variant { cost, .. }) in self.variants.iter().enumerate().filter(|(_, v)| v.eager || !eager_only)
        {
            let whole = Choice { variant, split: 1 };
            match cost {
                Cost::UpTo(size, limit) | Cost::OnlyUpTo(size, limit) if scope.get(size) <= *limit => visit(whole, 0.0),
                Cost::UpTo(..) => visit(whole, 2.0),
                Cost::OnlyFrom(size, [_, limit]) if scope.get(size) >= *limit => visit(whole, 0.5),
                Cost::OnlyFrom(size, [limit, _]) if scope.get(size) >= *limit => visit(whole, 1.5),
                Cost::OnlyUpTo(..) | Cost::OnlyFrom(..) => {}
                Cost::Default => visit(whole, 1.0),
                Cost::Clusters(split) => visit(Choice { variant, split: *split }, 1.0),
                Cost::Product(cost) => {
                    cost.estimate(scope, target, |split, cycles| visit(Choice { variant, split }, cycles))
                }
            }
        }
    }

    /// What runs at the first sight of a shape. It depends on nothing but the shape and the device, which says
    /// whether a choice `fits`.
    pub fn first_choice(&self, scope: Scope, target: &Target, fits: impl Fn(Choice) -> bool) -> Choice {
        let mut best = (Choice { variant: 0, split: 1 }, f64::INFINITY);
        self.estimate(scope, target, true, |choice, cost| {
            if cost < best.1 && fits(choice) {
                best = (choice, cost);
            }
        });
        best.0
    }

    /// Every choice for a shape, the most promising first.
    pub fn choices(&self, scope: Scope, target: &Target) -> Vec<Choice> {
        let mut all = Vec::new();
        self.estimate(scope, target, false, |choice, cost| all.push((choice, cost)));
        all.sort_by(|a, b| a.1.total_cmp(&b.1));
        all.into_iter().map(|(choice, _)| choice).collect()
    }

    pub fn name_of(&self, choice: Choice) -> String {
        let name = &self.variants[choice.variant].name;
        if choice.split == 1 { name.clone() } else { format!("{name}/{}", choice.split) }
    }
}
