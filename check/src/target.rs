//! A URL that the user gave.

use std::fmt;
use std::io::{self, ErrorKind};

use anyhow::{Context, Result, anyhow, bail, ensure};
use hyper::Uri;
use hyper::http::uri::PathAndQuery;
use tokio::net::TcpStream;

#[derive(Clone, Debug, PartialEq)]
pub struct Target {
    pub uri: Uri,
    pub port: u16,
    host: String,
}

/// Removes the space and quotes that settings files leave around a value.
pub fn trim(text: &str) -> &str {
    let text = text.trim();
    let unquoted = |quote: char| text.strip_prefix(quote)?.strip_suffix(quote);
    unquoted('"').or_else(|| unquoted('\'')).unwrap_or(text).trim()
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
            // With neither a scheme nor a port, a stray word would be taken for a host.
            _ if !text.contains(':') => bail!(FORM),
            _ => ("http".to_owned(), text),
        };
        match scheme.as_str() {
            "http" | "ws" => {}
            "https" | "wss" => bail!("TLS is not supported; give the port behind the balancer"),
            _ => bail!(FORM),
        }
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
        let port = if authority.as_str() == authority.host() { Some(80) } else { uri.port_u16() };
        let port = port.filter(|&port| port != 0).context("the port must be from 1 to 65535")?;
        Ok(Self { uri, port, host })
    }

    pub fn is_websocket(&self) -> bool {
        self.uri.scheme_str() == Some("ws")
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
            ("localhost:3000?x", "localhost", 3000, "/?x"),
            ("[::1]:3000/to?u=http://x", "::1", 3000, "/to?u=http://x"),
        ] {
            let target = Target::http(text).unwrap();
            assert_eq!((&*target.host, target.port, &*target.path()), (host, port, path));
        }
    }

    #[test]
    fn a_bad_url_is_refused_with_the_cause() {
        for (text, cause) in [
            ("https://localhost/", "TLS"),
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
