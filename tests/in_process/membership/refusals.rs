//! Datagrams that are not to be believed are counted, and change nothing.

use rctun::cluster::auth::{Authenticator, Envelope};
use rctun::cluster::wire::{Body, Entry, Id, Presence};
use rctun::cluster::{Event, MAX_DATAGRAM, MAX_MEMBERS, Refusal, STALE, fields};
use rctun::config::Key;
use rctun_testkit::gossip::{Datagram, KEY, Simulator, identity, member, socket};

use super::{expect_no_event, settled};
use crate::support::cluster::SECOND;

/// The number of a node that is not in the cluster.
const OUTSIDER: usize = 50;

fn refusals(cluster: &Simulator) -> [u64; Refusal::ALL.len()] {
    Refusal::ALL.map(|reason| cluster.nodes[0].gossip().counters().refused(reason))
}

/// Gives node 0 a datagram that must cause no event, and says how it was counted. Its only answer can be
/// the shorter one that tells of a wrong key.
#[track_caller]
fn refusal(cluster: &mut Simulator, datagram: &[u8]) -> Refusal {
    let state = |cluster: &Simulator| {
        let gossip = cluster.nodes[0].gossip();
        (cluster.sent.len(), gossip.deadline(), gossip.clock(cluster.now()))
    };
    let (counts, before) = (refusals(cluster), state(cluster));
    cluster.deliver(0, socket(OUTSIDER), datagram);
    let answer = cluster.sent.pop_if(|it| it.to == socket(OUTSIDER));
    assert_eq!(state(cluster), before);
    expect_no_event(cluster);
    let after = refusals(cluster);
    assert_eq!(after.iter().sum::<u64>(), counts.iter().sum::<u64>() + 1);
    let reason = Refusal::ALL[(0..after.len()).find(|&at| after[at] > counts[at]).unwrap()];
    assert!(answer.is_none_or(|it| reason == Refusal::WrongKey && it.bytes.len() < datagram.len()));
    reason
}

#[track_caller]
fn expect_no_aftermath(mut cluster: Simulator) {
    cluster.run(30 * SECOND);
    expect_no_event(&cluster);
    assert!(cluster.sent.iter().all(|datagram| datagram.to != socket(OUTSIDER)));
}

/// The envelope of a new datagram for node 0.
fn envelope(cluster: &Simulator) -> Envelope {
    let gossip = cluster.nodes[0].gossip();
    let stamp = gossip.clock(cluster.now()) + 1;
    Envelope { sender: 1, receiver: gossip.me().run, stamp, digest: 0 }
}

fn entry(run: u64, fields: &[u8]) -> Vec<u8> {
    let (id, presence) = (Id { run, generation: 0 }, Presence::Live);
    let entries = vec![Entry { id, presence, version: 1, since: 0, fields }];
    Body::Entries { next: 0, entries }.encode()
}

/// A datagram that makes the outsider a member, if it is believed.
fn newcomer(cluster: &Simulator, key: Key) -> Vec<u8> {
    Authenticator::new(&[key])
        .sign(envelope(cluster), &entry(1, &fields::encode(&member(OUTSIDER))))
}

#[test]
fn the_datagram_that_these_tests_spoil_is_believed_when_whole() {
    let mut cluster = settled(3, 1);
    cluster.deliver(0, socket(OUTSIDER), &newcomer(&cluster, KEY));
    assert_eq!(cluster.nodes[0].sees(identity(OUTSIDER)), Some(1));
    assert_eq!(refusals(&cluster), [0; Refusal::ALL.len()]);
}

#[test]
fn a_stranger_another_version_and_a_wrong_key() {
    let mut cluster = settled(3, 1);
    for noise in [&b""[..], b"rct", b"GET / HTTP/1.1\r\n\r\n", &[0; 65_507]] {
        assert_eq!(refusal(&mut cluster, noise), Refusal::Stranger);
    }
    let mut later = newcomer(&cluster, KEY);
    later[4] += 1;
    assert_eq!(refusal(&mut cluster, &later), Refusal::Version);
    let foreign = newcomer(&cluster, Key([9; 32]));
    assert_eq!(refusal(&mut cluster, &foreign), Refusal::WrongKey);
    let hello = Body::Hello { to: socket(0), endpoints: Vec::new() };
    let unsigned = Authenticator::new(&[]).sign(envelope(&cluster), &hello.encode());
    assert_eq!(refusal(&mut cluster, &unsigned), Refusal::WrongKey);
    expect_no_aftermath(cluster);
}

