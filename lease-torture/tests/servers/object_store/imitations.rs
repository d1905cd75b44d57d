//! `gs://` and `az://`, on servers that know only those services' conditional headers.

use std::{
    collections::BTreeMap,
    future::ready,
    sync::Arc,
    time::{Duration, Instant},
};

use anyhow::Result;
use lease_core::{
    Client, ErrorKind, Options, Store,
    store::{Claimed, Terms},
};
use lease_torture::servers::object_store::{HttpServer, Request, Response, error_reply};
use leasehold::object_store::BucketStore;
use parking_lot::Mutex;

use super::{claim, lease};
use crate::support::assert_error;

/// Static credentials for every service, so that none is fetched.
const CREDENTIALS: [(&str, &str); 5] = [
    ("GOOGLE_BEARER_TOKEN", "hunter2-google"),
    ("AZURE_STORAGE_ACCOUNT_NAME", "account"),
    ("AZURE_STORAGE_SAS_TOKEN", "sv=2024-11-04&sig=hunter2%2Bazure"),
    ("AWS_ACCESS_KEY_ID", "dummy"),
    ("AWS_SECRET_ACCESS_KEY", "hunter2-aws"),
];

struct Object {
    body: Vec<u8>,
    generation: u64,
    written: Instant,
}

#[derive(Default)]
struct Bucket {
    is_google: bool,
    objects: BTreeMap<String, Object>,
    throttled: u32,
}

impl Bucket {
    fn answer(&mut self, request: &Request) -> Result<Response> {
        let key = request.uri().path();
        if request.method() == "GET" {
            let Some(object) = self.objects.get(key) else {
                return error_reply(404, "NoSuchKey", "");
            };
            return reply(object.generation, object.body.clone());
        }
        let header = |name| request.headers().get(name).and_then(|value| value.to_str().ok());
        let old = self.objects.get(key);
        let generation = old.map_or(0, |old| old.generation);
        if self.is_google {
            if header("x-goog-if-generation-match").is_some_and(|it| it != generation.to_string()) {
                return error_reply(412, "PreconditionFailed", "");
            }
            if old.is_some_and(|old| old.written.elapsed() < Duration::from_secs(1)) {
                self.throttled += 1;
                return error_reply(429, "SlowDown", "");
            }
        } else if header("if-none-match") == Some("*") && old.is_some() {
            return error_reply(409, "BlobAlreadyExists", "");
        } else if header("if-match").is_some_and(|it| it != e_tag(generation)) {
            return error_reply(412, "ConditionNotMet", "");
        }
        let (body, generation) = (request.body().to_vec(), generation + 1000);
        self.objects.insert(key.into(), Object { body, generation, written: Instant::now() });
        reply(generation, Vec::new())
    }
}

fn e_tag(generation: u64) -> String {
    format!("\"0x{generation:X}\"")
}

fn reply(generation: u64, body: Vec<u8>) -> Result<Response> {
    let mut reply = Response::new(body.into());
    let headers = reply.headers_mut();
    headers.insert("etag", e_tag(generation).parse()?);
    headers.insert("x-goog-generation", generation.into());
    headers.insert("last-modified", "Thu, 01 Jan 2026 00:00:00 GMT".parse()?);
    Ok(reply)
}

fn open(scheme: &str, server: &HttpServer) -> Result<Client> {
    let url = format!("{scheme}://leases/jobs?endpoint=http://{}", server.address);
    Ok(Client::new(BucketStore::from_url_with_env(&url, CREDENTIALS)?))
}

async fn imitate(is_google: bool) -> Result<(HttpServer, Arc<Mutex<Bucket>>)> {
    let bucket = Arc::new(Mutex::new(Bucket { is_google, ..Bucket::default() }));
    let shared = bucket.clone();
    Ok((HttpServer::start(move |request| ready(shared.lock().answer(&request))).await?, bucket))
}

#[tokio::test]
async fn each_service_gets_its_own_conditions() -> Result<()> {
    for scheme in ["gs", "az"] {
        let (server, _) = imitate(scheme == "gs").await?;
        let (a, b) = (open(scheme, &server)?, open(scheme, &server)?);
        let guard = lease(&a, "job")?.wait().await?;
        let first = guard.token();
        guard.release().await?;
        let guard = lease(&b, "job")?.wait().await?;
        assert!(guard.token() > first);
        // A remembers the name as free, so only the condition on its write keeps it out.
        assert!(lease(&a, "job")?.try_acquire().await?.guard().is_none(), "{scheme}");
    }

    // Each imitation ignores the other's headers.
    for scheme in ["gs", "az"] {
        let (server, _) = imitate(scheme != "gs").await?;
        assert_error(open(scheme, &server)?.init().await, ErrorKind::Setup, &["ignores"]);
    }
    Ok(())
}

#[tokio::test]
async fn one_write_a_second_delays_a_release_and_rules_out_a_short_ttl() -> Result<()> {
    let (server, bucket) = imitate(true).await?;
    let client = open("gs", &server)?;
    let guard = lease(&client, "job")?.wait().await?;
    // However slow the machine is, the release now comes within a second of a write.
    let soon = Instant::now() + Duration::from_millis(500);
    bucket.lock().objects.values_mut().for_each(|object| object.written = soon);
    guard.release().await?;
    assert!(bucket.lock().throttled > 0);

    let short = client.lease_with("job", &Options::new().ttl(Duration::from_secs(3)))?;
    assert_error(short.wait().await, ErrorKind::Invalid, &["at least 5s"]);
    Ok(())
}

