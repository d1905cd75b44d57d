//! A primary and a replica behind one endpoint, as hosted services run Redis. The test plays the
//! service: it promotes the replica and moves the endpoint.

use std::{
    sync::atomic::{AtomicUsize, Ordering::SeqCst},
    time::Duration,
};

use anyhow::{Result, ensure};
use futures_util::future::try_join_all;
use lease_conformance::wire::{Proxy, Wire};
use lease_core::async_trait;
use tokio::time::sleep;

use super::{
    Member, PASSWORD, REDIS,
    replicated::{BLIND_USER, blind_url},
    standalone::{flushed, short_horizon},
};
use crate::{
    servers::{Backend, Program, Server, free_port},
    torture::{Disk, Effect, Excuses, Kind, ServerFault},
};

/// Two servers and their endpoint.
#[derive(Debug)]
pub struct Hosted {
    members: Vec<Member>,
    primary: AtomicUsize,
    endpoint: Proxy,
    is_cluster: bool,
    is_blind: bool,
    options: String,
    disk: Disk,
}

impl Hosted {
    /// Starts both, as a cluster of one shard if `is_cluster`. The URL has these `options`.
    pub async fn start(program: Program, is_cluster: bool, options: &str) -> Result<Self> {
        let mut members = try_join_all((0..2).map(|_| Member::prepare(program, None))).await?;
        let (buses, user) = ([free_port(), free_port()], BLIND_USER[2..].join(" "));
        for (member, bus) in members.iter_mut().zip(buses) {
            let mut config = format!(
                "user {user}\nmasterauth {PASSWORD}\nsave \"\"\nappendonly yes\nappendfsync no\n\
                 repl-diskless-sync-delay 0\nrepl-ping-replica-period 1"
            );
            if is_cluster {
                config += &format!("\ncluster-enabled yes\ncluster-port {bus}");
            }
            member.run(config, &[]).await?;
        }
        let endpoint = Proxy::start(members[0].address(), Wire::default()).await?;
        let (primary, disk) = (AtomicUsize::new(0), Disk::new("appendonlydir")?);
        let options = options.into();
        let hosted =
            Self { members, primary, endpoint, is_cluster, is_blind: false, options, disk };
        if is_cluster {
            hosted.form_cluster(buses[1]).await?;
        }
        hosted.attach_replica().await?;
        Ok(hosted)
    }

    /// If `naive`, the workers cannot see a failover.
    pub(crate) async fn start_for_torture(ttl: Duration, naive: bool) -> Result<Self> {
        let hosted = Self::start(REDIS, false, &short_horizon(ttl)).await?;
        Ok(Self { is_blind: naive, ..hosted })
    }

    /// The server that the endpoint leads to.
    pub fn primary(&self) -> &Member {
        &self.members[self.primary.load(SeqCst)]
    }

    /// The other one.
    pub fn replica(&self) -> &Member {
        &self.members[1 - self.primary.load(SeqCst)]
    }

    /// Promotes the replica and moves the endpoint. The old primary is not told, and keeps its clients.
    pub async fn promote(&self) -> Result<()> {
        let words = if self.is_cluster {
            ["CLUSTER", "FAILOVER", "TAKEOVER"]
        } else {
            ["REPLICAOF", "NO", "ONE"]
        };
        self.replica().command::<()>(&words).await?;
        self.primary.fetch_xor(1, SeqCst);
        self.endpoint.redirect(self.primary().address());
        Ok(())
    }

    /// Makes the replica stop following, so that a promotion loses the writes from now on.
    pub async fn detach_replica(&self) -> Result<()> {
        self.replica().command(&["REPLICAOF", "127.0.0.1", &free_port().to_string()]).await
    }

    /// Makes the other server follow the primary, and waits until it has caught up.
    pub async fn attach_replica(&self) -> Result<()> {
        let (primary, replica) = (self.primary(), self.replica());
        let follow = || async {
            if self.is_cluster {
                let id: String = primary.command(&["CLUSTER", "MYID"]).await?;
                return replica.command::<()>(&["CLUSTER", "REPLICATE", &id]).await;
            }
            let (ip, port) = (primary.ip.to_string(), primary.server.port().to_string());
            replica.command(&["REPLICAOF", &ip, &port]).await
        };
        replica.server.wait_until(follow).await?;
        replica.until(&["INFO", "replication"], "master_link_status:up", 1).await?;
        primary.until(&["INFO", "replication"], "state=online", 1).await
    }

