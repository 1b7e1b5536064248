#![no_main]

libfuzzer_sys::fuzz_target!(init: rctun_fuzz::sow("config"), |data: &[u8]| {
    rctun_fuzz::targets::config::check(data);
});
