//! Recipes in litert-quantizer's format: rules that fix the form of each operator.
//!
//! Matching and precedence are that tool's. Beyond them, a rule may name any builtin operator, give
//! any block size, or single out one of several operators that share a name.

mod matching;
mod named;
mod ranges;
mod resolve;
mod rule;
#[cfg(test)]
mod tests;
mod validity;

use std::collections::BTreeMap;
use std::path::Path;

use serde::Serialize;
use serde_json::Value as Json;

pub use ranges::calibration_ranges;
pub use resolve::Resolution;

use crate::model::ir::{GraphId, Model, NodeId};
use crate::model::schema::TensorType;
use crate::model::tensor::map_file;
use crate::runtime::ops::Form;
use crate::support::error::{Context, Result, ensure, invalid};
use matching::Ranking;
use rule::Rule;

/// Rules that say how each operator is quantized, for a model or for the models of a bundle.
#[derive(Clone, Debug, PartialEq, Serialize)]
#[serde(transparent)]
pub struct Recipe(Contents);

#[derive(Clone, Debug, PartialEq, Serialize)]
#[serde(untagged)]
enum Contents {
    Named(Vec<Rule>),
    Written(Vec<Rule>),
    /// By the type of model in a bundle. These hold no further sections.
    Sections(BTreeMap<String, Recipe>),
}

impl Recipe {
    /// One of litert-quantizer's named recipes, such as `dynamic_wi8_afp32`, or else a JSON file.
    pub fn load(name_or_path: impl AsRef<Path>) -> Result<Self> {
        Self::find(name_or_path.as_ref(), None)
    }

    /// Reads an array of rules, or an object with a recipe for each type of model in a bundle.
    pub fn from_json(json: &str) -> Result<Self> {
        Self::parse(json.as_bytes(), Path::new(""), false)
    }

    /// The recipe as a JSON file.
    pub fn to_json(&self) -> String {
        serde_json::to_string_pretty(self).expect("every key is a string") + "\n"
    }

    /// The recipe for a model in a bundle; none if that model is to be copied unchanged.
    pub(crate) fn for_section(&self, model_type: Option<&str>) -> Option<&Self> {
        let model_type = model_type?;
        let Contents::Sections(sections) = &self.0 else { return Some(self) };
        sections.get(model_type).or_else(|| sections.get("default"))
    }

    /// What the recipe asks of `model`. Give it the model as imported: rules go by the names there.
    pub(crate) fn resolve(&self, model: &Model) -> Result<Resolution> {
        match &self.0 {
            Contents::Named(rules) => resolve::resolve(rules, model, false),
            Contents::Written(rules) => resolve::resolve(rules, model, true),
            Contents::Sections(_) => Err(invalid!(
                "it is for a .litertlm bundle; a single model needs an array of rules"
            )),
        }
        .at(|| "the recipe")
    }

    /// The recipe that resolves on `model` to these forms, and these types of inputs and outputs.
    pub(crate) fn from_forms(
        model: &Model,
        form: impl Fn(GraphId, NodeId) -> Form,
        io: [TensorType; 2],
    ) -> Self {
        Self(Contents::Written(resolve::rules_for(model, form, io)))
    }

    /// The recipe for a bundle, from that of each type of model in it.
    pub(crate) fn from_sections(sections: impl IntoIterator<Item = (String, Self)>) -> Self {
        Self(Contents::Sections(sections.into_iter().collect()))
    }

    fn named(name: &str) -> Option<Self> {
        let plain = |rules| Self(Contents::Named(rules));
        let section = |(key, rules): (&str, _)| (key.to_owned(), plain(rules));
        let sections =
            || Some(Self::from_sections(named::sections(name)?.into_iter().map(section)));
        named::rules(name).map(plain).or_else(sections)
    }

    /// `referrer` is the folder of the recipe for a bundle that gave this name, if one did.
    fn find(name: &Path, referrer: Option<&Path>) -> Result<Self> {
        let text = name.to_string_lossy();
        if let Some(recipe) = Self::named(&text) {
            return Ok(recipe);
        }
        let mut paths =
            [name.to_owned()].into_iter().chain(referrer.map(|folder| folder.join(name)));
        match paths.find(|path| path.exists()) {
            Some(path) => {
                let folder = path.parent().unwrap_or(&path);
                Self::parse(&map_file(&path)?, folder, referrer.is_some()).at(|| path.display())
            }
            None => text.strip_suffix("_recipe.json").and_then(Self::named).ok_or_else(|| {
                invalid!(
                    "the recipe `{text}` is neither a file nor a name such as dynamic_wi8_afp32, \
                     dynamic_wi4b32_afp32, weight_only_wi8_afp32 or static_wi8_ai8"
                )
            }),
        }
    }

    fn parse(json: &[u8], folder: &Path, is_section: bool) -> Result<Self> {
        let json = serde_json::from_slice(json).map_err(|error| invalid!("not JSON: {error}"))?;
        let sections = match json {
            Json::Object(keys) if !is_section && !keys.contains_key("regex") => keys,
            rules => return Self::from_rules(rules),
        };
        ensure!(!sections.is_empty(), "it is empty");
        let section = |json| {
            let recipe = match json {
                Json::String(name) => Self::find(name.as_ref(), Some(folder))?,
                rules => Self::from_rules(rules)?,
            };
            ensure!(
                !matches!(recipe.0, Contents::Sections(_)),
                "it is a recipe for a whole bundle"
            );
            Ok(recipe)
        };
        let sections = sections.into_iter().map(|(key, json)| {
            let recipe = section(json).at(|| format!("`{key}`"))?;
            Ok((key, recipe))
        });
        sections.collect::<Result<Vec<_>>>().map(Self::from_sections)
    }

    fn from_rules(json: Json) -> Result<Self> {
        let Json::Array(rules) = json else { return Err(invalid!("expected an array of rules")) };
        ensure!(!rules.is_empty(), "it has no rules");
        let rules =
            (1..).zip(rules).map(|(at, rule)| Rule::parse(rule).at(|| format!("rule {at}")));
        let rules = rules.collect::<Result<Vec<_>>>()?;
        Ranking::new(&rules)?;
        Ok(Self(Contents::Written(rules)))
    }
}
