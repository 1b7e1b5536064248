//! Finds out why RDMA cannot work on this host, before librdmacm is asked to try.
//!
//! The library returns ENODEV for every cause, and first waits five seconds for a device node that
//! it cannot open.

use std::fs::{self, File};
use std::io::{self, ErrorKind};
use std::path::Path;

use nix::unistd::{AccessFlags, access};

use super::sys;

/// Checks that some device can be used. The error is the cause and its fix.
pub fn devices() -> Result<(), String> {
    let devices = check_kernel(Path::new("/"))?;
    check_transports(&devices, &sys::with_devices(|device| Some(device.transport_type)))
}

/// Checks that rdma_cm can be used, in the tree at `root`.
pub fn rdma_cm(root: &Path) -> Result<(), String> {
    if !root.join("sys/class/misc/rdma_cm").exists() {
        return Err("the kernel module rdma_ucm is not loaded; run `modprobe rdma_ucm`".into());
    }
    open_node(root, "rdma_cm")
}

/// A warning, if librdmacm would find ibacm. It then asks that for each path, and waits for the
/// answer with no timeout, which takes about 9 s for a peer that runs none.
pub fn ibacm(root: &Path) -> Option<String> {
    let is_open = |name, mode| access(&root.join("run").join(name), mode).is_ok();
    (is_open("ibacm.sock", AccessFlags::W_OK) || is_open("ibacm.port", AccessFlags::R_OK)).then(|| {
        "ibacm can be reached, and while librdmacm waits for it no connection is made or answered; use \
         the shipped unit, which hides it, or run `systemctl disable --now ibacm.socket ibacm`"
            .into()
    })
}

fn open_node(root: &Path, node: &str) -> Result<(), String> {
    let opened =
        File::options().read(true).write(true).open(root.join("dev/infiniband").join(node));
    opened.map(drop).map_err(|error| explain_node(node, &error))
}

/// Returns the devices' names, as a list for a message.
fn check_kernel(root: &Path) -> Result<String, String> {
    let devices = entries(&root.join("sys/class/infiniband")).join(", ");
    if devices.is_empty() {
        return Err(
            "this host has no RDMA device; load the card's driver, or make a software one \
                    with `rdma link add rxe0 type rxe netdev INTERFACE`"
                .into(),
        );
    }
    let mut nodes = entries(&root.join("sys/class/infiniband_verbs"));
    nodes.retain(|node| node.starts_with("uverbs"));
    let none =
        Err(format!("{devices} has no device node; if that lasts, run `modprobe ib_uverbs`"));
    nodes.iter().fold(none, |found, node| found.or_else(|_| open_node(root, node)))?;
    Ok(devices)
}

fn entries(directory: &Path) -> Vec<String> {
    let entries = fs::read_dir(directory).into_iter().flatten().flatten();
    let mut names: Vec<_> = entries.map(|e| e.file_name().to_string_lossy().into_owned()).collect();
    names.sort();
    names
}

fn explain_node(node: &str, error: &io::Error) -> String {
    let fix = match error.kind() {
        ErrorKind::NotFound => "; start udev, or pass /dev/infiniband into the container",
        ErrorKind::PermissionDenied => {
            "; install rdma-core, whose udev rules open it to all users, and allow it in the unit \
             or the container"
        }
        _ => "",
    };
    format!("cannot open /dev/infiniband/{node}: {error}{fix}")
}

fn check_transports(devices: &str, transports: &[sys::ibv_transport_type]) -> Result<(), String> {
    if transports.is_empty() {
        // libibverbs looks for providers only once.
        return Err(format!(
            "libibverbs has no provider for {devices}; install ibverbs-providers (libibverbs on \
             Fedora and RHEL), then restart rctun"
        ));
    }
    if !transports.iter().any(|&t| matches!(t, sys::IBV_TRANSPORT_IB | sys::IBV_TRANSPORT_IWARP)) {
        return Err(format!(
            "there are no reliable connections (RC) on {devices}, as on any EFA or usNIC device; \
             use InfiniBand, RoCE or iWARP, or set transport = \"tcp\""
        ));
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_missing_piece_is_named_until_none_is_left() {
        let root = tempfile::tempdir().unwrap();
        for (complaint, piece) in [
            ("no RDMA device", "sys/class/infiniband/mlx5_0"),
            ("modprobe ib_uverbs", "sys/class/infiniband_verbs/uverbs0"),
            ("/dev/infiniband/uverbs0: No such file", "dev/infiniband/uverbs0"),
            ("modprobe rdma_ucm", "sys/class/misc/rdma_cm"),
            ("/dev/infiniband/rdma_cm: No such file", "dev/infiniband/rdma_cm"),
        ] {
            let error = check_kernel(root.path()).and_then(|_| rdma_cm(root.path())).unwrap_err();
            assert!(error.contains(complaint), "{error}");
            let path = root.path().join(piece);
            fs::create_dir_all(path.parent().unwrap()).unwrap();
            fs::write(path, "").unwrap();
        }
        // One device that opens is enough.
        fs::write(root.path().join("sys/class/infiniband_verbs/uverbs1"), "").unwrap();
        assert_eq!(check_kernel(root.path()).unwrap(), "mlx5_0");
    }

    #[test]
    fn a_device_needs_a_provider_and_reliable_connections() {
        let efa = sys::IBV_TRANSPORT_UNSPECIFIED;
        assert!(check_transports("efa0", &[]).unwrap_err().contains("no provider for efa0"));
        assert!(check_transports("efa0", &[efa]).unwrap_err().contains("(RC) on efa0"));
        assert_eq!(check_transports("efa0, siw0", &[efa, sys::IBV_TRANSPORT_IWARP]), Ok(()));
    }
}
