//! Encrypting and authenticating the messages of one connection.
//!
//! A connection is reliable and ordered, so a message's number is its nonce and is never sent. A
//! message that is changed, repeated, moved or left out thus fails its tag, or the next one does.

use super::Violation;
use super::cipher::CipherKey;
pub use super::cipher::{Cipher, TAG_LEN};
use super::wire::HEADER_LEN;
use crate::buffer::Cursor;
use crate::config::Key;

/// The messages that one key encrypts: 1 GiB at most. TLS lets an AES-GCM key encrypt 360 times that.
pub const MESSAGES_PER_KEY: u64 = 1 << 14;

/// One side's outcome of a key agreement.
#[derive(Debug, PartialEq, Eq)]
pub struct SessionKeys {
    pub cipher: Cipher,
    pub sending: Key,
    pub receiving: Key,
}

struct Direction {
    cipher: Cipher,
    key: CipherKey,
    /// The number of the next message. It would take centuries to reach `u64::MAX`.
    next: u64,
}

impl Direction {
    /// The key and the number of the next message.
    #[inline]
    fn advance(&mut self) -> (&CipherKey, u64) {
        if self.next > 0 && self.next.is_multiple_of(MESSAGES_PER_KEY) {
            self.replace_key();
        }
        self.next += 1;
        (&self.key, self.next - 1)
    }

    /// Noise's `REKEY`. The old key cannot be worked out from the new one.
    #[cold]
    fn replace_key(&mut self) {
        let mut next = Key([0; 32]);
        self.key.encrypt(u64::MAX, &[], &mut next.0);
        self.key = CipherKey::new(self.cipher, &next);
    }
}

/// Both directions of a connection. It is made on the heap, which the program wipes on freeing.
pub struct Seal {
    sending: Direction,
    receiving: Direction,
}

impl Seal {
    pub fn new(keys: &SessionKeys) -> Box<Self> {
        let cipher = keys.cipher;
        let direction = |key| Direction { cipher, key: CipherKey::new(cipher, key), next: 0 };
        Box::new(Self { sending: direction(&keys.sending), receiving: direction(&keys.receiving) })
    }

    /// Encrypts the body of the next message to send, and returns the tag that has to follow it.
    #[inline]
    pub fn encrypt(&mut self, header: &[u8], body: &mut [u8]) -> [u8; TAG_LEN] {
        let (key, number) = self.sending.advance();
        key.encrypt(number, header, body)
    }

    /// Encrypts the message of `len` bytes at the start of `buffer`. Returns its length with the tag.
    #[inline]
    pub fn encrypt_in_place(&mut self, buffer: &mut [u8], len: usize) -> usize {
        let (header, body) = buffer[..len].split_at_mut(HEADER_LEN);
        let tag = self.encrypt(header, body);
        buffer[len..][..TAG_LEN].copy_from_slice(&tag);
        len + TAG_LEN
    }

    /// Checks the next message that was received, and decrypts it into `room`, without its tag. After
    /// an error the connection has to end.
    #[inline]
    pub fn decrypt<'a>(
        &mut self,
        mut message: Cursor,
        room: &'a mut [u8],
    ) -> Result<&'a [u8], Violation> {
        let (key, number) = self.receiving.advance();
        let len = message.remaining().checked_sub(TAG_LEN).ok_or(Violation::BadSeal)?;
        let plain = &mut room[..len];
        let parts = plain.split_at_mut_checked(HEADER_LEN);
        let opened = parts.and_then(|(header, body)| {
            message.read(header).then(|| key.decrypt(number, header, message, body))?
        });
        opened.map(|()| &*plain).ok_or(Violation::BadSeal)
    }

    /// How often a key has been replaced, in both directions together.
    pub fn key_changes(&self) -> u64 {
        [&self.sending, &self.receiving]
            .iter()
            .map(|it| it.next.saturating_sub(1) / MESSAGES_PER_KEY)
            .sum()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const PLAIN: &[u8] = b"\x01\x01\x04\x00rctun";

    fn pair(cipher: Cipher) -> [Box<Seal>; 2] {
        let keys = |sending, receiving| SessionKeys {
            cipher,
            sending: Key([sending; 32]),
            receiving: Key([receiving; 32]),
        };
        [Seal::new(&keys(1, 2)), Seal::new(&keys(2, 1))]
    }

    fn encrypted(seal: &mut Seal) -> Vec<u8> {
        let mut message = [PLAIN, &[0; TAG_LEN]].concat();
        assert_eq!(seal.encrypt_in_place(&mut message, PLAIN.len()), message.len());
        message
    }

    /// Messages 0, 1 and the first under the second key. Those of AEGIS were made with a separate
    /// implementation of RFC 10032, and the others with OpenSSL.
    #[test]
    fn golden_bytes() {
        let expected = [
            [
                "0101040002a53c53d77ce575447f99903b2090c0790de75a7b",
                "01010400130e5f8ea002fbc1b05bb4e081a24f633bcc161fc6",
                "0101040008eb8c39e601785ffaf184c1543628ecafbe9a8d67",
            ],
            [
                "01010400cd56eca91b59a23fd1a5f49c9993cb0983cc9359ca",
                "01010400c60932b5cc3de86b919ae11313f512e2ef2a7be7ed",
                "01010400af164ab72aaf418dff73748ebdda4c959b63e040f2",
            ],
            [
                "01010400734439a480c58755037cb5aeb40b4e7ea63fcf1494",
                "010104003f595f66e620f47adefafa083e145f3cb299cdd95c",
                "01010400630b538bc2b4a963f9b84dc1687d864affb542de99",
            ],
        ];
        for (cipher, expected) in Cipher::ALL.into_iter().zip(expected) {
            let ([mut sender, mut receiver], mut found) = (pair(cipher), Vec::new());
            for number in 0..=MESSAGES_PER_KEY {
                let message = encrypted(&mut sender);
                if [0, 1, MESSAGES_PER_KEY].contains(&number) {
                    found.push(String::from_iter(message.iter().map(|byte| format!("{byte:02x}"))));
                }
                assert_eq!(receiver.decrypt(message[..].into(), &mut [0; 32]), Ok(PLAIN));
            }
            assert_eq!(found, expected);
            assert_eq!([sender.key_changes(), receiver.key_changes()], [1, 1]);
        }
    }

    #[test]
    fn every_flipped_bit_and_every_cut_is_noticed() {
        for cipher in Cipher::ALL {
            let message = encrypted(&mut pair(cipher)[0]);
            let flipped = (0..8 * message.len()).map(|bit| {
                let mut changed = message.clone();
                changed[bit / 8] ^= 1 << (bit % 8);
                changed
            });
            for changed in flipped.chain((0..message.len()).map(|len| message[..len].to_vec())) {
                assert_eq!(
                    pair(cipher)[1].decrypt(changed[..].into(), &mut [0; 32]),
                    Err(Violation::BadSeal)
                );
            }
        }
    }
}
