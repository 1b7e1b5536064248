//! What real cards and the hosts around them do, as far as a software device can be made to.

use anyhow::{Result, ensure};
use rctun_lab::traffic::{Transfer, reach};
use rctun_lab::{Config, Daemon, Host, Signal, eventually, in_parallel};

use crate::harness::scenarios;
use crate::support::{
    block, connects, flood, keyed, mentions, mentions_all, mesh, on_fake_card, ping_both, quiet,
    share_a_key, unblock, wait_connections, wait_spread,
};

scenarios![
    VERBS Pair(a_zero_guid_is_named_and_crashes_nothing),
    RXE Pair(a_call_with_too_large_a_path_mtu_is_refused),
    VERBS Pair(a_call_that_is_withdrawn_is_not_blamed_on_the_device),
    VERBS Pair(a_listener_follows_its_address_to_another_device),
    RXE Pair(a_connection_that_ends_with_its_gid_is_replaced_before_any_packet),
    VERBS Pair(a_port_that_goes_down_is_left_at_once),
    RXE Pair(the_ack_timeout_decides_when_a_send_is_repeated),
    RXE Pair(reserved_huge_pages_are_left_alone),
    RXE SmpPair(buffers_queues_and_interrupts_are_on_the_cards_node),
    RXE SmpPair(memory_that_cannot_be_placed_is_named),
    RXE Pair(raw_rdma_is_measured_in_the_tunnels_traffic_class),
];

fn a_zero_guid_is_named_and_crashes_nothing(a: &Host, b: &Host) -> Result<()> {
    let program = &on_fake_card("FAKE_CARD_ZERO_GUID=1");
    let mut on_a = Daemon::start_program(a, program, Config::mesh(a, [b]))?;
    on_a.wait_for("the cause", |status| {
        status.expect_words("/warnings", "node GUID of zero")?;
        status.expect_words("/peers/0/last_error", "rebind its driver")
    })?;
    on_a.stop()?;
    on_a = Daemon::start_program(a, program, Config::mesh(a, [b]).interface("transport", "auto"))?;
    let _on_b = Daemon::start(b, Config::mesh(b, [a]).interface("transport", "auto"))?;
    wait_spread(&on_a, b, "transport", &["tcp"])?;
    ping_both(a, b)
}

/// At first only the node with the larger MTU can call.
fn a_call_with_too_large_a_path_mtu_is_refused(a: &Host, b: &Host) -> Result<()> {
    share_a_key(&[a, b])?;
    for (large, small) in [(a, b), (b, a)] {
        small.run("ip link set eth0 mtu 1500")?;
        let config = |host| keyed(host, Config::mesh(host, [a, b]));
        let mut on_small = Daemon::start(small, config(small).peer(large, "endpoint", ()))?;
        let on_large = Daemon::start(large, config(large))?;
        for daemon in [&on_small, &on_large] {
            let both = "of 4096 bytes, and the other's port takes 1024";
            daemon.wait_for("a refusal", |status| status.expect_words("/last_refusal", both))?;
        }
        on_small.reload(config(small))?;
        wait_connections(&on_large, small, 1, |it| it.expect("/path_mtu", 1024))?;
        Transfer::run(large, small, small.tunnel(), 1)?;
        small.run("ip link set eth0 mtu 9000")?;
    }
    Ok(())
}

/// The call and its end both wait for b, which cannot call.
fn a_call_that_is_withdrawn_is_not_blamed_on_the_device(a: &Host, b: &Host) -> Result<()> {
    share_a_key(&[a, b])?;
    let on_b = Daemon::start(b, keyed(b, Config::mesh(b, [a])).peer(a, "endpoint", ()))?;
    on_b.wait_logged("listening for rdma on 192.0.2.2")?;
    on_b.signal(Signal::SIGSTOP)?;
    let on_a = Daemon::start(a, keyed(a, Config::mesh(a, [b])))?;
    on_a.wait_logged("no handshake")?;
    on_b.signal(Signal::SIGCONT)?;
    reach(a, b.tunnel())?;
    let log = on_b.log()?;
    ensure!(!log.contains("cannot"), "{log}");
    Ok(())
}

