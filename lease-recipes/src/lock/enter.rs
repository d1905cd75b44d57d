//! Takes a slot: for a permit, a reader or a member of a group.

use std::{collections::HashMap, future::ready, pin::pin, time::Duration};

use futures_util::{FutureExt, StreamExt};
use lease_core::{Attempt, Busy, Error, ErrorKind, Expiry, Guard, Holder, Moment, View};

use super::{Gate, Lock, LockAttempt, Policy};
use crate::{
    LockGuard,
    mark::{Kind, MOST_SLOTS, Mark},
    names,
};

/// A watch of a prefix does not show a slot that was freed just before it began, so a waiter looks again
/// this soon, and then ever less often.
const FIRST_LOOK: Duration = Duration::from_millis(50);

type Taken = Result<(u32, Guard), Busy>;

impl Lock {
    pub(super) async fn enter(&self, wanted: &Mark, policy: Policy) -> Result<LockAttempt, Error> {
        let gate = &self.gates[0];
        let guard = match self.take_turn(gate, policy).await? {
            Attempt::Acquired(guard) => guard,
            Attempt::Busy(busy) => return Ok(LockAttempt::Busy(busy)),
        };
        // The slot counts only if the gate outlasts its grant. Then the next writer is sure to find it.
        let taken = guard.run(async {
            let mark = self.agree(gate, &guard, wanted).await?;
            match mark.kind {
                Kind::Semaphore => self.take_free_slot(gate, &guard, mark.slots, policy).await,
                Kind::Shared | Kind::Shards => self.take_any_slot(gate, &guard, mark).await.map(Ok),
            }
        });
        let refusal = match taken.await.flatten() {
            Ok(Ok((slot, held))) => {
                return Ok(LockAttempt::Acquired(LockGuard::of_slot(guard, slot, held)));
            }
            Ok(Err(busy)) => Ok(LockAttempt::Busy(busy)),
            Err(error) => Err(error),
        };
        // A failure has been logged, and is retried in the background.
        let _ = guard.release().await;
        refusal
    }

    /// Takes the gate. One that is held by someone who is only entering is no reason to give up.
    async fn take_turn(&self, gate: &Gate, policy: Policy) -> Result<Attempt, Error> {
        match self.take(&gate.handle, policy).await? {
            Attempt::Busy(busy)
                if !matches!(policy, Policy::Until(_)) && names::is_entering(&busy.holder) =>
            {
                gate.handle.wait_timeout(gate.handle.request_timeout()).await
            }
            attempt => Ok(attempt),
        }
    }

    /// The name's mark, which is written if there is none. It fails if that is not what is `wanted`.
    async fn agree(&self, gate: &Gate, view: &View, wanted: &Mark) -> Result<Mark, Error> {
        let (name, note) = (view.name(), view.note().text);
        let why = match Mark::read(name, &note)? {
            None if note.is_empty() => None,
            None => Some(format!(
                "has a note, which {} would overwrite; use another name",
                wanted.describe()
            )),
            Some(mark)
                if mark.kind != wanted.kind || mark.kind == Kind::Semaphore && mark != *wanted =>
            {
                Some(format!(
                    "is {}, not {}; use another name, or clear its note with `lease note NAME ''`",
                    mark.describe(),
                    wanted.describe()
                ))
            }
            Some(mark) if mark.shards == wanted.shards => return Ok(mark),
            Some(mark) => self.empty_slots(gate, view, mark, Policy::Watch).await?.map(|busy| {
                format!(
                    "has a member, {:?}, with other shards; stop all before changing them",
                    busy.holder.owner
                )
            }),
        };
        match why {
            Some(why) => Err(Error::invalid(format!("{name:?} {why}"))),
            None => wanted.write(view).await.map(|()| wanted.clone()),
        }
    }

    async fn try_slot(&self, gate: &Gate, view: &View, slot: u32) -> Result<Taken, Error> {
        Ok(match self.take(&gate.slots.contender(slot, view.token())?, Policy::Try).await? {
            Attempt::Acquired(guard) => {
                *gate.slots.last_taken.lock() = Some(slot);
                Ok((slot, guard))
            }
            Attempt::Busy(busy) => Err(busy),
        })
    }

