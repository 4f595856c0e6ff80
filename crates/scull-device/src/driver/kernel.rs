//! Loading and launching kernels.

use std::ffi::{CString, c_void};
use std::ptr;
use std::sync::Arc;

use crate::error::narrow;
use crate::sys::Handle;
use crate::sys::cuda::*;
use crate::sys::driver::Own;
use crate::{AccessWindow, Device, Error, Result, Stream};

/// A cubin loaded on a device. Clones share it, and its functions keep it loaded.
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
    /// Blocks per cluster, which must divide the grid. Needs compute capability 9.0.
    pub cluster: Option<[u32; 3]>,
    /// Lets the kernel start before the previous one has finished. It must then run `griddepcontrol.wait` before
    /// touching anything that earlier kernels use. Needs compute capability 9.0.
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
    /// Loads a cubin or an AMD code object from [`crate::Compiler`]. The driver trusts the sizes written inside it.
    pub fn load_module(&self, cubin: &[u8]) -> Result<Module> {
        // Anything else would be read as PTX text, up to a terminator that it may not have.
        if !cubin.starts_with(b"\x7fELF") {
            return Err(Error::Invalid("a GPU module must be a cubin, and this is not an ELF file".to_owned()));
        }
        let _context = self.enter()?;
        let mut handle = Handle::NULL;
        // SAFETY: the pointers are valid, and the driver copies the image before it returns.
        unsafe { call!(self.driver(), cuModuleLoadData(&mut handle, cubin.as_ptr().cast())) }?;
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
    /// Allows launches with this much dynamic shared memory.
    pub fn set_max_shared_bytes(&self, bytes: u32) -> Result<()> {
        self.set(CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES, bytes)
    }

    /// Hints how much of the on-chip memory should be shared memory rather than L1 cache.
    pub fn set_shared_carveout(&self, percent: u32) -> Result<()> {
        self.set(CU_FUNC_ATTRIBUTE_PREFERRED_SHARED_MEMORY_CARVEOUT, percent)
    }

    fn device(&self) -> &Device {
        &self.module.0.device
    }

    fn set(&self, attribute: i32, value: u32) -> Result<()> {
        // AMD's shared memory is apart from the cache, and all of it is allowed without asking.
        let Own::Cuda(cuda) = &self.device().driver().own else { return Ok(()) };
        let _context = self.device().enter()?;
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
        let (mut attributes, attribute_count) = config.attributes();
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
