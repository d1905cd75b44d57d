//! One Redis or Valkey that clients do not take for durable.
//!
//! With default settings lost data excuses only a lost note or revoke: a server that has
//! forgotten waits out the horizon, and its tokens follow its clock.

use std::time::Duration;

use anyhow::Result;
use lease_core::async_trait;
use leasehold::redis::redis::InfoDict;

use super::{PASSWORD, Redis};
use crate::{
    servers::{Backend, Program, Requests, Server},
    torture::{Disk, Effect, Excuses, Kind, ServerFault},
};

/// The option for a horizon that is longer than some workers' TTLs, and shorter than others'.
pub(super) fn short_horizon(ttl: Duration) -> String {
    format!("max_ttl={}ms", (ttl * 2).as_millis())
}

/// What came of a flush of this many keys.
pub(super) fn flushed(keys: usize) -> Effect {
    Effect::new((keys > 0).then(|| format!("keys dropped: {keys}"))).excusing(Excuses::LOST_WRITES)
}

/// A server whose URL lacks `durable=true`, so it grants nothing until the horizon has passed.
#[derive(Debug)]
pub struct Standalone {
    redis: Redis,
    query: String,
    disk: Disk,
}

impl Standalone {
    /// A server that saves nothing, and a URL with no options.
    pub async fn start(program: Program) -> Result<Self> {
        Self::new(Redis::start_with(program, &[]).await?, String::new())
    }

    /// A server with a log that it never syncs. With a `ttl`, the URL sets a short horizon for it.
    pub(crate) async fn start_with_log(program: Program, ttl: Option<Duration>) -> Result<Self> {
        let redis = Redis::start_with(program, &["--appendonly", "yes", "--appendfsync", "no"]);
        let query = ttl.map(|ttl| format!("?{}", short_horizon(ttl)));
        Self::new(redis.await?, query.unwrap_or_default())
    }

    fn new(redis: Redis, query: String) -> Result<Self> {
        Ok(Self { redis, query, disk: Disk::new("appendonlydir")? })
    }
}

#[async_trait]
impl Backend for Standalone {
    fn server(&self) -> &Server {
        &self.redis.server
    }

    fn url_via(&self, address: &str) -> String {
        format!("redis://:{PASSWORD}@{address}{}", self.query)
    }

    /// The server also counts what scripts call, so this names the commands that clients send.
    async fn requests(&self) -> Result<Requests> {
        let stats: InfoDict = self.redis.command(&["INFO", "commandstats"]).await?;
        let calls = |command| {
            let line: String = stats.get(&format!("cmdstat_{command}"))?;
            line.strip_prefix("calls=")?.split(',').next()?.parse::<u64>().ok()
        };
        let all = ["eval", "evalsha"].into_iter().filter_map(calls).sum();
        Ok(Requests { all, polls: 0, sets: calls("set").unwrap_or(0) })
    }

    async fn back_up(&self) -> Result<()> {
        self.disk.save(&self.redis.server).await
    }

    async fn inject(&self, fault: &ServerFault<'_>) -> Result<Effect> {
        let (server, probe) = (&self.redis.server, || self.redis.command::<usize>(&["DBSIZE"]));
        if fault.planned.kind == Kind::Flush {
            let keys = probe().await?;
            return self.redis.command(&["FLUSHALL"]).await.map(|()| flushed(keys));
        }
        let damage = self.disk.damage(server, fault.planned.kind);
        let effect = fault.outage("the server", &[server], probe(), damage).await?;
        server.wait_until(probe).await?;
        let lost = matches!(fault.planned.kind, Kind::Wipe | Kind::Restore);
        Ok(if lost { effect.excusing(Excuses::LOST_WRITES) } else { effect })
    }
}
