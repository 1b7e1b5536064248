//! What `rctun bench --json` prints.

use std::net::IpAddr;
use std::time::Duration;

use serde::Serialize;

use super::protocol::Flow;
use crate::fabric::Device;

#[derive(Debug, Serialize)]
pub struct Report {
    pub server: IpAddr,
    pub seconds: f64,
    pub streams: u8,
    pub paths: Vec<Row>,
    /// On the client's host, if the tunnel was among the paths.
    pub encryption: Option<super::CipherCost>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, clap::ValueEnum)]
#[serde(rename_all = "snake_case")]
pub enum Path {
    /// SENDs on a bare queue pair
    Rdma,
    /// TCP through rctun
    Tunnel,
    /// TCP on the underlay: IPoIB or Ethernet
    Tcp,
}

#[derive(Debug, Serialize)]
pub struct Row {
    pub path: Path,
    pub address: Option<IpAddr>,
    /// The client's RDMA device or interface.
    pub via: Option<String>,
    /// Whether `via` is an RDMA device that the CPU emulates.
    pub software_device: bool,
    pub send: Option<Throughput>,
    pub receive: Option<Throughput>,
    pub round_trip: Option<Latency>,
    /// Why the figures that are missing could not be measured.
    pub error: Option<String>,
}

/// As the receiving side counted it.
#[derive(Clone, Copy, Debug, Serialize)]
pub struct Throughput {
    pub bits_per_second: f64,
    pub bytes: u64,
    pub seconds: f64,
    /// Cores busy on the client's host, counting all processes and the kernel.
    pub client_cores: Option<f64>,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
pub struct Latency {
    pub median_micros: f64,
    pub p99_micros: f64,
    pub count: usize,
}

impl Path {
    pub const ALL: [Self; 3] = [Self::Rdma, Self::Tunnel, Self::Tcp];
}

impl Row {
    pub fn new(path: Path) -> Self {
        Self {
            path,
            address: None,
            via: None,
            software_device: false,
            send: None,
            receive: None,
            round_trip: None,
            error: None,
        }
    }

    pub(super) fn set_device(&mut self, device: &Device) {
        self.via = Some(format!("{} ({})", device.name, device.kind));
        // Only a card has a parent on a bus.
        let directory = std::path::Path::new("/sys/class/infiniband").join(&device.name);
        self.software_device = !directory.join("device").exists();
    }
}

impl Throughput {
    pub(super) fn new(flow: Flow, client_cores: Option<f64>) -> Self {
        let seconds = flow.elapsed.max(Duration::from_nanos(1)).as_secs_f64();
        let bits_per_second = flow.bytes as f64 * 8.0 / seconds;
        Self { bits_per_second, bytes: flow.bytes, seconds, client_cores }
    }
}

impl Latency {
    pub(super) fn new(mut times: Vec<Duration>) -> Option<Self> {
        times.sort_unstable();
        let count = times.len();
        let at = |percent: usize| {
            let rank = (count * percent).div_ceil(100).checked_sub(1)?;
            Some(times[rank].as_nanos() as f64 / 1000.0)
        };
        Some(Self { median_micros: at(50)?, p99_micros: at(99)?, count })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn percentiles_are_by_nearest_rank() {
        let of = |count| Latency::new((1..=count).rev().map(Duration::from_micros).collect());
        assert_eq!(of(200), Some(Latency { median_micros: 100.0, p99_micros: 198.0, count: 200 }));
        assert_eq!(of(1), Some(Latency { median_micros: 1.0, p99_micros: 1.0, count: 1 }));
        assert_eq!(of(0), None);
    }

    #[test]
    fn throughput_is_in_bits() {
        let flow = Flow { bytes: 500, elapsed: Duration::from_secs(2) };
        assert_eq!(Throughput::new(flow, None).bits_per_second, 2000.0);
    }
}
