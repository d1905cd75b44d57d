//! Sends writes, as many as possible in one `multi`.

use futures_util::future::join_all;
use lease_core::{Clock, Error};
use zookeeper_client::{
    Acl, Acls, CreateMode, Error as ZkError, MultiWriteError, MultiWriteResult,
};

use crate::{connection::Connection, paths::Root};

/// Half of what a server takes by default. It closes the connection on a larger request.
const LARGEST_REQUEST: usize = 512 * 1024;

/// A version of `None` matches any.
pub(crate) enum Write {
    Check(String, Option<i32>),
    Create(String, Vec<u8>, CreateMode),
    Set(String, Vec<u8>, Option<i32>),
    Delete(String, Option<i32>),
}

/// The results of writes that applied together, or `None` if one's condition was false.
pub(crate) type Committed = Result<Option<Vec<MultiWriteResult>>, Error>;

impl Write {
    fn path(&self) -> &str {
        let (Self::Check(path, _)
        | Self::Create(path, ..)
        | Self::Set(path, ..)
        | Self::Delete(path, _)) = self;
        path
    }

    fn size(&self, acl: &[Acl]) -> usize {
        const HEADER: usize = 32;
        let acl = acl.iter().map(|entry| HEADER + entry.id().len());
        let rest = match self {
            Self::Create(_, data, _) => data.len() + acl.sum::<usize>(),
            Self::Set(_, data, _) => data.len(),
            Self::Check(..) | Self::Delete(..) => 0,
        };
        HEADER + self.path().len() + rest
    }
}

impl Connection {
    /// Makes later reads show everything that was acknowledged before this call.
    ///
    /// A `sync` does not, because a leader that has been deposed answers it alone. Every `multi`
    /// passes through the quorum, even one that fails.
    pub(crate) async fn catch_up(&self, root: &Root) -> Result<(), Error> {
        match self.send([&Write::Check(root.as_str().into(), None)], &[]).await {
            Ok(_) | Err(MultiWriteError::OperationFailed { .. }) => Ok(()),
            Err(error) => Err(self.failed(root.as_str(), error.into())),
        }
    }

    /// Applies each transaction atomically. One that fails does not fail the others.
    pub(crate) async fn commit(&self, root: &Root, transactions: &[&[Write]]) -> Vec<Committed> {
        let creates =
            transactions.iter().copied().flatten().any(|w| matches!(w, Write::Create(..)));
        let acl = match creates {
            true => self.acl(root).await,
            false => Ok([].into()),
        };
        let acl = match acl {
            Ok(acl) => acl,
            Err(error) => return transactions.iter().map(|_| Err(error.clone())).collect(),
        };
        let mut size = 0;
        let size_of = |writes: &[Write]| writes.iter().map(|it| it.size(&acl)).sum::<usize>();
        let requests = transactions.chunk_by(|last, next| {
            size += size_of(last);
            let fits = size + size_of(next) <= LARGEST_REQUEST;
            size *= usize::from(fits);
            fits
        });
        let requests: Vec<_> = requests.map(|it| self.commit_together(it, &acl)).collect();
        join_all(requests).await.into_iter().flatten().collect()
    }

    async fn commit_together(&self, transactions: &[&[Write]], acl: &[Acl]) -> Vec<Committed> {
        let writes: Vec<_> = transactions.iter().copied().flatten().collect();
        match self.send(writes, acl).await {
            Ok(results) => {
                let mut results = results.into_iter();
                let own = |writes: &&[Write]| results.by_ref().take(writes.len()).collect();
                transactions.iter().map(own).map(Some).map(Ok).collect()
            }
            // The server names only the first failure, so each is now sent by itself.
            Err(MultiWriteError::OperationFailed { .. }) if transactions.len() > 1 => {
                let alone = async |writes: &[Write]| match self.send(writes, acl).await {
                    Ok(results) => Ok(Some(results)),
                    Err(error) => self.refused(writes, error),
                };
                let requests: Vec<_> = transactions.iter().map(|writes| alone(writes)).collect();
                join_all(requests).await
            }
            Err(error) => transactions.iter().map(|it| self.refused(it, error.clone())).collect(),
        }
    }

    fn refused(&self, writes: &[Write], error: MultiWriteError) -> Committed {
        match error {
            MultiWriteError::RequestFailed { source } => {
                Err(self.failed(writes[0].path(), source).after_write())
            }
            MultiWriteError::OperationFailed { index, source } => match (writes.get(index), source)
            {
                (Some(Write::Create(..)), ZkError::NoNode) => {
                    self.forget_acl();
                    Ok(None)
                }
                (_, ZkError::NoNode | ZkError::NodeExists | ZkError::BadVersion) => Ok(None),
                (write, source) => Err(self.failed(write.map_or("", Write::path), source)),
            },
        }
    }

    async fn send(
        &self,
        writes: impl IntoIterator<Item = &Write>,
        acl: &[Acl],
    ) -> Result<Vec<MultiWriteResult>, MultiWriteError> {
        let mut multi = self.client.new_multi_writer();
        for write in writes {
            match write {
                Write::Check(path, version) => multi.add_check_version(path, version.unwrap_or(-1)),
                Write::Create(path, data, mode) => {
                    multi.add_create(path, data, &mode.with_acls(Acls::new(acl)))
                }
                Write::Set(path, data, version) => multi.add_set_data(path, data, *version),
                Write::Delete(path, version) => multi.add_delete(path, *version),
            }?;
        }
        let sent = Clock::system().now();
        let results = self.call(multi.commit()).await?;
        self.confirm(sent);
        Ok(results)
    }
}
