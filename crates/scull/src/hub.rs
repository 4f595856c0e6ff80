//! Downloads from Hugging Face into a cache.

use std::fs;
use std::io::{self, Read, Write};
use std::path::{Path, PathBuf};
use std::time::Duration;

use indicatif::{ProgressBar, ProgressStyle};
use scull_ir::{bail, ensure, error};
use ureq::tls::{RootCerts, TlsConfig};

use crate::Result;

/// What a folder's model is called, in the order tried.
const USUAL_NAMES: [&str; 5] =
    ["inference.json", "inference.pdmodel", "model.onnx", "inference.onnx", "onnx/model.onnx"];

/// Downloads the file `hf://OWNER/REPO[@REVISION]/PATH`, unless the cached copy is current, and gives its local path.
///
/// A progress bar shows if standard error is a terminal. `HF_TOKEN`, `HF_ENDPOINT` and `HF_HUB_OFFLINE` are honoured,
/// and the cached copy is used when the hub cannot be reached.
pub fn download(address: &str) -> Result<PathBuf> {
    Hub::from_env()?.require(&Address::parse(address)?)
}

/// Downloads a model's graph and, unless the caller brings the parameters, the files that go with it.
pub(crate) fn download_model(address: &str, with_companions: bool) -> Result<PathBuf> {
    Hub::from_env()?.model(&Address::parse(address)?, with_companions)
}

#[derive(Clone, Debug, PartialEq)]
struct Address {
    repository: String,
    revision: String,
    /// Empty for the repository's root.
    path: String,
}

impl Address {
    fn parse(text: &str) -> Result<Self> {
        let malformed = || error!(Model, "'{text}' is not of the form hf://OWNER/REPO[@REVISION]/PATH");
        let mut parts = text.strip_prefix("hf://").ok_or_else(malformed)?.trim_end_matches('/').splitn(3, '/');
        let (owner, name) = parts.next().zip(parts.next()).ok_or_else(malformed)?;
        let (name, revision) = name.split_once('@').unwrap_or((name, "main"));
        if ![owner, name, revision].into_iter().all(is_plain_name) {
            return Err(malformed());
        }
        let root = Self { repository: format!("{owner}/{name}"), revision: revision.into(), path: String::new() };
        parts.next().map_or(Ok(root.clone()), |path| root.join(path))
    }

    /// Paths come from models too, so none may lead out of the cache.
    fn join(&self, relative: &str) -> Result<Self> {
        ensure!(relative.split('/').all(is_plain_name), Model, "'{relative}' is not a plain relative path");
        let path = if self.path.is_empty() { relative.into() } else { format!("{}/{relative}", self.path) };
        Ok(Self { path, ..self.clone() })
    }

    fn folder(&self) -> Self {
        Self { path: self.path.rsplit_once('/').map_or("", |(folder, _)| folder).into(), ..self.clone() }
    }
}

impl std::fmt::Display for Address {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let revision = if self.revision == "main" { String::new() } else { format!("@{}", self.revision) };
        write!(f, "hf://{}{revision}/{}", self.repository, self.path)
    }
}

fn is_plain_name(name: &str) -> bool {
    !matches!(name, "" | "." | "..") && !name.contains(|c: char| c.is_control() || c == '\\' || c == ':')
}

fn percent_encoded(path: &str) -> String {
    let is_safe = |byte: u8| byte.is_ascii_alphanumeric() || b"-._~/".contains(&byte);
    path.bytes().map(|byte| if is_safe(byte) { char::from(byte).into() } else { format!("%{byte:02X}") }).collect()
}

struct Hub {
    /// `None` when offline.
    endpoint: Option<String>,
    token: Option<String>,
    cache: PathBuf,
    agent: ureq::Agent,
}

impl Hub {
    fn from_env() -> Result<Self> {
        let text = |name| std::env::var(name).ok().filter(|value| !value.is_empty());
        let cache = scull_device::cache_folder()
            .ok_or_else(|| error!(Option, "there is no home folder to download to: set SCULL_CACHE_DIR"))?;
        let offline = text("HF_HUB_OFFLINE").is_some_and(|value| crate::flags::boolean(&value) == Some(true));
        let endpoint = text("HF_ENDPOINT").unwrap_or_else(|| "https://huggingface.co".into());
        Ok(Self::new((!offline).then_some(endpoint), text("HF_TOKEN"), cache.join("hub")))
    }

