//! Two machines against each other, on a virtual clock.

use std::net::{IpAddr, Ipv4Addr};

use super::*;
use crate::config::Key;
use crate::link::handshake::{Matched, Request};
use crate::packet::Offloads;

const ENDS: Ends = Ends {
    connecting: IpAddr::V4(Ipv4Addr::new(192, 0, 2, 1)),
    accepting: IpAddr::V4(Ipv4Addr::new(192, 0, 2, 2)),
};

fn identity(host: u8) -> Identity {
    Identity::new([198, 51, 100, host].into(), 7)
}

fn terms(features: Features) -> Terms {
    let (offloads, keepalive) = (Offloads::NONE, None);
    Terms { mtu: 1500, offloads, features, credits: 4, keepalive, connections: 1, endpoints: 1 }
}

fn policy(host: u8) -> Policy<'static> {
    Policy {
        own_identity: identity(host),
        admit: &|_| Ok(()),
        superseded_by: Features::empty(),
        requires_encryption: false,
        rival_is_confirming: false,
        needs_round_trip: false,
    }
}

/// Host 1 has called host 2, whose acceptance is on its way.
struct Call {
    caller: Machine,
    answerer: Machine,
    acceptance: Vec<u8>,
    now: Instant,
}

impl Call {
    fn new(answerer_offers: Features) -> Self {
        let (now, keys) = (Instant::now(), [Key([1; 32])]);
        let mut caller = Machine::call(Initiator::new(identity(1), 0, &keys, [1; 16]), now);
        let actions = caller.handle(Input::ReceivesPosted(&[]), &policy(1), now).unwrap();
        let [Action::Connect(request)] = &actions[..] else { panic!("{actions:?}") };
        let matched = Matched::new(Request::parse(request).unwrap(), &keys).unwrap();
        let responder = matched.answer(identity(2), [2; 16], ENDS, terms(answerer_offers));
        let mut answerer = Machine::answer(responder, now);
        let actions = answerer.handle(Input::ReceivesPosted(&[]), &policy(2), now).unwrap();
        let [Action::Accept(acceptance)] = &actions[..] else { panic!("{actions:?}") };
        Self { caller, answerer, acceptance: acceptance.clone(), now }
    }

    /// Returns the caller's confirmation. The caller offers every feature.
    fn accept(&mut self, policy: &Policy) -> Result<Vec<u8>, End> {
        let (data, terms) = (&self.acceptance, terms(Features::all() - Features::ETHERNET));
        match &self.caller.handle(
            Input::Accepted { data, ends: ENDS, exchanged: &[], terms },
            policy,
            self.now,
        )?[..]
        {
            [Action::Activate(..), Action::Send(Kind::Confirm, body)] => Ok(body.clone()),
            other => panic!("{other:?}"),
        }
    }

    fn tell_answerer(&mut self, kind: Kind, body: &[u8]) -> Result<Vec<Action>, End> {
        self.answerer.handle(Input::Message(kind, body), &policy(2), self.now)
    }
}

#[test]
fn an_established_connection_tells_its_version_and_takes_control_messages() {
    let (version, terms) =
        (Record::Version(env!("CARGO_PKG_VERSION").into()), terms(Features::MANDATORY));
    let mut call = Call::new(Features::MANDATORY);
    // Bytes behind a confirmation are for later versions.
    let confirmation = [call.accept(&policy(1)).unwrap(), vec![9; 32]].concat();
    let answered = call.tell_answerer(Kind::Confirm, &confirmation).unwrap();
    let heard = call.caller.handle(Input::Heard, &policy(1), call.now).unwrap();
    let received = call.tell_answerer(Kind::Control, &version.encode());

    let expected = vec![Action::Establish(terms), Action::Send(Kind::Control, version.encode())];
    assert_eq!(received, Ok(vec![Action::Receive(version)]));
    assert_eq!(answered[..2], [Action::Activate(identity(1), terms, None), empty_message()]);
    assert_eq!((&answered[2..], &heard), (&expected[..], &expected));
    assert_eq!((call.caller.deadline(), call.answerer.deadline()), (None, None));
}

