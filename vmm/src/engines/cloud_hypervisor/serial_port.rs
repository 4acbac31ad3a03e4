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
    output: Arc<Spool>,
    _outlet: Attached,
}

pub struct SerialPort {
    console: Arc<Console>,
    /// `None` while no VM has its port here.
    taken: Mutex<Option<Taken>>,
    /// One thread reads our standard input for all VMs.
    input: Mutex<Option<Input>>,
}

impl SerialPort {
    pub fn new(console: Arc<Console>) -> Self {
        Self { console, taken: None.into(), input: None.into() }
    }

    pub fn print(&self, bytes: &[u8]) {
        self.console.print(bytes);
        self.taken.lock().iter().for_each(|taken| taken.output.append(bytes));
    }

    pub fn is_taken(&self) -> bool {
        self.taken.lock().is_some()
    }

    fn connect(&self, given: Value, outlet: Outlet) -> io::Result<()> {
        let (output, mut input) = (Arc::new(Spool::default()), self.input.lock());
        let _outlet = match outlet {
            Outlet::Tty if input.is_some() => outlet.follow(&output)?,
            Outlet::Tty => {
                *input = Some(Input::start(self.console.clone())?);
                outlet.follow(&output)?
            }
            _ => outlet.attach_to(output.clone(), &self.console)?,
        };
        *self.taken.lock() = Some(Taken { given, output, _outlet });
        Ok(())
    }

    /// Serves the port of the VM on the command line.
    pub fn serve(&self, mode: &SerialMode, outlet: Outlet) -> io::Result<()> {
        let given = match (mode, &outlet) {
            (SerialMode::File(path), _) => {
                json!({ "mode": "File", "file": path.to_string_lossy() })
            }
            (SerialMode::Socket(path), _) => {
                json!({ "mode": "Socket", "socket": path.to_string_lossy() })
            }
            (_, Outlet::Pty(pty)) => json!({ "mode": "Pty", "file": pty.path }),
            (_, Outlet::Tty) => json!({ "mode": "Tty" }),
            _ => json!({ "mode": "Null" }),
        };
        self.connect(given, outlet)
    }

    /// Serves the port of a client's VM, and changes its `ConsoleConfig` to lead here.
    pub fn take(&self, serial: &mut Value, outlet: Outlet) -> io::Result<()> {
        let given = std::mem::replace(serial, json!({ "mode": "Tty" }));
        self.connect(if given.is_null() { json!({ "mode": "Null" }) } else { given }, outlet)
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
