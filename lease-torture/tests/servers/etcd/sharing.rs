//! Grants that share an etcd lease.

use std::{
    collections::HashSet,
    time::{Duration, Instant},
};

use anyhow::{Context, Result, bail};
use lease_conformance::wire::{Direction, Proxy, Wire};
use lease_core::{
    ErrorKind, Store,
    store::{Answer, Claim, Claimed, Operation, Renewal, Terms},
};
use lease_torture::servers::{
    Backend,
    etcd::{Etcd, EtcdCluster},
};
use leasehold::etcd::etcd_client::{
    Client, GetOptions, KeyValue, LeaseTimeToLiveOptions, Permission, PutOptions,
};
use tokio::time::{sleep, timeout};

use super::{
    LONG, MEDIUM, PATIENCE, SHORT, acquire, batch, claim, count_keys, eventually, hold_many, lease,
    queue_reaches, release, try_for, waiter, watches_reach,
};
use crate::support::assert_error;

/// Longer than a keep-alive is relied on.
const STALE: Duration = Duration::from_secs(1);

async fn renew(store: &dyn Store, claims: &[Claim]) -> Result<Vec<Renewal>> {
    let answers = batch(store, claims.iter().cloned().map(Operation::Renew).collect()).await?;
    let renewal = |answer| match answer {
        Answer::Renew(renewal) => Ok(renewal),
        other => bail!("a renewal was answered with {other:?}"),
    };
    answers.into_iter().map(renewal).collect()
}

async fn all_renew(store: &dyn Store, claims: &[Claim]) -> Result<()> {
    assert_eq!(renew(store, claims).await?, vec![Renewal::Renewed; claims.len()]);
    Ok(())
}

async fn keys(etcd: &Client, prefix: &str) -> Result<Vec<KeyValue>> {
    Ok(etcd.kv_client().get(prefix, Some(GetOptions::new().with_prefix())).await?.take_kvs())
}

async fn key_of(etcd: &Client, name: &str) -> Result<KeyValue> {
    keys(etcd, &format!("lease/{name}/")).await?.pop().context("the name has no key")
}

#[tokio::test(flavor = "multi_thread")]
async fn many_grants_take_few_requests_and_an_idle_store_keeps_no_etcd_lease() -> Result<()> {
    const NAMES: usize = 2400;
    let etcd = Etcd::start().await?;
    let (store, native) = (leasehold::open(&etcd.url()).await?, etcd.client().await?);
    let claims = hold_many(&*store, NAMES, LONG).await?;
    assert_eq!(etcd.calls("KV", "Txn").await?, NAMES / 120);
    let leases: HashSet<_> = keys(&native, "lease/").await?.iter().map(KeyValue::lease).collect();
    assert!((3..=5).contains(&leases.len()), "{} etcd leases", leases.len());

    sleep(STALE).await;
    all_renew(&*store, &claims).await?;
    assert_eq!(etcd.calls("KV", "Txn").await?, NAMES / 120 * 2);
    batch(&*store, claims.iter().map(release).collect()).await?;
    eventually("no etcd lease is left", async || Ok(etcd.sessions().await? == [0; 3])).await?;
    assert_eq!(count_keys(&native, "lease/").await?, 0);
    Ok(())
}

#[tokio::test(flavor = "multi_thread")]
async fn a_cycle_of_a_busy_store_is_two_writes() -> Result<()> {
    const CYCLES: usize = 200;
    let etcd = Etcd::start().await?;
    let store = leasehold::open(&etcd.url()).await?;
    let (began, mut last) = (Instant::now(), None);
    for _ in 0..CYCLES {
        let claim = claim("x", LONG)?;
        let Claimed::Granted(granted) = store.claim(&claim, &Terms::default()).await? else {
            bail!("a free name was refused")
        };
        assert!(last.replace(granted.token) < Some(granted.token));
        store.release(&claim, false).await?;
    }
    // A slow second has eight etcd leases of their own, and any other has one or two shared ones.
    let most = 10 * (began.elapsed().as_secs() as usize + 1);
    let grants = etcd.calls("Lease", "LeaseGrant").await?;
    assert!(grants <= most, "{grants} etcd leases were granted");
    assert!(etcd.calls("KV", "Txn").await? <= CYCLES * 2);
    Ok(())
}

