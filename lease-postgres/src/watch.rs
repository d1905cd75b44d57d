//! Watches, from the changes that the table's functions publish.

use std::{
    collections::BTreeMap,
    iter,
    sync::{Arc, Weak},
};

use futures_util::{StreamExt, stream};
use lease_core::{
    Error,
    ErrorKind::Unavailable,
    Status,
    store::{Feed, Scope},
};
use tokio::{runtime, sync::mpsc};

use crate::{connection::Connection, reply::Words, sql::Table};

/// Writers publish while any session holds this lock.
const LOCK: &str = "SELECT pg_advisory_lock_shared('public.leasehold'::regclass::integer, 2)";
const UNLOCK: &str = "SELECT pg_advisory_unlock_shared('public.leasehold'::regclass::integer, 2)";
/// Waits for the writers that looked for that lock too early.
const WAIT_FOR_WRITERS: &str = "SET LOCAL lock_timeout = '500ms';
    SELECT pg_advisory_xact_lock('public.leasehold'::regclass::integer, 1)";

/// It does not keep its connection, so it ends when that is replaced.
pub(crate) struct Subscription {
    connection: Weak<Connection>,
    runtime: runtime::Handle,
    table: Table,
    scope: Scope,
    lines: mpsc::Receiver<Arc<str>>,
}

impl Subscription {
    /// It is `None` where notifications do not arrive.
    pub(crate) async fn new(
        connection: &Arc<Connection>,
        scope: &Scope,
    ) -> Result<Option<Self>, Error> {
        if connection.listen().await.is_none() {
            return Ok(None);
        }
        let channel = connection.call("health(0)", &[], Unavailable).await?.channel;
        let new = Self {
            connection: Arc::downgrade(connection),
            runtime: runtime::Handle::current(),
            table: connection.settings().table.clone(),
            scope: scope.clone(),
            lines: connection.session.listeners.watch(&channel),
        };
        connection.subscribe(Some(channel)).await?;
        connection.execute(WAIT_FOR_WRITERS, Unavailable).await.map(|()| Some(new))
    }

    /// `read` is the state of the scope, as it was read after subscribing.
    pub(crate) async fn into_feed(
        mut self,
        connection: &Connection,
        read: Vec<Status>,
    ) -> Result<Feed, Error> {
        // A session gets its own message after all that were committed before it.
        let own = connection.listening.number().unwrap_or_default();
        connection.execute(&format!("NOTIFY leasehold_{own}"), Unavailable).await?;
        let arrived: Vec<_> = iter::from_fn(|| self.lines.try_recv().ok()).collect();
        let early: Vec<_> = arrived.iter().filter_map(|line| self.parse(line)).collect();

        // The read may be ahead of these, so a name that has any starts from the first of them.
        let mut current = BTreeMap::new();
        for status in early.iter().chain(&read) {
            current.entry(&status.name).or_insert(status);
        }
        let current = current.into_values().cloned().collect();
        let later = stream::poll_fn(move |cx| {
            self.lines.poll_recv(cx).map(|line| line.map(|line| self.parse(&line)))
        });
        let changes = stream::iter(early).chain(later.filter_map(std::future::ready)).map(Ok);
        Ok(Feed { current, changes: changes.boxed(), is_complete: true })
    }

    /// It is `None` for a change to another name.
    fn parse(&self, line: &str) -> Option<Status> {
        let change = Words::new(line).status(&self.table)?.ok()?;
        self.scope.contains(&change.name).then_some(change)
    }
}

impl Drop for Subscription {
    fn drop(&mut self) {
        self.lines.close();
        if let Some(connection) = self.connection.upgrade() {
            self.runtime.spawn(async move { connection.subscribe(None).await });
        }
    }
}

impl Connection {
    /// Moves the session to `channel`. With `None`, it leaves its channel unless a watch needs that.
    async fn subscribe(&self, channel: Option<String>) -> Result<(), Error> {
        let mut subscribed = self.listening.subscribed.lock().await;
        if *subscribed == channel || channel.is_none() && self.session.listeners.is_watching() {
            return Ok(());
        }
        let join = channel.as_ref().map(|new| format!("LISTEN {new}; {LOCK};"));
        // This is recorded first, because the statement runs even if this future is dropped.
        let old = std::mem::replace(&mut *subscribed, channel);
        let leave = old.map(|old| format!("UNLISTEN {old}; {UNLOCK};"));
        let sql: String = join.into_iter().chain(leave).collect();
        self.execute(&sql, Unavailable).await.inspect_err(|_| self.abandon())
    }
}
