//! `Store::watch`, on a store that can notify.

use anyhow::{Context, Result, bail, ensure};
use futures_util::TryStreamExt;
use lease_core::{
    FencingToken, Name, Note, Status, Store,
    store::{Claim, Claimed, Feed, Scope, Terms},
};
use tokio::time::timeout;

use crate::{Skip, context::Cx};

/// How many grants come and go before the watches are read.
const GRANTS: usize = 10;

/// The part of a status that a renewal does not change.
#[derive(Clone, Debug, Default, PartialEq)]
struct Seen {
    token: Option<FencingToken>,
    revoked: bool,
    note: Note,
}

impl From<&Status> for Seen {
    fn from(Status { holder, note, .. }: &Status) -> Self {
        let (token, revoked) = holder.as_ref().map_or((None, false), |h| (h.token, h.revoked));
        Self { token, revoked, note: note.clone() }
    }
}

async fn grant(store: &dyn Store, claim: &Claim) -> Result<Seen> {
    match store.claim(claim, &Terms::default()).await? {
        Claimed::Granted(new) => {
            Ok(Seen { token: Some(new.token), revoked: false, note: new.note })
        }
        other => bail!("a free name was answered with {other:?}"),
    }
}

pub(super) async fn a_watch_misses_no_change(cx: Cx) -> Result<()> {
    let cx = cx.without_expiry();
    let [writer, watcher] = cx.nodes(["a", "b"]).await?;
    let (store, prefix) = (&*writer.store, format!("{}-in-", cx.name));
    // The second name starts with the first, which a watch of one name must not mistake.
    let (watched, longer, outside) =
        (cx.renamed("in-a")?, cx.renamed("in-ab")?, cx.renamed("out")?);
    let first = watched.claim("a");
    let mut history = vec![grant(store, &first).await?];

    let mut feeds = Vec::new();
    for scope in [Scope::Name(watched.name.clone()), Scope::Prefix(prefix)] {
        feeds.extend(watcher.store.watch(&scope).await?.map(|feed| (scope, feed)));
    }
    if feeds.is_empty() {
        store.release(&first, false).await?;
        return Skip::because("the store cannot notify");
    }

    let mut longer_history = vec![Seen::default()];
    let (neighbour, stranger) = (longer.claim("a"), outside.claim("a"));
    grant(store, &stranger).await?;
    longer_history.push(grant(store, &neighbour).await?);
    let (note, token) = (Note { version: 1, text: "text".into() }, history[0].token);
    store.write_note(&first, &note).await?;
    store.revoke(&first.name, token.context("a grant has a token")?).await?;
    store.release(&first, false).await?;
    let free = Seen { note, ..Seen::default() };
    history.extend([false, true].map(|revoked| Seen { token, revoked, ..free.clone() }));
    history.push(free.clone());
    for _ in 0..GRANTS {
        let claim = watched.claim("a");
        history.extend([grant(store, &claim).await?, free.clone()]);
        store.release(&claim, false).await?;
    }
    // No earlier state is like this one, so a feed that merges changes must reach it too.
    let last = watched.claim("a");
    history.push(grant(store, &last).await?);
    store.release(&stranger, false).await?;
    store.release(&neighbour, false).await?;
    longer_history.push(Seen::default());

    for (scope, feed) in feeds {
        let mut due = vec![(&watched.name, &history[..]), (&longer.name, &longer_history[..])];
        due.retain(|(name, _)| scope.contains(name));
        let shown = timeout(cx.soon(), shows(feed, due)).await.context("a change never came");
        shown.flatten().with_context(|| format!("watching {scope:?}"))?;
    }
    Ok(store.release(&last, false).await?)
}

/// Checks that `feed` takes each name through exactly these states, and shows no other name. One that
/// is not complete may leave out any but the last.
async fn shows(mut feed: Feed, mut due: Vec<(&Name, &[Seen])>) -> Result<()> {
    for status in &feed.current {
        ensure!(due.iter().any(|(name, _)| **name == status.name), "it began with {status:?}");
    }
    for (name, states) in &due {
        let current = feed.current.iter().find(|status| status.name == **name);
        let current = current.map(Seen::from).unwrap_or_default();
        ensure!(current == states[0], "{name} began as {current:?}, not {:?}", states[0]);
    }
    while due.iter().any(|(_, states)| states.len() > 1) {
        let status = feed.changes.try_next().await?.context("the watch ended")?;
        let own = due.iter_mut().find(|(name, _)| **name == status.name);
        let (_, states) = own.with_context(|| format!("it showed {status:?}"))?;
        let seen = Seen::from(&status);
        if seen != states[0] {
            let later = states.iter().position(|state| *state == seen);
            *states = &states[later.filter(|_| !feed.is_complete).unwrap_or(1)..];
            let next = states.first();
            ensure!(next == Some(&seen), "it showed {seen:?} where {next:?} came next");
        }
    }
    Ok(())
}
