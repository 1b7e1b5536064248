//! The fabrics of real RDMA devices. [`Verbs`] makes its connections through rdma_cm, and [`TcpSetup`]
//! by an exchange over TCP. They share everything else.
//!
//! Each object of libibverbs and librdmacm has one owning wrapper, and a child holds its parents, so
//! they are destroyed in the right order on whichever thread drops the last reference:
//!
//! ```text
//! Pair --> CompletionQueue --> CompletionChannel --> Context --> CmId --> EventChannel
//!  |  `--> ProtectionDomain -----------------------> Context     (the device's anchor)
//!  `-----> CmId                 ^-- MemoryRegion
//! ```
//!
//! Under [`TcpSetup`] there is no `CmId`.

mod cm;
mod completion_queue;
mod context;
mod devices;
mod explain;
pub mod preflight;
mod protection_domain;
mod queue_pair;
mod queues;
mod sys;
mod tcp_setup;

use std::io;
use std::os::fd::AsFd;

use nix::sys::epoll::{Epoll, EpollEvent, EpollFlags, EpollTimeout};

pub use self::cm::Verbs;
pub use self::explain::ZERO_GUID_FIX;
pub use self::tcp_setup::{ADDRESS_LEN, OPTIONS_LEN, TcpSetup, has_options, rails};

/// A device's identity and limits, in one line for a bug report. `node` is its character device.
pub fn limits(node: &str) -> io::Result<String> {
    let it = context::Context::open(node)?.query_device()?;
    Ok(format!(
        "vendor {:#x}, part {}, max_sge {}, max_qp {}, max_qp_wr {}, max_cqe {}, max_mr_size {:#x}",
        it.vendor_id,
        it.vendor_part_id,
        it.max_sge,
        it.max_qp,
        it.max_qp_wr,
        it.max_cqe,
        it.max_mr_size
    ))
}

/// How often a send is repeated before its connection fails. Soft-RoCE takes 7 for no limit.
const RETRIES: u8 = 7;

fn watch(epoll: &Epoll, fd: impl AsFd, key: u64) -> io::Result<()> {
    Ok(epoll.add(fd, EpollEvent::new(EpollFlags::EPOLLIN, key))?)
}

/// The key of a descriptor that is readable now.
fn ready(epoll: &Epoll) -> Option<u64> {
    let mut ready = [EpollEvent::empty()];
    (epoll.wait(&mut ready, EpollTimeout::ZERO) == Ok(1)).then(|| ready[0].data())
}
