//! The checks, on sysfs trees written to resemble real cards.

mod first_day;
mod running;

use std::fs;
use std::os::unix::fs::{PermissionsExt, symlink};

use tempfile::TempDir;

use super::Level::{Note, Problem, Warning};
use super::*;
use crate::config::Key;
use crate::daemon::sizing::lane_count;
use crate::host::{HostAddress, sysfs};

const SLOT: &str = "sys/devices/pci0000:00/0000:00:03.0";
const CARD: &str = "sys/devices/pci0000:00/0000:00:03.0/0000:04:00.0";
const DEVICE: &str = "sys/class/infiniband/card0";
const PORT: &str = "sys/class/infiniband/card0/ports/1";

struct Tree(TempDir);

impl Tree {
    fn bare() -> Self {
        let tree = Self(tempfile::tempdir().unwrap());
        tree.set("dev/net", &[("tun", "")]);
        tree.set("proc/sys/kernel", &[("osrelease", "6.12.9-amd64")]);
        tree.set("proc/self", &[("status", "CapEff:\t0000000000000000")]);
        tree.set("proc/self", &[("limits", "Max locked memory  unlimited  unlimited  bytes")]);
        tree.set("sys/devices/system/cpu", &[("online", "0-15")]);
        tree
    }

    /// A healthy 40 Gbit/s InfiniBand card on PCIe 3.0 x8, with IPoIB on `net0`.
    fn infiniband() -> Self {
        let tree = Self::bare();
        for function in [SLOT, CARD] {
            tree.link(function, ("8.0", "8"), ("8.0", "8"));
        }
        tree.set(CARD, &[("numa_node", "1"), ("local_cpulist", "4-7,12-15")]);
        tree.set(&format!("{CARD}/net/net0"), &[]);
        tree.set("sys/class/net/net0", &[("type", "32"), ("dev_port", "0"), ("mtu", "2044")]);
        tree.set(DEVICE, &[("node_type", "1: CA"), ("node_desc", "host HCA-1")]);
        symlink(tree.0.path().join(CARD), tree.0.path().join(DEVICE).join("device")).unwrap();
        tree.set(PORT, &[("state", "4: ACTIVE"), ("phys_state", "5: LinkUp"), ("sm_lid", "0x1")]);
        tree.set(PORT, &[("link_layer", "InfiniBand"), ("rate", "40 Gb/sec (4X QDR)")]);
        tree.set(&format!("{PORT}/gids"), &[("0", "fe80::2:c903:0:1")]);
        tree
    }

    /// A healthy 100 Gbit/s RoCE card on PCIe 3.0 x16.
    fn roce() -> Self {
        let tree = Self::infiniband();
        for function in [SLOT, CARD] {
            tree.link(function, ("8.0", "16"), ("8.0", "16"));
        }
        tree.set(PORT, &[("link_layer", "Ethernet"), ("rate", "100 Gb/sec (4X EDR)")]);
        tree.set(PORT, &[("sm_lid", "0x0")]);
        tree.set(&format!("{PORT}/gid_attrs/ndevs"), &[("0", "net0"), ("1", "net0")]);
        tree.set("sys/class/net/net0", &[("type", "1"), ("mtu", "9000")]);
        tree
    }

    /// The same card at another `rate`, with 64 CPUs on its NUMA node.
    fn roce_at(rate: &str) -> Self {
        let tree = Self::roce();
        tree.set(PORT, &[("rate", &format!("{rate} Gb/sec"))]);
        tree.set(CARD, &[("local_cpulist", "0-63")]);
        tree
    }

    fn set(&self, folder: &str, files: &[(&str, &str)]) -> &Self {
        let folder = self.0.path().join(folder);
        fs::create_dir_all(&folder).unwrap();
        for (name, text) in files {
            fs::write(folder.join(name), format!("{text}\n")).unwrap();
        }
        self
    }

