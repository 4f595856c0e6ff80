//! `hf://OWNER/REPO[@REVISION]/PATH`.

use std::path::{Path, PathBuf};

use scull_ir::{Result, ensure, error};

#[derive(Clone, Debug, PartialEq)]
pub(super) struct Address {
    repository: String,
    revision: String,
    /// Empty for the repository's root.
    pub path: String,
}

impl Address {
    pub fn parse(text: &str) -> Result<Self> {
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
    pub fn join(&self, relative: &str) -> Result<Self> {
        ensure!(relative.split('/').all(is_plain_name), Model, "'{relative}' is not a plain relative path");
        let path = if self.path.is_empty() { relative.into() } else { format!("{}/{relative}", self.path) };
        Ok(Self { path, ..self.clone() })
    }

    pub fn folder(&self) -> Self {
        Self { path: self.path.rsplit_once('/').map_or("", |(folder, _)| folder).into(), ..self.clone() }
    }

    /// Whether the revision is a commit, whose files never change.
    pub fn is_pinned(&self) -> bool {
        self.revision.len() == 40 && self.revision.bytes().all(|byte| byte.is_ascii_hexdigit())
    }

    pub fn url(&self, endpoint: &str) -> String {
        let Self { repository, revision, path } = self;
        let file = percent_encoded(&format!("{repository}/resolve/{revision}/{path}"));
        format!("{}/{file}", endpoint.trim_end_matches('/'))
    }

    pub fn in_cache(&self, cache: &Path) -> PathBuf {
        cache.join(&self.repository).join(&self.revision).join(&self.path)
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
