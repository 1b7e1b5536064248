//! A [`Member`] as bytes: fields, each a type, a length and a value.

use std::net::IpAddr;

use bytes::{Buf, BufMut};
use ipnet::IpNet;

use super::limits::{MAX_FIELDS, MAX_GROUPS};
use super::member::{Groups, Member};
use super::wire::{Malformed, get_address, get_list, get_sized, put_address, put_sized};

const NAME: u8 = 1;
const ADDRESSES: u8 = 2;
const ENDPOINTS: u8 = 3;
const PORTS: u8 = 4;
const ADVERTISE: u8 = 5;
const FLOATING: u8 = 6;
const GROUPS: u8 = 7;

/// `member` has passed its check.
pub fn encode(member: &Member) -> Vec<u8> {
    let addresses = |list: &[IpAddr]| encode_list(list, |value, &ip| put_address(value, ip));
    let advertise = encode_list(&member.advertise, |value, prefix| {
        put_address(value, prefix.addr());
        value.put_u8(prefix.prefix_len());
    });
    let floating = encode_list(&member.floating, |value, &(address, claim)| {
        put_address(value, address);
        value.put_u64(claim);
    });
    let values = [
        (NAME, member.name.clone().into_bytes()),
        (ADDRESSES, addresses(&member.addresses)),
        (ENDPOINTS, addresses(&member.endpoints)),
        (PORTS, [member.port, member.tcp_port].map(u16::to_be_bytes).concat()),
        (ADVERTISE, advertise),
        (FLOATING, floating),
    ];
    let mut fields = Vec::new();
    for (kind, value) in values.iter().filter(|(_, value)| !value.is_empty()) {
        fields.put_u8(*kind);
        put_sized(&mut fields, value);
    }
    // Without this field a member gets all groups.
    if let Groups::Only(groups) = &member.groups
        && groups.len() <= MAX_GROUPS
    {
        let without = fields.len();
        fields.put_u8(GROUPS);
        put_sized(&mut fields, &addresses(groups));
        if fields.len() > MAX_FIELDS {
            fields.truncate(without);
        }
    }
    fields
}

fn encode_list<T>(list: &[T], put: impl Fn(&mut Vec<u8>, &T)) -> Vec<u8> {
    let mut value = Vec::new();
    list.iter().for_each(|item| put(&mut value, item));
    value
}

/// Skips fields of an unknown type.
pub fn parse(run: u64, mut fields: &[u8]) -> Result<Member, Malformed> {
    if fields.len() > MAX_FIELDS {
        return Err(Malformed);
    }
    let mut member = Member { run, groups: Groups::All, ..Member::default() };
    while let Ok(kind) = fields.try_get_u8() {
        let mut value = get_sized(&mut fields)?;
        match kind {
            NAME => member.name = str::from_utf8(value).map_err(|_| Malformed)?.into(),
            ADDRESSES => member.addresses = get_list(value, get_address)?,
            ENDPOINTS => member.endpoints = get_list(value, get_address)?,
            PORTS => (member.port, member.tcp_port) = (value.try_get_u16()?, value.try_get_u16()?),
            ADVERTISE => member.advertise = get_list(value, get_prefix)?,
            FLOATING => member.floating = get_list(value, get_claim)?,
            GROUPS => member.groups = Groups::Only(get_list(value, get_address)?),
            _ => {}
        }
    }
    if matches!(&member.groups, Groups::Only(groups) if groups.len() > MAX_GROUPS) {
        member.groups = Groups::All;
    }
    member.check().map_err(|_| Malformed)?;
    Ok(member)
}

fn get_prefix(data: &mut &[u8]) -> Result<IpNet, Malformed> {
    IpNet::new(get_address(data)?, data.try_get_u8()?).map_err(|_| Malformed)
}

fn get_claim(data: &mut &[u8]) -> Result<(IpAddr, u64), Malformed> {
    Ok((get_address(data)?, data.try_get_u64()?))
}
