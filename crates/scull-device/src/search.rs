//! Where the libraries may be. Nothing here loads one.

use std::ffi::OsString;
use std::path::{Path, PathBuf};
use std::sync::OnceLock;
use std::{env, fmt, fs};

use serde::Serialize;

use crate::system::{HERE, held_libraries, loader_folders};
use crate::{Component, Vendor};

/// The supported major versions of CUDA and ROCm, best first.
const MAJORS: [u32; 2] = [13, 12];
pub(crate) const ROCM_MAJORS: [u32; 2] = [7, 6];

/// Why a place is searched, in the order of the search.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Origin {
    Given,
    Process,
    CudnnFlag,
    CudaFlag,
    RocmFlag,
    Pip,
    Conda,
    Toolkit,
    Rocm,
    Loader,
}

impl fmt::Display for Origin {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Given => "the given folders",
            Self::Process => "this process",
            Self::CudnnFlag => "FLAGS_cudnn_dir",
            Self::CudaFlag => "FLAGS_cuda_dir",
            Self::RocmFlag => "FLAGS_rocm_dir",
            Self::Pip => "pip packages",
            Self::Conda => "conda",
            Self::Toolkit => "the CUDA toolkit",
            Self::Rocm => "ROCm",
            Self::Loader => "the loader's path",
        })
    }
}

/// A file that may be a library. A bare file name leaves the search to the system's loader.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Candidate {
    pub origin: Origin,
    pub path: PathBuf,
}

impl Candidate {
    pub fn is_bare(&self) -> bool {
        self.path.parent() == Some(Path::new(""))
    }
}

static SITE_PACKAGES: OnceLock<Vec<PathBuf>> = OnceLock::new();

/// Names the package folders of the Python that this process runs, which the environment may not reveal. They come
/// before other pip packages in later searches. Only the first call counts.
pub fn set_site_packages(folders: Vec<PathBuf>) {
    SITE_PACKAGES.get_or_init(|| folders);
}

/// The places to look in, best first.
#[derive(Clone, Debug, Default)]
pub struct Search {
    /// Shared libraries that the process held when the search was made.
    held: Vec<PathBuf>,
    roots: Vec<(Origin, PathBuf)>,
    asks_loader: bool,
    /// Whether the kernel has AMD's compute driver.
    pub(crate) sees_amd_gpu: bool,
    hidden: Vec<Component>,
}

impl Search {
    /// The search that the process's environment describes.
    pub fn from_env() -> Self {
        let mut search = Self::from_variables(&|name| env::var_os(name));
        // On Windows these would lie on the current drive, where any user may create them.
        if cfg!(unix) {
            search.add(Origin::Toolkit, "/usr/local/cuda".into());
            search.add(Origin::Rocm, "/opt/rocm".into());
        }
        for folder in loader_folders() {
            search.add(Origin::Loader, folder);
        }
        Self { held: held_libraries(), asks_loader: true, sees_amd_gpu: Path::new("/dev/kfd").exists(), ..search }
    }

    /// Looks for every library, the driver too, in these folders and nowhere else.
    pub fn only(folders: impl IntoIterator<Item = PathBuf>) -> Self {
        let mut search = Self::default();
        folders.into_iter().for_each(|folder| search.add(Origin::Given, folder));
        search
    }

    /// Treats a library as absent.
    #[must_use]
    pub fn without(mut self, component: Component) -> Self {
        self.hidden.push(component);
        self
    }

