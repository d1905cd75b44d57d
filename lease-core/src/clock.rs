use std::{
    fmt,
    ops::{Add, Sub},
    sync::Arc,
    time::{Duration, SystemTime},
};

use futures_util::future::BoxFuture;

/// A reading of a [`Clock`]. Arithmetic on it saturates.
///
/// Readings of the system clock can be compared between the processes of one Unix machine, until
/// it reboots.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Moment(u64);

impl Moment {
    /// Later than every reading.
    pub const NEVER: Self = Self(u64::MAX);

    /// The moment `nanos` after the clock's origin.
    pub const fn from_nanos(nanos: u64) -> Self {
        Self(nanos)
    }

    /// Nanoseconds since the clock's origin.
    pub const fn as_nanos(self) -> u64 {
        self.0
    }
}

pub(crate) fn nanos(duration: Duration) -> u64 {
    duration.as_nanos().try_into().unwrap_or(u64::MAX)
}

impl Add<Duration> for Moment {
    type Output = Self;

    fn add(self, duration: Duration) -> Self {
        Self(self.0.saturating_add(nanos(duration)))
    }
}

impl Sub<Duration> for Moment {
    type Output = Self;

    fn sub(self, duration: Duration) -> Self {
        Self(self.0.saturating_sub(nanos(duration)))
    }
}

impl Sub for Moment {
    type Output = Duration;

    fn sub(self, earlier: Self) -> Duration {
        Duration::from_nanos(self.0.saturating_sub(earlier.0))
    }
}

/// A replacement for the system's clocks, for tests. `lease_memory::ManualClock` is one.
pub trait TimeSource: fmt::Debug + Send + Sync + 'static {
    /// The time that deadlines are kept in. It never goes back.
    fn now(&self) -> Moment;

    /// The wall clock. It is shown to people and used as a hint, and never decides who holds.
    fn wall(&self) -> SystemTime;

    /// Completes once [`now`](Self::now) has reached `moment`.
    fn sleep_until(&self, moment: Moment) -> BoxFuture<'_, ()>;
}

/// The clock that deadlines are kept on.
///
/// The system clock keeps counting while the machine is suspended. On Linux and macOS
/// [`std::time::Instant`] and tokio's timers do not, so a laptop or a paused VM that relied on them
/// would wake up believing that it still holds.
#[derive(Clone, Debug, Default)]
pub struct Clock(Option<Arc<dyn TimeSource>>);

impl Clock {
    /// `CLOCK_BOOTTIME` on Linux and OpenBSD, `CLOCK_MONOTONIC` on macOS and FreeBSD, and the
    /// performance counter on Windows. The crate does not compile for a system with no such clock.
    ///
    /// FreeBSD's manual says that its clock counts a suspend, but its kernel reads the same counter
    /// for `CLOCK_UPTIME`, which does not. Do not suspend a FreeBSD machine that holds a lease.
    pub const fn system() -> Self {
        Self(None)
    }

    /// A clock that reads `source`.
    pub fn custom(source: impl TimeSource) -> Self {
        Self(Some(Arc::new(source)))
    }

    /// The current time. It never goes back.
    #[inline]
    pub fn now(&self) -> Moment {
        match &self.0 {
            None => since_boot(),
            Some(source) => source.now(),
        }
    }

    /// The wall clock, which can be wrong by any amount.
    pub fn wall(&self) -> SystemTime {
        self.0.as_ref().map_or_else(SystemTime::now, |source| source.wall())
    }

    /// Sleeps until `moment`. A suspend of the machine can make the sleep longer. Cancel safe.
    pub async fn sleep_until(&self, moment: Moment) {
        match &self.0 {
            None => tokio::time::sleep(moment - since_boot()).await,
            Some(source) => source.sleep_until(moment).await,
        }
    }

    /// Sleeps for `duration`. Cancel safe.
    pub async fn sleep(&self, duration: Duration) {
        self.sleep_until(self.now() + duration).await;
    }

    /// The output of `future`, or `None` if `moment` comes first. Cancel safe if `future` is.
    pub async fn timeout_at<F: Future>(&self, moment: Moment, future: F) -> Option<F::Output> {
        tokio::select! {
            biased;
            output = future => Some(output),
            () = self.sleep_until(moment) => None,
        }
    }
}

#[inline]
fn since_boot() -> Moment {
    cfg_select! {
        any(target_os = "linux", target_os = "android", target_os = "openbsd") => {
            read(rustix::time::ClockId::Boottime)
        }
        // This clock counts a suspend on macOS. For FreeBSD, see `Clock::system`.
        any(target_vendor = "apple", target_os = "freebsd") => {
            read(rustix::time::ClockId::Monotonic)
        }
        // `Instant` is the performance counter here, which counts standby and hibernation.
        windows => {
            use std::{sync::LazyLock, time::Instant};

            static ORIGIN: LazyLock<Instant> = LazyLock::new(Instant::now);
            Moment(nanos(ORIGIN.elapsed()))
        }
        _ => {
            compile_error!("leases need a clock that counts suspend, and none is known on this system")
        }
    }
}

#[cfg(unix)]
#[inline]
fn read(clock: rustix::time::ClockId) -> Moment {
    let time = rustix::time::clock_gettime(clock);
    Moment(time.tv_sec.cast_unsigned() * 1_000_000_000 + time.tv_nsec as u64)
}

#[cfg(all(test, target_os = "linux"))]
mod tests {
    use super::*;

    #[test]
    fn the_system_clock_is_the_uptime_which_counts_suspend() {
        let before = Clock::system().now();
        let uptime = std::fs::read_to_string("/proc/uptime").unwrap();
        let after = Clock::system().now();
        let seconds = uptime.split(' ').next().unwrap().parse().unwrap();
        let uptime = Moment::default() + Duration::from_secs_f64(seconds);
        // The file has two decimals.
        assert!(before - Duration::from_millis(11) <= uptime && uptime <= after);
    }
}
