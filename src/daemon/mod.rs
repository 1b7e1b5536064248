//! The control thread: it owns the interface, the fabrics' connection managers, signals and the
//! control socket, and starts the lanes.

mod answer;
mod complete;
mod event_loop;
mod follow;
mod gossip;
pub mod node;
mod reconcile;
pub mod record;
mod reload;
pub mod remembered;
pub mod sizing;
pub mod socket;
pub mod status;
mod takeover;
mod throttle;

use std::io;
use std::os::fd::AsFd;
use std::time::{Instant, SystemTime};

use self::answer::StatusRequests;
pub use self::complete::{Incomplete, complete, take_host_part};
use self::follow::Follower;
use self::gossip::Gossip;
use self::node::{Fabrics, Node, Parts};
use self::reconcile::Reconciler;
use self::record::Record;
use self::socket::Server;
use self::takeover::Takeover;
use crate::buffer::page_size;
use crate::config::{Key, Loaded, Source};
use crate::fabric;
use crate::host::resolver::Answer;
use crate::host::{self, Desired, DeviceSpec, Interface, Signals, limits, stderr, systemd};
use crate::lane::thread::Thread;
use crate::lane::{Lane, Plane};
use crate::mailbox::Mailbox;

/// Why the daemon could not start.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error(transparent)]
    Host(#[from] host::Error),
    #[error(transparent)]
    Fabric(#[from] fabric::Error),
    #[error(transparent)]
    Socket(#[from] socket::Error),
    #[error(transparent)]
    Incomplete(#[from] Incomplete),
    #[error("cannot {0}: {1}")]
    System(&'static str, io::Error),
}

/// Runs an interface in the calling thread's network namespace, until SIGTERM or SIGINT. With
/// `keep`, the interface outlives the process, however that ends.
pub fn run(source: Source, loaded: Loaded, fabrics: Fabrics, keep: bool) -> Result<(), Error> {
    Daemon::start(source, loaded, fabrics, keep)?.serve();
    Ok(())
}

/// A core file would hold the keys. This also keeps other processes of the daemon's user out.
fn forbid_core_files(keys: &[Key]) {
    if !keys.is_empty()
        && let Err(error) = nix::sys::prctl::set_dumpable(false)
    {
        log::warn!("cannot keep the keys out of core files: {error}");
    }
}

struct Daemon {
    // Declared first: the lanes' queue pairs go before the node's connection ids.
    lanes: Vec<Thread>,
    node: Node,
    interface: Interface,
    /// Whether the interface stays after a stop.
    keep: bool,
    source: Source,
    server: Server,
    status_requests: StatusRequests,
    signals: Signals,
    names: Mailbox<Answer>,
    reconciler: Reconciler,
    follower: Follower,
    gossip: Gossip,
    remembered: remembered::Writer,
    /// The settings that the last reload changed in vain.
    needs_restart: Vec<String>,
}

impl Daemon {
    fn start(source: Source, loaded: Loaded, fabrics: Fabrics, keep: bool) -> Result<Self, Error> {
        let Loaded { mut config, keys } = loaded;
        complete::complete_at_start(&mut config)?;
        let system = |action| move |error| Error::System(action, error);
        forbid_core_files(&keys);
        let signals = Signals::new().map_err(system("catch signals"))?;
        limits::raise();
        limits::reserve_descriptors(signals.as_fd());
        stderr::start_writer().map_err(system("start the log's thread"))?;
        if keys.is_empty() {
            log::warn!(
                "key-file is false, so peers are unauthenticated and traffic is not encrypted"
            );
        }
        let device = DeviceSpec::of(&config.interface);
        let _lock = host::lock_device(&device.name);
        let (takeover, routes) = Takeover::begin(&source.path(), &device);
        let mut interface = Interface::open(&device, config.tuning.offload)?;
        let server = Server::bind(&device.name)?;
        interface.record_addresses_in(record::addresses_path(&device.name));
        // Even a start that fails may leave guards, which `down` has to find.
        let record = Record { config: source.path(), device, routes };
        record.write_or_warn();
        config.interface.mtu = reconcile::mtu(&interface, &config);

        let now = Instant::now();
        let events = Mailbox::new().map_err(system("create a mailbox"))?;
        let mut follower = Follower::new(now).map_err(system("create a mailbox"))?;
        let (mut lanes, mut handles) = (Vec::new(), Vec::new());
        let plane = Plane::of(&config.interface);
        for index in 0..sizing::lane_count_here(&config) {
            let (mut lane, handle) =
                Lane::new(index, &config.tuning, plane, interface.queue()?, events.sender(), now)
                    .map_err(system("map the send buffers"))?;
            lane.ring_when_groups_change(follower.groups_changed.clone());
            lanes.push(lane);
            handles.push(handle);
        }
        interface.apply_keeping_routes(&Desired::new(&config))?;

        let mut seed = [0; 32];
        getrandom::fill(&mut seed)
            .map_err(|error| Error::System("get random bytes", error.into()))?;
        let (offloads, needed) =
            (interface.offloads(), lanes.len() * sizing::working_set(&config.tuning));
        let parts = Parts {
            config,
            keys,
            fabrics,
            lanes: handles,
            events,
            offloads,
            has_aes: host::cpu::has_aes(),
            page_size: page_size(),
            seed,
            wall_clock: SystemTime::now(),
        };
        let mut node = Node::new(parts, now);
        node.inherit_routes(record.routes.clone(), now);
        let contacts = remembered::read(&record.device.name, node.join_digest());
        let remembered = remembered::Writer::new(node.join_digest(), contacts.clone());
        node.set_contacts(contacts);
        follower.start(&mut interface, &mut node);
        // Only now, with the routes in their mailboxes, may the lanes read their first packets.
        let lanes = lanes.into_iter().map(Thread::spawn).collect::<Result<_, _>>();
        let mut daemon = Self {
            lanes: lanes.map_err(system("start a lane"))?,
            node,
            interface,
            keep,
            source,
            server,
            status_requests: StatusRequests::default(),
            signals,
            names: Mailbox::new().map_err(system("create a mailbox"))?,
            reconciler: Reconciler::new(record, now),
            follower,
            gossip: Gossip::new().map_err(system("create an epoll instance"))?,
            remembered,
            needs_restart: Vec::new(),
        };
        daemon.follow_underlay(now);
        // CAP_IPC_LOCK lifts the limit, so only a try can tell.
        if limits::locked_memory().is_some_and(|limit| limit < needed as u64) {
            daemon.node.try_registering(needed)?;
        }

        daemon.repair();
        takeover.finish();
        if keep {
            daemon.interface.set_persistent(true)?;
        }
        systemd::ready();
        let interface = &daemon.node.config().interface;
        let (name, identity, lanes) = (&interface.name, interface.identity(), daemon.lanes.len());
        log::info!(
            "{name} is up as {identity}, with {lanes} lane{}",
            if lanes == 1 { "" } else { "s" }
        );
        Ok(daemon)
    }
}
