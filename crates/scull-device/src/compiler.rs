//! Kernel source to a cubin through NVRTC, or to AMD's code object through hipRTC. Neither needs a driver or a GPU.

use std::ffi::CString;
use std::sync::Arc;
use std::time::UNIX_EPOCH;
use std::{fs, ptr};

use crate::cubin_cache::Key;
use crate::error::compiler_for;
use crate::sys::nvrtc::Functions;
use crate::sys::{Handle, buffer_text};
use crate::{Component, CubinCache, Error, Libraries, Result};

/// Any number of threads may compile at once.
#[derive(Clone)]
pub struct Compiler {
    libraries: Arc<Libraries>,
    cache: Option<CubinCache>,
}

impl Compiler {
    /// A compiler with the user's cache.
    pub fn new(libraries: &Arc<Libraries>) -> Self {
        Self::with_cache(libraries, CubinCache::from_env())
    }

    pub fn with_cache(libraries: &Arc<Libraries>, cache: Option<CubinCache>) -> Self {
        Self { libraries: libraries.clone(), cache }
    }

    /// Gives the cubin for an architecture such as `sm_80`, `sm_90a` or `gfx942`. A cached one loads no compiler.
    ///
    /// Included files are not part of the cache's key, so `source` must stand alone.
    pub fn compile(&self, source: &str, architecture: &str, options: &[&str]) -> Result<Vec<u8>> {
        let Some(cache) = &self.cache else {
            return Ok(self.compile_with_log(source, architecture, options)?.0);
        };
        let expected = self.key(source, architecture, options);
        if let Some(cubin) = expected.and_then(|key| cache.get(&key)) {
            return Ok(cubin);
        }
        // The copy that loads may not be the first one found.
        self.libraries.compiler(compiler_for(architecture))?;
        let key = self.key(source, architecture, options);
        if let Some(cubin) = key.filter(|_| key != expected).and_then(|key| cache.get(&key)) {
            return Ok(cubin);
        }
        let (cubin, _) = self.compile_with_log(source, architecture, options)?;
        if let Some(key) = key {
            cache.put(&key, &cubin);
        }
        Ok(cubin)
    }

    /// Always compiles, and also gives the log: warnings, and with `--ptxas-options=-v` registers and spills.
    pub fn compile_with_log(&self, source: &str, architecture: &str, options: &[&str]) -> Result<(Vec<u8>, String)> {
        let compiler = compiler_for(architecture);
        let target = match compiler {
            Component::Hiprtc => format!("--offload-arch={architecture}"),
            _ if architecture.starts_with("sm_") => format!("--gpu-architecture={architecture}"),
            _ => {
                return Err(Error::Invalid(format!("{architecture:?} is not an architecture such as sm_90 or gfx942")));
            }
        };
        let nvrtc = self.libraries.compiler(compiler)?;
        // A source says this to hipRTC with a pragma.
        let applies = |option: &&str| compiler == Component::Nvrtc || *option != "--device-as-default-execution-space";
        let options = options
            .iter()
            .copied()
            .filter(applies)
            .chain([target.as_str()])
            .map(c_string)
            .collect::<Result<Vec<_>>>()?;
        let pointers: Vec<_> = options.iter().map(|option| option.as_ptr()).collect();

        let program = Program::new(&nvrtc, source)?;
        // SAFETY: the program is alive and the list holds that many C strings.
        let compiled =
            unsafe { call!(nvrtc, nvrtcCompileProgram(program.handle, pointers.len() as i32, pointers.as_ptr())) };
        let log = program.log()?;
        match compiled {
            Ok(()) => Ok((program.cubin()?, log)),
            Err(error) if log.is_empty() => Err(error),
            Err(_) => Err(Error::Compile { architecture: architecture.to_owned(), log }),
        }
    }

    /// The compiler's version is represented by its file's size and date. Those can be read without loading it, and also
    /// tell patch releases apart, which the version it reports does not.
    fn key(&self, source: &str, architecture: &str, options: &[&str]) -> Option<Key> {
        let file = fs::metadata(self.libraries.compiler_file(compiler_for(architecture))?).ok()?;
        let modified = file.modified().ok()?.duration_since(UNIX_EPOCH).unwrap_or_default();
        let compiler = format!("nvrtc {} {}", file.len(), modified.as_nanos());
        Some(Key::new([compiler.as_str(), architecture, source].iter().chain(options).copied()))
    }
}

fn c_string(text: &str) -> Result<CString> {
    CString::new(text).map_err(|_| Error::Invalid("kernel source and options cannot hold a zero byte".to_owned()))
}

struct Program<'a> {
    nvrtc: &'a Functions,
    handle: Handle,
}

impl<'a> Program<'a> {
    fn new(nvrtc: &'a Functions, source: &str) -> Result<Self> {
        let (source, name, mut handle) = (c_string(source)?, c"kernels.cu", Handle::NULL);
        // SAFETY: both strings are terminated, and with no headers the two lists may be null.
        unsafe {
            call!(nvrtc, nvrtcCreateProgram(&mut handle, source.as_ptr(), name.as_ptr(), 0, ptr::null(), ptr::null()))
        }?;
        Ok(Self { nvrtc, handle })
    }

    fn log(&self) -> Result<String> {
        let mut bytes = 0;
        // SAFETY: the buffer has the size that NVRTC asks for.
        unsafe {
            call!(self.nvrtc, nvrtcGetProgramLogSize(self.handle, &mut bytes))?;
            let mut log = vec![0u8; bytes.max(1)];
            call!(self.nvrtc, nvrtcGetProgramLog(self.handle, log.as_mut_ptr().cast()))?;
            Ok(buffer_text(&log))
        }
    }

    fn cubin(&self) -> Result<Vec<u8>> {
        let mut bytes = 0;
        // SAFETY: the buffer has the size that NVRTC asks for.
        unsafe {
            call!(self.nvrtc, nvrtcGetCUBINSize(self.handle, &mut bytes))?;
            let mut cubin = vec![0u8; bytes];
            call!(self.nvrtc, nvrtcGetCUBIN(self.handle, cubin.as_mut_ptr().cast()))?;
            Ok(cubin)
        }
    }
}

impl Drop for Program<'_> {
    fn drop(&mut self) {
        // SAFETY: the program is destroyed once.
        unsafe { (self.nvrtc.nvrtcDestroyProgram)(&mut self.handle) };
    }
}
