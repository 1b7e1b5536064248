//! Any bytes in the place of a request, an acceptance, a confirmation and a rejection.
//!
//! The input's first byte says how many keys both sides have.

use rctun::config::Key;
use rctun::link::handshake::{Confirm, Ends, Identity, Matched, Proved, Request, Responder};
use rctun::link::refusal::Refusal;
use rctun::link::timers::MIN_KEEPALIVE;
use rctun::link::wire::{MAX_CONNECTIONS, MAX_WINDOW, MIN_WINDOW};
use zerocopy::{FromBytes, IntoBytes};

use crate::support::host::{overlay, underlay};
use crate::support::puppet::{TERMS, initiator};

const KEYS: [Key; 2] = [Key([1; 32]), Key([2; 32])];

fn ends() -> Ends {
    Ends { connecting: underlay(0, 0), accepting: underlay(1, 0) }
}

fn respond(request: &[u8], keys: &[Key]) -> Result<Responder, Refusal> {
    let request = Request::parse(request)?;
    assert!(request.index() < MAX_CONNECTIONS);
    Ok(Matched::new(request, keys)?.answer(Identity::new(overlay(1), 8), [3; 16], ends(), TERMS))
}

pub fn seeds() -> Vec<Vec<u8>> {
    let mut seeds = vec![[&[0], &Refusal::WrongKey.encode()[..]].concat()];
    for count in 0..3 {
        let keys = &KEYS[..count.into()];
        let caller = initiator(0, 0, keys);
        let responder = respond(caller.request(), keys).unwrap();
        let (_, confirm) = caller.accepted(responder.accept(), ends(), &[], &TERMS).unwrap();
        let steps = [caller.request(), responder.accept(), confirm.as_bytes()];
        seeds.extend(steps.map(|step| [&[count], step].concat()));
    }
    seeds
}

pub fn check(data: &[u8]) -> bool {
    let [count, data @ ..] = data else { return false };
    let keys = &KEYS[..usize::from(count % 3)];
    let caller = initiator(0, 0, keys);
    let responder = respond(caller.request(), keys).unwrap();
    let (_, confirm) = caller.accepted(responder.accept(), ends(), &[], &TERMS).unwrap();

    let answered =
        respond(data, keys).and_then(|it| caller.accepted(it.accept(), ends(), &[], &TERMS));
    let confirmed = Confirm::read_from_prefix(data).ok().map(|it| responder.confirmed(&it.0));
    let outcomes = [
        (answered.ok().map(|it| it.0), caller.request()),
        (caller.accepted(data, ends(), &[], &TERMS).ok().map(|it| it.0), responder.accept()),
        (confirmed.and_then(Result::ok), confirm.as_bytes()),
    ];
    let mut valid = false;
    for (proved, honest) in outcomes {
        let Some(Proved { terms, key, .. }) = proved else { continue };
        assert!(keys.is_empty() || data.starts_with(honest), "a changed step was believed");
        assert!(key.map_or(keys.is_empty(), |key| keys.contains(&key)));
        assert!((576..=TERMS.mtu).contains(&terms.mtu) && TERMS.offloads.contains(terms.offloads));
        assert!((MIN_WINDOW..=MAX_WINDOW).contains(&terms.credits));
        assert!((1..=MAX_CONNECTIONS).contains(&terms.connections));
        assert!(terms.keepalive.is_none_or(|interval| interval >= MIN_KEEPALIVE));
        valid = true;
    }

    let refusal = Refusal::decode(data);
    assert_eq!(Refusal::decode(&refusal.encode()).name(), refusal.name());
    assert!(refusal == Refusal::Malformed || data.starts_with(b"rctn"));
    valid || data == refusal.encode()
}
