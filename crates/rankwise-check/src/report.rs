//! What the matcher has to say, and how it reads.

use std::fmt::{self, Write};

use rankwise_core::{Error, Signature, printable};
use serde::Serialize;

use crate::diagnose::fold;

/// The first word of a report.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum Verdict {
    /// Nothing is wrong.
    Ok,
    /// A call is wrong in itself.
    Invalid,
    /// Ranks are in calls that disagree.
    Mismatch,
    /// A rank can never finish.
    Deadlock,
    /// A message to oneself was never received.
    Leak,
    /// A rank returned an error, panicked, aborted or timed out.
    Failed,
    /// A rank's record stops early, and what there is shows no fault.
    Incomplete,
}

impl fmt::Display for Verdict {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.serialize(f)
    }
}

/// One line of a report's table.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct Row {
    /// Whom it is about, such as "ranks 0-1, 3".
    pub who: String,
    /// The operation; empty if the row is about no call.
    pub op: String,
    /// The call's arguments, or what the ranks do instead.
    pub what: String,
    /// Where the call was made.
    pub site: String,
}

impl Row {
    /// `who` is in `call`.
    #[doc(hidden)]
    pub fn call(who: String, call: &Signature) -> Row {
        let [op, data, details, site] = call.cells();
        Row { who, op, what: format!("{data}  {details}").trim().into(), site }
    }

    /// `who` is in no call.
    #[doc(hidden)]
    pub fn note(who: String, what: impl Into<String>) -> Row {
        Row { who, what: what.into(), ..Row::default() }
    }
}

/// A rank that has not finished.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct Stuck {
    /// Its world rank.
    pub rank: usize,
    /// The call or group that it is in, counted from 0 over all its communicators.
    pub index: u64,
}

impl Stuck {
    #[doc(hidden)]
    pub fn new(rank: usize, index: u64) -> Stuck {
        Stuck { rank, index }
    }
}

/// A verdict, what each rank was doing and where, and the way out. `Debug` prints the same text as
/// `Display`, so that `unwrap` shows it readably.
#[derive(Clone, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct Report {
    /// The kind of fault.
    pub verdict: Verdict,
    /// What follows the verdict.
    pub summary: String,
    /// What the ranks were doing, with those that did the same folded.
    pub rows: Vec<Row>,
    /// Likely causes, and what to do.
    pub hints: Vec<String>,
    /// For a mismatch or a deadlock, the ranks that have not finished.
    pub stuck: Vec<Stuck>,
    /// The seed that replays the failure, if it was found under a seeded schedule.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub seed: Option<u64>,
}

impl Report {
    /// A report without rows or hints.
    #[doc(hidden)]
    pub fn new(verdict: Verdict, summary: impl Into<String>) -> Report {
        Report {
            verdict,
            summary: summary.into(),
            rows: Vec::new(),
            hints: Vec::new(),
            stuck: Vec::new(),
            seed: None,
        }
    }

    /// The report of an error that one rank found alone.
    #[doc(hidden)]
    pub fn of_error(error: &Error) -> Report {
        match error {
            Error::Invalid(text) | Error::Unsupported(text) => Report::new(Verdict::Invalid, text),
            Error::Mismatch(text) => Report::new(Verdict::Mismatch, text),
            Error::Deadlock(text) => Report::new(Verdict::Deadlock, text),
            Error::Leak(text) => Report::new(Verdict::Leak, text),
            Error::Failed { message, .. } => Report::new(Verdict::Failed, message),
            other => Report::new(Verdict::Failed, other.to_string()),
        }
    }

    /// Adds a row for each text of `notes`, naming the ranks that have it.
    #[doc(hidden)]
    pub fn add_notes<'a>(&mut self, notes: impl Iterator<Item = (usize, &'a str)>) {
        let notes = notes.map(|(rank, text)| (text, (rank, text)));
        self.add_folded(fold(notes), |who, text| Row::note(who, printable(text)));
    }

    /// Adds a row for each of `calls`, naming the ranks that are in it.
    #[doc(hidden)]
    pub fn add_calls<'a>(&mut self, calls: impl Iterator<Item = (usize, &'a Signature)>) {
        self.add_folded(fold(calls.map(|(rank, call)| (call, (rank, call)))), Row::call);
    }

    fn add_folded<T: Copy>(&mut self, groups: Vec<Vec<(usize, T)>>, row: impl Fn(String, T) -> Row) {
        const MOST_ROWS: usize = 5;
        let ranks = |group: &Vec<(usize, T)>| group.iter().map(|item| item.0).collect::<Vec<_>>();
        self.rows
            .extend(groups.iter().take(MOST_ROWS).map(|group| row(name_ranks(ranks(group)), group[0].1)));
        if groups.len() > MOST_ROWS {
            self.rows.push(Row::note(name_ranks(groups[MOST_ROWS..].iter().flat_map(ranks)), "likewise"));
        }
    }

    /// The error for the ranks that a mismatch, a deadlock, a leak or an invalid call has stopped.
    #[doc(hidden)]
    pub fn to_error(&self) -> Error {
        match self.verdict {
            Verdict::Invalid => Error::Invalid(self.body()),
            Verdict::Mismatch => Error::Mismatch(self.body()),
            Verdict::Leak => Error::Leak(self.body()),
            _ => Error::Deadlock(self.body()),
        }
    }

    /// The text after the verdict.
    pub fn body(&self) -> String {
        let calls = || self.rows.iter().filter(|row| !row.op.is_empty());
        let width = |cell: &String| cell.chars().count();
        let who = self.rows.iter().map(|row| width(&row.who)).max().unwrap_or(0);
        let op = calls().map(|row| width(&row.op)).max().unwrap_or(0);
        let what = calls().map(|row| width(&row.what)).max().unwrap_or(0);
        let mut text = self.summary.clone();
        for row in &self.rows {
            let line = match (row.op.is_empty(), what) {
                (true, _) => format!("{:who$}  {}", row.who, row.what),
                (false, 0) => format!("{:who$}  {:op$}  {}", row.who, row.op, row.site),
                (false, _) => format!("{:who$}  {:op$}  {:what$}  {}", row.who, row.op, row.what, row.site),
            };
            let _ = write!(text, "\n  {}", line.trim_end());
        }
        self.hints.iter().fold(text, |text, hint| text + "\nhint: " + hint)
    }
}

impl fmt::Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}: {}", self.verdict, self.body())?;
        self.seed.map_or(Ok(()), |seed| write!(f, "\nreplay: RANKWISE_SEED={seed}"))
    }
}

impl fmt::Debug for Report {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

impl std::error::Error for Report {}

/// Names any number of ranks in a few words: "rank 2", "ranks 0-1, 3", "ranks 0, 2, 4, 6, ... (2048 ranks)".
pub fn name_ranks(ranks: impl IntoIterator<Item = usize>) -> String {
    const MOST_RUNS: usize = 4;
    let mut ranks: Vec<_> = ranks.into_iter().collect();
    ranks.sort_unstable();
    ranks.dedup();
    let mut runs = ranks.chunk_by(|a, b| a + 1 == *b).map(|run| match run {
        [first, .., last] => format!("{first}-{last}"),
        _ => run[0].to_string(),
    });
    let shown = runs.by_ref().take(MOST_RUNS).collect::<Vec<_>>().join(", ");
    match (ranks.len(), runs.next()) {
        (0, _) => "no rank".into(),
        (1, _) => format!("rank {shown}"),
        (_, None) => format!("ranks {shown}"),
        (all, Some(_)) => format!("ranks {shown}, ... ({all} ranks)"),
    }
}
