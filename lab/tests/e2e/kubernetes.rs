//! The manifests of `packaging/kubernetes` with the container image, on two guests.
//!
//! Each guest also has a workload: a network namespace that the CNI plugins join to `cni0`, with the
//! settings and the routes of flannel's host-gw.

mod node;

use std::net::Ipv4Addr;

use anyhow::{Result, ensure};
use rctun_lab::traffic::Transfer;
use rctun_lab::{
    Fabric, Host, Output, PATIENCE, Plan, Report, built, eventually, eventually_within, in_parallel,
};
use serde_json::{Value, json};

use self::node::{Pod, object, run_podman};
use crate::harness::{Standalone, standalone};
use crate::operator::{interface, locally, package, with_logs};
use crate::support::{exits_with, mentions_all};

pub const TESTS: &[Standalone] = standalone![from_the_daemon_set_to_its_removal];

const MANIFESTS: &str = include_str!("../../../packaging/kubernetes/rctun.yaml");
const DOWN: &str = include_str!("../../../packaging/kubernetes/down.yaml");
const IN_WORKLOAD: &str = "ip netns exec workload";

fn from_the_daemon_set_to_its_removal() -> Result<()> {
    let folder = tempfile::tempdir()?;
    let files = vec![package(folder.path(), "oci")?, built("rctun")?, built("probe")?];
    let lab = Plan { systemd: true, files, ..Plan::new(Fabric::Rxe) }.start()?;
    let (a, b) = (Pod::new(&lab.hosts[0], MANIFESTS)?, Pod::new(&lab.hosts[1], MANIFESTS)?);

    type Step = fn(&Pod, &Pod) -> Result<()>;
    let steps: [(&str, Step); 8] = [
        ("the start", start),
        ("privileges", the_processes_are_confined),
        ("workloads", workloads_reach_each_other),
        ("a new pod", no_connection_is_lost_to_a_new_pod),
        ("a reload", a_reload_takes_the_new_config_and_key),
        ("a dead node", the_probes_pass_when_the_other_node_is_dead),
        ("a stopped daemon", the_probes_fail_when_the_daemon_is_stopped),
        ("removal", removal_leaves_nothing),
    ];
    for (name, step) in steps {
        step(&a, &b).map_err(|error| with_logs(error, name, &lab.hosts))?;
    }
    lab.hosts.iter().try_for_each(Host::check_kernel)
}

