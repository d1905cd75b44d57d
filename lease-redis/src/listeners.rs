//! Who is listening on one connection: waiters for their turn, and watches for changes.

use std::sync::Arc;

use foldhash::HashMap;
use lease_core::store::GrantId;
use parking_lot::Mutex;
use redis::{PushInfo, PushKind, Value};
use tokio::sync::{Notify, mpsc};

/// How many changes a watch may fall behind by before it is ended.
const BACKLOG: usize = 65_536;

type Watch = mpsc::Sender<Vec<u8>>;

#[derive(Default)]
pub(crate) struct Listeners {
    /// The claims that may have a place in a queue. Only those that do, or were woken, have a `Notify`.
    waiters: Mutex<HashMap<u128, Option<Arc<Notify>>>>,
    watches: Mutex<HashMap<Vec<u8>, Vec<Watch>>>,
}

impl Listeners {
    pub(crate) fn add_waiters(&self, ids: impl Iterator<Item = GrantId>) {
        let mut waiters = self.waiters.lock();
        for id in ids {
            waiters.entry(id.as_u128()).or_default();
        }
    }

    pub(crate) fn remove_waiters(&self, ids: impl Iterator<Item = GrantId>) {
        let mut waiters = self.waiters.lock();
        for id in ids {
            waiters.remove(&id.as_u128());
        }
    }

    pub(crate) fn waiter(&self, id: u128) -> Option<Arc<Notify>> {
        Some(self.waiters.lock().get_mut(&id)?.get_or_insert_default().clone())
    }

    /// The messages on `channel` from now on.
    pub(crate) fn watch(&self, channel: &str) -> mpsc::Receiver<Vec<u8>> {
        let (sender, receiver) = mpsc::channel(BACKLOG);
        self.watches.lock().entry(channel.into()).or_default().push(sender);
        receiver
    }

    /// Says whether a watch is left on `channel`, and whether one is left on any.
    pub(crate) fn is_watched(&self, channel: &str) -> (bool, bool) {
        let mut watches = self.watches.lock();
        let senders = watches.entry(channel.into()).or_default();
        senders.retain(|sender| !sender.is_closed());
        if senders.is_empty() {
            watches.remove(channel.as_bytes());
        }
        (watches.contains_key(channel.as_bytes()), !watches.is_empty())
    }

    /// Wakes every waiter, and ends every watch.
    pub(crate) fn disconnected(&self) {
        self.watches.lock().clear();
        let mut waiters = self.waiters.lock();
        waiters.values_mut().for_each(|waiter| waiter.get_or_insert_default().notify_one());
    }

    pub(crate) fn on_push(&self, push: &PushInfo) {
        match (&push.kind, &push.data[..]) {
            (PushKind::Disconnection, _) => self.disconnected(),
            (PushKind::Message, [Value::BulkString(channel), Value::BulkString(message)]) => {
                if let Ok(Ok(id)) = str::from_utf8(message).map(|id| u128::from_str_radix(id, 16)) {
                    self.waiter(id).inspect(|waiter| waiter.notify_one());
                } else if let Some(senders) = self.watches.lock().get_mut(channel) {
                    senders.retain(|sender| sender.try_send(message.clone()).is_ok());
                }
            }
            _ => {}
        }
    }
}
