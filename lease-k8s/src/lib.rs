//! Leases on Kubernetes, as standard `coordination.k8s.io/v1` Lease objects that client-go can
//! contend for and `kubectl` can show.
//!
//! Every change is a compare-and-swap on the object's version. `docs/kubernetes.md` has the URL
//! options, the Role and the record format.
//!
//! ```no_run
//! use lease_core::Client;
//! use lease_k8s::{K8sLease, K8sStore};
//!
//! # async fn f() -> Result<(), lease_core::Error> {
//! let client = Client::new(K8sStore::from_url("k8s://my-namespace").await?);
//! let lease: K8sLease = client.lease("leader")?;
//! let guard = lease.wait().await?;
//! println!("leading with token {}", guard.token());
//! guard.release().await
//! # }
//! ```
//!
//! `k8s-openapi` builds only once the application has picked a Kubernetes version. Turn on one of
//! its `v1_*` features, or this crate's feature `latest`.

mod client;
mod config;
mod connection;
mod credentials;
mod crowd;
mod error;
mod feed;
mod http;
mod kubeconfig;
mod name;
mod record;
mod server_time;
mod store;
mod throttle;
mod watch;

pub use config::K8sConfig;
pub use k8s_openapi;
pub use kube;
pub use store::K8sStore;

/// A lease on a [`K8sStore`]. All backends share one handle type.
pub type K8sLease = lease_core::Handle;
