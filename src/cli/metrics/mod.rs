//! `rctun metrics`.

mod page;
mod server;

use std::collections::BTreeSet;
use std::net::{SocketAddr, TcpListener};
use std::path::PathBuf;
use std::sync::Arc;

use signal_hook::consts::{SIGINT, SIGTERM};
use signal_hook::flag::register_conditional_shutdown;

use super::text::print;
use super::{Exit, Failure, Outcome, select};
use crate::config::{self, Config, parse_interface_name, replace_file};
use crate::daemon::record::Record;
use crate::daemon::socket;

/// Print or serve the counters in the Prometheus text format
#[derive(clap::Args)]
pub struct Args {
    /// The interface [default: all]
    #[arg(value_name = "IFACE", value_parser = parse_interface_name)]
    interface: Option<String>,
    /// Replace this file in one step, for node_exporter's textfile collector
    #[arg(long, value_name = "FILE")]
    output: Option<PathBuf>,
    /// Serve /metrics over HTTP, to anyone who can reach this address, such as 192.0.2.1:9755
    #[arg(long, value_name = "ADDRESS:PORT", conflicts_with = "output")]
    listen: Option<SocketAddr>,
}

pub fn run(args: &Args) -> Outcome {
    let interface = args.interface.as_deref();
    if let Some(address) = args.listen {
        let failed = |error| Failure::new(Exit::Os, format!("cannot listen on {address}: {error}"));
        let listener = TcpListener::bind(address).map_err(failed)?;
        // As process 1 of a container, a program ignores any signal that it has no handler for.
        for signal in [SIGINT, SIGTERM] {
            register_conditional_shutdown(signal, 0, Arc::new(true.into())).map_err(failed)?;
        }
        log::info!("serving http://{}/metrics", listener.local_addr().map_err(failed)?);
        return server::serve(&listener, &|| collect(interface).0).map_err(failed);
    }
    // Even with the daemon gone the file is replaced, or its last figures would be served for ever.
    let (text, outcome) = collect(interface);
    match &args.output {
        Some(path) => replace_file(path, text.as_bytes(), 0o644, None)
            .map_err(|error| Failure::cannot_create(path, &error))?,
        None => print(&text)?,
    }
    outcome
}

/// The page, and the first failure of a daemon that was asked. An interface that a stopped daemon
/// has left behind is on the page too, until `rctun down` removes it. With no other, the configured
/// ones are, so that a daemon which never started can be alerted on.
fn collect(interface: Option<&str>) -> (String, Outcome) {
    let (mut statuses, mut silent, mut outcome) = (Vec::new(), BTreeSet::new(), Ok(()));
    if interface.is_none() {
        silent.extend(Record::all().into_iter().map(|record| record.device.name));
    }
    for name in interface.map_or_else(socket::interfaces, |name| vec![name.to_owned()]) {
        match select::fetch(&name) {
            Ok(status) => {
                silent.remove(&name);
                statuses.push(status);
            }
            Err(error) => {
                silent.insert(name);
                outcome = outcome.and(Err(error.into()));
            }
        }
    }
    if statuses.is_empty() && silent.is_empty() {
        let interface =
            |name| Config::load(&config::locate(&name)).map_or(name, |it| it.interface.name);
        silent.extend(config::names().into_iter().map(interface));
    }
    (page::render(&statuses, &silent), outcome)
}
