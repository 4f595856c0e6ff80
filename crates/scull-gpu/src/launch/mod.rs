//! Puts a plan on a device, and gives its kernels and library calls the numbers and addresses of one shape.

mod arguments;
mod backlog;
mod constants;
mod gpu;
mod graphs;
mod handles;
mod library;
mod linalg;
mod resident;
mod updatable;

use scull_device::{AccessWindow, Function, LaunchConfig, Stream};
use scull_ir::{Result, error};

pub use self::backlog::COMPILER_STACK;
#[cfg(test)]
pub use self::gpu::COMPILER_OPTIONS;
pub use self::gpu::Gpu;
pub use self::graphs::{Bound, NODE_BYTES, Promoted, capture};
pub use self::handles::{Borrowed, Handles};
use self::library::LibraryCall;
pub use self::library::{Method, Vendor};
use self::linalg::LinalgLaunch;
pub use self::resident::Resident;
pub use self::updatable::UpdatableGraphs;
use crate::OnDevice;
use crate::memory::Reporting;
use crate::plan::{Address, Choice, Scope, Task, Variant};

/// Something to put on a stream, with everything decided.
pub enum Launch {
    Kernel { function: Function, config: LaunchConfig, arguments: Vec<u8> },
    Library(Box<LibraryCall>),
    Linalg(Box<LinalgLaunch>),
}

impl Launch {
    /// The library that has taken its task over from the kernel that was picked.
    pub fn taken_by(&self) -> Option<&'static str> {
        if let Self::Linalg(call) = self { Some(call.library()) } else { None }
    }

    /// Makes a kernel wait for all earlier work before it starts.
    pub fn alone(mut self) -> Self {
        if let Self::Kernel { config, .. } = &mut self {
            config.dependent = false;
        }
        self
    }

    /// # Safety
    /// This launch and the memory it was bound to must stay alive, and be used by no other stream, until it has run.
    pub unsafe fn queue(&self, stream: &Stream) -> Result<()> {
        // SAFETY: the argument bytes follow the kernel's own declaration; the rest is passed on to the caller.
        unsafe {
            match self {
                Self::Kernel { function, config, arguments } => stream.launch(function, config, arguments).on_device(),
                Self::Library(call) => call.queue(stream),
                Self::Linalg(call) => call.queue(stream),
            }
        }
    }
}

/// # Safety
/// As for [`Launch::queue`].
pub unsafe fn queue_all(launches: &[Launch], stream: &Stream) -> Result<()> {
    // SAFETY: passed on to the caller.
    launches.iter().try_for_each(|launch| unsafe { launch.queue(stream) })
}

/// How a task is carried out.
#[derive(Clone)]
pub enum Pick {
    Own(Choice),
    /// An index into the task's library problems.
    Library(usize, Method),
}

/// A pick with the name under which it is stored.
pub type Named = (String, Pick);

impl Pick {
    pub fn workspace_bytes(&self) -> usize {
        if let Self::Library(_, method) = self { method.workspace_bytes() } else { 0 }
    }

    pub fn launches(&self, binder: &Binder, task: &Task, workspace: u64) -> Result<Vec<Launch>> {
        match (self, &task.tunable) {
            (Self::Own(choice), _) => Ok(vec![binder.own(task, *choice)?]),
            (Self::Library(index, method), Some(tunable)) => {
                tunable.libraries[*index].launches(binder, method, workspace)
            }
            (Self::Library(..), None) => Err(error!(Device, "a library was picked for a task that has none")),
        }
    }
}

#[derive(Clone, Copy)]
pub struct Binder<'a> {
    pub resident: &'a Resident,
    pub scope: Scope<'a>,
    pub addresses: &'a [u64],
    pub counters: u64,
    pub fault: Reporting,
    pub handles: &'a Handles,
    /// What our kernels should keep in the cache.
    pub window: Option<AccessWindow>,
    /// Whether the launches will follow each other in the plan's order, with no library's among them.
    pub is_in_order: bool,
}

impl<'a> Binder<'a> {
    /// The tasks that have results for this shape.
    pub fn tasks(self) -> impl Iterator<Item = (usize, &'a Task)> {
        self.resident.plan.tasks.iter().enumerate().filter(move |(_, task)| task.is_needed(self.scope))
    }

    pub fn address(&self, address: &Address) -> u64 {
        self.addresses[address.buffer]
            .wrapping_add_signed(self.scope.get(&address.offset).wrapping_mul(address.dtype.size() as i64))
    }

    pub fn first_choice(&self, task: &Task) -> Choice {
        self.resident.first_choice(task, self.scope)
    }

    /// Every choice that the device is not known to refuse, the most promising first.
    pub fn choices(&self, task: &Task) -> Vec<Choice> {
        let mut choices = task.choices(self.scope, &self.resident.gpu.target);
        choices.retain(|&choice| self.resident.can_launch(task, choice));
        choices
    }

    /// A choice among the task's kernels, unless cuSOLVER or cuSPARSE takes the task.
    pub fn own(&self, task: &Task, choice: Choice) -> Result<Launch> {
        let bind = || match task.linalg.as_ref().map(|linalg| linalg.bind(self)).transpose()?.flatten() {
            Some(call) => Ok(Launch::Linalg(Box::new(call))),
            None => self.launch(&task.variants[choice.variant], choice.split),
        };
        bind().map_err(|error| error.at(&task.step.origin))
    }

    pub fn launch(&self, variant: &Variant, split: i64) -> Result<Launch> {
        let (binder, kernel) = (Self { scope: Scope { split, ..self.scope }, ..*self }, &variant.kernel);
        let config = LaunchConfig {
            shared_bytes: binder.int(kernel.shared_bytes())? as u32,
            cluster: (split > 1).then_some([split as u32, 1, 1]),
            dependent: self.resident.gpu.target.overlaps_kernels(),
            window: self.window,
            ..LaunchConfig::new([binder.int(&kernel.blocks)? as u32, 1, 1], [kernel.threads as u32, 1, 1])
        };
        Ok(Launch::Kernel {
            function: self.resident.compiled(variant.source)?.function.clone(),
            config,
            arguments: binder.arguments(variant)?,
        })
    }
}
