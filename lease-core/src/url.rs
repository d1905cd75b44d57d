use std::{collections::BTreeMap, fmt, fs::File, io::Read, str::FromStr, time::Duration};

use percent_encoding::percent_decode_str;
use secrecy::SecretString;

use crate::{Error, ErrorKind};

/// The bundle of every public authority is a quarter of this.
const MAX_FILE: u64 = 1 << 20;
/// What people put before an option by mistake.
const WRONG_SIGNS: &str = "?&;, ";

/// A store's URL, `SCHEME://[USER:PASSWORD@]HOST[:PORT],...[/PATH][?KEY=VALUE&...]` or
/// `SCHEME:[PATH][?KEY=VALUE&...]`, percent-decoded.
///
/// A backend takes the parts that it knows and then calls [`finish`](Self::finish), so that nothing
/// is silently ignored. No error quotes a value, which could be a misplaced password.
///
/// The `url` crate is not used because it refuses a list of hosts.
pub struct StoreUrl {
    scheme: String,
    user: Option<String>,
    password: Option<SecretString>,
    authority: String,
    path: String,
    options: BTreeMap<String, String>,
    known: Vec<&'static str>,
}

fn bad(why: impl fmt::Display) -> Error {
    Error::invalid(format!("bad store URL: {why}"))
}

fn is_key(text: &str) -> bool {
    is_made_of(text, "_-")
}

fn decode(text: &str) -> Result<String, Error> {
    let text = percent_decode_str(text).decode_utf8();
    Ok(text.map_err(|_| bad("a percent-encoded part is not UTF-8"))?.into_owned())
}

/// Decodes a path or an option's value. A stray space in one would silently name another store, and so
/// would an option that was joined to it with one of the `wrong_signs`.
fn decode_exactly(what: impl fmt::Display, text: &str, wrong_signs: &str) -> Result<String, Error> {
    if text.split('/').any(|part| part.trim() != part) {
        let fix = "remove it, or write %20 if it is meant";
        return Err(bad(format_args!(
            "{what} has a stray space at one end or beside a '/'; {fix}"
        )));
    }
    let is_option = |part: &str| part.split_once('=').is_some_and(|(key, _)| is_key(key));
    if text.split(|c| wrong_signs.contains(c)).skip(1).any(is_option) {
        return Err(bad(format_args!(
            "{what} seems to contain an option; put '?' before the first option and '&' before \
             each later one, or write '=' as %3D if it is meant"
        )));
    }
    decode(text)
}

/// Whether a copy from a web page or a file can bring `c` along unseen.
fn is_invisible(c: char) -> bool {
    c.is_control()
        || c.is_whitespace() && c != ' '
        || matches!(c, '\u{ad}' | '\u{200b}' | '\u{200e}' | '\u{200f}' | '\u{2060}' | '\u{feff}')
        || matches!(c, '\u{202a}'..='\u{202e}' | '\u{2066}'..='\u{2069}')
}

fn is_made_of(text: &str, punctuation: &str) -> bool {
    !text.is_empty() && text.chars().all(|c| c.is_ascii_alphanumeric() || punctuation.contains(c))
}

/// Reads a duration such as `500ms`, `1m 30s` or, as ISO 8601 has it, `PT30S`.
pub fn parse_duration(text: &str) -> Result<Duration, Error> {
    let text = text.trim();
    // The hours, minutes and seconds of ISO 8601 differ only in their case.
    let plain = text.strip_prefix("PT").map_or(text.into(), str::to_ascii_lowercase);
    if plain.split(|c: char| !c.is_ascii_alphabetic()).any(|unit| unit == "M") {
        return Err(Error::invalid("the unit M would mean months; for minutes, write m"));
    }
    humantime::parse_duration(&plain).map_err(|_| {
        Error::invalid("a duration is a number and a unit, as in 500ms, 30s, 2m or 1h")
    })
}

impl FromStr for StoreUrl {
    type Err = Error;

