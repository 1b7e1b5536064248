//! Checks the number of lanes against the rate of all rails together.

use super::{Level, Machine, Report};
use crate::config::{Config, MAX_LANES};
use crate::daemon::sizing::{cpus_for_lanes, default_lanes, lane_count, lanes_for, rails};
use crate::daemon::status::Status;

/// The Gbit/s that one lane moves at best. A lane count is reported as too low only if it is too
/// low at this rate.
const BEST_LANE_RATE: f64 = 16.0;

pub(super) fn examine(
    report: &mut Report,
    machine: &Machine,
    config: &Config,
    daemon: Option<&Status>,
) {
    let Some((cards, rate)) = rails(config, &machine.devices) else { return };
    let names = Vec::from_iter(cards.iter().map(|card| card.name.as_str())).join(", ");
    let resources = machine.resources(daemon);
    let at_next_start = lane_count(config, &resources);
    let lanes = daemon.map_or(at_next_start, |status| status.lanes.len());
    let text = |verdict| {
        let count = if lanes == 1 { "1 lane is".to_owned() } else { format!("{lanes} lanes are") };
        format!("{count} {verdict} for the {rate:.0} Gbit/s of {names}")
    };
    if lanes as f64 * BEST_LANE_RATE >= rate {
        return report.say(Level::Ok, text("enough"));
    }
    if lanes == MAX_LANES {
        return report.say(Level::Note, text("too few") + ", but that is the most there can be");
    }
    let useful = lanes_for(rate).min(cpus_for_lanes(&config.tuning, &cards, machine.cpus));
    let default = default_lanes(config, &resources);
    let fix = if lanes >= useful && config.tuning.cpus.is_empty() {
        return report.say(Level::Note, text("too few") + ", but there are no CPUs for more");
    } else if lanes >= useful {
        format!("list {} CPUs in tuning.cpus, or remove it", lanes_for(rate))
    } else if at_next_start > lanes {
        format!("restart the daemon, which then takes {at_next_start}")
    } else if default > lanes {
        format!("remove `lanes` from [tuning], which gives {default}")
    } else {
        format!("allow the locked memory for {useful} lanes, as the shipped unit does")
    };
    report.flag(Level::Warning, text("too few"), fix);
}
