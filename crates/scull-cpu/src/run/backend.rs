//! The backend's public face: options, and the choice of kernels and threads.

use std::fmt;
use std::sync::Arc;

use scull_compile::backend::{Backend, Executable, Integers, Offer, Peaks, Runner, Workspace, own_workspace};
use scull_compile::schedule::Schedule;
use scull_ir::{Graph, Node, Precision, Result, bail, ensure, error};
use scull_threads::Pool;

use super::runner::{CpuRunner, Memory};
use crate::kernels::int8::IntegerKernels;
use crate::kernels::{InstructionSet, MatrixUnit};
use crate::plan::Loaded;
use crate::system::memory::Guard;
use crate::system::subnormals::Subnormals;
use crate::task::Machine;

const VARIABLE: &str = "SCULL_CPU_ISA";
const MAX_THREADS: usize = 1024;

#[derive(Clone, Copy, Debug, Default)]
pub struct CpuOptions {
    /// The caller's thread included. `None` means [`CpuInfo::threads`].
    pub threads: Option<usize>,
    pub precision: Precision,
}

/// What a backend uses by default.
#[derive(Clone, Copy, Debug)]
pub struct CpuInfo {
    pub instruction_set: InstructionSet,
    /// The cores that this process may use, given its affinity and its cgroup's quota.
    pub threads: usize,
}

/// Fails if `SCULL_CPU_ISA` names no instruction set of this CPU.
pub fn cpu_info() -> Result<CpuInfo> {
    let requested = std::env::var_os(VARIABLE).unwrap_or_default();
    Ok(CpuInfo { instruction_set: choose(&requested.to_string_lossy())?, threads: default_threads() })
}

fn choose(requested: &str) -> Result<InstructionSet> {
    let matches = |set: &InstructionSet| requested.is_empty() || set.name().eq_ignore_ascii_case(requested);
    InstructionSet::available().filter(matches).last().ok_or_else(|| {
        let names: Vec<_> = InstructionSet::available().map(InstructionSet::name).collect();
        error!(Option, "{VARIABLE} is '{requested}', but the choices on this CPU are: {}", names.join(", "))
    })
}

/// Every core that the process may use.
pub fn default_threads() -> usize {
    std::thread::available_parallelism().map_or(1, usize::from).min(MAX_THREADS)
}

/// Threads that several backends can share. They start on first use, and stop when the last user is gone.
#[derive(Clone)]
pub struct ThreadPool(Arc<Pool>);

impl ThreadPool {
    /// The count includes the caller's thread.
    pub fn new(threads: usize) -> Result<Self> {
        ensure!((1..=MAX_THREADS).contains(&threads), Option, "threads must be 1 to {MAX_THREADS}, found {threads}");
        Ok(Self(Arc::new(Pool::new(threads, "scull-cpu", || std::mem::forget(Subnormals::kept())))))
    }

    pub fn threads(&self) -> usize {
        self.0.threads()
    }
}

impl fmt::Debug for ThreadPool {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.debug_struct("ThreadPool").field("threads", &self.threads()).finish()
    }
}

pub struct CpuBackend {
    instruction_set: InstructionSet,
    machine: Arc<Machine>,
}

/// The CPU that a backend plans for. Tests describe a lesser one than the real one, to reach every path on it.
#[derive(Clone, Copy, Debug)]
pub struct Target {
    pub instruction_set: InstructionSet,
    pub matrix_unit: MatrixUnit,
    /// The cache that one core can count on.
    pub cache_bytes: usize,
    /// Makes stray accesses crash, at a great cost in speed.
    pub guard: Option<Guard>,
}

impl From<InstructionSet> for Target {
    fn from(instruction_set: InstructionSet) -> Self {
        Self { instruction_set, matrix_unit: MatrixUnit::Own, cache_bytes: cache_bytes(), guard: None }
    }
}

/// An instruction set that is asked for by name also keeps f32 on its vectors.
fn own_target(precision: Precision) -> Result<Target> {
    let keeps_vectors = precision == Precision::F32 && std::env::var_os(VARIABLE).is_some_and(|name| !name.is_empty());
    let matrix_unit = if keeps_vectors { MatrixUnit::Unused } else { MatrixUnit::Own };
    Ok(Target { matrix_unit, ..cpu_info()?.instruction_set.into() })
}

impl CpuBackend {
    /// Uses the instruction set of [`cpu_info`].
    pub fn new(options: CpuOptions) -> Result<Self> {
        Self::for_target(options, own_target(options.precision)?)
    }

    pub fn for_target(options: CpuOptions, target: Target) -> Result<Self> {
        Self::build(options.precision, &ThreadPool::new(options.threads.unwrap_or_else(default_threads))?, target)
    }

    /// As [`Self::new`], on threads that other backends may use too.
    pub fn with_pool(precision: Precision, pool: &ThreadPool) -> Result<Self> {
        Self::build(precision, pool, own_target(precision)?)
    }

