//! Answers the requests that arrive on the control socket.
//!
//! With thousands of peers a status is slow to build. So its requests are collected and answered
//! in a step of their own, which can pause while the socket goes on accepting and writing.

use std::mem::take;
use std::net::IpAddr;
use std::time::Instant;

use super::Daemon;
use super::socket::{BUSY, ClientId, MAX_PINGED, Request, Response};
use super::status::Status;
use crate::cluster::CannotForget;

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
                Request::Ping { peers } => {
                    let peers = self.node.ping(&peers[..peers.len().min(MAX_PINGED)], now);
                    self.server.reply(&[client], &Response::Pinged { peers });
                }
                Request::Forget { identity } => {
                    let response = self.forget(identity, now);
                    self.server.reply(&[client], &response);
                }
                Request::Reload { snapshot } => {
                    let response = self.reload(snapshot, now);
                    self.server.reply(&[client], &response);
                }
            }
        }
    }

    fn forget(&mut self, identity: IpAddr, now: Instant) -> Response {
        let error = match self.node.forget(identity, now) {
            Some(Ok(())) => return Response::Forgotten,
            Some(Err(CannotForget::Busy)) => BUSY.into(),
            Some(Err(error)) => error.to_string(),
            None => "this node is in no cluster".into(),
        };
        Response::Failed { error }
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
