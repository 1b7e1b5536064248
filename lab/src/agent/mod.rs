//! The protocol between the lab and the agent that runs commands inside each host.
//!
//! Frames are length-prefixed and carry a number, so that many requests can be under way at once.
//! The agent speaks first, with number 0, to say that the host is up.

pub(crate) mod client;
pub mod server;

use std::io::{Read, Write};
use std::time::Duration;

use anyhow::Result;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

/// The working directory of every command: empty at first, and private to its host.
pub const SCRATCH: &str = "/run/lab";

#[derive(Serialize, Deserialize)]
pub(crate) enum Request {
    Spawn {
        script: String,
    },
    /// Answers when the process has ended, or after `limit`.
    Wait {
        pid: i32,
        limit: Duration,
    },
    Signal {
        pid: i32,
        signal: i32,
    },
    /// Kills what is left of the process group, and frees its output.
    Release {
        pid: i32,
    },
    Put {
        path: String,
        contents: Vec<u8>,
    },
}

#[derive(Serialize, Deserialize)]
pub(crate) enum Reply {
    Done,
    Spawned { pid: i32 },
    Output(crate::Output),
    Failed(String),
}

fn send(writer: &mut impl Write, number: u64, message: &impl Serialize) -> Result<()> {
    let body = postcard::to_stdvec(&(number, message))?;
    let length = u32::try_from(body.len())?.to_le_bytes();
    writer.write_all(&[&length[..], &body].concat())?;
    Ok(writer.flush()?)
}

fn receive<T: DeserializeOwned>(reader: &mut impl Read) -> Result<(u64, T)> {
    let mut length = [0; 4];
    reader.read_exact(&mut length)?;
    let mut body = vec![0; u32::from_le_bytes(length) as usize];
    reader.read_exact(&mut body)?;
    Ok(postcard::from_bytes(&body)?)
}
