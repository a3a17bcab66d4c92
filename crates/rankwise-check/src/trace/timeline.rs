//! A trace as a timeline in the trace-event format, which Perfetto opens.

use std::io::{self, Write};

use serde_json::json;

use super::Trace;
use super::judge::Run;

/// Traces have no times, so each step of logical time is drawn this many microseconds long.
const STEP: u64 = 10;

impl Trace {
    /// Writes one track for each rank. Calls that complete together end together, and a stuck call's name
    /// starts with "STUCK".
    ///
    /// # Errors
    /// If writing fails, or a line is invalid, since such a trace cannot be run.
    pub fn write_timeline(&self, mut out: impl Write) -> io::Result<()> {
        if self.invalid.is_some() {
            return Err(io::Error::other("a trace with an invalid line has no timeline"));
        }
        let run = Run::new(self, true);
        let last = run.ends.iter().filter_map(|ends| ends.last()).max().map_or(0, |end| *end) + 2;
        write!(
            out,
            "{{\"traceEvents\":[{}",
            json!({"ph": "M", "name": "process_name", "pid": 0, "args": {"name": "rankwise"}})
        )?;
        for (rank, (record, ends)) in self.records.iter().zip(&run.ends).enumerate() {
            let name = json!({"ph": "M", "name": "thread_name", "pid": 0, "tid": rank, "args": {"name": format!("rank {rank}")}});
            write!(out, ",\n{name}")?;
            // The line after the last that ended is the one that the rank is stuck in.
            for (index, line) in record.lines.iter().enumerate().take(ends.len() + 1) {
                let (calls, stuck) = (&self.calls[line.calls.clone()], index == ends.len());
                let start = index.checked_sub(1).map_or(0, |before| ends[before]);
                let op = if let [call] = calls { call.op.to_string() } else { "group".into() };
                let event = json!({
                    "ph": "X", "pid": 0, "tid": rank, "ts": start * STEP,
                    "dur": (ends.get(index).unwrap_or(&last) - start) * STEP,
                    "name": if stuck { format!("STUCK {op}") } else { op },
                    "cat": if stuck { "stuck" } else { "call" },
                    "args": {
                        "index": index, "stuck": stuck, "comm": self.comms[line.seat.comm.0 as usize].0,
                        "calls": calls.iter().map(ToString::to_string).collect::<Vec<_>>(),
                    },
                });
                write!(out, ",\n{event}")?;
            }
        }
        writeln!(out, "]}}")?;
        out.flush()
    }
}
