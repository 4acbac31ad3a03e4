//! `ringfence top`.

use std::cmp::Reverse;
use std::io::{self, IsTerminal, Write};
use std::time::Duration;

use clap::Args;
use crossterm::event::{self, Event, KeyCode, KeyModifiers};
use crossterm::{cursor, execute, queue, style, terminal};

use super::list::{self, Answers};
use super::output::{Output, mebibytes};
use crate::api::{TenantStatus, client};
use crate::config::Label;
use crate::process::outcome::Ending;
use crate::process::threads;

const INTERVAL: Duration = Duration::from_secs(1);

/// Watch the tenants, the busiest first; q ends it
///
/// Without a terminal, or with --json, it prints once a second.
#[derive(Args)]
#[command(after_help = "Example:\n  ringfence top --label tier=web")]
pub struct Top {
    /// Only those with this label: key=value
    #[arg(long)]
    label: Vec<Label>,
    /// End after this many updates
    #[arg(long)]
    count: Option<u32>,
}

/// The terminal is as it was once this is dropped.
struct Screen;

impl Screen {
    fn take() -> io::Result<Self> {
        terminal::enable_raw_mode()?;
        let screen = Self;
        execute!(io::stdout(), terminal::EnterAlternateScreen, cursor::Hide).map(|()| screen)
    }

    fn draw(&self, answers: &Answers) -> io::Result<()> {
        let running = answers.iter().filter_map(|(_, answer)| answer.as_ref().ok());
        let sum = |bytes: fn(&TenantStatus) -> u64| mebibytes(running.clone().map(bytes).sum());
        let promised = sum(|it| it.memory_bytes);
        let resident = sum(|it| it.host_memory.map_or(0, |it| it.resident_bytes));
        let pinned = sum(|it| it.protection.pinned_bytes);
        let text = format!(
            "tenants: {}, RAM: {promised}, resident: {resident}, pinned: {pinned}; q ends this\n\n{}",
            answers.len(),
            list::as_table(answers)
        );
        let size = terminal::size().ok().filter(|(columns, rows)| *columns > 0 && *rows > 0);
        let ((columns, rows), mut out) = (size.unwrap_or((80, 24)), io::stdout().lock());
        for (row, line) in (0..rows).zip(text.lines()) {
            let line: String = line.chars().take(columns.into()).collect();
            let clear = terminal::Clear(terminal::ClearType::FromCursorDown);
            queue!(out, cursor::MoveTo(0, row), clear, style::Print(line))?;
        }
        out.flush()
    }

    /// Waits out the interval, unless something happens. Returns whether to go on.
    fn wait(&self) -> io::Result<bool> {
        let Some(Event::Key(key)) = event::poll(INTERVAL)?.then(event::read).transpose()? else {
            return Ok(true);
        };
        let is_interrupt = key.code == KeyCode::Char('c') && key.modifiers == KeyModifiers::CONTROL;
        Ok(!is_interrupt && !matches!(key.code, KeyCode::Char('q') | KeyCode::Esc))
    }
}

impl Drop for Screen {
    fn drop(&mut self) {
        // Nothing more can be done for a terminal that has gone.
        let _ = execute!(io::stdout(), cursor::Show, terminal::LeaveAlternateScreen);
        let _ = terminal::disable_raw_mode();
    }
}

impl Top {
    pub fn execute(self, output: Output) -> anyhow::Result<Ending> {
        let runtime = threads::runtime()?;
        let is_live = !output.json && io::stdout().is_terminal() && io::stdin().is_terminal();
        let screen = is_live.then(Screen::take).transpose()?;
        for update in 1.. {
            let mut answers = runtime.block_on(client::survey(client::PATIENCE_AMONG_MANY))?;
            list::keep_labelled(&mut answers, &self.label);
            answers.sort_by_key(|(_, answer)| {
                answer.as_ref().ok().map(|it| Reverse(it.exits_per_second))
            });
            match &screen {
                Some(screen) => screen.draw(&answers)?,
                None if output.json => output.line(&list::as_json(&answers), String::new)?,
                None => writeln!(io::stdout(), "{}\n", list::as_table(&answers))?,
            }
            match &screen {
                _ if self.count.is_some_and(|count| update >= count) => break,
                Some(screen) if !screen.wait()? => break,
                Some(_) => {}
                None => std::thread::sleep(INTERVAL),
            }
        }
        Ok(Ending::Done)
    }
}
