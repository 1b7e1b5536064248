//! Compares the capacity of a card's PCIe link with the rates of its ports.

use super::{Level, Report};
use crate::host::pcie::Pcie;
use crate::host::sysfs::Port;

/// Capacities are estimates, so a link with this fraction of a port's rate counts as enough.
const ENOUGH: f64 = 0.95;

pub(super) fn examine(report: &mut Report, pcie: &Pcie, ports: &[Port]) {
    let trained = pcie.trained;
    if let Some(card) = pcie.card.filter(|card| card.capacity() > trained.capacity()) {
        let fix = match pcie.slot {
            Some(slot) if slot.negotiate(card) == trained => {
                format!("the slot offers no more than {slot}; move the card to a better one")
            }
            _ => "reseat the card, and check the slot's wiring, speed and bifurcation in the \
                      firmware settings"
                .to_owned(),
        };
        let text = format!("the link runs at {trained}, below the card's {card}");
        report.flag(Level::Warning, text, fix);
    }

    let (link, capacity) = (pcie.narrowest, pcie.narrowest.capacity());
    let place = if link == trained { "" } else { " further up the bus" };
    let active = ports.iter().filter(|port| port.is_active());
    let rates = active.filter_map(|port| Some((port.nominal_rate()?, port.data_rate()?)));
    let fastest = rates.clone().max_by(|a, b| a.1.total_cmp(&b.1));
    let carries = format!("{link}{place} carries about {capacity:.0} Gbit/s");
    if let Some((nominal, _)) = fastest.filter(|(_, data)| capacity < ENOUGH * data) {
        let text =
            format!("{link}{place} limits this {nominal} Gbit/s port to about {capacity:.0}");
        let fix = match pcie.card {
            Some(card) if card == link => "only a card with a faster PCIe interface can do more",
            _ => "use a wider or newer slot that is wired to the CPU",
        };
        report.flag(Level::Warning, text, fix);
    } else if capacity < ENOUGH * rates.map(|(_, data)| data).sum::<f64>() {
        report.say(Level::Note, carries + ": enough for one port, but not for all at once");
    } else {
        report.say(Level::Ok, carries);
    }
}
