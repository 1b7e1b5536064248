//! The packages as files: what they hold, and where they run.

use anyhow::Result;
use rctun_lab::OldSystem;

use crate::harness::{Standalone, standalone};
use crate::operator::{locally, package};
use crate::support::mentions_all;

pub const TESTS: &[Standalone] =
    standalone![both_hold_the_same_working_files, the_rpm_installs_and_runs_on_an_older_system];

fn both_hold_the_same_working_files() -> Result<()> {
    let folder = tempfile::tempdir()?;
    let run = |script| locally(folder.path(), script);
    package(folder.path(), "deb rpm")?;
    run("dpkg-deb -x ./*.deb deb && mkdir rpm && rpm2archive - <./*.rpm | tar -xz -C rpm")?;
    run("diff -r -x zsh deb rpm && diff deb/usr/share/zsh/*/_rctun rpm/usr/share/zsh/*/_rctun")?;
    let libraries = ["libibverbs", "librdmacm", "rdma-core"];
    mentions_all(&run("rpm -qpR ./*.rpm")?, &libraries)?;
    let depends = run("dpkg-deb -f ./*.deb Depends")?;
    mentions_all(&depends, &libraries)?;
    mentions_all(&depends, &["ibverbs-providers"])?;

    run("cd deb/usr/share; bash -n bash-completion/*/rctun; zsh -n zsh/*/_rctun")?;
    let completed = run("fish -N -c 'source deb/usr/share/fish/*/*; complete -C \"rctun doc\"'")?;
    mentions_all(&completed, &["doctor"])?;
    run("find deb/usr/share/man -type f | xargs -n 1 mandoc -Tlint -Werror >&2")?;
    mentions_all(&run("zcat deb/usr/share/man/man8/rctun.8.gz")?, &["EXIT STATUS", "doctor"])?;
    mentions_all(&run("zcat deb/usr/share/man/man5/rctun.toml.5.gz")?, &["[tuning]", "keepalive"])
}

/// The root is Debian 11's, with glibc 2.31 and rdma-core 33. It has no database of packages and no
/// systemd, so rpm checks no dependencies and runs no scripts.
fn the_rpm_installs_and_runs_on_an_older_system() -> Result<()> {
    let folder = tempfile::tempdir()?;
    let run = |script: &str| locally(folder.path(), script);
    run(r#""$CHECKOUT/scripts/package" --output ."#)?;
    mentions_all(
        &run("dpkg-deb -f ./*.deb Depends")?,
        &["libc6 (>= 2.28)", "libibverbs1 (>= 28)"],
    )?;
    let libraries = OldSystem::Bullseye.directory()?.join("root.tar");
    run(&format!("mkdir root; tar -x -C root -f '{}'", libraries.display()))?;
    let rpm = r#"rpm --root "$PWD/root" --dbpath /rpmdb --nodeps --noscripts"#;
    run(&format!("{rpm} --install ./*.rpm; {rpm} --verify rctun"))?;
    let example = "/usr/share/doc/rctun/examples/rct0.toml";
    let check = format!("LD_BIND_NOW=1 chroot root /usr/bin/rctun check {example}");
    mentions_all(&run(&check)?, &["is valid"])?;
    run(&format!("{rpm} --erase rctun; test ! -e root/usr/bin/rctun")).map(drop)
}