    fn from_variables(variable: &dyn Fn(&str) -> Option<OsString>) -> Self {
        let folder = |name| variable(name).filter(|value| !value.is_empty()).map(PathBuf::from);
        // An empty item means the working directory, which is no place to take code from unasked.
        let list = |name| -> Vec<PathBuf> {
            env::split_paths(&variable(name).unwrap_or_default()).filter(|item| item != Path::new("")).collect()
        };
        let python_prefix = list("PATH").iter().find_map(|bin| HERE.python_prefix(bin)).map(Path::to_owned);
        // Debian's pip installs under /usr/local for the Python in /usr.
        let local_prefix = python_prefix.as_ref().map(|prefix| prefix.join("local"));
        let user_prefix = folder("HOME").map(|home| home.join(".local"));

        let mut packages = SITE_PACKAGES.get().cloned().unwrap_or_default();
        packages.extend(site_packages([folder("VIRTUAL_ENV"), folder("CONDA_PREFIX")]));
        packages.extend(list("PYTHONPATH"));
        packages.extend(site_packages([python_prefix, local_prefix, user_prefix]));

        let mut search = Self::default();
        for (origin, folders) in [
            (Origin::CudnnFlag, Vec::from_iter(folder("FLAGS_cudnn_dir"))),
            (Origin::CudaFlag, Vec::from_iter(folder("FLAGS_cuda_dir"))),
            (Origin::RocmFlag, Vec::from_iter(folder("FLAGS_rocm_dir"))),
            (Origin::Pip, packages),
            (Origin::Conda, Vec::from_iter(folder("CONDA_PREFIX"))),
            (Origin::Toolkit, [folder("CUDA_HOME"), folder("CUDA_PATH")].into_iter().flatten().collect()),
            (Origin::Rocm, [folder("ROCM_PATH"), folder("HIP_PATH")].into_iter().flatten().collect()),
            (Origin::Loader, list(HERE.loader_variable())),
        ] {
            folders.into_iter().for_each(|folder| search.add(origin, folder));
        }
        search
    }

    fn add(&mut self, origin: Origin, folder: PathBuf) {
        let root = (origin, std::path::absolute(&folder).unwrap_or(folder));
        if !self.roots.contains(&root) {
            let position = self.roots.partition_point(|(earlier, _)| *earlier as u8 <= origin as u8);
            self.roots.insert(position, root);
        }
    }

    pub(crate) fn hides(&self, component: Component) -> bool {
        self.hidden.contains(&component)
    }

    fn roots_of(&self, component: Component) -> impl Iterator<Item = &(Origin, PathBuf)> {
        self.roots.iter().filter(move |(origin, _)| match origin {
            Origin::Given => true,
            // Only the loader knows which copy matches the kernel module; toolkits carry stubs.
            _ if component == Component::Driver => false,
            Origin::CudnnFlag => component == Component::Cudnn,
            Origin::CudaFlag | Origin::Toolkit => component.vendor() == Vendor::Nvidia,
            Origin::RocmFlag | Origin::Rocm => component.vendor() == Vendor::Amd,
            Origin::Process | Origin::Pip | Origin::Conda | Origin::Loader => true,
        })
    }

    /// Every file that could be `component` for one major, best first, whether it exists or not.
    pub(crate) fn candidates(&self, component: Component, major: u32) -> Vec<Candidate> {
        let name = component.file_name(major);
        // PyTorch ships AMD's libraries without a version in their names.
        let plain = name.rsplit_once('.').filter(|_| component.vendor() == Vendor::Amd).map(|(plain, _)| plain);
        let is_it = |path: &&PathBuf| is_version_of(path, &name) || plain.is_some_and(|plain| path.ends_with(plain));
        let held = self.held.iter().filter(is_it);
        let mut all: Vec<_> = held.map(|path| Candidate { origin: Origin::Process, path: path.clone() }).collect();
        for (origin, root) in self.roots_of(component) {
            let files = folders(*origin, root, component, major).into_iter().map(|folder| folder.join(&name));
            all.extend(files.map(|path| Candidate { origin: *origin, path }));
        }
        if self.asks_loader {
            all.push(Candidate { origin: Origin::Loader, path: name.into() });
        }
        all
    }

    /// The CUDA majors that all libraries may be taken from, best first and at least one: that which the process already
    /// uses, or else those of the NVRTCs in the order found, since no model runs without one.
    pub(crate) fn majors(&self, newest: Option<u32>) -> Vec<u32> {
        let allowed = || MAJORS.into_iter().filter(|&major| newest.is_none_or(|newest| major <= newest));
        let is_held = |major: &u32| {
            let names = ["cudart", "nvrtc", "cublasLt"].map(|name| HERE.library(name, *major));
            self.held.iter().any(|path| names.iter().any(|name| is_version_of(path, name)))
        };
        if let Some(held) = allowed().find(is_held) {
            return vec![held];
        }
        let place = |major| {
            let name = Component::Nvrtc.file_name(major);
            self.roots_of(Component::Nvrtc).position(|(origin, root)| {
                folders(*origin, root, Component::Nvrtc, major).iter().any(|folder| folder.join(&name).is_file())
            })
        };
        let mut installed: Vec<_> = allowed().filter(|&major| place(major).is_some()).collect();
        installed.sort_by_key(|&major| place(major));
        if installed.is_empty() { vec![allowed().next().unwrap_or(MAJORS[MAJORS.len() - 1])] } else { installed }
    }

