//! Supervision, which is the same on every store.

use std::{fs, time::Duration};

use anyhow::{Result, ensure};
use nix::{
    sys::signal::{
        Signal::{SIGCONT, SIGHUP, SIGINT, SIGKILL, SIGQUIT, SIGSTOP, SIGTERM, SIGUSR1},
        kill, killpg,
    },
    unistd::Pid,
};

use crate::{
    faults::{IGNORES_TERM, SUCCESSOR, TTL, stop, tree_that_ignores_term},
    support::{Job, LEASE, UNTIL_GO, Workdir, is_alive, stat, until},
};

fn shell(workdir: &Workdir, script: &str) -> Result<Job> {
    workdir.spawn(workdir.command(&workdir.access, &["sh", "-c", script]))
}

fn all_dead(pids: &[Pid]) -> bool {
    !pids.iter().any(|&pid| is_alive(pid))
}

#[tokio::test]
async fn a_signal_is_passed_on_and_the_lease_is_held_through_the_clean_up() -> Result<()> {
    for signal in [SIGHUP, SIGINT, SIGQUIT, SIGTERM, SIGUSR1] {
        let workdir = Workdir::local()?;
        let script = format!("trap 'echo caught' {}; {UNTIL_GO}; exit 9", signal as i32);
        let mut job = workdir.start("run a", &script)?;
        job.says("running").await?;
        kill(job.pid(), signal)?;
        job.says("caught").await?;
        workdir.expect(75, "run --no-wait a", "true").await?;
        workdir.write("go", "")?;
        job.exits(9).await?;
        ensure!(job.stdout() == "running\ncaught\n", "{signal}: {}", job.stdout());
        workdir.is_free("a").await?;
    }
    Ok(())
}

#[tokio::test]
async fn a_command_that_dies_of_a_signal_leaves_nothing_running_at_the_release() -> Result<()> {
    for signal in [SIGHUP, SIGINT, SIGQUIT, SIGTERM] {
        let workdir = Workdir::local()?;
        let script = IGNORES_TERM.replace("trap 'echo TERM >>signals' TERM", "ulimit -c 0");
        let mut job = workdir.start("run --ttl 1h --grace 500ms a", &script)?;
        let (pids, _) = tree_that_ignores_term(&workdir, &job).await?;
        let mut successor = workdir.start("run a", SUCCESSOR)?;
        successor.says("waiting").await?;
        kill(job.pid(), signal)?;
        job.exits(128 + signal as i32).await?;
        job.says("left processes running").await?;
        successor.exits(0).await?;
        ensure!(all_dead(&pids));
    }
    Ok(())
}

#[tokio::test]
async fn the_command_inherits_what_it_would_without_lease() -> Result<()> {
    let workdir = Workdir::local()?;
    // The masks are cut short of the signals that glibc keeps for itself.
    let script = r#"
        trap '' HUP
        exec 7</dev/null
        for wrap in '' 'lease run a --'; do
            echo input | $wrap cat
            $wrap sed -En 's/^(Sig[BI]..:).{10}/\1/p' /proc/self/status
            $wrap ls /proc/self/fd
            $wrap printf '%s|\n' '' 'a b' --store "$(printf '\377')" | od -c
            echo ---
        done"#;
    let mut job = shell(&workdir, script)?;
    job.exits(0).await?;
    let output = job.stdout();
    let [bare, wrapped, _] = output.split("---\n").collect::<Vec<_>>()[..] else {
        panic!("{output}")
    };
    ensure!(bare.starts_with("input\n") && bare.contains("\n7\n") && bare.contains("377"));
    ensure!(bare.contains("SigBlk:0000000\nSigIgn:0000001\n"), "{bare}");
    ensure!(bare == wrapped, "{output}");
    Ok(())
}

#[tokio::test]
async fn the_status_survives_an_ignored_sigchld_and_a_real_time_signal() -> Result<()> {
    let workdir = Workdir::local()?;
    shell(&workdir, "env --ignore-signal=CHLD lease run a -- sh -c 'exit 5'")?.exits(5).await?;
    workdir.expect(128 + 40, "run a", "kill -40 $$").await.map(drop)
}

