use std::{
    collections::BTreeSet,
    fmt,
    sync::{Arc, Once},
    time::Duration,
};

use lease_core::{
    Error, ErrorKind, FencingToken, Holder, Name, Note, Status, Store, async_trait,
    store::{
        Answer, Claim, Claimed, Feed, NoteWrite, Operation, Page, Renewal, Scope, Terms, Wake,
    },
};
use zookeeper_client::{Connector, Error as ZkError};

use crate::{
    batch::BATCH_SIZE,
    config::Config,
    context::Context,
    paths,
    queue::Lookup,
    request::{Outcome, Request},
};

/// ZooKeeper cannot list part of a node's children, so every page fetches all the names again.
const PAGE: usize = 1000;

/// Leases on a ZooKeeper ensemble. It keeps one session, and connects on first use.
pub struct ZooKeeperStore {
    context: Arc<Context>,
    sweeper: Once,
}

impl ZooKeeperStore {
    /// The store at `zk://[USER:PASSWORD@]HOST[:PORT],...[/PATH][?OPTIONS]`, or `zks://` for TLS.
    pub fn from_url(url: &str) -> Result<Self, Error> {
        Config::from_url(url).map(Self::new)
    }

    /// A store that logs in as the application's own `connector` does, at a connect string such as
    /// `zk-0:2181,tcp+tls://zk-1:2281/locks`.
    ///
    /// The store makes a session of its own, so the connector must not have been given one. It asks for
    /// a session timeout of 40 s.
    pub fn from_connector(connector: Connector, cluster: &str) -> Result<Self, Error> {
        Config::from_connector(connector, cluster).map(Self::new)
    }

    fn new(config: Config) -> Self {
        Self { context: Context::new(config).into(), sweeper: Once::new() }
    }

    async fn run(&self, requests: &[Request<'_>]) -> Vec<Result<Outcome, Error>> {
        self.sweeper
            .call_once(|| drop(tokio::spawn(Context::sweep(Arc::downgrade(&self.context)))));
        self.context.run(requests).await
    }

    async fn run_one(&self, request: Request<'_>) -> Result<Outcome, Error> {
        self.run(&[request]).await.swap_remove(0)
    }
}

fn mismatch() -> Error {
    Error::new(ErrorKind::Indeterminate, "the outcome does not match the request")
}

fn answer(outcome: Outcome) -> Result<Answer, Error> {
    match outcome {
        Outcome::Claimed(claimed) => Ok(Answer::Claim(claimed)),
        Outcome::Renewal(renewal) => Ok(Answer::Renew(renewal)),
        Outcome::Done => Ok(Answer::Release),
        _ => Err(mismatch()),
    }
}

#[async_trait]
impl Store for ZooKeeperStore {
    async fn claim(&self, claim: &Claim, terms: &Terms) -> Result<Claimed, Error> {
        answer(self.run_one(Request::Claim(claim, terms)).await?)?.claimed()
    }

    async fn renew(&self, claim: &Claim) -> Result<Renewal, Error> {
        answer(self.run_one(Request::Renew(claim)).await?)?.renewal()
    }

    async fn release(&self, claim: &Claim, unsettled: bool) -> Result<(), Error> {
        self.run_one(Request::Release { claim, unsettled }).await.map(drop)
    }

    fn batch_size(&self) -> usize {
        BATCH_SIZE
    }

    async fn batch(&self, operations: &[Operation]) -> Result<Vec<Result<Answer, Error>>, Error> {
        let requests = operations.iter().map(|operation| match operation {
            Operation::Claim(claim, terms) => Request::Claim(claim, terms),
            Operation::Renew(claim) => Request::Renew(claim),
            Operation::Release { claim, unsettled } => {
                Request::Release { claim, unsettled: *unsettled }
            }
        });
        let requests: Vec<_> = requests.collect();
        Ok(self.run(&requests).await.into_iter().map(|outcome| answer(outcome?)).collect())
    }

