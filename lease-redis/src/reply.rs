//! Reads the replies of the scripts.

use std::{
    time::{Duration, SystemTime},
    vec,
};

use lease_core::{Error, Expiry, FencingToken, Holder, Name, Note, Status};
use redis::Value;

/// An outcome, and the fields that follow it.
pub(crate) struct Reply {
    pub(crate) outcome: String,
    key: String,
    fields: vec::IntoIter<Value>,
}

impl Reply {
    /// Fails if a script could not read the record at `key`.
    pub(crate) fn new(key: String, fields: Vec<Value>) -> Result<Self, Error> {
        let mut reply = Self { outcome: String::new(), key, fields: fields.into_iter() };
        reply.outcome = reply.text()?;
        match &*reply.outcome {
            "bad" => Err(Error::bad_record(reply.place(), reply.text()?)),
            "newer" => Err(Error::newer_format(reply.place(), reply.number()?, reply.number()?)),
            _ => Ok(reply),
        }
    }

    pub(crate) fn note(&mut self) -> Result<Note, Error> {
        Ok(Note { version: self.number()?, text: self.text()? })
    }

    pub(crate) fn token(&mut self) -> Result<FencingToken, Error> {
        FencingToken::new(self.number()?).map_err(|_| self.unexpected())
    }

    pub(crate) fn token_if_any(&mut self) -> Result<Option<FencingToken>, Error> {
        (self.fields.len() > 0).then(|| self.token()).transpose()
    }

    pub(crate) fn rest(self) -> Value {
        Value::Array(self.fields.collect())
    }

    pub(crate) fn status(mut self, name: &Name) -> Result<Status, Error> {
        let note = self.note()?;
        let holder = (self.fields.len() > 0).then(|| self.holder()).transpose()?;
        Ok(Status { name: name.clone(), holder, note })
    }

    /// The holder that kept a claim out.
    pub(crate) fn rival(&mut self) -> Result<Holder, Error> {
        let holder = self.note().and_then(|_| self.holder())?;
        holder.check_ttl(self.place(), "the field `grant`").map(|()| holder)
    }

    fn holder(&mut self) -> Result<Holder, Error> {
        Ok(Holder {
            owner: self.text()?,
            token: Some(self.token()?),
            since: SystemTime::UNIX_EPOCH.checked_add(self.micros()?),
            renewed: SystemTime::UNIX_EPOCH.checked_add(self.micros()?),
            ttl: Some(self.micros()?),
            expiry: Expiry::In(self.micros()?),
            revoked: self.number()? == 1,
        })
    }

    pub(crate) fn unexpected(&self) -> Error {
        Error::bad_record(self.place(), "the script's reply about it makes no sense")
    }

    fn place(&self) -> String {
        format!("the key {:?}", self.key)
    }

    pub(crate) fn text(&mut self) -> Result<String, Error> {
        match self.fields.next() {
            Some(Value::BulkString(bytes)) => Ok(String::from_utf8(bytes)
                .unwrap_or_else(|other| String::from_utf8_lossy(other.as_bytes()).into_owned())),
            _ => Err(self.unexpected()),
        }
    }

    pub(crate) fn number(&mut self) -> Result<u64, Error> {
        match self.fields.next() {
            Some(Value::Int(number @ 0..)) => Ok(number.cast_unsigned()),
            _ => Err(self.unexpected()),
        }
    }

    pub(crate) fn micros(&mut self) -> Result<Duration, Error> {
        self.number().map(Duration::from_micros)
    }
}

#[cfg(test)]
mod tests {
    use lease_core::ErrorKind;
    use proptest::{prelude::*, test_runner::RngSeed};

    use super::*;

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..Default::default() })]

        #[test]
        fn any_reply_is_read_without_a_panic(
            texts in any::<[Vec<u8>; 3]>(),
            numbers in prop::array::uniform3(prop_oneof![0..9_i64, any::<i64>(), Just(i64::MAX)]),
            len in 0..11_usize,
        ) {
            let ([a, b, c], [x, y, z]) = (texts.map(Value::BulkString), numbers.map(Value::Int));
            let fields = [a, y.clone(), b, c, x.clone(), x.clone(), z, x.clone(), x, y];
            let reply = Reply::new("key".into(), fields[..len].to_vec());
            if let Err(error) = reply.and_then(|reply| reply.status(&Name::new("x")?)) {
                prop_assert_eq!(error.kind(), ErrorKind::BadRecord);
            }
        }
    }
}
