use std::{fmt, sync::Arc, time::Duration};

use crate::store::Page;

/// What went wrong, in terms of what the caller can do about it.
///
/// "Someone else has it" is not among these: that is an answer, not an error.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum ErrorKind {
    /// A name, TTL, URL or other argument is not acceptable. Nothing was sent.
    Invalid,
    /// The store did not answer, or is overloaded. Nothing was changed.
    Unavailable,
    /// A write was sent and its answer did not arrive. It may have applied, and may yet apply.
    Indeterminate,
    /// The store refused the credentials, or they lack a permission.
    Denied,
    /// Nobody is known to hold the name, but it cannot be granted before [`Error::retry_after`]:
    /// the store may have forgotten a holder, or this handle was revoked.
    NotYet,
    /// The store is not set up for leases: a missing table, a bad certificate, an unsafe setting.
    Setup,
    /// The record is corrupt, of another type or of a newer format. It was left untouched.
    BadRecord,
    /// The store issued a token that is not above an earlier one. It needs an
    /// [`advance`](crate::Handle::advance).
    TokenRegressed,
    /// The grant that this operation needs has ended.
    NotHeld,
}

/// The error of every operation. Its message names the lease, the store, the cause and, where
/// there is one, the remedy. It never contains a secret or a control character.
#[derive(Clone, thiserror::Error)]
#[error(transparent)]
pub struct Error(Box<Detail>);

#[derive(Clone, Debug, thiserror::Error)]
struct Detail {
    kind: ErrorKind,
    context: Option<String>,
    message: String,
    retry_after: Option<Duration>,
    transient: bool,
    may_have_applied: bool,
    is_answer: bool,
    is_about_login: bool,
    holder_vanished: bool,
    /// The good records of a page that has bad ones, and the errors of all of those.
    rest_of_page: Option<Arc<(Page, Vec<Error>)>>,
    #[source]
    source: Option<Arc<dyn std::error::Error + Send + Sync>>,
}

impl Error {
    /// An error whose `message` gives the cause and the remedy. The engine adds the operation, the
    /// lease and the store.
    pub fn new(kind: ErrorKind, message: impl Into<String>) -> Self {
        use ErrorKind::{Indeterminate, NotYet, Unavailable};
        Self(Box::new(Detail {
            kind,
            context: None,
            message: message.into(),
            retry_after: None,
            transient: matches!(kind, Unavailable | Indeterminate | NotYet),
            may_have_applied: kind == Indeterminate,
            is_answer: kind == NotYet,
            is_about_login: false,
            holder_vanished: false,
            rest_of_page: None,
            source: None,
        }))
    }

    /// An [`ErrorKind::Invalid`].
    pub fn invalid(message: impl Into<String>) -> Self {
        Self::new(ErrorKind::Invalid, message)
    }

    /// An [`ErrorKind::NotYet`] that clears after `wait`. The time is added to `message` when the
    /// error is shown.
    pub fn not_yet(wait: Duration, message: impl Into<String>) -> Self {
        let mut error = Self::new(ErrorKind::NotYet, message);
        error.0.retry_after = Some(wait);
        error
    }

    /// The [`ErrorKind::NotYet`] for a grant with this `ttl` that has gone from the store without a
    /// release. Its holder may still be alive, so the engine claims nothing for that long.
    pub fn holder_vanished(ttl: Duration) -> Self {
        let why = "the holder's record has gone without a release, so it may still be running";
        let mut error = Self::not_yet(ttl, why);
        error.0.holder_vanished = true;
        error
    }

    /// The [`ErrorKind::BadRecord`] for a record that cannot be read. `record` says where it is.
    pub fn bad_record(record: impl fmt::Display, why: impl fmt::Display) -> Self {
        let message =
            format!("{record} is not a valid lease record ({why}); it was left untouched");
        Self::new(ErrorKind::BadRecord, message)
    }

    /// The [`ErrorKind::BadRecord`] for a record that a later release wrote.
    pub fn newer_format(record: impl fmt::Display, found: u64, known: u64) -> Self {
        let message = format!(
            "{record} has format {found}, newer than the format {known} that this release reads; \
             it was left untouched: upgrade this program"
        );
        Self::new(ErrorKind::BadRecord, message)
    }

    /// The [`ErrorKind::BadRecord`] for a name whose next token would be above
    /// [`FencingToken::MAX`](crate::FencingToken::MAX).
    pub fn tokens_exhausted() -> Self {
        Self::new(ErrorKind::BadRecord, "the name's tokens are used up; use another name")
    }

