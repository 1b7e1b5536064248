//! A host that is a QEMU guest.

use std::fs::{self, File};
use std::io;
use std::net::Shutdown;
use std::os::unix::net::UnixStream;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};
use std::sync::Mutex;
use std::thread;
use std::time::Instant;

use anyhow::{Context, Result};
use command_fds::CommandFdExt;
use nix::sys::termios::{SetArg, cfmakeraw, tcgetattr, tcsetattr};
use serde_json::json;

use crate::agent::client::Client;
use crate::plan::Plan;
use crate::programs::{self, SYSTEM_PATH, built};
use crate::qmp::Qmp;
use crate::wires::Plugs;
use crate::{eventually, tsc};

/// Runs its arguments until standard input closes, then removes the directory `$0`.
const LIFELINE: &str = r#""$@" & read -r _; kill -9 $!; wait; rm -rf "$0""#;

pub(crate) struct Guest {
    pub started: Instant,
    directory: PathBuf,
    lifeline: Child,
    agent_socket: Mutex<Option<UnixStream>>,
}

impl Guest {
    /// Starts QEMU, and leaves the guest booting.
    pub fn start(plan: &Plan, plugs: Plugs) -> Result<Self> {
        let image = programs::image()?;
        let boot = plan.kernel.map_or(Ok(image.clone()), |system| system.directory())?;
        let directory = tempfile::Builder::new().prefix("rctun-lab-").tempdir()?;
        make_program_disk(plan, directory.path())?;
        let log =
            File::options().create(true).append(true).open(directory.path().join("console"))?;
        let qemu = image.join("qemu");
        let started = Instant::now();
        let lifeline = Command::new("bash")
            .args(["-c", LIFELINE])
            .arg(directory.path())
            .arg(qemu.join("ld-linux-x86-64.so.2"))
            .arg("--library-path")
            .args([&qemu, &qemu.join("qemu-system-x86_64")])
            .args(machine_options(plan, &image, &boot))
            .args(plugs.options)
            .preserved_fds(plugs.sockets)
            .env("QEMU_MODULE_DIR", &qemu)
            .current_dir(directory.path())
            .stdin(Stdio::piped())
            .stdout(log.try_clone()?)
            .stderr(log)
            // Out of reach of a Ctrl-C, which would end the shell before it has cleaned up.
            .process_group(0)
            .spawn()?;
        let guest =
            Self { started, directory: directory.keep(), lifeline, agent_socket: Mutex::new(None) };
        // An answer shows that QEMU has taken its options.
        guest.qmp().with_context(|| guest.console())?;
        Ok(guest)
    }

    /// Waits for the guest to boot. Whatever still used the previous connection gets errors.
    pub fn connect(&self) -> Result<Client> {
        let mut socket = self.agent_socket.lock().unwrap();
        if let Some(previous) = socket.take() {
            previous.shutdown(Shutdown::Both)?;
        }
        let socket = socket.insert(self.open("agent")?);
        Client::greet(socket.try_clone()?, socket.try_clone()?).with_context(|| self.console())
    }

    pub fn qmp(&self) -> Result<Qmp> {
        Qmp::new(self.open("qmp")?)
    }

    pub fn set_link(&self, wire: u8, up: bool) -> Result<()> {
        let arguments = json!({"name": format!("nic{wire}"), "up": up});
        self.qmp()?.execute("set_link", &arguments)
    }

    /// What QEMU and the guest's kernel have printed.
    pub fn console(&self) -> String {
        let bytes = fs::read(self.directory.join("console")).unwrap_or_default();
        String::from_utf8_lossy(&bytes).into_owned()
    }

    /// Joins this process's terminal to the guest's `/dev/hvc0` while `session` runs.
    pub fn with_terminal(&self, session: impl FnOnce() -> Result<()>) -> Result<()> {
        let mut screen = self.open("terminal")?;
        let mut keyboard = screen.try_clone()?;
        let usual = tcgetattr(io::stdin()).context("a shell needs a terminal")?;
        let mut raw = usual.clone();
        cfmakeraw(&mut raw);
        tcsetattr(io::stdin(), SetArg::TCSANOW, &raw)?;
        // Standard error, because it is not buffered.
        thread::spawn(move || io::copy(&mut screen, &mut io::stderr()));
        thread::spawn(move || io::copy(&mut io::stdin(), &mut keyboard));
        let result = session();
        tcsetattr(io::stdin(), SetArg::TCSANOW, &usual)?;
        result
    }

