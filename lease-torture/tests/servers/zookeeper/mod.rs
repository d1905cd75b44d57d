mod access;
mod curator;
mod ensemble;
mod queue;
mod record;
mod sessions;

use std::time::Duration;

use anyhow::{Context, Result, ensure};
use lease_core::{
    Clock, Guard, Handle, Name, Options,
    store::{Claim, GrantId},
};
use lease_torture::servers::{Backend, zookeeper::ZooKeeper};
use leasehold::zookeeper::zookeeper_client::{Client, Error as ZkError};
use tokio::task::JoinHandle;

use crate::support::{CONFORMANCE, eventually, passes_the_suite};

/// For grants that must expire.
const SHORT: Duration = Duration::from_secs(3);
/// For grants that must not expire, and whose nodes are ephemeral by default.
const MEDIUM: Duration = Duration::from_secs(20);
/// For grants that must neither expire nor renew.
const LONG: Duration = Duration::from_hours(1);
/// A bound on what should happen soon.
const PATIENCE: Duration = Duration::from_mins(1);

async fn lease(url: &str, name: &str, ttl: Duration) -> Result<Handle> {
    Ok(leasehold::connect(url).await?.lease_with(name, &Options::new().ttl(ttl))?)
}

async fn acquire(lease: &Handle) -> Result<Guard> {
    lease.wait_timeout(PATIENCE).await?.guard().context("the lease was not granted")
}

fn claim(name: &str, ttl: Duration) -> Result<Claim> {
    Ok(Claim { name: Name::new(name)?, id: GrantId::random(), owner: "test".into(), ttl })
}

/// The paths of a name's contenders, in order.
async fn contenders(client: &Client, name: &str) -> Result<Vec<String>> {
    let mut children = match client.list_children(&format!("/leasehold/{name}")).await {
        Err(ZkError::NoNode) => Vec::new(),
        children => children?,
    };
    children.sort_by_key(|child| child.rsplit('-').next().map(String::from));
    Ok(children.iter().map(|child| format!("/leasehold/{name}/{child}")).collect())
}

async fn queue_reaches(client: &Client, name: &str, length: usize) -> Result<()> {
    let what = format!("{name} has {length} contenders");
    eventually(&what, async || Ok(contenders(client, name).await?.len() == length)).await
}

/// Starts a waiter on a client of its own, and returns once the holder has kept it out.
async fn waiter(url: &str, name: &str, ttl: Duration) -> Result<JoinHandle<Result<Guard>>> {
    let lease = std::sync::Arc::new(lease(url, name, ttl).await?);
    let waiting = lease.clone();
    let task = tokio::spawn(async move { acquire(&waiting).await });
    let is_kept_out = || matches!(lease.stats().waiting_for, Some(lease_core::Obstacle::Holder(_)));
    eventually("it waits", async || Ok(is_kept_out())).await.map(|()| task)
}

/// Waits for a renewal that was sent after this call.
async fn renews(guard: &Guard, ttl: Duration) -> Result<()> {
    let renewed = guard.renewed(Clock::system().now() + (ttl - ttl / 10)).await;
    ensure!(renewed.is_some(), "{}", guard.lost().await);
    Ok(())
}

#[tokio::test(flavor = "multi_thread")]
async fn passes_the_whole_suite() -> Result<()> {
    let zookeeper = ZooKeeper::start().await?.with_login().await?;
    passes_the_suite(zookeeper.into_target(CONFORMANCE), &[]).await
}

#[tokio::test]
async fn survives_a_short_torture() -> Result<()> {
    let args = "--topology zookeeper --duration 0s --only leader-freeze,strand,kill,freeze,\
                partition,lost-replies";
    crate::torture::torture(args, 0, &["leader-freeze 1", "strand 1", ": passed"]).await
}
