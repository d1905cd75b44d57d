//! The deployments, and what can happen to each.

use std::{fmt, time::Duration};

use anyhow::{Result, bail};
use clap::ValueEnum;

use super::Kind;
#[cfg(feature = "redis")]
use crate::servers::redis::{Deployment, Hosted, REDIS, Standalone, VALKEY};
use crate::servers::{self, Backend};

/// A deployment to torture.
#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum)]
pub enum Topology {
    /// One Redis
    Redis,
    /// One Valkey
    Valkey,
    /// One Redis whose wall clock is stepped
    RedisClock,
    /// A primary and a replica, behind an endpoint that moves at a failover
    RedisEndpoint,
    /// A primary, two replicas and three Sentinels
    RedisSentinel,
    /// The same, with TLS and ACLs
    RedisSentinelTls,
    /// Three primaries and three replicas
    RedisCluster,
    /// The same, with TLS and ACLs
    RedisClusterTls,
    /// Three members of etcd
    EtcdCluster,
    /// Two API servers on one etcd
    K8s,
    /// An emulator, behind a proxy that throttles and fails
    Dynamodb,
    /// A primary and an asynchronous standby that is promoted
    Postgres,
    /// One PostgreSQL whose wall clock is stepped
    PostgresClock,
    /// Three ZooKeeper servers
    Zookeeper,
    /// One MinIO
    Minio,
}

impl Topology {
    pub(super) fn faults(self) -> Vec<Kind> {
        use Kind::*;
        let own: &[Kind] = match self {
            Self::Redis | Self::Valkey => &[Wipe, Flush],
            Self::RedisClock | Self::PostgresClock => {
                return vec![ServerFreeze, ClockBack, ClockForward];
            }
            Self::RedisEndpoint => &[Wipe, Flush, Failover, Strand, ReplicationCut],
            Self::RedisSentinel | Self::RedisCluster => {
                &[Wipe, Flush, Failover, Strand, ReplicationCut, QuorumLoss]
            }
            Self::RedisSentinelTls | Self::RedisClusterTls => {
                &[Wipe, Flush, Failover, Strand, ReplicationCut, QuorumLoss, NewCredentials, NewCa]
            }
            Self::EtcdCluster => &[LeaderFreeze, Failover, Strand, QuorumLoss],
            Self::K8s => &[NewCredentials, NewCa],
            Self::Dynamodb => &[Wipe, Throttle, ServerErrors],
            #[cfg(feature = "postgres")]
            Self::Postgres => servers::postgres::FAULTS,
            #[cfg(feature = "zookeeper")]
            Self::Zookeeper => servers::zookeeper::FAULTS,
            #[cfg(feature = "object-store")]
            Self::Minio => servers::object_store::FAULTS,
            #[allow(unreachable_patterns)]
            _ => &[],
        };
        [&[ServerKill, ServerFreeze, Restore], own].concat()
    }

    /// Whether clients of 0.1.0 keep the promises through this fault, among themselves.
    pub(super) fn is_survived_by_0_1(self, fault: Kind) -> bool {
        match fault {
            Kind::Flush | Kind::LeaderFreeze | Kind::NewCredentials | Kind::NewCa => false,
            Kind::ServerFreeze => self != Self::EtcdCluster,
            Kind::Restore => self != Self::K8s,
            _ => true,
        }
    }

    /// How long a busy lease is held by default, chosen so that a run takes a fraction of a core.
    pub(super) fn pace(self) -> Duration {
        Duration::from_millis(match self {
            Self::K8s | Self::Dynamodb => 250,
            Self::EtcdCluster | Self::Zookeeper | Self::Minio => 150,
            Self::Redis | Self::Valkey | Self::RedisClock => 30,
            _ => 80,
        })
    }

    pub(super) async fn start(
        self,
        seed: u64,
        ttl: Duration,
        naive: bool,
    ) -> Result<Box<dyn Backend>> {
        Ok(match self {
            #[cfg(feature = "redis")]
            Self::Redis => Box::new(Standalone::start_with_log(REDIS, None).await?),
            #[cfg(feature = "redis")]
            Self::Valkey => Box::new(Standalone::start_with_log(VALKEY, Some(ttl)).await?),
            #[cfg(feature = "redis")]
            Self::RedisClock => Box::new(servers::redis::WithSteppedClock::start(ttl).await?),
            #[cfg(feature = "redis")]
            Self::RedisEndpoint => Box::new(Hosted::start_for_torture(ttl, naive).await?),
            #[cfg(feature = "redis")]
            Self::RedisSentinel
            | Self::RedisSentinelTls
            | Self::RedisCluster
            | Self::RedisClusterTls => Box::new(Deployment::start(self, ttl, naive).await?),
            #[cfg(feature = "etcd")]
            Self::EtcdCluster => Box::new(servers::etcd::EtcdCluster::start().await?),
            #[cfg(feature = "k8s")]
            Self::K8s => Box::new(servers::k8s::Pair::start().await?),
            #[cfg(feature = "dynamodb")]
            Self::Dynamodb => Box::new(servers::dynamodb::Proxied::start_failing(seed).await?),
            #[cfg(feature = "postgres")]
            Self::Postgres => Box::new(servers::postgres::start_for_torture(ttl).await?),
            #[cfg(feature = "postgres")]
            Self::PostgresClock => Box::new(servers::postgres::WithSteppedClock::start(ttl).await?),
            #[cfg(feature = "zookeeper")]
            Self::Zookeeper => Box::new(servers::zookeeper::start_for_torture(ttl).await?),
            #[cfg(feature = "object-store")]
            Self::Minio => Box::new(servers::object_store::start_for_torture(ttl).await?),
            #[allow(unreachable_patterns)]
            _ => bail!("this program was built without the cargo feature for {self}"),
        })
    }
}

impl fmt::Display for Topology {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.to_possible_value().expect("no topology is hidden").get_name())
    }
}
