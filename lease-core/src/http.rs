//! What an HTTP status means on any store, and on the proxies in front of one.

use crate::ErrorKind;

/// The kind of error for an HTTP status that says that a later try may work, or else `None`.
/// `unanswered` is what a lost reply means: `Indeterminate` for a write.
pub fn transient_http_status(status: u16, unanswered: ErrorKind) -> Option<ErrorKind> {
    match status {
        // Each of these says that the request was turned away before it ran.
        421 | 425 | 429 => Some(ErrorKind::Unavailable),
        // No standard has a status from 452 to 499. Servers and proxies use them for a request that
        // they gave up halfway, as MinIO and nginx do with 499 and AWS's load balancer with 460.
        408 | 452.. => Some(unanswered),
        _ => None,
    }
}
