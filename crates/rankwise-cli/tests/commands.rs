//! The command line, as a user runs it.
#![cfg(target_os = "linux")]

use std::io::{BufRead, BufReader};
use std::process::{Command, Stdio};
use std::time::Duration;

use rstest::rstest;

const RANKWISE: &str = env!("CARGO_BIN_EXE_rankwise");
const TRACES: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../rankwise-check/tests/traces");

/// The command, on shared memory unless the test run has chosen a backend.
fn rankwise(args: &[&str]) -> Command {
    let mut command = Command::new(RANKWISE);
    command
        .args(args)
        .env("RANKWISE_BACKEND", std::env::var("RANKWISE_BACKEND").unwrap_or("shm".into()))
        .env("RANKWISE_TIMEOUT", "60");
    command
}

/// The exit status, the output and the errors.
fn outcome(command: &mut Command) -> (i32, String, String) {
    let output = command.output().unwrap();
    (
        output.status.code().unwrap(),
        String::from_utf8_lossy(&output.stdout).into(),
        String::from_utf8_lossy(&output.stderr).into(),
    )
}

fn succeeds(command: &mut Command) -> String {
    let (status, out, err) = outcome(command);
    assert_eq!(status, 0, "{out}{err}");
    out
}

fn shell(ranks: &str, script: &str) -> Command {
    rankwise(&["run", "-n", ranks, "--", "sh", "-c", script])
}

#[test]
fn run_sets_torchruns_variables_and_prefixes_on_request() {
    let script = "echo $RANK $WORLD_SIZE $LOCAL_RANK $LOCAL_WORLD_SIZE $MASTER_ADDR:$MASTER_PORT";
    let args = [
        "run",
        "-n",
        "2",
        "--nnodes",
        "3",
        "--node-rank",
        "1",
        "--master-addr",
        "localhost",
        "--prefix",
        "--",
        "sh",
        "-c",
        script,
    ];
    let mut lines: Vec<_> = succeeds(&mut rankwise(&args)).lines().map(String::from).collect();
    lines.sort();
    assert_eq!(lines, ["[2] 2 6 0 2 localhost:29500", "[3] 3 6 1 2 localhost:29500"]);
}

#[test]
fn run_passes_output_on_unchanged_in_whole_lines() {
    let out = succeeds(&mut shell(
        "4",
        "for i in $(seq 200); do printf $RANK; printf $RANK; printf '%s\\n' $RANK; done; printf $RANK$RANK$RANK",
    ));
    assert!(
        out.lines().count() == 804 && out.lines().all(|line| ["000", "111", "222", "333"].contains(&line)),
        "{out}"
    );
    assert_eq!(shell("1", "printf 'a\\377\\r\\nb'").output().unwrap().stdout, b"a\xff\r\nb");
}

#[test]
fn run_names_the_first_failure_lets_the_others_report_and_ends_the_rest() {
    let (status, out, err) = outcome(&mut shell(
        "3",
        "case $RANK in 1) exit 7;; 0) sleep 1; echo report; exit 1;; *) trap '' TERM; sleep 100;; esac",
    ));
    assert_eq!((status, out.as_str()), (7, "report\n"));
    assert_eq!(
        err,
        "rankwise: rank 1 failed first, with exit status: 7; then rank 0 failed; rank 2 had to be ended\n"
    );
    assert!(
        outcome(&mut rankwise(&["run", "-n", "2", "no-such-program"]))
            .2
            .contains("cannot run \"no-such-program\"")
    );
}

#[rstest]
fn run_leaves_no_process_behind(#[values("INT", "KILL")] signal: &str) {
    let mut launcher = shell("2", "sleep 100 & echo $!; wait").stdout(Stdio::piped()).spawn().unwrap();
    let grandchildren: Vec<_> =
        BufReader::new(launcher.stdout.take().unwrap()).lines().take(2).map(Result::unwrap).collect();
    succeeds(Command::new("sh").args(["-c", &format!("kill -s {signal} {}", launcher.id())]));
    assert!(!launcher.wait().unwrap().success());
    let lives = |pid: &String| {
        std::fs::read_to_string(format!("/proc/{pid}/stat")).is_ok_and(|stat| !stat.contains(") Z "))
    };
    assert!(
        (0..500)
            .map(|_| std::thread::sleep(Duration::from_millis(20)))
            .any(|()| !grandchildren.iter().any(lives))
    );
}

#[test]
fn check_has_an_exit_status_and_json_for_each_kind_of_outcome() {
    let check = |name: &str| outcome(&mut rankwise(&["check", "--json", &format!("{TRACES}/{name}.jsonl")]));
    let (status, out, _) = check("a-group-ends-with-its-last-transfer.deadlock");
    let json: serde_json::Value = serde_json::from_str(&out).unwrap();
    assert_eq!(
        (status, &json["verdict"], &json["stuck"]),
        (1, &"deadlock".into(), &serde_json::json!([{"rank": 0, "index": 0}, {"rank": 1, "index": 1}]))
    );
    assert_eq!((check("every-operation.ok").0, check("missing").0), (0, 2));
    let (_, plain, _) =
        outcome(&mut rankwise(&["check", &format!("{TRACES}/escapes-in-labels-and-sites.deadlock.jsonl")]));
    assert!(plain.starts_with("deadlock: ") && !plain.contains('\x1b'), "{plain}");
}

