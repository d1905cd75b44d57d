//! A Redis that forgets its holder gives the name to nobody else while that holder is alive.

use std::time::Duration;

use anyhow::{Result, ensure};
use lease_conformance::wire::{Direction, Proxy, Wire};
use lease_core::{Attempt, ErrorKind, Guard, Handle, Lease};
use lease_torture::servers::{
    Backend,
    redis::{REDIS, Redis},
};
use leasehold::{Lock, redis::redis::InfoDict};

use super::{LONG, acquire, lease, renews};
use crate::support::{assert_error, eventually};

/// How long a server that may have forgotten grants nothing, unless the URL has `max_ttl`.
const HORIZON: Duration = Duration::from_secs(15);
const TTL: Duration = Duration::from_secs(6);

/// Takes "x" and is then cut off, so that it cannot learn that its record has gone.
async fn cut_off_holder(redis: &Redis, url: &str, ttl: Duration) -> Result<Guard> {
    let wire = Wire::default();
    let proxy = Proxy::start(redis.server.address(), wire.clone()).await?;
    let url = url.replace(&redis.server.address(), &proxy.address().to_string());
    let guard = acquire(&lease(&url, "x", ttl).await?).await?;
    wire.cut();
    Ok(guard)
}

async fn is_forgotten(redis: &Redis) -> Result<()> {
    ensure!(!redis.command::<bool>(&["EXISTS", "lease:x"]).await?, "the record is still there");
    Ok(())
}

fn follows(next: &Guard, held: &Guard) -> Result<()> {
    ensure!(!held.check_alive(), "two holders: the first has {:?} left", held.time_left());
    ensure!(next.token() > held.token(), "the token did not rise");
    Ok(())
}

/// Checks that `b` is told to come back later, and is granted only once `held` is dead.
async fn is_held_off(b: &Handle, held: &Guard) -> Result<()> {
    let first = b.try_acquire().await;
    if let Ok(Attempt::Acquired(next)) = &first {
        follows(next, held)?;
    }
    assert_error(first, ErrorKind::NotYet, &[]);
    follows(&acquire(b).await?, held)
}

#[tokio::test(flavor = "multi_thread")]
async fn after_a_restart_a_short_ttl_waits_out_a_longer_one_with_no_option_set() -> Result<()> {
    let redis = Redis::start_with(REDIS, &[]).await?;
    let a = cut_off_holder(&redis, &redis.plain_url(), HORIZON).await?;
    redis.restart().await?;
    is_forgotten(&redis).await?;

    let b = lease(&redis.plain_url(), "x", Duration::from_secs(1)).await?;
    follows(&acquire(&b).await?, &a)
}

#[tokio::test(flavor = "multi_thread")]
async fn a_long_ttl_waits_only_the_horizon_and_holds_only_that_far_ahead() -> Result<()> {
    let redis = Redis::start_with(REDIS, &[]).await?;
    let a = lease(&redis.plain_url(), "x", LONG).await?;
    let refusal = a.acquire().await.unwrap_err();
    assert_eq!(refusal.kind(), ErrorKind::NotYet, "{refusal}");
    // The server counts its uptime in whole seconds.
    let longest = HORIZON + Duration::from_secs(2);
    ensure!(refusal.retry_after().is_some_and(|wait| wait <= longest), "too long: {refusal}");

    let guard = acquire(&a).await?;
    assert!(guard.time_left() <= HORIZON, "{:?}", guard.time_left());
    renews(&guard).await?;
    assert!(guard.time_left() <= HORIZON, "{:?}", guard.time_left());
    Ok(())
}

async fn a_new_client_notices(flush: &str) -> Result<()> {
    let redis = Redis::start_with(REDIS, &[]).await?;
    let url = format!("{}?max_ttl={}s", redis.plain_url(), TTL.as_secs());
    // The wait after the server's start must be over, or it would pass for the wait after a flush.
    eventually("the server is old enough", async || {
        let info: InfoDict = redis.command(&["INFO", "server"]).await?;
        Ok(info.get("uptime_in_seconds") >= Some(TTL.as_secs() + 2))
    })
    .await?;
    let a = cut_off_holder(&redis, &url, TTL).await?;
    // An unused prefix looks as empty as a flushed one, but it has had no holder to forget.
    assert!(lease(&format!("{url}&prefix=new:"), "x", TTL).await?.acquire().await?);

    redis.command::<()>(&[flush]).await?;
    is_forgotten(&redis).await?;
    is_held_off(&lease(&url, "x", TTL / 2).await?, &a).await
}

#[tokio::test(flavor = "multi_thread")]
async fn after_flushall_nothing_is_granted_until_the_holder_is_dead() -> Result<()> {
    a_new_client_notices("FLUSHALL").await
}

#[tokio::test(flavor = "multi_thread")]
async fn after_flushdb_nothing_is_granted_until_the_holder_is_dead() -> Result<()> {
    a_new_client_notices("FLUSHDB").await
}

#[tokio::test(flavor = "multi_thread")]
async fn a_flush_of_a_durable_server_is_waited_out_for_a_long_ttl() -> Result<()> {
    let redis = Redis::start().await?;
    let _a = cut_off_holder(&redis, &redis.url(), LONG).await?;
    redis.command::<()>(&["FLUSHALL"]).await?;
    let refusal = lease(&redis.url(), "x", LONG).await?.acquire().await.unwrap_err();
    ensure!(refusal.retry_after() > Some(LONG - HORIZON), "too short: {refusal}");
    Ok(())
}

