//! Loading each library once, from the first place that has a usable copy.

use std::fmt;
use std::ops::Deref;
use std::path::{Path, PathBuf};
use std::sync::{Arc, OnceLock};

use libloading::Library;
use serde::{Serialize, Serializer};

use crate::search::{Candidate, entries, held_libraries, is_version_of};
use crate::sys::{cublas, cuda, cudnn, nvrtc};
use crate::{Attempt, Component, Error, LibraryReport, Result, Search};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Version {
    pub major: u32,
    pub minor: u32,
    pub patch: u32,
}

impl Version {
    pub const fn new(major: u32, minor: u32, patch: u32) -> Self {
        Self { major, minor, patch }
    }

    /// From the form cuBLASLt and cuDNN use: 91900 is 9.19.0.
    fn from_library(number: usize) -> Self {
        let number = number as u32;
        Self::new(number / 10_000, number / 100 % 100, number % 100)
    }

    /// From the form CUDA itself uses: 12080 is 12.8.
    fn from_cuda(number: u32) -> Self {
        Self::new(number / 1000, number % 1000 / 10, 0)
    }
}

impl fmt::Display for Version {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(&format!("{}.{}.{}", self.major, self.minor, self.patch))
    }
}

impl Serialize for Version {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_str(self)
    }
}

/// A library that stays loaded for the life of the process.
pub(crate) struct Loaded<F> {
    functions: F,
    pub path: PathBuf,
    pub version: Version,
}

impl<F> Deref for Loaded<F> {
    type Target = F;

    fn deref(&self) -> &F {
        &self.functions
    }
}

struct Outcome<F> {
    result: Result<Arc<Loaded<F>>>,
    attempts: Vec<Attempt>,
}

impl<F> Outcome<F> {
    fn refused(component: Component, reason: String) -> Self {
        Self { result: Err(Error::Unavailable { component, reason }), attempts: Vec::new() }
    }

    fn report(&self, component: Component) -> LibraryReport {
        let loaded = self.result.as_ref().ok();
        LibraryReport {
            component,
            path: loaded.map(|library| library.path.display().to_string()),
            version: loaded.map(|library| library.version),
            error: self.result.as_ref().err().map(Error::to_string),
            tried: self.attempts.clone(),
        }
    }
}

/// Opens the library at a path for a CUDA major, or says why it will not do.
type Open<F> = fn(&mut Files, &Path, u32) -> Result<(F, Version), String>;

/// The libraries of one [`Search`]. Each is loaded at its first use, and a failure is remembered.
pub struct Libraries {
    search: Search,
    major: OnceLock<u32>,
    driver: OnceLock<Outcome<cuda::Functions>>,
    nvrtc: OnceLock<Outcome<nvrtc::Functions>>,
    cublas: OnceLock<Outcome<cublas::Functions>>,
    cudnn: OnceLock<Outcome<cudnn::Functions>>,
}

impl Libraries {
    pub fn new(search: Search) -> Arc<Self> {
        Arc::new(Self {
            search,
            major: OnceLock::new(),
            driver: OnceLock::new(),
            nvrtc: OnceLock::new(),
            cublas: OnceLock::new(),
            cudnn: OnceLock::new(),
        })
    }

    /// The process's own set, searched for as the environment says at the first call.
    pub fn shared() -> Arc<Self> {
        static SHARED: OnceLock<Arc<Libraries>> = OnceLock::new();
        SHARED.get_or_init(|| Self::new(Search::from_env())).clone()
    }

    /// Loads a library and gives its version. For the driver, that is the newest CUDA it supports.
    pub fn version(&self, component: Component) -> Result<Version> {
        Ok(match component {
            Component::Driver => self.driver()?.version,
            Component::Nvrtc => self.nvrtc()?.version,
            Component::CublasLt => self.cublas()?.version,
            Component::Cudnn => self.cudnn()?.version,
        })
    }

    pub(crate) fn driver(&self) -> Result<Arc<Loaded<cuda::Functions>>> {
        self.driver_outcome().result.clone()
    }

    pub(crate) fn nvrtc(&self) -> Result<Arc<Loaded<nvrtc::Functions>>> {
        self.nvrtc_outcome().result.clone()
    }

    pub(crate) fn cublas(&self) -> Result<Arc<Loaded<cublas::Functions>>> {
        self.cublas_outcome().result.clone()
    }

    pub(crate) fn cudnn(&self) -> Result<Arc<Loaded<cudnn::Functions>>> {
        self.cudnn_outcome().result.clone()
    }

