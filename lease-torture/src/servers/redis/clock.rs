//! One Redis whose wall clock is stepped.
//!
//! It keeps its data throughout. Tokens are not promised to rise if it also forgets.

use std::time::Duration;

use anyhow::Result;
use lease_core::async_trait;

use super::{PASSWORD, REDIS, Redis, standalone::short_horizon};
use crate::{
    servers::{Backend, Server, clock::SteppedClock},
    torture::{Effect, ServerFault},
};

#[derive(Debug)]
pub(crate) struct WithSteppedClock {
    redis: Redis,
    clock: SteppedClock,
    ttl: Duration,
}

impl WithSteppedClock {
    pub(crate) async fn start(ttl: Duration) -> Result<Self> {
        let mut server = Server::prepare(REDIS).await?;
        let clock = SteppedClock::install(&mut server, "offset")?;
        Ok(Self { redis: Redis::run_on(server, &[]).await?, clock, ttl })
    }
}

#[async_trait]
impl Backend for WithSteppedClock {
    fn server(&self) -> &Server {
        &self.redis.server
    }

    fn url_via(&self, address: &str) -> String {
        format!("redis://:{PASSWORD}@{address}?{}", short_horizon(self.ttl))
    }

    /// There is no restore, so there is nothing to save.
    async fn back_up(&self) -> Result<()> {
        Ok(())
    }

    async fn inject(&self, fault: &ServerFault<'_>) -> Result<Effect> {
        let time = async {
            let (seconds, micros): (f64, f64) = self.redis.command(&["TIME"]).await?;
            Ok(seconds + micros / 1e6)
        };
        self.clock.inject(fault, self.server(), time).await
    }
}
