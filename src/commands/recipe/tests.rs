use serde_json::json;

use super::*;
use crate::model::ir::{Graph, Node, Value};
use crate::model::schema::BuiltinOperator as Op;
use crate::model::tensor::Pool;
use crate::runtime::ops::Compute::{self, Dynamic, Float, Int8, Int16};
use crate::runtime::ops::Granularity::{self, Block, Channel};
use crate::runtime::ops::WeightType;

const FLOAT: Form = Form::FLOAT;

/// A chain of operators, each with its name and the shape of its weights.
fn chain(nodes: &[(Op, &str, &[usize])]) -> Model {
    let mut graph = Graph::default();
    let float = TensorType::FLOAT32;
    let mut last = graph.add_value(Value::new("input", float, &[1, 64]));
    graph.inputs.push(last);
    for &(code, name, shape) in nodes {
        let weights = Value::constant("weights", Pool::default().zeros(float, shape).unwrap());
        let inputs = [last, graph.add_value(weights)];
        last = graph.add_value(Value::new(name, float, &[1, 64]));
        graph.push(Node::new(code, &inputs, &[last]));
    }
    graph.outputs.push(last);
    Model { graphs: vec![graph], ..Model::default() }
}

fn network() -> Model {
    chain(&[
        (Op::CONV_2D, "a/b", &[4, 3, 3, 4]),
        (Op::DEPTHWISE_CONV_2D, "c", &[1, 3, 3, 4]),
        (Op::PRELU, "d", &[4]),
        (Op::ADD, "e", &[4]),
        (Op::FULLY_CONNECTED, "head", &[64, 64]),
    ])
}

fn form(compute: Compute, bits: u32, granularity: Granularity) -> Form {
    let stored = [WeightType::Int2, WeightType::Int4, WeightType::Int8, WeightType::Fp16];
    Form { compute, weights: Some((stored[bits.ilog2() as usize - 1], granularity)) }
}

fn bare(compute: Compute) -> Form {
    Form { compute, weights: None }
}

fn written(rules: &[(&str, &str, Form)]) -> Result<Recipe> {
    let rules = rules.iter().map(|&(regex, operation, form)| Rule::new(regex, operation, form));
    Recipe::from_json(&Recipe(Contents::Written(rules.collect())).to_json())
}

fn forms(recipe: &Recipe, model: &Model) -> Vec<Form> {
    let forms = recipe.resolve(model).unwrap().forms;
    model.graphs[0].order.iter().map(|&node| forms[&(GraphId::new(0), node)]).collect()
}

#[test]
fn named_recipes_reach_the_operators_that_take_them() {
    let [w8, w4] = [8, 4].map(|bits| form(Dynamic, bits, Channel));
    let [s8, s16] = [Int8, Int16].map(|compute| form(compute, 8, Channel));
    for (name, expected) in [
        ("dynamic_wi8_afp32_recipe.json", [w8, w8, FLOAT, FLOAT, w8]),
        ("dynamic_wi4c_afp32", [w4, FLOAT, FLOAT, FLOAT, w4]),
        ("dynamic_wi4c_hr_afp32", [FLOAT, FLOAT, FLOAT, FLOAT, w4]),
        ("dynamic_legacy_wi8_afp32", [FLOAT, FLOAT, FLOAT, FLOAT, w8]),
        ("dynamic_wi4b32_afp32", [FLOAT, FLOAT, FLOAT, FLOAT, form(Dynamic, 4, Block(32))]),
        ("dynamic_wi8b32_afp32", [FLOAT; 5]),
        ("static_wi8_ai16", [s16, s16, FLOAT, bare(Int16), s16]),
        ("sample_advanced_usage", [FLOAT, s8, FLOAT, bare(Int8), form(Float, 4, Channel)]),
    ] {
        assert_eq!(forms(&Recipe::load(name).unwrap(), &network()), expected, "{name}");
    }
    let resolution = Recipe::load("static_wi8_ai8").unwrap().resolve(&network()).unwrap();
    assert_eq!(resolution.io, [TensorType::INT8; 2]);
    assert!(resolution.notices[0].contains("PRELU"));
}

#[test]
fn static_int4_reaches_operators_without_weights() {
    let int4 = form(Int8, 4, Channel);
    let recipe = written(&[(".*", "*", int4)]).unwrap();
    assert_eq!(forms(&recipe, &network()), [int4, FLOAT, FLOAT, bare(Int8), int4]);
}

#[test]
fn precedence_goes_by_groups_of_one_pattern() {
    let [w8, w4] = [8, 4].map(|bits| form(Dynamic, bits, Channel));
    let cases: [(&[_], _); 5] = [
        (&[(".*", "*", w8), (".*", "*", w4)], [w4, FLOAT]),
        (&[(".*", "*", w8), (".+", "*", w4)], [w4, w8]),
        (&[(".*", "*", w8), ("a", "CONV_2D", FLOAT), (".*", "CONV_2D", w4)], [FLOAT, w8]),
        (&[("^a/b;$", "*", w8), ("^c$", "*", w8)], [w8, FLOAT]),
        (&[("^(?!a)", "*", w8)], [FLOAT, w8]),
    ];
    for (rules, expected) in cases {
        assert_eq!(forms(&written(rules).unwrap(), &network())[..2], expected, "{rules:?}");
    }
}

