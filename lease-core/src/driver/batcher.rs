//! Sends claims and releases. A lone one goes out at once from its caller's task, and those that
//! pile up behind it go out together. Nothing waits for a batch to fill.

use std::{collections::VecDeque, mem, pin::pin, sync::Arc, time::Duration};

use parking_lot::Mutex;
use tokio::sync::oneshot;

use super::Scheduler;
use crate::{
    Client, Error, ErrorKind, Moment, batch,
    engine::Reply,
    request::{self, Op},
    store::{Answer, Operation},
};

/// How many requests may be in flight. With three, the store has one at hand while the client reads the
/// answers to another. More would delay a renewal that has to share their connection.
const IN_FLIGHT: usize = 3;
/// How often a sender whose batch is slow looks for callers that have been queued for too long.
const QUEUE_CHECK: Duration = Duration::from_millis(50);

#[derive(Default)]
pub(super) struct Batcher(Mutex<Queue>);

#[derive(Default)]
struct Queue {
    waiting: VecDeque<(Operation, Caller)>,
    /// Whether a caller is sending its own request. No sender waits for it, since nothing makes
    /// that caller go on polling.
    has_direct: bool,
    /// How many tasks are sending batches, and how many of those have yet to take their next one.
    senders: usize,
    idle_senders: usize,
}

/// A timer for each caller would cost as much as the rest of its request, so the senders keep the time.
struct Caller {
    timeout: Duration,
    queued: Moment,
    answer: oneshot::Sender<Reply<Answer>>,
}

impl Caller {
    fn has_queued_too_long(&self, now: Moment) -> bool {
        self.queued + self.timeout <= now
    }

    fn turn_away(self, now: Moment) {
        let result = Err(request::still_queued(self.timeout));
        let _ = self.answer.send(Reply { sent: now, result });
    }
}

impl Scheduler {
    /// Sends a claim or a release. The wait for a turn, and the request itself, get `timeout` each.
    pub(super) async fn submit(
        self: &Arc<Self>,
        client: &Client,
        operation: Operation,
        timeout: Duration,
    ) -> Reply<Answer> {
        let op = operation.op();
        if op == Op::Acquire && *self.is_behind.borrow() {
            let waited = Box::pin(self.wait_for_renewals(client, timeout)).await;
            if let Err(error) = waited {
                return Reply { sent: self.now(), result: Err(error) };
            }
        }
        if self.batch_size == 1 {
            return Box::pin(client.send(op, timeout, operation.run_on(client.store()))).await;
        }
        if let Some(_direct) = Direct::begin(&self.batcher) {
            return Box::pin(client.send_now(op, timeout, operation.run_on(client.store()))).await;
        }

        let (queued, (answer, answered)) = (self.now(), oneshot::channel());
        self.enqueue(client, operation, Caller { timeout, queued, answer });
        answered.await.unwrap_or_else(|_| {
            let why = "the request was interrupted: the runtime shut down, or the store panicked";
            Reply { sent: queued, result: Err(Error::new(ErrorKind::Indeterminate, why)) }
        })
    }

    /// Held leases come first, so a client that cannot keep up with them takes no more.
    async fn wait_for_renewals(&self, client: &Client, timeout: Duration) -> Result<(), Error> {
        let mut is_behind = self.is_behind.subscribe();
        let caught_up = async { is_behind.wait_for(|is_behind| !is_behind).await.is_ok() };
        let why = "this client's renewals are behind, so it takes no more leases for now: it holds \
                   too many, or the store is slow";
        let waited = client.clock().timeout_at(self.now() + timeout, caught_up).await;
        waited.map(drop).ok_or_else(|| Error::new(ErrorKind::Unavailable, why))
    }

    fn enqueue(self: &Arc<Self>, client: &Client, operation: Operation, caller: Caller) {
        let mut queue = self.batcher.0.lock();
        queue.waiting.push_back((operation, caller));
        let has_room = queue.senders + usize::from(queue.has_direct) < IN_FLIGHT;
        if has_room && queue.waiting.len() > queue.idle_senders * self.batch_size {
            queue.senders += 1;
            queue.idle_senders += 1;
            drop(queue);
            let sender = Sender { scheduler: self.clone(), is_counted: true, is_idle: true };
            self.runtime.spawn(sender.run(client.clone()));
        }
    }
}

/// Marks that a caller is sending its own request.
struct Direct<'a>(&'a Batcher);

