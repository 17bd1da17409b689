//! The main job from end to end, on models that are built here and judged by `check`.
//!
//! With `QUANTIZE_KEEP_WRITTEN=FOLDER` every result is also saved, for `tests/oracle/written.py` to
//! run on the real runtimes.

mod faults;
mod figures;
mod forms;
mod generated;
mod methods;
mod net;
mod remedies;
mod rewrites;
mod sources;
mod structure;

use std::collections::BTreeMap;
use std::path::Path;

use fastrand::Rng;
use xxhash_rust::xxh3::xxh3_64;

use crate::model::ir::{Graph, Model, Node, Value};
use crate::model::schema::{BuiltinOperator as Op, TensorType};
use crate::model::tensor::Tensor;
use crate::{
    Activations, Check, CheckOptions, Data, ModelFile, Options, Quantized, Result, Target,
    WeightType, check, quantize, tflite,
};

/// Draws one element of the sample with the given index.
type Draw = fn(&mut Rng, usize) -> f32;

/// A model, and where its samples come from.
struct Case {
    source: Model,
    file: ModelFile,
    /// By input. Other floats lie within 1 of zero, and other integers below 8.
    draws: BTreeMap<&'static str, Draw>,
}

/// A quantized model that verifies.
struct Written<'a> {
    case: &'a Case,
    quantized: Quantized,
    model: Model,
}

impl Case {
    fn new(source: Model) -> Self {
        source.verify().unwrap();
        let file = ModelFile::from_bytes(tflite::export(&source).unwrap());
        Self { source, file, draws: BTreeMap::new() }
    }

    fn drawing(mut self, input: &'static str, draw: Draw) -> Self {
        self.draws.insert(input, draw);
        self
    }

    /// The stacked samples of each input.
    fn arrays(&self, seed: u64, count: usize) -> Vec<(String, Tensor)> {
        let mut rng = Rng::with_seed(seed);
        let mut arrays = vec![];
        let entries = self.source.entries();
        for entry in &entries {
            for port in &entry.inputs {
                let input = &self.source[entry.graph][port.value];
                let usual: Draw = match input.dtype {
                    TensorType::FLOAT32 => |rng, _| 2.0 * rng.f32() - 1.0,
                    _ => |rng, _| rng.u8(..8).into(),
                };
                let draw = self.draws.get(&*port.name).unwrap_or(&usual);
                let reals = (0..count * input.len()).map(|at| draw(&mut rng, at / input.len()));
                let shape = [&[count], &input.shape[..]].concat();
                let stacked = match input.dtype {
                    TensorType::FLOAT32 => Tensor::new(&shape, &Vec::from_iter(reals)),
                    _ => Tensor::new(&shape, &Vec::from_iter(reals.map(|x| x as i32))),
                };
                let prefix = if entries.len() > 1 { format!("{}/", entry.key) } else { "".into() };
                arrays.push((prefix + &port.name, stacked.unwrap()));
            }
        }
        arrays
    }

    fn data(&self, seed: u64, count: usize) -> Data {
        let arrays = self.arrays(seed, count).into_iter();
        arrays.fold(Data::new(), |data, (name, stacked)| data.array(name, stacked))
    }

    /// One sample many times, with a little noise.
    fn one_scene(&self, count: usize) -> Data {
        let mut rng = Rng::with_seed(3);
        let mut data = Data::new();
        for (name, scene) in self.arrays(1, 1) {
            let values: &[f32] = scene.values().unwrap();
            let frames = values
                .iter()
                .cycle()
                .take(count * values.len())
                .map(|x| x * (1.0 + 0.02 * rng.f32()));
            let shape = [&[count], &scene.shape()[1..]].concat();
            data = data.array(name, Tensor::new(&shape, &Vec::from_iter(frames)).unwrap());
        }
        data
    }

    /// Compares `other` with this model, on samples that no calibration sees.
    fn check(&self, other: &ModelFile, options: &CheckOptions) -> Check {
        check(&self.file, other, &self.data(2, 16), options, &()).unwrap()
    }

    fn attempt(&self, data: &Data, options: &Options) -> Result<Written<'_>> {
        let quantized = quantize(&self.file, data, options, &())?;
        let model = quantized.to_file().import()?;
        model.verify()?;
        let written = Written { case: self, quantized, model };
        if let Some(folder) = std::env::var_os("QUANTIZE_KEEP_WRITTEN") {
            written.keep(folder.as_ref(), options.target).unwrap();
        }
        Ok(written)
    }

    /// Quantizes, and asserts that the target accepts the result.
    #[track_caller]
    fn quantize_on(&self, data: &Data, options: &Options) -> Written<'_> {
        let written = self.attempt(data, options).unwrap();
        assert_eq!(written.breaches(options), [""; 0]);
        written
    }

    #[track_caller]
    fn quantize(&self, options: &Options) -> Written<'_> {
        self.quantize_on(&self.data(1, 256), options)
    }

    #[track_caller]
    fn quantize_without_data(&self, options: &Options) -> Written<'_> {
        self.quantize_on(&Data::new(), options)
    }

    #[track_caller]
    fn refuses(&self, data: &Data, options: &Options, words: &str) {
        let error = self.attempt(data, options).err().expect("it was not refused").to_string();
        assert!(error.contains(words), "no `{words}` in: {error}");
    }
}