    fn new(endpoint: Option<String>, token: Option<String>, cache: PathBuf) -> Self {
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

    fn model(&self, address: &Address, with_companions: bool) -> Result<PathBuf> {
        let lower = address.path.to_ascii_lowercase();
        let (address, local) = if [".onnx", ".pdmodel", ".json"].iter().any(|ending| lower.ends_with(ending)) {
            (address.clone(), self.require(address)?)
        } else {
            self.find_in_folder(address)?
        };
        if with_companions {
            let graph = fs::read(&local).map_err(|cause| error!(Model, "cannot read {}: {cause}", local.display()))?;
            for companion in scull_import::companion_files(&address.path, &graph) {
                // If one is absent, the importer says what the model lacks.
                self.fetch(&address.folder().join(&companion)?)?;
            }
        }
        Ok(local)
    }

    fn find_in_folder(&self, folder: &Address) -> Result<(Address, PathBuf)> {
        let mut candidates = USUAL_NAMES.iter().map(|name| folder.join(name)).collect::<Result<Vec<_>>>()?;
        // A cached one goes first, so that it is found when the hub is out of reach.
        candidates.sort_by_key(|address| !self.local_path(address).is_file());
        for address in candidates {
            if let Some(local) = self.fetch(&address)? {
                return Ok((address, local));
            }
        }
        bail!(Model, "{folder} has none of {}: give the model file's own path", USUAL_NAMES.join(", "))
    }

    fn require(&self, address: &Address) -> Result<PathBuf> {
        self.fetch(address)?.ok_or_else(|| error!(Model, "{address} does not exist"))
    }

    fn local_path(&self, address: &Address) -> PathBuf {
        self.cache.join(&address.repository).join(&address.revision).join(&address.path)
    }

    /// `None` if the hub has no such file.
    fn fetch(&self, address: &Address) -> Result<Option<PathBuf>> {
        ensure!(!address.path.is_empty(), Model, "{address} names no file");
        let local = self.local_path(address);
        let cached = local.is_file();
        let is_commit = address.revision.len() == 40 && address.revision.bytes().all(|byte| byte.is_ascii_hexdigit());
        if cached && (is_commit || self.endpoint.is_none()) {
            return Ok(Some(local));
        }
        let Some(endpoint) = &self.endpoint else { bail!(Model, "{address} is not cached, and HF_HUB_OFFLINE is set") };
        let Address { repository, revision, path } = address;
        let url = format!(
            "{}/{}",
            endpoint.trim_end_matches('/'),
            percent_encoded(&format!("{repository}/resolve/{revision}/{path}"))
        );
        let tag_file = local.with_added_extension("etag");
        let known_tag = fs::read_to_string(&tag_file).ok().filter(|_| cached);
        let mut request = self.agent.get(&url);
        if let Some(token) = &self.token {
            request = request.header("Authorization", format!("Bearer {token}"));
        }
        if let Some(tag) = &known_tag {
            request = request.header("If-None-Match", tag);
        }
        let cause = match request.call() {
            Ok(response) => match response.status().as_u16() {
                200 => {
                    let tag = response.headers().get("etag").and_then(|tag| tag.to_str().ok()).map(String::from);
                    if tag.is_none() || tag != known_tag {
                        let failed = |cause| error!(Model, "cannot download {address} to {}: {cause}", local.display());
                        let body = response.into_body();
                        store(body.content_length(), body.into_reader(), &local).map_err(failed)?;
                        fs::write(&tag_file, tag.unwrap_or_default()).map_err(failed)?;
                    }
                    return Ok(Some(local));
                }
                304 if cached => return Ok(Some(local)),
                404 => return Ok(None),
                401 | 403 => "access was refused: check the name, and set HF_TOKEN if it is private or gated".into(),
                status => format!("the server answered with status {status}"),
            },
            Err(cause) => cause.to_string(),
        };
        ensure!(cached, Model, "cannot download {address}: {cause}");
        tracing::warn!("using the cached copy of {address}: {cause}");
        Ok(Some(local))
    }
}

/// Writes a file whole or not at all.
fn store(length: Option<u64>, body: impl Read, target: &Path) -> io::Result<()> {
    let folder = target.parent().expect("cache paths have a folder");
    fs::create_dir_all(folder)?;
    let mut partial = tempfile::NamedTempFile::new_in(folder)?;
    let style = ProgressStyle::with_template("{msg} {wide_bar} {bytes}/{total_bytes} {bytes_per_sec} {eta}");
    let bar = length.map_or_else(ProgressBar::no_length, ProgressBar::new);
    let bar = bar.with_style(style.expect("the template is valid"));
    bar.set_message(target.file_name().unwrap_or_default().to_string_lossy().into_owned());
    let copied = io::copy(&mut bar.wrap_read(body), &mut partial);
    bar.finish_and_clear();
    copied?;
    partial.flush()?;
    partial.as_file().sync_all()?;
    partial.persist(target).map(drop).map_err(|failure| failure.error)
}

#[cfg(test)]
mod tests {
    use std::io::{BufRead, BufReader};
    use std::net::TcpListener;
    use std::thread::JoinHandle;

