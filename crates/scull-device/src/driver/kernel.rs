//! Loading and launching kernels.

use std::ffi::{CString, c_void};
use std::ptr;
use std::sync::Arc;

use super::graph::is_thread_capturing;
use crate::error::narrow;
use crate::sys::Handle;
use crate::sys::cuda::*;
use crate::sys::driver::Own;
use crate::{AccessWindow, Device, Error, Result, Stream, Version};

/// The first driver whose graphs have edges that let a kernel start early.
const OVERLAP_IN_GRAPHS: Version = Version::new(12, 3, 0);

/// A cubin or PTX loaded on a device. Clones share it, and its functions keep it loaded.
#[derive(Clone, Debug)]
pub struct Module(Arc<LoadedModule>);

#[derive(Debug)]
struct LoadedModule {
    device: Device,
    handle: Handle,
}

#[derive(Clone, Debug)]
pub struct Function {
    module: Module,
    handle: Handle,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct LaunchConfig {
    pub grid: [u32; 3],
    pub block: [u32; 3],
    /// Dynamic shared memory. More than 48 KiB needs [`Function::set_max_shared_bytes`] first.
    pub shared_bytes: u32,
    /// Blocks per cluster, which must divide the grid and be at most [`Function::largest_cluster`].
    pub cluster: Option<[u32; 3]>,
    /// Lets the kernel start before the previous one has finished. It must then run `griddepcontrol.wait` before
    /// touching anything that earlier kernels use. Needs compute capability 9.0. A capture ignores it before CUDA 12.3.
    pub dependent: bool,
    /// Addresses that should stay in L2. A capture keeps it with the kernel.
    pub window: Option<AccessWindow>,
}

impl LaunchConfig {
    pub fn new(grid: [u32; 3], block: [u32; 3]) -> Self {
        Self { grid, block, shared_bytes: 0, cluster: None, dependent: false, window: None }
    }

    /// The attributes, and how many of them are set.
    fn attributes(&self) -> ([LaunchAttribute; 3], u32) {
        let numbers = |first: &[u32]| AttributeValue { words: std::array::from_fn(|i| *first.get(i).unwrap_or(&0)) };
        let wanted = [
            self.cluster.map(|blocks| (CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION, numbers(&blocks))),
            self.dependent.then(|| (CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION, numbers(&[1]))),
            self.window.map(|window| (CU_LAUNCH_ATTRIBUTE_ACCESS_POLICY_WINDOW, window.value())),
        ];
        let (mut attributes, mut count) = ([LaunchAttribute::default(); 3], 0);
        for (id, value) in wanted.into_iter().flatten() {
            attributes[count] = LaunchAttribute { id, padding: 0, value };
            count += 1;
        }
        (attributes, count as u32)
    }
}

impl Device {
    /// Loads what [`crate::Compiler`] gave. The driver trusts the sizes written inside a cubin.
    pub fn load_module(&self, code: &[u8]) -> Result<Module> {
        // PTX is read up to its terminator.
        if !code.starts_with(b"\x7fELF") && !code.ends_with(b"\0") {
            return Err(Error::Invalid("a GPU module must be an ELF file or terminated PTX".to_owned()));
        }
        let _context = self.enter()?;
        let mut handle = Handle::NULL;
        // SAFETY: the pointers are valid, and the driver copies the image before it returns.
        unsafe { call!(self.driver(), cuModuleLoadData(&mut handle, code.as_ptr().cast())) }?;
        Ok(Module(Arc::new(LoadedModule { device: self.clone(), handle })))
    }
}

impl Module {
    /// The kernel declared `extern "C"` under this name.
    pub fn function(&self, name: &str) -> Result<Function> {
        let missing = || Error::Invalid(format!("the GPU module has no kernel named {name:?}"));
        let symbol = CString::new(name).map_err(|_| missing())?;
        let device = &self.0.device;
        let _context = device.enter()?;
        let mut handle = Handle::NULL;
        // SAFETY: the pointers are valid and the module is loaded.
        match unsafe { call!(device.driver(), cuModuleGetFunction(&mut handle, self.0.handle, symbol.as_ptr())) } {
            Err(Error::Call { status: CUDA_ERROR_NOT_FOUND, .. }) => Err(missing()),
            result => result.map(|()| Function { module: self.clone(), handle }),
        }
    }
}

impl Drop for LoadedModule {
    fn drop(&mut self) {
        // SAFETY: the module is unloaded once, after its last `Function` has gone.
        self.device.release(|driver| unsafe { call!(driver, cuModuleUnload(self.handle)) });
    }
}

impl Function {
    pub(super) fn handle(&self) -> Handle {
        self.handle
    }

