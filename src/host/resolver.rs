//! Host names, each resolved on a thread of its own because `getaddrinfo` can block for minutes.

use std::net::{IpAddr, ToSocketAddrs};
use std::{io, thread};

use crate::mailbox::Mailbox;

/// A name and its addresses, in the system's order of preference.
pub type Answer = (String, io::Result<Vec<IpAddr>>);

/// Enough for the C library's name services.
const STACK: usize = 512 << 10;

/// Looks `name` up, and sends exactly one answer. The caller limits how many are under way.
pub fn resolve(name: String, answers: &Mailbox<Answer>) {
    let (sender, asked) = (answers.sender(), name.clone());
    let look_up = move || {
        let found = (&*asked, 0).to_socket_addrs().map(|all| all.map(|it| it.ip()).collect());
        sender.send((asked, found));
    };
    let thread = thread::Builder::new().name("resolver".into()).stack_size(STACK);
    if let Err(error) = thread.spawn(look_up) {
        answers.send((name, Err(error)));
    }
}

#[cfg(test)]
mod tests {
    use super::super::tests::readable;
    use super::*;

    #[test]
    fn the_system_answers_or_refuses() {
        let answers = Mailbox::new().unwrap();
        let answer = |name: &str| {
            resolve(name.into(), &answers);
            assert!(readable(&answers, 20));
            answers.acknowledge();
            answers.take().unwrap().1
        };
        assert_eq!(answer("192.0.2.7").unwrap(), [IpAddr::from([192, 0, 2, 7])]);
        assert!(answer("nul\0byte").is_err());
    }
}
