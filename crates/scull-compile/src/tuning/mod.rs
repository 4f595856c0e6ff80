//! What timing has found, kept in memory and optionally in a tuning file that many processes may share.
//!
//! Problems, devices and choices are text whose meaning belongs to the backend. Trouble with a file never stops
//! inference: it gives one warning, and the file is left as it is.

mod file;
mod table;
#[cfg(test)]
mod tests;

use std::path::PathBuf;
use std::sync::{Mutex, MutexGuard, OnceLock, PoisonError};

use table::{Record, Table};

/// How many candidates level 1 times.
const BEST_FEW: usize = 4;
/// The level that times everything; higher ones mean the same.
const EXHAUSTIVE: u32 = 2;

/// How one kind of operator is tuned. Two kinds may name the same file.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Settings {
    /// 0 trusts heuristics, 1 times the best few candidates, 2 and up time all.
    pub level: u32,
    /// Supplies earlier results, at level 0 too. It need not exist.
    pub path: Option<PathBuf>,
    /// Whether new results are added to the file.
    pub writeback: bool,
}

impl Settings {
    /// How many of a ranked list of candidates to time.
    pub fn candidates_to_time(&self) -> usize {
        match self.level {
            0 => 0,
            1 => BEST_FEW,
            _ => usize::MAX,
        }
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Key {
    /// Everything about the operation that bears on the choice, starting with its kind.
    pub problem: String,
    pub device: String,
    /// The versions of the code that the choice refers to.
    pub library: String,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Entry {
    /// Read from a file, this can be anything: check it before use.
    pub choice: String,
    pub microseconds: f32,
}

/// Tuning results, bounded in bytes, for any number of threads. Dropping it saves.
#[derive(Debug)]
pub struct Store {
    settings: Settings,
    state: Mutex<State>,
    /// Keeps saves in order without holding up look-ups.
    saving: Mutex<()>,
    warning: OnceLock<String>,
}

#[derive(Debug, Default)]
struct State {
    known: Table,
    unsaved: Table,
}

impl Store {
    pub fn open(settings: Settings) -> Self {
        let store = Self { settings, state: Mutex::default(), saving: Mutex::default(), warning: OnceLock::new() };
        if let Some(path) = &store.settings.path {
            match file::read(path) {
                Ok(known) => store.state().known = known,
                Err(reason) => store.warn(&format!("the tuning file {} is ignored: {reason}", path.display())),
            }
        }
        store
    }

    pub fn settings(&self) -> &Settings {
        &self.settings
    }

    /// The result for `key`, unless it came from a shallower search than this store's level asks for.
    pub fn get(&self, key: &Key) -> Option<Entry> {
        let state = self.state();
        let record = state.known.get(key).filter(|record| record.level >= self.level())?;
        Some(Entry { choice: record.choice.clone(), microseconds: record.microseconds })
    }

    /// Records a result in place of any earlier one. No file is touched until [`Store::save`].
    pub fn insert(&self, key: Key, entry: Entry) {
        // JSON cannot hold such a time, and no measurement gives one.
        if !entry.microseconds.is_finite() {
            return;
        }
        let (Key { problem, device, library }, Entry { choice, microseconds }) = (key, entry);
        let record = Record { problem, device, library, choice, microseconds, level: self.level() };
        let mut state = self.state();
        if self.settings.writeback && self.settings.path.is_some() {
            state.unsaved.insert(record.clone());
        }
        state.known.insert(record);
    }

    /// With writeback on, merges new results into whatever the file holds by now.
    ///
    /// A failure has been logged and the results are kept for another try, so only a caller whose purpose is the
    /// file needs the message.
    pub fn save(&self) -> Result<(), String> {
        let _saving = self.saving.lock().unwrap_or_else(PoisonError::into_inner);
        let mut additions = std::mem::take(&mut self.state().unsaved);
        let Some(path) = self.settings.path.as_ref().filter(|_| !additions.is_empty()) else {
            return Ok(());
        };
        file::merge(path, &additions).map_err(|reason| {
            let mut state = self.state();
            additions.extend(&state.unsaved);
            state.unsaved = additions;
            let message = format!("the tuning file {} is not updated: {reason}", path.display());
            self.warn(&message);
            message
        })
    }

    /// Fails as [`Store::save`] would, even with nothing to save, but leaves the file as it is.
    pub fn check_writable(&self) -> Result<(), String> {
        let Some(path) = &self.settings.path else { return Ok(()) };
        file::rehearse(path).map_err(|reason| format!("the tuning file {} cannot be written: {reason}", path.display()))
    }

    /// The warning that was logged about the file, if any.
    pub fn warning(&self) -> Option<&str> {
        self.warning.get().map(String::as_str)
    }

    fn level(&self) -> u32 {
        self.settings.level.min(EXHAUSTIVE)
    }

    fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn warn(&self, message: &str) {
        if self.warning.set(message.to_owned()).is_ok() {
            tracing::warn!("{message}");
        }
    }
}

impl Drop for Store {
    fn drop(&mut self) {
        _ = self.save();
    }
}
