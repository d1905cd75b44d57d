//! The slots of one name.

use std::{collections::HashMap, sync::Arc};

use futures_util::{
    StreamExt, TryStreamExt,
    stream::{self, BoxStream},
};
use lease_core::{
    Attempt, Busy, Client, Error, ErrorKind, FencingToken, Handle, Holder, Options, Status,
};
use parking_lot::Mutex;

use super::Policy;
use crate::names;

const READS_AT_ONCE: usize = 32;
/// Up to this many slots are watched one by one. A watch of a prefix has to list the store first.
const FEW: u32 = 8;

#[derive(Debug)]
pub(super) struct Slots {
    client: Client,
    stem: String,
    owner: String,
    /// These only look at a slot or clear it. They are kept, because on a store that expires nothing a
    /// handle must see a holder twice to replace it.
    observers: Mutex<HashMap<u32, Arc<Handle>>>,
    /// The slot that was last taken, which is likely to be free again.
    pub(super) last_taken: Mutex<Option<u32>>,
}

impl Slots {
    pub(super) fn new(gate: &Handle) -> Self {
        let (client, stem, owner) =
            (gate.client().clone(), names::stem(gate.name()), gate.owner().into());
        Self { client, stem, owner, observers: Mutex::default(), last_taken: Mutex::default() }
    }

    pub(super) fn observer(&self, slot: u32) -> Result<Arc<Handle>, Error> {
        let mut observers = self.observers.lock();
        if let Some(known) = observers.get(&slot) {
            return Ok(known.clone());
        }
        let new =
            self.client.lease_with(&names::slot(&self.stem, slot), &Options::new().for_recipe())?;
        Ok(observers.entry(slot).or_insert(Arc::new(new)).clone())
    }

    /// Takes `slot` and gives it back, unless its holder stays in the way.
    pub(super) async fn clear(&self, slot: u32, policy: Policy) -> Result<Option<Busy>, Error> {
        loop {
            match policy.apply(&*self.observer(slot)?).await {
                // Holders present the gate's token, so a slot's own may go back, as after a restore.
                Err(error) if error.kind() == ErrorKind::TokenRegressed => {
                    self.observers.lock().remove(&slot);
                }
                Ok(Attempt::Acquired(guard)) => return guard.release().await.map(|()| None),
                Ok(Attempt::Busy(busy)) => return Ok(Some(busy)),
                Err(error) => return Err(error),
            }
        }
    }

    /// A contender for `slot`, whose label has the token that the gate gave.
    pub(super) fn contender(&self, slot: u32, token: FencingToken) -> Result<Arc<Handle>, Error> {
        let options = Options::new().for_recipe().owner(names::label(&self.owner, token));
        self.client.lease_with(&names::slot(&self.stem, slot), &options).map(Arc::new)
    }

    /// The holder of each of the first `count` slots.
    pub(super) async fn holders(&self, count: u32) -> Result<Vec<Option<Holder>>, Error> {
        let reads = stream::iter(0..count)
            .map(|slot| async move { Ok(self.observer(slot)?.status().await?.holder) });
        reads.buffered(READS_AT_ONCE).try_collect().await
    }

    /// The changes to the first `count` slots.
    pub(super) fn changes(
        &self,
        count: u32,
    ) -> Result<BoxStream<'static, Result<Status, Error>>, Error> {
        if count > FEW {
            return Ok(self.client.watch_prefix(&self.stem));
        }
        let each = (0..count).map(|slot| Ok(self.observer(slot)?.watch()));
        Ok(stream::select_all(each.collect::<Result<Vec<_>, Error>>()?).boxed())
    }
}
