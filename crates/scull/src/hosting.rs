//! For a program that offers Scull to others: a binding for another language, a command or a server.

pub use scull_device::set_site_packages;
pub use scull_ir::fork::{Brief, Lazy, Turns, generation};
pub use scull_ir::interrupt::{poll, watching};
pub use scull_ir::{Limit, bail, dense_strides, ensure, error, printable};

pub use crate::logging::{hold_warnings, log_to_stderr, take_warnings};
