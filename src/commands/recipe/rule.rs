//! One rule of a recipe, as files spell it.

use serde::{Deserialize, Serialize};
use serde_json::{Map, Value as Json};

use crate::model::schema::TensorType;
use crate::runtime::ops::{Compute, Form, Granularity, WeightType};
use crate::support::error::{Result, ensure, invalid};

/// The operation that stands for every operator that litert-quantizer knows.
pub const ANY: &str = "*";

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Rule {
    pub regex: String,
    pub operation: String,
    pub algorithm_key: Algorithm,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub op_config: Option<Config>,
    /// Our addition, for operators that share a name: a subgraph, and an operator's place in it.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub position: Option<[usize; 2]>,
    #[serde(flatten)]
    unknown: Map<String, Json>,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum Algorithm {
    #[serde(rename = "no_quantize")]
    None,
    #[serde(rename = "min_max_uniform_quantize")]
    MinMax,
    #[serde(rename = "float_casting")]
    FloatCasting,
    #[serde(rename = "dequantized_weight_recovery")]
    Recovery,
    #[serde(rename = "OCTAV")]
    Octav,
    #[serde(rename = "MSE")]
    Mse,
    #[serde(rename = "GPTQ")]
    Gptq,
    #[serde(rename = "OSCAR")]
    Oscar,
    #[serde(rename = "HADAMARD_ROTATION")]
    Hadamard,
    #[serde(rename = "DECOMPOSED_HADAMARD_ROTATION")]
    DecomposedHadamard,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Config {
    #[serde(rename = "weight_tensor_config")]
    pub weights: Numbers,
    #[serde(rename = "activation_tensor_config", skip_serializing_if = "Option::is_none")]
    pub activations: Option<Numbers>,
    #[serde(default)]
    pub compute_precision: Precision,
    #[serde(default)]
    pub explicit_dequantize: bool,
    #[serde(default)]
    pub skip_checks: bool,
    #[serde(default, skip_serializing_if = "is_zero")]
    pub min_weight_elements: usize,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "UPPERCASE")]
pub enum Precision {
    Integer,
    #[default]
    Float,
}

/// How a tensor is stored.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Numbers {
    pub num_bits: u32,
    #[serde(default = "yes")]
    pub symmetric: bool,
    #[serde(default)]
    pub dtype: Kind,
    #[serde(default = "tensorwise")]
    granularity: String,
    #[serde(default, skip_serializing_if = "is_zero")]
    block_size: i32,
    #[serde(flatten)]
    unknown: Map<String, Json>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "UPPERCASE")]
pub enum Kind {
    #[default]
    Int,
    Uint,
    Float,
}

const GRANULARITIES: [(&str, Granularity); 6] = [
    ("TENSORWISE", Granularity::Tensor),
    ("CHANNELWISE", Granularity::Channel),
    ("BLOCKWISE_32", Granularity::Block(32)),
    ("BLOCKWISE_64", Granularity::Block(64)),
    ("BLOCKWISE_128", Granularity::Block(128)),
    ("BLOCKWISE_256", Granularity::Block(256)),
];

fn yes() -> bool {
    true
}

fn tensorwise() -> String {
    GRANULARITIES[0].0.to_owned()
}

fn is_zero<T: Default + PartialEq>(number: &T) -> bool {
    *number == T::default()
}

impl Numbers {
    fn new(num_bits: u32, dtype: Kind, symmetric: bool, granularity: Granularity) -> Self {
        let named = GRANULARITIES.iter().find(|named| named.1 == granularity);
        let (name, block_size) = match (named, granularity) {
            (None, Granularity::Block(size)) => ("BLOCKWISE", size as i32),
            _ => (named.unwrap_or(&GRANULARITIES[0]).0, 0),
        };
        let granularity = name.to_owned();
        Self { num_bits, symmetric, dtype, granularity, block_size, unknown: Map::new() }
    }

    /// Activations of the given type; none if it is float.
    pub fn activations(dtype: TensorType) -> Option<Self> {
        let (bits, kind) = match dtype {
            TensorType::INT8 => (8, Kind::Int),
            TensorType::UINT8 => (8, Kind::Uint),
            TensorType::INT16 => (16, Kind::Int),
            _ => return None,
        };
        Some(Self::new(bits, kind, bits == 16, Granularity::Tensor))
    }

    pub fn granularity(&self) -> Result<Granularity> {
        if self.block_size > 0 {
            return Ok(Granularity::Block(self.block_size as usize));
        }
        let named = GRANULARITIES.iter().find(|named| named.0 == self.granularity);
        named.map(|named| named.1).ok_or_else(|| {
            let names = GRANULARITIES.map(|named| named.0).join(", ");
            invalid!("the granularity `{}` is not one of {names}", self.granularity)
        })
    }
}

