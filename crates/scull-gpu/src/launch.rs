//! Gives a plan's kernels the numbers and addresses of one shape.

use scull_compile::arena::{Block, plan_arena};
use scull_device::{Function, LaunchConfig, MappedTensor, Stream, Swizzle};
use scull_ir::{Result, Sizes, ensure, error};

use crate::OnDevice;
use crate::executable::Resident;
use crate::kernel::{Address, Argument, Mapped};
use crate::library::LibraryCall;
use crate::plan::{Choice, Home, Task, Variant};
use crate::size::{Scope, Size, division_constants};

/// Of every buffer, in bytes.
pub const ALIGNMENT: usize = 256;
/// Kernels index with 32-bit integers, and a grid's spare threads count on a little past the end.
pub const MOST_ELEMENTS: i64 = (1 << 31) - (1 << 20);

/// Where one shape's buffers lie in an arena. Inputs and outputs keep their room for the whole run.
pub struct Layout {
    offsets: Vec<usize>,
    pub bytes: usize,
}

impl Layout {
    pub fn new(resident: &Resident, sizes: &Sizes) -> Result<Self> {
        let (plan, mut blocks) = (&resident.plan, Vec::with_capacity(resident.plan.buffers.len()));
        for buffer in &plan.buffers {
            let (first, last) = match (&buffer.home, buffer.lifetime) {
                (Home::Input(_) | Home::Output(_), _) => (0, plan.tasks.len()),
                (Home::Arena, Some(lifetime)) => lifetime,
                _ => {
                    blocks.push(Block::default());
                    continue;
                }
            };
            let elements = Scope::new(sizes).get(&buffer.elements);
            ensure!(
                elements <= MOST_ELEMENTS,
                Input,
                "a tensor would have {elements} elements, and the GPU takes {MOST_ELEMENTS}"
            );
            blocks.push(Block { bytes: elements as usize * buffer.dtype.size(), first, last });
        }
        let arena = plan_arena(&blocks, ALIGNMENT)?;
        Ok(Self { offsets: arena.offsets, bytes: arena.bytes })
    }

    /// The address of every buffer, with the arena at `base`.
    pub fn addresses(&self, resident: &Resident, base: u64) -> Vec<u64> {
        let address =
            |(&offset, &constant): (&usize, &u64)| if constant == 0 { base + offset as u64 } else { constant };
        self.offsets.iter().zip(&resident.constants).map(address).collect()
    }
}

/// Something to put on a stream, with everything decided.
pub enum Launch {
    Kernel { function: Function, config: LaunchConfig, arguments: Vec<u8> },
    Library(Box<LibraryCall>),
}

impl Launch {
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
                Self::Kernel { function, config, arguments } => {
                    stream.launch_bytes(function, config, arguments).on_device()
                }
                Self::Library(call) => call.queue(stream),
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

#[derive(Clone, Copy)]
pub struct Binder<'a> {
    pub resident: &'a Resident,
    pub scope: Scope<'a>,
    pub addresses: &'a [u64],
    pub counters: u64,
    pub fault: u64,
}

impl<'a> Binder<'a> {
    /// The tasks that have results for this shape.
    pub fn tasks(self) -> impl Iterator<Item = (usize, &'a Task)> {
        self.resident.plan.tasks.iter().enumerate().filter(move |(_, task)| self.scope.get(&task.outputs) > 0)
    }

    pub fn address(&self, address: &Address) -> u64 {
        self.addresses[address.buffer]
            .wrapping_add_signed(self.scope.get(&address.offset).wrapping_mul(address.dtype.size() as i64))
    }

    pub fn first_choice(&self, task: &Task) -> Choice {
        task.first_choice(self.scope, &self.resident.gpu.target)
    }

    pub fn own(&self, task: &Task, choice: Choice) -> Result<Launch> {
        self.launch(&task.variants[choice.variant], choice.split).map_err(|error| error.at(&task.step.origin))
    }

