use std::time::Duration;

use anyhow::Result;
use lease_core::{
    ErrorKind, Fence, Lease, LossReason, Note, Store,
    store::{Claimed, NoteWrite, Renewal, Terms},
};
use lease_torture::servers::etcd::EtcdCluster;
use leasehold::etcd::{
    EtcdConfig, EtcdStore,
    etcd_client::{Client, GetOptions},
};
use tokio::time::timeout;

use super::{LONG, MEDIUM, SHORT, acquire, claim, eventually, lease, queue_reaches, renews};
use crate::support::assert_error;

fn url_of(cluster: &EtcdCluster, members: &[usize]) -> String {
    EtcdCluster::url_via(&members.iter().map(|&n| cluster.members[n].address()).collect::<Vec<_>>())
}

/// The etcd lease of the only contender for `name`.
async fn etcd_lease(etcd: &Client, name: &str) -> Result<i64> {
    let queue = Some(GetOptions::new().with_prefix());
    Ok(etcd.kv_client().get(format!("lease/{name}/"), queue).await?.kvs()[0].lease())
}

#[tokio::test(flavor = "multi_thread")]
async fn holder_and_waiter_keep_their_places_as_each_member_leads_and_fails() -> Result<()> {
    let cluster = EtcdCluster::start().await?;
    let a = lease(&cluster.url(), "x", MEDIUM).await?;
    let guard = acquire(&a).await?;
    let next = lease(&cluster.url(), "x", MEDIUM).await?;
    let next = tokio::spawn(async move { next.wait().await });
    queue_reaches(&cluster.client(0).await?, "lease/x/", 2).await?;

    // Whichever member the client chose is among those that fail.
    for (n, member) in cluster.members.iter().enumerate() {
        cluster.transfer_leadership(n).await?;
        let ip = member.ip().await?;
        member.kill().await?;
        renews(&guard, MEDIUM).await?;
        assert_ne!(cluster.leader().await?, n);
        member.start().await?;
        cluster.ready().await?;
        assert_eq!(member.ip().await?, ip);
    }
    assert!(!next.is_finished());

    // Nothing else was written, so a waiter that had to queue again would have a later token.
    let token = guard.token();
    guard.release().await?;
    assert_eq!(next.await??.token().get(), token.get() + 1);
    Ok(())
}

#[tokio::test(flavor = "multi_thread")]
async fn a_client_leaves_a_member_that_is_frozen_or_cut_off() -> Result<()> {
    let cluster = EtcdCluster::start().await?;
    cluster.transfer_leadership(2).await?;
    cluster.members[1].set_frozen(true).await?;
    let a = lease(&url_of(&cluster, &[1, 0]), "x", MEDIUM).await?;
    let guard = acquire(&a).await?;
    cluster.members[1].set_frozen(false).await?;

    // Each time, the client is on the one member that was able to answer it before.
    cluster.set_isolated(0, true).await?;
    renews(&guard, MEDIUM).await?;
    let failures = a.stats().failures;
    cluster.set_isolated(0, false).await?;
    cluster.ready().await?;
    cluster.members[1].set_frozen(true).await?;
    renews(&guard, MEDIUM).await?;
    assert!(0 < failures && failures < a.stats().failures, "a fault missed the client");
    cluster.members[1].set_frozen(false).await
}

#[tokio::test(flavor = "multi_thread")]
async fn the_keep_alives_of_a_deposed_leader_are_not_counted() -> Result<()> {
    // A leader steps down after an election timeout without a quorum, so this one is slow to.
    let slow = ["--election-timeout=50000", "--initial-election-tick-advance=false"];
    let cluster = EtcdCluster::start_with([&slow, &[], &[]]).await?;
    cluster.transfer_leadership(0).await?;
    let mut deposed = cluster.client(0).await?;
    let ttl = SHORT * 2;
    let a = acquire(&lease(&url_of(&cluster, &[0]), "x", ttl).await?).await?;
    let lease_of_a = etcd_lease(&deposed, "x").await?;

    // An application's client spreads its requests over the members.
    let both = [cluster.members[0].address(), cluster.members[1].address()];
    let spread = EtcdStore::from_client(&Client::connect(both, None).await?, EtcdConfig::default());
    let spread_claim = claim("y", LONG)?;
    assert!(matches!(spread.claim(&spread_claim, &Terms::default()).await?, Claimed::Granted(_)));

    cluster.set_isolated(0, true).await?;
    let b = acquire(&lease(&url_of(&cluster, &[1, 2]), "x", LONG).await?).await?;
    assert!(!a.check_alive() && b.token() > a.token(), "A is alive beside B");
    assert_eq!(a.lost().await.reason, LossReason::Expired);
    deposed.lease_keep_alive(lease_of_a).await.expect("the deposed leader no longer answers");

    // Whichever member takes the keep-alive, only a move to a new etcd lease counts in the new term.
    let survivor = cluster.client(1).await?;
    let old_lease = etcd_lease(&survivor, "y").await?;
    eventually("the spread client renews", async || {
        let renewal = timeout(Duration::from_millis(300), spread.renew(&spread_claim)).await;
        Ok(matches!(renewal, Ok(Ok(Renewal::Renewed))))
    })
    .await?;
    assert_ne!(etcd_lease(&survivor, "y").await?, old_lease);
    Ok(())
}

#[tokio::test(flavor = "multi_thread")]
async fn without_a_quorum_nothing_is_granted_and_advance_recovers_from_the_restore() -> Result<()> {
    let cluster = EtcdCluster::start().await?;
    let (a, resource) = (lease(&cluster.url(), "x", LONG).await?, Fence::new(()));
    cluster.snapshot().await?;
    for _ in 0..5 {
        let guard = acquire(&a).await?;
        resource.raise(guard.token())?;
        guard.release().await?;
    }
    tokio::try_join!(cluster.members[0].kill(), cluster.members[1].kill())?;
    let b = lease(&cluster.url(), "x", LONG).await?;
    assert!(b.acquire().await.unwrap_err().is_transient());

    cluster.restore().await?;
    assert_error(a.wait().await, ErrorKind::TokenRegressed, &["advance"]);
    a.advance(resource.token().unwrap()).await?;
    Ok(resource.raise(acquire(&a).await?.token())?)
}

#[tokio::test(flavor = "multi_thread")]
async fn a_holder_that_a_restore_puts_back_in_the_queue_writes_no_note() -> Result<()> {
    let cluster = EtcdCluster::start().await?;
    let store = EtcdStore::from_url(&cluster.url())?;
    let (first, second) = (claim("x", LONG)?, claim("x", LONG)?);
    let queue = Terms { queue: true, ..Terms::default() };
    assert!(matches!(store.claim(&first, &queue).await?, Claimed::Granted(_)));
    assert!(matches!(store.claim(&second, &queue).await?, Claimed::Queued(_)));
    cluster.snapshot().await?;
    store.release(&first, false).await?;
    eventually("the second holds", async || {
        Ok(matches!(store.claim(&second, &queue).await?, Claimed::Granted(_)))
    })
    .await?;

    cluster.restore().await?;
    eventually("the store answers", async || Ok(store.read(&first.name).await.is_ok())).await?;
    let note = Note { version: 1, text: "from the queue".into() };
    assert!(matches!(store.write_note(&second, &note).await?, NoteWrite::Gone));
    assert_eq!(store.read(&first.name).await?.note, Note::default());
    Ok(())
}