    fn link(&self, function: &str, current: (&str, &str), max: (&str, &str)) -> &Self {
        for (which, (speed, width)) in [("current", current), ("max", max)] {
            self.set(function, &[(&format!("{which}_link_speed"), &format!("{speed} GT/s PCIe"))]);
            self.set(function, &[(&format!("{which}_link_width"), width)]);
        }
        self
    }

    fn machine(&self) -> Machine {
        Machine {
            root: self.0.path().to_owned(),
            devices: sysfs::devices(self.0.path()),
            cpus: 16,
            addresses: vec![HostAddress::new("192.0.2.1/24".parse().unwrap(), "net0", 2)],
            link_local: Vec::new(),
            verbs: Ok(()),
            rdma_cm: Ok(()),
            route: |address| match address.to_string().as_str() {
                "192.0.2.2" => Some("net0".into()),
                "203.0.113.1" => Some("rct0".into()),
                "203.0.113.2" => Some("eno1".into()),
                _ => None,
            },
        }
    }

    fn findings(&self) -> Vec<Finding> {
        examine(&self.machine(), &[])
    }

    fn findings_with(&self, endpoint: &str, more: &str) -> Vec<Finding> {
        examine(&self.machine(), &[instance(config(endpoint, more), None)])
    }

    /// The same, beside a daemon that runs with so many lanes.
    fn findings_running(&self, lanes: usize, more: &str) -> Vec<Finding> {
        self.set("proc/7", &[("status", "CapEff:\t0000000000000000")]);
        self.set("proc/7", &[("limits", "Max locked memory  unlimited  unlimited  bytes")]);
        let lanes = vec![Default::default(); lanes];
        let status = Some(Status { pid: 7, lanes, ..Status::default() });
        examine(&self.machine(), &[instance(config("192.0.2.2", more), status)])
    }

    /// The lanes that a daemon would start, with so many CPUs.
    fn lanes(&self, cpus: usize, more: &str) -> usize {
        let machine = Machine { cpus, ..self.machine() };
        lane_count(&config("192.0.2.2", more).unwrap(), &machine.resources(None))
    }
}

fn instance(config: Result<Config, Error>, status: Option<Status>) -> Instance {
    Instance { name: "rct0".into(), config, status, silence: None, clashes: Vec::new() }
}

/// It has one peer at `endpoint`, and `more` in `[interface]`.
fn config(endpoint: &str, more: &str) -> Result<Config, Error> {
    let no_key = if more.contains("key-file") { "" } else { "key-file = false" };
    let text = format!(
        "peer.b = {{ endpoint = '{endpoint}', allowed-ips = '198.51.100.2' }}\n\
         [interface]\naddress = '198.51.100.1/24'\n{no_key}\n{more}"
    );
    Config::parse(&text, "rct0")
}

#[track_caller]
fn assert_finds(findings: &[Finding], level: Level, text: &str, fix: &str) {
    let fits = |finding: &Finding| {
        finding.level == level
            && finding.text.contains(text)
            && finding.fix.as_deref().unwrap_or_default().contains(fix)
    };
    assert!(findings.iter().any(fits), "no {level:?} with {text:?} and {fix:?}: {findings:#?}");
}

#[track_caller]
fn assert_healthy(findings: &[Finding]) {
    assert!(findings.iter().all(|finding| finding.level <= Note), "{findings:#?}");
}

#[test]
fn healthy_cards_give_no_warning() {
    let findings = Tree::infiniband().findings();
    assert_healthy(&findings);
    assert_finds(&findings, Level::Ok, "InfiniBand, 40 Gbit/s, subnet manager at LID 1", "");
    assert_healthy(&Tree::infiniband().set(PORT, &[("rate", "56 Gb/sec (4X FDR)")]).findings());
    let findings = Tree::roce().findings();
    assert_healthy(&findings);
    assert_finds(&findings, Level::Ok, "PCIe 3.0 x16 carries about 107 Gbit/s", "");
}

