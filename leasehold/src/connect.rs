use std::sync::Arc;

use lease_core::{Client, Error, Store, store::StoreUrl};

use crate::registry;

/// Every built-in scheme, and the feature that serves it.
const SCHEMES: &[(&str, &str)] = &[
    ("memory", "memory"),
    ("file", "file"),
    ("redis", "redis"),
    ("rediss", "redis"),
    ("redis+sentinel", "redis"),
    ("rediss+sentinel", "redis"),
    ("redis+cluster", "redis"),
    ("rediss+cluster", "redis"),
    ("valkey", "redis"),
    ("valkeys", "redis"),
    ("etcd", "etcd"),
    ("etcds", "etcd"),
    ("k8s", "k8s"),
    ("dynamodb", "dynamodb"),
    ("postgres", "postgres"),
    ("postgresql", "postgres"),
    ("zk", "zookeeper"),
    ("zks", "zookeeper"),
    ("s3", "object-store"),
    ("gs", "object-store"),
    ("az", "object-store"),
];

/// Every URL scheme that [`connect`] knows: the built-in ones, whether or not their feature is on,
/// and then those that were [`register`](crate::register)ed.
pub fn schemes() -> impl Iterator<Item = &'static str> {
    built_in().chain(registry::schemes())
}

pub(crate) fn built_in() -> impl Iterator<Item = &'static str> {
    SCHEMES.iter().map(|&(scheme, _)| scheme)
}

/// A client of the store at `url`. Each backend's page in `docs/` gives its URL and options.
///
/// This checks the URL and loads credentials, but does not contact the store, so a program can
/// start during an outage. [`Handle::preflight`](crate::Handle::preflight) does. Cancel safe.
pub async fn connect(url: &str) -> Result<Client, Error> {
    open(url).await.map(Client::from)
}

/// The store at `url`, for code that wraps it before making a [`Client`]. Cancel safe.
pub async fn open(url: &str) -> Result<Arc<dyn Store>, Error> {
    if let Some(opening) = registry::open(url) {
        return opening.await;
    }
    let parsed: StoreUrl = url.parse()?;
    let Some(&(scheme, feature)) = SCHEMES.iter().find(|(scheme, _)| *scheme == parsed.scheme())
    else {
        let known: Vec<_> = schemes().collect();
        return Err(StoreUrl::error(format!("the scheme must be one of {}", known.join(", "))));
    };
    match feature {
        #[cfg(feature = "memory")]
        "memory" => Ok(Arc::new(lease_memory::MemoryStore::from_url(url)?)),
        #[cfg(feature = "redis")]
        "redis" => Ok(Arc::new(lease_redis::RedisStore::from_url(url)?)),
        #[cfg(feature = "etcd")]
        "etcd" => Ok(Arc::new(lease_etcd::EtcdStore::from_url(url)?)),
        #[cfg(feature = "k8s-any-version")]
        "k8s" => Ok(Arc::new(lease_k8s::K8sStore::from_url(url).await?)),
        #[cfg(feature = "dynamodb")]
        "dynamodb" => Ok(Arc::new(lease_dynamodb::DynamoDbStore::from_url(url).await?)),
        #[cfg(feature = "postgres")]
        "postgres" => Ok(Arc::new(lease_postgres::PostgresStore::from_url(url)?)),
        #[cfg(feature = "zookeeper")]
        "zookeeper" => Ok(Arc::new(lease_zookeeper::ZooKeeperStore::from_url(url)?)),
        #[cfg(feature = "object-store")]
        "object-store" => Ok(Arc::new(lease_object_store::BucketStore::from_url(url)?)),
        #[cfg(feature = "file")]
        "file" => Ok(Arc::new(lease_file::FileStore::from_url(url)?)),
        _ => Err(Error::invalid(format!(
            "this program was built without {scheme}: support; turn on the cargo feature \"{feature}\""
        ))),
    }
}

#[cfg(all(test, not(feature = "redis")))]
mod tests {
    #[tokio::test]
    async fn a_scheme_whose_feature_is_off_names_the_feature() {
        for url in ["redis://host", "rediss+sentinel://:hunter2@host/primary"] {
            let error = super::connect(url).await.unwrap_err();
            assert_eq!(error.kind(), lease_core::ErrorKind::Invalid);
            assert!(error.to_string().ends_with(r#"turn on the cargo feature "redis""#), "{error}");
            assert!(!format!("{error:#?}").contains("hunter2"));
        }
    }
}
