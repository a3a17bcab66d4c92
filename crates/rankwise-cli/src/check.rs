//! `rankwise check`.

use std::fs::File;
use std::io::{self, BufReader, BufWriter, Write};
use std::path::{Path, PathBuf};
use std::process::ExitCode;

use indicatif::{ProgressBar, ProgressStyle};
use rankwise::Failure;
use rankwise_check::trace::{Reader, Trace};
use rankwise_check::{Report, Verdict};
use rankwise_core::printable;

/// Less input is read before a progress bar could be seen.
const LONG_INPUT: u64 = 32 << 20;

#[derive(clap::Args)]
pub(crate) struct Args {
    /// The job's trace files, or folders with its *.jsonl files; - is standard input
    #[arg(required = true, value_name = "FILE|DIR")]
    paths: Vec<PathBuf>,
    /// Print one JSON object
    #[arg(long)]
    json: bool,
    /// Also write a timeline that Perfetto opens
    #[arg(long, value_name = "FILE")]
    timeline: Option<PathBuf>,
}

fn about(path: &Path) -> impl Fn(io::Error) -> String {
    move |error| format!("{}: {error}", printable(&path.to_string_lossy()))
}

fn files(paths: &[PathBuf]) -> Result<Vec<PathBuf>, String> {
    let mut files = Vec::new();
    for path in paths {
        if !path.is_dir() {
            files.push(path.clone());
            continue;
        }
        let entries = path
            .read_dir()
            .and_then(|entries| entries.map(|entry| Ok(entry?.path())).collect::<io::Result<Vec<_>>>());
        let mut found = entries.map_err(about(path))?;
        // Editors and archivers leave hidden files beside the real ones.
        let is_hidden =
            |file: &Path| file.file_name().is_some_and(|name| name.as_encoded_bytes().starts_with(b"."));
        found.retain(|file| {
            file.extension().is_some_and(|extension| extension.eq_ignore_ascii_case("jsonl"))
                && !is_hidden(file)
        });
        if found.is_empty() {
            return Err(about(path)(io::Error::other("the folder has no *.jsonl file")));
        }
        found.sort();
        files.append(&mut found);
    }
    // A file that is named twice, as by itself and by its folder, is one record.
    let mut seen = std::collections::HashSet::new();
    files.retain(|file| seen.insert(file.canonicalize().unwrap_or(file.clone())));
    Ok(files)
}

fn read(files: &[PathBuf]) -> Result<Trace, Failure> {
    let bytes = files.iter().filter_map(|file| Some(file.metadata().ok()?.len())).sum();
    let bar = if bytes >= LONG_INPUT { ProgressBar::new(bytes) } else { ProgressBar::hidden() };
    let bar = bar
        .with_style(ProgressStyle::with_template("reading {wide_bar} {bytes}/{total_bytes}")?)
        .with_finish(indicatif::ProgressFinish::AndClear);
    let mut reader = Reader::default();
    for file in files {
        match file.to_string_lossy() {
            name if name == "-" => reader.read("standard input", io::stdin().lock())?,
            name => reader.read(
                &name,
                BufReader::with_capacity(1 << 20, bar.wrap_read(File::open(file).map_err(about(file))?)),
            )?,
        }
    }
    Ok(reader.finish()?)
}

/// The report with its verdict and its hints in colour, which `anstream` takes out where there is no terminal.
fn coloured(report: &Report) -> String {
    let colour = if report.verdict == Verdict::Ok { 32 } else { 31 };
    format!(
        "\x1b[1;{colour}m{}\x1b[0m: {}",
        report.verdict,
        report.body().replace("\nhint:", "\n\x1b[1;36mhint\x1b[0m:")
    )
}

pub(crate) fn main(args: &Args) -> Result<ExitCode, Failure> {
    let files = files(&args.paths)?;
    let timeline = args.timeline.as_ref().and_then(|path| path.canonicalize().ok());
    if timeline.is_some() && files.iter().any(|file| file.canonicalize().ok() == timeline) {
        return Err("the timeline would overwrite a trace; give it another name".into());
    }
    let trace = read(&files)?;
    trace.warnings().iter().for_each(|warning| eprintln!("warning: {warning}"));
    let report = trace.judge();
    let mut json = serde_json::to_value(&report)?;
    (json["text"], json["warnings"]) = (report.to_string().into(), trace.warnings().into());
    let printed =
        writeln!(anstream::stdout(), "{}", if args.json { json.to_string() } else { coloured(&report) });
    printed.or_else(|error| if error.kind() == io::ErrorKind::BrokenPipe { Ok(()) } else { Err(error) })?;
    match &args.timeline {
        Some(_) if report.verdict == Verdict::Invalid => {
            eprintln!("warning: an invalid trace cannot be run, so it has no timeline")
        }
        Some(path) => File::create(path)
            .and_then(|file| trace.write_timeline(BufWriter::new(file)))
            .map_err(about(path))?,
        None => {}
    }
    Ok(ExitCode::from(u8::from(report.verdict != Verdict::Ok)))
}
