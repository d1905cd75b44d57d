//! Steps a server's wall clock, through libfaketime.

use std::{env::consts::ARCH, fs, path::PathBuf, time::UNIX_EPOCH};

use anyhow::{Context, Result};
use parking_lot::Mutex;
use tokio::time::sleep;

use super::Server;
use crate::torture::{Effect, Kind, ServerFault};

/// A step forward, as a share of the shortest TTL. With a holder's drift it stays inside the margin.
const FORWARD: f64 = 0.05;

#[derive(Debug)]
pub(crate) struct SteppedClock {
    dir: PathBuf,
    /// How many seconds the server's clock is ahead.
    offset: Mutex<f64>,
}

impl SteppedClock {
    /// Call this before the server starts. `file` is the path of `offset` in the server's directory,
    /// from the directory that the server works in.
    pub(crate) fn install(server: &mut Server, file: &'static str) -> Result<Self> {
        let library = format!("/usr/lib/{ARCH}-linux-gnu/faketime/libfaketimeMT.so.1");
        fs::copy(&library, server.dir().join("libfaketime.so"))
            .with_context(|| format!("cannot copy {library}"))?;
        fs::write(server.dir().join("offset"), "+0")?;
        server.set_env(&[
            ("LD_PRELOAD", "./libfaketime.so"),
            ("FAKETIME_TIMESTAMP_FILE", file),
            ("FAKETIME_NO_CACHE", "1"),
            ("FAKETIME_DONT_FAKE_MONOTONIC", "1"),
        ]);
        Ok(Self { dir: server.dir().into(), offset: Mutex::default() })
    }

    /// Injects a `clock-back`, a `clock-forward` or a `server-freeze`. `time` asks the server for its
    /// seconds since 1970.
    pub(crate) async fn inject(
        &self,
        fault: &ServerFault<'_>,
        server: &Server,
        time: impl Future<Output = Result<f64>>,
    ) -> Result<Effect> {
        let lasts = fault.planned.lasts;
        let seconds = match fault.planned.kind {
            Kind::ServerFreeze => {
                return fault.outage("the server", &[server], time, async { Ok(()) }).await;
            }
            Kind::ClockBack => -lasts.as_secs_f64(),
            _ => fault.ttl.as_secs_f64() * FORWARD,
        };
        // By then other holders of this round have faults, and their records are running out.
        sleep(lasts / 2).await;
        let offset = self.step(seconds)?;
        let (asked, told) = (UNIX_EPOCH.elapsed()?.as_secs_f64(), time.await?);
        let possible = told - UNIX_EPOCH.elapsed()?.as_secs_f64()..=told - asked;
        let is_seen = possible.contains(&offset) && !possible.contains(&(offset - seconds));
        Ok(Effect::new(is_seen.then(|| format!("the server's clock stepped by {seconds:+.3} s"))))
    }

    fn step(&self, seconds: f64) -> Result<f64> {
        let mut offset = self.offset.lock();
        *offset += seconds;
        // The server reads the file at every look at its clock, so it must never be half written.
        fs::write(self.dir.join("next"), format!("{offset:+.6}"))?;
        fs::rename(self.dir.join("next"), self.dir.join("offset"))?;
        Ok(*offset)
    }
}
