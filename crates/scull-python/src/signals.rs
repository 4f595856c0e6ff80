//! Long calls without the GIL, which Ctrl-C can still stop.

use std::cell::Cell;

use pyo3::exceptions::PyRuntimeWarning;
use pyo3::prelude::*;
use scull::hosting::{self, error};

use crate::raised;

thread_local! {
    /// With the generation in which it was asked: a thread that forks is the main one of its child.
    static IS_MAIN: Cell<Option<(u64, bool)>> = const { Cell::new(None) };
    /// What Python raised during this thread's call.
    static RAISED: Cell<Option<PyErr>> = const { Cell::new(None) };
}

/// Runs `work` without the GIL. On the main thread, where Python handles signals, an exception from one stops it.
pub fn interruptibly<T: Send>(py: Python<'_>, work: impl FnOnce() -> scull::Result<T> + Send) -> PyResult<T> {
    let is_main = || {
        let threading = py.import("threading")?;
        threading.call_method0("main_thread")?.getattr("ident")?.eq(threading.call_method0("get_ident")?)
    };
    let known = IS_MAIN.get().filter(|&(generation, _)| generation == hosting::generation());
    let (generation, is_main) = known.unwrap_or_else(|| (hosting::generation(), is_main().unwrap_or(false)));
    IS_MAIN.set(Some((generation, is_main)));
    let is_signalled = || call_back(|py| py.check_signals()).is_err();
    let outcome = py.detach(|| if is_main { hosting::watching(is_signalled, work) } else { work() });
    let outcome = RAISED.take().map_or_else(|| outcome.map_err(raised), Err);
    let warned = warn(py);
    outcome.and_then(|outcome| warned.map(|()| outcome))
}

/// Hands Python the warnings of this call, and of work in the background since the last.
#[pyfunction]
pub fn warn(py: Python<'_>) -> PyResult<()> {
    hosting::take_warnings().into_iter().try_for_each(|message| {
        py.import("warnings")?.call_method1("warn", (message, py.get_type::<PyRuntimeWarning>(), 2)).map(drop)
    })
}

/// Calls Python from within [`interruptibly`], which raises any exception in the end.
pub fn call_back<T>(work: impl FnOnce(Python<'_>) -> PyResult<T>) -> scull::Result<T> {
    Python::attach(|py| work(py).map_err(|cause| RAISED.set(Some(cause))))
        .map_err(|()| error!(Input, "Python raised an exception"))
}
