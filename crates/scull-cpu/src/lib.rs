//! The CPU backend. Internal to Scull, with no stable API.
//!
//! Each folder uses only those above it.
//!
//! | Folder | Job |
//! |---|---|
//! | `system` | Pages and the floating-point mode |
//! | `vector` | A register of each instruction set, and single numbers |
//! | `kernels` | The innermost loops, in f32, bf16 and int8, and a table of them for each instruction set |
//! | `task` | What an operator implements, the memory that it sees, and epilogues |
//! | `ops` | The operators: packing at load, and a task for each shape |
//! | `plan` | Loading; for a shape, bands, the threads' shares and the arena |
//! | `run` | The backend's face, which hands a plan's parts to the threads |

mod kernels;
mod ops;
mod plan;
mod run;
mod system;
mod task;
mod vector;

pub use kernels::{InstructionSet, MatrixUnit};
pub use run::{CpuBackend, CpuInfo, CpuOptions, Target, ThreadPool, cpu_info, default_threads};
pub use system::memory::Guard;
pub use system::subnormals::Subnormals;