impl Config {
    /// The type of the activations.
    pub fn dtype(&self) -> Result<TensorType> {
        match self.activations.as_ref().map(|numbers| (numbers.dtype, numbers.num_bits)) {
            None => Ok(TensorType::FLOAT32),
            Some((Kind::Int, 8)) => Ok(TensorType::INT8),
            Some((Kind::Uint, 8)) => Ok(TensorType::UINT8),
            Some((Kind::Int, 16)) => Ok(TensorType::INT16),
            Some(_) => Err(invalid!("activations must be INT of 8 or 16 bits, or UINT of 8")),
        }
    }

    /// What the rule asks of an operator that has weights.
    pub fn form(&self) -> Result<Form> {
        let stored = match (self.weights.dtype, self.weights.num_bits) {
            (Kind::Int, 2) => WeightType::Int2,
            (Kind::Int, 4) => WeightType::Int4,
            (Kind::Int, 8) => WeightType::Int8,
            (Kind::Float, 16) => WeightType::Fp16,
            _ => return Err(invalid!("weights must be INT of 2, 4 or 8 bits, or FLOAT of 16")),
        };
        let compute = match (self.dtype()?, self.compute_precision) {
            (TensorType::FLOAT32, Precision::Float) => Compute::Float,
            (_, Precision::Float) => {
                return Err(invalid!("integer activations need the compute_precision INTEGER"));
            }
            (TensorType::FLOAT32, _) => Compute::Dynamic,
            (TensorType::INT16, _) => Compute::Int16,
            _ => Compute::Int8,
        };
        ensure!(
            stored != WeightType::Fp16 || compute == Compute::Float,
            "FLOAT weights need the compute_precision FLOAT, and no activation_tensor_config"
        );
        Ok(Form { compute, weights: Some((stored, self.weights.granularity()?)) })
    }
}

impl Rule {
    pub fn new(regex: &str, operation: &str, form: Form) -> Self {
        let (stored, granularity) = form.weights.unwrap_or((WeightType::Int8, Granularity::Tensor));
        let (algorithm_key, kind) = match stored {
            _ if form == Form::FLOAT => (Algorithm::None, Kind::Float),
            WeightType::Fp16 => (Algorithm::FloatCasting, Kind::Float),
            _ => (Algorithm::MinMax, Kind::Int),
        };
        let in_float = form.compute == Compute::Float;
        let op_config = (form != Form::FLOAT).then(|| Config {
            weights: Numbers::new(stored.bits(), kind, true, granularity),
            activations: Numbers::activations(form.compute.dtype()),
            compute_precision: if in_float { Precision::Float } else { Precision::Integer },
            explicit_dequantize: in_float,
            ..Config::default()
        });
        let regex = regex.to_owned();
        let operation = operation.to_owned();
        Self { regex, operation, algorithm_key, op_config, position: None, unknown: Map::new() }
    }

    pub fn configured(mut self, change: impl FnOnce(&mut Config)) -> Self {
        self.op_config.as_mut().map(change);
        self
    }

    pub fn with_algorithm(self, algorithm_key: Algorithm) -> Self {
        Self { algorithm_key, ..self }
    }

    /// Reads a rule. It has a configuration, which gives a form, unless it quantizes nothing.
    pub fn parse(mut json: Json) -> Result<Self> {
        if let Some(keys) = json.as_object_mut()
            && keys.get("algorithm_key").is_some_and(|key| key == "no_quantize")
        {
            keys.remove("op_config");
        }
        let rule: Self = serde_json::from_value(json).map_err(|error| invalid!("{error}"))?;
        let form = rule.op_config.as_ref().map(Config::form).transpose()?;
        ensure!(form.is_some() || rule.algorithm_key == Algorithm::None, "it needs an `op_config`");
        Ok(rule)
    }

    /// The keys that mean nothing, and are most likely misspelt.
    pub fn unknown_keys(&self) -> impl Iterator<Item = &String> {
        let tensors =
            self.op_config.iter().flat_map(|c| [&c.weights].into_iter().chain(&c.activations));
        let parameters = tensors.flat_map(|numbers| numbers.unknown.keys());
        let is_known = |key: &str| matches!(key, "algorithm_params" | "max_hadamard_size");
        self.unknown.keys().chain(parameters.filter(move |key| !is_known(key)))
    }
}

impl std::fmt::Display for Algorithm {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        self.serialize(f)
    }
}
