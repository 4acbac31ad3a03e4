//! Terminals: the operator's own, and those that stand in for one.

use std::fs::File;
use std::io;
use std::os::fd::OwnedFd;
use std::path::PathBuf;
use std::sync::Arc;
use std::thread;
use std::time::Duration;

use parking_lot::Mutex;
use rustix::process::getpgrp;
use rustix::pty::{OpenptFlags, ioctl_tiocgptpeer, openpt, ptsname, unlockpt};
use rustix::termios::{OptionalActions, Termios, tcgetattr, tcgetpgrp, tcsetattr};

use super::Console;
use crate::process::heirlooms;

const BACKGROUND_PAUSE: Duration = Duration::from_millis(200);

/// False for a shell's job in the background, which has to leave the terminal alone.
pub fn may_use_input() -> bool {
    tcgetpgrp(io::stdin()).map_or(true, |foreground| foreground == getpgrp())
}

/// Call it before starting threads. The terminal's signals then stop none of them.
pub fn keep_running_in_the_background() {
    // The call fails only if the signal is blocked already.
    [libc::SIGTTIN, libc::SIGTTOU]
        .into_iter()
        .for_each(|signal| _ = vmm_sys_util::signal::block_signal(signal));
}

#[derive(Default)]
struct Settings {
    /// The terminal's settings from before it was made raw.
    cooked: Option<Termios>,
    is_given_back: bool,
}

/// Standard input goes to the guest whenever the tenant is in the foreground. The terminal is as it
/// was once this is dropped.
pub struct Input(Arc<Mutex<Settings>>);

fn make_raw(settings: &mut Settings) {
    if let Some(mut raw) = tcgetattr(io::stdin()).ok().filter(|_| !settings.is_given_back) {
        settings.cooked.get_or_insert(raw.clone());
        raw.make_raw();
        // The call fails only if the terminal is gone.
        let _ = tcsetattr(io::stdin(), OptionalActions::Now, &raw);
    }
}

impl Input {
    pub fn start(console: Arc<Console>) -> io::Result<Self> {
        let input = Self(Arc::default());
        let settings = input.0.clone();
        thread::Builder::new().name("terminal".into()).spawn(move || {
            loop {
                if may_use_input() && heirlooms::are_ours() {
                    make_raw(&mut settings.lock());
                    // A read fails once the job has been put in the background.
                    if console.type_all(io::stdin()).is_ok() {
                        return;
                    }
                }
                thread::sleep(BACKGROUND_PAUSE);
            }
        })?;
        Ok(input)
    }
}

impl Drop for Input {
    fn drop(&mut self) {
        let mut settings = self.0.lock();
        settings.is_given_back = true;
        if let Some(cooked) = settings.cooked.as_ref().filter(|_| may_use_input()) {
            let _ = tcsetattr(io::stdin(), OptionalActions::Now, cooked);
        }
    }
}

/// A new, raw one.
pub struct Pty {
    pub ours: File,
    pub theirs: File,
    pub path: PathBuf,
}

impl Pty {
    const FLAGS: OpenptFlags =
        OpenptFlags::RDWR.union(OpenptFlags::NOCTTY).union(OpenptFlags::CLOEXEC);

    pub fn open() -> io::Result<Self> {
        Self::of(openpt(Self::FLAGS)?)
    }

    /// The operator's terminal for `--serial pty`, which keeps its name over an upgrade.
    pub fn of_serial_port() -> io::Result<Self> {
        Self::of(heirlooms::take_or_open("pty", || io::Result::Ok(openpt(Self::FLAGS)?))?)
    }

    fn of(ours: OwnedFd) -> io::Result<Self> {
        unlockpt(&ours)?;
        let theirs = ioctl_tiocgptpeer(&ours, Self::FLAGS)?;
        let mut settings = tcgetattr(&theirs)?;
        settings.make_raw();
        tcsetattr(&theirs, OptionalActions::Now, &settings)?;
        let path = ptsname(&ours, Vec::new())?.to_string_lossy().into_owned().into();
        Ok(Self { ours: ours.into(), theirs: theirs.into(), path })
    }
}
