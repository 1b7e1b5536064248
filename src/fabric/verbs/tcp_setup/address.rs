//! What each side tells the other of its queue pair, and the attributes that follow from the two.
//! No I/O. docs/internals/protocol.md describes the bytes.

use zerocopy::little_endian::{U16, U32};
use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout};

use crate::fabric::verbs::{RETRIES, sys};

pub const ADDRESS_LEN: usize = size_of::<Address>();

pub const INFINIBAND: u8 = 1;
pub const ETHERNET: u8 = 2;
/// The bit of a P_Key that marks a full member of the partition.
pub const FULL_MEMBER: u16 = 0x8000;
/// Queue pair and sequence numbers have 24 bits.
pub const NUMBER_MASK: u32 = 0xff_ffff;
/// In place of the LID, which Ethernet does not use: the queue pair has [options](super::options).
pub const HAS_OPTIONS: u16 = 0xecec;
/// 0.64 ms. Credits promise a receive for every send, so it is never used.
const RNR_TIMER: u8 = 12;

#[derive(Clone, Copy, Debug, Default, PartialEq, FromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(C)]
pub struct Address {
    pub link_layer: u8,
    /// 1 or 2 on Ethernet, and else 0.
    pub roce_version: u8,
    /// The port's place among the sender's. Ports in the same place are usually on the same network.
    pub rail: u8,
    /// Whether the port takes only packets with a global header.
    pub needs_global_header: u8,
    pub pair_number: U32,
    /// Random, so that a late packet for an earlier pair of this number is not taken.
    pub first_sequence: U32,
    pub lid: U16,
    pub pkey: U16,
    /// In bytes.
    pub mtu: U16,
    /// Of these two, the caller's hold for both directions.
    pub service_level: u8,
    pub traffic_class: u8,
    pub gid: [u8; 16],
}

impl Address {
    pub fn kind(&self) -> &'static str {
        match (self.link_layer, self.roce_version) {
            (INFINIBAND, _) => "InfiniBand",
            (_, 1) => "RoCE v1",
            _ => "RoCE v2",
        }
    }

    pub fn has_options(&self) -> bool {
        self.link_layer == ETHERNET && self.lid == HAS_OPTIONS
    }

    /// Reads the start of a greeting's data, and returns the rest too.
    pub fn parse(data: &[u8]) -> Result<(Self, &[u8]), String> {
        let is_valid = |(it, _): &(Self, _)| {
            matches!((it.link_layer, it.roce_version), (INFINIBAND, 0) | (ETHERNET, 1 | 2))
                // Pairs 0 and 1 belong to the subnet's management, and the last number to multicast.
                && (2..NUMBER_MASK).contains(&it.pair_number.get())
                && it.first_sequence.get() <= NUMBER_MASK
                && (it.link_layer == ETHERNET || (1..0xc000).contains(&it.lid.get()))
                && mtu_code(it.mtu.get()).is_some()
                && it.service_level < 16
        };
        let address = Self::read_from_prefix(data).ok().filter(is_valid);
        address.ok_or_else(|| "a malformed queue pair address".into())
    }

    /// Checks that two ports can talk. The text reads the same on both nodes.
    pub fn check(caller: &Self, called: &Self) -> Result<(), String> {
        let (one, other) = (caller.pkey.get(), called.pkey.get());
        if caller.kind() != called.kind() {
            let (one, other) = (caller.kind(), called.kind());
            Err(format!("the caller's port has {one} and the other {other}; set devices"))
        } else if caller.link_layer == INFINIBAND && caller.gid[..8] != called.gid[..8] {
            Err("the ports are in different InfiniBand subnets, and setup = \"tcp\" cannot cross a \
                 router; set devices, or remove setup".into())
        } else if (one ^ other) & !FULL_MEMBER != 0 {
            Err(format!("the ports are in the partitions {one:#06x} and {other:#06x}; set pkey"))
        } else if (one | other) & FULL_MEMBER == 0 {
            Err(format!("neither port is a full member of partition {one:#06x}; make one so"))
        } else {
            Ok(())
        }
    }
}

