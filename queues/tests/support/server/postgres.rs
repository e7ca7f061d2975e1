//! What only Postgres has: a standby, `psql`, and TLS.

use std::os::unix::fs::{MetadataExt, PermissionsExt, chown};
use std::process::Command;

use super::{Kind, PASSWORD, Server, postgres_program, succeed, unprivileged};

impl Server {
    /// A copy of this server. If it `follows`, it streams what happens from now on.
    pub fn standby(&self, follows: bool) -> Self {
        let mut standby = Self::new(Kind::Postgres);
        let (port, path) = (standby.port.to_string(), standby.folder.path().to_owned());
        let mut copy = unprivileged(postgres_program("pg_basebackup"), &path);
        copy.args(["-d", &Kind::Postgres.url(self.port, PASSWORD), "-D", "data", "-Nc", "fast"]);
        succeed(copy.args(follows.then_some("--write-recovery-conf")));
        std::fs::write(path.join("data/standby.signal"), "").unwrap();
        let mut postgres = unprivileged(postgres_program("postgres"), &path);
        standby.run(postgres.args(["-D", "data", "-F", "-h", "127.0.0.1", "-p", &port, "-k", ""]));
        standby.when("ready to accept read-only connections")
    }

    pub fn promote(&self) {
        assert_eq!(self.psql("SELECT pg_promote()", &[]), "t");
    }

    /// Changes a setting of the running server. Sessions that begin after this have it.
    pub fn set(&self, name: &str, value: &str) {
        let alter = format!("ALTER SYSTEM SET {name} = :'value'; SELECT pg_reload_conf()");
        self.psql(&alter, &[("value", value)]);
        while self.psql(&format!("SHOW {name}"), &[]) != value {}
    }

    /// Runs a script with these variables, and returns what it printed.
    pub fn psql(&self, script: &str, variables: &[(&str, &str)]) -> String {
        let file = tempfile::NamedTempFile::new().unwrap();
        std::fs::write(&file, script).unwrap();
        let mut psql = Command::new(postgres_program("psql"));
        psql.args(["-XAtq", "-vON_ERROR_STOP=1", "-d", &Kind::Postgres.url(self.port, PASSWORD)]);
        psql.args(variables.iter().map(|(name, value)| format!("-v{name}={value}")));
        let output =
            psql.env("PGCLIENTENCODING", "UTF8").arg("-f").arg(file.path()).output().unwrap();
        assert!(output.status.success(), "{output:?}");
        String::from_utf8(output.stdout).unwrap().trim().to_owned()
    }

    /// From now on the user `app` needs TLS and SCRAM, as on a hosted database.
    pub fn require_tls(&self, certificate: &str, key: &str) {
        let data = self.folder.path().join("data");
        let rules =
            "host all test 127.0.0.1/32 password\nhostssl all app 127.0.0.1/32 scram-sha-256";
        for (name, text) in
            [("server.crt", certificate), ("server.key", key), ("pg_hba.conf", rules)]
        {
            let path = data.join(name);
            std::fs::write(&path, text).unwrap();
            std::fs::set_permissions(&path, PermissionsExt::from_mode(0o600)).unwrap();
            chown(&path, Some(data.metadata().unwrap().uid()), None).unwrap();
        }
        self.set("ssl", "on");
    }
}
