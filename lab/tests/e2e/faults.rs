//! Faults of the wire, the device, the host and the daemon, under traffic whose hash is checked.

use anyhow::{Context, Result, ensure};
use rctun_lab::traffic::{Transfer, reach};
use rctun_lab::{Daemon, Host, Signal, eventually, in_parallel};

use crate::harness::scenarios;
use crate::support::{defaults, flood, mesh, under_traffic, wait_lost};

scenarios![
    VERBS Pair(loss_delay_and_reordering),
    EVERY Pair(a_cut_link),
    VERBS Pair(a_wire_that_backs_up),
    VERBS Pair(a_guest_reset),
    VERBS Pair(the_device_is_removed_and_made_again) CORE,
    EVERY Pair(sigkill_and_sigstop),
    EVERY Pair(no_descriptor_is_left),
    EVERY Pair(a_wire_that_drops_large_frames_is_named),
];

/// The delay has no jitter: that would reorder every burst, and RoCE then all but stops.
fn loss_delay_and_reordering(a: &Host, b: &Host) -> Result<()> {
    let impair = |options| in_parallel([a, b], |host| host.impair(options));
    let on_both = |script| in_parallel([a, b], |host| host.run(script));
    impair("")?;
    let mut daemons = mesh([a, b], defaults)?;
    impair("loss 1% delay 2ms reorder 1%")?;
    under_traffic(a, b, || {
        let lost_some = "test $(tc -s -j qdisc show dev eth0 | jq '.[0].drops') -ge 5";
        eventually("each side to lose frames", || on_both(lost_some)).map(drop)
    })?;
    impair("")?;
    daemons.iter_mut().try_for_each(Daemon::stop)?;
    on_both("tc qdisc del dev eth0 root").map(drop)
}

fn a_cut_link(a: &Host, b: &Host) -> Result<()> {
    let [on_a, _on_b] = mesh([a, b], defaults)?;
    under_traffic(a, b, || {
        b.set_link(0, false)?;
        wait_lost(&on_a, b)?;
        b.set_link(0, true)
    })
}

/// As under a storm of pause frames, a's card takes no more. Its host must run on all the same.
fn a_wire_that_backs_up(a: &Host, b: &Host) -> Result<()> {
    let [on_a, _on_b] = mesh([a, b], defaults)?;
    under_traffic(a, b, || {
        b.set_paused(true)?;
        let _filler = a.spawn(&format!("probe udp-send {}:9 --sizes 8000", b.address(0)))?;
        let backed_up = "ss -Hua | awk '$3 > 100000' | grep .";
        eventually("the wire to back up", || a.run(backed_up))?;
        wait_lost(&on_a, b)?;
        b.set_paused(false)
    })
}

/// b's sockets die with it, so the checked transfers come after; a flood runs throughout.
fn a_guest_reset(a: &Host, b: &Host) -> Result<()> {
    let [on_a, mut on_b] = mesh([a, b], defaults)?;
    let flood = flood(a, b)?;
    on_b.wait_for("the flood", |status| status.expect_at_least("/peers/0/traffic/rx_packets", 50))?;
    b.reset()?;
    on_b.start_again()?;
    on_b.wait_up()?;
    drop(flood);
    on_a.wait_for("one queue pair", |status| status.expect("/queue_pairs", 1))?;
    reach(a, b.tunnel())?;
    Transfer::run(a, b, b.tunnel(), 2)?;
    Transfer::run(b, a, a.tunnel(), 2)
}

/// First while another device remains, then as the last one, which librdmacm treats differently.
fn the_device_is_removed_and_made_again(a: &Host, b: &Host) -> Result<()> {
    let fabric = a.plan().fabric;
    let [_on_a, on_b] = mesh([a, b], defaults)?;
    under_traffic(a, b, || {
        for wires in [&[0][..], &[1, 0]] {
            wires.iter().try_for_each(|&wire| b.run(&fabric.remove_device(wire)).map(drop))?;
            wait_lost(&on_b, a)?;
            wires.iter().try_for_each(|&wire| b.run(&fabric.add_device(wire)).map(drop))?;
            on_b.wait_up()?;
        }
        Ok(())
    })
}

fn sigkill_and_sigstop(a: &Host, b: &Host) -> Result<()> {
    let [mut on_a, on_b] = mesh([a, b], defaults)?;
    under_traffic(a, b, || {
        on_a.signal(Signal::SIGKILL)?;
        on_a.start_again()?;
        on_a.wait_up()?;
        on_b.signal(Signal::SIGSTOP)?;
        wait_lost(&on_a, b)?;
        on_b.signal(Signal::SIGCONT)
    })
}

/// A connection outlasts the shortage, and one that is lost in it comes back afterwards.
fn no_descriptor_is_left(a: &Host, b: &Host) -> Result<()> {
    let [on_a, mut on_b] = mesh([a, b], defaults)?;
    let limit = |count: u32| a.run(&format!("prlimit --pid {} --nofile={count}:", on_a.pid()));
    let complaints = || Ok::<_, anyhow::Error>(on_a.log()?.matches("cannot answer on").count());
    under_traffic(a, b, || {
        limit(10)?;
        let _asker = a.spawn("rctun status rct0")?;
        eventually("a complaint", || (complaints()? > 0).then_some(()).context("there is none"))?;
        Transfer::run(a, b, b.tunnel(), 1)?;
        on_b.start_again()?;
        on_b.wait_for("a listener", |status| status.at("/listeners/0").map(drop))?;
        limit(1024).map(drop)
    })?;
    on_a.wait_up()?;
    ensure!(complaints()? == 1, "it complained more than once");
    Ok(())
}

fn a_wire_that_drops_large_frames_is_named(a: &Host, b: &Host) -> Result<()> {
    let [on_a, _on_b] = mesh([a, b], |_, config| config.tuning("dead-timeout", 5))?;
    b.run(
        "nft 'add table ip lab; add chain ip lab in { type filter hook prerouting priority 0; };
              add rule ip lab in iifname eth0 ip length > 1500 drop'",
    )?;
    let transfer = Transfer::endless(b, a, a.tunnel())?;
    let flood = flood(a, b)?;
    on_a.wait_for("a hint at the MTU", |status| {
        let error = status.expect_words("/peers/0/last_error", "MTU");
        error.or_else(|_| status.expect_words("/warnings", "MTU"))
    })?;
    drop(flood);
    b.run("nft delete table ip lab")?;
    reach(a, b.tunnel())?;
    transfer.finish()
}
