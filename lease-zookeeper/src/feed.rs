//! Watches one name. A notification does not say what a node changed to, so a read follows it.

use std::{sync::Arc, time::Duration};

use futures_util::{FutureExt, StreamExt, future::try_join, stream};
use lease_core::{Error, ErrorKind, Name, Status, store::Feed};
use tokio::{sync::mpsc, time::timeout};
use tokio_util::task::AbortOnDropHandle;
use zookeeper_client::{AddWatchMode, EventType, PersistentWatcher};

use crate::{connection::Connection, context::Context, queue::Lookup};

/// How long a watch may take to move to a new connection, before it reports an outage.
const MOVE_LIMIT: Duration = Duration::from_secs(5);

struct Subscription {
    name: Name,
    queue: PersistentWatcher,
    record: PersistentWatcher,
    /// What the paths of the contenders' nodes start with.
    children: String,
    /// The holder's node, as of the last read.
    first: Option<String>,
    connection: Arc<Connection>,
}

impl Context {
    pub(crate) async fn feed(self: &Arc<Self>, name: &Name) -> Result<Feed, Error> {
        let (mut subscription, current) = Subscription::new(self, name.clone()).await?;
        let (context, (sender, mut receiver)) = (self.clone(), mpsc::channel(1));
        // It has a task, because other requests would wait for a connect that the caller stopped polling.
        let task = AbortOnDropHandle::new(tokio::spawn(async move {
            loop {
                let next = subscription.next(&context).await;
                let has_failed = next.is_err();
                if sender.send(next).await.is_err() || has_failed {
                    return;
                }
            }
        }));
        let changes = stream::poll_fn(move |cx| {
            let _keeps = &task;
            receiver.poll_recv(cx)
        });
        Ok(Feed { current: vec![current], changes: changes.boxed(), is_complete: false })
    }
}

impl Subscription {
    /// Subscribes, and then reads the present status.
    async fn new(context: &Context, name: Name) -> Result<(Self, Status), Error> {
        let (connection, paths) = (context.session.connection().await?, context.root().of(&name));
        // Waiters watch neither of these nodes. Before 3.9, a server keeps one kind of watch for a node.
        let watches = try_join(
            connection.client.watch(&paths.queue, AddWatchMode::PersistentRecursive),
            connection.client.watch(&paths.record, AddWatchMode::Persistent),
        );
        let watches = connection.call(watches).await;
        let (queue, record) = watches.map_err(|error| connection.failed(&paths.queue, error))?;
        connection.catch_up(context.root()).await?;
        let children = paths.child("");
        let mut new = Self { name, queue, record, children, first: None, connection };
        new.read(context).await.map(|status| (new, status))
    }

    /// The status after the next change.
    async fn next(&mut self, context: &Context) -> Result<Status, Error> {
        self.changed().await;
        // One read covers all the notifications so far.
        while !self.connection.closed.is_cancelled() && self.changed().now_or_never().is_some() {}
        let read = self.read(context).await;
        if !self.connection.closed.is_cancelled() {
            return read;
        }
        // A healthy store replaces its connection too, so this alone is no outage.
        let moved = timeout(MOVE_LIMIT, Self::new(context, self.name.clone())).await;
        let why = "the connection broke, and no server has answered since";
        let (moved, status) = moved.map_err(|_| Error::new(ErrorKind::Unavailable, why))??;
        *self = moved;
        Ok(status)
    }

    /// Waits until the status may have changed, or the connection has closed.
    async fn changed(&mut self) {
        loop {
            let event = tokio::select! {
                biased;
                () = self.connection.closed.cancelled() => return,
                event = self.queue.changed() => event,
                event = self.record.changed() => event,
            };
            let child = event.path.strip_prefix(&self.children);
            let is_waiter = child.is_some_and(|child| Some(child) != self.first.as_deref());
            match event.event_type {
                // A watcher panics if it is polled after its session's last event.
                EventType::Session => self.connection.closed.cancel(),
                // Each waiter rewrites its node three times a TTL, which changes no status.
                EventType::NodeDataChanged if is_waiter => {}
                _ => return,
            }
        }
    }

    /// The server has applied a change before it tells of it, so this need not catch up.
    async fn read(&mut self, context: &Context) -> Result<Status, Error> {
        let lookup = [Lookup { name: &self.name, ids: Vec::new(), expected: self.first.clone() }];
        let queue = self.connection.read(context.root(), &lookup).await?.swap_remove(0)?;
        self.first = queue.first_child().map(String::from);
        Ok(queue.status(&self.name))
    }
}
