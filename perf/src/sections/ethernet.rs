//! Ethernet mode against IP mode, and against the kernel's VXLAN.

use anyhow::Result;
use rctun_lab::Config;

use crate::contender::Adjust;
use crate::contender::Contender::{self, Memory, Rctun, Vxlan};
use crate::report::Unit;
use crate::run::Run;

fn ethernet(config: Config) -> Config {
    config.interface("mode", "ethernet")
}

pub fn on_memory(run: &mut Run) -> Result<()> {
    against(run, Memory, ("IP mode", Memory(|config| config)), Some(0.95))
}

pub fn on_a_wire(run: &mut Run) -> Result<()> {
    against(run, Rctun, ("IP mode", Rctun(|config| config)), Some(0.9))
}

pub fn against_vxlan(run: &mut Run) -> Result<()> {
    against(run, Rctun, ("kernel VXLAN", Vxlan), None)
}

fn against(
    run: &mut Run,
    rctun: fn(Adjust) -> Contender,
    other: (&str, Contender),
    target: Option<f64>,
) -> Result<()> {
    let contenders = [("Ethernet mode", rctun(ethernet)), other];
    let report = |run: &mut Run, measure, [[ours], [theirs]]: [[_; 1]; 2]| {
        let row = run.compare(measure, &ours, &theirs);
        if let Some(least) = target {
            row.at_least(least);
        }
    };
    run.under_each_congestion(|run| {
        let rates = run.race(contenders, [Unit::Gigabits], |link| Ok([link.stream()?[0]]))?;
        report(run, "iperf3", rates);
        Ok(())
    })?;
    let rates = run.race(contenders, [Unit::Kilopackets], |link| Ok([link.datagrams("64")?]))?;
    report(run, "64-byte UDP delivered", rates);
    Ok(())
}
