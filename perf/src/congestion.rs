//! Which congestion control a lab's TCP connections use.

use std::fmt;

use anyhow::{Result, ensure};
use clap::ValueEnum;
use rctun_lab::{Fabric, Host};

/// The routing table for the copies of a namespace's routes, and the priority of its rule.
const TABLE: u8 = 100;

#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum)]
pub enum Congestion {
    Cubic,
    Bbr,
}

impl Congestion {
    pub(crate) fn kernel_name(self) -> &'static str {
        match self {
            Self::Cubic => "cubic",
            Self::Bbr => "bbr",
        }
    }

    /// Chooses it for a host's new connections. `enter` is what runs a command in their namespace.
    ///
    /// A namespace's default must be one that the machine allows, but a route may name any. So
    /// there it holds for the routes that exist now. They are copied to a table that is looked up
    /// first, because rctun repairs its own.
    pub(crate) fn choose(self, host: &Host, enter: &str) -> Result<()> {
        let name = self.kernel_name();
        let script = match host.plan().fabric {
            Fabric::Native => format!(
                "[[ $({enter} ip rule list priority {TABLE}) ]] ||
                    {enter} ip rule add priority {TABLE} lookup {TABLE}
                {enter} ip route list type unicast |
                    sed 's/linkdown//; s/.*/route replace & table {TABLE} proto static congctl {name}/' |
                    {enter} ip -batch -"
            ),
            // The kernel loads the module.
            _ => format!("echo {name} >/proc/sys/net/ipv4/tcp_congestion_control"),
        };
        host.run(&script).map(drop)
    }

    /// Fails unless `sockets`, from `ss -Hti`, lists some connections and each of them uses it.
    pub(crate) fn check(self, sockets: &str) -> Result<()> {
        let mut details = sockets.lines().filter(|line| line.contains("cwnd:")).peekable();
        let uses_it = |line: &str| line.split_whitespace().any(|word| word == self.kernel_name());
        ensure!(details.peek().is_some() && details.all(uses_it), "not all on {self}: {sockets}");
        Ok(())
    }
}

impl fmt::Display for Congestion {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.kernel_name().to_uppercase())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_connection_has_to_use_it() {
        let socket = |name| format!("0 0 192.0.2.1:1 192.0.2.2:2\n\t {name} rto:201 cwnd:10\n");
        assert!(Congestion::Cubic.check(&socket("cubic").repeat(2)).is_ok());
        assert!(Congestion::Cubic.check(&(socket("cubic") + &socket("bbr"))).is_err());
        assert!(Congestion::Cubic.check("").is_err());
    }
}
