//! With `FAKE_CARD_ZERO_GUID` set, makes every RDMA device look to librdmacm as a virtual
//! function without a GUID does.
//!
//! librdmacm writes its commands to the kernel, each with a pointer for the answer. That to a query
//! for an id's address starts with the node GUID.

use std::ffi::{c_int, c_long, c_void};

/// `struct rdma_ucm_cmd_hdr`, and then `struct rdma_ucm_query`.
#[repr(C)]
struct Query {
    command: u32,
    input_len: u16,
    output_len: u16,
    answer: *mut u64,
    id: u32,
    option: u32,
}

const QUERY: u32 = 19;
const ADDRESS: u32 = 0;

/// # Safety
/// As for write(2).
#[unsafe(no_mangle)]
pub unsafe extern "C" fn write(fd: c_int, bytes: *const c_void, len: usize) -> c_long {
    // SAFETY: the caller's `len` bytes are readable. If they are a query that the kernel has taken,
    // it has just written the answer, which is longer than a GUID.
    unsafe {
        let written = libc::syscall(libc::SYS_write, fd, bytes, len);
        if written > 0 && len == size_of::<Query>() {
            let query = bytes.cast::<Query>().read_unaligned();
            if (query.command, query.input_len, query.option) == (QUERY, 16, ADDRESS)
                && std::env::var_os("FAKE_CARD_ZERO_GUID").is_some()
            {
                query.answer.write_unaligned(0);
            }
        }
        written
    }
}
