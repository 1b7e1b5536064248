//! Traffic that is unusual but valid arrives unchanged.

use std::net::IpAddr;

use anyhow::{Result, ensure};
use etherparse::{IpFragOffset, IpNumber, Ipv4Header, Ipv6FlowLabel, Ipv6Header};
use rctun_lab::traffic::{Sink, Transfer, listen, ping};
use rctun_lab::{Config, Host, Signal, eventually, in_parallel};

use crate::harness::scenarios;
use crate::support::{
    both_families, connects, defaults, flood, mesh, offloads_tunnels, ping_both, quiet,
};

scenarios![
    EVERY Pair(odd_packets_arrive_byte_for_byte),
    EVERY Pair(udp_segments_keep_their_boundaries),
    EVERY Pair(tcp_with_unusual_segment_sizes),
    EVERY Pair(vxlan_runs_inside_the_tunnel),
    EVERY Pair(vxlan_segments_cross_whole_where_the_kernel_offloads_them),
    VERBS Pair(wireguard_and_ipip_run_inside_the_tunnel),
    EVERY Pair(a_packet_that_the_kernel_refuses_ends_nothing),
    EVERY Pair(no_error_is_sent_about_an_error),
];

/// A protocol number that is set aside for experiments.
const EXPERIMENT: u8 = 253;

fn offloads_at_a_only(host: &Host, config: Config) -> Config {
    quiet(host, config).tuning("offload", host.name() == "a")
}

fn filler(length: usize) -> Vec<u8> {
    (0..=250).cycle().take(length).collect()
}

fn v4(
    from: &Host,
    to: [u8; 4],
    protocol: u8,
    payload: &[u8],
    edit: impl FnOnce(&mut Ipv4Header),
) -> Vec<u8> {
    let mut header =
        Ipv4Header::new(0, 64, IpNumber(protocol), from.tunnel().octets(), to).unwrap();
    // The kernel would replace an identification of zero.
    header.identification = 0x1234;
    edit(&mut header);
    header.set_payload_len(payload.len()).unwrap();
    header.header_checksum = header.calc_header_checksum();
    [&header.to_bytes(), payload].concat()
}

fn v6(from: &Host, to: &Host, next: u8, traffic_class: u8, payload: &[u8]) -> Vec<u8> {
    let header = Ipv6Header {
        traffic_class,
        flow_label: Ipv6FlowLabel::try_new(0xabcde).unwrap(),
        payload_length: payload.len().try_into().unwrap(),
        next_header: IpNumber(next),
        hop_limit: 1,
        source: from.tunnel6().octets(),
        destination: to.tunnel6().octets(),
    };
    [&header.to_bytes(), payload].concat()
}

fn odd_packets(a: &Host, b: &Host) -> Vec<(&'static str, Vec<u8>)> {
    let to = b.tunnel().octets();
    let plain = |protocol, payload: &[u8]| v4(a, to, protocol, payload, |_| {});
    let marked = |dscp: u8, ecn: u8| {
        v4(a, to, EXPERIMENT, &filler(40), |header| {
            (header.dscp, header.ecn) = (dscp.try_into().unwrap(), ecn.try_into().unwrap());
        })
    };
    let fragment = |offset, more| {
        v4(a, to, 17, &filler(64), |header| {
            header.fragment_offset = IpFragOffset::try_new(offset).unwrap();
            (header.more_fragments, header.dont_fragment) = (more, false);
        })
    };
    let padding = |next| [next, 0, 1, 4, 0, 0, 0, 0];
    let routing = [60, 0, 253, 0, 0, 0, 0, 0];
    let extensions = [&padding(43)[..], &routing, &padding(EXPERIMENT), &filler(99)].concat();
    let later_fragment = [&[17, 0, 0x10, 1, 0, 0, 0, 7][..], &filler(64)].concat();
    vec![
        ("no payload", plain(EXPERIMENT, &[])),
        ("the longest, of an unknown protocol", plain(EXPERIMENT, &filler(65_500))),
        (
            "forty bytes of options",
            v4(a, to, EXPERIMENT, &filler(9), |it| it.options = [1; 40].into()),
        ),
        ("a first fragment", fragment(0, true)),
        ("a last fragment", fragment(8000, false)),
        ("GRE", plain(47, &filler(301))),
        ("ESP", plain(50, &filler(1500))),
        ("SCTP", plain(132, &filler(4097))),
        ("TCP cut short", plain(6, &filler(3))),
        ("UDP with a wrong checksum", plain(17, &[0, 9, 0, 9, 0, 10, 0xba, 0xad, 1, 2])),
        ("IP in IP", plain(4, &plain(EXPERIMENT, &filler(7)))),
        ("expedited forwarding and ECT(1)", marked(46, 1)),
        ("ECT(0)", marked(0, 2)),
        ("congestion experienced", marked(63, 3)),
        ("IPv6 with no next header", v6(a, b, 59, 0, &[])),
        ("IPv6 with marks", v6(a, b, EXPERIMENT, 0xbb, &filler(65_480))),
        ("IPv6 extension headers", v6(a, b, 0, 0, &extensions)),
        ("an IPv6 fragment", v6(a, b, 44, 0, &later_fragment)),
    ]
}

