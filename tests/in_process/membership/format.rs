//! The bytes of gossip, which every later release has to understand.

use std::time::{Duration, Instant, SystemTime};

use foca::{Header, Message, State};
use rctun::cluster::auth::{Authenticator, Envelope};
use rctun::cluster::wire::{Body, Entry, Id, Presence, Update};
use rctun::cluster::{Contact, Gossip, Member, fields, join_digest};
use rctun::config::{Encrypt, Endpoint, Fingerprint, Host, Key};
use rctun::routing::FloatingClaim;
use rctun_testkit::gossip::{KEY, member, socket};

/// Ignores white space.
fn bytes(hex: &str) -> Vec<u8> {
    let digits: String = hex.split_whitespace().collect();
    let byte = |at| u8::from_str_radix(&digits[at..at + 2], 16).unwrap();
    (0..digits.len()).step_by(2).map(byte).collect()
}

#[test]
fn golden_bytes_of_the_header_and_tags() {
    let keys = [Key([1; 32]), Key([2; 32])];
    let envelope = Envelope { sender: 0x11, receiver: 0x22, stamp: 0x33, digest: 0x44 };
    let covered =
        bytes("72637467 01 02 0001 0000000000000011 0000000000000022 0000000000000033 00000044 02");
    let tags = bytes("ec2600b8bcdd838d80961b1e8b35c621 18a39b9d4833b6ac19e58a98814cc7f5");
    let datagram = [covered, tags].concat();
    assert_eq!(Authenticator::new(&keys).sign(envelope, &Body::Welcome.encode()), datagram);
    for key in keys {
        assert_eq!(Authenticator::new(&[key]).verify(&datagram), Ok((envelope, &[2][..])));
    }
}

#[test]
fn golden_bytes_of_each_body() {
    let [a, b, c] = ["0a", "0b", "0c"].map(|run| format!("00000000000000{run} 00000001"));
    let id = |run| Id { run, generation: 1 };
    let entry = |presence| Entry { id: id(12), presence, version: 2, since: 3, fields: &[0xff] };
    let entry_hex = |presence| format!("001a {c} {presence} 00000002 0000000000000003 ff");
    let header = |message| Header { src: id(10), src_incarnation: 5, dst: id(11), message };
    let swim = |message, hex: &str| {
        let body = Body::Swim { header: header(message), updates: vec![], entries: vec![] };
        (body, format!("03 {a} 0005 {b} {hex} 0000"))
    };
    let (target, origin, probe_number) = (id(12), id(12), 7);
    let states = [State::Alive, State::Suspect, State::Down];
    let to = "192.0.2.1:4756".parse().unwrap();
    let cases = [
        (Body::Hello { to, endpoints: vec![] }, "01 04c0000201 1294".into()),
        (
            Body::Hello { to, endpoints: vec![[192, 0, 2, 2].into()] },
            "01 04c0000201 1294 04c0000202".into(),
        ),
        (Body::Welcome, "02".into()),
        swim(Message::Ping(7), "0107"),
        swim(Message::Ack(7), "0207"),
        swim(Message::PingReq { target, probe_number }, &format!("0307 {c}")),
        swim(Message::IndirectPing { origin, probe_number }, &format!("0407 {c}")),
        swim(Message::IndirectAck { target, probe_number }, &format!("0507 {c}")),
        swim(Message::ForwardedAck { origin, probe_number }, &format!("0607 {c}")),
        (
            Body::Swim {
                header: header(Message::Gossip),
                updates: states.map(|state| Update::new(id(12), 6, state)).into(),
                entries: vec![entry(Presence::Live)],
            },
            format!(
                "03 {a} 0005 {b} 0000 0003 {c} 0006 00 {c} 0006 01 {c} 0006 02 {}",
                entry_hex("00")
            ),
        ),
        (
            Body::Pull { start: 9, digests: Box::new([0x0102_0304; 256]) },
            format!("04 0000000000000009 {}", "01020304".repeat(256)),
        ),
        (
            Body::Entries {
                next: 9,
                entries: [Presence::Silent, Presence::Left].map(entry).into(),
            },
            format!("05 0000000000000009 {} {}", entry_hex("01"), entry_hex("02")),
        ),
    ];
    for (body, hex) in cases {
        assert_eq!(body.encode(), bytes(&hex), "{body:?}");
        assert_eq!(Body::parse(&bytes(&hex)), Ok(body));
    }
}

#[test]
fn golden_bytes_of_a_member_and_unknown_fields_are_skipped() {
    let ip = |text: &str| text.parse().unwrap();
    let member = Member {
        run: 1,
        name: "ab".into(),
        addresses: vec![ip("198.51.100.1"), ip("2001:db8::1")],
        endpoints: vec![ip("192.0.2.1")],
        port: 4756,
        tcp_port: 4757,
        advertise: vec!["203.0.113.0/25".parse().unwrap()],
        floating: vec![FloatingClaim { address: ip("198.51.100.200"), stamp: 9 }],
        groups: Some(vec![ip("239.1.2.3")]),
        ..Member::default()
    };
    let golden = bytes(
        "01 0002 6162
         02 0016 04c6336401 0620010db8000000000000000000000001
         03 0005 04c0000201
         04 0004 1294 1295
         05 0006 04cb007100 19
         06 000d 04c63364c8 0000000000000009
         07 0005 04ef010203",
    );
    assert_eq!(fields::encode(&member), golden);
    assert_eq!(fields::parse(1, &[bytes("63 0001 00"), golden].concat()), Ok(member));
}

