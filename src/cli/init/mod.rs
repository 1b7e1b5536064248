//! `rctun init`.

mod steps;
mod this_node;

use std::fmt::{self, Display, Write};
use std::fs;
use std::net::IpAddr;
use std::path::{Path, PathBuf};
use std::str::FromStr;

use ipnet::IpNet;
use similar::TextDiff;

use self::this_node::{is_this_node, this_node};
use super::genkey::{create, new_key_line};
use super::text::{join, plain, print};
use super::{Exit, Failure, Outcome, select};
use crate::config::{
    self, Config, Encrypt, Endpoint, Files, Interface, Mode, PortName, parse_interface_name,
    parse_prefix,
};
use crate::host::Desired;
use crate::{bench, daemon};

/// Write a configuration and a key, and print what to run on the other nodes
///
/// It finds this node's RDMA address itself, and overwrites nothing. If the file exists, it succeeds
/// if that has the same settings, and otherwise shows the difference.
#[derive(clap::Args)]
#[command(
    after_help = "Examples:\n  rctun init --address 198.51.100.0/24 --host-from ib0 --join 192.0.2.1\n  \
                  rctun init --address 198.51.100.1/24 --peer b=198.51.100.2@192.0.2.2\n  \
                  rctun init --mode ethernet --bridge br0 --identity 198.51.100.1 --join 192.0.2.1"
)]
pub struct Args {
    /// The name of the interface, and of /etc/rctun/NAME.toml
    #[arg(default_value = "rct0", value_parser = parse_interface_name)]
    name: String,
    /// This node's address in the tunnel, with its prefix length; may be repeated
    #[arg(long, required_unless_present_any = ["identity", "bridge"], value_name = "ADDRESS/LENGTH", value_parser = parse_prefix)]
    #[arg(value_delimiter = ',')]
    address: Vec<IpNet>,
    /// What the interface carries: IP packets, or Ethernet frames as a switch does
    #[arg(long, default_value = "ip")]
    mode: Mode,
    /// With --mode ethernet, an IP address that names this node and is assigned nowhere
    #[arg(long, value_name = "ADDRESS", conflicts_with_all = ["address", "host_from"])]
    identity: Option<IpAddr>,
    /// With --mode ethernet, the bridge to join
    #[arg(long, conflicts_with = "address", requires = "identity")]
    bridge: Option<String>,
    /// Take the host part of each address from this interface's, so that every node runs the same command
    #[arg(long, value_name = "IFACE", conflicts_with = "peer")]
    host_from: Option<String>,
    /// Join the cluster of this member, by its underlay address or host name; may be repeated, and may be this node
    #[arg(long, value_name = "MEMBER", value_delimiter = ',')]
    join: Vec<Endpoint>,
    /// A peer's tunnel addresses, and its address or host name on the RDMA network; may be repeated
    #[arg(long, value_name = "[NAME=]ADDRESS[,ADDRESS]@ENDPOINT")]
    peer: Vec<Node>,
    /// Where the other nodes reach this one [default: its RDMA address]
    #[arg(long)]
    endpoint: Option<Endpoint>,
    /// What carries the packets: RDMA; plain TCP, for hosts without RDMA; or RDMA, with TCP while that fails
    #[arg(long, default_value = "rdma", value_parser = ["rdma", "tcp", "auto"])]
    transport: String,
    /// How RDMA connections are opened. With tcp only the handshake uses TCP, on any network, so the RDMA ports need no IP address; the packets still go by RDMA
    #[arg(long, default_value = "rdma-cm", value_parser = ["rdma-cm", "tcp"])]
    setup: String,
    /// Whether to encrypt the traffic: never, with each peer that does, or always
    #[arg(long, value_name = "MODE", default_value = "require", num_args = 0..=1, default_missing_value = "require")]
    encrypt: Encrypt,
    /// With --setup tcp, an RDMA port by name or GUID; may be repeated [default: the active ones]
    #[arg(long, value_name = "DEVICE[:PORT]")]
    device: Vec<PortName>,
    /// The port to listen on, with the next for TCP [default: the first that no other interface has]
    #[arg(long, value_parser = clap::value_parser!(u16).range(1..65_535))]
    port: Option<u16>,
    /// Use this key, copied from another node [default: /etc/rctun/NAME.key, which the first node makes]
    #[arg(long, value_name = "FILE")]
    key_file: Option<PathBuf>,
}

