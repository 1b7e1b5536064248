//! The packages as files: what they hold, and where they run.

use anyhow::{Result, ensure};
use rctun_lab::{OldSystem, Release};

use crate::harness::{Standalone, standalone};
use crate::operator::{locally, package};
use crate::support::mentions_all;

pub const TESTS: &[Standalone] = standalone![
    both_hold_the_same_working_files,
    the_rpm_upgrades_the_release_and_runs_on_an_older_system,
    the_image_is_small_and_has_every_provider,
];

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
/// systemd, so rpm checks no dependencies, and the scripts start and stop nothing.
fn the_rpm_upgrades_the_release_and_runs_on_an_older_system() -> Result<()> {
    let folder = tempfile::tempdir()?;
    let run = |script: &str| locally(folder.path(), script);
    run(r#""$CHECKOUT/scripts/package" --output ."#)?;
    mentions_all(
        &run("dpkg-deb -f ./*.deb Depends")?,
        &["libc6 (>= 2.28)", "libibverbs1 (>= 28)"],
    )?;
    let libraries = OldSystem::Bullseye.directory()?.join("root.tar");
    run(&format!("mkdir root; tar -x -C root -f '{}'", libraries.display()))?;
    run("cp root/usr/lib/klibc/bin/sh root/bin/")?;
    // The scripts look at routes, which must not be this machine's.
    let rpm = r#"unshare --net rpm --root "$PWD/root" --dbpath /rpmdb --nodeps"#;
    for release in Release::all()? {
        let old = release.path("release.rpm");
        run(&format!("{rpm} --install '{}'", old.display()))?;
        run(r#"printf '[interface]\naddress = "198.51.100.1/24"\n' >root/etc/rctun/rct0.toml"#)?;
        run(&format!("{rpm} --upgrade ./*.rpm; {rpm} --verify rctun"))?;
        let inside = "LD_BIND_NOW=1 chroot root /usr/bin/rctun";
        mentions_all(&run(&format!("{inside} check rct0"))?, &["no key", "00-no-key.toml"])?;
        let example = "/usr/share/doc/rctun/examples/rct0.toml";
        let check = format!("{inside} genkey /etc/rctun/cluster.key; {inside} check {example}");
        mentions_all(&run(&check)?, &["is valid"])?;
        run(&format!("{rpm} --erase rctun; test ! -e root/usr/bin/rctun; rm -r root/etc/rctun"))?;
    }
    Ok(())
}

fn the_image_is_small_and_has_every_provider() -> Result<()> {
    let folder = tempfile::tempdir()?;
    let run = |script: &str| locally(folder.path(), script);
    let archive = run(r#""$CHECKOUT/scripts/package" --output . oci"#)?;
    let bytes = std::fs::metadata(archive.trim_end())?.len();
    ensure!(bytes < 10 << 20, "the image has {bytes} bytes");
    let version = run(r#""$BINARY" --version"#)?;
    let name = format!("localhost/{}", version.trim_end().replace(' ', ":"));
    run("mkdir layout; tar -x -C layout -f ./*.oci.tar")?;
    run(&format!("umoci raw unpack --image layout:{name} root"))?;
    ensure!(run("LD_BIND_NOW=1 chroot root rctun --version")? == version);

    run("diff -r /etc/libibverbs.d root/etc/libibverbs.d")?;
    for driver in run("cut -d' ' -f2 root/etc/libibverbs.d/*")?.lines() {
        let provider = run(&format!("cd root; ls usr/lib/*/libibverbs/lib{driver}-rdmav*.so"))?;
        run(&format!("chroot root sh -c '/lib64/ld-linux-* --list /{}'", provider.trim_end()))?;
    }
    run("cd root; ls usr/share/doc/{rctun,libibverbs1,libc6}/copyright")?;
    mentions_all(&run("cat root/var/lib/dpkg/status.d/*")?, &["Package: librdmacm1", "Version: "])
}
