//! What the options come to. Nothing after this reads [`Options`].

use std::path::PathBuf;

use crate::commands::options::{Activations, Options};
use crate::quantizer::methods::Methods;
use crate::quantizer::plan::Mode;
use crate::quantizer::request::{Io, NamedRange, RangeMethod};
use crate::quantizer::search::{Budget, Goal};
use crate::quantizer::tuning::Tuning;
use crate::runtime::ops::{Compute, Granularity, WeightType};
use crate::runtime::target::TargetProfile;
use crate::support::error::{Result, ensure, invalid};
use crate::support::size::ByteSize;

#[derive(Clone)]
pub struct Settings {
    pub target: &'static TargetProfile,
    /// For the operators that no recipe covers.
    pub mode: Mode,
    pub goal: Goal,
    pub methods: Methods,
    pub tuning: Tuning,
    /// The type that layers start from.
    pub weights: WeightType,
    pub granularity: Granularity,
    /// What the file may take at most, whatever the goal.
    pub max_size: Option<ByteSize>,
    pub range_method: Option<RangeMethod>,
    pub ranges: Vec<NamedRange>,
    pub keep_float: Vec<String>,
    /// Its name or its file.
    pub recipe: Option<String>,
    pub statistics: Vec<PathBuf>,
    pub asked: Asked,
}

/// What the user spelt out, and so must get or be told about.
#[derive(Clone, Copy)]
pub struct Asked {
    pub weights: Option<WeightType>,
    pub activations: Option<Compute>,
    pub io: Option<Io>,
}

impl Settings {
    /// Refuses options that contradict each other.
    pub fn new(options: &Options) -> Result<Self> {
        let target = options.target.profile();
        let activations = match options.activations {
            Activations::Auto => None,
            Activations::Int8 => Some(Compute::Int8),
            Activations::Int16 => Some(Compute::Int16),
            Activations::Dynamic => Some(Compute::Dynamic),
            Activations::Float => Some(Compute::Float),
        };
        let mode = mode(options, activations, target);
        refuse_conflicts(options, mode, target)?;
        let goal = goal(options, mode);
        // A budget starts low, and spends bits where they are needed.
        let unasked = match goal {
            Goal::Error(_) | Goal::Size(_) => WeightType::Int4.at_least(target.least_weight_bits),
            Goal::None | Goal::Floor | Goal::SpendOnWorst => WeightType::Int8,
        };
        let mut tuning = Tuning::default();
        for assignment in &options.tune {
            tuning.set(assignment)?;
        }
        Ok(Self {
            target,
            mode,
            goal,
            methods: methods(options),
            tuning,
            weights: options.weights.unwrap_or(unasked),
            granularity: match options.block_size {
                Some(size) => Granularity::Block(size),
                None if options.per_tensor => Granularity::Tensor,
                None => Granularity::Channel,
            },
            max_size: options.max_size,
            range_method: options.ranges,
            ranges: options.range.clone(),
            keep_float: options.keep_float.clone(),
            recipe: options.recipe.clone(),
            statistics: options.statistics.clone(),
            asked: Asked { weights: options.weights, activations, io: options.io },
        })
    }

    pub fn budget(&self) -> Option<Budget> {
        if let Goal::Error(budget) = self.goal { Some(budget) } else { None }
    }

    /// The settings for a model that shares its file with `others` bytes.
    pub fn sharing_file_with(&self, others: u64) -> Self {
        let less = |ByteSize(bytes)| ByteSize(u64::saturating_sub(bytes, others));
        let goal =
            if let Goal::Size(size) = self.goal { Goal::Size(less(size)) } else { self.goal };
        Self { goal, max_size: self.max_size.map(less), ..self.clone() }
    }
}

fn mode(options: &Options, activations: Option<Compute>, target: &TargetProfile) -> Mode {
    if options.integer_only || target.is_integer_only {
        return Mode::IntegerOnly(activations);
    }
    match activations {
        Some(compute @ (Compute::Int8 | Compute::Int16)) => Mode::Static(compute),
        Some(Compute::Dynamic) => Mode::Dynamic,
        Some(Compute::Float) => Mode::WeightOnly,
        None if options.weights == Some(WeightType::Fp16) => Mode::WeightOnly,
        None if options.block_size.is_some() || options.recipe.is_some() => Mode::Dynamic,
        None => Mode::Mixed,
    }
}

