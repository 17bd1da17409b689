//! Files that release 0.1.0 saved for the digits model, which every later one must read whole.

use serde_json::{Value, json};

use crate::Desk;

const CHECK: &str = "check model.tflite out.tflite --data test.npz --min-sqnr";

#[test]
fn statistics_of_version_1_load() {
    let desk = Desk::new();
    let saved = include_str!("stored/statistics-1.json");
    desk.write("saved.json", saved);
    let summary = desk.json("model.tflite -o out.tflite --statistics saved.json");
    assert_eq!(summary["forms"]["int8 with int8 weights"], 6);
    desk.run(&format!("{CHECK} 30")).success();

    // Every field is still written under its name, and so is still read.
    desk.run("calibrate model.tflite --calibration calibration.npz --samples 32 -o new.json")
        .success();
    let fields = |file: &[u8]| {
        let file: Value = serde_json::from_slice(file).unwrap();
        Vec::from_iter(file["tensors"][0]["profile"].as_object().unwrap().keys().cloned())
    };
    assert_eq!(fields(saved.as_bytes()), fields(&desk.read("new.json")));
}

#[test]
fn a_recipe_of_version_1_loads() {
    let desk = Desk::new();
    desk.write("saved.json", include_str!("stored/recipe-1.json"));
    let summary =
        desk.json("model.tflite -o out.tflite --calibration calibration.npz --recipe saved.json");
    let forms = json!({
    "float": 1,
    "float with fp16 weights": 1,
    "float with int4 weights": 1,
    "int8": 3,
    "int8 with int8 weights": 4,
    });
    assert_eq!(summary["forms"], forms);
    desk.run(&format!("{CHECK} 25")).success();
}
