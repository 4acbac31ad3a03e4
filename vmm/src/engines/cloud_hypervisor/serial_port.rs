//! The serial port on cloud-hypervisor's standard input and output, as an API client sees it. The client
//! gives and reads the port's mode as if ringfence were not in between.

use std::io;
use std::sync::Arc;

use parking_lot::Mutex;
use serde_json::{Value, json};

use crate::config::SerialMode;
use crate::tenant::console::terminal::Input;
use crate::tenant::console::{Attached, Console, Outlet, Spool};

struct Taken {
    /// The `ConsoleConfig` that the client knows.
    given: Value,
    /// Where a client's VM has its output go. That of the launch has the console's own outlet.
    copy: Option<(Arc<Spool>, Attached)>,
}

pub struct SerialPort {
    console: Arc<Console>,
    /// `None` while no VM has its port here.
    taken: Mutex<Option<Taken>>,
    input: Mutex<Option<Input>>,
}

impl SerialPort {
    /// `mode` is that of the VM on the command line, if there is one.
    pub fn new(console: Arc<Console>, mode: Option<&SerialMode>) -> Self {
        let given = mode.map(|mode| match mode {
            SerialMode::File(path) => json!({ "mode": "File", "file": path.to_string_lossy() }),
            SerialMode::Socket(path) => {
                json!({ "mode": "Socket", "socket": path.to_string_lossy() })
            }
            SerialMode::Pty => json!({ "mode": "Pty", "file": console.pty.get() }),
            SerialMode::Tty => json!({ "mode": "Tty" }),
            SerialMode::Null | SerialMode::Off => json!({ "mode": "Null" }),
        });
        Self {
            console,
            taken: given.map(|given| Taken { given, copy: None }).into(),
            input: None.into(),
        }
    }

    pub fn print(&self, bytes: &[u8]) {
        self.console.print(bytes);
        self.taken.lock().iter().flat_map(|it| &it.copy).for_each(|(spool, _)| spool.append(bytes));
    }

    pub fn is_taken(&self) -> bool {
        self.taken.lock().is_some()
    }

    /// Puts a client's port here, and sends its output on to the outlet.
    pub fn take(&self, serial: &mut Value, outlet: Outlet) -> io::Result<()> {
        let mut input = self.input.lock();
        if matches!(outlet, Outlet::Tty) && input.is_none() {
            *input = Some(Input::start(self.console.clone())?);
        }
        let spool = Arc::new(Spool::default());
        let copy = Some((spool.clone(), outlet.follow(&spool)?));
        let given = std::mem::replace(serial, json!({ "mode": "Tty" }));
        let given = if given.is_null() { json!({ "mode": "Null" }) } else { given };
        *self.taken.lock() = Some(Taken { given, copy });
        Ok(())
    }

    /// The file that the port's output goes to.
    pub fn log(&self) -> Option<String> {
        let taken = self.taken.lock();
        let given = &taken.as_ref()?.given;
        given["file"].as_str().filter(|_| given["mode"] == "File").map(Into::into)
    }

    /// Puts the client's mode back into cloud-hypervisor's `ConsoleConfig`.
    pub fn show(&self, serial: &mut Value) {
        for (key, value) in self.taken.lock().iter().flat_map(|it| it.given.as_object()).flatten() {
            serial[key] = value.clone();
        }
    }

    /// Gives the terminal its settings back.
    pub fn finish(&self) {
        self.input.lock().take();
    }

    /// Lets go of the outlet, unless cloud-hypervisor's `ConsoleConfig` still has the port here.
    pub fn keep_only(&self, serial: &Value) {
        // Passing the last of the output on takes time, in which the guest's printing must not wait.
        let _gone = self.taken.lock().take_if(|_| serial["mode"] != "Tty");
    }
}
