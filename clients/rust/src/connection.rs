//! Configures a gRPC connection to a replica: address, TLS, keep-alive and bearer token.
//!
//! [`Client`](crate::Client) uses this module, and so can a caller of the generated gRPC clients.

use std::{error::Error as _, fs, io, path::Path, path::PathBuf, time::Duration};

use tonic::{
    Request, Status,
    metadata::AsciiMetadataValue,
    service::{Interceptor, interceptor::InterceptedService},
    transport::{Certificate, Channel, ClientTlsConfig, Endpoint},
};

/// Returns the endpoint for `address`, which is `HOST:PORT` or an `http://` or `https://` URL.
///
/// `ca_file` holds PEM certificates that replace the system's roots, and enables TLS for
/// `HOST:PORT`. `timeout` bounds the TCP connect, the TLS handshake and each keep-alive ping.
/// The pings, sent every `timeout / 2`, detect an unresponsive replica during a long call.
pub fn build_endpoint(
    address: &str,
    ca_file: Option<&Path>,
    timeout: Duration,
) -> Result<Endpoint, ConnectionError> {
    let endpoint = Endpoint::from_shared(normalize_address(address, ca_file.is_some())?)
        .map_err(|_| ConnectionError::InvalidAddress)?
        .connect_timeout(timeout)
        .http2_keep_alive_interval(timeout / 2)
        .keep_alive_timeout(timeout);
    if endpoint.uri().scheme_str() == Some("http") {
        return Ok(endpoint);
    }
    let tls = ClientTlsConfig::new().timeout(timeout);
    let tls = match ca_file.map(|path| (path, fs::read(path))) {
        None => tls.with_native_roots(),
        Some((_, Ok(pem))) => tls.ca_certificate(Certificate::from_pem(pem)),
        Some((path, Err(error))) => return Err(ConnectionError::CaFile(path.into(), error)),
    };
    endpoint.tls_config(tls).map_err(|error| {
        ConnectionError::Tls(error.source().map_or(error.to_string(), ToString::to_string))
    })
}

/// Splits a list of addresses that are separated by commas or spaces.
pub fn split_addresses(list: &str) -> impl Iterator<Item = &str> {
    list.split([',', ' ']).filter(|address| !address.is_empty())
}

/// A connection setting is invalid. No message quotes the address or the token, because either
/// may contain a secret.
#[derive(Debug, thiserror::Error)]
pub enum ConnectionError {
    #[error("write each replica's address as HOST:PORT or https://HOST:PORT")]
    InvalidAddress,
    #[error("a CA file requires TLS, so write the address with https://")]
    CaWithoutTls,
    #[error("cannot read the CA file {path}: {1}", path = .0.display())]
    CaFile(PathBuf, io::Error),
    #[error("cannot set up TLS: {0}")]
    Tls(String),
    #[error("the token must be visible ASCII")]
    InvalidToken,
}

/// A channel that sends a bearer token with each request.
pub type AuthenticatedChannel = InterceptedService<Channel, BearerToken>;

/// An interceptor that adds the `authorization` header, unless the token is blank.
#[derive(Clone)]
pub struct BearerToken(Option<AsciiMetadataValue>);

impl BearerToken {
    /// Ignores whitespace around `token`.
    pub fn new(token: &str) -> Result<Self, ConnectionError> {
        if token.trim().is_empty() {
            return Ok(Self(None));
        }
        let mut header = AsciiMetadataValue::try_from(format!("Bearer {}", token.trim()))
            .map_err(|_| ConnectionError::InvalidToken)?;
        header.set_sensitive(true);
        Ok(Self(Some(header)))
    }
}

impl Interceptor for BearerToken {
    fn call(&mut self, mut request: Request<()>) -> Result<Request<()>, Status> {
        if let Some(header) = &self.0 {
            request.metadata_mut().insert("authorization", header.clone());
        }
        Ok(request)
    }
}

/// Returns `address` as `SCHEME://AUTHORITY`.
fn normalize_address(address: &str, has_ca: bool) -> Result<String, ConnectionError> {
    let uri: http::Uri = address.trim().parse().map_err(|_| ConnectionError::InvalidAddress)?;
    let authority = uri.authority().filter(|authority| !authority.as_str().contains('@'));
    let authority = authority.ok_or(ConnectionError::InvalidAddress)?;
    let scheme = match uri.scheme_str() {
        Some("http") if has_ca => return Err(ConnectionError::CaWithoutTls),
        Some(scheme @ ("http" | "https")) => scheme,
        None if authority.port().is_some() && has_ca => "https",
        None if authority.port().is_some() => "http",
        _ => return Err(ConnectionError::InvalidAddress),
    };
    Ok(format!("{scheme}://{authority}"))
}

#[cfg(test)]
mod tests {
    use std::assert_matches;

    use super::*;

    #[test]
    fn scheme_defaults_to_https_only_with_a_ca_file() {
        for (address, has_ca, expected) in [
            ("host:1", false, "http://host:1"),
            ("host:1", true, "https://host:1"),
            ("\t[::1]:1\n", false, "http://[::1]:1"),
            ("http://host:1/path", false, "http://host:1"),
            ("https://host", false, "https://host"),
            ("https://host:1", true, "https://host:1"),
        ] {
            assert_eq!(normalize_address(address, has_ca).unwrap(), expected);
        }
    }

    #[test]
    fn invalid_addresses_are_rejected() {
        for address in ["", "host", "50051", "/path", "redis://host:1", "https://user:pw@host:1"] {
            let result = normalize_address(address, false);
            assert_matches!(result, Err(ConnectionError::InvalidAddress), "{address}");
        }
        let result = normalize_address("http://host:1", true);
        assert_matches!(result, Err(ConnectionError::CaWithoutTls));
    }

    #[test]
    fn missing_ca_file_is_named_in_the_error() {
        let result = build_endpoint("host:1", Some("missing.pem".as_ref()), Duration::from_secs(1));
        let message = result.unwrap_err().to_string();
        assert!(message.starts_with("cannot read the CA file missing.pem: "), "{message}");
    }

    #[test]
    fn address_list_is_split_at_commas_and_spaces() {
        assert_eq!(split_addresses("a:1, b:2 c:3,").collect::<Vec<_>>(), ["a:1", "b:2", "c:3"]);
    }

    #[test]
    fn token_is_trimmed_and_blank_token_sends_no_header() {
        let get_header = |token| {
            let request = BearerToken::new(token).unwrap().call(Request::new(())).unwrap();
            request.metadata().get("authorization").cloned()
        };
        let header = get_header(" secret\n").unwrap();
        assert_eq!(header, "Bearer secret");
        assert!(header.is_sensitive());
        assert_eq!(get_header(" "), None);
        assert_matches!(BearerToken::new("a\nb").err(), Some(ConnectionError::InvalidToken));
    }
}