    /// The one ROCm major that all libraries are taken from: that of the first HIP or hipRTC found.
    pub(crate) fn rocm_major(&self) -> u32 {
        let first = |major: u32| {
            let candidates = [Component::Hip, Component::Hiprtc].map(|component| self.candidates(component, major));
            let found = candidates.iter().flatten().filter(|file| !file.is_bare() && file.path.is_file());
            found.map(|file| file.origin as u8).min().unwrap_or(u8::MAX)
        };
        ROCM_MAJORS.into_iter().min_by_key(|&major| first(major)).unwrap_or(ROCM_MAJORS[0])
    }

    /// The places searched for `component`, short enough for an error message.
    pub(crate) fn summary(&self, component: Component) -> String {
        let named = self.roots_of(component).filter(|(origin, _)| *origin != Origin::Loader);
        let mut places: Vec<_> = named.map(|(_, root)| root.display().to_string()).collect();
        places.dedup();
        places.extend(self.asks_loader.then(|| Origin::Loader.to_string()));
        if places.is_empty() { "no folder".to_owned() } else { places.join(", ") }
    }
}

/// The folders under a root that hold libraries.
fn folders(origin: Origin, root: &Path, component: Component, major: u32) -> Vec<PathBuf> {
    let under = |root: &Path, names: &[&str]| names.iter().map(|name| root.join(name)).collect::<Vec<_>>();
    match origin {
        Origin::Given | Origin::Process | Origin::Loader => vec![root.to_owned()],
        Origin::CudnnFlag | Origin::CudaFlag | Origin::RocmFlag => {
            [vec![root.to_owned()], under(root, HERE.toolkit_folders())].concat()
        }
        Origin::Conda => under(root, HERE.conda_folders()),
        Origin::Toolkit | Origin::Rocm => under(root, HERE.toolkit_folders()),
        Origin::Pip => {
            let package = match component.package() {
                Some(package) if component == Component::Cudnn || major == 12 => {
                    format!("nvidia/{}", package.replace('-', "_"))
                }
                Some(_) => format!("nvidia/cu{major}"),
                None => "_rocm_sdk_core".to_owned(),
            };
            under(&root.join(package), HERE.wheel_folders())
        }
    }
}

/// Whether `path` is the library `name`, perhaps under a longer version such as `libnvrtc.so.13.0.88`.
pub(crate) fn is_version_of(path: &Path, name: &str) -> bool {
    let rest = path.file_name().and_then(|file| file.to_str()?.strip_prefix(name));
    rest.is_some_and(|rest| rest.is_empty() || rest.starts_with('.'))
}

/// The entries of a folder whose names start with `prefix`, sorted.
pub(crate) fn entries(folder: &Path, prefix: &str) -> Vec<PathBuf> {
    let all = fs::read_dir(folder).into_iter().flatten().flatten();
    let mut paths: Vec<_> =
        all.filter(|entry| entry.file_name().to_string_lossy().starts_with(prefix)).map(|entry| entry.path()).collect();
    paths.sort();
    paths
}

