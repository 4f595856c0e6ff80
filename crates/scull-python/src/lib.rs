//! `scull._native`: the little that the Python package in `python/scull` cannot do in Python.

mod arrays;
mod bindings;
mod context;
mod copies;
mod dlpack;
mod fork;
mod gpu;
mod model;
mod ocr;
mod paddle;
mod pending;
mod processing;
mod signals;
mod strided;
mod tensor;

use std::ffi::OsString;
use std::path::PathBuf;

use pyo3::prelude::*;

pyo3::import_exception!(scull._errors, Error);

fn raised(error: scull::Error) -> PyErr {
    Error::new_err((error.to_string(), format!("{:?}", error.kind()).to_lowercase()))
}

/// Comes before a model or a GPU is opened.
fn begin_use() {
    scull_cli::log_to_stderr(0);
    scull::hosting::hold_warnings();
    fork::note_use();
}

/// Each GPU's name and compute capability. None is listed where there is no driver.
#[pyfunction]
fn gpus(py: Python<'_>) -> Vec<(String, (u32, u32))> {
    let gpus = py.detach(scull::gpu::report::list);
    gpus.into_iter().map(|gpu| (gpu.name, gpu.compute_capability)).collect()
}

/// Runs the `scull` command and gives its exit code.
#[pyfunction]
fn command(py: Python<'_>, arguments: Vec<OsString>) -> u8 {
    py.detach(|| scull_cli::main(arguments))
}

// `scull.inference` relies on the GIL to keep each of its steps whole.
#[pymodule(gil_used = true)]
fn _native(module: &Bound<'_, PyModule>) -> PyResult<()> {
    // An environment that was never activated shows in no variable.
    let folders = module.py().import("site")?.call_method0("getsitepackages")?.extract::<Vec<PathBuf>>()?;
    scull::hosting::set_site_packages(folders);
    fork::register(module)?;
    module.add("VERSION", env!("CARGO_PKG_VERSION"))?;
    paddle::register(module)?;
    ocr::register(module)?;
    module.py().import("atexit")?.call_method1("register", (wrap_pyfunction!(pending::end_runs, module)?,))?;
    module.py().import("atexit")?.call_method1("register", (wrap_pyfunction!(signals::warn, module)?,))?;
    module.add("OFFSETS_SUFFIX", scull::OFFSETS_SUFFIX)?;
    module.add_class::<model::Model>()?;
    module.add_class::<model::ThreadPool>()?;
    module.add_class::<context::Context>()?;
    module.add_class::<pending::Pending>()?;
    module.add_class::<copies::Copies>()?;
    module.add_class::<gpu::Gpu>()?;
    module.add_class::<gpu::Stream>()?;
    module.add_class::<tensor::Tensor>()?;
    module.add_function(wrap_pyfunction!(gpu::devices, module)?)?;
    module.add_function(wrap_pyfunction!(gpu::current_device, module)?)?;
    module.add_function(wrap_pyfunction!(gpu::last_error, module)?)?;
    module.add_function(wrap_pyfunction!(tensor::from_dlpack, module)?)?;
    module.add_function(wrap_pyfunction!(model::default_threads, module)?)?;
    module.add_function(wrap_pyfunction!(gpus, module)?)?;
    module.add_function(wrap_pyfunction!(command, module)?)
}
