//! The `PD_Config` functions that ask for something Scull does not have, and their getters.

use std::ffi::c_char;

use scull_ir::bail;

use super::{Config, get, malloc_string, try_set};
use crate::types::{PD_Bool, PD_PrecisionType};

fn refuse(config: *mut Config, reason: &str) {
    try_set(config, |_| bail!(Unsupported, "{reason}"));
}

/// Refused.
#[unsafe(no_mangle)]
pub extern "C" fn PD_ConfigEnableCustomDevice(
    config: *mut Config,
    _device_type: *mut c_char,
    _device_id: i32,
    _precision: PD_PrecisionType,
) {
    refuse(config, "Scull does not run on custom devices: use the CPU or a GPU");
}

/// Always FALSE.
#[unsafe(no_mangle)]
pub extern "C" fn PD_ConfigUseCustomDevice(config: *mut Config) -> PD_Bool {
    get(config, |_| 0)
}

/// Always 0.
#[unsafe(no_mangle)]
pub extern "C" fn PD_ConfigCustomDeviceId(config: *mut Config) -> i32 {
    get(config, |_| 0)
}

/// An empty string, to release with free().
#[unsafe(no_mangle)]
pub extern "C" fn PD_ConfigCustomDeviceType(config: *mut Config) -> *mut c_char {
    get(config, |_| malloc_string(c""))
}

/// Refused.
#[unsafe(no_mangle)]
pub extern "C" fn PD_ConfigEnableTensorRtDla(config: *mut Config, _dla_core: i32) {
    refuse(config, "Scull does not run on a DLA core: use the GPU itself");
}

/// Always FALSE.
#[unsafe(no_mangle)]
pub extern "C" fn PD_ConfigTensorRtDlaEnabled(config: *mut Config) -> PD_Bool {
    get(config, |_| 0)
}