    use super::*;

    /// A hub on a loopback server that gives these answers in turn. Joining it gives the requests that it saw.
    fn serving(cache: &Path, answers: &[String]) -> (Hub, JoinHandle<Vec<String>>) {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let endpoint = format!("http://{}", listener.local_addr().unwrap());
        let answers = answers.to_vec();
        let serve = move |answer: String| {
            let (mut stream, _) = listener.accept().unwrap();
            let lines = BufReader::new(&stream).lines().map(Result::unwrap);
            let request: Vec<String> = lines.take_while(|line| !line.is_empty()).collect();
            stream.write_all(answer.as_bytes()).unwrap();
            request.join("\n")
        };
        let server = std::thread::spawn(move || answers.into_iter().map(serve).collect());
        (Hub::new(Some(endpoint), None, cache.into()), server)
    }

    fn answer(status: u16, length: usize, body: &str) -> String {
        format!(
            "HTTP/1.1 {status} X\r\nConnection: close\r\nETag: \"{length}\"\r\nContent-Length: {length}\r\n\r\n{body}"
        )
    }

    #[test]
    fn a_file_is_cached_revalidated_updated_and_kept_through_failures() {
        let cache = tempfile::tempdir().unwrap();
        let address = Address::parse("hf://owner/name/a b.txt").unwrap();
        let answers = [answer(200, 3, "one"), answer(304, 0, ""), answer(200, 5, "three"), answer(503, 0, "")];
        let (hub, server) = serving(cache.path(), &[&answers[..], &[answer(200, 99, "cut short")]].concat());
        for expected in ["one", "one", "three", "three"] {
            assert_eq!(fs::read_to_string(hub.require(&address).unwrap()).unwrap(), expected);
        }
        assert!(hub.require(&address).unwrap_err().to_string().starts_with("cannot download hf://owner/name/a b.txt"));
        let requests = server.join().unwrap();
        assert!(requests[0].starts_with("GET /owner/name/resolve/main/a%20b.txt "));
        assert!(requests[1].to_lowercase().contains("if-none-match: \"3\""));

        let offline = Hub::new(None, None, cache.path().into());
        assert_eq!(fs::read_to_string(offline.require(&address).unwrap()).unwrap(), "three");
    }

    #[test]
    fn a_folder_gives_its_model_with_the_parameters() {
        let cache = tempfile::tempdir().unwrap();
        let (hub, server) = serving(cache.path(), &[answer(200, 2, "{}"), answer(200, 1, "p")]);
        let graph = hub.model(&Address::parse("hf://owner/name@v1/det/").unwrap(), true).unwrap();
        assert_eq!(graph, cache.path().join("owner/name/v1/det/inference.json"));
        assert_eq!(fs::read_to_string(graph.with_extension("pdiparams")).unwrap(), "p");
        assert!(server.join().unwrap()[1].starts_with("GET /owner/name/resolve/v1/det/inference.pdiparams "));
    }

    #[test]
    fn a_folder_with_no_usual_name_says_what_was_tried() {
        let cache = tempfile::tempdir().unwrap();
        let (hub, server) = serving(cache.path(), &vec![answer(404, 0, ""); USUAL_NAMES.len()]);
        let error = hub.model(&Address::parse("hf://owner/name").unwrap(), true).unwrap_err();
        assert!(error.to_string().starts_with("hf://owner/name/ has none of inference.json, "), "{error}");
        server.join().unwrap();
    }

    #[test]
    fn addresses_cannot_leave_the_cache() {
        for text in ["hf://owner", "hf://../name/f", "hf://owner/name@../f", "hf://owner/name/a/../../f", "hf://a/b//f"]
        {
            assert!(Address::parse(text).is_err(), "{text}");
        }
    }
}
