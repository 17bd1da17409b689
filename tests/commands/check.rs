use crate::Desk;

const DAMAGED: &str = "check model.tflite damaged.tflite --data test.npz --labels labels.npy";

fn desk() -> Desk {
    let desk = Desk::new();
    desk.damage_model("damaged.tflite");
    desk
}

#[test]
fn a_model_equals_itself() {
    let found = desk().json(&DAMAGED.replace("damaged", "model"));
    let output = &found["outputs"][0];
    assert_eq!((&found["sqnr_db"], &output["agreement"]), (&99.0.into(), &100.0.into()));
    assert_eq!(output["kind"], "probabilities");
    assert!(output["accuracy"]["candidate"].as_f64().unwrap() > 90.0);
}

#[test]
fn each_gate_sets_the_exit_status() {
    let desk = desk();
    let gates = [
        ("min-sqnr", "-20", "40"),
        ("min-agreement", "2", "100"),
        ("max-drop", "100", "0"),
        ("max-size", "1MB", "1kB"),
    ];
    for (gate, loose, tight) in gates {
        desk.says(&format!("{DAMAGED} --{gate} {loose}"), 0, &format!("pass --{gate}"));
        desk.says(&format!("{DAMAGED} --{gate} {tight} -q"), 1, &format!("missed --{gate}"));
    }
}

#[test]
fn junit_counts_the_failures() {
    let desk = desk();
    desk.run(&format!("{DAMAGED} --min-sqnr 40 --max-size 1MB --junit gates.xml")).code(1);
    let xml = String::from_utf8(desk.read("gates.xml")).unwrap();
    assert!(xml.contains(r#"tests="2" failures="1""#), "{xml}");
}

#[test]
fn only_the_damaged_layer_has_an_error_of_its_own() {
    let found = desk().json(&format!("{DAMAGED} --layers"));
    let layers = found["layers"].as_array().unwrap();
    let inexact = |key: &str| layers.iter().filter(|layer| layer[key] != 99.0).count();
    assert_eq!(inexact("own_sqnr_db"), 1);
    assert!(inexact("accumulated_sqnr_db") > 1);
}

#[test]
fn threads_do_not_change_the_figures() {
    let desk = desk();
    let [one, five] = [1, 5].map(|n| desk.json(&format!("{DAMAGED} --layers --threads {n}")));
    assert_eq!(one, five);
}

#[test]
fn what_cannot_be_judged_is_refused() {
    let desk = desk();
    let both = "check model.tflite damaged.tflite";
    desk.says(both, 2, "needs data");
    desk.says(&format!("{both} --random 3"), 0, "random inputs");
    desk.says(&format!("{both} --data test.npz --max-drop 1"), 2, "needs labels");
    desk.says(&format!("{both} --data test.npz --min-agreement 0.99"), 2, "percentage");
}
