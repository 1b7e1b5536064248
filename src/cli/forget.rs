//! `rctun forget`.

use std::net::IpAddr;

use super::text::{plain, print};
use super::{Exit, Failure, Outcome, select, status};
use crate::config::{Mode, parse_interface_name};
use crate::daemon::socket::{self, Request, Response};
use crate::daemon::status::{Peer, PeerState, Status};

/// Drop a member that is down or has left, on every node
///
/// Its entry in the status, its metrics and its routes go at once, and not after an hour. If rctun is
/// started there again with the cluster's key, it joins again.
#[derive(clap::Args)]
pub struct Args {
    /// The member's name or tunnel address
    #[arg(value_name = "PEER")]
    peer: String,
    /// Look only among the members of this interface
    #[arg(long, value_name = "IFACE", value_parser = parse_interface_name)]
    interface: Option<String>,
}

pub fn run(args: &Args) -> Outcome {
    let mut statuses = select::gather_all(args.interface.as_deref())?;
    let word = &args.peer;
    let found = select::peers(&statuses, word);
    if let [(status, peer)] = found[..] {
        let identity = identity_if_absent(peer)?;
        forget(status, identity, &peer.name)?;
        let name = plain(&peer.name);
        let others = match status.cluster.as_ref().map_or(0, |cluster| cluster.members) {
            0 => "here, but hears no other node to tell",
            _ => "and told the other nodes",
        };
        return print(&format!("This node forgot {name} ({identity}) {others}.\n"));
    }
    let is_unknown = found.is_empty();
    let could_be_member = |address: &IpAddr| {
        statuses.iter().any(|it| {
            let is_inside = it.addresses.iter().any(|net| net.contains(address));
            !it.is_called(word) && (is_inside || it.mode == Mode::Ethernet)
        })
    };
    let address = word.parse().ok().filter(could_be_member);
    if is_unknown && address.is_none() {
        return Err(Failure::new(Exit::Usage, select::no_such_peer(&statuses, word)));
    }
    // A node that has restarted does not learn of absent members, which the others still show.
    statuses.retain(|status| status.cluster.is_some());
    match (address.filter(|_| is_unknown), &statuses[..]) {
        (Some(identity), [status]) => {
            forget(status, identity, word)?;
            print(&format!(
                "This node does not know {identity}, but told the others to forget it.\n"
            ))
        }
        (Some(_), []) => Err(Failure::new(Exit::Usage, "this node is in no cluster")),
        _ => Err(Failure::new(
            Exit::Usage,
            "there are several interfaces; name one with --interface",
        )),
    }
}

fn identity_if_absent(peer: &Peer) -> Result<IpAddr, Failure> {
    let Peer { name, state, member, .. } = peer;
    match peer.addresses.first().filter(|_| *member) {
        Some(&identity) if matches!(state, PeerState::Down | PeerState::Left) => Ok(identity),
        Some(_) => {
            let state = status::state(*state).0;
            let message = format!("{name} is alive ({state}); stop rctun there first");
            Err(Failure::new(Exit::Unavailable, message))
        }
        None => {
            let advice = "remove its table from each node's configuration, and reload";
            Err(Failure::new(Exit::Usage, format!("{name} is a listed peer; {advice}")))
        }
    }
}

fn forget(status: &Status, identity: IpAddr, name: &str) -> Outcome {
    let path = socket::path(&status.interface);
    match socket::ask(&path, &Request::Forget { identity }, socket::RELOAD_TIMEOUT)? {
        Response::Forgotten => Ok(()),
        Response::Failed { error } => {
            Err(Failure::new(Exit::Unavailable, format!("cannot forget {name}: {error}")))
        }
        other => Err(Failure::unexpected(&other, "forget a member")),
    }
}
