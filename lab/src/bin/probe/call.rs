//! The first step of an RDMA connection, and no more: a peer that the daemon must not trust.
#![allow(unsafe_code)]

use std::ffi::{c_int, c_void};
use std::net::SocketAddr;
use std::path::PathBuf;
use std::time::Duration;
use std::{fs, io, ptr, thread};

use anyhow::{Result, ensure};
use nix::libc::sockaddr;
use nix::sys::socket::{SockaddrLike, SockaddrStorage};

const RDMA_PS_TCP: c_int = 0x0106;
const IBV_QPT_RC: c_int = 2;
const TIMEOUT_MS: c_int = 20_000;

/// `struct ibv_qp_init_attr`.
#[repr(C)]
struct QueuePairAttributes {
    context_and_queues: [*mut c_void; 4],
    capacities: [u32; 5],
    kind: c_int,
    signal_all: c_int,
}

/// `struct rdma_conn_param`.
#[repr(C)]
struct Parameters {
    private_data: *const u8,
    private_data_len: u8,
    resources_and_retries: [u8; 6],
    qp_num: u32,
}

#[link(name = "rdmacm")]
unsafe extern "C" {
    fn rdma_create_id(
        channel: *mut c_void,
        id: *mut *mut c_void,
        context: *mut c_void,
        space: c_int,
    ) -> c_int;
    fn rdma_resolve_addr(
        id: *mut c_void,
        from: *const sockaddr,
        to: *const sockaddr,
        ms: c_int,
    ) -> c_int;
    fn rdma_resolve_route(id: *mut c_void, ms: c_int) -> c_int;
    fn rdma_create_qp(
        id: *mut c_void,
        pd: *mut c_void,
        attributes: *mut QueuePairAttributes,
    ) -> c_int;
    fn rdma_connect(id: *mut c_void, parameters: *mut Parameters) -> c_int;
}

#[derive(clap::Args)]
pub struct Call {
    to: SocketAddr,
    private_data: PathBuf,
    /// How long to hold a connection that is accepted
    #[arg(long, default_value_t = 120)]
    seconds: u64,
}

impl Call {
    pub fn run(&self) -> Result<()> {
        let data = fs::read(&self.private_data)?;
        let (to, null) = (SockaddrStorage::from(self.to), ptr::null_mut());
        let mut id = null;
        let mut attributes = QueuePairAttributes {
            context_and_queues: [null; 4],
            capacities: [1, 1, 1, 1, 0],
            kind: IBV_QPT_RC,
            signal_all: 0,
        };
        let mut parameters = Parameters {
            private_data: data.as_ptr(),
            private_data_len: data.len().try_into()?,
            resources_and_retries: [0; 6],
            qp_num: 0,
        };
        // SAFETY: the structures have the layout of their C namesakes, and they and `data` outlive
        // the calls, which block because the id has no channel. Each call is made only if the one
        // before it succeeded, so `id` is valid. Exit frees it.
        let connected = unsafe {
            rdma_create_id(null, &raw mut id, null, RDMA_PS_TCP) == 0
                && rdma_resolve_addr(id, ptr::null(), to.as_ptr(), TIMEOUT_MS) == 0
                && rdma_resolve_route(id, TIMEOUT_MS) == 0
                && rdma_create_qp(id, null, &raw mut attributes) == 0
                && rdma_connect(id, &raw mut parameters) == 0
        };
        ensure!(connected, "cannot connect to {}: {}", self.to, io::Error::last_os_error());
        eprintln!("ready");
        thread::sleep(Duration::from_secs(self.seconds));
        Ok(())
    }
}
