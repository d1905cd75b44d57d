//! One connection to one server.

use std::{
    future::{pending, poll_fn},
    pin::pin,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    time::Duration,
};

use lease_core::{Clock, Error, ErrorKind, Moment};
use parking_lot::Mutex;
use spawns_core::{Spawn, Task};
use tokio_util::{sync::CancellationToken, task::AbortOnDropHandle};
use zookeeper_client::{Acl, Acls, Client, Connector, CreateMode, Error as ZkError, Permission};

use crate::{error::classify, paths::Root};

/// A name that stays forbidden must not make every request a new connection.
const LOGIN_INTERVAL: Duration = Duration::from_secs(1);

pub(crate) struct Connection {
    pub(crate) client: Client,
    /// Which of the configured servers it is.
    pub(crate) server: usize,
    /// It is cancelled once the connection has broken or been replaced.
    pub(crate) closed: CancellationToken,
    /// When the server last answered.
    answered: Mutex<Moment>,
    /// When the latest request was sent that the leader answered.
    confirmed: Mutex<Moment>,
    /// When it was opened, which also tells it from the session's other connections.
    pub(crate) opened: Moment,
    /// Whether the URL has a login, which must then own a path that this creates.
    has_login: bool,
    was_refused: AtomicBool,
    acl: Mutex<Option<Arc<[Acl]>>>,
    _task: AbortOnDropHandle<()>,
}

/// Takes the task that the client library would spawn.
#[derive(Default)]
struct Spawned(Mutex<Option<Task>>);

impl Spawn for Spawned {
    fn spawn(&self, task: Task) {
        *self.0.lock() = Some(task);
    }
}

impl Connection {
    /// Connects once. The library has no setting that stops it from reconnecting, even after its client
    /// is dropped, and it would take the session away from our next connection. So its task runs here,
    /// and only until the connection breaks.
    pub(crate) async fn open(
        connector: Connector,
        address: &str,
        server: usize,
        has_login: bool,
    ) -> Result<Self, ZkError> {
        let (spawned, began) = (Spawned::default(), Clock::system().now());
        let mut connect = pin!(connector.with_detached().with_fail_eagerly().connect(address));
        let client = poll_fn(|context| {
            let _scope = spawns_core::enter(&spawned);
            connect.as_mut().poll(context)
        })
        .await?;

        let task = spawned.0.lock().take().ok_or(ZkError::ClientClosed)?;
        let (closed, mut state) = (CancellationToken::new(), client.state_watcher());
        let (mut serve, close) = (Box::into_pin(task.future), closed.clone());
        let task = AbortOnDropHandle::new(tokio::spawn(async move {
            let closes = close.drop_guard_ref();
            tokio::select! {
                biased;
                () = close.cancelled() => {}
                _ = state.changed() => {}
                () = &mut serve => {}
            }
            drop(closes);
            // A watcher panics if the library's task is dropped before it.
            pending().await
        }));
        let (opened, (was_refused, acl)) = (Clock::system().now(), Default::default());
        let (answered, confirmed) = (Mutex::new(opened), Mutex::new(began));
        Ok(Self {
            client,
            server,
            closed,
            answered,
            confirmed,
            opened,
            has_login,
            was_refused,
            acl,
            _task: task,
        })
    }

    /// Waits for the answer to a request.
    pub(crate) async fn call<T, E: From<ZkError>>(
        &self,
        request: impl Future<Output = Result<T, E>>,
    ) -> Result<T, E> {
        tokio::select! {
            biased;
            answer = request => {
                *self.answered.lock() = Clock::system().now();
                answer
            }
            () = self.closed.cancelled() => Err(ZkError::ConnectionLoss.into()),
        }
    }

    /// [`classify`], and gives up a connection that a new one could do better than.
    pub(crate) fn failed(&self, path: &str, error: ZkError) -> Error {
        if matches!(error, ZkError::SessionMoved | ZkError::ConnectionLoss) {
            self.closed.cancel();
        } else if error == ZkError::NoAuth {
            self.was_refused.store(true, Relaxed);
        }
        classify(path, error)
    }

    /// Answers come in order, so a connection that gives any is slow, and not hung.
    pub(crate) fn has_answered_within(&self, time: Duration) -> bool {
        Clock::system().now() - *self.answered.lock() < time
    }

    pub(crate) fn confirm(&self, sent: Moment) {
        let mut confirmed = self.confirmed.lock();
        *confirmed = sent.max(*confirmed);
    }

    /// Whether the session is sure to outlast this TTL, counted from a write that it makes now.
    ///
    /// A follower tells the leader only later that it has heard from a session, and may die first. So
    /// half of the timeout is kept for that delay, and for the pause that [`Self::is_stale`] allows.
    pub(crate) fn outlasts(&self, ttl: Duration) -> bool {
        ttl * 2 <= self.client.session_timeout()
    }

    /// Whether the leader may not have heard of the session for long, as after a stall of this process.
    pub(crate) fn is_stale(&self) -> bool {
        Clock::system().now() - *self.confirmed.lock() > self.client.session_timeout() / 4
    }

    /// Whether to log in again, with the password as its file has it by now.
    pub(crate) fn needs_new_login(&self) -> bool {
        self.was_refused.load(Relaxed) && Clock::system().now() - self.opened > LOGIN_INTERVAL
    }

    pub(crate) fn session(&self) -> i64 {
        self.client.session_id().0
    }

    /// The ACL for new nodes, which is the root's, since ZooKeeper passes none on. This creates the
    /// root if it is missing.
    pub(crate) async fn acl(&self, root: &Root) -> Result<Arc<[Acl]>, Error> {
        if let Some(acl) = self.acl.lock().clone() {
            return Ok(acl);
        }
        let (client, path, records) = (&self.client, root.as_str(), root.records());
        let failed = |error| self.failed(path, error);
        let has_records = self.call(client.check_stat(&records)).await.map_err(failed)?.is_some();
        let mut found = self.call(client.get_acl(path)).await;
        if found == Err(ZkError::NoNode) {
            // The server refuses the creator's ACL to a client that has not logged in.
            let made = match self.create(path, Acls::creator_all()).await {
                Err(ZkError::InvalidAcl) if self.has_login => {
                    let why = format!(
                        "the server does not count the login, so anyone could use {path}; set up \
                         SASL on the server, or create the path yourself"
                    );
                    return Err(Error::new(ErrorKind::Setup, why));
                }
                Err(ZkError::InvalidAcl) => self.create(path, Acls::anyone_all()).await,
                made => made,
            };
            made.map_err(failed)?;
            found = self.call(client.get_acl(path)).await;
        }
        let acl: Arc<[Acl]> = found.map_err(failed)?.0.into();
        let is_masked = |entry: &Acl| entry.scheme() == "digest" && entry.id().ends_with(":x");
        if acl.iter().any(is_masked) {
            let admin = Permission::ADMIN;
            let why = format!("this login needs {admin} on {path}, to copy the digests in its ACL");
            return Err(Error::new(ErrorKind::Denied, why));
        }
        if !has_records {
            self.create(&records, Acls::new(&acl)).await.map_err(failed)?;
        }
        Ok(self.acl.lock().insert(acl).clone())
    }

    /// The root may have been deleted.
    pub(crate) fn forget_acl(&self) {
        *self.acl.lock() = None;
    }

    async fn create(&self, path: &str, acls: Acls<'_>) -> Result<(), ZkError> {
        self.call(self.client.mkdir(path, &CreateMode::Persistent.with_acls(acls))).await
    }
}
