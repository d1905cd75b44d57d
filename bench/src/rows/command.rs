//! The `lease` command from its start to its exit, beside the tools that it replaces.

use std::{env, ffi::OsStr, process::Stdio};

use anyhow::{Context, Result, ensure};
use tokio::process::Command;

use super::Job;
use crate::{
    lock::fresh_name,
    report::{Row, Unit},
    turns::{Operation, Turns, operation},
};

/// The most that `lease run` may take, as a share of `etcdctl lock`.
const MOST: f64 = 0.7;

pub(super) async fn run(job: &Job) -> Result<Vec<Row>> {
    let program = env::current_exe()?.with_file_name("lease");
    ensure!(program.exists(), "first run `cargo build --release -p lease-cli --all-features`");
    let (url, name, shared, slots) = (job.backend.url(), fresh_name(), fresh_name(), fresh_name());
    let lease = |args: &[&str]| command(job, &program, &[&["--store", &url], args].concat());
    let file = job.backend.server().dir().join(&name);
    let flock = command(job, "flock", &[&file.to_string_lossy(), "true"]);

    let mut rows = Vec::new();
    for (what, args) in [
        ("run", &["run", &name, "--", "true"] as &[&str]),
        ("run --shared", &["run", "--shared", &shared, "--", "true"]),
        ("run --slots 3", &["run", "--slots", "3", &slots, "--", "true"]),
        ("status", &["status", &name]),
        ("list", &["list", &name]),
        ("note", &["note", &name, "some text"]),
    ] {
        let [ours, flock] = Turns::SHORT.time([&lease(args), &flock]).await?;
        rows.push(job.row(what, Unit::Seconds, ours).against("flock", flock));
    }
    if job.plan.name == "etcd" {
        let etcdctl =
            command(job, "etcdctl", &["--endpoints", &job.address(), "lock", &name, "true"]);
        let [ours, peer] =
            Turns::SHORT.time([&lease(&["run", &fresh_name(), "--", "true"]), &etcdctl]).await?;
        let row = job.row("run beside etcdctl", Unit::Seconds, ours);
        rows.push(row.against("etcdctl lock", peer).at_most(MOST));
    }
    Ok(rows)
}

fn command(job: &Job, program: impl AsRef<OsStr>, args: &[&str]) -> Operation<'static> {
    let (program, env) = (program.as_ref().to_owned(), job.backend.env());
    let args: Vec<_> = args.iter().map(ToString::to_string).collect();
    operation(move || {
        let mut command = Command::new(&program);
        command.args(&args).envs(env.clone()).stdin(Stdio::null()).kill_on_drop(true);
        async move {
            let output = command.output().await;
            let output = output
                .with_context(|| format!("cannot run {:?}", command.as_std().get_program()))?;
            ensure!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
            Ok(())
        }
    })
}
