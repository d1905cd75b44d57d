//! One PostgreSQL whose wall clock is stepped.
//!
//! It keeps its data throughout. Tokens are not promised to rise if it also forgets.

use std::time::Duration;

use anyhow::Result;
use lease_core::async_trait;
use leasehold::postgres::tokio_postgres::Client;

use super::{POSTGRES_18, Postgres, connect};
use crate::{
    servers::{Backend, Server, clock::SteppedClock},
    torture::{Effect, ServerFault},
};

#[derive(Debug)]
pub(crate) struct WithSteppedClock {
    postgres: Postgres,
    /// Connecting can take longer than a step forward, and would hide it.
    admin: Client,
    clock: SteppedClock,
    ttl: Duration,
}

impl WithSteppedClock {
    pub(crate) async fn start(ttl: Duration) -> Result<Self> {
        let mut postgres = Postgres::prepare(POSTGRES_18).await?;
        let clock = SteppedClock::install(&mut postgres.server, "../offset")?;
        let postgres = postgres.create("").await?;
        leasehold::open(&postgres.url()).await?.init().await?;
        Ok(Self { admin: connect(&postgres.url()).await?, postgres, clock, ttl })
    }
}

#[async_trait]
impl Backend for WithSteppedClock {
    fn server(&self) -> &Server {
        &self.postgres.server
    }

    fn url_via(&self, address: &str) -> String {
        format!("{}?max_ttl={}ms", Postgres::url_at(address), (self.ttl * 2).as_millis())
    }

    /// There is no restore, so there is nothing to save.
    async fn back_up(&self) -> Result<()> {
        Ok(())
    }

    async fn inject(&self, fault: &ServerFault<'_>) -> Result<Effect> {
        let time = async {
            let time = "SELECT date_part('epoch', clock_timestamp())";
            Ok(self.admin.query_typed_one(time, &[]).await?.try_get(0)?)
        };
        self.clock.inject(fault, self.server(), time).await
    }
}
