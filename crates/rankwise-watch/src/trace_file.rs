//! The trace that `RANKWISE_TRACE` asks for.

use std::fs::File;
use std::io::Write;
use std::path::Path;

use parking_lot::Mutex;
use rankwise_check::trace::Writer;
use rankwise_core::{Error, Result};

/// One rank's file. Each line is handed to the system before its call runs, so it survives a kill.
pub(crate) struct TraceFile(Mutex<Option<File>>);

impl TraceFile {
    pub(crate) fn from_environment(rank: usize, size: usize) -> Result<Option<TraceFile>> {
        let Some(folder) = rankwise_core::variable("RANKWISE_TRACE") else {
            return Ok(None);
        };
        let path = Path::new(&folder).join(format!("rank-{rank}.jsonl"));
        let mut writer = Writer::new(size);
        writer.open(rank, true);
        let file = std::fs::create_dir_all(&folder).and_then(|()| File::create(&path));
        let file = file.and_then(|mut file| file.write_all(writer.take().as_bytes()).map(|()| file));
        let file = file.map_err(|error| {
            Error::Setup(format!("cannot write the trace {} (RANKWISE_TRACE): {error}", path.display()))
        })?;
        Ok(Some(TraceFile(Mutex::new(Some(file)))))
    }

    /// Adds lines. If the disk fails, the record stops early, as its marks then show, and the job goes on.
    pub(crate) fn write(&self, lines: impl FnOnce(&mut Writer)) {
        let (mut writer, mut file) = (Writer::default(), self.0.lock());
        lines(&mut writer);
        if let Some(Err(error)) = file.as_mut().map(|file| file.write_all(writer.take().as_bytes())) {
            eprintln!("rankwise: the trace stops here, since it cannot be written: {error}");
            *file = None;
        }
    }
}