/// As when a bond fails over, the address is never absent. Only a can call.
fn a_listener_follows_its_address_to_another_device(a: &Host, b: &Host) -> Result<()> {
    share_a_key(&[a, b])?;
    let address = |host: &Host| format!("203.0.113.{}", 200 + host.number());
    let on_wire = |verb, wire| {
        in_parallel([a, b], |host| {
            host.run(&format!("ip address {verb} {}/26 dev eth{wire}", address(host)))
        })
    };
    on_wire("add", 0)?;
    let config =
        keyed(b, Config::mesh(b, [a])).peer(a, "endpoint", ()).interface("listen", address(b));
    let on_b = Daemon::start(b, config)?;
    let listens_on = |wire| {
        let device = format!("{}{wire}", a.plan().fabric.name());
        on_b.wait_for("the listener", |status| status.expect("/listeners/0/device", &*device))
    };
    listens_on(0)?;
    on_wire("add", 1)?;
    on_wire("del", 0)?;
    listens_on(1)?;
    let _on_a = Daemon::start(a, keyed(a, Config::mesh(a, [b])).peer(b, "endpoint", address(b)))?;
    reach(a, b.tunnel())?;
    on_wire("del", 1).map(drop)
}

/// A network manager sets the address anew. Neither traffic nor a keepalive can show the damage.
fn a_connection_that_ends_with_its_gid_is_replaced_before_any_packet(
    a: &Host,
    b: &Host,
) -> Result<()> {
    let address = b.address(0);
    for setup in ["rdma-cm", "tcp"] {
        let [_on_a, on_b] = mesh([a, b], |host, config| {
            quiet(host, config).interface("setup", setup).tuning("keepalive", false)
        })?;
        on_b.wait_for("the silence after the pools have shrunk", |status| {
            ensure!(status["uptime_seconds"].as_f64() > Some(40.0), "it is too soon");
            Ok(())
        })?;
        let before = connects(&on_b, a)?;
        b.may_lose_a_route();
        b.run(&format!("for it in del add; do ip address $it {address}/24 dev eth0; done"))?;
        eventually("a new connection", || {
            ensure!(connects(&on_b, a)? > before, "there is none");
            Ok(())
        })?;
        reach(a, b.tunnel())?;
    }
    Ok(())
}

/// No timeout is short enough to have done it.
fn a_port_that_goes_down_is_left_at_once(a: &Host, b: &Host) -> Result<()> {
    let [on_a, _on_b] = mesh([a, b], |_, config| {
        let both = |host: &Host| [0, 1].map(|wire| host.address(wire).to_string());
        let config = config
            .tuning("stall-timeout", 600)
            .tuning("dead-timeout", 900)
            .tuning("ack-timeout", 24);
        config.peer(a, "endpoint", both(a)).peer(b, "endpoint", both(b))
    })?;
    let [first, second] = [0, 1].map(|wire| format!("{}{wire}", a.plan().fabric.name()));
    wait_spread(&on_a, b, "device", &[&first, &second])?;
    a.set_interface(0, false)?;
    wait_connections(&on_a, b, 2, |it| it.expect("/device", &*second))?;
    on_a.wait_logged(&format!("port 1 of {first} went down"))?;
    reach(a, b.tunnel())?;
    a.set_interface(0, true)?;
    on_a.wait_logged(&format!("port 1 of {first} is active"))?;
    reach(a, b.address(0))
}

/// b has the first send outstanding, and a gives up first all the same.
/// Soft-RoCE takes a retry count of 7 for no limit, so its retries are counted, and not its end.
fn the_ack_timeout_decides_when_a_send_is_repeated(a: &Host, b: &Host) -> Result<()> {
    let _daemons = mesh([a, b], |host, config| {
        config
            .tuning("keepalive", false)
            .tuning("ack-timeout", if host.name() == "a" { 16 } else { 26 })
    })?;
    ping_both(a, b)?;
    let retries = |host: &Host| {
        host.read::<u64>("cat /sys/class/infiniband/rxe0/ports/1/hw_counters/completer_retry_err")
    };
    [a, b].into_iter().try_for_each(|host| block(host, "udp dport 4791"))?;
    let before = [retries(a)?, retries(b)?];
    let _floods = [flood(b, a)?, flood(a, b)?];
    eventually("a to repeat its sends", || {
        ensure!(retries(a)? >= before[0] + 10, "it has not");
        Ok(())
    })?;
    ensure!(retries(b)? == before[1], "b has repeated its sends too");
    [a, b].into_iter().try_for_each(unblock)
}

/// The cgroup forbids them, as a container's does, and a first touch would raise SIGBUS.
fn reserved_huge_pages_are_left_alone(a: &Host, b: &Host) -> Result<()> {
    a.run(
        "sysctl -q vm.nr_hugepages=32; mount -t cgroup2 none /sys/fs/cgroup; cd /sys/fs/cgroup
         echo +hugetlb >cgroup.subtree_control; mkdir box; echo 0 >box/hugetlb.2MB.max",
    )?;
    let in_box = "bash -c 'echo $$ >/sys/fs/cgroup/box/cgroup.procs; exec rctun \"$@\"' -";
    let mut on_a = Daemon::start_program(a, in_box, Config::mesh(a, [b]))?;
    let _on_b = Daemon::start(b, Config::mesh(b, [a]))?;
    on_a.wait_up()?;
    Transfer::run(b, a, a.tunnel(), 2)?;
    ensure!(
        a.read::<u32>(
            "awk '/HugePages_(Free|Rsvd)/ { n = $2 - n } END { print -n }' /proc/meminfo"
        )? == 32
    );
    on_a.stop()?;
    a.run("rmdir /sys/fs/cgroup/box; umount /sys/fs/cgroup; sysctl -q vm.nr_hugepages=0").map(drop)
}