    /// The [`ErrorKind::NotHeld`] for a claim that arrives after its own release.
    pub fn withdrawn() -> Self {
        Self::new(ErrorKind::NotHeld, "the claim was withdrawn before it applied")
    }

    /// Keeps the client library's own error, as [`source`](std::error::Error::source).
    #[must_use]
    pub fn with_source(mut self, source: impl std::error::Error + Send + Sync + 'static) -> Self {
        self.0.source = Some(Arc::new(source));
        self
    }

    /// Says that a write may have applied, whatever went wrong afterwards.
    #[must_use]
    pub fn after_write(mut self) -> Self {
        if self.0.kind == ErrorKind::Unavailable {
            self.0.kind = ErrorKind::Indeterminate;
        }
        self.0.may_have_applied = true;
        self
    }

    /// Says that the store itself answered that it is busy, loading, full or throttling. That shows
    /// that its address is right, so it counts as [contact](crate::Stats::last_contact).
    #[must_use]
    pub fn answered(mut self) -> Self {
        self.0.is_answer = true;
        self
    }

    /// Says that the password, token or certificate is at fault, and not a permission for one name.
    /// If the client has logged in before, they may be in mid-rotation, so the engine tries again
    /// for a while. [`Link`](crate::store::Link) marks every failure to connect in this way.
    #[must_use]
    pub fn about_login(mut self) -> Self {
        self.0.is_about_login = true;
        self
    }

    /// What went wrong.
    pub fn kind(&self) -> ErrorKind {
        self.0.kind
    }

    /// Whether the operation may have taken effect despite the error.
    pub fn may_have_applied(&self) -> bool {
        self.0.may_have_applied
    }

    /// Whether the same call can succeed later with nobody's help. That includes the first two
    /// minutes in which credentials that have worked are refused, as they are during a rotation.
    pub fn is_transient(&self) -> bool {
        self.0.transient
    }

    /// How long until an [`ErrorKind::NotYet`] clears.
    pub fn retry_after(&self) -> Option<Duration> {
        self.0.retry_after
    }

    pub(crate) fn is_answer(&self) -> bool {
        self.0.is_answer
    }

    pub(crate) fn is_about_login(&self) -> bool {
        self.0.is_about_login
    }

    /// The TTL that was given to [`holder_vanished`](Self::holder_vanished).
    pub(crate) fn vanished_ttl(&self) -> Option<Duration> {
        self.retry_after().filter(|_| self.0.holder_vanished)
    }

    pub(crate) fn with_rest_of_page(mut self, good: Page, bad: Vec<Self>) -> Self {
        self.0.rest_of_page = Some(Arc::new((good, bad)));
        self
    }

    pub(crate) fn into_rest_of_page(mut self) -> Result<(Page, Vec<Self>), Self> {
        self.0.rest_of_page.take().map(Arc::unwrap_or_clone).ok_or(self)
    }

    pub(crate) fn into_transient(mut self) -> Self {
        self.0.transient = true;
        self
    }

    /// The error as it reads after `elapsed`, with less time left to wait.
    pub(crate) fn aged(mut self, elapsed: Duration) -> Self {
        self.0.retry_after = self.0.retry_after.map(|wait| wait.saturating_sub(elapsed));
        self
    }

    pub(crate) fn in_context(mut self, context: impl FnOnce() -> String) -> Self {
        self.0.context.get_or_insert_with(context);
        self
    }
}

/// This is what `unwrap` and a failed `main` print, so it must be as easy to read as the message.
/// `{:#?}` shows every field, with the client library's own error.
impl fmt::Debug for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if f.alternate() {
            write!(f, "{:#?}", self.0)
        } else {
            write!(f, "{:?}: {self}", self.kind())
        }
    }
}

impl fmt::Display for Detail {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if let Some(context) = &self.context {
            write!(f, "{context}: ")?;
        }
        // Messages quote servers and foreign records, and end up on terminals.
        for c in self.message.chars() {
            if c.is_control() { write!(f, "{}", c.escape_debug())? } else { write!(f, "{c}")? }
        }
        if let Some(wait) = self.retry_after {
            write!(f, "; nothing is granted for another {wait:.1?}")?;
        }
        if self.may_have_applied {
            f.write_str(" (it may have applied)")?;
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn debug_is_the_kind_and_the_message() {
        let error = Error::new(ErrorKind::Setup, "run `lease init`");
        assert_eq!(format!("{error:?}"), "Setup: run `lease init`");
        assert!(format!("{error:#?}").contains("may_have_applied: false"));
    }
}
