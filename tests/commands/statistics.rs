use serde_json::{Value, json};

use crate::Desk;

const JOB: &str = "model.tflite -o out.tflite --io int8";

/// Writes 25 seeded images for each of four shards, each brighter than the last, and all together.
fn write_shards(desk: &Desk) {
    let npy = |pixels: &[f32]| {
        let shape = format!("({}, 8, 8, 1)", pixels.len() / 64);
        let header = format!("{{'descr': '<f4', 'fortran_order': False, 'shape': {shape}}}");
        let header = format!("{header:117}\n");
        [b"\x93NUMPY\x01\0\x76\0", header.as_bytes(), bytemuck::cast_slice(pixels)].concat()
    };
    let mut rng = fastrand::Rng::with_seed(1);
    let pixel = |at: usize| rng.f32() * (0.7 + 0.1 * (at / (25 * 64)) as f32);
    let pixels = Vec::from_iter((0..100 * 64).map(pixel));
    desk.write("all.npy", npy(&pixels));
    for (index, shard) in pixels.chunks(25 * 64).enumerate() {
        desk.write(&format!("{index}.npy"), npy(shard));
    }
}

/// The scale of each tensor of a model that has just one.
fn scales(model: &[u8]) -> Vec<f32> {
    let words = model.as_chunks().0;
    // A flatbuffer vector is its length, and then its elements.
    let single = words.windows(2).filter(|pair| u32::from_le_bytes(pair[0]) == 1);
    single.map(|pair| f32::from_le_bytes(pair[1])).filter(|x| (1e-4..1.0).contains(x)).collect()
}

#[test]
fn merged_shards_give_the_model_that_all_samples_give() {
    let desk = Desk::new();
    write_shards(&desk);
    for name in ["all", "0", "1", "2", "3"] {
        desk.run(&format!("calibrate model.tflite --calibration {name}.npy -o {name}.json"))
            .success();
    }
    for method in ["", "--ranges minmax", "--ranges percentile:99.9"] {
        let [whole, merged] = [&["all"][..], &["0", "1", "2", "3"]].map(|names| {
            let files = String::from_iter(names.iter().map(|n| format!(" --statistics {n}.json")));
            desk.says(&format!("{JOB} {method} {files}"), 0, "not measured");
            scales(&desk.read("out.tflite"))
        });
        assert!(whole.len() > 3 && whole.len() == merged.len());
        let agree = whole.iter().zip(&merged).all(|(a, b)| (a / b - 1.0).abs() < 0.01);
        assert!(agree, "{method}: {whole:?} and {merged:?}");
    }
}

#[test]
fn foreign_or_truncated_statistics_are_refused() {
    let desk = Desk::new();
    desk.damage_model("other.tflite");
    desk.run("calibrate other.tflite --calibration test.npz --samples 8 -o other.json").success();
    desk.write("short.json", &desk.read("other.json")[..300]);
    desk.says(&format!("{JOB} --statistics other.json"), 2, "belong to another model");
    desk.says(&format!("{JOB} --statistics short.json"), 2, "truncated");
    desk.says(&format!("{JOB} --statistics other.json --calibration test.npz"), 2, "not both");
    assert!(!desk.path("out.tflite").exists());
}

#[test]
fn the_calibration_results_of_litert_quantizer_are_read() {
    let desk = Desk::new();
    desk.run("calibrate model.tflite --calibration test.npz --samples 8 -o ours.json").success();
    let ours: Value = serde_json::from_slice(&desk.read("ours.json")).unwrap();
    let range = |tensor: &Value| {
        (tensor["name"].as_str().unwrap().to_owned(), json!({"min": [[-12.8]], "max": [[12.7]]}))
    };
    let ranges = serde_json::Map::from_iter(ours["tensors"].as_array().unwrap().iter().map(range));
    desk.write("theirs.json", json!({"model_qsvs": ranges}).to_string());
    desk.run(&format!("{JOB} --statistics theirs.json")).success();
    let input = &desk.json("inspect out.tflite")["signatures"][0]["inputs"][0];
    assert!((input["scale"].as_f64().unwrap() - 0.1).abs() < 1e-6, "{input}");
    desk.write("theirs.json", r#"{"elsewhere": {"min": 0, "max": 1}}"#);
    desk.says(&format!("{JOB} --statistics theirs.json"), 2, "names no tensor");
}
