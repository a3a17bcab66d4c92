//! Any bytes are refused or judged, and what is printed of them is safe on a terminal.
#![no_main]

use rankwise_check::trace::Reader;

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    let mut reader = Reader::default();
    let trace = reader.read("input", bytes).and_then(|()| reader.finish());
    let text = trace.map_or_else(|error| error.to_string(), |trace| trace.judge().to_string());
    assert!(!text.chars().any(|c| c.is_control() && c != '\n') && text.lines().count() < 25, "{text:?}");
});
