//! Shared secrets and their file. No message from here holds any of a file's content.

use std::fmt;
use std::io;
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use base64::prelude::{BASE64_STANDARD, Engine};
use serde::{Deserialize, Serialize};

use super::files::read_text;
use super::{Error, MAX_KEYS};

const MAX_FILE_BYTES: usize = 16 << 10;

/// A shared secret. It has no `Display`, its `Debug` shows nothing, and it is wiped when dropped.
#[derive(Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Key(pub [u8; 32]);

impl Key {
    pub fn generate() -> io::Result<Self> {
        let mut key = [0; 32];
        getrandom::fill(&mut key)?;
        Ok(Self(key))
    }

    /// The key's line in a key file.
    pub fn encode(&self) -> String {
        BASE64_STANDARD.encode(self.0)
    }

    pub fn fingerprint(&self) -> Fingerprint {
        let derived = blake3::derive_key("rctun key fingerprint 1", &self.0);
        let [a, b, c, d, ..] = *blake3::hash(&derived).as_bytes();
        Fingerprint(u32::from_be_bytes([a, b, c, d]))
    }

    pub(super) fn decode(text: &str) -> Option<Self> {
        BASE64_STANDARD.decode(text.trim()).ok()?.try_into().ok().map(Self)
    }
}

/// Tells keys apart, and reveals nothing of them. As text it is eight hexadecimal digits.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(into = "String", try_from = "String")]
pub struct Fingerprint(pub u32);

impl Fingerprint {
    pub fn of_each(keys: &[Key]) -> Vec<Self> {
        keys.iter().map(Key::fingerprint).collect()
    }

    /// A list as it goes over the wire.
    pub fn encode_list(list: &[Self]) -> Vec<u8> {
        list.iter().flat_map(|it| it.0.to_be_bytes()).collect()
    }

    pub fn parse_list(bytes: &[u8]) -> Option<Vec<Self>> {
        let (chunks, rest) = bytes.as_chunks();
        let list = chunks.iter().map(|&chunk| Self(u32::from_be_bytes(chunk)));
        (rest.is_empty() && chunks.len() <= MAX_KEYS).then(|| list.collect())
    }
}

impl fmt::Display for Fingerprint {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:08x}", self.0)
    }
}

impl From<Fingerprint> for String {
    fn from(fingerprint: Fingerprint) -> Self {
        fingerprint.to_string()
    }
}

impl TryFrom<String> for Fingerprint {
    type Error = std::num::ParseIntError;

    fn try_from(text: String) -> Result<Self, Self::Error> {
        u32::from_str_radix(&text, 16).map(Self)
    }
}

impl Drop for Key {
    fn drop(&mut self) {
        zeroize::Zeroize::zeroize(&mut self.0);
    }
}

impl fmt::Debug for Key {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Key(..)")
    }
}

/// Reads a key file that nobody but its owner has access to. If root owns the file, its group may
/// read it too, as with a Kubernetes Secret.
pub fn read_keys(path: &Path) -> Result<Vec<Key>, Error> {
    let if_missing = "copy the key from another node, or make one with `rctun genkey FILE`";
    let (text, metadata) = read_text(path, MAX_FILE_BYTES, if_missing)?;
    let mode = metadata.mode() & 0o777;
    let forbidden = if metadata.uid() == 0 { 0o037 } else { 0o077 };
    if mode & forbidden != 0 {
        let fix = format!("chmod 600 {}", path.display());
        let problem = format!("open to other users (mode {mode:o}); run `{fix}`");
        return Err(Error::in_file(path, problem));
    }
    let text = text.ok_or_else(|| Error::in_file(path, "too large to be a key file"))?;
    parse_keys(&text).map_err(|error| Error::in_file(path, error))
}

/// One or two keys in base64, a line each. `#` starts a comment.
pub fn parse_keys(text: &str) -> Result<Vec<Key>, Error> {
    let mut keys = Vec::new();
    for (number, line) in (1..).zip(text.trim_start_matches('\u{feff}').lines()) {
        let line = line.split('#').next().unwrap_or_default().trim();
        if line.is_empty() {
            continue;
        }
        let problem = match Key::decode(line) {
            None => "is not a key: expected 44 characters of base64, as `rctun genkey` prints",
            Some(key) if key.0 == [0; 32] => "is a key of all zeros; make one with `rctun genkey`",
            Some(key) if keys.contains(&key) => "repeats the key before it; remove one",
            Some(_) if keys.len() == MAX_KEYS => "is a third key; keep the old and the new at most",
            Some(key) => {
                keys.push(key);
                continue;
            }
        };
        return Err(Error::new(format_args!("line {number} {problem}")));
    }
    if keys.is_empty() {
        return Err(Error::new("holds no key; make one with `rctun genkey`"));
    }
    Ok(keys)
}
