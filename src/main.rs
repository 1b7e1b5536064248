//! IP over RDMA reliable connections.

use std::alloc::System;

use zeroizing_alloc::ZeroAlloc;

/// Keys pass through the buffers of files, of JSON and of libraries. This wipes each one when it is
/// freed. The data path allocates nothing, and so does not pay for it.
#[global_allocator]
static ALLOCATOR: ZeroAlloc<System> = ZeroAlloc(System);

fn main() -> std::process::ExitCode {
    rctun::cli::main()
}
