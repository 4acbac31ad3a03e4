//! A console's bytes without what would steer a terminal.

use anstream::adapter::StripBytes;
use encoding_rs::{Decoder, UTF_8};

/// It takes a stream in pieces, which may end within a character or an escape.
pub struct PlainText(Decoder, StripBytes);

impl Default for PlainText {
    fn default() -> Self {
        Self(UTF_8.new_decoder_without_bom_handling(), StripBytes::new())
    }
}

impl PlainText {
    pub fn of(&mut self, bytes: &[u8]) -> String {
        let mut text =
            String::with_capacity(self.0.max_utf8_buffer_length(bytes.len()).unwrap_or(0));
        let _ = self.0.decode_to_string(bytes, &mut text, false);
        let stripped = Vec::from_iter(self.1.strip_next(text.as_bytes()).flatten().copied());
        String::from_utf8_lossy(&stripped)
            .chars()
            .filter(|letter| !letter.is_control() || matches!(letter, '\n' | '\t'))
            .collect()
    }
}

#[test]
fn escapes_go_even_if_they_are_cut_in_two() {
    let mut plain = PlainText::default();
    let pieces: [&[u8]; 3] = [b"a\x1b[0;3", b"2mb\r\n\xc3", b"\xbc\xc2\x9b\x1b]0;title\x07c"];
    assert_eq!(pieces.map(|piece| plain.of(piece)).concat(), "ab\nüc");
}
