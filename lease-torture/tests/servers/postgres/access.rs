//! TLS, passwords and sockets.

use std::{
    fs::{self, Permissions},
    os::unix::fs::{MetadataExt, PermissionsExt, chown},
};

use anyhow::{Context, Result};
use lease_core::{Client, Error, ErrorKind, store::TlsFiles};
use lease_torture::servers::{
    Certificates,
    postgres::{PASSWORD, POSTGRES_18, Postgres},
    scratch_dir,
};
use leasehold::postgres::{PostgresConfig, PostgresStore, tokio_postgres::Config};

use crate::support::assert_error;

const ACCESS: &str = "local all all trust
host all admin all password
hostssl all secure all scram-sha-256
hostnossl all plain all scram-sha-256
hostssl all client all cert
";

async fn works(url: &str) -> Result<(), Error> {
    leasehold::connect(url).await?.lease("job")?.preflight().await
}

async fn turn_on_tls(postgres: &Postgres) -> Result<()> {
    let (data, owner) = (postgres.data(), fs::metadata(postgres.data())?.uid());
    Certificates::create(&data)?;
    chown(data.join("server.key"), Some(owner), None)?;
    fs::set_permissions(data.join("server.key"), Permissions::from_mode(0o600))?;
    fs::write(data.join("pg_hba.conf"), ACCESS)?;
    let settings = "ssl = on\nssl_cert_file = 'server.pem'\nssl_key_file = 'server.key'\nssl_ca_file = 'ca.pem'";
    fs::write(data.join("postgresql.auto.conf"), settings)?;
    postgres.restart().await
}

#[tokio::test(flavor = "multi_thread")]
async fn every_way_to_connect_works_or_says_why_not() -> Result<()> {
    let postgres = Postgres::start(POSTGRES_18, "").await?;
    leasehold::connect(&postgres.url()).await?.init().await?;
    let roles = ["secure", "plain", "client"]
        .map(|role| format!("CREATE ROLE {role} SUPERUSER LOGIN PASSWORD 'hunter2';"));
    postgres.sql(&format!("SET password_encryption = 'scram-sha-256'; {}", roles.concat())).await?;
    let required = format!("{}?sslmode=require", postgres.url());
    assert_error(works(&required).await, ErrorKind::Setup, &["does not support TLS"]);
    turn_on_tls(&postgres).await?;

    let (port, other) = (postgres.server.port(), scratch_dir()?);
    Certificates::create(other.path())?;
    let (data, other) = (postgres.data().display().to_string(), other.path().display());
    let (ca, wrong_ca) =
        (format!("sslrootcert={data}/ca.pem"), format!("sslrootcert={other}/ca.pem"));
    let url = |user, options: &str| {
        format!("postgres://{user}:hunter2@127.0.0.1:{port}/postgres?{options}")
    };
    let misnamed = "host=elsewhere.invalid&hostaddr=127.0.0.1";
    let socket = format!("host={}&sslmode=require", postgres.server.dir().display());
    for (user, options) in [
        ("plain", "sslmode=disable"),
        ("plain", "sslmode=allow"),
        ("secure", "sslmode=allow"),
        ("plain", "sslmode=prefer"),
        ("secure", ""),
        ("secure", "sslmode=require&channel_binding=require"),
        ("secure", "sslmode=require&sslnegotiation=direct"),
        ("secure", &format!("sslmode=verify-ca&{ca}&{misnamed}")),
        ("secure", &format!("sslmode=verify-full&{ca}")),
        ("client", &format!("sslcert={data}/client.pem&sslkey={data}/client.key")),
        ("secure", &socket),
    ] {
        works(&url(user, options)).await.with_context(|| format!("{user} with {options}"))?;
    }
    for (user, options, kind, cause) in [
        ("secure", "sslmode=disable", ErrorKind::Denied, "pg_hba.conf"),
        ("plain", "sslmode=require", ErrorKind::Denied, "pg_hba.conf"),
        ("client", "sslmode=require", ErrorKind::Denied, "client certificate"),
        ("admin", "", ErrorKind::Denied, "password authentication failed"),
        ("secure", "dbname=missing", ErrorKind::Setup, "\"missing\" does not exist"),
        ("secure", &format!("sslmode=require&{wrong_ca}"), ErrorKind::Setup, "sslrootcert"),
        ("secure", &format!("sslmode=verify-ca&{wrong_ca}"), ErrorKind::Setup, "sslrootcert"),
        (
            "secure",
            &format!("sslmode=verify-full&{ca}&{misnamed}"),
            ErrorKind::Setup,
            "subjectAltName",
        ),
    ] {
        let refused = works(&url(user, options)).await;
        assert!(!format!("{refused:#?}").contains("hunter2"), "{refused:?}");
        assert_error(refused, kind, &[cause]);
    }

    let (file, bare) = (postgres.server.dir().join("secret"), postgres.url().replace(PASSWORD, ""));
    fs::write(&file, format!("{PASSWORD}\r\n"))?;
    works(&format!("{bare}?password_file={}", file.display())).await?;
    fs::write(&file, format!("127.0.0.1:{port}:*:admin:{PASSWORD}\n"))?;
    works(&format!("{bare}?passfile={}", file.display())).await?;

    let lax: Config = url("plain", "").parse()?;
    let store = Client::new(PostgresStore::from_config(&lax, PostgresConfig::default())?);
    assert_error(store.lease("job")?.preflight().await, ErrorKind::Setup, &["certificate"]);

    let own: Config = url("secure", "sslmode=require").parse()?;
    let config = PostgresConfig::default().tls(TlsFiles::new(Some(format!("{data}/ca.pem")), None));
    Ok(Client::new(PostgresStore::from_config(&own, config)?).lease("job")?.preflight().await?)
}
