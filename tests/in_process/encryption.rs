//! Encrypted connections between whole nodes, and what a changed message does to one.

use rctun::config::Bulk;
use rctun::config::Encrypt::{self, Off, Prefer, Require};
use rctun::daemon::status::PeerState;
use rctun::link::control::Record;
use rctun::link::seal::{MESSAGES_PER_KEY, Seal};
use rctun::link::wire::{HEADER_LEN, Kind};
use rctun_testkit::{Options, Profile};

use crate::support::cluster::{Cluster, Plan, SECOND};
use crate::support::host::{self, roomy};
use crate::support::ip;
use crate::support::puppet::{TERMS, data, message, sealed, sealed_scene};
use crate::support::tun::Packet;

#[test]
fn every_size_crosses_with_either_cipher_and_receives_are_still_trimmed() {
    for (plan, has_aes) in Plan::every_pair().zip([true, false].into_iter().cycle()) {
        let mut cluster = plan.up(|host| {
            host.set_encrypt(Require);
            (host.config.tuning.bulk, host.has_aes) = (Bulk::Write, has_aes || host.index == 0);
        });
        let edges = [256, 4096, 8192, 65_536].into_iter().flat_map(|edge| edge - 34..=edge - 16);
        edges.for_each(|len| cluster.pass(len % 2, 1 - len % 2, &[len]));
        cluster.pass(0, 1, &[64; 500]);
        let (status, peer) = (cluster.status(0), cluster.peer(0, 1));
        assert_eq!(peer.cipher.unwrap(), if has_aes { "aegis-256x2" } else { "chacha20-poly1305" });
        assert!(peer.traffic.tx_messages < 100 && peer.traffic.tx_writes == 0);
        assert!(status.warnings[0].contains("bulk = \"write\" is off"));
        assert!(
            status.devices[0].layout.fragments == 0 || status.devices[0].fragments_recycled > 0
        );
        cluster.stop(0);
    }
}

#[test]
fn two_nodes_encrypt_if_both_want_to_and_require_carries_nothing_plain() {
    let all = [Off, Prefer, Require];
    for settings in all.into_iter().flat_map(|first| all.map(|second| [first, second])) {
        let mut cluster = Plan::PAIR.started(|host| host.set_encrypt(settings[host.index]));
        if let Some(strict) =
            settings.iter().position(|&it| it == Require).filter(|_| settings.contains(&Off))
        {
            let sent = [0, 1].map(|host| cluster.offer_all(host, 1 - host, &[100]).remove(0));
            cluster.run(10 * SECOND);
            assert!((0..2).all(|host| !cluster.delivered(1 - host).contains(&sent[host])));
            assert!((0..2).all(|host| cluster.peer(host, 1 - host).traffic.tx_packets == 0));
            let status = cluster.status(strict);
            assert!(
                status.refusals["missing_feature"] > 0 && status.peers[0].state == PeerState::Down
            );
            assert!(
                status.peers[0]
                    .last_error
                    .as_ref()
                    .unwrap()
                    .contains("encryption is required here")
            );
        } else {
            cluster.ping(0, 1);
            assert_eq!(cluster.peer(0, 1).encrypted, !settings.contains(&Off));
        }
    }
}

#[test]
fn a_broadcast_reaches_plain_and_encrypted_peers_alike() {
    let plan = Plan { hosts: 4, ..Plan::PAIR };
    let mut cluster = plan.up(|host| host.set_encrypt(if host.index == 2 { Off } else { Prefer }));
    let frames = [100, 60_000, 100, 100, 9000].map(|len| {
        let packet = Packet { to: ip("198.51.100.255"), ..cluster.packet(0, 0, len) };
        cluster.offer(0, packet)
    });
    (1..4).for_each(|host| cluster.expect(host, &frames));
    cluster.stop(0);
}

#[test]
fn keys_change_under_load_without_a_loss() {
    let mut cluster = Plan { options: Options::FAST, ..Plan::PAIR }.up(|host| {
        roomy(host);
        host.set_encrypt(Require);
        host.config.tuning.packing = false;
    });
    for _ in 0..=2 * MESSAGES_PER_KEY / 128 {
        let sent = [0, 1].map(|host| cluster.offer_all(host, 1 - host, &[64; 128]));
        (0..2).for_each(|host| cluster.expect(1 - host, &sent[host]));
    }
    cluster.run(2 * SECOND);
    let peer = cluster.peer(0, 1);
    assert!(peer.connections[0].key_changes >= 4 && peer.connects == 1);
}

/// Reloads a host while packets are on their way in both directions. All must arrive.
fn switch(cluster: &mut Cluster, host: usize, encrypt: Encrypt) {
    let mut sent = [0, 1].map(|from| cluster.offer_all(from, 1 - from, &[100, 60_000]));
    cluster.hosts[host].set_encrypt(encrypt);
    cluster.reload(host);
    for _ in 0..20 {
        for (from, sent) in sent.iter_mut().enumerate() {
            cluster.hosts[from].turn(cluster.now);
            sent.extend(cluster.offer_all(from, 1 - from, &[1000]));
        }
        cluster.rdma.settle();
    }
    cluster.run(SECOND);
    (0..2).for_each(|from| cluster.expect(1 - from, &sent[from]));
}

