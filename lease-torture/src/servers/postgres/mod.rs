//! PostgreSQL servers, their standbys, and PgBouncer.

mod bouncer;
mod clock;
mod faults;
mod target;
mod unprivileged;

use std::{fs, path::PathBuf};

use anyhow::{Context, Result, ensure};
use leasehold::postgres::tokio_postgres::{self, Client, NoTls, SimpleQueryMessage};
use tokio::process::Command;

pub use self::{bouncer::Bouncer, target::Database};
pub(crate) use self::{
    clock::WithSteppedClock,
    faults::{FAULTS, start_for_torture},
};
use super::{Program, Server};

/// The newest version.
pub const POSTGRES_18: Program =
    Program { binary: "postgres", official_image: "postgres:18.6", official_command: "postgres" };

/// The oldest version.
pub const POSTGRES_15: Program = Program {
    binary: "postgres-15",
    official_image: "postgres:15.9",
    official_command: "postgres",
};

/// The password of the superuser, `admin`.
pub const PASSWORD: &str = "test-password";

/// SCRAM takes a debug build a tenth of a second, which the suite's short TTLs cannot spare.
const ACCESS: &str = "local all all trust
host all all all password
host replication all all trust
";

/// The socket is in the server's own directory, and its shared memory ends with it.
const SETTINGS: &str = "
max_connections = 450
password_encryption = md5
unix_socket_directories = '..'
shared_memory_type = mmap
dynamic_shared_memory_type = mmap
wal_keep_size = 256MB
wal_retrieve_retry_interval = 200ms
";

/// A PostgreSQL with its data in `data`, under its server's directory.
#[derive(Debug)]
pub struct Postgres {
    /// Its process or container.
    pub server: Server,
    programs: PathBuf,
}

impl Postgres {
    /// A server with no data, which has not been started. Its address outlasts a kill.
    pub async fn prepare(program: Program) -> Result<Self> {
        let binary = which::which(program.binary).context("scripts/test installs PostgreSQL")?;
        let programs = binary.canonicalize()?.parent().context("no directory")?.to_owned();
        let mut server = unprivileged::prepare(program, programs.parent()).await?;
        server.reserve_ip().await?;
        Ok(Self { server, programs })
    }

    /// A new primary, with more lines for `postgresql.conf`.
    pub async fn start(program: Program, settings: &str) -> Result<Self> {
        Self::prepare(program).await?.create(settings).await
    }

    /// Creates the data and starts the server.
    pub async fn create(mut self, settings: &str) -> Result<Self> {
        let password = self.server.dir().join("password");
        fs::write(&password, PASSWORD)?;
        let mut initdb = unprivileged::command(&self.programs.join("initdb"));
        initdb.args([
            "--no-sync",
            "--no-locale",
            "--encoding=UTF8",
            "--username=admin",
            "--auth=md5",
        ]);
        run(initdb.arg("--pwfile").arg(password).arg(self.data())).await?;
        fs::write(self.data().join("pg_hba.conf"), ACCESS)?;
        fs::write(self.data().join("postgresql.conf"), format!("{SETTINGS}{settings}\n"))?;
        self.launch().await?;
        Ok(self)
    }

    /// A new asynchronous standby of this server.
    pub async fn start_standby(&self, program: Program) -> Result<Self> {
        let mut standby = Self::prepare(program).await?;
        standby.copy_from(self).await?;
        standby.launch().await?;
        standby.until_it_follows().await?;
        Ok(standby)
    }

    /// Replaces this server with a new standby of `primary`.
    pub async fn rebuild_from(&self, primary: &Self) -> Result<()> {
        self.server.kill().await?;
        fs::remove_dir_all(self.data())?;
        self.copy_from(primary).await?;
        unprivileged::give(&self.server, &self.data()).await?;
        self.server.start().await?;
        self.until_it_follows().await
    }

    async fn copy_from(&self, primary: &Self) -> Result<()> {
        let mut backup = Command::new(self.programs.join("pg_basebackup"));
        let port = primary.server.port();
        backup.arg(format!("--dbname=host=127.0.0.1 port={port} user=admin sslmode=disable"));
        run(backup.args(["--no-sync", "--checkpoint=fast", "--pgdata"]).arg(self.data())).await?;
        let (host, name) = (primary.server.ip().await?, self.server.port());
        let source =
            format!("host={host} port={port} user=admin application_name=s{name} passfile=none");
        fs::write(
            self.data().join("postgresql.auto.conf"),
            format!("primary_conninfo = '{source}'\n"),
        )?;
        Ok(fs::write(self.data().join("standby.signal"), "")?)
    }

    async fn launch(&mut self) -> Result<()> {
        unprivileged::give(&self.server, &self.data()).await?;
        let (host, port) = (self.server.listen_host(), self.server.port().to_string());
        let args = ["-D", "data", "-h", host, "-p", &port];
        unprivileged::run(&mut self.server, &self.programs.join("postgres"), &args).await?;
        self.ready().await
    }

    /// Its data directory.
    pub fn data(&self) -> PathBuf {
        self.server.dir().join("data")
    }

    /// The superuser's URL for the database `postgres` at `address`, with no options.
    pub fn url_at(address: &str) -> String {
        format!("postgres://admin:{PASSWORD}@{address}/postgres")
    }

    /// Its own [`url_at`](Self::url_at).
    pub fn url(&self) -> String {
        Self::url_at(&self.server.address())
    }

    /// Runs statements as the superuser, and returns the first column of the rows, one on each line.
    pub async fn sql(&self, sql: &str) -> Result<String> {
        let messages = connect(&self.url()).await?.simple_query(sql).await?;
        let rows = messages.iter().filter_map(|message| match message {
            SimpleQueryMessage::Row(row) => Some(row.get(0).unwrap_or_default()),
            _ => None,
        });
        Ok(rows.collect::<Vec<_>>().join("\n"))
    }

    /// Waits until a query gives true.
    pub async fn until(&self, query: &str) -> Result<()> {
        let holds = || async {
            ensure!(self.sql(query).await? == "t", "not true: {query}");
            Ok(())
        };
        self.server.wait_until(holds).await
    }

    /// Waits until it answers.
    pub async fn ready(&self) -> Result<()> {
        self.until("SELECT true").await
    }

    /// Waits until this standby is receiving its primary's log.
    pub async fn until_it_follows(&self) -> Result<()> {
        self.until("SELECT status = 'streaming' FROM pg_stat_wal_receiver").await
    }

    /// Makes this standby a primary, and leaves the old one as it is.
    pub async fn promote(&self) -> Result<()> {
        self.until("SELECT CASE WHEN pg_is_in_recovery() THEN pg_promote() ELSE true END").await
    }

    /// Kills the server and starts it again.
    pub async fn restart(&self) -> Result<()> {
        self.server.kill().await?;
        self.server.start().await?;
        self.ready().await
    }
}

/// A plain client, without TLS.
pub async fn connect(url: &str) -> Result<Client> {
    let (client, connection) = tokio_postgres::connect(url, NoTls).await?;
    tokio::spawn(connection);
    Ok(client)
}

async fn run(command: &mut Command) -> Result<()> {
    let output = command.output().await.with_context(|| format!("cannot run {command:?}"))?;
    ensure!(output.status.success(), "{command:?}: {}", String::from_utf8_lossy(&output.stderr));
    Ok(())
}
