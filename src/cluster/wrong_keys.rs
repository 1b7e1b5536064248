//! The nodes that gossip with another key: remembering them, and letting them know.

use std::net::SocketAddr;
use std::time::{Duration, Instant};

use super::limits::{MAX_WRONG_KEYS, WRONG_KEY_ANSWERS, WRONG_KEY_SHOWN};
use super::{Gossip, auth};
use crate::token_bucket::TokenBucket;

pub(super) struct WrongKeys {
    /// Each sender and the time of its last datagram, oldest first.
    senders: Vec<(SocketAddr, Instant)>,
    answers: TokenBucket,
}

impl WrongKeys {
    pub fn new(now: Instant) -> Self {
        Self { senders: Vec::new(), answers: TokenBucket::new(WRONG_KEY_ANSWERS, now) }
    }

    pub fn clear(&mut self, sender: SocketAddr) {
        self.senders.retain(|&(other, _)| other != sender);
    }
}

impl Gossip {
    /// The senders that have lately used another key and are no live members, each with the age of its
    /// last datagram. Nothing proves that a datagram came from there.
    pub fn wrong_keys(&self, now: Instant) -> impl Iterator<Item = (SocketAddr, Duration)> {
        let senders = self.wrong_keys.senders.iter().map(move |&(from, when)| (from, now - when));
        senders.filter(|&(from, age)| age < WRONG_KEY_SHOWN && !self.holders.is_listening(from))
    }

    pub(super) fn answer_wrong_key(&mut self, from: SocketAddr, datagram: &[u8]) {
        let wrong = &mut self.wrong_keys;
        wrong.clear(from);
        if wrong.senders.len() == MAX_WRONG_KEYS {
            wrong.senders.remove(0);
        }
        wrong.senders.push((from, self.now));
        if let Some(answer) = auth::wrong_key_answer(datagram)
            && wrong.answers.take(self.now)
        {
            self.post(from, answer);
        }
    }
}
