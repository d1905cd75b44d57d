//! Reads what is stored for names.

use lease_core::{Error, Holder, Name, Options, Status, store::GrantId};
use zookeeper_client::{CreateMode, Error as ZkError, MultiReadResult, Stat};

use crate::{
    connection::Connection,
    format::{self, Ended, Node, Record},
    paths::{self, Paths, Root},
    transaction::Write,
};

/// A name, and the claims whose own nodes and predecessors are wanted besides the first node.
pub(crate) struct Lookup<'a> {
    pub(crate) name: &'a Name,
    pub(crate) ids: Vec<GrantId>,
    /// A child that is likely to be wanted. Asking for it at once can save a round trip.
    pub(crate) expected: Option<String>,
}

/// One name as a server showed it, which may be out of date.
pub(crate) struct Queue {
    pub(crate) paths: Paths,
    /// The data and version of the queue's own node, if that exists.
    pub(crate) parent: Option<(Vec<u8>, i32)>,
    /// The contenders, in order.
    children: Vec<String>,
    /// The contenders that have been read, by position.
    nodes: Vec<(usize, Node)>,
    /// Its floor has been raised to the time of its last write.
    pub(crate) record: Record,
    pub(crate) record_version: Option<i32>,
    ended: Ended,
    ended_version: Option<i32>,
}

/// How many contenders [`Ended::also`] remembers.
const ENDED: usize = 64;

impl Queue {
    pub(crate) fn node(&self, position: usize) -> Option<&Node> {
        self.nodes.iter().find(|(at, _)| *at == position).map(|(_, node)| node)
    }

    pub(crate) fn first(&self) -> Option<&Node> {
        self.node(0)
    }

    pub(crate) fn first_child(&self) -> Option<&str> {
        self.children.first().map(String::as_str)
    }

    fn position(&self, id: GrantId) -> Option<usize> {
        let prefix = (!self.children.is_empty()).then(|| paths::child_prefix(id))?;
        self.children.iter().position(|child| child.starts_with(&prefix))
    }

    /// A claim's position and node.
    pub(crate) fn own(&self, id: GrantId) -> Option<(usize, &Node)> {
        let position = self.position(id)?;
        Some((position, self.node(position)?))
    }

    pub(crate) fn status(&self, name: &Name) -> Status {
        let holder = self.first().map(Node::holder);
        Status { name: name.clone(), holder, note: self.record.note() }
    }

    /// Whether an advance came while this node was still waiting, so that its token is too low.
    pub(crate) fn is_overtaken(&self, node: &Node) -> bool {
        let Record { advanced, exempt, .. } = self.record;
        node.token().is_some_and(|token| token.get() <= advanced && Some(token) != exempt)
    }

    /// Fails if `seen` has left the queue, and was neither released nor taken over.
    pub(crate) fn check_vanished(&self, seen: Option<&Holder>) -> Result<(), Error> {
        let Some(Holder { token: Some(token), ttl, .. }) = seen else { return Ok(()) };
        let has_ended = token.get() <= self.ended.through || self.ended.also.contains(token);
        if has_ended || self.first().and_then(Node::token) == Some(*token) {
            return Ok(());
        }
        Err(Error::holder_vanished(ttl.unwrap_or(Options::DEFAULT_TTL)))
    }

    /// Writes `record`, if nobody else has since this was read.
    pub(crate) fn put_record(&self, record: &Record) -> Vec<Write> {
        let mut writes = vec![put(&self.paths.record, format::encode(record), self.record_version)];
        if self.ended_version.is_none() {
            writes.push(put(&self.paths.ended, format::encode(&Ended::default()), None));
        }
        // A new record's versions start again, so one of them could pass for that which the holder
        // remembers of a deleted one. A change to the holder's node makes it read.
        if let (None, Some(Node { path, stat, bid: Some(bid), .. })) =
            (self.record_version, self.first())
        {
            writes.push(Write::Set(path.clone(), format::encode(bid), Some(stat.version)));
        }
        writes
    }

    /// Deletes a contender that has not changed, so that nobody takes it for one that vanished.
    pub(crate) fn remove(&self, position: usize, node: &Node) -> Vec<Write> {
        let delete = Write::Delete(node.path.clone(), Some(node.stat.version));
        if position > 0 {
            return vec![Write::Check(self.paths.child(&self.children[0]), None), delete];
        }
        let mut ended = self.ended.clone();
        ended.also = node.token().into_iter().chain(ended.also).take(ENDED).collect();
        let mut writes = vec![delete];
        if self.record_version.is_none() {
            writes.push(put(&self.paths.record, format::encode(&self.record), None));
        }
        writes.push(put(&self.paths.ended, format::encode(&ended), self.ended_version));
        writes
    }

    /// The positions that `ids` call for and that have not been read.
    fn unread(&self, ids: &[GrantId]) -> Vec<usize> {
        let own = ids.iter().filter_map(|&id| self.position(id));
        let mut wanted: Vec<_> = own.flat_map(|at| [at, at.saturating_sub(1)]).chain([0]).collect();
        wanted.sort_unstable();
        wanted.dedup();
        wanted.retain(|&at| at < self.children.len() && self.node(at).is_none());
        wanted
    }