    pub fn launch(&self, variant: &Variant, split: i64) -> Result<Launch> {
        let (binder, kernel) = (Self { scope: Scope { split, ..self.scope }, ..*self }, &variant.kernel);
        let mut arguments = Structure { bytes: Vec::with_capacity(384), alignment: 4 };
        for argument in &kernel.arguments {
            binder.append(&mut arguments, argument)?;
        }
        arguments.push(arguments.alignment, &[]);
        let config = LaunchConfig {
            shared_bytes: binder.int(&kernel.shared_bytes)? as u32,
            cluster: (split > 1).then_some([split as u32, 1, 1]),
            dependent: self.resident.gpu.target.has_clusters(),
            ..LaunchConfig::new([binder.int(&kernel.blocks)? as u32, 1, 1], [kernel.threads as u32, 1, 1])
        };
        Ok(Launch::Kernel {
            function: self.resident.function(variant.source)?.clone(),
            config,
            arguments: arguments.bytes,
        })
    }

    fn int(&self, size: &Size) -> Result<i32> {
        let value = self.scope.get(size);
        i32::try_from(value).map_err(|_| error!(Input, "a size, stride or padding of {value} is too large for the GPU"))
    }

    fn append(&self, structure: &mut Structure, argument: &Argument) -> Result<()> {
        match argument {
            Argument::Pointer(address) => structure.push(8, &self.address(address).to_le_bytes()),
            Argument::Counters => structure.push(8, &self.counters.to_le_bytes()),
            Argument::Fault => structure.push(8, &self.fault.to_le_bytes()),
            Argument::Int(size) => structure.push(4, &self.int(size)?.to_le_bytes()),
            Argument::Long(size) => structure.push(8, &self.scope.get(size).to_le_bytes()),
            Argument::Float(value) => structure.push(4, &value.to_le_bytes()),
            Argument::Double(value) => structure.push(8, &value.to_le_bytes()),
            Argument::Divisor(size) => {
                // Where a divisor is zero there is nothing to divide.
                let divisor = self.int(size)?.max(1) as u32;
                let [multiplier, shift] = division_constants(divisor);
                structure.push(4, [divisor, multiplier, shift].map(u32::to_le_bytes).as_flattened());
            }
            Argument::Map(mapped) => structure.push(64, &self.tensor_map(mapped)?),
        }
        Ok(())
    }

    fn tensor_map(&self, mapped: &Mapped) -> Result<[u8; 128]> {
        let (device, item_bytes) = (&self.resident.gpu.device, mapped.element.bytes() as u64);
        let dims: Vec<u64> = mapped.shape.iter().map(|size| self.scope.count(size) as u64).collect();
        let strides: Vec<u64> = mapped.strides.iter().map(|size| self.scope.count(size) as u64 * item_bytes).collect();
        let (element, address, step) = (mapped.element, self.address(&mapped.address), 128 / item_bytes as u32);
        let tensor = MappedTensor {
            element,
            address,
            dims: &dims,
            strides: &strides,
            steps: &[1, 1],
            swizzle: Swizzle::Bytes128,
        };
        let map = match mapped.windows {
            None => device.tiled_map(&tensor, &[step, mapped.rows]),
            Some([lower, upper, [x, y]]) => {
                let tensor = MappedTensor { steps: &[1, x as u32, y as u32, 1], ..tensor };
                device.im2col_map(&tensor, &lower, &upper, step, mapped.rows)
            }
        };
        Ok(map.on_device()?.to_bytes())
    }
}

/// The bytes of a C structure.
struct Structure {
    bytes: Vec<u8>,
    alignment: usize,
}

impl Structure {
    fn push(&mut self, alignment: usize, field: &[u8]) {
        self.alignment = self.alignment.max(alignment);
        self.bytes.resize(self.bytes.len().next_multiple_of(alignment), 0);
        self.bytes.extend_from_slice(field);
    }
}
