//! The faults of Redis under Sentinel or as a cluster. Lost data excuses only a lost note or revoke.

use std::{fs, net::SocketAddr, path::PathBuf, time::Duration};

use anyhow::Result;
use futures_util::future::try_join_all;
use lease_core::async_trait;
use tokio::time::{Instant, sleep, timeout};

use super::{
    Failover, Member, PASSWORD, REDIS, Replicated,
    standalone::{flushed, short_horizon},
};
use crate::{
    servers::{Backend, Rules, Server},
    torture::{Disk, Effect, Excuses, Kind, ServerFault, Topology},
};

/// A Sentinel that has been stalled does nothing for 30 s.
const PROMOTION: Duration = Duration::from_secs(45);

pub(crate) struct Deployment {
    redis: Replicated,
    url: String,
    disk: Disk,
}

impl Deployment {
    /// If `naive`, the URL is what `worker::naive` takes.
    pub(crate) async fn start(topology: Topology, ttl: Duration, naive: bool) -> Result<Self> {
        let (failover, secure) = match topology {
            Topology::RedisSentinel => (Failover::Sentinel, false),
            Topology::RedisSentinelTls => (Failover::Sentinel, true),
            Topology::RedisCluster => (Failover::Cluster, false),
            _ => (Failover::Cluster, true),
        };
        let redis = Replicated::start(REDIS, failover, secure).await?;
        let mut url = format!("{}&{}", redis.url(), short_horizon(ttl));
        if secure {
            fs::write(password_file(&redis), "PASSWORD")?;
            url = url.replace(":PASSWORD@", "@");
            url += &format!("&password_file={}", password_file(&redis).display());
        } else if naive {
            let shard = try_join_all(redis.shard.iter().map(|m| redis.unprotected_url(m))).await?;
            url = format!("redis://:{PASSWORD}@{} {}", redis.others[0].address(), shard.join(" "));
        }
        Ok(Self { redis, url, disk: Disk::new("appendonlydir")? })
    }

    /// The primary's index in the shard. It retries, because a failover that was under way can leave
    /// one attempt waiting on a server that is no longer the primary.
    async fn settle(&self) -> Result<usize> {
        loop {
            if let Ok(settled) = timeout(Duration::from_secs(10), self.redis.settle()).await {
                return settled;
            }
        }
    }

    /// Waits for one of the `old` primary's replicas to be promoted, and for a new holder's turn.
    async fn promotion(&self, old: usize, fault: &ServerFault<'_>) -> Option<String> {
        let gives_up = Instant::now() + PROMOTION;
        while Instant::now() < gives_up {
            for standby in [1, 2].map(|n| (old + n) % 3) {
                let info =
                    self.redis.shard[standby].command::<String>(&["INFO", "replication"]).await;
                if info.is_ok_and(|info| info.contains("role:master")) {
                    sleep(fault.ttl * 3).await;
                    return Some(format!("server {standby} replaced server {old}"));
                }
            }
            sleep(Duration::from_millis(250)).await;
        }
        None
    }

    async fn one_goes_down(&self, primary: usize, fault: &ServerFault<'_>) -> Result<Effect> {
        let n = fault.one_of_three(primary);
        let (member, who) =
            (&self.redis.shard[n], if n == primary { "the primary" } else { "a replica" });
        let meanwhile = async {
            if n == primary && fault.is_long() {
                self.promotion(primary, fault).await;
            }
            self.disk.damage(&member.server, fault.planned.kind).await
        };
        fault.outage(who, &[&member.server], ping(member), meanwhile).await
    }

    async fn all_go_down(
        &self,
        who: &str,
        members: &[&Member],
        fault: &ServerFault<'_>,
    ) -> Result<Effect> {
        let servers: Vec<_> = members.iter().map(|member| &member.server).collect();
        let meanwhile = async {
            if fault.planned.kind == Kind::NewCa {
                return self.redis.issue_certificates();
            }
            let damage = servers.iter().map(|server| self.disk.damage(server, fault.planned.kind));
            try_join_all(damage).await.map(drop)
        };
        fault.outage(who, &servers, ping(members[0]), meanwhile).await
    }

