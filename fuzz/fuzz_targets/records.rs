#![no_main]

libfuzzer_sys::fuzz_target!(init: rctun_fuzz::sow("records"), |data: &[u8]| {
    rctun_fuzz::targets::records::check(data);
});
