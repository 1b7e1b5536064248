//! The ways to carry IP between two hosts that the benchmark compares.

use std::net::Ipv4Addr;

use anyhow::{Result, bail};
use rctun_lab::{Config, Daemon, Fabric, Host, PATIENCE, Process, Signal, eventually, in_parallel};

use crate::Congestion;

/// The first three numbers of a network that a lab with one wire does not use.
const SPARE_NETWORK: &str = "203.0.113";

/// Debian 12 names the program `wireguard`.
pub const WIREGUARD_GO: &str = "$(command -v wireguard-go wireguard | head -n 1)";

/// Changes a daemon's default configuration.
pub type Adjust = fn(Config) -> Config;

#[derive(Clone, Copy)]
pub enum Contender {
    /// No tunnel.
    Wire,
    Vxlan,
    WireGuard,
    WireGuardGo {
        mtu: u16,
    },
    /// With no cipher and no authentication.
    OpenVpn,
    /// With AES-256-GCM.
    EncryptingOpenVpn {
        mtu: u16,
    },
    Relay {
        two_threads: bool,
        mtu: u16,
    },
    /// Two daemons in one process, on the `memory` fabric.
    Memory(Adjust),
    /// The same with defaults, but with a system call for each frame.
    MemoryWithoutIoUring,
    /// A daemon on each host: on verbs in guests, and on the `tcp` fabric in namespaces. Each of
    /// the lab's wires is a path.
    Rctun(Adjust),
    /// The same with defaults, and VXLAN at MTU 1,500 inside the tunnel.
    VxlanInRctun,
}

/// Where the traffic starts.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Sender {
    /// On the near host, with ECN if its routes ask for that.
    Node,
    NodeWithoutEcn,
    /// In a namespace behind the near host, without ECN.
    Forwarded,
}

/// What is the same for all the contenders of a race.
#[derive(Clone, Copy)]
pub struct Conditions {
    /// How long each measurement lasts.
    pub seconds: u8,
    /// Of every TCP connection, the contender's own included.
    pub congestion: Congestion,
    pub sender: Sender,
}

/// A started contender. Traffic goes from `near` to `address`.
pub struct Link<'a> {
    pub near: &'a Host,
    pub far: &'a Host,
    /// What runs a command at the far end. One process cannot span two of the lab's hosts, so for
    /// such a contender the far end is a second network namespace of `near`.
    pub enter_far: &'static str,
    /// What runs a command where the traffic starts.
    pub enter_near: &'static str,
    pub address: Ipv4Addr,
    pub conditions: Conditions,
    /// Near, far, then any other hosts, for [`Contender::Rctun`].
    pub daemons: Vec<Daemon<'a>>,
    processes: Vec<(&'a Host, Process<'a>)>,
    undo: Vec<(&'a Host, String)>,
}

impl Contender {
    /// Returns once traffic passes. The first of `hosts` is the near one, and the second the far one.
    pub fn start(self, hosts: &[Host], conditions: Conditions) -> Result<Link<'_>> {
        let (near, far) = (&hosts[0], &hosts[1]);
        in_parallel(hosts, |host| conditions.congestion.choose(host))?;
        let mut link = Link {
            near,
            far,
            enter_far: "",
            enter_near: "",
            address: far.tunnel(),
            conditions,
            daemons: Vec::new(),
            processes: Vec::new(),
            undo: Vec::new(),
        };
        match self {
            Self::Wire => link.address = far.address(0),
            Self::Vxlan => link.in_kernel(|_, peer| {
                let peer = peer.address(0);
                format!("ip link add rival type vxlan id 1 dstport 4789 dev eth0 remote {peer}")
            })?,
            Self::WireGuard => link.in_kernel(|host, peer| {
                format!("ip link add rival mtu 8920 type wireguard\n{}", wireguard_keys(host, peer))
            })?,
            Self::WireGuardGo { mtu } => link.wireguard_go(mtu)?,
            Self::OpenVpn => link.openvpn(8900, ["--cipher none --auth none"; 2])?,
            Self::EncryptingOpenVpn { mtu } => link.encrypting_openvpn(mtu)?,
            Self::Relay { two_threads, mtu } => link.relay(two_threads, mtu)?,
            Self::Memory(adjust) => link.memory_nodes(adjust, true)?,
            Self::MemoryWithoutIoUring => link.memory_nodes(|config| config, false)?,
            Self::Rctun(adjust) => link.daemons(hosts, adjust)?,
            Self::VxlanInRctun => {
                link.daemons(hosts, |config| config)?;
                link.inner_vxlan()?;
            }
        }
        link.await_traffic()?;
        if conditions.sender == Sender::Forwarded {
            link.add_network_behind()?;
            match self {
                Self::Wire => link.route_back(near.address(0))?,
                Self::Rctun(_) | Self::Memory(_) => {}
                _ => link.route_back(near.tunnel())?,
            }
            link.await_traffic()?;
        }
        if near.plan().fabric == Fabric::Native {
            link.choose_congestion(hosts)?;
        }
        Ok(link)
    }
}

