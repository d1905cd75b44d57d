//! Each operation of a lease, against the fewest bare requests that could do its job.

use anyhow::{Context, Result, ensure};
use futures_util::StreamExt;
use lease_core::{Client, Note};
use leasehold::{Lock, Once, blocking};
use tokio::sync::{Mutex, Notify};

use super::{Job, recipes::cycle};
use crate::{
    load::Leases,
    lock::{Record, fresh_name},
    report::{Row, Unit},
    turns::{Operation, Turns, operation},
};

/// The most that an operation may take, in multiples of its floor.
const MOST: f64 = 2.0;
/// The most that ten times the input may cost.
pub(super) const MOST_GROWTH: f64 = 12.0;
const SIZES: [(usize, &str); 2] = [(10, "10 B"), (Note::MAX_LEN, "16 KiB")];

struct Features<'j> {
    job: &'j Job,
    client: Client,
    record: Box<dyn Record>,
    /// Random letters, which no store can compress away.
    filler: String,
}

pub(super) async fn run(job: &Job) -> Result<Vec<Row>> {
    let features = Features {
        job,
        client: job.ours(&job.address()).await?,
        record: (job.plan.connect_record)(&*job.backend, &job.address()).await?,
        filler: std::iter::repeat_with(fastrand::alphanumeric).take(Note::MAX_LEN).collect(),
    };
    let mut rows = Vec::new();
    for (size, label) in SIZES {
        rows.extend(features.with_a_note(size, label).await?);
    }
    rows.extend(features.grants().await?);
    rows.push(features.list().await?);
    rows.push(features.blocking().await?);
    Ok(rows)
}

impl Features<'_> {
    /// It differs each time, because a store may skip a write that changes nothing.
    fn text(&self, size: usize) -> String {
        format!("{:08x}{}", fastrand::u32(..), &self.filler[8..size])
    }

    fn writes(&self, count: usize, size: usize) -> Operation<'_> {
        operation(move || async move {
            for _ in 0..count {
                self.record.write(self.text(size)).await?;
            }
            Ok(())
        })
    }

    async fn compare<'a>(
        &self,
        what: &str,
        ours: Operation<'a>,
        (name, floor): (&'static str, Operation<'a>),
    ) -> Result<Row> {
        let [ours, floor] = Turns::SHORT.time([&ours, &floor]).await.context(what.to_owned())?;
        Ok(self.job.row(what, Unit::Seconds, ours).against(name, floor).at_most(MOST))
    }

    async fn with_a_note(&self, size: usize, label: &str) -> Result<Vec<Row>> {
        let (name, other) = (fresh_name(), self.job.ours(&self.job.address()).await?);
        let (guard, observer) = (self.client.lease(&name)?.wait().await?, other.lease(&name)?);
        let changes = Mutex::new(observer.watch());
        let write = || ("a write", self.writes(1, size));

        let note = operation(|| async { Ok(guard.set_note(self.text(size)).await?) });
        let mut rows = vec![self.compare(&format!("note of {label}"), note, write()).await?];

        let status = operation(|| async { Ok(observer.status().await.map(drop)?) });
        let read = ("a read", operation(|| self.record.read()));
        rows.push(self.compare(&format!("status with {label}"), status, read).await?);

        // A watch that polls is bounded by its interval, which `handover` covers.
        if self.job.plan.poll.is_zero() {
            let seen = operation(|| async {
                let (text, mut changes) = (self.text(size), changes.lock().await);
                guard.set_note(&*text).await?;
                while changes.next().await.context("the watch ended")??.note.text != text {}
                Ok(())
            });
            rows.push(self.compare(&format!("watch of {label}"), seen, write()).await?);
        }

        if self.record.write_fenced(String::new()).is_some() {
            let fenced = operation(|| async {
                self.record.write_fenced(self.text(size)).context("no fence")?.await
            });
            rows.push(self.compare(&format!("fenced write of {label}"), fenced, write()).await?);
        }
        guard.release().await?;
        Ok(rows)
    }

    /// Each of these acquires and releases, so two of its writes are those of a cycle.
    async fn grants(&self) -> Result<Vec<Row>> {
        let (client, small) = (&self.client, SIZES[0].0);
        let (two, three) =
            (|| ("2 writes", self.writes(2, small)), || ("3 writes", self.writes(3, small)));
        let (elected, revoked) = (client.lease(&fresh_name())?, client.lease(&fresh_name())?);
        let once = Once::new(client, &fresh_name())?.allow_repeat();
        let all = |count| Lock::all(client, (0..count).map(|_| fresh_name()));
        let (one, few, many) = (all(1)?, all(2)?, all(20)?);

        let election = operation(|| async {
            let leads = Notify::new();
            Ok(elected.elect(leads.notified(), |_| async { leads.notify_one() }).await?)
        });
        let revoke = operation(|| async {
            let guard = revoked.wait().await?;
            ensure!(revoked.revoke(guard.token()).await?, "the grant was not revoked");
            Ok(guard.release().await?)
        });
        let run_once = operation(|| async {
            once.run(&fresh_name(), |_| async { anyhow::Ok(()) }).await?.context("it was skipped")
        });
        let [few_names, many_names] = Turns::SHORT.time([&cycle(&few), &cycle(&many)]).await?;
        let names = self.job.row("20 names at once", Unit::Seconds, many_names);
        Ok(vec![
            self.compare("election", election, two()).await?,
            self.compare("revoke", revoke, three()).await?,
            self.compare("run once", run_once, three()).await?,
            self.compare("exclusive lock", cycle(&one), two()).await?,
            names.against("2 names", few_names).at_most(MOST_GROWTH),
        ])
    }

    async fn list(&self) -> Result<Row> {
        let (client, at_once) = (&self.client, self.job.plan.scale.at_once);
        let many = self.job.leases(self.job.plan.scale.leases.min(20_000) / 2).max(10);
        let mut figures = Vec::new();
        for count in [many / 10, many] {
            let prefix = fresh_name();
            let leases = Leases::acquire(client, &prefix, count, at_once).await?;
            let list = operation(|| async {
                let listed = client.list(&prefix).await?.len();
                ensure!(listed == count, "{listed} of {count} leases were listed");
                Ok(())
            });
            figures.extend(Turns::SHORT.time([&list]).await?);
            leases.release().await;
        }
        let row = self.job.row(&format!("list of {many}"), Unit::Seconds, figures.remove(1));
        Ok(row.against("a tenth", figures.remove(0)).at_most(MOST_GROWTH))
    }

    /// An acquire, a note, a status and a release, from a plain thread and from a task.
    async fn blocking(&self) -> Result<Row> {
        let (name, text) = (fresh_name(), self.text(SIZES[0].0));
        let given = (blocking::Client::from(self.client.clone()), name.clone(), text.clone());
        let plain = move || {
            let (client, name, text) = &given;
            let lease = client.lease(name)?;
            let guard = lease.wait()?;
            guard.set_note(text)?;
            lease.status()?;
            Ok(guard.release()?)
        };
        let task = operation(|| async {
            let lease = self.client.lease(&name)?;
            let guard = lease.wait().await?;
            guard.set_note(&text).await?;
            lease.status().await?;
            Ok(guard.release().await?)
        });
        let [plain, task] = Turns::SHORT.time_blocking(plain, &task).await?;
        Ok(self.job.row("blocking", Unit::Seconds, plain).against("async", task).at_most(MOST))
    }
}
