use serde_json::Value;

use crate::Desk;

const JOB: &str = "model.tflite -o out.tflite --calibration calibration.npz --samples 48";

fn sqnr(desk: &Desk) -> f64 {
    desk.json("check model.tflite out.tflite --data test.npz")["sqnr_db"].as_f64().unwrap()
}

/// The name and the types of each layer in the output.
fn forms(desk: &Desk) -> Vec<[Value; 4]> {
    let form =
        |layer: &Value| ["name", "operator", "activations", "weights"].map(|k| layer[k].clone());
    desk.json("inspect out.tflite")["layers"].as_array().unwrap().iter().map(form).collect()
}

fn input_scale(desk: &Desk) -> f64 {
    desk.json("inspect out.tflite")["signatures"][0]["inputs"][0]["scale"].as_f64().unwrap()
}

#[test]
fn an_error_budget_is_met() {
    let desk = Desk::new();
    let [loose, tight] = [25.0, 55.0].map(|floor| {
        let job = "model.tflite -o out.tflite --calibration calibration.npz";
        let summary = desk.json(&format!("{job} --min-sqnr {floor}"));
        assert!(summary["measurement"]["outputs"][0]["lower_bound_db"].as_f64().unwrap() >= floor);
        (desk.read("out.tflite").len(), sqnr(&desk))
    });
    assert!(loose.0 < tight.0 && 25.0 < loose.1 && loose.1 < tight.1, "{loose:?} {tight:?}");
}

#[test]
fn an_accuracy_budget_needs_labels_and_is_met() {
    let desk = Desk::new();
    let job = "model.tflite -o out.tflite --calibration test.npz --max-drop 3";
    desk.says(job, 2, "give --labels");
    let summary = desk.json(&format!("{job} --labels labels.npy"));
    assert!(summary["measurement"]["accuracy_drop_bound"].as_f64().unwrap() <= 3.0);
    desk.run("check model.tflite out.tflite --data test.npz --labels labels.npy --max-drop 3")
        .success();
}

#[test]
fn a_size_budget_is_met() {
    let desk = Desk::new();
    desk.run(JOB).success();
    let most = desk.read("out.tflite").len() * 9 / 10;
    let summary = desk.json(&format!("{JOB} --max-size {most}"));
    let size = desk.read("out.tflite").len();
    // The bytes above those of int4 go to the layers that need them.
    let least = desk.json(&format!("{JOB} --weights int4 --fast"));
    let sqnr = |summary: &Value| summary["measurement"]["outputs"][0]["sqnr_db"].as_f64().unwrap();
    assert!(desk.read("out.tflite").len() < size && size <= most);
    assert!(sqnr(&summary) > sqnr(&least) + 3.0, "{summary} {least}");
}

#[test]
fn a_missed_budget_writes_nothing() {
    let desk = Desk::new();
    for budget in ["--max-size 2kB", "--min-sqnr 90 --integer-only"] {
        desk.says(&format!("{JOB} {budget}"), 1, "nothing was written");
        assert!(!desk.path("out.tflite").exists());
    }
}

#[test]
fn a_saved_recipe_gives_the_same_forms() {
    let desk = Desk::new();
    for options in [
        "",
        "--min-sqnr 35",
        "--weights fp16",
        "--weights int4 --block-size 32",
        "--activations int16 --io int16",
        "--activations float --per-tensor",
        "--integer-only --io uint8,float",
    ] {
        let first = desk.json(&format!("{JOB} {options} --save-recipe recipe.json"));
        let layers = forms(&desk);
        let second = desk.json(&format!("{JOB} --recipe recipe.json"));
        assert_eq!((&first["forms"], layers), (&second["forms"], forms(&desk)), "{options}");
    }
}

#[test]
fn named_recipes_give_their_forms() {
    let desk = Desk::new();
    for (name, activations, weights) in [
        ("static_wi8_ai8", "int8", "int8"),
        ("static_wi8_ai16", "int16", "int8"),
        ("dynamic_wi8_afp32", "dynamic", "int8"),
        ("dynamic_wi4_afp32", "dynamic", "int4"),
    ] {
        desk.run(&format!("{JOB} --fast --recipe {name}")).success();
        let dense = forms(&desk).into_iter().find(|form| form[1] == "FULLY_CONNECTED").unwrap();
        assert_eq!(dense[2..], [activations, weights], "{name}");
        assert!(sqnr(&desk) > 12.0, "{name}");
    }
    desk.says(&format!("{JOB} --recipe no_such_recipe"), 2, "no_such_recipe");
    desk.says("model.tflite -o out.tflite --recipe static_wi8_ai8", 2, "give --calibration");
}