impl<'a> Link<'a> {
    /// Returns within about 10 ms of when a ping can first get its answer.
    pub fn await_traffic(&self) -> Result<()> {
        // With a deadline, ping sends until it has an answer, or gets an error.
        let Self { enter_near, address, .. } = self;
        let ping = format!("{enter_near} ping -qn -c 1 -i 0.01 -w 1 {address} &>/dev/null");
        self.near.run(&format!("until {ping}; do sleep 0.01; done")).map(drop)
    }

    /// Puts the congestion control on the routes that the contender has made in namespaces.
    pub fn choose_congestion(&self, hosts: &[Host]) -> Result<()> {
        let Conditions { congestion, sender, .. } = self.conditions;
        let put = |host, enter| congestion.put_on_routes(host, enter, sender == Sender::Node);
        in_parallel(hosts, |host| put(host, ""))?;
        let mut inner = [self.enter_near, self.enter_far].into_iter().filter(|it| !it.is_empty());
        inner.try_for_each(|enter| put(self.near, enter))
    }

    /// The contender's processes in user space, by host and id.
    pub fn pids(&self) -> impl Iterator<Item = (&'a Host, i32)> {
        let daemons = self.daemons.iter().map(|daemon| (daemon.host, daemon.pid()));
        daemons.chain(self.processes.iter().map(|(host, process)| (*host, process.pid())))
    }

    /// Fails if a part of the contender has ended by itself.
    pub fn stop(mut self) -> Result<()> {
        in_parallel(&mut self.daemons, Daemon::stop)?;
        for (_, process) in &self.processes {
            if let output @ rctun_lab::Output { code: Some(_), .. } = process.peek()? {
                bail!("the contender ended early: {output}");
            }
            process.signal(Signal::SIGTERM)?;
            process.wait(PATIENCE)?;
        }
        self.undo.iter().try_for_each(|(host, script)| host.run(script).map(drop))
    }

    fn spawn(&mut self, host: &'a Host, command: &str) -> Result<()> {
        self.processes.push((host, host.spawn(&format!("exec {command}"))?));
        Ok(())
    }

    fn daemons(&mut self, hosts: &'a [Host], adjust: Adjust) -> Result<()> {
        let behind = self.network_behind();
        self.daemons = Daemon::mesh(&hosts.iter().collect::<Vec<_>>(), |_, config| {
            let config = hosts.iter().fold(config, |config, host| {
                let paths = (0..host.plan().wires).map(|wire| host.address(wire).to_string());
                config.peer(host, "endpoint", paths.collect::<Vec<_>>())
            });
            adjust(config.allow(self.near, behind.as_deref().as_slice()))
        })?;
        if self.near.plan().fabric != Fabric::Rxe {
            for (host, peer) in [(self.near, self.far), (self.far, self.near)] {
                let list = format!("ss -Htin state established dst {}", peer.address(0));
                self.conditions.congestion.check(&host.run(&list)?)?;
            }
        }
        Ok(())
    }

    /// The devices end with rctun's, on which they sit.
    fn inner_vxlan(&mut self) -> Result<()> {
        for (host, peer) in [(self.near, self.far), (self.far, self.near)] {
            host.run(&format!(
                "ip link add inner up mtu 1500 type vxlan id 1 dstport 4789 dev rct0 remote {}
                ip address add {SPARE_NETWORK}.{}/24 dev inner",
                peer.tunnel(),
                host.number()
            ))?;
        }
        self.address = format!("{SPARE_NETWORK}.{}", self.far.number()).parse()?;
        Ok(())
    }

    /// The prefix whose traffic the near host forwards, if it does.
    fn network_behind(&self) -> Option<String> {
        (self.conditions.sender == Sender::Forwarded).then(|| format!("{SPARE_NETWORK}.0/24"))
    }

    /// Moves the start of the traffic to a namespace that has the near host as its router.
    fn add_network_behind(&mut self) -> Result<()> {
        self.near.run(&format!(
            "echo 1 >/proc/sys/net/ipv4/ip_forward
            ip netns add behind
            ip link add lan up mtu 9000 type veth peer name lan mtu 9000 netns behind
            ip address add {SPARE_NETWORK}.1/24 dev lan
            ip -n behind address add {SPARE_NETWORK}.2/24 dev lan
            ip -n behind link set lan up
            ip -n behind route add default via {SPARE_NETWORK}.1"
        ))?;
        self.undo.push((self.near, "ip link delete lan; ip netns delete behind".into()));
        self.enter_near = "ip netns exec behind";
        Ok(())
    }

    /// Gives the far end a route to that namespace. rctun makes its own.
    fn route_back(&mut self, router: Ipv4Addr) -> Result<()> {
        let network = format!("{SPARE_NETWORK}.0/24");
        self.far.run(&format!("{} ip route add {network} via {router}", self.enter_far))?;
        if self.enter_far.is_empty() {
            self.undo.push((self.far, format!("ip route flush table all exact {network}")));
        }
        Ok(())
    }

