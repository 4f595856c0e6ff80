//! Downloads from Hugging Face into a cache.

mod address;
mod staging;
#[cfg(test)]
mod tests;

use std::fs;
use std::path::{Path, PathBuf};
use std::time::Duration;

use scull_ir::{bail, ensure, error, interrupt};
use tempfile::TempDir;
use ureq::tls::{RootCerts, TlsConfig};

use self::address::Address;
use self::staging::{Staging, known_tag};
use crate::{ErrorKind, Result};

/// What a folder's model is called, in the order tried.
const USUAL_NAMES: [&str; 5] =
    ["inference.json", "inference.pdmodel", "model.onnx", "inference.onnx", "onnx/model.onnx"];

/// Downloads the file `hf://OWNER/REPO[@REVISION]/PATH`, unless the cached copy is current, and gives its local path.
///
/// A progress bar shows if standard error is a terminal. `HF_TOKEN`, `HF_ENDPOINT` and `HF_HUB_OFFLINE` are honoured,
/// and the cached copy is used when it cannot be updated. If there is none and the cache cannot be written, the file
/// goes into the system's temporary folder, and is left there.
pub fn download(address: &str) -> Result<PathBuf> {
    let mut scratch = Vec::new();
    let path = obtain(address, Wanted::File, &mut scratch)?;
    scratch.into_iter().for_each(|folder| _ = folder.keep());
    Ok(path)
}

/// As [`download`]. `scratch` gets the temporary folder, if one was needed.
pub(crate) fn obtain(address: &str, wanted: Wanted, scratch: &mut Vec<TempDir>) -> Result<PathBuf> {
    Hub::from_env().obtain(&Address::parse(address)?, wanted, scratch)
}

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Wanted {
    File,
    /// A graph, which may be named by its folder.
    Graph,
    /// A graph, and the files that go with it.
    Model,
}

struct Hub {
    /// `None` when offline.
    endpoint: Option<String>,
    token: Option<String>,
    /// `None` without a home folder.
    cache: Option<PathBuf>,
    agent: ureq::Agent,
}

impl Hub {
    fn from_env() -> Self {
        let text = |name| std::env::var(name).ok().filter(|value| !value.is_empty());
        let offline = text("HF_HUB_OFFLINE").is_some_and(|value| crate::flags::boolean(&value) == Some(true));
        let endpoint = text("HF_ENDPOINT").unwrap_or_else(|| "https://huggingface.co".into());
        let cache = scull_device::cache_folder().map(|folder| folder.join("hub"));
        Self::new((!offline).then_some(endpoint), text("HF_TOKEN"), cache)
    }

    fn new(endpoint: Option<String>, token: Option<String>, cache: Option<PathBuf>) -> Self {
        #[allow(deprecated, reason = "ring lacks post-quantum key exchange, but its successor takes minutes to build")]
        let provider = rustls::crypto::ring::default_provider().into();
        let tls = TlsConfig::builder().root_certs(RootCerts::PlatformVerifier);
        // ureq drops the token when it follows a redirect, so it never reaches the storage host.
        let config = ureq::Agent::config_builder()
            .http_status_as_error(false)
            .timeout_connect(Some(Duration::from_secs(10)))
            .timeout_recv_response(Some(Duration::from_secs(300)))
            .user_agent(concat!("scull/", env!("CARGO_PKG_VERSION")))
            .tls_config(tls.unversioned_rustls_crypto_provider(provider).build());
        Self { endpoint, token, cache, agent: config.build().into() }
    }

