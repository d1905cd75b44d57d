//! Follows a scope in the store: by its feed if it has one, and otherwise by polling.

use std::{convert::Infallible, pin::pin, sync::Arc, time::Duration};

use futures_util::{StreamExt, stream::BoxStream};

use super::{interrupted, topic::Topic};
use crate::{
    Client, Error, Moment, Name, Status,
    engine::{Reply, Timing},
    request::Op,
    store::{Feed, Scope},
};

const LONGEST_NAME_POLL: Duration = Duration::from_millis(500);
const PREFIX_POLL: Duration = Duration::from_secs(1);
/// A hung connection is as silent as a scope in which nothing changes, so a read tells them apart.
const LONGEST_SILENCE: Duration = Duration::from_secs(15);

pub(super) struct Source {
    pub(super) client: Client,
    pub(super) timing: Timing,
    pub(super) topic: Arc<Topic>,
}

impl Drop for Source {
    fn drop(&mut self) {
        self.topic.close();
    }
}

impl Source {
    pub(super) async fn run(self) {
        let (clock, scope) = (self.client.clock(), &self.topic.scope);
        let interval = match scope {
            Scope::Name(_) => (self.timing.ttl / 10).min(LONGEST_NAME_POLL),
            Scope::Prefix(_) => PREFIX_POLL,
        };
        let mut can_push = true;
        loop {
            let feed = if can_push { self.open().await } else { Ok(None) };
            let followed = match feed {
                Ok(Some(Feed { current, changes, .. })) => {
                    self.topic.replace(current, true);
                    self.follow(changes).await.map(|never| match never {})
                }
                Ok(None) => {
                    can_push = false;
                    self.poll().await
                }
                Err(error) => Err(error),
            };
            match followed {
                // A new watch must not be given a state from before it began.
                Ok(()) => {
                    clock.timeout_at(clock.now() + interval, self.topic.joined.notified()).await;
                }
                Err(error) => {
                    self.topic.fail(error);
                    clock.sleep(interval).await;
                }
            }
        }
    }

    async fn open(&self) -> Result<Option<Feed>, Error> {
        let (client, scope) = (&self.client, &self.topic.scope);
        if let Scope::Name(_) = scope {
            return self.call(|| client.store().watch(scope)).await;
        }
        // A prefix can have any number of pages, so it gets as long as the store keeps answering.
        let (sent, mut feed) = (client.clock().now(), client.store().watch(scope));
        let mut probes = pin!(async {
            loop {
                client.clock().sleep(self.timing.request_timeout).await;
                if let Err(error) = self.probe().await {
                    return error;
                }
            }
        });
        tokio::select! {
            biased;
            result = &mut feed => client.received(Op::List, scope.as_str(), Reply { sent, result }).result,
            error = &mut probes => Err(error),
        }
    }

    /// Fails if the store does not answer. Any name in the scope will do.
    async fn probe(&self) -> Result<(), Error> {
        let name = Name::new(self.topic.scope.as_str()).or_else(|_| Name::new("-"))?;
        self.call(|| self.client.store().holder(&name)).await.map(drop)
    }

    async fn poll(&self) -> Result<(), Error> {
        let current = match &self.topic.scope {
            Scope::Name(name) => vec![self.read(name).await?],
            Scope::Prefix(prefix) => self.client.list_readable(prefix, drop).await?,
        };
        self.topic.replace(current, false);
        Ok(())
    }

    /// Passes on changes until the feed ends or fails.
    async fn follow(
        &self,
        mut changes: BoxStream<'_, Result<Status, Error>>,
    ) -> Result<Infallible, Error> {
        let (clock, scope) = (self.client.clock(), &self.topic.scope);
        // A read that the feed has not caught up with. It is believed if the feed stays silent,
        // because not every change is pushed: a record can be deleted by hand.
        let mut unconfirmed = None;
        loop {
            let (expires, expiring) = self.topic.next_expiry().unzip();
            let expires = expires.unwrap_or(Moment::NEVER) + Duration::from_millis(1);
            let silence = if unconfirmed.is_some() { LONGEST_NAME_POLL } else { LONGEST_SILENCE };
            let next = clock.timeout_at(expires.min(clock.now() + silence), changes.next()).await;
            match (next, unconfirmed.take()) {
                (Some(Some(Ok(status))), _) => self.topic.update(status),
                (Some(Some(Err(error))), _) => {
                    return Err(self.client.explain(Op::Read, scope.as_str(), error));
                }
                (Some(None), _) => return Err(interrupted(&self.client, scope)),
                (None, Some(read)) if clock.now() < expires => self.topic.update(read),
                (None, _) => match (expiring.filter(|_| clock.now() >= expires), scope) {
                    (Some(name), _) => {
                        let read = self.read(&name).await?;
                        self.topic.recheck(read.clone());
                        unconfirmed = Some(read);
                    }
                    (None, Scope::Name(name)) => unconfirmed = Some(self.read(name).await?),
                    (None, Scope::Prefix(_)) => self.probe().await?,
                },
            }
        }
    }

    async fn read(&self, name: &Name) -> Result<Status, Error> {
        self.call(|| self.client.store().read(name)).await
    }

    async fn call<T, F: Future<Output = Result<T, Error>>>(
        &self,
        request: impl Fn() -> F,
    ) -> Result<T, Error> {
        let scope = self.topic.scope.as_str();
        self.client.call_with(self.timing.retry(), Op::Read, scope, request).await
    }
}