    fn from_str(url: &str) -> Result<Self, Error> {
        // A line of a file, or the output of a command, brings its end along.
        let url = url.trim_end_matches(['\r', '\n']);
        if url.starts_with(['"', '\'']) {
            return Err(bad("it is in quotes; remove them"));
        }
        if url.contains('#') {
            return Err(bad("it contains '#'; write that as %23"));
        }
        if let Some(c) = url.chars().find(|&c| is_invisible(c)) {
            let what = match c {
                '\n' | '\r' => "line break",
                _ if c.is_whitespace() => "space",
                _ => "invisible character",
            };
            let code = u32::from(c);
            let fix = "remove it, or percent-encode it if it is meant";
            return Err(bad(format_args!("it contains a stray {what} (U+{code:04X}); {fix}")));
        }
        if url.trim() != url {
            return Err(bad(
                "it starts or ends with a space; remove it, or write %20 if it is meant",
            ));
        }
        let (scheme, rest) = url
            .split_once(':')
            .filter(|(scheme, _)| is_made_of(scheme, "+-"))
            .ok_or_else(|| bad("it must start with a scheme, as in redis://localhost"))?;
        if matches!(&*scheme.to_ascii_lowercase(), "http" | "https") {
            return Err(bad(
                "name the kind of store in place of http, as in etcd://HOST, or etcds://HOST for TLS",
            ));
        }
        let (authority, rest) = match rest.strip_prefix("//") {
            Some(rest) => rest.split_at(rest.find(['/', '?']).unwrap_or(rest.len())),
            None => ("", rest),
        };
        if !authority.is_empty() && rest.contains('@') {
            return Err(bad(
                "it has '@' after the host; write '/' and '?' in a password as %2F and %3F, \
                 and '@' in an option as %40",
            ));
        }
        if authority.ends_with(':') && rest.starts_with("//") {
            return Err(bad("give the scheme only once, as in etcd://HOST,HOST"));
        }
        let (login, authority) = authority.rsplit_once('@').unwrap_or(("", authority));
        let (user, password) = login.split_once(':').unwrap_or((login, ""));
        let (path, query) = rest.split_once('?').unwrap_or((rest, ""));

        let mut options = BTreeMap::new();
        for pair in query.split('&').filter(|pair| !pair.is_empty()) {
            let (key, value) = pair
                .split_once('=')
                .filter(|(key, _)| is_key(key))
                .ok_or_else(|| bad("each option must read KEY=VALUE"))?;
            // PostgreSQL's `options=-c work_mem=1MB` is a command line, with such signs of its own.
            let wrong_signs = if key == "options" { "?" } else { WRONG_SIGNS };
            let value = decode_exactly(format_args!("the option {key}"), value, wrong_signs)?;
            if options.insert(key.to_owned(), value).is_some() {
                return Err(bad(format_args!("the option {key} is given twice")));
            }
        }
        let present = |text: &str| (!text.is_empty()).then(|| decode(text)).transpose();
        Ok(Self {
            scheme: scheme.to_ascii_lowercase(),
            user: present(user)?,
            password: present(password)?.map(Into::into),
            authority: authority.to_owned(),
            path: decode_exactly("the path", path, WRONG_SIGNS)?,
            options,
            known: Vec::new(),
        })
    }
}

impl StoreUrl {
    /// The error for a URL that a backend refuses. `why` must not quote it.
    pub fn error(why: impl fmt::Display) -> Error {
        bad(why)
    }

    /// Reads the text file that `option` named, such as a certificate or a password. It may be UTF-8,
    /// or UTF-16 with a byte-order mark, and at most 1 MiB.
    pub fn read_file(option: &str, path: &str) -> Result<String, Error> {
        let refuse = |why: &dyn fmt::Display| {
            Error::new(ErrorKind::Setup, format!("cannot read the {option} {path:?}: {why}"))
        };
        let mut bytes = Vec::new();
        let read = File::open(path).and_then(|it| it.take(MAX_FILE + 1).read_to_end(&mut bytes));
        if read.map_err(|error| refuse(&error))? as u64 > MAX_FILE {
            return Err(refuse(&"it is over 1 MiB"));
        }
        let (text, _, is_malformed) = encoding_rs::UTF_8.decode(&bytes);
        if is_malformed || text.contains('\0') {
            return Err(refuse(&"it is not text in UTF-8; save it so, and a certificate as PEM"));
        }
        Ok(text.into_owned())
    }

    /// The scheme, in lower case.
    pub fn scheme(&self) -> &str {
        &self.scheme
    }

