//! The requests to one namespace, over a client that is replaced when it hangs or its login fails.

use std::{sync::Arc, time::Duration};

use futures_util::{StreamExt, stream::BoxStream};
use k8s_openapi::api::coordination::v1::Lease;
use kube::{
    Api, ResourceExt,
    api::{
        DeleteParams, ListParams, ObjectList, PostParams, Preconditions, WatchEvent, WatchParams,
    },
};
use lease_core::{
    Error,
    ErrorKind::{self, Indeterminate, Unavailable},
    Name,
    store::{Link, Secrets, is_transient_http_status},
};
use parking_lot::Mutex;

use crate::{
    config::{Endpoint, Login, User},
    error::{classify, forbidden, is_absent, is_outdated, needs_login},
    kubeconfig::setup,
    name::{is_namespace, object_name},
    record::FIELD_MANAGER,
    server_time::ServerTime,
    throttle::Throttle,
};

/// How many Leases one page of a list has.
const PAGE: u32 = 500;

pub(crate) type Events = BoxStream<'static, kube::Result<WatchEvent<Lease>>>;

pub(crate) struct Connection {
    pub(crate) namespace: String,
    pub(crate) server: Option<String>,
    pub(crate) time: ServerTime,
    pub(crate) throttle: Throttle,
    endpoint: Endpoint,
    secrets: Arc<Secrets>,
    user: Mutex<Option<User>>,
    /// The client that proved the configuration, until the first request takes it.
    first: Mutex<Option<kube::Client>>,
    link: Link<Api<Lease>>,
}

impl Connection {
    pub(crate) fn new(
        endpoint: Endpoint,
        Login { client, server, user }: Login,
        namespace: Option<String>,
        secrets: Arc<Secrets>,
    ) -> Result<Self, Error> {
        let namespace = namespace.unwrap_or_else(|| client.default_namespace().into());
        if !is_namespace(&namespace) {
            return Err(Error::invalid(format!(
                "{namespace:?} is not a valid namespace: use up to 63 of a-z, 0-9 and inner '-'"
            )));
        }
        let (first, user) = (Mutex::new(Some(client)), Mutex::new(user));
        let (time, throttle, link) = Default::default();
        Ok(Self { namespace, server, time, throttle, endpoint, secrets, user, first, link })
    }

    /// A request that is dropped closes its own socket. This closes the idle ones beside it.
    pub(crate) fn retire(&self, waited: Duration) {
        self.link.retire(waited);
    }

    /// With no `resourceVersion`, a get is linearizable.
    pub(crate) async fn get(&self, name: &Name) -> Result<Option<Lease>, Error> {
        let object = &object_name(name);
        let get = |api: Arc<Api<_>>| async move { unless(is_absent, api.get(object).await) };
        self.send(Unavailable, get).await
    }

    /// Writes `lease` if the stored object is the version that it names.
    pub(crate) async fn put(&self, lease: &Lease, dry_run: bool) -> Result<Option<Lease>, Error> {
        let params = &PostParams { dry_run, field_manager: Some(FIELD_MANAGER.into()) };
        let put = |api: Arc<Api<_>>| async move {
            unless(is_outdated, api.replace(&lease.name_any(), params, lease).await)
        };
        let answer = self.send(if dry_run { Unavailable } else { Indeterminate }, put).await;
        answer.map_err(|error| if dry_run { error } else { self.after_write(error) })
    }

    /// The application's client may repeat a write that was answered with 503 or 504, and reports
    /// only the last answer. So only a read can show that the write did not apply.
    pub(crate) fn after_write(&self, error: Error) -> Error {
        if matches!(self.endpoint, Endpoint::Application(_)) { error.after_write() } else { error }
    }

    /// Deletes `lease` if it has not changed, and says whether it did.
    pub(crate) async fn delete(&self, lease: &Lease) -> Result<bool, Error> {
        let same = Preconditions { resource_version: lease.resource_version(), uid: lease.uid() };
        let params = &DeleteParams::default().preconditions(same);
        let delete = |api: Arc<Api<Lease>>| async move {
            unless(is_outdated, api.delete(&lease.name_any(), params).await)
        };
        Ok(self.send(Indeterminate, delete).await?.is_some())
    }

    pub(crate) async fn list(
        &self,
        cursor: Option<&str>,
    ) -> Result<(Vec<Lease>, Option<String>), Error> {
        let ObjectList { items, metadata, .. } = self.page(None, cursor).await?;
        Ok((items, metadata.continue_))
    }

