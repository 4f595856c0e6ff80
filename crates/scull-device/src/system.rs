//! What differs between operating systems in finding a library: its name, its folders and the loader.

use std::path::{Path, PathBuf};

use libloading::Library;

use crate::search::entries;

/// How NVIDIA names and lays out its libraries. Other Unix systems have none, and count as Linux.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum System {
    Linux,
    Windows,
}

pub const HERE: System = if cfg!(windows) { System::Windows } else { System::Linux };

impl System {
    pub fn driver(self) -> &'static str {
        if self == Self::Windows { "nvcuda.dll" } else { "libcuda.so.1" }
    }

    /// The file of the library `stem`, such as `cublasLt`.
    pub fn library(self, stem: &str, version: u32) -> String {
        match (self, stem) {
            (Self::Linux, _) => format!("lib{stem}.so.{version}"),
            (Self::Windows, "nvrtc") => format!("nvrtc64_{version}0_0.dll"),
            (Self::Windows, "nvJitLink") => format!("nvJitLink_{version}0_0.dll"),
            (Self::Windows, _) => format!("{stem}64_{version}.dll"),
        }
    }

    pub fn nvrtc_builtins(self, major: u32, minor: u32) -> String {
        match self {
            Self::Linux => format!("libnvrtc-builtins.so.{major}.{minor}"),
            Self::Windows => format!("nvrtc-builtins64_{major}{minor}.dll"),
        }
    }

    /// The libraries in `folder` whose stems start with `start`.
    pub fn family(self, folder: &Path, start: &str, version: u32) -> Vec<PathBuf> {
        let pattern = self.library(&format!("{start}*"), version);
        let (before, after) = pattern.split_once('*').unwrap_or_default();
        entries(folder, before).into_iter().filter(|file| file.to_string_lossy().ends_with(after)).collect()
    }

    /// Where a toolkit keeps its libraries.
    pub fn toolkit_folders(self) -> &'static [&'static str] {
        if self == Self::Windows { &["bin/x64", "bin"] } else { &["lib64", "lib"] }
    }

    pub fn conda_folders(self) -> &'static [&'static str] {
        if self == Self::Windows { &["Library/bin/x64", "Library/bin"] } else { &["lib"] }
    }

    /// Where one of NVIDIA's wheels keeps them.
    pub fn wheel_folders(self) -> &'static [&'static str] {
        if self == Self::Windows { &["bin/x86_64", "bin"] } else { &["lib"] }
    }

    /// The variable that lists the loader's folders.
    pub fn loader_variable(self) -> &'static str {
        if self == Self::Windows { "PATH" } else { "LD_LIBRARY_PATH" }
    }

    /// The folders of packages that a Python under `prefix` may have.
    pub fn site_packages(self, prefix: &Path) -> Vec<PathBuf> {
        if self == Self::Windows {
            return vec![prefix.join("Lib/site-packages")];
        }
        let pythons = ["lib", "lib64"].into_iter().flat_map(|folder| entries(&prefix.join(folder), "python3"));
        pythons.flat_map(|python| ["site-packages", "dist-packages"].map(|name| python.join(name))).collect()
    }

    /// The prefix of the Python in a folder of `PATH`, if one is there.
    pub fn python_prefix(self, bin: &Path) -> Option<&Path> {
        let names = if self == Self::Windows { &["python.exe"][..] } else { &["python3", "python"] };
        names.iter().any(|name| bin.join(name).is_file()).then_some(())?;
        if self == Self::Windows && !bin.ends_with("Scripts") { Some(bin) } else { bin.parent() }
    }
}

/// `Ok(None)` if there is no such file.
///
/// # Safety
/// Loading runs the library's initialisers.
#[cfg(unix)]
pub unsafe fn open(path: &Path) -> Result<Option<Library>, String> {
    // SAFETY: passed on to the caller.
    unsafe { Library::new(path) }.map(Some).or_else(|error| {
        let message = error.to_string();
        let message = message.strip_prefix(&format!("{}: ", path.display())).unwrap_or(&message);
        let is_absent =
            message.starts_with("cannot open shared object file: No such") || message.contains("(no such file");
        if is_absent { Ok(None) } else { Err(message.to_owned()) }
    })
}

/// As on Unix. A library's own imports are looked for beside it, and nothing in the working directory.
///
/// # Safety
/// Loading runs the library's initialisers.
#[cfg(windows)]
pub unsafe fn open(path: &Path) -> Result<Option<Library>, String> {
    use libloading::os::windows::{self, LOAD_LIBRARY_SEARCH_DEFAULT_DIRS, LOAD_LIBRARY_SEARCH_DLL_LOAD_DIR};

    let beside = if path.is_absolute() { LOAD_LIBRARY_SEARCH_DLL_LOAD_DIR } else { 0 };
    // The loader takes no forward slashes.
    let path: PathBuf = path.components().collect();
    // SAFETY: passed on to the caller.
    match unsafe { windows::Library::load_with_flags(&path, LOAD_LIBRARY_SEARCH_DEFAULT_DIRS | beside) } {
        Ok(library) => Ok(Some(library.into())),
        Err(_) if beside == 0 || !path.is_file() => Ok(None),
        Err(error) => Err(std::error::Error::source(&error).unwrap_or(&error).to_string()),
    }
}

/// The loader's own folders. Naming them lets the CUDA major and NVRTC's identity be read with nothing loaded.
pub fn loader_folders() -> Vec<PathBuf> {
    let settings = entries(Path::new("/etc/ld.so.conf.d"), "").into_iter().flat_map(std::fs::read_to_string);
    let listed = settings.flat_map(|text| text.lines().map(|line| PathBuf::from(line.trim())).collect::<Vec<_>>());
    listed.chain(["/usr/lib64".into(), "/usr/lib".into()]).filter(|path| path.is_absolute() && path.is_dir()).collect()
}

/// The shared libraries in this process. Only Linux tells.
pub fn held_libraries() -> Vec<PathBuf> {
    let maps =
        if cfg!(target_os = "linux") { std::fs::read("/proc/self/maps").unwrap_or_default() } else { Vec::new() };
    let maps = String::from_utf8_lossy(&maps);
    let files = maps.lines().filter_map(|line| Some(&line[line.find('/')?..]));
    let mut paths: Vec<_> = files.filter(|file| file.contains(".so")).map(PathBuf::from).collect();
    paths.dedup();
    paths
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The names are those in NVIDIA's wheels.
    #[test]
    fn windows_has_its_own_names() {
        let windows = System::Windows;
        let names = [("nvrtc", 13), ("nvJitLink", 13), ("cublasLt", 13), ("cudnn_graph", 9)];
        let expected = ["nvrtc64_130_0.dll", "nvJitLink_130_0.dll", "cublasLt64_13.dll", "cudnn_graph64_9.dll"];
        assert_eq!(names.map(|(stem, version)| windows.library(stem, version)), expected);
        assert_eq!(windows.nvrtc_builtins(12, 9), "nvrtc-builtins64_129.dll");
        let folder = tempfile::tempdir().unwrap();
        let files = ["cudnn_engines_precompiled64_9.dll", "cudnn_engines_precompiled64_8.dll", "cudnn_ops64_9.dll"];
        files.iter().for_each(|file| std::fs::write(folder.path().join(file), "").unwrap());
        assert_eq!(windows.family(folder.path(), "cudnn_engines_", 9), [folder.path().join(files[0])]);
    }
}