    /// Tries slots at random, and doubles their number whenever several in a row are held. So a few tries
    /// are enough, and the records stay in proportion to the most holders that there have been at once.
    async fn take_any_slot(
        &self,
        gate: &Gate,
        view: &View,
        mut mark: Mark,
    ) -> Result<(u32, Guard), Error> {
        let mut last_taken = *gate.slots.last_taken.lock();
        loop {
            for _ in 0..mark.slots.min(3) {
                let slot = last_taken.take().filter(|&slot| slot < mark.slots);
                let slot = slot.unwrap_or_else(|| fastrand::u32(..mark.slots));
                match self.try_slot(gate, view, slot).await? {
                    Ok(taken) => return Ok(taken),
                    Err(busy) if looks_dead(&busy.holder) => {
                        let slots = gate.slots.clone();
                        tokio::spawn(async move { slots.clear(slot, Policy::Watch).await });
                    }
                    Err(_) => {}
                }
            }
            if mark.slots == MOST_SLOTS {
                let why =
                    format!("nearly all of the {MOST_SLOTS} slots of {:?} are held", view.name());
                return Err(Error::new(ErrorKind::Unavailable, why));
            }
            mark.slots = (mark.slots * 2).min(MOST_SLOTS);
            mark.write(view).await?;
        }
    }

    /// Only the holder of the gate looks for a slot, and it tries one at a time.
    async fn take_free_slot(
        &self,
        gate: &Gate,
        view: &View,
        count: u32,
        policy: Policy,
    ) -> Result<Taken, Error> {
        let first = gate.slots.last_taken.lock().unwrap_or_else(|| fastrand::u32(..count));
        let mut busy = match self.try_slot(gate, view, first).await? {
            Ok(taken) => return Ok(Ok(taken)),
            Err(busy) => busy,
        };
        let (clock, ttl) = (gate.handle.client().clock(), gate.handle.ttl());
        let freed = gate
            .slots
            .changes(count)?
            .filter(|it| ready(it.as_ref().is_ok_and(|it| it.holder.is_none())));
        let (mut freed, mut pause, mut due) = (pin!(freed), FIRST_LOOK, HashMap::new());
        loop {
            let mut holders: Vec<_> = (0..).zip(gate.slots.holders(count).await?).collect();
            holders.sort_by_key(|(_, holder)| holder.is_some());
            for (slot, holder) in holders {
                if let Some(holder) = holder {
                    let due = due.entry(slot).or_insert(Moment::default());
                    if !matches!(holder.expiry, Expiry::WhenUnchanged { .. }) || clock.now() < *due
                    {
                        continue;
                    }
                    let look = if policy == Policy::Watch { policy } else { Policy::Try };
                    if let Some(alive) = gate.slots.clear(slot, look).await? {
                        (*due, busy) = (clock.now() + alive.retry_after, alive);
                        continue;
                    }
                }
                match self.try_slot(gate, view, slot).await? {
                    Ok(taken) => return Ok(Ok(taken)),
                    Err(other) => busy = other,
                }
            }
            let Policy::Until(end) = policy else { return Ok(Err(busy)) };
            if end <= clock.now() {
                return Ok(Err(busy));
            }
            self.latest.lock().1 = Some(busy.holder.clone());
            let next_due = due.values().copied().filter(|&due| due > clock.now()).min();
            let look = end.min(clock.now() + pause).min(next_due.unwrap_or(Moment::NEVER));
            clock.timeout_at(look, freed.next()).await;
            // The next look covers every change so far.
            while freed.next().now_or_never().is_some() {}
            pause = (pause * 4).min(ttl / 3);
        }
    }
}

/// Only a store that expires nothing shows a dead holder. Its stamp is a hint, and nothing rests on it.
fn looks_dead(holder: &Holder) -> bool {
    let silence = holder.renewed.and_then(|renewed| renewed.elapsed().ok());
    matches!(holder.expiry, Expiry::WhenUnchanged { ttl, .. } if silence > Some(ttl))
}
