//! Packets that do not fit or have nowhere to go.

use anyhow::{Result, ensure};
use rctun_lab::traffic::{Transfer, ping};
use rctun_lab::{Host, eventually};

use crate::harness::scenarios;
use crate::support::{both_families, mentions, mesh, quiet, refused, wait_lost};

scenarios![
    EVERY Pair(peers_with_different_mtus_interoperate),
    EVERY Pair(no_peer_or_a_peer_that_is_down_is_unreachable),
    EVERY Pair(errors_are_rate_limited),
];

fn peers_with_different_mtus_interoperate(a: &Host, b: &Host) -> Result<()> {
    let [on_a, _on_b] = mesh([a, b], |host, config| match host.name() {
        "a" => config,
        _ => config.interface("mtu", 1400).tuning("offload", false),
    })?;
    on_a.peer(b)?.expect("/mtu", 1400)?;
    ping(a, b.tunnel(), "-M do -s 1372")?;
    ping(a, b.tunnel(), "-M dont -s 30000")?;
    on_a.status()?.expect("/drops/too_big", 0)?;
    let too_long = |address| refused(a, &format!("ping -n -c 1 -W 20 -M do -s 1373 {address}"));
    let [v4, v6] = both_families(b);
    mentions(&too_long(v4)?, "Frag needed and DF set (mtu = 1400)")?;
    mentions(&too_long(v6)?, "Packet too big: mtu=1400")?;
    on_a.status()?.expect("/drops/too_big", 2)?;
    // The sender has learnt the MTU, and now fragments by itself.
    ping(a, v6, "-s 30000")?;
    Transfer::run(a, b, v4, 1)?;
    Transfer::run(b, a, a.tunnel6(), 1)
}

fn no_peer_or_a_peer_that_is_down_is_unreachable(a: &Host, b: &Host) -> Result<()> {
    let [on_a, mut on_b] = mesh([a, b], quiet)?;
    let unreachable = |address: &str| {
        mentions(&refused(a, &format!("ping -n -c 1 -W 2 {address}"))?, "unreachable")
    };
    unreachable("198.51.100.99")?;
    unreachable("2001:db8::99")?;
    on_a.status()?.expect("/drops/no_route", 2)?;
    on_b.stop()?;
    wait_lost(&on_a, b)?;
    for address in both_families(b) {
        eventually("an error for a peer that is down", || unreachable(&address.to_string()))?;
    }
    on_a.peer(b)?.expect_at_least("/drops/peer_down", 2)
}

fn errors_are_rate_limited(a: &Host, b: &Host) -> Result<()> {
    let [on_a, _on_b] = mesh([a, b], quiet)?;
    // Fewer than the TUN queues, and all waiting at once.
    on_a.signal(rctun_lab::Signal::SIGSTOP)?;
    a.run("probe udp-send 198.51.100.99:9 --count 400")?;
    on_a.signal(rctun_lab::Signal::SIGCONT)?;
    on_a.wait_for("the drops", |status| status.expect("/drops/no_route", 400))?;
    let errors: u32 = a.read("cat /sys/class/net/rct0/statistics/rx_packets")?;
    ensure!((1..300).contains(&errors), "{errors} errors for 400 packets");
    Ok(())
}
