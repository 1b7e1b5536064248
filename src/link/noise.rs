//! Agreeing on fresh keys for a connection: `Noise_NNpsk0`, behind the accept and the confirmation.
//!
//! The request has no room left, so the accepting side is Noise's initiator. The prologue is the
//! accept's proof, which is a keyed hash of all that was said before.

use snow::{Builder, HandshakeState};

use super::refusal::Refusal;
use super::seal::{Cipher, SessionKeys};
use crate::config::Key;

const PROTOCOL: &str = "Noise_NNpsk0_25519_ChaChaPoly_BLAKE2s";
/// An ephemeral public key, and the tag of an empty payload.
pub const MESSAGE_LEN: usize = 48;
pub type Message = [u8; MESSAGE_LEN];

/// What ties an agreement to one handshake.
pub struct Binding<'a> {
    pub key: &'a Key,
    pub prologue: &'a [u8],
    /// A fixed private key, for test vectors.
    #[cfg(test)]
    ephemeral: Option<[u8; 32]>,
}

impl<'a> Binding<'a> {
    pub fn new(key: &'a Key, prologue: &'a [u8]) -> Self {
        Self {
            key,
            prologue,
            #[cfg(test)]
            ephemeral: None,
        }
    }

    fn state(&self, is_initiator: bool) -> Result<Box<HandshakeState>, snow::Error> {
        let psk = Key(blake3::derive_key("rctun 1 noise psk", &self.key.0));
        let builder = Builder::new(PROTOCOL.parse()?).psk(0, &psk.0)?.prologue(self.prologue)?;
        #[cfg(test)]
        let builder = self
            .ephemeral
            .iter()
            .fold(builder, |it, key| it.fixed_ephemeral_key_for_testing_only(key));
        if is_initiator { builder.build_initiator() } else { builder.build_responder() }
            .map(Box::new)
    }

    /// The accepting side's first step.
    pub fn offer(&self) -> Result<(Offer, Message), Refusal> {
        let mut state = self.state(true).map_err(|_| Refusal::Busy)?;
        write(&mut state).map(|message| (Offer(state), message))
    }

    /// The caller's only step. `offer` may have more bytes behind it.
    pub fn answer(&self, offer: &[u8], cipher: Cipher) -> Result<(SessionKeys, Message), Refusal> {
        let mut state = self.state(false).map_err(|_| Refusal::Busy)?;
        read(&mut state, offer)?;
        write(&mut state).map(|message| (split(&mut state, cipher), message))
    }
}

/// The accepting side, until the answer comes.
pub struct Offer(Box<HandshakeState>);

impl Offer {
    pub fn finish(mut self, answer: &[u8], cipher: Cipher) -> Result<SessionKeys, Refusal> {
        read(&mut self.0, answer).map(|()| split(&mut self.0, cipher))
    }
}

/// This fails only if the system gives no random bytes.
fn write(state: &mut HandshakeState) -> Result<Message, Refusal> {
    let mut message = [0; MESSAGE_LEN];
    state.write_message(&[], &mut message).map(|_| message).map_err(|_| Refusal::Busy)
}

fn read(state: &mut HandshakeState, data: &[u8]) -> Result<(), Refusal> {
    let message = data.get(..MESSAGE_LEN).ok_or(Refusal::Malformed)?;
    state.read_message(message, &mut []).map(drop).map_err(|_| Refusal::Malformed)
}

fn split(state: &mut HandshakeState, cipher: Cipher) -> SessionKeys {
    let (first, second) = state.dangerously_get_raw_split();
    let (sending, receiving) = if state.is_initiator() { (first, second) } else { (second, first) };
    SessionKeys { cipher, sending: Key(sending), receiving: Key(receiving) }
}

#[cfg(test)]
mod tests {
    use super::*;

    const CIPHER: Cipher = Cipher::Aes256Gcm;

    fn hex(bytes: &[u8]) -> String {
        bytes.iter().map(|byte| format!("{byte:02x}")).collect()
    }

    /// The vectors were made with another implementation of Noise, Python's `noiseprotocol`.
    #[test]
    fn golden_bytes() {
        let key = Key([7; 32]);
        let side = |byte| Binding { ephemeral: Some([byte; 32]), ..Binding::new(&key, &[9; 32]) };
        let (offer, first) = side(1).offer().unwrap();
        let (calling, second) = side(2).answer(&first, CIPHER).unwrap();
        let accepting = offer.finish(&second, CIPHER).unwrap();
        assert_eq!(
            (&calling.sending, &calling.receiving),
            (&accepting.receiving, &accepting.sending)
        );
        assert_eq!(
            [&first[..], &second, &accepting.sending.0, &calling.sending.0].map(hex),
            [
                "a4e09292b651c278b9772c569f5fa9bb13d906b46ab68c9df9dc2b4409f8a209f93ec86faf0482e79b154c2b89ef5939",
                "ce8d3ad1ccb633ec7b70c17814a5c76ecd029685050d344745ba05870e587d59f1fcded60b5c9a6b5e655a98e1c41e15",
                "274a1d7099de0e9573752655a2591db91893f813742a96e4afa7e8c9f22c52e8",
                "a43b4b031ec85305d111f287a83ad8e8c079a1edfab3c58c574a22f512087a60",
            ]
        );
    }

    #[test]
    fn keys_are_fresh_and_need_the_same_key_and_prologue() {
        let (key, other) = (Key([7; 32]), Key([8; 32]));
        let (offer, first) = Binding::new(&key, b"a").offer().unwrap();
        let answer = |key, prologue| Binding::new(key, prologue).answer(&first, CIPHER);
        assert_ne!(answer(&key, b"a").unwrap().0, answer(&key, b"a").unwrap().0);
        assert!(answer(&other, b"a").is_err() && answer(&key, b"b").is_err());
        assert_eq!(offer.finish(&first, CIPHER), Err(Refusal::Malformed));
    }
}
