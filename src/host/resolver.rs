//! Host names, resolved on other threads because `getaddrinfo` can block for a long time.

use std::collections::{HashSet, VecDeque};
use std::net::{IpAddr, ToSocketAddrs};
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::{io, mem, thread};

use nix::sys::eventfd::{EfdFlags, EventFd};

/// So many slow names have to be pending before they hold up a quick one.
const MAX_THREADS: usize = 8;

type Addresses = io::Result<Vec<IpAddr>>;

/// Readable while answers wait. Threads exist only while there is work, and nobody waits for them.
#[derive(Debug)]
pub struct Resolver {
    shared: Arc<Shared>,
    /// The names whose answers have not been taken. This bounds both queues by the number of names.
    pending: HashSet<String>,
}

#[derive(Debug)]
struct Shared {
    lookup: fn(&str) -> Addresses,
    queues: Mutex<Queues>,
    answered: EventFd,
}

#[derive(Debug, Default)]
struct Queues {
    names: VecDeque<String>,
    answers: Vec<(String, Addresses)>,
    threads: usize,
}

impl Resolver {
    pub fn new() -> io::Result<Self> {
        Self::with_lookup(|name| Ok((name, 0).to_socket_addrs()?.map(|it| it.ip()).collect()))
    }

    fn with_lookup(lookup: fn(&str) -> Addresses) -> io::Result<Self> {
        let answered = EventFd::from_flags(EfdFlags::EFD_CLOEXEC | EfdFlags::EFD_NONBLOCK)?;
        let shared = Arc::new(Shared { lookup, queues: Mutex::default(), answered });
        Ok(Self { shared, pending: HashSet::new() })
    }

    /// Asks for the addresses of `name`, unless its answer is still to come.
    pub fn request(&mut self, name: &str) {
        if !self.pending.insert(name.to_owned()) {
            return;
        }
        let mut queues = self.shared.lock();
        if queues.threads < MAX_THREADS {
            let shared = Arc::clone(&self.shared);
            match thread::Builder::new().name("resolver".into()).spawn(move || shared.work()) {
                Ok(_) => queues.threads += 1,
                Err(error) => return self.shared.answer(&mut queues, name.to_owned(), Err(error)),
            }
        }
        queues.names.push_back(name.to_owned());
    }

    /// Takes the answers so far. Addresses are in the system's order of preference.
    pub fn answers(&mut self) -> Vec<(String, Addresses)> {
        // This fails only if nothing was answered.
        let _ = self.shared.answered.read();
        let answers = mem::take(&mut self.shared.lock().answers);
        for (name, _) in &answers {
            self.pending.remove(name);
        }
        answers
    }
}

impl AsFd for Resolver {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.shared.answered.as_fd()
    }
}

impl Drop for Resolver {
    fn drop(&mut self) {
        self.shared.lock().names.clear();
    }
}

impl Shared {
    fn lock(&self) -> MutexGuard<'_, Queues> {
        self.queues.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn work(&self) {
        let mut queues = self.lock();
        while let Some(name) = queues.names.pop_front() {
            drop(queues);
            let addresses = (self.lookup)(&name);
            queues = self.lock();
            self.answer(&mut queues, name, addresses);
        }
        queues.threads -= 1;
    }

    fn answer(&self, queues: &mut Queues, name: String, addresses: Addresses) {
        queues.answers.push((name, addresses));
        // This fails only if the counter is full, and then it is readable already.
        let _ = self.answered.write(1);
    }
}

#[cfg(test)]
mod tests {
    use super::super::tests::readable;
    use super::*;

    fn collect(resolver: &mut Resolver, count: usize) -> Vec<(String, Addresses)> {
        let mut answers = Vec::new();
        while answers.len() < count {
            assert!(readable(resolver, 20));
            answers.extend(resolver.answers());
        }
        answers
    }

    #[test]
    fn the_system_answers_or_refuses() {
        let mut resolver = Resolver::new().unwrap();
        for _ in 0..2 {
            resolver.request("192.0.2.7");
            let (name, addresses) = collect(&mut resolver, 1).remove(0);
            assert_eq!(addresses.unwrap(), [name.parse::<IpAddr>().unwrap()]);
        }
        resolver.request("nul\0byte");
        assert!(collect(&mut resolver, 1)[0].1.is_err());
    }

    #[test]
    fn slow_names_hold_up_neither_the_caller_nor_a_quick_name() {
        static GATE: Mutex<()> = Mutex::new(());
        let closed = GATE.lock().unwrap();
        let mut resolver = Resolver::with_lookup(|name| {
            drop((name != "quick").then(|| GATE.lock()));
            Ok(Vec::new())
        })
        .unwrap();
        resolver.request("slow");
        resolver.request("quick");
        assert_eq!(collect(&mut resolver, 1)[0].0, "quick");

        (0..200).for_each(|number| resolver.request(&format!("slow{}", number % 100)));
        assert_eq!(resolver.shared.lock().threads, MAX_THREADS);
        drop(closed);
        assert_eq!(collect(&mut resolver, 101).len(), 101);
        assert!(resolver.pending.is_empty());
    }
}
