//! What an HTTP status means on any store, and on the proxies in front of one.

use crate::ErrorKind;

/// Whether a later try may get past this HTTP status.
pub fn is_transient_http_status(status: u16) -> bool {
    // MinIO and nginx give 499, and AWS's load balancer 460, when they think that the client has gone.
    matches!(status, 408 | 425 | 429 | 460 | 499..)
}

/// The kind of error for an HTTP status that a later try may get past, or else `None`.
/// `unanswered` is what a lost reply means: `Indeterminate` for a write.
pub fn transient_http_status(status: u16, unanswered: ErrorKind) -> Option<ErrorKind> {
    // Only these two say that the request was turned away before it ran.
    let kind = if matches!(status, 425 | 429) { ErrorKind::Unavailable } else { unanswered };
    is_transient_http_status(status).then_some(kind)
}
