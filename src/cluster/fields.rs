//! A [`Member`] as bytes: fields, each a type, a length and a value.

use std::cmp::Reverse;
use std::net::IpAddr;

use bytes::{Buf, BufMut};
use ipnet::IpNet;

use super::limits::{MAX_ADDRESSES, MAX_FIELDS, MAX_FORGOTTEN, MAX_GROUPS};
use super::member::Member;
use super::wire::{Malformed, get_address, get_list, get_sized, put_address, put_sized};
use crate::config::{Encrypt, Fingerprint};
use crate::link::control::parse_version;
use crate::routing::FloatingClaim;

const NAME: u8 = 1;
const ADDRESSES: u8 = 2;
const ENDPOINTS: u8 = 3;
const PORTS: u8 = 4;
const ADVERTISE: u8 = 5;
const FLOATING: u8 = 6;
const GROUPS: u8 = 7;
const SERIAL: u8 = 8;
const JOIN_DIGEST: u8 = 9;
const YIELDED: u8 = 10;
const ENCRYPT: u8 = 11;
const KEY_FINGERPRINTS: u8 = 12;
const VERSION: u8 = 13;
const CIPHERS: u8 = 14;
const FORGOTTEN: u8 = 15;

/// A field's type and length.
const FIELD_HEADER: usize = 3;
const ENCRYPT_CODES: [(Encrypt, u8); 3] =
    [(Encrypt::Off, 0), (Encrypt::Prefer, 1), (Encrypt::Require, 2)];

/// `member` has passed its check, so only the fields from its version on can lack room.
pub fn encode(member: &Member) -> Vec<u8> {
    let addresses = |list: &[IpAddr]| encode_list(list, |value, &ip| put_address(value, ip));
    let advertise = encode_list(&member.advertise, |value, prefix| {
        put_address(value, prefix.addr());
        value.put_u8(prefix.prefix_len());
    });
    let floating = encode_list(&member.floating, |value, claim| {
        put_address(value, claim.address);
        value.put_u64(claim.stamp);
    });
    let yielded = address_bits(&member.addresses, |address| member.yielded.contains(&address));
    let encrypt = ENCRYPT_CODES.iter().find(|&&(encrypt, _)| Some(encrypt) == member.encrypt);
    let fingerprints = Fingerprint::encode_list(&member.key_fingerprints);
    let groups = member.groups.as_deref().filter(|groups| groups.len() <= MAX_GROUPS);
    let unless_empty = |value: Vec<u8>| (!value.is_empty()).then_some(value);
    let values = [
        (NAME, unless_empty(member.name.clone().into_bytes())),
        (ADDRESSES, unless_empty(addresses(&member.addresses))),
        (ENDPOINTS, unless_empty(addresses(&member.endpoints))),
        (PORTS, Some([member.port, member.tcp_port].map(u16::to_be_bytes).concat())),
        (ADVERTISE, unless_empty(advertise)),
        (FLOATING, unless_empty(floating)),
        (SERIAL, member.serial.map(|serial| serial.to_be_bytes().into())),
        (JOIN_DIGEST, (member.join_digest != 0).then(|| member.join_digest.to_be_bytes().into())),
        (YIELDED, (yielded != 0).then(|| vec![yielded])),
        (ENCRYPT, encrypt.map(|&(_, code)| vec![code])),
        (KEY_FINGERPRINTS, unless_empty(fingerprints)),
        (VERSION, member.version.clone().map(String::into_bytes)),
        (CIPHERS, member.ciphers.map(|bits| bits.to_be_bytes().into())),
        (FORGOTTEN, unless_empty(addresses(&member.forgotten))),
        (GROUPS, groups.map(addresses)),
    ];
    let mut fields = Vec::new();
    for (kind, value) in values {
        if let Some(value) = value
            && fields.len() + FIELD_HEADER + value.len() <= MAX_FIELDS
        {
            fields.put_u8(kind);
            put_sized(&mut fields, &value);
        }
    }
    fields
}

fn encode_list<T>(list: &[T], put: impl Fn(&mut Vec<u8>, &T)) -> Vec<u8> {
    let mut value = Vec::new();
    for item in list {
        put(&mut value, item);
    }
    value
}

/// Skips fields of an unknown type, and invalid values of the types after [`GROUPS`].
pub fn parse(run: u64, mut fields: &[u8]) -> Result<Member, Malformed> {
    if fields.len() > MAX_FIELDS {
        return Err(Malformed);
    }
    let mut member = Member { run, ..Member::default() };
    let mut yielded = 0;
    while let Ok(kind) = fields.try_get_u8() {
        let mut value = get_sized(&mut fields)?;
        match kind {
            NAME => member.name = str::from_utf8(value).map_err(|_| Malformed)?.into(),
            ADDRESSES => member.addresses = get_list(value, get_address)?,
            ENDPOINTS => member.endpoints = get_list(value, get_address)?,
            PORTS => {
                member.port = value.try_get_u16()?;
                member.tcp_port = value.try_get_u16()?;
            }
            ADVERTISE => member.advertise = get_list(value, get_prefix)?,
            FLOATING => member.floating = get_list(value, get_floating)?,
            GROUPS => member.groups = Some(get_list(value, get_address)?),
            SERIAL => member.serial = value.try_into().ok().map(u64::from_be_bytes),
            JOIN_DIGEST => member.join_digest = value.try_into().map_or(0, u32::from_be_bytes),
            YIELDED => yielded = value.try_into().map_or(0, u8::from_be_bytes),
            ENCRYPT => {
                let known = ENCRYPT_CODES.iter().find(|&&(_, code)| value == [code]);
                member.encrypt = known.map(|&(encrypt, _)| encrypt);
            }
            KEY_FINGERPRINTS => {
                member.key_fingerprints = Fingerprint::parse_list(value).unwrap_or_default();
            }
            VERSION => member.version = parse_version(value),
            CIPHERS => member.ciphers = value.try_into().ok().map(u32::from_be_bytes),
            FORGOTTEN => {
                let list = get_list(value, get_address).ok();
                member.forgotten = list.filter(|it| it.len() <= MAX_FORGOTTEN).unwrap_or_default();
            }
            _ => {}
        }
    }
    member.check().map_err(|_| Malformed)?;
    member.groups.take_if(|groups| groups.len() > MAX_GROUPS);
    member.floating.sort_by_key(|claim| (claim.address, Reverse(claim.stamp)));
    member.floating.dedup_by_key(|claim| claim.address);
    member.yielded = select_addresses(&member.addresses, yielded);
    Ok(member)
}

/// A bit for each of a member's addresses that `is_set`. The first address has the lowest.
pub(super) fn address_bits(addresses: &[IpAddr], is_set: impl Fn(IpAddr) -> bool) -> u8 {
    const { assert!(MAX_ADDRESSES <= 8) };
    addresses.iter().rev().fold(0, |bits, &address| bits << 1 | u8::from(is_set(address)))
}

/// The reverse of [`address_bits`].
pub(super) fn select_addresses(addresses: &[IpAddr], bits: u8) -> Vec<IpAddr> {
    let selected = addresses.iter().enumerate().filter(|(index, _)| bits >> index & 1 == 1);
    selected.map(|(_, &address)| address).collect()
}

fn get_prefix(data: &mut &[u8]) -> Result<IpNet, Malformed> {
    IpNet::new(get_address(data)?, data.try_get_u8()?).map_err(|_| Malformed)
}

fn get_floating(data: &mut &[u8]) -> Result<FloatingClaim, Malformed> {
    Ok(FloatingClaim { address: get_address(data)?, stamp: data.try_get_u64()? })
}
