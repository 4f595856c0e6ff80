//! Serves models over the Open Inference Protocol, and OCR as PaddleX does. Internal to Scull, with no stable API.
//!
//! ```text
//! listener -> gate -> http | grpc -> inference -> batcher -> model
//!                  -> ocr
//! ```
//!
//! `repository` finds models on disk, and `models` keeps the loaded ones.

#![forbid(unsafe_code)]

mod batcher;
mod budget;
mod fetch;
mod gate;
mod grpc;
mod http;
mod inference;
mod listener;
mod metrics;
mod models;
mod ocr;
mod refusal;
mod repository;

use std::net::IpAddr;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use scull::hosting::error;
use scull::{Options, Result};

/// What to serve, where, and within what limits.
pub struct Settings {
    /// Each with its name.
    pub models: Vec<(String, PathBuf)>,
    pub repository: Option<PathBuf>,
    pub ocr: Option<OcrSettings>,
    /// Each device gets a copy of every model.
    pub devices: Vec<Options>,
    pub host: IpAddr,
    pub http_port: u16,
    pub grpc_port: u16,
    pub token: Option<String>,
    pub limits: Limits,
    /// How often the files are looked at for a new version, if ever.
    pub poll: Option<Duration>,
}

pub struct OcrSettings {
    pub models: scull_ocr::Models,
    /// A request may change the thresholds.
    pub defaults: scull_ocr::Settings,
    /// Whether a request that does not say gets pictures.
    pub visualize: bool,
    /// `HOST` or `HOST:PORT`, from which a `file` may be fetched.
    pub allowed_hosts: Vec<String>,
    pub max_pages: usize,
}

#[derive(Clone, Copy)]
pub struct Limits {
    pub body_bytes: usize,
    /// Of all the requests and answers that are held at one time.
    pub held_bytes: usize,
    /// The requests that wait for one model.
    pub queue: usize,
    /// The items in a joined run.
    pub batch: usize,
    pub connections: usize,
    /// For a client to send its headers, then its body, and to take each part of the answer.
    pub patience: Duration,
}

struct Server {
    limits: Limits,
    token: Option<String>,
    budget: budget::Budget,
    metrics: Arc<metrics::Metrics>,
    models: models::Models,
    ocr: Option<ocr::Ocr>,
}

/// Loads everything, tells `announce` the addresses of HTTP and gRPC, and serves until SIGTERM or Ctrl-C.
pub fn serve(settings: Settings, announce: impl FnOnce([std::net::SocketAddr; 2])) -> Result<()> {
    let Settings { models, repository, ocr, devices, host, http_port, grpc_port, token, limits, poll } = settings;
    // A port that is taken is reported before any model is loaded.
    let sockets = [listener::bind(host, http_port)?, listener::bind(host, grpc_port)?];
    let devices = devices.into_iter().map(Options::sharing_threads).collect::<Result<Vec<_>>>()?;
    let metrics = Arc::new(metrics::Metrics::new());
    let mut loader = models::Loader::new(models, repository, devices.clone(), limits, metrics.clone())?;
    let ocr = ocr.map(|ocr| ocr::Ocr::new(ocr, &devices, limits)).transpose()?;
    let models = loader.first_load()?;
    if let Some(period) = poll {
        loader.watch(models.clone(), period)?;
    }
    let budget = budget::Budget::new(limits.held_bytes);
    let server = Arc::new(Server { limits, token, budget, metrics, models, ocr });
    let threads = std::thread::available_parallelism().map_or(1, usize::from).div_ceil(2).min(8);
    let runtime = tokio::runtime::Builder::new_multi_thread().worker_threads(threads).enable_all().build();
    let served = runtime.and_then(|runtime| {
        let served = runtime.block_on(listener::run(server, sockets, announce));
        runtime.shutdown_timeout(Duration::from_secs(1));
        served
    });
    served.map_err(|cause| error!(Option, "cannot serve: {cause}"))
}
