//! What a device must provide. A backend sees only static segments, each as a [`Schedule`].
//!
//! | Trait | One for each | Holds |
//! |---|---|---|
//! | [`Backend`] | Device and options | What it can compute |
//! | [`Executable`] | Model | Weights and kernels, which never change |
//! | [`Workspace`] | Run in flight | An arena, and a queue on the device |
//! | [`Runner`] | Segment and workspace | What was worked out for recent shapes |

use std::any::Any;
use std::sync::Arc;
use std::time::Duration;

use scull_ir::{DType, Graph, Node, Result, Sizes, Tensor};

use crate::arena::Packing;
use crate::schedule::Schedule;

pub trait Backend: Send + Sync {
    /// The device and how it is driven, such as `cpu (avx2, 2 threads)`.
    fn description(&self) -> String;

    fn offer(&self) -> Offer;

    /// Why this node has no kernel here, if it has none. It then runs in the reference interpreter. Never asked about
    /// host steps, views or `Concat`.
    fn refusal(&self, graph: &Graph, node: &Node) -> Option<String>;

    /// Packs the weights and prepares the kernels of all a model's segments. A constant that several share, as its
    /// [`Tensor::identity`] tells, is kept once. Constants that are not needed afterwards should be dropped.
    fn load(&self, schedules: Vec<Schedule>) -> Result<Box<dyn Executable>>;

    /// Measures what the device can do at this backend's precision. Takes a fraction of a second.
    fn peaks(&self) -> Result<Peaks>;
}

/// What a backend can do beyond plain f32, one run at a time.
#[derive(Clone, Copy, Debug)]
pub struct Offer {
    /// The type in which it would keep activations. [`crate::storage`] decides which values get it.
    pub narrow: DType,
    /// Whether its products round to the eight bits of bf16.
    pub is_coarse: bool,
    /// Gives every f32 value that type, so that a test of one operator reaches its narrow kernel.
    pub narrows_everything: bool,
    pub integers: Integers,
    /// Whether a batched product in f32 reads a transposed right side where it lies.
    pub reads_transposed: bool,
    /// How many runs, each in a workspace of its own, it takes to keep the device busy.
    pub overlapping_runs: usize,
    pub pieces: Option<Pieces>,
}

/// Which quantised products a backend has kernels for. The others run in floats.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Integers {
    None,
    /// Those of one group, with a constant scale and zero point, whose weights are i8 once their zero points are taken off.
    /// No `Lookup` comes with them.
    Static,
    /// Those, and the same in e4m3.
    StaticAndFloat8,
    All,
}

/// When a batch from the host should run in pieces.
#[derive(Clone, Copy, Debug)]
pub struct Pieces {
    /// Of the input of each.
    pub least_bytes: usize,
    /// Pieces hide some of the copies, and slow all of the kernels a little. Past this they lose more than they hide.
    pub most_flops_per_byte: f64,
}

impl Offer {
    pub const PLAIN: Self = Self {
        narrow: DType::F32,
        is_coarse: false,
        narrows_everything: false,
        integers: Integers::None,
        reads_transposed: false,
        overlapping_runs: 1,
        pieces: None,
    };
}

pub trait Executable: Send + Sync {
    /// Of packed weights and other constants.
    fn weight_bytes(&self) -> usize;

    /// With the device's default settings.
    fn workspace(&self) -> Result<Arc<dyn Workspace>>;

    /// `segment` counts the schedules that were loaded. A runner keeps alive whatever it needs of the executable.
    fn runner(&self, segment: usize, workspace: &Arc<dyn Workspace>) -> Result<Box<dyn Runner>>;
}

/// Its runners never run at the same time, and nothing in an arena outlasts a segment's run.
pub trait Workspace: Any + Send + Sync {
    /// The bytes of arena and scratch memory held now.
    fn bytes(&self) -> usize;

    /// `None` on a backend that works in host memory.
    fn remote(&self) -> Option<&dyn Remote>;
}

/// A backend's own type of a workspace that it made.
pub fn own_workspace<T: Workspace>(workspace: &Arc<dyn Workspace>) -> Result<Arc<T>> {
    let any: Arc<dyn Any + Send + Sync> = workspace.clone();
    any.downcast().map_err(|_| scull_ir::error!(Device, "the workspace belongs to another backend"))
}

/// A device's own memory, and the queue of a workspace. Work is done in order, and the host waits only for what comes to
/// it. The methods from `allocate` to `detach` are called between `begin` and `finish`.
pub trait Remote {
    /// Starts a run, after whatever else uses the caller's tensors. `waits` tells whether `finish` is to wait for it.
    fn begin(&self, inputs: &[&Tensor], targets: &[Tensor], waits: bool) -> Result<()>;

