//! What this machine offers, as plain data.

use serde::Serialize;

use crate::{Component, Device, DeviceInfo, Libraries, Origin, Version};

#[derive(Clone, Debug, Serialize)]
pub struct Report {
    pub gpus: Vec<DeviceInfo>,
    /// Why the GPUs could not be listed.
    pub gpu_error: Option<String>,
    pub libraries: Vec<LibraryReport>,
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

impl Libraries {
    /// Loads every library and lists the GPUs, without making a context on any.
    pub fn report(&self) -> Report {
        let (gpus, gpu_error) = match Device::list(self) {
            Ok(gpus) => (gpus, None),
            Err(error) => (Vec::new(), Some(error.to_string())),
        };
        Report { gpus, gpu_error, libraries: Component::ALL.map(|component| self.library_report(component)).into() }
    }
}
