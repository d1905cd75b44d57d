//! Reads the lines of words that the table's functions return.

use std::{
    str::{FromStr, Split},
    time::{Duration, SystemTime},
};

use lease_core::{
    Error, ErrorKind, Expiry, FencingToken, Holder, Name, Note, Status, store::Granted,
};

use crate::{
    hosts::Primary,
    sql::{FORMAT, Table},
};

/// What one call returned.
pub(crate) struct Reply {
    pub(crate) primary: Primary,
    pub(crate) has_had_standbys: bool,
    /// Where changes are published. Only a role that can read the table learns it.
    pub(crate) channel: String,
    pub(crate) lines: Vec<String>,
}

impl Reply {
    pub(crate) fn new(mut lines: Vec<String>, lost: ErrorKind) -> Result<Self, Error> {
        let header = if lines.is_empty() { String::new() } else { lines.remove(0) };
        let mut words = Words::new(&header);
        let read = || {
            let timeline = u32::from_str_radix(words.word()?, 16).ok()?;
            let primary = Primary { timeline, started: words.number()? };
            let has_had_standbys = words.flag()?;
            let is_plain =
                |name: &&str| name.chars().all(|c| c.is_ascii_alphanumeric() || c == '_');
            let channel = words.word().filter(is_plain)?.into();
            Some(Self { primary, has_had_standbys, channel, lines })
        };
        read().ok_or_else(|| Self::nonsense(lost))
    }

    pub(crate) fn nonsense(lost: ErrorKind) -> Error {
        Error::new(lost, "the reply of the table's function makes no sense; run `lease init` again")
    }
}

/// The rest of a line. Each method is `None` if the next word is not what it reads.
pub(crate) struct Words<'a>(Split<'a, char>);

impl<'a> Words<'a> {
    pub(crate) fn new(line: &'a str) -> Self {
        Self(line.split(' '))
    }

    pub(crate) fn word(&mut self) -> Option<&'a str> {
        self.0.next()
    }

    pub(crate) fn number<T: FromStr>(&mut self) -> Option<T> {
        self.word()?.parse().ok()
    }

    pub(crate) fn flag(&mut self) -> Option<bool> {
        self.number::<u8>().map(|flag| flag == 1)
    }

    pub(crate) fn micros(&mut self) -> Option<Duration> {
        self.number().map(Duration::from_micros)
    }

    fn time(&mut self) -> Option<SystemTime> {
        SystemTime::UNIX_EPOCH.checked_add(self.micros()?)
    }

    fn text(&mut self) -> Option<String> {
        let text = String::from_utf8(const_hex::decode(self.word()?).ok()?);
        Some(text.unwrap_or_else(|other| String::from_utf8_lossy(other.as_bytes()).into_owned()))
    }

    fn note(&mut self) -> Option<Note> {
        Some(Note { version: self.number()?, text: self.text()? })
    }

    /// What follows the word `granted`.
    pub(crate) fn granted(&mut self) -> Option<Granted> {
        Some(Granted { token: self.number()?, note: self.note()? })
    }

    /// What follows the word `bad`.
    pub(crate) fn bad_record(&mut self, table: &Table) -> Option<Error> {
        let record = format!("the row {:?} of {table}", self.text()?);
        Some(match u64::try_from(self.number::<i64>()?) {
            Ok(FORMAT) => Error::bad_record(record, "a field is missing or out of range"),
            Ok(format) if format > FORMAT => Error::newer_format(record, format, FORMAT),
            _ => Error::bad_record(record, "its format is unknown"),
        })
    }

    /// A record as `describe` gives it. A row whose name no lease can have is `None` too.
    pub(crate) fn status(&mut self, table: &Table) -> Option<Result<Status, Error>> {
        if self.word()? == "bad" {
            return self.bad_record(table).map(Err);
        }
        let (name, note) = (Name::new(&self.text()?).ok()?, self.note()?);
        let Some(owner) = self.text() else { return Some(Ok(Status { name, holder: None, note })) };
        let holder = Holder {
            owner,
            token: Some(self.number::<FencingToken>()?),
            ttl: Some(self.micros()?),
            since: Some(self.time()?),
            renewed: Some(self.time()?),
            expiry: Expiry::In(self.micros()?),
            revoked: self.flag()?,
        };
        Some(Ok(Status { name, holder: Some(holder), note }))
    }
}

#[cfg(test)]
mod tests {
    use proptest::{prelude::*, test_runner::RngSeed};

    use super::*;

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..Default::default() })]

        #[test]
        fn any_line_is_a_status_an_error_or_nonsense(
            line in r"(status|bad) (61|[0-9a-fé]{0,4})( (|1|61|-?[0-9]{1,21}|\PC{1,3})){0,10}",
        ) {
            match Words::new(&line).status(&Table::new("t").unwrap()) {
                Some(Ok(status)) => prop_assert!(status.holder.is_none_or(|it| it.token.is_some())),
                Some(Err(error)) => prop_assert!(!error.is_transient()),
                None => {}
            }
        }
    }
}