/// What a `[peer.NAME]` table or a `--peer` flag says about a node.
#[derive(Clone)]
struct Node {
    name: String,
    addresses: Vec<IpAddr>,
    endpoint: Endpoint,
}

fn is_bare_word(text: &str) -> bool {
    !text.is_empty() && text.chars().all(|c| c.is_ascii_alphanumeric() || "-_.,:/=@".contains(c))
}

impl FromStr for Node {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let form = "expected [NAME=]ADDRESS@ENDPOINT, like b=198.51.100.2@192.0.2.2";
        let (node, endpoint) = text.split_once('@').ok_or(form)?;
        let (name, addresses) = node.split_once('=').map_or((None, node), |(n, a)| (Some(n), a));
        let address =
            |text: &str| text.parse().map_err(|_| format!("{text:?} is not an address; {form}"));
        let addresses: Vec<IpAddr> = addresses.split(',').map(address).collect::<Result<_, _>>()?;
        let name = name.map_or_else(|| addresses[0].to_string(), str::to_owned);
        if !is_bare_word(&name) || name.starts_with('-') {
            let advice = "use letters, digits, '-' and '.'";
            return Err(format!("{name:?} will not do as a name; {advice}"));
        }
        Ok(Self { name, addresses, endpoint: endpoint.parse()? })
    }
}

impl Display for Node {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}={}@{}", self.name, join(&self.addresses).replace(' ', ""), self.endpoint)
    }
}

impl Node {
    fn table(&self, mode: Mode) -> String {
        let is_bare = self.name.chars().all(|c| c.is_ascii_alphanumeric() || "-_".contains(c));
        let name = if is_bare { self.name.clone() } else { string(&self.name) };
        if mode == Mode::Ethernet {
            let (endpoint, identity) = (string(&self.endpoint), string(self.addresses[0]));
            return format!("[peer.{name}]\nendpoint = {endpoint}\nidentity = {identity}\n");
        }
        let allowed = join(self.addresses.iter().map(|address| string(IpNet::from(*address))));
        format!("[peer.{name}]\nendpoint = {}\nallowed-ips = [{allowed}]\n", string(&self.endpoint))
    }
}

/// Quotes `value` for TOML, which accepts JSON's string syntax.
fn string(value: impl Display) -> String {
    serde_json::Value::String(value.to_string()).to_string()
}

pub fn run(args: &Args) -> Outcome {
    let folder = config::directory();
    let path = folder.join(format!("{}.toml", args.name));
    let key_file = args.key_file.clone().unwrap_or(path.with_extension("key"));
    let key_file = std::path::absolute(&key_file).unwrap_or(key_file);
    let old_text = path.symlink_metadata().is_ok().then(|| Files::read(&path)).transpose()?;
    let old_text = old_text.as_ref().map(Files::main_text);
    let old = old_text.and_then(|text| Config::parse(text, &args.name).ok());
    let old_port = old.as_ref().map(|it| it.interface.port);
    let port = args.port.or(old_port).unwrap_or_else(|| free_port(&args.name));
    let text = config_text(args, &key_file, port);
    let invalid = |error: &dyn Display| {
        Failure::new(Exit::Usage, format!("these flags give no valid configuration: {error}"))
    };
    let config = Config::parse(&text, &args.name).map_err(|error| invalid(&error))?;
    Desired::new(&config).check().map_err(|error| invalid(&error))?;
    if args.peer.iter().any(|peer| peer.endpoint.port.is_some()) {
        log::warn!("an endpoint has a port; set `port` or `tcp-port` to match on that node");
    }
    if let Some(old_text) = old_text.filter(|_| old.as_ref() != Some(&config)) {
        return Err(show_difference(&path, old_text, &text));
    }
    let new_key = args.key_file.is_none() && old.is_none() && key_file.symlink_metadata().is_err();
    // Only one node may make the key, though all run the same command.
    if let Some(first) = args.join.first()
        && new_key
        && !is_this_node(&first.host, args)?
    {
        let message = format!(
            "the cluster of {first} has a key already; copy it here and name it with --key-file. For a \
             new cluster, run this on that node first, or make the key with `rctun genkey FILE`"
        );
        return Err(Failure::new(Exit::Config, message));
    }
    let mut completed = config.clone();
    if let Err(error) = daemon::complete(&mut completed, &[]) {
        log::warn!("{error}");
    }
    let this = (args.join.is_empty() || !args.peer.is_empty())
        .then(|| this_node(args, &completed))
        .transpose()?;

    fs::create_dir_all(&folder).map_err(|error| Failure::cannot_create(&folder, &error))?;
    if new_key {
        create(&key_file, &new_key_line()?, 0o600)?;
    } else {
        config::read_keys(&key_file)?;
    }
    if old.is_none() {
        create(&path, &text, 0o644)?;
    }

    let (path, key) = (path.to_string_lossy(), key_file.to_string_lossy());
    let with = if new_key { "and the new key" } else { "which uses the key" };
    let verb = if old.is_none() { "Wrote" } else { "Kept" };
    let out = format!("{verb} {}, {with} {}.\n", plain(&path), plain(&key));
    print(&(out + &steps::next(args, this.as_ref(), &key, port)))
}

