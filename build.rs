//! Generates the Rust types of `schema/tflite.fbs`.
//!
//! The parser knows only the constructs that this schema uses, and stops the build on any other.
//! It emits one macro call per declaration; `src/schema/declare.rs` says what they expand to.

use std::collections::HashMap;
use std::fmt::Write;
use std::path::Path;
use std::{env, fs};

const SCHEMA: &str = "schema/tflite.fbs";

#[derive(Clone, Copy, PartialEq)]
enum Kind {
    Enum,
    Union,
    Table,
}

struct Declaration<'a> {
    kind: Kind,
    name: &'a str,
    /// The integer type behind an enum.
    base: &'a str,
    members: Vec<&'a str>,
}

fn main() {
    println!("cargo::rerun-if-changed={SCHEMA}");
    let text = fs::read_to_string(SCHEMA).expect("the schema is part of the package");
    let declarations = parse(&text);
    let kinds = declarations.iter().map(|d| (d.name, d.kind)).collect();
    let code: String = declarations.iter().map(|d| generate(d, &kinds)).collect();
    let out = env::var_os("OUT_DIR").expect("cargo sets OUT_DIR");
    fs::write(Path::new(&out).join("tflite.rs"), code).expect("OUT_DIR is writable");
}

fn parse(text: &str) -> Vec<Declaration<'_>> {
    let mut lines = text
        .lines()
        .map(|line| line.split("//").next().unwrap_or("").trim())
        .filter(|line| !line.is_empty());
    let mut declarations = Vec::new();
    while let Some(line) = lines.next() {
        let words: Vec<&str> = line.split_whitespace().collect();
        let (kind, name, base) = match words[..] {
            ["enum", name, ":", base, "{"] => (Kind::Enum, name, base),
            ["union", name, "{"] => (Kind::Union, name, ""),
            ["table", name, "{" | "{}"] => (Kind::Table, name, ""),
            ["namespace" | "attribute" | "root_type", _] => continue,
            ["file_identifier" | "file_extension", _] => continue,
            _ => panic!("{SCHEMA}: cannot parse `{line}`"),
        };
        let mut members = Vec::new();
        if line.ends_with('{') {
            let body = lines.by_ref().take_while(|&line| line != "}");
            members.extend(body.map(|line| line.trim_end_matches([',', ';'])));
        }
        declarations.push(Declaration { kind, name, base, members });
    }
    declarations
}

fn generate(declaration: &Declaration, kinds: &HashMap<&str, Kind>) -> String {
    let Declaration { kind, name, base, members } = declaration;
    match kind {
        Kind::Enum => {
            let base = scalar(base).expect("an enum is based on an integer");
            format!("open_enum!({name}: {base} {{ {} }});\n", members.join(", "))
        }
        Kind::Union => {
            let tagged: Vec<_> =
                members.iter().zip(1..).map(|(m, i)| format!("{m} = {i}")).collect();
            format!("union!({name} {{ {} }});\n", tagged.join(", "))
        }
        Kind::Table => table(name, members, kinds),
    }
}

fn table(name: &str, members: &[&str], kinds: &HashMap<&str, Kind>) -> String {
    let mut fields = String::new();
    let mut slot = 0;
    for member in members {
        let (member, attributes) = member.split_once(" (").unwrap_or((member, ""));
        let (member, default) = member.split_once(" = ").unwrap_or((member, ""));
        let (field, declared) = member.split_once(": ").expect("a field is `name: type`");
        let kind = kinds.get(declared).copied();
        let mut rust = field_type(declared, kinds);
        if attributes.contains("keep_empty") {
            rust = format!("Option<{rust}>");
        }
        let default = match (default, kind) {
            ("", _) => "Default::default()".to_owned(),
            (member, Some(Kind::Enum)) => format!("{declared}::{member}"),
            (literal, _) => literal.to_owned(),
        };
        // Defaults are left out of the file, except for the vectors that runtimes expect.
        let required = rust.starts_with("Vec") && !attributes.contains("omit_empty");
        if !attributes.contains("deprecated") {
            write!(fields, "{slot} r#{field}: {rust} = {default}, {required};").unwrap();
        }
        slot += if kind == Some(Kind::Union) { 2 } else { 1 };
    }
    format!("table!({name}[{slot}] {{ {fields} }});\n")
}

fn field_type(declared: &str, kinds: &HashMap<&str, Kind>) -> String {
    let element = declared.strip_prefix('[').and_then(|rest| rest.strip_suffix(']'));
    match (element, kinds.get(declared)) {
        (Some("uint8"), _) => "Bytes".to_owned(),
        (Some(element), _) => format!("Vec<{}>", scalar(element).unwrap_or(element)),
        (None, Some(Kind::Table)) => format!("Option<{declared}>"),
        (None, Some(_)) => declared.to_owned(),
        (None, None) if declared == "string" => "Option<String>".to_owned(),
        (None, None) => scalar(declared).expect("a known type").to_owned(),
    }
}

fn scalar(name: &str) -> Option<&'static str> {
    Some(match name {
        "bool" => "bool",
        "int8" => "i8",
        "uint8" => "u8",
        "uint16" => "u16",
        "int32" => "i32",
        "uint32" => "u32",
        "int64" => "i64",
        "uint64" => "u64",
        "float32" => "f32",
        _ => return None,
    })
}
