//! What a store shares with its background task.

use std::{
    sync::{Arc, Weak},
    time::Duration,
};

use lease_core::Name;
use quick_cache::sync::Cache;
use tokio::time::{sleep, timeout};

use crate::{
    batch::BATCH_SIZE, config::Config, connection::Connection, paths::Root, places::Places,
    plan::Planner, request::Request, session::Session,
};

const SWEEP_INTERVAL: Duration = Duration::from_secs(1);
const SWEEP_TIMEOUT: Duration = Duration::from_secs(10);
/// For how many names a store remembers the holder.
const HOLDERS: usize = 4096;

pub(crate) struct Context {
    pub(crate) session: Session,
    pub(crate) places: Places,
    /// The node that held each name at its last status. Asking for it again can save a round trip.
    pub(crate) holders: Cache<Name, String>,
}

impl Context {
    pub(crate) fn new(config: Config) -> Self {
        Self {
            session: Session::new(config),
            places: Places::default(),
            holders: Cache::new(HOLDERS),
        }
    }

    pub(crate) fn root(&self) -> &Root {
        &self.session.config.root
    }

    pub(crate) fn planner<'a>(&'a self, connection: &'a Arc<Connection>) -> Planner<'a> {
        Planner { root: self.root(), places: &self.places, connection }
    }

    /// Deletes this store's nodes that nothing renews. Our own contenders would take them over, but
    /// Curator would wait for as long as the session lives.
    pub(crate) async fn sweep(context: Weak<Self>) {
        loop {
            sleep(SWEEP_INTERVAL).await;
            let Some(context) = context.upgrade() else { return };
            for claims in context.places.lapsed().chunks(BATCH_SIZE) {
                let requests: Vec<_> = claims.iter().map(Request::Expire).collect();
                if timeout(SWEEP_TIMEOUT, context.run(&requests)).await.is_err() {
                    context.session.reconnect(SWEEP_TIMEOUT);
                    break;
                }
            }
        }
    }
}
