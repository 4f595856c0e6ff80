//! The backend's face, and what runs a plan.

mod backend;
mod guarded;
mod peaks;
mod runner;
mod solo;

pub use backend::{CpuBackend, CpuInfo, CpuOptions, Target, ThreadPool, cpu_info, default_threads};
