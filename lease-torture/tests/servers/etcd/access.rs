use std::{fs, path::Path};

use anyhow::{Result, ensure};
use lease_core::{ErrorKind, Lease};
use lease_torture::servers::{
    Backend, Certificates, Server,
    etcd::{ETCD, Etcd, PASSWORD},
    scratch_dir,
};
use leasehold::etcd::etcd_client::Permission;
use tokio::process::Command;

use super::{LONG, MEDIUM, SHORT, acquire, eventually, lease, queue_reaches, renews, waiter};
use crate::support::{assert_error, block_from};

/// Runs `script` in a shell whose `etcdctl` talks to this server.
async fn paste(etcd: &Etcd, script: &str) -> Result<()> {
    let etcdctl = etcd.etcdctl()?;
    let settings = etcdctl.as_std().get_envs().filter_map(|(key, value)| Some((key, value?)));
    let output = Command::new("sh").args(["-ec", script]).envs(settings).output().await?;
    ensure!(output.status.success(), "{script}: {}", String::from_utf8_lossy(&output.stderr));
    Ok(())
}

#[tokio::test(flavor = "multi_thread")]
async fn the_role_in_the_manual_is_enough_and_each_gap_is_named() -> Result<()> {
    let etcd = Etcd::start().await?.with_users().await?;
    let (mut admin, address) = (etcd.client().await?, etcd.server.address());
    let url = |options| format!("etcd://leasehold:PASSWORD@{address}{options}");
    let manual = block_from(include_str!("../../../../docs/etcd.md"), "etcdctl role");
    assert_eq!(leasehold::open(&url("")).await?.requirements().unwrap(), manual);

    for options in ["?prefix=", "?prefix=-it's $(x)/", ""] {
        admin.user_delete("leasehold").await?;
        admin.role_delete("leasehold").await?;
        let url = url(options);
        paste(&etcd, &leasehold::open(&url).await?.requirements().unwrap()).await?;

        let (a, b) = (lease(&url, "x", SHORT * 2).await?, lease(&url, "x", LONG).await?);
        a.preflight().await?;
        let guard = acquire(&a).await?;
        guard.set_note("note").await?;
        b.advance(guard.token()).await?;
        assert_eq!(a.client().list("x").await?.len(), 1);
        let next = waiter(b);
        eventually("it watches", async || Ok(etcd.sessions().await?[1] == 1)).await?;
        renews(&guard, SHORT * 2).await?;
        guard.release().await?;
        let next = next.await??;
        assert!(a.revoke(next.token()).await?);
        next.release().await?;
    }

    let elsewhere = lease(&url("?prefix=other/"), "x", LONG).await?;
    assert_error(elsewhere.preflight().await, ErrorKind::Denied, &["permission denied"]);
    admin.role_grant_permission("leasehold", Permission::read("lease/").with_prefix()).await?;
    let reader = lease(&url(""), "x", LONG).await?;
    reader.status().await?;
    assert_error(reader.preflight().await, ErrorKind::Denied, &["readwrite"]);
    assert_error(reader.acquire().await, ErrorKind::Denied, &["readwrite"]);
    assert_eq!(etcd.sessions().await?[0], 0, "a denied claim left its etcd lease");

    let nobody = lease(&format!("etcd://{address}"), "x", LONG).await?;
    assert_error(nobody.acquire().await, ErrorKind::Denied, &["user"]);
    Ok(())
}

/// A JWT expires however much it is used, unlike etcd's simple tokens.
#[tokio::test(flavor = "multi_thread")]
async fn an_expired_token_is_replaced_and_a_wrong_password_fails_at_once() -> Result<()> {
    let server = Server::prepare(ETCD).await?;
    fs::write(server.dir().join("secret"), "a secret for tests")?;
    let jwt = "--auth-token=jwt,sign-method=HS256,priv-key=secret,ttl=3s";
    let etcd = Etcd::launch(server, "http", &[jwt]).await?;
    etcd.ready().await?;
    let early = lease(&format!("etcd://me:x@{}", etcd.server.address()), "x", LONG).await?;
    assert_error(early.acquire().await, ErrorKind::Setup, &["not enabled"]);
    let etcd = etcd.with_users().await?;

    let a = lease(&etcd.url(), "x", SHORT * 2).await?;
    let guard = acquire(&a).await?;
    let next = waiter(lease(&etcd.url(), "x", LONG).await?);
    queue_reaches(&etcd.client().await?, "lease/x/", 2).await?;
    let logins = async || etcd.calls("Auth", "Authenticate").await;
    let before = logins().await?;
    eventually("A logs in twice more", async || Ok(logins().await? >= before + 2)).await?;
    renews(&guard, SHORT * 2).await?;
    guard.release().await?;
    next.await??.release().await?;

    let wrong = lease(&etcd.url().replace(PASSWORD, "hunter2"), "x", LONG).await?;
    let error = wrong.wait().await.unwrap_err();
    assert!(!format!("{error:#?} {wrong:?}").contains("hunter2"));
    assert_error(Err::<(), _>(error), ErrorKind::Denied, &["password"]);
    assert_eq!(wrong.stats().failures, 1);
    Ok(())
}