/// The command that runs `program` where sysfs says that rxe0 is on NUMA node 1.
fn near_node_1(host: &Host, program: &str) -> Result<String> {
    let script = format!(
        "node=$(dirname $(grep -l rxe0 /sys/class/infiniband_verbs/*/ibdev))
         mkdir -p node/device; cp $node/{{abi_version,dev,ibdev}} node; echo 1 >node/device/numa_node
         mount --bind node $node; exec {program} \"$@\""
    );
    host.put("near-node-1", script)?;
    Ok("unshare --mount bash -e near-node-1".into())
}

/// The control thread runs on node 0, where all would go by default.
fn buffers_queues_and_interrupts_are_on_the_cards_node(a: &Host, b: &Host) -> Result<()> {
    let program = near_node_1(a, &format!("taskset 1 {}", on_fake_card("")))?;
    let config = Config::mesh(a, [b]).tuning("lanes", 1).tuning("cpus", [0]);
    let on_a = Daemon::start_program(a, &program, config)?;
    let _on_b = Daemon::start(b, Config::mesh(b, [a]).tuning("lanes", 1))?;
    on_a.wait_up()?;
    Transfer::run(b, a, a.tunnel(), 2)?;
    let status = on_a.status()?;
    status.expect("/devices/0/numa_node", 1)?;
    ensure!(!status["warnings"].to_string().contains("NUMA"), "{}", status["warnings"]);
    // The card's node has the first vector, and the lane's CPU the next.
    on_a.wait_logged("completion vector 1.")?;

    let pid = status.count("/pid")?;
    let placed = a.run(&format!("grep -E 'uverbs|prefer:1' /proc/{pid}/numa_maps"))?;
    mentions_all(&placed, &["uverbs", "prefer:1", " N1="])?;
    ensure!(!placed.contains(" N0="), "{placed}");
    // The transmit pool ends just behind its eighth huge page.
    let pool = a.run(&format!(
        "awk '/^Rss/ {{ rss = $2 }} /^AnonHugePages/ && $2 >= 16384 {{ print rss - $2 }}' /proc/{pid}/smaps"
    ))?;
    ensure!(pool.trim() == "0", "the transmit pool has {pool:?} KiB of small pages");
    Ok(())
}

/// The calls fail as they do under Docker's default profile.
fn memory_that_cannot_be_placed_is_named(a: &Host, b: &Host) -> Result<()> {
    let calls = "mbind,get_mempolicy,set_mempolicy";
    let strace = format!("strace -D -o /dev/null -e {calls} -e inject={calls}:error=EPERM rctun");
    let on_a = Daemon::start_program(a, &near_node_1(a, &strace)?, Config::mesh(a, [b]))?;
    let _on_b = Daemon::start(b, Config::mesh(b, [a]))?;
    reach(a, b.tunnel())?;
    on_a.status()?.expect_words("/warnings", "NUMA node 1, near rxe0")?;
    on_a.wait_logged("CAP_SYS_NICE")
}

/// The idle tunnel sends no packet as long as those that are counted.
fn raw_rdma_is_measured_in_the_tunnels_traffic_class(a: &Host, b: &Host) -> Result<()> {
    let _daemons = mesh([a, b], |_, config| config.tuning("tos", 0x68))?;
    let server = b.spawn("exec rctun bench --server")?;
    eventually("the server", || mentions(&server.peek()?.stdout, "Listening"))?;
    for (flag, dscp) in [("", 26), ("--tos 40", 10)] {
        in_parallel([a, b], |host| {
            host.run(&format!(
                "nft 'add table ip lab; add chain ip lab in {{ type filter hook input priority 0; }};
                      add rule ip lab in udp dport 4791 ip length > 4000 ip dscp {dscp} counter'"
            ))
        })?;
        a.run(&format!("rctun bench b --only rdma --seconds 0.2 {flag}"))?;
        in_parallel([a, b], |host| {
            host.run("nft list table ip lab | grep 'packets [1-9]'; nft delete table ip lab")
        })?;
    }
    Ok(())
}
