//! What a store that can notify gives to a watch.

use std::fmt;

use futures_util::stream::BoxStream;

use crate::{Error, Name, Status};

/// The names that a watch is about.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum Scope {
    /// One name.
    Name(Name),
    /// Every name that starts with this, which may be empty.
    Prefix(String),
}

impl Scope {
    /// The name or the prefix.
    pub fn as_str(&self) -> &str {
        match self {
            Self::Name(name) => name,
            Self::Prefix(prefix) => prefix,
        }
    }

    /// Whether `name` is among them.
    pub fn contains(&self, name: &Name) -> bool {
        match self {
            Self::Name(own) => own == name,
            Self::Prefix(prefix) => name.starts_with(prefix),
        }
    }
}

/// The answer to [`Store::watch`](crate::Store::watch). One client's watches of a scope share it.
pub struct Feed {
    /// The names that are held or have a note. Other free names may be included.
    pub current: Vec<Status>,
    /// A name's status after each later grant, release, revoke and note, in order. Renewals may be
    /// included. An expiry may be left out if the holder's [`Expiry`](crate::Expiry) says when it is.
    ///
    /// A complete feed must end, or yield an error, once it may have missed a change. The engine then
    /// watches again. Dropping it ends the watch.
    pub changes: BoxStream<'static, Result<Status, Error>>,
    /// Whether `changes` has every one. A store that only learns that something changed, and then
    /// reads, may merge those that come between two reads. It must still yield the last of them.
    pub is_complete: bool,
}

impl fmt::Debug for Feed {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Feed").field("current", &self.current).finish_non_exhaustive()
    }
}
