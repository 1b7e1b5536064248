//! Readers of single values. None converts between types, and each error says what was expected.

use std::collections::HashSet;
use std::fmt::{self, Display};
use std::hash::Hash;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};
use std::ops::RangeInclusive;
use std::str::FromStr;
use std::time::Duration;

use ipnet::IpNet;
use toml::de::DeValue;

use super::error::{nearest, quoted};
use super::{Endpoint, Host};

type Read<T> = Result<T, String>;

pub(super) fn expected(wanted: impl Display, value: &DeValue<'_>) -> String {
    let found = match value {
        DeValue::String(text) => quoted(text),
        DeValue::Integer(number) => number.to_string(),
        DeValue::Float(number) => number.to_string(),
        DeValue::Boolean(flag) => flag.to_string(),
        DeValue::Datetime(_) => "a date or time".to_owned(),
        DeValue::Array(_) => "a list".to_owned(),
        DeValue::Table(_) => "a table".to_owned(),
    };
    format!("expected {wanted}, found {found:.80}")
}

/// As [`expected`], for a type that is written without quotes.
fn expected_bare(wanted: impl Display, value: &DeValue<'_>) -> String {
    expected(format_args!("{wanted}{}", if value.is_str() { " without quotes" } else { "" }), value)
}

pub(super) fn boolean(value: &DeValue<'_>) -> Read<bool> {
    value.as_bool().ok_or_else(|| expected_bare("true or false", value))
}

