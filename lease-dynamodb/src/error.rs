//! What each DynamoDB error means for a lease.

use std::{error::Error as StdError, iter};

use aws_credential_types::provider::error::CredentialsError;
use aws_sdk_dynamodb::{
    error::{ProvideErrorMetadata, SdkError},
    operation::transact_write_items::TransactWriteItemsError,
    types::CancellationReason,
};
use lease_core::{
    Error,
    ErrorKind::{self, Denied, Invalid, Setup, Unavailable},
    store::{Secrets, transient_http_status},
};

/// `unanswered` is what a request that failed halfway means: `Indeterminate` for a write.
pub(crate) fn classify<E>(error: SdkError<E>, unanswered: ErrorKind) -> Error
where
    E: ProvideErrorMetadata + StdError + Send + Sync + 'static,
{
    if let Some(own) = causes(&error).find_map(|cause| cause.downcast_ref::<Error>()) {
        return own.clone();
    }
    if let Some(cause) = causes(&error).find_map(|cause| cause.downcast_ref()) {
        return no_credentials(cause);
    }
    let status = error.raw_response().map(|response| response.status().as_u16());
    // After its first line, a refused signature quotes the request with its session token.
    let message = error.message().and_then(|message| message.lines().next()).unwrap_or("");
    let text = match (error.code(), status) {
        (Some(code), _) => format!("{code}: {message}"),
        (None, Some(status)) => format!("HTTP {status}: {}", describe(&error)),
        (None, None) => describe(&error),
    };
    let code = error.code().map(|code| code.trim_end_matches("Exception"));
    let (kind, remedy) = match code {
        // The SDK takes the time from this reply, and signs the next request with it.
        Some("InvalidSignature") if is_skew(message) => {
            (Unavailable, "; check this machine's clock")
        }
        Some("RequestExpired" | "RequestTimeTooSkewed") => {
            (Unavailable, "; check this machine's clock")
        }
        Some("AccessDenied") => (Denied, "; docs/dynamodb.md has the IAM policy that leases need"),
        Some(
            "UnrecognizedClient"
            | "InvalidSignature"
            | "IncompleteSignature"
            | "MissingAuthenticationToken"
            | "ExpiredToken",
        ) => (Denied, "; check the AWS credentials and the region"),
        Some("ResourceNotFound") => (
            Setup,
            "; the table does not exist: check its name and the region, or create it with \
             `lease init` or `Client::init`",
        ),
        Some("ProvisionedThroughputExceeded" | "Throttling" | "RequestLimitExceeded") => {
            (Unavailable, "; if it lasts, raise the table's capacity")
        }
        Some(
            "TransactionConflict" | "ReplicatedWriteConflict" | "LimitExceeded" | "ResourceInUse",
        ) => (Unavailable, ""),
        Some("TransactionCanceled") if is_busy(message) => (Unavailable, ""),
        Some("TransactionCanceled" | "Validation") => (Invalid, ""),
        Some("TransactionInProgress" | "RequestTimeout") => (unanswered, ""),
        _ => match status {
            Some(status) if let Some(kind) = transient_http_status(status, unanswered) => {
                (kind, "")
            }
            Some(401 | 403) => (Denied, "; check the AWS credentials and the endpoint"),
            Some(300..) => (Setup, "; check the endpoint"),
            Some(_) => (unanswered, ""),
            None => without_reply(&error, &text, unanswered),
        },
    };
    // The secret key is never sent, and a session token is recognised by its length.
    let secrets = Secrets::default();
    let mut classified = Error::new(kind, secrets.hide(&text) + remedy);
    if status.is_some() && (kind == Unavailable || kind == unanswered && code.is_some()) {
        classified = classified.answered();
    } else if kind == Denied && code != Some("AccessDenied") || kind == Setup && code.is_none() {
        classified = classified.about_login();
    }
    let quotes_request = code.is_some_and(|code| code.contains("Signature"));
    if quotes_request { classified } else { secrets.with_source(classified, error) }
}

/// The SDK keeps these causes only as text. One that is not recognised stays `unanswered`.
fn without_reply<E>(
    error: &SdkError<E>,
    text: &str,
    unanswered: ErrorKind,
) -> (ErrorKind, &'static str) {
    let connecting = text.contains("client error (Connect)");
    if matches!(error, SdkError::ConstructionFailure(_)) {
        (Invalid, "")
    } else if connecting && text.contains("CaUsedAsEndEntity") {
        (
            Setup,
            "; the endpoint's certificate is marked as an authority's, as `openssl req -x509` \
             makes it: make it again with `-addext basicConstraints=CA:FALSE`",
        )
    } else if connecting && (text.contains("certificate") || text.contains("corrupt message")) {
        (
            Setup,
            "; check the endpoint's scheme, and that this machine or SSL_CERT_FILE trusts its certificate",
        )
    } else if connecting {
        (Unavailable, "")
    } else if text.contains("Missing Region") || text.contains("auth scheme") {
        (Setup, "; give the client a region and credentials")
    } else {
        (unanswered, "")
    }
}

pub(crate) fn no_credentials(error: &CredentialsError) -> Error {
    let kind = match error {
        CredentialsError::ProviderTimedOut(_) | CredentialsError::ProviderError(_) => Unavailable,
        _ => Denied,
    };
    let remedy =
        "set AWS_PROFILE, or AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, or attach a role";
    let cause = Secrets::default().hide(&describe(error));
    Error::new(kind, format!("cannot load AWS credentials: {cause}; {remedy}")).about_login()
}

/// Why a transaction was cancelled, if the condition of its action number `index` failed.
pub(crate) fn failed_condition(
    error: &SdkError<TransactWriteItemsError>,
    index: usize,
) -> Option<&CancellationReason> {
    let TransactWriteItemsError::TransactionCanceledException(why) = error.as_service_error()?
    else {
        return None;
    };
    let reason = why.cancellation_reasons().get(index)?;
    (reason.code() == Some("ConditionalCheckFailed")).then_some(reason)
}

fn is_skew(message: &str) -> bool {
    message.starts_with("Signature expired") || message.starts_with("Signature not yet current")
}

/// The message of a cancelled transaction lists the code of each reason.
fn is_busy(message: &str) -> bool {
    ["TransactionConflict", "Throttling", "ThroughputExceeded"].iter().any(|c| message.contains(c))
}

fn causes<'a>(
    error: &'a (dyn StdError + 'static),
) -> impl Iterator<Item = &'a (dyn StdError + 'static)> {
    iter::successors(Some(error), |&error| error.source())
}

fn describe(error: &(dyn StdError + 'static)) -> String {
    causes(error).map(ToString::to_string).collect::<Vec<_>>().join(": ")
}
