//! The `PD_Config` functions that choose the model, the device, the precision and the threads.

use std::ffi::c_char;

use bytes::Bytes;

use super::{Config, Settings, get, path, set, try_set};
use crate::arrays::{self, PD_Cstr};
use crate::call::{guard, items, text};
use crate::handles;
use crate::types::{PD_Bool, PD_PrecisionType};

#[unsafe(no_mangle)]
pub extern "C" fn PD_ConfigCreate() -> *mut Config {
    guard(|| Ok(handles::give(Config::new(Settings::default()))))
}

/// A new config with the same settings.
#[unsafe(no_mangle)]
pub extern "C" fn scull_config_copy(config: *mut Config) -> *mut Config {
    get(config, |settings| handles::give(Config::new(settings.clone())))
}

/// Harmless on a config that PD_PredictorCreate has taken.
#[unsafe(no_mangle)]
pub extern "C" fn PD_ConfigDestroy(config: *mut Config) {
    handles::destroy(config);
}

/// Takes a graph file and a parameters file, or a folder and the name that its files share. `params_file` is empty
/// for an ONNX model, or to find the parameters beside the graph.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn PD_ConfigSetModel(config: *mut Config, prog_file: *const c_char, params_file: *const c_char) {
    try_set(config, |settings| {
        // SAFETY: the caller's contract.
        let (graph, params) =
            unsafe { (text(prog_file, "the model's path")?, text(params_file, "the parameters' path")?) };
        settings.paddle.set_model(&path(graph), &path(params));
        Ok(())
    });
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn PD_ConfigSetProgFile(config: *mut Config, prog_file: *const c_char) {
    try_set(config, |settings| {
        // SAFETY: the caller's contract.
        settings.paddle.prog_file = path(unsafe { text(prog_file, "the model's path") }?);
        Ok(())
    });
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn PD_ConfigSetParamsFile(config: *mut Config, params_file: *const c_char) {
    try_set(config, |settings| {
        // SAFETY: the caller's contract.
        settings.paddle.params_file = path(unsafe { text(params_file, "the parameters' path") }?);
        Ok(())
    });
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn PD_ConfigSetModelDir(config: *mut Config, model_dir: *const c_char) {
    try_set(config, |settings| {
        // SAFETY: the caller's contract.
        settings.paddle.set_model_dir(&path(unsafe { text(model_dir, "the model's folder") }?));
        Ok(())
    });
}

/// Valid until the path is set again or the config is destroyed.
#[unsafe(no_mangle)]
pub extern "C" fn PD_ConfigGetProgFile(config: *mut Config) -> *const c_char {
    get(config, |settings| settings.paths[1].as_ptr())
}

/// Valid until the path is set again or the config is destroyed.
#[unsafe(no_mangle)]
pub extern "C" fn PD_ConfigGetParamsFile(config: *mut Config) -> *const c_char {
    get(config, |settings| settings.paths[2].as_ptr())
}

/// Valid until the path is set again or the config is destroyed.
#[unsafe(no_mangle)]
pub extern "C" fn PD_ConfigGetModelDir(config: *mut Config) -> *const c_char {
    get(config, |settings| settings.paths[0].as_ptr())
}

/// Copies both buffers. `params_size` is 0 for an ONNX model.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn PD_ConfigSetModelBuffer(
    config: *mut Config,
    prog_buffer: *const c_char,
    prog_size: usize,
    params_buffer: *const c_char,
    params_size: usize,
) {
    try_set(config, |settings| {
        // SAFETY: the caller's contract.
        let graph = unsafe { items(prog_buffer.cast(), prog_size, "the model's buffer") }?;
        // SAFETY: the caller's contract.
        let params = unsafe { items(params_buffer.cast(), params_size, "the parameters' buffer") }?;
        settings.paddle.set_model_buffer(Bytes::copy_from_slice(graph), Bytes::copy_from_slice(params));
        Ok(())
    });
}

#[unsafe(no_mangle)]
pub extern "C" fn PD_ConfigModelFromMemory(config: *mut Config) -> PD_Bool {
    get(config, |settings| settings.paddle.model_from_memory().into())
}

/// The GPU's pool of memory starts with that size, if there is room for it.
#[unsafe(no_mangle)]
pub extern "C" fn PD_ConfigEnableUseGpu(
    config: *mut Config,
    memory_pool_init_size_mb: u64,
    device_id: i32,
    precision: PD_PrecisionType,
) {
    let pool_mebibytes = memory_pool_init_size_mb.try_into().unwrap_or(i64::MAX);
    try_set(config, |settings| settings.paddle.enable_use_gpu(pool_mebibytes, device_id.into(), precision));
}

#[unsafe(no_mangle)]
pub extern "C" fn PD_ConfigMemoryPoolInitSizeMb(config: *mut Config) -> i32 {
    get(config, |settings| settings.paddle.pool_mebibytes().try_into().unwrap_or(i32::MAX))
}

#[unsafe(no_mangle)]
pub extern "C" fn PD_ConfigDisableGpu(config: *mut Config) {
    set(config, |settings| settings.paddle.use_gpu = false);
}

#[unsafe(no_mangle)]
pub extern "C" fn PD_ConfigUseGpu(config: *mut Config) -> PD_Bool {
    get(config, |settings| settings.paddle.use_gpu.into())
}

#[unsafe(no_mangle)]
pub extern "C" fn PD_ConfigGpuDeviceId(config: *mut Config) -> i32 {
    get(config, |settings| settings.paddle.gpu_id() as i32)
}

/// Selects Scull's GPU path at this precision. PD_PRECISION_FLOAT32 keeps the one from PD_ConfigEnableUseGpu.
#[unsafe(no_mangle)]
pub extern "C" fn PD_ConfigEnableTensorRtEngine(
    config: *mut Config,
    _workspace_size: i64,
    _max_batch_size: i32,
    _min_subgraph_size: i32,
    precision: PD_PrecisionType,
    _use_static: PD_Bool,
    _use_calib_mode: PD_Bool,
) {
    try_set(config, |settings| settings.paddle.enable_tensorrt(precision));
}

#[unsafe(no_mangle)]
pub extern "C" fn PD_ConfigTensorRtEngineEnabled(config: *mut Config) -> PD_Bool {
    get(config, |settings| settings.paddle.tensorrt_enabled().into())
}

/// Selects bf16 on a CPU that has it. Another CPU runs in f32, with a warning.
#[unsafe(no_mangle)]
pub extern "C" fn PD_ConfigEnableMkldnnBfloat16(config: *mut Config) {
    set(config, |settings| settings.paddle.cpu_bfloat16 = true);
}

#[unsafe(no_mangle)]
pub extern "C" fn PD_ConfigMkldnnBfloat16Enabled(config: *mut Config) -> PD_Bool {
    get(config, |settings| settings.paddle.cpu_bfloat16.into())
}

/// EnableOpenVINOEngine of the C++ interface: SCULL_PRECISION_BFLOAT16 acts as PD_ConfigEnableMkldnnBfloat16.
#[unsafe(no_mangle)]
pub extern "C" fn scull_config_enable_openvino(config: *mut Config, precision: PD_PrecisionType) {
    set(config, |settings| settings.paddle.enable_openvino(precision));
}

/// Exp_DisableMixedPrecisionOps of the C++ interface. A predictor on a GPU below f32 refuses any operator but feed and
/// fetch.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn scull_config_keep_in_f32(config: *mut Config, count: usize, operators: *const *const c_char) {
    try_set(config, |settings| {
        // SAFETY: the caller's contract, which covers the strings that `operators` points to.
        let names = unsafe {
            let name = |&name: &*const c_char| Ok(text(name, "an operator's name")?.to_string_lossy().into());
            items(operators, count, "the operators")?.iter().map(name).collect::<scull::Result<_>>()?
        };
        settings.paddle.keep_in_f32(names);
        Ok(())
    });
}

/// The default is 1, and so is any smaller number. A predictor and its clones share these threads.
#[unsafe(no_mangle)]
pub extern "C" fn PD_ConfigSetCpuMathLibraryNumThreads(config: *mut Config, threads: i32) {
    set(config, |settings| settings.paddle.threads = threads.into());
}

#[unsafe(no_mangle)]
pub extern "C" fn PD_ConfigGetCpuMathLibraryNumThreads(config: *mut Config) -> i32 {
    get(config, |settings| settings.paddle.threads as i32)
}

/// No predictor can be made from the config after this.
#[unsafe(no_mangle)]
pub extern "C" fn PD_ConfigSetInvalid(config: *mut Config) {
    set(config, |settings| settings.spent = true);
}

/// FALSE once the config has made a predictor, been set invalid, or failed to take a setting.
#[unsafe(no_mangle)]
pub extern "C" fn PD_ConfigIsValid(config: *mut Config) -> PD_Bool {
    get(config, |settings| (!settings.spent && settings.failure.is_none()).into())
}

#[unsafe(no_mangle)]
pub extern "C" fn PD_ConfigSummary(config: *mut Config) -> *mut PD_Cstr {
    get(config, |settings| arrays::string(&settings.paddle.summary()))
}
