//! What every request to a store goes through: a limit, a timeout, retries, and context for errors.

use std::{
    sync::atomic::{AtomicU64, Ordering::Relaxed},
    time::Duration,
};

use parking_lot::Mutex;
use tokio::sync::Semaphore;

use crate::{
    Client, Error, ErrorKind, Options,
    clock::nanos,
    engine::{Access, Reply, Retry},
    meter,
};

/// How many requests may be in flight at once. Renewals and batches have limits of their own, so no
/// flood of other requests gets ahead of them.
const IN_FLIGHT: usize = 64;
/// The most that a slow store can stretch a timeout to.
const LONGEST_STRETCH: Duration = Duration::from_mins(1);

/// What a client's requests share.
pub(crate) struct Requests {
    in_flight: Semaphore,
    login: Mutex<Access>,
    /// How many nanoseconds the slowest of the recent answers took. Every request reads it, so it has
    /// no lock.
    latency: AtomicU64,
}

impl Default for Requests {
    fn default() -> Self {
        let (login, latency) = Default::default();
        Self { in_flight: Semaphore::new(IN_FLIGHT), login, latency }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Op {
    Acquire,
    Wait,
    Renew,
    Release,
    Read,
    List,
    WriteNote,
    Revoke,
    Advance,
    Preflight,
    Health,
}

impl Op {
    fn verb(self) -> &'static str {
        match self {
            Self::Acquire => "acquire lease",
            Self::Wait => "wait for lease",
            Self::Renew => "renew lease",
            Self::Release => "release lease",
            Self::Read => "read lease",
            Self::List => "list the leases that start with",
            Self::WriteNote => "write the note of lease",
            Self::Revoke => "revoke lease",
            Self::Advance => "advance lease",
            Self::Preflight => "use lease",
            Self::Health => "check",
        }
    }

    /// What silence means.
    fn unanswered(self) -> ErrorKind {
        match self {
            Self::Wait | Self::Read | Self::List | Self::Preflight | Self::Health => {
                ErrorKind::Unavailable
            }
            _ => ErrorKind::Indeterminate,
        }
    }
}

pub(crate) fn still_queued(timeout: Duration) -> Error {
    let why = format!("this client's earlier requests were still queued after {timeout:.1?}");
    Error::new(ErrorKind::Unavailable, why)
}

impl Client {
    pub(crate) fn explain(&self, op: Op, name: &str, error: Error) -> Error {
        error.in_context(|| match op {
            Op::Health => format!("cannot {} {self}", op.verb()),
            _ => format!("cannot {} {name:?} on {self}", op.verb()),
        })
    }

    /// Counts the outcome of a request. An error gets its context, and is made transient if a
    /// rotation of the credentials would explain it.
    pub(crate) fn received<T>(&self, op: Op, name: &str, reply: Reply<T>) -> Reply<T> {
        let Reply { sent, result } = reply;
        meter::request(op, result.as_ref().err(), sent, self.clock());
        let result = result.map_err(|mut error| {
            let is_refusal = matches!(error.kind(), ErrorKind::Denied | ErrorKind::Setup);
            if is_refusal && error.is_about_login() {
                error = self.requests().login.lock().refused(error, self.clock().now());
            }
            self.explain(op, name, error)
        });
        Reply { sent, result }
    }

    /// `timeout`, or more if the store has lately needed more than half of that.
    pub(crate) fn stretch(&self, timeout: Duration) -> Duration {
        let latency = Duration::from_nanos(self.requests().latency.load(Relaxed));
        timeout.max((latency * 2).min(LONGEST_STRETCH))
    }

    /// Notes a success, which shows that the login works and how slow the store is.
    pub(crate) fn answered_in(&self, took: Duration) {
        self.requests().login.lock().accepted();
        let took = nanos(took);
        self.requests().latency.update(Relaxed, Relaxed, |latency| took.max(latency / 8 * 7));
    }

    /// Gives up on the connection of a request that got no answer, and returns the error for it.
    pub(crate) fn timed_out(&self, op: Op, timeout: Duration) -> Error {
        self.store().reconnect(timeout);
        Error::new(op.unanswered(), format!("no answer in {timeout:.1?}"))
    }

    /// Sends one request. The wait for a turn, and the request itself, get `timeout` each.
    pub(crate) async fn send<T>(
        &self,
        op: Op,
        timeout: Duration,
        request: impl Future<Output = Result<T, Error>>,
    ) -> Reply<T> {
        let clock = self.clock();
        match clock.timeout_at(clock.now() + timeout, self.requests().in_flight.acquire()).await {
            Some(_turn) => self.send_now(op, timeout, request).await,
            None => Reply { sent: clock.now(), result: Err(still_queued(timeout)) },
        }
    }

    pub(crate) async fn send_now<T>(
        &self,
        op: Op,
        timeout: Duration,
        request: impl Future<Output = Result<T, Error>>,
    ) -> Reply<T> {
        let (clock, sent) = (self.clock(), self.clock().now());
        let answer = clock.timeout_at(sent + timeout, request).await;
        let result = answer.unwrap_or_else(|| Err(self.timed_out(op, timeout)));
        // A store can answer these without logging in.
        if result.is_ok() && !matches!(op, Op::Release | Op::Health) {
            // Anything beyond the timeout was a stall of this process.
            self.answered_in((clock.now() - sent).min(timeout));
        }
        Reply { sent, result }
    }

    /// Sends an idempotent request that belongs to no handle, with a few retries.
    pub(crate) async fn call<T, F: Future<Output = Result<T, Error>>>(
        &self,
        op: Op,
        name: &str,
        request: impl Fn() -> F,
    ) -> Result<T, Error> {
        let retry = Retry::new(Options::DEFAULT_REQUEST_TIMEOUT, Options::DEFAULT_TTL / 2);
        self.call_with(retry, op, name, request).await
    }

    pub(crate) async fn call_with<T, F: Future<Output = Result<T, Error>>>(
        &self,
        retry: Retry,
        op: Op,
        name: &str,
        request: impl Fn() -> F,
    ) -> Result<T, Error> {
        let request = |timeout| {
            let reply = self.send(op, timeout, request());
            async move { self.received(op, name, reply.await) }
        };
        self.retrying(retry, request).await
    }

    /// Repeats an idempotent request a few times, for a caller who is waiting for the answer.
    pub(crate) async fn retrying<T, F: Future<Output = Reply<T>>>(
        &self,
        mut retry: Retry,
        mut request: impl FnMut(Duration) -> F,
    ) -> Result<T, Error> {
        loop {
            let Reply { sent, result } = request(self.stretch(retry.timeout())).await;
            let error = match result {
                Ok(answer) => return Ok(answer),
                Err(error) => retry.failed(sent, error),
            };
            if retry.is_final(&error, self.clock().now()) {
                return Err(error);
            }
            self.clock().sleep(retry.pause()).await;
        }
    }
}
