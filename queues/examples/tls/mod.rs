//! TLS for a Postgres URL, by the rules of `psql`.
//!
//! | in the URL | means |
//! |---|---|
//! | no `sslmode`, or `prefer` | TLS if the server has it. Its certificate is not checked |
//! | `sslmode=require` | TLS. The certificate is not checked |
//! | `sslmode=verify-full` | TLS, with a certificate for the host that the system trusts |
//! | `sslrootcert=FILE` | the same, from an authority in this file, such as the bundle of RDS |

use std::sync::Arc;

use percent_encoding::percent_decode_str;
use rustls::client::danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier};
use rustls::crypto::{self, WebPkiSupportedAlgorithms};
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, ServerName, UnixTime};
use rustls::{ClientConfig, DigitallySignedStruct, Error, RootCertStore, SignatureScheme};
use tokio_postgres::Config;
use tokio_postgres::config::SslMode;
use tokio_postgres_rustls::MakeRustlsConnect;
use tower_drain::BoxError;

/// The error names a parameter that cannot be used, and never shows the password.
pub fn parse(url: &str) -> Result<(Config, MakeRustlsConnect), BoxError> {
    let url = url.trim();
    let unquoted = |quote| url.strip_prefix(quote)?.strip_suffix(quote);
    let url = unquoted('"').or(unquoted('\'')).unwrap_or(url);
    let (address, query) =
        url.rsplit_once('?').filter(|(_, query)| !query.contains('@')).unwrap_or((url, ""));
    // tokio-postgres knows nothing of certificates, and would refuse these two.
    let (mut authority, mut others) = (None, Vec::new());
    for parameter in query.split('&').filter(|parameter| !parameter.is_empty()) {
        match parameter.split_once('=') {
            Some(("sslrootcert", file)) => authority = Some(file),
            Some(("sslmode", "verify-full")) => _ = authority.get_or_insert("system"),
            _ => others.push(parameter),
        }
    }
    let rest = if others.is_empty() {
        address.to_owned()
    } else {
        format!("{address}?{}", others.join("&"))
    };
    let mut config: Config = rest.parse().map_err(|error| {
        let cause = std::error::Error::source(&error).map(ToString::to_string);
        // A URL with another scheme is taken for the name of one option, password and all.
        let cause = cause.filter(|cause| !cause.contains(['@', '/']));
        let cause = cause.as_deref().unwrap_or("it must start with postgres://");
        format!("cannot use the database's URL: {cause}")
    })?;

    #[allow(deprecated, reason = "ring builds quickly; aws-lc-rs adds post-quantum key exchange")]
    let provider = Arc::new(crypto::ring::default_provider());
    let unchecked = Arc::new(AnyCertificate(provider.signature_verification_algorithms));
    let builder =
        ClientConfig::builder_with_provider(provider).with_safe_default_protocol_versions()?;
    let builder = match authority.filter(|_| config.get_ssl_mode() != SslMode::Disable) {
        Some(authority) => {
            config.ssl_mode(SslMode::Require);
            builder.with_root_certificates(roots(&percent_decode_str(authority).decode_utf8()?)?)
        }
        None => builder.dangerous().with_custom_certificate_verifier(unchecked),
    };
    let mut tls = builder.with_no_client_auth();
    // `sslnegotiation=direct` needs this.
    tls.alpn_protocols = vec![b"postgresql".to_vec()];
    Ok((config, MakeRustlsConnect::new(tls)))
}

fn roots(authority: &str) -> Result<RootCertStore, BoxError> {
    let certificates = match authority {
        "system" => rustls_native_certs::load_native_certs().certs,
        file => CertificateDer::pem_file_iter(file)
            .and_then(Iterator::collect)
            .map_err(|error| format!("cannot read sslrootcert={file}: {error}"))?,
    };
    let mut roots = RootCertStore::empty();
    roots.add_parsable_certificates(certificates);
    if roots.is_empty() {
        return Err(format!("sslrootcert={authority} has no certificate").into());
    }
    Ok(roots)
}

/// The certificates of Heroku and RDS come from no authority that a system trusts. This keeps out
/// those who listen, but not one who poses as the server.
#[derive(Debug)]
struct AnyCertificate(WebPkiSupportedAlgorithms);

impl ServerCertVerifier for AnyCertificate {
    fn verify_server_cert(
        &self,
        _: &CertificateDer<'_>,
        _: &[CertificateDer<'_>],
        _: &ServerName<'_>,
        _: &[u8],
        _: UnixTime,
    ) -> Result<ServerCertVerified, Error> {
        Ok(ServerCertVerified::assertion())
    }

    fn verify_tls12_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer<'_>,
        signed: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        crypto::verify_tls12_signature(message, certificate, signed, &self.0)
    }

    fn verify_tls13_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer<'_>,
        signed: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        crypto::verify_tls13_signature(message, certificate, signed, &self.0)
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        self.0.supported_schemes()
    }
}