fn new_secret() -> Result<Value> {
    let key = locally(".".as_ref(), r#""$BINARY" genkey"#)?;
    Ok(json!({"kind": "Secret", "metadata": {"name": "rctun"}, "stringData": {"cluster.key": key}}))
}

/// The control socket is on the host, where asking costs less than in the pod.
fn status(pod: &Pod) -> Result<Report> {
    Report::parse(&pod.host.run("rctun status rct0 --json")?)
}

fn passes_its_probes(pod: &Pod) -> Result<()> {
    pod.probe()?.iter().try_for_each(|probe| succeeded(probe).map(drop))
}

fn succeeded(output: &Output) -> Result<&str> {
    ensure!(output.success(), "{output}");
    Ok(&output.stdout)
}

fn await_ready(pod: &Pod) -> Result<()> {
    eventually("the daemon", || status(pod))?;
    eventually("the pod to be ready", || passes_its_probes(pod))
}

/// Waits until the pod's metrics, as `scraper` gets them, have all these `lines`.
fn await_metrics(scraper: &Host, pod: &Pod, lines: &[&str]) -> Result<()> {
    let url = format!("http://{}:{}/metrics", pod.host.address(0), pod.port("metrics")?);
    eventually("the metrics", || {
        mentions_all(&scraper.run(&format!("busybox wget -qO- {url}"))?, lines)
    })
}

/// The guests' ports take the ConfigMap's name for them, so that it serves as it stands.
fn start(a: &Pod, b: &Pod) -> Result<()> {
    let objects = [object(MANIFESTS, "ConfigMap")?, new_secret()?];
    in_parallel([a, b], |pod| {
        pod.host.run("ip link set eth0 name ib0")?;
        run_podman(pod.host, "load --input /opt/lab/*.oci.tar")?;
        objects.iter().try_for_each(|it| pod.project(it))?;
        pod.start()?;
        await_ready(pod)
    })?;
    succeeded(&a.exec("rctun", "rctun wait rct0 --peer b")?)?;
    let prints = |command, words: &[&str]| {
        eventually(command, || mentions_all(succeeded(&a.exec("rctun", command)?)?, words))
    };
    prints("rctun ping --all", &["rxe0"])?;
    prints("rctun doctor", &["0 problems, 0 warnings"])?;
    status(a)?.peer("b")?.expect("/encrypted", true)?;
    await_metrics(b.host, a, &[r#"rctun_peer_up{interface="rct0",peer="b"} 1"#])
}

fn the_processes_are_confined(a: &Pod, _: &Pod) -> Result<()> {
    const NET_ADMIN_AND_IPC_LOCK: u64 = 1 << 12 | 1 << 14;
    for (container, capabilities) in [("rctun", NET_ADMIN_AND_IPC_LOCK), ("metrics", 0)] {
        let process = format!("/proc/{}", a.pid(container)?);
        let status = a.host.run(&format!("cat {process}/status"))?;
        let sets = ["CapEff", "CapBnd"].map(|set| format!("{set}:\t{capabilities:016x}"));
        mentions_all(&status, &["Name:\trctun", &sets[0], &sets[1], "NoNewPrivs:\t1"])?;
        ensure!(!status.contains("Uid:\t0") && !status.contains("Gid:\t0"), "{status}");
        a.host.run(&format!("grep -E 'Max locked memory +8388608 +8388608' {process}/limits"))?;
        let written = exits_with(a.host, &format!("touch {process}/root/file"), 1)?;
        mentions_all(&written, &["Read-only file system"])?;
    }
    ensure!(a.host.run("sysctl -n net.ipv6.conf.rct0.accept_ra")? == "0\n");
    Ok(())
}

/// The address of this `index` in the host's /26 for workloads.
fn in_subnet(host: &Host, index: u8) -> Ipv4Addr {
    Ipv4Addr::new(203, 0, 113, 64 * host.number() + index)
}

/// The bridge takes the first address.
fn workload(host: &Host) -> Ipv4Addr {
    in_subnet(host, 2)
}

fn workloads_reach_each_other(a: &Pod, b: &Pod) -> Result<()> {
    let mtu: u32 = a.host.read("cat /sys/class/net/rct0/mtu")?;
    in_parallel([(a.host, b.host), (b.host, a.host)], |(host, other)| {
        let network = json!({
            "cniVersion": "0.3.1", "name": "cbr0", "type": "bridge", "isDefaultGateway": true, "mtu": mtu,
            "ipam": {"type": "host-local", "subnet": format!("{}/26", in_subnet(host, 0))},
        });
        host.put("/run/network.json", network.to_string())?;
        host.run(&format!(
            "ip netns add workload
             CNI_COMMAND=ADD CNI_CONTAINERID=workload CNI_NETNS=/run/netns/workload CNI_IFNAME=eth0 \
                 CNI_PATH=/usr/lib/cni /usr/lib/cni/bridge </run/network.json
             ip route add {}/26 via {} dev rct0",
            in_subnet(other, 0),
            other.tunnel()
        ))
    })?;
    let largest =
        format!("{IN_WORKLOAD} ping -c 1 -W 20 -M do -s {} {}", mtu - 28, workload(b.host));
    eventually("the largest ping", || a.host.run(&largest)).map(drop)
}

/// Runs `change` under a hashed transfer each way between the workloads. Both must arrive whole.
fn under_traffic(a: &Host, b: &Host, change: impl FnOnce() -> Result<()>) -> Result<()> {
    let transfer = |from, to| Transfer::endless_under(IN_WORKLOAD, from, to, workload(to));
    let transfers = [transfer(a, b)?, transfer(b, a)?];
    change()?;
    for transfer in &transfers {
        let before = transfer.bytes_received()?;
        // After a long silence TCP waits up to two minutes before it tries again.
        eventually_within(3 * PATIENCE, "the transfer to go on", || {
            ensure!(transfer.bytes_received()? > before, "it is at {before} bytes");
            Ok(())
        })?;
    }
    transfers.into_iter().try_for_each(Transfer::finish)
}

fn no_connection_is_lost_to_a_new_pod(a: &Pod, b: &Pod) -> Result<()> {
    let before = interface(a.host)?;
    under_traffic(a.host, b.host, || {
        a.delete()?;
        exits_with(a.host, "pgrep -x rctun", 1)?;
        ensure!(interface(a.host)? == before, "without a pod, {before} is {}", interface(a.host)?);
        a.start()?;
        await_ready(a)
    })?;
    ensure!(interface(a.host)? == before, "{before} has become {}", interface(a.host)?);
    Ok(())
}

fn a_reload_takes_the_new_config_and_key(a: &Pod, b: &Pod) -> Result<()> {
    let (mut config, secret) = (object(MANIFESTS, "ConfigMap")?, new_secret()?);
    let file = &mut config["data"]["rct0.toml"];
    *file = file.as_str().map(|it| it.replace("[interface]", "[interface]\nmtu = 9000")).into();
    let keys = |pod| Ok::<_, anyhow::Error>(status(pod)?.at("/key_fingerprints")?.clone());
    let old_keys = keys(a)?;
    in_parallel([a, b], |pod| {
        pod.project(&config).and_then(|()| pod.project(&secret))?;
        await_metrics(pod.host, pod, &[r#"rctun_needs_reload{interface="rct0"} 1"#])?;
        succeeded(&pod.exec("rctun", "rctun reload rct0")?)?;
        await_metrics(pod.host, pod, &[r#"rctun_needs_reload{interface="rct0"} 0"#])
    })?;
    ensure!(keys(a)? != old_keys, "the key is still {old_keys}");
    ensure!(a.host.read::<u32>("cat /sys/class/net/rct0/mtu")? == 9000);
    let ping = format!("{IN_WORKLOAD} ping -c 1 -W 5 {}", workload(b.host));
    eventually("a ping under the new key", || a.host.run(&ping)).map(drop)
}

fn the_probes_pass_when_the_other_node_is_dead(a: &Pod, b: &Pod) -> Result<()> {
    b.host.set_link(0, false)?;
    eventually("the node to be down", || status(a)?.peer("b")?.expect("/state", "down"))?;
    passes_its_probes(a)?;
    let lines =
        [r#"rctun_up{interface="rct0"} 1"#, r#"rctun_peer_up{interface="rct0",peer="b"} 0"#];
    await_metrics(a.host, a, &lines)
}

fn the_probes_fail_when_the_daemon_is_stopped(a: &Pod, _: &Pod) -> Result<()> {
    let pid = a.pid("rctun")?;
    a.host.run(&format!("kill -STOP {pid}"))?;
    for probe in a.probe()? {
        ensure!(probe.code == Some(75), "{probe}");
    }
    await_metrics(a.host, a, &[r#"rctun_up{interface="rct0"} 0"#])?;
    a.host.run(&format!("kill -CONT {pid}")).map(drop)
}

fn removal_leaves_nothing(a: &Pod, _: &Pod) -> Result<()> {
    let leftovers = || {
        a.host.run(
            "ls /sys/class/net; ip route show table all proto 82
             find /run/rctun /var/lib/rctun -mindepth 1",
        )
    };
    a.delete()?;
    let kept = ["rct0\n", "unreachable 198.51.100.0/24", "rct0.state", "rct0.members"];
    mentions_all(&leftovers()?, &kept)?;
    Pod::new(a.host, DOWN)?.start()?;
    let left = leftovers()?;
    ensure!(!left.contains("rct0") && !left.contains("unreachable"), "{left}");
    a.host.run("pgrep -fx 'sleep infinity'").map(drop)
}
