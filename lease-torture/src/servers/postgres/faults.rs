//! The faults of a primary with an asynchronous standby. Lost data excuses only a lost note or revoke.

use std::{
    net::SocketAddr,
    sync::atomic::{AtomicUsize, Ordering::SeqCst},
    time::Duration,
};

use anyhow::Result;
use lease_core::async_trait;
use tokio::time::sleep;

use super::{POSTGRES_18, Postgres, target::BACK_UP};
use crate::{
    servers::{Backend, Rules, Server},
    torture::{Effect, Excuses, Kind, ServerFault},
};

pub(crate) const FAULTS: &[Kind] =
    &[Kind::Flush, Kind::Failover, Kind::Strand, Kind::ReplicationCut];

/// Two servers, of which every worker's URL has both.
pub(crate) struct Pair {
    servers: [Postgres; 2],
    primary: AtomicUsize,
    /// It is longer than some workers' TTLs, and shorter than others'.
    horizon: Duration,
}

pub(crate) async fn start_for_torture(ttl: Duration) -> Result<Pair> {
    let primary = Postgres::start(POSTGRES_18, "synchronous_commit = off").await?;
    leasehold::open(&primary.url()).await?.init().await?;
    let standby = primary.start_standby(POSTGRES_18).await?;
    Ok(Pair { servers: [primary, standby], primary: AtomicUsize::new(0), horizon: ttl * 2 })
}

impl Pair {
    /// The primary and the standby.
    fn roles(&self) -> [&Postgres; 2] {
        [0, 1].map(|n| &self.servers[(self.primary.load(SeqCst) + n) % 2])
    }

    /// Promotes the standby, and leaves the old primary as it is until the new one has been granting
    /// for a while.
    async fn promote(&self) -> Result<Option<String>> {
        let [_, standby] = self.roles();
        let tokens = "SELECT coalesce(max(last_token), 0) FROM leasehold";
        standby.promote().await?;
        let before = standby.sql(tokens).await?;
        sleep(self.horizon * 2).await;
        let old = self.primary.fetch_xor(1, SeqCst);
        let has_granted = standby.sql(tokens).await? != before;
        Ok(has_granted.then(|| format!("server {} replaced server {old}, and granted", old ^ 1)))
    }

    async fn cut_replication(&self, is_cut: bool) -> Result<()> {
        let [first, second] = &self.servers;
        let peers = if is_cut { vec![second.server.ip().await?] } else { Vec::new() };
        first.server.firewall().await?.set(&Rules::cut(&peers)).await
    }

    async fn fail_over(&self, fault: &ServerFault<'_>) -> Result<Effect> {
        let [old, new] = self.roles();
        match fault.planned.kind {
            // The holder reaches only the old primary. The other workers reach both.
            Kind::Strand => {
                fault.holder.cut_off(&[new.server.address().parse()?]).await?;
                self.cut_replication(true).await?;
            }
            // Grants that the primary acknowledges meanwhile are lost.
            Kind::ReplicationCut => {
                self.cut_replication(true).await?;
                sleep(fault.planned.lasts).await;
                old.server.kill().await?;
            }
            _ => {}
        }
        let proof = self.promote().await?;
        self.cut_replication(false).await?;
        fault.holder.heal().await?;
        old.rebuild_from(new).await?;
        Ok(Effect::new(proof).excusing(Excuses::LOST_WRITES))
    }

    /// Replaces the rows. Without the server's own row, the table knows that it has lost some.
    async fn replace_rows(&self, with: &str) -> Result<Effect> {
        let sql = format!(
            "LOCK leasehold; SELECT count(*) FROM leasehold; DELETE FROM leasehold; {with}"
        );
        let rows = self.roles()[0].sql(&sql).await?;
        let proof = (rows != "0").then(|| format!("rows dropped: {rows}"));
        Ok(Effect::new(proof).excusing(Excuses::LOST_WRITES))
    }
}

#[async_trait]
impl Backend for Pair {
    fn server(&self) -> &Server {
        &self.servers[0].server
    }

    fn url_via(&self, addresses: &str) -> String {
        format!("{}?max_ttl={}ms", Postgres::url_at(addresses), self.horizon.as_millis())
    }

    fn url(&self) -> String {
        self.url_via(&self.servers.each_ref().map(|it| it.server.address()).join(","))
    }

    fn proxied(&self) -> Result<Option<Vec<SocketAddr>>> {
        let addresses = self.servers.iter().map(|it| it.server.address().parse());
        Ok(Some(addresses.collect::<Result<_, _>>()?))
    }

    async fn back_up(&self) -> Result<()> {
        self.roles()[0].sql(BACK_UP).await.map(drop)
    }

    async fn inject(&self, fault: &ServerFault<'_>) -> Result<Effect> {
        let effect = match fault.planned.kind {
            Kind::Flush => self.replace_rows("").await?,
            Kind::Restore => {
                self.replace_rows("INSERT INTO leasehold SELECT * FROM backup WHERE name <> ''")
                    .await?
            }
            Kind::Failover | Kind::Strand | Kind::ReplicationCut => self.fail_over(fault).await?,
            _ => {
                let n = usize::from(fault.planned.rng().u8(..3) == 0);
                let (victim, who) = (self.roles()[n], ["the primary", "the standby"][n]);
                fault.outage(who, &[&victim.server], victim.sql("SELECT"), async { Ok(()) }).await?
            }
        };
        // No promotion is safe before the table knows of the standby.
        let [primary, standby] = self.roles();
        standby.until_it_follows().await?;
        primary.until("SELECT standbys IS NOT NULL FROM leasehold WHERE name = ''").await?;
        Ok(effect)
    }
}
