//! A limit on how often something may happen.

use std::time::{Duration, Instant};

/// One event for each `interval`, after up to `burst` at once.
#[derive(Clone, Copy, Debug)]
pub struct Rate {
    interval: Duration,
    burst: u32,
}

impl Rate {
    pub const fn per_second(events: u64, burst: u32) -> Self {
        Self { interval: Duration::from_nanos(1_000_000_000 / events), burst }
    }
}

#[derive(Clone, Copy, Debug)]
pub struct TokenBucket {
    interval: Duration,
    /// How long the tokens after the first take to come.
    fill_time: Duration,
    next_token: Instant,
}

impl TokenBucket {
    /// A full bucket.
    pub fn new(Rate { interval, burst }: Rate, now: Instant) -> Self {
        let fill_time = interval * (burst - 1);
        Self { interval, fill_time, next_token: now - fill_time }
    }

    /// The time from which the bucket has a token.
    pub fn next_token(&self) -> Instant {
        self.next_token
    }

    /// Takes a token, and returns whether there was one.
    #[inline]
    pub fn take(&mut self, now: Instant) -> bool {
        let has_token = now >= self.next_token;
        if has_token {
            self.next_token = self.next_token.max(now - self.fill_time) + self.interval;
        }
        has_token
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_bucket_allows_a_burst_and_then_its_rate() {
        let start = Instant::now();
        let mut bucket = TokenBucket::new(Rate::per_second(1000, 50), start);
        let mut allowed = |millis| {
            (0..500).filter(|_| bucket.take(start + Duration::from_millis(millis))).count()
        };
        assert_eq!([allowed(0), allowed(0), allowed(7), allowed(60_000)], [50, 0, 7, 50]);
    }
}
