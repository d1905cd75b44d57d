//! Where the API server is, and how to log in.

use std::sync::Arc;

use kube::config::{AuthInfo, Config};
use lease_core::{
    Error,
    store::{Secrets, StoreUrl},
};

use crate::{
    client,
    credentials::{Credentials, is_same_user},
    kubeconfig::{Cluster, Source, setup},
};

/// The settings that are not about connecting.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct K8sConfig {
    /// Where the Leases are. The default is the pod's own namespace, or the context's.
    pub namespace: Option<String>,
}

/// Where a client comes from.
#[derive(Clone)]
pub(crate) enum Endpoint {
    Kubeconfig(Source),
    InCluster,
    Application(kube::Client),
}

/// A client, and what is known of it.
pub(crate) struct Login {
    pub(crate) client: kube::Client,
    pub(crate) server: Option<String>,
    pub(crate) user: Option<User>,
}

/// A kubeconfig's user and its credentials. They outlive a client, so that no plugin runs again.
#[derive(Clone)]
pub(crate) struct User {
    settings: Arc<AuthInfo>,
    pub(crate) credentials: Arc<Credentials>,
}

impl Login {
    pub(crate) fn of_application(client: &kube::Client) -> Self {
        Self { client: client.clone(), server: None, user: None }
    }
}

/// Runs `work`, which reads files, off the runtime's threads.
pub(crate) async fn blocking<T: Send + 'static>(
    work: impl FnOnce() -> Result<T, Error> + Send + 'static,
) -> Result<T, Error> {
    let done = tokio::task::spawn_blocking(work).await;
    done.map_err(|error| setup(format!("cannot read the login's files: {error}")))?
}

/// The URL's `kubeconfig` and `context`.
type Choice = (Option<String>, Option<String>);

pub(crate) fn parse(url: &str) -> Result<(Choice, K8sConfig), Error> {
    let mut url: StoreUrl = url.parse()?;
    url.expect_scheme(&["k8s"])?;
    let namespace = Some(url.take_name()?).filter(|namespace| !namespace.is_empty());
    let choice = (url.take("kubeconfig"), url.take("context"));
    url.finish()?;
    Ok((choice, K8sConfig { namespace }))
}

impl Endpoint {
    /// Decides between kubeconfig and pod, once.
    pub(crate) fn find((path, context): Choice) -> Result<Self, Error> {
        if let Some(source) = Source::find(path, context)? {
            return Ok(Self::Kubeconfig(source));
        }
        Config::incluster().map(|_| Self::InCluster).map_err(|pod| {
            setup(format!(
                "there is no kubeconfig and this is not a pod ({pod}); \
                 set KUBECONFIG, or add ?kubeconfig=FILE to the URL"
            ))
        })
    }

    /// A client with no connections. The files are read each time, so they can be rotated.
    pub(crate) async fn login(
        &self,
        earlier: Option<User>,
        secrets: &Arc<Secrets>,
    ) -> Result<Login, Error> {
        let (endpoint, secrets) = (self.clone(), secrets.clone());
        blocking(move || endpoint.load(earlier, &secrets)).await
    }

    fn load(&self, earlier: Option<User>, secrets: &Arc<Secrets>) -> Result<Login, Error> {
        let cluster = match self {
            Self::Application(client) => return Ok(Login::of_application(client)),
            Self::InCluster => Cluster::of_pod()?,
            Self::Kubeconfig(source) => source.load()?,
        };
        let settings = &cluster.config.auth_info;
        let user = match earlier {
            Some(earlier) if is_same_user(&earlier.settings, settings) => earlier,
            earlier => User {
                settings: Arc::new(settings.clone()),
                credentials: Arc::new(Credentials::new(&cluster, earlier.is_none(), secrets)?),
            },
        };
        // A gateway such as Rancher tells its clusters apart by the path.
        let url = &cluster.config.cluster_url;
        let host = url.authority().and_then(|login| login.as_str().rsplit('@').next());
        let server = host.map(|host| format!("{host}{}", url.path().trim_end_matches('/')));
        let client = client::new(cluster, user.credentials.clone())?;
        Ok(Login { client, server, user: Some(user) })
    }
}

#[cfg(test)]
mod tests {
    use lease_core::{ErrorKind, Store};
    use proptest::{prelude::*, test_runner::RngSeed};

    use super::*;
    use crate::K8sStore;

    const KUBECONFIG: &str = "
current-context: one
clusters: [{name: c, cluster: {server: 'https://127.0.0.1:1', insecure-skip-tls-verify: true}}]
users: [{name: u, user: {token: hunter2}}]
contexts:
  - {name: one, context: {cluster: c, user: u, namespace: first}}
  - {name: two, context: {cluster: c, user: u, namespace: second}}
";

    #[tokio::test]
    async fn a_kubeconfig_is_read_as_kubectl_reads_it() -> anyhow::Result<()> {
        let file = tempfile::NamedTempFile::new()?;
        let load = |from: &str, to: &str| {
            std::fs::write(&file, KUBECONFIG.replace(from, to))?;
            let source = Source::find(Some(file.path().display().to_string()), None)?.unwrap();
            anyhow::Ok((source.load()?, Endpoint::Kubeconfig(source).load(None, &Arc::default())?))
        };
        let (cluster, login) = load(":1'", ":1/clusters/a/'")?;
        assert_eq!(login.server.as_deref(), Some("127.0.0.1:1/clusters/a"));
        assert!(cluster.config.auth_info.token.is_some());
        assert!(load("https:", "http:")?.0.config.auth_info.token.is_none());
        Ok(())
    }