#[tokio::test]
async fn no_error_has_a_secret_even_if_the_server_repeats_it() -> Result<()> {
    let echo = HttpServer::start(|request| {
        let said = format!("{} {:?}", request.uri(), request.headers().get("authorization"));
        ready(error_reply(403, "AuthenticationFailed", &said))
    });
    let (echo, hang_up) =
        (echo.await?, HttpServer::start(|_| ready(Err(anyhow::anyhow!("hang up")))).await?);
    for scheme in ["gs", "az"] {
        for (server, kind) in [(&echo, ErrorKind::Denied), (&hang_up, ErrorKind::Unavailable)] {
            let client = open(scheme, server)?;
            let error = lease(&client, "job")?.status().await.unwrap_err();
            assert_eq!(error.kind(), kind, "{error}");
            assert_eq!(error.to_string().contains("***"), kind == ErrorKind::Denied, "{error}");
            assert!(!format!("{error} {error:#?} {client:?}").contains("hunter2"), "{error:?}");
        }
    }
    Ok(())
}

#[tokio::test]
async fn a_write_whose_connection_closes_is_sent_again_and_stays_in_doubt() -> Result<()> {
    for is_denied_next in [false, true] {
        let (bucket, has_closed) = (Mutex::new(Bucket::default()), Mutex::new(false));
        let answer = move |request: Request| {
            let is_claim = request.method() == "PUT" && request.uri().path().ends_with("job.json");
            if is_denied_next && *has_closed.lock() {
                return error_reply(403, "AuthorizationPermissionMismatch", "");
            }
            let reply = bucket.lock().answer(&request);
            let closes = is_claim && !std::mem::replace(&mut *has_closed.lock(), true);
            if closes { Err(anyhow::anyhow!("hang up")) } else { reply }
        };
        let server = HttpServer::start(move |request| ready(answer(request))).await?;
        let url = format!("az://leases?endpoint=http://{}", server.address);
        let store = BucketStore::from_url_with_env(&url, CREDENTIALS)?;
        let result = store.claim(&claim("job")?, &Terms::default()).await;
        if is_denied_next {
            assert_error(result, ErrorKind::Indeterminate, &["may have applied"]);
        } else {
            assert!(matches!(result?, Claimed::Granted(_)));
        }
    }
    Ok(())
}

#[tokio::test]
async fn a_closed_connection_does_not_hide_the_refusal_of_a_read_or_a_probe() -> Result<()> {
    let requests = Mutex::new(0);
    let server = HttpServer::start(move |_| {
        let mut requests = requests.lock();
        *requests += 1;
        ready(match *requests % 2 {
            1 => Err(anyhow::anyhow!("hang up")),
            _ => error_reply(403, "AuthorizationPermissionMismatch", ""),
        })
    });
    let server = server.await?;
    let url = format!("az://leases?endpoint=http://{}", server.address);
    let (store, name) = (BucketStore::from_url_with_env(&url, CREDENTIALS)?, "job".parse()?);
    assert_error(store.read(&name).await, ErrorKind::Denied, &["may not read"]);
    assert_error(store.preflight(&name).await, ErrorKind::Denied, &["may not write"]);
    assert_error(store.list("", None).await, ErrorKind::Denied, &["may not list"]);
    Ok(())
}

#[tokio::test]
async fn a_token_with_a_line_break_in_it_is_reported_as_that() -> Result<()> {
    let (server, _) = imitate(false).await?;
    let url = format!("s3://leases?endpoint=http://{}", server.address);
    let env = CREDENTIALS.into_iter().chain([("AWS_SESSION_TOKEN", "two\nlines")]);
    let client = Client::new(BucketStore::from_url_with_env(&url, env)?);
    assert_error(lease(&client, "job")?.status().await, ErrorKind::Setup, &["line break"]);
    Ok(())
}

#[tokio::test]
async fn a_bucket_in_another_region_is_reported_as_that() -> Result<()> {
    let server = HttpServer::start(|_| ready(error_reply(301, "PermanentRedirect", ""))).await?;
    let result = lease(&open("s3", &server)?, "job")?.wait().await;
    assert_error(result, ErrorKind::Setup, &["another region"]);
    Ok(())
}

#[tokio::test]
async fn a_gateway_that_does_not_know_the_path_is_not_a_free_lease() -> Result<()> {
    let server = HttpServer::start(|_| ready(error_reply(404, "", "no route"))).await?;
    assert_error(lease(&open("s3", &server)?, "job")?.status().await, ErrorKind::Setup, &["404"]);
    Ok(())
}

#[tokio::test]
async fn init_finds_a_service_that_refuses_every_update() -> Result<()> {
    let bucket = Mutex::new(Bucket::default());
    let answer = move |request: Request| match request.headers().contains_key("if-match") {
        true => error_reply(412, "ConditionNotMet", ""),
        false => bucket.lock().answer(&request),
    };
    let server = HttpServer::start(move |request| ready(answer(request))).await?;
    assert_error(open("az", &server)?.init().await, ErrorKind::Setup, &["current version"]);
    Ok(())
}
