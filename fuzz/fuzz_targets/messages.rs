#![no_main]

libfuzzer_sys::fuzz_target!(init: rctun_fuzz::sow("messages"), |data: &[u8]| {
    rctun_fuzz::targets::messages::check(data);
});