    /// Cuts off the primary, a replica and the holder. The other workers reach both sides.
    async fn strand(&self, old: usize, fault: &ServerFault<'_>) -> Result<Effect> {
        let [primary, replica, standby] = [0, 1, 2].map(|n| &self.redis.shard[(old + n) % 3]);
        let rest: Vec<_> = self.redis.others.iter().chain([standby]).collect();
        let addresses: Result<Vec<_>, _> = rest.iter().map(|m| m.address().parse()).collect();
        fault.holder.cut_off(&addresses?).await?;
        cut(&[primary, replica], &rest).await?;
        let proof = self.promotion(old, fault).await;
        cut(&[primary, replica], &[]).await?;
        fault.holder.heal().await?;
        Ok(Effect::new(proof))
    }

    /// Cuts the primary off from its replicas and then kills it, so acknowledged grants are lost.
    async fn cut_replication(&self, old: usize, fault: &ServerFault<'_>) -> Result<Effect> {
        let [primary, replicas @ ..] = [0, 1, 2].map(|n| &self.redis.shard[(old + n) % 3]);
        cut(&[primary], &replicas).await?;
        sleep(fault.planned.lasts).await;
        primary.server.kill().await?;
        let proof = self.promotion(old, fault).await;
        cut(&[primary], &[]).await?;
        primary.server.start().await?;
        Ok(Effect::new(proof))
    }

    /// The workers' file changes last, so for a while they are refused.
    async fn change_password(&self, fault: &ServerFault<'_>) -> Result<Effect> {
        let password = format!("{:x}", fault.planned.rng().u64(..));
        let change = async |member: &Member| {
            let new = format!(">{password}");
            member.command::<()>(&["ACL", "SETUSER", "leasehold", "resetpass", &new]).await?;
            if member.command::<()>(&["CONFIG", "REWRITE"]).await.is_err() {
                member.command::<()>(&["SENTINEL", "FLUSHCONFIG"]).await?;
            }
            member.command::<usize>(&["CLIENT", "KILL", "USER", "leasehold"]).await
        };
        let changes = self.redis.members().map(|m| m.server.wait_until(|| change(m)));
        let closed: usize = try_join_all(changes).await?.into_iter().sum();
        sleep(fault.planned.lasts).await;
        fs::write(password_file(&self.redis), &password)?;
        Ok(Effect::new((closed > 0).then(|| format!("connections closed: {closed}"))))
    }
}

fn password_file(redis: &Replicated) -> PathBuf {
    redis.dir().join("password")
}

async fn ping(member: &Member) -> Result<()> {
    member.command(&["PING"]).await
}

async fn cut(members: &[&Member], from: &[&Member]) -> Result<()> {
    let rules = Rules::cut(&from.iter().map(|member| member.ip).collect::<Vec<_>>());
    for member in members {
        member.server.firewall().await?.set(&rules).await?;
    }
    Ok(())
}

#[async_trait]
impl Backend for Deployment {
    fn server(&self) -> &Server {
        &self.redis.shard[0].server
    }

    /// Clients discover their servers, so no proxy can stand in between.
    fn url_via(&self, _: &str) -> String {
        self.url.clone()
    }

    fn proxied(&self) -> Result<Option<Vec<SocketAddr>>> {
        Ok(None)
    }

    async fn back_up(&self) -> Result<()> {
        self.disk.save(&self.redis.shard[0].server).await
    }

    async fn inject(&self, fault: &ServerFault<'_>) -> Result<Effect> {
        let (redis, primary) = (&self.redis, self.settle().await?);
        let all: Vec<_> = redis.members().collect();
        let effect = match fault.planned.kind {
            Kind::Failover => {
                redis.others[0].server.wait_until(|| redis.fail_over((primary + 1) % 3)).await?;
                Effect::new(self.promotion(primary, fault).await)
            }
            Kind::Flush => {
                let keys = redis.shard[primary].command(&["DBSIZE"]).await?;
                redis.shard[primary].command(&["FLUSHALL"]).await.map(|()| flushed(keys))?
            }
            Kind::Strand => self.strand(primary, fault).await?,
            Kind::ReplicationCut => self.cut_replication(primary, fault).await?,
            Kind::Restore => self.all_go_down("the shard", &all[..3], fault).await?,
            Kind::QuorumLoss => self.all_go_down("three voters", &all[3..], fault).await?,
            Kind::NewCa => self.all_go_down("the deployment", &all, fault).await?,
            Kind::NewCredentials => self.change_password(fault).await?,
            _ => self.one_goes_down(primary, fault).await?,
        };
        self.settle().await?;
        // The others can end in a failover to a replica that lacks the latest writes.
        let is_kept = matches!(fault.planned.kind, Kind::QuorumLoss | Kind::NewCredentials);
        Ok(if is_kept { effect } else { effect.excusing(Excuses::LOST_WRITES) })
    }
}