    async fn read(&self, name: &Name) -> Result<Status, Error> {
        let outcome = self.run_one(Request::Read(name)).await?;
        if let Outcome::Status(status) = outcome { Ok(status) } else { Err(mismatch()) }
    }

    async fn write_note(&self, claim: &Claim, note: &Note) -> Result<NoteWrite, Error> {
        let outcome = self.run_one(Request::WriteNote(claim, note)).await?;
        if let Outcome::NoteWrite(write) = outcome { Ok(write) } else { Err(mismatch()) }
    }

    async fn revoke(&self, name: &Name, token: FencingToken) -> Result<bool, Error> {
        Ok(matches!(self.run_one(Request::Revoke(name, token)).await?, Outcome::Revoked(true)))
    }

    async fn advance(&self, name: &Name, past: FencingToken) -> Result<(), Error> {
        self.run_one(Request::Advance(name, past)).await.map(drop)
    }

    async fn list(&self, prefix: &str, cursor: Option<&str>) -> Result<Page, Error> {
        let (connection, root) = (self.context.session.connection().await?, self.context.root());
        connection.catch_up(root).await?;
        let is_wanted = |name: &Name| name.starts_with(prefix) && Some(name.as_str()) > cursor;
        let mut names = BTreeSet::new();
        // A lock that only Curator has used has a queue and no record.
        for path in [root.as_str(), &root.records()] {
            match connection.call(connection.client.list_children(path)).await {
                Ok(nodes) => {
                    names.extend(nodes.iter().filter_map(|it| paths::decode(it)).filter(is_wanted));
                }
                Err(ZkError::NoNode) => {}
                Err(error) => return Err(connection.failed(path, error)),
            }
        }
        let lookup = |name| Lookup { name, ids: Vec::new(), expected: None };
        let lookups: Vec<_> = names.iter().take(PAGE).map(lookup).collect();
        let mut entries = Vec::new();
        for lookups in lookups.chunks(BATCH_SIZE) {
            for (queue, lookup) in connection.read(root, lookups).await?.into_iter().zip(lookups) {
                entries.push(queue.map(|queue| queue.status(lookup.name)));
            }
        }
        let next = lookups.last().filter(|_| names.len() > PAGE).map(|last| last.name.to_string());
        Page::of(entries, next)
    }

    async fn preflight(&self, name: &Name) -> Result<(), Error> {
        self.run_one(Request::Preflight(name)).await.map(drop)
    }

    async fn init(&self) -> Result<(), Error> {
        let connection = self.context.session.connection().await?;
        connection.forget_acl();
        connection.acl(self.context.root()).await.map(drop)
    }

    fn requirements(&self) -> Option<String> {
        let root = self.context.root().as_str();
        Some(format!(
            "# In zkCli.sh, once the parent exists. Every node under it gets the same ACL.\n\
             # For a digest login, write digest:USER:DIGEST:cdrwa instead.\n\
             create \"{root}\" \"\" sasl:leasehold:cdrw\n"
        ))
    }

    async fn wait(&self, claim: &Claim, holder: &Holder) -> Result<Wake, Error> {
        self.context.wait(claim, holder).await
    }

    /// A prefix is polled. It is no node of its own, so its watch would hear every write to the store.
    async fn watch(&self, scope: &Scope) -> Result<Option<Feed>, Error> {
        let Scope::Name(name) = scope else { return Ok(None) };
        self.context.feed(name).await.map(Some)
    }

    fn reconnect(&self, waited: Duration) {
        self.context.session.reconnect(waited);
    }
}

impl fmt::Display for ZooKeeperStore {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let config = &self.context.session.config;
        let scheme = if config.tls().is_some() { "zks" } else { "zk" };
        write!(f, "{scheme}://{}{}", config.servers.join(","), config.root.as_str())
    }
}

impl fmt::Debug for ZooKeeperStore {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("ZooKeeperStore").field(&self.to_string()).finish()
    }
}
