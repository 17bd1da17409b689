//! The numbers that decide results and that no runtime dictates, each with its reason.
//!
//! `benches/ablation.py` overrides them one at a time, through the hidden option `--tune`, and
//! `docs/benchmarks.md` has what each is worth.

use crate::support::error::{Result, invalid};

macro_rules! tuning {
    ($($(#[$reason:meta])* $name:ident: $type:ty = $value:expr;)*) => {
        #[derive(Clone, Debug, PartialEq)]
        pub struct Tuning {
            $($(#[$reason])* pub $name: $type,)*
        }

        impl Default for Tuning {
            fn default() -> Self {
                Self { $($name: $value,)* }
            }
        }

        impl Tuning {
            /// Applies `NAME=VALUE`.
            pub fn set(&mut self, assignment: &str) -> Result<()> {
                let refusal = || invalid!("--tune `{assignment}` sets none of the tuned numbers");
                match assignment.split_once('=').ok_or_else(refusal)? {
                    $((stringify!($name), value) => self.$name = value.parse().map_err(|_| refusal())?,)*
                    _ => return Err(refusal()),
                }
                Ok(())
            }
        }
    };
}

tuning! {
    // What the samples are trusted with.

    /// With fewer distinct samples, none can be held back and no range is known.
    least_samples: usize = 10;
    /// With fewer, ranges may be too tight, so others are tried on the held-back samples.
    scarce_samples: usize = 64;
    /// The samples that give the moments of dynamic layers' inputs well enough.
    sketch_samples: usize = 16;
    /// The synthetic inputs that a model without samples is tried on.
    probes: usize = 8;

    // Accepting a result.

    /// The methods mostly help, so one is dropped only for a loss that is this many times larger,
    /// which is beyond the noise of measuring.
    benefit_of_doubt: f64 = 1.25;
    /// A model that misses its goal is preferred to the plain one only if it gains this much.
    worthwhile_db: f64 = 3.0;

    // Activation ranges.

    /// What a clipped value's error counts for, against that of rounding.
    clip_weight: f64 = 0.5;
    /// The values beyond the extremes seen that a range provides for, in samples.
    unseen_weight: f64 = 0.5;
    /// The most room beyond the extremes of one sample, as a share of them. It falls with this power
    /// of the number of samples.
    most_room: f64 = 1.0;
    room_decay: f64 = 0.75;
    /// How many times as many it provides for where the samples are known to fall short.
    wary_factor: f64 = 16.0;
    /// An input often lies on a grid that its extremes hit exactly, so it is clipped only if its
    /// range shrinks below this share.
    input_shrinkage: f32 = 0.8;
    /// Clipping scores moves at most `exp(-this)` of a softmax row's probability, in the worst row.
    softmax_margin: f32 = 7.0;
    /// The rows without which it is not known where a softmax is decided.
    softmax_rows: f64 = 64.0;
    /// int16 has steps to spare for values that calibration did not see.
    int16_headroom: f32 = 1.25;
    /// The least share of a channel that is taken to pass an activation.
    least_passing: f32 = 0.01;

    // Equalization and smoothing.

    /// No channel is taken to be smaller than this share of the largest: it may be larger unseen.
    least_channel_share: f32 = 1.0 / 32.0;
    /// Whatever the samples showed, a channel is taken to reach this many standard deviations of its
    /// layer's sums: inputs of another kind may excite it.
    channel_reach: f32 = 12.0;
    /// Weight errors repeat at every position, so they count for more than their variance.
    weight_error_factor: f32 = 4.0;
    /// How far past its largest value a channel is taken to go, in a RELU6.
    relu6_headroom: f32 = 1.5;
    /// The share of the inputs' imbalance that moves into int8 weights, as in SmoothQuant.
    smoothing_strength: f32 = 0.5;
    /// The same for fewer bits, where the weights' rounding dominates, as in AWQ.
    sub_byte_smoothing_strength: f32 = 0.3;

    // The refit and GPTQ.

    /// The share of the way to the least-squares fit that weights move. The full fit gives up signal
    /// to suppress noise that later layers would have averaged away.
    refit_step: f32 = 0.5;
    /// The damping of a Hessian's diagonal, for one column to each row that it was summed over.
    scarcity_damping: f32 = 0.5;
    /// The damping that any Hessian gets, as a share of its mean diagonal.
    damping: f32 = 0.01;
    /// The same for dynamic layers of few bits: rare tokens meet directions that calibration did
    /// not, and large errors must not hide there.
    token_damping: f32 = 0.05;
    /// The step between the scales that GPTQ tries for few bits, as it spreads weights outwards.
    gptq_scale_step: f32 = 0.1;
    /// int8 gains little from a refit, so it may cost this share of the calibration pass, or else
    /// this many multiplications.
    int8_refit_share: f64 = 0.5;
    int8_refit_allowance: f64 = 1e10;

    // The mix of precisions.

    /// Convolutions on at most this many channels hold too few weights for int4 to be worth its error.
    delicate_depth: usize = 4;
    /// Layers with fewer weights hold few of a model's bytes and much of its error.
    small_layer: usize = 4096;
    /// The share by which fp16 for small layers may grow the weights.
    small_layer_allowance: f64 = 0.03;
    /// The share by which promotions may grow int4 weights.
    int4_allowance: f64 = 0.1;
    /// The share by which they may grow a file on the evidence of synthetic probes.
    probed_allowance: f64 = 0.2;
    /// The share of the weights' error that GPTQ typically leaves.
    refit_residue: f64 = 0.4;
    /// What any change to an operator costs, as a share of the model, for the conversions it may add.
    node_cost: f64 = 5e-4;
    /// The cost of taking all layers out of int8, against that of doubling the weights' bytes: by
    /// default, and under a budget, which asks for few bytes.
    floor_speed_cost: f64 = 0.25;
    budget_speed_cost: f64 = 0.1;
    /// The most that a refit gains at int8. A model that misses the floor by more is not refitted.
    floor_refit_db: f64 = 5.0;
    /// With bytes to spare, the least share of the noise for which a layer leaves int8.
    least_gain: f64 = 0.1;
    /// The multiplications that all trial runs together may take. Past it the estimates stand.
    trial_allowance: f64 = 1.2e11;
}

#[test]
fn numbers_are_overridden_by_name() {
    let mut tuning = Tuning::default();
    tuning.set("refit_step=1").unwrap();
    assert_eq!(tuning, Tuning { refit_step: 1.0, ..Tuning::default() });
    assert!(tuning.set("refit_step=half").is_err() && tuning.set("step=1").is_err());
}
