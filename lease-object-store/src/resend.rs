//! Gets past connections that the server has closed.
//!
//! MinIO closes a connection after it refuses a conditional write, and does not say so in its reply.
//! The next request is sent at once, so it often takes that connection from the pool. The engine's
//! retry is no help, because it would begin again with the write that was refused.

use object_store::{
    Error::{AlreadyExists, NotFound, Precondition},
    Result,
    client::{HttpError, HttpErrorKind},
};

use crate::error::{Action, find};

/// A pool can have several such connections when writes race.
const RESENDS: usize = 3;

/// Sends a request, and again if its connection closes before the reply. Every write is conditional,
/// so only one copy can apply.
pub(crate) async fn resend<T, F: Future<Output = Result<T>>>(
    action: Action,
    send: impl Fn() -> F,
) -> Result<T> {
    let first = match send().await {
        Err(error) if is_closed(&error) => error,
        result => return result,
    };
    for _ in 0..RESENDS {
        match send().await {
            Err(error) if is_closed(&error) => {}
            answer
            @ (Ok(_) | Err(AlreadyExists { .. } | NotFound { .. } | Precondition { .. })) => {
                return answer;
            }
            // This failure might say that nothing changed, though the first copy may have applied.
            Err(_) if action == Action::Write => break,
            failure => return failure,
        }
    }
    Err(first)
}

fn is_closed(error: &object_store::Error) -> bool {
    let kind = find::<HttpError>(error).map(HttpError::kind);
    matches!(kind, Some(HttpErrorKind::Request | HttpErrorKind::Interrupted))
}