#[tokio::test]
async fn nohup_protects_the_wait_too() -> Result<()> {
    let workdir = Workdir::local()?;
    let holder = workdir.start("run a", UNTIL_GO)?;
    holder.says("running").await?;
    let mut waiter = shell(&workdir, "exec nohup lease run a -- true")?;
    waiter.says("waiting").await?;
    kill(waiter.pid(), SIGHUP)?;
    workdir.write("go", "")?;
    waiter.exits(0).await
}

#[tokio::test]
async fn a_healthy_command_outlasts_its_ttl_a_short_stop_and_a_stopped_keeper() -> Result<()> {
    let workdir = Workdir::local()?;
    let mut job =
        workdir.start(&format!("run {TTL} a"), &format!("echo $PPID >pids; {UNTIL_GO}"))?;
    job.says("running").await?;
    let keeper = workdir.pids("pids")[0];
    stop(job.pid()).await?;
    kill(job.pid(), SIGCONT)?;
    // A service manager signals every process.
    kill(keeper, SIGTERM)?;
    kill(keeper, SIGSTOP)?;
    tokio::time::sleep(Duration::from_secs(10)).await;
    workdir.write("go", "")?;
    job.exits(0).await
}

#[tokio::test]
async fn a_command_that_finishes_while_the_wrapper_is_stopped_keeps_its_status() -> Result<()> {
    let workdir = Workdir::local()?;
    let script = format!("echo $PPID >pids; {UNTIL_GO}; exit 4");
    let mut job = workdir.start(&format!("run {TTL} a"), &script)?;
    job.says("running").await?;
    stop(job.pid()).await?;
    workdir.write("go", "")?;
    job.exits(4).await
}

#[tokio::test]
async fn a_command_that_exits_0_on_losing_the_lease_is_76_and_not_done() -> Result<()> {
    let workdir = Workdir::local()?;
    let script = format!("trap 'exit 0' TERM; lease revoke a --token $LEASE_TOKEN; {UNTIL_GO}");
    workdir
        .expect(76, &format!("run {TTL} --once k a"), &script)
        .await?
        .says("was revoked;")
        .await?;
    workdir.expect(0, "run --once k a", "echo ran").await?.says("ran").await
}

#[tokio::test]
async fn a_deleted_record_means_kill_at_once() -> Result<()> {
    let workdir = Workdir::local()?;
    let mut job = workdir.start(&format!("run {TTL} a"), IGNORES_TERM)?;
    let (pids, _) = tree_that_ignores_term(&workdir, &job).await?;
    fs::rename(workdir.path("store"), workdir.path("trash"))?;
    job.exits(76).await?;
    job.says("no longer has it").await?;
    ensure!(all_dead(&pids) && workdir.read("signals").is_empty());
    Ok(())
}

#[tokio::test]
async fn a_chain_of_short_lived_orphans_is_ended() -> Result<()> {
    let workdir = Workdir::local()?;
    // Each generation holds the pipe open, starts the next and exits.
    let hop = "trap '' TERM; [ $1 = 20 ] && touch go; [ $1 = 3000 ] && exec touch outran
        sleep 0.02; setsid sh hop $(($1 + 1)) &";
    workdir.write("hop", hop)?;
    let script =
        format!("lease run --ttl 1m --grace 100ms a -- sh -c 'sh hop 0; {UNTIL_GO}' | cat");
    let mut job = shell(&workdir, &script)?;
    job.exits(0).await?;
    job.says("left processes running").await?;
    ensure!(!workdir.path("outran").exists());
    Ok(())
}

#[tokio::test]
async fn a_dead_keepers_clean_up_spares_what_is_not_the_commands() -> Result<()> {
    let workdir = Workdir::local()?;
    workdir.write("stubborn", IGNORES_TERM)?;
    let mut job = shell(&workdir, "sleep 200 & echo $! >other; exec lease run a -- sh stubborn")?;
    let (pids, keeper) = tree_that_ignores_term(&workdir, &job).await?;
    kill(keeper, SIGKILL)?;
    job.exits(76).await?;
    let other = workdir.pids("other")[0];
    ensure!(all_dead(&pids) && is_alive(other));
    Ok(kill(other, SIGKILL)?)
}

