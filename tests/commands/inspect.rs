use flatbuffers::{FlatBufferBuilder, field_index_to_field_offset as slot};
use serde_json::json;

use crate::Desk;

#[test]
fn a_float_model_is_described() {
    let found = Desk::new().json("inspect model.tflite");
    let input = &found["signatures"][0]["inputs"][0];
    assert_eq!((&input["name"], &input["dtype"]), (&json!("image"), &json!("float32")));
    let layers = found["layers"].as_array().unwrap();
    let constants: u64 = layers.iter().map(|layer| layer["bytes"].as_u64().unwrap()).sum();
    let size = found["bytes"].as_u64().unwrap();
    assert!((size * 9 / 10..size).contains(&constants));
    assert!(found["macs"].as_u64().unwrap() > constants / 4);
    let on_cpu = json!(["LiteRT reference", "LiteRT builtin", "XNNPACK", "TFLite Micro"]);
    assert_eq!(found["runs_on"], on_cpu);
}

#[test]
fn a_truncated_model_is_refused() {
    let desk = Desk::new();
    desk.write("half.tflite", &desk.read("model.tflite")[..5000]);
    desk.says("inspect half.tflite", 2, "half.tflite");
}

/// A `.litertlm` file of unnamed models, a mebibyte apart.
fn bundle(models: &[Vec<u8>]) -> Vec<u8> {
    let mut builder = FlatBufferBuilder::new();
    let mut entries = Vec::new();
    for (model, begin) in models.iter().zip((1_u64..).map(|place| place << 20)) {
        let entry = builder.start_table();
        builder.push_slot_always(slot(1), begin);
        builder.push_slot_always(slot(2), begin + model.len() as u64);
        builder.push_slot_always(slot(3), 3_u8);
        entries.push(builder.end_table(entry));
    }
    let mut inner = builder.create_vector(&entries).as_union_value();
    for field in [0, 1] {
        let table = builder.start_table();
        builder.push_slot_always(slot(field), inner);
        inner = builder.end_table(table).as_union_value();
    }
    builder.finish_minimal(inner);
    let header = builder.finished_data();
    let end = (32 + header.len() as u64).to_le_bytes();
    let mut file = [&b"LITERTLM\x01"[..], &[0; 15], &end, header].concat();
    for model in models {
        file.resize(file.len().next_multiple_of(1 << 20), 0);
        file.extend(model);
    }
    file
}

#[test]
fn a_bundle_stands_for_its_largest_model() {
    let desk = Desk::new();
    let model = desk.read("model.tflite");
    desk.damage_model("model.tflite");
    desk.edit_model("other.tflite", b"scores", b"others");
    let other = desk.read("other.tflite");
    let padded = |model: &[u8]| [model, &[0; 16]].concat();
    desk.write("first.litertlm", bundle(&[padded(&model), other.clone()]));
    desk.write("second.litertlm", bundle(&[model, padded(&other)]));
    desk.says("inspect second.litertlm", 0, "others");
    desk.says("inspect second.litertlm --section 0", 0, "scores");
    desk.says("inspect second.litertlm --section 2", 2, "no such model");
    desk.says("check first.litertlm second.litertlm --data test.npz --min-sqnr 99", 0, "scores");
}