#[tokio::test(flavor = "multi_thread")]
async fn a_batch_keeps_the_order_of_each_name_and_a_failure_to_itself() -> Result<()> {
    let etcd = Etcd::start().await?;
    let store = leasehold::open(&etcd.url()).await?;
    etcd.client().await?.put("lease/bad%record", "a string", None).await?;
    hold_many(&*store, 10, LONG).await?;
    let [a, b, c, d, bad] = ["x", "x", "x", "x", "bad"].map(|name| claim(name, LONG).unwrap());
    let wait_for = |claim: &Claim| {
        Operation::Claim(claim.clone(), Box::new(Terms { queue: true, ..Terms::default() }))
    };
    let operations =
        [try_for(&bad), try_for(&a), try_for(&b), wait_for(&c), wait_for(&d), release(&a)];
    let operations = [&operations[..], &[wait_for(&d), wait_for(&c), Operation::Renew(a)]].concat();
    let mut answers = store.batch(&operations).await?;
    assert_error(answers.remove(0), ErrorKind::BadRecord, &["bad%record"]);

    use {Answer::Claim as Told, Claimed::*};
    let answers = answers.into_iter().collect::<Result<Vec<_>, _>>()?;
    let [Told(Granted(first)), Told(Held(held)), Told(Queued(_)), Told(Queued(_)), rest @ ..] =
        &answers[..]
    else {
        bail!("{answers:?}")
    };
    let [Answer::Release, Told(Queued(_)), told, Answer::Renew(Renewal::Gone)] = rest else {
        bail!("{rest:?}")
    };
    assert_eq!(held.token, Some(first.token));
    // A waiter may hear of its turn from its claim, or from the wait that follows.
    let second = match told {
        Told(Granted(granted)) => granted.token,
        Told(Queued(holder)) => match store.wait(&c, holder).await? {
            lease_core::store::Wake::Granted(granted) => granted.token,
            other => bail!("{other:?}"),
        },
        other => bail!("{other:?}"),
    };
    assert!(second > first.token);
    assert_eq!(count_keys(&etcd.client().await?, "lease/bad/").await?, 0);
    Ok(())
}

#[tokio::test(flavor = "multi_thread")]
async fn a_renewal_shows_which_keys_were_revoked_or_deleted() -> Result<()> {
    let etcd = Etcd::start().await?;
    let (store, mut native) = (leasehold::open(&etcd.url()).await?, etcd.client().await?);
    let claims = hold_many(&*store, 300, LONG).await?;
    all_renew(&*store, &claims).await?;
    let token = store.holder(&claims[7].name).await?.and_then(|holder| holder.token).unwrap();
    assert!(store.revoke(&claims[7].name, token).await?);
    native.delete(key_of(&native, "200").await?.key(), None).await?;

    let mut expected = vec![Renewal::Renewed; claims.len()];
    (expected[7], expected[200]) = (Renewal::Revoked, Renewal::Gone);
    for _ in 0..2 {
        assert_eq!(renew(&*store, &claims).await?, expected);
    }
    Ok(())
}

#[tokio::test(flavor = "multi_thread")]
async fn a_key_that_is_not_renewed_goes_after_its_ttl_and_its_neighbours_stay() -> Result<()> {
    let etcd = Etcd::start().await?;
    let (store, began) = (leasehold::open(&etcd.url()).await?, Instant::now());
    let claims = hold_many(&*store, 20, SHORT * 2).await?;
    let mut next = waiter(lease(&etcd.url(), "0", LONG).await?);
    while timeout(STALE, &mut next).await.ok().transpose()?.transpose()?.is_none() {
        all_renew(&*store, &claims[1..]).await?;
    }
    let took = began.elapsed();
    assert!(SHORT * 2 <= took && took < SHORT * 3, "it was replaced after {took:?}");
    assert_eq!(store.renew(&claims[0]).await?, Renewal::Gone);
    all_renew(&*store, &claims[1..]).await
}

#[tokio::test(flavor = "multi_thread")]
async fn a_late_claim_on_an_old_etcd_lease_still_lasts_its_ttl() -> Result<()> {
    let (etcd, wire) = (Etcd::start().await?, Wire::default());
    let proxy = Proxy::start(etcd.server.address(), wire.clone()).await?;
    let store = etcd.open_via(&proxy.address().to_string()).await?;
    hold_many(&*store, 10, SHORT).await?;
    sleep(STALE * 3 / 4).await;
    let claimed = Instant::now();
    store.claim(&claim("x", SHORT)?, &Terms::default()).await?;
    wire.cut();
    let _next = acquire(&lease(&etcd.url(), "x", LONG).await?).await?;
    assert!(claimed.elapsed() >= SHORT, "it was replaced after {:?}", claimed.elapsed());
    Ok(())
}