/// Whether a greeting's data starts with the address of a queue pair that has options.
pub fn has_options(data: &[u8]) -> bool {
    Address::parse(data).is_ok_and(|(address, _)| address.has_options())
}

fn mtu_code(bytes: u16) -> Option<sys::ibv_mtu> {
    (sys::IBV_MTU_256..=sys::IBV_MTU_4096).find(|&code| sys::mtu_bytes(code) == Some(bytes))
}

/// Our end of a connection: its address, and the numbers that mean something only here.
#[derive(Clone, Copy, Debug, Default)]
pub struct Local {
    pub address: Address,
    pub port: u8,
    pub gid_index: u8,
    pub pkey_index: u16,
}

/// The arguments of one `ibv_modify_qp`: attributes, and the mask that names them.
pub type Step = (sys::ibv_qp_attr, u32);

impl Local {
    /// After this step the pair takes receives.
    pub fn init(&self, remote_write: bool) -> Step {
        let attr = sys::ibv_qp_attr {
            qp_state: sys::IBV_QPS_INIT,
            port_num: self.port,
            pkey_index: self.pkey_index,
            qp_access_flags: if remote_write { sys::IBV_ACCESS_REMOTE_WRITE } else { 0 },
            ..Default::default()
        };
        let mask = sys::IBV_QP_PORT | sys::IBV_QP_PKEY_INDEX | sys::IBV_QP_ACCESS_FLAGS;
        (attr, sys::IBV_QP_STATE | mask)
    }

    pub fn path_mtu(&self, remote: &Address) -> u16 {
        self.address.mtu.get().min(remote.mtu.get())
    }

    /// `caller` is ours or `remote`, whichever made the call.
    pub fn ready_to_receive(&self, remote: &Address, caller: &Address) -> Step {
        let own = &self.address;
        let is_global =
            own.link_layer == ETHERNET || own.needs_global_header | remote.needs_global_header != 0;
        let global = sys::ibv_global_route {
            dgid: sys::ibv_gid { raw: remote.gid },
            sgid_index: self.gid_index,
            hop_limit: u8::MAX,
            traffic_class: caller.traffic_class,
            flow_label: 0,
        };
        let attr = sys::ibv_qp_attr {
            qp_state: sys::IBV_QPS_RTR,
            ah_attr: sys::ibv_ah_attr {
                grh: if is_global { global } else { Default::default() },
                is_global: is_global.into(),
                dlid: remote.lid.get(),
                sl: caller.service_level,
                port_num: self.port,
                src_path_bits: 0,
                static_rate: 0,
            },
            path_mtu: mtu_code(self.path_mtu(remote)).unwrap_or(sys::IBV_MTU_256),
            dest_qp_num: remote.pair_number.get(),
            rq_psn: remote.first_sequence.get(),
            max_dest_rd_atomic: 0,
            min_rnr_timer: RNR_TIMER,
            ..Default::default()
        };
        let path =
            sys::IBV_QP_AV | sys::IBV_QP_PATH_MTU | sys::IBV_QP_DEST_QPN | sys::IBV_QP_RQ_PSN;
        (
            attr,
            sys::IBV_QP_STATE | path | sys::IBV_QP_MAX_DEST_RD_ATOMIC | sys::IBV_QP_MIN_RNR_TIMER,
        )
    }

    pub fn ready_to_send(&self, ack_timeout: u8) -> Step {
        let attr = sys::ibv_qp_attr {
            qp_state: sys::IBV_QPS_RTS,
            sq_psn: self.address.first_sequence.get(),
            timeout: ack_timeout,
            retry_cnt: RETRIES,
            rnr_retry: 0,
            max_rd_atomic: 0,
            ..Default::default()
        };
        let retries = sys::IBV_QP_TIMEOUT | sys::IBV_QP_RETRY_CNT | sys::IBV_QP_RNR_RETRY;
        (attr, sys::IBV_QP_STATE | sys::IBV_QP_SQ_PSN | retries | sys::IBV_QP_MAX_QP_RD_ATOMIC)
    }
}
