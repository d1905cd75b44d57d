//! Sorts the client library's errors into kinds.
//!
//! Its messages quote URLs and whole replies, which can have signatures and tokens in them. So only
//! the status, the code and the first line of a reply are kept, and the source is dropped.

use std::{error::Error as StdError, iter::successors};

use lease_core::{
    Error,
    ErrorKind::{self, Denied, Indeterminate, Setup, Unavailable},
    store::{Secrets, TlsFiles, transient_http_status},
};
use object_store::client::{HttpError, HttpErrorKind};

use crate::pool::NoAnswer;

/// Where the client library asks for credentials when it has been given none.
const METADATA_HOSTS: [&str; 2] = ["169.254.169.254", "metadata.google.internal"];
/// The codes for valid credentials that lack a permission. Any other refusal is about the login.
const NO_PERMISSION: [&str; 2] = ["AccessDenied", "AuthorizationPermissionMismatch"];
/// The codes that blame the credentials, though their status is 400.
const BAD_LOGIN: [&str; 5] = [
    "ExpiredToken",
    "InvalidToken",
    "InvalidTokenId",
    "InvalidIdentityToken",
    "TokenRefreshRequired",
];
const LONGEST_QUOTE: usize = 300;

/// What a failed request was for.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Action {
    Read,
    Write,
    /// A write that changes no lease, and so leaves nothing in doubt.
    Probe,
    List,
}

impl Action {
    /// What it means that the request got no reply.
    fn unanswered(self) -> ErrorKind {
        if self == Self::Write { Indeterminate } else { Unavailable }
    }
}

/// A reply with an error status. The client library gives it only as text.
#[derive(Debug)]
pub(crate) struct Reply {
    pub(crate) status: u16,
    code: String,
    message: String,
}

impl Reply {
    pub(crate) fn of(error: &object_store::Error) -> Option<Self> {
        let text = error.to_string();
        let (_, reply) = text.split_once("non-2xx status code: ")?;
        let element = |name: &str| {
            let (_, rest) = reply.split_once(&format!("<{name}>"))?;
            rest.split(['<', '\n']).next().map(str::to_owned)
        };
        let [code, message] = ["Code", "Message"].map(|name| element(name).unwrap_or_default());
        Some(Self { status: reply.get(..3)?.parse().ok()?, code, message })
    }

    pub(crate) fn is_missing_object(&self) -> bool {
        matches!(&*self.code, "NoSuchKey" | "BlobNotFound")
    }

    fn is_missing_bucket(&self) -> bool {
        matches!(&*self.code, "NoSuchBucket" | "ContainerNotFound")
    }

    fn classify(&self, action: Action, secrets: &Secrets) -> Error {
        let Self { status, code, message } = self;
        let said = quote(secrets, format!("{status} {code} {message}").trim());
        let error =
            |kind, what: &str| Error::new(kind, format!("{what} (the service said: {said})"));
        let transient = transient_http_status(*status, action.unanswered());
        match status {
            _ if self.is_missing_bucket() => error(
                Setup,
                "the bucket does not exist; create it with the command from `lease init --print`",
            ),
            _ if code == "RequestTimeTooSkewed" => {
                error(Denied, "this machine's clock is too far off to sign requests").about_login()
            }
            403 if NO_PERMISSION.contains(&&**code) => error(
                Denied,
                match action {
                    Action::Read => {
                        "the credentials may not read the object; on S3 a missing one also needs \
                     s3:ListBucket"
                    }
                    Action::Write | Action::Probe => "the credentials may not write the object",
                    Action::List => "the credentials may not list the bucket",
                },
            ),
            _ if matches!(status, 401 | 403) || BAD_LOGIN.contains(&&**code) => {
                error(Denied, "the credentials were refused").about_login()
            }
            501 => error(Setup, "the service lacks a feature, probably conditional writes"),
            _ if *status == 409 || transient == Some(Unavailable) => {
                error(Unavailable, "the service is busy").answered()
            }
            _ if let Some(kind) = transient => error(kind, "the write failed"),
            _ if matches!(&**code, "RequestTimeout" | "IncompleteBody") => {
                error(Unavailable, "the request did not arrive whole")
            }
            _ => error(Setup, "the request was refused; check the endpoint, bucket and region"),
        }
    }
}