#[test]
fn a_vrf_is_blamed_only_if_the_config_needs_it() {
    let tree = Tree::roce();
    let findings = |in_vrf: &str, endpoint| {
        let mut machine = tree.machine();
        machine.addresses.push(HostAddress::new("198.18.0.1/24".parse().unwrap(), "eno1", 3));
        for own in machine.addresses.iter_mut().filter(|it| it.interface == in_vrf) {
            own.vrf = Some("blue".into());
        }
        examine(&machine, &[instance(config(endpoint, ""), None)])
    };
    assert_finds(&findings("eno1", "192.0.2.2"), Level::Ok, "a fitting route", "");
    assert_finds(&findings("eno1", "198.19.0.2"), Problem, "has no route", "in its subnet");
    assert_finds(&findings("eno1", "198.18.0.2"), Problem, "eno1 is in the VRF blue", "vrf exec");
    assert_finds(&findings("net0", "198.19.0.2"), Problem, "net0 is in the VRF blue", "vrf exec");
    fs::remove_dir_all(tree.0.path().join(DEVICE)).unwrap();
    assert_finds(&findings("eno1", "192.0.2.2"), Problem, "net0, which has no RDMA device", "");
}

#[test]
fn a_busy_daemon_is_told_from_a_stuck_one() {
    let findings = |silence: fn(_) -> socket::Error| {
        let silence = Some(silence("rct0.sock".into()));
        let instance = Instance { silence, ..instance(config("192.0.2.2", ""), None) };
        examine(&Tree::roce().machine(), &[instance])
    };
    assert_finds(&findings(socket::Error::Busy), Warning, "is busy", "try again");
    assert_finds(&findings(socket::Error::Timeout), Problem, "does not answer", "SIGCONT");
}

#[test]
fn a_poor_slot_is_told_from_a_badly_trained_link() {
    let tree = Tree::infiniband();
    tree.link(CARD, ("5.0", "4"), ("8.0", "8")).link(SLOT, ("5.0", "4"), ("5.0", "4"));
    let findings = tree.findings();
    assert_finds(&findings, Warning, "PCIe 2.0 x4 limits this 40 Gbit/s port to about 12", "slot");
    assert_finds(&findings, Warning, "below the card's PCIe 3.0 x8", "no more than PCIe 2.0 x4");
    tree.link(SLOT, ("5.0", "4"), ("8.0", "16"));
    assert_finds(&tree.findings(), Warning, "runs at PCIe 2.0 x4", "reseat");
    tree.link(CARD, ("5.0", "4"), ("5.0", "4"));
    assert_finds(&tree.findings(), Warning, "to about 12", "only a card");
}

#[test]
fn a_narrow_link_above_the_slot_counts() {
    let tree = Tree::roce();
    tree.link("sys/devices/pci0000:00", ("8.0", "4"), ("8.0", "4"));
    assert_finds(&tree.findings(), Warning, "x4 further up the bus limits this 100", "to the CPU");
}

#[test]
fn a_virtual_function_shows_its_cards_link_or_none() {
    let tree = Tree::roce();
    tree.link(CARD, ("Unknown", "0"), ("Unknown", "255"));
    assert!(!tree.findings().iter().any(|finding| finding.text.contains("PCIe")));
    let physical = format!("{SLOT}/0000:04:00.1");
    tree.link(&physical, ("8.0", "8"), ("8.0", "16"));
    symlink(tree.0.path().join(physical), tree.0.path().join(CARD).join("physfn")).unwrap();
    assert_finds(
        &tree.findings(),
        Warning,
        "PCIe 3.0 x8 limits this 100 Gbit/s port to about 54",
        "",
    );
}

