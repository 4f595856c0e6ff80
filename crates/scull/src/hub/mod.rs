//! Downloads from Hugging Face into a cache.

mod address;
mod cache;
mod content;
mod http;
mod request;
mod transfer;
mod update;

use std::fmt::Display;
use std::path::{Path, PathBuf};
use std::time::Duration;

use scull_ir::{Error, bail, ensure, error, interrupt};
use tempfile::TempDir;

use self::address::{Address, is_commit};
use self::cache::{Cache, Snapshot};
use self::http::Client;
use self::request::{Request, Wanted};
use self::transfer::Patience;
use self::update::Update;
use crate::Result;

/// Downloads the file `hf://OWNER/REPO[@REVISION]/PATH`, unless the cached copy is current, and gives its local path.
///
/// A progress bar shows if standard error is a terminal. `HF_TOKEN`, `HF_ENDPOINT` and `HF_HUB_OFFLINE` are honoured,
/// and the cached copy is used when it cannot be updated. If there is none and the cache cannot be written, the file
/// goes into the system's temporary folder, and is left there.
pub fn download(address: &str) -> Result<PathBuf> {
    obtain_for_good(address, Wanted::File)
}

/// As [`download`], for a model: a graph or a folder. Gives the graph's local path. Its weights lie beside it, and so do
/// those of the files named in `beside` that exist. All are of one commit.
pub fn download_model(address: &str, beside: &[&str]) -> Result<PathBuf> {
    obtain_for_good(address, Wanted::Package(beside.iter().map(|&name| name.into()).collect()))
}

fn obtain_for_good(address: &str, wanted: Wanted) -> Result<PathBuf> {
    let mut scratch = Vec::new();
    let (path, _) = obtain(Address::parse(address)?, wanted, &mut scratch)?;
    scratch.into_iter().for_each(|folder| _ = folder.keep());
    Ok(path)
}

/// Gives local paths for a model and its parameters, either of which may be an address. `scratch` gets any temporary
/// folder that was needed.
pub(crate) fn localise(
    model: &Path,
    params: Option<&Path>,
    scratch: &mut Vec<TempDir>,
) -> Result<(PathBuf, Option<PathBuf>)> {
    let remote = |path: &Path| crate::model::hub_address(path).map(Address::parse).transpose();
    let (graph, weights) = (remote(model)?, params.map(remote).transpose()?.flatten());
    match (graph, weights) {
        (Some(graph), None) if params.is_none() => obtain(graph, Wanted::Model(None), scratch),
        (Some(graph), Some(weights)) if graph.has_revision_of(&weights) => {
            obtain(graph, Wanted::Model(Some(weights)), scratch)
        }
        (graph, weights) => {
            let mut local = |path: &Path, address: Option<Address>, wanted| {
                address.map_or(Ok(path.into()), |address| obtain(address, wanted, scratch).map(|(path, _)| path))
            };
            let params = params.map(|params| local(params, weights, Wanted::File)).transpose()?;
            Ok((local(model, graph, Wanted::Graph)?, params))
        }
    }
}

/// Why a step of a download failed, which decides what is tried next.
enum Failure {
    /// It may go away. The server may have said how long to wait.
    Passing(Error, Option<Duration>),
    Stalled,
    /// What arrived is not the file.
    Refused(Error),
    Unwritable(Error),
    Other(Error),
}

impl Failure {
    fn passing(cause: impl Display) -> Self {
        Self::Passing(error!(Model, "{cause}"), None)
    }

    /// Names the file, once nothing more will be tried for it.
    fn of(self, address: &Address) -> Self {
        let named = |error: Error| error.at(format_args!("cannot download {address}"));
        match self {
            Self::Unwritable(error) => Self::Unwritable(named(error)),
            other => Self::Other(named(other.into_error())),
        }
    }

    fn into_error(self) -> Error {
        match self {
            Self::Passing(error, _) | Self::Refused(error) | Self::Unwritable(error) | Self::Other(error) => error,
            Self::Stalled => error!(Model, "the server stopped sending"),
        }
    }
}

impl From<Error> for Failure {
    fn from(error: Error) -> Self {
        Self::Other(error)
    }
}

