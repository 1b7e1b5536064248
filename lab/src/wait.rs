//! Waiting for a condition, or for several things at once.

use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};

/// The default deadline: long enough for an emulated guest on a busy machine.
pub const PATIENCE: Duration = Duration::from_secs(90);

/// Repeats `attempt` until it succeeds, for at most [`PATIENCE`].
pub fn eventually<T>(what: &str, attempt: impl FnMut() -> Result<T>) -> Result<T> {
    eventually_within(PATIENCE, what, attempt)
}

/// Repeats `attempt` until it succeeds, and gives its last error once `limit` has passed.
pub fn eventually_within<T>(
    limit: Duration,
    what: &str,
    mut attempt: impl FnMut() -> Result<T>,
) -> Result<T> {
    let start = Instant::now();
    loop {
        let began = Instant::now();
        match attempt() {
            Err(_) if start.elapsed() < limit => {
                // Asking takes a guest's one processor, which whatever is awaited needs too.
                let pause = began.elapsed().max(start.elapsed() / 8);
                thread::sleep(pause.clamp(SHORTEST_PAUSE, LONGEST_PAUSE));
            }
            result => return result.with_context(|| format!("waited {limit:?} for {what}")),
        }
    }
}

const SHORTEST_PAUSE: Duration = Duration::from_millis(10);
const LONGEST_PAUSE: Duration = Duration::from_secs(1);

/// Runs `work` on every item, a thread each.
pub fn in_parallel<I: Send, T: Send>(
    items: impl IntoIterator<Item = I>,
    work: impl Fn(I) -> Result<T> + Sync,
) -> Result<Vec<T>> {
    thread::scope(|scope| {
        let work = &work;
        let threads: Vec<_> =
            items.into_iter().map(|item| scope.spawn(move || work(item))).collect();
        threads
            .into_iter()
            .map(|thread| thread.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic)))
            .collect()
    })
}
