//! Watches, from the changes that the script publishes.

use std::{
    collections::BTreeMap,
    sync::{Arc, Weak},
};

use futures_util::{StreamExt, stream};
use lease_core::{
    Error, Name, Status,
    store::{Feed, Scope},
};
use redis::RedisResult;
use tokio::{runtime, sync::mpsc};

use crate::{connection::Connection, reply::Reply};

/// It does not keep its connection, so it ends when that is replaced.
pub(crate) struct Subscription {
    connection: Weak<Connection>,
    runtime: runtime::Handle,
    prefix: String,
    channel: String,
    /// The script publishes only while someone listens on this channel.
    signal: String,
    scope: Scope,
    messages: mpsc::Receiver<Vec<u8>>,
}

impl Subscription {
    pub(crate) async fn new(connection: &Arc<Connection>, scope: &Scope) -> RedisResult<Self> {
        let (prefix, db) = (connection.server.prefix.clone(), connection.server.db);
        let key = connection.server.key(if let Scope::Name(name) = scope { name } else { "" });
        let (channel, signal) = (format!("{key}\n{db}"), format!("{prefix}\nwatched {db}"));
        let messages = connection.listeners.watch(&channel);
        let (weak, runtime) = (Arc::downgrade(connection), runtime::Handle::current());
        let new = Self {
            connection: weak,
            runtime,
            prefix,
            channel,
            signal,
            scope: scope.clone(),
            messages,
        };
        update(connection, &new.signal, &new.channel).await.map(|()| new)
    }

    /// `read` is the state of the scope, as it was read on the same connection after subscribing.
    pub(crate) fn into_feed(mut self, read: Vec<Status>) -> Result<Feed, Error> {
        // These may be older than the read. But a name that has any has all of its changes among them,
        // so it can start from the first.
        let mut early = Vec::new();
        while let Ok(message) = self.messages.try_recv() {
            early.extend(self.parse(&message).transpose()?);
        }
        let current = read.into_iter().chain(early.iter().rev().cloned());
        let current: BTreeMap<_, _> = current.map(|status| (status.name.clone(), status)).collect();
        let later = stream::unfold(self, |mut this| async move {
            loop {
                let message = this.messages.recv().await?;
                if let Some(change) = this.parse(&message) {
                    return Some((change, this));
                }
            }
        });
        let changes = stream::iter(early).map(Ok).chain(later).boxed();
        Ok(Feed { current: current.into_values().collect(), changes, is_complete: true })
    }

    /// It is `None` for a message about another name, from another program, or about a bad record
    /// under a prefix.
    fn parse(&self, message: &[u8]) -> Option<Result<Status, Error>> {
        let mut fields = redis::parse_redis_value(message).ok()?.into_sequence().ok()?.into_iter();
        let key: String = redis::from_redis_value(fields.next()?).ok()?;
        let name = Name::new(key.strip_prefix(&self.prefix)?).ok()?;
        let status = || Reply::new(key, fields.collect())?.status(&name);
        let status = self.scope.contains(&name).then(status);
        status.filter(|status| status.is_ok() || matches!(self.scope, Scope::Name(_)))
    }
}

impl Drop for Subscription {
    fn drop(&mut self) {
        self.messages.close();
        let Some(connection) = self.connection.upgrade() else { return };
        let (signal, channel) = (self.signal.clone(), self.channel.clone());
        // If this fails, the messages still come, and are dropped.
        self.runtime.spawn(async move { update(&connection, &signal, &channel).await });
    }
}

/// Subscribes to `channel` or leaves it, by whether it is watched now. `signal` is kept
/// while any channel is.
async fn update(connection: &Connection, signal: &str, channel: &str) -> RedisResult<()> {
    let _turn = connection.subscribing.lock().await;
    let mut redis = connection.redis.clone();
    let (this, any) = connection.listeners.is_watched(channel);
    // One channel at a time, because the server confirms each with a reply of its own.
    for (channel, is_wanted) in [(channel, this), (signal, any)] {
        if is_wanted { redis.subscribe(channel).await? } else { redis.unsubscribe(channel).await? }
    }
    Ok(())
}
