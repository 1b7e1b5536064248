//! Answers the requests that arrive on the control socket.
//!
//! With thousands of peers a status is slow to build. So its requests are collected and answered
//! in a step of their own, which can pause while the socket goes on accepting and writing.

use std::mem::take;
use std::time::Instant;

use super::Daemon;
use super::socket::{ClientId, Request, Response};
use super::status::Status;

/// The clients that wait for the next status.
#[derive(Default)]
pub(super) struct StatusRequests {
    plain: Vec<ClientId>,
    with_learnt: Vec<ClientId>,
}

impl StatusRequests {
    pub fn is_empty(&self) -> bool {
        self.plain.is_empty() && self.with_learnt.is_empty()
    }
}

impl Daemon {
    /// Serves the socket, and answers every request but those for the status.
    pub(super) fn serve_clients(&mut self, now: Instant) {
        for (client, request) in self.server.requests(now) {
            match request {
                Request::Status => self.status_requests.plain.push(client),
                Request::Connect => {
                    self.node.prove_connection(now);
                    self.status_requests.plain.push(client);
                }
                Request::Learnt => self.status_requests.with_learnt.push(client),
                Request::Reload { snapshot } => {
                    let response = self.reload(snapshot, now);
                    self.server.reply(&[client], &response);
                }
            }
        }
    }

    pub(super) fn answer_status_requests(&mut self, now: Instant) {
        let StatusRequests { plain, with_learnt } = take(&mut self.status_requests);
        if !plain.is_empty() {
            self.send_status(&plain, self.node.status(now));
        }
        if !with_learnt.is_empty() {
            self.send_status(&with_learnt, self.node.status_with_learnt(now));
        }
    }

    /// Adds what concerns the host and the files to the node's status, and sends it.
    fn send_status(&mut self, clients: &[ClientId], mut status: Status) {
        status.kernel_drops = self.interface.kernel_drops().unwrap_or(0);
        status
            .warnings
            .extend(self.reconciler.warnings().chain(self.interface.warnings.iter()).cloned());
        self.follower.report(&self.interface, &mut status);
        self.gossip.report(&mut status);
        status.config = Some(self.source.origin(self.node.config()));
        status.needs_restart.clone_from(&self.needs_restart);
        self.server.reply(clients, &Response::Status(Box::new(status)));
    }
}
