//! What a console's lines say of the guest's fate. A kernel without a driver for it has no other
//! way to tell of a panic.

use super::PlainText;

const PANIC: &str = "Kernel panic - not syncing: ";
/// Linux's last line, unless it goes on to reboot.
const LAST_WORDS: &str = "---[ end Kernel panic - not syncing: ";
/// A kernel starts by printing its command line, and only kdump's has this word there.
const COMMAND_LINE: &str = "Command line: ";
const DUMP: &str = "elfcorehdr=";
const ORDERLY_END: &str = "reboot: ";
const EXIT_CODE: &str = "ringfence-exit=";
const MAX_LINE: usize = 1024;
/// No panic prints more than this after its first line.
const PANIC_BYTES: usize = 64 << 10;

#[derive(Default)]
pub struct Clues {
    line: Vec<u8>,
    /// A panic's message, and the number of bytes since.
    panic: Option<(String, usize)>,
    has_said_last_words: bool,
    has_said_goodbye: bool,
    /// kdump's kernel has started right after a panic. One that goes on after its own end was only
    /// an old log.
    pub is_in_kdump: bool,
    pub exit_code: Option<u8>,
}

/// Strips the time and the caller that the kernel puts in front of a line.
fn message_of(line: &str) -> &str {
    line.strip_prefix('[')
        .and_then(|rest| rest.split_once(']'))
        .map_or(line, |(_, rest)| message_of(rest))
        .trim()
}

impl Clues {
    pub fn read(&mut self, bytes: &[u8]) {
        for &byte in bytes {
            self.panic.iter_mut().for_each(|(_, since)| *since += 1);
            match byte {
                b'\n' => self.end_line(),
                b'\r' => {}
                _ if self.line.len() < MAX_LINE => self.line.push(byte),
                _ => {}
            }
        }
    }

    fn end_line(&mut self) {
        self.line.push(b'\n');
        let line = PlainText::default().of(&std::mem::take(&mut self.line));
        let message = message_of(&line);
        if message.is_empty() {
            return;
        }
        let is_kdumps = message.starts_with(COMMAND_LINE) && message.contains(DUMP);
        self.is_in_kdump |= is_kdumps && self.panic().is_some() && !self.has_said_last_words;
        // Linux has two such lines for a reboot.
        let says_goodbye = message.starts_with(ORDERLY_END);
        self.is_in_kdump &= says_goodbye || !self.has_said_goodbye;
        (self.has_said_goodbye, self.has_said_last_words) =
            (says_goodbye, message.starts_with(LAST_WORDS));
        if let Some((_, cause)) = message.split_once(PANIC) {
            self.panic = Some((cause.trim_end_matches(" ]---").into(), 0));
        } else if says_goodbye {
            self.panic = None;
        } else if let Some((_, code)) = message.rsplit_once(EXIT_CODE) {
            self.exit_code = code.parse().ok().or(self.exit_code);
        }
    }

    /// The message of one that the console has shown lately.
    pub fn panic(&self) -> Option<&str> {
        self.panic.as_ref().filter(|(_, since)| *since < PANIC_BYTES).map(|(cause, _)| &**cause)
    }

    pub fn ends_in_a_panic(&self) -> bool {
        self.has_said_last_words && self.line.is_empty()
    }
}

#[test]
fn an_old_panic_that_someone_prints_is_none_after_a_prompt_and_an_orderly_reboot() {
    let mut clues = Clues::default();
    clues.read(
        b"[  1.5][ T1] ---[ end Kernel panic - not syncing: VFS: Unable to mount root fs ]---\r\n",
    );
    assert_eq!(
        (clues.panic(), clues.ends_in_a_panic()),
        (Some("VFS: Unable to mount root fs"), true)
    );
    clues.read(b"# ");
    assert!(!clues.ends_in_a_panic());
    clues.read(b"\n[  9.0] reboot: Restarting system\r\n");
    assert_eq!((clues.panic(), clues.ends_in_a_panic()), (None, false));
}

#[test]
fn the_last_exit_code_that_is_one_counts() {
    let mut clues = Clues::default();
    clues.read(b"ringfence-exit=0\nlogin: [ 3.0] ringfence-exit=7\r\nringfence-exit=256\necho ringfence-exit=$?\n");
    assert_eq!(clues.exit_code, Some(7));
}

#[test]
fn only_kdumps_own_start_after_a_panic_counts_and_only_until_the_console_outlives_it() {
    let mut clues = Clues::default();
    clues.read(b"[ 5.0] Kernel panic - not syncing: x\nLinux version 6\n");
    clues.read(b"[ 0.0] Linux version 6\n[ 0.0] Command line: quiet\n");
    assert!(!clues.is_in_kdump);
    clues.read(b"[ 0.0] Command line: elfcorehdr=0x2f000000\n");
    clues.read(b"[ 9.0] reboot: Restarting system\n[ 9.0] reboot: machine restart\n");
    assert!(clues.is_in_kdump);
    clues.read(b"# ls\n");
    assert!(!clues.is_in_kdump);
}
