//! What this machine offers, as plain data.

use std::sync::Arc;

use serde::Serialize;

use crate::{Component, Device, DeviceInfo, Libraries, Origin, Result, Vendor, Version, take_last_error};

#[derive(Clone, Debug, Serialize)]
pub struct Report {
    pub gpus: Vec<DeviceReport>,
    /// Why the GPUs could not be listed.
    pub gpu_error: Option<String>,
    /// The newest CUDA that the driver supports, or HIP's version.
    pub driver_version: Option<Version>,
    /// That of the toolkit which the compiler comes from.
    pub runtime_version: Option<Version>,
    pub cudnn_version: Option<Version>,
    /// The last failure of a call on this thread, those made for the report included.
    pub last_error: Option<String>,
    /// Those of the GPUs' vendor, or of both vendors if there is no GPU.
    pub libraries: Vec<LibraryReport>,
}

/// The last two need a context, and are `None` for a GPU that refuses one.
#[derive(Clone, Debug, Serialize)]
pub struct DeviceReport {
    #[serde(flatten)]
    pub info: DeviceInfo,
    pub free_bytes: Option<usize>,
    /// The least, then the greatest.
    pub stream_priority_range: Option<(i32, i32)>,
}

/// Holds either a path and a version, or an error.
#[derive(Clone, Debug, Serialize)]
pub struct LibraryReport {
    pub component: Component,
    pub path: Option<String>,
    pub version: Option<Version>,
    pub error: Option<String>,
    /// Every place tried, in order.
    pub tried: Vec<Attempt>,
}

#[derive(Clone, Debug, Serialize)]
pub struct Attempt {
    pub origin: Origin,
    pub path: String,
    /// Why this copy was passed over; `None` for the one in use.
    pub problem: Option<String>,
}

impl Device {
    pub fn report(&self) -> Result<DeviceReport> {
        let (free_bytes, stream_priority_range) = (Some(self.memory()?.0), Some(self.priority_range()?));
        Ok(DeviceReport { info: self.info().clone(), free_bytes, stream_priority_range })
    }
}

impl Libraries {
    /// Loads every library, and opens every GPU for a moment.
    pub fn report(self: &Arc<Self>) -> Report {
        self.report_on(&[])
    }

    /// As [`Libraries::report`], for the GPUs with these ordinals. None means all.
    pub fn report_on(self: &Arc<Self>, ordinals: &[usize]) -> Report {
        let (gpus, gpu_error) = match Device::list(self) {
            Ok(gpus) => (gpus, None),
            Err(error) => (Vec::new(), Some(error.to_string())),
        };
        let vendor = gpus.first().map(|gpu| gpu.vendor);
        let components = Component::ALL.into_iter().filter(|part| vendor.is_none_or(|vendor| part.vendor() == vendor));
        let describe = |info: DeviceInfo| {
            let closed = DeviceReport { info: info.clone(), free_bytes: None, stream_priority_range: None };
            Device::open(self, info.ordinal).and_then(|device| device.report()).unwrap_or(closed)
        };
        let selected = gpus.into_iter().filter(|gpu| ordinals.is_empty() || ordinals.contains(&gpu.ordinal));
        Report {
            gpus: selected.map(describe).collect(),
            gpu_error,
            driver_version: self.driver_version().ok(),
            runtime_version: self.runtime_version().ok(),
            cudnn_version: (vendor != Some(Vendor::Amd)).then(|| self.version(Component::Cudnn).ok()).flatten(),
            libraries: components.map(|component| self.library_report(component)).collect(),
            last_error: take_last_error(),
        }
    }
}
