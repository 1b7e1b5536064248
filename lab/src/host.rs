//! One node of a lab, and the processes in it.

use std::fmt;
use std::net::{Ipv4Addr, Ipv6Addr};
use std::str::FromStr;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail, ensure};
use nix::sys::signal::Signal;
use serde::{Deserialize, Serialize};
use serde_json::json;

use crate::agent::client::Client;
use crate::agent::{Reply, Request};
use crate::guest::Guest;
use crate::namespace::Namespace;
use crate::plan::{Fabric, Plan, host_name, wire_address, wire_address6};
use crate::{PATIENCE, console, programs};

pub(crate) enum Machine {
    Guest(Guest),
    Namespace(Namespace),
}

/// A guest or a namespace. Commands are bash scripts, run as root with `-e -o pipefail`.
pub struct Host {
    number: u8,
    name: String,
    plan: Plan,
    has_lost_a_link: AtomicBool,
    // Dropped before the machine, because hanging up is what ends a namespace.
    agent: Mutex<Arc<Client>>,
    pub(crate) machine: Machine,
}

impl Host {
    pub(crate) fn new(plan: &Plan, number: u8, machine: Machine, agent: Client) -> Self {
        Self {
            number,
            name: host_name(number),
            plan: plan.clone(),
            has_lost_a_link: AtomicBool::new(false),
            agent: Mutex::new(Arc::new(agent)),
            machine,
        }
    }

    /// Counts from 1, and is the last part of each of the host's addresses.
    pub fn number(&self) -> u8 {
        self.number
    }

    /// "a", "b" and so on.
    pub fn name(&self) -> &str {
        &self.name
    }

    pub fn plan(&self) -> &Plan {
        &self.plan
    }

    /// The address of interface `eth{wire}`.
    pub fn address(&self, wire: u8) -> Ipv4Addr {
        wire_address(self.number, wire)
    }

    pub fn address6(&self, wire: u8) -> Ipv6Addr {
        wire_address6(self.number, wire)
    }

    /// The address that [`Config::mesh`](crate::Config::mesh) gives it inside the tunnel.
    pub fn tunnel(&self) -> Ipv4Addr {
        Ipv4Addr::new(198, 51, 100, self.number)
    }

    pub fn tunnel6(&self) -> Ipv6Addr {
        Ipv6Addr::new(0x2001, 0xdb8, 0, 0, 0, 0, 0, self.number.into())
    }

    /// Runs a script that must succeed within [`PATIENCE`], and gives its standard output.
    pub fn run(&self, script: &str) -> Result<String> {
        self.spawn(script)?.finish()
    }

    /// Like [`Host::run`], for a script that prints one value.
    pub fn read<T: FromStr<Err: fmt::Display>>(&self, script: &str) -> Result<T> {
        let output = self.run(script)?;
        output.trim().parse().map_err(|error| anyhow!("`{script}` printed {output:?}: {error}"))
    }

    /// Runs a script that may fail, but must end within `limit`.
    pub fn try_run(&self, script: &str, limit: Duration) -> Result<Output> {
        self.spawn(script)?.wait(limit)
    }