#[test]
fn each_fault_of_a_port_has_its_fix() {
    let port = |files| Tree::infiniband().set(PORT, files).findings();
    assert_finds(&port(&[("state", "2: INIT")]), Problem, "no subnet manager", "opensm");
    let down = [("state", "1: DOWN"), ("phys_state", "2: Polling")];
    assert_finds(&port(&down), Problem, "down: Polling", "cable");
    assert_finds(&port(&[("rate", "10 Gb/sec (1X QDR)")]), Warning, "one of the cable's", "cable");
    assert_finds(&Tree::roce().set(PORT, &down).findings(), Problem, "down", "ip link set net0 up");

    let other_port = Tree::infiniband().set("sys/class/net/net0", &[("dev_port", "1")]).findings();
    assert_finds(&other_port, Problem, "no network interface", "modprobe ib_ipoib");
    let small = Tree::roce().set("sys/class/net/net0", &[("mtu", "1500")]).findings();
    assert_finds(&small, Warning, "limits RoCE packets to 1024", "net0 mtu 9000");
    let efa = Tree::roce().set(DEVICE, &[("node_type", "7: unspecified")]).findings();
    assert_finds(&efa, Problem, "no reliable connections", "tcp");
}

#[test]
fn a_spare_port_is_only_a_warning() {
    let tree = Tree::infiniband();
    tree.set(&format!("{DEVICE}/ports/2"), &[("state", "1: DOWN"), ("phys_state", "2: Polling")]);
    assert_finds(&tree.findings(), Warning, "port 2 (InfiniBand) is down", "cable");
}

#[test]
fn an_address_may_be_on_a_vlan_above_the_port() {
    let tree = Tree::roce();
    let on_vlan = || {
        let addresses = vec![HostAddress::new("192.0.2.1/24".parse().unwrap(), "net0.7", 0)];
        examine(&Machine { addresses, ..tree.machine() }, &[])
    };
    assert_finds(&on_vlan(), Problem, "net0 (port 1) has no IP address", "ip address add");
    tree.set("sys/class/net/net0/upper_net0.7", &[]);
    assert_finds(&on_vlan(), Level::Ok, "net0.7 has 192.0.2.1/24", "");
}

#[test]
fn a_host_without_a_card_is_told_of_soft_roce() {
    let tree = Tree::bare();
    assert_finds(&tree.findings(), Problem, "no RDMA device", "type rxe netdev net0");
    let tcp = tree.findings_with("192.0.2.2", "transport = 'tcp'");
    assert_finds(&tcp, Note, "no RDMA device", "");
    tree.set("proc/sys/kernel", &[("osrelease", "6.1.0-28-amd64")]);
    assert_finds(&tree.findings(), Note, "Linux 6.1.0", "UDP segmentation");
    fs::remove_file(tree.0.path().join("dev/net/tun")).unwrap();
    assert_finds(&tree.findings(), Problem, "/dev/net/tun", "modprobe tun");
}