pub(crate) fn classify(error: &object_store::Error, action: Action, secrets: &Secrets) -> Error {
    use object_store::Error::{NotImplemented, NotSupported, PermissionDenied, Unauthenticated};

    if let Some(reply) = Reply::of(error) {
        return reply.classify(action, secrets);
    }
    let unknown = action.unanswered();
    let Some(http) = find::<HttpError>(error) else {
        let why = quote(secrets, &chain(error).last().unwrap_or(error).to_string());
        return match error {
            NotImplemented { .. } | NotSupported { .. } => {
                Error::new(Setup, format!("leases need conditional writes: {why}"))
            }
            PermissionDenied { .. } | Unauthenticated { .. } => Error::new(Denied, why),
            _ if why.contains("redirect without LOCATION") => Error::new(
                Setup,
                "the bucket is in another region; give that as the option region, or AWS_REGION",
            ),
            _ => Error::new(unknown, why),
        };
    };
    let host = find::<NoAnswer>(error).map_or("the service", |it| &it.host);
    let cause = quote(secrets, &chain(http).last().unwrap_or(http).to_string());
    let why = format!("no answer from {host}: {cause}");
    match http.kind() {
        _ if METADATA_HOSTS.contains(&host) => {
            Error::new(Denied, format!("the environment has no credentials, and {why}"))
                .about_login()
        }
        HttpErrorKind::InvalidRequest if cause.contains("header value") => {
            Error::new(Setup, "a credential has a line break or another stray character in it")
        }
        HttpErrorKind::InvalidRequest => {
            Error::new(Setup, format!("cannot send to {host}: {cause}")).about_login()
        }
        HttpErrorKind::Connect => match tls_advice(&cause) {
            Some(advice) => Error::new(Setup, format!("{why}; {advice}")).about_login(),
            None => Error::new(Unavailable, why),
        },
        _ => Error::new(unknown, why),
    }
}

fn tls_advice(cause: &str) -> Option<&'static str> {
    // The shared advice for this names an option that an endpoint has no use for.
    if cause.contains("not valid for name") {
        return Some("the endpoint must have a name that is in the server's certificate");
    }
    TlsFiles::advice(cause)
}

pub(crate) fn is_about_tls(error: &HttpError) -> bool {
    tls_advice(&causes(error)).is_some()
}

/// The text of an error and all of its causes.
pub(crate) fn causes(error: &(dyn StdError + 'static)) -> String {
    chain(error).map(ToString::to_string).collect::<Vec<_>>().join(": ")
}

fn chain<'a>(
    error: &'a (dyn StdError + 'static),
) -> impl Iterator<Item = &'a (dyn StdError + 'static)> {
    successors(Some(error), |&cause| cause.source())
}

pub(crate) fn find<T: StdError + 'static>(error: &object_store::Error) -> Option<&T> {
    chain(error).find_map(|cause| cause.downcast_ref())
}

fn quote(secrets: &Secrets, text: &str) -> String {
    secrets.hide(text).chars().take(LONGEST_QUOTE).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The errors are made here, so nothing is sent to any of these hosts.
    #[test]
    fn a_silent_metadata_service_means_no_credentials_and_any_other_host_an_outage() {
        for (host, http, kind) in [
            (METADATA_HOSTS[0], HttpErrorKind::Timeout, Denied),
            ("bucket.example", HttpErrorKind::Connect, Unavailable),
            ("bucket.example", HttpErrorKind::Interrupted, Indeterminate),
        ] {
            let source = HttpError::new(http, NoAnswer { host: host.into(), cause: "gone".into() });
            let error = object_store::Error::Generic { store: "S3", source: source.into() };
            let error = classify(&error, Action::Write, &Secrets::default());
            assert_eq!(error.kind(), kind);
            assert!(error.to_string().contains(&format!("{host}: gone")), "{error}");
        }
    }
}
