//! Order across lanes, packing, signalling, and the two ways of a large packet.

use anyhow::{Result, ensure};
use rctun_lab::traffic::{Sink, exchange, ping};
use rctun_lab::{Daemon, Host, Report, Signal};

use crate::harness::scenarios;
use crate::support::{mesh, quiet};

scenarios![
    EVERY SmpPair(two_way_flows_stay_in_order),
    EVERY Pair(waiting_packets_share_messages) CORE,
    EVERY Pair(without_packing_few_sends_are_signalled),
    EVERY Pair(no_lone_packet_waits_for_a_later_one),
    VERBS Pair(order_holds_across_send_and_write),
    VERBS Pair(write_needs_both_sides),
    EVERY SmpPair(lanes_can_be_pinned_and_always_poll),
];

const BURST: u32 = 200;

fn two_way_flows_stay_in_order(a: &Host, b: &Host) -> Result<()> {
    for lanes in [[2, 2], [1, 3]] {
        let lanes_of = |host: &Host| lanes[usize::from(host.number()) - 1];
        let daemons =
            mesh([a, b], |host, config| quiet(host, config).tuning("lanes", lanes_of(host)))?;
        exchange(a, b, b.tunnel(), 3000, "--flows 48 --window 192 --sizes 64,1400,64,200,5000")?;
        for lane in daemons[1].status()?.list("/lanes")? {
            lane.expect_at_least("/traffic/tx_packets", 1)?;
            lane.expect_at_least("/traffic/rx_packets", 1)?;
        }
    }
    Ok(())
}

/// Queues a burst in the TUN while the daemon is frozen, so that all of it is waiting at once.
fn burst(sender: &Daemon, to: &Host, sizes: &str) -> Result<Report> {
    let sink = Sink::start(to, to.tunnel(), BURST)?;
    sender.signal(Signal::SIGSTOP)?;
    sink.fill(sender.host, &format!("--sizes {sizes}"))?;
    sender.signal(Signal::SIGCONT)?;
    sink.check()?;
    sender.status()
}

fn waiting_packets_share_messages(a: &Host, b: &Host) -> Result<()> {
    let [on_a, on_b] = mesh([a, b], quiet)?;
    let mut before = 0;
    for (sizes, most) in [("64", BURST / 10), ("1024,1024,2048,1024", BURST / 2)] {
        let messages = burst(&on_a, b, sizes)?.count("/peers/0/traffic/tx_messages")?;
        ensure!(messages - before <= most.into(), "{} messages for {sizes}", messages - before);
        before = messages;
    }
    let received = on_b.peer(a)?;
    received.expect("/traffic/rx_packets", 2 * BURST)?;
    received.expect("/traffic/rx_messages", before)
}

fn without_packing_few_sends_are_signalled(a: &Host, b: &Host) -> Result<()> {
    let [on_a, _on_b] = mesh([a, b], |host, config| quiet(host, config).tuning("packing", false))?;
    let status = burst(&on_a, b, "16")?;
    status.expect("/peers/0/traffic/tx_packets", BURST)?;
    status.expect("/peers/0/traffic/tx_messages", BURST)?;
    let sum = |name| status.sum("/lanes", name);
    let (sends, completions) = (sum("/sends")?, sum("/send_completions")?);
    ensure!((1..sends * 2 / 3).contains(&completions), "{completions} completions, {sends} sends");
    if status["devices"][0]["kind"] != "TCP" {
        ensure!(sum("/inline_sends")? >= BURST.into(), "small sends were not inline");
    }
    Ok(())
}

/// Only one packet exists at a time and no keepalive follows it, so a lost wake-up is for ever.
fn no_lone_packet_waits_for_a_later_one(a: &Host, b: &Host) -> Result<()> {
    for mode in ["adaptive", "never"] {
        let [on_a, _on_b] = mesh([a, b], |host, config| {
            quiet(host, config).tuning("keepalive", false).tuning("busy-poll", mode)
        })?;
        exchange(a, b, b.tunnel(), 600, "--gap-us 10000 --sizes 7,64,300,1400,64,20000")?;
        let status = on_a.status()?;
        status.expect("/peers/0/traffic/tx_messages", 600)?;
        ensure!(status.sum("/lanes", "/sleeps")? > 0, "no lane ever slept");
    }
    Ok(())
}

fn order_holds_across_send_and_write(a: &Host, b: &Host) -> Result<()> {
    let [on_a, on_b] = mesh([a, b], |host, config| quiet(host, config).tuning("bulk", "write"))?;
    on_a.wait_for("the ring", |status| status.expect("/peers/0/connections/0/bulk", "write"))?;
    let status = burst(&on_a, b, "60000,64,64,40000")?;
    status.expect("/peers/0/traffic/tx_packets", BURST)?;
    let traffic = |name| status.count(&format!("/peers/0/traffic/{name}"));
    let (writes, messages) = (traffic("tx_writes")?, traffic("tx_messages")?);
    ensure!((1..messages).contains(&writes), "{writes} of {messages} messages were written");
    on_b.peer(a)?.expect("/traffic/rx_writes", writes)
}

fn write_needs_both_sides(a: &Host, b: &Host) -> Result<()> {
    let daemons = mesh([a, b], |host, config| {
        config.tuning("bulk", if host.name() == "a" { "write" } else { "send" })
    })?;
    ping(a, b.tunnel(), "-s 60000")?;
    daemons.iter().try_for_each(|daemon| daemon.status()?.expect("/peers/0/traffic/tx_writes", 0))
}

fn lanes_can_be_pinned_and_always_poll(a: &Host, b: &Host) -> Result<()> {
    let allowed = |tasks: &str| {
        a.run(&format!("grep -hoP 'Cpus_allowed_list:\\s*\\K.*' /proc/{tasks}/status"))
    };
    let ours = allowed("self")?;
    let cpu = ours.trim().rsplit([',', '-']).next().unwrap_or_default();
    let cpus = [cpu.parse::<u32>()?];
    let [on_a, _on_b] = mesh([a, b], |host, config| match host.name() {
        "a" => config.tuning("lanes", 1).tuning("cpus", cpus).tuning("busy-poll", "always"),
        _ => config,
    })?;
    let threads = allowed(&format!("{}/task/*", on_a.pid()))?;
    ensure!(threads.lines().any(|list| list == cpu), "no thread is on {cpu} alone: {threads}");
    let sleeps = on_a.status()?.count("/lanes/0/sleeps")?;
    exchange(a, b, b.tunnel(), 50, "--gap-us 20000")?;
    on_a.status()?.expect("/lanes/0/sleeps", sleeps)
}
