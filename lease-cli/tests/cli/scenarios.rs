//! What must hold on every store.

use anyhow::{Context, Result, ensure};
use futures_util::{FutureExt, StreamExt, future::LocalBoxFuture, stream};
use nix::sys::signal::{Signal, kill};
use serde_json::{Value, json};

use crate::{
    faults::{self, Fault, TTL},
    stores::Store,
    support::UNTIL_GO,
};

type Scenario<'a> = (String, LocalBoxFuture<'a, Result<()>>);

/// The race takes all the CPU there is, so it runs alone.
pub(crate) async fn all_pass(store: &Store) -> Result<()> {
    macro_rules! scenarios {
        ($($name:ident),*) => {
            vec![$((stringify!($name).to_owned(), $name(store).boxed_local())),*]
        };
    }
    let race = scenarios![twenty_racers_take_turns];
    let quick: Vec<Scenario> = scenarios![
        once_runs_once,
        the_commands_status_is_passed_on,
        a_live_holder_is_75,
        no_permission_is_77,
        a_signal_ends_the_wait,
        the_operators_commands_work
    ];
    let mut timed = scenarios![an_outage_is_69, no_wait_replaces_a_dead_holder];
    timed.extend(Fault::ALL.map(|fault| {
        (format!("no_overlap_{fault:?}"), faults::leaves_no_overlap(store, fault).boxed_local())
    }));

    let filter = std::env::var("LEASE_TEST_CASE").unwrap_or_default();
    let mut failed = Vec::new();
    for scenarios in [quick, race, timed] {
        let chosen = scenarios.into_iter().filter(|(name, _)| name.contains(&filter));
        let runs = chosen.map(|(name, run)| run.map(|result| (name, result)));
        let mut results = stream::iter(runs).buffer_unordered(16);
        while let Some((name, result)) = results.next().await {
            println!(
                "{name}: {}",
                result.as_ref().map_or_else(|e| format!("{e:#}"), |()| "ok".into())
            );
            failed.extend(result.is_err().then_some(name));
        }
    }
    ensure!(failed.is_empty(), "failed: {failed:?}");
    Ok(())
}

async fn twenty_racers_take_turns(store: &Store) -> Result<()> {
    let workdir = store.workdir()?;
    let mut gate = workdir.start("run --ttl 1m --owner gate race", UNTIL_GO)?;
    gate.says("running").await?;
    let turn = "echo $LEASE_TOKEN >>log; sleep 0.05; echo $LEASE_TOKEN >>log";
    let racers: Result<Vec<_>> =
        (0..20).map(|_| workdir.start("run --ttl 1m --wait 5m race", turn)).collect();
    let racers = racers?;
    for racer in &racers {
        racer.says("is held by gate").await?;
    }
    workdir.write("go", "")?;
    gate.exits(0).await?;
    for mut racer in racers {
        racer.exits(0).await?;
    }
    let log: Vec<u64> = workdir.read("log").lines().map(str::parse).collect::<Result<_, _>>()?;
    let turns: Vec<_> = log.chunk_by(|a, b| a == b).collect();
    let in_turn = turns.len() == 20 && turns.iter().all(|turn| turn.len() == 2);
    ensure!(in_turn && log.is_sorted(), "{log:?}");
    Ok(())
}

async fn once_runs_once(store: &Store) -> Result<()> {
    let workdir = store.workdir()?;
    let run = |day: &str| (format!("run --ttl 1m --once {day} cron"), format!("echo {day} >>log"));
    let (monday, tuesday) = (run("monday"), run("tuesday"));
    workdir.expect(3, &monday.0, "exit 3").await?;
    let machines = [(); 3].map(|()| workdir.start(&monday.0, &monday.1));
    for machine in machines {
        machine?.exits(0).await?;
    }
    workdir.expect(0, &tuesday.0, &tuesday.1).await?;
    workdir.expect(0, &monday.0, &monday.1).await?.says("already done").await?;
    ensure!(workdir.read("log") == "monday\ntuesday\n", "{}", workdir.read("log"));
    Ok(())
}

async fn the_commands_status_is_passed_on(store: &Store) -> Result<()> {
    let workdir = store.workdir()?;
    let run = "run --ttl 1m --no-wait own";
    let job = workdir.expect(0, run, "echo $LEASE_NAME").await?;
    ensure!(job.stdout() == "own\n", "{}", job.stdout());
    workdir.expect(42, run, "exit 42").await?;
    workdir.expect(137, run, "kill -9 $$").await?;
    workdir.write("text", "")?;
    workdir.expect(126, &format!("{run} -- ./text"), "").await?.says("Permission denied").await?;
    workdir.expect(127, &format!("{run} -- ./absent"), "").await?.says("\"./absent\"").await?;
    workdir.expect(2, "run --ttl 10s --grace 5s own", "true").await?.says("to 4s, not 5s").await?;
    workdir.is_free("own").await
}

