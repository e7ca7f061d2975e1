//! PEM files as tools save them, and their renewal.
#![allow(deprecated, reason = "ring builds quickly")]

use std::fs::{self, File};
use std::net::SocketAddr;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use rcgen::{
    BasicConstraints, CertificateParams, CertifiedIssuer, DnType, ExtendedKeyUsagePurpose, IsCa,
    KeyPair, date_time_ymd,
};
use tempfile::TempDir;
use tokio::net::TcpStream;
use tokio_rustls::TlsConnector;
use tokio_rustls::rustls::crypto::ring;
use tokio_rustls::rustls::{ClientConfig, RootCertStore};
use tower_drain::Server;

use crate::common::{Log, soon};
use crate::rig::ANY_PORT;
use crate::support::{assert_fails, server, start};

const MARK: &str = "\u{feff}";

/// A root, an issuer beneath it, and a folder for the server's files.
struct Site {
    root: CertifiedIssuer<'static, KeyPair>,
    issuer: CertifiedIssuer<'static, KeyPair>,
    folder: TempDir,
}

struct Leaf {
    der: Vec<u8>,
    pem: String,
    chain: String,
    key: String,
}

impl Site {
    fn new() -> Self {
        let _ = ring::default_provider().install_default();
        let authority = |name| {
            let mut params = CertificateParams::default();
            params.distinguished_name.push(DnType::CommonName, name);
            params.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
            params
        };
        let key = || KeyPair::generate().unwrap();
        let root = CertifiedIssuer::self_signed(authority("root"), key()).unwrap();
        let issuer = CertifiedIssuer::signed_by(authority("issuer"), key(), &root).unwrap();
        Self { root, issuer, folder: tempfile::tempdir().unwrap() }
    }

    fn leaf_with(&self, change: impl FnOnce(&mut CertificateParams)) -> Leaf {
        let mut params = CertificateParams::new(["localhost".to_owned()]).unwrap();
        change(&mut params);
        let key = KeyPair::generate().unwrap();
        let leaf = params.signed_by(&key, &self.issuer).unwrap();
        let chain = leaf.pem() + &self.issuer.pem();
        Leaf { der: leaf.der().to_vec(), pem: leaf.pem(), chain, key: key.serialize_pem() }
    }

    fn leaf(&self) -> Leaf {
        self.leaf_with(|_| ())
    }

    fn path(&self, name: &str) -> PathBuf {
        self.folder.path().join(name)
    }

    /// Writes a file that looks as if it had been finished a while ago.
    fn write(&self, name: &str, contents: impl AsRef<[u8]>) {
        fs::write(self.path(name), contents).unwrap();
        let file = File::options().write(true).open(self.path(name)).unwrap();
        file.set_modified(SystemTime::now() - Duration::from_secs(5)).unwrap();
    }

    fn server(&self, chain: impl AsRef<[u8]>, key: impl AsRef<[u8]>) -> Server<axum::Router> {
        self.write("chain.pem", chain);
        self.write("key.pem", key);
        server(ANY_PORT).tls(self.path("chain.pem"), self.path("key.pem"))
    }

    /// The certificate that a client which trusts only the root gets, five seconds from now.
    async fn presented(&self, address: SocketAddr) -> Vec<u8> {
        tokio::time::pause();
        tokio::time::advance(Duration::from_secs(5)).await;
        tokio::time::resume();
        let mut roots = RootCertStore::empty();
        roots.add(self.root.der().clone()).unwrap();
        let config = ClientConfig::builder().with_root_certificates(roots).with_no_client_auth();
        let socket = TcpStream::connect(address).await.unwrap();
        let handshake =
            TlsConnector::from(Arc::new(config)).connect("localhost".try_into().unwrap(), socket);
        soon(handshake).await.unwrap().get_ref().1.peer_certificates().unwrap()[0].to_vec()
    }
}

#[tokio::test]
async fn files_load_as_tools_save_them() {
    let site = Site::new();
    let Leaf { der, chain, key, .. } = site.leaf();
    let forms: [fn(&str) -> Vec<u8>; 5] = [
        |text| text.into(),
        |text| format!("{MARK}{text}").into(),
        |text| text.replace('\n', "\r\n").into(),
        |text| text.trim_end().into(),
        |text| [b"Bag Attributes\n    friendlyName: caf\xe9\n", text.as_bytes()].concat(),
    ];
    let both = format!("{key}{chain}");
    let files = forms.map(|form| (form(&chain), form(&key)));
    for (chain, key) in files.into_iter().chain([(both.clone().into(), both.into())]) {
        assert_eq!(site.presented(start(site.server(chain, key)).await).await, der);
    }
}