#[tokio::test]
async fn a_long_wait_is_one_process_and_its_command_still_runs() -> Result<()> {
    let workdir = Workdir::local()?;
    let holder = workdir.start("run a", &format!("echo up; {UNTIL_GO}"))?;
    holder.says("up").await?;
    let mut waiter = workdir.start("run a", "echo ran with $LEASE_NAME")?;
    waiter.says("waiting").await?;
    let is_child = |pid| stat(pid, 1) == Some(waiter.pid().to_string());
    let has_child = || {
        let names = fs::read_dir("/proc").into_iter().flatten().flatten().map(|it| it.file_name());
        names.filter_map(|name| name.to_str()?.parse().ok()).map(Pid::from_raw).any(is_child)
    };
    until("the end of its first keeper", || !has_child()).await?;
    workdir.write("go", "")?;
    waiter.exits(0).await?;
    ensure!(waiter.stdout() == "ran with a\n" && !waiter.stderr().contains("cannot"));
    Ok(())
}

#[tokio::test]
async fn the_command_itself_dies_with_both_supervisors() -> Result<()> {
    let workdir = Workdir::local()?;
    let job = workdir
        .start("run --ttl 1h a", "echo $$ >pids; echo $PPID >>pids; echo up; exec sleep 200")?;
    job.says("up").await?;
    let [command, keeper] = workdir.pids("pids")[..] else { panic!("no pids") };
    let names = ["comm", "cmdline"].map(|file| workdir.read(&format!("/proc/{keeper}/{file}")));
    ensure!(names == ["keeper\n", "keeper\0__keep\0"], "a kill by name could hit it: {names:?}");
    stop(job.pid()).await?;
    kill(keeper, SIGKILL)?;
    until("the command's death", || !is_alive(command)).await?;
    Ok(killpg(job.pid(), SIGKILL)?)
}

/// As under cron, where no shell of the same session is above the script.
#[tokio::test]
async fn ending_the_command_of_a_stopped_wrapper_does_not_hang_up_its_script() -> Result<()> {
    let workdir = Workdir::local()?;
    workdir.write("job", "echo $PPID >pids; echo up; exec sleep 200")?;
    let script = format!("lease run {TTL} a -- sh job; echo status $?");
    let mut job =
        workdir.spawn(workdir.command(&workdir.access, &["setsid", "-w", "sh", "-c", &script]))?;
    job.says("up").await?;
    stop(Pid::from_raw(stat(workdir.pids("pids")[0], 1).unwrap_or_default().parse()?)).await?;
    job.exits(0).await?;
    job.says("status 76").await
}

#[tokio::test]
async fn an_upgrade_during_the_wait_does_no_harm() -> Result<()> {
    let workdir = Workdir::local()?;
    let holder = workdir.start("run a", UNTIL_GO)?;
    holder.says("running").await?;
    let mut waiter = shell(&workdir, &format!("cp '{LEASE}' old && exec ./old run a -- true"))?;
    waiter.says("waiting").await?;
    fs::remove_file(workdir.path("old"))?;
    workdir.write("go", "")?;
    waiter.exits(0).await
}

#[tokio::test]
async fn a_foreign_note_is_escaped_and_not_overwritten() -> Result<()> {
    let workdir = Workdir::local()?;
    let note = "\u{1b}[2J\n\u{9b}";
    let guard = leasehold::connect(&workdir.access.url).await?.lease("a")?.wait().await?;
    guard.set_note(note).await?;
    guard.release().await?;
    workdir.expect(2, "run --once k a", "echo >ran").await?.says("would overwrite").await?;
    ensure!(workdir.read("ran").is_empty() && workdir.json("status a").await?["note"] == note);
    for args in ["status a", "list", "watch a"] {
        workdir.start(args, "")?.says(r"\u{1b}[2J\n\u{9b}").await?;
    }
    Ok(())
}
