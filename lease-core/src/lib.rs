//! The contract and the engine of Leasehold. Applications usually depend on the `leasehold` crate,
//! which re-exports this one and adds the backends.
//!
//! There are three layers:
//!
//! - [`Lease`] is the small contract that a consumer is written against.
//! - [`Store`] is what a backend writes: atomic operations, with no timing in them.
//! - [`Handle`] joins the two. It renews, retries and keeps the deadline, and adds guards,
//!   elections, notes and the operator's tools. A [`Client`] makes handles.
//!
//! ```
//! use lease_core::{Client, Error, Fence};
//!
//! async fn append(client: &Client, log: &Fence<Vec<String>>) -> Result<(), Error> {
//!     let guard = client.lease("log-writer")?.wait().await?;
//!     let written = log
//!         .raise(guard.token())
//!         .and_then(|()| log.with(guard.token(), |lines| lines.push("hello".into())));
//!     if let Err(refused) = written {
//!         eprintln!("a successor got there first: {refused}");
//!     }
//!     guard.release().await
//! }
//! ```

mod batch;
mod cache;
pub mod cas;
mod client;
mod clock;
mod driver;
mod election;
mod engine;
mod error;
mod feed;
mod fence;
mod guard;
mod handle;
mod http;
mod json;
mod leader;
mod lease;
mod link;
mod login;
mod loss;
mod meter;
mod name;
mod options;
pub mod recipe;
mod refreshing;
mod request;
pub mod rules;
mod secrets;
#[cfg(feature = "serde")]
mod serde_impls;
mod stats;
mod status;
pub mod store;
mod tls;
mod token;
mod url;
mod watch;
mod withdrawn;

pub use async_trait::async_trait;
pub use client::Client;
pub use clock::{Clock, Moment, TimeSource};
pub use error::{Error, ErrorKind};
pub use fence::{Fence, FenceError, FencedResource, Refused};
pub use guard::{Guard, View};
pub use handle::{Attempt, Handle};
pub use leader::Leader;
pub use lease::{Lease, LostHandler, Subscription};
pub use loss::{End, Loss, LossReason, Stop};
pub use name::Name;
pub use options::Options;
pub use stats::{Obstacle, State, Stats};
pub use status::{Busy, Expiry, Health, Holder, Note, Status};
pub use store::Store;
pub use token::FencingToken;

/// The result of an operation on a lease.
pub type Result<T, E = Error> = std::result::Result<T, E>;
