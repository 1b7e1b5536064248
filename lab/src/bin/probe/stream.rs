//! A TCP transfer whose two ends each hash it.

use std::io::{self, Write};
use std::net::{Ipv6Addr, SocketAddr, TcpListener, TcpStream};
use std::path::PathBuf;
use std::thread;
use std::time::Duration;

use anyhow::Result;
use blake3::Hasher;
use serde_json::json;

const BLOCK: usize = 128 << 10;

#[derive(clap::Args)]
pub struct Send {
    to: SocketAddr,
    #[arg(long)]
    mebibytes: usize,
    /// First send at a modest rate for as long as this file does not exist
    #[arg(long)]
    until: Option<PathBuf>,
}

impl Send {
    pub fn run(&self) -> Result<()> {
        let mut stream = TcpStream::connect(self.to)?;
        let mut hasher = Hasher::new();
        // Blocks are cut from one pool at random, which is far cheaper than making each anew.
        let mut pool = vec![0; 2 * BLOCK];
        fastrand::fill(&mut pool);
        let mut send_block = || {
            let block = &pool[fastrand::usize(..BLOCK)..][..BLOCK];
            hasher.update(block);
            stream.write_all(block)
        };
        while self.until.as_ref().is_some_and(|file| !file.exists()) {
            send_block()?;
            thread::sleep(Duration::from_millis(100));
        }
        (0..(self.mebibytes << 20) / BLOCK).try_for_each(|_| send_block())?;
        report(&hasher);
        Ok(())
    }
}

#[derive(clap::Args)]
pub struct Receive {
    port: u16,
}

impl Receive {
    pub fn run(&self) -> Result<()> {
        let listener = TcpListener::bind((Ipv6Addr::UNSPECIFIED, self.port))?;
        eprintln!("ready");
        let mut hasher = Hasher::new();
        io::copy(&mut io::BufReader::with_capacity(BLOCK, listener.accept()?.0), &mut hasher)?;
        report(&hasher);
        Ok(())
    }
}

fn report(hasher: &Hasher) {
    println!("{}", json!({"bytes": hasher.count(), "hash": hasher.finalize().to_string()}));
}
