//! Any bytes as a message of the key agreement, and as a change to a sealed message through a real lane.

use rctun::link::noise::Binding;
use rctun::link::seal::{Cipher, TAG_LEN};
use rctun_testkit::Profile;

use crate::support::host::KEY;
use crate::support::puppet::{data, sealed, sealed_scene};

const PACKET_LEN: usize = 100;
const MESSAGE_LEN: usize = rctun::link::wire::OVERHEAD + PACKET_LEN + TAG_LEN;

/// The input gives the message its length, and is added to it bit by bit.
pub fn seeds() -> Vec<Vec<u8>> {
    vec![vec![0; MESSAGE_LEN]]
}

pub fn check(input: &[u8]) -> bool {
    let binding = Binding::new(&KEY, b"prologue");
    assert!(binding.answer(input, Cipher::Aes256Gcm).is_err());
    assert!(binding.offer().unwrap().0.finish(input, Cipher::Aes256Gcm).is_err());
    if input.is_empty() || input.len() > 65_600 {
        return false;
    }

    let (mut cluster, mut puppet) = sealed_scene(Profile::RXE);
    let (mut end, mut seal) = puppet.connect_sealed(&mut cluster, |_| Vec::new());
    let frame = cluster.packet(2, 0, PACKET_LEN).frame();
    let honest = sealed(&mut seal, &data(&frame));
    let padded = honest.iter().chain(std::iter::repeat(&0));
    let changed = Vec::from_iter(input.iter().zip(padded).map(|(a, b)| a ^ b));
    end.send(0, &changed);
    let is_valid = changed == honest;
    assert_eq!(puppet.was_dropped(&mut cluster, &end), !is_valid);
    cluster.expect(0, is_valid.then_some(frame).as_slice());
    assert_eq!(cluster.status(0).drops["bad_seal"], u64::from(!is_valid));
    cluster.ping(0, 1);
    is_valid
}