    /// The file NVRTC was loaded from, or else the one it would be loaded from.
    pub(crate) fn nvrtc_file(&self) -> Option<PathBuf> {
        if let Some(outcome) = self.nvrtc.get() {
            return outcome.result.as_ref().ok().map(|library| library.path.clone());
        }
        if self.search.hides(Component::Nvrtc) {
            return None;
        }
        let candidates = self.search.candidates(Component::Nvrtc, self.major());
        candidates.into_iter().find(|file| !file.is_bare() && file.path.is_file()).map(|file| file.path)
    }

    pub(crate) fn library_report(&self, component: Component) -> LibraryReport {
        match component {
            Component::Driver => self.driver_outcome().report(component),
            Component::Nvrtc => self.nvrtc_outcome().report(component),
            Component::CublasLt => self.cublas_outcome().report(component),
            Component::Cudnn => self.cudnn_outcome().report(component),
        }
    }

    fn major(&self) -> u32 {
        *self.major.get_or_init(|| self.search.major(self.driver().ok().map(|driver| driver.version.major)))
    }

    fn driver_outcome(&self) -> &Outcome<cuda::Functions> {
        // One driver serves every CUDA major, so the value is not used.
        self.driver.get_or_init(|| self.load(Component::Driver, 0, open_driver))
    }

    fn nvrtc_outcome(&self) -> &Outcome<nvrtc::Functions> {
        self.nvrtc.get_or_init(|| self.load(Component::Nvrtc, self.major(), open_nvrtc))
    }

    fn cublas_outcome(&self) -> &Outcome<cublas::Functions> {
        self.cublas.get_or_init(|| self.load(Component::CublasLt, self.major(), open_cublas))
    }

    fn cudnn_outcome(&self) -> &Outcome<cudnn::Functions> {
        self.cudnn.get_or_init(|| {
            let outcome = self.load(Component::Cudnn, self.major(), open_cudnn);
            if outcome.result.is_err() {
                return outcome;
            }
            // cuDNN's engines open these two by name when they need them, and so get the copies loaded here.
            match self.cublas().and(self.nvrtc()) {
                Ok(_) => outcome,
                Err(error) => Outcome {
                    attempts: outcome.attempts,
                    ..Outcome::refused(Component::Cudnn, format!("it needs another library, and {error}"))
                },
            }
        })
    }

    fn load<F>(&self, component: Component, major: u32, open: Open<F>) -> Outcome<F> {
        if self.search.hides(component) {
            return Outcome::refused(component, "it is switched off".to_owned());
        }
        let mut attempts = Vec::new();
        let mut first_refusal = None;
        for candidate in self.search.candidates(component, major) {
            let mut files = Files::default();
            let opened = if candidate.is_bare() || candidate.path.is_file() {
                open(&mut files, &candidate.path, major)
            } else {
                Err(absence(component, &candidate.path))
            };
            let shown = candidate.path.display().to_string();
            attempts.push(Attempt { origin: candidate.origin, path: shown, problem: opened.as_ref().err().cloned() });
            match opened {
                Ok((functions, version)) => {
                    // These libraries start threads and register exit handlers, so they are never unloaded.
                    std::mem::forget(files);
                    let path = true_path(candidate);
                    tracing::debug!("loaded {component} {version} from {}", path.display());
                    return Outcome { result: Ok(Arc::new(Loaded { functions, path, version })), attempts };
                }
                Err(problem) if problem == ABSENT => {}
                Err(problem) => _ = first_refusal.get_or_insert(format!(" ({}: {problem})", candidate.path.display())),
            }
        }
        let reason = format!(
            "found no usable {} in {}{}; {}",
            component.file_name(major),
            self.search.summary(component),
            first_refusal.unwrap_or_default(),
            component.remedy(major)
        );
        Outcome { attempts, ..Outcome::refused(component, reason) }
    }
}

const ABSENT: &str = "not there";

fn absence(component: Component, path: &Path) -> String {
    let is_here = |major: &u32| path.with_file_name(format!("libcudnn.so.{major}")).is_file();
    match [8, 7].into_iter().find(|major| component == Component::Cudnn && is_here(major)) {
        Some(major) => format!("the folder has cuDNN {major}, and 9 is needed"),
        None => ABSENT.to_owned(),
    }
}

/// The file behind a candidate that has been loaded.
fn true_path(candidate: Candidate) -> PathBuf {
    if !candidate.is_bare() {
        return candidate.path;
    }
    let name = candidate.path.to_string_lossy();
    // The driver's file is named after its release, not after the `.1` it is asked for by.
    let name = name.strip_suffix(".1").unwrap_or(&name);
    held_libraries().into_iter().find(|path| is_version_of(path, name)).unwrap_or(candidate.path.clone())
}

