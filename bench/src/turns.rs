//! Times operations side by side. They take short turns, so that whatever else the machine does falls
//! on all alike.

use std::{
    iter,
    time::{Duration, Instant},
};

use anyhow::Result;
use futures_util::future::BoxFuture;
use tokio::task::spawn_blocking;

use crate::report::Figure;

/// How many turns each operation gets, and how long one lasts.
#[derive(Clone, Copy)]
pub(crate) struct Turns(pub(crate) usize, pub(crate) Duration);

pub(crate) type Operation<'a> = Box<dyn Fn() -> BoxFuture<'a, Result<()>> + Send + Sync + 'a>;

pub(crate) fn operation<'a, F>(run: impl Fn() -> F + Send + Sync + 'a) -> Operation<'a>
where
    F: Future<Output = Result<()>> + Send + 'a,
{
    Box::new(move || Box::pin(run()))
}

/// Runs `work` outside any runtime. A thread of tokio's blocking pool counts as being inside one.
pub(crate) async fn on_plain_thread<T: Send + 'static>(
    work: impl FnOnce() -> Result<T> + Send + 'static,
) -> Result<T> {
    let thread = std::thread::spawn(work);
    spawn_blocking(|| thread.join().expect("the thread panicked")).await?
}

impl Turns {
    /// For the rows that have many operations to time.
    pub(crate) const SHORT: Self = Self(15, Duration::from_millis(20));

    /// How long each operation takes. Its first run is not counted.
    pub(crate) async fn time<const N: usize>(
        self,
        operations: [&Operation<'_>; N],
    ) -> Result<[Figure; N]> {
        for operation in operations {
            operation().await?;
        }
        let mut times = [(); N].map(|()| Vec::new());
        for side in self.order::<N>() {
            times[side].extend(self.turn(operations[side]).await?);
        }
        Ok(times.map(Figure::of_times))
    }

    /// How long `plain` takes on a thread of its own, and how long `task` takes.
    pub(crate) async fn time_blocking(
        self,
        plain: impl Fn() -> Result<()> + Clone + Send + 'static,
        task: &Operation<'_>,
    ) -> Result<[Figure; 2]> {
        let mut times = [Vec::new(), Vec::new()];
        for _ in 0..self.0 {
            let plain = plain.clone();
            let turn = on_plain_thread(move || {
                let turn = Instant::now();
                let timed = |began: Instant| plain().map(|()| began.elapsed());
                let runs = iter::repeat_with(Instant::now).take_while(|&now| now < turn + self.1);
                runs.map(timed).collect::<Result<Vec<_>>>()
            });
            times[0].extend(turn.await?);
            times[1].extend(self.turn(task).await?);
        }
        Ok(times.map(Figure::of_times))
    }

    /// Whose turn it is. Each round is shuffled, so that none always follows the same one.
    pub(crate) fn order<const N: usize>(self) -> impl Iterator<Item = usize> {
        (0..self.0).flat_map(|_| {
            let mut round: [usize; N] = std::array::from_fn(|side| side);
            fastrand::shuffle(&mut round);
            round
        })
    }

    async fn turn(self, operation: &Operation<'_>) -> Result<Vec<Duration>> {
        let (turn, mut times) = (Instant::now(), Vec::new());
        while turn.elapsed() < self.1 {
            let began = Instant::now();
            operation().await?;
            times.push(began.elapsed());
        }
        Ok(times)
    }
}
