//! Loading each library once, from the first place that has a usable copy.

use std::fmt;
use std::ops::Deref;
use std::path::{Path, PathBuf};
use std::sync::{Arc, OnceLock};

use serde::{Serialize, Serializer};

use crate::cards::{Cards, Demand};
use crate::driver::{Opened, count, list};
use crate::opening::*;
use crate::search::{Candidate, ROCM_MAJORS, is_version_of};
use crate::sys::driver::Driver;
use crate::sys::nvrtc::Rtc;
use crate::sys::{cublas, cudnn, cusolver, cusparse, miopen};
use crate::system::{HERE, held_libraries};
use crate::{Attempt, Component, Error, LibraryReport, Result, Search, Vendor};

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
    pub(crate) fn from_library(number: usize) -> Self {
        let number = number as u32;
        Self::new(number / 10_000, number / 100 % 100, number % 100)
    }

    /// From the form CUDA itself uses: 12080 is 12.8.
    pub(crate) fn from_cuda(number: u32) -> Self {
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

    /// What is known of the library without its functions.
    fn summary(&self) -> (Result<(&Path, Version)>, &[Attempt]) {
        let loaded = self.result.as_ref().map(|library| (library.path.as_path(), library.version));
        (loaded.map_err(Error::clone), &self.attempts)
    }
}

/// Opens the library at a path for a major of CUDA or ROCm, or says why it will not do.
type Open<'a, F> = &'a dyn Fn(&mut Files, &Path, u32) -> Result<(F, Version), String>;

/// The libraries of one [`Search`]. Each is loaded at its first use, and a failure is remembered.
#[derive(Default)]
pub struct Libraries {
    search: Search,
    vendor: OnceLock<Vendor>,
    cards: OnceLock<Cards>,
    cuda_majors: OnceLock<Vec<u32>>,
    rocm_major: OnceLock<u32>,
    cuda: OnceLock<Outcome<Driver>>,
    nvrtc: OnceLock<Outcome<Rtc>>,
    cublas: OnceLock<Outcome<cublas::Functions>>,
    cudnn: OnceLock<Outcome<cudnn::Functions>>,
    cusolver: OnceLock<Outcome<cusolver::Functions>>,
    cusparse: OnceLock<Outcome<cusparse::Functions>>,
    hip: OnceLock<Outcome<Driver>>,
    hiprtc: OnceLock<Outcome<Rtc>>,
    miopen: OnceLock<Outcome<miopen::Functions>>,
    pub(crate) opened: Opened,
}

impl Libraries {
    pub fn new(search: Search) -> Arc<Self> {
        Arc::new(Self { search, ..Self::default() })
    }

    /// The process's own set, searched for as the environment says at the first call.
    pub fn shared() -> Arc<Self> {
        static SHARED: OnceLock<Arc<Libraries>> = OnceLock::new();
        SHARED.get_or_init(|| Self::new(Search::from_env())).clone()
    }

    /// Whose GPUs are used: NVIDIA's if there are any, or else AMD's if there are any.
    pub fn vendor(&self) -> Vendor {
        let has_gpus = |driver: &Outcome<Driver>| driver.result.as_ref().is_ok_and(|d| count(d).is_ok_and(|n| n > 0));
        *self.vendor.get_or_init(|| {
            // A machine with NVIDIA's driver should hear about that, whatever graphics its processor has.
            let is_only_amd = self.search.sees_amd_gpu && self.cuda_outcome().result.is_err();
            let is_amd = !has_gpus(self.cuda_outcome()) && (has_gpus(self.hip_outcome()) || is_only_amd);
            if is_amd { Vendor::Amd } else { Vendor::Nvidia }
        })
    }

    /// Loads a library and gives its version. For NVIDIA's driver, that is the newest CUDA it supports.
    pub fn version(&self, component: Component) -> Result<Version> {
        self.summary(component).0.map(|(_, version)| version)
    }

    pub fn driver_version(&self) -> Result<Version> {
        Ok(self.driver()?.version)
    }

    /// The version of the toolkit that compiles the kernels. Scull does not use CUDA's runtime library.
    pub fn runtime_version(&self) -> Result<Version> {
        self.version(if self.vendor() == Vendor::Amd { Component::Hiprtc } else { Component::Nvrtc })
    }

    pub(crate) fn driver(&self) -> Result<Arc<Loaded<Driver>>> {
        if self.vendor() == Vendor::Amd { self.hip_outcome() } else { self.cuda_outcome() }.result.clone()
    }

    /// NVRTC or hipRTC.
    pub(crate) fn compiler(&self, which: Component) -> Result<Arc<Loaded<Rtc>>> {
        self.compiler_outcome(which).result.clone()
    }

    pub(crate) fn cublas(&self) -> Result<Arc<Loaded<cublas::Functions>>> {
        self.cublas_outcome().result.clone()
    }

