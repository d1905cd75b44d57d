//! The connection to the primary, which carries all of a store's requests.

use std::{
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    time::{Duration, Instant},
};

use lease_core::{Error, ErrorKind};
use tokio_postgres::types::{ToSql, Type};

use crate::{
    config::{Address, Settings},
    error::{classify, code, ends_connection},
    failover::Confirmations,
    hosts::Hosts,
    listen::Listening,
    reply::Reply,
    session::Session,
};

pub(crate) type Parameters<'a> = [(&'a (dyn ToSql + Sync), Type)];

pub(crate) struct Connection {
    pub(crate) hosts: Arc<Hosts>,
    pub(crate) address: Address,
    pub(crate) session: Session,
    /// How long it took to open, which says how long to wait for another.
    pub(crate) opened_in: Duration,
    pub(crate) confirmations: Confirmations,
    pub(crate) listening: Listening,
    is_abandoned: AtomicBool,
}

impl Connection {
    pub(crate) async fn open(hosts: &Arc<Hosts>) -> Result<Self, Error> {
        let began = Instant::now();
        let (address, session) = hosts.find_primary().await?;
        let (confirmations, listening, is_abandoned) = Default::default();
        let (hosts, opened_in) = (hosts.clone(), began.elapsed());
        Ok(Self { hosts, address, session, opened_in, confirmations, listening, is_abandoned })
    }

    pub(crate) fn settings(&self) -> &Settings {
        &self.hosts.settings
    }

    /// Makes the next request open another connection.
    pub(crate) fn abandon(&self) {
        self.is_abandoned.store(true, Relaxed);
    }

    pub(crate) fn is_usable(&self) -> bool {
        !self.is_abandoned.load(Relaxed) && !self.session.client.is_closed()
    }

    /// Runs statements that take no parameters, as one transaction.
    pub(crate) async fn execute(&self, sql: &str, lost: ErrorKind) -> Result<(), Error> {
        let sql = self.settings().table.adapt(sql);
        self.session.client.batch_execute(&sql).await.map_err(|error| self.failed(error, lost))
    }

    /// Calls one of the table's functions, in one round trip. `call` is its name, without the
    /// table's, and its arguments. The reply does not count until the primary is confirmed.
    pub(crate) async fn call(
        &self,
        call: &str,
        parameters: &Parameters<'_>,
        lost: ErrorKind,
    ) -> Result<Reply, Error> {
        let sql = format!("SELECT {}_{call}", self.settings().table.stem());
        let cancelled_before = self.session.cancelled_commits();
        let row = loop {
            match self.session.client.query_typed_one(&sql, parameters).await {
                // Another transaction won, as happens where the default isolation level is raised.
                Err(error) if matches!(code(&error), "40001" | "40P01") => {}
                answer => break answer,
            }
        };
        let lines = row.and_then(|row| row.try_get(0)).map_err(|error| self.failed(error, lost))?;
        if self.session.cancelled_commits() != cancelled_before {
            let why = "a commit was cancelled while it waited for a synchronous standby";
            return Err(Error::new(lost, why));
        }
        let reply = Reply::new(lines, lost)?;
        // Behind a pooler, any request can reach another server than the one before it did.
        if let Err(replaced) = self.hosts.check_timeline(reply.primary.timeline) {
            self.abandon();
            return Err(Error::new(lost, replaced.to_string()));
        }
        self.session.listeners.check_channel(&reply.channel);
        Ok(reply)
    }

    fn failed(&self, error: tokio_postgres::Error, lost: ErrorKind) -> Error {
        if ends_connection(&error) {
            self.abandon();
        }
        classify(error, lost, self.settings())
    }
}
