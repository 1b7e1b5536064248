//! What goes wrong, and how all of it is put right again.

use rctun::config::Key;
use rctun_testkit::Fault;

use super::{Simulation, pick};
use crate::support::cluster::SECOND;
use crate::support::host::{self, underlay};

impl Simulation {
    /// Lets one fault strike, or one kind of fault end.
    pub(super) fn strike(&mut self) {
        let cluster = &mut self.cluster;
        let rng = &mut cluster.rng.fork();
        let index = rng.usize(..self.plan.hosts);
        let other = (index + rng.usize(1..self.plan.hosts)) % self.plan.hosts;
        let (path, lane) =
            (rng.usize(..self.plan.paths), rng.usize(..cluster.hosts[index].lanes()));
        let (here, there) = (underlay(index, path), underlay(other, path));
        let network = if rng.usize(..6) == 0 { &cluster.tcp } else { &cluster.rdma };
        let running = cluster.hosts[index].daemon.is_some();
        match rng.usize(..22) {
            0..3 => network.disconnect(here, there),
            3..8 => network.inject(here, pick(rng, &Fault::ALL)),
            8 => network.cut(here, there),
            9 => network.heal(here, there),
            10 => cluster.rdma.remove_device(here),
            11 => cluster.rdma.restore_device(here),
            12 => cluster.run(rng.u32(1..6) * SECOND),
            _ if !running => cluster.start(index),
            13 => cluster.hosts[index].frozen ^= true,
            14 | 15 => {
                self.ledger.collect(cluster);
                self.ledger.forget(index);
                cluster.kill(index);
                if rng.usize(..4) > 0 {
                    cluster.start(index);
                }
            }
            16 => {
                for pool in cluster.daemon(index).lanes[lane].receive_pools() {
                    self.hoard.extend(std::iter::from_fn(|| pool.take_head()));
                }
            }
            17 => self.return_hoard(),
            18 => {
                let tun = cluster.tun(index, lane);
                *(if rng.bool() { &mut tun.down } else { &mut tun.deleted }) ^= true;
            }
            _ => self.reload(index, other, rng),
        }
    }

    fn reload(&mut self, index: usize, other: usize, rng: &mut fastrand::Rng) {
        let host = &mut self.cluster.hosts[index];
        let peers = &mut host.config.peers;
        let (known, transport) =
            (peers.iter().position(|peer| peer.name == host::name(other)), self.transport);
        match (rng.usize(..4), known) {
            (_, None) => {
                peers
                    .push(rctun::config::Peer { transport, ..host::entry(other, self.plan.paths) });
                peers.sort_by(|a, b| a.name.cmp(&b.name));
            }
            (0, Some(at)) => drop(peers.remove(at)),
            (1, Some(at)) => peers[at].endpoints.reverse(),
            (2, _) if !host.keys.is_empty() => {
                host.keys = pick(rng, &[&[1][..], &[2], &[1, 2], &[2, 1]])
                    .iter()
                    .map(|&n| Key([n; 32]))
                    .collect();
            }
            _ => {}
        }
        self.cluster.reload(index);
    }

    /// Gives the hoarded buffers back, where their pool still exists.
    fn return_hoard(&mut self) {
        let daemons = self.cluster.hosts.iter_mut().flat_map(|host| &mut host.daemon);
        for pool in
            daemons.flat_map(|daemon| &mut daemon.lanes).flat_map(|lane| lane.receive_pools())
        {
            let own: Vec<_> = self.hoard.extract_if(.., |chain| pool.issued(chain)).collect();
            own.into_iter().for_each(|chain| pool.release(chain));
        }
        self.hoard.clear();
    }

    /// Ends every fault, and reloads only the daemons whose config is wrong.
    pub(super) fn mend(&mut self) {
        self.return_hoard();
        let (hosts, paths) = (self.plan.hosts, self.plan.paths);
        for index in 0..hosts {
            self.cluster.hosts[index].frozen = false;
            if self.cluster.hosts[index].daemon.is_none() {
                self.cluster.start(index);
            }
            for lane in &mut self.cluster.daemon(index).lanes {
                let mut tun = std::mem::take(lane.tun_mut());
                (tun.down, tun.deleted) = (false, false);
                lane.replace_tun(tun);
            }
            let keys = &mut self.cluster.hosts[index].keys;
            if *keys == [Key([2; 32])] {
                keys.push(Key([1; 32]));
                self.cluster.reload(index);
            }
            for other in (0..hosts).filter(|&other| other != index) {
                let peers = &self.cluster.hosts[index].config.peers;
                if peers.iter().all(|peer| peer.name != host::name(other)) {
                    self.reload(index, other, &mut fastrand::Rng::with_seed(0));
                }
                for network in [&self.cluster.rdma, &self.cluster.tcp] {
                    network.clear_faults();
                    (0..paths).for_each(|path| {
                        network.heal(underlay(index, path), underlay(other, path))
                    });
                }
            }
            (0..paths).for_each(|path| self.cluster.rdma.restore_device(underlay(index, path)));
        }
    }
}
