//! What each of `kube`'s errors means for a lease.

use std::{error::Error as StdError, io, iter};

use kube::{client::AuthError, core::Status};
use lease_core::{
    Error,
    ErrorKind::{self, Denied, Setup, Unavailable},
    store::{Secrets, TlsFiles, transient_http_status},
};

/// `lost` is the kind for a request that may have reached the server.
pub(crate) fn classify(error: kube::Error, lost: ErrorKind, secrets: &Secrets) -> Error {
    // The login failed, so nothing was sent.
    if let Some(own) = find::<Error>(&error) {
        return own.clone().about_login();
    }
    let (kind, message) = match &error {
        kube::Error::Api(status) => refusal(status, lost),
        // These quote what the plugin printed, so they are not kept as the source either.
        kube::Error::Auth(AuthError::AuthExecRun { out, .. }) => {
            let why = format!("the kubeconfig's credential plugin failed ({})", out.status);
            return Error::new(Denied, why).about_login();
        }
        kube::Error::Auth(AuthError::AuthExecParse(_)) => {
            let why = "the kubeconfig's credential plugin gave no credential";
            return Error::new(Denied, why).about_login();
        }
        _ => failure(&error, lost),
    };
    let classified = Error::new(kind, secrets.hide(&message));
    let classified = match &error {
        kube::Error::Api(_) if classified.is_transient() => classified.answered(),
        // With no details it is not about a Lease, and may be from a proxy whose routes are changing.
        kube::Error::Api(status) if status.code != 401 && status.details.is_some() => classified,
        _ => classified.about_login(),
    };
    secrets.with_source(classified, error)
}

fn refusal(status: &Status, lost: ErrorKind) -> (ErrorKind, String) {
    let Status { code, message, .. } = status;
    let mut causes = status.details.iter().flat_map(|details| &details.causes);
    match code {
        401 => (Denied, "the API server does not accept the token or client certificate".into()),
        403 if causes.any(|cause| cause.reason == "NamespaceTerminating") => {
            (Setup, message.clone())
        }
        403 if message.contains("exceeded quota") => (Unavailable, message.clone()),
        403 => (Denied, format!("{message}; `lease init --print` shows the Role that is needed")),
        404 if is_about(status, "namespaces") => {
            (Setup, format!("{message}; create it with `kubectl create namespace`"))
        }
        // The cursor of a list has expired.
        410 => (Unavailable, format!("the API server answered {code}: {message}")),
        429 => (Unavailable, format!("the API server is throttling: {message}")),
        _ => {
            let kind = transient_http_status(*code, lost).unwrap_or(Setup);
            (kind, format!("the API server answered {code}: {message}"))
        }
    }
}

fn failure(error: &kube::Error, lost: ErrorKind) -> (ErrorKind, String) {
    let cause = root_cause(error);
    let is_connect = find(error).is_some_and(hyper_util::client::legacy::Error::is_connect);
    if is_bad_certificate(error) {
        let text = cause.to_string();
        // The rest of the shared advice names options that a kubeconfig does not have.
        let fix = TlsFiles::advice(&text).filter(|advice| advice.contains("openssl")).unwrap_or(
            "check the kubeconfig's certificate-authority, and that the certificate has the server's \
             name or tls-server-name as a subjectAltName",
        );
        (Setup, format!("the API server's certificate is not trusted ({cause}); {fix}"))
    } else if is_connect && matches!(find(error), Some(rustls::Error::InvalidMessage(_))) {
        (Setup, "the server's port does not speak TLS; check it, or write http://".into())
    } else if find::<AuthError>(error).is_some() {
        (Denied, error.to_string())
    } else if is_connect {
        (Unavailable, format!("cannot connect: {cause}"))
    } else if lost == Setup {
        (Setup, error.to_string())
    } else {
        (lost, format!("the request failed: {cause}"))
    }
}

/// Whether the request was turned away for a reason that rotated files would explain.
pub(crate) fn needs_login(error: &kube::Error) -> bool {
    matches!(error, kube::Error::Api(status) if status.code == 401) || is_bad_certificate(error)
}

/// What the server said, if it forbade the request.
pub(crate) fn forbidden(error: &kube::Error) -> Option<&str> {
    match error {
        kube::Error::Api(status) if status.code == 403 => Some(&status.message),
        _ => None,
    }
}

/// Whether there is no such Lease. A bare 404, from a proxy say, does not prove that.
pub(crate) fn is_absent(error: &kube::Error) -> bool {
    matches!(error, kube::Error::Api(status) if status.code == 404 && is_about(status, "leases"))
}

/// Whether a write was refused because the Lease is no longer the version that it named.
pub(crate) fn is_outdated(error: &kube::Error) -> bool {
    matches!(error, kube::Error::Api(status) if status.code == 409) || is_absent(error)
}

fn is_about(status: &Status, resource: &str) -> bool {
    status.details.as_ref().is_some_and(|details| details.kind == resource)
}

fn is_bad_certificate(error: &kube::Error) -> bool {
    matches!(find(error), Some(rustls::Error::InvalidCertificate(_)))
}

fn find<E: StdError + 'static>(error: &kube::Error) -> Option<&E> {
    causes(error).find_map(|cause| cause.downcast_ref())
}

pub(crate) fn root_cause<'a>(error: &'a (dyn StdError + 'static)) -> &'a (dyn StdError + 'static) {
    causes(error).last().unwrap_or(error)
}

fn causes<'a>(
    error: &'a (dyn StdError + 'static),
) -> impl Iterator<Item = &'a (dyn StdError + 'static)> {
    // The `source` of an I/O error skips the error that it wraps.
    iter::successors(Some(error), |&error| match error.downcast_ref() {
        Some(io) => io::Error::get_ref(io).map(|inner| inner as _),
        None => error.source(),
    })
}

#[cfg(test)]
mod tests {
    use lease_core::ErrorKind::Indeterminate;

    use super::*;

    fn answer(code: u16) -> kube::Error {
        kube::Error::Api(Status::failure("text", "").with_code(code).boxed())
    }

    #[test]
    fn only_a_request_that_failed_halfway_leaves_a_write_in_doubt() {
        for (code, kind) in [
            (401, Denied),
            (403, Denied),
            (410, Unavailable),
            (422, Setup),
            (425, Unavailable),
            (429, Unavailable),
            (460, Indeterminate),
            (464, Setup),
            (499, Indeterminate),
            (500, Indeterminate),
            (503, Indeterminate),
            (504, Indeterminate),
        ] {
            let error = classify(answer(code), Indeterminate, &Secrets::default());
            assert_eq!(error.kind(), kind, "{code}");
        }
    }

    #[test]
    fn a_full_quota_passes() {
        let status = Status::failure("exceeded quota: leases", "Forbidden").with_code(403);
        let error = classify(kube::Error::Api(status.boxed()), Indeterminate, &Secrets::default());
        assert_eq!(error.kind(), Unavailable);
    }

    #[test]
    fn a_page_that_repeats_the_token_is_not_repeated() {
        let secrets = Secrets::default();
        secrets.add("hunter2");
        let page = Status::failure("bad header: Bearer hunter2", "").with_code(400);
        let error = classify(kube::Error::Api(page.boxed()), Unavailable, &secrets);
        assert!(
            error.to_string().ends_with("Bearer ***") && !format!("{error:#?}").contains("hunter2")
        );
    }

    #[test]
    fn a_404_that_is_not_about_the_lease_does_not_mean_that_it_is_gone() {
        assert!(!is_absent(&answer(404)) && !is_outdated(&answer(404)));
    }
}
