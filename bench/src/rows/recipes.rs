//! The cycle of a permit, a shared lock and the blocking API, each against that of a lease.

use std::time::Duration;

use anyhow::Result;
use lease_core::Client;
use leasehold::{Lock, blocking};

use super::Job;
use crate::{
    lock::fresh_name,
    report::{Row, Unit},
    turns::{Operation, Turns, on_plain_thread, operation},
};

const TURNS: Turns = Turns(30, Duration::from_millis(40));

pub(super) fn cycle(lock: &Lock) -> Operation<'_> {
    operation(move || async move { Ok(lock.wait().await?.release().await?) })
}

fn lease_cycle<'a>(client: &'a Client, name: &'a str) -> Operation<'a> {
    operation(move || async move { Ok(client.lease(name)?.wait().await?.release().await?) })
}

pub(super) async fn locks(job: &Job) -> Result<Vec<Row>> {
    let (client, name) = (job.ours(&job.address()).await?, fresh_name());
    let few = Lock::semaphore(&client, &fresh_name(), 3)?;
    let many = Lock::semaphore(&client, &fresh_name(), 100)?;
    let shared = Lock::shared(&client, &fresh_name())?;
    let cycles = [lease_cycle(&client, &name), cycle(&few), cycle(&many), cycle(&shared)];
    let [lease, locks @ ..] = TURNS.time(cycles.each_ref()).await?;
    let row = |(what, time)| {
        job.row(what, Unit::Seconds, time).against("a lease", lease.clone()).at_most(2.5)
    };
    Ok(["3 slots", "100 slots", "shared"].into_iter().zip(locks).map(row).collect())
}

pub(super) async fn blocking(job: &Job) -> Result<Row> {
    let (client, name, url) = (job.ours(&job.address()).await?, fresh_name(), job.backend.url());
    let plain = on_plain_thread(move || Ok(blocking::connect(&url)?)).await?;
    let plain_name = name.clone();
    let plain = move || Ok(plain.lease(&plain_name)?.wait()?.release()?);
    let [ours, with_async] = TURNS.time_blocking(plain, &lease_cycle(&client, &name)).await?;
    Ok(Row::new(&job.name, Unit::Seconds, ours).against("async", with_async).at_most(1.3))
}
