//! An acquire and a release that nobody contends.

use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use tokio::{sync::Mutex, task::JoinSet};

use super::{Job, Side};
use crate::{
    lock::{Lock, fresh_name},
    report::{Figure, Row, Unit},
    stores::Baseline,
    turns::{Turns, operation},
};

const SIDES: [Side; 3] = [Side::Ours, Side::Peer, Side::Floor];
const TURNS: Turns = Turns(40, Duration::from_millis(50));
const NAMES: usize = 256;

/// A lock whose connection, script and record are ready.
async fn warm_lock(job: &Job, side: Side, address: &str) -> Result<Box<dyn Lock>> {
    let mut lock = job.connect(side, address).await?.lock(fresh_name()).await?;
    for _ in 0..10 {
        lock.cycle().await?;
    }
    Ok(lock)
}

pub(super) async fn near(job: &Job) -> Result<Row> {
    let mut row = time(job, &job.address()).await?;
    row.ours.requests = Some(requests(job, Side::Ours).await?);
    if let Some(rival) = &mut row.rival {
        let side = if job.plan.baseline == Baseline::Peer { Side::Peer } else { Side::Floor };
        rival.figure.requests = Some(requests(job, side).await?);
    }
    Ok(row)
}

pub(super) async fn time(job: &Job, address: &str) -> Result<Row> {
    let mut locks = Vec::new();
    for side in SIDES {
        locks.push(Mutex::new(warm_lock(job, side, address).await?));
    }
    let cycles = [0, 1, 2].map(|side| &locks[side]);
    let cycles =
        cycles.map(|lock| operation(move || async move { lock.lock().await.cycle().await }));
    let [ours, peer, floor] = TURNS.time(cycles.each_ref()).await?;
    let row = Row::new(&job.name, Unit::Seconds, ours);
    let row = match job.plan.baseline {
        Baseline::Peer => row.against(job.plan.peer, peer),
        Baseline::Floor => row.against("the floor", floor.clone()),
    };
    Ok(Row { floor: Some(floor), ..row.at_most(job.plan.cycle) })
}

async fn requests(job: &Job, side: Side) -> Result<f64> {
    const CYCLES: u32 = 100;
    let mut lock = warm_lock(job, side, &job.backend.counted_address()).await?;
    let before = job.backend.requests().await?;
    for _ in 0..CYCLES {
        lock.cycle().await?;
    }
    Ok(side.sent(job.backend.requests().await? - before) as f64 / f64::from(CYCLES))
}

/// Cycles a second over one client, with a task for each of many names.
pub(super) async fn throughput(job: &Job) -> Result<Row> {
    let (connect_peer, least) = job.plan.throughput.context("no target for this store")?;
    let (address, mut locks) = (job.address(), SIDES.map(|_| Vec::new()));
    for (side, locks) in SIDES.into_iter().zip(&mut locks) {
        let library = match side {
            Side::Peer => connect_peer(&*job.backend, &address).await?,
            _ => job.connect(side, &address).await?,
        };
        for _ in 0..NAMES {
            locks.push(library.lock(fresh_name()).await?);
        }
    }
    let mut rates = SIDES.map(|_| Vec::new());
    for side in TURNS.order::<3>() {
        let (turn, mut tasks, mut total) = (Instant::now(), JoinSet::new(), 0);
        for mut lock in locks[side].drain(..) {
            tasks.spawn(async move {
                let mut cycles = 0_u32;
                while turn.elapsed() < TURNS.1 * 2 {
                    lock.cycle().await?;
                    cycles += 1;
                }
                anyhow::Ok((lock, cycles))
            });
        }
        for done in tasks.join_all().await {
            let (lock, cycles) = done?;
            locks[side].push(lock);
            total += cycles;
        }
        rates[side].push(f64::from(total) / turn.elapsed().as_secs_f64());
    }
    let [ours, peer, floor] = rates.map(|rates| Figure::median(rates).without_tail());
    let row = Row::new(&job.name, Unit::PerSecond, ours).against(job.plan.peer, peer);
    Ok(Row { floor: Some(floor), ..row.at_least(least) })
}
