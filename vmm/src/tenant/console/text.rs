//! A console's bytes without what would steer a terminal.

use anstream::adapter::StripBytes;
use encoding_rs::{Decoder, UTF_8};

/// No real escape is longer.
const MAX_ESCAPE: usize = 4096;

/// Turns a stream into plain text. Its pieces may end within a character or an escape.
pub struct PlainText {
    decoder: Decoder,
    stripper: StripBytes,
    /// The escape that has begun and not ended yet.
    escape: String,
}

impl Default for PlainText {
    fn default() -> Self {
        let (stripper, escape) = Default::default();
        Self { decoder: UTF_8.new_decoder_without_bom_handling(), stripper, escape }
    }
}

impl PlainText {
    pub fn of(&mut self, bytes: &[u8]) -> String {
        let mut text =
            String::with_capacity(self.decoder.max_utf8_buffer_length(bytes.len()).unwrap_or(0));
        let _ = self.decoder.decode_to_string(bytes, &mut text, false);
        let mut plain = String::with_capacity(text.len());
        text.chars().for_each(|letter| self.take(letter, &mut plain));
        plain.retain(|letter| !letter.is_control() || matches!(letter, '\n' | '\t'));
        plain
    }

    /// An escape that outlasts its line is text. Else it would swallow all that follows.
    fn take(&mut self, letter: char, plain: &mut String) {
        if self.escape.is_empty() && letter != '\x1b' {
            return plain.push(letter);
        }
        self.escape.push(letter);
        if letter == '\n' || self.escape.len() > MAX_ESCAPE {
            self.stripper = StripBytes::new();
            return plain.extend(self.escape.drain(..));
        }
        self.stripper.strip_next(letter.encode_utf8(&mut [0; 4]).as_bytes()).for_each(drop);
        if self.stripper == StripBytes::new() {
            self.escape.clear();
        }
    }
}

#[test]
fn escapes_go_even_if_they_are_cut_in_two() {
    let mut plain = PlainText::default();
    let pieces: [&[u8]; 3] = [b"a\x1b[0;3", b"2mb\r\n\xc3", b"\xbc\xc2\x9b\x1b]0;title\x07c"];
    assert_eq!(pieces.map(|piece| plain.of(piece)).concat(), "ab\nüc");
}

#[test]
fn an_escape_without_an_end_swallows_no_line() {
    for start in ["]0;title", "P", "_", "[", "[1;"] {
        let text = PlainText::default().of(format!("\x1b{start}1\r\n2\n\x1b[1m3\n").as_bytes());
        assert_eq!(text, format!("{start}1\n2\n3\n"));
    }
}
