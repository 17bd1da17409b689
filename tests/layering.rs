//! A module imports only from the groups of `mod` lines above its own in `lib.rs`, or from its group.

use std::collections::HashMap;
use std::fs;
use std::path::Path;

/// The source of a file or a folder, without comments and tests, which may use anything.
fn code(path: &Path) -> String {
    if path.file_stem().is_some_and(|stem| stem == "tests") || !path.exists() {
        return String::new();
    } else if path.is_dir() {
        return fs::read_dir(path).unwrap().map(|entry| code(&entry.unwrap().path())).collect();
    }
    let text = fs::read_to_string(path).unwrap();
    let lines = text.lines().take_while(|&line| line != "mod tests {");
    lines
        .filter(|line| !line.trim_start().starts_with("//"))
        .flat_map(|line| [line, "\n"])
        .collect()
}

/// The first name of each path that starts with `crate::`.
fn imports(code: &str) -> Vec<&str> {
    let paths = code.split("crate::").skip(1).flat_map(|rest| match rest.strip_prefix('{') {
        Some(list) => list.split('}').next().unwrap().split(',').map(str::trim).collect(),
        None => vec![rest],
    });
    paths.filter_map(|path| path.split(|c: char| !c.is_alphanumeric() && c != '_').next()).collect()
}

#[test]
fn modules_import_only_from_the_layers_beneath_them() {
    let source = Path::new(env!("CARGO_MANIFEST_DIR")).join("src");
    let (root, mut layers) = (code(&source.join("lib.rs")), HashMap::new());
    for (layer, group) in root.split("\n\n").enumerate() {
        let names = group.lines().filter_map(|line| line.strip_prefix("mod ")?.strip_suffix(';'));
        layers.extend(names.map(|name| (name, layer)));
    }
    assert!(layers["error"] < layers["pipeline"]);
    let mut faults = Vec::new();
    for (&module, layer) in layers.iter().filter(|(name, _)| !["cli", "python"].contains(name)) {
        let code = code(&source.join(module)) + &code(&source.join(format!("{module}.rs")));
        let upward = imports(&code).into_iter().filter(|name| layers.get(name) > Some(layer));
        faults.extend(upward.map(|name| format!("{module} imports {name}")));
    }
    assert_eq!(faults, [""; 0]);
}
