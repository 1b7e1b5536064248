//! What the control thread makes for the lanes: where it lies, how much it is, and who destroys it.

use rctun::config::{Bulk, Transport};
use rctun::daemon::sizing::max_locked_by_lane;
use rctun::daemon::status::{PeerState, Status};
use rctun_testkit::{Fault, Options, Profile};

use crate::support::cluster::{Plan, SECOND};
use crate::support::host::{entry, roomy, underlay};

#[test]
fn the_buffers_of_a_pair_that_could_not_be_destroyed_are_not_used_again() {
    let mut cluster = Plan::PAIR.up(|_| ());
    let in_use = |status: Status| {
        let (lane, device) = (&status.lanes[0], &status.devices[0]);
        (
            lane.send_buffers - lane.send_buffers_free,
            device.receive_buffers - device.receive_buffers_free,
        )
    };
    let (_, for_one_connection) = in_use(cluster.status(0));
    cluster.rdma.cut(underlay(0, 0), underlay(1, 0));
    cluster.offer_all(0, 1, &[9000]);
    cluster.settle();
    cluster.rdma.inject(underlay(0, 0), Fault::DestroyPair);
    cluster.run(40 * SECOND);
    assert_eq!(cluster.peer(0, 1).state, PeerState::Down);
    assert_eq!(in_use(cluster.status(0)), (1, for_one_connection));

    cluster.rdma.heal(underlay(0, 0), underlay(1, 0));
    cluster.converge(10 * SECOND);
    cluster.ping(0, 1);
}

#[test]
fn the_queues_of_a_removed_device_are_destroyed_by_the_control_thread() {
    let mut cluster = Plan::PAIR.up(|_| ());
    cluster.rdma.remove_device(underlay(0, 0));
    for _ in 0..10 {
        let (now, before) = (cluster.now, cluster.census(0));
        cluster.daemon(0).lanes[0].turn(now);
        assert_eq!(cluster.census(0), before, "the lane destroyed something");
        cluster.daemon(0).node.turn(now);
    }
    assert_eq!(cluster.census(0), Default::default());
}

#[test]
fn a_lane_follows_the_card_even_if_tcp_connects_first() {
    let plan = Plan::pair(Profile { numa_node: Some(0), ..Profile::MLX5 });
    let mut cluster = plan.mesh(|host| host.set_transport(Transport::Auto));
    cluster.rdma.cut(underlay(0, 0), underlay(1, 0));
    (0..2).for_each(|host| cluster.start(host));
    cluster.run(2 * SECOND);
    assert!(cluster.peer(0, 1).fallback);
    assert_eq!(cluster.daemon(0).lanes[0].numa_node(), None);
    cluster.rdma.heal(underlay(0, 0), underlay(1, 0));
    cluster.converge(20 * SECOND);
    assert_eq!(cluster.daemon(0).lanes[0].numa_node(), Some(0));
}

#[test]
fn the_estimate_of_locked_memory_is_never_too_low_and_is_close() {
    let options = Options { watch: 64, ..Options::stepped(1) };
    for (hosts, bulk) in [(2, Bulk::Send), (24, Bulk::Send), (6, Bulk::Write)] {
        let mut cluster = Plan { hosts, options, ..Plan::PAIR }.strangers();
        cluster.hosts[0].config.peers = (1..hosts).map(|n| entry(n, 1)).collect();
        for n in 0..hosts {
            let host = &mut cluster.hosts[n];
            roomy(host);
            host.config.tuning.bulk = bulk;
            host.config.peers.extend((n > 0).then(|| entry(0, 1)));
            cluster.start(n);
        }
        cluster.converge(10 * SECOND);
        (1..hosts).for_each(|from| cluster.pass(from, 0, &[5000; 200]));
        let estimate = max_locked_by_lane(&cluster.hosts[0].config, 1);
        let used = cluster.rdma.registered_bytes(underlay(0, 0));
        assert!((1..used as u64).contains(&cluster.status(0).pool_bytes), "not all was touched");
        assert!(used <= estimate && estimate < used * 3 / 2, "{used} of {estimate} with {hosts}");
    }
}
