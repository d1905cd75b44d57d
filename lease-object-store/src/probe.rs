//! Proves that a service enforces conditional writes. Some accept the conditions and ignore them.

use lease_core::{Error, ErrorKind};
use object_store::{ObjectStoreExt, PutMode, UpdateVersion};

use crate::{BucketStore, error::Action, resend::resend};

const BODY: &[u8] = b"Leasehold tries conditional writes on this object. It is safe to delete.\n";

impl BucketStore {
    /// Runs the probe unless it has passed. Every write of a lease waits for this.
    pub(crate) async fn probe_once(&self) -> Result<(), Error> {
        let mut is_proven = self.is_proven.lock().await;
        if !*is_proven {
            self.probe().await?;
            *is_proven = true;
        }
        Ok(())
    }

    /// Runs the probe without holding up renewals. If the service fails it, writes stop.
    pub(crate) async fn probe_again(&self) -> Result<(), Error> {
        let result = async {
            self.probe().await?;
            self.probe_update().await
        }
        .await;
        if result.as_ref().err().is_none_or(|error| error.kind() == ErrorKind::Setup) {
            *self.is_proven.lock().await = result.is_ok();
        }
        result
    }

    /// Once the object exists this changes nothing, so any number of clients can run it at once.
    async fn probe(&self) -> Result<(), Error> {
        let ignored = |condition: &str| {
            let why = format!(
                "the service ignores conditional writes, so it could grant a lease twice: it \
                 accepted a write that was only for {condition}; use another service or version, \
                 and no proxy that drops If-Match or If-None-Match"
            );
            Err(Error::new(ErrorKind::Setup, why))
        };
        if self.accepts(PutMode::Create).await? && self.accepts(PutMode::Create).await? {
            return ignored("a missing object");
        }
        // Each is well formed for the services that use it, and is no object's version.
        let (e_tag, version) = (Some(format!("\"{:032}\"", 0)), Some("1".into()));
        if self.accepts(PutMode::Update(UpdateVersion { e_tag, version })).await? {
            return ignored("another version");
        }
        Ok(())
    }

    /// A service that refuses every condition is safe, but no lease on it could be renewed.
    async fn probe_update(&self) -> Result<(), Error> {
        let key = self.keys.probe();
        let version = async || {
            let object = resend(Action::Read, || self.objects.get(&key)).await;
            let meta = object.map_err(|error| self.classify(&error, Action::Read))?.meta;
            Ok::<_, Error>(UpdateVersion { e_tag: meta.e_tag, version: meta.version })
        };
        let before = version().await?;
        // If the version has changed, another client's probe has just passed.
        if self.accepts(PutMode::Update(before.clone())).await? || version().await? != before {
            return Ok(());
        }
        let why = "the service refuses a write that is for an object's current version, so no lease \
                   could be renewed; use no proxy that changes the ETag";
        Err(Error::new(ErrorKind::Setup, why))
    }

    async fn accepts(&self, mode: PutMode) -> Result<bool, Error> {
        use object_store::Error::{AlreadyExists, Precondition};

        let (key, is_create) = (self.keys.probe(), mode == PutMode::Create);
        let mut result = self.put(&key, BODY.into(), mode.clone(), Action::Probe).await;
        // The probe's own writes can use up the object's rate, so starting it again might never end.
        if result.as_ref().is_err_and(crate::store::is_throttled) {
            result = self.put(&key, BODY.into(), mode, Action::Probe).await;
        }
        match result {
            Ok(_) => Ok(true),
            Err(Precondition { .. }) => Ok(false),
            Err(AlreadyExists { .. }) if is_create => Ok(false),
            Err(error) => Err(self.classify(&error, Action::Probe)),
        }
    }
}
