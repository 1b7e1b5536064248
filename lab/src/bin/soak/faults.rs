//! What the soak does to a host, and undoes again.

use std::thread::sleep;
use std::time::Duration;

use anyhow::Result;
use rctun_lab::{Daemon, Signal};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Fault {
    BadWire,
    CutLink,
    HostPaused,
    DeviceRemoved,
    InterfaceDown,
    Frozen,
    Killed,
    Restarted,
    PeerRemoved,
}

impl Fault {
    pub const ALL: [Self; 9] = [
        Self::BadWire,
        Self::CutLink,
        Self::HostPaused,
        Self::DeviceRemoved,
        Self::InterfaceDown,
        Self::Frozen,
        Self::Killed,
        Self::Restarted,
        Self::PeerRemoved,
    ];

    pub fn ends_the_daemon(self) -> bool {
        matches!(self, Self::Killed | Self::Restarted)
    }

    /// Returns once the fault has lasted for `hold` and is gone.
    pub fn inflict(self, daemon: &mut Daemon, hold: Duration) -> Result<()> {
        let (host, config) = (daemon.host, daemon.config());
        let fabric = host.plan().fabric;
        let run = |script: &str| host.run(script).map(drop);
        match self {
            Self::BadWire => host.impair("loss 1% delay 2ms 1ms reorder 1%"),
            Self::CutLink => host.set_link(0, false),
            Self::HostPaused => host.set_paused(true),
            Self::DeviceRemoved => run(&fabric.remove_device(0)),
            Self::InterfaceDown => run("ip link set rct0 down"),
            Self::Frozen => daemon.signal(Signal::SIGSTOP),
            Self::Killed => daemon.signal(Signal::SIGKILL),
            Self::Restarted => daemon.stop(),
            Self::PeerRemoved => daemon.reload(super::without_peers(host)),
        }?;
        sleep(hold);
        match self {
            Self::BadWire => host.impair(""),
            Self::CutLink => host.set_link(0, true),
            Self::HostPaused => host.set_paused(false),
            Self::DeviceRemoved => run(&fabric.add_device(0)),
            // The daemon mends that itself.
            Self::InterfaceDown => Ok(()),
            Self::Frozen => daemon.signal(Signal::SIGCONT),
            Self::Killed | Self::Restarted => daemon.start_again(),
            Self::PeerRemoved => daemon.reload(config),
        }
    }
}
