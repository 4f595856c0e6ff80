//! `scull devices`.

use clap::Args;
use scull::Result;
use scull_compile::Backend;
use scull_cpu::{CpuBackend, CpuOptions};
use scull_device::Libraries;
use serde_json::json;

use crate::{megabytes, printable};

#[derive(Args)]
pub struct Devices {
    /// Print one JSON object
    #[arg(long)]
    json: bool,
}

impl Devices {
    pub fn execute(self, lines: &mut Vec<String>) -> Result<()> {
        let cpu = CpuBackend::new(CpuOptions::default())?.description();
        let report = Libraries::shared().report();
        if self.json {
            let mut object = json!(report);
            object["cpu"] = cpu.into();
            lines.push(object.to_string());
            return Ok(());
        }
        let mut text = vec![cpu];
        for gpu in &report.gpus {
            let ((major, minor), memory) = (gpu.compute_capability, megabytes(gpu.memory_bytes).round());
            let details = format!("compute capability {major}.{minor}, {} multiprocessors", gpu.multiprocessors);
            text.push(format!("gpu:{} ({}, {details}, {memory} MiB)", gpu.ordinal, gpu.name));
        }
        if report.gpus.is_empty() {
            text.push(format!("no GPU{}", report.gpu_error.map_or(String::new(), |cause| format!(": {cause}"))));
        }
        for library in report.libraries {
            let state = library.version.map_or("not usable".into(), |version| version.to_string());
            text.extend([String::new(), format!("{}: {state}", library.component)]);
            for attempt in library.tried {
                let outcome = attempt.problem.as_deref().unwrap_or("in use");
                text.push(format!("  {} ({}): {outcome}", attempt.path, attempt.origin));
            }
        }
        lines.extend(text.iter().map(|line| printable(line)));
        Ok(())
    }
}
