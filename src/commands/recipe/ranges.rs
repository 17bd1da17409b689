//! The calibration results that litert-quantizer saves.

use std::collections::BTreeMap;

use serde::Deserialize;
use serde_json::Value as Json;

use crate::model::numeric::Range;
use crate::support::error::{Result, ensure, invalid};

#[derive(Deserialize)]
struct Results {
    model_qsvs: Option<BTreeMap<String, Entry>>,
}

/// Each end is a number, perhaps inside arrays.
#[derive(Deserialize)]
struct Entry {
    #[serde(default)]
    min: Json,
    #[serde(default)]
    max: Json,
}

/// The range of each tensor, by name. Those without a finite one are left out.
pub fn calibration_ranges(json: &[u8]) -> Result<BTreeMap<String, Range>> {
    let json = standard(json);
    let read = || match serde_json::from_slice::<Results>(&json)?.model_qsvs {
        Some(entries) => Ok(entries),
        // Older files are the map itself.
        None => serde_json::from_slice(&json),
    };
    let entries = read().map_err(|error| invalid!("not calibration results: {error}"))?;
    let mut ranges = BTreeMap::new();
    for (name, entry) in entries {
        let (Some(min), Some(max)) = (end(&entry.min, f32::min), end(&entry.max, f32::max)) else {
            continue;
        };
        ensure!(min <= max, "`{name}` has the min {min}, above its max {max}");
        ranges.insert(name, Range { min, max });
    }
    ensure!(!ranges.is_empty(), "no tensor in these calibration results has a min and a max");
    Ok(ranges)
}

fn end(json: &Json, further: fn(f32, f32) -> f32) -> Option<f32> {
    match json {
        Json::Array(items) => items.iter().filter_map(|item| end(item, further)).reduce(further),
        _ => json.as_f64().map(|x| x as f32).filter(|x| x.is_finite()),
    }
}

/// `json` with `null` for each of the words that Python writes for numbers that are not finite.
fn standard(mut json: &[u8]) -> Vec<u8> {
    let mut result = Vec::with_capacity(json.len());
    let mut in_string = false;
    while let [first, ..] = *json {
        let words = ["NaN", "Infinity", "-Infinity"].map(str::as_bytes);
        let word = words.into_iter().find(|word| !in_string && json.starts_with(word));
        let len = word.map_or(if first == b'\\' { json.len().min(2) } else { 1 }, <[u8]>::len);
        result.extend(if word.is_some() { b"null" } else { &json[..len] });
        in_string ^= first == b'"';
        json = &json[len..];
    }
    result
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn both_layouts_and_every_nesting_are_read() {
        let entries = r#"{"a\"NaN": {"min": [[-1.5]], "max": [2], "mu2": [NaN]}, "b": {},
            "c": {"min": -Infinity, "max": Infinity}, "d": {"min": 0, "max": 0.5}}"#;
        let expected = [("a\"NaN", -1.5, 2.0), ("d", 0.0, 0.5)];
        let expected = expected.map(|(name, min, max)| (name.to_owned(), Range { min, max }));
        for json in [entries, &format!(r#"{{"model_qsvs": {entries}, "metadata": {{"n": 1}}}}"#)] {
            assert_eq!(calibration_ranges(json.as_bytes()).unwrap(), expected.clone().into());
        }
    }

    #[test]
    fn other_files_are_refused() {
        for json in ["", "[]", "{}", "\"\\", r#"{"a": 1}"#, r#"{"a": {"min": 1, "max": 0}}"#] {
            assert!(calibration_ranges(json.as_bytes()).is_err(), "{json}");
        }
    }
}