    /// Refuses a scheme other than `schemes`.
    pub fn expect_scheme(&self, schemes: &[&str]) -> Result<(), Error> {
        if schemes.contains(&self.scheme()) {
            return Ok(());
        }
        Err(bad(format_args!("the scheme must be {}", schemes.join(" or "))))
    }

    /// Takes the user and the password.
    pub fn take_login(&mut self) -> (Option<String>, Option<SecretString>) {
        (self.user.take(), self.password.take())
    }

    /// Takes one or more hosts with their ports. An IPv6 address comes without its brackets.
    pub fn take_hosts(&mut self, default_port: u16) -> Result<Vec<(String, u16)>, Error> {
        let parse = |address: &str| {
            let split = match address.strip_prefix('[') {
                Some(v6) => v6.split_once(']').filter(|(host, _)| is_made_of(host, ":.")),
                None => Some(address.split_at(address.find(':').unwrap_or(address.len())))
                    .filter(|(host, _)| is_made_of(host, "-._")),
            };
            let (host, port) = split.ok_or_else(|| bad("a host is missing or malformed"))?;
            let port = match port.strip_prefix(':') {
                Some(port) => port.parse().ok().filter(|&port| port != 0),
                None => port.is_empty().then_some(default_port),
            };
            Ok((
                host.to_owned(),
                port.ok_or_else(|| bad("a port is not a number from 1 to 65535"))?,
            ))
        };
        std::mem::take(&mut self.authority).split(',').map(parse).collect()
    }

    /// Takes all that stands in the hosts' place, still percent-encoded, for a store whose hosts have
    /// a syntax of their own.
    pub fn take_authority(&mut self) -> String {
        std::mem::take(&mut self.authority)
    }

    /// Takes what stands in the host's place where that is a name, such as a table's. It may be
    /// empty, as it is in `SCHEME:PATH` and `SCHEME:///PATH`.
    pub fn take_name(&mut self) -> Result<String, Error> {
        if !self.authority.is_empty() && !is_made_of(&self.authority, "-._") {
            return Err(bad("the name after // may have letters, digits, '-', '.' and '_' only"));
        }
        Ok(std::mem::take(&mut self.authority))
    }

    /// Takes the path, with its leading slash if it has one. It may be empty.
    pub fn take_path(&mut self) -> String {
        std::mem::take(&mut self.path)
    }

    /// Takes an option.
    pub fn take(&mut self, key: &'static str) -> Option<String> {
        self.known.push(key);
        self.options.remove(key)
    }

    /// Takes an option that is `true` or `false`, and false if absent.
    pub fn take_flag(&mut self, key: &'static str) -> Result<bool, Error> {
        let flag = self.take(key).map_or(Ok(false), |value| value.parse());
        flag.map_err(|_| bad(format_args!("the option {key} must be true or false")))
    }

    /// Takes an option such as `500ms` or `2m`.
    pub fn take_duration(&mut self, key: &'static str) -> Result<Option<Duration>, Error> {
        let duration = self.take(key).map(|value| parse_duration(&value)).transpose();
        duration.map_err(|_| bad(format_args!("the option {key} must be a duration such as 30s")))
    }

    /// Refuses whatever was not taken.
    pub fn finish(self) -> Result<(), Error> {
        let scheme = &self.scheme;
        if let Some(key) = self.options.keys().next() {
            let known = if self.known.is_empty() { "none".into() } else { self.known.join(", ") };
            return Err(bad(format_args!("unknown option {key}; {scheme} takes {known}")));
        }
        let left = [
            ("user or password", self.user.is_some() || self.password.is_some()),
            ("host", !self.authority.is_empty()),
            ("path", !matches!(&*self.path, "" | "/")),
        ];
        match left.iter().find(|(_, left)| *left) {
            Some((part, _)) => Err(bad(format_args!("{scheme} takes no {part}"))),
            None => Ok(()),
        }
    }
}

impl fmt::Debug for StoreUrl {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("StoreUrl").field("scheme", &self.scheme).finish_non_exhaustive()
    }
}

#[cfg(test)]
mod tests {
    use proptest::{prelude::*, test_runner::RngSeed};
    use secrecy::ExposeSecret;

    use super::*;

