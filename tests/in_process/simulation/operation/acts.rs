//! What an operator does on purpose. A change to all hosts goes to one at a time, amid traffic.

use std::time::Duration;

use rctun::config::{self, Encrypt, Key};
use rctun::link::timers::PARTING;

use super::{FLOATING, GATEWAY, Operation, PREFIXES, pick};
use crate::support::cluster::SECOND;
use crate::support::host;

pub const IDLE_TIMEOUTS: [Option<Duration>; 4] =
    [None, Some(SECOND), Some(SECOND), Some(Duration::from_secs(300))];

impl Operation {
    pub(super) fn act(&mut self) {
        let [index, other] = self.two_hosts();
        self.mix();
        match self.rng.usize(..14) {
            0 => self.reload(index, "nothing"),
            1 => self.change_key(),
            2 => self.change_encrypt(),
            3 => {
                let mtu = pick(&mut self.rng, &[1280, 9000, 65_000]);
                self.cluster.hosts[index].config.interface.mtu = mtu;
                self.reload(index, &format!("an MTU of {mtu}"));
            }
            4 => {
                let timeout = pick(&mut self.rng, &IDLE_TIMEOUTS);
                self.machines[index].settings.idle_timeout = timeout;
                self.reload(index, &format!("an idle-timeout of {timeout:?}"));
            }
            5 if self.faults.is_empty() => self.move_between_list_and_cluster(),
            6 if self.faults.is_empty() => self.toggle_entry(index, other),
            7 | 8 if self.is_awake(index) => self.restart(index),
            9 | 10 if !self.is_ethernet => self.move_floating_address(index),
            11 if !self.is_ethernet => self.change_prefixes(index),
            _ => self.idle(),
        }
    }

    /// Lets time pass, and leaves the work that is then due undone, so that packets meet it.
    fn idle(&mut self) {
        self.note("idle".into());
        let pause = pick(&mut self.rng, &[750, 999, 1249, 1500]);
        self.wait(Duration::from_millis(pause));
        self.cluster.tick(self.cluster.now + SECOND);
    }

    /// Gives a host's daemon its config, as soon as it runs.
    pub(super) fn reload(&mut self, index: usize, change: &str) {
        self.note(format!("host {index} reloads with {change}"));
        if let Some(settings) = &mut self.cluster.hosts[index].config.cluster {
            settings.clone_from(&self.machines[index].settings);
        }
        self.machines[index].needs_reload = !self.is_awake(index);
        if self.is_awake(index) {
            self.cluster.reload(index);
            self.show_addresses(index);
        }
    }

    fn reload_each(&mut self, what: &str, change: impl Fn(&mut Self, usize)) {
        let mut order = Vec::from_iter(self.hosts());
        self.rng.shuffle(&mut order);
        for index in order {
            change(self, index);
            self.reload(index, what);
            self.mix();
            if self.rng.usize(..4) == 0 {
                self.wait(SECOND / 8);
            }
        }
    }

    fn change_key(&mut self) {
        let old = self.cluster.hosts[0].keys[0].clone();
        let new = Key([old.0[0] + 1; 32]);
        for (what, keys) in [("both keys", vec![old, new.clone()]), ("the new key", vec![new])] {
            self.reload_each(what, |this, index| this.cluster.hosts[index].keys.clone_from(&keys));
        }
    }

    /// "off" and "require" do not connect, so the way between them is through "prefer".
    fn change_encrypt(&mut self) {
        let encrypt = match self.cluster.hosts[0].config.interface.encrypt {
            Encrypt::Prefer => pick(&mut self.rng, &[Encrypt::Off, Encrypt::Require]),
            Encrypt::Off | Encrypt::Require => Encrypt::Prefer,
        };
        self.reload_each(&format!("{encrypt:?}"), |this, index| {
            let config = &mut this.cluster.hosts[index].config;
            config.interface.encrypt = encrypt;
            for peer in &mut config.peers {
                peer.encrypt = encrypt;
            }
        });
    }

    /// Gives a host's config an entry for `other`, unless it has one.
    pub(super) fn list(&mut self, index: usize, other: usize) {
        let config = &mut self.cluster.hosts[index].config;
        let mut entry = config::Peer {
            endpoints: self.machines[index].endpoints(other),
            encrypt: config.interface.encrypt,
            ..host::entry(other, 1)
        };
        if other == GATEWAY && !self.is_ethernet {
            entry.allowed_ips.push(PREFIXES[0]);
        }
        if !config.peers.contains(&entry) {
            config.peers.push(entry);
        }
    }

