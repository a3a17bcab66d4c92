//! The time and memory that reading and judging a trace take. Its arguments are the ranks and the calls.

use std::io::{BufReader, Write};
use std::time::Instant;

use rankwise_check::trace::Reader;

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let mut numbers = std::env::args().filter_map(|argument| argument.parse::<usize>().ok());
    let (size, calls) = (numbers.next().unwrap_or(8), numbers.next().unwrap_or(1_000_000));
    let file = tempfile::NamedTempFile::new()?;
    let mut out = std::io::BufWriter::new(file.as_file());
    writeln!(out, r#"{{"rankwise_trace":1,"size":{size}}}"#)?;
    for (step, rank) in (0..calls).map(|call| (call / size, call % size)) {
        let (left, right) = ((rank + size - 1) % size, (rank + 1) % size);
        let transfer = |op, peer| format!(r#"{{"op":"{op}","dtype":"bf16","count":4096,"peer":{peer}}}"#);
        let call = match step % 4 {
            3 => format!(r#""op":"group","calls":[{},{}]"#, transfer("send", right), transfer("recv", left)),
            _ => format!(r#""op":"all_reduce","dtype":"f32","count":{step},"reduce":"sum""#),
        };
        writeln!(out, r#"{{"rank":{rank},{call},"site":"src/train.rs:{}"}}"#, step % 40)?;
    }
    out.flush()?;

    let (start, mut reader) = (Instant::now(), Reader::default());
    reader.read("the trace", BufReader::with_capacity(1 << 20, file.reopen()?))?;
    let report = reader.finish()?.judge();
    let status = std::fs::read_to_string("/proc/self/status").unwrap_or_default();
    let peak = status.lines().find_map(|line| line.strip_prefix("VmHWM:")).unwrap_or("unknown");
    println!("{report}: {:.2?}, and at most {}", start.elapsed(), peak.trim());
    Ok(())
}
