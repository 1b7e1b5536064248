#![no_main]

libfuzzer_sys::fuzz_target!(init: rctun_fuzz::sow("gossip"), |data: &[u8]| {
    rctun_fuzz::targets::gossip::check(data);
});
