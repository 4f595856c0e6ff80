//! The `PD_Config` functions that have no effect. Their getters give back what was set, since programs branch on them.

use std::ffi::{CString, c_char};

use super::{Config, get, malloc_string, set, try_set};
use crate::arrays::{self, PD_OneDimArrayCstr};
use crate::call::text;
use crate::types::PD_Bool;

#[derive(Clone, Default)]
pub struct Inert {
    onednn_int8: bool,
    no_fc_padding: bool,
    no_ir_optim: bool,
    no_glog_info: bool,
    onnxruntime: bool,
    cudnn: bool,
    memory_optim: bool,
    profile: bool,
    multi_stream: bool,
    varseqlen: bool,
    new_ir: bool,
    new_executor: bool,
    dynamic_shape: bool,
    tuned_dynamic_shape: bool,
    build_at_runtime: bool,
    collects_shapes: bool,
    shape_range_path: CString,
}

/// Always 0.
#[unsafe(no_mangle)]
pub extern "C" fn PD_ConfigFractionOfGpuMemoryForPool(config: *mut Config) -> f32 {
    get(config, |_| 0.0)
}

#[unsafe(no_mangle)]
pub extern "C" fn PD_ConfigDisableFCPadding(config: *mut Config) {
    set(config, |settings| settings.inert.no_fc_padding = true);
}

#[unsafe(no_mangle)]
pub extern "C" fn PD_ConfigUseFcPadding(config: *mut Config) -> PD_Bool {
    get(config, |settings| (!settings.inert.no_fc_padding).into())
}

#[unsafe(no_mangle)]
pub extern "C" fn PD_ConfigDisableGlogInfo(config: *mut Config) {
    set(config, |settings| settings.inert.no_glog_info = true);
}

#[unsafe(no_mangle)]
pub extern "C" fn PD_ConfigGlogInfoDisabled(config: *mut Config) -> PD_Bool {
    get(config, |settings| settings.inert.no_glog_info.into())
}

#[unsafe(no_mangle)]
pub extern "C" fn PD_ConfigSwitchIrOptim(config: *mut Config, on: PD_Bool) {
    set(config, |settings| settings.inert.no_ir_optim = on == 0);
}

#[unsafe(no_mangle)]
pub extern "C" fn PD_ConfigIrOptim(config: *mut Config) -> PD_Bool {
    get(config, |settings| (!settings.inert.no_ir_optim).into())
}

#[unsafe(no_mangle)]
pub extern "C" fn PD_ConfigEnableMemoryOptim(config: *mut Config, on: PD_Bool) {
    set(config, |settings| settings.inert.memory_optim = on != 0);
}

#[unsafe(no_mangle)]
pub extern "C" fn PD_ConfigMemoryOptimEnabled(config: *mut Config) -> PD_Bool {
    get(config, |settings| settings.inert.memory_optim.into())
}

#[unsafe(no_mangle)]
pub extern "C" fn PD_ConfigEnableONNXRuntime(config: *mut Config) {
    set(config, |settings| settings.inert.onnxruntime = true);
}

#[unsafe(no_mangle)]
pub extern "C" fn PD_ConfigONNXRuntimeEnabled(config: *mut Config) -> PD_Bool {
    get(config, |settings| settings.inert.onnxruntime.into())
}

#[unsafe(no_mangle)]
pub extern "C" fn PD_ConfigDisableONNXRuntime(config: *mut Config) {
    set(config, |settings| settings.inert.onnxruntime = false);
}

#[unsafe(no_mangle)]
pub extern "C" fn PD_ConfigEnableCudnn(config: *mut Config) {
    set(config, |settings| settings.inert.cudnn = true);
}

#[unsafe(no_mangle)]
pub extern "C" fn PD_ConfigCudnnEnabled(config: *mut Config) -> PD_Bool {
    get(config, |settings| settings.inert.cudnn.into())
}

