use std::{fmt, sync::Arc, time::Duration};

use etcd_client::{Client, Compare, CompareOp, Txn, TxnOp};
use lease_core::{
    Error,
    ErrorKind::Unavailable,
    FencingToken, Holder, Name, Note, Status, Store, async_trait,
    store::{
        Answer, Claim, Claimed, Feed, NoteWrite, Operation, Page, Renewal, Scope, Terms, Wake,
    },
};

use crate::{
    EtcdConfig, batch, config,
    connection::{Read, Source},
    context::Context,
    keys::Keys,
    leases::Place,
    record::State,
};

/// Leases on an etcd cluster, over one connection, which is opened on first use.
pub struct EtcdStore(Arc<Context>);

impl EtcdStore {
    /// A store for `etcd[s]://[USER:PASSWORD@]HOST[:PORT],...[?OPTIONS]`. It reads the files that
    /// the URL names, and does not connect.
    pub fn from_url(url: &str) -> Result<Self, Error> {
        let (endpoints, config) = config::parse(url)?;
        Ok(Self::new(Source::Url(endpoints), config))
    }

    /// A store that shares the application's client, whose connections it cannot replace. Give that
    /// client `with_keep_alive`, so that it notices one that hangs, `with_require_leader` and, if it
    /// logs in, `with_auto_token_refresh`.
    pub fn from_client(client: &Client, config: EtcdConfig) -> Self {
        Self::new(Source::Application(Box::new(client.clone())), config)
    }

    fn new(source: Source, config: EtcdConfig) -> Self {
        Self(Context::new(source, config))
    }

    /// Whether the claim has a key that can still be relied on.
    fn has_key(&self, claim: &Claim) -> bool {
        self.0.table.lock().key(claim.id).is_some()
    }

    /// Reads `name`, and sends the write that `decide` makes of it, if any. It starts again if that
    /// write's condition fails, which means that someone else's went through.
    async fn update<T>(
        &self,
        name: &Name,
        decide: impl Fn(&State) -> Result<(T, Option<Txn>), Error>,
    ) -> Result<T, Error> {
        let call = self.0.call().await?;
        let (etcd, keys) = (&call.etcd, call.keys(name));
        loop {
            let state = State::take(keys.clone(), &mut etcd.read(State::reads(&keys)).await?)?;
            let (answer, write) = decide(&state)?;
            let Some(write) = write else { return Ok(answer) };
            if etcd.write(write).await?.succeeded {
                return Ok(answer);
            }
        }
    }
}

#[async_trait]
impl Store for EtcdStore {
    async fn claim(&self, claim: &Claim, terms: &Terms) -> Result<Claimed, Error> {
        self.0.call().await?.claim(&[(claim, terms)]).await.remove(0)
    }

    async fn renew(&self, claim: &Claim) -> Result<Renewal, Error> {
        if !self.has_key(claim) {
            return Ok(Renewal::Gone);
        }
        self.0.call().await?.renew(&[claim]).await.remove(0)
    }

    async fn release(&self, claim: &Claim, unsettled: bool) -> Result<(), Error> {
        if !self.0.withdraw(claim, unsettled) {
            return Ok(());
        }
        self.0.call().await?.leave(&[claim.id]).await.remove(0)
    }

    fn batch_size(&self) -> usize {
        batch::SIZE
    }

    async fn batch(&self, operations: &[Operation]) -> Result<Vec<Result<Answer, Error>>, Error> {
        Ok(self.0.call().await?.batch(operations).await)
    }

    async fn read(&self, name: &Name) -> Result<Status, Error> {
        self.update(name, |state| Ok((state.status(name)?, None))).await
    }

    async fn holder(&self, name: &Name) -> Result<Option<Holder>, Error> {
        let (call, keys) = (self.0.call().await?, Keys::new(&self.0.config.prefix, name));
        let mut reply = call.etcd.read(State::reads(&keys)).await?;
        self.0.rivals.holder(name, &State::take(keys, &mut reply)?, reply.term)
    }

    async fn write_note(&self, claim: &Claim, note: &Note) -> Result<NoteWrite, Error> {
        if !self.has_key(claim) {
            return Ok(NoteWrite::Gone);
        }
        self.0.call().await?.write_note(claim, note).await
    }

    async fn revoke(&self, name: &Name, token: FencingToken) -> Result<bool, Error> {
        self.update(name, |state| {
            if let Some(front) = &state.front
                && let Some(mut contender) = front.contender.clone()
                && state.token(front)? == token
            {
                contender.revoked = true;
                return Ok((true, Some(front.rewrite(&contender))));
            }
            Ok((false, None))
        })
        .await
    }

    async fn advance(&self, name: &Name, past: FencingToken) -> Result<(), Error> {
        self.update(name, |state| Ok(((), state.advanced(past).map(|new| state.rewrite(&new)))))
            .await
    }

    async fn list(&self, prefix: &str, cursor: Option<&str>) -> Result<Page, Error> {
        self.0.call().await?.list(prefix, cursor).await
    }

    async fn preflight(&self, name: &Name) -> Result<(), Error> {
        let call = self.0.call().await?;
        let keys = call.keys(name);
        let entry = keys.entry(Place { lease: 1, slot: None });
        // etcd checks the role and the quota for both branches, and commits the whole to its log.
        let txn = Txn::new()
            .when([Compare::version(&*keys.record, CompareOp::Less, 0)])
            .and_then([TxnOp::put(entry, "", None), TxnOp::put(&*keys.record, "", None)])
            .or_else(Read::in_txn(State::reads(&keys)));
        let mut reply = call.etcd.transact(txn, Unavailable).await?;
        State::take(keys, &mut reply)?.holder().map(drop)
    }

    fn requirements(&self) -> Option<String> {
        let keys = match &*self.0.config.prefix {
            "" => "--from-key leasehold readwrite ''".into(),
            prefix => {
                format!("--prefix leasehold readwrite -- '{}'", prefix.replace('\'', r"'\''"))
            }
        };
        Some(format!(
            "etcdctl role add leasehold\n\
             etcdctl role grant-permission {keys}\n\
             etcdctl user add leasehold:PASSWORD\n\
             etcdctl user grant-role leasehold leasehold\n"
        ))
    }

    async fn wait(&self, claim: &Claim, holder: &Holder) -> Result<Wake, Error> {
        if !self.has_key(claim) {
            return Ok(Wake::Poll(Wake::POLL_INTERVAL));
        }
        self.0.call().await?.wait(claim, holder).await
    }

    async fn watch(&self, scope: &Scope) -> Result<Option<Feed>, Error> {
        self.0.call().await?.feed(scope).await
    }

    fn reconnect(&self, waited: Duration) {
        self.0.link.retire(waited);
    }
}

impl fmt::Display for EtcdStore {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.0.source {
            Source::Url(endpoints) => write!(f, "etcd at {}", endpoints.addresses.join(",")),
            Source::Application(_) => f.write_str("etcd through the application's client"),
        }
    }
}

impl fmt::Debug for EtcdStore {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("EtcdStore")
            .field("at", &self.to_string())
            .field("config", &self.0.config)
            .finish_non_exhaustive()
    }
}