    /// Says whether the node was still there.
    fn add(&mut self, position: usize, data: Option<(Vec<u8>, Stat)>) -> Result<bool, Error> {
        let Some((data, stat)) = data else { return Ok(false) };
        let path = self.paths.child(&self.children[position]);
        self.nodes.push((position, Node::decode(path, &data, stat)?));
        Ok(true)
    }
}

fn put(path: &str, data: Vec<u8>, version: Option<i32>) -> Write {
    match version {
        Some(_) => Write::Set(path.into(), data, version),
        None => Write::Create(path.into(), data, CreateMode::Persistent),
    }
}

impl Connection {
    /// Reads all the names in one or two requests. A bad record fails only its own.
    pub(crate) async fn read(
        &self,
        root: &Root,
        lookups: &[Lookup<'_>],
    ) -> Result<Vec<Result<Queue, Error>>, Error> {
        loop {
            let found = self.try_read(root, lookups).await;
            if let Some(queues) = found.map_err(|error| self.failed(root.as_str(), error))? {
                return Ok(queues);
            }
        }
    }

    /// It is `None` if a contender left between the two requests.
    async fn try_read(
        &self,
        root: &Root,
        lookups: &[Lookup<'_>],
    ) -> Result<Option<Vec<Result<Queue, Error>>>, ZkError> {
        let mut reader = self.client.new_multi_reader();
        let all_paths: Vec<_> = lookups.iter().map(|lookup| root.of(lookup.name)).collect();
        for (paths, lookup) in all_paths.iter().zip(lookups) {
            // The children come first, so that the record has the note of whoever has left.
            reader.add_get_children(&paths.queue)?;
            let expected = lookup.expected.as_ref().map(|child| paths.child(child));
            for path in [&paths.queue, &paths.record, &paths.ended].into_iter().chain(&expected) {
                reader.add_get_data(path)?;
            }
        }
        let mut results = self.call(reader.commit()).await?.into_iter();

        let (mut queues, mut unread) = (Vec::with_capacity(lookups.len()), Vec::new());
        for (paths, lookup) in all_paths.into_iter().zip(lookups) {
            let own = std::array::from_fn(|_| results.next());
            let expected = lookup.expected.as_deref().map(|child| (child, results.next()));
            let queue = self.decode(paths, own, expected);
            for position in queue.iter().flat_map(|queue| queue.unread(&lookup.ids)) {
                unread.push((queues.len(), position));
            }
            queues.push(queue);
        }
        if unread.is_empty() {
            return Ok(Some(queues));
        }

        for &(index, position) in &unread {
            if let Ok(queue) = &queues[index] {
                reader.add_get_data(&queue.paths.child(&queue.children[position]))?;
            }
        }
        let mut results = self.call(reader.commit()).await?.into_iter();
        for (index, position) in unread {
            let (result, Ok(queue)) = (results.next(), &mut queues[index]) else { continue };
            match self.data(&queue.paths.queue, result).and_then(|data| queue.add(position, data)) {
                Ok(true) => {}
                Ok(false) => return Ok(None),
                Err(error) => queues[index] = Err(error),
            }
        }
        Ok(Some(queues))
    }

    fn decode(
        &self,
        paths: Paths,
        [children, parent, record, ended]: [Option<MultiReadResult>; 4],
        expected: Option<(&str, Option<MultiReadResult>)>,
    ) -> Result<Queue, Error> {
        let mut children = match children {
            Some(MultiReadResult::Children { children }) => children,
            other => self.data(&paths.queue, other).map(|_| Vec::new())?,
        };
        children.retain(|child| paths::sequence(child).is_some());
        children.sort_by_cached_key(|child| paths::sequence(child));
        let parent = self.data(&paths.queue, parent)?.map(|(data, stat)| (data, stat.version));
        let (record, record_version) = match self.data(&paths.record, record)? {
            Some((data, stat)) => {
                let record: Record = format::decode(&paths.record, &data)?;
                (record.written_at(stat.mtime), Some(stat.version))
            }
            None => Default::default(),
        };
        let (ended, ended_version) = match self.data(&paths.ended, ended)? {
            Some((data, stat)) => (format::decode(&paths.ended, &data)?, Some(stat.version)),
            None => Default::default(),
        };
        let nodes = Vec::new();
        let mut queue =
            Queue { paths, parent, children, nodes, record, record_version, ended, ended_version };
        if let Some((child, result)) = expected
            && let Some(position) = queue.children.iter().position(|it| it == child)
        {
            queue.add(position, self.data(&queue.paths.queue, result)?)?;
        }
        Ok(queue)
    }

    fn data(
        &self,
        path: &str,
        result: Option<MultiReadResult>,
    ) -> Result<Option<(Vec<u8>, Stat)>, Error> {
        match result {
            Some(MultiReadResult::Data { data, stat }) => Ok(Some((data, stat))),
            Some(MultiReadResult::Error { err: ZkError::NoNode }) => Ok(None),
            Some(MultiReadResult::Error { err }) => Err(self.failed(path, err)),
            _ => Err(self.failed(path, ZkError::MarshallingError)),
        }
    }
}
