use proptest::{prelude::*, test_runner::RngSeed};

use super::*;

fn parse_with(url: &str, env: &[(&str, &str)]) -> Result<Settings, Error> {
    parse(url, &|name| env.iter().find(|(key, _)| *key == name).map(|(_, value)| (*value).into()))
}

/// `USER:PASSWORD@HOSTS/DATABASE`, with the password for the first host.
fn summary(url: &str, env: &[(&str, &str)]) -> String {
    let settings = parse_with(url, env).unwrap();
    let client = settings.client_for(&settings.addresses[0]).unwrap();
    let hosts: Vec<_> = settings.addresses.iter().map(Address::to_string).collect();
    let password = String::from_utf8_lossy(client.get_password().unwrap_or_default());
    let (user, database) = (client.get_user().unwrap_or("-"), settings.database().unwrap_or("-"));
    format!("{user}:{password}@{}/{database}", hosts.join(","))
}

#[test]
fn a_url_is_read_as_libpq_reads_it() {
    for (url, read) in [
        ("postgres://me:p%2Fw@a/db", "me:p/w@a:5432/db"),
        ("postgresql://me@a:1,[::1]:2,c/d%20b", "me:@a:1,[::1]:2,c:5432/d b"),
        ("postgres://me@%2Frun%2Fpg:7", "me:@/run/pg:7/me"),
        ("postgres:///db?host=/run/pg&port=7&user=me&password=pw", "me:pw@/run/pg:7/db"),
        ("postgres://you@a/x?host=b,c&port=7&dbname=y&user=me", "me:@b:7,c:7/y"),
        ("postgres://me@/db?hostaddr=127.0.0.2", "me:@127.0.0.2:5432/db"),
    ] {
        assert_eq!(summary(url, &[]), read);
    }
}

#[test]
fn the_variables_fill_in_what_the_url_lacks() {
    let env = [
        ("PGHOST", "x,y"),
        ("PGPORT", "1,2"),
        ("PGUSER", "u"),
        ("PGPASSWORD", "p "),
        ("PGDATABASE", "d"),
    ];
    assert_eq!(summary("postgres://", &env), "u:p @x:1,y:2/d");
    assert_eq!(summary("postgres://a,b/", &env), "u:p @a:1,b:2/d");
    assert_eq!(summary("postgres://me:pw@a:3/db", &env), "me:pw@a:3/db");
}

#[test]
fn the_tls_options_that_hosted_services_print_are_read() {
    let url = "postgres://a?ssl=true&sslsni=1&sslcompression=0&ssl_min_protocol_version=TLSv1.2";
    let settings = parse_with(url, &[("PGSSLMODE", "disable")]).unwrap();
    assert_eq!(settings.ssl_modes, [SslMode::Require]);
}

#[test]
fn the_first_line_of_the_password_file_that_matches_is_used() {
    let home = tempfile::tempdir().unwrap();
    let lines = "\u{feff}a:1:db:me:first\r\n#a:*:*:*:no\na:*:*:me:c\\:\\\\\nlocalhost:*:*:*:local";
    std::fs::write(home.path().join(".pgpass"), lines).unwrap();
    let env = [("HOME", home.path().to_str().unwrap())];
    for (url, read) in [
        ("postgres://me@a:1/db", "me:first@a:1/db"),
        ("postgres://me@a:2/db", "me:c:\\@a:2/db"),
        ("postgres://me@%2Frun/db", "me:local@/run:5432/db"),
        ("postgres://you@a/db", "you:@a:5432/db"),
        ("postgres://me:own@a:1/db", "me:own@a:1/db"),
    ] {
        assert_eq!(summary(url, &env), read);
    }
}

#[test]
fn a_refusal_names_the_cause_and_never_the_password() {
    for (end, env, cause) in [
        ("a:x", None, "port"),
        ("a,b?port=1,2,3", None, "one port for each host"),
        ("a b", None, "stray space"),
        ("a?sslmode=on", None, "disable, allow, prefer, require, verify-ca, verify-full"),
        ("a?sslmode=verify-ca", None, "needs sslrootcert"),
        ("a?sslmode=require&sslrootcert=system", None, "verify-full"),
        ("a?sslrootcert=/no/such/file", None, "/no/such/file"),
        ("a?sslcert=c", None, "sslkey"),
        ("a?target_session_attrs=standby", None, "read-write"),
        ("a?table=x;drop", None, "SCHEMA.NAME"),
        ("a?table=Upper", None, "lower-case"),
        ("a?max_ttl=1ms", None, "100ms"),
        ("a?connect_timeout=soon", None, "whole number"),
        ("a?schema=x", None, "unknown option schema"),
        ("a", Some(("PGSSLMINPROTOCOLVERSION", "TLSv1.3")), "TLSv1.2"),
        ("a", Some(("PGREQUIRESSL", "1")), "PGREQUIRESSL"),
        ("a", Some(("PGSERVICE", "other")), "PGSERVICE"),
        ("a", Some(("PGDATABASE", "db\r")), "PGDATABASE has a stray"),
        ("a", Some(("PGGSSENCMODE", "require")), "PGGSSENCMODE"),
    ] {
        let refused = parse_with(&format!("postgres://me:hunter2@{end}"), env.as_slice());
        let error = refused.err().unwrap_or_else(|| panic!("{end} was accepted"));
        assert!(error.to_string().contains(cause), "{end}: {error}");
        assert!(!format!("{error:#?}").contains("hunter2"), "{end}: {error}");
    }
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), cases: 2000, ..Default::default() })]

    #[test]
    fn any_url_has_a_host_or_is_refused(rest in r"([\[\]:@/?&=%,.a1é]|host=|port=|hostaddr=|::1){0,20}") {
        if let Ok(settings) = parse_with(&format!("postgres://{rest}"), &[]) {
            prop_assert!(!settings.addresses.is_empty());
        }
    }
}
