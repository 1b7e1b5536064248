//! Traffic that checks itself, for use inside the lab's hosts.
//!
//! A command that listens prints `ready` to standard error once it does. Results go to standard
//! output as JSON.

mod call;
mod capture;
mod connects;
mod crowd;
mod datagrams;
mod groups;
mod machine;
mod raw;
mod stream;

use std::ffi::c_int;
use std::process::ExitCode;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;

use clap::Parser;

#[derive(Parser)]
enum Command {
    /// Send random bytes over TCP, and print their length and hash
    TcpSend(stream::Send),
    /// Take one TCP connection, and print the length and hash of what it brings
    TcpReceive(stream::Receive),
    /// Start overlapping TCP connections at a steady pace until SIGTERM, and count how each ends
    TcpConnect(connects::Connect),
    /// Take TCP connections and close them, until killed
    TcpAccept(connects::Accept),
    /// Keep many TCP flows busy, until SIGTERM
    CrowdSend(crowd::Send),
    /// Take those flows until SIGTERM, and count their bytes and the silent ones
    CrowdReceive(crowd::Receive),
    /// Send numbered UDP datagrams one way, until SIGTERM, --count or --seconds
    UdpSend(datagrams::Send),
    /// Send numbered UDP datagrams to `udp-receive --echo`, and fail unless each comes back
    UdpExchange(datagrams::Exchange),
    /// Count and check numbered UDP datagrams, until SIGTERM or --count; SIGUSR1 prints the count
    UdpReceive(datagrams::Receive),
    /// Stay in multicast groups until killed
    Join(groups::Join),
    /// Send the IP packets of a file as they are
    RawSend(raw::Packets),
    /// Wait until each IP packet of a file has arrived, byte for byte
    RawExpect(raw::Packets),
    /// Count an interface's bytes, and its packets that hold a text
    Capture(capture::Capture),
    /// Stand in for a virtual machine on a bridge, which sends and prints whole frames
    Machine(machine::Machine),
    /// Ask for an RDMA connection with given private data, then stay silent
    RdmaCall(call::Call),
}

/// A flag that `signal` sets, in place of its usual effect.
fn flag_for(signal: c_int) -> std::io::Result<Arc<AtomicBool>> {
    let flag = Arc::default();
    signal_hook::flag::register(signal, Arc::clone(&flag))?;
    Ok(flag)
}

fn main() -> ExitCode {
    let result = match Command::parse() {
        Command::TcpSend(options) => options.run(),
        Command::TcpReceive(options) => options.run(),
        Command::TcpConnect(options) => options.run(),
        Command::TcpAccept(options) => options.run(),
        Command::CrowdSend(options) => options.run(),
        Command::CrowdReceive(options) => options.run(),
        Command::UdpSend(options) => options.run(),
        Command::UdpExchange(options) => options.run(),
        Command::UdpReceive(options) => options.run(),
        Command::Join(options) => options.run(),
        Command::RawSend(packets) => packets.send(),
        Command::RawExpect(packets) => packets.expect(),
        Command::Capture(options) => options.run(),
        Command::Machine(options) => options.run(),
        Command::RdmaCall(options) => options.run(),
    };
    rctun_lab::exit_code(result)
}
