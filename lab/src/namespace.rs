//! A host that is a set of network, mount, PID and UTS namespaces on this machine.

use std::io::{BufRead, BufReader};
use std::process::{Child, Command, Stdio};

use anyhow::{Context, Result};
use nix::unistd::Uid;

use crate::agent::SCRATCH;
use crate::agent::client::Client;
use crate::plan::Plan;
use crate::programs::{self, built};

/// PID 1 of the namespaces. It prints its number as seen from outside, which it can while /proc is
/// still the machine's. When the agent's input closes it ends, and the kernel kills the rest.
const INIT: &str = r#"
    read -r pid _ </proc/self/stat
    echo "$pid"
    mount -t proc proc /proc
    mount -t sysfs sys /sys
    mount -t tmpfs run /run
    mkdir /run/programs
    for file; do ln -s "$file" /run/programs/; done
    "$0" /run/programs
    exit
"#;

pub(crate) struct Namespace {
    unshare: Child,
    pid: String,
}

impl Namespace {
    pub fn start(plan: &Plan) -> Result<(Self, Client)> {
        let files = plan.files.iter().map(|file| {
            file.canonicalize().with_context(|| format!("cannot find {}", file.display()))
        });
        let mut unshare = as_root("unshare")
            .args(["--net", "--mount", "--uts", "--pid", "--kill-child"])
            .args(["bash", "-e", "-c", INIT])
            .arg(built("lab-agent")?)
            .args(files.collect::<Result<Vec<_>>>()?)
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .spawn()
            .context("cannot make namespaces, which takes root or sudo")?;
        let writer = unshare.stdin.take().context("no pipe")?;
        let mut reader = BufReader::new(unshare.stdout.take().context("no pipe")?);
        let mut pid = String::new();
        reader.read_line(&mut pid)?;
        let client = Client::greet(reader, writer)?;
        let pid = pid.trim_end().into();
        Ok((Self { unshare, pid }, client))
    }

    /// Joins interface `name` here to `far_name` in `far`. Neither is ever in the machine's namespace.
    pub fn cable(&self, name: &str, far: &Namespace, far_name: &str) -> Result<()> {
        programs::output(
            as_root("nsenter")
                .args(["--target", &self.pid, "--net", "ip", "link", "add", name])
                .args(["type", "veth", "peer", "name", far_name, "netns", &far.pid]),
        )?;
        Ok(())
    }

    pub fn shell(&self) -> Result<()> {
        let script = format!("cd {SCRATCH} && PATH=/run/programs:$PATH exec bash");
        as_root("nsenter")
            .args(["--target", &self.pid, "--all", "bash", "-c", &script])
            .status()?;
        Ok(())
    }
}

impl Drop for Namespace {
    /// The agent's client must have been dropped, or this waits for ever.
    fn drop(&mut self) {
        let _ = self.unshare.wait();
    }
}

fn as_root(program: &str) -> Command {
    if Uid::effective().is_root() {
        return Command::new(program);
    }
    let mut sudo = Command::new("sudo");
    sudo.arg(program);
    sudo
}