#[unsafe(no_mangle)]
pub extern "C" fn PD_ConfigEnableMKLDNN(config: *mut Config) {
    set(config, |_| ());
}

/// Always TRUE: that is Paddle 3's default, which its C interface cannot switch off.
#[unsafe(no_mangle)]
pub extern "C" fn PD_ConfigMkldnnEnabled(config: *mut Config) -> PD_Bool {
    get(config, |_| 1)
}

#[unsafe(no_mangle)]
pub extern "C" fn PD_ConfigEnableProfile(config: *mut Config) {
    set(config, |settings| settings.inert.profile = true);
}

#[unsafe(no_mangle)]
pub extern "C" fn PD_ConfigProfileEnabled(config: *mut Config) -> PD_Bool {
    get(config, |settings| settings.inert.profile.into())
}

#[unsafe(no_mangle)]
pub extern "C" fn PD_ConfigEnableGpuMultiStream(config: *mut Config) {
    set(config, |settings| settings.inert.multi_stream = true);
}

#[unsafe(no_mangle)]
pub extern "C" fn PD_ConfigThreadLocalStreamEnabled(config: *mut Config) -> PD_Bool {
    get(config, |settings| settings.inert.multi_stream.into())
}

#[unsafe(no_mangle)]
pub extern "C" fn PD_ConfigEnableVarseqlen(config: *mut Config) {
    set(config, |settings| settings.inert.varseqlen = true);
}

#[unsafe(no_mangle)]
pub extern "C" fn PD_ConfigTensorRtOssEnabled(config: *mut Config) -> PD_Bool {
    get(config, |settings| settings.inert.varseqlen.into())
}

#[unsafe(no_mangle)]
pub extern "C" fn PD_ConfigSetTrtDynamicShapeInfo(
    config: *mut Config,
    tensor_num: usize,
    _names: *mut *const c_char,
    _ranks: *mut usize,
    _min_shapes: *mut *mut i32,
    _max_shapes: *mut *mut i32,
    _optim_shapes: *mut *mut i32,
    _disable_plugin_fp16: PD_Bool,
) {
    set(config, |settings| settings.inert.dynamic_shape = tensor_num > 0);
}

#[unsafe(no_mangle)]
pub extern "C" fn PD_ConfigTensorRtDynamicShapeEnabled(config: *mut Config) -> PD_Bool {
    get(config, |settings| settings.inert.dynamic_shape.into())
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn PD_ConfigEnableTunedTensorRtDynamicShape(
    config: *mut Config,
    path: *const c_char,
    allow_build_at_runtime: PD_Bool,
) {
    try_set(config, |settings| {
        // SAFETY: the caller's contract.
        settings.inert.shape_range_path = unsafe { text(path, "the shape ranges' path") }?.into();
        (settings.inert.tuned_dynamic_shape, settings.inert.build_at_runtime) = (true, allow_build_at_runtime != 0);
        Ok(())
    });
}

#[unsafe(no_mangle)]
pub extern "C" fn PD_ConfigTunedTensorRtDynamicShape(config: *mut Config) -> PD_Bool {
    get(config, |settings| settings.inert.tuned_dynamic_shape.into())
}

#[unsafe(no_mangle)]
pub extern "C" fn PD_ConfigTrtAllowBuildAtRuntime(config: *mut Config) -> PD_Bool {
    get(config, |settings| settings.inert.build_at_runtime.into())
}

/// No file is written.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn PD_ConfigCollectShapeRangeInfo(config: *mut Config, path: *const c_char) {
    try_set(config, |settings| {
        // SAFETY: the caller's contract.
        settings.inert.shape_range_path = unsafe { text(path, "the shape ranges' path") }?.into();
        settings.inert.collects_shapes = true;
        Ok(())
    });
}

#[unsafe(no_mangle)]
pub extern "C" fn PD_ConfigShapeRangeInfoCollected(config: *mut Config) -> PD_Bool {
    get(config, |settings| settings.inert.collects_shapes.into())
}

