//! `PD_Config`: `scull_paddle`'s, and what only C needs around it.

mod guest;
mod honoured;
mod inert;
mod refused;

use std::ffi::{CStr, CString, c_char};
use std::path::PathBuf;

pub use guest::borrowed_stream;
use scull::hosting::{Brief, ensure};
use scull::{Error, Result};

use crate::call::guard;
use crate::handles::{self, Object};

/// The settings for one predictor. If a setting fails or is refused, so does PD_PredictorCreate, for the same reason.
pub struct Config(Brief<Settings>);

impl Object for Config {
    const NAME: &str = "PD_Config";
}

impl Config {
    fn new(settings: Settings) -> Self {
        Self(Brief::new(settings))
    }

    /// The settings, for the one predictor that may be made from them.
    pub fn spend(&self) -> Result<Settings> {
        let mut settings = self.0.lock();
        ensure!(!settings.spent, Option, "the config is no longer valid: each one makes one predictor");
        settings.spent = true;
        Ok(settings.clone())
    }
}

#[derive(Clone, Default)]
pub struct Settings {
    paddle: scull_paddle::Config,
    /// The folder, the graph and the parameters, for getters to point into.
    paths: [CString; 3],
    spent: bool,
    /// The first setter to fail. Setters return nothing, so this is how a program that checks nothing finds out.
    failure: Option<Error>,
    inert: inert::Inert,
}

impl Settings {
    pub fn checked(self) -> Result<scull_paddle::Config> {
        self.failure.map_or(Ok(self.paddle), Err)
    }

    /// A path that has not changed keeps its address.
    fn refresh_paths(&mut self) {
        let paths = [self.paddle.model_dir(), &self.paddle.prog_file, &self.paddle.params_file];
        for (text, path) in self.paths.iter_mut().zip(paths.map(|path| path.as_os_str().as_encoded_bytes())) {
            if text.as_bytes() != path {
                *text = CString::new(path).unwrap_or_default();
            }
        }
    }
}

/// Any bytes on Unix, and UTF-8 on Windows.
fn path(text: &CStr) -> PathBuf {
    #[cfg(unix)]
    return <std::ffi::OsStr as std::os::unix::ffi::OsStrExt>::from_bytes(text.to_bytes()).into();
    #[cfg(windows)]
    return text.to_string_lossy().into_owned().into();
}

/// Two of Paddle's getters return memory from `malloc`, and programs that know it call `free`.
fn malloc_string(text: &CStr) -> *mut c_char {
    // SAFETY: `text` is a terminated string.
    unsafe { libc::strdup(text.as_ptr()) }
}

fn get<T: Default>(config: *mut Config, read: impl FnOnce(&Settings) -> T) -> T {
    guard(|| Ok(read(&handles::get(config)?.0.lock())))
}

fn set(config: *mut Config, change: impl FnOnce(&mut Settings)) {
    try_set(config, |settings| {
        change(settings);
        Ok(())
    });
}

fn try_set(config: *mut Config, change: impl FnOnce(&mut Settings) -> Result<()>) {
    guard(|| {
        let config = handles::get(config)?;
        let mut settings = config.0.lock();
        change(&mut settings).map(|()| settings.refresh_paths()).inspect_err(|error| {
            settings.failure.get_or_insert_with(|| error.clone());
        })
    });
}
