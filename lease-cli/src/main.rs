//! The `lease` command. It runs a program while it holds a lease, gives it the fencing token, and
//! ends it before anyone else can be granted the lease.
//!
//! ```sh
//! export LEASE_STORE=file:$HOME/.leases
//! lease run demo -- sh -c 'echo "running with token $LEASE_TOKEN"'
//! lease status demo
//! ```
//!
//! `lease --help` lists the other commands, and `docs/cli.md` is the manual.

mod admin;
mod args;
mod contend;
mod doctor;
mod exit;
mod hold;
mod note;
mod run;
mod show;
mod text;

use std::process::ExitCode;

use clap::CommandFactory;
use leasehold::{Client, store::StoreUrl};

use crate::{
    args::{Args, Command},
    exit::{Failure, Outcome},
};

fn main() -> ExitCode {
    let outcome = run::run_as_keeper().unwrap_or_else(|| execute(Args::read()));
    ExitCode::from(outcome.unwrap_or_else(Failure::report))
}

fn execute(Args { store, command }: Args) -> Outcome {
    let client = connect(store);
    match command {
        Command::Run(args) => run::run(client, args),
        Command::Hold(args) => block_on(async { hold::hold(client, &args).await }),
        Command::Check { name, token } => {
            block_on(async { show::check(&client.await?, &name, token).await })
        }
        Command::Note { name, text: None, .. } => {
            block_on(async { note::show(&client.await?, &name).await })
        }
        Command::Note { name, text: Some(text), wait } => {
            block_on(async { note::replace(&client.await?, name, &text, wait).await })
        }
        Command::Status { name, json } => {
            block_on(async { show::status(&client.await?, &name, json).await })
        }
        Command::List { prefix, json } => {
            block_on(async { show::list(&client.await?, &prefix.unwrap_or_default(), json).await })
        }
        Command::Watch { name, json } => {
            block_on(async { show::watch(&client.await?, &name, json).await })
        }
        Command::Revoke { name, token } => {
            block_on(async { admin::revoke(&client.await?, &name, token).await })
        }
        Command::Advance { name, past } => {
            block_on(async { admin::advance(&client.await?, &name, past).await })
        }
        Command::Doctor { name, ttl } => {
            block_on(async { doctor::doctor(&client.await?, &name, ttl).await })
        }
        Command::Init { print } => block_on(async { admin::init(&client.await?, print).await }),
        Command::Completions { shell } => {
            let mut script = Vec::new();
            clap_complete::generate(shell, &mut Args::command(), "lease", &mut script);
            text::print(String::from_utf8_lossy(&script).trim_end()).map(|()| 0)
        }
    }
}

async fn connect(url: Option<String>) -> Result<Client, Failure> {
    let Some(url) = url.filter(|url| !url.is_empty()) else {
        let why = "no store: give --store URL or set LEASE_STORE; file:DIR serves one machine";
        return Err(Failure::new(exit::USAGE, why));
    };
    // Another crate of the same build can turn that backend's feature on.
    let shared: Vec<_> = leasehold::schemes().filter(|&scheme| scheme != "memory").collect();
    let why = match url.parse::<StoreUrl>()?.scheme() {
        scheme if shared.contains(&scheme) => return Ok(leasehold::connect(&url).await?),
        "memory" => "memory: lives inside one process, so it would exclude nobody; use file:DIR",
        _ => &format!("bad store URL: the scheme must be one of {}", shared.join(", ")),
    };
    Err(Failure::new(exit::USAGE, why))
}

fn block_on(work: impl Future<Output = Outcome>) -> Outcome {
    // Renewal has threads of its own, so a terminal that blocks this one does not hold it up.
    let runtime =
        tokio::runtime::Builder::new_multi_thread().worker_threads(2).enable_all().build();
    let runtime = runtime.map_err(Failure::system("start its threads"))?;
    let outcome = runtime.block_on(work);
    // Dropping the tasks ends a credential plugin. A name lookup that hangs must not hold up the exit.
    runtime.shutdown_timeout(std::time::Duration::from_secs(1));
    outcome
}