pub(super) fn integer<T>(range: RangeInclusive<T>) -> impl Fn(&DeValue<'_>) -> Read<T>
where
    T: TryFrom<i64> + PartialOrd + Display,
{
    move |value| {
        let number = value.as_integer();
        let number = number.and_then(|n| i64::from_str_radix(n.as_str(), n.radix()).ok());
        number.and_then(|n| T::try_from(n).ok()).filter(|n| range.contains(n)).ok_or_else(|| {
            let (min, max) = (range.start(), range.end());
            expected_bare(format_args!("a whole number from {min} to {max}"), value)
        })
    }
}

pub(super) fn seconds(range: RangeInclusive<f64>) -> impl Fn(&DeValue<'_>) -> Read<Duration> {
    move |value| {
        let number = match value {
            DeValue::Float(number) => number.as_str().parse().ok(),
            _ => integer(0..=u32::MAX)(value).ok().map(f64::from),
        };
        number.filter(|n| range.contains(n)).map(Duration::from_secs_f64).ok_or_else(|| {
            let (min, max) = (range.start(), range.end());
            expected_bare(format_args!("a number of seconds from {min} to {max}"), value)
        })
    }
}

pub(super) fn choice<T: Copy>(options: &[(&str, T)]) -> impl Fn(&DeValue<'_>) -> Read<T> {
    move |value| {
        let found = options.iter().find(|(word, _)| value.as_str() == Some(word));
        found.map(|(_, meaning)| *meaning).ok_or_else(|| {
            let words: Vec<_> = options.iter().map(|(word, _)| *word).collect();
            let problem = expected(format_args!("\"{}\"", words.join("\" or \"")), value);
            match value.as_str().and_then(|wrong| nearest(wrong, &words)) {
                Some(right) => format!("{problem}; did you mean \"{right}\"?"),
                None => problem,
            }
        })
    }
}

pub(super) fn text<T>(parse: impl Fn(&str) -> Read<T>) -> impl Fn(&DeValue<'_>) -> Read<T> {
    move |value| parse(value.as_str().ok_or_else(|| expected("text in quotes", value))?)
}

/// A list, or one value in place of it.
pub(super) fn list<T>(
    max: usize,
    item: impl Fn(&DeValue<'_>) -> Read<T>,
) -> impl Fn(&DeValue<'_>) -> Read<Vec<T>> {
    move |value| match value {
        DeValue::Array(items) if items.len() > max => {
            Err(format!("has {} entries; the most is {max}", items.len()))
        }
        DeValue::Array(items) => items.iter().map(|value| item(value.get_ref())).collect(),
        _ => Ok(vec![item(value)?]),
    }
}

/// A [`list`] of strings whose parsed values are all different.
pub(super) fn set<T: Display + Eq + Hash>(
    max: usize,
    parse: impl Fn(&str) -> Read<T>,
) -> impl Fn(&DeValue<'_>) -> Read<Vec<T>> {
    let read = list(
        max,
        text(move |text| match text.contains(',') {
            true => Err(format!("{} has a comma; write a list as [\"a\", \"b\"]", quoted(text))),
            false => parse(text),
        }),
    );
    move |value| {
        let items = read(value)?;
        let mut seen = HashSet::new();
        match items.iter().find(|item| !seen.insert(*item)) {
            Some(item) => Err(format!("{item} is listed twice")),
            None => Ok(items),
        }
    }
}

/// Accepts the names that the kernel accepts and that are safe in a file name and a unit name.
pub fn parse_interface_name(name: &str) -> Read<String> {
    let valid = name.len() < libc::IFNAMSIZ
        && name.starts_with(|c: char| c.is_ascii_alphanumeric())
        && name.chars().all(|c| c.is_ascii_alphanumeric() || "-_.".contains(c))
        && !["all", "default", "lo"].contains(&name);
    valid.then(|| name.to_owned()).ok_or_else(|| {
        format!(
            "{} cannot name an interface; use up to 15 letters, digits, '-', '_' and '.', \
             such as \"rct0\"",
            quoted(name)
        )
    })
}

/// The name of an interface that is not ours, which may be any that the kernel accepts.
pub(super) fn other_interface(name: &str) -> Read<String> {
    let is_odd = |c: char| c.is_whitespace() || c.is_control() || "/:".contains(c);
    let is_valid = (1..libc::IFNAMSIZ).contains(&name.len())
        && !name.contains(is_odd)
        && name.parse::<IpAddr>().is_err();
    is_valid
        .then(|| name.into())
        .ok_or_else(|| format!("{} is not the name of an interface, like \"ib0\"", quoted(name)))
}

/// An address with a prefix length, or without one for that address alone.
pub fn parse_prefix(text: &str) -> Read<IpNet> {
    let (address, length) = text.split_once('/').map_or((text, None), |(a, l)| (a, Some(l)));
    // `IpNet`'s own parser takes leading zeros, which other programs read as octal.
    let address = IpAddr::from_str(address).map_err(|_| {
        format!("{} is not an address like \"198.51.100.1/24\" or \"2001:db8::1/64\"", quoted(text))
    })?;
    let host = IpNet::from(address);
    let Some(length) = length else { return Ok(host) };
    digits(length).and_then(|length| IpNet::new(address, length).ok()).ok_or_else(|| {
        format!("{}: the prefix length is a number from 0 to {}", quoted(text), host.prefix_len())
    })
}

fn digits<T: FromStr>(text: &str) -> Option<T> {
    text.parse().ok().filter(|_| text.bytes().all(|byte| byte.is_ascii_digit()))
}

fn unicast(address: IpAddr) -> Read<IpAddr> {
    let plain = address.to_canonical();
    if plain != address {
        Err(format!("{address} is an IPv4 address in IPv6 form; write {plain}"))
    } else if address.is_unspecified() || address.is_multicast() || address == Ipv4Addr::BROADCAST {
        Err(format!("{address} is not the address of one host"))
    } else {
        Ok(address)
    }
}

pub(super) fn interface_address(text: &str) -> Read<IpNet> {
    let prefix = parse_prefix(text)?;
    if unicast(prefix.addr())?.is_loopback() {
        return Err(format!("{prefix} is a loopback address, which peers cannot reach"));
    }
    Ok(prefix)
}

pub(super) fn network(text: &str) -> Read<IpNet> {
    let prefix = parse_prefix(text)?;
    let (host, network) = (IpNet::from(prefix.addr()), prefix.trunc());
    if network != prefix {
        return Err(format!(
            "{prefix} has host bits set; write {host} for that host or {network} for its network"
        ));
    }
    Ok(prefix)
}

pub(super) fn listen_address(text: &str) -> Read<Host> {
    match text.parse::<Endpoint>() {
        Ok(Endpoint { host, port: None }) if host.ip().is_some() => Ok(host),
        Err(needs_zone) if needs_zone.contains("link-local") => Err(needs_zone),
        _ => Err(format!(
            "{} is not one underlay address, like \"192.0.2.1\"; ports are set by port and \
             tcp-port, and without this key rctun listens on every address that can serve",
            quoted(text)
        )),
    }
}

fn is_host_name(text: &str) -> bool {
    let name = text.strip_suffix('.').unwrap_or(text);
    let label = |label: &str| {
        (1..=63).contains(&label.len())
            && !label.starts_with('-')
            && label.chars().all(|c| c.is_ascii_alphanumeric() || "-_".contains(c))
    };
    // The resolver would read a mistyped address such as "192.0.2" as some other address.
    let numeric = |last: &str| last.starts_with("0x") || last.bytes().all(|b| b.is_ascii_digit());
    name.len() <= 253 && name.split('.').all(label) && !name.rsplit('.').next().is_some_and(numeric)
}

/// An IPv6 address, with a zone if it has one. Whether it should is checked later.
fn ipv6_host(text: &str) -> Option<Host> {
    let Some((address, zone)) = text.split_once('%') else {
        return Some(Host::Address(IpAddr::V6(text.parse().ok()?)));
    };
    let is_zone = (1..libc::IFNAMSIZ).contains(&zone.len())
        && zone.chars().all(|c| c.is_ascii_graphic() && !"/:%[]".contains(c));
    is_zone.then_some(Host::LinkLocal(address.parse::<Ipv6Addr>().ok()?, zone.into()))
}

impl FromStr for Endpoint {
    type Err = String;

    fn from_str(text: &str) -> Read<Self> {
        let bracketed = |host: &str| ipv6_host(host.strip_prefix('[')?.strip_suffix(']')?);
        let host = |host: &str| {
            let address = host.parse().ok().map(Host::Address);
            let name = || is_host_name(host).then(|| Host::Name(host.to_owned()));
            address.or_else(|| ipv6_host(host)).or_else(|| bracketed(host)).or_else(name)
        };
        let with_port = || {
            let (name, port) = text.rsplit_once(':')?;
            let port = digits(port).filter(|port| *port != 0)?;
            Some(Self { host: host(name)?, port: Some(port) })
        };
        let endpoint = host(text).map(|host| Self { host, port: None }).or_else(with_port);
        let endpoint = endpoint.ok_or_else(|| {
            format!(
                "{} is not an address or host name with an optional port from 1 to 65535, like \
                 \"192.0.2.2\", \"node-b:4755\" or \"[2001:db8::2]:4755\"",
                quoted(text)
            )
        })?;
        match endpoint.host {
            Host::Address(IpAddr::V6(address)) if address.is_unicast_link_local() => {
                Err(format!("{address} is link-local; add its interface, as in \"{address}%eth0\""))
            }
            Host::LinkLocal(address, _) if !address.is_unicast_link_local() => {
                Err(format!("{address} is not link-local, and takes no zone; remove the '%' part"))
            }
            Host::Address(address) => unicast(address).map(|_| endpoint),
            Host::LinkLocal(..) | Host::Name(_) => Ok(endpoint),
        }
    }
}

impl Display for Host {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Address(address) => write!(f, "{address}"),
            Self::LinkLocal(address, zone) => write!(f, "{address}%{zone}"),
            Self::Name(name) => f.write_str(name),
        }
    }
}

impl Display for Endpoint {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match (&self.host, self.port) {
            (host, None) => write!(f, "{host}"),
            (host, Some(port)) if host.ip().is_some_and(|ip| ip.is_ipv6()) => {
                write!(f, "[{host}]:{port}")
            }
            (host, Some(port)) => write!(f, "{host}:{port}"),
        }
    }
}
