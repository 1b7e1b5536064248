//! Every key: its name, its type and its range.

use std::net::IpAddr;
use std::path::{Path, PathBuf};

use toml::de::DeValue;

use super::document::{Document, Table};
use super::value::{self, boolean, choice, expected, integer, list, seconds, set, text};
use super::{
    Bulk, BusyPoll, Cluster, Config, Encrypt, Endpoint, Error, Interface, Key, MAX_ADVERTISED,
    MAX_LANES, MAX_MEMBER_NAME, Mode, Peer, PortSettings, Setup, Transport, Tuning, checks,
};

pub const INTERFACE_KEYS: &[&str] = &[
    "address",
    "host-from",
    "name",
    "mtu",
    "port",
    "tcp-port",
    "listen",
    "transport",
    "setup",
    "devices",
    "gid-subnets",
    "pkey",
    "service-level",
    "path-mtu",
    "key-file",
    "encrypt",
    "table",
    "broadcast",
    "next-hops",
    "source-check",
    "floating",
    "netns",
    "mode",
    "bridge",
    "identity",
];
pub const PEER_KEYS: &[&str] =
    &["endpoint", "allowed-ips", "transport", "setup", "encrypt", "identity"];
pub const CLUSTER_KEYS: &[&str] = &["join", "name", "advertise", "accept", "idle-timeout"];
pub const TUNING_KEYS: &[&str] = &[
    "lanes",
    "cpus",
    "offload",
    "packing",
    "busy-poll",
    "bulk",
    "window",
    "send-buffers",
    "receive-buffers",
    "fragment-size",
    "scatter-entries",
    "tos",
    "ack-timeout",
    "keepalive",
    "stall-timeout",
    "dead-timeout",
];

/// The most entries of `address`, `listen`, `floating`, `join` and `accept`.
const MAX_ADDRESSES: usize = 256;
const MAX_ALLOWED_IPS: usize = 65_536;
/// The default in Ethernet mode: the message of a doubly tagged frame is then exactly 64 KiB.
const ETHERNET_MTU: u16 = 65_498;
/// The MTU of a new bridge, which holds until the bridge is found.
const BRIDGE_MTU: u16 = 1500;
/// What fits a `cpu_set_t`.
const MAX_CPUS: usize = 1024;

const TRANSPORTS: &[(&str, Transport)] =
    &[("rdma", Transport::Rdma), ("tcp", Transport::Tcp), ("auto", Transport::Auto)];
const MODES: &[(&str, Mode)] = &[("ip", Mode::Ip), ("ethernet", Mode::Ethernet)];
const SETUPS: &[(&str, Setup)] = &[("rdma-cm", Setup::RdmaCm), ("tcp", Setup::Tcp)];
const ENCRYPT: &[(&str, Encrypt)] =
    &[("off", Encrypt::Off), ("prefer", Encrypt::Prefer), ("require", Encrypt::Require)];
const BUSY_POLL: &[(&str, BusyPoll)] =
    &[("adaptive", BusyPoll::Adaptive), ("always", BusyPoll::Always), ("never", BusyPoll::Never)];
const BULK: &[(&str, Bulk)] = &[("send", Bulk::Send), ("write", Bulk::Write)];

pub(super) fn read(document: &Document<'_>, path: &Path) -> Result<Config, Error> {
    let interface = interface(&document.interface, path)?;
    let peers = document.peers.iter().map(|(name, table)| peer(name, table, &interface));
    let peers = peers.collect::<Result<_, _>>()?;
    let mut cluster = document.cluster.as_ref().map(cluster).transpose()?;
    if let Some(cluster) = cluster.as_mut().filter(|_| interface.is_ethernet()) {
        // Both lists serve only to make routes.
        (cluster.advertise, cluster.accept) = Default::default();
    }
    checks::finish(
        Config { interface, peers, cluster, tuning: tuning(&document.tuning)? },
        document,
    )
}

