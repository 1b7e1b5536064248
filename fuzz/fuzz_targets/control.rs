#![no_main]

libfuzzer_sys::fuzz_target!(init: rctun_fuzz::sow("control"), |data: &[u8]| {
    rctun_fuzz::targets::control::check(data);
});