impl<'a> Direct<'a> {
    fn begin(batcher: &'a Batcher) -> Option<Self> {
        let mut queue = batcher.0.lock();
        let is_alone = !queue.has_direct && queue.senders == 0;
        queue.has_direct |= is_alone;
        is_alone.then(|| Self(batcher))
    }
}

impl Drop for Direct<'_> {
    fn drop(&mut self) {
        self.0.0.lock().has_direct = false;
    }
}

/// A task that sends batches until none is left. The flags say how the [`Queue`] counts it.
struct Sender {
    scheduler: Arc<Scheduler>,
    is_counted: bool,
    is_idle: bool,
}

impl Sender {
    async fn run(mut self, client: Client) {
        loop {
            // The tasks that are ready to run may each be about to add an operation.
            tokio::task::yield_now().await;
            let sent = client.clock().now();
            let (operations, mut callers) = self.take(sent);
            if operations.is_empty() {
                return;
            }
            let answers = self.send(&client, &operations, &mut callers, sent).await;
            self.scheduler.batcher.0.lock().idle_senders += 1;
            self.is_idle = true;
            for (caller, result) in callers.into_iter().zip(answers) {
                let Some(caller) = caller else { continue };
                let _ = caller.answer.send(Reply { sent, result });
            }
        }
    }

    /// Runs the batch for as long as any caller waits. Those that time out are told, and taken out.
    async fn send(
        &self,
        client: &Client,
        operations: &[Operation],
        callers: &mut [Option<Caller>],
        sent: Moment,
    ) -> Vec<Result<Answer, Error>> {
        let (clock, mut request) =
            (client.clock(), pin!(batch::run_all(client.store(), operations)));
        loop {
            let waiting = callers.iter().flatten().filter(|caller| !caller.answer.is_closed());
            let Some(timeout) = waiting.map(|caller| caller.timeout).min() else {
                return Vec::new();
            };
            let look = (sent + timeout).min(clock.now() + QUEUE_CHECK);
            if let Some(answers) = clock.timeout_at(look, &mut request).await {
                if answers.iter().any(|answer| matches!(answer, Ok(Answer::Claim(_)))) {
                    client.answered_in((clock.now() - sent).min(timeout));
                }
                return answers;
            }
            let now = clock.now();
            for (operation, caller) in operations.iter().zip(&mut *callers) {
                if let Some(late) = caller.take_if(|caller| sent + caller.timeout <= now) {
                    let result = Err(client.timed_out(operation.op(), late.timeout));
                    let _ = late.answer.send(Reply { sent, result });
                }
            }
            self.turn_away_the_late(now);
        }
    }

    fn turn_away_the_late(&self, now: Moment) {
        let waiting = &mut self.scheduler.batcher.0.lock().waiting;
        if waiting.iter().any(|(_, caller)| caller.has_queued_too_long(now)) {
            for (operation, caller) in mem::take(waiting) {
                match caller.has_queued_too_long(now) {
                    true => caller.turn_away(now),
                    false => waiting.push_back((operation, caller)),
                }
            }
        }
    }

    /// The next batch. If that is empty, this task is no longer counted and must end.
    fn take(&mut self, now: Moment) -> (Vec<Operation>, Vec<Option<Caller>>) {
        let mut queue = self.scheduler.batcher.0.lock();
        let size = self.scheduler.batch_size.min(queue.waiting.len());
        let (mut operations, mut callers) = (Vec::with_capacity(size), Vec::with_capacity(size));
        while operations.len() < size
            && let Some((operation, caller)) = queue.waiting.pop_front()
        {
            if caller.has_queued_too_long(now) {
                caller.turn_away(now);
            } else if !caller.answer.is_closed() {
                operations.push(operation);
                callers.push(Some(caller));
            }
        }
        (self.is_idle, self.is_counted) = (false, !operations.is_empty());
        queue.idle_senders -= 1;
        queue.senders -= usize::from(!self.is_counted);
        (operations, callers)
    }
}

/// A store that panics ends the task too. If it was the last, nobody would answer those in the queue.
impl Drop for Sender {
    fn drop(&mut self) {
        let mut queue = self.scheduler.batcher.0.lock();
        queue.senders -= usize::from(self.is_counted);
        queue.idle_senders -= usize::from(self.is_idle);
        if self.is_counted && queue.senders == 0 {
            queue.waiting.clear();
        }
    }
}
