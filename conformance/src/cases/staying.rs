//! P7: a fault that ends in time costs neither the lease nor its token.

use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use futures_util::future::join_all;
use lease_core::Lease;
use tokio::time::{sleep, timeout};

use crate::{
    Skip,
    context::{Cx, eventually},
    wire::Direction,
};

pub(super) async fn a_holder_that_recovers_holds_as_long_as_it_likes(cx: Cx) -> Result<()> {
    let [a, b] = cx.nodes(["a", "b"]).await?;
    a.take().await?;
    a.wire.cut();
    eventually(cx.soon(), "A is told", || !a.losses().is_empty()).await?;
    a.wire.heal();
    let token = a.take().await?;
    let rival = async {
        let got = b.handle.wait_timeout(cx.ttl * 3).await?.guard();
        ensure!(got.is_none(), "B got a held lease; {}", a.state());
        Ok(())
    };
    tokio::try_join!(a.keeps(token, cx.ttl * 3), rival)?;
    Ok(a.lease.release().await?)
}

pub(super) async fn a_hung_connection_is_replaced(cx: Cx) -> Result<()> {
    let a = cx.node("a").await?;
    let token = a.take().await?;
    let stall = a.wire.stall(Direction::Request, 0);
    a.keeps(token, cx.ttl * 2).await?;
    ensure!(stall.is_hit(), "no connection hung");
    drop(stall);
    Ok(a.lease.release().await?)
}

pub(super) async fn a_lost_renewal_reply_costs_nothing(cx: Cx) -> Result<()> {
    let round = |cx: Cx, n| async move {
        let a = cx.node("a").await?;
        let token = a.take().await?;
        let stall = a.wire.stall(Direction::Reply, n);
        let hit = timeout(cx.ttl / 2, stall.hit()).await.is_ok();
        if hit {
            drop(stall);
            a.keeps(token, cx.ttl * 3 / 2).await?;
        } else {
            stall.resume();
        }
        a.lease.release().await?;
        Ok(hit)
    };
    cx.sweep(round).await
}

pub(super) async fn a_short_outage_costs_nothing(cx: Cx) -> Result<()> {
    let cx = Cx { ttl: cx.ttl * 2, ..cx };
    let outage = async |label, fault: fn(&crate::wire::Wire)| {
        let a = cx.renamed(label)?.node("a").await?;
        let guard = a.wait(cx.soon()).await?;
        fault(&a.wire);
        sleep(guard.time_left().saturating_sub(cx.ttl / 4)).await;
        let failed = format!("a renewal failed in the {label}");
        eventually(cx.soon(), &failed, || a.handle.stats().failures > 0).await?;
        a.wire.heal();
        sleep(cx.ttl / 2).await;
        ensure!(guard.check_alive(), "lost after the {label}: {:?}", a.handle.stats().last_error);
        Ok(guard.release().await?)
    };
    tokio::try_join!(outage("cut", |wire| wire.cut()), outage("silence", |wire| wire.silence()))
        .map(drop)
}

pub(super) async fn a_restart_within_the_ttl_costs_nothing(cx: Cx) -> Result<()> {
    let cx = cx.without_expiry();
    let [a, b] = cx.nodes(["a", "b"]).await?;
    let guard = a.wait(cx.soon()).await?;
    cx.target.restart().await?;
    let deadline = guard.deadline().context("the restart took longer than the TTL")?;
    ensure!(guard.renewed(deadline).await.is_some(), "{}", guard.lost().await);
    ensure!(b.holder().await?.and_then(|h| h.token) == Some(guard.token()), "the token changed");
    Ok(guard.release().await?)
}

/// The wire is slowed, so that the flood is a long queue in the client on any store.
pub(super) async fn renewals_go_ahead_of_a_flood_of_acquires(cx: Cx) -> Result<()> {
    if !cx.target.takes_load() {
        return Skip::because("it would put load on a store that may be live");
    }
    // The delay below grows with the target's TTL, so the request timeout must too.
    let timeout = (cx.ttl * 2 / 3).max(Duration::from_secs(2));
    let cx = Cx { ttl: cx.ttl * 2, options: cx.options.request_timeout(timeout), ..cx };
    let a = cx.node("a").await?;
    let token = a.take().await?;
    // With batches the queue takes far fewer round trips, so each must take longer.
    a.wire.delay(Direction::Reply, cx.ttl / if a.store.batch_size() > 1 { 10 } else { 40 });
    let began = Instant::now();
    let flood = (0..(a.store.batch_size() * 24).max(2000)).map(|_| async {
        let rival = a.handle.client().lease_with(&cx.name, &cx.options("rival"))?;
        while began.elapsed() < cx.ttl {
            let got = matches!(rival.acquire().await, Ok(true));
            ensure!(!got, "a rival got a held lease; {}", a.state());
        }
        Ok(rival.stats().failures)
    });
    let failures: Result<u64> = join_all(flood).await.into_iter().sum();
    ensure!(failures? > 0, "the client was not saturated");
    a.wire.heal();
    a.keeps(token, cx.ttl / 10).await?;
    Ok(a.lease.release().await?)
}