#[test]
fn a_configuration_is_held_against_its_host() {
    let tree = Tree::roce();
    let to = |endpoint| tree.findings_with(endpoint, "");
    assert_finds(&to("198.51.100.9"), Problem, "into the tunnel itself", "change it");
    assert_finds(&to("203.0.113.1"), Problem, "loop", "underlay");
    assert_finds(&to("203.0.113.2"), Problem, "through eno1, which has no RDMA", "RDMA network");
    assert_finds(&to("203.0.113.9"), Problem, "no route", "subnet");

    let with = |more: &str| tree.findings_with("192.0.2.2", more);
    assert_finds(&with(""), Warning, "unauthenticated", "genkey");
    assert_finds(&with("mtu = 1"), Problem, "interface.mtu", "");
    assert_finds(&with("listen = '192.0.2.9'"), Problem, "listen address 192.0.2.9", "listen");
    assert_finds(&with("[tuning]\ncpus = [4, 8]"), Warning, "CPU 8", "4-7,12-15");
    assert_finds(&with("[tuning]\ncpus = 16"), Problem, "not online", "0-15");
    assert_finds(&with("[tuning]\noffload = false"), Warning, "offloads are off", "remove");
    let hub = "[peer.c]\nendpoint = '192.0.2.2:1'\nallowed-ips = '0.0.0.0/0'";
    assert_finds(&with(hub), Note, "pins its route through net0", "narrow");

    let key = tree.0.path().join("key");
    fs::write(&key, Key([1; 32]).encode()).unwrap();
    let with_key = |mode| {
        fs::set_permissions(&key, PermissionsExt::from_mode(mode)).unwrap();
        with(&format!("key-file = {key:?}"))
    };
    assert_healthy(&with_key(0o600));
    assert_finds(&with_key(0o644), Problem, "open to other users", "chmod 600");

    tree.set("proc/self", &[("limits", "Max locked memory  8388608  8388608  bytes")]);
    assert_finds(&with(""), Warning, "may lock 8 MiB", "LimitMEMLOCK=infinity");
    tree.set("proc/self", &[("status", "CapEff:\t0000000000004000")]);
    assert_finds(&with(""), Level::Ok, "has no limit", "");
}

#[test]
fn lanes_follow_the_ports_rate() {
    let rates = ["10", "40", "100", "200", "800"];
    assert_eq!(rates.map(|rate| Tree::roce_at(rate).lanes(64, "")), [4, 4, 9, 17, 32]);
    assert_eq!(Tree::infiniband().set(PORT, &[("rate", "56 Gb/sec (4X FDR)")]).lanes(64, ""), 5);
    assert_eq!(Tree::roce_at("200").lanes(64, "[tuning]\nlanes = 2"), 2);

    let tree = Tree::roce_at("25");
    let second = format!("{DEVICE}/ports/2");
    tree.set(&second, &[("state", "4: ACTIVE"), ("rate", "200 Gb/sec (4X HDR)")]);
    assert_eq!(tree.lanes(64, ""), 17);
    tree.set(&second, &[("state", "1: DOWN"), ("phys_state", "2: Polling")]);
    assert_eq!(tree.lanes(64, ""), 4);
}

#[test]
fn lanes_beyond_four_need_cpus_and_locked_memory() {
    let tree = Tree::roce_at("200");
    assert_eq!([1, 3, 6].map(|cpus| tree.lanes(cpus, "")), [1, 3, 6]);
    assert_eq!(tree.lanes(64, "[tuning]\ncpus = [1, 2]"), 4);
    assert_eq!(tree.lanes(64, "[tuning]\ncpus = [1, 2, 3, 4, 5, 6]"), 6);
    assert_eq!(tree.set(CARD, &[("local_cpulist", "4-7,12-15")]).lanes(64, ""), 8);
    for (mebibytes, lanes) in [(8, 4), (140, 5)] {
        let limits = format!("Max locked memory  0  {}  bytes", mebibytes << 20);
        assert_eq!(tree.set("proc/self", &[("limits", &limits)]).lanes(64, ""), lanes);
    }
}

#[test]
fn before_any_port_has_a_link_lanes_follow_the_slot() {
    let tree = Tree::roce_at("200");
    assert_eq!(tree.set(PORT, &[("state", "2: INIT")]).lanes(64, ""), 17);
    tree.set(PORT, &[("state", "1: DOWN"), ("phys_state", "2: Polling")]);
    assert_eq!(tree.set(PORT, &[("rate", "10 Gb/sec (4X SDR)")]).lanes(64, ""), 9);
    assert_eq!(tree.link(CARD, ("Unknown", "0"), ("Unknown", "255")).lanes(64, ""), 4);
}

