//! Kernel source to a cubin or PTX through NVRTC, or to AMD's code object through hipRTC. Neither needs a driver or a GPU.

use std::ffi::CString;
use std::sync::Arc;
use std::time::UNIX_EPOCH;
use std::{fs, ptr};

use crate::cards::Code;
use crate::cubin_cache::Key;
use crate::error::compiler_for;
use crate::sys::nvrtc::Rtc;
use crate::sys::{Handle, buffer_text, ptx};
use crate::{Component, CubinCache, Error, Libraries, OLDEST_CAPABILITY, Result};

const LEAN_OPTIONS: [&str; 3] = ["--minimal", "--builtin-move-forward=false", "--builtin-initializer-list=false"];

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
    /// It gives PTX instead for a name such as `compute_90`, and for an architecture that is too new for NVRTC.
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
        let architecture = &self.nearest(architecture)?;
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

    /// What [`Self::compile`] would give, if that needs no compiler.
    pub fn cached(&self, source: &str, architecture: &str, options: &[&str]) -> Option<Vec<u8>> {
        self.cache.as_ref()?.get(&self.key(source, architecture, options)?)
    }

    /// Always compiles, and also gives the log: warnings, and with `--ptxas-options=-v` registers and spills.
    pub fn compile_with_log(&self, source: &str, architecture: &str, options: &[&str]) -> Result<(Vec<u8>, String)> {
        let (compiler, architecture) = (compiler_for(architecture), self.nearest(architecture)?);
        let target = match compiler {
            Component::Hiprtc => format!("--offload-arch={architecture}"),
            _ => format!("--gpu-architecture={architecture}"),
        };
        let nvrtc = self.libraries.compiler(compiler)?;
        // A source says this to hipRTC with a pragma.
        let applies = |option: &&str| compiler == Component::Nvrtc || *option != "--device-as-default-execution-space";
        // NVRTC parses one program at a time, however many threads compile. These options halve that turn.
        let is_recent = compiler == Component::Nvrtc && (nvrtc.version.major, nvrtc.version.minor) >= (12, 4);
        let options = options
            .iter()
            .copied()
            .filter(applies)
            .chain(LEAN_OPTIONS.into_iter().filter(|_| is_recent))
            .chain([target.as_str()])
            .map(c_string)
            .collect::<Result<Vec<_>>>()?;
        let pointers: Vec<_> = options.iter().map(|option| option.as_ptr()).collect();

        let program = Program::new(&nvrtc, source)?;
        // SAFETY: the program is alive and the list holds that many C strings.
        let compiled =
            unsafe { call!(nvrtc, nvrtcCompileProgram(program.handle, pointers.len() as i32, pointers.as_ptr())) };
        let log = program.log()?;
        match (compiled, &nvrtc.ptx) {
            (Ok(()), Some(ptx)) if architecture.starts_with("compute_") => Ok((program.ptx(ptx)?, log)),
            (Ok(()), _) => Ok((program.cubin()?, log)),
            (Err(error), _) if log.is_empty() => Err(error),
            (Err(_), _) => Err(Error::Compile { architecture, log }),
        }
    }

    /// Loads the compiler, and gives what it should be asked for in place of `architecture`.
    fn nearest(&self, architecture: &str) -> Result<String> {
        let component = compiler_for(architecture);
        if component == Component::Hiprtc {
            return self.libraries.compiler(component).map(|_| architecture.to_owned());
        }
        let digits = ["sm_", "compute_"].iter().find_map(|kind| architecture.strip_prefix(kind));
        let card = digits.and_then(|digits| digits.trim_end_matches('a').parse().ok());
        let card = card.filter(|&card| card >= OLDEST_CAPABILITY).ok_or_else(|| {
            Error::Invalid(format!("{architecture:?} is not an architecture such as sm_90 or gfx942"))
        })?;
        let nvrtc = self.libraries.compiler(component)?;
        match self.libraries.cards().code((nvrtc.version, &nvrtc.capabilities), card) {
            Ok(Code::Cubin) => Ok(architecture.to_owned()),
            Ok(Code::Ptx(earlier)) => Ok(format!("compute_{earlier}")),
            Err(reason) => Err(Error::Unavailable { component, reason }),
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
    nvrtc: &'a Rtc,
    handle: Handle,
}

impl<'a> Program<'a> {
    fn new(nvrtc: &'a Rtc, source: &str) -> Result<Self> {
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

    /// With its terminator.
    fn ptx(&self, functions: &ptx::Functions) -> Result<Vec<u8>> {
        let mut bytes = 0;
        // SAFETY: the buffer has the size that NVRTC asks for.
        unsafe {
            call!(self.nvrtc => functions, nvrtcGetPTXSize(self.handle, &mut bytes))?;
            let mut text = vec![0u8; bytes];
            call!(self.nvrtc => functions, nvrtcGetPTX(self.handle, text.as_mut_ptr().cast()))?;
            Ok(text)
        }
    }
}

impl Drop for Program<'_> {
    fn drop(&mut self) {
        // SAFETY: the program is destroyed once.
        unsafe { (self.nvrtc.nvrtcDestroyProgram)(&mut self.handle) };
    }
}