impl Written<'_> {
    fn breaches(&self, options: &Options) -> Vec<String> {
        let mut needed = options.target.profile().kernels;
        if options.block_size.is_some() {
            needed.remove(crate::runtime::target::Backends::REFERENCE);
        }
        let breaches = crate::commands::inspect::breaches(&self.model).into_iter();
        let breaches = breaches.filter(|breach| breach.hurts.intersects(needed));
        breaches.map(|breach| format!("{}: {}", breach.name, breach.reason)).collect()
    }

    fn check(&self) -> Check {
        self.case.check(&self.quantized.to_file(), &CheckOptions::default())
    }

    /// Asserts the SQNR of the worst output.
    #[track_caller]
    fn reaches(self, floor_db: f64) -> Self {
        let found = self.check().sqnr_db;
        assert!(found >= floor_db, "{found:.1} dB\n{}", self.quantized.summary);
        self
    }

    /// Asserts that only the conversions at the borders touch floats.
    #[track_caller]
    fn all_integer(self) -> Self {
        for (graph, node) in self.nodes() {
            let is_border = |id| {
                std::ptr::eq(graph, &self.model.graphs[0])
                    && (graph.inputs.contains(&id) || graph.outputs.contains(&id))
                    && matches!(node.code, Op::QUANTIZE | Op::DEQUANTIZE)
            };
            let mut values = node.operands().chain(node.outputs.iter().copied());
            let is_integer = values.all(|id| !graph[id].is_float() || is_border(id));
            assert!(is_integer, "{} is float", graph.describe(node));
        }
        self
    }

    /// Asserts that a notice, a warning or the reason for a float operator has these words.
    #[track_caller]
    fn says(self, words: &str) -> Self {
        let text = serde_json::to_string(&self.quantized.summary).unwrap();
        assert!(text.contains(words), "no `{words}` in: {text}");
        self
    }

    fn nodes(&self) -> impl Iterator<Item = (&Graph, &Node)> {
        let graphs = self.model.graphs.iter();
        graphs.flat_map(|graph| graph.nodes().map(move |(_, node)| (graph, node)))
    }

    /// One operand of each operator of a kind.
    fn operands(&self, code: Op, position: usize) -> Vec<&Value> {
        let nodes = self.nodes().filter(|(_, node)| node.code == code);
        nodes.map(|(graph, node)| &graph[node.input(position).unwrap()]).collect()
    }

    fn types(&self, code: Op, position: usize) -> Vec<TensorType> {
        self.operands(code, position).iter().map(|value| value.dtype).collect()
    }

    /// How many copies of a constant of `len` elements the file stores.
    fn copies(&self, len: usize) -> usize {
        let values = self.model.graphs.iter().flat_map(Graph::values).map(|(_, value)| value);
        let buffers = values.filter(|value| value.len() == len).filter_map(Value::buffer_key);
        std::collections::HashSet::<_>::from_iter(buffers).len()
    }

    /// Saves the file, and the samples of its first entry as raw arrays.
    fn keep(&self, folder: &Path, target: Target) -> std::io::Result<()> {
        let file = self.quantized.to_file();
        let test = std::thread::current().name().unwrap_or_default().replace(':', "_");
        let has_blocks = self.quantized.summary.notices.iter().any(|n| n.contains("blockwise"));
        if self.nodes().any(|(_, node)| node.code == Op::CUSTOM) {
            return Ok(());
        }
        let runtimes = match target {
            Target::Litert if has_blocks => "blocks",
            Target::Litert => "litert",
            Target::Micro | Target::EthosU => "micro",
        };
        let folder = folder.join(format!("{test}.{:08x}.{runtimes}", xxh3_64(file.bytes()) as u32));
        std::fs::create_dir_all(&folder)?;
        for (at, (_, stacked)) in self.case.arrays(2, 16).iter().enumerate() {
            std::fs::write(folder.join(format!("input_{at}.bin")), stacked.bytes())?;
        }
        std::fs::write(folder.join("model.tflite"), file.bytes())
    }
}

fn auto() -> Options {
    Options::default()
}

fn activations(activations: Activations) -> Options {
    Options { activations, ..auto() }
}

fn weights(weights: WeightType) -> Options {
    Options { weights: Some(weights), ..auto() }
}

fn integer_only() -> Options {
    Options { integer_only: true, ..auto() }
}

fn micro() -> Options {
    Options { target: Target::Micro, ..auto() }
}
