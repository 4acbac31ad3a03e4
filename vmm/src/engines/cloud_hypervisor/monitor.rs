//! cloud-hypervisor's event monitor, from which the guest's life is known. A caller's own gets a copy.

use std::fs::File;
use std::io::Write;
use std::os::fd::RawFd;
use std::os::unix::fs::FileTypeExt;
use std::path::PathBuf;

use anyhow::{Context, bail};
use ringfence_backend::iommu::Crash;
use ringfence_policies::options;
use rustix::fs::{OFlags, fcntl_setfl};
use serde_json::{Deserializer, Value};

use crate::config::EngineFlags;
use crate::process::descriptors::adopt;

const MAX_EVENT: usize = 64 << 10;

#[derive(Debug, PartialEq, Eq)]
pub enum Happening {
    Boot,
    Reset,
    PowerOff,
    Still(bool),
    Crash(Crash),
}

/// The value of `--event-monitor`. Returns the file, and its path if this has made it.
pub fn open_callers(text: &str) -> anyhow::Result<(File, Option<PathBuf>)> {
    let open = || match options::pairs(text)?[..] {
        [pair] if pair.key == "fd" => {
            Ok((adopt(pair.number(3..=i32::MAX as u32)? as RawFd)?.into(), None))
        }
        [pair] if pair.key == "path" => {
            let made = Some(PathBuf::from(pair.value)).filter(|path| !path.exists());
            let file = File::options().write(true).create(true).truncate(false).open(pair.value);
            Ok((file.with_context(|| format!("cannot open {}", pair.value))?, made))
        }
        _ => bail!("give path= or fd="),
    };
    open().context("--event-monitor")
}

/// The named pipe of `--event-monitor`, if it is one.
pub fn callers_pipe(flags: &EngineFlags) -> Option<PathBuf> {
    let path = PathBuf::from(flags.values("--event-monitor").last()?.text("path")?);
    path.metadata().ok()?.file_type().is_fifo().then_some(path)
}

/// libvirt waits until its pipe has a writer, so this comes before anything that can fail.
pub fn answer_callers_pipe(flags: &EngineFlags) -> Option<File> {
    File::options().write(true).open(callers_pipe(flags)?).ok()
}

#[derive(Default)]
pub struct Monitor {
    unread: Vec<u8>,
    callers: Option<File>,
    /// The crashes that this boot has reported. A guest can repeat them without end.
    crashes: Vec<&'static Happening>,
}

fn happenings_in(event: &Value) -> &'static [Happening] {
    match (
        event["source"].as_str().unwrap_or_default(),
        event["event"].as_str().unwrap_or_default(),
    ) {
        ("vm", "booted" | "rebooted") => &[Happening::Boot],
        ("vm", "restored") => &[Happening::Boot, Happening::Still(true)],
        ("vm", "rebooting") => &[Happening::Reset],
        ("vm", "shutdown") => &[Happening::PowerOff],
        ("vm", "paused") => &[Happening::Still(true)],
        ("vm", "resumed") => &[Happening::Still(false)],
        ("guest", "panic") if event["properties"]["event"] == "panic" => {
            &[Happening::Crash(Crash::Panic)]
        }
        ("guest", "panic") if event["properties"]["event"] == "crash_loaded" => {
            &[Happening::Crash(Crash::Dump)]
        }
        _ => &[],
    }
}

impl Monitor {
    /// Empties the caller's file, and later drops what that has no room for. cloud-hypervisor does the same.
    pub fn new(callers: Option<File>) -> std::io::Result<Self> {
        if let Some(file) = &callers {
            fcntl_setfl(file, OFlags::NONBLOCK)?;
            // Only a regular file can be emptied.
            let _ = file.set_len(0);
        }
        Ok(Self { callers, ..Self::default() })
    }

    pub fn read(&mut self, bytes: &[u8]) -> Vec<&'static Happening> {
        self.unread.extend(bytes);
        let mut events = Deserializer::from_slice(&self.unread).into_iter::<Value>();
        let (mut happenings, mut whole) = (Vec::new(), 0);
        while let Some(event) = events.next() {
            match event {
                Ok(event) => {
                    let found = happenings_in(&event);
                    if found.contains(&Happening::Boot) {
                        self.crashes.clear();
                    }
                    if event["source"] != "guest"
                        || found.iter().any(|it| !self.crashes.contains(&it))
                    {
                        self.crashes.extend(found.iter().filter(|_| event["source"] == "guest"));
                        let text = [self.unread[whole..events.byte_offset()].trim_ascii(), b"\n\n"]
                            .concat();
                        self.callers.iter_mut().for_each(|file| _ = file.write_all(&text));
                    }
                    happenings.extend(found);
                }
                Err(error) if error.is_eof() && self.unread.len() < MAX_EVENT => break,
                Err(_) => whole = self.unread.len(),
            }
            whole = whole.max(events.byte_offset());
        }
        self.unread.drain(..whole);
        happenings
    }
}

#[test]
fn events_are_read_in_any_pieces_and_after_garbage() {
    let text = "{\n \"source\": \"vm\",\n \"event\": \"rebooting\"\n}\n\n".repeat(2);
    for size in [1, 7, 1000] {
        let mut monitor = Monitor::default();
        assert!(monitor.read(b"}{").is_empty());
        let read = text.as_bytes().chunks(size).flat_map(|piece| monitor.read(piece));
        assert_eq!(Vec::from_iter(read), [&Happening::Reset; 2]);
    }
}

#[test]
fn the_caller_gets_each_event_as_it_was_but_a_panic_only_once_in_a_boot() {
    let boot = "{\n  \"source\": \"vm\", \"event\": \"booted\"}\n\n";
    let panic = concat!(
        r#"{"source": "guest", "event": "panic", "properties": {"event": "panic"}}"#,
        "\n\n"
    );
    let file = tempfile::NamedTempFile::new().unwrap();
    Monitor::new(file.reopen().ok())
        .unwrap()
        .read([boot, panic, panic, boot, panic].concat().as_bytes());
    assert_eq!(std::fs::read_to_string(&file).unwrap(), [boot, panic].concat().repeat(2));
}
