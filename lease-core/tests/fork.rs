//! This test has a process to itself, because a fork keeps any lock that another test holds.
#![cfg(unix)]

use std::process;

use fork::{Fork, fork, waitpid};
use lease_core::Client;
use lease_memory::MemoryStore;

#[test]
fn the_default_owner_names_the_process_that_made_the_handle() {
    let client = Client::new(MemoryStore::new());
    let is_own = || client.lease("job").unwrap().owner().ends_with(&format!(":{}", process::id()));
    assert!(is_own());
    match fork().unwrap() {
        Fork::Child => process::exit(i32::from(!is_own())),
        Fork::Parent(child) => assert_eq!(waitpid(child).unwrap(), 0),
    }
    assert!(is_own());
}
