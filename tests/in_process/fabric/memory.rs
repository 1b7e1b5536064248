//! The memory fabric catches each broken rule, and each of its faults strikes.

use std::sync::Arc;

use rctun::buffer::{CAPACITY, Region, Sge};
use rctun::fabric::{Access, Error, Event, Fabric, MAX_CONNECT_DATA, SendOp, SendRequest};
use rctun_testkit::{Census, Fault, Network, Options, Profile, Rule};

use super::{Bench, CALLER, LISTENER};
use crate::support::endpoint::{DEPTH, Endpoint};

fn connected(profile: Profile) -> (Bench, Endpoint, Endpoint) {
    let mut bench = Bench::memory(Options::stepped(1), profile);
    let (caller, listener) = bench.connect();
    (bench, caller, listener)
}

fn broken(bench: &Bench) -> Vec<Rule> {
    bench.network().violations().iter().map(|violation| violation.rule).collect()
}

#[track_caller]
fn breaks(rule: Rule, misuse: impl FnOnce(&mut Bench, &mut Endpoint, &mut Endpoint)) {
    let (mut bench, mut caller, mut listener) = connected(Profile::SIW);
    misuse(&mut bench, &mut caller, &mut listener);
    bench.settle();
    caller.poll();
    assert_eq!(broken(&bench), [rule]);
}

#[track_caller]
fn refuses_send(rule: Rule, spoil: impl FnOnce(&mut SendRequest)) {
    breaks(rule, |_, caller, _| {
        let mut request = caller.request(0, &[1; 81]);
        spoil(&mut request);
        assert_eq!(caller.post(&[request]).unwrap_err().posted, 0);
    });
}

#[test]
fn bad_sends_are_caught() {
    refuses_send(Rule::ZeroLengthEntry, |send| send.data.length = 0);
    refuses_send(Rule::BadKey, |send| send.data.lkey += 1);
    refuses_send(Rule::BadKey, |send| send.data.length = u32::MAX);
    refuses_send(Rule::BeyondDevice, |send| send.inline = true);
    let op = SendOp::Write { addr: 0, rkey: 0, immediate: Some(1) };
    refuses_send(Rule::BeyondDevice, |send| send.op = op);
    refuses_send(Rule::LongSendUnsignalled, |send| {
        (send.signalled, send.data.length) = (false, 4096)
    });
    breaks(Rule::MissingReceive, |_, caller, _| caller.send(0, b"x"));
    breaks(Rule::MessageTooLong, |_, caller, listener| {
        listener.receive(0);
        caller.send(0, &[1; CAPACITY + 1]);
    });
    breaks(Rule::SentTooEarly, |_, _, listener| {
        let request = listener.request(0, b"x");
        listener.post(&[request]).unwrap_err();
    });
}

#[test]
fn bad_receives_are_caught() {
    breaks(Rule::BeyondDevice, |_, caller, _| {
        caller.post_receive(0, &[0, 1, 2, 3].map(|slot| caller.entry(slot, 1))).unwrap_err();
    });
    breaks(Rule::ReceiveQueueFull, |_, caller, _| {
        (0..DEPTH).for_each(|slot| caller.receive(slot));
        caller.post_receive(0, &[caller.entry(DEPTH, 1)]).unwrap_err();
    });
    breaks(Rule::PostedTwice, |_, caller, _| {
        caller.receive(0);
        caller.post_receive(0, &[caller.entry(1, 1), caller.entry(0, 100)]).unwrap_err();
    });
    breaks(Rule::PostedTwice, |_, caller, listener| {
        listener.receive(0);
        caller.send(0, b"x");
        caller.post_receive(0, &[caller.entry(DEPTH, 1)]).unwrap_err();
    });
}

#[test]
fn a_buffer_that_is_touched_while_posted_is_caught() {
    for receive in [true, false] {
        breaks(Rule::TouchedWhilePosted, |_, caller, listener| {
            listener.receive(0);
            caller.send(0, b"x");
            if receive { listener.write(0, &[0; 16]) } else { caller.write(DEPTH, b"y") }
        });
    }
}

#[test]
fn unsignalled_sends_keep_their_slots_until_a_later_completion_is_polled() {
    breaks(Rule::SendQueueFull, |bench, caller, listener| {
        for n in 0..DEPTH {
            listener.receive(n);
            let request = SendRequest { signalled: n + 1 == DEPTH, ..caller.request(n, b"x") };
            caller.post(&[request]).unwrap();
        }
        bench.settle();
        let request = caller.request(0, b"x");
        caller.post(&[request]).unwrap_err();
        bench.complete([(caller, 1), (listener, DEPTH)]);
        listener.receive(0);
        caller.post(&[request]).unwrap();
    });
}

#[test]
fn more_work_than_the_completion_queue_holds_is_caught() {
    let mut bench = Bench::memory(Options::stepped(1), Profile::RXE);
    bench.completions = 2;
    let (mut caller, _listener) = bench.connect();
    (0..2).for_each(|slot| caller.receive(slot));
    assert_eq!(broken(&bench), []);
    caller.receive(2);
    assert_eq!(broken(&bench), [Rule::CompletionOverrun]);
}

#[test]
fn destroying_in_the_wrong_order_is_caught() {
    breaks(Rule::DestroyedTooEarly, |bench, caller, _| bench.caller.close(caller.id));
    breaks(Rule::DestroyedTooEarly, |bench, _, _| {
        let device = bench.caller.listen((CALLER, 1).into()).unwrap();
        bench.caller.forget(device.id);
    });
    let (bench, mut caller, _listener) = connected(Profile::RXE);
    caller.receive(0);
    drop(caller.memory);
    assert_eq!(broken(&bench), [Rule::DestroyedTooEarly]);
}