fn goal(options: &Options, mode: Mode) -> Goal {
    let Options { min_sqnr, max_drop, max_size, .. } = *options;
    if min_sqnr.is_some() || max_drop.is_some() {
        return Goal::Error(Budget { min_sqnr, max_drop });
    }
    if let Some(size) = max_size {
        return Goal::Size(size);
    }
    if options.fast || options.recipe.is_some() || options.block_size.is_some() {
        return Goal::None;
    }
    match options.weights.unwrap_or_default() {
        WeightType::Int2 | WeightType::Int4 => Goal::SpendOnWorst,
        WeightType::Int8 if !mode.is_static() => Goal::Floor,
        WeightType::Int8 | WeightType::Fp16 => Goal::None,
    }
}

fn methods(options: &Options) -> Methods {
    let unless = |condition: bool, why| if condition { Err(why) } else { Ok(()) };
    Methods {
        clipping: unless(
            options.ranges == Some(RangeMethod::MinMax),
            "--ranges asks for the extremes",
        ),
        // Named range methods read histograms of the values as they were.
        equalization: unless(options.ranges.is_some(), "--ranges names a method"),
        smoothing: Ok(()),
        refit: unless(options.fast, "--fast was given"),
        compares: !options.fast,
    }
}

fn refuse_conflicts(options: &Options, mode: Mode, target: &TargetProfile) -> Result<()> {
    let has_floats = matches!(options.activations, Activations::Dynamic | Activations::Float);
    let has_blocks = options.block_size.is_some();
    let has_error_budget = options.min_sqnr.is_some() || options.max_drop.is_some();
    let shapes_layers =
        options.weights.is_some() || options.activations != Activations::Auto || options.per_tensor;
    let conflicts = [
        (has_blocks && options.per_tensor, "--block-size and --per-tensor exclude each other"),
        (
            has_blocks && options.weights != Some(WeightType::Int4),
            "--block-size needs --weights int4",
        ),
        (
            has_blocks && mode != Mode::Dynamic,
            "runtimes compute blocks only with --activations dynamic",
        ),
        (
            has_floats && mode.is_integer_only(),
            "an integer-only model, as micro and ethos-u need, cannot have float activations",
        ),
        (
            options.weights == Some(WeightType::Fp16) && mode != Mode::WeightOnly,
            "fp16 weights go only with float activations, on --target litert",
        ),
        (
            options.integer_only && !options.keep_float.is_empty(),
            "--keep-float and --integer-only exclude each other",
        ),
        (
            options.recipe.is_some()
                && (shapes_layers || has_error_budget || options.max_size.is_some()),
            "a recipe fixes each layer's form: drop --weights, --activations, --per-tensor and \
             any budget",
        ),
        (
            has_error_budget && !options.statistics.is_empty(),
            "--min-sqnr and --max-drop need samples to measure on, which statistics lack",
        ),
    ];
    if let Some((_, conflict)) = conflicts.iter().find(|(holds, _)| *holds) {
        return Err(invalid!("{conflict}"));
    }
    let TargetProfile { name, least_weight_bits: bits, .. } = target;
    ensure!(
        options.weights.is_none_or(|weights| weights.bits() >= *bits),
        "{name} takes no weights of fewer than {bits} bits; use --weights int{bits}"
    );
    ensure!(
        options.block_size.is_none_or(|size| size > 0 && size % 2 == 0),
        "the block size must be even, and XNNPACK takes only multiples of 32"
    );
    ensure!(options.min_sqnr.is_none_or(f64::is_finite), "--min-sqnr must be a number");
    ensure!(
        options.max_drop.is_none_or(|points| (0.0..=100.0).contains(&points)),
        "--max-drop must be between 0 and 100 points"
    );
    Ok(())
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;

    fn settled(options: &Value) -> Result<Settings> {
        Settings::new(&serde_json::from_value(options.clone()).unwrap())
    }

    #[test]
    fn options_give_a_mode_a_goal_and_weights() {
        use {Compute as C, WeightType as W};
        let budget = Goal::Error(Budget { min_sqnr: Some(30.0), max_drop: None });
        let size = Goal::Size(ByteSize(900));
        let cases = [
            (json!({}), Mode::Mixed, Goal::Floor, W::Int8),
            (json!({"fast": true}), Mode::Mixed, Goal::None, W::Int8),
            (json!({"weights": "int4"}), Mode::Mixed, Goal::SpendOnWorst, W::Int4),
            (json!({"weights": "fp16"}), Mode::WeightOnly, Goal::None, W::Fp16),
            (json!({"weights": "int4", "block_size": 32}), Mode::Dynamic, Goal::None, W::Int4),
            (json!({"activations": "dynamic"}), Mode::Dynamic, Goal::Floor, W::Int8),
            (json!({"activations": "float"}), Mode::WeightOnly, Goal::Floor, W::Int8),
            (json!({"activations": "int16"}), Mode::Static(C::Int16), Goal::None, W::Int8),
            (json!({"integer_only": true}), Mode::IntegerOnly(None), Goal::None, W::Int8),
            (
                json!({"target": "micro", "activations": "int8"}),
                Mode::IntegerOnly(Some(C::Int8)),
                Goal::None,
                W::Int8,
            ),
            (json!({"recipe": "any"}), Mode::Dynamic, Goal::None, W::Int8),
            (
                json!({"recipe": "any", "target": "micro"}),
                Mode::IntegerOnly(None),
                Goal::None,
                W::Int8,
            ),
            (json!({"min_sqnr": 30, "fast": true}), Mode::Mixed, budget, W::Int4),
            (json!({"min_sqnr": 30, "max_size": 900}), Mode::Mixed, budget, W::Int4),
            (
                json!({"min_sqnr": 30, "target": "ethos-u"}),
                Mode::IntegerOnly(None),
                budget,
                W::Int8,
            ),
            (json!({"max_size": 900, "weights": "int2"}), Mode::Mixed, size, W::Int2),
        ];
        for (options, mode, goal, weights) in cases {
            let found = settled(&options).unwrap();
            assert_eq!((found.mode, found.goal, found.weights), (mode, goal, weights), "{options}");
        }
    }

    #[test]
    fn options_turn_methods_off() {
        let allowed = |options| {
            let Methods { clipping, equalization, smoothing, refit, .. } =
                settled(&options).unwrap().methods;
            [clipping, equalization, smoothing, refit].map(|permit| permit.is_ok())
        };
        assert_eq!(allowed(json!({})), [true; 4]);
        assert_eq!(allowed(json!({"fast": true})), [true, true, true, false]);
        assert_eq!(allowed(json!({"ranges": "entropy"})), [true, false, true, true]);
        assert_eq!(allowed(json!({"ranges": "minmax"})), [false, false, true, true]);
    }

    #[test]
    fn contradictions_are_refused() {
        let cases = [
            (json!({"block_size": 32}), "needs --weights int4"),
            (
                json!({"weights": "int4", "block_size": 32, "activations": "float"}),
                "only with --activations dynamic",
            ),
            (json!({"weights": "int4", "block_size": 3}), "must be even"),
            (json!({"activations": "dynamic", "target": "micro"}), "cannot have float"),
            (json!({"weights": "fp16", "activations": "dynamic"}), "fp16 weights go only"),
            (json!({"weights": "int4", "target": "ethos-u"}), "use --weights int8"),
            (json!({"weights": "int2", "target": "micro"}), "use --weights int4"),
            (json!({"integer_only": true, "keep_float": ["x"]}), "exclude each other"),
            (json!({"recipe": "any", "max_size": 900}), "a recipe fixes"),
            (json!({"min_sqnr": 30, "statistics": ["x"]}), "which statistics lack"),
            (json!({"max_drop": -1}), "between 0 and 100"),
        ];
        for (options, words) in cases {
            let error = settled(&options).err().expect("it was accepted").to_string();
            assert!(error.contains(words), "{options}: {error}");
        }
    }
}