#[tokio::test(flavor = "multi_thread")]
async fn a_contender_tells_a_release_from_a_deletion() -> Result<()> {
    let etcd = Etcd::start().await?;
    let (store, mut native) = (leasehold::open(&etcd.url()).await?, etcd.client().await?);
    let claims = hold_many(&*store, 10, LONG).await?;
    let (released, deleted) =
        (lease(&etcd.url(), "0", LONG).await?, lease(&etcd.url(), "1", LONG).await?);
    assert!(released.try_acquire().await?.guard().is_none());
    assert!(deleted.try_acquire().await?.guard().is_none());
    let woken = waiter(lease(&etcd.url(), "2", LONG).await?);
    let (other, waiting) = (leasehold::open(&etcd.url()).await?, claim("3", LONG)?);
    let terms = Terms { queue: true, ..Terms::default() };
    let Claimed::Queued(holder) = other.claim(&waiting, &terms).await? else { bail!("not queued") };
    watches_reach(&etcd, 2).await?;

    for key in [
        key_of(&native, "1").await?,
        keys(&native, "lease/3/").await?.into_iter().min_by_key(KeyValue::create_revision).unwrap(),
    ] {
        native.delete(key.key(), None).await?;
    }
    batch(&*store, vec![release(&claims[0]), release(&claims[2])]).await?;
    assert!(released.try_acquire().await?.guard().is_some());
    woken.await??.release().await?;
    assert_error(deleted.try_acquire().await, ErrorKind::NotYet, &["without a release"]);
    assert_error(other.wait(&waiting, &holder).await, ErrorKind::NotYet, &["without a release"]);
    Ok(())
}

