//! `status`, `list`, `watch` and `check`.

use std::{
    fmt::Write,
    time::{Duration, SystemTime},
};

use futures_util::StreamExt;
use leasehold::{Client, ErrorKind, Expiry, FencingToken, Holder, Name, Status, is_current};
use serde_json::json;

use crate::{
    contend::nesting,
    exit::{self, Failure, Outcome},
    text::{self, age, escape, held_by, print, say, shorten, span},
};

pub(crate) async fn status(client: &Client, name: &Name, json: bool) -> Outcome {
    let status = client.lease(name)?.status().await?;
    print(if json { text::json(&json!(status)) } else { describe(&status) })?;
    if !json && status.note.text.starts_with(leasehold::recipe::MARK) {
        say(
            "this is a semaphore, a shared lock or a group of shards; `lease list` shows its holders",
        );
    }
    Ok(0)
}

pub(crate) async fn list(client: &Client, prefix: &str, json: bool) -> Outcome {
    let (mut records, mut leases, mut status) = (client.list_stream(prefix), Vec::new(), 0);
    while let Some(record) = records.next().await {
        match record {
            Ok(lease) => leases.push(lease),
            Err(bad) if bad.kind() == ErrorKind::BadRecord => status = Failure::from(bad).report(),
            Err(error) => return Err(error.into()),
        }
    }
    leases.sort_unstable_by(|a, b| a.name.cmp(&b.name));
    if json {
        print(text::json(&json!(leases)))?;
    } else if !leases.is_empty() {
        print(table(&leases))?;
    } else if status == 0 {
        match prefix {
            "" => say("no lease is held or has a note"),
            _ => say(format_args!(
                "no lease whose name starts with {prefix:?} is held or has a note"
            )),
        }
    }
    Ok(status)
}

pub(crate) async fn watch(client: &Client, name: &Name, json: bool) -> Outcome {
    let mut changes = client.lease(name)?.watch();
    let mut reached = false;
    while let Some(change) = changes.next().await {
        match change {
            Ok(status) if json => print(text::json(&json!(status)))?,
            Ok(status) => {
                let now = humantime::format_rfc3339_seconds(SystemTime::now());
                let holder = status.holder.as_ref().map_or("free".into(), held_by);
                let label = if status.note.text.is_empty() { "" } else { "; note: " };
                print(format_args!("{now} {holder}{label}{}", shorten(&status.note.text)))?;
            }
            Err(error) if reached && error.is_transient() => say(error),
            Err(error) => return Err(error.into()),
        }
        reached = true;
    }
    Ok(0)
}

pub(crate) async fn check(client: &Client, name: &Name, token: Option<FencingToken>) -> Outcome {
    let no_token = || {
        Failure::new(exit::USAGE, format_args!("no `lease run` holds {name:?} here; give --token"))
    };
    let token = token.or_else(|| nesting::tokens_for(name).pop()).ok_or_else(no_token)?;
    match is_current(client, name, token).await? {
        true => Ok(0),
        false => {
            Err(Failure::new(exit::NO, format_args!("the token {token} does not hold {name:?}")))
        }
    }
}

fn expires_in(holder: &Holder) -> Option<Duration> {
    if let Expiry::In(left) = holder.expiry { Some(left) } else { None }
}

/// `None` for a time in a foreign record that RFC 3339 cannot express.
fn timestamp(time: SystemTime) -> Option<String> {
    time.duration_since(SystemTime::UNIX_EPOCH).ok()?;
    let mut text = String::new();
    write!(text, "{}", humantime::format_rfc3339_millis(time)).ok().map(|()| text)
}

fn describe(Status { name, holder, note }: &Status) -> String {
    let holder = holder.as_ref();
    let when = |time| Some(format!("{} ({} ago)", timestamp(time)?, age(time)));
    let rows = [
        ("name", Some(name.to_string())),
        ("state", Some(state(holder).into())),
        ("holder", holder.map(|holder| holder.owner.clone())),
        ("token", holder.and_then(|holder| Some(holder.token?.to_string()))),
        ("since", holder.and_then(|holder| when(holder.since?))),
        ("renewed", holder.and_then(|holder| when(holder.renewed?))),
        ("ttl", holder.and_then(|holder| holder.ttl).map(span)),
        ("expires", holder.and_then(expires_in).map(|left| format!("in {}", span(left)))),
        ("note", Some(note.text.clone()).filter(|text| !text.is_empty())),
    ];
    let line = |(label, value): (_, Option<String>)| Some(format!("{label:9}{}", escape(&value?)));
    rows.into_iter().filter_map(line).collect::<Vec<_>>().join("\n")
}

/// A store that expires nothing keeps a dead holder on record. Its stamp is only a hint of that.
fn state(holder: Option<&Holder>) -> &'static str {
    let Some(holder) = holder else { return "free" };
    let silence = holder.renewed.and_then(|renewed| renewed.elapsed().ok());
    match holder.expiry {
        Expiry::WhenUnchanged { ttl, .. } if silence > Some(ttl) => "stale",
        _ if holder.revoked => "revoked",
        _ => "held",
    }
}

fn table(leases: &[Status]) -> String {
    let row = |status: &Status| {
        let holder = status.holder.as_ref();
        [
            Some(escape(&status.name)),
            Some(state(holder).into()),
            holder.map(|holder| escape(&holder.owner)),
            holder.and_then(|holder| Some(holder.token?.to_string())),
            holder.and_then(|holder| holder.since).map(age),
            Some(shorten(&status.note.text)),
        ]
        .map(|cell| cell.unwrap_or_else(|| "-".into()))
    };
    let mut rows = vec![["NAME", "STATE", "HOLDER", "TOKEN", "FOR", "NOTE"].map(String::from)];
    rows.extend(leases.iter().map(row));
    // One overlong foreign owner must not widen every line.
    let widest = |column: usize| rows.iter().map(|row| row[column].chars().count()).max();
    let widths: [_; 6] = std::array::from_fn(|i| widest(i).unwrap_or(0).min(Name::MAX_LEN));
    let line = |row: &[String; 6]| {
        let cells = row.iter().zip(widths).map(|(cell, width)| format!("{cell:width$}  "));
        cells.collect::<String>().trim_end().to_owned()
    };
    rows.iter().map(line).collect::<Vec<_>>().join("\n")
}

#[cfg(test)]
mod tests {
    use leasehold::Note;

    use super::*;

    #[test]
    fn a_foreign_record_is_shown_as_harmless_text() {
        let far = Duration::from_secs(1 << 40);
        let holder = Holder {
            owner: "\u{1b}[2J".repeat(20_000),
            token: None,
            since: Some(SystemTime::UNIX_EPOCH + far),
            renewed: Some(SystemTime::UNIX_EPOCH - far),
            ttl: Some(Duration::MAX),
            revoked: false,
            expiry: Expiry::WhenUnchanged { version: "1".into(), ttl: Duration::from_secs(1) },
        };
        let note = Note { version: 1, text: "é\r\u{9b}".repeat(100) };
        let status = Status { name: Name::new("a").unwrap(), holder: Some(holder.clone()), note };
        let json = text::json(&json!(status));
        assert!(json.contains(r#""since":null"#) && json.contains(r#""renewed":null"#));
        assert_eq!(state(Some(&holder)), "stale");
        for shown in [json, describe(&status), held_by(&holder), table(&[status])] {
            assert!(shown.contains("[2J") && !shown.contains(['\u{1b}', '\r', '\u{9b}']));
        }
    }
}