async fn a_live_holder_is_75(store: &Store) -> Result<()> {
    let workdir = store.workdir()?;
    let mut holder = workdir.start("run --ttl 1m --owner alice taken", UNTIL_GO)?;
    holder.says("running").await?;
    workdir.expect(75, "run --no-wait taken", "echo >ran").await?.says("held by alice").await?;
    let patient = workdir.expect(75, "run --wait 3s taken", "echo >ran").await?;
    patient.says("gave up after").await?;
    ensure!(workdir.read("ran").is_empty());
    workdir.write("go", "")?;
    holder.exits(0).await?;
    workdir.is_free("taken").await
}

async fn an_outage_is_69(store: &Store) -> Result<()> {
    let (workdir, route) = (store.workdir()?, store.route().await?);
    route.cut()?;
    let runs = ["run out -- true", "run --no-wait out -- true", "run --wait 1s out -- true"];
    let others = ["status out", "watch out", "list", "doctor"];
    let start = |args: &&str| workdir.start_via(&route.access, args, "");
    for mut job in runs.iter().chain(&others).map(start).collect::<Result<Vec<_>>>()? {
        job.exits(69).await?;
    }
    Ok(())
}

async fn no_permission_is_77(store: &Store) -> Result<()> {
    let workdir = store.workdir()?;
    workdir.start_via(&store.denied, "run denied", "echo >ran")?.exits(77).await?;
    let mut doctor = workdir.start_via(&store.denied, "doctor", "")?;
    doctor.exits(77).await?;
    doctor.says("lease init --print").await
}

async fn no_wait_replaces_a_dead_holder(store: &Store) -> Result<()> {
    let workdir = store.workdir()?;
    let holder = workdir.start(&format!("run {TTL} dead"), UNTIL_GO)?;
    holder.says("running").await?;
    drop(holder);
    // Until the store has expired it, or its stamp shows that it is worth watching.
    for _ in 0..120 {
        let status = workdir.expect(0, "status dead", "").await?.stdout();
        if !status.contains("state    held") {
            return workdir.expect(0, "run --no-wait dead", "echo ran").await?.says("ran").await;
        }
        tokio::time::sleep(std::time::Duration::from_secs(1)).await;
    }
    anyhow::bail!("the dead holder still looks alive")
}

async fn a_signal_ends_the_wait(store: &Store) -> Result<()> {
    let workdir = store.workdir()?;
    let mut holder = workdir.start("run --ttl 1h --owner alice queue", UNTIL_GO)?;
    holder.says("running").await?;
    // The message has the time that is left, and a busy machine can take seconds to connect.
    let mut waiter = workdir.start("run --ttl 1h --wait 10m59s queue", "echo >ran")?;
    waiter.says("\"queue\" is held by alice").await?;
    waiter.says("waiting for up to 10m").await?;
    kill(waiter.pid(), Signal::SIGTERM)?;
    waiter.exits(143).await?;
    workdir.write("go", "")?;
    holder.exits(0).await?;
    ensure!(workdir.read("ran").is_empty());
    // A place left in a queue would hold now, for an hour.
    workdir.is_free("queue").await
}

async fn the_operators_commands_work(store: &Store) -> Result<()> {
    let workdir = store.workdir()?;
    workdir.expect(0, "init", "").await?;
    let watch = workdir.start("watch --json ops/a", "")?;
    watch.says(r#""holder":null"#).await?;
    let script = format!("echo $LEASE_TOKEN >token; {UNTIL_GO}");
    let mut holder = workdir.start("run --ttl 1m --owner alice --once k ops/a", &script)?;
    holder.says("running").await?;
    let token: u64 = workdir.read("token").trim().parse()?;
    watch.says(r#""holder":"alice""#).await?;

    let brief = |status: &Value| json!([status["name"], status["holder"], status["token"]]);
    let (status, list) = (workdir.json("status ops/a").await?, workdir.json("list ops/").await?);
    let list: Vec<_> = list.as_array().context("not an array")?.iter().map(brief).collect();
    ensure!(brief(&status) == json!(["ops/a", "alice", token]), "{status}");
    ensure!(list == [brief(&status)], "{list:?}");
    workdir.expect(0, "status ops/a", "").await?.says("holder   alice").await?;
    workdir.expect(0, "list ops/", "").await?.says(&format!("held   alice   {token}")).await?;
    workdir.expect(0, "doctor ops/a", "").await?.says("ok       hold \"ops/a\"").await?;
    let wrong = format!("revoke ops/a --token {}", token + 1);
    workdir.expect(1, &wrong, "").await?.says(&format!("token {token}")).await?;

    let past = token + 1_000_000_000_000;
    workdir.expect(0, &format!("advance ops/a --past {past}"), "").await?;
    workdir.write("go", "")?;
    holder.exits(0).await?;
    watch.says("lease_once").await?;
    let next = workdir.expect(0, "run ops/a", "echo $LEASE_TOKEN").await?.stdout();
    ensure!(next.trim().parse::<u64>()? > past, "{next}");

    // This needs no answer from the store.
    let route = store.route().await?;
    route.cut()?;
    let mut print = workdir.start_via(&route.access, "init --print", "")?;
    print.exits(0).await?;
    print.says(store.requirement).await
}