#[test]
fn without_a_card_in_use_there_are_four_lanes() {
    let fast = || Tree::roce_at("200");
    assert_eq!(Tree::bare().lanes(64, ""), 4);
    assert_eq!(fast().lanes(64, "transport = 'tcp'"), 4);
    assert_eq!(fast().lanes(64, "transport = 'auto'"), 17);
    assert_eq!(fast().set(DEVICE, &[("node_desc", "rxe")]).lanes(64, ""), 4);
    assert_eq!(fast().set(DEVICE, &[("node_type", "7: unspecified")]).lanes(64, ""), 4);
}

#[test]
fn lanes_are_counted_over_all_rails() {
    let tree = Tree::roce_at("100");
    for (port, rate) in [(2, "100 Gb/sec"), (3, "25 Gb/sec")] {
        let files = [("state", "4: ACTIVE"), ("link_layer", "Ethernet"), ("rate", rate)];
        tree.set(&format!("{DEVICE}/ports/{port}"), &files);
    }
    assert_eq!(tree.lanes(64, ""), 17);
    assert_eq!(tree.lanes(64, "setup = 'tcp'\ndevices = ['card0:1', 'card0:3']"), 11);
}

#[test]
fn too_few_lanes_are_named_with_what_holds_them_back() {
    let tree = Tree::roce_at("100");
    let with = |more| tree.findings_with("192.0.2.2", more);
    let too_few = "4 lanes are too few for the 100 Gbit/s of card0";
    assert_finds(&with(""), Level::Ok, "9 lanes are enough for the 100 Gbit/s", "");
    assert_finds(&with("[tuning]\nlanes = 7"), Level::Ok, "7 lanes are enough", "");
    assert_finds(&with("[tuning]\nlanes = 4"), Warning, too_few, "which gives 9");
    assert_finds(&with("[tuning]\ncpus = [1, 2]"), Warning, too_few, "9 CPUs in tuning.cpus");
    assert_finds(&tree.findings_running(4, ""), Warning, too_few, "restart the daemon");
    assert_finds(&tree.findings_running(9, ""), Level::Ok, "9 lanes are enough", "");
    assert!(!with("transport = 'tcp'").iter().any(|finding| finding.text.contains("too few")));

    tree.set("proc/self", &[("limits", "Max locked memory  8388608  8388608  bytes")]);
    assert_finds(&with(""), Warning, too_few, "locked memory for 9 lanes");
    tree.set(CARD, &[("local_cpulist", "0-3")]);
    assert_finds(&with(""), Note, "no CPUs for more", "");
    let most = Tree::roce_at("800").findings_running(32, "");
    assert_finds(&most, Note, "the most there can be", "");
}

#[test]
fn the_estimate_of_locked_memory_counts_every_lane() {
    let tree = Tree::roce_at("100");
    assert_finds(&tree.findings_with("192.0.2.2", ""), Level::Ok, "about 225 MiB", "");
    assert_finds(&tree.findings_running(4, ""), Level::Ok, "about 100 MiB", "");
}

#[test]
fn a_neighbour_table_that_is_too_small_for_the_peers_is_named() {
    let tree = Tree::roce();
    let peer =
        |n| format!("[peer.p{n}]\nendpoint = '192.0.2.{n}'\nallowed-ips = '198.51.100.{n}'\n");
    let peers: String = (3..102).map(peer).collect();
    let with_limit = |limit| {
        let text = format!("[interface]\naddress = '198.51.100.1/24'\nkey-file = false\n{peers}");
        let instance = instance(Config::parse(&text, "rct0"), None);
        tree.set("proc/sys/net/ipv4/neigh/default", &[("gc_thresh3", limit)]);
        let findings = examine(&tree.machine(), &[instance]).into_iter();
        findings
            .filter(|it| it.text.contains("neighbour"))
            .map(|it| (it.level, it.fix.unwrap()))
            .next()
    };
    let fix = "run `sysctl net.ipv4.neigh.default.gc_thresh3=256`".to_owned();
    assert_eq!(
        ["64", "128", "1024"].map(with_limit),
        [Some((Problem, fix.clone())), Some((Warning, fix)), None]
    );
}
