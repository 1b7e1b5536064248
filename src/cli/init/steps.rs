//! What `init` tells its user to do next, here and on the other nodes.

use std::fmt::{Display, Write};

use ipnet::IpNet;

use super::{Args, Node, is_bare_word};
use crate::cli::text::{BOLD, plain};
use crate::config::{Encrypt, Interface, Mode, PortName};

/// `this` is what other nodes have to list for this one, if they list it. `key` is the key file.
pub(super) fn next(args: &Args, this: Option<&Node>, key: &str, port: u16) -> String {
    let mut out = String::new();
    let start = format!("systemctl enable --now rctun@{}", args.name);
    let _ = write!(out, "\n{BOLD}Start it here:{BOLD:#}\n  {start}\n");
    if !args.join.is_empty() && args.key_file.is_none() {
        let _ = write!(out, "\n{BOLD}On each other node, with the key copied there:{BOLD:#}\n");
        let _ = write!(out, "  {}\n  {start}\n", plain(&command_for_members(args, key, port)));
    }
    let Some(this) = this else { return out };
    if args.peer.is_empty() {
        let _ = write!(out, "\n{BOLD}Give the other nodes the key, and this table:{BOLD:#}\n");
        out += &this.table(args.mode);
        if port != Interface::PORT {
            let _ = writeln!(out, "\nThey need `--port {port}` too.");
        }
    }
    // With `--key-file`, the node that made the key has printed these steps already.
    for peer in args.peer.iter().filter(|_| args.key_file.is_none()) {
        let _ = write!(out, "\n{BOLD}On {}, with the key copied there:{BOLD:#}\n", peer.name);
        let _ = write!(out, "  {}\n  {start}\n", plain(&command_for(peer, this, args, key, port)));
    }
    out
}

/// The `rctun init` that makes `peer` a node of the same network.
fn command_for(peer: &Node, this: &Node, args: &Args, key_file: &str, port: u16) -> String {
    let mut words = vec!["rctun".to_owned(), "init".to_owned(), args.name.clone()];
    let mut flag = |name: &str, value: &dyn Display| words.extend([name.into(), shell_word(value)]);
    if args.identity.is_some() {
        flag("--identity", &peer.addresses[0]);
    }
    for &address in peer.addresses.iter().filter(|_| args.identity.is_none()) {
        let subnet = args.address.iter().find(|subnet| subnet.contains(&address));
        let prefix = subnet.and_then(|subnet| IpNet::new(address, subnet.prefix_len()).ok());
        flag("--address", &prefix.unwrap_or(address.into()));
    }
    for other in [this].into_iter().chain(&args.peer).filter(|other| other.name != peer.name) {
        flag("--peer", other);
    }
    with_shared_flags(words, args, key_file, port)
}

/// The same for any further member of the cluster.
fn command_for_members(args: &Args, key_file: &str, port: u16) -> String {
    let mut words = vec!["rctun".to_owned(), "init".to_owned(), args.name.clone()];
    for address in &args.address {
        let own = if args.host_from.is_some() {
            address.addr().to_string()
        } else {
            "ITS-ADDRESS".into()
        };
        words.extend(["--address".into(), format!("{own}/{}", address.prefix_len())]);
    }
    words.extend(args.identity.iter().flat_map(|_| ["--identity".into(), "ITS-IDENTITY".into()]));
    words.extend(args.host_from.iter().flat_map(|it| ["--host-from".into(), shell_word(it)]));
    with_shared_flags(words, args, key_file, port)
}

fn with_shared_flags(mut words: Vec<String>, args: &Args, key_file: &str, port: u16) -> String {
    let mut flag = |name: &str, value: &dyn Display| words.extend([name.into(), shell_word(value)]);
    if args.mode == Mode::Ethernet {
        flag("--mode", &"ethernet");
    }
    if let Some(bridge) = &args.bridge {
        flag("--bridge", bridge);
    }
    for member in &args.join {
        flag("--join", member);
    }
    if args.encrypt != Encrypt::Require {
        flag("--encrypt", &args.encrypt.name());
    }
    if args.transport != "rdma" {
        flag("--transport", &args.transport);
    }
    if args.setup != "rdma-cm" {
        flag("--setup", &args.setup);
    }
    args.device
        .iter()
        .filter(|it| matches!(it, PortName::Named(..)))
        .for_each(|it| flag("--device", it));
    if port != Interface::PORT {
        flag("--port", &port);
    }
    flag("--key-file", &key_file);
    words.join(" ")
}

fn shell_word(value: impl Display) -> String {
    let text = value.to_string();
    if is_bare_word(&text) { text } else { format!("'{}'", text.replace('\'', r"'\''")) }
}
