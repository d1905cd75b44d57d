//! Notes. DynamoDB bills an update by the size of the whole item, so a long note has an item of its
//! own, which renewals and waiters never touch.

use aws_sdk_dynamodb::types::{
    AttributeValue, Delete, Put, ReturnValuesOnConditionCheckFailure, TransactWriteItem, Update,
};
use lease_core::{
    Error,
    ErrorKind::Indeterminate,
    Name, Note, Status,
    store::{Claim, NoteWrite},
};

use crate::{
    connection::{Change, Connection, Outcome},
    error::{classify, failed_condition},
    record::{FORMAT, KEY, Record, number, parse_note, place, text},
};

/// With the longest name and owner, a note this long keeps the item within one write unit, 1 KB.
const LONGEST_INLINE: usize = 384;

const SET_INLINE: &str = "SET note_version = :version, note_text = :text REMOVE note_apart";
const SET_APART: &str = "SET note_version = :version, note_apart = :yes REMOVE note_text";
const NOT_APART: &str = " AND attribute_not_exists(note_apart)";

/// The status that `record` shows, or a later one if its note has been replaced since.
pub(crate) async fn status(
    connection: &Connection,
    name: &Name,
    mut record: Record,
) -> Result<Status, Error> {
    let key = connection.config.note_key(name);
    while record.note_is_apart {
        let apart = connection.get(&key).await?.map(|item| parse_note(&key, &item)).transpose()?;
        let wanted = record.note.version;
        if let Some(note) = apart.filter(|note| note.version == wanted) {
            record.note = note;
            break;
        }
        record = connection.record(name).await?;
        if record.note_is_apart && record.note.version == wanted {
            let why = format!("it should hold version {wanted} of the note, and does not");
            return Err(Error::bad_record(place(&key), why));
        }
    }
    Ok(Status { name: name.clone(), holder: record.holder(), note: record.note })
}

pub(crate) async fn write(
    connection: &Connection,
    claim: &Claim,
    note: &Note,
) -> Result<NoteWrite, Error> {
    let inline = note.text.len() <= LONGEST_INLINE || !connection.layout().await?.has_transactions;
    let previous = match note.version {
        1 => "(attribute_not_exists(note_version) OR note_version = :previous)",
        _ => "note_version = :previous",
    };
    let change = |also| {
        let condition = format!("lease_format = :format AND grant_id = :id AND {previous}{also}");
        let change = match inline {
            true => Change::new(SET_INLINE, condition).with(":text", text(&note.text)),
            false => Change::new(SET_APART, condition).with(":yes", AttributeValue::Bool(true)),
        };
        change
            .with(":id", text(claim.id))
            .with(":version", number(note.version))
            .with(":previous", number(note.version.saturating_sub(1)))
    };
    let is_next = |record: &Record| note.follows(record.note.version);

    let outcome = match inline {
        false => transact(connection, claim, change(""), Some(note)).await?,
        true => match connection.update(&claim.name, change(NOT_APART)).await? {
            // The long note that this one replaces must go with it.
            Outcome::Refused(record) if record.grant_of(claim).is_some() && is_next(&record) => {
                transact(connection, claim, change(""), None).await?
            }
            outcome => outcome,
        },
    };
    Ok(match outcome {
        Outcome::Applied(_) => NoteWrite::Written,
        Outcome::Refused(record) => match record.grant_of(claim).map(|grant| grant.token) {
            None => NoteWrite::Gone,
            Some(token) => {
                let Status { holder, note, .. } = status(connection, &claim.name, record).await?;
                let still_holds = holder.is_some_and(|holder| holder.token == Some(token));
                if still_holds { NoteWrite::Conflict(note) } else { NoteWrite::Gone }
            }
        },
    })
}

/// Changes the lease's item and, in the same step, stores the note `apart` or deletes that item.
async fn transact(
    connection: &Connection,
    claim: &Claim,
    change: Change,
    apart: Option<&Note>,
) -> Result<Outcome, Error> {
    const OURS: &str = "attribute_not_exists(pk) OR lease_format = :format";
    const COMPLETE: &str = "every required field is set";
    let config = &connection.config;
    let (lease_key, note_key) = (config.lease_key(&claim.name), config.note_key(&claim.name));
    let update = Update::builder()
        .table_name(&config.table)
        .key(KEY, text(&lease_key))
        .update_expression(change.update)
        .condition_expression(change.condition)
        .set_expression_attribute_values(Some(change.values))
        .return_values_on_condition_check_failure(ReturnValuesOnConditionCheckFailure::AllOld);
    let second = match apart {
        Some(note) => TransactWriteItem::builder().put(
            Put::builder()
                .table_name(&config.table)
                .item(KEY, text(&note_key))
                .item("lease_format", number(FORMAT))
                .item("note_version", number(note.version))
                .item("note_text", text(&note.text))
                .condition_expression(OURS)
                .expression_attribute_values(":format", number(FORMAT))
                .build()
                .expect(COMPLETE),
        ),
        None => TransactWriteItem::builder().delete(
            Delete::builder()
                .table_name(&config.table)
                .key(KEY, text(&note_key))
                .condition_expression(OURS)
                .expression_attribute_values(":format", number(FORMAT))
                .build()
                .expect(COMPLETE),
        ),
    };
    let request = connection
        .client()
        .await?
        .transact_write_items()
        .transact_items(
            TransactWriteItem::builder().update(update.build().expect(COMPLETE)).build(),
        )
        .transact_items(second.build());
    let Err(error) = request.send().await else { return Ok(Outcome::Applied(None)) };
    match (failed_condition(&error, 0), failed_condition(&error, 1)) {
        (Some(reason), _) => Record::parse(&lease_key, reason.item.clone()).map(Outcome::Refused),
        (_, Some(_)) => Err(Error::bad_record(place(&note_key), "its lease_format is not 1")),
        _ => Err(classify(error, Indeterminate)),
    }
}
