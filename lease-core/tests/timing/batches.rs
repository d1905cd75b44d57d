//! Many leases of one client share its scheduler and its requests.

use std::pin::pin;

use futures_util::{
    FutureExt,
    future::{try_join, try_join_all},
};
use lease_core::{Client, Error, ErrorKind, Guard, LossReason, Options};

use crate::{
    TTL, VALIDITY, millis,
    scripted::{Fate, Op, Scripted},
    secs,
};

const BATCH: usize = 50;

fn batching() -> (Scripted, Client) {
    let mut store = Scripted::new();
    store.batch_size = BATCH;
    (store.clone(), Client::new(store))
}

async fn hold(client: &Client, name: impl ToString) -> Result<Guard, Error> {
    Ok(client.lease(&name.to_string())?.try_acquire().await?.guard().expect("it is free"))
}

async fn hold_many(store: &Scripted, client: &Client, count: usize) -> Vec<Guard> {
    // A claim that is answered at once has no others behind it.
    store.always(Fate::Slow(millis(1)));
    store.time(try_join_all((0..count).map(|n| hold(client, n)))).await.0.unwrap()
}

#[tokio::test]
async fn a_lone_request_goes_at_once_and_those_behind_it_go_together() {
    let (store, client) = batching();
    let _guards = hold_many(&store, &client, 10 * BATCH + 1).await;
    assert_eq!(store.sent(Op::Claim), [secs(0)]);
    assert_eq!(store.sent(Op::Batch).len(), 10);
}

#[tokio::test]
async fn three_requests_are_in_flight_at_a_time() {
    let (store, client) = batching();
    store.always(Fate::Slow(millis(100)));
    let claims = try_join_all((0..=5 * BATCH).map(|n| hold(&client, n)));
    let later = async {
        // These arrive once the lone request has made room for a batch.
        client.clock().sleep(millis(150)).await;
        try_join_all((0..BATCH).map(|n| hold(&client, format!("later-{n}")))).await
    };
    let _guards = store.time(try_join(claims, later)).await.0.unwrap();
    assert_eq!(store.sent(Op::Claim), [secs(0)]);
    assert_eq!(store.sent(Op::Batch), [0, 0, 100, 100, 150, 200].map(millis));
}

#[tokio::test]
async fn renewals_travel_together_and_each_gets_its_own_answer() {
    let (store, client) = batching();
    let guards = hold_many(&store, &client, 1000).await;
    let (revoked, before) = (&guards[7], store.sent(Op::Batch).len());
    let operator = Client::new(store.memory.clone()).lease(revoked.name()).unwrap();
    assert!(operator.revoke(revoked.token()).await.unwrap());

    store.clock.run_for(TTL / 3 + millis(50)).await;
    let requests = store.sent(Op::Batch).len() + store.sent(Op::Renew).len() - before;
    assert!((20..30).contains(&requests), "{requests}");
    store.clock.run_for(TTL).await;
    assert_eq!(revoked.lost().await.reason, LossReason::Revoked);
    assert_eq!(guards.iter().filter(|guard| guard.check_alive()).count(), 999);
}

#[tokio::test]
async fn a_claim_that_is_cancelled_in_the_queue_is_not_sent() {
    let (store, client) = batching();
    store.always(Fate::Slow(secs(1)));
    let mut first = pin!(hold(&client, "first"));
    assert!(first.as_mut().now_or_never().is_none());
    assert!(hold(&client, "cancelled").now_or_never().is_none());
    let _first = store.time(first).await.0.unwrap();
    store.time(client.flush()).await;
    assert_eq!((store.sent(Op::Claim).len(), store.sent(Op::Batch).len()), (1, 0));
}

#[tokio::test]
async fn a_caller_that_stops_polling_holds_up_nobody() {
    let (store, client) = batching();
    store.always(Fate::Slow(millis(1)));
    let mut forgotten: Vec<_> = (0..10).map(|n| Box::pin(hold(&client, n))).collect();
    assert!(forgotten.iter_mut().all(|claim| claim.now_or_never().is_none()));
    let (held, took) = store.time(hold(&client, "other")).await;
    assert!(held.is_ok() && took <= millis(2), "{took:?}");
}

#[tokio::test]
async fn long_leases_on_a_hung_connection_do_not_hold_up_a_short_one() {
    let (store, client) = batching();
    let long = hold_many(&store, &client, 1000).await;
    let short = client.lease_with("short", &Options::new().ttl(secs(1))).unwrap();
    let short = store.time(short.wait()).await.0.unwrap();

    // Every place for a batch is taken by one that hangs for 2 s.
    let last_hung = store.sent(Op::Batch).len() + 4;
    store.script(move |request| match request.op {
        Op::Batch if request.earlier < last_hung => Fate::Silent,
        _ => Fate::Answered,
    });
    store.clock.run_for(TTL * 2).await;
    assert!(short.check_alive() && long.iter().all(|guard| guard.check_alive()));
}

#[tokio::test]
async fn while_renewals_are_behind_held_leases_stay_and_new_claims_fail_clearly() {
    let (store, client) = batching();
    let guards = hold_many(&store, &client, 1000).await;
    // Four batches at a time make a round of renewals take 7.5 s.
    store.always(Fate::Slow(millis(1500)));
    let refusal = async {
        for n in 1000.. {
            let lease = client.lease_with(&n.to_string(), &Options::new()).unwrap();
            if let Err(error) = lease.try_acquire().await {
                return error;
            }
        }
        unreachable!()
    };
    let (error, _) = store.time(refusal).await;
    assert_eq!(error.kind(), ErrorKind::Unavailable);
    assert!(error.to_string().contains("renewals are behind"), "{error}");
    store.clock.run_for(TTL * 2).await;
    assert!(guards.iter().all(|guard| guard.check_alive()));
}

#[tokio::test]
async fn a_late_answer_renews_its_batch_even_if_most_of_that_has_been_released() {
    let (store, client) = batching();
    let mut guards = hold_many(&store, &client, 40).await;
    // They all fall due during a stall, and go in one batch. That times out, and no retry is answered.
    store.clock.advance(TTL / 3);
    let first = store.now();
    store.script(
        move |request| if request.at <= first { Fate::Slow(secs(5)) } else { Fate::Silent },
    );
    store.clock.run_for(secs(3)).await;
    let mut count = 0;
    guards.retain(|guard| {
        count += 1;
        count % 5 == 0 && guard.check_alive()
    });
    store.clock.run_for(secs(6)).await;
    let alive = guards.iter().filter(|guard| guard.check_alive()).count();
    assert_eq!(alive, 8);
}

#[tokio::test]
async fn a_grant_whose_renewal_never_gets_a_turn_is_told_at_its_deadline() {
    let (store, client) = batching();
    let guards = hold_many(&store, &client, 2000).await;
    store.always(Fate::Silent);
    let lost = futures_util::future::join_all(guards.iter().map(|guard| guard.lost()));
    let (_, took) = store.time(lost).await;
    assert!(took <= VALIDITY, "{took:?}");
}
