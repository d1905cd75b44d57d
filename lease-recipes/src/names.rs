//! The names and the labels that recipes derive.

use lease_core::{Error, FencingToken, Holder, Name, recipe::SEPARATOR};
use sha2::{Digest, Sha256};

/// The longest name and shard id that stay whole in a derived name, which has 200 bytes.
const WHOLE_NAME: usize = 120;
const WHOLE_ID: usize = 64;
const PASSING: &str = " (entering)";

/// 128 bits of a hash, in hex.
pub(crate) fn digest(text: &str) -> String {
    const_hex::encode(&Sha256::digest(text)[..16])
}

/// `text`, or if that is over `most` bytes its start and its hash. The result is then a byte longer
/// than `most`, so it is never that of a shorter text.
fn fit(text: &str, most: usize) -> String {
    if text.len() <= most {
        return text.into();
    }
    let start = &text[..text.floor_char_boundary(most - 32)];
    format!("{start}{}{}", "~".repeat(most - 31 - start.len()), digest(text))
}

/// Checks a name that the user gave to a recipe.
pub(crate) fn checked(name: &str) -> Result<Name, Error> {
    let name = Name::new(name)?;
    let why =
        format!("{name:?} has '{SEPARATOR}' in it, which only the names that recipes derive may");
    if name.contains(SEPARATOR) { Err(Error::invalid(why)) } else { Ok(name) }
}

/// What all the names that are derived from `name` start with.
pub(crate) fn stem(name: &str) -> String {
    format!("{}{SEPARATOR}", fit(name, WHOLE_NAME))
}

/// Slots sort after shards, so a watch of a group shows its members last.
pub(crate) fn slot(stem: &str, number: u32) -> String {
    format!("{stem}slot-{number}")
}

pub(crate) fn is_slot(stem: &str, name: &str) -> bool {
    name.strip_prefix(stem).is_some_and(|rest| rest.starts_with("slot-"))
}

pub(crate) fn shard(stem: &str, id: &str) -> String {
    format!("{stem}shard-{}", fit(id, WHOLE_ID))
}

fn with_suffix(owner: &str, suffix: &str) -> String {
    [&owner[..owner.floor_char_boundary(Name::MAX_LEN - suffix.len())], suffix].concat()
}

/// The label of a contender that holds a name only while it takes a slot.
pub(crate) fn entering(owner: &str) -> String {
    with_suffix(owner, PASSING)
}

pub(crate) fn is_entering(holder: &Holder) -> bool {
    holder.owner.ends_with(PASSING)
}

/// The label of a slot's holder, which has the token that it was given.
pub(crate) fn label(owner: &str, token: FencingToken) -> String {
    with_suffix(owner, &format!(" (token {token})"))
}

/// The owner and the token in a [`label`].
pub(crate) fn read_label(holder: &Holder) -> Option<(&str, FencingToken)> {
    let (owner, token) = holder.owner.strip_suffix(')')?.rsplit_once(" (token ")?;
    Some((owner, token.parse().ok()?))
}

#[cfg(test)]
mod tests {
    use std::collections::HashSet;

    use super::*;

    #[test]
    fn derived_names_fit_and_differ() {
        let texts = |most: usize| {
            let long =
                ["a".repeat(most), "a".repeat(most + 1), "é".repeat(100), "é".repeat(99) + "e"];
            long.into_iter().chain([fit(&"a".repeat(200), most), "a".repeat(200), "0".into()])
        };
        let mut seen = HashSet::new();
        for stem in texts(WHOLE_NAME).map(|name| stem(&name)) {
            for name in texts(WHOLE_ID).map(|id| shard(&stem, &id)).chain([slot(&stem, u32::MAX)]) {
                assert!(seen.insert(Name::new(&name).unwrap()), "{name}");
            }
        }
        assert!(Name::new(&label(&"é".repeat(100), FencingToken::MAX)).is_ok());
    }
}