#[test]
fn golden_bytes_of_a_first_hello_pin_the_digest_and_the_stamp() {
    let (now, wall) = (Instant::now(), SystemTime::UNIX_EPOCH + Duration::from_nanos(0x99));
    let me = Member { run: 0x11, ..member(0) };
    let mut gossip = Gossip::new(me, &[KEY], 1, now, wall).unwrap();
    gossip.set_seeds(vec![socket(1)]);
    gossip.poll(now);
    let (to, datagram) = gossip.next_datagram().unwrap();
    let digest = blake3::hash(&bytes("0000000000000011 00000000 00000001"));
    let digest = u32::from_be_bytes(*digest.as_bytes().first_chunk().unwrap());
    let envelope = Envelope { sender: 0x11, receiver: 0, stamp: 0x99, digest };
    assert_eq!(to, socket(1));
    assert_eq!(
        Authenticator::new(&[KEY]).verify(&datagram),
        Ok((envelope, &bytes("01 04c6120002 1294 04c6120001")[..]))
    );
}

const SHORTEST_MEMBER: &str = "02 0005 04c6130001  03 0005 04c6120001  04 0004 1294 1294";

fn shortest_member() -> Member {
    Member { name: String::new(), groups: None, ..member(0) }
}

#[test]
fn golden_bytes_of_the_optional_fields() {
    let member = Member {
        serial: Some(5),
        join_digest: 6,
        yielded: shortest_member().addresses,
        encrypt: Some(Encrypt::Require),
        key_fingerprints: vec![Fingerprint(7), Fingerprint(8)],
        version: Some("1.2".into()),
        ciphers: Some(9),
        forgotten: vec![[192, 0, 2, 1].into()],
        ..shortest_member()
    };
    let golden = bytes(&format!(
        "{SHORTEST_MEMBER}
         08 0008 0000000000000005
         09 0004 00000006
         0a 0001 01
         0b 0001 02
         0c 0008 00000007 00000008
         0d 0003 312e32
         0e 0004 00000009
         0f 0005 04c0000201"
    ));
    assert_eq!(fields::encode(&member), golden);
    assert_eq!(fields::parse(0, &golden), Ok(member));
}

#[test]
fn an_invalid_optional_field_is_ignored() {
    let long_version = format!("0d 0021 {}", "39".repeat(33));
    let many_keys = format!("0c 000c {}", "00000007".repeat(3));
    let short = [
        "08 0001 05",
        "09 0000",
        "0a 0002 0101",
        "0b 0001 03",
        "0c 0003 000007",
        "0e 0001 09",
        "0f 0002 04c0",
    ];
    for field in short.into_iter().chain(["0d 0003 310a32", &long_version, &many_keys]) {
        let fields = bytes(&format!("{field} {SHORTEST_MEMBER}"));
        assert_eq!(fields::parse(0, &fields), Ok(shortest_member()), "{field}");
    }
}

#[test]
fn floating_addresses_are_sorted_and_the_latest_duplicate_stays() {
    let claim = |host, stamp| FloatingClaim { address: [192, 0, 2, host].into(), stamp };
    let floating = vec![claim(2, 1), claim(1, 1), claim(2, 3), claim(2, 2)];
    let fields = fields::encode(&Member { floating, ..member(0) });
    assert_eq!(fields::parse(0, &fields).unwrap().floating, [claim(1, 1), claim(2, 3)]);
}

#[test]
fn a_full_entry_leaves_out_only_its_version_and_groups() {
    let ips = |count| (1..=count).map(|host| [0x2001, 0xdb8, 0, 0, 0, 0, 0, host].into());
    let full = Member {
        name: "n".repeat(64),
        addresses: ips(8).collect(),
        endpoints: ips(8).collect(),
        advertise: ips(16).map(|address: std::net::IpAddr| address.into()).collect(),
        floating: ips(16).map(|address| FloatingClaim { address, stamp: 1 }).collect(),
        serial: Some(5),
        join_digest: 6,
        yielded: ips(8).collect(),
        encrypt: Some(Encrypt::Off),
        key_fingerprints: vec![Fingerprint(7), Fingerprint(8)],
        version: Some("1.2.3".into()),
        groups: Some(vec![[239, 1, 2, 3].into()]),
        ..member(0)
    };
    let parsed = fields::parse(0, &fields::encode(&full));
    assert_eq!(parsed, Ok(Member { version: None, groups: None, ..full }));
}

#[test]
fn golden_hashes_of_a_key_a_join_list_and_the_receiver_of_a_hello() {
    let hash =
        |data: &[u8]| u32::from_be_bytes(*blake3::hash(data).as_bytes().first_chunk().unwrap());
    let gossip = Gossip::new(member(0), &[KEY], 1, Instant::now(), SystemTime::UNIX_EPOCH).unwrap();
    let derived = blake3::derive_key("rctun key fingerprint 1", &KEY.0);
    assert_eq!(gossip.me().key_fingerprints, [Fingerprint(hash(&derived))]);

    let name = Endpoint { host: Host::Name("seed".into()), port: None };
    let address = Endpoint { host: Host::Address([192, 0, 2, 1].into()), port: Some(9) };
    assert_eq!(join_digest(&[name.clone(), address, name]), hash(b"192.0.2.1:9\nseed\n"));

    let contact = Contact { identity: [192, 0, 2, 1].into(), join_digest: 6, sockets: vec![] };
    assert_eq!(contact.receiver(), u64::from(hash(&bytes("04c0000201"))) << 32 | 6);
}
