//! The ways to carry IP between two hosts that the benchmark compares.

use std::net::Ipv4Addr;

use anyhow::{Result, ensure};
use rctun_lab::{Config, Daemon, Fabric, Host, PATIENCE, Process, Signal, eventually, in_parallel};

use crate::Congestion;

/// The wire's MTU less WireGuard's headers.
const WIREGUARD_MTU: u16 = 8920;

/// Changes a daemon's configuration, which has no key at first.
pub type Adjust = fn(Config) -> Config;

pub const PLAIN: Adjust = |config| config;
pub const ENCRYPTED: Adjust =
    |config| config.interface("key-file", Config::KEY_FILE).interface("encrypt", "require");

#[derive(Clone, Copy)]
pub enum Contender {
    /// No tunnel.
    Wire,
    WireGuardGo,
    /// The program `floor`.
    Floor,
    /// Two daemons in one process, on the `memory` fabric.
    Memory(Adjust),
    /// The same, which at its end prints the CPU time of the copies that stand for DMA.
    MemoryWithTimedCopies(Adjust),
    /// A daemon on each host: on verbs in guests, and on the `tcp` fabric in namespaces. Each of
    /// the lab's wires is a path.
    Rctun(Adjust),
}

/// What is the same for all the contenders of a race.
#[derive(Clone, Copy)]
pub struct Conditions {
    /// How long each measurement lasts.
    pub seconds: u8,
    /// Of every TCP connection, the contender's own included.
    pub congestion: Congestion,
}

/// A started contender. Traffic goes from `near` to `address`.
pub struct Link<'a> {
    pub near: &'a Host,
    pub far: &'a Host,
    /// What runs a command at the far end. One process cannot span two of the lab's hosts, so for
    /// such a contender the far end is a second network namespace of `near`.
    pub enter_far: &'static str,
    pub address: Ipv4Addr,
    pub conditions: Conditions,
    /// Near, far, then any other hosts, for [`Contender::Rctun`].
    pub daemons: Vec<Daemon<'a>>,
    processes: Vec<(&'a Host, Process<'a>)>,
}

impl Contender {
    pub fn is_rctun(self) -> bool {
        !matches!(self, Self::Wire | Self::WireGuardGo | Self::Floor)
    }

    /// Returns once traffic passes. The first of `hosts` is the near one, and the second the far one.
    pub fn start(self, hosts: &[Host], conditions: Conditions) -> Result<Link<'_>> {
        let (near, far) = (&hosts[0], &hosts[1]);
        let choose_congestion =
            || in_parallel(hosts, |host| conditions.congestion.choose(host, ""));
        choose_congestion()?;
        let (daemons, processes) = Default::default();
        let mut link = Link {
            near,
            far,
            enter_far: "",
            address: far.tunnel(),
            conditions,
            daemons,
            processes,
        };
        match self {
            Self::Wire => link.address = far.address(0),
            Self::WireGuardGo => link.wireguard_go()?,
            Self::Floor => link.floor()?,
            Self::Memory(adjust) => link.memory_nodes(adjust, "")?,
            Self::MemoryWithTimedCopies(adjust) => link.memory_nodes(adjust, "--time-copies")?,
            Self::Rctun(adjust) => link.daemons(hosts, adjust)?,
        }
        link.await_traffic()?;
        if near.plan().fabric == Fabric::Native {
            // The contender has made new routes.
            choose_congestion()?;
            conditions.congestion.choose(link.far, link.enter_far)?;
        }
        Ok(link)
    }
}

impl<'a> Link<'a> {
    /// Returns within about 10 ms of when a ping can first get its answer.
    pub fn await_traffic(&self) -> Result<()> {
        // With a deadline, ping sends until it has an answer, or gets an error.
        let ping = format!("ping -qn -c 1 -i 0.01 -w 1 {} &>/dev/null", self.address);
        self.near.run(&format!("until {ping}; do sleep 0.01; done")).map(drop)
    }

    /// The contender's processes in user space, by host and id.
    pub fn pids(&self) -> impl Iterator<Item = (&'a Host, i32)> {
        let daemons = self.daemons.iter().map(|daemon| (daemon.host, daemon.pid()));
        daemons.chain(self.processes.iter().map(|(host, process)| (*host, process.pid())))
    }

