//! What a lane and the control thread may expect of any fabric.

use rctun::buffer::CAPACITY;
use rctun::fabric::{ConnId, Event, MAX_ACCEPT_DATA, MAX_CONNECT_DATA, SendRequest};
use rctun_testkit::{Options, Profile};

use super::Bench;
use crate::support::endpoint::{DEPTH, Endpoint};
use crate::support::{allocations, eventually, pattern, readable};

fn benches() -> impl Iterator<Item = Bench> {
    let memory = [
        (Options::stepped(1), Profile::MLX5),
        (Options::stepped(2), Profile::ERDMA),
        (Options::IMMEDIATE, Profile::SIW),
        (Options::FAST, Profile::RXE),
    ];
    memory
        .into_iter()
        .map(|(options, profile)| Bench::memory(options, profile))
        .chain([Bench::tcp()])
}

#[test]
fn private_data_arrives_whole_in_both_directions() {
    for mut bench in benches() {
        let (question, answer) = (pattern(1, MAX_CONNECT_DATA), pattern(2, MAX_ACCEPT_DATA));
        let caller = bench.resolve();
        bench.caller.connect(caller.id, &question).unwrap();
        let (id, path, data) = bench.request();
        assert_eq!(data, question);
        let _listener = Endpoint::new(&mut *bench.listener, id, &path.device, 2 * DEPTH);
        bench.listener.accept(id, &answer).unwrap();
        bench.settle();
        assert!(readable(bench.caller.fd(), 30_000));
        assert!(matches!(bench.caller_event(), Event::Accepted { data, .. } if data == answer));
        assert!(bench.caller.next_event().is_none());
        assert!(!readable(bench.caller.fd(), 0));
    }
}

#[test]
fn a_rejection_says_why() {
    for mut bench in benches() {
        let caller = bench.resolve();
        bench.caller.connect(caller.id, b"hello").unwrap();
        let (id, ..) = bench.request();
        bench.listener.reject(id, b"no");
        let Event::Rejected { data, .. } = bench.caller_event() else { panic!("not rejected") };
        assert!(data.starts_with(b"no") && data[2..].iter().all(|&byte| byte == 0));
        assert!(bench.listener.accept(id, b"yes").is_err());
        assert!(bench.caller.next_event().is_none());
    }
}

#[test]
fn an_address_takes_one_listener_and_a_call_needs_one() {
    for mut bench in benches() {
        assert!(bench.listener.listen(bench.address).is_err());
        let caller = bench.resolve();
        bench.listener.unlisten(bench.address);
        let failed = bench.caller.connect(caller.id, b"hello").is_err();
        assert!(failed || matches!(bench.caller_event(), Event::Failed { .. }));
        caller.close(&mut *bench.caller);
        bench.listener.listen(bench.address).unwrap();
        bench.connect();
    }
}

#[test]
fn chains_of_every_length_of_message_arrive_in_order() {
    let edges = [1, 9, 256, 508, 512, 1020, 5009, 65_536, CAPACITY - 1];
    let sizes: Vec<usize> = edges.into_iter().flat_map(|len| [len, len + 1]).collect();
    for mut bench in benches() {
        let (mut from, mut to) = bench.connect();
        let mut rng = fastrand::Rng::with_seed(1);
        for round in 0..24 {
            let messages: Vec<_> = (0..rng.usize(1..=DEPTH))
                .map(|n| pattern(round + n, sizes[rng.usize(..sizes.len())]))
                .collect();
            let mut chain = Vec::new();
            for (n, message) in messages.iter().enumerate() {
                to.receive(n);
                let signalled =
                    n + 1 == messages.len() || message.len() > from.queues.max_unsignalled_len();
                let inline = message.len() <= from.max_inline;
                chain.push(SendRequest { signalled, inline, ..from.request(n, message) });
            }
            from.post(&chain).unwrap();
            let signalled =
                Vec::from_iter(chain.iter().filter(|it| it.signalled).map(|it| (it.wr_id, None)));
            let [sent, received] =
                bench.complete([(&mut from, signalled.len()), (&mut to, chain.len())]);
            assert_eq!(Vec::from_iter(sent.iter().map(|it| (it.wr_id, it.error))), signalled);
            assert!(received.iter().map(|completion| to.message(completion)).eq(messages));
            std::mem::swap(&mut from, &mut to);
        }
    }
}