    /// One page of the namespace's Leases, or only that of `name`. All pages show one version.
    pub(crate) async fn page(
        &self,
        name: Option<&Name>,
        cursor: Option<&str>,
    ) -> Result<ObjectList<Lease>, Error> {
        let params = &ListParams {
            field_selector: name.map(selector),
            limit: Some(PAGE),
            continue_token: cursor.map(str::to_owned),
            ..Default::default()
        };
        let list = |api: Arc<Api<_>>| async move { api.list(params).await };
        let mut page = self.send(Unavailable, list).await?;
        page.metadata.continue_.take_if(|next| next.is_empty());
        Ok(page)
    }

    /// Every change after `version` to the namespace's Leases, or only to that of `name`. The
    /// server ends it after `seconds`.
    pub(crate) async fn changes(
        &self,
        name: Option<&Name>,
        version: &str,
        seconds: u32,
    ) -> Result<Events, Error> {
        let params = WatchParams { field_selector: name.map(selector), ..Default::default() };
        let params = &params.timeout(seconds);
        let watch = |api: Arc<Api<_>>| async move { Ok(api.watch(params, version).await?.boxed()) };
        self.send(Unavailable, watch).await
    }

    /// What an error in the middle of a watch means.
    pub(crate) fn watch_failed(&self, error: kube::Error) -> Error {
        classify(error, Unavailable, &self.secrets)
    }

    /// The Lease as the server has it cached, which may be stale, and then every change.
    pub(crate) async fn watch(&self, name: &Name) -> Result<Events, Error> {
        // With bookmarks, Kubernetes 1.34 refuses this on an older etcd.
        let params = &WatchParams::default().fields(&selector(name)).disable_bookmarks();
        let watch = |api: Arc<Api<_>>| async move { Ok(api.watch(params, "0").await?.boxed()) };
        self.send(Unavailable, watch).await
    }

    async fn send<T, F: Future<Output = kube::Result<T>>>(
        &self,
        lost: ErrorKind,
        request: impl Fn(Arc<Api<Lease>>) -> F,
    ) -> Result<T, Error> {
        let api = self.api().await?;
        // Boxed, or the task of every grant would have room for a request.
        let mut answer = Box::pin(request(api.clone())).await;
        // The files may have been rotated, or the credential revoked before its time.
        if answer.as_ref().is_err_and(needs_login) {
            self.link.discard(&api);
            answer = Box::pin(request(self.api().await?)).await;
        }
        // A server that has just started forbids everything until it has loaded the roles.
        if let Some(refusal) = answer.as_ref().err().and_then(forbidden) {
            let api = self.api().await?;
            if !Box::pin(is_ready(&api)).await {
                let refusal = self.secrets.hide(refusal);
                let why = format!("the API server is not ready, and said: {refusal}");
                return Err(Error::new(Unavailable, why).answered());
            }
            // It may have become ready in between.
            answer = Box::pin(request(api)).await;
        }
        answer.map_err(|error| classify(error, lost, &self.secrets))
    }

    async fn api(&self) -> Result<Arc<Api<Lease>>, Error> {
        let open = || async {
            let first = self.first.lock().take();
            let client = match first {
                Some(client) => client,
                None => self.login().await?,
            };
            Ok(Api::namespaced(self.reading_headers(client), &self.namespace))
        };
        self.link.get(open).await
    }

    /// A client whose answers set the server's time and the throttle. `kube` drops their headers.
    fn reading_headers(&self, client: kube::Client) -> kube::Client {
        let (time, throttle) = (self.time.clone(), self.throttle.clone());
        let service = tower::service_fn(move |request| {
            let (time, throttle, client) = (time.clone(), throttle.clone(), client.clone());
            async move {
                let answer = client.send(request).await?;
                let header = |name| answer.headers().get(name)?.to_str().ok();
                header("date").inspect(|date| time.set(date));
                if matches!(answer.status().as_u16(), 429 | 500..) {
                    header("retry-after").inspect(|wait| throttle.set(wait));
                }
                Ok::<_, kube::Error>(answer)
            }
        });
        kube::Client::new(service, &self.namespace)
    }

    /// Another cluster would grant the names that are held on this one.
    async fn login(&self) -> Result<kube::Client, Error> {
        let earlier = self.user.lock().clone();
        let Login { client, server, user } = self.endpoint.login(earlier, &self.secrets).await?;
        if server == self.server {
            *self.user.lock() = user;
            return Ok(client);
        }
        let server = server.unwrap_or_default();
        Err(setup(format!("the kubeconfig now leads to {server}; restart if that is meant")))
    }
}