fn interface(table: &Table<'_>, path: &Path) -> Result<Interface, Error> {
    let addresses = table.get("address", set(MAX_ADDRESSES, value::interface_address))?;
    let addresses = addresses.unwrap_or_default();
    let mode = table.get("mode", choice(MODES))?.unwrap_or_default();
    let identity = table.get("identity", text(identity))?;
    let bridge = table.get("bridge", text(value::other_interface))?;
    checks::mode(mode, !addresses.is_empty(), table)?;
    let mtu = match (mode, &bridge) {
        (Mode::Ip, _) => None,
        (Mode::Ethernet, None) => Some(ETHERNET_MTU),
        (Mode::Ethernet, Some(_)) => Some(BRIDGE_MTU),
    };
    let name = match table.get("name", text(value::parse_interface_name))? {
        Some(name) => name,
        None => {
            value::parse_interface_name(&path.file_stem().unwrap_or_default().to_string_lossy())
                .map_err(|why| table.error("name", format!("not set, and the file's name {why}")))?
        }
    };
    let key_file = table.get("key-file", key_file(table.file_of("key-file")))?.flatten();
    let encrypt = if key_file.is_some() { Encrypt::Prefer } else { Encrypt::Off };
    let default = Interface::new(name, addresses);
    let interface = Interface {
        mode,
        bridge,
        identity,
        host_from: table.get("host-from", text(value::other_interface))?,
        mtu: table.get("mtu", integer(576..=65_520))?.or(mtu).unwrap_or(default.mtu),
        port: table.get("port", integer(1..=u16::MAX))?.unwrap_or(default.port),
        tcp_port: table.get("tcp-port", integer(1..=u16::MAX))?.unwrap_or(default.tcp_port),
        listen: table.get("listen", set(MAX_ADDRESSES, value::listen_address))?.unwrap_or_default(),
        transport: table.get("transport", choice(TRANSPORTS))?.unwrap_or(default.transport),
        setup: table.get("setup", choice(SETUPS))?.unwrap_or(default.setup),
        ports: PortSettings {
            devices: table.get("devices", set(MAX_LANES, str::parse))?.unwrap_or_default(),
            gid_subnets: table
                .get("gid-subnets", set(MAX_ADDRESSES, value::network))?
                .unwrap_or_default(),
            pkey: table.get("pkey", partition)?,
            service_level: table.get("service-level", integer(0..=15))?.unwrap_or_default(),
            path_mtu: table.get("path-mtu", path_mtu)?,
        },
        netns: table.get("netns", text(namespace))?,
        key_file,
        encrypt: table.get("encrypt", choice(ENCRYPT))?.unwrap_or(encrypt),
        table: table.get("table", routing_table)?.unwrap_or(default.table),
        broadcast: table.get("broadcast", boolean)?.unwrap_or(default.broadcast),
        next_hops: table.get("next-hops", boolean)?.unwrap_or(default.next_hops),
        source_check: table.get("source-check", boolean)?.unwrap_or(default.source_check),
        floating: table.get("floating", set(MAX_ADDRESSES, value::network))?.unwrap_or_default(),
        ..default
    };
    Ok(match mode {
        Mode::Ip => interface,
        // The kernel finds next hops and moved addresses itself, by ARP and neighbour discovery.
        Mode::Ethernet => Interface { next_hops: false, floating: Vec::new(), ..interface },
    })
}

fn identity(text: &str) -> Result<IpAddr, String> {
    if text.contains('/') {
        return Err("expected an address without a prefix length, like \"198.51.100.1\"".into());
    }
    value::interface_address(text).map(|it| it.addr())
}

/// A path, or `false` for no key.
fn key_file(named_in: &Path) -> impl Fn(&DeValue<'_>) -> Result<Option<PathBuf>, String> {
    move |value| match value {
        DeValue::Boolean(false) => Ok(None),
        DeValue::String(name) => key_path(name, named_in).map(Some),
        _ => Err(expected("a path in quotes, or false for no key", value)),
    }
}

/// A relative path starts at the folder of the file that gives it.
fn key_path(name: &str, named_in: &Path) -> Result<PathBuf, String> {
    if Key::decode(name).is_some() {
        return Err("this is a key; put it in a file of mode 600 and name that file here".into());
    }
    if name.is_empty() || name.starts_with('~') || name.chars().any(char::is_control) {
        return Err("expected a path, like \"/etc/rctun/cluster.key\"".into());
    }
    let folder = named_in.parent().unwrap_or(named_in);
    std::path::absolute(folder.join(name)).map_err(|error| error.to_string())
}

/// A P_Key's top bit tells a full member from a limited one, which is the subnet manager's choice.
fn partition(value: &DeValue<'_>) -> Result<u16, String> {
    let partition = integer(1..=u16::MAX)(value).ok().map(|key| key & 0x7fff).filter(|&it| it != 0);
    partition.ok_or_else(|| expected("a partition key without quotes, like 0x8001", value))
}

fn path_mtu(value: &DeValue<'_>) -> Result<u16, String> {
    let size = integer(256..=4096)(value).ok().filter(|size: &u16| size.is_power_of_two());
    size.ok_or_else(|| expected("256, 512, 1024, 2048 or 4096", value))
}

/// A name is one that `ip netns` knows.
fn namespace(name: &str) -> Result<PathBuf, String> {
    let is_name = !name.contains('/') && !["", ".", ".."].contains(&name);
    if name.chars().any(char::is_control) || !(is_name || name.starts_with('/')) {
        return Err("expected a name that `ip netns` lists, or an absolute path".into());
    }
    Ok(Path::new("/run/netns").join(name))
}

fn routing_table(value: &DeValue<'_>) -> Result<Option<u32>, String> {
    match (value.as_str(), integer(1..=u32::MAX)(value)) {
        (Some("main"), _) => Ok(Some(libc::RT_TABLE_MAIN.into())),
        (Some("off"), _) => Ok(None),
        (_, Ok(number)) if number != u32::from(libc::RT_TABLE_LOCAL) => Ok(Some(number)),
        _ => Err(expected("\"main\", \"off\" or a table number other than 0 and 255", value)),
    }
}

