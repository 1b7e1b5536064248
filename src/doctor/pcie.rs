//! What a card's PCIe link can carry, against what its ports can.

use std::fmt;
use std::path::Path;

use super::sysfs::{Port, number, read};
use super::{Level, Report};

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
/// These are estimates, so a link this close to a port's rate counts as enough.
const ENOUGH: f64 = 0.95;

#[derive(Clone, Copy, Debug, PartialEq)]
struct Link {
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
    fn capacity(self) -> f64 {
        let (rate, _, payload) = GENERATIONS[self.generation];
        rate * payload * f64::from(self.width)
    }

    /// The best that two ends can agree on.
    fn meet(self, other: Self) -> Self {
        Self {
            generation: self.generation.min(other.generation),
            width: self.width.min(other.width),
        }
    }
}

impl fmt::Display for Link {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "PCIe {} x{}", GENERATIONS[self.generation].1, self.width)
    }
}

#[derive(Debug)]
pub struct Pcie {
    trained: Link,
    card: Option<Link>,
    slot: Option<Link>,
    /// The slowest link on the way to the CPU, which a switch or a chipset may be behind.
    narrowest: Link,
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

    pub(super) fn examine(&self, report: &mut Report, active: &[&Port]) {
        let trained = self.trained;
        if let Some(card) = self.card.filter(|card| card.capacity() > trained.capacity()) {
            let fix = match self.slot {
                Some(slot) if slot.meet(card) == trained => {
                    format!("the slot offers no more than {slot}; move the card to a better one")
                }
                _ => "reseat the card, and check the slot's wiring, speed and bifurcation in the \
                      firmware settings"
                    .to_owned(),
            };
            report.flag(
                Level::Warning,
                format!("the link runs at {trained}, below the card's {card}"),
                fix,
            );
        }

        let (link, capacity) = (self.narrowest, self.narrowest.capacity());
        let place = if link == trained { "" } else { " further up the bus" };
        let rates =
            || active.iter().filter_map(|port| Some((port.nominal_rate()?, port.data_rate()?)));
        let fastest = rates().max_by(|a, b| a.1.total_cmp(&b.1));
        if let Some((nominal, _)) = fastest.filter(|(_, data)| capacity < ENOUGH * data) {
            let text =
                format!("{link}{place} limits this {nominal} Gbit/s port to about {capacity:.0}");
            let fix = match self.card {
                Some(card) if card == link => {
                    "only a card with a faster PCIe interface can do more"
                }
                _ => "use a wider or newer slot that is wired to the CPU",
            };
            report.flag(Level::Warning, text, fix);
        } else if capacity < ENOUGH * rates().map(|(_, data)| data).sum::<f64>() {
            let text = format!("{link}{place} carries about {capacity:.0} Gbit/s");
            report.say(Level::Note, text + ": enough for one port, but not for all at once");
        } else {
            report.say(Level::Ok, format!("{link}{place} carries about {capacity:.0} Gbit/s"));
        }
    }
}