/// Prints how the file would change, and returns the failure that goes with that.
fn show_difference(path: &Path, old: &str, new: &str) -> Failure {
    let name = path.to_string_lossy();
    let diff =
        TextDiff::from_lines(old, new).unified_diff().header(&name, "these flags").to_string();
    let message =
        format!("{name} has other settings; edit it, or move it away, as nothing is overwritten");
    let printed = print(&String::from_iter(diff.lines().map(|line| plain(line) + "\n")));
    printed.err().unwrap_or(Failure::new(Exit::CantCreate, message))
}

/// The first of the usual port and every second one after it that, with the next, is not taken by
/// another interface or by `rctun bench`.
fn free_port(name: &str) -> u16 {
    let configured =
        select::installed().map(|(_, config)| config.interface).filter(|it| it.name != name);
    let running = select::gather(None).0.into_iter().filter(|status| status.interface != name);
    let mut taken = vec![bench::DEFAULT_PORT];
    taken.extend(configured.flat_map(|interface| [interface.port, interface.tcp_port]));
    taken.extend(running.flat_map(|status| status.listeners).map(|it| it.address.port()));
    let is_free = |port: &u16| !taken.contains(port) && !taken.contains(&(port + 1));
    (Interface::PORT..u16::MAX).step_by(2).find(is_free).unwrap_or(Interface::PORT)
}

fn config_text(args: &Args, key_file: &Path, port: u16) -> String {
    let mut text = "# rctun.toml(5) explains every key.\n\n[interface]\n".to_owned();
    if args.mode == Mode::Ethernet {
        text += "mode = \"ethernet\"\n";
    }
    let _ = match args.identity {
        Some(identity) => writeln!(text, "identity = {}", string(identity)),
        None => writeln!(text, "address = [{}]", join(args.address.iter().map(string))),
    };
    if let Some(bridge) = &args.bridge {
        let _ = writeln!(text, "bridge = {}", string(bridge));
    }
    if let Some(interface) = &args.host_from {
        let _ = writeln!(text, "host-from = {}", string(interface));
    }
    let _ = writeln!(text, "key-file = {}", string(key_file.display()));
    let _ = writeln!(text, "encrypt = {}", string(args.encrypt.name()));
    if args.transport != "rdma" {
        let _ = writeln!(text, "transport = {}", string(&args.transport));
    }
    if args.setup != "rdma-cm" {
        let _ = writeln!(text, "setup = {}", string(&args.setup));
    }
    if !args.device.is_empty() {
        let _ = writeln!(text, "devices = [{}]", join(args.device.iter().map(string)));
    }
    if port != Interface::PORT {
        let _ = writeln!(text, "port = {port}\ntcp-port = {}", port + 1);
    }
    if !args.join.is_empty() {
        let _ = writeln!(text, "\n[cluster]\njoin = [{}]", join(args.join.iter().map(string)));
    }
    args.peer.iter().fold(text, |text, peer| text + "\n" + &peer.table(args.mode))
}
