//! Work that is done once for each key, however many machines try. `lease run --once` uses this too.

use std::time::Duration;

use lease_core::{Client, Error, ErrorKind, Handle, Moment, Name, View};
use serde::{Deserialize, Serialize};

const FORMAT: u64 = 1;
/// More than one, so that a machine that is late for one run does not repeat it after the next.
const KEYS_KEPT: usize = 32;
/// How long to go on trying to record a key, while the lease holds.
const RECORD_LIMIT: Duration = Duration::from_secs(30);
/// The pauses between tries during an outage double from the first of these to the second.
const PAUSES: [Duration; 2] = [Duration::from_millis(100), Duration::from_secs(1)];

/// Runs work under a lease unless its key is recorded as done. The latest 32 keys are kept in the note.
///
/// The work can run again if its holder dies, or loses the store, between its success and the record.
#[derive(Debug)]
pub struct Once {
    lease: Handle,
    allows_repeat: bool,
}

impl Once {
    /// A contender for `name`, whose note must be used for nothing else. It does no I/O.
    pub fn new(client: &Client, name: &str) -> Result<Self, Error> {
        Ok(Self { lease: client.lease(name)?, allows_repeat: false })
    }

    /// Accepts a store that forgets the keys when it restarts, such as a Redis with no append-only file.
    #[must_use]
    pub fn allow_repeat(self) -> Self {
        Self { allows_repeat: true, ..self }
    }

    /// Waits for the lease. If `key` is done, it returns `None`. Otherwise it runs `work`, and records
    /// `key` if that succeeds. A key is 1 to 200 bytes without control characters.
    ///
    /// If the lease is lost, the work is dropped. As cancel safe as `work`.
    pub async fn run<T, E: From<Error>, F: Future<Output = Result<T, E>>>(
        &self,
        key: &str,
        work: impl FnOnce(View) -> F,
    ) -> Result<Option<T>, E> {
        check_key(key)?;
        let client = self.lease.client();
        let once = |grant: View| async move {
            if !self.allows_repeat {
                check_store(client, "or call `allow_repeat`").await?;
            }
            let done = Done::read(&grant)?;
            if done.has(key) {
                return Ok(None);
            }
            let output = work(grant.clone()).await?;
            done.record(key, client, &grant).await?;
            Ok(Some(output))
        };
        self.lease.run(once).await?
    }
}

/// An empty key is usually an unset variable, and would skip every later run.
pub fn check_key(key: &str) -> Result<(), Error> {
    Name::new(key)
        .map(drop)
        .map_err(|_| Error::invalid("a key is 1 to 200 bytes without control characters"))
}

/// Refuses a store that would forget what is done, and ends the message with `way_out`. It waits for as
/// long as the store is down. Cancel safe.
pub async fn check_store(client: &Client, way_out: &str) -> Result<(), Error> {
    let health = outlast_outage(client, Moment::NEVER, || client.health()).await?;
    health.restart_loses_data.map_or(Ok(()), |why| {
        let why = format!("the work could run again after a restart of {client}: {why}, {way_out}");
        Err(Error::new(ErrorKind::Setup, why))
    })
}

/// Repeats `call` while it fails with an error that may pass, until the time `gives_up`.
async fn outlast_outage<T, F: Future<Output = Result<T, Error>>>(
    client: &Client,
    gives_up: Moment,
    call: impl Fn() -> F,
) -> Result<T, Error> {
    let [mut pause, longest] = PAUSES;
    loop {
        match call().await {
            Err(error) if error.is_transient() && client.clock().now() < gives_up => {
                client.clock().sleep(error.retry_after().unwrap_or(pause).min(longest)).await;
                pause = (pause * 2).min(longest);
            }
            result => return result,
        }
    }
}

/// The keys that are done, for a program that holds the lease itself.
#[derive(Debug, Serialize, Deserialize)]
pub struct Done {
    /// The format.
    lease_once: u64,
    /// The latest first.
    done: Vec<String>,
}

impl Done {
    /// The keys in this grant's note. A note that something else wrote is refused, since recording a key
    /// would destroy it.
    pub fn read(grant: &View) -> Result<Self, Error> {
        Self::parse(grant.name(), &grant.note().text)
    }

    fn parse(name: &Name, note: &str) -> Result<Self, Error> {
        if note.is_empty() {
            return Ok(Self { lease_once: FORMAT, done: Vec::new() });
        }
        let record = format!("the note of {name:?}");
        let value: serde_json::Value = serde_json::from_str(note).unwrap_or_default();
        let done = match value["lease_once"].as_u64() {
            Some(FORMAT) => serde_json::from_value(value).ok(),
            Some(newer @ FORMAT..) => return Err(Error::newer_format(record, newer, FORMAT)),
            _ => None,
        };
        done.ok_or_else(|| {
            Error::invalid(format!("running once would overwrite {record}; use a lease of its own"))
        })
    }

    /// Whether `key` is done.
    pub fn has(&self, key: &str) -> bool {
        self.done.iter().any(|done| done == key)
    }

    fn note_with(mut self, key: &str) -> String {
        self.done.insert(0, key.to_owned());
        self.done.truncate(KEYS_KEPT);
        serde_json::to_string(&self).expect("it is only strings and a number")
    }

    /// Records `key` in the note. It tries for 30 s, or until the grant is lost.
    pub async fn record(self, key: &str, client: &Client, grant: &View) -> Result<(), Error> {
        let (note, gives_up) = (self.note_with(key), client.clock().now() + RECORD_LIMIT);
        let write = outlast_outage(client, gives_up, || grant.set_note(&note));
        grant.run(write).await.flatten().map_err(|error| {
            Error::new(
                error.kind(),
                format!("the work succeeded, but {key:?} may not be recorded: {error}"),
            )
        })
    }
}

#[cfg(test)]
mod tests {
    use lease_core::Note;
    use proptest::{prelude::*, test_runner::RngSeed};

    use super::*;

    fn read(note: &str) -> Result<Done, Error> {
        Done::parse(&Name::new("job").unwrap(), note)
    }

    #[test]
    fn the_latest_keys_are_kept_and_the_longest_fit() {
        let key = |n: usize| format!("{n:\"<200}");
        let add = |note: String, n| read(&note).unwrap().note_with(&key(n));
        let note = (0..=KEYS_KEPT).fold(String::new(), add);
        assert!(note.len() <= Note::MAX_LEN);
        let done = read(&note).unwrap();
        assert!(!done.has(&key(0)) && (1..=KEYS_KEPT).all(|n| done.has(&key(n))));
    }

    #[test]
    fn format_1_opens_and_a_foreign_or_newer_note_is_refused() {
        assert!(read(r#"{"lease_once":1,"done":["2027-01-04"]}"#).unwrap().has("2027-01-04"));
        for note in ["10.0.0.1:80", "{}", "[1,[]]", r#"{"lease_once":1}"#] {
            assert_eq!(read(note).unwrap_err().kind(), ErrorKind::Invalid, "{note}");
        }
        let error = read(r#"{"lease_once":2}"#).unwrap_err();
        assert!(error.to_string().contains("format 2"), "{error}");
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..Default::default() })]

        #[test]
        fn any_note_that_is_read_can_take_a_key(
            note in r#"\{"lease_once":(1|-?[0-9]{0,21}),"done":\[(("\PC{0,9}"|1),){0,3}("a")?\]\}"#,
        ) {
            match read(&note) {
                Ok(done) => prop_assert!(read(&done.note_with("key")).unwrap().has("key")),
                Err(error) => prop_assert!(!error.is_transient()),
            }
        }
    }
}
