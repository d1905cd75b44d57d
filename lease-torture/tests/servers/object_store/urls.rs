//! URLs and variables. Opening a store sends nothing, and these stores are never used.

use lease_core::{ErrorKind, Store};
use lease_torture::servers::object_store::CREDENTIALS;
use leasehold::object_store::BucketStore;

use crate::support::assert_error;

#[test]
fn a_bad_url_is_refused_with_its_cause_and_without_its_secret() {
    for (url, cause) in [
        ("s3://", "bucket's name"),
        ("s3://localhost:9000/bucket", "option endpoint"),
        ("s3://key:hunter2@bucket", "AWS_* variables"),
        ("s3://bucket/a/../b", "'..'"),
        ("s3://bucket?endpoint=localhost:9000", "http[s]://HOST"),
        ("s3://bucket?endpoint=http://me:hunter2%40localhost", "http[s]://HOST"),
        ("az://box?endpoint=http://localhost%3Fsig=hunter2", "http[s]://HOST"),
        ("s3://bucket?region=a/b", "region or an account"),
        ("s3://bucket?poll=0s", "10 ms"),
        ("gs://bucket?region=x", "gs takes endpoint, poll, ca"),
    ] {
        let result = BucketStore::from_url_with_env(url, CREDENTIALS);
        assert!(!format!("{result:#?}").contains("hunter2"), "{url}");
        assert_error(result, ErrorKind::Invalid, &[cause]);
    }
}

#[test]
fn variables_are_trimmed_and_an_option_comes_before_them() {
    let env = [("AWS_ENDPOINT_URL_S3", "http://localhost:1/\r\n"), ("AWS_REGION", "cn-north-1")];
    let open =
        |url| BucketStore::from_url_with_env(url, CREDENTIALS.into_iter().chain(env)).unwrap();
    assert_eq!(open("s3://b/jobs/").to_string(), "s3://b/jobs at http://localhost:1");
    assert_eq!(
        open("s3://b?endpoint=http://localhost:2").to_string(),
        "s3://b at http://localhost:2"
    );
    let printed = open("s3://b/a*").requirements().unwrap();
    assert!(printed.contains("arn:aws-cn:s3:::b/a${*}/leasehold/*"), "{printed}");
}

#[test]
fn missing_credentials_are_named_at_once() {
    for (variable, kind, cause) in [
        (("AWS_EC2_METADATA_DISABLED", "true"), ErrorKind::Denied, "no credentials"),
        (("AWS_PROFILE", "work"), ErrorKind::Denied, "export-credentials"),
        (("AWS_ACCESS_KEY_ID", "dummy"), ErrorKind::Setup, "SecretAccessKey"),
    ] {
        let env = [variable, ("AWS_METADATA_ENDPOINT", "http://localhost:1")];
        assert_error(BucketStore::from_url_with_env("s3://bucket", env), kind, &[cause]);
    }
}
