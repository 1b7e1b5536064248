//! `rctun hosts`.

use std::collections::{HashMap, HashSet};
use std::fs::OpenOptions;
use std::io;
use std::net::IpAddr;
use std::os::unix::fs::{FileExt, OpenOptionsExt};
use std::path::{Path, PathBuf};

use ipnet::IpNet;

use super::text::print;
use super::{Exit, Failure, Outcome, select};
use crate::config::{Mode, parse_interface_name, read_text};
use crate::daemon::status::Status;

/// The longest label of a host name.
const MAX_LABEL: usize = 63;
const MAX_SUFFIX: usize = 64;
const MAX_FILE_BYTES: usize = 16 << 20;

/// Print a line for /etc/hosts for each node, this one included
///
/// A node's name is cut at its first dot, and reduced to letters, digits and hyphens. Nodes that would
/// then have the same name get their addresses added to it.
#[derive(clap::Args)]
pub struct Args {
    /// The interface [default: the only one that is running]
    #[arg(value_name = "IFACE", value_parser = parse_interface_name)]
    interface: Option<String>,
    /// What to add to each name, to tell it from the host's usual name
    #[arg(long, default_value = "-rct", allow_hyphen_values = true, value_parser = suffix)]
    suffix: String,
    /// Put the lines into this file, such as /etc/hosts, in place of the last ones; its other lines stay
    #[arg(long, value_name = "FILE")]
    output: Option<PathBuf>,
}

fn suffix(text: &str) -> Result<String, String> {
    let is_allowed = |c: char| c.is_ascii_alphanumeric() || "-.".contains(c);
    match text.len() <= MAX_SUFFIX && text.chars().all(is_allowed) {
        true => Ok(text.into()),
        false => Err(format!("use up to {MAX_SUFFIX} letters, digits, '-' and '.'")),
    }
}

pub fn run(args: &Args) -> Outcome {
    let status = select::fetch(&select::interface(args.interface.as_deref())?)?;
    if status.addresses.is_empty() {
        let message = format!("{} has no addresses, so there is nothing to name", status.interface);
        return Err(Failure::new(Exit::Unavailable, message));
    }
    let lines = lines(&status, &args.suffix);
    let Some(path) = &args.output else { return print(&lines) };
    if status.cluster.as_ref().is_some_and(|cluster| cluster.searching) {
        let message = "this node has not found its cluster, so the file stays as it is";
        return Err(Failure::new(Exit::TempFail, message));
    }
    update(path, &status.interface, &lines)
}

fn lines(status: &Status, suffix: &str) -> String {
    let host_name = || nix::unistd::gethostname().unwrap_or_default().to_string_lossy().into();
    let own_name = status.cluster.as_ref().map_or_else(host_name, |it| it.name.clone());
    let own = (&own_name, Vec::from_iter(status.addresses.iter().map(IpNet::addr)));
    // In Ethernet mode an identity outside the subnets is assigned nowhere.
    let is_assigned = |address: &IpAddr| {
        status.mode == Mode::Ip || status.addresses.iter().any(|net| net.contains(address))
    };
    let peers = status.peers.iter().map(|peer| {
        (&peer.name, Vec::from_iter(peer.addresses.iter().copied().filter(is_assigned)))
    });
    let nodes = [own].into_iter().chain(peers).filter(|(_, addresses)| !addresses.is_empty());
    let room = MAX_LABEL.saturating_sub(suffix.find('.').unwrap_or(suffix.len()));
    let nodes = Vec::from_iter(nodes.map(|(name, addresses)| (label(name, room), addresses)));

    let mut uses = HashMap::<_, usize>::new();
    for (label, _) in &nodes {
        *uses.entry(label).or_default() += 1;
    }
    let dashed = HashSet::<_>::from_iter(
        nodes.iter().map(|(_, addresses)| with_address("", addresses[0], room)),
    );
    let ends_in_address = |label: &str| {
        dashed.contains(label)
            || label.match_indices('-').any(|(at, _)| dashed.contains(&label[at + 1..]))
    };
    let mut out = String::new();
    for (index, (label, addresses)) in nodes.iter().enumerate() {
        // This node keeps its name, and no other may take one that is made with an address.
        let is_clear =
            !label.is_empty() && (index == 0 || uses[label] == 1 && !ends_in_address(label));
        let name = if is_clear { label.clone() } else { with_address(label, addresses[0], room) };
        for address in addresses {
            out += &format!("{address} {name}{suffix}\n");
        }
    }
    out
}

/// A node's name as one label of at most `room` bytes. It is empty if the name has none to give.
fn label(name: &str, room: usize) -> String {
    // The status adds `@ADDRESS` to equal names.
    let first = name.split(['.', '@']).next().unwrap_or_default().to_ascii_lowercase();
    let mut label = first.replace(|c: char| !c.is_ascii_alphanumeric(), "-");
    label.truncate(room);
    let label = label.trim_matches('-');
    let is_usable = label != "localhost" && name.parse::<IpAddr>().is_err();
    if is_usable { label.into() } else { String::new() }
}

fn with_address(label: &str, address: IpAddr, room: usize) -> String {
    let address = address.to_string().replace(['.', ':'], "-");
    let label = &label[..label.len().min(room.saturating_sub(address.len() + 1))];
    format!("{label}-{address}").trim_matches('-').into()
}

/// Replaces the lines between this interface's two marks, or adds them at the end.
fn update(path: &Path, interface: &str, lines: &str) -> Outcome {
    let problem = |why| Failure::new(Exit::CantCreate, format!("{}: {why}", path.display()));
    let old = match path.exists() {
        false => String::new(),
        true => read_text(path, MAX_FILE_BYTES, "")?
            .0
            .ok_or_else(|| problem("too large to be a hosts file".into()))?,
    };
    let [begin, end] = ["BEGIN", "END"].map(|word| format!("# {word} rctun hosts {interface}"));
    let all = Vec::from_iter(old.lines());
    let find = |mark: &str| all.iter().position(|line| line.trim() == mark);
    let (before, after) = match (find(&begin), find(&end)) {
        (None, None) => (&all[..], &[][..]),
        (Some(first), Some(last)) if first < last => (&all[..first], &all[last + 1..]),
        _ => return Err(problem(format!("it needs {begin:?} and then {end:?}, or neither"))),
    };
    let text = |lines: &[&str]| String::from_iter(lines.iter().flat_map(|line| [line, "\n"]));
    let new = format!("{}{begin}\n{lines}{end}\n{}", text(before), text(after));
    if new == old {
        return Ok(());
    }
    overwrite(path, new.as_bytes(), old.len()).map_err(|it| Failure::cannot_create(path, &it))
}

/// Writes in place, since a hosts file is often a mount point, and has an owner and a label to keep.
/// What it grows by goes first, so that a full disk leaves the old lines whole.
fn overwrite(path: &Path, content: &[u8], old_len: usize) -> io::Result<()> {
    let file =
        OpenOptions::new().write(true).create(true).truncate(false).mode(0o644).open(path)?;
    let (head, growth) = content.split_at(old_len.min(content.len()));
    if let Err(error) = file.write_all_at(growth, old_len as u64) {
        return file.set_len(old_len as u64).and(Err(error));
    }
    file.write_all_at(head, 0)?;
    file.set_len(content.len() as u64)
}
