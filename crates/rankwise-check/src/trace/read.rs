//! Reading traces.

use std::io::BufRead;
use std::sync::Arc;

use rankwise_core::{Op, Reason, Signature, printable};
use rustc_hash::FxHashMap;

use super::fields::{Fields, Text, Texts, get, to_rank};
use super::{Line, MOST_RANKS, Record, Trace, VERSION, lines};
use crate::{CommId, Report, Row, Seat, Verdict, name_ranks};

/// A file is no trace. The text gives the file, the line and the cause.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{0}")]
pub struct NotATrace(String);

/// Reads the files of one job into a [`Trace`].
#[derive(Default)]
pub struct Reader {
    trace: Trace,
    names: FxHashMap<Arc<str>, CommId>,
    /// Each member's rank in its communicators, but for the world's.
    seats: FxHashMap<(CommId, usize), usize>,
    /// How many messages to itself each member has yet to receive.
    queued: FxHashMap<Seat, u64>,
    texts: Texts,
    file: String,
    line: u64,
    has_header: bool,
}

impl Reader {
    /// Reads one file, which messages call `name`.
    pub fn read(&mut self, name: &str, mut input: impl BufRead) -> Result<(), NotATrace> {
        (self.file, self.line, self.has_header) = (printable(name), 0, false);
        let mut line = Vec::new();
        loop {
            self.line += 1;
            let outcome = match lines::next(&mut input, &mut line) {
                Ok(true) => self.parse(&line),
                Ok(false) if self.has_header => return Ok(()),
                Ok(false) => Err("there is no header, such as {\"rankwise_trace\":1,\"size\":4}".into()),
                Err(cause) => Err(cause),
            };
            outcome.map_err(|cause| NotATrace(format!("{}:{}: {cause}", self.file, self.line)))?;
        }
    }

    /// The trace of all files read.
    pub fn finish(mut self) -> Result<Trace, NotATrace> {
        let records = &self.trace.records;
        let is_absent = |&rank: &usize| !records[rank].is_marked && records[rank].lines.is_empty();
        let absent: Vec<_> = (0..records.len()).filter(is_absent).collect();
        if !absent.is_empty() && records.iter().any(|record| record.is_marked) {
            let absent = crate::name_ranks(absent);
            self.trace
                .warnings
                .push(format!("there is no line of {absent}, which counts as finished: is a file missing?"));
        }
        if self.has_header { Ok(self.trace) } else { Err(NotATrace("there is no trace to read".into())) }
    }

    fn parse(&mut self, whole: &[u8]) -> Result<(), String> {
        let mut rest = Some(whole);
        while let Some(whole) = rest.take() {
            let line = lines::trim(whole);
            let Err(error) = self.parse_json(line)? else { break };
            let (line, ends_file) = match lines::split_at_header(whole) {
                Some((first, second)) => {
                    rest = Some(second);
                    (lines::trim(first), true)
                }
                None => (line, !whole.ends_with(b"\n")),
            };
            match if rest.is_some() { self.parse_json(line)? } else { Err(error) } {
                Ok(()) => {}
                Err(error) if error.is_eof() && ends_file && self.has_header => {
                    let warning =
                        format!("{}:{}: the last line is cut short, and is left out", self.file, self.line);
                    self.trace.warnings.push(warning);
                }
                Err(error) => {
                    let cause = error.to_string().replace("at line 1 column", "at column");
                    return Err(format!("this is no JSON object in UTF-8: {}", printable(&cause)));
                }
            }
        }
        Ok(())
    }