#[tokio::test(flavor = "multi_thread")]
async fn the_marker_of_a_longer_prefix_does_not_spoil_a_list() -> Result<()> {
    let redis = Redis::start().await?;
    let _held =
        acquire(&lease(&format!("{}&prefix=lease:team:", redis.url()), "x", TTL).await?).await?;
    leasehold::connect(&redis.url()).await?.list("").await?;
    Ok(())
}

#[tokio::test(flavor = "multi_thread")]
async fn a_waiter_waits_out_a_holder_whose_record_is_deleted() -> Result<()> {
    let redis = Redis::start().await?;
    let a = cut_off_holder(&redis, &redis.url(), TTL * 3 / 2).await?;
    let b = lease(&redis.url(), "x", TTL / 2).await?;
    let delete = async {
        eventually("B has been refused", async || Ok(b.stats().last_contact.is_some())).await?;
        ensure!(redis.command::<bool>(&["DEL", "lease:x"]).await?, "there was no record");
        Ok(())
    };
    let (next, ()) = tokio::try_join!(acquire(&b), delete)?;
    follows(&next, &a)
}

#[tokio::test(flavor = "multi_thread")]
async fn a_handle_that_was_refused_waits_out_a_holder_whose_record_is_deleted() -> Result<()> {
    let redis = Redis::start().await?;
    let a = cut_off_holder(&redis, &redis.url(), TTL * 3 / 2).await?;
    let b = lease(&redis.url(), "x", TTL / 2).await?;
    assert!(b.try_acquire().await?.guard().is_none());
    assert!(redis.command::<bool>(&["DEL", "lease:x"]).await?);

    eventually("B is granted", async || match b.try_acquire().await {
        Ok(Attempt::Acquired(next)) => follows(&next, &a).map(|()| true),
        Err(error) if !error.is_transient() => Err(error.into()),
        _ => Ok(false),
    })
    .await
}

async fn durable_is_refused(args: &[&str], setting: &str) -> Result<()> {
    let redis = Redis::start_with(REDIS, args).await?;
    let url = format!("{}?durable=true", redis.plain_url());
    assert_error(lease(&url, "x", TTL).await?.acquire().await, ErrorKind::Setup, &[setting]);
    assert_error(lease(&url, "x", TTL).await?.preflight().await, ErrorKind::Setup, &[setting]);
    Ok(())
}

#[tokio::test(flavor = "multi_thread")]
async fn durable_is_refused_without_an_append_only_file() -> Result<()> {
    durable_is_refused(&["--appendfsync", "always"], "appendonly").await
}

#[tokio::test(flavor = "multi_thread")]
async fn durable_is_refused_unless_every_write_is_synced() -> Result<()> {
    for policy in ["everysec", "no"] {
        durable_is_refused(&["--appendonly", "yes", "--appendfsync", policy], "appendfsync")
            .await?;
    }
    Ok(())
}

#[tokio::test(flavor = "multi_thread")]
async fn a_flush_between_a_writers_grant_and_its_look_at_the_slots_hides_no_reader() -> Result<()> {
    a_writer_waits_for_a_forgotten_reader(&["FLUSHALL"]).await
}

/// A promoted replica holds off, and can have the writer's grant without the reader's renewals.
#[tokio::test(flavor = "multi_thread")]
async fn a_loss_that_spares_the_writers_grant_hides_no_reader() -> Result<()> {
    let slots =
        "for _, key in ipairs(redis.call('KEYS', 'lease:x?*')) do redis.call('DEL', key) end";
    let script = format!("{slots} redis.call('DEL', 'lease:')");
    a_writer_waits_for_a_forgotten_reader(&["EVAL", &script, "0"]).await
}

async fn a_writer_waits_for_a_forgotten_reader(forget: &[&str]) -> Result<()> {
    let redis = Redis::start_with(REDIS, &[]).await?;
    let connect = async |wire: &Wire| {
        let proxy = Proxy::start(redis.server.address(), wire.clone()).await?;
        let url = redis.plain_url().replace(&redis.server.address(), &proxy.address().to_string());
        anyhow::Ok((leasehold::connect(&format!("{url}?max_ttl=6s")).await?, proxy))
    };
    let (readers_wire, writers_wire) = (Wire::default(), Wire::default());
    let (readers, writers) = (connect(&readers_wire).await?, connect(&writers_wire).await?);
    let (reader, writer) = (Lock::shared(&readers.0, "x")?, Lock::exclusive(&writers.0, "x")?);
    writer.run(|_| async {}).await?;
    let reading = reader.wait().await?;
    readers.0.flush().await;
    readers_wire.cut();

    let after_the_claim = writers_wire.stall(Direction::Request, 1);
    let flush = async {
        after_the_claim.hit().await;
        redis.command::<()>(forget).await?;
        after_the_claim.resume();
        anyhow::Ok(())
    };
    let (writing, flushed) = tokio::join!(writer.wait(), flush);
    flushed?;
    ensure!(
        writing?.check_alive() && !reading.check_alive(),
        "a reader is alive beside the writer"
    );
    Ok(())
}