    /// Starts a script in a process group of its own.
    pub fn spawn(&self, script: &str) -> Result<Process<'_>> {
        let agent = self.agent();
        let request = Request::Spawn { script: script.into() };
        let label = format!("`{script}` on {}", self.name);
        match agent.call(&request).with_context(|| label.clone())? {
            Reply::Spawned { pid } => Ok(Process { _host: self, agent, pid, label }),
            _ => bail!("{label}: the agent gave the wrong reply"),
        }
    }

    /// Writes a file, and makes its directories. A namespace shares all but /run with the machine.
    pub fn put(&self, path: &str, contents: impl Into<Vec<u8>>) -> Result<()> {
        let request = Request::Put { path: path.into(), contents: contents.into() };
        self.agent()
            .call(&request)
            .with_context(|| format!("cannot write {path} on {}", self.name))?;
        Ok(())
    }

    /// The command for a program of `scripts/lib/servers`, which only guests have installed.
    pub fn server(&self, name: &str) -> Result<String> {
        match &self.machine {
            Machine::Guest(_) => Ok(name.into()),
            Machine::Namespace(_) => Ok(format!("'{}/{name}'", programs::servers()?)),
        }
    }

    /// Pulls out, or plugs in, this host's end of a wire.
    pub fn set_link(&self, wire: u8, up: bool) -> Result<()> {
        self.has_lost_a_link.store(true, Ordering::Relaxed);
        match &self.machine {
            Machine::Guest(guest) => guest.set_link(wire, up),
            Machine::Namespace(_) => self.set_interface(wire, up),
        }
    }

    /// Sets the interface of a wire down or up, as an administrator would.
    pub fn set_interface(&self, wire: u8, up: bool) -> Result<()> {
        self.has_lost_a_link.store(true, Ordering::Relaxed);
        let state = if up { "up" } else { "down" };
        self.run(&format!("ip link set eth{wire} {state}")).map(drop)
    }

    /// Says that a connection message may find no way out, as it does while a link is down.
    pub fn may_lose_a_route(&self) {
        self.has_lost_a_link.store(true, Ordering::Relaxed);
    }

    /// Makes the Soft-RoCE devices anew if a link was down. One that had to send a connection
    /// message meanwhile may never connect again: see docs/networks.md.
    pub fn renew_devices(&self) -> Result<()> {
        if self.has_lost_a_link.swap(false, Ordering::Relaxed) && self.plan.fabric == Fabric::Rxe {
            let removals = (0..self.plan.wires).map(|wire| Fabric::Rxe.remove_device(wire) + "\n");
            self.run(&(String::from_iter(removals) + &self.plan.devices_script()))?;
        }
        Ok(())
    }

    /// Has netem treat what a guest sends on `eth0` as `options` say, which may be nothing.
    ///
    /// The first call must come before any RDMA traffic. The kernel refuses frames while it puts a
    /// queue discipline in place, which Soft-RoCE does not survive: see docs/networks.md.
    pub fn impair(&self, options: &str) -> Result<()> {
        self.run(&format!("tc qdisc replace dev eth0 root handle 1: netem {options}")).map(drop)
    }

    /// Gives a guest the devices of `fabric` in place of those that it has.
    pub fn change_devices(&mut self, fabric: Fabric) -> Result<()> {
        let old = std::mem::replace(&mut self.plan.fabric, fabric);
        if old != fabric {
            for wire in 0..self.plan.wires {
                self.run(&old.remove_device(wire))?;
            }
            self.run(&self.plan.devices_script())?;
        }
        Ok(())
    }

    /// Halts a whole guest, or lets it go on. Meanwhile frames for it back up into their senders.
    pub fn set_paused(&self, paused: bool) -> Result<()> {
        self.guest()?.qmp()?.execute(if paused { "stop" } else { "cont" }, &json!({}))
    }

    /// Presses a guest's reset button, and returns when it is back with its addresses and devices.
    pub fn reset(&self) -> Result<()> {
        let mut qmp = self.guest()?.qmp()?;
        qmp.execute("system_reset", &json!({}))?;
        qmp.await_reset()?;
        self.rejoin()
    }

    /// Like [`Host::reset`], after an orderly shutdown by systemd.
    pub fn reboot(&self) -> Result<()> {
        let mut qmp = self.guest()?.qmp()?;
        self.run("systemd-run --on-active=1 --timer-property=AccuracySec=1ms systemctl reboot")?;
        qmp.await_reset()?;
        self.rejoin()
    }

    /// A guest kernel's first crash, or else its latest warnings. Empty for a namespace.
    pub fn console(&self) -> String {
        self.guest().map(|guest| console::excerpt(&guest.console())).unwrap_or_default()
    }

    /// Fails if a guest's kernel has reported a crash or a lockup, or if its clock runs fast.
    pub fn check_kernel(&self) -> Result<()> {
        let Machine::Guest(guest) = &self.machine else { return Ok(()) };
        if let Some((_, line)) = console::first_crash(&guest.console()) {
            bail!("the kernel of {} crashed: {line}", self.name);
        }
        let uptime: f64 = self.read("read -r up _ </proc/uptime; echo $up")?;
        let age = guest.started.elapsed().as_secs_f64();
        ensure!(uptime < 1.05 * age, "{} has counted {uptime} s in {age:.0} s", self.name);
        Ok(())
    }

    /// Gives the terminal to a shell on this host until the user leaves it.
    pub fn shell(&self) -> Result<()> {
        const SHELL: &str = "TERM=xterm setsid --wait --ctty bash <>/dev/hvc0 >&0 2>&0";
        const A_WEEK: Duration = Duration::from_secs(7 * 24 * 3600);
        match &self.machine {
            Machine::Guest(guest) => guest.with_terminal(|| self.try_run(SHELL, A_WEEK).map(drop)),
            Machine::Namespace(namespace) => namespace.shell(),
        }
    }

    fn rejoin(&self) -> Result<()> {
        let agent = self.guest()?.connect()?;
        *self.agent.lock().unwrap() = Arc::new(agent);
        self.run(&self.plan.setup_script(self.number)).map(drop)
    }

    fn guest(&self) -> Result<&Guest> {
        match &self.machine {
            Machine::Guest(guest) => Ok(guest),
            Machine::Namespace(_) => bail!("{} is not a guest", self.name),
        }
    }

    fn agent(&self) -> Arc<Client> {
        Arc::clone(&self.agent.lock().unwrap())
    }
}