#[test]
fn a_poll_gives_no_more_than_it_is_asked_for() {
    for mut bench in benches() {
        let (mut caller, mut listener) = bench.connect();
        for n in 0..5 {
            listener.receive(n);
            caller.send(n, b"x");
        }
        bench.settle();
        let mut completions = Vec::new();
        for expected in [2, 4, 5] {
            caller.queues.poll(&mut completions, 2).unwrap();
            assert_eq!(completions.len(), expected);
        }
    }
}

#[test]
fn an_armed_queue_announces_the_next_completion() {
    for mut bench in benches() {
        let (mut caller, mut listener) = bench.connect();
        for n in 0..3 {
            listener.receive(n);
            for end in [&mut caller, &mut listener] {
                end.queues.arm().unwrap();
                assert!(!readable(end.queues.fd(), 0));
            }
            caller.send(n, b"wake up");
            bench.settle();
            for end in [&mut caller, &mut listener] {
                assert!(readable(end.queues.fd(), 30_000));
                end.queues.acknowledge();
                assert_eq!(end.poll().len(), 1);
            }
        }
    }
}

#[test]
fn a_close_reaches_the_peer_and_silences_the_id() {
    for mut bench in benches() {
        let (caller, listener) = bench.connect();
        let closed = caller.id;
        caller.close(&mut *bench.caller);
        assert!(matches!(bench.listener_event(), Event::Failed { id, .. } if id == listener.id));
        listener.close(&mut *bench.listener);
        bench.settle();
        for id in [closed, ConnId(u64::MAX)] {
            assert!(bench.caller.connect(id, b"hello").is_err());
            bench.caller.close(id);
        }
        assert!(bench.caller.next_event().is_none() && bench.listener.next_event().is_none());
    }
}

#[test]
fn messages_cross_threads_without_a_lost_wake_up_or_an_allocation() {
    for mut bench in [Bench::memory(Options::FAST, Profile::MLX5), Bench::tcp()] {
        let ends: [Endpoint; 2] = bench.connect().into();
        let ends = ends.map(|mut end| {
            (0..2).for_each(|slot| end.receive(slot));
            end
        });
        std::thread::scope(|scope| {
            let play = |(side, mut end): (usize, Endpoint)| {
                scope.spawn(move || (allocations::during(|| ping_pong(&mut end, side == 0)), end))
            };
            let threads: Vec<_> = ends.into_iter().enumerate().map(play).collect();
            let results: Vec<_> =
                threads.into_iter().map(|thread| thread.join().unwrap()).collect();
            // The one allocation is the list of completions.
            assert_eq!([results[0].0, results[1].0], [1, 1]);
        });
    }
}

fn ping_pong(end: &mut Endpoint, serves: bool) {
    let mut completions = Vec::with_capacity(1);
    for n in 0..1000 {
        if serves {
            end.send(n, b"ping");
        }
        let slot = eventually("the ball", || {
            end.queues.arm().unwrap();
            end.queues.poll(&mut completions, 1).unwrap();
            if completions.is_empty() {
                assert!(readable(end.queues.fd(), 30_000));
                end.queues.acknowledge();
            }
            let completion = completions.pop().inspect(|it| assert_eq!(it.error, None))?;
            usize::try_from(completion.wr_id).ok().filter(|&slot| slot < DEPTH)
        });
        end.receive(slot);
        if !serves {
            end.send(n, b"pong");
        }
    }
}
