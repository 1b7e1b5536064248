//! What the config says of how connections are made.

use std::fmt;
use std::str::FromStr;

use ipnet::IpNet;
use serde::{Deserialize, Serialize};

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct FabricSettings {
    /// The traffic class.
    pub tos: Option<u8>,
    /// A send is repeated after 4.096 µs times two to this power.
    pub ack_timeout: u8,
    /// Whether peers may be given memory to write to.
    pub remote_write: bool,
    #[serde(flatten)]
    pub ports: PortSettings,
}

impl FabricSettings {
    /// About 0.54 s. With the seven retries, a dead path fails a send after 4 s or more.
    pub const ACK_TIMEOUT: u8 = 17;
}

impl Default for FabricSettings {
    fn default() -> Self {
        let ports = PortSettings::default();
        Self { tos: None, ack_timeout: Self::ACK_TIMEOUT, remote_write: false, ports }
    }
}

/// What rdma_cm would find out by itself, for connections that are set up without it.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct PortSettings {
    /// Empty means the fastest active ports.
    pub devices: Vec<PortName>,
    /// Only GIDs in one of these are used. Empty means any.
    #[serde(default)]
    pub gid_subnets: Vec<IpNet>,
    /// The partition, without the membership bit.
    pub pkey: Option<u16>,
    /// On RoCE, zero stands for the level that goes with the traffic class.
    pub service_level: u8,
    /// An upper bound, in bytes.
    pub path_mtu: Option<u16>,
}

/// A port of an RDMA device, as a user names it.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(into = "String", try_from = "String")]
pub enum PortName {
    /// The device's name, and the port's number.
    Named(String, u8),
    Guid(u64),
}

impl FromStr for PortName {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let hex = |digits: &str| {
            let is_hex = digits.len() == 16 && digits.bytes().all(|it| it.is_ascii_hexdigit());
            u64::from_str_radix(digits, 16).ok().filter(|_| is_hex)
        };
        // ibstat prints a GUID in the first form, and sysfs in the second.
        let guid = hex(text.strip_prefix("0x").unwrap_or(&text.replace(':', "")));
        let (device, port) = text.split_once(':').unwrap_or((text, "1"));
        let is_name = (1..64).contains(&device.len())
            && !device.starts_with("0x")
            && device.chars().all(|c| c.is_ascii_alphanumeric() || "-_.".contains(c));
        match (guid, port.parse()) {
            (Some(guid), _) => Ok(Self::Guid(guid)),
            (None, Ok(port @ 1..)) if is_name => Ok(Self::Named(device.into(), port)),
            _ => Err(format!(
                "{text:?} is neither a device with an optional port, like \"mlx5_0:1\", nor a \
                 port GUID, like \"0x0002c90300a1b2c3\""
            )),
        }
    }
}

impl fmt::Display for PortName {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Named(device, port) => write!(f, "{device}:{port}"),
            Self::Guid(guid) => write!(f, "{guid:#018x}"),
        }
    }
}

impl From<PortName> for String {
    fn from(name: PortName) -> Self {
        name.to_string()
    }
}

impl TryFrom<String> for PortName {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        text.parse()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_port_is_named_as_the_usual_tools_print_it() {
        for (text, shown) in [
            ("mlx5_0:2", "mlx5_0:2"),
            ("ibp4s0", "ibp4s0:1"),
            ("0x0002C90300a1b2c3", "0x0002c90300a1b2c3"),
            ("0002:c903:00a1:b2c3", "0x0002c90300a1b2c3"),
        ] {
            assert_eq!(text.parse::<PortName>().unwrap().to_string(), shown);
        }
        for wrong in ["", ":1", "mlx5_0:0", "mlx5_0:256", "mlx5_0/1", "../x", "0x0002c9", "a:1:2"] {
            assert!(wrong.parse::<PortName>().is_err(), "{wrong}");
        }
    }
}
