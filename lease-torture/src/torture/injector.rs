//! Injects the faults of each round into the workers and the servers.

use std::{sync::Arc, time::Duration};

use anyhow::{Context, Result};
use futures_util::future::{join_all, try_join_all};
use parking_lot::Mutex;
use tempfile::TempDir;
use tokio::{
    time::{sleep, timeout},
    try_join,
};

use super::{
    Kind, Settings, WAIT_LIMIT, WORKERS, check,
    history::{Event, Fault, Nanos, now},
    poll::wait_at_most,
    protocol::Skew,
    recorder::Recorder,
    schedule::{PlannedFault, Round},
    server_fault::{Effect, ServerFault},
    worker_process::WorkerProcess,
};
use crate::servers::{Backend, scratch_dir};

/// The error in a clock's rate. A slow holder and a fast contender then differ by just under the
/// default margin, a tenth.
const DRIFT: f64 = 0.045;
const DAY: f64 = 86_400.0;

pub(super) struct Injector {
    workers: Vec<WorkerProcess>,
    pub(super) servers: Box<dyn Backend>,
    recorder: Arc<Recorder>,
    ttl: Duration,
    /// Workers in the middle of a fault. Two at once would hide each other.
    taken: Mutex<[bool; WORKERS]>,
    _dir: TempDir,
}

impl Injector {
    pub(super) async fn start(
        settings: &Settings,
        servers: Box<dyn Backend>,
        recorder: Arc<Recorder>,
    ) -> Result<Self> {
        let dir = scratch_dir()?;
        let start = |n| WorkerProcess::start(n, settings, &*servers, recorder.clone(), dir.path());
        let workers = try_join_all((0..WORKERS).map(start)).await?;
        let (ttl, taken) = (settings.ttl, Mutex::default());
        Ok(Self { workers, servers, recorder, ttl, taken, _dir: dir })
    }

    pub(super) async fn run_round(&self, round: &Round) -> Result<()> {
        // Lets the effects of the last round end before this one starts.
        sleep(self.ttl / 2).await;
        self.workers.iter().for_each(|worker| worker.keep_leases(true));
        sleep(self.ttl / 10).await;
        let store = async {
            let Some(planned) = round.store else { return Ok(()) };
            self.inject_into_store(planned)
                .await
                .with_context(|| format!("during {}", planned.kind))
        };
        let holders = round.holders.iter().enumerate().map(async |(lease, faults)| {
            for &planned in faults {
                self.inject_into_holder(lease, planned)
                    .await
                    .with_context(|| format!("during {}", planned.kind))?;
            }
            Ok(())
        });
        let faults = async { try_join!(biased; store, try_join_all(holders)).map(drop) };
        match round.clock {
            Some(planned) => self.with_a_wrong_clock(planned, faults).await?,
            None => faults.await?,
        }
        self.workers.iter().for_each(|worker| worker.keep_leases(false));
        Ok(())
    }

    /// Waits for the progress that must follow every round, and says whether it came.
    pub(super) async fn recover(&self) -> bool {
        let (first, at) = (self.recorder.events().len(), now());
        self.recorder.record(Event::Healed { at });
        self.recorder
            .wait_for(first, WAIT_LIMIT, |events| check::recovery(events, at).is_ok())
            .await
    }

    pub(super) async fn stop(&self) {
        self.workers.iter().for_each(|worker| worker.keep_leases(false));
        join_all(self.workers.iter().map(WorkerProcess::stop)).await;
    }

    /// Reserves a worker for a fault: the holder of `lease` if there soon is one, or else another.
    async fn take(&self, lease: usize, planned: PlannedFault) -> usize {
        wait_at_most(self.ttl / 4, || self.recorder.holder(lease).is_some()).await;
        let first = self.recorder.holder(lease).unwrap_or(planned.rng().usize(..WORKERS));
        let mut taken = self.taken.lock();
        let free = (first..).map(|n| n % WORKERS).find(|&n| !taken[n]);
        let worker = free.expect("there are more workers than faults at once");
        taken[worker] = true;
        worker
    }

    async fn inject_into_holder(&self, lease: usize, planned: PlannedFault) -> Result<()> {
        let (worker, from) = (self.take(lease, planned).await, now());
        let proof = self.workers[worker].inject(planned).await?;
        self.record(planned, Some(worker), from, Effect::new(proof));
        self.taken.lock()[worker] = false;
        Ok(())
    }

    async fn inject_into_store(&self, planned: PlannedFault) -> Result<()> {
        let (worker, from) = (self.take(0, planned).await, now());
        let holder = &self.workers[worker];
        let fault = ServerFault { planned, ttl: self.ttl, holder: &holder.network };
        let effect = timeout(WAIT_LIMIT * 5, self.servers.inject(&fault)).await;
        let effect = effect.context("the servers did not come back")??;
        if effect.excuses.old_tokens {
            // Meanwhile only the fence protects the counters.
            sleep(self.ttl * 3 / 2).await;
            holder.advance().await?;
        }
        self.record(planned, None, from, effect);
        self.taken.lock()[worker] = false;
        Ok(())
    }

    async fn with_a_wrong_clock(
        &self,
        planned: PlannedFault,
        faults: impl Future<Output = Result<()>>,
    ) -> Result<()> {
        let mut rng = planned.rng();
        // The dangerous cases are a holder that is slow, and a contender that is fast.
        let (worker, sign) = match self.recorder.holder(0) {
            Some(holder) if rng.bool() => (holder, -1.0),
            _ => (rng.usize(..WORKERS), 1.0),
        };
        let skew = match planned.kind {
            Kind::Drift => Skew { drift: sign * DRIFT, wall_seconds: 0.0 },
            _ => Skew { drift: 0.0, wall_seconds: sign * 2.0 * (DAY / 2.0).powf(rng.f64()) },
        };
        let from = now();
        self.workers[worker].skew(skew).await?;
        tokio::join!(faults, sleep(planned.lasts)).0?;
        let Skew { drift, wall_seconds } = self.workers[worker].skew(Skew::default()).await?;
        let proof = (drift.abs() > DRIFT / 2.0 || wall_seconds.abs() > 1.0)
            .then(|| format!("clock rate {:+.1}%, wall clock {wall_seconds:+.0} s", drift * 100.0));
        self.record(planned, Some(worker), from, Effect::new(proof));
        Ok(())
    }

    fn record(&self, planned: PlannedFault, victim: Option<usize>, from: Nanos, effect: Effect) {
        let Effect { proof, excuses } = effect;
        let fault = Fault { kind: planned.kind, victim, from, to: now(), proof, excuses };
        self.recorder.record(Event::Fault(fault));
    }
}
