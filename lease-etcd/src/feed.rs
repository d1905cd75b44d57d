//! Turns a watch of a range of keys into the changes to the names in it.

use std::{
    collections::{HashMap, VecDeque},
    sync::Arc,
    time::Duration,
};

use etcd_client::{Event, EventType, KeyValue, WatchStream};
use futures_util::{StreamExt, stream};
use lease_core::{
    Error,
    ErrorKind::Unavailable,
    Name, Status,
    store::{Feed, Scope},
};
use tokio::time::timeout;

use crate::{
    connection::{Member, Read, revisions},
    context::{Call, Context},
    keys::{self, Kind},
    queue::Queue,
    record::status,
};

/// A watch that is quiet for this long asks for a sign of life, and ends if none comes in as long again.
const QUIET: Duration = Duration::from_secs(10);

/// The keys of one name.
#[derive(Default)]
struct Stored {
    queue: Queue,
    record: Option<KeyValue>,
}

struct Watcher {
    context: Arc<Context>,
    member: Arc<Member>,
    scope: Scope,
    names: HashMap<Name, Stored>,
    /// The names are as they were at this revision.
    revision: i64,
    changes: VecDeque<Result<Status, Error>>,
}

impl Call<'_> {
    pub(crate) async fn feed(&self, scope: &Scope) -> Result<Option<Feed>, Error> {
        let range = match scope {
            Scope::Name(name) => self.keys(name).whole_range(),
            Scope::Prefix(prefix) => keys::prefix_range(self.prefix(), prefix),
        };
        // A watch from a past revision is served 100 ms late, so it begins before the read.
        let watch = self.etcd.watch(range.clone()).await;
        let (stored, revision) = match self.etcd.read_range(range).await {
            // A role may allow the keys of a name, and not the range between them.
            Err(error) if !error.is_transient() && matches!(scope, Scope::Name(_)) => {
                return Ok(None);
            }
            read => read?,
        };
        let mut watcher = Watcher {
            context: self.context.clone(),
            member: self.etcd.member.clone(),
            scope: scope.clone(),
            names: HashMap::new(),
            revision,
            changes: VecDeque::new(),
        };
        for key in stored {
            if let Some((name, kind)) = watcher.name_of(&key) {
                watcher.put(name, kind, key);
            }
        }
        let current = watcher.names.keys().map(|name| watcher.status(name));
        let current = current.filter(|status| watcher.reports(status)).collect::<Result<_, _>>()?;
        let changes = stream::try_unfold((watcher, watch?), |(mut watcher, mut watch)| async {
            Ok(watcher.next(&mut watch).await?.map(|status| (status, (watcher, watch))))
        });
        Ok(Some(Feed { current, changes: changes.boxed(), is_complete: true }))
    }
}

impl Watcher {
    /// The next change, or `None` if etcd has ended the watch.
    async fn next(&mut self, watch: &mut WatchStream) -> Result<Option<Status>, Error> {
        while self.changes.is_empty() {
            let Ok(news) = timeout(QUIET, watch.message()).await else {
                self.check_connection().await?;
                continue;
            };
            let news = news.map_err(|error| {
                self.context.call_on(self.member.clone()).etcd.failed(error.into(), Unavailable)
            })?;
            let Some(news) = news.filter(|news| !news.canceled()) else { return Ok(None) };
            revisions(news.events()).for_each(|(revision, events)| self.apply(revision, events));
        }
        self.changes.pop_front().transpose()
    }

    /// A request for the watch's progress would crash the gRPC proxy of etcd 3.4, so this reads.
    async fn check_connection(&self) -> Result<(), Error> {
        let call = self.context.call_on(self.member.clone());
        let any_key = Read::key(format!("{}{}%", call.prefix(), self.scope.as_str()));
        match timeout(QUIET, call.etcd.read([any_key])).await {
            Ok(Err(error)) if error.is_transient() => Err(error),
            Ok(_) => Ok(()),
            Err(_) => {
                self.context.link.discard(&self.member);
                Err(Error::new(Unavailable, "the watch has gone silent"))
            }
        }
    }

    /// Applies the events of one revision, and reports the names whose holder or note they changed.
    fn apply(&mut self, revision: i64, events: &[Event]) {
        if revision <= self.revision {
            return;
        }
        self.revision = revision;
        let mut before = HashMap::new();
        for (event, key) in events.iter().filter_map(|event| Some((event, event.kv()?))) {
            let Some((name, kind)) = self.name_of(key) else { continue };
            before.entry(name.clone()).or_insert_with(|| self.status(&name).ok());
            if event.event_type() == EventType::Put {
                self.put(name, kind, key.clone());
            } else {
                self.delete(&name, kind, key.key());
            }
        }
        for (name, before) in before {
            let after = self.status(&name);
            if (before.is_none() || after.as_ref().ok() != before.as_ref()) && self.reports(&after)
            {
                self.changes.push_back(after);
            }
        }
    }

    /// One bad record must not end the watch of a whole prefix.
    fn reports(&self, status: &Result<Status, Error>) -> bool {
        status.is_ok() || matches!(self.scope, Scope::Name(_))
    }

    fn name_of(&self, key: &KeyValue) -> Option<(Name, Kind)> {
        let (escaped, kind) = keys::split(&self.context.config.prefix, key.key())?;
        keys::unescape(escaped).filter(|name| self.scope.contains(name)).map(|name| (name, kind))
    }

    fn put(&mut self, name: Name, kind: Kind, key: KeyValue) {
        match kind {
            Kind::Record => self.names.entry(name).or_default().record = Some(key),
            // As in a list, a key with no etcd lease does not make a name.
            Kind::Queued if key.lease() == 0 && matches!(self.scope, Scope::Prefix(_)) => {
                self.delete(&name, kind, key.key());
            }
            Kind::Queued => self.names.entry(name).or_default().queue.put(key),
        }
    }

    fn delete(&mut self, name: &Name, kind: Kind, key: &[u8]) {
        let Some(stored) = self.names.get_mut(name) else { return };
        match kind {
            Kind::Record => stored.record = None,
            Kind::Queued => drop(stored.queue.delete(key)),
        }
        if stored.record.is_none() && stored.queue.len() == 0 {
            self.names.remove(name);
        }
    }

    fn status(&self, name: &Name) -> Result<Status, Error> {
        let Some(Stored { queue, record }) = self.names.get(name) else {
            return Ok(Status::vacant(name.clone()));
        };
        status(&self.context.config.prefix, name.clone(), queue.front(), record.as_ref())
    }
}
