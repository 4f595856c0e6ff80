//! Opening one copy of a library with its parts, and checking that it will do.

use std::path::Path;

use libloading::Library;

use crate::cards::{Cards, Demand};
use crate::sys::driver::{self, Driver, Own};
use crate::sys::nvrtc::{self, Rtc};
use crate::sys::{cublas, cuda, cudnn, cusolver, cusparse, hip, miopen, ptx};
use crate::system::{self, HERE};
use crate::{Result, Version};

/// The problem of a file that does not exist, which is not worth a mention.
pub const ABSENT: &str = "not there";

/// The files opened for one candidate. Dropping them keeps a refused copy from answering to its name later.
#[derive(Default)]
pub struct Files(Vec<Library>);

impl Files {
    fn open(&mut self, path: &Path) -> Result<&Library, String> {
        // SAFETY: loading runs the library's initialisers. It has a vendor's library's name and lies where the user's
        // own settings point, which is the trust the system's loader gives it too.
        let library = unsafe { system::open(path) }?.ok_or(ABSENT)?;
        self.0.push(library);
        Ok(&self.0[self.0.len() - 1])
    }

    /// Opens a library that another links to, if it lies in the same folder as `path`.
    fn open_if_beside(&mut self, path: &Path, name: &str) -> Result<(), String> {
        match self.open(&path.with_file_name(name)) {
            Err(problem) if problem != ABSENT => Err(format!("it needs {name}: {problem}")),
            _ => Ok(()),
        }
    }

    /// Opens the files beside `path` whose names start with `prefix`. A library asks for its parts by bare name,
    /// which finds none in a pip package, or those of another installation, unless they are already loaded.
    fn open_parts(&mut self, path: &Path, prefix: &str, version: u32) -> Result<(), String> {
        for part in &HERE.family(path.parent().unwrap_or(path), prefix, version) {
            self.open(part).map_err(|problem| format!("its part {} failed to load: {problem}", part.display()))?;
        }
        Ok(())
    }
}

pub fn open_driver(files: &mut Files, path: &Path, _major: u32) -> Result<(Driver, Version), String> {
    let library = files.open(path)?;
    // SAFETY: the file has the driver's name, and `load` keeps it loaded if the tables are kept.
    let (common, own) = unsafe { (driver::Functions::resolve(library)?, cuda::Functions::resolve(library)?) };
    let driver = Driver { common, own: Own::Cuda(own) };
    driver_version(&driver).map(|number| (driver, Version::from_cuda(number)))
}

pub fn open_nvrtc(files: &mut Files, path: &Path, cards: &Cards, demand: Demand) -> Result<(Rtc, Version), String> {
    let library = files.open(path)?;
    // SAFETY: the file has NVRTC's name, and `load` keeps it loaded if the tables are kept.
    let (common, ptx) = unsafe { (nvrtc::Functions::resolve(library)?, ptx::Functions::resolve(library)?) };
    let (mut major, mut minor) = (0, 0);
    // SAFETY: both pointers are valid.
    unsafe { call!(common, nvrtcVersion(&mut major, &mut minor)) }.map_err(|error| error.to_string())?;
    let version = Version::new(major as u32, minor as u32, 0);
    let capabilities = known_capabilities(&common, &ptx).map_err(|error| error.to_string())?;
    cards.check_nvrtc((version, &capabilities), demand)?;
    let builtins = HERE.nvrtc_builtins(version.major, version.minor);
    files.open(&path.with_file_name(&builtins)).map_err(|problem| format!("its part {builtins}: {problem}"))?;
    Ok((Rtc { common, ptx: Some(ptx), capabilities }, version))
}

fn known_capabilities(nvrtc: &nvrtc::Functions, ptx: &ptx::Functions) -> Result<Vec<u32>> {
    let mut count = 0;
    // SAFETY: the list has the length that NVRTC asks for.
    unsafe {
        call!(nvrtc => ptx, nvrtcGetNumSupportedArchs(&mut count))?;
        let mut capabilities = vec![0u32; count.max(0) as usize];
        call!(nvrtc => ptx, nvrtcGetSupportedArchs(capabilities.as_mut_ptr().cast()))?;
        Ok(capabilities)
    }
}

pub fn open_cublas(files: &mut Files, path: &Path, _major: u32) -> Result<(cublas::Functions, Version), String> {
    // SAFETY: the file has cuBLASLt's name, and `load` keeps it loaded if the table is kept.
    let functions = unsafe { cublas::Functions::resolve(files.open(path)?) }?;
    // SAFETY: the call takes no arguments and needs no handle.
    let version = Version::from_library(unsafe { (functions.cublasLtGetVersion)() });
    Ok((functions, version))
}

