//! What sysfs says of a card's PCIe link.

use std::fmt;
use std::path::Path;

use super::sysfs::{number, read};

/// Transfers per second and lane, the generation, and the share of them that is payload: the line
/// coding times the packet overhead, which was larger with the older systems' 128-byte payloads.
const GENERATIONS: [(f64, &str, f64); 6] = [
    (2.5, "1.0", 0.8 * 0.75),
    (5.0, "2.0", 0.8 * 0.75),
    (8.0, "3.0", 128.0 / 130.0 * 0.85),
    (16.0, "4.0", 128.0 / 130.0 * 0.85),
    (32.0, "5.0", 128.0 / 130.0 * 0.85),
    (64.0, "6.0", 236.0 / 256.0 * 0.9),
];

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Link {
    generation: usize,
    width: u8,
}

impl Link {
    /// `which` is `current` or `max`.
    fn read(function: &Path, which: &str) -> Option<Self> {
        let speed = read(function.join(format!("{which}_link_speed")))?;
        let speed: f64 = speed.split(' ').next()?.parse().ok()?;
        let generation = GENERATIONS.iter().position(|(rate, ..)| *rate == speed)?;
        let width = number(function.join(format!("{which}_link_width")))?;
        (1..=32).contains(&width).then_some(Self { generation, width })
    }

    /// Gbit/s of payload in each direction.
    pub fn capacity(self) -> f64 {
        let (rate, _, payload) = GENERATIONS[self.generation];
        rate * payload * f64::from(self.width)
    }

    /// The fastest link that both ends support.
    pub fn negotiate(self, other: Self) -> Self {
        let generation = self.generation.min(other.generation);
        Self { generation, width: self.width.min(other.width) }
    }
}

impl fmt::Display for Link {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "PCIe {} x{}", GENERATIONS[self.generation].1, self.width)
    }
}

#[derive(Debug)]
pub struct Pcie {
    pub trained: Link,
    pub card: Option<Link>,
    pub slot: Option<Link>,
    /// The slowest link between the card and the CPU. It may be that of a switch or a chipset.
    pub narrowest: Link,
}

impl Pcie {
    pub fn read(function: &Path) -> Option<Self> {
        // A virtual function has no link of its own.
        let function = function.join("physfn").canonicalize().unwrap_or(function.to_owned());
        let trained = Link::read(&function, "current")?;
        let upstream = function.ancestors().filter_map(|bridge| Link::read(bridge, "current"));
        Some(Self {
            trained,
            card: Link::read(&function, "max"),
            slot: function.parent().and_then(|bridge| Link::read(bridge, "max")),
            narrowest: upstream.min_by(|a, b| a.capacity().total_cmp(&b.capacity()))?,
        })
    }
}
