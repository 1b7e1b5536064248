//! The generated bindings, the functions that the headers define inline, and the three ways in
//! which the libraries report failure.

use std::ffi::{CStr, c_char, c_int, c_void};
use std::io;
use std::mem::offset_of;
use std::os::fd::BorrowedFd;
use std::ptr::NonNull;

use nix::fcntl::{FcntlArg, OFlag, fcntl};

use crate::fabric::Cause;

#[allow(warnings, clippy::all, clippy::pedantic, clippy::restriction)]
mod generated {
    include!(concat!(env!("OUT_DIR"), "/rdma.rs"));
}
pub use generated::*;

/// A non-null pointer to an object of libibverbs or librdmacm.
pub struct Handle<T>(pub NonNull<T>);

// SAFETY: both libraries are thread-safe, and librdmacm lets any thread use or destroy an id while
// another fetches events.
unsafe impl<T> Send for Handle<T> {}
// SAFETY: as above. The only field that we change after creation is an id's `qp`, and that is done
// under the event channel's lock.
unsafe impl<T> Sync for Handle<T> {}

impl<T> Handle<T> {
    pub fn as_ptr(&self) -> *mut T {
        self.0.as_ptr()
    }
}

/// For a call that returns null and sets `errno`.
pub fn created<T>(object: *mut T) -> io::Result<Handle<T>> {
    NonNull::new(object).map(Handle).ok_or_else(io::Error::last_os_error)
}

/// For a call that returns -1 and sets `errno`.
pub fn succeeded(result: c_int) -> io::Result<()> {
    if result == 0 { Ok(()) } else { Err(io::Error::last_os_error()) }
}

/// For a call that returns the error's number, which some providers negate.
#[inline]
pub fn returned(result: c_int) -> io::Result<()> {
    if result == 0 { Ok(()) } else { Err(io::Error::from_raw_os_error(result.saturating_abs())) }
}

/// The libraries open their event descriptors blocking.
pub fn set_nonblocking(fd: BorrowedFd) -> io::Result<()> {
    fcntl(fd, FcntlArg::F_SETFL(OFlag::O_NONBLOCK))?;
    Ok(())
}

/// Encodes a key as an object's user context pointer.
#[allow(clippy::cast_possible_truncation, reason = "keys count up from one")]
pub fn context_of(key: u64) -> *mut c_void {
    std::ptr::without_provenance_mut(key as usize)
}

/// The bytes that one of InfiniBand's codes for an MTU stands for.
pub fn mtu_bytes(code: ibv_mtu) -> Option<u16> {
    (IBV_MTU_256..=IBV_MTU_4096).contains(&code).then(|| 128 << code)
}

/// Shows `each` the devices that have a provider, and collects what it returns.
pub fn with_devices<T>(mut each: impl FnMut(&ibv_device) -> Option<T>) -> Vec<T> {
    let mut count = 0;
    // SAFETY: the list holds `count` devices, which are valid until it is freed.
    unsafe {
        let list = ibv_get_device_list(&mut count);
        if list.is_null() {
            return Vec::new();
        }
        let devices = std::slice::from_raw_parts(list, count.try_into().unwrap_or(0));
        let found = devices.iter().filter_map(|&device| each(&*device)).collect();
        ibv_free_device_list(list);
        found
    }
}

/// The text in one of the fixed arrays of `ibv_device`.
pub fn text(array: &[c_char]) -> String {
    let bytes = array.iter().map(|c| c.to_ne_bytes()[0]).take_while(|&byte| byte != 0);
    String::from_utf8_lossy(&bytes.collect::<Vec<_>>()).into_owned()
}

/// Why a work request failed: our own text for the common statuses, else the library's.
pub fn cause(status: ibv_wc_status) -> Cause {
    Cause::Other(match status {
        IBV_WC_RETRY_EXC_ERR | IBV_WC_RESP_TIMEOUT_ERR => return Cause::Unacknowledged,
        IBV_WC_WR_FLUSH_ERR => "the connection ended",
        IBV_WC_RNR_RETRY_EXC_ERR => "the peer had no receive posted",
        // SAFETY: the function returns a string literal for any value.
        _ => unsafe { CStr::from_ptr(ibv_wc_status_str(status)) }.to_str().unwrap_or("unknown"),
    })
}

/// Defines an inline function that calls the provider through the context of its first argument.
macro_rules! provider_call {
    ($name:ident = $op:ident($object:ident: $kind:ty $(, $arg:ident: $type:ty)*)) => {
        /// # Safety
        /// As for the C function of this name.
        #[inline]
        pub unsafe fn $name($object: $kind $(, $arg: $type)*) -> c_int {
            // SAFETY: the caller passes a live object, whose context outlives it.
            unsafe {
                match (*(*$object).context).ops.$op {
                    Some(op) => op($object $(, $arg)*),
                    None => -libc::EOPNOTSUPP,
                }
            }
        }
    };
}

provider_call!(ibv_post_send = post_send(qp: *mut ibv_qp, wr: *mut ibv_send_wr, bad: *mut *mut ibv_send_wr));
provider_call!(ibv_post_recv = post_recv(qp: *mut ibv_qp, wr: *mut ibv_recv_wr, bad: *mut *mut ibv_recv_wr));
provider_call!(ibv_poll_cq = poll_cq(cq: *mut ibv_cq, entries: c_int, wc: *mut ibv_wc));
provider_call!(ibv_req_notify_cq = req_notify_cq(cq: *mut ibv_cq, solicited_only: c_int));

/// # Safety
/// As for the C function of this name.
pub unsafe fn ibv_modify_cq(cq: *mut ibv_cq, attr: *mut ibv_modify_cq_attr) -> c_int {
    // SAFETY: a context marked with a pointer of all ones is the last field of a `verbs_context`.
    // New fields are added at its front, and `sz` is its size in the loaded library.
    unsafe {
        let context = (*cq).context;
        if (*context).abi_compat.addr() != usize::MAX {
            return libc::EOPNOTSUPP;
        }
        let extended = context.wrapping_byte_sub(offset_of!(verbs_context, context));
        let extended = extended.cast::<verbs_context>();
        if (*extended).sz < size_of::<verbs_context>() - offset_of!(verbs_context, modify_cq) {
            return libc::EOPNOTSUPP;
        }
        (*extended).modify_cq.map_or(libc::EOPNOTSUPP, |op| op(cq, attr))
    }
}

/// For a call that stops or destroys an object. EIO counts as success: the device is gone, so the
/// object does no more work.
pub fn ended(result: c_int) -> io::Result<()> {
    if result.saturating_abs() == libc::EIO { Ok(()) } else { returned(result) }
}

/// Logs the failure of a destructor.
pub fn destroyed(what: &str, result: c_int) {
    if let Err(error) = ended(result) {
        log::warn!("cannot destroy {what}: {error}");
    }
}
