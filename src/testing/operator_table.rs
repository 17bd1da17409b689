//! Keeps the tables of `docs/operators.md` equal to what the descriptors say.

use std::collections::HashSet;
use std::path::Path;

use crate::model::ir::{Graph, Node, Value};
use crate::model::schema::{BuiltinOperator as Op, TensorType};
use crate::runtime::ops::{
    Compute, Descriptor, Granularity, LayerForm, LayerKind, Scales, Site, descriptors,
};
use crate::runtime::target::Backends;

const MARKER: &str =
    "<!-- What follows is generated from the descriptors in src/runtime/ops. -->\n";

fn letters(mut backends: Backends) -> String {
    let letters = [
        (Backends::LITERT, "L"),
        (Backends::REFERENCE, "R"),
        (Backends::BUILTIN, "B"),
        (Backends::XNNPACK, "X"),
        (Backends::MICRO, "M"),
        (Backends::ETHOS_U, "E"),
    ];
    let mut found = Vec::new();
    for (members, letter) in letters {
        if backends.contains(members) {
            backends -= members;
            found.push(letter);
        }
    }
    if found.is_empty() { "-".to_owned() } else { found.join(" ") }
}

fn name(descriptor: &Descriptor) -> String {
    descriptor.custom.map_or_else(|| descriptor.code.to_string(), str::to_owned)
}

fn table(title: &str, columns: &[&str], rows: impl Iterator<Item = Vec<String>>) -> String {
    let line = |cells: String| format!("| {cells} |\n");
    let rows: String = rows.map(|cells| line(cells.join(" | "))).collect();
    format!(
        "\n## {title}\n\n{}|{}\n{rows}",
        line(columns.join(" | ")),
        "---|".repeat(columns.len())
    )
}

fn operator_row(descriptor: &Descriptor) -> Vec<String> {
    let scales = match descriptor.scales {
        _ if (descriptor.int8 | descriptor.int16).is_empty() => "",
        Scales::Free => "free",
        Scales::Selected | Scales::Averaged => "shared",
        Scales::Fixed { .. } => "fixed",
    };
    let forms = [descriptor.float, descriptor.int8, descriptor.int16].map(letters);
    let notes = [scales, descriptor.fragile.unwrap_or("")].map(str::to_owned);
    [&[name(descriptor)][..], &forms, &notes].concat()
}

/// The forms of a layer whose weights have an ordinary shape.
fn layer_rows(descriptor: &Descriptor) -> Vec<Vec<String>> {
    let Some(layer) = descriptor.layer else { return Vec::new() };
    let shape: &[usize] = match layer.kind {
        LayerKind::Dense | LayerKind::MatMul | LayerKind::Table => &[64, 64],
        LayerKind::Conv | LayerKind::Transposed => &[64, 3, 3, 64],
        LayerKind::Depthwise => &[1, 3, 3, 64],
    };
    let mut graph = Graph::default();
    let value = graph.add_value(Value::new("", TensorType::FLOAT32, shape));
    let node = Node::new(descriptor.code, &[value; 3], &[value]);
    let granularities = [
        (Granularity::Tensor, "tensor"),
        (Granularity::Channel, "channel"),
        (Granularity::Block(32), "block"),
    ];
    let mut rows = Vec::new();
    for bits in [8, 4, 2] {
        for (granularity, unit) in granularities {
            let runs = [Compute::Dynamic, Compute::Int8, Compute::Int16].map(|compute| {
                (layer.runs)(&Site::new(&graph, &node), LayerForm { compute, bits, granularity })
            });
            if runs != [Backends::NONE; 3] {
                let weights = [name(descriptor), format!("int{bits} per {unit}")];
                rows.push([&weights[..], &runs.map(letters)].concat());
            }
        }
    }
    rows
}

fn generated() -> String {
    let mut all: Vec<_> = descriptors().collect();
    all.sort_by_key(|descriptor| name(descriptor));
    let is_missing = |code: Op| {
        code != Op::PLACEHOLDER_FOR_GREATER_OP_CODES && all.iter().all(|known| known.code != code)
    };
    let mut missing: Vec<_> =
        Op::NAMED.iter().filter(|named| is_missing(named.1)).map(|named| named.0).collect();
    missing.sort_unstable();
    let missing: Vec<_> = missing.chunks(4).map(|names| names.join(", ")).collect();
    let operators = ["Operator", "Float", "int8", "int16", "Scales", "Why int8 is risky"];
    let layers = ["Operator", "Weights", "Dynamic", "int8", "int16"];
    [
        table("Operators", &operators, all.iter().map(|descriptor| operator_row(descriptor))),
        table("Integer weights", &layers, all.iter().flat_map(|descriptor| layer_rows(descriptor))),
        format!("\n## Builtins without a kernel\n\n{}.\n", missing.join(",\n")),
    ]
    .concat()
}

#[test]
fn no_operator_has_two_descriptors() {
    let mut seen = HashSet::new();
    descriptors().for_each(|d| assert!(seen.insert(name(d)), "{}", name(d)));
}

#[test]
fn the_operator_page_is_current() {
    let path = Path::new(env!("CARGO_MANIFEST_DIR")).join("docs/operators.md");
    let page = std::fs::read_to_string(&path).unwrap().replace("\r\n", "\n");
    let (introduction, tables) = page.split_once(MARKER).unwrap();
    if std::env::var_os("UPDATE_DOCS").is_some() {
        std::fs::write(&path, [introduction, MARKER, &generated()].concat()).unwrap();
    } else {
        assert!(tables == generated(), "run `UPDATE_DOCS=1 cargo test --lib operator_page`");
    }
}
