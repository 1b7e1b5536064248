#![no_main]

libfuzzer_sys::fuzz_target!(init: rctun_fuzz::sow("handshake"), |data: &[u8]| {
    rctun_fuzz::targets::handshake::check(data);
});
