//! TLS from PEM files, which are read again when they are renewed.

use std::fs::{self, File};
use std::io::{self, Read};
use std::panic::catch_unwind;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::{Duration, UNIX_EPOCH};

use tokio::time::Instant;
pub(super) use tokio_rustls::rustls::ServerConfig;
use tokio_rustls::rustls::client::verify_server_cert_signed_by_trust_anchor;
use tokio_rustls::rustls::crypto::CryptoProvider;
use tokio_rustls::rustls::pki_types::pem::{self, PemObject};
use tokio_rustls::rustls::pki_types::{CertificateDer, PrivateKeyDer, UnixTime};
use tokio_rustls::rustls::server::{ClientHello, ParsedCertificate, ResolvesServerCert};
use tokio_rustls::rustls::sign::CertifiedKey;
use tokio_rustls::rustls::{CertificateError, Error, RootCertStore};

use crate::budget::SetupError;
use crate::socket::on_a_thread;
use crate::sync::Mutex;

/// A handshake looks at the files if none has for this long. A file that changed within this time
/// may still be being written, and is left for a later look.
const LOOK_PERIOD: Duration = Duration::from_secs(1);
/// No chain comes near this, so a longer file is the wrong one.
const MAX_FILE: u64 = 1 << 20;

pub(super) type Tls = (Arc<ServerConfig>, Option<Arc<Renewing>>);

pub(super) fn configure(chain: &Path, key: &Path) -> Result<Tls, SetupError> {
    #[allow(deprecated, reason = "nothing else takes the provider that the program has chosen")]
    let builder = catch_unwind(ServerConfig::builder).map_err(|_| {
        let cause = "rustls has no crypto provider, or two; depend on rustls with its feature `ring`, \
                     and call `rustls::crypto::ring::default_provider().install_default()` first";
        SetupError::system("use TLS", cause)
    })?;
    let provider = builder.crypto_provider().clone();
    let files = Files { chain: chain.to_owned(), key: key.to_owned(), provider };
    let served = Served { identity: files.load()?, looked_at: Instant::now(), problem: None };
    let renewing = Arc::new(Renewing { files: Arc::new(files), served: Mutex::new(served) });
    Ok((builder.with_no_client_auth().with_cert_resolver(renewing.clone()).into(), Some(renewing)))
}

/// Gives each handshake the last good certificate.
#[derive(Debug)]
pub(super) struct Renewing {
    /// A look that is under way shares this.
    files: Arc<Files>,
    served: Mutex<Served>,
}

#[derive(Debug)]
struct Served {
    identity: Arc<CertifiedKey>,
    looked_at: Instant,
    /// What the last look found wrong. Each problem is logged once.
    problem: Option<SetupError>,
}

impl ResolvesServerCert for Renewing {
    fn resolve(&self, _: ClientHello<'_>) -> Option<Arc<CertifiedKey>> {
        Some(self.served.lock().identity.clone())
    }
}

impl Renewing {
    /// Call this before each handshake. Only the one that looks waits for the disk.
    pub(super) async fn look(&self) {
        let files = {
            let mut served = self.served.lock();
            if served.looked_at.elapsed() < LOOK_PERIOD || Arc::strong_count(&self.files) > 1 {
                return;
            }
            served.looked_at = Instant::now();
            self.files.clone()
        };
        let loaded = on_a_thread(move || files.reload()).await;
        let mut served = self.served.lock();
        match loaded {
            Some(Ok(identity)) => {
                if identity.cert != served.identity.cert {
                    log!(info, "serving the renewed certificate {:?}", self.files.chain);
                }
                (served.identity, served.problem) = (identity, None);
            }
            Some(Err(problem)) if served.problem.as_ref() != Some(&problem) => {
                crate::log::warn(&format!("the old certificate is still served: {problem}"));
                served.problem = Some(problem);
            }
            Some(Err(_)) | None => {}
        }
    }
}

#[derive(Debug)]
struct Files {
    chain: PathBuf,
    key: PathBuf,
    provider: Arc<CryptoProvider>,
}

impl Files {
    /// It is `None` if the files cannot be trusted to be whole.
    fn reload(&self) -> Option<Result<Arc<CertifiedKey>, SetupError>> {
        let metadata =
            || [&self.chain, &self.key].into_iter().filter_map(|path| fs::metadata(path).ok());
        // A pipe can be read only once, and to open it again would block.
        if metadata().any(|file| !file.is_file()) {
            return None;
        }
        let loaded = self.load();
        // A chain that is written one certificate at a time looks whole after each.
        let mut ages = metadata().filter_map(|file| file.modified().ok()?.elapsed().ok());
        ages.all(|age| age >= LOOK_PERIOD).then_some(loaded)
    }

