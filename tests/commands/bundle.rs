use flatbuffers::{FlatBufferBuilder, field_index_to_field_offset as slot};

use crate::Desk;

const ALIGNMENT: usize = 16 << 10;
const TOKENIZER: &[u8] = b"the tokenizer's bytes";

/// A folder that also has `in.litertlm`: the model, and then a tokenizer.
fn desk() -> Desk {
    let desk = Desk::new();
    let mut builder = FlatBufferBuilder::new();
    macro_rules! table {
        ($($slot:literal: $value:expr),*) => {{
            let start = builder.start_table();
            $(builder.push_slot_always(slot($slot), $value);)*
            builder.end_table(start)
        }};
    }
    let key = builder.create_string("model_type");
    let text = builder.create_string("tf_lite_aux");
    let value = table!(0: text);
    let item = table!(0: key, 1: 9_u8, 2: value);
    let items = builder.create_vector(&[item]);
    let mut body = Vec::new();
    let sections = [(3_u8, &desk.read("model.tflite")[..]), (4, TOKENIZER)].map(|(kind, bytes)| {
        body.resize(body.len().next_multiple_of(ALIGNMENT), 0);
        let begin = (ALIGNMENT + body.len()) as u64;
        body.extend(bytes);
        table!(0: items, 1: begin, 2: begin + bytes.len() as u64, 3: kind)
    });
    let sections = builder.create_vector(&sections);
    let listing = table!(0: sections);
    let root = table!(1: listing);
    builder.finish_minimal(root);
    let header = builder.finished_data();
    let end = (32 + header.len() as u64).to_le_bytes();
    let mut head = [&b"LITERTLM\x01"[..], &[0; 15], &end, header].concat();
    head.resize(ALIGNMENT, 0);
    desk.write("in.litertlm", [head, body].concat());
    desk
}

#[test]
fn the_model_in_a_bundle_is_quantized_and_the_rest_kept() {
    let desk = desk();
    for options in ["", "--calibration calibration.npz --samples 32", "--recipe dynamic_wi8_afp32"]
    {
        let summary = desk.json(&format!("in.litertlm -o out.litertlm {options}"));
        desk.run(&format!("model.tflite -o out.tflite {options}")).success();
        let bundle = desk.read("out.litertlm");
        assert!(bundle[ALIGNMENT..].starts_with(&desk.read("out.tflite")), "{options}");
        assert!(bundle.ends_with(TOKENIZER) && summary["bytes"] == bundle.len());
        desk.run("check in.litertlm out.litertlm --data test.npz --min-sqnr 20").success();
    }
}

#[test]
fn the_recipe_of_a_bundle_can_be_replayed() {
    let desk = desk();
    let job = "in.litertlm -o out.litertlm";
    let first = desk.json(&format!("{job} --weights int4 --save-recipe recipe.json"));
    assert_eq!(first["forms"], desk.json(&format!("{job} --recipe recipe.json"))["forms"]);
}

#[test]
fn a_refused_report_leaves_no_output() {
    let desk = desk();
    desk.says("in.litertlm -o out.litertlm --report page.html", 2, "not a bundle");
    assert!(!desk.path("out.litertlm").exists());
}