#[test]
#[should_panic(expected = "MissingReceive")]
fn a_violation_that_nobody_takes_fails_the_test() {
    let (bench, mut caller, _listener) = connected(Profile::RXE);
    caller.send(0, b"x");
    bench.settle();
}

#[test]
fn only_memory_that_is_open_to_peers_can_be_written() {
    for (access, offset, allowed) in [
        (Access::RemoteWrite, 96, true),
        (Access::RemoteWrite, 97, false),
        (Access::Local, 0, false),
    ] {
        let (mut bench, mut caller, mut listener) = connected(Profile::MLX5);
        let device = bench.listener.listen((LISTENER, 1).into()).unwrap();
        let region = Arc::new(Region::new(100).unwrap());
        // SAFETY: the region is read only through its pointer.
        #[allow(unsafe_code)]
        let ring = unsafe { bench.listener.register(device.id, region.clone(), access) }.unwrap();
        listener.receive(0);
        let op =
            SendOp::Write { addr: region.addr() + offset, rkey: ring.rkey, immediate: Some(7) };
        let request = SendRequest { op, ..caller.request(0, b"data") };
        caller.post(&[request]).unwrap();
        bench.settle();
        assert_eq!(caller.poll()[0].error.is_none(), allowed);
        assert_eq!(listener.poll().iter().any(|it| it.immediate == Some(7)), allowed);
        assert_eq!(broken(&bench), Vec::from_iter((!allowed).then_some(Rule::BadRemoteWrite)));
    }
}

#[test]
fn private_data_is_padded_except_on_iwarp() {
    for (profile, len) in [(Profile::RXE, MAX_CONNECT_DATA), (Profile::SIW, 5)] {
        let mut bench = Bench::memory(Options::IMMEDIATE, profile);
        let caller = bench.resolve();
        bench.caller.connect(caller.id, b"hello").unwrap();
        assert_eq!(bench.request().2.len(), len);
    }
}

#[test]
fn a_device_without_reliable_connections_is_refused() {
    let network = Network::new(Options::IMMEDIATE);
    let error = network.node(&[(CALLER, Profile::EFA)]).listen((CALLER, 1).into()).unwrap_err();
    assert!(matches!(error, Error::NoDevice(why) if why.contains("RC")));
}

#[test]
fn a_cut_holds_messages_until_it_heals() {
    for options in [Options::stepped(1), Options::IMMEDIATE] {
        let mut bench = Bench::memory(options, Profile::RXE);
        let (mut caller, mut listener) = bench.connect();
        listener.receive(0);
        bench.network().cut(CALLER, LISTENER);
        caller.send(0, b"late");
        bench.complete([(&mut caller, 0), (&mut listener, 0)]);
        bench.network().heal(LISTENER, CALLER);
        let [_, received] = bench.complete([(&mut caller, 1), (&mut listener, 1)]);
        assert_eq!(listener.message(&received[0]), b"late");
    }
}

#[test]
fn a_failed_pair_flushes_under_some_seeds_and_never_under_others() {
    let flushed = (0..16).map(|seed| {
        let mut bench = Bench::memory(Options::stepped(seed), Profile::RXE);
        let (mut caller, _listener) = bench.connect();
        caller.receive(0);
        bench.network().disconnect(CALLER, LISTENER);
        assert!(matches!(bench.caller_event(), Event::Failed { .. }));
        assert!(matches!(bench.listener_event(), Event::Failed { .. }));
        // Completions outlive their pair.
        drop(caller.queues.release(0));
        caller.poll().iter().filter(|completion| completion.error.is_some()).count()
    });
    assert_eq!(flushed.collect::<std::collections::BTreeSet<_>>(), [0, 1].into());
}

#[test]
fn faults_strike_posts_and_completions() {
    let (bench, mut caller, mut listener) = connected(Profile::RXE);
    (0..8).for_each(|slot| listener.receive(slot));
    bench.network().inject(CALLER, Fault::PostSend);
    let chain: Vec<_> = (0..8).map(|n| caller.request(n, b"x")).collect();
    let posted = caller.post(&chain).unwrap_err().posted;
    bench.complete([(&mut caller, posted), (&mut listener, posted)]);
    bench.network().inject(CALLER, Fault::PostReceive);
    caller.post_receive(0, &[Sge { length: 1, ..caller.entry(0, 0) }]).unwrap_err();

    for (address, fault) in [(CALLER, Fault::SendError), (LISTENER, Fault::ReceiveError)] {
        let (bench, mut caller, mut listener) = connected(Profile::RXE);
        listener.receive(0);
        bench.network().inject(address, fault);
        caller.send(0, b"x");
        let at_listener = usize::from(address == LISTENER);
        let all = bench.complete([(&mut caller, 1), (&mut listener, at_listener)]).concat();
        assert!(all.iter().all(|completion| completion.error.is_some()));
    }
}

#[test]
fn a_removed_device_returns_under_a_new_id_and_leaves_nothing_behind() {
    let (mut bench, _caller, listener) = connected(Profile::RXE);
    let live = Census { ids: 1, pairs: 1, queues: 1, registrations: 1, ..Census::default() };
    assert_eq!(bench.network().census(LISTENER), live);
    bench.network().remove_device(LISTENER);
    let Event::DeviceRemoved { device, listeners } = bench.listener_event() else { panic!() };
    assert_eq!(listeners, [bench.address]);
    assert!(matches!(bench.listener.listen(bench.address), Err(Error::NoDevice(_))));
    listener.close(&mut *bench.listener);
    bench.listener.forget(device);
    assert_eq!(bench.network().census(LISTENER), Census::default());
    bench.network().restore_device(LISTENER);
    assert_ne!(bench.listener.listen(bench.address).unwrap().id, device);
}
