//! Reads the lines of a JSON Lines file in bounded memory.

use std::io::{self, BufRead, BufReader, Read, Seek, SeekFrom};

/// The limit is far above any valid line. It bounds what is loaded of a damaged file.
pub const MAX_LINE_MIB: usize = 1;
const MAX_LINE_BYTES: usize = MAX_LINE_MIB << 20;

pub struct LineReader<R> {
    reader: BufReader<R>,
    buffer: Vec<u8>,
    /// The number of the last line read, from 1.
    pub line_number: u64,
    /// The number of bytes consumed.
    pub byte_offset: u64,
}

#[derive(Debug, PartialEq)]
pub enum Line<'a> {
    /// Only the last line of a file can lack a newline.
    Text { text: &'a [u8], has_newline: bool },
    /// The line exceeds [`MAX_LINE_MIB`]. The rest of it is read only to reach the next line.
    TooLong,
}

impl<R: Read + Seek> LineReader<R> {
    pub fn new(input: R) -> Self {
        Self { reader: BufReader::new(input), buffer: Vec::new(), line_number: 0, byte_offset: 0 }
    }

    /// Returns the next line that is not blank, without the file's byte order mark.
    pub fn read_line(&mut self) -> io::Result<Option<Line<'_>>> {
        const BOM: &[u8] = "\u{feff}".as_bytes();
        if self.buffer.len() > MAX_LINE_BYTES && !self.buffer.ends_with(b"\n") {
            self.byte_offset += self.reader.skip_until(b'\n')? as u64;
        }
        loop {
            self.buffer.clear();
            let mut bounded_reader = (&mut self.reader).take(MAX_LINE_BYTES as u64 + 1);
            let length = bounded_reader.read_until(b'\n', &mut self.buffer)?;
            if length == 0 {
                return Ok(None);
            }
            let has_bom = self.byte_offset == 0 && self.buffer.starts_with(BOM);
            let start = if has_bom { BOM.len() } else { 0 };
            self.line_number += 1;
            self.byte_offset += length as u64;
            if length > MAX_LINE_BYTES {
                return Ok(Some(Line::TooLong));
            } else if !self.buffer[start..].trim_ascii().is_empty() {
                let text = &self.buffer[start..];
                let has_newline = text.ends_with(b"\n");
                return Ok(Some(Line::Text { text: text.trim_ascii(), has_newline }));
            }
        }
    }

    /// Steps back before the last [`Line::Text`].
    pub fn unread_line(&mut self) -> io::Result<()> {
        self.line_number -= 1;
        self.byte_offset -= self.buffer.len() as u64;
        self.discard_read_ahead()
    }

    /// Drops the buffered bytes, which are stale if a writer has truncated the file.
    pub fn discard_read_ahead(&mut self) -> io::Result<()> {
        self.reader.seek(SeekFrom::Start(self.byte_offset)).map(drop)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn open_reader(text: &str) -> LineReader<io::Cursor<Vec<u8>>> {
        LineReader::new(io::Cursor::new(text.into()))
    }

    fn build_line(text: &str, has_newline: bool) -> Option<Line<'_>> {
        Some(Line::Text { text: text.as_bytes(), has_newline })
    }

    #[test]
    fn blank_lines_and_the_byte_order_mark_are_skipped() {
        let mut reader = open_reader("\u{feff}a\r\n \r\n\nb");
        assert_eq!(reader.read_line().unwrap(), build_line("a", true));
        assert_eq!(reader.read_line().unwrap(), build_line("b", false));
        assert_eq!((reader.line_number, reader.byte_offset), (4, 11));
        reader.unread_line().unwrap();
        assert_eq!((reader.line_number, reader.byte_offset), (3, 10));
        assert_eq!(reader.read_line().unwrap(), build_line("b", false));
        assert_eq!(reader.read_line().unwrap(), None);
    }

    #[test]
    fn line_limit_includes_the_newline() {
        let longest = "x".repeat(MAX_LINE_BYTES - 1);
        let text = format!("{longest}\n{longest}x\n{longest}{longest}\nlast\n");
        let mut reader = open_reader(&text);
        assert_eq!(reader.read_line().unwrap(), build_line(&longest, true));
        for _ in 0..2 {
            assert_eq!(reader.read_line().unwrap(), Some(Line::TooLong));
        }
        assert_eq!(reader.read_line().unwrap(), build_line("last", true));
        assert_eq!((reader.line_number, reader.byte_offset), (4, text.len() as u64));
    }
}
