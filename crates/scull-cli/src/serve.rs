//! `scull serve`.

use std::io::Write;
use std::net::IpAddr;
use std::path::PathBuf;
use std::time::Duration;

use clap::builder::RangedU64ValueParser;
use clap::parser::ValueSource;
use clap::{ArgGroup, ArgMatches, Args};
use scull::hosting::{ensure, error};
use scull::{Device, Options, Result};
use scull_serve::{OcrSettings, Settings};

use crate::RuntimeArgs;
use crate::ocr::{self, OcrModels};

const TOKEN_VARIABLE: &str = "SCULL_SERVE_TOKEN";

#[derive(Args)]
#[command(group = ArgGroup::new("served").required(true).multiple(true))]
pub struct Serve {
    /// Serve this file, folder or hf:// path under that name; repeat for more
    #[arg(long = "model", value_name = "NAME=MODEL", value_parser = named, group = "served")]
    named: Vec<(String, PathBuf)>,
    /// Serve the models in a folder that is laid out for Triton, as NAME/VERSION/
    #[arg(long, value_name = "FOLDER", group = "served")]
    repository: Option<PathBuf>,
    /// Serve POST /ocr, and a page at / that tries it
    #[arg(long, group = "served")]
    ocr: bool,
    /// The address to listen on; 0.0.0.0 lets other machines in
    #[arg(long, value_name = "ADDRESS", default_value = "127.0.0.1", value_parser = address)]
    host: IpAddr,
    /// The port for HTTP and metrics; 0 takes a free one
    #[arg(long, value_name = "PORT", default_value_t = 8000)]
    http_port: u16,
    /// The port for gRPC
    #[arg(long, value_name = "PORT", default_value_t = 8001)]
    grpc_port: u16,
    /// Ask for the bearer token in this file [default: that in SCULL_SERVE_TOKEN, or none]
    #[arg(long, value_name = "FILE")]
    token_file: Option<PathBuf>,
    /// How often to look for new versions of the models; 0 for never
    #[arg(long, value_name = "SECONDS", default_value = "2", value_parser = seconds)]
    poll: Duration,
    #[command(flatten)]
    runtime: RuntimeArgs,
    #[command(flatten, next_help_heading = "Limits")]
    limits: ServerLimits,
    #[command(flatten, next_help_heading = "With --ocr")]
    reading: Reading,
}

#[derive(Args)]
struct ServerLimits {
    /// The largest request
    #[arg(long, value_name = "MIB", default_value_t = 64, value_parser = count())]
    max_body: usize,
    /// All the requests and answers held at one time
    #[arg(long, value_name = "MIB", default_value_t = 1024, value_parser = count())]
    max_held: usize,
    /// The requests that may wait for one model
    #[arg(long, value_name = "N", default_value_t = 256, value_parser = count())]
    max_queue: usize,
    /// The items that requests are joined up to; 1 joins none
    #[arg(long, value_name = "N", default_value_t = 64, value_parser = count())]
    max_batch: usize,
    /// The open connections
    #[arg(long, value_name = "N", default_value_t = 4096, value_parser = count())]
    max_connections: usize,
    /// How long a client may take to send a request, or stall in reading its answer
    #[arg(long, value_name = "SECONDS", default_value = "30", value_parser = seconds)]
    timeout: Duration,
}

#[derive(Args)]
struct Reading {
    #[command(flatten)]
    models: OcrModels,
    /// Fetch a file that is given as a URL from this host; repeat for more
    #[arg(long, value_name = "HOST[:PORT]")]
    allow_host: Vec<String>,
    /// Send pictures only to a request that asks for them
    #[arg(long)]
    no_visualize: bool,
    /// The most pages in one file
    #[arg(long, value_name = "N", default_value_t = 100, value_parser = count())]
    max_pages: usize,
    #[command(flatten)]
    thresholds: ocr::Limits,
}

fn count() -> RangedU64ValueParser<usize> {
    RangedU64ValueParser::new().range(1..=1 << 20)
}

