//! Checks that the modules of `src` import in the order that the manual gives. Their tests may
//! import anything.

use std::fs;
use std::path::{Path, PathBuf};

/// The module's place in the manual's order, which starts with `cli`.
fn layer(module: &str) -> usize {
    let manual = include_str!("../docs/internals/architecture.md");
    let order = manual.lines().find(|line| line.starts_with("cli → ")).unwrap();
    let found = order.split(" → ").position(|layer| layer.split(", ").any(|it| it == module));
    found.unwrap_or_else(|| panic!("docs/internals/architecture.md gives `{module}` no place"))
}

fn source_files(path: &Path) -> Vec<PathBuf> {
    match fs::read_dir(path) {
        _ if path.file_stem().is_some_and(|name| name == "tests") => Vec::new(),
        Ok(entries) => entries.flat_map(|entry| source_files(&entry.unwrap().path())).collect(),
        Err(_) => vec![path.into()],
    }
}

/// The modules that paths from `crate` lead into, outside comments and tests.
fn imports(source: &str) -> Vec<String> {
    let product = source.split("#[cfg(test)]\nmod tests {").next().unwrap();
    let code = String::from_iter(product.lines().filter(|it| !it.trim_start().starts_with("//")));
    let first_word = |path: &str| {
        String::from_iter(path.trim().chars().take_while(|&c| c.is_alphanumeric() || c == '_'))
    };
    let mut modules = Vec::new();
    for path in code.split("crate::").skip(1) {
        match path.strip_prefix('{').and_then(|group| group.split_once("};")) {
            Some((group, _)) => modules.extend(group.split_terminator(',').map(first_word)),
            None => modules.push(first_word(path)),
        }
    }
    modules
}

#[test]
fn imports_point_one_way() {
    let root = Path::new(env!("CARGO_MANIFEST_DIR")).join("src");
    let mut wrong = Vec::new();
    for file in source_files(&root) {
        let name = file.strip_prefix(&root).unwrap().to_str().unwrap();
        let module = name.split(['/', '.']).next().unwrap();
        if ["lib", "main"].contains(&module) {
            continue;
        }
        for imported in imports(&fs::read_to_string(&file).unwrap()) {
            if imported != module && layer(&imported) <= layer(module) {
                wrong.push(format!("{name} imports {imported}"));
            }
        }
    }
    assert!(wrong.is_empty(), "{wrong:#?}");
}

#[test]
fn every_form_of_import_is_found() {
    let source = "use crate::a::B;\nuse crate::{c, d::E};\n// crate::x\nfn f() { crate::g::h() }";
    assert_eq!(imports(source), ["a", "c", "d", "g"]);
}