    /// Takes in a line. The inner error is one of syntax, after which nothing has changed.
    fn parse_json(&mut self, line: &[u8]) -> Result<serde_json::Result<()>, String> {
        match line.first() {
            None => return Ok(Ok(())),
            Some(b'{') => {}
            Some(_) => {
                return Err("this is no JSON object in UTF-8: a trace has one object on each line".into());
            }
        }
        let fields: Fields<'_> = match serde_json::from_slice(line) {
            Ok(fields) => fields,
            Err(error) => return Ok(Err(error)),
        };
        match () {
            () if fields.rankwise_trace.is_some() && fields.op.is_none() => self.header(&fields),
            () if !self.has_header => {
                Err("the header, such as {\"rankwise_trace\":1,\"size\":4}, must come first".into())
            }
            () if fields.op.is_none() && fields.members.is_some() => self.declare(&fields),
            () if fields.op.is_none() && fields.mark.is_some() => self.mark(&fields, line),
            () => self.call(&fields),
        }
        .map(Ok)
    }

    fn header(&mut self, fields: &Fields<'_>) -> Result<(), String> {
        let version: u64 = get("rankwise_trace", fields.rankwise_trace)?;
        if version != VERSION {
            return Err(format!("the trace has version {version}, and this release reads version {VERSION}"));
        }
        let size: u64 = get("size", fields.size)?;
        if !(1..=MOST_RANKS as u64).contains(&size) {
            return Err(format!("the size is {size}, but must be from 1 to the limit of {MOST_RANKS} ranks"));
        }
        match self.trace.records.len() {
            0 => {
                self.trace.records.resize_with(size as usize, Record::default);
                self.trace.comms.push(("world".into(), (0..size as usize).collect()));
                self.names.insert("world".into(), CommId::WORLD);
            }
            known if known as u64 != size => {
                return Err(format!("the headers disagree: this has size {size}, an earlier one {known}"));
            }
            _ => {}
        }
        self.has_header = true;
        Ok(())
    }

    fn declare(&mut self, fields: &Fields<'_>) -> Result<(), String> {
        let Text(name) = get("comm", fields.comm)?;
        let members: Arc<[usize]> =
            get::<Vec<i128>>("members", fields.members)?.into_iter().map(to_rank).collect();
        if let Some(known) = self.names.get(&*name) {
            let same = self.trace.comms[known.0 as usize].1 == members;
            return same
                .then_some(())
                .ok_or_else(|| format!("the communicator \"{}\" is declared in two ways", printable(&name)));
        }
        let (comm, size) = (CommId(self.trace.comms.len() as u32), self.trace.records.len());
        for (rank, &member) in members.iter().enumerate() {
            if self.seats.insert((comm, member), rank).is_some() || member >= size {
                let cause = if member < size {
                    format!("member {member} is repeated")
                } else {
                    "a member is out of range".into()
                };
                let hint = format!("members are distinct world ranks, from 0 to {}", size - 1);
                self.invalid(&name, None, Reason::new(cause, hint));
            }
        }
        self.names.insert((*name).into(), comm);
        self.trace.comms.push(((*name).into(), members));
        Ok(())
    }

    /// The line's world rank and communicator, and its seat if it is a member.
    fn caller(&self, fields: &Fields<'_>) -> Result<(usize, CommId, Option<Seat>), String> {
        let (written, size) = (get::<i128>("rank", fields.rank)?, self.trace.records.len());
        let rank = to_rank(written);
        if rank >= size {
            return Err(format!("unknown rank {written}: the header has size {size}"));
        }
        let mut comm = CommId::WORLD;
        if fields.comm.is_some() {
            let Text(name) = get("comm", fields.comm)?;
            let unknown = || {
                format!(
                    "unknown communicator \"{}\": a line with \"members\" must declare it first",
                    printable(&name)
                )
            };
            comm = *self.names.get(&*name).ok_or_else(unknown)?;
        }
        let here = if comm == CommId::WORLD { Some(rank) } else { self.seats.get(&(comm, rank)).copied() };
        Ok((rank, comm, here.map(|rank| Seat { comm, rank })))
    }

    fn mark(&mut self, fields: &Fields<'_>, line: &[u8]) -> Result<(), String> {
        let (rank, _, seat) = self.caller(fields)?;
        let seat = seat.ok_or("the rank of a mark is no member of its communicator")?;
        let Text(mark) = get("mark", fields.mark)?;
        let record = &mut self.trace.records[rank];
        match &*mark {
            "open" => (record.open, record.is_marked) = (true, true),
            "end" => (record.open, record.is_marked) = (false, true),
            "close" => self.trace.closed.push(seat),
            "position" => {
                let position = serde_json::from_slice(line)
                    .map_err(|error| printable(&format!("this is no position: {error}")))?;
                self.trace.positions.insert(seat, (record.lines.len(), position));
            }
            _ => return Err(format!("unknown mark \"{}\"", printable(&mark))),
        }
        Ok(())
    }

    fn call(&mut self, fields: &Fields<'_>) -> Result<(), String> {
        let start = self.trace.calls.len();
        fields.calls(&mut self.texts, &mut self.trace.calls)?;
        let (rank, comm, seat) = self.caller(fields)?;
        match self.validate(seat, start) {
            Ok(seat) => {
                self.trace.records[rank].lines.push(Line { seat, calls: start..self.trace.calls.len() })
            }
            Err((index, fault)) => {
                let (name, call) = (
                    self.trace.comms[comm.0 as usize].0.clone(),
                    self.trace.calls.get(start + index).cloned(),
                );
                self.invalid(&name, Some((rank, call)), fault);
            }
        }
        Ok(())
    }

    /// Checks the calls from `start` on. An error has the position of the faulty one among them.
    fn validate(&mut self, seat: Option<Seat>, start: usize) -> Result<Seat, (usize, Reason)> {
        let outsider = || {
            Reason::new(
                "the caller is no member",
                "only a communicator's members call it, and \"rank\" is a world rank",
            )
        };
        let seat = seat.ok_or_else(|| (0, outsider()))?;
        let (members, calls) = (&self.trace.comms[seat.comm.0 as usize].1, &mut self.trace.calls[start..]);
        for (index, call) in calls.iter().enumerate() {
            call.validate(members).map_err(|fault| (index, fault))?;
        }
        if calls.len() > 1 {
            Signature::mark_group(calls, |call| call).map_err(|fault| (0, fault))?;
        }
        let own =
            |op| calls.iter().enumerate().filter(move |(_, call)| call.op == op && call.peer == seat.rank);
        if own(Op::Send).chain(own(Op::Recv)).next().is_some() {
            let queued = self.queued.entry(seat).or_default();
            *queued += own(Op::Send).count() as u64;
            for (index, _) in own(Op::Recv) {
                *queued = queued.checked_sub(1).ok_or_else(|| (index, Reason::nothing_queued()))?;
            }
        }
        Ok(seat)
    }

    fn invalid(&mut self, comm: &str, caller: Option<(usize, Option<Signature>)>, fault: Reason) {
        self.trace.invalid.get_or_insert_with(|| {
            let summary =
                format!("{}, on \"{}\" ({}:{})", fault.cause, printable(comm), self.file, self.line);
            let mut report = Report::new(Verdict::Invalid, summary);
            report.rows.extend(caller.map(|(rank, call)| match call {
                Some(call) => Row::call(name_ranks([rank]), &call),
                None => Row::note(name_ranks([rank]), "an empty group"),
            }));
            report.hints.push(fault.hint);
            report
        });
    }
}
