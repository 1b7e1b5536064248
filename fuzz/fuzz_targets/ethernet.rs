#![no_main]

libfuzzer_sys::fuzz_target!(init: rctun_fuzz::sow("ethernet"), |data: &[u8]| {
    rctun_fuzz::targets::ethernet::check(data);
});
