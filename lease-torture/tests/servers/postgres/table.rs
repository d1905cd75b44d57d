//! Setting the table up, and what its other users can do to it.

use std::time::Duration;

use anyhow::{Context, Result};
use futures_util::{StreamExt, future::try_join_all};
use lease_core::{
    Client, ErrorKind, Name, Note, Options,
    store::{Answer, Claimed, Operation, Renewal, Scope, Terms},
};
use lease_torture::servers::postgres::{POSTGRES_15, Postgres, connect};
use tokio::time::timeout;

use super::{claim, is_granted};
use crate::support::{assert_error, block_from, eventually, use_every_operation};

pub(super) const PAGE: &str = include_str!("../../../../docs/postgres.md");
const HOUR: Duration = Duration::from_hours(1);
const PATIENCE: Duration = Duration::from_mins(1);

/// One test, because the server takes longer to start than the cases take to run.
#[tokio::test(flavor = "multi_thread")]
async fn the_table_is_set_up_and_shared() -> Result<()> {
    let postgres = Postgres::start(POSTGRES_15, "").await?;
    init_is_needed_once(&postgres).await.context("init")?;
    any_plain_name_will_do(&postgres).await.context("names")?;
    the_printed_grants_are_enough(&postgres).await.context("grants")?;
    a_locked_row_fails_only_its_own_lease(&postgres).await.context("locked row")?;
    waiters_are_served_in_order(&postgres).await.context("order")?;
    only_a_listener_is_notified(&postgres).await.context("notifications")?;
    serializable_sessions_work(&postgres).await.context("serializable")?;
    a_cancelled_commit_is_no_grant(&postgres).await.context("cancelled commit")?;
    a_restart_without_fsync_holds_off(&postgres).await.context("fsync")?;
    an_emptied_table_holds_off(&postgres).await.context("emptied")
}

async fn init_is_needed_once(postgres: &Postgres) -> Result<()> {
    let client = leasehold::connect(&postgres.url()).await?;
    let lease = client.lease("job")?;
    assert_error(lease.try_acquire().await, ErrorKind::Setup, &["public.leasehold", "lease init"]);
    let others =
        try_join_all((0..3).map(|_| async { leasehold::connect(&postgres.url()).await })).await?;
    try_join_all(others.iter().map(Client::init)).await?;
    let guard = lease.try_acquire().await?.guard().context("a new table grants at once")?;
    // A repeated init takes no lock that would wait for this writer, with renewals queued behind it.
    let writer = lease_torture::servers::postgres::connect(&postgres.url()).await?;
    writer.batch_execute("BEGIN; LOCK leasehold IN ROW EXCLUSIVE MODE").await?;
    client.init().await?;
    writer.batch_execute("COMMIT").await?;
    assert_eq!(lease.status().await?.holder.and_then(|holder| holder.token), Some(guard.token()));

    postgres.sql("CREATE SCHEMA app; CREATE TABLE taken (rent integer)").await?;
    let other = leasehold::connect(&format!("{}?table=app.order", postgres.url())).await?;
    other.init().await?;
    other
        .lease("job")?
        .try_acquire()
        .await?
        .guard()
        .context("tables share a lease")?
        .release()
        .await?;
    postgres.sql("UPDATE app.order SET format = 2 WHERE name = ''").await?;
    assert_error(other.list("").await, ErrorKind::BadRecord, &["format 2"]);
    assert_error(other.init().await, ErrorKind::BadRecord, &["format 2"]);
    let taken = leasehold::connect(&format!("{}?table=taken", postgres.url())).await?;
    assert_error(taken.init().await, ErrorKind::Setup, &["another program's"]);
    Ok(guard.release().await?)
}

