//! IP over RDMA reliable connections.

fn main() -> std::process::ExitCode {
    rctun::cli::main()
}