fn site_packages(prefixes: impl IntoIterator<Item = Option<PathBuf>>) -> Vec<PathBuf> {
    prefixes.into_iter().flatten().flat_map(|prefix| HERE.site_packages(&prefix)).filter(|own| own.is_dir()).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn touch(root: &Path, file: &str) {
        fs::create_dir_all(root.join(file).parent().unwrap()).unwrap();
        fs::write(root.join(file), "").unwrap();
    }

    fn search(root: &Path, variables: &[(&str, &str)]) -> Search {
        Search::from_variables(&|name| {
            variables.iter().find(|(key, _)| *key == name).map(|(_, folder)| root.join(folder).into())
        })
    }

    #[test]
    #[cfg(unix)]
    fn places_come_in_the_documented_order() {
        let root = tempfile::tempdir().unwrap();
        let root = root.path();
        for prefix in ["venv", "conda", "usr", "home/.local"] {
            touch(root, &format!("{prefix}/lib/python3.12/site-packages/marker"));
        }
        touch(root, "usr/local/lib/python3.12/dist-packages/marker");
        touch(root, "usr/bin/python3");
        let mut search = search(
            root,
            &[
                ("LD_LIBRARY_PATH", "loader"),
                ("CUDA_HOME", "toolkit"),
                ("HOME", "home"),
                ("PATH", "usr/bin"),
                ("PYTHONPATH", "extra"),
                ("CONDA_PREFIX", "conda"),
                ("VIRTUAL_ENV", "venv"),
                ("FLAGS_cuda_dir", "flag"),
                ("FLAGS_cudnn_dir", "cudnn"),
            ],
        );
        search.held = vec![root.join("held/libnvrtc.so.13.0.88"), root.join("held/libnvrtc.so.130")];
        search.add(Origin::Toolkit, root.join("default"));
        let candidates = search.candidates(Component::Nvrtc, 13);
        let folders: Vec<_> = candidates.iter().map(|c| c.path.parent().unwrap().strip_prefix(root).unwrap()).collect();
        let expected = [
            "held",
            "flag",
            "flag/lib64",
            "flag/lib",
            "venv/lib/python3.12/site-packages/nvidia/cu13/lib",
            "conda/lib/python3.12/site-packages/nvidia/cu13/lib",
            "extra/nvidia/cu13/lib",
            "usr/lib/python3.12/site-packages/nvidia/cu13/lib",
            "usr/local/lib/python3.12/dist-packages/nvidia/cu13/lib",
            "home/.local/lib/python3.12/site-packages/nvidia/cu13/lib",
            "conda/lib",
            "toolkit/lib64",
            "toolkit/lib",
            "default/lib64",
            "default/lib",
            "loader",
        ];
        assert_eq!(folders, expected.map(Path::new));
        assert_eq!(search.candidates(Component::Cudnn, 13)[0].path, root.join("cudnn/libcudnn.so.9"));
        assert_eq!(search.candidates(Component::Driver, 13), []);
    }

    #[test]
    #[cfg(windows)]
    fn dlls_are_found_in_wheels_and_toolkits() {
        let root = tempfile::tempdir().unwrap();
        let files =
            ["venv/Lib/site-packages/nvidia/cu13/bin/x86_64/nvrtc64_130_0.dll", "toolkit/bin/x64/nvrtc64_130_0.dll"];
        files.iter().chain(&["venv/Scripts/python.exe"]).for_each(|file| touch(root.path(), file));
        let search = search(root.path(), &[("PATH", "venv/Scripts"), ("CUDA_PATH", "toolkit")]);
        let found = search.candidates(Component::Nvrtc, 13).into_iter().map(|file| file.path);
        assert_eq!(Vec::from_iter(found.filter(|file| file.is_file())), files.map(|file| root.path().join(file)));
    }

    #[test]
    #[cfg(unix)]
    fn the_major_follows_the_process_then_the_first_nvrtc_the_driver_can_run() {
        let root = tempfile::tempdir().unwrap();
        let root = root.path();
        touch(root, "new/libnvrtc.so.13");
        touch(root, "pip/nvidia/cuda_nvrtc/lib/libnvrtc.so.12");

        let mut new_first = search(root, &[("FLAGS_cuda_dir", "new"), ("PYTHONPATH", "pip")]);
        assert_eq!([None, Some(14), Some(13)].map(|driver| new_first.majors(driver)), [[13, 12]; 3]);
        assert_eq!(new_first.majors(Some(12)), [12]);
        new_first.held = vec!["/torch/libcudart.so.12.8.90".into()];
        assert_eq!(new_first.majors(Some(13)), [12]);
        assert_eq!(search(root, &[("CUDA_HOME", "new"), ("PYTHONPATH", "pip")]).majors(Some(13)), [12]);
        assert_eq!([Some(13), Some(12)].map(|driver| search(root, &[]).majors(driver)), [[13], [12]]);
    }

    #[test]
    fn empty_variables_never_mean_the_working_directory() {
        assert_eq!(Search::from_variables(&|_| Some(OsString::new())).roots, []);
    }
}
