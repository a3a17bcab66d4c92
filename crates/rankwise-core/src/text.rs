//! Users' text in messages.

/// `text` as one bounded line that is safe on a terminal: control characters are spelled out.
pub fn printable(text: &str) -> String {
    const LONGEST: usize = 200;
    let mut shown = String::new();
    for (index, c) in text.chars().enumerate() {
        match c {
            _ if index == LONGEST => return shown + "...",
            // Beside controls: the marks that reorder or break a line.
            '\0'..='\x1f' | '\x7f'..='\u{9f}' | '\u{2028}'..='\u{202e}' | '\u{2066}'..='\u{2069}' => {
                shown.extend(c.escape_default());
            }
            _ => shown.push(c),
        }
    }
    shown
}
