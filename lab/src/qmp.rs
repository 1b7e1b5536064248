//! QEMU's control protocol, as far as the lab needs it.

use std::io::{BufRead, BufReader, Write};
use std::os::unix::net::UnixStream;

use anyhow::{Context, Result, ensure};
use serde_json::{Value, json};

use crate::PATIENCE;

pub(crate) struct Qmp {
    stream: BufReader<UnixStream>,
    was_reset: bool,
}

impl Qmp {
    pub fn new(stream: UnixStream) -> Result<Self> {
        stream.set_read_timeout(Some(PATIENCE))?;
        let mut qmp = Self { stream: BufReader::new(stream), was_reset: false };
        qmp.execute("qmp_capabilities", &json!({}))?;
        Ok(qmp)
    }

    pub fn execute(&mut self, command: &str, arguments: &Value) -> Result<()> {
        let request = json!({"execute": command, "arguments": arguments});
        self.stream.get_mut().write_all(request.to_string().as_bytes())?;
        while self.next_message()?.get("return").is_none() {}
        Ok(())
    }

    /// Returns once the guest has been reset, from inside or outside, since the connection was made.
    pub fn await_reset(&mut self) -> Result<()> {
        while !self.was_reset {
            self.next_message().context("the guest did not reset")?;
        }
        Ok(())
    }

    fn next_message(&mut self) -> Result<Value> {
        let mut line = String::new();
        ensure!(self.stream.read_line(&mut line)? > 0, "QEMU has ended");
        let message: Value = serde_json::from_str(&line)?;
        ensure!(message.get("error").is_none(), "QEMU answered {message}");
        self.was_reset |= message["event"] == "RESET";
        Ok(message)
    }
}
