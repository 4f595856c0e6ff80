//! Fetches a file that a request names by its URL, from the hosts that the operator has listed.

use axum::http::Uri;
use bytes::Bytes;
use ureq::tls::{RootCerts, TlsConfig};

use crate::Limits;
use crate::refusal::{Outcome, refuse};

pub struct Fetcher {
    hosts: Vec<String>,
    agent: ureq::Agent,
    most: usize,
}

impl Fetcher {
    pub fn new(hosts: Vec<String>, limits: Limits) -> Self {
        #[allow(deprecated, reason = "downloads of models use this provider too")]
        let provider = rustls::crypto::ring::default_provider().into();
        let tls = TlsConfig::builder().root_certs(RootCerts::PlatformVerifier);
        let config = ureq::Agent::config_builder()
            // A listed host could lead anywhere.
            .max_redirects(0)
            .http_status_as_error(false)
            .timeout_global(Some(limits.patience))
            .tls_config(tls.unversioned_rustls_crypto_provider(provider).build());
        Self { hosts, agent: config.build().into(), most: limits.body_bytes }
    }

    /// The whole authority must be listed, so a port or a user's name makes it another.
    pub fn permitted(&self, url: &str) -> Outcome<Uri> {
        let is_listed = |url: &Uri| {
            let is_web = matches!(url.scheme_str(), Some("http" | "https"));
            is_web
                && url.authority().is_some_and(|own| self.hosts.iter().any(|it| it.eq_ignore_ascii_case(own.as_str())))
        };
        match url.parse().ok().filter(is_listed) {
            Some(url) => Ok(url),
            None => {
                refuse!(FORBIDDEN, "this server fetches no file from that host: send it in Base64, or see --allow-host")
            }
        }
    }

    pub fn fetch(&self, url: &Uri) -> Outcome<Bytes> {
        let read = |mut reply: axum::http::Response<ureq::Body>| match reply.status().as_u16() {
            200 => reply.body_mut().with_config().limit(self.most as u64).read_to_vec(),
            other => Err(ureq::Error::StatusCode(other)),
        };
        match self.agent.get(url).call().and_then(read) {
            Ok(bytes) => Ok(bytes.into()),
            Err(ureq::Error::BodyExceedsLimit(most)) => {
                refuse!(PAYLOAD_TOO_LARGE, "the file has more than {most} bytes")
            }
            Err(cause) => refuse!(UNPROCESSABLE_ENTITY, "the file cannot be fetched: {cause}"),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_listed_authority_is_permitted() {
        let patience = std::time::Duration::ZERO;
        let limits = Limits { body_bytes: 1, held_bytes: 1, queue: 1, batch: 1, connections: 1, patience };
        let fetcher = Fetcher::new(vec!["files.test".into(), "scans.test:81".into()], limits);
        for url in ["http://files.test/a.png", "https://FILES.test/a?b=@c", "http://scans.test:81/"] {
            assert!(fetcher.permitted(url).is_ok(), "{url}");
        }
        let others = "http://files.test:22/ http://files.test@other.test/ http://files.test.other.test/ http://scans.test/ \
            ftp://files.test/ file:///files.test http://other.test/files.test http://other.test#files.test";
        assert!(others.split(' ').all(|url| fetcher.permitted(url).is_err()));
    }
}