/// These are reserved words, and variables of the table's functions.
async fn any_plain_name_will_do(postgres: &Postgres) -> Result<()> {
    postgres.sql(r#"CREATE SCHEMA "user"; CREATE SCHEMA r"#).await?;
    for table in ["user.x", "server", "r.r", "names", "loop", "leasehold_2"] {
        let url = format!("{}?table={table}", postgres.url());
        let (a, b) = (leasehold::connect(&url).await?, leasehold::connect(&url).await?);
        a.init().await.context(table)?;
        use_every_operation(&a.lease("job")?, &b.lease("job")?).await.context(table)?;
    }
    Ok(())
}

async fn the_printed_grants_are_enough(postgres: &Postgres) -> Result<()> {
    let url = format!("postgres://leasehold:PASSWORD@{}/postgres", postgres.server.address());
    let (a, b) = (leasehold::connect(&url).await?, leasehold::connect(&url).await?);
    let grants = block_from(PAGE, "-- First run");
    assert_eq!(leasehold::open(&url).await?.requirements().as_deref(), Some(grants));
    postgres.sql(grants).await?;
    a.init().await?;
    let lease = a.lease("least")?;
    use_every_operation(&lease, &b.lease("least")?).await?;
    for permission in ["INSERT", "UPDATE", "DELETE"] {
        lease.preflight().await?;
        postgres.sql(&format!("REVOKE {permission} ON leasehold FROM leasehold")).await?;
        assert_error(lease.preflight().await, ErrorKind::Denied, &["lease init --print"]);
        postgres.sql(&format!("GRANT {permission} ON leasehold TO leasehold")).await?;
    }
    Ok(())
}

async fn a_locked_row_fails_only_its_own_lease(postgres: &Postgres) -> Result<()> {
    let store = leasehold::open(&format!("{}?max_ttl=1h", postgres.url())).await?;
    let claims = [claim("locked", HOUR)?, claim("beside", HOUR)?];
    for claim in &claims {
        assert!(is_granted(&*store, claim).await?);
    }
    let operator = connect(&postgres.url()).await?;
    operator.batch_execute("BEGIN; SELECT FROM leasehold WHERE name = 'locked' FOR UPDATE").await?;
    let mut answers = store.batch(&claims.map(Operation::Renew)).await?;
    assert_eq!(answers.remove(1)?, Answer::Renew(Renewal::Renewed));
    assert_error(answers.remove(0), ErrorKind::Unavailable, &["another transaction"]);
    Ok(operator.batch_execute("ROLLBACK").await?)
}

/// With a TTL of an hour, only a notification can end a wait in time.
async fn waiters_are_served_in_order(postgres: &Postgres) -> Result<()> {
    let (url, options) = (format!("{}?max_ttl=1h", postgres.url()), Options::new().ttl(HOUR));
    let mut guard = leasehold::connect(&url).await?.lease_with("queue", &options)?.wait().await?;
    let mut waiters = Vec::new();
    for n in 1..=4 {
        let lease = leasehold::connect(&url).await?.lease_with("queue", &options)?;
        waiters.push(tokio::spawn(async move { lease.wait().await }));
        let queue = "FROM leasehold WHERE name = 'queue' AND listener IS NOT NULL";
        postgres.until(&format!("SELECT count(*) = {n} {queue}")).await?;
    }
    // A waiter whose session has gone is passed over.
    postgres.sql("INSERT INTO leasehold (name, place, waiter, owner, ttl, renewed, listener)
        SELECT name, 1, gen_random_uuid(), 'dead', ttl, renewed, 1 FROM leasehold WHERE name = 'queue' AND place = 0").await?;
    for (waiter, length) in waiters.into_iter().zip([0, 3499, 3500, Note::MAX_LEN]) {
        guard.set_note("x".repeat(length)).await?;
        guard.release().await?;
        guard = timeout(PATIENCE, waiter).await???;
        assert_eq!(guard.note().text.len(), length);
    }
    Ok(guard.release().await?)
}

async fn only_a_listener_is_notified(postgres: &Postgres) -> Result<()> {
    let (store, watcher) =
        (leasehold::open(&postgres.url()).await?, leasehold::open(&postgres.url()).await?);
    let is_published = async || {
        Ok::<_, anyhow::Error>(postgres.sql("SELECT leasehold_is_watched()").await? == "t")
    };
    assert!(!is_published().await?);
    let mut feed = watcher.watch(&Scope::Name(Name::new("watched")?)).await?.context("no feed")?;
    assert!(is_published().await?);

    let own = claim("watched", Options::DEFAULT_TTL)?;
    let note = Note { version: 1, text: "é".repeat(Note::MAX_LEN / 2) };
    assert!(is_granted(&*store, &own).await?);
    store.write_note(&own, &note).await?;
    let second = timeout(PATIENCE, feed.changes.by_ref().skip(1).next()).await?;
    assert_eq!(
        second.context("the feed ended")??.note,
        note,
        "a change that takes several messages"
    );
    drop(feed);
    eventually("publishing stops", async || Ok(!is_published().await?)).await
}

async fn serializable_sessions_work(postgres: &Postgres) -> Result<()> {
    let url = format!(
        "{}?max_ttl=1h&options=-c%20default_transaction_isolation%3Dserializable",
        postgres.url()
    );
    let stores = try_join_all((0..4).map(|_| leasehold::open(&url))).await?;
    for round in 0..10 {
        let race = stores.iter().map(async |store| {
            let own = claim(&format!("race-{round}"), HOUR)?;
            anyhow::Ok(store.claim(&own, &Terms { queue: true, ..Terms::default() }).await?)
        });
        let answers = try_join_all(race).await?;
        assert_eq!(answers.iter().filter(|it| matches!(it, Claimed::Granted(_))).count(), 1);
    }
    Ok(())
}

/// The server reports success when the wait for a synchronous standby is cancelled.
async fn a_cancelled_commit_is_no_grant(postgres: &Postgres) -> Result<()> {
    let store = leasehold::open(&postgres.url()).await?;
    configure(postgres, "synchronous_standby_names", "absent").await?;
    // The checkpointer applies the setting, and a checkpoint shows that it has had the signal.
    postgres.sql("CHECKPOINT").await?;
    let (own, terms) = (claim("cancelled", Options::DEFAULT_TTL)?, Terms::default());
    let cancel = "SELECT pg_cancel_backend(pid) FROM pg_stat_activity WHERE wait_event = 'SyncRep' \
                  AND application_name = 'leasehold'";
    let (claimed, cancelled) = tokio::join!(store.claim(&own, &terms), postgres.until(cancel));
    cancelled?;
    assert_error(claimed, ErrorKind::Indeterminate, &["synchronous standby"]);
    configure(postgres, "synchronous_standby_names", "").await
}

async fn configure(postgres: &Postgres, setting: &str, value: &str) -> Result<()> {
    postgres.sql(&format!("ALTER SYSTEM SET {setting} = '{value}'")).await?;
    postgres.sql("SELECT pg_reload_conf()").await?;
    postgres.until(&format!("SELECT current_setting('{setting}') = '{value}'")).await
}

/// It uses a table of its own, and leaves the others alone until the setting is back.
async fn a_restart_without_fsync_holds_off(postgres: &Postgres) -> Result<()> {
    configure(postgres, "fsync", "off").await?;
    let client =
        leasehold::connect(&format!("{}?max_ttl=1h&table=unsynced", postgres.url())).await?;
    client.init().await?;
    let health = client.health().await?;
    assert!(health.hold_off.is_none() && health.restart_loses_data.is_some(), "{health:?}");
    postgres.restart().await?;
    assert!(client.health().await?.hold_off.is_some());
    configure(postgres, "fsync", "on").await
}

async fn an_emptied_table_holds_off(postgres: &Postgres) -> Result<()> {
    let client = leasehold::connect(&format!("{}?max_ttl=1h", postgres.url())).await?;
    let in_use = client.list("").await?.len();
    postgres.sql(block_from(PAGE, "DELETE FROM leasehold\nWHERE")).await?;
    assert!(in_use > 0 && client.health().await?.hold_off.is_none(), "pruning is not emptying");
    postgres.sql("TRUNCATE leasehold").await?;
    client.init().await?;
    assert_error(client.lease("new")?.try_acquire().await, ErrorKind::NotYet, &["emptied"]);
    Ok(())
}
