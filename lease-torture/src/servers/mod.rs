//! Real servers for tests, on 127.0.0.1. Nothing outlives the process that started it.
//!
//! Each store has a module, and describes itself to every test by implementing [`Backend`].
//!
//! `LEASE_TEST_SERVERS` chooses how they run:
//!
//! | Value | Runs | Chosen by default with |
//! |---|---|---|
//! | `containers` | images built from the binaries on `PATH` | Docker and the binary |
//! | `official` | the official images (untested) | Docker alone |
//! | `processes` | the binaries on `PATH` | no Docker |

mod backend;
mod certificates;
#[cfg(any(feature = "postgres", feature = "redis"))]
mod clock;
#[cfg(feature = "dynamodb")]
pub mod dynamodb;
#[cfg(feature = "etcd")]
pub mod etcd;
mod firewall;
mod image;
#[cfg(feature = "k8s")]
pub mod k8s;
pub mod mock;
#[cfg(feature = "object-store")]
pub mod object_store;
mod port;
#[cfg(feature = "postgres")]
pub mod postgres;
mod reaper;
#[cfg(feature = "redis")]
pub mod redis;
mod server;
mod target;
#[cfg(feature = "zookeeper")]
pub mod zookeeper;

pub use backend::{Backend, Requests};
pub use certificates::Certificates;
pub use firewall::{Firewall, Rules};
pub use image::{Program, Runner, container_ip, docker, local_image};
pub use port::free_port;
pub use reaper::{LABEL, run_id, scratch_dir};
pub use server::Server;
pub use target::SuiteTarget;
