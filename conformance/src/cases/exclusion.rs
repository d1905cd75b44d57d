//! P1: never two holders, whatever any wall clock says.

use std::{
    io,
    process::Command,
    sync::atomic::{AtomicBool, Ordering::SeqCst},
    time::{Duration, Instant, SystemTime},
};

use anyhow::{Context, Result, ensure};
use futures_util::future::{BoxFuture, try_join_all};
use lease_core::{
    Clock, ErrorKind, FencingToken, Moment, TimeSource,
    store::{Claimed, Terms},
};
use tokio::{sync::Notify, time::sleep, try_join};

use super::unless_hit;
use crate::{
    Skip, Worker,
    context::{Cx, Node, eventually},
    wire::Direction,
};

const HOUR: Duration = Duration::from_hours(1);

pub(super) async fn one_holder_at_a_time(cx: Cx) -> Result<()> {
    let [a, b] = cx.without_expiry().nodes(["a", "b"]).await?;
    ensure!(!a.lease.check_alive(), "alive before acquiring");
    let token = a.take().await?;
    b.is_refused().await?;
    b.lease.release().await?;
    b.is_refused().await?;
    a.keeps(token, Duration::ZERO).await?;

    a.lease.release().await?;
    ensure!(!a.lease.check_alive(), "alive after releasing");
    b.take().await?;
    a.is_refused().await?;
    Ok(b.lease.release().await?)
}

pub(super) async fn the_owner_is_only_a_label(cx: Cx) -> Result<()> {
    let [a, twin] = cx.without_expiry().nodes(["same", "same"]).await?;
    a.take().await?;
    twin.is_refused().await?;
    Ok(a.lease.release().await?)
}

pub(super) async fn one_of_many_racers_wins(cx: Cx) -> Result<()> {
    let cx = cx.without_expiry();
    for name in 0..4 {
        let racers = cx.renamed(name)?.nodes(["racer"; 6]).await?;
        // The first round races to create the record, and the others to change it.
        for _ in 0..4 {
            let won = try_join_all(racers.iter().map(|racer| racer.lease.acquire())).await?;
            let winners = won.iter().filter(|&&won| won).count();
            ensure!(winners == 1, "{winners} racers won");
            try_join_all(racers.iter().map(|racer| racer.lease.release())).await?;
        }
    }
    Ok(())
}

/// B gets in between any two of A's requests, such as its read and its write.
pub(super) async fn an_overtaken_claim_is_refused(cx: Cx) -> Result<()> {
    let round = |cx: Cx, n| async move {
        let [a, b] = cx.nodes(["a", "b"]).await?;
        let mut overtaken = false;
        for _record in ["new", "used"] {
            let stall = a.wire.stall(Direction::Request, n);
            let mut acquire = a.lease.acquire();
            let early = unless_hit(&stall, &mut acquire).await;
            let b_won = b.lease.acquire().await?;
            stall.resume();
            let a_won = match early {
                Some(answer) => answer?,
                None => acquire.await?,
            };
            ensure!(a_won != b_won, "A's answer was {a_won}, and so was B's");
            overtaken |= b_won;
            try_join!(a.lease.release(), b.lease.release())?;
        }
        Ok(overtaken)
    };
    cx.without_expiry().sweep(round).await
}

/// B's own TTL is shorter, and must not be the one that counts.
pub(super) async fn a_dead_holder_is_replaced_soon_after_its_ttl_never_before(
    cx: Cx,
) -> Result<()> {
    let b = cx.node("b").await?;
    let cx = Cx { ttl: cx.ttl * 2, ..cx };
    let a = cx.node("a").await?;
    let claimed = Instant::now();
    a.take().await?;
    a.wire.cut();
    let guard = b.wait(cx.takeover()).await?;
    ensure!(claimed.elapsed() >= cx.ttl, "replaced after {:?} of {:?}", claimed.elapsed(), cx.ttl);
    ensure!(!a.lease.check_alive(), "both are alive");
    Ok(guard.release().await?)
}

