//! The fabrics by themselves, with no lane above them.

mod conformance;
mod memory;
mod tcp;

use std::net::{IpAddr, SocketAddr, TcpListener};

use rctun::fabric::tcp::Tcp;
use rctun::fabric::{Completion, ConnId, Event, Fabric, Path};
use rctun_testkit::{Network, Options, Profile};

use crate::support::endpoint::{DEPTH, Endpoint};
use crate::support::eventually;

const CALLER: IpAddr = IpAddr::V4(std::net::Ipv4Addr::new(192, 0, 2, 1));
const LISTENER: IpAddr = IpAddr::V4(std::net::Ipv4Addr::new(192, 0, 2, 2));

/// Two fabrics of one kind, of which the second listens.
struct Bench {
    caller: Box<dyn Fabric>,
    listener: Box<dyn Fabric>,
    address: SocketAddr,
    /// The size of the completion queues that it creates.
    completions: usize,
    network: Option<Network>,
}

impl Bench {
    fn memory(options: Options, profile: Profile) -> Self {
        let network = Network::new(options);
        let [caller, mut listener] = [CALLER, LISTENER].map(|ip| network.node(&[(ip, profile)]));
        let address = (LISTENER, 4755).into();
        listener.listen(address).unwrap();
        let (caller, listener) = (Box::new(caller), Box::new(listener));
        Self { caller, listener, address, completions: 2 * DEPTH, network: Some(network) }
    }

    fn tcp() -> Self {
        let [caller, mut listener] = [(); 2].map(|()| Box::new(Tcp::new().unwrap()));
        let address = eventually("a free port", || {
            let address = TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap();
            listener.listen(address).ok().map(|_| address)
        });
        Self { caller, listener, address, completions: 2 * DEPTH, network: None }
    }

    fn network(&self) -> &Network {
        self.network.as_ref().unwrap()
    }

    fn settle(&self) {
        self.network.as_ref().map(Network::settle);
    }

    fn caller_event(&mut self) -> Event {
        self.settle();
        eventually("an event at the caller", || self.caller.next_event())
    }

    fn listener_event(&mut self) -> Event {
        self.settle();
        eventually("an event at the listener", || self.listener.next_event())
    }

    /// Resolves the listener's address, and returns the caller's end, yet to connect.
    fn resolve(&mut self) -> Endpoint {
        let resolving = self.caller.resolve(rctun::fabric::Call::to(self.address)).unwrap();
        let Event::Resolved { id, path } = self.caller_event() else { panic!("not resolved") };
        assert_eq!((id, path.remote), (resolving, self.address));
        Endpoint::new(&mut *self.caller, id, &path.device, self.completions)
    }

    fn request(&mut self) -> (ConnId, Path, Vec<u8>) {
        let Event::Request { id, path, data } = self.listener_event() else { panic!("no request") };
        assert_eq!(path.local, self.address);
        (id, path, data)
    }

    /// Accepts the next request, with no receive posted.
    fn accept(&mut self) -> Endpoint {
        let (id, path, _) = self.request();
        let end = Endpoint::new(&mut *self.listener, id, &path.device, self.completions);
        self.listener.accept(id, b"yes").unwrap();
        end
    }

    /// The caller's and the listener's end of a new connection, with no receive posted.
    fn connect(&mut self) -> (Endpoint, Endpoint) {
        let caller = self.resolve();
        self.caller.connect(caller.id, b"hello").unwrap();
        let listener = self.accept();
        assert!(matches!(self.caller_event(), Event::Accepted { id, .. } if id == caller.id));
        (caller, listener)
    }

    /// Polls both ends until they have had exactly so many completions.
    fn complete(&self, mut ends: [(&mut Endpoint, usize); 2]) -> [Vec<Completion>; 2] {
        let mut all = [Vec::new(), Vec::new()];
        self.settle();
        eventually("completions", || {
            ends.iter_mut().zip(&mut all).for_each(|((end, _), all)| all.extend(end.poll()));
            ends.iter().zip(&all).all(|((_, count), all)| all.len() >= *count).then_some(())
        });
        assert_eq!(all.each_ref().map(Vec::len), ends.map(|(_, count)| count), "{all:?}");
        all
    }
}