    /// Allows launches with this much dynamic shared memory.
    pub fn set_max_shared_bytes(&self, bytes: u32) -> Result<()> {
        self.set(CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES, bytes)
    }

    /// Hints how much of the on-chip memory should be shared memory rather than L1 cache.
    pub fn set_shared_carveout(&self, percent: u32) -> Result<()> {
        self.set(CU_FUNC_ATTRIBUTE_PREFERRED_SHARED_MEMORY_CARVEOUT, percent)
    }

    /// The most blocks of this size that can form a cluster, which is 1 where there are none. A small card or a MIG slice
    /// may allow fewer than the usual eight.
    pub fn largest_cluster(&self, threads: u32, shared_bytes: u32) -> Result<u32> {
        let device = self.device();
        if !device.info().clusters {
            return Ok(1);
        }
        let (cuda, _context, mut blocks) = (device.cuda("a cluster")?, device.enter()?, 0);
        // Every size up to eight divides this grid.
        let (grid, block, attributes) = ([840, 1, 1], [threads, 1, 1], ptr::null_mut());
        let launch = Launch { grid, block, shared_bytes, stream: Handle::NULL, attributes, attribute_count: 0 };
        // SAFETY: the function is loaded, and both pointers are valid.
        unsafe {
            call!(device.driver() => cuda, cuOccupancyMaxPotentialClusterSize(&mut blocks, self.handle, &launch))
        }?;
        Ok(blocks.max(1) as u32)
    }

    fn device(&self) -> &Device {
        &self.module.0.device
    }

    fn set(&self, attribute: i32, value: u32) -> Result<()> {
        // On AMD and before Volta, shared memory is apart from the cache, and all of it is allowed without asking.
        if self.device().info().cuda_capability() < 70 {
            return Ok(());
        }
        let (cuda, _context) = (self.device().cuda("a kernel attribute")?, self.device().enter()?);
        let value = narrow(value as usize, "a kernel attribute")?;
        // SAFETY: the function is loaded.
        unsafe { call!(self.device().driver() => cuda, cuFuncSetAttribute(self.handle, attribute, value)) }
    }
}

impl Stream {
    /// Queues a kernel whose only parameter is one structure, given as its bytes. An empty grid queues nothing.
    ///
    /// # Safety
    /// `structure` must have the parameter's size and layout. The kernel, and all memory it reaches, must stay alive
    /// until it has run.
    pub unsafe fn launch(&self, function: &Function, config: &LaunchConfig, structure: &[u8]) -> Result<()> {
        if config.grid.contains(&0) {
            return Ok(());
        }
        let _context = self.device().enter()?;
        let mut pointers = [structure.as_ptr().cast_mut().cast::<c_void>()];
        let (driver, arguments, extra) = (self.device().driver(), pointers.as_mut_ptr(), ptr::null_mut());
        let LaunchConfig { grid, block, shared_bytes, .. } = *config;
        let may_overlap = self.device().0.context.driver.version >= OVERLAP_IN_GRAPHS || !is_thread_capturing();
        let (mut attributes, attribute_count) =
            LaunchConfig { dependent: config.dependent && may_overlap, ..*config }.attributes();
        let (function, stream) = (function.handle, self.handle);
        match &driver.own {
            Own::Hip(hip) if attribute_count == 0 => {
                let ([x, y, z], [width, height, depth]) = (grid, block);
                // SAFETY: as below.
                unsafe {
                    call!(driver => hip, hipModuleLaunchKernel(
                        function, x, y, z, width, height, depth, shared_bytes, stream, arguments, extra
                    ))
                }
            }
            _ => {
                let cuda = self.device().cuda("a launch with clusters, overlap or an L2 window")?;
                let attributes = attributes.as_mut_ptr();
                let launch = Launch { grid, block, shared_bytes, stream, attributes, attribute_count };
                // SAFETY: the driver only reads the arguments, and copies them before it returns. The rest is the
                // caller's.
                unsafe { call!(driver => cuda, cuLaunchKernelEx(&launch, function, arguments, extra)) }
            }
        }
    }
}
