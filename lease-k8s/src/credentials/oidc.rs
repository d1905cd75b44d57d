//! The kubeconfig's `auth-provider: oidc`. `kube`'s own installs a process-wide TLS provider, ignores
//! the issuer's authority, and loses a refresh token that the issuer has replaced.

use std::{
    collections::HashMap,
    sync::Arc,
    time::{Duration, SystemTime},
};

use base64::{Engine, prelude::BASE64_URL_SAFE_NO_PAD};
use http::{
    Request, StatusCode, Uri,
    header::{AUTHORIZATION, CONTENT_TYPE},
    request::Builder,
};
use http_body_util::{BodyExt, Limited};
use hyper_util::client::proxy::matcher::Matcher;
use kube::config::AuthProviderConfig;
use lease_core::{
    Error, ErrorKind,
    store::{Secrets, Verify, is_transient_http_status},
};
use serde_json::Value;
use tokio::{sync::Mutex, time::timeout};

use super::{Credential, Issued, basic, denied};
use crate::{
    config::blocking,
    error::root_cause,
    http::{Pool, Route},
    kubeconfig::{Source, pem, setup},
};

const LONGEST_REFRESH: Duration = Duration::from_secs(30);
const LONGEST_ANSWER: usize = 1 << 20;

pub(super) struct Oidc {
    settings: HashMap<String, String>,
    source: Option<Source>,
    secrets: Arc<Secrets>,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    /// What the kubeconfig had when it was last read or written.
    saved: Tokens,
    /// The newest tokens, which differ if the kubeconfig cannot be written.
    latest: Tokens,
    /// The ID token that was last handed out. A new load means that it is refused or nearly expired.
    used: String,
}

#[derive(Clone, Default, PartialEq)]
struct Tokens {
    id: String,
    refresh: String,
}

impl Tokens {
    fn of(settings: &HashMap<String, String>) -> Self {
        let get = |key| settings.get(key).cloned().unwrap_or_default();
        Self { id: get("id-token"), refresh: get("refresh-token") }
    }

    /// The server checks the signature. Here the claim only says when to refresh.
    fn expiry(&self) -> Option<SystemTime> {
        let claims = self.id.split('.').nth(1)?.trim_end_matches('=');
        let claims: Value =
            serde_json::from_slice(&BASE64_URL_SAFE_NO_PAD.decode(claims).ok()?).ok()?;
        SystemTime::UNIX_EPOCH
            .checked_add(Duration::try_from_secs_f64(claims["exp"].as_f64()?).ok()?)
    }
}

impl Oidc {
    pub(super) fn new(
        provider: &AuthProviderConfig,
        source: Option<Source>,
        secrets: Arc<Secrets>,
    ) -> Result<Self, Error> {
        if provider.name != "oidc" {
            return Err(setup(format!(
                "the auth-provider {:?} is not supported, here or in kubectl; use a credential \
                 plugin, such as gke-gcloud-auth-plugin or kubelogin",
                provider.name
            )));
        }
        let saved = Tokens::of(&provider.config);
        let state = Mutex::new(State { latest: saved.clone(), saved, ..State::default() });
        Ok(Self { settings: provider.config.clone(), source, secrets, state })
    }

    pub(super) async fn load(self: Arc<Self>) -> Issued {
        let state = &mut *self.state.lock().await;
        // `kubectl` may have used the refresh token meanwhile, and saved its successor.
        if let Some(saved) = self.read().await.filter(|saved| *saved != state.saved) {
            (state.latest, state.saved) = (saved.clone(), saved);
        }
        let is_valid = state.latest.expiry().is_some_and(|expiry| expiry > SystemTime::now());
        if state.latest.refresh.is_empty() && !is_valid {
            let why = "the kubeconfig has no valid id-token, and no refresh-token; log in again";
            return Err(denied(why.into()));
        }
        if !state.latest.refresh.is_empty() && (!is_valid || state.latest.id == state.used) {
            let refreshed = timeout(LONGEST_REFRESH, self.refresh(&state.latest.refresh)).await;
            state.latest = refreshed.map_err(|_| unreachable("no answer"))??;
            self.save(state).await;
        }
        state.used.clone_from(&state.latest.id);
        Ok((Credential::bearer("the id-token", &state.used, &self.secrets)?, state.latest.expiry()))
    }

    async fn read(&self) -> Option<Tokens> {
        let source = self.source.clone()?;
        let user = blocking(move || source.load()).await.ok()?.config.auth_info;
        let settings = user.auth_provider?.config;
        // The context may have been given another user, whose tokens are not for this issuer.
        let is_same = |key: &&str| settings.get(*key) == self.settings.get(*key);
        ["idp-issuer-url", "client-id"].iter().all(is_same).then(|| Tokens::of(&settings))
    }

