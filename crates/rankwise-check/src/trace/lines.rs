//! Cutting a file into lines of bounded length and depth.

use std::io::{BufRead, Read};

use super::{DEEPEST_NESTING, LONGEST_LINE};

const BYTE_ORDER_MARK: &[u8] = "\u{feff}".as_bytes();
const HEADER_START: &[u8] = b"{\"rankwise_trace\"";

/// Reads the next line into `line`, and says whether there was one.
pub(super) fn next(input: &mut impl BufRead, line: &mut Vec<u8>) -> Result<bool, String> {
    line.clear();
    input.take(LONGEST_LINE as u64 + 1).read_until(b'\n', line).map_err(|error| error.to_string())?;
    if line.len() > LONGEST_LINE {
        return Err(format!("the line is longer than the limit of {} MiB", LONGEST_LINE >> 20));
    }
    check_depth(line)?;
    Ok(!line.is_empty())
}

fn check_depth(line: &[u8]) -> Result<(), String> {
    if line.iter().filter(|&&byte| byte == b'[' || byte == b'{').count() <= DEEPEST_NESTING {
        return Ok(());
    }
    let (mut depth, mut in_text, mut escaped) = (0usize, false, false);
    for &byte in line {
        match byte {
            _ if escaped => escaped = false,
            b'\\' => escaped = in_text,
            b'"' => in_text = !in_text,
            b'[' | b'{' if !in_text => depth += 1,
            b']' | b'}' if !in_text => depth = depth.saturating_sub(1),
            _ => {}
        }
        if depth > DEEPEST_NESTING {
            return Err(format!("the line nests deeper than the limit of {DEEPEST_NESTING}"));
        }
    }
    Ok(())
}

/// `line` without the white space and byte-order marks around it.
pub(super) fn trim(line: &[u8]) -> &[u8] {
    let line = line.strip_prefix(BYTE_ORDER_MARK).unwrap_or(line).trim_ascii();
    line.strip_suffix(BYTE_ORDER_MARK).unwrap_or(line)
}

/// Splits a line where `cat` has put a file's header right after another file's unfinished line.
pub(super) fn split_at_header(line: &[u8]) -> Option<(&[u8], &[u8])> {
    let at = line.windows(HEADER_START.len()).skip(1).position(|window| window == HEADER_START)?;
    Some(line.split_at(at + 1))
}