/// B's own TTL is shorter, and A hears of nothing, so A is alive until its own deadline.
pub(super) async fn a_holder_whose_record_vanishes_is_waited_out(cx: Cx) -> Result<()> {
    if !cx.target.notices_deletion() {
        return Skip::because("the store cannot tell a deleted record from a released one");
    }
    let vanish = async |how| {
        let cx = cx.renamed(how)?;
        let b = cx.node("b").await?;
        let cx = Cx { ttl: cx.ttl * 2, ..cx };
        let a = cx.node("a").await?;
        let token = a.take().await?;
        let delete = async {
            a.wire.cut();
            cx.target.delete(&cx.name).await
        };
        let guard = if how == "waiting" {
            let is_waiting =
                || matches!(b.handle.stats().waiting_for, Some(lease_core::Obstacle::Holder(_)));
            let delete =
                async { eventually(cx.soon(), "B waits", is_waiting).await.and(delete.await) };
            try_join!(b.wait(cx.takeover() + cx.soon()), delete)?.0
        } else {
            ensure!(b.handle.try_acquire().await?.guard().is_none(), "B got a held lease");
            delete.await?;
            let again = b.handle.try_acquire().await.map_err(|error| error.kind());
            ensure!(matches!(again, Err(ErrorKind::NotYet)), "B's next try gave {again:?}");
            b.wait(cx.takeover()).await?
        };
        ensure!(!a.lease.check_alive(), "both are alive after B was {how}");
        ensure!(guard.token() > token, "token {} came after {token}", guard.token());
        Ok(guard.release().await?)
    };
    try_join!(vanish("waiting"), vanish("trying")).map(drop)
}

/// The engine counts the deadline from the retry, so the store must too.
pub(super) async fn a_retried_claim_restarts_the_expiry(cx: Cx) -> Result<()> {
    let [a, b] = cx.nodes(["a", "b"]).await?;
    let (claim, terms) = (cx.claim("a"), Terms::default());
    let first = a.store.claim(&claim, &terms).await?;
    ensure!(matches!(first, Claimed::Granted(_)), "a free name was answered with {first:?}");
    let retry = async {
        sleep(cx.ttl / 2).await;
        let retried = Instant::now();
        let second = a.store.claim(&claim, &terms).await?;
        ensure!(second == first, "the retry was answered with {second:?}, not {first:?}");
        Ok(retried)
    };
    let (retried, guard) = try_join!(retry, b.wait(cx.takeover() + cx.ttl))?;
    ensure!(retried.elapsed() >= cx.ttl, "replaced {:?} after the retry", retried.elapsed());
    Ok(guard.release().await?)
}

pub(super) async fn a_successor_starts_only_after_a_slow_shutdown(cx: Cx) -> Result<()> {
    let [a, b] = cx.nodes(["a", "b"]).await?;
    let (shutdown, leading, done) = (Notify::new(), Notify::new(), AtomicBool::new(false));
    let election = async {
        let lead = async |term: lease_core::View| {
            leading.notify_one();
            term.stopping().await;
            sleep(cx.ttl * 3 / 2).await;
            done.store(true, SeqCst);
        };
        Ok(a.handle.elect(shutdown.notified(), lead).await?)
    };
    let successor = async {
        leading.notified().await;
        shutdown.notify_one();
        let guard = b.wait(cx.ttl * 2 + cx.soon()).await?;
        ensure!(done.load(SeqCst), "B started while A was cleaning up; {}", a.state());
        Ok(guard.release().await?)
    };
    try_join!(election, successor).map(drop)
}

/// Each try is by a new client, with nothing observed. The bound is two TTLs: one for the stamp to
/// look stale, and one to watch the record.
pub(super) async fn a_one_shot_contender_replaces_a_dead_holder(cx: Cx) -> Result<()> {
    let a = cx.node("a").await?;
    a.take().await?;
    a.wire.cut();
    let died = Instant::now();
    loop {
        let (b, tried) = (cx.node("b").await?, died.elapsed());
        if b.lease.acquire().await? {
            ensure!(!a.lease.check_alive(), "both are alive");
            ensure!(
                died.elapsed() < cx.ttl + cx.takeover() + cx.ttl / 2,
                "took {:?}",
                died.elapsed()
            );
            return Ok(b.lease.release().await?);
        }
        ensure!(tried < cx.takeover(), "still refused {tried:?} after the holder died");
        sleep(cx.ttl / 4).await;
    }
}

