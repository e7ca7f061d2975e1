use std::panic::catch_unwind;
use std::path::Path;
use std::sync::Arc;

use tokio_rustls::rustls::ServerConfig;
use tokio_rustls::rustls::pki_types::pem::{self, PemObject};
use tokio_rustls::rustls::pki_types::{CertificateDer, PrivateKeyDer};

use super::builder::Server;
use super::error::StartError;

impl<S, R, E> Server<S, R, E> {
    /// Serves TLS with a certificate chain and its private key, each in a PEM file.
    ///
    /// rustls needs a crypto provider. Depending on `rustls` with its default features gives it one.
    pub fn tls(self, chain: impl AsRef<std::path::Path>, key: impl AsRef<std::path::Path>) -> Self {
        match load(chain.as_ref(), key.as_ref()) {
            Ok(config) => self.tls_config(config),
            Err(error) => self.fail(error),
        }
    }

    /// Serves TLS with a rustls configuration of your own, such as one that asks for client
    /// certificates. If it lists no ALPN protocols, it gets HTTP/2 and HTTP/1.1.
    pub fn tls_config(mut self, config: impl Into<Arc<ServerConfig>>) -> Self {
        self.settings.handshake.tls = Some(config.into());
        self
    }
}

fn load(chain: &Path, key: &Path) -> Result<ServerConfig, StartError> {
    let unreadable = |what, path: &Path, error| {
        StartError::new(format_args!("read a PEM {what} from {}", path.display()), error)
    };
    let certificates = CertificateDer::pem_file_iter(chain)
        .and_then(Iterator::collect::<Result<Vec<_>, _>>)
        .and_then(|found| if found.is_empty() { Err(pem::Error::NoItemsFound) } else { Ok(found) })
        .map_err(|error| unreadable("certificate", chain, error))?;
    let private =
        PrivateKeyDer::from_pem_file(key).map_err(|error| unreadable("private key", key, error))?;
    #[allow(deprecated, reason = "nothing else takes the provider that the program has chosen")]
    let builder = catch_unwind(ServerConfig::builder).map_err(|_| {
        StartError::new("use TLS", "rustls has no crypto provider; depend on rustls with its default features, or install one")
    })?;
    builder.with_no_client_auth().with_single_cert(certificates, private).map_err(|error| {
        StartError::new(
            format_args!("use the certificate {} with the key {}", chain.display(), key.display()),
            error,
        )
    })
}