#[test]
fn a_wrong_key_gets_a_few_answers_that_reveal_nothing_and_get_none_themselves() {
    let mut cluster = settled(3, 1);
    let foreign = newcomer(&cluster, Key([9; 32]));
    let answer = [&b"rctg\x01"[..], &[0; 31]].concat();
    for (datagram, answers) in [(&answer, 0), (&foreign, 16)] {
        cluster.sent.clear();
        for _ in 0..1000 {
            cluster.deliver(0, socket(OUTSIDER), datagram);
        }
        assert_eq!(cluster.sent.len(), answers);
        assert!(cluster.sent.iter().all(|it| it.bytes == answer));
    }
}

#[test]
fn cut_short_oversized_or_with_any_bit_changed() {
    let mut cluster = settled(3, 1);
    let whole = newcomer(&cluster, KEY);
    for len in 4..whole.len() {
        assert_eq!(refusal(&mut cluster, &whole[..len]), Refusal::Truncated);
    }
    for len in [whole.len() + 1, MAX_DATAGRAM + 1, 65_507] {
        let mut long = whole.clone();
        long.resize(len, 0);
        assert_eq!(refusal(&mut cluster, &long), Refusal::Oversized);
    }
    for bit in 0..8 * whole.len() {
        let mut changed = whole.clone();
        changed[bit / 8] ^= 1 << (bit % 8);
        let reason = refusal(&mut cluster, &changed);
        assert!(bit < 64 || reason == Refusal::WrongKey, "{reason:?} for bit {bit}");
    }
    expect_no_aftermath(cluster);
}

#[test]
fn replayed_at_once_later_elsewhere_or_after_a_restart() {
    let mut cluster = settled(3, 1);
    cluster.run(5 * SECOND);
    // What was sent last may not have arrived yet.
    let recorded = cluster.sent.clone();
    cluster.run(SECOND);
    let is_hello = |bytes: &[u8]| Authenticator::new(&[KEY]).verify(bytes).unwrap().0.receiver == 0;
    let (hellos, others): (Vec<_>, Vec<_>) = recorded.iter().partition(|it| is_hello(&it.bytes));
    let (ours, theirs): (Vec<_>, Vec<_>) = others.into_iter().partition(|it| it.to == socket(0));
    let hellos = Vec::from_iter(hellos.into_iter().filter(|it| it.from != 0));
    assert!([ours.len(), theirs.len(), hellos.len()].iter().all(|&count| count > 2));

    let all_are = |cluster: &mut Simulator, datagrams: &[&Datagram], reason| {
        datagrams.iter().for_each(|it| assert_eq!(refusal(cluster, &it.bytes), reason));
    };
    all_are(&mut cluster, &ours, Refusal::Replayed);
    all_are(&mut cluster, &theirs, Refusal::Misaddressed);
    for hello in hellos {
        let reason = if hello.to == socket(0) { Refusal::Replayed } else { Refusal::Misaddressed };
        all_are(&mut cluster, &[hello], reason);
    }
    cluster.run(STALE);
    all_are(&mut cluster, &ours, Refusal::Stale);

    cluster.start(0);
    cluster.run(30 * SECOND);
    cluster.nodes.iter_mut().for_each(|node| node.events.clear());
    all_are(&mut cluster, &ours, Refusal::Misaddressed);
    expect_no_aftermath(cluster);
}

#[test]
fn authentic_but_unreadable() {
    let mut cluster = settled(3, 1);
    let nameless = fields::encode(&rctun::cluster::Member { addresses: vec![], ..member(9) });
    for body in [vec![], vec![99], vec![3, 0], entry(1, &[1, 0, 9]), entry(1, &nameless)] {
        cluster.run(SECOND);
        let envelope = Envelope { stamp: envelope(&cluster).stamp - 2, ..envelope(&cluster) };
        let datagram = Authenticator::new(&[KEY]).sign(envelope, &body);
        assert_eq!(refusal(&mut cluster, &datagram), Refusal::Malformed);
    }
    expect_no_aftermath(cluster);
}

#[test]
fn members_beyond_the_limit() {
    let mut cluster = Simulator::new(1, 1);
    cluster.records = true;
    cluster.start(0);
    for number in 1..MAX_MEMBERS + 5 {
        let body = entry(number as u64, &fields::encode(&member(number)));
        let datagram = Authenticator::new(&[KEY]).sign(envelope(&cluster), &body);
        cluster.deliver(0, socket(1), &datagram);
    }
    assert!(cluster.nodes[0].events.iter().all(|event| matches!(event, Event::Up(_))));
    assert_eq!(cluster.nodes[0].events.len(), MAX_MEMBERS - 1);
    assert_eq!(refusals(&cluster)[Refusal::Full as usize], 5);
}