/// Gives the main file, and the parameters if they were named. Tries the hub, then the cached copy, and then, if the cache
/// was the trouble, the hub with a temporary one.
fn obtain(address: Address, wanted: Wanted, scratch: &mut Vec<TempDir>) -> Result<(PathBuf, Option<PathBuf>)> {
    ensure!(wanted != Wanted::File || !address.path.is_empty(), Model, "{address} names no file");
    let request = Request { address, wanted };
    let address = &request.address;
    let paths = |(snapshot, main): (Snapshot, Address)| (snapshot.path(&main), request.params_in(&snapshot));
    let folder = scull_device::cache_folder().map(|folder| folder.join("hub"));
    let cache = folder.as_deref().map(Cache);
    let mut snapshots = cache.iter().flat_map(|cache| cache.snapshots(address));
    let mut cached = snapshots.find_map(|snapshot| request.find_in(&snapshot).map(|main| (snapshot, main)));
    let Some(client) = client() else {
        return cached.map(paths).ok_or_else(|| error!(Model, "{address} is not cached, and HF_HUB_OFFLINE is set"));
    };
    let is_final = |(snapshot, main): &mut (Snapshot, Address)| {
        is_commit(&address.revision) && (snapshot.is_listed || request.check_in(snapshot, main).is_ok())
    };
    if let Some(found) = cached.take_if(is_final) {
        // Listing a model spares reading it twice the next time.
        _ = cache.filter(|_| request.wanted != Wanted::File).map(|cache| cache.list(address, &found.0));
        return Ok(paths(found));
    }

    let patience = if cached.is_some() { Patience::WITH_A_COPY } else { Patience::WITHOUT_A_COPY };
    let update = |cache| Update::new(&client, cache, &request, patience).run().map(paths);
    let homeless = || Err(Failure::Unwritable(error!(Option, "there is no home folder")));
    let failure = match cache.map_or_else(homeless, update) {
        Ok(found) => return Ok(found),
        Err(failure) => failure,
    };
    interrupt::poll()?;
    if let Some(found) = cached {
        tracing::warn!("using the cached copy of {address}: {}", failure.into_error());
        return Ok(paths(found));
    }
    let Failure::Unwritable(cause) = failure else { return Err(failure.into_error()) };
    let advice = format!("{cause}; set SCULL_CACHE_DIR to a folder with room");
    let folder = tempfile::Builder::new().prefix("scull-").tempdir().map_err(|_| error!(Option, "{advice}"))?;
    let found = match Update::new(&client, Cache(folder.path()), &request, patience).run() {
        Err(Failure::Unwritable(_)) => bail!(Option, "{advice}"),
        found => found.map(paths).map_err(Failure::into_error)?,
    };
    tracing::warn!("{address} is downloaded to a temporary folder: {advice}");
    scratch.push(folder);
    Ok(found)
}

fn variable(name: &str) -> Option<String> {
    std::env::var(name).ok().filter(|value| !value.is_empty())
}

fn is_set(name: &str) -> bool {
    variable(name).is_some_and(|value| crate::gpu::boolean(&value) == Some(true))
}

/// Follows the variables of `huggingface_hub`. `None` when offline.
fn client() -> Option<Client> {
    let seconds = |name| {
        let given = variable(name).and_then(|text| text.parse::<u32>().ok()).filter(|&seconds| seconds > 0);
        Duration::from_secs(given.unwrap_or(10).into())
    };
    let endpoint = variable("HF_ENDPOINT").unwrap_or_else(|| "https://huggingface.co".into());
    let (for_answer, for_more) = (seconds("HF_HUB_ETAG_TIMEOUT"), seconds("HF_HUB_DOWNLOAD_TIMEOUT"));
    // A mirror may fetch a whole file before it answers.
    (!is_set("HF_HUB_OFFLINE")).then(|| Client::new(endpoint, token(), for_answer.max(for_more), for_more))
}

fn token() -> Option<String> {
    let path = |name| {
        let path = PathBuf::from(variable(name)?);
        Some(path.strip_prefix("~").ok().zip(std::env::home_dir()).map_or(path.clone(), |(rest, home)| home.join(rest)))
    };
    let of_login = || {
        let caches = || path("XDG_CACHE_HOME").or_else(|| Some(std::env::home_dir()?.join(".cache")));
        let home = || path("HF_HOME").or_else(|| Some(caches()?.join("huggingface")));
        let file = path("HF_TOKEN_PATH").or_else(|| Some(home()?.join("token")))?;
        std::fs::read_to_string(file).ok().filter(|_| !is_set("HF_HUB_DISABLE_IMPLICIT_TOKEN"))
    };
    let token = variable("HF_TOKEN").or_else(|| variable("HUGGING_FACE_HUB_TOKEN")).or_else(of_login)?;
    Some(token.trim().to_owned()).filter(|token| !token.is_empty())
}
