//! Leases on etcd, and fenced writes to it.
//!
//! Contenders queue as in etcd's own lock recipe, so they and `etcdctl lock` exclude each other.
//! etcd's leases expire them, and its revisions are the tokens. `docs/etcd.md` has the URL options,
//! the role and the record format. Building this crate needs `protoc`.
//!
//! ```no_run
//! use lease_core::Client;
//! use lease_etcd::{EtcdLease, EtcdStore};
//!
//! # async fn f() -> Result<(), lease_core::Error> {
//! let client = Client::new(EtcdStore::from_url("etcd://etcd-0,etcd-1,etcd-2")?);
//! let lease: EtcdLease = client.lease("leader")?;
//! let guard = lease.wait().await?;
//! println!("leading with token {}", guard.token());
//! guard.release().await
//! # }
//! ```

mod batch;
mod claim;
mod config;
mod connection;
mod context;
mod error;
mod feed;
mod fence;
mod join;
mod keep_alive;
mod key;
mod keys;
mod leases;
mod leave;
mod list;
mod mirror;
mod note;
mod place;
mod queue;
mod record;
mod released;
mod renew;
mod rivals;
mod stay;
mod store;
mod sweep;
mod table;
mod wait;

pub use config::EtcdConfig;
pub use etcd_client;
pub use fence::{EtcdFence, Raised};
pub use store::EtcdStore;

/// A lease on an [`EtcdStore`]. All backends share one handle type.
pub type EtcdLease = lease_core::Handle;