fn odd_packets_arrive_byte_for_byte(a: &Host, b: &Host) -> Result<()> {
    let _daemons = mesh([a, b], offloads_at_a_only)?;
    for (from, to) in [(a, b), (b, a)] {
        let packets = serde_json::to_vec(&odd_packets(from, to))?;
        [from, to].into_iter().try_for_each(|host| host.put("packets", packets.clone()))?;
        let watcher = listen(to, "probe raw-expect packets")?;
        from.run("probe raw-send packets")?;
        watcher.finish()?;
    }
    Ok(())
}

/// Each batch ends with a shorter datagram.
fn udp_segments_keep_their_boundaries(a: &Host, b: &Host) -> Result<()> {
    for (adjust, frames_per_batch) in
        [(quiet as fn(&Host, Config) -> Config, 1), (offloads_at_a_only, 5)]
    {
        let [_on_a, on_b] = mesh([a, b], adjust)?;
        let [v4, v6] = both_families(b);
        for (address, size) in [(v4, 9), (v6, 1201), (v4, 13_001)] {
            let sink = Sink::start(b, address, 20)?;
            sink.fill(a, &format!("--segments 5 --sizes {size},{size},{size},{size},7"))?;
            sink.check()?;
        }
        on_b.peer(a)?.expect("/traffic/rx_packets", 3 * 4 * frames_per_batch)?;
    }
    Ok(())
}

fn tcp_with_unusual_segment_sizes(a: &Host, b: &Host) -> Result<()> {
    for adjust in [quiet, offloads_at_a_only] {
        let _daemons = mesh([a, b], adjust)?;
        for (address, mtu) in both_families(b).into_iter().zip([1001, 4099]) {
            a.run(&format!("ip route add {address} dev rct0 table 100 mtu lock {mtu}"))?;
            let rule = |verb| {
                format!(
                    "ip -{} rule {verb} to {address} table 100",
                    if address.is_ipv4() { 4 } else { 6 }
                )
            };
            a.run(&rule("add"))?;
            Transfer::run(a, b, address, 1)?;
            a.run(&rule("del"))?;
        }
    }
    Ok(())
}

/// Makes the interface `inner` on both hosts with `create(near, far)`, and checks TCP through it.
fn through_inner_tunnel(
    a: &Host,
    b: &Host,
    create: impl Fn(&Host, &Host) -> String + Sync,
) -> Result<()> {
    let inner = |host: &Host| IpAddr::from([203, 0, 113, 128 + host.number()]);
    in_parallel([(a, b), (b, a)], |(near, far)| {
        let create = create(near, far);
        near.run(&format!(
            "{create}; ip address add {}/26 dev inner; ip link set inner up",
            inner(near)
        ))
    })?;
    ping(a, inner(b), "-s 20000")?;
    Transfer::run(a, b, inner(b), 1)?;
    in_parallel([a, b], |host| host.run("ip link del inner")).map(drop)
}

fn vxlan_runs_inside_the_tunnel(a: &Host, b: &Host) -> Result<()> {
    let _daemons = mesh([a, b], offloads_at_a_only)?;
    through_inner_tunnel(a, b, |_, far| vxlan(8000, far.tunnel().into(), "udpcsum"))?;
    through_inner_tunnel(a, b, |_, far| vxlan(1500, far.tunnel6().into(), "udpcsum"))
}