#[derive(Debug)]
struct WrongWall(fn(SystemTime) -> SystemTime);

impl TimeSource for WrongWall {
    fn now(&self) -> Moment {
        Clock::system().now()
    }

    fn wall(&self) -> SystemTime {
        self.0(SystemTime::now())
    }

    fn sleep_until(&self, moment: Moment) -> BoxFuture<'_, ()> {
        Box::pin(async move { Clock::system().sleep_until(moment).await })
    }
}

pub(super) async fn a_wrong_wall_clock_is_safe_and_live(cx: Cx) -> Result<()> {
    let skewed = async |label, wall| {
        let cx = cx.renamed(label)?;
        let b = Cx { clock: Some(Clock::custom(WrongWall(wall))), ..cx.clone() }.node("b").await?;
        contend_until_the_holder_dies(&cx, Skewed::Node(&b)).await.context(label)?;
        anyhow::Ok(b.lease.release().await?)
    };
    try_join!(skewed("fast", |now| now + HOUR), skewed("slow", |now| now - HOUR)).map(drop)
}

/// `faketime` also reaches the clocks that a backend or its client library reads for itself.
pub(super) async fn a_process_with_a_wrong_wall_clock_is_safe_and_live(cx: Cx) -> Result<()> {
    let skewed = async |label, offset, wall: SystemTime| {
        let (cx, plain) = (cx.renamed(label)?, cx.target.worker()?);
        let mut command = Command::new("faketime");
        command.args(["-f", offset]).arg(plain.get_program()).args(plain.get_args());
        command.envs(plain.get_envs().filter_map(|(key, value)| Some((key, value?))));
        command.envs([("FAKETIME_DONT_FAKE_MONOTONIC", "1"), ("DONT_FAKE_MONOTONIC", "1")]);
        let mut b = match Worker::start(command, &cx.name, cx.ttl).await {
            Err(error)
                if error.downcast_ref().map(io::Error::kind) == Some(io::ErrorKind::NotFound) =>
            {
                return Skip::because("faketime is not installed");
            }
            worker => worker?,
        };
        let error = b.wall.duration_since(wall).unwrap_or_else(|early| early.duration());
        ensure!(error < HOUR / 10, "faketime did not move the worker's clock");
        contend_until_the_holder_dies(&cx, Skewed::Process(&mut b)).await.context(label)?;
        b.release().await?;
        // If `faketime` is killed it leaves a semaphore that is named after its process id, and the
        // next one with that id cannot start.
        b.finish().await
    };
    let now = SystemTime::now();
    try_join!(skewed("fast", "+1h", now + HOUR), skewed("slow", "-1h", now - HOUR)).map(drop)
}

enum Skewed<'a> {
    Node(&'a Node),
    Process(&'a mut Worker),
}

impl Skewed<'_> {
    async fn acquire(&mut self) -> Result<Option<FencingToken>> {
        match self {
            Self::Node(node) => Ok(node.lease.acquire_with_token().await?),
            Self::Process(worker) => worker.acquire().await,
        }
    }
}

async fn contend_until_the_holder_dies(cx: &Cx, mut b: Skewed<'_>) -> Result<()> {
    let a = cx.node("a").await?;
    let (token, began) = (a.take().await?, Instant::now());
    while began.elapsed() < cx.ttl * 3 / 2 {
        ensure!(b.acquire().await?.is_none(), "B took over from a live holder");
        sleep(cx.ttl / 10).await;
    }
    a.keeps(token, Duration::ZERO).await?;

    a.wire.cut();
    let died = Instant::now();
    loop {
        if let Some(next) = b.acquire().await? {
            ensure!(!a.lease.check_alive(), "B took over early");
            ensure!(next > token, "token {next} came after {token}");
            return Ok(());
        }
        ensure!(died.elapsed() < cx.takeover() + cx.ttl / 2, "the dead holder was not replaced");
        sleep(cx.ttl / 10).await;
    }
}
