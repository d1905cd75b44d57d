//! A short torture of each topology, and of the mistakes that it must catch.

use anyhow::{Result, ensure};
use lease_torture::servers::{docker, scratch_dir};
use tokio::process::Command;

use crate::support::CONFORMANCE;

/// Runs the command, and checks its exit status and that it printed all these `words`.
pub(crate) async fn torture(args: &str, status: i32, words: &[&str]) -> Result<()> {
    let as_processes = std::env::var("LEASE_TEST_SERVERS").is_ok_and(|route| route == "processes");
    if as_processes || which::which("nft").is_err() || docker(["version"]).await.is_err() {
        return crate::support::skip("the torture needs nft, and the servers in containers");
    }
    let out = scratch_dir()?;
    let mut command = Command::new(CONFORMANCE);
    command.args(args.split(' ')).arg("--out").arg(out.path()).kill_on_drop(true);
    let output = command.output().await?;
    let story = String::from_utf8([output.stderr, output.stdout].concat())?;
    println!("{story}");
    ensure!(output.status.code() == Some(status), "{}", output.status);
    for word in words {
        ensure!(story.contains(word), "{word:?} was not printed");
    }
    Ok(())
}

/// The shortest run: every fault of a worker, and two of the store.
macro_rules! survives {
    ($($feature:literal $topology:ident: $first:literal and $second:literal,)*) => {$(
        #[cfg(feature = $feature)]
        #[tokio::test]
        async fn $topology() -> Result<()> {
            let args = format!(
                "--topology {} --duration 0s --only {},{},kill,freeze,starve,wall-jump,drift,\
                 partition,request-cut,reply-cut,delay,lost-replies,reset",
                stringify!($topology).replace('_', "-"),
                $first,
                $second,
            );
            torture(&args, 0, &[concat!($first, " 1"), concat!($second, " 1"), ": passed"]).await
        }
    )*};
}

survives! {
    "redis" redis: "flush" and "server-freeze",
    "redis" valkey: "restore" and "wipe",
    "redis" redis_clock: "clock-back" and "clock-forward",
    "redis" redis_endpoint: "strand" and "replication-cut",
    "redis" redis_sentinel: "strand" and "quorum-loss",
    "redis" redis_sentinel_tls: "failover" and "new-ca",
    "redis" redis_cluster: "strand" and "restore",
    "redis" redis_cluster_tls: "replication-cut" and "new-credentials",
    "etcd" etcd_cluster: "leader-freeze" and "restore",
    "k8s" k8s: "server-kill" and "new-ca",
    "dynamodb" dynamodb: "server-errors" and "wipe",
    "postgres" postgres_clock: "clock-back" and "clock-forward",
}

#[cfg(feature = "redis")]
#[tokio::test]
async fn each_recipe_survives() -> Result<()> {
    let run = async |workload| {
        let args =
            format!("--topology valkey --workload {workload} --only flush,kill,freeze,partition");
        torture(&format!("{args} --duration 0s"), 0, &["flush", ": passed"]).await
    };
    tokio::try_join!(run("semaphore"), run("shared"), run("shards")).map(drop)
}

#[cfg(feature = "redis")]
#[tokio::test]
async fn notes_and_revokes_survive_beside_many_leases() -> Result<()> {
    let args = "--topology valkey --workload notes --extra-leases 200 --only kill,freeze,partition";
    torture(&format!("{args} --duration 0s"), 0, &["revokes", ": passed"]).await
}

/// A run stops soon after its first violation, so the duration is only a limit.
#[cfg(feature = "redis")]
mod catches {
    use super::*;

    #[tokio::test]
    async fn a_cached_check_alive() -> Result<()> {
        let args = "--topology valkey --sabotage cached-check --only freeze --duration 3m";
        torture(args, 1, &["two holders"]).await
    }

    #[tokio::test]
    async fn an_unfenced_counter() -> Result<()> {
        let args = "--topology valkey --sabotage unfenced --only freeze --duration 3m";
        torture(args, 1, &["lost update"]).await
    }

    #[tokio::test]
    async fn a_mistake_in_each_workload() -> Result<()> {
        for (workload, sabotage, violation) in [
            ("semaphore", "extra-slot", "more permits than slots"),
            ("shared", "ignored-readers", "a reader beside a writer"),
            ("shards", "cached-check", "two holders"),
            ("notes", "unsent-note", "lost note"),
        ] {
            let args = format!("--topology valkey --workload {workload} --sabotage {sabotage}");
            torture(&format!("{args} --only freeze --duration 3m"), 1, &[violation]).await?;
        }
        Ok(())
    }

    #[tokio::test]
    async fn redis_without_its_failover_protection() -> Result<()> {
        let args = "--topology redis-sentinel --sabotage no-failover-protection --only strand";
        torture(&format!("{args} --duration 3m"), 1, &["two holders"]).await
    }

    #[tokio::test]
    async fn an_endpoint_that_is_trusted_through_a_failover() -> Result<()> {
        let args = "--topology redis-endpoint --sabotage no-failover-protection --only strand";
        torture(&format!("{args} --duration 3m"), 1, &["two holders"]).await
    }
}

#[tokio::test]
async fn bad_settings_are_refused_before_anything_starts() -> Result<()> {
    for (args, cause) in [
        ("--topology mysql", "redis-sentinel"),
        ("--topology redis --ttl 10ms", "--ttl must be"),
        ("--topology redis --pace 0s", "--pace must be"),
        ("--topology redis --duration 1year", "--duration must be"),
        ("--topology redis --only strand", "redis has no fault called strand"),
        ("--topology k8s --sabotage no-failover-protection", "needs redis-sentinel"),
    ] {
        torture(args, 2, &[cause]).await?;
    }
    Ok(())
}