/// A copy, to release with free().
#[unsafe(no_mangle)]
pub extern "C" fn PD_ConfigShapeRangeInfoPath(config: *mut Config) -> *const c_char {
    get(config, |settings| malloc_string(&settings.inert.shape_range_path).cast_const())
}

#[unsafe(no_mangle)]
pub extern "C" fn PD_ConfigEnableNewIR(config: *mut Config, on: PD_Bool) {
    set(config, |settings| settings.inert.new_ir = on != 0);
}

#[unsafe(no_mangle)]
pub extern "C" fn PD_ConfigNewIREnabled(config: *mut Config) -> PD_Bool {
    get(config, |settings| settings.inert.new_ir.into())
}

#[unsafe(no_mangle)]
pub extern "C" fn PD_ConfigEnableNewExecutor(config: *mut Config, on: PD_Bool) {
    set(config, |settings| settings.inert.new_executor = on != 0);
}

#[unsafe(no_mangle)]
pub extern "C" fn PD_ConfigNewExecutorEnabled(config: *mut Config) -> PD_Bool {
    get(config, |settings| settings.inert.new_executor.into())
}

#[unsafe(no_mangle)]
pub extern "C" fn PD_ConfigUseOptimizedModel(config: *mut Config, _on: PD_Bool) {
    set(config, |_| ());
}

#[unsafe(no_mangle)]
pub extern "C" fn PD_ConfigSetOptimCacheDir(config: *mut Config, _folder: *const c_char) {
    set(config, |_| ());
}

#[unsafe(no_mangle)]
pub extern "C" fn PD_ConfigEnableORTOptimization(config: *mut Config) {
    set(config, |_| ());
}

#[unsafe(no_mangle)]
pub extern "C" fn PD_ConfigSwitchIrDebug(config: *mut Config, _on: PD_Bool) {
    set(config, |_| ());
}

#[unsafe(no_mangle)]
pub extern "C" fn PD_ConfigSetMkldnnCacheCapacity(config: *mut Config, _capacity: i32) {
    set(config, |_| ());
}

#[unsafe(no_mangle)]
pub extern "C" fn PD_ConfigSetMkldnnOp(config: *mut Config, _count: usize, _operators: *mut *const c_char) {
    set(config, |_| ());
}

#[unsafe(no_mangle)]
pub extern "C" fn PD_ConfigSetBfloat16Op(config: *mut Config, _count: usize, _operators: *mut *const c_char) {
    set(config, |_| ());
}

#[unsafe(no_mangle)]
pub extern "C" fn PD_ConfigDisableTensorRtOPs(config: *mut Config, _count: usize, _operators: *mut *const c_char) {
    set(config, |_| ());
}

#[unsafe(no_mangle)]
pub extern "C" fn PD_ConfigDeletePass(config: *mut Config, _pass: *const c_char) {
    set(config, |_| ());
}

#[unsafe(no_mangle)]
pub extern "C" fn PD_ConfigInsertPass(config: *mut Config, _index: usize, _pass: *const c_char) {
    set(config, |_| ());
}

#[unsafe(no_mangle)]
pub extern "C" fn PD_ConfigAppendPass(config: *mut Config, _pass: *const c_char) {
    set(config, |_| ());
}

/// Always empty.
#[unsafe(no_mangle)]
pub extern "C" fn PD_ConfigAllPasses(config: *mut Config) -> *mut PD_OneDimArrayCstr {
    get(config, |_| arrays::names(&[]))
}

/// A quantised model runs in 8 bits on the CPU without it.
#[unsafe(no_mangle)]
pub extern "C" fn PD_ConfigEnableMkldnnInt8(config: *mut Config) {
    set(config, |settings| settings.inert.onednn_int8 = true);
}

#[unsafe(no_mangle)]
pub extern "C" fn PD_ConfigMkldnnInt8Enabled(config: *mut Config) -> PD_Bool {
    get(config, |settings| settings.inert.onednn_int8.into())
}
