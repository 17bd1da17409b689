//! The recipes that litert-quantizer knows by name.

use super::rule::{ANY, Algorithm, Rule};
use crate::runtime::ops::Compute::{self, Dynamic, Float, Int8, Int16};
use crate::runtime::ops::Granularity::{self, Block, Channel};
use crate::runtime::ops::{Form, WeightType};

const EVERYWHERE: &str = ".*";

fn form(compute: Compute, stored: WeightType, granularity: Granularity) -> Form {
    Form { compute, weights: Some((stored, granularity)) }
}

fn everything(compute: Compute, stored: WeightType) -> Rule {
    Rule::new(EVERYWHERE, ANY, form(compute, stored, Channel))
}

pub fn rules(name: &str) -> Option<Vec<Rule>> {
    let int8 = WeightType::Int8;
    let int4 = WeightType::Int4;
    let asymmetric = |rule: Rule| rule.configured(|config| config.weights.symmetric = false);
    Some(vec![match name {
        "static_wi8_ai8" | "default_a8w8" => everything(Int8, int8),
        "static_wi8_ai16" | "default_a16w8" => everything(Int16, int8),
        "weight_only_wi8_afp32" => everything(Float, int8),
        "weight_only_wi4_afp32" => everything(Float, int4),
        "default_af32w8float" => asymmetric(everything(Float, int8)),
        "default_af32w4float" => asymmetric(everything(Float, int4)),
        "dynamic_wi8_afp32" => everything(Dynamic, int8),
        "dynamic_wi4_afp32" => everything(Dynamic, int4),
        "dynamic_wi8_afp32_hadamard" => return rules("dynamic_wi8c_hr_afp32"),
        "dynamic_wi4_afp32_hadamard" => return rules("dynamic_wi4c_hr_afp32"),
        "dynamic_legacy_wi8_afp32" => {
            everything(Dynamic, int8).configured(|config| config.min_weight_elements = 1024)
        }
        "sample_advanced_usage" => {
            return Some(vec![
                everything(Int8, int8),
                Rule::new(EVERYWHERE, "FULLY_CONNECTED", form(Float, int4, Channel)),
                Rule::new(EVERYWHERE, "CONV_2D", Form::FLOAT),
            ]);
        }
        _ => {
            let middle = name.strip_prefix("dynamic_wi")?.strip_suffix("_afp32")?;
            let (stored, scheme) = match middle.split_at_checked(1)? {
                ("8", scheme) => (int8, scheme),
                ("4", scheme) => (int4, scheme),
                ("2", scheme) => (WeightType::Int2, scheme),
                _ => return None,
            };
            dynamic(ANY, stored, scheme)?
        }
    }])
}

fn dynamic(operation: &str, stored: WeightType, scheme: &str) -> Option<Rule> {
    let (granularity, algorithm) = match scheme {
        "c" => (Channel, Algorithm::MinMax),
        "c_hr" => (Channel, Algorithm::DecomposedHadamard),
        "b32" => (Block(32), Algorithm::MinMax),
        "b64" => (Block(64), Algorithm::MinMax),
        _ => return None,
    };
    let rule = Rule::new(EVERYWHERE, operation, form(Dynamic, stored, granularity));
    Some(rule.with_algorithm(algorithm))
}

/// The rules for each type of model in a bundle.
pub fn sections(name: &str) -> Option<Vec<(&'static str, Vec<Rule>)>> {
    let scheme = match name {
        "dynamic_wi8_afp32_litertlm" => {
            return Some(vec![("default", rules("dynamic_wi8_afp32")?)]);
        }
        "gemma4_mixed48" => "c",
        "gemma4_mixed48_hr" => "c_hr",
        "gemma4_mixed48_b32" => "b32",
        "gemma4_mixed48_b64" => "b64",
        _ => return None,
    };
    let tables = vec![dynamic("EMBEDDING_LOOKUP", WeightType::Int4, scheme)?];
    let layers = vec![
        dynamic("FULLY_CONNECTED", WeightType::Int4, scheme)?,
        Rule::new("per_layer", "FULLY_CONNECTED", form(Dynamic, WeightType::Int8, Channel)),
    ];
    Some(vec![
        ("tf_lite_embedder", tables.clone()),
        ("tf_lite_per_layer_embedder", tables),
        ("tf_lite_prefill_decode", layers),
    ])
}
