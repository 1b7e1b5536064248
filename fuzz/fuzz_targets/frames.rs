#![no_main]

libfuzzer_sys::fuzz_target!(init: rctun_fuzz::sow("frames"), |data: &[u8]| {
    rctun_fuzz::targets::frames::check(data);
});
