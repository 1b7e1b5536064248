//! Rates, from the differences between samples.

use std::collections::{HashMap, VecDeque};
use std::time::Instant;

use crate::daemon::status::{Status, Traffic};

/// Enough samples for a graph across a wide terminal.
const TOTAL_SAMPLES: usize = 512;
/// The samples in the graph of one row.
pub const ROW_SAMPLES: usize = 48;

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Rates {
    pub rx_bits: f64,
    pub tx_bits: f64,
    pub rx_packets: f64,
    pub tx_packets: f64,
}

impl Rates {
    pub fn bits(&self) -> f64 {
        self.rx_bits + self.tx_bits
    }
}

/// The rates of one counter set, the newest first.
#[derive(Default)]
pub struct Series {
    counters: Option<Traffic>,
    pub rates: VecDeque<Rates>,
}

impl Series {
    pub fn latest(&self) -> Rates {
        self.rates.front().copied().unwrap_or_default()
    }

    fn record(&mut self, now: Traffic, seconds: f64, keep: usize) {
        let Some(then) = self.counters.replace(now) else { return };
        // A counter decreases when the daemon restarts, which gives a rate of 0.
        let rate = |now: u64, then| now.saturating_sub(then) as f64 / seconds;
        self.rates.truncate(keep - 1);
        self.rates.push_front(Rates {
            rx_bits: 8.0 * rate(now.rx_bytes, then.rx_bytes),
            tx_bits: 8.0 * rate(now.tx_bytes, then.tx_bytes),
            rx_packets: rate(now.rx_packets, then.rx_packets),
            tx_packets: rate(now.tx_packets, then.tx_packets),
        });
    }
}

pub struct History {
    /// The latest status received.
    pub status: Status,
    /// The error of the latest request, if it failed.
    pub error: Option<String>,
    pub total: Series,
    pub lanes: Vec<Series>,
    pub peers: HashMap<String, Series>,
    time: Instant,
}

impl History {
    pub fn new(status: Status, time: Instant) -> Self {
        let (total, lanes, peers) = Default::default();
        let mut history =
            Self { status: Status::default(), error: None, total, lanes, peers, time };
        history.record(Ok(status), time);
        history
    }

    pub fn record(&mut self, sample: Result<Status, String>, time: Instant) {
        self.error = sample.as_ref().err().cloned();
        let Ok(status) = sample else { return };
        let seconds = time.duration_since(std::mem::replace(&mut self.time, time)).as_secs_f64();

        let mut total = Traffic::default();
        self.lanes.resize_with(status.lanes.len(), Series::default);
        for (series, lane) in self.lanes.iter_mut().zip(&status.lanes) {
            series.record(lane.traffic, seconds, ROW_SAMPLES);
            total.rx_bytes += lane.traffic.rx_bytes;
            total.tx_bytes += lane.traffic.tx_bytes;
            total.rx_packets += lane.traffic.rx_packets;
            total.tx_packets += lane.traffic.tx_packets;
        }
        self.total.record(total, seconds, TOTAL_SAMPLES);

        let mut earlier = std::mem::take(&mut self.peers);
        for peer in &status.peers {
            let mut series = earlier.remove(&peer.name).unwrap_or_default();
            series.record(peer.traffic, seconds, ROW_SAMPLES);
            self.peers.insert(peer.name.clone(), series);
        }
        self.status = status;
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::*;
    use crate::daemon::status::{Lane, Peer};

    #[test]
    fn rates_span_a_missed_sample_and_survive_a_restart() {
        let status = |tx_bytes| {
            let traffic = Traffic { tx_bytes, ..Traffic::default() };
            let lanes = vec![Lane { traffic, ..Lane::default() }; 2];
            Status { lanes, peers: vec![Peer { traffic, ..Peer::default() }], ..Status::default() }
        };
        let start = Instant::now();
        let at = |seconds| start + Duration::from_secs(seconds);
        let mut history = History::new(status(5000), start);
        assert_eq!(history.total.latest(), Rates::default());
        history.record(Err("no answer".into()), at(1));
        history.record(Ok(status(7000)), at(2));
        assert_eq!(history.peers[""].latest().tx_bits, 8000.0);
        assert_eq!((history.total.latest().tx_bits, &history.error), (16_000.0, &None));
        history.record(Ok(status(10)), at(3));
        assert_eq!(history.total.latest(), Rates::default());
    }
}