    fn open(&self, socket: &str) -> Result<UnixStream> {
        let path = self.directory.join(socket);
        eventually("QEMU to listen", || Ok(UnixStream::connect(&path)?))
    }
}

impl Drop for Guest {
    fn drop(&mut self) {
        // Waiting closes its standard input first.
        let _ = self.lifeline.wait();
    }
}

/// A second disk carries the programs in, so that a new build needs no new image.
fn make_program_disk(plan: &Plan, directory: &Path) -> Result<()> {
    let tree = tempfile::tempdir_in(directory)?;
    let mut mebibytes = 16;
    for file in plan.files.iter().chain([&built("lab-agent")?]) {
        let copy = tree.path().join(file.file_name().context("not a file")?);
        let bytes =
            fs::copy(file, copy).with_context(|| format!("cannot copy {}", file.display()))?;
        mebibytes += 1 + (bytes >> 19);
    }
    programs::output(
        Command::new("mke2fs")
            .env("PATH", SYSTEM_PATH)
            .args(["-t", "ext4", "-b", "4096", "-O", "^has_journal", "-d"])
            .args([tree.path(), &directory.join("programs")])
            .arg(format!("{mebibytes}M")),
    )?;
    Ok(())
}

/// `boot` has the kernel and its initramfs.
fn machine_options(plan: &Plan, image: &Path, boot: &Path) -> Vec<String> {
    // With a thread each, one emulated processor can go on running code that another has rewritten.
    // Linux rewrites itself whenever a static key flips, and then dies of a stale int3.
    // Emulated, the string instructions that the two flags advertise are slower than a loop.
    let processor = match has_kvm() {
        true => "-accel kvm -cpu host",
        false => "-accel tcg,thread=single -cpu max,-erms,-fsrm",
    };
    let init = match plan.systemd {
        true => "/sbin/init",
        false => "/sbin/quick-init",
    };
    let fixed = format!(
        "{processor} -smp {} -m 2048 -nodefaults -no-user-config -display none \
         -serial stdio -qmp unix:qmp,server=on,wait=off -device virtio-serial-pci \
         -chardev socket,id=agent,path=agent,server=on,wait=off \
         -device virtserialport,chardev=agent,name=agent \
         -chardev socket,id=terminal,path=terminal,server=on,wait=off \
         -device virtconsole,chardev=terminal",
        plan.cpus
    );
    let (image, boot) = (image.display(), boot.display());
    // With norandmaps a program is always at the same address, so QEMU translates it only once.
    // Asking ACPI for the cards' interrupts would take half a second each.
    let with_paths = [
        ("-L", format!("{image}/qemu")),
        ("-kernel", format!("{boot}/vmlinux")),
        ("-initrd", format!("{boot}/initramfs")),
        ("-drive", format!("file={image}/root.ext4,format=raw,if=virtio,snapshot=on")),
        ("-drive", "file=programs,format=raw,if=virtio,readonly=on".into()),
        (
            "-append",
            format!(
                "console=ttyS0 quiet loglevel=5 mitigations=off net.ifnames=0 no_timer_check \
                 cryptomgr.notests tsc=reliable tsc_early_khz={} norandmaps acpi=noirq \
                 lab_init={init}",
                *tsc::KILOHERTZ
            ),
        ),
    ];
    let with_paths = with_paths.into_iter().flat_map(|(option, value)| [option.into(), value]);
    let numa = match plan.cpus {
        2 => {
            "-object memory-backend-ram,id=m0,size=1G -numa node,memdev=m0,cpus=0 \
              -object memory-backend-ram,id=m1,size=1G -numa node,memdev=m1,cpus=1"
        }
        _ => "",
    };
    fixed.split(' ').chain(numa.split_whitespace()).map(String::from).chain(with_paths).collect()
}

/// Some virtual machines offer a /dev/kvm that no hardware backs, and it is slower than emulation.
fn has_kvm() -> bool {
    let cpuinfo = fs::read_to_string("/proc/cpuinfo").unwrap_or_default();
    cpuinfo.split_whitespace().any(|flag| flag == "vmx" || flag == "svm")
        && File::options().write(true).open("/dev/kvm").is_ok()
}
