//! Worker processes contend for leases on real servers while faults are injected into both, and a
//! checker judges what they saw. `docs/torture.md` describes a run. It needs Linux and Docker.

mod check;
mod history;
mod injector;
mod network;
mod poll;
mod protocol;
mod recorder;
mod schedule;
mod server_fault;
mod shell;
mod summary;
mod timeline;
mod topology;
mod worker;
mod worker_process;

use std::{
    fs,
    path::PathBuf,
    sync::Arc,
    time::{Duration, Instant},
};

pub(crate) use self::{history::Excuses, server_fault::Disk};
use anyhow::{Context, Result, bail, ensure};
use clap::{Args, ValueEnum};
pub use schedule::Kind;
use serde::{Deserialize, Serialize};
pub use server_fault::{Effect, ServerFault};
pub use topology::Topology;
pub use worker::serve;

use self::{injector::Injector, recorder::Recorder, schedule::Schedule, summary::Summary};

const WORKERS: usize = 5;
/// Each worker's TTL, as a multiple of the run's. The contenders for each lease have more than one.
const TTL_FACTORS: [f64; WORKERS] = [1.0, 1.0, 1.5, 1.0, 2.5];
const LEASES: usize = 4;
/// The first leases are kept through faults. The others change hands all the time.
const STEADY_LEASES: usize = 2;
/// Each semaphore has fewer slots than contenders.
const SLOTS: u32 = 2;
/// Enough for every fault of a worker to have its turn.
const FEWEST_ROUNDS: usize = 3;
/// How long anything may take that should happen at once, such as progress after a round.
const WAIT_LIMIT: Duration = Duration::from_mins(1);

/// What to run.
#[derive(Args, Clone, Debug)]
pub struct Settings {
    /// The servers to start, in containers
    #[arg(long)]
    topology: Topology,
    /// What the workers contend for
    #[arg(long, value_enum, default_value_t)]
    workload: Workload,
    /// How many more leases each worker keeps, under names of its own, up to 100000
    #[arg(long, default_value_t = 0, value_name = "COUNT")]
    extra_leases: usize,
    /// Decides the faults, their order and their lengths
    #[arg(long, default_value_t = 1)]
    seed: u64,
    /// For how long new rounds of faults begin, up to 6h; there are at least three
    #[arg(long, default_value = "1m", value_parser = humantime::parse_duration)]
    duration: Duration,
    /// The shortest TTL and the request timeout, from 1s to 10s; raise it on a busy machine
    #[arg(long, default_value = "2s", value_parser = humantime::parse_duration)]
    ttl: Duration,
    /// How long a busy lease is held, on average, from 1ms to 1s [default: by topology]
    #[arg(long, value_parser = humantime::parse_duration)]
    pace: Option<Duration>,
    /// Inject only these faults
    #[arg(long, value_delimiter = ',', value_name = "FAULTS")]
    only: Vec<Kind>,
    /// Make a mistake on purpose, to see the checker catch it
    #[arg(long)]
    sabotage: Option<Sabotage>,
    /// Run two of the workers with this `lease-conformance` program of version 0.1.0, under the faults
    /// that it survives
    #[arg(long, value_name = "PROGRAM")]
    released: Option<PathBuf>,
    /// The directory for the timeline and the history
    #[arg(long, default_value = ".")]
    out: PathBuf,
}

impl Settings {
    fn longest_ttl(&self) -> Duration {
        (0..WORKERS)
            .map(|worker| self.ttl.mul_f64(self.ttl_factor(worker)))
            .max()
            .unwrap_or_default()
    }

    /// On Redis, 0.1.0 is safe only among contenders that all have one TTL.
    fn ttl_factor(&self, worker: usize) -> f64 {
        if self.released.is_some() { 1.0 } else { TTL_FACTORS[worker] }
    }
}

/// What the workers contend for.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, ValueEnum)]
pub enum Workload {
    /// Plain leases
    #[default]
    Lease,
    /// Leases whose holders write notes, and are now and then revoked
    Notes,
    /// Permits, and now and then all of a semaphore's slots
    Semaphore,
    /// Readers and writers
    Shared,
    /// The shards of one group, whose members come and go
    Shards,
}

/// A mistake that a run must catch.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, ValueEnum)]
pub enum Sabotage {
    /// check_alive reads a flag that the loss handler clears
    CachedCheck,
    /// The counters accept any token
    Unfenced,
    /// Redis is used at whichever server a Sentinel or an endpoint leads to, with no more care
    NoFailoverProtection,
    /// A semaphore has one slot too many
    ExtraSlot,
    /// A writer takes the name, and does not wait for its readers
    IgnoredReaders,
    /// A holder takes its note for written, and never sends it
    UnsentNote,
}

