//! Where the programs and the guest image are on the machine that runs the lab.

use std::env;
use std::path::{Path, PathBuf};
use std::process::{Command, ExitCode, Stdio};

use anyhow::{Context, Result, ensure};

/// The path of a binary that cargo built with the same profile as the running one.
pub fn built(name: &str) -> Result<PathBuf> {
    let mut directory = env::current_exe()?;
    directory.pop();
    if directory.ends_with("deps") {
        directory.pop();
    }
    let path = directory.join(name);
    ensure!(path.is_file(), "{} is missing: run `cargo build --workspace` first", path.display());
    Ok(path)
}

/// Ends a `main`: an error is printed on one line, with its causes.
pub fn exit_code(result: Result<()>) -> ExitCode {
    let Err(error) = result else { return ExitCode::SUCCESS };
    eprintln!("error: {error:#}");
    ExitCode::FAILURE
}

/// The directory of the guest image, which is built on first use.
pub(crate) fn image() -> Result<PathBuf> {
    Ok(run_script("image", &[])?.trim_end().into())
}

/// The directory of the servers that namespaces run, which are fetched on first use.
pub(crate) fn servers() -> Result<String> {
    Ok(run_script("servers", &[])?.trim_end().into())
}

/// The rival of the benchmark.
pub struct WireGuardGo {
    pub program: String,
    pub version: String,
}

/// It is fetched on first use.
pub fn wireguard_go() -> Result<WireGuardGo> {
    let printed = run_script("wireguard-go", &[])?;
    let (program, version) = printed.trim_end().rsplit_once(' ').context("no version")?;
    Ok(WireGuardGo { program: program.into(), version: version.into() })
}

/// A release of Debian whose kernel is older than the guests' usual one.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, clap::ValueEnum)]
pub enum OldSystem {
    #[value(name = "6.1")]
    Bookworm,
    #[value(name = "5.10")]
    Bullseye,
}

impl OldSystem {
    pub const ALL: [Self; 2] = [Self::Bookworm, Self::Bullseye];

    pub fn kernel(self) -> &'static str {
        if self == Self::Bookworm { "6.1" } else { "5.10" }
    }

    /// Where `scripts/lib/old-system` keeps its parts, which are fetched on first use.
    pub fn directory(self) -> Result<PathBuf> {
        Ok(run_script("old-system", &[&format!("{self:?}").to_lowercase()])?.trim_end().into())
    }
}

/// A released version of rctun, built from the repository's history.
pub struct Release {
    /// The name of its binary.
    pub program: String,
    directory: PathBuf,
}

impl Release {
    /// What the name of its binary starts with.
    pub(crate) const PREFIX: &'static str = "rctun-";

    /// Those that `scripts/lib/releases` lists, which are built on first use.
    pub fn all() -> Result<Vec<Self>> {
        let release = |directory: &str| {
            let (_, name) = directory.rsplit_once('/').context("not a release's directory")?;
            Ok(Self { program: name.into(), directory: directory.into() })
        };
        run_script("releases", &[])?.lines().map(release).collect()
    }

    /// Where its binary is, or `release.deb` or `release.rpm`.
    pub fn path(&self, file: &str) -> PathBuf {
        self.directory.join(file)
    }
}

/// Runs one of `scripts/lib`, and gives what it printed.
fn run_script(name: &str, arguments: &[&str]) -> Result<String> {
    let script = Path::new(env!("CARGO_MANIFEST_DIR")).join("../scripts/lib").join(name);
    output(Command::new(script).args(arguments).stderr(Stdio::inherit()))
}

/// Runs a command outside the lab to its end, and gives what it printed.
pub(crate) fn output(command: &mut Command) -> Result<String> {
    let output = command.output().with_context(|| format!("cannot run {command:?}"))?;
    ensure!(
        output.status.success(),
        "{command:?} failed: {}",
        String::from_utf8_lossy(&output.stderr)
    );
    Ok(String::from_utf8(output.stdout)?)
}

/// The search path of root, which an ordinary user's lacks on Debian.
pub(crate) const SYSTEM_PATH: &str = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin";