#[test]
fn nodes_move_to_required_and_back_one_at_a_time_without_a_loss() {
    for is_cluster in [false, true] {
        let mut cluster = Plan::PAIR.started(|host| {
            is_cluster.then(|| host::member(host));
            host.set_encrypt(Off);
            host.config.tuning.lanes = Some(2);
        });
        cluster.ping(0, 1);
        for (host, encrypt, is_sealed, connects) in [
            (0, Prefer, false, 4),
            (1, Prefer, true, 6),
            (0, Require, true, 6),
            (1, Require, true, 6),
            (0, Prefer, true, 6),
            (1, Prefer, true, 6),
            (1, Off, false, 8),
            (0, Off, false, 8),
        ] {
            switch(&mut cluster, host, encrypt);
            let peer = cluster.peer(0, 1);
            assert_eq!(
                (peer.encrypted, peer.connects),
                (is_sealed, connects),
                "{host} to {encrypt:?}"
            );
        }
        cluster.hosts[0].set_encrypt(Require);
        cluster.reload(0);
        assert!(cluster.peer(0, 1).connections.is_empty());
    }
}

#[test]
fn a_changed_message_ends_its_connection_is_counted_and_delivers_nothing() {
    /// Takes three sealed messages of which the first was sent, one of host 0's, and a plain one.
    type Change = fn([Vec<u8>; 3], Vec<u8>, Vec<u8>) -> Vec<u8>;
    fn flipped(mut message: Vec<u8>, at: usize) -> Vec<u8> {
        message[at] ^= 1;
        message
    }
    let changes: [(&str, Change); 9] = [
        ("header", |[_, next, _], _, _| flipped(next, 2)),
        ("body", |[_, next, _], _, _| flipped(next, 6000)),
        ("tag", |[_, next, _], _, _| flipped(next.clone(), next.len() - 1)),
        ("cut", |[_, next, _], _, _| next[..next.len() - 1].into()),
        ("cut to a header", |[_, next, _], _, _| next[..HEADER_LEN].into()),
        ("repeated", |[first, ..], _, _| first),
        ("reordered", |[.., last], _, _| last),
        ("reflected", |_, theirs, _| theirs),
        ("plain", |_, _, plain| plain),
    ];
    for (name, change) in changes {
        let (mut cluster, mut puppet) = sealed_scene(Profile::RXE);
        let (mut end, mut seal) = puppet.connect_sealed(&mut cluster, |_| Vec::new());
        let received = end.poll().into_iter().filter(|it| it.wr_id < TERMS.credits.into());
        // Their second message has the number that they expect of our next.
        let theirs = Vec::from_iter(received.map(|it| end.message(&it))).remove(1);
        let frames = [(); 3].map(|()| cluster.packet(2, 0, 9000).frame());
        let messages = frames.each_ref().map(|frame| sealed(&mut seal, &data(frame)));
        end.send(0, &messages[0]);
        cluster.expect(0, &frames[..1]);

        let honest = messages[1].clone();
        end.send(1, &change(messages, theirs, data(&frames[1])));
        end.send(2, &honest);
        assert!(puppet.was_dropped(&mut cluster, &end), "{name}");
        cluster.expect(0, &[]);
        assert_eq!(cluster.drops(0), [("bad_seal", 1)], "{name}");
        assert!(cluster.peer(0, 2).last_error.unwrap().contains("fails authentication"));
        cluster.ping(0, 1);
    }
}

/// The lane gets these before it has the keys.
#[test]
fn only_a_sealed_nudge_may_follow_the_confirmation_at_once() {
    type Early = fn(&mut Seal) -> Vec<Vec<u8>>;
    let cases: [(Early, bool); 3] = [
        (|seal| [(); 2].map(|()| sealed(seal, &message(Kind::Credit, &[]))).into(), true),
        (|_| vec![message(Kind::Credit, &[0; 16])], false),
        (|_| vec![message(Kind::Control, &Record::Version("forged".into()).encode())], false),
    ];
    for (early, is_kept) in cases {
        let (mut cluster, mut puppet) = sealed_scene(Profile::RXE);
        let (mut end, mut seal) = puppet.connect_sealed(&mut cluster, early);
        assert_eq!(
            (puppet.was_dropped(&mut cluster, &end), cluster.peer(0, 2).version),
            (!is_kept, None)
        );
        if is_kept {
            let frame = cluster.packet(2, 0, 100).frame();
            end.send(0, &sealed(&mut seal, &data(&frame)));
            cluster.expect(0, &[frame]);
        }
    }
}

#[test]
fn a_floating_address_keeps_its_packets_while_the_connections_are_renewed() {
    let shared = ip("198.51.100.200");
    let mut cluster = Plan::PAIR.up(|host| {
        host.set_encrypt(if host.index == 0 { Off } else { Prefer });
        host.config.interface.floating = vec![shared.into()];
    });
    cluster.daemon(1).node.set_own_addresses([shared], std::time::SystemTime::UNIX_EPOCH);
    cluster.settle();
    cluster.hosts[0].set_encrypt(Prefer);
    cluster.reload(0);
    let step = |_| {
        (0..2).for_each(|host| _ = cluster.hosts[host].turn(cluster.now));
        cluster.rdma.settle();
        let packet = Packet { to: shared, ..cluster.packet(0, 1, 100) };
        cluster.offer(0, packet)
    };
    let sent = Vec::from_iter((0..20).map(step));
    cluster.run(SECOND);
    cluster.expect(1, &sent);
    assert!(cluster.peer(0, 1).encrypted);
}