    /// `create` gives the script that makes the device `rival` on a host, for a peer.
    fn in_kernel(&mut self, create: impl Fn(&Host, &Host) -> String) -> Result<()> {
        for (host, peer) in [(self.near, self.far), (self.far, self.near)] {
            let configure = format!("ip address add {}/24 dev rival", host.tunnel());
            host.run(&format!("{}\n{configure}\nip link set rival up", create(host, peer)))?;
            self.undo.push((host, "ip link delete rival".into()));
        }
        Ok(())
    }

    /// `options` are the near host's and the far one's.
    fn openvpn(&mut self, mtu: u16, options: [&str; 2]) -> Result<()> {
        for ((host, peer), options) in
            [(self.near, self.far), (self.far, self.near)].into_iter().zip(options)
        {
            let (local, remote) = (host.address(0), peer.address(0));
            self.spawn(host, &format!(
                "openvpn --dev tun --disable-dco {options} --tun-mtu {mtu} --mssfix 0 --fast-io \
                 --local {local} --remote {remote} --ifconfig {} {}",
                host.tunnel(),
                peer.tunnel()
            ))?;
        }
        Ok(())
    }

    /// AES-GCM needs TLS. One certificate serves as both ends and as their authority.
    fn encrypting_openvpn(&mut self, mtu: u16) -> Result<()> {
        let pem = self
            .near
            .run("openssl req -x509 -newkey ed25519 -noenc -subj /CN=bench -keyout - -out -")?;
        [self.near, self.far]
            .into_iter()
            .try_for_each(|host| host.put("bench.pem", pem.clone()))?;
        let common = "--ca bench.pem --cert bench.pem --key bench.pem --data-ciphers AES-256-GCM";
        self.openvpn(
            mtu,
            [&format!("{common} --tls-server --dh none"), &format!("{common} --tls-client")],
        )
    }

    fn wireguard_go(&mut self, mtu: u16) -> Result<()> {
        for (host, peer) in [(self.near, self.far), (self.far, self.near)] {
            self.spawn(host, &format!("{WIREGUARD_GO} --foreground rival"))?;
            eventually("wireguard-go", || host.run("test -S /run/wireguard/rival.sock"))?;
            let (keys, address) = (wireguard_keys(host, peer), host.tunnel());
            host.run(&format!(
                "{keys}\nip address add {address}/24 dev rival; ip link set rival up mtu {mtu}"
            ))?;
        }
        Ok(())
    }

    /// Gives the near host the network namespaces `near`, which is its own, and `far`.
    fn fold(&mut self) -> Result<()> {
        self.near.run("ip netns attach near $$; ip netns add far; ip -n far link set lo up")?;
        self.undo.push((self.near, "ip netns delete near; ip netns delete far".into()));
        (self.far, self.enter_far) = (self.near, "ip netns exec far");
        Ok(())
    }

    fn relay(&mut self, two_threads: bool, mtu: u16) -> Result<()> {
        self.fold()?;
        let form = if two_threads { "--two-threads" } else { "" };
        self.spawn(self.near, &format!("relay {form} near far"))?;
        eventually("the relay's devices", || self.near.run("ip -n far link show relay"))?;
        for (namespace, address) in [("near", self.near.tunnel()), ("far", self.address)] {
            let ip = format!("ip -n {namespace}");
            self.near.run(&format!(
                "{ip} link set relay mtu {mtu}; {ip} address add {address}/24 dev relay"
            ))?;
        }
        Ok(())
    }

    fn memory_nodes(&mut self, adjust: Adjust, io_uring: bool) -> Result<()> {
        let hosts = [self.near, self.far];
        self.fold()?;
        for (name, host) in ["near", "far"].into_iter().zip(hosts) {
            let config = Config::mesh(host, hosts)
                .allow(self.near, self.network_behind().as_deref().as_slice())
                .interface("transport", "rdma")
                .interface("listen", host.address(0).to_string());
            self.near.put(&format!("{name}.toml"), adjust(config).to_string())?;
        }
        let environment = format!("env RCTUN_IO_URING={}", u8::from(io_uring));
        self.spawn(self.near, &format!("{environment} memory-nodes ./near.toml ./far.toml"))?;
        for name in ["near", "far"] {
            self.near.run(&format!("rctun wait {name} --timeout 20"))?;
        }
        Ok(())
    }
}

/// The keys protect nothing, so each host makes both from the hosts' numbers.
fn wireguard_keys(host: &Host, peer: &Host) -> String {
    let key = |host: &Host| format!("printf %016d%016d {} 0 | base64", host.number());
    format!(
        "{} >wireguard.key
        wg set rival listen-port 51820 private-key wireguard.key peer $({} | wg pubkey) \\
            endpoint {}:51820 allowed-ips {}",
        key(host),
        key(peer),
        peer.address(0),
        peer.tunnel()
    )
}
