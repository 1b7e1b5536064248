//! The bodies of the fuzz targets, which `fuzz/` includes from here.
//!
//! Each `check` takes any bytes, panics if a property fails, and says whether the input was taken
//! as valid. Each `seeds` gives valid inputs for the fuzzer to start from.

pub mod config;
pub mod control;
pub mod ethernet;
pub mod frames;
pub mod gossip;
pub mod handshake;
pub mod messages;
pub mod records;
pub mod sealed;

pub struct Target {
    pub name: &'static str,
    pub check: fn(&[u8]) -> bool,
    pub seeds: fn() -> Vec<Vec<u8>>,
}

pub const TARGETS: [Target; 9] = [
    Target { name: "config", check: config::check, seeds: config::seeds },
    Target { name: "control", check: control::check, seeds: control::seeds },
    Target { name: "ethernet", check: ethernet::check, seeds: ethernet::seeds },
    Target { name: "frames", check: frames::check, seeds: frames::seeds },
    Target { name: "gossip", check: gossip::check, seeds: gossip::seeds },
    Target { name: "handshake", check: handshake::check, seeds: handshake::seeds },
    Target { name: "messages", check: messages::check, seeds: messages::seeds },
    Target { name: "records", check: records::check, seeds: records::seeds },
    Target { name: "sealed", check: sealed::check, seeds: sealed::seeds },
];

#[test]
fn every_seed_is_valid_and_its_damaged_copies_keep_the_properties() {
    let mut rng = fastrand::Rng::with_seed(1);
    for Target { name, check, seeds } in TARGETS {
        let mut refused = 0;
        for (number, seed) in seeds().into_iter().enumerate() {
            assert!(check(&seed), "seed {number} of {name} is no longer valid");
            for _ in 0..10 {
                let mut damaged = seed.clone();
                damaged[rng.usize(..seed.len())] = rng.u8(..);
                damaged.truncate(rng.usize(..2 * seed.len()));
                refused += usize::from(!check(&damaged));
            }
        }
        assert!(refused > 0, "{name} takes anything");
    }
}
