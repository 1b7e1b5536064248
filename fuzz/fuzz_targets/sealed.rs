#![no_main]

libfuzzer_sys::fuzz_target!(init: rctun_fuzz::sow("sealed"), |data: &[u8]| {
    rctun_fuzz::targets::sealed::check(data);
});