    async fn open(url: &str, kubeconfig: &str) -> Result<K8sStore, Error> {
        let file = tempfile::NamedTempFile::new().unwrap();
        std::fs::write(&file, kubeconfig).unwrap();
        K8sStore::from_url(&url.replace("FILE", file.path().to_str().unwrap())).await
    }

    #[tokio::test]
    async fn the_namespace_is_the_urls_or_else_the_contexts() {
        for (url, namespace) in [
            ("k8s://?kubeconfig=FILE", "first"),
            ("k8s:?kubeconfig=FILE&context=two", "second"),
            ("k8s://own?kubeconfig=FILE&context=two", "own"),
        ] {
            let store = open(url, KUBECONFIG).await.unwrap();
            let expected = format!("Kubernetes namespace {namespace} at 127.0.0.1:1");
            assert_eq!(store.to_string(), expected);
            assert!(!format!("{store:?}").contains("hunter2"));
        }
    }

    #[tokio::test]
    async fn a_running_store_does_not_follow_a_change_of_context() {
        let file = tempfile::NamedTempFile::new().unwrap();
        std::fs::write(&file, KUBECONFIG).unwrap();
        let (choice, _) = parse(&format!("k8s:?kubeconfig={}", file.path().display())).unwrap();
        let endpoint = Endpoint::find(choice).unwrap();
        std::fs::write(&file, KUBECONFIG.replace("context: one", "context: two")).unwrap();
        let login = endpoint.login(None, &Arc::default()).await.unwrap();
        assert_eq!(login.client.default_namespace(), "first");
    }

    #[tokio::test]
    async fn a_running_store_does_not_follow_its_context_to_another_cluster() {
        let file = tempfile::NamedTempFile::new().unwrap();
        std::fs::write(&file, KUBECONFIG).unwrap();
        let url = format!("k8s:?kubeconfig={}", file.path().display());
        let (store, name) = (K8sStore::from_url(&url).await.unwrap(), "x".parse().unwrap());
        assert!(store.read(&name).await.unwrap_err().is_transient());
        std::fs::write(&file, KUBECONFIG.replace("127.0.0.1:1", "127.0.0.1:2")).unwrap();
        store.reconnect(std::time::Duration::ZERO);
        let error = store.read(&name).await.unwrap_err();
        assert!(error.to_string().contains("now leads to 127.0.0.1:2"), "{error}");
    }

    #[tokio::test]
    async fn a_bad_url_or_kubeconfig_is_refused_with_its_cause_and_no_secret() {
        let user = |user| KUBECONFIG.replace("token: hunter2", user);
        let plugin = |script| {
            let exec = format!("exec: {{command: sh, args: [-c, '{script}']}}");
            KUBECONFIG.replace("token: hunter2", &exec)
        };
        let good = "k8s://?kubeconfig=FILE";
        for (url, kubeconfig, cause) in [
            ("ftp://a", "", "must be k8s"),
            ("k8s://a/b", "", "no path"),
            ("k8s://:hunter2@a", "", "no user or password"),
            ("k8s://a?config=x", "", "takes kubeconfig, context"),
            ("k8s://Team_A?kubeconfig=FILE", KUBECONFIG, "not a valid namespace"),
            ("k8s://?kubeconfig=/no/such/file", "", "/no/such/file"),
            ("k8s://?kubeconfig=FILE&context=three", KUBECONFIG, "three"),
            (good, "", "current context"),
            (good, &user("token: [hunter2"), "malformed at line"),
            (good, &user("tokenFile: /no/token"), "/no/token"),
            (good, &user("tokenFile: /dev/null"), "is empty"),
            (good, &user("token: Bearer hunter2"), "the token alone"),
            (good, &user("client-key-data: DATA+OMITTED."), "client-key-data is not base64"),
            (good, &user("client-key: a.key"), "go together"),
            (good, &user("auth-provider: {name: gcp}"), "gke-gcloud-auth-plugin"),
            (good, &user("auth-provider: {name: oidc}"), "log in again"),
            (good, &user("exec: {command: /no/plugin, installHint: ask us}"), "ask us"),
            (good, &plugin("echo hunter2; exit 3"), "plugin"),
            (good, &plugin("echo [hunter2"), "plugin"),
        ] {
            let error = open(url, kubeconfig).await.unwrap_err();
            assert!(error.to_string().contains(cause), "{url}: {error}");
            assert!(!format!("{error:#?}").contains("hunter2"), "{url}: {error:?}");
        }
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), cases: 2000, ..Default::default() })]

        #[test]
        fn any_url_parses_or_is_invalid(
            start in "(k8s:(//)?)?([a/?&=%@:]|kubeconfig=|context=){0,8}",
            bytes in prop::collection::vec(any::<u8>(), 0..8),
        ) {
            if let Err(error) = parse(&(start + &String::from_utf8_lossy(&bytes))) {
                prop_assert_eq!(error.kind(), ErrorKind::Invalid);
            }
        }
    }
}
