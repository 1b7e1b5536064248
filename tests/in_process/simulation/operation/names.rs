//! A name server that knows each host's name, and can be slow or fail.

use std::io;
use std::time::{Duration, Instant};

use super::{Operation, index_of};
use crate::support::host::underlay;

#[derive(Default)]
pub struct NameServer {
    pub delay: Duration,
    pub fails: bool,
    /// The host that asked, the name, and when it asked.
    pub lookups: Vec<(usize, String, Instant)>,
}

impl Operation {
    /// Takes new look-ups, and answers those that are due. Returns whether it answered any.
    pub(super) fn answer_lookups(&mut self) -> bool {
        let (server, now) = (&mut self.names, self.cluster.now);
        let mut has_answered = false;
        for host in &mut self.cluster.hosts {
            let index = host.index;
            let Some(daemon) = host.awake() else { continue };
            while let Some(name) = daemon.node.next_lookup() {
                server.lookups.push((index, name, now));
            }
            let is_due = |it: &mut (_, _, _)| it.0 == index && now >= it.2 + server.delay;
            for (_, name, _) in server.lookups.extract_if(.., is_due) {
                let answer = match server.fails {
                    true => Err(io::Error::other("no name server")),
                    false => Ok(vec![underlay(index_of(&name), 0)]),
                };
                daemon.node.name_resolved(&name, answer, now);
                has_answered = true;
            }
        }
        has_answered
    }
}
