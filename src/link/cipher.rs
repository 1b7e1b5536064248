//! The ciphers, and what each does to one message.
//!
//! For 64 KiB in memory on an EPYC with VAES, against AES-256-GCM, AEGIS-256X2 has 2.4 times the
//! speed, AEGIS-128X2 4.0, AES-128-GCM 1.1 and ChaCha20-Poly1305 0.33. On one without VAES, `ring`'s
//! AES-256-GCM has 0.95 of the speed of `aws-lc-rs` at 64 KiB, and 1.3 at 108 bytes. Each figure is
//! the median of 41 ratios.

use aegis::aegis256x2::Aegis256X2;
use ring::aead::{self, Aad, LessSafeKey, Nonce, UnboundKey};

use super::handshake::Features;
use crate::buffer::Cursor;
use crate::config::Key;

pub const TAG_LEN: usize = aead::MAX_TAG_LEN;
type Tag = [u8; TAG_LEN];

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Cipher {
    Aegis256X2,
    Aes256Gcm,
    ChaCha20Poly1305,
}

impl Cipher {
    pub const ALL: [Self; 3] = [Self::Aegis256X2, Self::Aes256Gcm, Self::ChaCha20Poly1305];

    /// What a node offers that has instructions for AES, or lacks them.
    pub fn offer(has_aes: bool) -> Features {
        if has_aes { Features::AES | Features::AEGIS } else { Features::empty() }
    }

    /// The cipher of a connection on which both nodes have these features.
    pub fn agreed(features: Features) -> Option<Self> {
        features.contains(Features::ENCRYPTION).then(|| Self::fastest(features))
    }

    pub fn fastest(features: Features) -> Self {
        if features.contains(Features::AEGIS) {
            Self::Aegis256X2
        } else if features.contains(Features::AES) {
            Self::Aes256Gcm
        } else {
            Self::ChaCha20Poly1305
        }
    }

    pub fn name(self) -> &'static str {
        match self {
            Self::Aegis256X2 => "aegis-256x2",
            Self::Aes256Gcm => "aes-256-gcm",
            Self::ChaCha20Poly1305 => "chacha20-poly1305",
        }
    }
}

/// A key that is ready for its cipher. No two messages may be encrypted under the same number.
#[allow(clippy::large_enum_variant, reason = "a box would be allocated for each new key")]
pub(super) enum CipherKey {
    Aegis(Key),
    Ring(LessSafeKey),
}

impl CipherKey {
    pub fn new(cipher: Cipher, key: &Key) -> Self {
        let algorithm = match cipher {
            Cipher::Aegis256X2 => return Self::Aegis(Key(key.0)),
            Cipher::Aes256Gcm => &aead::AES_256_GCM,
            Cipher::ChaCha20Poly1305 => &aead::CHACHA20_POLY1305,
        };
        Self::Ring(LessSafeKey::new(UnboundKey::new(algorithm, &key.0).expect("it has 32 bytes")))
    }

    #[inline]
    pub fn encrypt(&self, number: u64, header: &[u8], body: &mut [u8]) -> Tag {
        match self {
            Self::Aegis(key) => aegis(key, number).encrypt_in_place(body, header),
            Self::Ring(key) => {
                let tag =
                    key.seal_in_place_separate_tag(ring_nonce(number), Aad::from(header), body);
                let tag = tag.expect("a message is far shorter than the cipher's limit");
                tag.as_ref().try_into().expect("every cipher has such tags")
            }
        }
    }

    /// Decrypts `sealed`, which is a body and its tag, into `body`. `None` if it is not authentic.
    #[inline]
    pub fn decrypt(
        &self,
        number: u64,
        header: &[u8],
        mut sealed: Cursor,
        body: &mut [u8],
    ) -> Option<()> {
        let mut tag = Tag::default();
        match self {
            Self::Aegis(key) => {
                let len = body.len();
                let mut decryptor = aegis(key, number).decryptor(header, body);
                let update =
                    |part| decryptor.update(part).expect("the parts are as long as `body`");
                (sealed.lend(len, update) && sealed.read(&mut tag)).then_some(())?;
                decryptor.finalize(&tag).ok().map(drop)
            }
            // These take no scatter list.
            Self::Ring(key) => {
                (sealed.read(body) && sealed.read(&mut tag)).then_some(())?;
                let (nonce, header) = (ring_nonce(number), Aad::from(header));
                key.open_in_place_separate_tag(nonce, header, tag.into(), body, 0..).ok().map(drop)
            }
        }
    }
}

fn aegis(key: &Key, number: u64) -> Aegis256X2<TAG_LEN> {
    Aegis256X2::new(&key.0, &nonce(number))
}

fn ring_nonce(number: u64) -> Nonce {
    Nonce::assume_unique_for_key(nonce(number))
}

fn nonce<const LEN: usize>(number: u64) -> [u8; LEN] {
    let mut bytes = [0; LEN];
    bytes[LEN - size_of_val(&number)..].copy_from_slice(&number.to_le_bytes());
    bytes
}
