//! DynamoDB behind a proxy that throttles and returns 5xx.

use std::time::Duration;

use anyhow::Result;
use futures_util::future::try_join_all;
use lease_conformance::wire::{Direction, Proxy, Wire};
use lease_core::{
    Client, ErrorKind, Fence, FencingToken, Lease, Name, Note, Options,
    store::{Claim, Claimed, GrantId, Terms},
};
use lease_torture::servers::{
    Backend,
    dynamodb::{DynamoDb, Faults, TABLE},
};
use leasehold::dynamodb::aws_sdk_dynamodb::types::AttributeValue::S;

use super::{Rig, lease, patient};
use crate::support::{assert_error, eventually};

const NONE: Faults = Faults { throttle: 0.0, fail_before: 0.0, fail_after: 0.0 };

fn claim() -> Claim {
    let (name, ttl) = (Name::new("x").unwrap(), Duration::from_hours(1));
    Claim { name, id: GrantId::random(), owner: "a".into(), ttl }
}

/// The tests' SDK client retries by itself, as an application's does. The store's must not.
#[tokio::test(flavor = "multi_thread")]
async fn each_fault_is_one_request_and_says_whether_it_may_have_applied() -> Result<()> {
    let rig = Rig::start().await?;
    let store = rig.dynamodb.open_via(&rig.proxy.address().to_string()).await?;
    let (claim, terms) = (claim(), Terms::default());
    let onlooker = lease(&rig.direct().await?, "x")?;
    store.read(&claim.name).await?;
    for (faults, kind, applied) in [
        (Faults { throttle: 1.0, ..NONE }, ErrorKind::Unavailable, false),
        (Faults { fail_before: 1.0, ..NONE }, ErrorKind::Indeterminate, false),
        (Faults { fail_after: 1.0, ..NONE }, ErrorKind::Indeterminate, true),
    ] {
        rig.proxy.take_counts();
        rig.proxy.set_faults(faults);
        for _ in 0..10 {
            assert_error(store.claim(&claim, &terms).await, kind, &["injected"]);
            assert_error(store.read(&claim.name).await, ErrorKind::Unavailable, &["injected"]);
        }
        assert_eq!(rig.proxy.counts().total(), 20);
        assert_eq!(onlooker.status().await?.holder.is_some(), applied);
    }

    for (code, message, kind) in [
        ("TransactionConflictException", "", ErrorKind::Unavailable),
        ("ReplicatedWriteConflictException", "", ErrorKind::Unavailable),
        ("ExpiredTokenException", "", ErrorKind::Denied),
        ("InvalidSignatureException", "Signature expired: 2020", ErrorKind::Unavailable),
        ("InvalidSignatureException", "No match.\nx-amz-security-token:hunter2", ErrorKind::Denied),
    ] {
        rig.proxy.refuse("UpdateItem", code, message);
        let renewed = store.renew(&claim).await;
        assert!(!format!("{renewed:#?}").contains("hunter2"));
        assert_error(renewed, kind, &[code]);
    }
    for (status, kind) in [
        (404, ErrorKind::Setup),
        (425, ErrorKind::Unavailable),
        (499, ErrorKind::Indeterminate),
        (502, ErrorKind::Indeterminate),
    ] {
        rig.proxy.answer("UpdateItem", status, "<html>A page from a proxy</html>");
        assert_error(store.renew(&claim).await, kind, &[&status.to_string()]);
    }
    Ok(())
}

#[tokio::test(flavor = "multi_thread")]
async fn a_refused_connection_changed_nothing() -> Result<()> {
    let dynamodb = DynamoDb::start().await?;
    let store = dynamodb.open_via(&dynamodb.server.address()).await?;
    store.preflight(&claim().name).await?;
    dynamodb.server.kill().await?;
    store.reconnect(Duration::ZERO);
    assert_error(store.renew(&claim()).await, ErrorKind::Unavailable, &["connect"]);
    Ok(())
}

/// With a TTL of an hour, one ghost would stop the run.
#[tokio::test(flavor = "multi_thread")]
async fn contenders_lose_no_update_and_leave_no_ghost_when_a_third_of_requests_fail() -> Result<()>
{
    const CONTENDERS: usize = 4;
    const TURNS: usize = 20;
    let rig = Rig::start().await?;
    rig.proxy.set_faults(Faults { throttle: 0.11, fail_before: 0.11, fail_after: 0.11 });
    let counter = Fence::new(0);
    // Notes of both lengths count the turns too.
    let note = |count: usize| format!("{count:0width$}", width = count % 3 * 300);
    let contend = async |_| {
        let client = Client::from(rig.dynamodb.open_via(&rig.proxy.address().to_string()).await?);
        let lease = lease(&client, "x")?;
        for _ in 0..TURNS {
            let guard = lease.wait_timeout(Duration::from_mins(2)).await?.guard().expect("a ghost");
            counter.raise(guard.token())?;
            let read = counter.with(guard.token(), |count| *count)?;
            assert_eq!(guard.note().text.parse().unwrap_or(0), read);
            while let Err(error) = guard.set_note(note(read + 1)).await {
                assert!(error.is_transient(), "{error}");
            }
            counter.with(guard.token(), |count| *count = read + 1)?;
            if guard.release().await.is_err() {
                client.flush().await;
            }
        }
        anyhow::Ok(())
    };
    try_join_all((0..CONTENDERS).map(contend)).await?;

    assert_eq!(counter.peek(|count| *count), CONTENDERS * TURNS);
    let counts = rig.proxy.counts();
    assert!(counts.throttled.min(counts.failed_before).min(counts.failed_after) > 10, "{counts:?}");
    assert!(lease(&rig.direct().await?, "x")?.acquire().await?);
    Ok(())
}

