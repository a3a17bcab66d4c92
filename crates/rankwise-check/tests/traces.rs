//! Traces: a new case is a new file in `traces/`, named for its verdict.

use rankwise_check::trace::{LONGEST_LINE, Reader, Trace};
use rankwise_check::{Report, Verdict};
use rstest::rstest;

const HEADER: &str = "{\"rankwise_trace\":1,\"size\":2}\n";
const BARRIERS: &str =
    "{\"rank\":0,\"op\":\"barrier\",\"site\":\"é\"}\n{\"rank\":1,\"op\":\"barrier\",\"site\":\"é\"}\n";

fn read(text: impl AsRef<[u8]>) -> Result<Trace, String> {
    let mut reader = Reader::default();
    reader.read("job", text.as_ref()).and_then(|()| reader.finish()).map_err(|error| error.to_string())
}

fn examples() -> Vec<(String, String)> {
    let files = std::fs::read_dir(concat!(env!("CARGO_MANIFEST_DIR"), "/tests/traces"))
        .unwrap()
        .map(|entry| entry.unwrap().path());
    let mut examples: Vec<_> = files
        .map(|path| {
            (path.file_stem().unwrap().to_str().unwrap().into(), std::fs::read_to_string(path).unwrap())
        })
        .collect();
    examples.sort();
    examples
}

#[test]
fn each_example_gets_the_verdict_in_its_name() {
    let report = |(name, text): &(String, String)| {
        let report = read(text).unwrap().judge();
        assert!(name.ends_with(&format!(".{}", report.verdict)), "{name}: {report}");
        format!("== {name}\n{report}\n")
    };
    insta::assert_snapshot!(examples().iter().map(report).collect::<String>());
}

#[test]
fn the_way_that_a_file_was_saved_or_joined_changes_nothing() {
    let essence = |report: Report| (report.verdict, report.stuck, report.rows);
    for (name, text) in examples() {
        let (header, lines) = text.split_once('\n').unwrap();
        // One file a rank, the last rank first, each without a last newline and with a byte-order mark.
        let of_rank = |rank| {
            lines.lines().filter(move |line| {
                line.starts_with("{\"comm\"") || line.starts_with(&format!("{{\"rank\":{rank},"))
            })
        };
        let joined: String = (0..3)
            .rev()
            .map(|rank| format!("\u{feff}{header}\n{}", of_rank(rank).collect::<Vec<_>>().join("\n")))
            .collect();
        for variant in [text.replace('\n', " \r\n\r\n"), joined] {
            assert_eq!(
                essence(read(&variant).unwrap().judge()),
                essence(read(&text).unwrap().judge()),
                "{name}"
            );
        }
    }
}

#[test]
fn a_last_line_that_is_cut_anywhere_is_left_out_with_a_warning() {
    let whole = format!("{HEADER}{BARRIERS}").into_bytes();
    for end in whole.len() - BARRIERS.len() / 2 + 1..whole.len() - 1 {
        for text in [whole[..end].to_vec(), [&whole[..end], HEADER.as_bytes()].concat()] {
            let trace = read(text).unwrap();
            assert_eq!(
                (trace.warnings().len(), trace.judge().verdict),
                (1, Verdict::Deadlock),
                "cut at {end}"
            );
        }
    }
}

#[rstest]
#[case("{\"rank\":0,\"op\":\"barrier\"\n", "no JSON object")]
#[case("[1]\n", "no JSON object")]
#[case("{\"rank\":0,\"op\":\"allreduce\"}", "unknown op `allreduce`")]
#[case("{\"rank\":0,\"op\":\"all_gather\",\"dtype\":\"f8\",\"count\":1}", "unknown dtype `f8`")]
#[case("{\"rank\":0,\"op\":\"all_gather\",\"dtype\":\"u8\"}", "\"count\" is missing")]
#[case("{\"rank\":0,\"op\":\"all_gather\",\"dtype\":\"u8\",\"count\":-1}", "\"count\" is -1")]
#[case("{\"rank\":2,\"op\":\"barrier\"}", "unknown rank 2")]
#[case("{\"rank\":0,\"op\":\"barrier\",\"comm\":\"\\u001b\"}", "unknown communicator \"\\u{1b}\"")]
#[case("{\"comm\":\"world\",\"members\":[1,0]}", "declared in two ways")]
#[case("{\"rank\":0,\"op\":\"group\",\"calls\":[{\"op\":\"group\",\"calls\":[]}]}", "inside a group")]
#[case("{\"rankwise_trace\":2,\"size\":2}", "version 2")]
#[case("{\"rankwise_trace\":1,\"size\":3}", "headers disagree")]
#[case("{\"rankwise_trace\":1,\"size\":99999999999}", "limit of 1048576 ranks")]
#[case(&format!("{{\"x\":{}", "[".repeat(100_000)), "nests deeper")]
#[case(&" ".repeat(LONGEST_LINE + 1), "longer than the limit")]
fn what_is_no_trace_is_refused_with_its_line_and_cause(#[case] line: &str, #[case] cause: &str) {
    let error = read(format!("{HEADER}{line}")).err().unwrap();
    assert!(error.starts_with("job:2: ") && error.contains(cause), "{error}");
}

#[test]
fn the_header_comes_first() {
    assert!(
        read("").err().unwrap().contains("no header")
            && read(BARRIERS).err().unwrap().contains("must come first")
    );
}

#[test]
fn a_timeline_marks_the_stuck_calls() {
    let mut timeline = Vec::new();
    read(format!("{HEADER}{BARRIERS}{{\"rank\":1,\"op\":\"barrier\",\"label\":\"\\\"\"}}"))
        .unwrap()
        .write_timeline(&mut timeline)
        .unwrap();
    let timeline: serde_json::Value = serde_json::from_slice(&timeline).unwrap();
    let calls = timeline["traceEvents"].as_array().unwrap().iter().filter(|event| event["ph"] == "X");
    let calls: Vec<_> = calls
        .map(|event| format!("{} {} at {}", event["tid"], event["name"].as_str().unwrap(), event["ts"]))
        .collect();
    assert_eq!(calls, ["0 barrier at 0", "1 barrier at 0", "1 STUCK barrier at 10"]);
}

#[test]
fn damaged_examples_are_judged_or_refused() {
    let (mut random, mut judged) = (fastrand::Rng::with_seed(0), 0);
    for (_, text) in examples().iter().cycle().take(20_000) {
        let mut bytes = text.clone().into_bytes();
        for _ in 0..random.usize(1..4) {
            let digits: Vec<_> = (30..bytes.len()).filter(|&at| bytes[at].is_ascii_digit()).collect();
            let at = if random.u8(..8) == 0 {
                random.usize(..bytes.len())
            } else {
                random.choice(digits).unwrap_or(0)
            };
            bytes[at] = if random.u8(..8) == 0 { random.u8(..) } else { random.u8(b'0'..b'4') };
        }
        let text = read(bytes)
            .inspect(|_| judged += 1)
            .map_or_else(|error| error, |trace| trace.judge().to_string());
        assert!(!text.chars().any(|c| c.is_control() && c != '\n'), "{text:?}");
    }
    assert!(judged > 5000);
}
