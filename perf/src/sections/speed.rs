//! rctun against its limits and its rivals.

use anyhow::Result;

use super::{ON_MEMORY, RCTUN};
use crate::Congestion;
use crate::contender::Contender::{
    self, Memory, OpenVpn, Relay, Vxlan, VxlanInRctun, Wire, WireGuard,
};
use crate::meter::{ROUND_TRIPS, STREAM};
use crate::report::Unit;
use crate::run::Run;

const TWO_THREADS: (&str, Contender) =
    ("two-thread relay", Relay { two_threads: true, mtu: 65_520 });

pub fn throughput(run: &mut Run) -> Result<()> {
    run.under_each_congestion(|run| {
        let small = ("rctun", Memory(|config| config.interface("mtu", 1500)));
        for (name, mtu, rctun) in [("65,520", 65_520, ON_MEMORY), ("1,500", 1500, small)] {
            let relay = ("bare relay", Relay { two_threads: false, mtu });
            let [rctun, relay] = run.race([rctun, relay], STREAM, |link| link.stream())?;
            run.compare(&format!("iperf3, MTU {name}"), &rctun[0], &relay[0]).at_least(0.85);
            run.compare(&format!("CPU of the tunnel, MTU {name}"), &rctun[1], &relay[1])
                .at_most(1.35);
        }
        Ok(())
    })
}

pub fn packets(run: &mut Run) -> Result<()> {
    let [[rctun], [relay]] = run
        .race([ON_MEMORY, TWO_THREADS], [Unit::Kilopackets], |link| Ok([link.datagrams("64")?]))?;
    run.compare("64-byte UDP delivered", &rctun, &relay).at_least(1.49);
    Ok(())
}

pub fn latency(run: &mut Run) -> Result<()> {
    let contenders = [
        TWO_THREADS,
        ("adaptive", ON_MEMORY.1),
        ("always", Memory(|config| config.tuning("busy-poll", "always"))),
        ("never", Memory(|config| config.tuning("busy-poll", "never"))),
    ];
    let units = [Unit::Microseconds, Unit::PercentOfCore];
    let [relay, adaptive, always, never] =
        run.race(contenders, units, |link| Ok([link.round_trips()?[0], link.cpu_under_pings()?]))?;
    run.compare("Median round trip", &adaptive[0], &relay[0]).at_most(1.0);
    for (index, measure) in
        ["Median round trip", "CPU of both ends at 1,000 pings/s"].iter().enumerate()
    {
        run.compare(measure, &adaptive[index], &never[index]);
        run.compare(measure, &always[index], &never[index]);
    }
    Ok(())
}

pub fn loaded(run: &mut Run) -> Result<()> {
    run.under_each_congestion(|run| {
        let [rctun, relay] =
            run.race([ON_MEMORY, TWO_THREADS], ROUND_TRIPS, |link| link.round_trips_under_load())?;
        run.compare("Median round trip under load", &rctun[0], &relay[0]);
        run.compare("99th percentile under load", &rctun[1], &relay[1]);
        Ok(())
    })
}

pub fn tcp(run: &mut Run) -> Result<()> {
    run.under_each_congestion(|run| {
        let [rctun, openvpn] =
            run.race([RCTUN, ("OpenVPN", OpenVpn)], STREAM, |link| link.stream())?;
        let has_target = run.conditions.congestion == Congestion::Cubic;
        let rate = run.compare("iperf3", &rctun[0], &openvpn[0]);
        if has_target {
            rate.at_least(3.0);
        }
        run.compare("CPU of the machine", &rctun[2], &openvpn[2]);
        Ok(())
    })
}

pub fn kernel(run: &mut Run) -> Result<()> {
    run.under_each_congestion(|run| {
        let contenders = [RCTUN, ("VXLAN", Vxlan), ("bare wire", Wire)];
        let [rctun, vxlan, wire] = run.race(contenders, STREAM, |link| link.stream())?;
        for (index, measure) in [(0, "iperf3"), (2, "CPU of the machine")] {
            run.compare(measure, &rctun[index], &vxlan[index]);
            run.compare(measure, &rctun[index], &wire[index]);
        }
        Ok(())
    })
}

pub fn vxlan(run: &mut Run) -> Result<()> {
    run.under_each_congestion(|run| {
        let contenders = [("VXLAN in rctun", VxlanInRctun), RCTUN];
        let [inside, plain] = run.race(contenders, STREAM, |link| link.stream())?;
        run.compare("iperf3", &inside[0], &plain[0]).at_least(0.7);
        Ok(())
    })
}

pub fn rxe(run: &mut Run) -> Result<()> {
    run.under_each_congestion(|run| {
        let contenders = [RCTUN, ("ib_send_bw", Wire)];
        let [[rctun], [raw]] = run.race(contenders, [Unit::Gigabits], |link| {
            Ok([if link.daemons.is_empty() { link.raw_rdma()? } else { link.stream()?[0] }])
        })?;
        run.compare("iperf3", &rctun, &raw).at_least(0.85);
        Ok(())
    })
}

pub fn rivals(run: &mut Run) -> Result<()> {
    run.under_each_congestion(|run| {
        let contenders = [RCTUN, ("WireGuard", WireGuard), ("bare wire", Wire)];
        let [rctun, wireguard, wire] = run.race(contenders, STREAM, |link| link.stream())?;
        for (index, measure) in [(0, "iperf3"), (2, "CPU of both guests")] {
            run.compare(measure, &rctun[index], &wireguard[index]);
            run.compare(measure, &rctun[index], &wire[index]);
        }
        Ok(())
    })
}