    /// Lists one member, or drops its entry again.
    fn toggle_entry(&mut self, index: usize, other: usize) {
        let config = &mut self.cluster.hosts[index].config;
        if config.cluster.is_none() {
            return self.move_between_list_and_cluster();
        }
        if let Some(at) = config.peers.iter().position(|it| it.name == host::name(other)) {
            config.peers.remove(at);
            self.reload(index, &format!("no entry for {other}"));
        } else {
            self.list(index, other);
            self.reload(index, &format!("an entry for {other}"));
        }
    }

    /// Every host gets the new way of knowing its peers before any loses the old.
    fn move_between_list_and_cluster(&mut self) {
        if self.cluster.hosts[0].config.cluster.is_some() {
            self.reload_each("a list", |this, index| {
                for other in this.others(index) {
                    this.list(index, other);
                }
            });
            self.reload_each("no cluster", |this, it| this.cluster.hosts[it].config.cluster = None);
        } else {
            self.reload_each("a cluster", |this, index| {
                this.cluster.hosts[index].config.cluster = Some(config::Cluster::default());
            });
            self.come_to_rest();
            self.reload_each("no list", |this, it| this.cluster.hosts[it].config.peers.clear());
        }
    }

    fn change_prefixes(&mut self, index: usize) {
        // A host that becomes a gateway has no route for the packets that its TUN still holds.
        self.settle();
        let settings = &mut self.machines[index].settings;
        let (list, prefix) = match self.rng.usize(..3) {
            0 if index != GATEWAY => (&mut settings.advertise, PREFIXES[0]),
            1 => (&mut settings.accept, PREFIXES[1]),
            _ => (&mut settings.advertise, PREFIXES[1]),
        };
        match list.iter().position(|&it| it == prefix) {
            Some(at) => _ = list.remove(at),
            None => list.push(prefix),
        }
        let change = format!("advertise {:?} and accept {:?}", settings.advertise, settings.accept);
        self.note_news();
        self.reload(index, &change);
    }

    /// The new holder gets the address before the old one loses it, so that it always has one.
    fn move_floating_address(&mut self, to: usize) {
        let from = self.holders[0];
        if from == to {
            return;
        }
        self.note_news();
        self.note(format!("host {to} takes the floating address"));
        self.holders.push(to);
        self.show_addresses(to);
        self.mix();
        self.expect_routes();
        self.note(format!("host {from} drops the floating address"));
        self.holders.remove(0);
        self.note_news();
        self.show_addresses(from);
    }

    /// Tells a daemon which floating address its interface has, as soon as it runs.
    fn show_addresses(&mut self, index: usize) {
        let host = &mut self.cluster.hosts[index];
        let clock = host.wall_clock(self.cluster.now);
        match host.awake() {
            Some(daemon) => {
                let held = self.holders.contains(&index).then_some(FLOATING);
                daemon.node.set_own_addresses(held, clock);
            }
            None => self.machines[index].needs_reload = true,
        }
    }

    fn restart(&mut self, index: usize) {
        self.note(format!("host {index} stops"));
        self.traffic.excuse(index);
        self.machines[index].is_stopping = true;
        self.unreached.retain(|it| it.from != index);
        let now = self.cluster.now;
        self.cluster.daemon(index).node.stop(now);
        self.mix();
        let is_stopped =
            |this: &Self| this.cluster.hosts[index].daemon.as_ref().unwrap().node.is_stopped();
        assert!(self.run_until(PARTING + SECOND, is_stopped), "host {index} does not stop");
        self.end_daemon(index);
        for _ in 0..2 {
            self.mix();
            let pause = pick(&mut self.rng, &[0, 0, 0, 50, 50, 300, 1000, 4900]);
            self.wait(Duration::from_millis(pause));
        }
        self.mix();
        self.start(index);
        self.mix();
        if self.faults.is_empty() {
            self.come_to_rest();
        }
    }

    /// Ends a daemon's process, and keeps what it leaves in files for the next.
    pub(super) fn end_daemon(&mut self, index: usize) {
        let (node, machine) = (&self.cluster.daemon(index).node, &mut self.machines[index]);
        machine.contacts = node.contacts();
        machine.routes = node.cluster_routes();
        machine.is_stopping = false;
        self.names.lookups.retain(|it| it.0 != index);
        self.unreached.retain(|it| it.from != index);
        self.cluster.kill(index);
    }

    pub(super) fn start(&mut self, index: usize) {
        self.note(format!("host {index} starts"));
        self.may_lack_news |= !self.faults.is_empty();
        let (machine, now) = (&mut self.machines[index], self.cluster.now);
        let clock = self.cluster.hosts[index].wall_clock(now);
        machine.needs_reload = false;
        self.cluster.start_with(index, |node| {
            node.inherit_routes(std::mem::take(&mut machine.routes), now);
            node.set_contacts(std::mem::take(&mut machine.contacts));
            node.set_own_addresses(self.holders.contains(&index).then_some(FLOATING), clock);
            node.set_own_groups(machine.groups.clone());
        });
    }
}