    async fn form_cluster(&self, replicas_bus: u16) -> Result<()> {
        let (primary, replica) = (self.primary(), self.replica());
        primary.command::<()>(&["CLUSTER", "ADDSLOTSRANGE", "0", "16383"]).await?;
        let [ip, port, bus] =
            [replica.ip.to_string(), replica.server.port().to_string(), replicas_bus.to_string()];
        primary.command::<()>(&["CLUSTER", "MEET", &ip, &port, &bus]).await?;
        let met = || async {
            ensure!(
                replica.knows(primary).await? && primary.knows(replica).await?,
                "they have not met"
            );
            Ok(())
        };
        replica.server.wait_until(met).await?;
        primary.until(&["CLUSTER", "INFO"], "cluster_state:ok", 1).await
    }

    /// Leaves some of the clients on the old primary, and makes the others find the new one.
    async fn strand(&self, fault: &ServerFault<'_>) -> Result<Effect> {
        self.detach_replica().await?;
        sleep(fault.planned.lasts / 4).await;
        self.promote().await?;
        let (old, mut rng) = (self.replica(), fault.planned.rng());
        let clients: String = old.command(&["CLIENT", "LIST", "TYPE", "pubsub"]).await?;
        let ids = clients.lines().filter_map(|line| line.strip_prefix("id=")?.split(' ').next());
        let (cut, kept): (Vec<_>, Vec<_>) = ids.partition(|_| rng.bool());
        for id in cut {
            old.command::<()>(&["CLIENT", "KILL", "ID", id]).await?;
        }
        // The new primary waits for the horizon, and five seconds more.
        sleep(fault.ttl * 4 + Duration::from_secs(5)).await;
        Ok(Effect::new(
            (!kept.is_empty()).then(|| format!("left on the old primary: {}", kept.len())),
        ))
    }

    async fn one_goes_down(&self, fault: &ServerFault<'_>) -> Result<Effect> {
        let kind = fault.planned.kind;
        let is_primary = kind == Kind::ReplicationCut || fault.planned.rng().u8(..4) > 0;
        let (member, who) = if is_primary {
            (self.primary(), "the primary")
        } else {
            (self.replica(), "the replica")
        };
        if kind == Kind::ReplicationCut {
            self.detach_replica().await?;
            sleep(fault.planned.lasts).await;
        }
        let meanwhile = async {
            if is_primary && (fault.is_long() || kind == Kind::ReplicationCut) {
                self.promote().await?;
            }
            self.disk.damage(&member.server, kind).await
        };
        let effect = fault
            .outage(who, &[&member.server], member.command::<()>(&["PING"]), meanwhile)
            .await?;
        member.until(&["PING"], "PONG", 1).await.map(|()| effect)
    }
}

#[async_trait]
impl Backend for Hosted {
    fn server(&self) -> &Server {
        &self.members[0].server
    }

    fn url_via(&self, address: &str) -> String {
        match self.is_blind {
            true => blind_url(address),
            false => format!("redis://:{PASSWORD}@{address}?{}", self.options),
        }
    }

    fn url(&self) -> String {
        self.url_via(&self.counted_address())
    }

    fn counted_address(&self) -> String {
        self.endpoint.address().to_string()
    }

    async fn back_up(&self) -> Result<()> {
        self.disk.save(&self.primary().server).await
    }

    async fn inject(&self, fault: &ServerFault<'_>) -> Result<Effect> {
        let effect = match fault.planned.kind {
            Kind::Failover => {
                self.promote().await.map(|()| Effect::new(Some("roles swapped".into())))?
            }
            Kind::Flush => {
                let keys = self.primary().command(&["DBSIZE"]).await?;
                self.primary().command(&["FLUSHALL"]).await.map(|()| flushed(keys))?
            }
            Kind::Strand => self.strand(fault).await?,
            _ => self.one_goes_down(fault).await?,
        };
        self.attach_replica().await?;
        // Any of these can end in a failover to a replica that lacks the latest writes.
        Ok(effect.excusing(Excuses::LOST_WRITES))
    }
}