fn peer(name: &str, table: &Table<'_>, interface: &Interface) -> Result<Peer, Error> {
    let allowed_ips = table.get("allowed-ips", set(MAX_ALLOWED_IPS, value::network))?;
    let allowed_ips = match table.get("identity", text(identity))? {
        None => allowed_ips,
        Some(_) if !interface.is_ethernet() => {
            return Err(table.error("identity", checks::NEEDS_ETHERNET));
        }
        Some(_) if allowed_ips.is_some() => {
            return Err(
                table.error("identity", "takes the place of allowed-ips; remove one of them")
            );
        }
        Some(identity) => Some(vec![identity.into()]),
    };
    let (key, missing) = match interface.mode {
        Mode::Ip => (
            "allowed-ips",
            "missing; give at least the peer's tunnel address, like \"198.51.100.2\"",
        ),
        Mode::Ethernet => (
            "identity",
            "missing; give the peer's identity or first address, like \"198.51.100.2\"",
        ),
    };
    Ok(Peer {
        name: name.to_owned(),
        endpoints: table.get("endpoint", set(MAX_LANES, str::parse))?.unwrap_or_default(),
        allowed_ips: allowed_ips
            .filter(|list| !list.is_empty())
            .ok_or_else(|| table.error(key, missing))?,
        transport: table.get("transport", choice(TRANSPORTS))?.unwrap_or(interface.transport),
        setup: table.get("setup", choice(SETUPS))?.unwrap_or(interface.setup),
        encrypt: table.get("encrypt", choice(ENCRYPT))?.unwrap_or(interface.encrypt),
    })
}

fn cluster(table: &Table<'_>) -> Result<Cluster, Error> {
    let missing =
        "missing; name any members, like [\"192.0.2.1\"], or give [] to wait to be joined";
    let idle_timeout = table.get("idle-timeout", seconds(0.0..=86_400.0))?;
    if idle_timeout.is_some_and(|it| !it.is_zero() && it.as_secs() == 0) {
        return Err(table.error("idle-timeout", "give at least 1 second, or 0 to stay connected"));
    }
    Ok(Cluster {
        join: table
            .get("join", set(MAX_ADDRESSES, seed))?
            .ok_or_else(|| table.error("join", missing))?,
        name: table.get("name", text(member_name))?,
        advertise: table.get("advertise", set(MAX_ADVERTISED, value::network))?.unwrap_or_default(),
        accept: table.get("accept", set(MAX_ADDRESSES, value::network))?.unwrap_or_default(),
        idle_timeout: idle_timeout.or(Cluster::default().idle_timeout).filter(|it| !it.is_zero()),
    })
}

fn seed(text: &str) -> Result<Endpoint, String> {
    let endpoint: Endpoint = text.parse()?;
    match endpoint.host.zone() {
        Some(_) => {
            Err(format!("{endpoint} is link-local, which members cannot pass on; use [peer.NAME]"))
        }
        None => Ok(endpoint),
    }
}

fn member_name(name: &str) -> Result<String, String> {
    let is_valid = (1..=MAX_MEMBER_NAME).contains(&name.len()) && !name.contains(char::is_control);
    is_valid
        .then(|| name.into())
        .ok_or(format!("use 1 to {MAX_MEMBER_NAME} bytes and no control characters"))
}

fn tuning(table: &Table<'_>) -> Result<Tuning, Error> {
    let default = Tuning::default();
    let count = |key, range, default| Ok(table.get(key, integer(range))?.unwrap_or(default));
    let switch = |key, default| Ok(table.get(key, boolean)?.unwrap_or(default));
    let time = |key, range, default| Ok(table.get(key, seconds(range))?.unwrap_or(default));
    Ok(Tuning {
        lanes: table.get("lanes", integer(1..=MAX_LANES))?,
        cpus: table.get("cpus", list(MAX_CPUS, integer(0..=MAX_CPUS - 1)))?.unwrap_or_default(),
        offload: switch("offload", default.offload)?,
        packing: switch("packing", default.packing)?,
        busy_poll: table.get("busy-poll", choice(BUSY_POLL))?.unwrap_or(default.busy_poll),
        bulk: table.get("bulk", choice(BULK))?.unwrap_or(default.bulk),
        window: count("window", 4..=1024, default.window)?,
        send_buffers: count("send-buffers", 16..=16_384, default.send_buffers)?,
        receive_buffers: count("receive-buffers", 0..=8192, default.receive_buffers)?,
        fragment_size: table.get("fragment-size", fragment_size)?.unwrap_or(default.fragment_size),
        scatter_entries: count("scatter-entries", 1..=32, default.scatter_entries)?,
        tos: table.get("tos", integer(0..=u8::MAX))?,
        ack_timeout: table.get("ack-timeout", integer(1..=31))?.unwrap_or(default.ack_timeout),
        keepalive: switch("keepalive", default.keepalive)?,
        stall_timeout: time("stall-timeout", 0.5..=3600.0, default.stall_timeout)?,
        dead_timeout: time("dead-timeout", 0.5..=86_400.0, default.dead_timeout)?,
    })
}

fn fragment_size(value: &DeValue<'_>) -> Result<usize, String> {
    let size = integer(4096..=65_536)(value).ok().filter(|size| size % 4096 == 0);
    size.ok_or_else(|| expected("a multiple of 4096 up to 65536", value))
}
