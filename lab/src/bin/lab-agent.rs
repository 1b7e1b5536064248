//! Runs the lab's commands inside a host: `lab-agent guest`, or `lab-agent PROGRAM_DIRECTORY`.

use std::fs::{self, File};
use std::path::Path;
use std::{env, io};

use anyhow::{Context, Result};
use rctun_lab::agent::server::serve;
use rctun_lab::eventually;

fn main() -> Result<()> {
    match env::args().nth(1).context("an argument is missing")?.as_str() {
        "guest" => {
            let port = eventually("the serial port", open_port)?;
            serve(port.try_clone()?, port, Path::new("/opt/lab"))
        }
        programs => serve(io::stdin(), io::stdout(), Path::new(programs)),
    }
}

/// The port's number depends on the other devices, and without udev it has no link by name.
fn open_port() -> Result<File> {
    let named_agent = |port: &fs::DirEntry| {
        fs::read_to_string(port.path().join("name")).is_ok_and(|name| name.trim() == "agent")
    };
    let port = fs::read_dir("/sys/class/virtio-ports")?
        .flatten()
        .find(named_agent)
        .context("none is named agent")?;
    let path = Path::new("/dev").join(port.file_name());
    Ok(File::options().read(true).write(true).open(path)?)
}
