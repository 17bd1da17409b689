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
