//! The lab's end of the connection to an agent.

use std::collections::HashMap;
use std::io::{BufReader, Read, Write};
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::mpsc::{self, Receiver, Sender};
use std::sync::{Arc, Mutex};
use std::thread;
use std::time::Duration;

use anyhow::{Context, Result, bail};

use super::{Reply, Request, receive, send};
use crate::PATIENCE;

const BOOT_LIMIT: Duration = Duration::from_secs(300);

/// Who waits for which reply; `None` once the connection has ended.
type Waiting = Mutex<Option<HashMap<u64, Sender<Reply>>>>;

pub(crate) struct Client {
    writer: Mutex<Box<dyn Write + Send>>,
    waiting: Arc<Waiting>,
    next_number: AtomicU64,
}

impl Client {
    /// Returns once the agent has said that it is up.
    pub fn greet(
        reader: impl Read + Send + 'static,
        writer: impl Write + Send + 'static,
    ) -> Result<Self> {
        let client = Self {
            writer: Mutex::new(Box::new(writer)),
            waiting: Arc::new(Mutex::new(Some(HashMap::new()))),
            next_number: AtomicU64::new(1),
        };
        let greeting = client.expect(0)?;
        let waiting = Arc::clone(&client.waiting);
        thread::spawn(move || hand_out_replies(BufReader::new(reader), &waiting));
        greeting.recv_timeout(BOOT_LIMIT).context("the agent did not start")?;
        Ok(client)
    }

    pub fn call(&self, request: &Request) -> Result<Reply> {
        let number = self.next_number.fetch_add(1, Ordering::Relaxed);
        let reply = self.expect(number)?;
        send(&mut *self.writer.lock().unwrap(), number, request)?;
        let limit = match request {
            Request::Wait { limit, .. } => *limit + PATIENCE,
            _ => PATIENCE,
        };
        match reply.recv_timeout(limit) {
            Ok(Reply::Failed(reason)) => bail!(reason),
            Ok(reply) => Ok(reply),
            Err(_) => {
                // A hung host would otherwise cost every later call its whole deadline.
                *self.waiting.lock().unwrap() = None;
                bail!("the host stopped answering")
            }
        }
    }

    fn expect(&self, number: u64) -> Result<Receiver<Reply>> {
        let (sender, receiver) = mpsc::channel();
        let mut waiting = self.waiting.lock().unwrap();
        let waiting = waiting.as_mut().context("the host is gone")?;
        waiting.insert(number, sender);
        Ok(receiver)
    }
}

fn hand_out_replies(mut reader: impl Read, waiting: &Waiting) {
    while let Ok((number, reply)) = receive(&mut reader) {
        let mut waiting = waiting.lock().unwrap();
        if let Some(sender) = waiting.as_mut().and_then(|map| map.remove(&number)) {
            // The caller may have given up.
            let _ = sender.send(reply);
        }
    }
    *waiting.lock().unwrap() = None;
}