pub fn open_cudnn(
    files: &mut Files,
    path: &Path,
    major: u32,
    cards: &Cards,
) -> Result<(cudnn::Functions, Version), String> {
    // SAFETY: the file has cuDNN's name, and `load` keeps it loaded if the table is kept.
    let functions = unsafe { cudnn::Functions::resolve(files.open(path)?) }?;
    // The front library ends the process at the first call if it cannot find this part.
    let graph = &HERE.library("cudnn_graph", 9);
    files.open(&path.with_file_name(graph)).map_err(|problem| format!("its part {graph}: {problem}"))?;
    // SAFETY: neither call takes arguments or needs a handle.
    let (version, cuda) = unsafe { ((functions.cudnnGetVersion)(), (functions.cudnnGetCudartVersion)()) };
    same_major("CUDA", Version::from_cuda(cuda as u32).major, major)?;
    cards.check_cudnn(Version::from_library(version))?;
    files.open_parts(path, "cudnn_engines_", 9)?;
    files.open_parts(path, "cudnn_heuristic", 9)?;
    Ok((functions, Version::from_library(version)))
}

pub fn open_cusparse(files: &mut Files, path: &Path, major: u32) -> Result<(cusparse::Functions, Version), String> {
    files.open_if_beside(path, &HERE.library("nvJitLink", major))?;
    // SAFETY: the file has cuSPARSE's name, and `load` keeps it loaded if the table is kept.
    let functions = unsafe { cusparse::Functions::resolve(files.open(path)?) }?;
    // SAFETY: the pointer is valid, and the call needs no handle.
    let version = read_version(|part, value| unsafe { call!(functions, cusparseGetProperty(part, value)) })?;
    // The file has one name under both majors.
    same_major("CUDA", if version >= Version::new(12, 6, 0) { 13 } else { 12 }, major)?;
    Ok((functions, version))
}

/// cuSOLVER links to cuBLAS, which must be the one that came with the cuBLASLt at `blas`.
pub fn open_cusolver(
    files: &mut Files,
    path: &Path,
    major: u32,
    blas: &Path,
) -> Result<(cusolver::Functions, Version), String> {
    files.open_if_beside(blas, &HERE.library("cublas", major))?;
    // SAFETY: the file has cuSOLVER's name, and `load` keeps it loaded if the table is kept.
    let functions = unsafe { cusolver::Functions::resolve(files.open(path)?) }?;
    // SAFETY: the pointer is valid, and the call needs no handle.
    let version = read_version(|part, value| unsafe { call!(functions, cusolverGetProperty(part, value)) })?;
    Ok((functions, version))
}

pub fn open_hip(files: &mut Files, path: &Path, _major: u32) -> Result<(Driver, Version), String> {
    let library = files.open(path)?;
    // SAFETY: the file has HIP's name, and `load` keeps it loaded if the tables are kept.
    let (common, own) = unsafe { (driver::Functions::resolve_twins(library)?, hip::Functions::resolve(library)?) };
    let driver = Driver { common, own: Own::Hip(own) };
    let number = driver_version(&driver)?;
    Ok((driver, Version::new(number / 10_000_000, number / 100_000 % 100, number % 100_000)))
}

pub fn open_hiprtc(files: &mut Files, path: &Path, major: u32) -> Result<(Rtc, Version), String> {
    // SAFETY: the file has hipRTC's name, and `load` keeps it loaded if the table is kept.
    let common = unsafe { nvrtc::Functions::resolve_twins(files.open(path)?) }?;
    // What hipRTC reports is the version of its interface, so the release is read from the file's full name.
    let file = path.canonicalize().unwrap_or_default();
    let minor = file.to_str().and_then(|file| file.rsplit_once(".so.")?.1.split('.').nth(1)?.parse().ok());
    Ok((Rtc { common, ptx: None, capabilities: Vec::new() }, Version::new(major, minor.unwrap_or(0), 0)))
}

pub fn open_miopen(files: &mut Files, path: &Path, rocm: u32) -> Result<(miopen::Functions, Version), String> {
    // SAFETY: the file has MIOpen's name, and `load` keeps it loaded if the table is kept.
    let functions = unsafe { miopen::Functions::resolve(files.open(path)?) }?;
    let [mut major, mut minor, mut patch] = [0; 3];
    // SAFETY: the pointers are valid, and the call needs no handle.
    unsafe { call!(functions, miopenGetVersion(&mut major, &mut minor, &mut patch)) }.map_err(|e| e.to_string())?;
    let version = Version::new(major as u32, minor as u32, patch as u32);
    same_major("ROCm", if version >= Version::new(3, 5, 0) { 7 } else { 6 }, rocm)?;
    Ok((functions, version))
}

fn driver_version(driver: &Driver) -> Result<u32, String> {
    let mut number = 0;
    // SAFETY: the pointer is valid, and this call needs no initialisation.
    unsafe { call!(driver, cuDriverGetVersion(&mut number)) }.map_err(|error| error.to_string())?;
    Ok(number as u32)
}

fn read_version(get: impl Fn(i32, &mut i32) -> Result<()>) -> Result<Version, String> {
    let part = |which| {
        let mut value = 0;
        get(which, &mut value).map(|()| value as u32).map_err(|error| error.to_string())
    };
    Ok(Version::new(part(cusparse::MAJOR_VERSION)?, part(cusparse::MINOR_VERSION)?, part(cusparse::PATCH_LEVEL)?))
}

fn same_major(family: &str, built_for: u32, major: u32) -> Result<(), String> {
    match built_for == major {
        true => Ok(()),
        false => Err(format!("built for {family} {built_for}, while the other libraries are for {family} {major}")),
    }
}
