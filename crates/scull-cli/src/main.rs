//! The `scull` command.

use std::process::ExitCode;

fn main() -> ExitCode {
    scull_cli::main(std::env::args_os().collect()).into()
}
