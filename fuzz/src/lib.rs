//! The targets' bodies live among the ordinary tests, which keep them building and passing.

#[path = "../../tests/in_process/support/mod.rs"]
pub mod support;
#[path = "../../tests/in_process/fuzz/mod.rs"]
pub mod targets;

use std::fs;
use std::path::Path;

/// Writes a target's seeds into its folder in `fuzz/corpus`, before libFuzzer reads that.
pub fn sow(name: &str) {
    let target = targets::TARGETS.into_iter().find(|target| target.name == name).unwrap();
    let folder = Path::new(env!("CARGO_MANIFEST_DIR")).join("corpus").join(name);
    fs::create_dir_all(&folder).unwrap();
    for (number, seed) in (target.seeds)().iter().enumerate() {
        fs::write(folder.join(format!("seed-{number}")), seed).unwrap();
    }
}