    /// Tries the hub, then the cache alone, and then, if the cache was the trouble, the hub with a temporary one.
    fn obtain(&self, address: &Address, wanted: Wanted, scratch: &mut Vec<TempDir>) -> Result<PathBuf> {
        let attempt = |endpoint, cache| {
            Download { hub: self, endpoint, cache, staging: Staging::new(cache) }.complete(address, wanted)
        };
        let (endpoint, homeless) = (self.endpoint.as_deref(), error!(Option, "there is no home folder"));
        let failure = match self.cache.as_deref().map_or(Err(homeless), |cache| attempt(endpoint, cache)) {
            Ok(path) => return Ok(path),
            Err(failure) => failure,
        };
        interrupt::poll()?;
        if let Some(Ok(path)) = self.cache.as_deref().map(|cache| attempt(None, cache)) {
            tracing::warn!("using the cached copy of {address}: {failure}");
            return Ok(path);
        }
        if failure.kind() != ErrorKind::Option {
            return Err(failure);
        }
        let advice = format!("{failure}; set SCULL_CACHE_DIR to a folder with room");
        let folder = tempfile::Builder::new().prefix("scull-").tempdir().map_err(|_| error!(Option, "{advice}"))?;
        let path = match attempt(endpoint, folder.path()) {
            Err(again) if again.kind() == ErrorKind::Option => bail!(Option, "{advice}"),
            path => path?,
        };
        tracing::warn!("{address} is downloaded to a temporary folder: {advice}");
        scratch.push(folder);
        Ok(path)
    }
}

/// One attempt to bring a file or a model up to date in a cache.
struct Download<'a> {
    hub: &'a Hub,
    /// `None` to use the cache alone.
    endpoint: Option<&'a str>,
    cache: &'a Path,
    staging: Staging<'a>,
}

impl Download<'_> {
    fn complete(mut self, address: &Address, wanted: Wanted) -> Result<PathBuf> {
        let lower = address.path.to_ascii_lowercase();
        let is_graph = [".onnx", ".pdmodel", ".json"].iter().any(|ending| lower.ends_with(ending));
        let (address, content) = if is_graph || wanted == Wanted::File {
            (address.clone(), self.fetch(address)?.ok_or_else(|| error!(Model, "{address} does not exist"))?)
        } else {
            self.find_in_folder(address)?
        };
        if wanted == Wanted::Model {
            let graph = fs::read(&content).map_err(|cause| error!(Model, "cannot read {address}: {cause}"))?;
            for companion in scull_import::companion_files(&address.path, &graph) {
                // If one is absent, the importer says what the model lacks.
                self.fetch(&address.folder().join(&companion)?)?;
            }
        }
        self.staging.commit().map(|()| address.in_cache(self.cache))
    }

    fn find_in_folder(&mut self, folder: &Address) -> Result<(Address, PathBuf)> {
        let mut candidates = USUAL_NAMES.iter().map(|name| folder.join(name)).collect::<Result<Vec<_>>>()?;
        // A cached one goes first, so that it is found when the hub is out of reach.
        candidates.sort_by_key(|address| !address.in_cache(self.cache).is_file());
        for address in candidates {
            if let Some(content) = self.fetch(&address)? {
                return Ok((address, content));
            }
        }
        bail!(Model, "{folder} has none of {}: give the model file's own path", USUAL_NAMES.join(", "))
    }

    /// Where the file's current content lies until the commit. `None` if the hub has no such file.
    fn fetch(&mut self, address: &Address) -> Result<Option<PathBuf>> {
        ensure!(!address.path.is_empty(), Model, "{address} names no file");
        let local = address.in_cache(self.cache);
        let cached = local.is_file();
        if cached && (address.is_pinned() || self.endpoint.is_none()) {
            return Ok(Some(local));
        }
        let Some(endpoint) = self.endpoint else { bail!(Model, "{address} is not cached, and HF_HUB_OFFLINE is set") };
        let (mut request, known) = (self.hub.agent.get(address.url(endpoint)), known_tag(&local).filter(|_| cached));
        if let Some(token) = &self.hub.token {
            request = request.header("Authorization", format!("Bearer {token}"));
        }
        if let Some(tag) = &known {
            request = request.header("If-None-Match", tag);
        }
        let content = request.call().map_err(|cause| error!(Model, "{cause}")).and_then(|response| {
            let tag = response.headers().get("etag").and_then(|tag| tag.to_str().ok()).map(String::from);
            match response.status().as_u16() {
                200 if tag.is_some() && tag == known => Ok(Some(local)),
                200 => self.staging.receive(response.into_body(), local, tag.unwrap_or_default()).map(Some),
                304 if cached => Ok(Some(local)),
                404 => Ok(None),
                401 | 403 => {
                    bail!(Model, "access was refused: check the name, and set HF_TOKEN if it is private or gated")
                }
                status => bail!(Model, "the server answered with status {status}"),
            }
        });
        content.map_err(|error| error.at(format_args!("cannot download {address}")))
    }
}