fn vxlan(mtu: u16, remote: IpAddr, options: &str) -> String {
    format!("ip link add inner mtu {mtu} type vxlan id 1 remote {remote} dstport 4789 {options}")
}

fn vxlan_segments_cross_whole_where_the_kernel_offloads_them(a: &Host, b: &Host) -> Result<()> {
    /// An inner packet with the headers of Ethernet, VXLAN, UDP and IPv6.
    const LONGEST_PACKET: u64 = 1500 + 14 + 8 + 8 + 40;
    let [_on_a, on_b] = mesh([a, b], quiet)?;
    // The interface's counters show frames that the daemon cuts on arrival as their pieces.
    let count = |what| b.read::<u64>(&format!("cat /sys/class/net/rct0/statistics/rx_{what}"));
    let received = || anyhow::Ok([count("packets")?, count("bytes")?]);
    for (family, options) in [(0, "udpcsum"), (0, "noudpcsum"), (1, "udpcsum")] {
        let before = received()?;
        through_inner_tunnel(a, b, |_, far| vxlan(1500, both_families(far)[family], options))?;
        let after = received()?;
        let mean = (after[1] - before[1]) / (after[0] - before[0]);
        ensure!(
            (mean > LONGEST_PACKET) == offloads_tunnels(a)?,
            "with {options}, the mean frame has {mean} bytes"
        );
    }
    let status = on_b.status()?;
    ["/drops/malformed", "/drops/tun_refused"].iter().try_for_each(|it| status.expect(it, 0))
}

fn wireguard_and_ipip_run_inside_the_tunnel(a: &Host, b: &Host) -> Result<()> {
    let _daemons = mesh([a, b], defaults)?;
    through_inner_tunnel(a, b, |near, far| {
        format!("ip link add inner type ipip local {} remote {}", near.tunnel(), far.tunnel())
    })?;
    let public =
        in_parallel([a, b], |host| host.run("umask 77; wg genkey | tee private | wg pubkey"))?;
    through_inner_tunnel(a, b, |_, far| {
        format!(
            "ip link add inner mtu 8000 type wireguard; wg set inner listen-port 51820 private-key private \
             peer {} endpoint [{}]:51820 allowed-ips 203.0.113.128/26",
            public[usize::from(far.number()) - 1].trim(),
            far.tunnel6()
        )
    })
}

/// The kernel refuses writes to a TUN that is down. The daemon sets it up again at once, so the
/// packets must already be waiting when it learns of that.
fn a_packet_that_the_kernel_refuses_ends_nothing(a: &Host, b: &Host) -> Result<()> {
    let [_on_a, on_b] = mesh([a, b], defaults)?;
    let before = connects(&on_b, a)?;
    let flood = flood(a, b)?;
    eventually("a refused packet", || {
        on_b.signal(Signal::SIGSTOP)?;
        b.run("ip link set rct0 down; sleep 0.1")?;
        on_b.signal(Signal::SIGCONT)?;
        on_b.status()?.expect_at_least("/drops/tun_refused", 1)
    })?;
    drop(flood);
    eventually("the interface", || ping_both(b, a))?;
    ensure!(connects(&on_b, a)? == before, "the connection was replaced");
    Ok(())
}

fn no_error_is_sent_about_an_error(a: &Host, b: &Host) -> Result<()> {
    let [on_a, _on_b] = mesh([a, b], quiet)?;
    let to_nobody = |kind| v4(a, [198, 51, 100, 99], 1, &[&[kind][..], &[0; 35]].concat(), |_| {});
    let packets =
        [("unreachable", to_nobody(3)), ("time exceeded", to_nobody(11)), ("echo", to_nobody(8))];
    a.put("packets", serde_json::to_vec(&packets)?)?;
    a.run("probe raw-send packets")?;
    on_a.wait_for("the drops", |status| status.expect("/drops/no_route", 3))?;
    eventually("one error, for the echo", || {
        a.run("grep -x 1 /sys/class/net/rct0/statistics/rx_packets")
    })?;
    Ok(())
}