    pub(crate) fn cudnn(&self) -> Result<Arc<Loaded<cudnn::Functions>>> {
        self.cudnn_outcome().result.clone()
    }

    pub(crate) fn cusolver(&self) -> Result<Arc<Loaded<cusolver::Functions>>> {
        self.cusolver_outcome().result.clone()
    }

    pub(crate) fn cusparse(&self) -> Result<Arc<Loaded<cusparse::Functions>>> {
        self.cusparse_outcome().result.clone()
    }

    pub(crate) fn miopen(&self) -> Result<Arc<Loaded<miopen::Functions>>> {
        self.miopen_outcome().result.clone()
    }

    /// The file a compiler was loaded from, or else the one it would be loaded from.
    pub(crate) fn compiler_file(&self, which: Component) -> Option<PathBuf> {
        if let Some(outcome) = if which == Component::Hiprtc { &self.hiprtc } else { &self.nvrtc }.get() {
            return outcome.result.as_ref().ok().map(|library| library.path.clone());
        }
        if self.search.hides(which) {
            return None;
        }
        let major = if which == Component::Nvrtc { self.cuda_majors()[0] } else { self.major(which) };
        self.search
            .candidates(which, major)
            .into_iter()
            .find(|file| !file.is_bare() && file.path.is_file())
            .map(|file| file.path)
    }

    pub(crate) fn library_report(&self, component: Component) -> LibraryReport {
        let (loaded, attempts) = self.summary(component);
        LibraryReport {
            component,
            path: loaded.as_ref().ok().map(|(path, _)| path.display().to_string()),
            version: loaded.as_ref().ok().map(|(_, version)| *version),
            error: loaded.err().map(|error| error.to_string()),
            tried: attempts.to_vec(),
        }
    }

    fn summary(&self, component: Component) -> (Result<(&Path, Version)>, &[Attempt]) {
        match component {
            Component::Driver => self.cuda_outcome().summary(),
            Component::Nvrtc | Component::Hiprtc => self.compiler_outcome(component).summary(),
            Component::CublasLt => self.cublas_outcome().summary(),
            Component::Cudnn => self.cudnn_outcome().summary(),
            Component::Cusolver => self.cusolver_outcome().summary(),
            Component::Cusparse => self.cusparse_outcome().summary(),
            Component::Hip => self.hip_outcome().summary(),
            Component::Miopen => self.miopen_outcome().summary(),
        }
    }

    /// NVIDIA's, of which there are none if the driver does not work.
    pub(crate) fn cards(&self) -> &Cards {
        self.cards.get_or_init(|| {
            let Ok(driver) = &self.cuda_outcome().result else { return Cards::default() };
            Cards::new(&list(driver).unwrap_or_default(), driver.version)
        })
    }

    fn cuda_majors(&self) -> &[u32] {
        self.cuda_majors.get_or_init(|| self.search.majors(self.cards().newest_major()))
    }

    /// The major of CUDA or ROCm that `component` must belong to.
    fn major(&self, component: Component) -> u32 {
        match component.vendor() {
            // One driver serves every CUDA major, so the value is not used.
            _ if component == Component::Driver => 0,
            Vendor::Nvidia => match self.cuda_majors() {
                [only] => *only,
                several => self.version(Component::Nvrtc).map_or(several[0], |nvrtc| nvrtc.major),
            },
            // A HIP that the process held may have no version in its name, so once loaded it is asked.
            Vendor::Amd => match self.hip.get().and_then(|hip| hip.result.as_ref().ok()) {
                Some(hip) if ROCM_MAJORS.contains(&hip.version.major) => hip.version.major,
                _ => *self.rocm_major.get_or_init(|| self.search.rocm_major()),
            },
        }
    }

    fn cuda_outcome(&self) -> &Outcome<Driver> {
        self.cuda.get_or_init(|| self.load(Component::Driver, &open_driver))
    }

    fn hip_outcome(&self) -> &Outcome<Driver> {
        self.hip.get_or_init(|| self.load(Component::Hip, &open_hip))
    }

    fn compiler_outcome(&self, which: Component) -> &Outcome<Rtc> {
        match which {
            Component::Hiprtc => self.hiprtc.get_or_init(|| self.load(which, &open_hiprtc)),
            _ => self.nvrtc.get_or_init(|| self.load_nvrtc()),
        }
    }

    /// The first copy that does the most for the machine's cards.
    fn load_nvrtc(&self) -> Outcome<Rtc> {
        let load = |demand| {
            let open = |files: &mut Files, path: &Path, _| open_nvrtc(files, path, self.cards(), demand);
            self.load_from(self.cuda_majors(), Component::Nvrtc, &open)
        };
        let [highest, lower @ ..] = Demand::HIGHEST_FIRST;
        lower.into_iter().fold(load(highest), |outcome, next| if outcome.result.is_ok() { outcome } else { load(next) })
    }

