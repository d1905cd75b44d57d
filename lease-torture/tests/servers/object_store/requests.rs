//! What is sent to MinIO, and what comes of replies that it does not give by itself.

use anyhow::Result;
use lease_core::{Client, ErrorKind, store::Terms};
use lease_torture::servers::{
    Backend,
    object_store::{FailedWrite, Minio, key},
};
use leasehold::object_store::{BucketConfig, BucketStore, object_store::ObjectStoreExt};

use super::{claim, lease, proxied};
use crate::support::assert_error;

/// The reads and the writes that `work` sends through the proxy.
async fn cost(minio: &Minio, work: impl Future<Output = Result<()>>) -> Result<(u64, u64)> {
    let before = minio.requests().await?;
    work.await?;
    let sent = minio.requests().await? - before;
    Ok((sent.polls, sent.all - sent.polls))
}

async fn cycle(client: &Client, name: &str) -> Result<()> {
    Ok(lease(client, name)?.wait().await?.release().await?)
}

#[tokio::test]
async fn operations_cost_what_the_manual_says() -> Result<()> {
    let minio = Minio::start().await?;
    let (a, b) = (proxied(&minio).await?, proxied(&minio).await?);
    assert_eq!(cost(&minio, cycle(&a, "job")).await?, (1, 3 + 2), "the first client of a bucket");
    assert_eq!(cost(&minio, cycle(&a, "job")).await?, (0, 2), "nobody contends");
    assert_eq!(cost(&minio, cycle(&b, "job")).await?, (1, 2 + 2), "a later client");
    assert_eq!(cost(&minio, cycle(&a, "job")).await?, (1, 1 + 2), "another has written");

    let (store, claim) = (minio.open_via(&minio.counted_address()).await?, claim("job")?);
    store.claim(&claim, &Terms::default()).await?;
    assert_eq!(cost(&minio, async { Ok(store.renew(&claim).await.map(drop)?) }).await?, (1, 1));
    Ok(())
}

#[tokio::test]
async fn a_service_that_ignores_a_condition_grants_nothing() -> Result<()> {
    let minio = Minio::start().await?;
    for (header, condition) in
        [("if-none-match", "a missing object"), ("if-match", "another version")]
    {
        minio.proxy.state.lock().stripped = vec![header];
        let (client, words) = (proxied(&minio).await?, ["ignores conditional writes", condition]);
        assert_error(lease(&client, "job")?.wait().await, ErrorKind::Setup, &words);
        assert_error(lease(&client, "job")?.preflight().await, ErrorKind::Setup, &words);
        assert_error(client.init().await, ErrorKind::Setup, &words);
        client.flush().await;
        assert!(minio.objects.head(&key("job")?).await.is_err(), "the lease was written");
    }

    minio.proxy.state.lock().stripped.clear();
    let client = proxied(&minio).await?;
    cycle(&client, "job").await?;
    minio.proxy.state.lock().stripped = vec!["if-match"];
    assert_error(lease(&client, "job")?.preflight().await, ErrorKind::Setup, &["ignores"]);
    assert_error(lease(&client, "job")?.wait().await, ErrorKind::Setup, &["ignores"]);
    Ok(())
}

#[tokio::test]
async fn a_failed_write_says_whether_it_may_have_applied() -> Result<()> {
    let minio = Minio::start().await?;
    let store = minio.open_via(&minio.counted_address()).await?;
    store.init().await?;
    for (status, code, applies, outcome) in [
        (409, "ConditionalRequestConflict", false, None),
        (429, "TooManyRequests", false, Some(ErrorKind::Unavailable)),
        (400, "RequestTimeout", false, Some(ErrorKind::Unavailable)),
        (408, "Timeout", true, Some(ErrorKind::Indeterminate)),
        (425, "TooEarly", false, Some(ErrorKind::Unavailable)),
        (499, "ClientDisconnected", true, Some(ErrorKind::Indeterminate)),
        (500, "InternalError", true, Some(ErrorKind::Indeterminate)),
        (503, "SlowDown", false, Some(ErrorKind::Indeterminate)),
        (400, "ExpiredToken", false, Some(ErrorKind::Denied)),
        (403, "RequestTimeTooSkewed", false, Some(ErrorKind::Denied)),
        (501, "NotImplemented", false, Some(ErrorKind::Setup)),
    ] {
        let claim = claim(code)?;
        minio.proxy.state.lock().failures.push_back(FailedWrite { status, code, applies });
        let result = store.claim(&claim, &Terms::default()).await;
        assert!(minio.proxy.state.lock().failures.is_empty(), "{code} was not injected");
        let is_held = store.holder(&claim.name).await?.is_some();
        assert_eq!(is_held, applies || outcome.is_none(), "{code}");
        match outcome {
            Some(kind) => assert_error(result, kind, &[code]),
            None => drop(result?),
        }
    }
    Ok(())
}

/// MinIO takes a write for the version of an object that is gone.
#[tokio::test]
async fn a_remembered_version_brings_back_no_deleted_grant_or_note() -> Result<()> {
    let minio = Minio::start().await?;
    let (a, b) = (proxied(&minio).await?, proxied(&minio).await?);
    let guard = lease(&a, "noted")?.wait().await?;
    guard.set_note("done").await?;
    guard.release().await?;
    minio.objects.delete(&key("noted")?).await?;
    assert_eq!(lease(&a, "noted")?.wait().await?.note().text, "");

    // A remembers the name as free, then sees B, whose record is deleted.
    cycle(&a, "job").await?;
    let (_held, contender) = (lease(&b, "job")?.wait().await?, lease(&a, "job")?);
    assert!(contender.try_acquire().await?.guard().is_none());
    minio.objects.delete(&key("job")?).await?;
    assert_error(contender.try_acquire().await, ErrorKind::NotYet, &["without a release"]);
    assert!(minio.objects.head(&key("job")?).await.is_err(), "the record came back");
    Ok(())
}

#[tokio::test]
async fn other_objects_are_not_leases_and_a_huge_one_is_not_downloaded() -> Result<()> {
    let minio = Minio::start().await?;
    let client = proxied(&minio).await?;
    for other in ["data.json", "leasehold/README", "leasehold/old/job.json"] {
        minio.objects.put(&other.into(), "text".into()).await?;
    }
    let _held = lease(&client, "job")?.wait().await?;
    assert_eq!(client.list("").await?.len(), 1);
    minio.objects.put(&key("huge")?, vec![b' '; 2 << 20].into()).await?;
    let words = ["leasehold/huge.json", "2097152 bytes"];
    assert_error(lease(&client, "huge")?.status().await, ErrorKind::BadRecord, &words);
    Ok(())
}

#[tokio::test]
async fn the_applications_own_client_shares_leases_and_lists_every_page() -> Result<()> {
    let minio = Minio::start().await?;
    let own = Client::new(BucketStore::from_client(minio.objects.clone(), BucketConfig::new(""))?);
    let (names, mut guards) = ((0..130).map(|n| format!("job/{n:03}")), Vec::new());
    for name in names.clone().chain(["jobs".into()]) {
        guards.push(lease(&own, &name)?.wait().await?);
    }
    let by_url = proxied(&minio).await?;
    assert!(lease(&by_url, "jobs")?.try_acquire().await?.guard().is_none());
    for client in [own, by_url] {
        let listed = client.list("job/").await?;
        assert!(listed.iter().map(|status| status.name.to_string()).eq(names.clone()));
    }
    Ok(())
}
