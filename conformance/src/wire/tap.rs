use std::{fmt, sync::Arc, time::Duration};

use futures_util::{StreamExt, TryStreamExt, stream};
use lease_core::{
    Clock, Error, ErrorKind, FencingToken, Health, Holder, Name, Note, Status, Store, async_trait,
    store::{
        Answer, Claim, Claimed, Feed, NoteWrite, Operation, Page, Renewal, Scope, Terms, Wake,
    },
};
use tokio::time::Instant;

use super::{Direction, Fate, Wire};

/// Puts a store that has no proxy behind a [`Wire`]. Each call is one request and one reply.
pub(crate) struct Tap {
    store: Arc<dyn Store>,
    wire: Wire,
}

impl Tap {
    pub(crate) fn new(store: Arc<dyn Store>, wire: Wire) -> Self {
        Self { store, wire }
    }

    /// A request that has been sent goes on without its caller, as it would on a network.
    async fn send<T: Send + 'static, F: Future<Output = Result<T, Error>> + Send + 'static>(
        &self,
        unanswered: ErrorKind,
        call: impl FnOnce(Arc<dyn Store>) -> F,
    ) -> Result<T, Error> {
        let trip =
            tokio::spawn(round_trip(self.wire.clone(), unanswered, call(self.store.clone())));
        trip.await.unwrap_or_else(|why| Err(Error::new(unanswered, why.to_string())))
    }
}

async fn round_trip<T>(
    wire: Wire,
    unanswered: ErrorKind,
    call: impl Future<Output = Result<T, Error>>,
) -> Result<T, Error> {
    let connection = wire.connections();
    if connection.is_cancelled() {
        return Err(Error::new(ErrorKind::Unavailable, "connection refused"));
    }
    let crosses = async |direction| {
        let fate = connection.run_until_cancelled(wire.carry(direction, Instant::now())).await;
        match fate {
            None | Some(Fate::Lost) => Err(Error::new(unanswered, "connection reset")),
            Some(_) => Ok(()),
        }
    };
    crosses(Direction::Request).await?;
    let answer = call.await;
    crosses(Direction::Reply).await?;
    answer
}

/// Sends `store.$method(args)`, with copies of the arguments that it borrows.
macro_rules! send {
    ($tap:ident, $unanswered:ident, $method:ident($(&$borrowed:ident),* $(; $copied:ident)?)) => {{
        $(let $borrowed = $borrowed.to_owned();)*
        let call = |store: Arc<dyn Store>| async move { store.$method($(&$borrowed),* $(, $copied)?).await };
        $tap.send(ErrorKind::$unanswered, call).await
    }};
}

#[async_trait]
impl Store for Tap {
    async fn claim(&self, claim: &Claim, terms: &Terms) -> Result<Claimed, Error> {
        send!(self, Indeterminate, claim(&claim, &terms))
    }

    async fn renew(&self, claim: &Claim) -> Result<Renewal, Error> {
        send!(self, Indeterminate, renew(&claim))
    }

    async fn release(&self, claim: &Claim, unsettled: bool) -> Result<(), Error> {
        send!(self, Indeterminate, release(&claim; unsettled))
    }

    fn batch_size(&self) -> usize {
        self.store.batch_size()
    }

    async fn batch(&self, operations: &[Operation]) -> Result<Vec<Result<Answer, Error>>, Error> {
        send!(self, Indeterminate, batch(&operations))
    }

    async fn read(&self, name: &Name) -> Result<Status, Error> {
        send!(self, Unavailable, read(&name))
    }

    async fn holder(&self, name: &Name) -> Result<Option<Holder>, Error> {
        send!(self, Unavailable, holder(&name))
    }

    async fn write_note(&self, claim: &Claim, note: &Note) -> Result<NoteWrite, Error> {
        send!(self, Indeterminate, write_note(&claim, &note))
    }

    async fn revoke(&self, name: &Name, token: FencingToken) -> Result<bool, Error> {
        send!(self, Indeterminate, revoke(&name; token))
    }

    async fn advance(&self, name: &Name, past: FencingToken) -> Result<(), Error> {
        send!(self, Indeterminate, advance(&name; past))
    }

    async fn list(&self, prefix: &str, cursor: Option<&str>) -> Result<Page, Error> {
        round_trip(self.wire.clone(), ErrorKind::Unavailable, self.store.list(prefix, cursor)).await
    }

    async fn preflight(&self, name: &Name) -> Result<(), Error> {
        send!(self, Unavailable, preflight(&name))
    }

    async fn wait(&self, claim: &Claim, holder: &Holder) -> Result<Wake, Error> {
        round_trip(self.wire.clone(), ErrorKind::Unavailable, self.store.wait(claim, holder)).await
    }

    /// Each change is one more reply, and a cut ends the feed.
    async fn watch(&self, scope: &Scope) -> Result<Option<Feed>, Error> {
        let (wire, connection) = (self.wire.clone(), self.wire.connections());
        let feed =
            round_trip(wire.clone(), ErrorKind::Unavailable, self.store.watch(scope)).await?;
        let Some(Feed { current, changes, is_complete }) = feed else { return Ok(None) };
        let carried = stream::try_unfold((changes, wire), |(mut changes, wire)| async move {
            let Some(status) = changes.try_next().await? else { return Ok(None) };
            match wire.carry(Direction::Reply, Instant::now()).await {
                Fate::Lost => Err(Error::new(ErrorKind::Unavailable, "connection reset")),
                Fate::Pass | Fate::PassAlone => Ok(Some((status, (changes, wire)))),
            }
        });
        let changes = carried.take_until(connection.cancelled_owned()).boxed();
        Ok(Some(Feed { current, changes, is_complete }))
    }

    async fn health(&self) -> Result<Health, Error> {
        round_trip(self.wire.clone(), ErrorKind::Unavailable, self.store.health()).await
    }

    fn horizon(&self) -> Option<Duration> {
        self.store.horizon()
    }

    fn reconnect(&self, waited: Duration) {
        self.store.reconnect(waited);
    }

    fn clock(&self) -> Clock {
        self.store.clock()
    }
}

impl fmt::Display for Tap {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.store.fmt(f)
    }
}