#[test]
fn a_recipe_cannot_bring_int4_to_an_ethos_u() {
    let desk = Desk::new();
    desk.run(&format!("{JOB} --weights int4 --fast --integer-only --save-recipe int4.json"))
        .success();
    desk.says(
        &format!("{JOB} --recipe int4.json --target ethos-u"),
        0,
        "more bits than the recipe",
    );
    let found = desk.json("inspect out.tflite");
    let breaches = found["breaches"].as_array().unwrap();
    assert!(breaches.iter().all(|breach| breach["effect"] == "falls-back"), "{breaches:?}");
    assert!(forms(&desk).iter().all(|form| form[3] != "int4"));
}

#[test]
fn a_kept_layer_stays_float() {
    let desk = Desk::new();
    desk.run(&format!("{JOB} --fast")).success();
    let layers = forms(&desk);
    let [name, ..] = layers.iter().find(|form| form[1] == "CONV_2D").unwrap();
    desk.says(&format!("{JOB} --keep-float ^{}$", name.as_str().unwrap()), 0, "--keep-float");
    let kept = forms(&desk).into_iter().filter(|form| form[3] == "float32");
    assert_eq!(Vec::from_iter(kept.map(|[name, ..]| name)), std::slice::from_ref(name));
    desk.says(&format!("{JOB} --keep-float nothing"), 2, "matches no operator");
    desk.says(&format!("{JOB} --keep-float ("), 2, "--keep-float `(`");
}

#[test]
fn a_range_sets_the_scale() {
    let desk = Desk::new();
    desk.run(&format!("{JOB} --fast --io int8 --range image=0,2.55")).success();
    assert!((input_scale(&desk) - 0.01).abs() < 1e-7);
    desk.says(&format!("{JOB} --range nothing=0,1"), 2, "no float activation named `nothing`");
    desk.says(&format!("{JOB} --range image=1,0"), 2, "MIN below MAX");
}

#[test]
fn each_range_method_gives_its_own_working_model() {
    let desk = Desk::new();
    let files = ["minmax", "percentile:99.9", "mse", "entropy"].map(|method| {
        desk.run(&format!("{JOB} --fast --ranges {method}")).success();
        assert!(sqnr(&desk) > 20.0, "{method}: {}", sqnr(&desk));
        desk.read("out.tflite")
    });
    assert_eq!(std::collections::HashSet::from(files).len(), 4);
}

#[test]
fn a_report_has_the_layers_and_their_ranges() {
    let desk = Desk::new();
    desk.run(&format!("{JOB} --report page.html")).success();
    let page = String::from_utf8(desk.read("page.html")).unwrap();
    assert!(page.contains(r#""own_sqnr_db":"#) && page.contains(r#""histograms":[{"#));
    desk.run("model.tflite -o out.tflite --report bare.html").success();
    assert!(desk.read("bare.html").len() < page.len());
}

#[test]
fn bad_input_leaves_the_old_output() {
    let desk = Desk::new();
    desk.write("out.tflite", "old");
    desk.write("short.tflite", &desk.read("model.tflite")[..5000]);
    desk.write("short.npz", &desk.read("calibration.npz")[..500]);
    for (job, words) in [
        ("short.tflite", "short.tflite"),
        ("test.npz", "test.npz"),
        ("model.tflite --calibration short.npz", "short.npz"),
        ("model.tflite --calibration labels.npy", "nothing for the model's inputs"),
        ("model.tflite --integer-only", "give --calibration"),
        ("model.tflite --block-size 32", "needs --weights int4"),
        ("model.tflite --report missing/page.html", "missing"),
    ] {
        desk.says(&format!("{job} -o out.tflite"), 2, words);
        assert_eq!(desk.read("out.tflite"), b"old", "{job}");
    }
}