#[test]
fn a_real_jobs_trace_is_sound_and_survives_a_kill() {
    let folder = tempfile::tempdir().unwrap();
    let check = || outcome(&mut rankwise(&["check", folder.path().to_str().unwrap()])).1;
    succeeds(
        rankwise(&["conform", "--ranks", "3", "split", "grouped", "sparse"])
            .env("RANKWISE_TRACE", folder.path()),
    );
    assert!(check().starts_with("ok"), "{}", check());
    let killed = [
        "run",
        "-n",
        "2",
        "--keep-going",
        "--",
        RANKWISE,
        "soak",
        "survive",
        "--victims",
        "1",
        "--after",
        "4000000",
        "--signals",
        "9",
    ];
    assert!(outcome(rankwise(&killed).env("RANKWISE_TRACE", folder.path())).1.contains("with [0]"));
    std::fs::remove_file(folder.path().join("rank-2.jsonl")).unwrap();
    assert!(check().starts_with("incomplete: the record of rank 1 stops early"), "{}", check());
}

#[test]
fn conform_passes_as_one_job() {
    assert!(succeeds(&mut rankwise(&["conform", "--ranks", "3"])).ends_with("0 failed, 0 skipped\n"));
}

#[rstest]
#[case(&["-d", "bfloat16", "-o", "avg", "--memory", "vec"])]
#[case(&["-d", "int8", "-o", "prod", "-r", "2", "--non-blocking", "--method", "single"])]
fn bench_checks_every_call_in_both_forms(#[case] options: &[&str]) {
    let works = [
        "all_reduce",
        "reduce",
        "reduce_scatter",
        "broadcast",
        "all_gather",
        "gather",
        "scatter",
        "alltoall",
        "sendrecv",
        "barrier",
    ];
    let out = succeeds(
        rankwise(&["bench", "--ranks", "3", "-b", "100", "-e", "1M", "-f", "99", "-n", "2", "--json"])
            .args(options)
            .args(works),
    );
    let rows: Vec<serde_json::Value> = out.lines().map(|line| serde_json::from_str(line).unwrap()).collect();
    assert!(
        rows.len() == 28
            && rows[0]["backend"] == std::env::var("RANKWISE_BACKEND").unwrap_or("shm".into())
            && rows.iter().all(|row| row["out_of_place"]["wrong"] == 0
                && row["out_of_place"]["time_us"].as_f64() > Some(0.0)),
        "{out}"
    );
}

#[test]
fn doctor_says_why_a_backend_cannot_be_used() {
    let out = succeeds(
        rankwise(&["doctor"]).env("RANKWISE_BACKEND", "shm").env("RANKWISE_NCCL_LIBRARY", "/nonexistent"),
    );
    assert!(
        out.contains("launcher  none: rank 0 of 1")
            && out.contains("shm       usable")
            && out.contains("init      takes shm")
            && out.contains("nccl      unusable"),
        "{out}"
    );
}

#[cfg(feature = "nccl")]
#[test]
fn a_gpu_build_never_drops_to_cpus_unasked() {
    let nowhere = [("RANKWISE_NCCL_LIBRARY", "/nonexistent"), ("RANKWISE_RCCL_LIBRARY", "/nonexistent")];
    let (status, _, err) = outcome(rankwise(&["conform"]).env_remove("RANKWISE_BACKEND").envs(nowhere));
    assert!(status != 0 && err.contains("/nonexistent") && err.contains("RANKWISE_BACKEND=shm"), "{err}");
}

#[rstest]
#[case(&["faults", "--runs", "12", "--jobs", "2"])]
#[case(&["programs", "--ranks", "3", "--programs", "25"])]
#[case(&["endurance", "--ranks", "2", "--calls", "20000", "--comms", "100"])]
fn a_short_soak_passes(#[case] args: &[&str]) {
    succeeds(rankwise(&["soak"]).args(args));
}

#[test]
fn run_ends_a_frozen_rank_that_has_outlived_the_others() {
    let script = "[ $RANK = 0 ] || kill -STOP $$";
    let (status, _, err) =
        outcome(&mut rankwise(&["run", "-n", "2", "--keep-going", "--", "sh", "-c", script]));
    assert!(status == 137 && err.contains("rank 1 failed first"), "{err}");
}

#[test]
fn run_names_the_rank_that_the_others_blame_even_if_it_exits_last() {
    // Rank 1 is killed where rank 0 does not expect it, and its shell takes a second to exit.
    let script = format!(
        "if [ $RANK = 1 ]; then timeout -s KILL 4 {0} soak survive --victims 0; sleep 1; exit 7; fi; {0} soak survive --victims 0",
        env!("CARGO_BIN_EXE_rankwise")
    );
    let (status, _, err) = outcome(&mut shell("2", &script));
    assert!(status == 7 && err.contains("rank 1 failed first"), "{err}");
}

#[test]
fn check_reads_a_file_once_and_warns_of_a_missing_one() {
    let folder = tempfile::tempdir().unwrap();
    let (all, one) = (folder.path().to_str().unwrap(), folder.path().join("rank-0.jsonl"));
    succeeds(rankwise(&["conform", "--ranks", "2", "all_reduce"]).env("RANKWISE_TRACE", all));
    assert!(succeeds(rankwise(&["check", all]).arg(&one)).starts_with("ok"));
    assert!(
        outcome(rankwise(&["check"]).arg(&one)).2.contains("no line of rank 1, which counts as finished")
    );
}

#[rstest]
fn doctor_fails_on_a_setting_that_stops_every_job(
    #[values("RANKWISE_BACKEND", "RANKWISE_TIMEOUT", "RANKWISE_SHM")] name: &str,
) {
    let (status, out, _) = outcome(rankwise(&["doctor"]).env(name, "bogus"));
    assert!(
        status == 1 && out.lines().any(|line| line.starts_with("no job can start") && line.contains(name)),
        "{out}"
    );
}
