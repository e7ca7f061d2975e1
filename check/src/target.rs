//! A URL that the user gave.

use std::fmt;
use std::io::{self, ErrorKind};

use anyhow::{Context, Result, anyhow, bail, ensure};
use hyper::Uri;
use hyper::http::uri::PathAndQuery;
use tokio::net::TcpStream;

use crate::text::{ASSIGNMENT, is_assignment, trim};

/// The usual names of a health check, and the usual folders that hold one.
const HEALTH_CHECKS: [&str; 7] =
    ["health", "healthz", "healthcheck", "health/ready", "health/readiness", "ready", "readyz"];
const FOLDERS: [&str; 4] = ["/", "/api/", "/actuator/", "/-/"];

#[derive(Clone, Debug, PartialEq)]
pub struct Target {
    pub uri: Uri,
    pub port: u16,
    pub host: String,
}

impl Target {
    pub fn http(text: &str) -> Result<Self> {
        let target = Self::http_or_websocket(text)?;
        ensure!(!target.is_websocket(), "give a WebSocket with --open");
        Ok(target)
    }

    pub fn http_or_websocket(text: &str) -> Result<Self> {
        const FORM: &str = "write a URL as http://127.0.0.1:8080/path, and the command after --";
        let text = trim(text);
        let (scheme, rest) = match text.split_once("://") {
            Some((scheme, rest)) if !scheme.contains('/') => (scheme.to_lowercase(), rest),
            _ if is_assignment(text) => bail!(ASSIGNMENT),
            // With neither a scheme nor a port, a stray word would be taken for a host.
            _ if !text.contains(':') => bail!(FORM),
            _ => ("http".to_owned(), text),
        };
        let usual_port = match scheme.as_str() {
            "http" | "ws" => 80,
            "https" | "wss" => 443,
            _ => bail!(FORM),
        };
        ensure!(
            rest.bytes().all(|byte| byte.is_ascii_graphic()),
            "percent-encode spaces and other characters that are not plain ASCII"
        );
        let uri: Uri =
            format!("{scheme}://{rest}").parse().map_err(|error| anyhow!("{error}; {FORM}"))?;
        let authority = uri.authority().context(FORM)?;
        ensure!(!authority.as_str().contains('@'), "give credentials with --header");
        let host = authority.host().trim_matches(['[', ']']).to_owned();
        ensure!(!host.is_empty(), "the host is missing; {FORM}");
        let has_port = authority.as_str() != authority.host();
        let port = if has_port { uri.port_u16() } else { Some(usual_port) };
        let port = port.filter(|&port| port != 0).context("the port must be from 1 to 65535")?;
        Ok(Self { uri, port, host })
    }

    pub fn is_websocket(&self) -> bool {
        matches!(self.uri.scheme_str(), Some("ws" | "wss"))
    }

    pub fn has_tls(&self) -> bool {
        matches!(self.uri.scheme_str(), Some("https" | "wss"))
    }

    pub fn is_health_check(&self) -> bool {
        let path = self.uri.path().trim_end_matches('/').to_lowercase();
        let mut names = FOLDERS.iter().filter_map(|folder| path.strip_prefix(folder));
        names.any(|name| HEALTH_CHECKS.contains(&name))
    }

    pub fn with_path(&self, path: &PathAndQuery) -> Result<Self> {
        let mut parts = self.uri.clone().into_parts();
        parts.path_and_query = Some(path.clone());
        Ok(Self { uri: Uri::from_parts(parts)?, ..self.clone() })
    }

    pub fn path(&self) -> String {
        let query = self.uri.query().map(|query| format!("?{query}")).unwrap_or_default();
        format!("{}{query}", self.uri.path())
    }

    pub fn authority(&self) -> &str {
        self.uri.authority().map_or("", |authority| authority.as_str())
    }

    pub async fn connect(&self) -> io::Result<TcpStream> {
        let stream = TcpStream::connect((self.host.as_str(), self.port)).await?;
        // When nothing listens on a local port, the kernel may pick that same port for our end.
        if stream.peer_addr().ok() == Some(stream.local_addr()?) {
            return Err(ErrorKind::ConnectionRefused.into());
        }
        stream.set_nodelay(true)?;
        Ok(stream)
    }
}

impl fmt::Display for Target {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.uri.fmt(formatter)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_url_is_read_as_typed() {
        for (text, host, port, path) in [
            ("http://127.0.0.1:8080", "127.0.0.1", 8080, "/"),
            (" 'HTTP://localhost/a?b=c#d'\r", "localhost", 80, "/a?b=c"),
            ("https://example.com/{n}?k={n}", "example.com", 443, "/{n}?k={n}"),
            ("localhost:3000?x", "localhost", 3000, "/?x"),
            ("[::1]:3000/to?u=http://x", "::1", 3000, "/to?u=http://x"),
        ] {
            let target = Target::http(text).unwrap();
            assert_eq!((&*target.host, target.port, &*target.path()), (host, port, path));
        }
    }

    #[test]
    fn a_health_check_is_known_by_its_whole_path() {
        let is_one = |path| Target::http(&format!("localhost:1{path}")).unwrap().is_health_check();
        assert!(
            ["/healthz", "/Health/", "/ready?full", "/actuator/health"].into_iter().all(is_one)
        );
        assert!(!["/", "/orders/ready", "/healthy", "/health/records"].into_iter().any(is_one));
    }

    #[test]
    fn a_bad_url_is_refused_with_the_cause() {
        for (text, cause) in [
            ("PORT=8080", "before drain-check"),
            ("ws://localhost/", "--open"),
            ("http://localhost:80800/", "port"),
            ("http://localhost:/", "port"),
            ("http://me:secret@localhost/", "--header"),
            ("http://localhost/a b", "percent-encode"),
            (":8080", "host"),
            ("node", "after --"),
        ] {
            let error = Target::http(text).unwrap_err().to_string();
            assert!(error.contains(cause), "{text}: {error}");
        }
    }
}