    fn cublas_outcome(&self) -> &Outcome<cublas::Functions> {
        self.cublas.get_or_init(|| self.load(Component::CublasLt, &open_cublas))
    }

    fn cudnn_outcome(&self) -> &Outcome<cudnn::Functions> {
        // cuDNN's engines open these two by name when they need them.
        let needs = [Component::CublasLt, Component::Nvrtc];
        let open = |files: &mut Files, path: &Path, major| open_cudnn(files, path, major, self.cards());
        self.cudnn.get_or_init(|| self.load_after(&needs, Component::Cudnn, &open))
    }

    fn cusolver_outcome(&self) -> &Outcome<cusolver::Functions> {
        let needs = [Component::CublasLt, Component::Cusparse];
        let open = |files: &mut Files, path: &Path, major| {
            open_cusolver(files, path, major, &self.cublas().map_err(|error| error.to_string())?.path)
        };
        self.cusolver.get_or_init(|| self.load_after(&needs, Component::Cusolver, &open))
    }

    fn cusparse_outcome(&self) -> &Outcome<cusparse::Functions> {
        self.cusparse.get_or_init(|| self.load(Component::Cusparse, &open_cusparse))
    }

    fn miopen_outcome(&self) -> &Outcome<miopen::Functions> {
        let needs = [Component::Hip, Component::Hiprtc];
        self.miopen.get_or_init(|| self.load_after(&needs, Component::Miopen, &open_miopen))
    }

    /// Loads a library after others that it asks the loader for by name, so that it gets our copies of them.
    fn load_after<F>(&self, needs: &[Component], component: Component, open: Open<F>) -> Outcome<F> {
        let files = self.search.candidates(component, self.major(component));
        // A library that is nowhere to be seen is not worth loading the others for.
        let is_present = !self.search.hides(component) && files.iter().any(|file| file.path.is_file());
        let missing = || needs.iter().find_map(|&other| self.version(other).err());
        let refusal = |error| Outcome::refused(component, format!("it needs another library, and {error}"));
        if let Some(error) = is_present.then(missing).flatten() {
            return refusal(error);
        }
        let outcome = self.load(component, open);
        match outcome.result.is_ok().then(missing).flatten() {
            Some(error) => Outcome { attempts: outcome.attempts, ..refusal(error) },
            None => outcome,
        }
    }

    fn load<F>(&self, component: Component, open: Open<F>) -> Outcome<F> {
        self.load_from(&[self.major(component)], component, open)
    }

    /// Tries every place for each major in turn. A failure is described for the first.
    fn load_from<F>(&self, majors: &[u32], component: Component, open: Open<F>) -> Outcome<F> {
        let remedy = || match component.package() {
            Some(_) => self.cards().remedy(component, majors[0]),
            None => component.remedy(majors[0]),
        };
        if self.search.hides(component) {
            return Outcome::refused(component, format!("it is switched off; {}", remedy()));
        }
        let mut attempts = Vec::new();
        let mut first_refusal = None;
        let places = |&major| self.search.candidates(component, major).into_iter().map(move |file| (major, file));
        for (major, candidate) in majors.iter().flat_map(places) {
            let mut files = Files::default();
            let opened = if candidate.is_bare() || candidate.path.is_file() {
                open(&mut files, &candidate.path, major)
            } else {
                Err(absence(component, &candidate.path))
            };
            let shown = candidate.path.display().to_string();
            if let Err(problem) = &opened {
                tracing::debug!("passed over {shown} for {component}: {problem}");
            }
            attempts.push(Attempt { origin: candidate.origin, path: shown, problem: opened.as_ref().err().cloned() });
            match opened {
                Ok((functions, version)) => {
                    // These libraries start threads and register exit handlers, so they are never unloaded.
                    std::mem::forget(files);
                    let path = true_path(candidate);
                    tracing::info!("loaded {component} {version} from {}", path.display());
                    return Outcome { result: Ok(Arc::new(Loaded { functions, path, version })), attempts };
                }
                Err(problem) if problem == ABSENT => {}
                Err(problem) => _ = first_refusal.get_or_insert(format!(" ({}: {problem})", candidate.path.display())),
            }
        }
        let reason = format!(
            "found no usable {} in {}{}; {}",
            component.file_name(majors[0]),
            self.search.summary(component),
            first_refusal.unwrap_or_default(),
            remedy()
        );
        Outcome { attempts, ..Outcome::refused(component, reason) }
    }
}

fn absence(component: Component, path: &Path) -> String {
    let is_here = |major: &u32| path.with_file_name(HERE.library("cudnn", *major)).is_file();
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
