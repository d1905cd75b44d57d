//! Redis and Valkey servers.

mod clock;
mod faults;
mod hosted;
mod replicated;
mod standalone;
mod target;

use anyhow::Result;
use leasehold::redis::redis::{self, FromRedisValue, aio::MultiplexedConnection};

pub(crate) use self::clock::WithSteppedClock;
pub(crate) use self::faults::Deployment;
pub use self::hosted::Hosted;
pub use self::replicated::{DOWN_AFTER, Failover, Member, Replicated, SERVICE};
pub use self::standalone::Standalone;
use super::{Program, Server};

/// Redis.
pub const REDIS: Program = Program {
    binary: "redis-server",
    official_image: "redis:8.8.0",
    official_command: "redis-server",
};

/// Redis 7.0, the first with script flags.
pub const REDIS_7: Program =
    Program { binary: "redis-server-7.0", official_image: "redis:7.0.12", ..REDIS };

/// Redis 6.2, the oldest that is supported.
pub const REDIS_6: Program =
    Program { binary: "redis-server-6.2", official_image: "redis:6.2.6", ..REDIS };

/// Valkey.
pub const VALKEY: Program = Program {
    binary: "valkey-server",
    official_image: "valkey/valkey:9.1.0",
    official_command: "valkey-server",
};

/// The password of the default user.
pub const PASSWORD: &str = "test-password";

/// A running Redis.
#[derive(Debug)]
pub struct Redis {
    /// Its process or container.
    pub server: Server,
}

impl Redis {
    /// A server that keeps its data through a kill.
    pub async fn start() -> Result<Self> {
        Self::start_durable(REDIS).await
    }

    /// [`start`](Self::start), with [`REDIS`] or [`VALKEY`].
    pub async fn start_durable(program: Program) -> Result<Self> {
        Self::start_with(program, &["--appendonly", "yes", "--appendfsync", "always"]).await
    }

    /// A server that saves nothing, with more arguments.
    pub async fn start_with(program: Program, more: &[&str]) -> Result<Self> {
        Self::run_on(Server::prepare(program).await?, more).await
    }

    async fn run_on(mut server: Server, more: &[&str]) -> Result<Self> {
        let port = server.port().to_string();
        let args = [
            "--bind",
            server.listen_host(),
            "--port",
            &port,
            "--requirepass",
            PASSWORD,
            "--save",
            "",
        ];
        server.run(args.iter().chain(more).copied()).await?;
        let redis = Self { server };
        redis.ready().await?;
        Ok(redis)
    }

    /// Its URL with no options.
    pub fn plain_url(&self) -> String {
        format!("redis://:{PASSWORD}@{}", self.server.address())
    }

    /// Runs one command as the default user.
    pub async fn command<T: FromRedisValue>(&self, words: &[&str]) -> Result<T> {
        command(&redis::Client::open(self.plain_url())?, words).await
    }

    /// Kills the server and starts it again.
    pub async fn restart(&self) -> Result<()> {
        self.server.kill().await?;
        self.server.start().await?;
        self.ready().await
    }

    async fn ready(&self) -> Result<()> {
        self.server.wait_until(|| self.command(&["DBSIZE"])).await
    }
}

/// A connection without the client's own timeouts, which a busy machine exceeds.
pub async fn connect(client: &redis::Client) -> Result<MultiplexedConnection> {
    let no_timeouts =
        redis::AsyncConnectionConfig::new().set_connection_timeout(None).set_response_timeout(None);
    Ok(client.get_multiplexed_async_connection_with_config(&no_timeouts).await?)
}

async fn command<T: FromRedisValue>(client: &redis::Client, words: &[&str]) -> Result<T> {
    let mut connection = connect(client).await?;
    Ok(redis::Cmd::new().arg(words).query_async(&mut connection).await?)
}
