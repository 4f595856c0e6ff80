//! PyO3 and NumPy's bindings fill some cells at their first use, and let go of the GIL while they hold one. Python forks
//! with the GIL, so a fork cannot wait for them then. It fills them all just before, or waits for the thread that does.

use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use pyo3::prelude::*;
use pyo3::types::{IntoPyDict, PyList};
use scull::hosting::error;
use scull::{DType, Tensor};

use crate::arrays::{to_array, to_tensor};
use crate::{dlpack, raised};

/// Until a model or a GPU is opened nothing needs NumPy, which the command does without.
static IS_IN_USE: AtomicBool = AtomicBool::new(false);

pub fn note_use() {
    IS_IN_USE.store(true, Relaxed);
}

pub fn register(module: &Bound<'_, PyModule>) -> PyResult<()> {
    if let Some(register) = module.py().import("os")?.getattr_opt("register_at_fork")? {
        let hooks = [("before", wrap_pyfunction!(fill_cells, module)?)].into_py_dict(module.py())?;
        register.call((), Some(&hooks))?;
    }
    Ok(())
}

/// Goes once through each kind of conversion and error that a call can meet.
#[pyfunction]
fn fill_cells(py: Python<'_>) -> PyResult<()> {
    let list = PyList::new(py, [0])?;
    list.extract::<Vec<usize>>()?;
    dlpack::gpu_of(&list)?;
    let wrong_type = list.extract::<String>().err();
    for error in wrong_type.into_iter().chain([raised(error!(Input, ""))]) {
        // Python has notes from 3.11 on.
        error.value(py).call_method1("add_note", (error.to_string(),)).ok();
    }
    wrap_pyfunction!(crate::command, py)?.call1((0,)).err();
    if IS_IN_USE.load(Relaxed) {
        py.import("scull._arrays")?;
        let array = to_array(Tensor::zeros(DType::U8, &[1]).map_err(raised)?, &numpy::dtype::<u8>(py))?;
        to_tensor("", &array, None)?;
    }
    Ok(())
}
