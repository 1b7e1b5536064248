//! Standard error. A daemon writes it from a thread of its own, so that a stalled reader causes
//! dropped lines but blocks no other thread.

use std::io::{self, Write};
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{OnceLock, mpsc};
use std::time::{Duration, Instant};

/// The most lines that wait for the reader.
const QUEUE_LINES: usize = 4096;
/// How long a process that is ending waits for the reader.
const FLUSH_TIMEOUT: Duration = Duration::from_millis(500);

static QUEUE: OnceLock<mpsc::SyncSender<String>> = OnceLock::new();
static UNWRITTEN: AtomicU64 = AtomicU64::new(0);
static DROPPED: AtomicU64 = AtomicU64::new(0);

/// From now on, [`write`] never waits.
pub fn start_writer() -> io::Result<()> {
    let (queue, lines) = mpsc::sync_channel::<String>(QUEUE_LINES);
    let mut reported = 0;
    let write_all = move || {
        for line in lines {
            write_now(&line);
            if UNWRITTEN.fetch_sub(1, Relaxed) == 1 && dropped_lines() > reported {
                let count = dropped_lines() - reported;
                reported += count;
                log::warn!("{count} log lines were dropped, because they were not read in time");
            }
        }
    };
    std::thread::Builder::new().name("log".into()).spawn(write_all)?;
    QUEUE.get_or_init(|| queue);
    Ok(())
}

pub fn write(line: String) {
    let Some(queue) = QUEUE.get() else { return write_now(&line) };
    UNWRITTEN.fetch_add(1, Relaxed);
    if queue.try_send(line).is_err() {
        UNWRITTEN.fetch_sub(1, Relaxed);
        DROPPED.fetch_add(1, Relaxed);
    }
}

fn write_now(line: &str) {
    // There is nowhere left to report a failure.
    let _ = anstream::stderr().write_all(line.as_bytes());
}

pub fn dropped_lines() -> u64 {
    DROPPED.load(Relaxed)
}

/// Waits a moment for the queued lines to be written.
pub fn flush() {
    let deadline = Instant::now() + FLUSH_TIMEOUT;
    while UNWRITTEN.load(Relaxed) > 0 && Instant::now() < deadline {
        std::thread::sleep(Duration::from_millis(1));
    }
}