/// Runs the torture, prints its verdict, writes its timeline, and says whether it passed.
///
/// The workers are this program, which must call [`serve`] when given `torture-worker SOCKET`.
pub async fn run(settings: &Settings) -> Result<bool> {
    let Settings { topology, workload, seed, duration, ttl, ref only, .. } = *settings;
    let (second, pace) = (Duration::from_secs(1), settings.pace.unwrap_or(topology.pace()));
    ensure!(duration <= Duration::from_hours(6), "--duration must be at most 6h");
    ensure!((second..=second * 10).contains(&ttl), "--ttl must be from 1s to 10s");
    ensure!((second / 1000..=second).contains(&pace), "--pace must be from 1ms to 1s");
    ensure!(settings.extra_leases <= 100_000, "--extra-leases must be at most 100000");
    let mut faults = topology.faults();
    faults.retain(|&fault| settings.released.is_none() || topology.is_survived_by_0_1(fault));
    ensure!(workload == Workload::Lease || settings.released.is_none(), "0.1.0 has only leases");
    // The operator's `advance` after a restore covers only the four checked names.
    let needs_advance = |fault| topology == Topology::EtcdCluster && fault == Kind::Restore;
    let has_other_names = workload == Workload::Shards || settings.extra_leases > 0;
    faults.retain(|&fault| !(has_other_names && needs_advance(fault)));
    match settings.sabotage {
        Some(Sabotage::ExtraSlot) => {
            ensure!(workload == Workload::Semaphore, "that sabotage needs semaphore")
        }
        Some(Sabotage::IgnoredReaders) => {
            ensure!(workload == Workload::Shared, "that sabotage needs shared")
        }
        Some(Sabotage::UnsentNote) => {
            ensure!(workload == Workload::Notes, "that sabotage needs notes")
        }
        _ => {}
    }
    let schedule = Schedule::new(seed, ttl, &faults, only);
    if let Some(kind) = only.iter().find(|&&kind| !schedule.includes(kind)) {
        bail!("{topology} has no fault called {kind}");
    }
    let naive = settings.sabotage == Some(Sabotage::NoFailoverProtection);
    let fails_over = matches!(topology, Topology::RedisSentinel | Topology::RedisEndpoint);
    ensure!(!naive || fails_over, "that sabotage needs redis-sentinel or redis-endpoint");
    let file = |extension| settings.out.join(format!("torture-{topology}-{seed}.{extension}"));
    fs::create_dir_all(&settings.out)
        .and_then(|()| fs::write(file("html"), ""))
        .with_context(|| format!("cannot write in {}", settings.out.display()))?;

    eprintln!("starting {topology}");
    let recorder = Arc::new(Recorder::new(settings.sabotage != Some(Sabotage::Unfenced)));
    let injector =
        Injector::start(settings, topology.start(seed, ttl, naive).await?, recorder.clone())
            .await?;
    let began = history::now();
    let injected = run_rounds(settings, schedule, &injector, &recorder).await;
    injector.stop().await;

    let events = recorder.events();
    let mut summary = Summary::new(settings, began, &events);
    if let Err(error) = &injected {
        let (rule, at, what) = (check::Rule::Inconclusive, summary.ended, format!("{error:#}"));
        summary.judgement.findings.push(check::Finding { rule, at, what, excused: false });
    }
    fs::write(file("jsonl"), events.iter().flat_map(protocol::line).collect::<Vec<_>>())?;
    fs::write(file("html"), timeline::page(&summary, &events))?;
    eprintln!("wrote {} and {}", file("html").display(), file("jsonl").display());
    // A fault that failed half-way is missing from the history, so a verdict would be unfair.
    injected?;
    println!("{summary}");
    Ok(summary.passed())
}

async fn run_rounds(
    settings: &Settings,
    mut schedule: Schedule,
    injector: &Injector,
    recorder: &Recorder,
) -> Result<()> {
    let mut going = injector.recover().await;
    injector.servers.back_up().await?;
    let (began, mut rounds, mut judged) = (Instant::now(), 0, 0);
    while going && (began.elapsed() < settings.duration || rounds < FEWEST_ROUNDS) {
        rounds += 1;
        let first = recorder.events().len();
        injector.run_round(&schedule.next_round()).await?;
        going = injector.recover().await;

        let events = recorder.events();
        eprintln!("{:>5}s  {}", began.elapsed().as_secs(), summary::round(&events[first..]));
        // Ever less often, so that judging stays a small part of a long run.
        if events.len() > judged + judged / 4 {
            judged = events.len();
            going &= check::so_far(&events, settings.longest_ttl()).violations().next().is_none();
        }
    }
    Ok(())
}