    /// Returns what its programs have printed. Fails if one has ended by itself.
    pub fn stop(mut self) -> Result<String> {
        in_parallel(&mut self.daemons, Daemon::stop)?;
        let mut printed = String::new();
        for (_, process) in &self.processes {
            let output = process.peek()?;
            ensure!(output.code.is_none(), "the contender ended early: {output}");
            process.signal(Signal::SIGTERM)?;
            printed += &process.wait(PATIENCE)?.stdout;
        }
        if !self.enter_far.is_empty() {
            self.near.run("ip netns delete near; ip netns delete far")?;
        }
        Ok(printed)
    }

    fn spawn(&mut self, host: &'a Host, command: &str) -> Result<()> {
        self.processes.push((host, host.spawn(&format!("exec {command}"))?));
        Ok(())
    }

    fn daemons(&mut self, hosts: &'a [Host], adjust: Adjust) -> Result<()> {
        self.daemons = Daemon::mesh(&hosts.iter().collect::<Vec<_>>(), |_, config| {
            adjust(hosts.iter().fold(config, |config, host| {
                let paths = (0..host.plan().wires).map(|wire| host.address(wire).to_string());
                config.peer(host, "endpoint", paths.collect::<Vec<_>>())
            }))
        })?;
        if self.near.plan().fabric != Fabric::Rxe {
            for (host, peer) in [(self.near, self.far), (self.far, self.near)] {
                let list = format!("ss -Htin state established dst {}", peer.address(0));
                self.conditions.congestion.check(&host.run(&list)?)?;
            }
        }
        Ok(())
    }

    fn wireguard_go(&mut self) -> Result<()> {
        // The keys protect nothing, so each host makes both from the hosts' numbers.
        let key = |host: &Host| format!("printf %016d%016d {} 0 | base64", host.number());
        for (host, peer) in [(self.near, self.far), (self.far, self.near)] {
            self.spawn(
                host,
                &format!("{} --foreground rival", rctun_lab::wireguard_go()?.program),
            )?;
            eventually("wireguard-go", || host.run("test -S /run/wireguard/rival.sock"))?;
            host.run(&format!(
                "{} >wireguard.key
                wg set rival listen-port 51820 private-key wireguard.key peer $({} | wg pubkey) \\
                    endpoint {}:51820 allowed-ips {}
                ip address add {}/24 dev rival
                ip link set rival up mtu {WIREGUARD_MTU}",
                key(host),
                key(peer),
                peer.address(0),
                peer.tunnel(),
                host.tunnel()
            ))?;
        }
        Ok(())
    }

    /// Gives the near host the network namespaces `near`, which is its own, and `far`.
    fn fold(&mut self) -> Result<()> {
        self.near.run("ip netns attach near $$; ip netns add far; ip -n far link set lo up")?;
        (self.far, self.enter_far) = (self.near, "ip netns exec far");
        Ok(())
    }

    fn floor(&mut self) -> Result<()> {
        self.fold()?;
        self.spawn(self.near, "floor near far")?;
        eventually("the floor's devices", || self.near.run("ip -n far link show floor"))?;
        for (namespace, address) in [("near", self.near.tunnel()), ("far", self.address)] {
            let ip = format!("ip -n {namespace}");
            self.near.run(&format!(
                "{ip} link set floor mtu 65520; {ip} address add {address}/24 dev floor"
            ))?;
        }
        Ok(())
    }

    fn memory_nodes(&mut self, adjust: Adjust, options: &str) -> Result<()> {
        let hosts = [self.near, self.far];
        self.fold()?;
        for (name, host) in ["near", "far"].into_iter().zip(hosts) {
            let config = Config::mesh(host, hosts)
                .interface("transport", "rdma")
                .interface("listen", host.address(0).to_string());
            self.near.put(&format!("{name}.toml"), adjust(config).to_string())?;
        }
        self.spawn(self.near, &format!("memory-nodes {options} ./near.toml ./far.toml"))?;
        for name in ["near", "far"] {
            self.near.run(&format!("rctun wait {name} --timeout 20"))?;
        }
        Ok(())
    }
}