fn named(text: &str) -> Result<(String, PathBuf), &'static str> {
    text.split_once('=').map(|(name, path)| (name.into(), path.into())).ok_or("expected NAME=MODEL")
}

fn address(text: &str) -> Result<IpAddr, std::net::AddrParseError> {
    if text == "localhost" { "127.0.0.1" } else { text }.parse()
}

fn seconds(text: &str) -> Result<Duration, &'static str> {
    let number = text.parse().ok().filter(|seconds| (0.0..=86400.0).contains(seconds));
    number.map(Duration::from_secs_f64).ok_or("expected seconds, from 0 to 86400")
}

impl Serve {
    fn token(&self) -> Result<Option<String>> {
        let text = match &self.token_file {
            Some(path) => std::fs::read_to_string(path)
                .map_err(|cause| error!(Option, "cannot read the token in '{}': {cause}", path.display()))?,
            None => match std::env::var_os(TOKEN_VARIABLE) {
                Some(text) => text.to_string_lossy().into_owned(),
                None => return Ok(None),
            },
        };
        let token = text.trim_start_matches('\u{feff}').trim();
        let is_valid = !token.is_empty() && token.chars().all(|own| own.is_ascii_graphic());
        ensure!(is_valid, Option, "the token must be one word of ASCII, and not empty");
        Ok(Some(token.into()))
    }

    /// A bare `gpu` means every one that is selected.
    fn devices(&self, matches: &ArgMatches) -> Result<Vec<Options>> {
        let options = self.runtime.applied_to(Options::new());
        let is_bare = matches.get_raw("device").into_iter().flatten().any(|own| !own.to_string_lossy().contains(':'));
        if !(is_bare && matches!(self.runtime.device, Some(Device::Gpu(_)))) {
            return Ok(vec![options]);
        }
        Ok(options.selected_gpus()?.into_iter().map(|ordinal| options.clone().device(Device::Gpu(ordinal))).collect())
    }

    pub fn execute(self, matches: &ArgMatches) -> Result<()> {
        let reading = Reading::augment_args(clap::Command::new(""));
        let is_given = |own: &&clap::Arg| matches.value_source(own.get_id().as_str()) == Some(ValueSource::CommandLine);
        if let Some(idle) = reading.get_arguments().find(is_given).filter(|_| !self.ocr) {
            return Err(error!(Option, "--{} needs --ocr", idle.get_long().unwrap_or_default()));
        }
        let (token, devices) = (self.token()?, self.devices(matches)?);
        let ServerLimits { max_body, max_held, max_queue, max_batch, max_connections, timeout } = self.limits;
        ensure!(!timeout.is_zero(), Option, "--timeout must be more than 0");
        ensure!(max_held >= 2 * max_body, Option, "--max-held must be at least twice --max-body");
        if token.is_none() && !self.host.is_loopback() {
            tracing::warn!("whoever reaches {} can use this server, since it has no token", self.host);
        }
        let Reading { models, allow_host, no_visualize, max_pages, thresholds } = self.reading;
        let settings = Settings {
            models: self.named,
            repository: self.repository,
            ocr: self.ocr.then(|| OcrSettings {
                models: models.into(),
                defaults: thresholds.settings(),
                visualize: !no_visualize,
                allowed_hosts: allow_host,
                max_pages,
            }),
            devices,
            host: self.host,
            http_port: self.http_port,
            grpc_port: self.grpc_port,
            token,
            limits: scull_serve::Limits {
                body_bytes: max_body << 20,
                held_bytes: max_held << 20,
                queue: max_queue,
                batch: max_batch,
                connections: max_connections,
                patience: timeout,
            },
            poll: Some(self.poll).filter(|period| !period.is_zero()),
        };
        scull_serve::serve(settings, |[http, grpc]| {
            _ = writeln!(std::io::stdout(), "serving http://{http} and gRPC at {grpc}")
        })
    }
}