#[tokio::test(flavor = "multi_thread")]
async fn the_password_can_be_rotated_under_a_holder_and_a_waiter() -> Result<()> {
    let etcd = Etcd::start().await?.with_users().await?;
    let (mut admin, file) = (etcd.client().await?, etcd.server.dir().join("password"));
    fs::write(&file, format!("{PASSWORD}\r\n"))?;
    let url =
        format!("etcd://leasehold@{}?password_file={}", etcd.server.address(), file.display());
    let a = lease(&url, "x", SHORT * 2).await?;
    let guard = acquire(&a).await?;
    let next = waiter(lease(&url, "x", LONG).await?);
    eventually("it watches", async || Ok(etcd.sessions().await?[1] == 1)).await?;

    fs::write(&file, "new")?;
    admin.user_change_password("leasehold", "new").await?;
    renews(&guard, SHORT * 2).await?;
    assert!(a.stats().failures > 0, "the old password went on working");
    guard.release().await?;
    Ok(next.await??.release().await?)
}

fn tls_url(address: &str, ca: &Path, identity: &Path) -> String {
    let (ca, identity) = (ca.display(), identity.display());
    format!("etcds://{address}?ca={ca}/ca.pem&cert={identity}/client.pem&key={identity}/client.key")
}

#[tokio::test(flavor = "multi_thread")]
async fn tls_verifies_both_ends_before_and_after_a_rotation() -> Result<()> {
    let (server, stranger) = (Server::prepare(ETCD).await?, scratch_dir()?);
    let (dir, other, address) = (&server.dir().to_owned(), stranger.path(), server.address());
    Certificates::create(dir)?;
    let untrusted = Certificates::create(other)?;
    let args = [
        "--cert-file=server.pem",
        "--key-file=server.key",
        "--trusted-ca-file=ca.pem",
        "--client-cert-auth",
    ];
    let etcd = Etcd::launch(server, "https", &args).await?;
    let a = lease(&tls_url(&address, dir, dir), "x", MEDIUM * 2).await?;
    etcd.server.wait_until(|| async { Ok(a.preflight().await?) }).await?;

    for wrong in [tls_url(&address, other, dir), format!("etcds://{address}")] {
        let preflight = lease(&wrong, "x", LONG).await?.preflight().await;
        assert_error(preflight, ErrorKind::Setup, &["cert", &address]);
    }
    let anonymous = format!("etcds://{address}?ca={}/ca.pem", dir.display());
    for refused in [tls_url(&address, dir, other), anonymous, format!("etcd://{address}")] {
        let error = lease(&refused, "x", LONG).await?.preflight().await.unwrap_err();
        assert!(error.to_string().contains("cert"), "{refused}: {error}");
    }

    // etcd reads its authorities only when it starts.
    let guard = acquire(&a).await?;
    etcd.server.kill().await?;
    Certificates::create(dir)?;
    etcd.server.start().await?;
    renews(&guard, MEDIUM * 2).await?;

    // A restart also ends the TLS sessions, which would resume with no certificate shown.
    etcd.server.kill().await?;
    untrusted.issue(dir, "server", &[])?;
    etcd.server.start().await?;
    let is_down = async || a.status().await.is_err_and(|e| e.kind() == ErrorKind::Unavailable);
    eventually("the server is up", async || Ok(!is_down().await)).await?;
    // It may be a rotation that has yet to reach this client's files.
    assert!(a.status().await.is_err_and(|error| error.is_transient()));
    assert_error(a.status().await, ErrorKind::Setup, &["certificate"]);
    Ok(())
}

#[tokio::test(flavor = "multi_thread")]
async fn a_self_signed_certificate_is_explained_and_a_server_name_can_differ() -> Result<()> {
    for is_self_signed in [true, false] {
        let server = Server::prepare(ETCD).await?;
        let (dir, address) = (server.dir().to_owned(), server.address());
        Certificates::create(&dir)?.issue_only_for(&dir, "server", &["etcd.example".into()])?;
        if is_self_signed {
            Certificates::self_signed(&dir, "server")?;
        }
        let etcd =
            Etcd::launch(server, "https", &["--cert-file=server.pem", "--key-file=server.key"])
                .await?;
        let ca = dir.join(if is_self_signed { "server.pem" } else { "ca.pem" });
        let url = format!("etcds://{address}?ca={}&server_name=etcd.example", ca.display());
        let a = lease(&url, "x", LONG).await?;
        let answered = || async {
            match a.preflight().await {
                Err(error) if error.is_transient() => Err(error.into()),
                answer => Ok(answer),
            }
        };
        match etcd.server.wait_until(answered).await? {
            refused if is_self_signed => assert_error(refused, ErrorKind::Setup, &["CA:FALSE"]),
            accepted => accepted?,
        }
    }
    Ok(())
}