/// A running or finished script. Dropping it kills its whole process group.
pub struct Process<'a> {
    // The host waits for every user of its agent when it is dropped, so it must outlive them.
    _host: &'a Host,
    agent: Arc<Client>,
    pid: i32,
    label: String,
}

impl Process<'_> {
    /// The number inside the host. It is the program's own if the script is one command, or execs.
    pub fn pid(&self) -> i32 {
        self.pid
    }

    pub fn signal(&self, signal: Signal) -> Result<()> {
        let request = Request::Signal { pid: self.pid, signal: signal as i32 };
        self.agent
            .call(&request)
            .with_context(|| format!("cannot send {signal} to {}", self.label))?;
        Ok(())
    }

    /// What it has printed so far, and its exit code if it has one yet.
    pub fn peek(&self) -> Result<Output> {
        self.output_after(Duration::ZERO)
    }

    /// Waits for it to end in any way.
    pub fn wait(&self, limit: Duration) -> Result<Output> {
        let output = self.output_after(limit)?;
        ensure!(output.code.is_some(), "{} after {limit:?}: {output}", self.label);
        Ok(output)
    }

    /// Waits at most [`PATIENCE`] for it to succeed, and gives its standard output.
    pub fn finish(&self) -> Result<String> {
        let output = self.wait(PATIENCE)?;
        ensure!(output.success(), "{}: {output}", self.label);
        Ok(output.stdout)
    }

    fn output_after(&self, limit: Duration) -> Result<Output> {
        let request = Request::Wait { pid: self.pid, limit };
        match self.agent.call(&request).with_context(|| self.label.clone())? {
            Reply::Output(output) => Ok(output),
            _ => bail!("{}: the agent gave the wrong reply", self.label),
        }
    }
}

impl Drop for Process<'_> {
    fn drop(&mut self) {
        // This fails only if the host is gone, and the process with it.
        let _ = self.agent.call(&Request::Release { pid: self.pid });
    }
}

#[derive(Debug, Serialize, Deserialize)]
pub struct Output {
    /// As a shell would give it: 128 plus the number of a fatal signal. `None` while it runs.
    pub code: Option<i32>,
    pub stdout: String,
    pub stderr: String,
}

impl Output {
    pub fn success(&self) -> bool {
        self.code == Some(0)
    }
}

impl fmt::Display for Output {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.code {
            Some(code) => writeln!(f, "exit code {code}")?,
            None => writeln!(f, "still running")?,
        }
        write!(f, "{}{}", self.stdout, self.stderr)
    }
}
