//! Changes to a name's record, as a watch and the holder see them.

use anyhow::{Context, Result};
use futures_util::TryStreamExt;
use lease_conformance::wire::{Direction, Proxy, Wire};
use lease_core::{
    FencingToken, Name, Status,
    store::{Claimed, Feed, Operation, Scope, Terms},
};
use lease_torture::servers::{Backend, zookeeper::ZooKeeper};
use tokio::time::timeout;

use super::{LONG, PATIENCE, acquire, claim, lease, queue_reaches, waiter};

async fn reaches(feed: &mut Feed, is_it: impl Fn(&Status) -> bool) -> Result<()> {
    while !is_it(&timeout(PATIENCE, feed.changes.try_next()).await??.context("the feed ended")?) {}
    Ok(())
}

#[tokio::test(flavor = "multi_thread")]
async fn a_watch_follows_a_queue_across_connections() -> Result<()> {
    let (zookeeper, wire) = (ZooKeeper::start().await?, Wire::default());
    let proxy = Proxy::start(zookeeper.server.address(), wire.clone()).await?;
    let watcher = leasehold::open(&zookeeper.url_via(&proxy.address().to_string())).await?;
    let mut feed = watcher.watch(&Scope::Name(Name::new("job")?)).await?.context("no feed")?;
    let holds = |token| move |it: &Status| it.holder.as_ref().and_then(|it| it.token) == token;

    let lease = lease(&zookeeper.url(), "job", LONG).await?;
    let guard = acquire(&lease).await?;
    reaches(&mut feed, holds(Some(guard.token()))).await?;

    // The note's notification is lost, and its connection breaks.
    let stall = wire.stall(Direction::Reply, 0);
    guard.set_note("after a reset").await?;
    stall.hit().await;
    drop(stall);
    reaches(&mut feed, |status| status.note.text == "after a reset").await?;

    // The waiter and the advance each change the record that the holder remembers.
    let next = waiter(&zookeeper.url(), "job", LONG / 120).await?;
    let past = FencingToken::new(guard.token().get() + 3_600_000_000)?;
    lease.advance(past).await?;
    guard.set_note("after an advance").await?;
    lease.revoke(guard.token()).await?;
    reaches(&mut feed, |status| status.holder.as_ref().is_some_and(|it| it.revoked)).await?;

    guard.release().await?;
    let next = next.await??;
    assert!(next.token() > past, "the note undid the advance");
    assert_eq!(next.note().text, "after an advance");
    reaches(&mut feed, holds(Some(next.token()))).await?;
    next.release().await?;
    reaches(&mut feed, holds(None)).await
}

/// The new record comes to have the version that the holder remembers of the deleted one.
#[tokio::test(flavor = "multi_thread")]
async fn a_note_keeps_an_advance_that_followed_a_deletion_of_the_record() -> Result<()> {
    let zookeeper = ZooKeeper::start().await?;
    let (lease, admin) = (lease(&zookeeper.url(), "job", LONG).await?, zookeeper.client().await?);
    let guard = acquire(&lease).await?;
    for node in ["/leasehold/%leasehold/job/ended", "/leasehold/%leasehold/job"] {
        admin.delete(node, None).await?;
    }
    let past = FencingToken::new(5_000_000_000_000_000)?;
    lease.advance(past).await?;
    guard.set_note("text").await?;
    guard.release().await?;
    let next = acquire(&lease).await?;
    assert!(next.token() > past, "the note undid the advance");
    Ok(next.release().await?)
}

#[tokio::test(flavor = "multi_thread")]
async fn withdrawals_for_one_name_share_a_write() -> Result<()> {
    let (zookeeper, wire) = (ZooKeeper::start().await?, Wire::default());
    let proxy = Proxy::start(zookeeper.server.address(), wire.clone()).await?;
    let store = leasehold::open(&zookeeper.url_via(&proxy.address().to_string())).await?;
    let guard = acquire(&lease(&zookeeper.url(), "job", LONG).await?).await?;
    let claims = (0..store.batch_size()).map(|_| claim("job", LONG)).collect::<Result<Vec<_>>>()?;
    let queue = Terms { queue: true, ..Terms::default() };
    for queued in [&claims[0], &claims[50]] {
        assert!(matches!(store.claim(queued, &queue).await?, Claimed::Queued(_)));
    }

    let withdraw = |claim| Operation::Release { claim, unsettled: true };
    let withdrawals: Vec<_> = claims.into_iter().map(withdraw).collect();
    let before = wire.messages(Direction::Request);
    store.batch(&withdrawals).await?.into_iter().try_for_each(|answer| answer.map(drop))?;
    let sent = wire.messages(Direction::Request) - before;
    assert!(sent < 20, "{sent} requests for {} withdrawals", withdrawals.len());
    queue_reaches(&zookeeper.client().await?, "job", 1).await?;
    Ok(guard.release().await?)
}