    fn take_all(url: &str) -> Result<(), Error> {
        let mut url: StoreUrl = url.parse()?;
        url.take_login();
        url.take_hosts(1)?;
        url.take_flag("flag")?;
        url.take_duration("time")?;
        url.finish()
    }

    #[test]
    fn every_part_is_decoded() {
        let mut url: StoreUrl = "Etcd://me:p%2Fw@a:1,[::1],b/x%20y?k=a+b%26\r\n".parse().unwrap();
        assert_eq!(url.scheme(), "etcd");
        let (user, password) = url.take_login();
        assert_eq!((user.unwrap().as_str(), password.unwrap().expose_secret()), ("me", "p/w"));
        let hosts = [("a".into(), 1), ("::1".into(), 9), ("b".into(), 9)];
        assert_eq!(url.take_hosts(9).unwrap(), hosts);
        assert_eq!(url.take_path(), "/x y");
        assert_eq!(url.take("k").unwrap(), "a+b&");
        url.finish().unwrap();
    }

    #[test]
    fn an_equals_sign_that_is_meant_is_kept() {
        let mut url: StoreUrl = "x:/env=prod/a,b%3Dc?key=YQ==&options=-c a=b".parse().unwrap();
        assert_eq!(url.take_path(), "/env=prod/a,b=c");
        assert_eq!(url.take("key").unwrap(), "YQ==");
        assert_eq!(url.take("options").unwrap(), "-c a=b");
    }

    #[test]
    fn a_capital_m_is_minutes_only_in_iso_8601() {
        assert_eq!(parse_duration("PT5M").unwrap(), Duration::from_secs(300));
        for text in ["5M", "5 M", "1h5M30s"] {
            assert!(parse_duration(text).unwrap_err().to_string().contains("for minutes"));
        }
    }

    #[test]
    fn errors_name_the_cause_and_never_the_secret() {
        for (url, cause) in [
            ("hunter2", "scheme"),
            ("x://:hunter2/x@host", "%2F"),
            ("x://:a?hunter2=@host", "%3F"),
            ("x://:hunter2#@host", "'#'"),
            ("x://user:hunter2", "port"),
            ("x://:hunter2@", "host is missing"),
            ("x://host?password=hunter2", "unknown option password; x takes flag, time"),
            ("x://host?hunter2", "KEY=VALUE"),
            ("x://host?flag=hunter2", "true or false"),
            ("x://host?time=1s&time=hunter2", "twice"),
            ("x://host/hunter2", "no path"),
            ("x://host?flag=hunter2?time=1s", "option flag seems to contain an option"),
            ("x://host?flag=-hunter2;max-time=1s", "option flag seems to contain an option"),
            ("x://host?flag=hunter2, time=1s", "option flag seems to contain an option"),
            ("x://host/hunter2&time=1s", "path seems to contain an option"),
            ("x://host?flag=hunter2 ", "ends with a space"),
            (" x://:hunter2@host", "starts or ends with a space"),
            ("x://host?flag=hunter2 &time=1s", "option flag has a stray space"),
            ("x: /hunter2", "path has a stray space"),
            ("x://host/hunter2 /a", "path has a stray space"),
            ("x://host?flag=hunter2\u{a0}", "stray space (U+00A0)"),
            ("x://host?flag=hunter2\u{200b}", "invisible character (U+200B)"),
            ("x://:hunter2\n@host", "line break"),
            ("\"x://:hunter2@host\"", "in quotes"),
            ("https://:hunter2@host:2379", "etcds://HOST"),
            ("x://http://a:1,http://b:1", "scheme only once"),
            ("host.example:6380,password=hunter2,ssl=True", "as in redis://localhost"),
        ] {
            let error = take_all(url).unwrap_err();
            assert!(error.to_string().contains(cause), "{url}: {error}");
            assert!(!format!("{error:#?}").contains("hunter2"), "{url}: {error}");
        }
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), cases: 2000, ..Default::default() })]

        #[test]
        fn any_text_parses_or_is_invalid(url in r"(x://)?([\[\]:@/?&=%,.a1é]|time=|flag=|\PC){0,30}") {
            if let Err(error) = take_all(&url) {
                prop_assert_eq!(error.kind(), ErrorKind::Invalid);
            }
        }
    }
}