/// Release 0.1 puts these values, and waits out a holder whose etcd lease is left with no key.
#[tokio::test(flavor = "multi_thread")]
async fn a_client_of_the_first_release_takes_turns_with_a_shared_key() -> Result<()> {
    const OLD: &str =
        r#"{"leasehold":1,"owner":"old","ttl_us":3600000000,"since_us":null,"revoked":false}"#;
    let etcd = Etcd::start().await?;
    let (store, mut native) = (leasehold::open(&etcd.url()).await?, etcd.client().await?);
    let claims = hold_many(&*store, 10, LONG).await?;
    let ours = key_of(&native, "0").await?;
    assert!(ours.value_str()?.starts_with(r#"{"leasehold":1,"owner":"test","ttl_us":3600000000,"#));
    let old = native.lease_grant(3600, None).await?.id();
    native.put(format!("lease/0/{old:x}"), OLD, Some(PutOptions::new().with_lease(old))).await?;

    batch(&*store, claims.iter().map(release).collect()).await?;
    let with_keys = Some(LeaseTimeToLiveOptions::new().with_keys());
    let left = native.lease_time_to_live(ours.lease(), with_keys).await?;
    assert!(left.ttl() < 0 || !left.keys().is_empty(), "the release looks like a deletion");

    let holder = store.holder(&claims[0].name).await?.unwrap();
    assert!(holder.owner == "old" && holder.token.map(i64::from) > Some(ours.create_revision()));
    let next = waiter(lease(&etcd.url(), "0", LONG).await?);
    queue_reaches(&native, "lease/0/", 2).await?;
    assert!(!next.is_finished());
    native.lease_revoke(old).await?;
    assert!(Some(next.await??.token()) > holder.token);
    Ok(())
}

#[tokio::test(flavor = "multi_thread")]
async fn a_put_that_arrives_after_its_release_does_not_apply() -> Result<()> {
    const STARTED: &str = concat!(
        r#"grpc_server_started_total{grpc_method="Txn","#,
        r#"grpc_service="etcdserverpb.KV",grpc_type="unary"}"#,
    );
    const SETTLE: Duration = Duration::from_millis(500);
    let etcd = Etcd::start().await?;
    let native = etcd.client().await?;
    // The stall has to fall on a put for an etcd lease that has other keys.
    for round in 0..20 {
        let (wire, prefix) = (Wire::default(), format!("{round}/"));
        let proxy = Proxy::start(etcd.server.address(), wire.clone()).await?;
        let url = format!("{}?prefix={prefix}", etcd.url_via(&proxy.address().to_string()));
        let store = leasehold::open(&url).await?;
        let neighbours = hold_many(&*store, 10, LONG).await?;
        let (late, terms) = (claim("x", LONG)?, Terms::default());
        let stall = wire.stall(Direction::Request, 0);
        assert!(timeout(SETTLE, store.claim(&late, &terms)).await.is_err());

        store.reconnect(Duration::ZERO);
        timeout(PATIENCE, store.release(&late, true)).await??;
        let before = etcd.metric(STARTED).await?;
        stall.deliver_late();
        sleep(SETTLE * 2).await;
        let arrived = etcd.metric(STARTED).await? > before;
        assert_eq!(count_keys(&native, &format!("{prefix}x/")).await?, 0);
        assert_error(store.claim(&late, &terms).await, ErrorKind::NotHeld, &["withdrawn"]);
        all_renew(&*store, &neighbours).await?;
        if arrived {
            return Ok(());
        }
    }
    bail!("no put arrived late")
}

#[tokio::test(flavor = "multi_thread")]
async fn a_released_key_that_comes_back_is_not_kept_alive() -> Result<()> {
    let etcd = Etcd::start().await?;
    let (store, mut native) = (leasehold::open(&etcd.url()).await?, etcd.client().await?);
    let claims = hold_many(&*store, 10, SHORT * 2).await?;
    let key = key_of(&native, "0").await?;
    store.release(&claims[0], false).await?;
    // As a restore would.
    native.put(key.key(), key.value(), Some(PutOptions::new().with_lease(key.lease()))).await?;
    eventually("it has gone", async || {
        all_renew(&*store, &claims[1..]).await?;
        Ok(count_keys(&native, "lease/0/").await? == 0)
    })
    .await?;
    all_renew(&*store, &claims[1..]).await
}

#[tokio::test(flavor = "multi_thread")]
async fn shared_keys_move_after_an_election_and_keep_their_tokens() -> Result<()> {
    let cluster = EtcdCluster::start().await?;
    cluster.transfer_leadership(0).await?;
    let (store, native) = (leasehold::open(&cluster.url()).await?, cluster.client(1).await?);
    let claims = hold_many(&*store, 200, MEDIUM * 4).await?;
    let before = keys(&native, "lease/").await?;
    cluster.transfer_leadership(1).await?;
    all_renew(&*store, &claims).await?;

    let after = keys(&native, "lease/").await?;
    assert_eq!(before.len(), after.len());
    for (old, new) in before.iter().zip(&after) {
        assert_eq!((old.key(), old.create_revision()), (new.key(), new.create_revision()));
        assert_ne!(old.lease(), new.lease());
    }
    // Transactions that go out side by side may each have granted an etcd lease.
    let used: HashSet<_> = after.iter().map(KeyValue::lease).collect();
    eventually("only the etcd leases in use are left", async || {
        let left = native.lease_client().leases().await?;
        Ok(left.leases().iter().map(|lease| lease.id()).collect::<HashSet<_>>() == used)
    })
    .await?;
    all_renew(&*store, &claims).await
}

#[tokio::test(flavor = "multi_thread")]
async fn shared_keys_are_renewed_and_released_while_etcd_is_full() -> Result<()> {
    let etcd = Etcd::start_with(&["--quota-backend-bytes=1048576"]).await?;
    let (store, mut native) = (leasehold::open(&etcd.url()).await?, etcd.client().await?);
    let claims = hold_many(&*store, 20, LONG).await?;
    for size in [256 * 1024, 1] {
        eventually("the server is full", async || {
            let written = native.put("ballast", vec![0; size], None).await;
            Ok(written.is_err_and(|error| error.to_string().contains("space exceeded")))
        })
        .await?;
    }
    sleep(STALE).await;
    all_renew(&*store, &claims).await?;
    batch(&*store, claims[10..].iter().map(release).collect()).await?;
    assert_eq!(store.list("", None).await?.entries.len(), 10);
    all_renew(&*store, &claims[..10]).await
}

#[tokio::test(flavor = "multi_thread")]
async fn a_role_for_some_names_only_gets_those_without_sharing() -> Result<()> {
    let etcd = Etcd::start().await?.with_users().await?;
    let mut admin = etcd.client().await?;
    admin.role_grant_permission("leasehold", Permission::read_write("p/a").with_prefix()).await?;
    let store = leasehold::open(&(etcd.url() + "?prefix=p/")).await?;
    // Most are forbidden, so that a request which speaks for the batch is likely to use one of those.
    let names = (0..100).map(|n| format!("{}{n}", if n < 12 { 'a' } else { 'b' }));
    let claims = names.map(|name| claim(&name, LONG)).collect::<Result<Vec<_>>>()?;
    let mut answers = store.batch(&claims.iter().map(try_for).collect::<Vec<_>>()).await?;
    answers.drain(12..).for_each(|answer| assert_error(answer, ErrorKind::Denied, &["readwrite"]));
    for answer in answers {
        assert!(matches!(answer, Ok(Answer::Claim(Claimed::Granted(_)))), "{answer:?}");
    }

    all_renew(&*store, &claims[..12]).await?;
    batch(&*store, claims.iter().map(release).collect()).await?;
    eventually("no etcd lease is left", async || Ok(etcd.sessions().await?[0] == 0)).await
}

#[tokio::test(flavor = "multi_thread")]
async fn a_batch_of_renewals_needs_a_quorum() -> Result<()> {
    let cluster = EtcdCluster::start().await?;
    cluster.transfer_leadership(0).await?;
    let store = leasehold::open(&EtcdCluster::url_via(&[cluster.members[0].address()])).await?;
    let claims = hold_many(&*store, 20, LONG).await?;
    // The leader goes on answering by itself until its election timeout.
    tokio::try_join!(cluster.members[1].set_frozen(true), cluster.members[2].set_frozen(true))?;
    let renewals = timeout(SHORT, renew(&*store, &claims)).await;
    assert!(!matches!(renewals, Ok(Ok(_))), "{renewals:?}");
    Ok(())
}