/// Selects one Lease, which is what lets a Role with `resourceNames` allow a list or a watch.
fn selector(name: &Name) -> String {
    format!("metadata.name={}", object_name(name))
}

/// The built-in roles let everyone ask this, so a 403 too means that they are not loaded.
async fn is_ready(api: &Api<Lease>) -> bool {
    let Ok(request) = kube::core::Request::new("").get("readyz", &Default::default()) else {
        return true;
    };
    match api.clone().into_client().request_text(request).await {
        Err(kube::Error::Api(status)) => {
            status.code != 403 && !is_transient_http_status(status.code)
        }
        answer => answer.is_ok(),
    }
}

fn unless<T>(
    expected: fn(&kube::Error) -> bool,
    answer: kube::Result<T>,
) -> kube::Result<Option<T>> {
    answer.map(Some).or_else(|error| if expected(&error) { Ok(None) } else { Err(error) })
}

#[cfg(test)]
mod tests {
    use lease_core::{FencingToken, Store};
    use tokio::{
        io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader},
        net::TcpListener,
    };

    use super::*;
    use crate::{K8sConfig, K8sStore};

    /// Reads a lease from a server that forbids it, and answers `/readyz` with this status.
    async fn forbidden_read(readyz: u16) -> anyhow::Result<ErrorKind> {
        let listener = TcpListener::bind("127.0.0.1:0").await?;
        let config = kube::Config::new(format!("http://{}", listener.local_addr()?).parse()?);
        tokio::spawn(async move {
            while let Ok((socket, _)) = listener.accept().await {
                let (mut socket, mut head) = (BufReader::new(socket), String::new());
                while socket.read_line(&mut head).await.unwrap() > 2 {}
                let status = if head.starts_with("GET /readyz") { readyz } else { 403 };
                let answer = format!("HTTP/1.0 {status} \r\n\r\ntext");
                socket.write_all(answer.as_bytes()).await.unwrap();
            }
        });
        let store = K8sStore::from_client(&config.try_into()?, K8sConfig::default())?;
        Ok(store.read(&Name::new("x")?).await.unwrap_err().kind())
    }

    #[tokio::test]
    async fn a_refusal_from_a_server_that_is_starting_is_an_outage() -> anyhow::Result<()> {
        assert_eq!(forbidden_read(403).await?, Unavailable);
        assert_eq!(forbidden_read(500).await?, Unavailable);
        assert_eq!(forbidden_read(200).await?, ErrorKind::Denied);
        assert_eq!(forbidden_read(404).await?, ErrorKind::Denied);
        Ok(())
    }

    /// Advances a lease through a client that retries. The server gives these answers, and stops.
    async fn advance_until_the_server_stops(statuses: &'static [u16]) -> anyhow::Result<ErrorKind> {
        const LEASE: &str = r#"{"metadata": {"name": "x", "uid": "u", "resourceVersion": "7"}}"#;
        let listener = TcpListener::bind("127.0.0.1:0").await?;
        let config = kube::Config::new(format!("http://{}", listener.local_addr()?).parse()?);
        let server = tokio::spawn(async move {
            for status in statuses {
                let (socket, _) = listener.accept().await.unwrap();
                let (mut socket, mut head) = (BufReader::new(socket), String::new());
                while socket.read_line(&mut head).await.unwrap() > 2 {}
                let length = head.lines().find_map(|line| line.strip_prefix("content-length: "));
                let mut body = vec![0; length.map_or(0, |length| length.parse().unwrap())];
                socket.read_exact(&mut body).await.unwrap();
                let text = if *status == 200 { LEASE } else { "text" };
                let answer = format!("HTTP/1.0 {status} \r\n\r\n{text}");
                socket.write_all(answer.as_bytes()).await.unwrap();
            }
        });
        let store = K8sStore::from_client(&config.try_into()?, K8sConfig::default())?;
        let error = store.advance(&Name::new("x")?, FencingToken::MAX_ADVANCE).await.unwrap_err();
        assert!(server.is_finished(), "an answer was not asked for: {error}");
        Ok(error.kind())
    }

    #[tokio::test]
    async fn a_write_that_the_applications_client_repeats_stays_in_doubt() -> anyhow::Result<()> {
        assert_eq!(advance_until_the_server_stops(&[504]).await?, Unavailable);
        assert_eq!(advance_until_the_server_stops(&[200, 504]).await?, Indeterminate);
        assert_eq!(advance_until_the_server_stops(&[200, 504, 409]).await?, Indeterminate);
        Ok(())
    }
}