#[test]
fn only_a_control_message_shows_a_round_trip() {
    let mut call = Call::new(Features::MANDATORY);
    let confirmation = call.accept(&policy(1)).unwrap();
    let policy = Policy { needs_round_trip: true, ..policy(2) };
    let mut tell = |input| call.answerer.handle(input, &policy, call.now).unwrap();
    let answered = tell(Input::Message(Kind::Confirm, &confirmation));
    assert_eq!(answered[1..], [empty_message()]);
    assert_eq!((tell(Input::Heard), tell(Input::Message(Kind::Credit, &[]))), (vec![], vec![]));
    assert_eq!(call.answerer.deadline(), Some(call.now + HANDSHAKE));

    let actions = call.tell_answerer(Kind::Control, &Record::OlderClosed.encode()).unwrap();
    assert!(matches!(actions[..], [Action::Establish(_), _, Action::Receive(Record::OlderClosed)]));
}

#[test]
fn an_answer_without_a_mandatory_feature_is_refused_as_too_old() {
    for lacking in Features::MANDATORY {
        let end = Call::new(Features::MANDATORY - lacking).accept(&policy(1));
        assert_eq!(end, Err(End::Refused(REFUSED_HERE, Refusal::TooOld)));
    }
}

#[test]
fn either_side_refuses_a_peer_that_does_not_encrypt_if_it_requires_that() {
    let strict = |own| Policy { requires_encryption: true, ..policy(own) };
    let end = Call::new(Features::MANDATORY).accept(&strict(1)).unwrap_err();
    assert!(
        end.to_string().starts_with("refused by this node: encryption is required here"),
        "{end}"
    );

    let mut call = Call::new(Features::MANDATORY);
    let confirmation = call.accept(&policy(1)).unwrap();
    let input = Input::Message(Kind::Confirm, &confirmation);
    let end = call.answerer.handle(input, &strict(2), call.now);
    assert_eq!(end, Err(End::Refused(REFUSED_HERE, Refusal::NoEncryption)));
}

/// The peer uses a confirmed call at once, so a late acceptance must not cut the wait short.
#[test]
fn an_unanswered_caller_nudges_until_its_confirmation_times_out() {
    let mut call = Call::new(Features::MANDATORY);
    call.now += HANDSHAKE - NUDGE / 2;
    call.accept(&policy(1)).unwrap();
    let mut nudges = 0;
    let (end, when) = loop {
        let now = call.caller.deadline().unwrap();
        match call.caller.handle(Input::Timer, &policy(1), now) {
            Ok(actions) => assert_eq!(actions, [empty_message()]),
            Err(end) => break (end, now),
        }
        nudges += 1;
    };
    assert_eq!((end, when - call.now, NUDGE * (nudges + 1)), (End::TimedOut, HANDSHAKE, HANDSHAKE));
}

#[test]
fn before_its_proof_a_caller_may_send_nothing_but_a_whole_confirmation() {
    for (kind, violation) in [
        (Kind::Credit, Violation::OutOfTurn),
        (Kind::Control, Violation::OutOfTurn),
        (Kind::Confirm, Violation::Truncated),
    ] {
        assert_eq!(
            Call::new(Features::all() - Features::ETHERNET).tell_answerer(kind, &[]),
            Err(violation.into())
        );
    }
}

/// Whatever one changed bit of the acceptance or the confirmation does, it gives no plain connection.
#[test]
fn nothing_on_the_path_lowers_encryption_or_changes_the_cipher() {
    let offers = Features::MANDATORY | Features::ENCRYPTION | Features::AES | Features::WRITE;
    let answered = |call: &mut Call, confirmation: &[u8]| {
        call.tell_answerer(Kind::Confirm, confirmation).ok().map(|actions| match &actions[0] {
            Action::Activate(_, terms, Some(keys)) => (terms.features, keys.cipher),
            other => panic!("{other:?}"),
        })
    };
    let mut honest = Call::new(offers);
    let confirmation = honest.accept(&policy(1)).unwrap();
    assert_eq!(
        answered(&mut honest, &confirmation),
        Some((offers - Features::WRITE, Cipher::Aes256Gcm))
    );

    // The addresses behind the accept only explain a failure.
    for at in (0..96).chain(128..honest.acceptance.len()) {
        let mut call = Call::new(offers);
        call.acceptance[at] ^= 1 << (at % 8);
        assert!(call.accept(&policy(1)).is_err(), "byte {at}");
        call.acceptance.truncate(at);
        assert!(call.accept(&policy(1)).is_err(), "{at} bytes");
    }
    for (at, is_cut) in (0..confirmation.len()).flat_map(|at| [(at, false), (at, true)]) {
        let mut call = Call::new(offers);
        let mut changed = call.accept(&policy(1)).unwrap();
        changed[at] ^= 0x80;
        changed.truncate(if is_cut { at } else { usize::MAX });
        assert_eq!(answered(&mut call, &changed), None, "byte {at}");
    }
}
