//! The `scull` command, as a library so that the Python wheel can offer it too.

#![forbid(unsafe_code)]

mod bench;
mod check;
mod devices;
mod inputs;
mod inspect;
mod npy;
#[cfg(feature = "ocr")]
mod ocr;
mod profile;
mod run;
#[cfg(feature = "serve")]
mod serve;
mod tune;

use std::ffi::OsString;
use std::io::Write;
use std::path::PathBuf;

use clap::{Args, CommandFactory, FromArgMatches, Parser, Subcommand};
use scull::hosting::printable;
use scull::{Device, Model, Options, Precision, Result};
use tracing::Level;

/// Runs Paddle and ONNX models on a CPU or a GPU.
#[derive(Parser)]
#[command(name = "scull", version)]
struct Cli {
    #[command(subcommand)]
    command: Command,
    /// Log more to standard error; repeat for more still
    #[arg(short, long, global = true, action = clap::ArgAction::Count)]
    verbose: u8,
}

#[derive(Subcommand)]
enum Command {
    /// Run a model on .npy files
    Run(run::Run),
    /// Read the text of pictures, PDFs and folders of them
    #[cfg(feature = "ocr")]
    Ocr(Box<ocr::Ocr>),
    /// Serve models over HTTP and gRPC as Triton does, and OCR as PaddleX does
    #[cfg(feature = "serve")]
    Serve(Box<serve::Serve>),
    /// Time a model
    Bench(bench::Bench),
    /// Compare a model's results with the reference interpreter's
    Check(check::Check),
    /// Show a model's inputs, outputs, operators, fusions, fallbacks and memory
    Inspect(inspect::Inspect),
    /// Show each step's time beside the device's peaks
    Profile(profile::Profile),
    /// Fill a tuning file for a GPU ahead of time
    Tune(tune::Tune),
    /// List the devices, the GPU libraries found and every place tried
    Devices(devices::Devices),
}

#[derive(Args)]
struct ModelArgs {
    /// A .onnx, .pdmodel or .json file, a folder that holds one model, or hf://OWNER/REPO/PATH
    model: PathBuf,
    /// A Paddle model's parameters, if they are not beside the graph
    #[arg(long, value_name = "FILE")]
    params: Option<PathBuf>,
    /// Compute this output alone; repeat for more
    #[arg(long = "only", value_name = "OUTPUT")]
    outputs: Vec<String>,
    #[command(flatten)]
    runtime: RuntimeArgs,
}

#[derive(Args)]
struct RuntimeArgs {
    /// cpu, gpu, gpu:N or reference [default: cpu; for tune, gpu]
    #[arg(long)]
    device: Option<Device>,
    /// f32, tf32, f16 or bf16
    #[arg(long, default_value = "f32")]
    precision: Precision,
    /// CPU threads [default: every core the process may use]
    #[arg(long, value_name = "N")]
    threads: Option<std::num::NonZeroUsize>,
    /// Set a flag, overriding its FLAGS_* variable
    #[arg(long = "flag", value_name = "NAME=VALUE", value_parser = flag)]
    flags: Vec<(String, String)>,
}

fn flag(text: &str) -> Result<(String, String), &'static str> {
    text.split_once('=').map(|(name, value)| (name.into(), value.into())).ok_or("expected NAME=VALUE")
}

impl ModelArgs {
    fn load(&self) -> Result<Model> {
        self.load_with(Options::new())
    }

    /// `options` holds a command's own defaults.
    fn load_with(&self, options: Options) -> Result<Model> {
        let options = if self.outputs.is_empty() { options } else { options.outputs(&self.outputs) };
        Model::load(&self.model, &self.params.iter().fold(self.runtime.applied_to(options), Options::params))
    }
}

impl RuntimeArgs {
    fn applied_to(&self, mut options: Options) -> Options {
        options = options.precision(self.precision);
        if let Some(device) = self.device {
            options = options.device(device);
        }
        if let Some(threads) = self.threads {
            options = options.threads(threads.get());
        }
        self.flags.iter().fold(options, |options, (name, value)| options.flag(name, value))
    }
}

fn megabytes(bytes: usize) -> f64 {
    (bytes as f64 / 1048576.0 * 100.0).round() / 100.0
}

/// Sends log messages to standard error. Verbosity 0 is warnings alone, and `GLOG_v` may raise it.
pub fn log_to_stderr(verbosity: u8) {
    let level = [Level::WARN, Level::INFO, Level::DEBUG].get(usize::from(verbosity)).copied();
    scull::hosting::log_to_stderr(level.unwrap_or(Level::TRACE), "");
}

/// Runs the command and gives its exit code. The first argument is the program's name. Bad usage, `--help` and
/// `--version` end the process.
pub fn main(arguments: Vec<OsString>) -> u8 {
    let matches = Cli::command().get_matches_from(arguments);
    let cli = Cli::from_arg_matches(&matches).unwrap_or_else(|error| error.exit());
    log_to_stderr(cli.verbose);
    let mut lines = Vec::new();
    let outcome = match cli.command {
        Command::Run(command) => command.execute(&mut lines),
        #[cfg(feature = "ocr")]
        Command::Ocr(command) => command.execute(),
        #[cfg(feature = "serve")]
        Command::Serve(command) => command.execute(matches.subcommand().map_or(&matches, |(_, own)| own)),
        Command::Bench(command) => command.execute(&mut lines),
        Command::Check(command) => command.execute(&mut lines),
        Command::Inspect(command) => command.execute(&mut lines),
        Command::Profile(command) => command.execute(&mut lines),
        Command::Tune(command) => command.execute(&mut lines),
        Command::Devices(command) => command.execute(&mut lines),
    };
    let printed = lines.iter().try_for_each(|line| writeln!(std::io::stdout(), "{line}"));
    // A reader that has seen enough, such as `head`, is no failure.
    let unprinted = printed.err().filter(|cause| cause.kind() != std::io::ErrorKind::BrokenPipe);
    match outcome.err().map(|error| error.to_string()).or(unprinted.map(|cause| format!("cannot print: {cause}"))) {
        Some(message) => {
            _ = writeln!(std::io::stderr(), "error: {message}");
            1
        }
        None => 0,
    }
}
