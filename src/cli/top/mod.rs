//! `rctun top`.

mod history;
mod view;

use std::io::{self, IsTerminal};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::mpsc::{self, Receiver};
use std::thread;
use std::time::{Duration, Instant};

use ratatui::DefaultTerminal;
use ratatui::crossterm::event::{self, Event, KeyCode, KeyModifiers};
use ratatui::widgets::TableState;
use signal_hook::consts::{SIGHUP, SIGINT, SIGTERM};

use self::history::History;
use super::wait::seconds;
use super::{Exit, Failure, Outcome, select};
use crate::config::parse_interface_name;
use crate::daemon::socket;
use crate::daemon::status::Status;

const SHORTEST_INTERVAL: Duration = Duration::from_millis(100);
/// How soon a new sample or a signal is noticed.
const TICK: Duration = Duration::from_millis(50);

/// Show live rates for each peer, and for each lane (data thread)
///
/// The arrow keys scroll through the peers, `s` sorts them by rate or by name, and `q` quits.
#[derive(clap::Args)]
pub struct Args {
    /// The interface [default: the only one that is running]
    #[arg(value_name = "IFACE", value_parser = parse_interface_name)]
    interface: Option<String>,
    /// The time between samples, at least 0.1
    #[arg(long, value_name = "SECONDS", default_value = "1", value_parser = interval)]
    interval: Duration,
}

fn interval(text: &str) -> Result<Duration, &'static str> {
    Some(seconds(text)?).filter(|time| *time >= SHORTEST_INTERVAL).ok_or("the least is 0.1")
}

type Sample = (Instant, Result<Status, socket::Error>);

pub fn run(args: &Args) -> Outcome {
    if !io::stdout().is_terminal() {
        let message = "top needs a terminal; scripts can use `rctun status --json`";
        return Err(Failure::new(Exit::Usage, message));
    }
    let interface = select::interface(args.interface.as_deref())?;
    let history = History::new(socket::status(&interface)?, Instant::now());
    let samples = sample(interface, args.interval);
    let result = ratatui::try_init().and_then(|terminal| show(terminal, history, &samples));
    ratatui::restore();
    result.map_err(|error| Failure::new(Exit::Io, format!("cannot use the terminal: {error}")))
}

/// Requests the status on a thread, so that the keys work even if the daemon does not answer.
fn sample(interface: String, interval: Duration) -> Receiver<Sample> {
    let (sender, receiver) = mpsc::sync_channel(1);
    thread::spawn(move || {
        loop {
            thread::sleep(interval);
            let status = socket::status(&interface);
            if sender.send((Instant::now(), status)).is_err() {
                break;
            }
        }
    });
    receiver
}

fn show(
    mut terminal: DefaultTerminal,
    mut history: History,
    samples: &Receiver<Sample>,
) -> io::Result<()> {
    let stop = Arc::new(AtomicBool::new(false));
    // SIGHUP must be fatal, even if the parent ignored it: on a terminal that is gone, the wait for
    // a key never returns.
    signal_hook::flag::register_conditional_default(SIGHUP, Arc::new(AtomicBool::new(true)))?;
    for signal in [SIGINT, SIGTERM] {
        signal_hook::flag::register(signal, Arc::clone(&stop))?;
    }
    let (mut table, mut by_rate, mut changed) = (TableState::new(), true, true);
    while !stop.load(Ordering::Relaxed) {
        for (time, status) in samples.try_iter() {
            history.record(status.map_err(|error| error.to_string()), time);
            changed = true;
        }
        if changed {
            terminal.draw(|frame| view::draw(frame, &history, &mut table, by_rate))?;
        }
        changed = event::poll(TICK)?;
        if changed && let Event::Key(key) = event::read()? {
            match key.code {
                KeyCode::Char('q') | KeyCode::Esc => break,
                KeyCode::Char('c') if key.modifiers.contains(KeyModifiers::CONTROL) => break,
                KeyCode::Char('s') => by_rate = !by_rate,
                KeyCode::Down | KeyCode::Char('j') => table.select_next(),
                KeyCode::Up | KeyCode::Char('k') => table.select_previous(),
                KeyCode::PageDown => table.scroll_down_by(10),
                KeyCode::PageUp => table.scroll_up_by(10),
                _ => {}
            }
        }
    }
    Ok(())
}