    /// An issuer may accept each refresh token only once, so `kubectl` needs the new one.
    async fn save(&self, state: &mut State) {
        let Some(source) = self.source.clone() else { return };
        let (old, new) = (state.saved.clone(), state.latest.clone());
        let save = move || source.replace([(old.refresh, new.refresh), (old.id, new.id)]);
        match blocking(save).await {
            Ok(()) => state.saved = self.read().await.unwrap_or_else(|| state.latest.clone()),
            Err(error) => tracing::warn!(%error, "the new OIDC tokens are kept only in memory"),
        }
    }

    async fn refresh(&self, token: &str) -> Result<Tokens, Error> {
        let setting = |key| self.settings.get(key).map_or("", String::as_str);
        let (id, secret) = (setting("client-id"), setting("client-secret"));
        [token, secret].into_iter().for_each(|secret| self.secrets.add(secret));
        let issuer = setting("idp-issuer-url").trim_end_matches('/');
        let url = format!("{issuer}/.well-known/openid-configuration").parse::<Uri>().ok();
        let url = url.filter(|url| url.scheme().is_some());
        let url =
            url.ok_or_else(|| setup("the kubeconfig's idp-issuer-url is not a URL".into()))?;
        let ca = "idp-certificate-authority";
        let ca = pem(ca, self.settings.get(ca), Some(setting("idp-certificate-authority-data")))?;
        let (proxy, get) = (Matcher::from_env().intercept(&url), Request::get(&url));
        let route = Route { url, proxy, ca, server_name: None, verify: Verify::default() };
        let is_tls = route.url.scheme_str() == Some("https");
        let pool = blocking(move || route.pool(None)).await?;

        let (status, metadata) = send(&pool, get, String::new()).await?;
        let endpoint = metadata["token_endpoint"].as_str();
        let endpoint =
            endpoint.filter(|url| url.starts_with(if is_tls { "https:" } else { "http:" }));
        let endpoint = endpoint.ok_or_else(|| {
            setup(format!("the idp-issuer-url gave no token_endpoint of its own scheme ({status})"))
        })?;
        let post =
            || Request::post(endpoint).header(CONTENT_TYPE, "application/x-www-form-urlencoded");
        let form = |client: &[(&str, &str)]| {
            form_urlencoded::Serializer::new(String::new())
                .extend_pairs([("grant_type", "refresh_token"), ("refresh_token", token)])
                .extend_pairs(client.iter().filter(|(_, value)| !value.is_empty()))
                .finish()
        };
        let escaped =
            |text: &str| form_urlencoded::byte_serialize(text.as_bytes()).collect::<String>();
        let login = basic(&escaped(id), &escaped(secret), &self.secrets);
        // Issuers differ in where they want the client's login, so `kubectl` too tries both places.
        let (mut status, mut answer) =
            send(&pool, post().header(AUTHORIZATION, login), form(&[])).await?;
        if status.is_client_error() {
            let form = form(&[("client_id", id), ("client_secret", secret)]);
            (status, answer) = send(&pool, post(), form).await?;
        }
        let Some(id) = answer["id_token"].as_str() else {
            let said = self.secrets.hide(answer["error"].as_str().unwrap_or("no reason given"));
            return Err(denied(format!(
                "the OIDC issuer gave no id_token ({status}, {said}); log in again"
            )));
        };
        Ok(Tokens {
            id: id.into(),
            refresh: answer["refresh_token"].as_str().unwrap_or(token).into(),
        })
    }
}

/// An answer that is not JSON comes as `null`.
async fn send(pool: &Pool, request: Builder, body: String) -> Result<(StatusCode, Value), Error> {
    let request = request.body(body.into_bytes().into()).map_err(unreachable)?;
    let answer = pool.request(request).await.map_err(|error| unreachable(root_cause(&error)))?;
    let status = answer.status();
    if is_transient_http_status(status.as_u16()) {
        return Err(unreachable(status));
    }
    let body =
        Limited::new(answer.into_body(), LONGEST_ANSWER).collect().await.map_err(unreachable)?;
    Ok((status, serde_json::from_slice(&body.to_bytes()).unwrap_or_default()))
}

fn unreachable(why: impl std::fmt::Display) -> Error {
    Error::new(
        ErrorKind::Unavailable,
        format!("cannot refresh the id-token at the OIDC issuer: {why}"),
    )
}