#[tokio::test]
async fn a_chain_that_would_lack_a_certificate_is_refused() {
    let site = Site::new();
    let Leaf { pem, key, .. } = site.leaf();
    let issuer = site.issuer.pem();
    let line = issuer.lines().nth(2).unwrap();
    for chain in [
        format!("{pem}{MARK}{issuer}"),
        format!("{pem} {issuer}"),
        format!("{}{issuer}", pem.trim_end()),
        format!("{pem}{}", &issuer[..100]),
        format!("{pem}{}", &issuer[100..]),
        format!("{pem}{}", issuer.replace(line, "")),
        format!("{pem}{}", issuer.replace("CERTIFICATE", "TRUSTED CERTIFICATE")),
    ] {
        assert_fails(site.server(chain, &key), &["chain.pem"]).await;
    }
}

#[tokio::test]
async fn a_file_that_cannot_be_used_is_named_with_the_cause() {
    let site = Site::new();
    let Leaf { der, pem, chain, key } = site.leaf();
    let absent = server(ANY_PORT).tls(site.path("absent.pem"), site.path("key.pem"));
    assert_fails(absent, &["certificate", "absent.pem"]).await;
    assert_fails(site.server(&key, &chain), &["PEM certificate", "chain.pem"]).await;
    assert_fails(site.server(der, &key), &["chain.pem", "DER"]).await;
    assert_fails(site.server(vec![b'#'; 2 << 20], &key), &["chain.pem", "too large"]).await;
    assert_fails(site.server(&chain, site.leaf().key), &["chain.pem", "key.pem"]).await;
    assert_fails(site.server(site.issuer.pem() + &pem, &key), &["first certificate"]).await;

    let headers = "KEY-----\nProc-Type: 4,ENCRYPTED\nDEK-Info: AES-128-CBC,00\n\n";
    let encrypted =
        [key.replace("PRIVATE", "ENCRYPTED PRIVATE"), key.replacen("KEY-----\n", headers, 1)];
    for key in encrypted {
        assert_fails(site.server(&chain, key), &["key.pem", "encrypted"]).await;
    }

    let client_only = vec![ExtendedKeyUsagePurpose::ClientAuth];
    for (leaf, cause) in [
        (site.leaf_with(|it| it.not_after = date_time_ymd(2020, 2, 3)), "expired at 2020-02-03"),
        (site.leaf_with(|it| it.not_before = date_time_ymd(3000, 2, 3)), "until 3000-02-03"),
        (site.leaf_with(|it| it.extended_key_usages = client_only), "key usage"),
    ] {
        assert_fails(site.server(leaf.chain, leaf.key), &["chain.pem", cause]).await;
    }
}

#[tokio::test]
#[cfg(unix)]
async fn files_that_are_rewritten_renamed_or_swapped_through_a_link_are_served() {
    use std::os::unix::fs::symlink;

    let site = Site::new();
    let write = |folder: &str, leaf: &Leaf| {
        fs::create_dir_all(site.path(folder)).unwrap();
        site.write(&format!("{folder}/chain"), &leaf.chain);
        site.write(&format!("{folder}/key"), &leaf.key);
    };
    let rename = |from, to| fs::rename(site.path(from), site.path(to)).unwrap();
    write("old", &site.leaf());
    symlink("old", site.path("data")).unwrap();
    let address = start(server(ANY_PORT).tls(site.path("data/chain"), site.path("data/key"))).await;

    let rewritten = site.leaf();
    write("old", &rewritten);
    assert_eq!(site.presented(address).await, rewritten.der);

    let renamed = site.leaf();
    write("new", &renamed);
    rename("new/chain", "old/chain");
    rename("new/key", "old/key");
    assert_eq!(site.presented(address).await, renamed.der);

    let swapped = site.leaf();
    write("new", &swapped);
    symlink("new", site.path("next")).unwrap();
    rename("next", "data");
    assert_eq!(site.presented(address).await, swapped.der);
}

#[tokio::test]
async fn half_of_a_renewal_changes_nothing_and_is_logged_once() {
    let (log, site) = (Log::capture(), Site::new());
    let (old, new) = (site.leaf(), site.leaf());
    let address = start(site.server(&old.chain, &old.key)).await;

    site.write("chain.pem", &new.chain);
    for _ in 0..3 {
        assert_eq!(site.presented(address).await, old.der);
    }
    assert_eq!(log.lines("the key is not that of").len(), 1);
    fs::remove_file(site.path("key.pem")).unwrap();
    assert_eq!(site.presented(address).await, old.der);
    assert_eq!(log.lines("the old certificate is still served").len(), 2);

    site.write("key.pem", &new.key);
    assert_eq!(site.presented(address).await, new.der);
}

#[tokio::test]
async fn a_chain_that_is_still_being_written_is_not_served() {
    let site = Site::new();
    let (old, new) = (site.leaf(), site.leaf());
    let address = start(site.server(&old.chain, &old.key)).await;
    site.write("key.pem", &new.key);
    let chain = site.path("chain.pem");
    fs::write(&chain, &new.pem).unwrap();
    let file = File::options().write(true).open(chain).unwrap();
    let keep_writing = async {
        loop {
            file.set_modified(SystemTime::now()).unwrap();
            tokio::task::yield_now().await;
        }
    };
    tokio::select! {
        presented = site.presented(address) => assert_eq!(presented, old.der),
        () = keep_writing => {}
    }
}
