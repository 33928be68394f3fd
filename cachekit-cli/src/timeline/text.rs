//! A log as a stream of text, in which JSON values begin at unknown places.

use std::borrow::Cow;
use std::io::{self, BufRead, Read};

/// A longer line is read in pieces, since a whole export may be on one line.
const PIECE: u64 = 1 << 20;
/// How much of a value's text is remembered when the next line is read. Several events fit.
const REMEMBERED: usize = 4096;

/// `next_value` moves to the start of a value, and `Read` gives its text to a parser.
pub struct Text<R> {
    input: R,
    buffer: Vec<u8>,
    /// Where in the buffer the current value starts, or zero if that part has been dropped.
    start: usize,
    position: usize,
    /// The number of the line that is being read, from 1.
    pub line: u64,
    pub first_line_not_utf8: Option<u64>,
}

impl<R: BufRead> Text<R> {
    pub fn new(input: R) -> Self {
        Self {
            input,
            buffer: Vec::new(),
            start: 0,
            position: 0,
            line: 0,
            first_line_not_utf8: None,
        }
    }

    /// Moves to the next JSON object, or string that holds one. Returns false at the end.
    ///
    /// A line that ends an object is searched only if `is_of_interest`, which saves parsing it.
    pub fn next_value(&mut self, is_of_interest: fn(&str) -> bool) -> io::Result<bool> {
        loop {
            if let Some(offset) = start_of_value(&self.buffer[self.position..]) {
                self.position += offset;
                self.start = self.position;
                return Ok(true);
            }
            (self.start, self.position) = (self.buffer.len(), self.buffer.len());
            if !self.read_line()? {
                return Ok(false);
            }
            let line = String::from_utf8_lossy(&self.buffer);
            if line.trim_end().ends_with('}') && !is_of_interest(&line) {
                self.position = self.buffer.len();
            }
        }
    }

    /// What the parser has read of the current value. Of a long one, only the end.
    pub fn value_so_far(&self) -> Cow<'_, str> {
        String::from_utf8_lossy(&self.buffer[self.start..self.position])
    }

    /// Gives back the byte that the parser refused, which may start the next value.
    pub fn step_back(&mut self) {
        if self.position > self.start + 1 {
            self.position -= 1;
        }
    }

    /// Appends a line to the buffer, once all of that has been used. Returns false at the end.
    fn read_line(&mut self) -> io::Result<bool> {
        let mut line = Vec::new();
        let mut input = self.input.by_ref().take(PIECE);
        input.read_until(b'\n', &mut line)?;
        if input.limit() == 0 && !line.ends_with(b"\n") {
            // Ending at a comma splits neither a character nor the start of a value.
            input.set_limit(PIECE);
            input.read_until(b',', &mut line)?;
        }
        if line.is_empty() {
            return Ok(false);
        }
        self.line += u64::from(self.buffer.last().is_none_or(|&byte| byte == b'\n'));
        let text = String::from_utf8_lossy(&line);
        // ASCII text in UTF-16 is valid UTF-8 in which every other byte is zero.
        if matches!(text, Cow::Owned(_)) || line.contains(&0) {
            self.first_line_not_utf8.get_or_insert(self.line);
        }
        let used = self.start.max(self.position.saturating_sub(REMEMBERED));
        self.buffer.drain(..used);
        (self.start, self.position) = (0, self.position - used);
        self.buffer.extend_from_slice(text.as_bytes());
        Ok(true)
    }
}

impl<R: BufRead> Read for Text<R> {
    fn read(&mut self, out: &mut [u8]) -> io::Result<usize> {
        if self.position == self.buffer.len() {
            self.read_line()?;
        }
        let length = (&self.buffer[self.position..]).read(out)?;
        self.position += length;
        Ok(length)
    }
}

/// Passes over a collector's own words, which may have braces, as in Loki's `{app="shop"}`.
fn start_of_value(text: &[u8]) -> Option<usize> {
    let mut last_quote = None;
    for (index, byte) in text.iter().enumerate() {
        match byte {
            b'"' => last_quote = Some(index),
            b'{' => match text[index + 1..].trim_ascii_start() {
                [] | [b'"', ..] => return Some(index),
                [b'\\', ..] if last_quote.is_some() => return last_quote,
                _ => {}
            },
            _ => {}
        }
    }
    None
}