/// The files opened for one candidate. Dropping them keeps a refused copy from answering to its name later.
#[derive(Default)]
struct Files(Vec<Library>);

impl Files {
    fn open(&mut self, path: &Path) -> Result<&Library, String> {
        // SAFETY: loading runs the library's initialisers. It has one of NVIDIA's names and lies where the user's
        // own settings point, which is the trust the system's loader gives it too.
        let library = unsafe { Library::new(path) }.map_err(|error| {
            let message = error.to_string();
            let message = message.strip_prefix(&format!("{}: ", path.display())).unwrap_or(&message);
            if message.starts_with("cannot open shared object file: No such") { ABSENT } else { message }.to_owned()
        })?;
        self.0.push(library);
        Ok(&self.0[self.0.len() - 1])
    }

    /// Opens the files beside `path` whose names start with `prefix`. A library asks for its parts by bare name,
    /// which finds none in a pip package, or those of another installation, unless they are already loaded.
    fn open_parts(&mut self, path: &Path, prefix: &str, version: &str) -> Result<(), String> {
        let parts = entries(path.parent().unwrap_or(path), prefix);
        for part in parts.iter().filter(|part| part.to_string_lossy().ends_with(version)) {
            self.open(part).map_err(|problem| format!("its part {} failed to load: {problem}", part.display()))?;
        }
        Ok(())
    }
}

fn open_driver(files: &mut Files, path: &Path, _major: u32) -> Result<(cuda::Functions, Version), String> {
    // SAFETY: the file has the driver's name, and `load` keeps it loaded if the table is kept.
    let functions = unsafe { cuda::Functions::resolve(files.open(path)?) }?;
    let mut number = 0;
    // SAFETY: the pointer is valid, and this call needs no initialisation.
    unsafe { call!(functions, cuDriverGetVersion(&mut number)) }.map_err(|error| error.to_string())?;
    Ok((functions, Version::from_cuda(number as u32)))
}

fn open_nvrtc(files: &mut Files, path: &Path, _major: u32) -> Result<(nvrtc::Functions, Version), String> {
    // SAFETY: the file has NVRTC's name, and `load` keeps it loaded if the table is kept.
    let functions = unsafe { nvrtc::Functions::resolve(files.open(path)?) }?;
    let (mut major, mut minor) = (0, 0);
    // SAFETY: both pointers are valid.
    unsafe { call!(functions, nvrtcVersion(&mut major, &mut minor)) }.map_err(|error| error.to_string())?;
    let builtins = format!("libnvrtc-builtins.so.{major}.{minor}");
    files.open(&path.with_file_name(&builtins)).map_err(|problem| format!("its part {builtins}: {problem}"))?;
    Ok((functions, Version::new(major as u32, minor as u32, 0)))
}

fn open_cublas(files: &mut Files, path: &Path, _major: u32) -> Result<(cublas::Functions, Version), String> {
    // SAFETY: the file has cuBLASLt's name, and `load` keeps it loaded if the table is kept.
    let functions = unsafe { cublas::Functions::resolve(files.open(path)?) }?;
    // SAFETY: the call takes no arguments and needs no handle.
    let version = Version::from_library(unsafe { (functions.cublasLtGetVersion)() });
    Ok((functions, version))
}

fn open_cudnn(files: &mut Files, path: &Path, major: u32) -> Result<(cudnn::Functions, Version), String> {
    // SAFETY: the file has cuDNN's name, and `load` keeps it loaded if the table is kept.
    let functions = unsafe { cudnn::Functions::resolve(files.open(path)?) }?;
    // The front library ends the process at the first call if it cannot find this part.
    let graph = "libcudnn_graph.so.9";
    files.open(&path.with_file_name(graph)).map_err(|problem| format!("its part {graph}: {problem}"))?;
    // SAFETY: neither call takes arguments or needs a handle.
    let (version, cuda) = unsafe { ((functions.cudnnGetVersion)(), (functions.cudnnGetCudartVersion)()) };
    let built_for = Version::from_cuda(cuda as u32).major;
    if built_for != major {
        return Err(format!("built for CUDA {built_for}, while the other libraries are for CUDA {major}"));
    }
    files.open_parts(path, "libcudnn_engines_", ".so.9")?;
    files.open_parts(path, "libcudnn_heuristic", ".so.9")?;
    Ok((functions, Version::from_library(version)))
}
