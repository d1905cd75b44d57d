//! What an HTTP status means on any store, and on the proxies in front of one.

use crate::ErrorKind;

/// The kind of error for an HTTP status that says that a later try may work, or else `None`.
/// `unanswered` is what a lost reply means: `Indeterminate` for a write.
pub fn transient_http_status(status: u16, unanswered: ErrorKind) -> Option<ErrorKind> {
    match status {
        // Each of these says that the request was turned away before it ran.
        425 | 429 => Some(ErrorKind::Unavailable),
        // MinIO and nginx give 499, and AWS's load balancer 460, when they think that the client has
        // gone. The request may have run by then.
        408 | 460 | 499 | 500.. => Some(unanswered),
        _ => None,
    }
}