    fn load(&self) -> Result<Arc<CertifiedKey>, SetupError> {
        let unreadable = |what, path: &Path, cause| {
            SetupError::system(format_args!("read a PEM {what} from {}", path.display()), cause)
        };
        let chain =
            read_chain(&self.chain).map_err(|e| unreadable("certificate", &self.chain, e))?;
        let key = read_key(&self.key).map_err(|e| unreadable("private key", &self.key, e))?;
        let (chain_path, key_path) = (self.chain.display(), self.key.display());
        check_chain(&chain, &self.provider).map_err(|cause| {
            SetupError::system(format_args!("use the certificate {chain_path}"), cause)
        })?;
        CertifiedKey::from_der(chain, key, &self.provider).map(Arc::new).map_err(|error| {
            let action = format!("use the certificate {chain_path} with the key {key_path}");
            match error {
                Error::InconsistentKeys(_) => SetupError::system(
                    action,
                    "the key is not that of the file's first certificate",
                ),
                error => SetupError::system(action, error),
            }
        })
    }
}

fn read_text(path: &Path) -> io::Result<String> {
    let mut bytes = Vec::new();
    if File::open(path)?.take(MAX_FILE).read_to_end(&mut bytes)? as u64 == MAX_FILE {
        return Err(io::ErrorKind::FileTooLarge.into());
    }
    Ok(String::from_utf8_lossy(&bytes).trim_start_matches('\u{feff}').to_owned())
}

fn describe(error: pem::Error) -> io::Error {
    io::Error::other(match error {
        pem::Error::NoItemsFound => {
            "it has none; the file must be PEM in ASCII or UTF-8, and not DER, PKCS#12 or UTF-16"
        }
        pem::Error::Base64Decode(_) => "a block has text that is not base64",
        _ => "a block is damaged; each needs a BEGIN and an END line, with nothing else on them",
    })
}

fn read_chain(path: &Path) -> io::Result<Vec<CertificateDer<'static>>> {
    let text = read_text(path)?;
    let chain: Result<Vec<_>, _> = CertificateDer::pem_slice_iter(text.as_bytes()).collect();
    let chain = chain.map_err(describe)?;
    // The parser skips in silence what it does not know, and clients could not verify the rest.
    if text.matches("CERTIFICATE-----").count() != 2 * chain.len() {
        return Err(io::Error::other(
            "a certificate would be left out; each must start with -----BEGIN CERTIFICATE-----, \
             with nothing else on that line, not even a space or a byte order mark",
        ));
    }
    if chain.is_empty() { Err(describe(pem::Error::NoItemsFound)) } else { Ok(chain) }
}

fn read_key(path: &Path) -> io::Result<PrivateKeyDer<'static>> {
    let text = read_text(path)?;
    PrivateKeyDer::from_pem_slice(text.as_bytes()).map_err(|error| {
        if text.contains("ENCRYPTED") {
            return io::Error::other("the key is encrypted; decrypt it with openssl pkey");
        }
        describe(error)
    })
}

/// Finds what would make every client refuse the chain, whichever roots it trusts.
fn check_chain(chain: &[CertificateDer<'_>], provider: &CryptoProvider) -> Result<(), String> {
    let damaged = |index, error| format!("certificate {} cannot be parsed: {error}", index + 1);
    for (index, certificate) in chain.iter().enumerate() {
        RootCertStore::empty().add(certificate.clone()).map_err(|error| damaged(index, error))?;
    }
    let leaf = ParsedCertificate::try_from(&chain[0]).map_err(|error| damaged(0, error))?;
    // With no roots this always fails, but it checks the dates and the purpose first.
    let algorithms = provider.signature_verification_algorithms.all;
    let no_roots = RootCertStore::empty();
    let verified = verify_server_cert_signed_by_trust_anchor(
        &leaf,
        &no_roots,
        &[],
        UnixTime::now(),
        algorithms,
    );
    let date = |time: UnixTime| {
        humantime::format_rfc3339_seconds(UNIX_EPOCH + Duration::from_secs(time.as_secs()))
    };
    let Err(Error::InvalidCertificate(problem)) = verified else { return Ok(()) };
    match problem {
        CertificateError::ExpiredContext { not_after, .. } => {
            Err(format!("it expired at {}", date(not_after)))
        }
        CertificateError::NotValidYetContext { not_before, .. } => {
            Err(format!("it is not valid until {}", date(not_before)))
        }
        CertificateError::Expired => Err("it expires before it becomes valid".to_owned()),
        CertificateError::InvalidPurpose | CertificateError::InvalidPurposeContext { .. } => {
            Err("its extended key usage does not allow a server".to_owned())
        }
        _ => Ok(()),
    }
}