#[tokio::test(flavor = "multi_thread")]
async fn a_holder_keeps_its_lease_through_a_burst_of_each_fault() -> Result<()> {
    let rig = Rig::start().await?;
    let a = rig.client.lease_with("x", &Options::new().ttl(Duration::from_secs(12)))?;
    let guard = a.wait().await?;
    for faults in [
        Faults { throttle: 1.0, ..NONE },
        Faults { fail_before: 1.0, ..NONE },
        Faults { fail_after: 1.0, ..NONE },
    ] {
        rig.proxy.set_faults(faults);
        let failures = a.stats().failures;
        eventually("three renewals fail", async || Ok(a.stats().failures >= failures + 3)).await?;
        let deadline = guard.deadline().expect("the lease was lost");
        rig.proxy.heal();
        assert!(guard.renewed(deadline).await.is_some(), "{}", guard.lost().await);
    }
    Ok(guard.release().await?)
}

#[tokio::test(flavor = "multi_thread")]
async fn a_grant_whose_note_cannot_be_read_is_given_back() -> Result<()> {
    let rig = Rig::start().await?;
    let a = lease(&rig.client, "x")?;
    let guard = a.wait().await?;
    guard.set_note("n".repeat(Note::MAX_LEN)).await?;
    guard.release().await?;
    let is_free = async || {
        rig.client.flush().await;
        anyhow::Ok(!rig.dynamodb.item("lease/x").await?.unwrap().contains_key("grant_id"))
    };

    for (code, kind) in [
        ("ThrottlingException", ErrorKind::Indeterminate),
        ("AccessDeniedException", ErrorKind::Denied),
    ] {
        rig.proxy.refuse("GetItem", code, "");
        assert_error(a.acquire().await, kind, &[code]);
        assert!(is_free().await?);
    }
    rig.proxy.heal();
    rig.dynamodb.delete("note/x").await?;
    assert_error(a.acquire().await, ErrorKind::BadRecord, &["note/x"]);
    assert!(is_free().await?);

    // Nor is another program's item replaced by a note.
    let put = rig.dynamodb.client().put_item().table_name(TABLE).item("pk", S("note/y".into()));
    put.send().await?;
    let guard = rig.client.lease_with("y", &patient())?.wait().await?;
    assert_error(guard.set_note("n".repeat(1000)).await, ErrorKind::BadRecord, &["note/y"]);
    assert_eq!(rig.dynamodb.item("note/y").await?.unwrap().len(), 1);
    Ok(())
}

/// The suite's case has tokens that follow the clock. Here the claim proposes the floor plus one.
#[tokio::test(flavor = "multi_thread")]
async fn a_withdrawal_stops_a_late_claim_on_an_advanced_name() -> Result<()> {
    let (dynamodb, wire) = (DynamoDb::start().await?, Wire::default());
    let direct = dynamodb.open_via(&dynamodb.server.address()).await?;
    let proxy = Proxy::start(dynamodb.server.address(), wire.clone()).await?;
    let slow = dynamodb.open_via(&proxy.address().to_string()).await?;
    let (claim, terms) = (claim(), Terms::default());
    direct.advance(&claim.name, FencingToken::MAX_ADVANCE).await?;
    slow.read(&claim.name).await?;

    // The first request only learns the floor.
    let stall = wire.stall(Direction::Request, 1);
    let mut claiming = slow.claim(&claim, &terms);
    tokio::select! {
        early = &mut claiming => panic!("one request was enough: {early:?}"),
        () = stall.hit() => direct.release(&claim, true).await?,
    }
    let replies = wire.messages(Direction::Reply);
    stall.resume();
    // Left unpolled, the claim cannot follow its refusal with a new request.
    eventually("it is answered", async || Ok(wire.messages(Direction::Reply) > replies)).await?;
    assert_eq!(direct.read(&claim.name).await?.holder, None);
    drop(claiming);
    assert!(matches!(direct.claim(&self::claim(), &terms).await?, Claimed::Granted(_)));
    Ok(())
}
