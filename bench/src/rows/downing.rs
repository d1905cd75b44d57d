//! One tick of a downing strategy, which sends no request.

use std::hint::black_box;

use anyhow::Result;
use leasehold::downing::{
    DowningStrategy, KeepMajority, LeaseMajority, Member, MemberId, Roster, StabilityWindow,
};
use tokio::sync::Mutex;

use super::features::MOST_GROWTH;
use crate::{
    report::{Row, Unit},
    turns::{Operation, Turns, operation},
};

pub(super) const NAME: &str = "downing";

pub(super) async fn run() -> Result<Vec<Row>> {
    let member =
        |n| Ok(Member::new(MemberId::new(&format!("node-{n}/{:06x}", fastrand::u32(..1 << 24)))?));
    let members: Vec<_> = (0..1000).map(member).collect::<Result<_>>()?;
    let lease = leasehold::connect("memory:").await?.lease(NAME)?;
    let with_lease = LeaseMajority::builder(members[0].id.clone()).start(lease).await?;
    let without = KeepMajority::new(StabilityWindow::default());

    let mut rows = Vec::new();
    for (name, strategy) in
        [("LeaseMajority", &with_lease as &Strategy), ("KeepMajority", &without)]
    {
        let rosters = [5, 100, 1000].map(|size| {
            let mut roster = Roster::new(members[0].clone());
            roster.observe(members[..size].to_vec());
            (Mutex::new(roster), &members[..size * 3 / 5])
        });
        let ticks = rosters.each_ref().map(|(roster, heard)| tick(strategy, roster, heard));
        let [five, hundred, thousand] = Turns::SHORT.time(ticks.each_ref()).await?;
        let row =
            |size, time| Row::new(format!("{NAME}, {name}, {size} members"), Unit::Seconds, time);
        rows.push(row(5, five));
        rows.push(row(1000, thousand).against("100 members", hundred).at_most(MOST_GROWTH));
    }
    Ok(rows)
}

type Strategy = dyn DowningStrategy + Sync;

/// The members that are not `heard` are unreachable, so the cluster is split.
fn tick<'a>(
    strategy: &'a Strategy,
    roster: &'a Mutex<Roster>,
    heard: &'a [Member],
) -> Operation<'a> {
    operation(move || async move {
        let mut roster = roster.lock().await;
        roster.observe(heard.iter().cloned());
        let _ = black_box(roster.decide(strategy));
        Ok(())
    })
}