    /// Uninitialised.
    fn allocate(&self, dtype: DType, shape: &[usize]) -> Result<Tensor>;

    /// Host memory for an output of the run, which the device fills by itself, if there is any to spare.
    fn landing(&self, dtype: DType, shape: &[usize]) -> Option<Tensor>;

    /// For tensors that have been allocated already.
    fn conveyor(&self) -> Result<Box<dyn Conveyor + '_>>;

    /// Between tensors of one type and shape, of which at least one is on the device.
    fn copy(&self, source: &Tensor, target: &mut Tensor) -> Result<()>;

    /// Whether a segment can write to this tensor of the caller's on the device, as it lies.
    fn can_write_in_place(&self, target: &Tensor) -> bool;

    /// Where a tensor on the device starts, in an address space that it shares with the host.
    fn address(&self, tensor: &Tensor) -> Result<u64>;

    /// Makes an output the caller's alone, copying it if it is also an input or another output.
    fn detach(&self, output: Tensor) -> Result<Tensor>;

    /// Ends a run, a failed one too. What it has read and written lives until the device is done with it.
    fn finish(&self, read: &[&Tensor], written: &[&Tensor]) -> Result<()>;

    /// Waits for every run so far, and reports a fault that the device found in any.
    fn synchronize(&self) -> Result<()>;
}

/// Moves the pieces of a batch while others are computed. All that it is given must outlive it.
pub trait Conveyor {
    /// Fills tensors on the device from the host. Work that is queued afterwards waits for them.
    fn send(&mut self, pieces: &[(&[u8], &Tensor)]) -> Result<()>;

    /// Marks that all of a piece's work has been queued.
    fn end_piece(&mut self) -> Result<()>;

    /// Waits for the earliest piece that has not been fetched, and for no later one, and brings its results to the host.
    fn fetch(&mut self, pieces: Vec<(&mut [u8], &Tensor)>) -> Result<()>;
}

pub trait Runner: Send {
    fn run(&mut self, call: Call<'_>) -> Result<()>;

    /// Runs, and gives the typical time of each step over `runs` repetitions.
    fn profile(&mut self, call: Call<'_>, runs: usize) -> Result<Vec<StepTime>>;

    /// Repeats the latest run on the inputs that are still on the device, leaves the outputs there, and waits for it.
    /// Gives false if the inputs are not there.
    fn repeat_resident(&mut self) -> Result<bool>;

    fn usage(&self) -> Usage;
}

/// The memory of a runner, or of several.
#[derive(Clone, Copy, Debug, Default)]
pub struct Usage {
    /// Held beyond the workspace.
    pub own_bytes: usize,
    /// Of the latest shape.
    pub packing: Packing,
}

/// The arguments of one run. Types and shapes were checked against the schedule. If the runner's workspace has a
/// [`Remote`], any tensor may be in it.
pub struct Call<'a> {
    /// Has a value for every dim in the schedule. Sizes are not negative, and every buffer's bytes fit an `isize`.
    pub sizes: &'a Sizes,
    /// Equal keys mean equal values for every dim in the schedule.
    pub key: &'a [i64],
    /// By [`Place::Input`](crate::schedule::Place::Input) index.
    pub inputs: &'a [&'a Tensor],
    /// By [`Place::Output`](crate::schedule::Place::Output) index. Allocated, but not cleared: every element must be written.
    pub outputs: &'a mut [Tensor],
    /// Whether to first finish all the tuning that this shape would get by repeating.
    pub tune: bool,
}

/// One step of a profile.
#[derive(Clone, Debug)]
pub struct StepTime {
    /// What ran, such as `Conv 3x3 + Add.Relu`, with the kernel chosen for it.
    pub name: String,
    /// The model's node that it came from.
    pub origin: String,
    /// How long it typically takes.
    pub time: Duration,
    /// The least that it must do.
    pub work: Work,
    /// How often it ran, which is more than once in a loop. The time and the work are of all of them.
    pub trips: usize,
}

/// The least that a step must do.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Work {
    /// Multiplications and additions.
    pub flops: f64,
    /// Read and written.
    pub bytes: f64,
}

/// The most that a device was seen to do.
#[derive(Clone, Copy, Debug)]
pub struct Peaks {
    /// In one large product.
    pub flops_per_second: f64,
    /// In one large copy.
    pub bytes_per_second: f64,
}
