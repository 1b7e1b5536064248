//! What encryption costs on this host: the rates at which one core seals and opens full messages.

use std::time::{Duration, Instant};

use serde::Serialize;

use crate::config::Key;
use crate::link::seal::{Cipher, Seal, SessionKeys, TAG_LEN};
use crate::link::wire::FULL_MESSAGE;

const DURATION: Duration = Duration::from_millis(300);

#[derive(Debug, Serialize)]
pub struct CipherCost {
    pub cipher: &'static str,
    /// Whether the tunnel that was measured is encrypted, and so has paid this cost already.
    pub in_use: bool,
    pub seal_bits_per_second: f64,
    pub open_bits_per_second: f64,
}

impl CipherCost {
    pub fn measure(cipher: Cipher, in_use: bool) -> Self {
        let mut seal =
            Seal::new(&SessionKeys { cipher, sending: Key([1; 32]), receiving: Key([1; 32]) });
        let [mut sent, mut opened] = [(); 2].map(|()| vec![0; FULL_MESSAGE + TAG_LEN]);
        let (mut sealing, mut opening, mut bits) = (Duration::ZERO, Duration::ZERO, 0.0);
        while sealing + opening < DURATION {
            let start = Instant::now();
            seal.encrypt_in_place(&mut sent, FULL_MESSAGE);
            let sealed = Instant::now();
            seal.decrypt(sent[..].into(), &mut opened)
                .expect("it was just encrypted with that key");
            (sealing, opening) = (sealing + (sealed - start), opening + sealed.elapsed());
            bits += 8.0 * FULL_MESSAGE as f64;
        }
        let [seal_bits_per_second, open_bits_per_second] =
            [sealing, opening].map(|it| bits / it.as_secs_f64());
        Self { cipher: cipher.name(), in_use, seal_bits_per_second, open_bits_per_second }
    }
}
