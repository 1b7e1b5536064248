//! What the build says on a system that is too old.

use std::process::Command;

#[test]
fn headers_without_the_newest_function_are_named_as_too_old() {
    let out = tempfile::tempdir().unwrap();
    let build = |clang_arguments| {
        let mut script = Command::new(env!("RCTUN_BUILD_SCRIPT"));
        script.env("OUT_DIR", out.path()).env("BINDGEN_EXTRA_CLANG_ARGS", clang_arguments);
        let output = script.output().unwrap();
        (output.status.success(), String::from_utf8(output.stderr).unwrap())
    };
    assert!(build("").0);
    let (has_built, message) = build("-Dibv_reg_mr_iova2=absent");
    assert!(!has_built && message.contains("version 28 or later"), "{message}");
}
