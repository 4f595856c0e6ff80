//! The `PD_Config` functions that choose the model, the device, the precision and the threads.

use std::ffi::c_char;
use std::sync::Arc;

use scull_ir::error;

use super::{Buffers, Config, Settings, get, set, try_set};
use crate::arrays::{self, PD_Cstr};
use crate::call::{guard, items, text};
use crate::handles;
use crate::types::{PD_Bool, PD_PrecisionType, precision_from};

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
        settings.set_model(graph, params);
        Ok(())
    });
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn PD_ConfigSetProgFile(config: *mut Config, prog_file: *const c_char) {
    try_set(config, |settings| {
        // SAFETY: the caller's contract.
        settings.prog_file = unsafe { text(prog_file, "the model's path") }?.into();
        Ok(())
    });
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn PD_ConfigSetParamsFile(config: *mut Config, params_file: *const c_char) {
    try_set(config, |settings| {
        // SAFETY: the caller's contract.
        settings.params_file = unsafe { text(params_file, "the parameters' path") }?.into();
        Ok(())
    });
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn PD_ConfigSetModelDir(config: *mut Config, model_dir: *const c_char) {
    try_set(config, |settings| {
        // SAFETY: the caller's contract.
        settings.model_dir = unsafe { text(model_dir, "the model's folder") }?.into();
        (settings.prog_file, settings.params_file, settings.buffers) = Default::default();
        Ok(())
    });
}

/// Valid until the path is set again or the config is destroyed.
#[unsafe(no_mangle)]
pub extern "C" fn PD_ConfigGetProgFile(config: *mut Config) -> *const c_char {
    get(config, |settings| settings.prog_file.as_ptr())
}

/// Valid until the path is set again or the config is destroyed.
#[unsafe(no_mangle)]
pub extern "C" fn PD_ConfigGetParamsFile(config: *mut Config) -> *const c_char {
    get(config, |settings| settings.params_file.as_ptr())
}

/// Valid until the path is set again or the config is destroyed.
#[unsafe(no_mangle)]
pub extern "C" fn PD_ConfigGetModelDir(config: *mut Config) -> *const c_char {
    get(config, |settings| settings.model_dir.as_ptr())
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
        let params = (!params.is_empty()).then(|| params.to_vec());
        settings.buffers = Some(Arc::new(Buffers { graph: graph.to_vec(), params }));
        Ok(())
    });
}

#[unsafe(no_mangle)]
pub extern "C" fn PD_ConfigModelFromMemory(config: *mut Config) -> PD_Bool {
    get(config, |settings| settings.buffers.is_some().into())
}

/// The GPU's pool of memory starts with that size, if there is room for it.
#[unsafe(no_mangle)]
pub extern "C" fn PD_ConfigEnableUseGpu(
    config: *mut Config,
    memory_pool_init_size_mb: u64,
    device_id: i32,
    precision: PD_PrecisionType,
) {
    try_set(config, |settings| {
        let ordinal = usize::try_from(device_id).map_err(|_| error!(Option, "there is no GPU {device_id}"))?;
        settings.gpu_precision = precision_from(precision)?;
        (settings.use_gpu, settings.gpu_ordinal) = (true, ordinal);
        settings.pool_mebibytes = memory_pool_init_size_mb.try_into().unwrap_or(i32::MAX);
        Ok(())
    });
}

#[unsafe(no_mangle)]
pub extern "C" fn PD_ConfigMemoryPoolInitSizeMb(config: *mut Config) -> i32 {
    get(config, |settings| settings.pool_mebibytes)
}

#[unsafe(no_mangle)]
pub extern "C" fn PD_ConfigDisableGpu(config: *mut Config) {
    set(config, |settings| settings.use_gpu = false);
}

#[unsafe(no_mangle)]
pub extern "C" fn PD_ConfigUseGpu(config: *mut Config) -> PD_Bool {
    get(config, |settings| settings.use_gpu.into())
}

#[unsafe(no_mangle)]
pub extern "C" fn PD_ConfigGpuDeviceId(config: *mut Config) -> i32 {
    get(config, |settings| settings.gpu_ordinal as i32)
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
    try_set(config, |settings| {
        (settings.use_gpu, settings.tensorrt_precision) = (true, Some(precision_from(precision)?));
        Ok(())
    });
}

#[unsafe(no_mangle)]
pub extern "C" fn PD_ConfigTensorRtEngineEnabled(config: *mut Config) -> PD_Bool {
    get(config, |settings| settings.tensorrt_precision.is_some().into())
}

/// Selects bf16 on a CPU that has it. Another CPU runs in f32, with a warning.
#[unsafe(no_mangle)]
pub extern "C" fn PD_ConfigEnableMkldnnBfloat16(config: *mut Config) {
    set(config, |settings| settings.cpu_bfloat16 = true);
}

#[unsafe(no_mangle)]
pub extern "C" fn PD_ConfigMkldnnBfloat16Enabled(config: *mut Config) -> PD_Bool {
    get(config, |settings| settings.cpu_bfloat16.into())
}

/// The default is 1, and so is any smaller number. A predictor and its clones share these threads.
#[unsafe(no_mangle)]
pub extern "C" fn PD_ConfigSetCpuMathLibraryNumThreads(config: *mut Config, threads: i32) {
    set(config, |settings| settings.threads = threads);
}

#[unsafe(no_mangle)]
pub extern "C" fn PD_ConfigGetCpuMathLibraryNumThreads(config: *mut Config) -> i32 {
    get(config, |settings| settings.threads)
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
    get(config, |settings| arrays::string(&settings.summary()))
}
