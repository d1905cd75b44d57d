//! Leases on ZooKeeper.
//!
//! Contenders queue as in Curator's `InterProcessMutex`, so the two exclude each other. A renewal is
//! a write, which only a quorum can confirm. `docs/zookeeper.md` has the URL options, the
//! permissions and the stored format.
//!
//! ```no_run
//! use lease_core::Client;
//! use lease_zookeeper::{ZooKeeperLease, ZooKeeperStore};
//!
//! # async fn f() -> Result<(), lease_core::Error> {
//! let client = Client::new(ZooKeeperStore::from_url("zk://zk-0,zk-1,zk-2/locks")?);
//! let lease: ZooKeeperLease = client.lease("leader")?;
//! let guard = lease.wait().await?;
//! println!("leading with token {}", guard.token());
//! guard.release().await
//! # }
//! ```

mod batch;
mod config;
mod connection;
mod context;
mod error;
mod feed;
mod format;
mod paths;
mod places;
mod plan;
mod queue;
mod request;
mod session;
mod store;
mod transaction;
mod wait;

pub use store::ZooKeeperStore;
pub use zookeeper_client;

/// A lease on a [`ZooKeeperStore`]. All backends share one handle type.
pub type ZooKeeperLease = lease_core::Handle;