    #[cfg(test)]
    pub(crate) fn with_integers(mut self, integers: &'static IntegerKernels) -> Self {
        Arc::get_mut(&mut self.machine).expect("nothing is loaded yet").integers = integers;
        self
    }

    fn build(precision: Precision, pool: &ThreadPool, target: Target) -> Result<Self> {
        let Target { instruction_set, matrix_unit, cache_bytes, guard } = target;
        let kernels = instruction_set.kernels().ok_or_else(|| error!(Option, "this CPU has no {instruction_set}"))?;
        let digits = instruction_set.digit_kernels(matrix_unit);
        let matrix_unit = match precision {
            Precision::F32 => None,
            Precision::Bf16 => Some(instruction_set.matrix_kernels(matrix_unit).ok_or_else(|| {
                error!(
                    Option,
                    "precision bf16 needs AMX, AVX-512 BF16 or Arm's BF16, and this CPU runs plain {instruction_set}"
                )
            })?),
            other => bail!(Option, "precision {other} is not available on the CPU: use f32 or bf16"),
        };
        let integers = IntegerKernels::best(instruction_set);
        // Beside such quick arithmetic, bands that fill the whole cache wait for it.
        let cache_bytes = if digits.is_some() { cache_bytes.min(1 << 20) } else { cache_bytes };
        let machine = Machine { kernels, integers, matrix_unit, digits, pool: Arc::clone(&pool.0), cache_bytes, guard };
        Ok(Self { instruction_set, machine: Arc::new(machine) })
    }
}

/// Cores with less than a mebibyte, such as Zen 3, have a third level quick enough to make up the difference.
#[cfg(target_arch = "x86_64")]
fn cache_bytes() -> usize {
    use std::arch::x86_64::__cpuid;
    const CACHE_LEAF: u32 = 0x8000_0006;
    let kibibytes = if __cpuid(0x8000_0000).eax >= CACHE_LEAF { __cpuid(CACHE_LEAF).ecx >> 16 } else { 0 };
    (kibibytes as usize).clamp(1024, 2048) << 10
}

/// User code cannot ask an Arm core; this is the smallest that current server cores have.
#[cfg(not(target_arch = "x86_64"))]
fn cache_bytes() -> usize {
    1 << 20
}

impl Backend for CpuBackend {
    fn description(&self) -> String {
        let threads = self.machine.pool.threads();
        let unit = self.machine.matrix_unit.map(|unit| unit.name).or(self.machine.digits.map(|unit| unit.name));
        let unit = unit.map(|name| format!(" with {name}")).unwrap_or_default();
        format!("cpu ({}{unit}, {threads} thread{})", self.instruction_set, if threads == 1 { "" } else { "s" })
    }

    fn offer(&self) -> Offer {
        Offer {
            is_coarse: self.machine.matrix_unit.is_some(),
            integers: Integers::All,
            reads_transposed: true,
            ..Offer::PLAIN
        }
    }

    fn refusal(&self, graph: &Graph, node: &Node) -> Option<String> {
        crate::ops::refusal(graph, node)
    }

    fn load(&self, schedules: Vec<Schedule>) -> Result<Box<dyn Executable>> {
        let (segments, weight_bytes) = crate::plan::load(&self.machine, schedules)?;
        Ok(Box::new(CpuExecutable { segments, weight_bytes }))
    }

    fn peaks(&self) -> Result<Peaks> {
        super::peaks::measure(&self.machine)
    }
}

struct CpuExecutable {
    segments: Vec<Arc<Loaded>>,
    weight_bytes: usize,
}

impl Executable for CpuExecutable {
    fn weight_bytes(&self) -> usize {
        self.weight_bytes
    }

    fn workspace(&self) -> Result<Arc<dyn Workspace>> {
        Ok(Arc::new(Memory::default()))
    }

    fn runner(&self, segment: usize, workspace: &Arc<dyn Workspace>) -> Result<Box<dyn Runner>> {
        Ok(Box::new(CpuRunner::new(Arc::clone(&self.segments[segment]), own_workspace(workspace)?)))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_variable_picks_a_level_or_fails_by_name() {
        assert_eq!(choose("").ok(), InstructionSet::available().last());
        assert_eq!(choose("Portable").unwrap(), InstructionSet::Portable);
        let foreign = if cfg!(target_arch = "aarch64") { "avx2" } else { "neon" };
        for junk in ["sse9", foreign] {
            assert!(choose(junk).unwrap_err().to_string().starts_with(&format!("SCULL_CPU_ISA is '{junk}'")));
        }
    }

    #[test]
    fn options_that_cannot_be_honoured_are_errors() {
        let message =
            |threads, precision| CpuBackend::new(CpuOptions { threads, precision }).err().unwrap().to_string();
        assert_eq!(message(Some(0), Precision::F32), "threads must be 1 to 1024, found 0");
        assert_eq!(message(None, Precision::F16), "precision f16 is not available on the CPU: use f32 or bf16");
    }
}
