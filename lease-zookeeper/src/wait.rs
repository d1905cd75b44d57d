//! Waits for a turn. Each waiter watches only the node before its own.

use lease_core::{
    Error, Holder,
    store::{Claim, Granted, Wake},
};
use zookeeper_client::Error as ZkError;

use crate::{context::Context, queue::Lookup};

impl Context {
    /// These reads need not be up to date. Nobody can join ahead of a node, so one that is first in any
    /// state is first in every later one.
    pub(crate) async fn wait(&self, claim: &Claim, seen: &Holder) -> Result<Wake, Error> {
        let connection = self.session.connection().await?;
        let (client, known) = (&connection.client, self.places.get(claim.id));
        let expected = known.map(|place| place.child(claim));
        let lookup = [Lookup { name: &claim.name, ids: vec![claim.id], expected }];
        loop {
            let queue = connection.read(self.root(), &lookup).await?.swap_remove(0)?;
            let planner = self.planner(&connection);
            let place = planner.place(claim, &queue);
            let Some(first) = queue.first() else { return Ok(Wake::MayBeFree) };
            // Only the answer to a claim can say whether the holder has vanished or the place is lost.
            let has_lost_place = known.is_some() && place.is_none() && !first.is_revoked();
            if has_lost_place || queue.check_vanished(Some(seen)).is_err() {
                return Ok(Wake::MayBeFree);
            }
            if let Some(place) = place.filter(|place| place.is_granted && !first.is_revoked()) {
                self.places.set(claim.id, Some(place));
                planner.remember(claim, &queue.record, queue.record_version);
                return Ok(Wake::Granted(Granted {
                    token: place.token,
                    note: queue.record.note(),
                }));
            }
            let holder = first.holder();
            if holder != *seen {
                return Ok(Wake::Held(holder));
            }

            let before = queue.own(claim.id).filter(|&(position, _)| position > 1);
            let watched = match before.and_then(|(position, _)| queue.node(position - 1)) {
                // A watch of a node's children fires when it is deleted, and not when it is renewed.
                Some(waiter) => {
                    let watch = connection.call(client.list_and_watch_children(&waiter.path));
                    watch.await.map(|(_, watcher)| Some(watcher))
                }
                // The next in line must see each renewal, to know when they have stopped.
                None => {
                    let watch = connection.call(client.get_and_watch_data(&first.path));
                    watch.await.map(|(_, stat, it)| (stat.mzxid == first.stat.mzxid).then_some(it))
                }
            };
            match watched {
                Ok(Some(watcher)) => {
                    drop(connection.closed.run_until_cancelled(watcher.changed()).await)
                }
                Ok(None) | Err(ZkError::NoNode) => {}
                Err(error) => return Err(connection.failed(&queue.paths.queue, error)),
            }
        }
    }
}