#[test]
fn what_has_no_effect_or_another_is_reported() {
    let config = json!({"compute_precision": "INTEGER", "weight_tensor_config":
        {"num_bits": 8, "symetric": false}});
    let rules = json!([
        {"regex": ".*", "operation": "ADD", "algorithm_key": "no_quantize", "op_config": 0},
        {"regex": ".*", "operation": "*", "algorithm_key": "OCTAV", "op_config": config},
        {"regex": "head$", "operation": "*", "algorithm_key": "no_quantize", "note": ""},
    ]);
    let recipe = Recipe::from_json(&rules.to_string()).unwrap();
    let notices = recipe.resolve(&network()).unwrap().notices.join("\n");
    for expected in ["rule 1 has no", "`symetric`", "`note`", "`;`", "OCTAV", "DEPTHWISE_CONV_2D"] {
        assert!(notices.contains(expected), "{notices}");
    }
    assert_eq!(forms(&recipe, &network())[1], form(Dynamic, 8, Channel));
}

#[test]
fn mistakes_are_named() {
    let sound = written(&[("x", "CONV_2D", form(Dynamic, 4, Channel))]).unwrap().to_json();
    for (right, wrong, expected) in [
        ("CONV_2D", "CONV2D", "rule 1: the operation `CONV2D`"),
        ("CONV_2D", "DEPTHWISE_CONV_2D", "skip_checks"),
        ("CHANNELWISE", "CHANELWISE", "`CHANELWISE`"),
        ("compute_precision", "precision", "`precision`"),
        ("min_max_uniform_quantize", "minmax", "`minmax`"),
        ("op_config", "config", "`op_config`"),
        ("\"x\"", "\"(\"", "regular expression"),
        ("4", "5", "2, 4 or 8 bits"),
        ("]", "", "not JSON"),
    ] {
        let message = Recipe::from_json(&sound.replace(right, wrong)).unwrap_err().to_string();
        assert!(message.contains(expected), "{message}");
    }
    assert!(Recipe::from_json("[]").is_err());
    assert!(Recipe::load("dynamic_wi3c_afp32").unwrap_err().to_string().contains("neither"));
}

#[test]
fn sections_take_their_own_recipe_or_the_default() {
    let folder = tempfile::tempdir().unwrap();
    let map = folder.path().join("map.json");
    let own = written(&[("a", "*", FLOAT)]).unwrap();
    std::fs::write(folder.path().join("own.json"), own.to_json()).unwrap();
    std::fs::write(&map, r#"{"embedder": "own.json", "default": "static_wi8_ai8"}"#).unwrap();
    let recipe = Recipe::load(&map).unwrap();
    assert_eq!(recipe.for_section(Some("embedder")), Some(&own));
    assert_eq!(recipe.for_section(Some("other")), Recipe::named("static_wi8_ai8").as_ref());
    assert_eq!(recipe.for_section(None), None);
    assert!(recipe.resolve(&network()).is_err());
    assert_eq!(Recipe::load("gemma4_mixed48_b32").unwrap().for_section(Some("other")), None);
    for inner in ["map.json", "gemma4_mixed48"] {
        std::fs::write(&map, json!({"default": inner}).to_string()).unwrap();
        assert!(Recipe::load(&map).is_err());
    }
}

#[test]
fn a_saved_recipe_gives_the_same_forms() {
    let layers = [
        FLOAT,
        form(Float, 16, Granularity::Tensor),
        form(Float, 2, Channel),
        form(Dynamic, 4, Block(16)),
        form(Dynamic, 4, Block(64)),
        form(Int8, 4, Granularity::Tensor),
        form(Int16, 8, Channel),
    ];
    let others = [FLOAT, bare(Int8), bare(Int16)];
    let mut random = fastrand::Rng::with_seed(1);
    let types = [TensorType::FLOAT32, TensorType::INT8, TensorType::UINT8, TensorType::INT16];
    for _ in 0..100 {
        let node = |_| {
            let name = ["", "a", "a;a", "x[0].*$\\", "é\n"][random.usize(..5)];
            match random.bool() {
                true => ((Op::FULLY_CONNECTED, name, &[64, 64][..]), layers[random.usize(..7)]),
                false => ((Op::PRELU, name, &[64][..]), others[random.usize(..3)]),
            }
        };
        let (nodes, chosen): (Vec<_>, Vec<_>) = (0..8).map(node).unzip();
        let model = chain(&nodes);
        let io = [0; 2].map(|_| types[random.usize(..4)]);
        let saved = Recipe::from_forms(&model, |_, node| chosen[node.index()], io).to_json();
        let recipe = Recipe::from_json(&saved).unwrap();
        assert_eq!(forms(&recipe, &model), chosen);
        let resolution = recipe.resolve(&model).unwrap();
        assert_eq!((resolution.io, resolution.notices), (io, Vec::new()));
    }
}
