//! A log on standard error. It takes no lock on it, since a child could be forked while another thread writes a line.

use std::fmt::{self, Write as _};
use std::io::{self, Write};
use std::sync::Once;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use scull_ir::fork::{self, Brief};
use scull_ir::printable;
use tracing::field::Field;
use tracing::level_filters::LevelFilter;
use tracing::span::{Attributes, Id, Record};
use tracing::{Event, Level, Metadata, Subscriber};

/// Sends messages up to `level`, which `GLOG_v` may raise, to standard error. Each begins with its level and `prefix`.
/// Only the first call counts.
pub fn log_to_stderr(level: Level, prefix: &'static str) {
    static STARTED: Once = Once::new();
    let start = || _ = tracing::subscriber::set_global_default(Log { level: scull_device::log_level(level), prefix });
    if !STARTED.is_completed() {
        fork::undivided(|| STARTED.call_once(start));
    }
}

/// Warnings that wait for [`take_warnings`], once [`hold_warnings`] was called.
static HELD: Brief<Option<Vec<String>>> = Brief::new(None);
static HAS_HELD: AtomicBool = AtomicBool::new(false);

/// Any more go to standard error.
const MAX_HELD: usize = 256;

/// Keeps warnings out of the log, for a language that has its own way to show them.
pub fn hold_warnings() {
    HELD.lock().get_or_insert_default();
}

/// Those that were held since the last call, from any thread.
pub fn take_warnings() -> Vec<String> {
    if !HAS_HELD.load(Relaxed) {
        return Vec::new();
    }
    HAS_HELD.store(false, Relaxed);
    HELD.lock().as_mut().map(std::mem::take).unwrap_or_default()
}

struct Log {
    level: Level,
    prefix: &'static str,
}

/// Standard error, without the lock that the standard library puts around it.
#[cfg(unix)]
fn stderr() -> io::Result<impl Write> {
    std::os::fd::AsFd::as_fd(&io::stderr()).try_clone_to_owned().map(std::fs::File::from)
}

#[cfg(not(unix))]
fn stderr() -> io::Result<impl Write> {
    Ok(io::stderr())
}

impl Subscriber for Log {
    fn enabled(&self, metadata: &Metadata<'_>) -> bool {
        metadata.is_event() && *metadata.level() <= self.level
    }

    fn max_level_hint(&self) -> Option<LevelFilter> {
        Some(self.level.into())
    }

    fn event(&self, event: &Event<'_>) {
        let (level, mut text) = (*event.metadata().level(), String::new());
        event.record(&mut |field: &Field, value: &dyn fmt::Debug| match field.name() {
            "message" => _ = write!(text, " {value:?}"),
            name => _ = write!(text, " {name}={value:?}"),
        });
        if level == Level::WARN
            && let Some(held) = HELD.lock().as_mut().filter(|held| held.len() < MAX_HELD)
        {
            held.push(printable(text.trim_start()));
            return HAS_HELD.store(true, Relaxed);
        }
        let text = format!("{:>5}{}{text}", level.as_str(), self.prefix);
        let lines: String = text.lines().map(|line| printable(line) + "\n").collect();
        // A log on a full disk must not stop a run.
        _ = stderr().and_then(|mut stderr| stderr.write_all(lines.as_bytes()));
    }

    // No span is enabled.
    fn new_span(&self, _: &Attributes<'_>) -> Id {
        Id::from_u64(1)
    }

    fn record(&self, _: &Id, _: &Record<'_>) {}

    fn record_follows_from(&self, _: &Id, _: &Id) {}

    fn enter(&self, _: &Id) {}

    fn exit(&self, _: &Id) {}
}
