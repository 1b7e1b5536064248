//! The agent, which runs inside a host.

use std::collections::HashMap;
use std::fs::{self, File};
use std::io::{Read, Write};
use std::os::fd::AsRawFd;
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::path::Path;
use std::process::{Command, Stdio};
use std::sync::{Arc, Condvar, Mutex};
use std::time::Duration;
use std::{env, thread};

use anyhow::{Context, Result};
use nix::sys::signal::{Signal, killpg};
use nix::unistd::Pid;

use super::{Reply, Request, SCRATCH, receive, send};
use crate::Output;
use crate::programs::SYSTEM_PATH;

/// Output goes to files, not pipes, so that a process never blocks on it.
struct Job {
    stdout: File,
    stderr: File,
    code: Mutex<Option<i32>>,
    ended: Condvar,
}

struct Agent {
    path: String,
    jobs: Mutex<HashMap<i32, Arc<Job>>>,
}

/// Answers requests until the lab hangs up. Commands find the programs in `programs` first.
pub fn serve(
    mut reader: impl Read,
    mut writer: impl Write + Send + 'static,
    programs: &Path,
) -> Result<()> {
    fs::create_dir_all(SCRATCH)?;
    env::set_current_dir(SCRATCH)?;
    send(&mut writer, 0, &Reply::Done)?;
    let writer = Arc::new(Mutex::new(writer));
    let agent = Arc::new(Agent {
        path: format!("{}:{SYSTEM_PATH}", programs.display()),
        jobs: Mutex::default(),
    });
    while let Ok((number, request)) = receive(&mut reader) {
        let (agent, writer) = (Arc::clone(&agent), Arc::clone(&writer));
        thread::spawn(move || {
            let reply =
                agent.handle(request).unwrap_or_else(|error| Reply::Failed(format!("{error:#}")));
            send(&mut *writer.lock().unwrap(), number, &reply)
        });
    }
    Ok(())
}

impl Agent {
    fn handle(&self, request: Request) -> Result<Reply> {
        match request {
            Request::Spawn { script } => return self.spawn(&script),
            Request::Wait { pid, limit } => return self.wait(pid, limit),
            Request::Signal { pid, signal } => {
                killpg(Pid::from_raw(pid), Signal::try_from(signal)?)?;
            }
            Request::Release { pid } => {
                // Usually the group is empty by now.
                let _ = killpg(Pid::from_raw(pid), Signal::SIGKILL);
                self.wait(pid, Duration::from_secs(10))?;
                self.jobs.lock().unwrap().remove(&pid);
            }
            Request::Put { path, contents } => {
                fs::create_dir_all(Path::new(&path).parent().context("not a file's path")?)?;
                fs::write(path, contents)?;
            }
        }
        Ok(Reply::Done)
    }

    fn spawn(&self, script: &str) -> Result<Reply> {
        let job = Arc::new(Job {
            stdout: tempfile::tempfile_in(SCRATCH)?,
            stderr: tempfile::tempfile_in(SCRATCH)?,
            code: Mutex::new(None),
            ended: Condvar::new(),
        });
        let mut child = Command::new("/bin/bash")
            .args(["--norc", "-e", "-o", "pipefail", "-c", script])
            .env_clear()
            .envs([("PATH", &*self.path), ("HOME", SCRATCH), ("SHELL", "/bin/bash")])
            // /var/lib/rctun would be the machine's, in a namespace.
            .env("STATE_DIRECTORY", format!("{SCRATCH}/state"))
            .stdin(Stdio::null())
            .stdout(job.stdout.try_clone()?)
            .stderr(job.stderr.try_clone()?)
            .process_group(0)
            .spawn()?;
        let pid = i32::try_from(child.id())?;
        self.jobs.lock().unwrap().insert(pid, Arc::clone(&job));
        thread::spawn(move || {
            let status = child.wait().expect("the child is ours to reap");
            *job.code.lock().unwrap() = status.code().or(status.signal().map(|n| 128 + n));
            job.ended.notify_all();
        });
        Ok(Reply::Spawned { pid })
    }

    fn wait(&self, pid: i32, limit: Duration) -> Result<Reply> {
        let job = self.jobs.lock().unwrap().get(&pid).cloned();
        let job = job.context("no such process")?;
        let running = |code: &mut Option<i32>| code.is_none();
        let code = job.code.lock().unwrap();
        let code = *job.ended.wait_timeout_while(code, limit, running).unwrap().0;
        Ok(Reply::Output(Output { code, stdout: text(&job.stdout)?, stderr: text(&job.stderr)? }))
    }
}

/// Opens the file anew, to leave alone the offset that the process writes at.
fn text(file: &File) -> Result<String> {
    let bytes = fs::read(format!("/proc/self/fd/{}", file.as_raw_fd()))?;
    Ok(String::from_utf8_lossy(&bytes).into_owned())
}
