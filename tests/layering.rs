//! A module imports only from those before it in these lists.

use std::fs;
use std::path::Path;

/// The children of each module that has layers, from the bottom up. `cli`, `python` and `testing`
/// may use anything.
const LAYERS: [(&str, &str); 5] = [
    ("", "support model runtime tflite data measure quantizer commands"),
    ("model", "numeric schema tensor ir"),
    ("runtime", "target kernels ops interpreter"),
    ("quantizer", "request tuning analysis calibrate rewrite plan weights lower methods search"),
    ("commands", "options recipe run check inspect report distinct calibrate quantize"),
];

/// The source of a file or a folder, without comments and tests.
fn code(path: &Path) -> String {
    if path.file_stem().is_some_and(|stem| stem == "tests") || !path.exists() {
        return String::new();
    }
    if path.is_dir() {
        return fs::read_dir(path).unwrap().map(|entry| code(&entry.unwrap().path())).collect();
    }
    let text = fs::read_to_string(path).unwrap();
    let lines = text.lines().take_while(|&line| line != "mod tests {");
    lines.filter(|line| !line.trim_start().starts_with("//")).collect()
}

#[test]
fn modules_import_only_from_the_layers_beneath_them() {
    let source = Path::new(env!("CARGO_MANIFEST_DIR")).join("src");
    let mut faults = Vec::new();
    for (parent, children) in LAYERS {
        let children = Vec::from_iter(children.split(' '));
        for (level, child) in children.iter().enumerate() {
            let folder = source.join(parent).join(child);
            let code = code(&folder) + &code(&folder.with_extension("rs"));
            assert!(!code.is_empty(), "there is no module {parent}/{child}");
            for higher in &children[level + 1..] {
                let path = format!("crate::{parent}::{higher}::").replace("::::", "::");
                if code.contains(&path) {
                    faults.push(format!("{parent}/{child} imports {path}"));
                }
            }
        }
    }
    assert_eq!(faults, [""; 0]);
}
