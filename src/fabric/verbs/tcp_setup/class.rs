//! The traffic class and the service level of a RoCE connection, as rdma_cm would choose them. On a
//! lossless network these decide whether its packets get PFC and ECN.
//!
//! The kernel takes the class from the port's `default_roce_tos`, and the level from the priority
//! maps of the VLAN and the card. Only rdma_cm knows all of these, so it is asked for a path from the
//! port's address to itself, which sends no packet. librdmacm is not used for that: it would keep the
//! device open, and wait for ibacm.

use std::fs::File;
use std::io;
use std::io::ErrorKind::{Interrupted, TimedOut};
use std::os::fd::{AsFd, AsRawFd};
use std::os::unix::fs::OpenOptionsExt;

use nix::poll::{PollFd, PollFlags, poll};
use nix::sys::socket::{SockaddrLike, SockaddrStorage};

use crate::fabric::verbs::sys;
use crate::host::HostAddress;
use crate::host::sysfs::{self, Port};

/// For each of the two steps, which only wait for a thread of the kernel.
const TIMEOUT_MS: u16 = 1000;

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Class {
    pub traffic_class: u8,
    pub service_level: u8,
}

/// The class of a connection from `address` on `port`, under the setting `tos`.
pub fn of(port: &Port, address: Option<&HostAddress>, tos: Option<u8>) -> io::Result<Class> {
    match address.map(|address| ask_rdma_cm(address, tos)) {
        Some(Ok(class)) => return Ok(class),
        // The next call gets an answer, and this one must not take a wrong class.
        Some(Err(error)) if matches!(error.kind(), TimedOut | Interrupted) => return Err(error),
        Some(Err(error)) => log::debug!("rdma_cm gives no class for {}: {error}", port.name()),
        None => {}
    }
    let Port { device, number, .. } = port;
    let default = format!("/sys/kernel/config/rdma_cm/{device}/ports/{number}/default_roce_tos");
    let traffic_class = tos.or_else(|| sysfs::number(default)).unwrap_or(0);
    // Cards and switches map a DSCP to the priority of its top three bits, unless told otherwise.
    Ok(Class { traffic_class, service_level: traffic_class >> 5 })
}

/// Sends one command of the kernel's interface. With `answer`, it has the kernel fill that.
macro_rules! command {
    ($file:ident, $code:ident, $kind:ident { $($field:ident: $value:expr),* } $(, $answer:ident)?) => {{
        let command = sys::$kind {
            cmd: sys::$code,
            in_: length::<sys::$kind>() - length::<u64>(),
            $(out: length_of(&$answer), response: pointer(&mut $answer),)?
            $($field: $value,)*
            ..Default::default()
        };
        // SAFETY: the kernel reads the command. It follows only the pointers in it, which are to
        // live values of the lengths that the command gives, and any bytes are valid for those.
        let written = unsafe {
            libc::write($file.as_raw_fd(), (&raw const command).cast(), size_of_val(&command))
        };
        nix::Error::result(written).map(drop)
    }};
}

fn length<T>() -> u16 {
    size_of::<T>().try_into().expect("commands and answers are short")
}

fn length_of<T>(_: &T) -> u16 {
    length::<T>()
}

fn pointer<T>(value: &mut T) -> u64 {
    std::ptr::from_mut(value).expose_provenance() as u64
}

/// Closing the file destroys the id.
#[allow(clippy::needless_update, reason = "the macro serves commands of every shape")]
fn ask_rdma_cm(address: &HostAddress, tos: Option<u8>) -> io::Result<Class> {
    let mut options = File::options();
    let file = options
        .read(true)
        .write(true)
        .custom_flags(libc::O_NONBLOCK)
        .open("/dev/infiniband/rdma_cm")?;
    let expect = |kind| {
        if poll(&mut [PollFd::new(file.as_fd(), PollFlags::POLLIN)], TIMEOUT_MS)? == 0 {
            return Err(TimedOut.into());
        }
        let mut event = sys::ucma_abi_event_resp::default();
        command!(file, UCMA_CMD_GET_EVENT, ucma_abi_get_event {}, event)?;
        match event.event == kind {
            true => Ok(()),
            false => {
                Err(io::Error::other(format!("event {}, status {}", event.event, event.status)))
            }
        }
    };

    // An id whose `uid` is zero gets no events.
    let (mut id, space) = (0_u32, sys::RDMA_PS_TCP.try_into().expect("it has 16 bits"));
    command!(file, UCMA_CMD_CREATE_ID, ucma_abi_create_id { uid: 1, ps: space }, id)?;
    if let Some(mut tos) = tos {
        let (level, name) = (sys::RDMA_OPTION_ID, sys::RDMA_OPTION_ID_TOS);
        command!(
            file,
            UCMA_CMD_SET_OPTION,
            ucma_abi_set_option {
                id: id,
                level: level,
                optname: name,
                optval: pointer(&mut tos),
                optlen: 1
            }
        )?;
    }
    let (own, timeout) = (socket_address(address), TIMEOUT_MS.into());
    command!(
        file,
        UCMA_CMD_RESOLVE_IP,
        ucma_abi_resolve_ip { id: id, src_addr: own, dst_addr: own, timeout_ms: timeout }
    )?;
    expect(sys::RDMA_CM_EVENT_ADDR_RESOLVED)?;
    command!(file, UCMA_CMD_RESOLVE_ROUTE, ucma_abi_resolve_route { id: id, timeout_ms: timeout })?;
    expect(sys::RDMA_CM_EVENT_ROUTE_RESOLVED)?;
    let mut route = sys::ucma_abi_query_route_resp::default();
    command!(file, UCMA_CMD_QUERY_ROUTE, ucma_abi_query { id: id }, route)?;
    let [path, _] = route.ib_route;
    Ok(Class { traffic_class: path.traffic_class, service_level: path.sl })
}

/// The kernel takes an address of either IP version in the room of an IPv6 one.
fn socket_address(own: &HostAddress) -> sys::sockaddr_in6 {
    let address = SockaddrStorage::from(own.with_port(0));
    // SAFETY: a `sockaddr_storage` is longer, and is zero behind the address.
    unsafe { address.as_ptr().cast::<sys::sockaddr_in6>().read_unaligned() }
}
