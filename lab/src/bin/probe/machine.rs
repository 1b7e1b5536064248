//! A TAP on a bridge. Unlike a packet socket, it gives each frame with its VLAN tags in place.

use std::io::ErrorKind;
use std::path::PathBuf;
use std::process::Command;
use std::time::Duration;
use std::{fs, thread};

use anyhow::{Result, ensure};
use rctun_lab::traffic::EXPERIMENT;
use tun_rs::{DeviceBuilder, Layer};

const NAME: &str = "machine";

/// It prints each frame of the type [`EXPERIMENT`] as a line of JSON, until it is killed.
#[derive(clap::Args)]
pub struct Machine {
    bridge: String,
    #[arg(long)]
    mtu: u16,
    /// Whenever this file appears, send the frames in its JSON list and remove it
    #[arg(long)]
    outbox: PathBuf,
}

impl Machine {
    pub fn run(&self) -> Result<()> {
        let tap = DeviceBuilder::new().name(NAME).layer(Layer::L2).mtu(self.mtu).build_sync()?;
        tap.set_nonblocking(true)?;
        let join = ["link", "set", NAME, "master", &self.bridge];
        ensure!(Command::new("ip").args(join).status()?.success(), "cannot join the bridge");
        eprintln!("ready");
        let mut buffer = vec![0; 1 << 17];
        loop {
            if self.outbox.exists() {
                let frames: Vec<Vec<u8>> = serde_json::from_slice(&fs::read(&self.outbox)?)?;
                fs::remove_file(&self.outbox)?;
                frames.iter().try_for_each(|frame| tap.send(frame).map(drop))?;
            }
            let frame = match tap.recv(&mut buffer) {
                Err(error) if error.kind() == ErrorKind::WouldBlock => {
                    thread::sleep(Duration::from_millis(20));
                    continue;
                }
                len => &buffer[..len?],
            };
            if [12, 16, 20].iter().any(|&at| frame.get(at..at + 2) == Some(&EXPERIMENT)) {
                println!("{frame:?}");
            }
        }
    }
}
