//! The sums for one compared value on one sample. They are taken on any thread, and add up.

use super::channels::ByChannel;
use super::compared::Compared;
use super::figure::Region;
use super::harness::Observed;
use super::labels::LabelTally;
use super::metrics::{self, Deviation, Mean};
use super::scores::OutputKind;
use crate::data::feed::Feed;
use crate::model::schema::TensorType;
use crate::model::tensor::Tensor;

/// What is known of a sample apart from its outputs.
#[derive(Default)]
pub struct Truth {
    pub label: Option<usize>,
    /// The shape and the values of the input that may hold token ids.
    pub tokens: Option<(Vec<usize>, Vec<i64>)>,
    pub is_loud: bool,
}

impl Truth {
    pub fn of(feed: &Feed, index: usize, inputs: &[Tensor]) -> Self {
        let is_sequence = |input: &&Tensor| {
            input.shape().len() == 2
                && matches!(input.dtype(), TensorType::INT32 | TensorType::INT64)
        };
        let sequences = inputs.iter().filter(is_sequence);
        let sequences =
            sequences.filter_map(|input| Some((input.shape().to_vec(), input.to_i64().ok()?)));
        // Masks and positions have smaller values than token ids.
        let tokens = sequences.max_by_key(|(_, ids)| ids.iter().copied().max());
        Self { label: feed.label(index), tokens, is_loud: feed.is_loud(index) }
    }

    /// The token ids, if an output of this shape predicts them. This is what makes a language model:
    /// it takes ids `[batch, length]`, and gives a score for each of them at each position.
    fn predicted_by(&self, shape: &[usize]) -> Option<&[i64]> {
        let (input, ids) = self.tokens.as_ref()?;
        let &[batch, length, vocabulary] = shape else { return None };
        let are_classes = ids.iter().all(|id| (0..vocabulary as i64).contains(id));
        (input[..] == [batch, length] && are_classes).then_some(ids)
    }
}

/// Sums for one sample, or for many.
#[derive(Default)]
pub struct Tally {
    pub kind: Option<OutputKind>,
    pub deviation: Deviation,
    parts: Vec<Deviation>,
    pub(super) channels: ByChannel,
    pub(super) agreement: Mean,
    /// Of rows of probabilities, or of a language model's logits.
    pub(super) divergence: Mean,
    /// Of the rows before a final softmax.
    pub(super) logit_divergence: Mean,
    /// The noise that the error in the logits would cause, were the decision a close one.
    pub(super) close_call: Mean,
    /// For the reference and for the candidate.
    pub(super) token_loss: [Mean; 2],
    pub(super) labels: LabelTally,
    pub(super) is_loud: bool,
    pub reference_has_nan: bool,
    /// The class that each model chose for one sample, if the output is a single choice.
    pub picks: Option<[usize; 2]>,
}

impl Tally {
    /// Compares two results of one shape.
    pub fn measure(
        compared: &Compared,
        reference: &Observed,
        candidate: &Observed,
        truth: &Truth,
    ) -> Self {
        let shape = reference.values.shape();
        let want: &[f32] = reference.values.cast();
        let got: &[f32] = candidate.values.cast();
        let mut tally = Self {
            deviation: Deviation::between(want, got),
            parts: compared.parts.iter().map(|part| part.deviation(want, got)).collect(),
            is_loud: truth.is_loud,
            ..Self::default()
        };
        if want.is_empty() {
            return tally;
        }
        let is_sound = tally.deviation.noise.is_finite();
        let has_nan = |values: &[f32]| !is_sound && values.iter().any(|x| x.is_nan());
        tally.reference_has_nan = has_nan(want);
        let width = row_width(shape);
        let rows = || want.chunks(width).zip(got.chunks(width));
        let kind = if compared.is_integer {
            want.iter().zip(got).for_each(|(want, got)| tally.agreement.push(want == got));
            OutputKind::Integers
        } else if let Some(ids) = truth.predicted_by(shape) {
            tally.score_tokens(rows(), ids, shape[1]);
            OutputKind::Tokens
        } else if want.chunks(width).all(metrics::is_distribution) {
            rows().for_each(|(want, got)| tally.divergence.push(metrics::divergence(want, got)));
            OutputKind::Probabilities
        } else {
            tally.channels = ByChannel::measure(shape, want, got);
            OutputKind::Values
        };
        tally.kind = Some(kind);
        if !compared.is_integer && width > 1 {
            for (want, got) in rows() {
                let is_same = metrics::argmax(want) == metrics::argmax(got);
                tally.agreement.push(is_same && !has_nan(want) && !has_nan(got));
            }
        }
        tally.score_choice([want, got], width, truth.label);
        if let Some(logits) = compared.logits {
            tally.score_logits(reference, candidate, logits.is_softmax);
        }
        tally
    }

    /// Each position predicts the next token of its own sequence.
    fn score_tokens<'a>(
        &mut self,
        rows: impl Iterator<Item = (&'a [f32], &'a [f32])>,
        ids: &[i64],
        len: usize,
    ) {
        for (position, (want, got)) in rows.enumerate() {
            let (divergence, logs) = metrics::logit_divergence(want, got);
            self.divergence.push(divergence);
            if (position + 1) % len > 0 {
                let next = ids[position + 1] as usize;
                self.token_loss[0].push(logs[0] - f64::from(want[next]));
                self.token_loss[1].push(logs[1] - f64::from(got[next]));
            }
        }
    }

    /// A row of scores, a class number and one probability of two classes are all choices.
    fn score_choice(&mut self, sides: [&[f32]; 2], width: usize, label: Option<usize>) {
        let (picks, classes) = match sides[0] {
            [_] if self.kind == Some(OutputKind::Integers) => {
                (sides.map(|x| x[0] as usize), usize::MAX)
            }
            [p] if (0.0..=1.0).contains(p) => {
                let picks = sides.map(|p| usize::from(p[0] > 0.5));
                self.agreement.push(picks[0] == picks[1] && !sides[1][0].is_nan());
                (picks, 2)
            }
            row if row.len() == width && width > 1 => (sides.map(metrics::argmax), width),
            _ => return,
        };
        self.picks = Some(picks);
        if let Some(label) = label {
            self.labels = LabelTally::new(picks, classes, label);
        }
    }

    fn score_logits(&mut self, reference: &Observed, candidate: &Observed, is_softmax: bool) {
        let (Some(want), Some(got)) = (&reference.logits, &candidate.logits) else { return };
        if want.shape() != got.shape() {
            return;
        }
        let width = if is_softmax { want.shape().last().map_or(1, |&len| len.max(1)) } else { 1 };
        for (want, got) in want.cast::<f32>().chunks(width).zip(got.cast::<f32>().chunks(width)) {
            // Logits that were clipped, as they decide nothing, have no error that counts.
            let error =
                |class: usize| f64::from(got[class] - candidate.logit_range.clamp(want[class]));
            let gap_error = match metrics::best_two(want) {
                Some([best, second]) => error(best) - error(second),
                None => error(0),
            };
            self.close_call.push(metrics::close_call_noise(gap_error, width));
            if is_softmax {
                self.logit_divergence.push(metrics::logit_divergence(want, got).0);
            }
        }
    }

    /// The deviation in a region. None if this is a sample outside it.
    pub(super) fn within(&self, region: &Region) -> Option<Deviation> {
        match region {
            Region::Whole => Some(self.deviation),
            Region::Part(at, _) => self.parts.get(*at).copied(),
            Region::SmallChannels(indices, _) => Some(self.channels.within(indices)),
            Region::Samples { loud } => (*loud == self.is_loud).then_some(self.deviation),
        }
    }

    pub(super) fn add(&mut self, sample: &Self) {
        self.kind = match (self.kind, sample.kind) {
            (Some(earlier), Some(now)) if earlier != now => Some(OutputKind::Values),
            (earlier, now) => earlier.or(now),
        };
        self.deviation += sample.deviation;
        self.parts.resize(sample.parts.len(), Deviation::default());
        self.parts.iter_mut().zip(&sample.parts).for_each(|(all, &one)| *all += one);
        self.channels.add(&sample.channels);
        self.agreement += sample.agreement;
        self.divergence += sample.divergence;
        self.logit_divergence += sample.logit_divergence;

        self.token_loss[0] += sample.token_loss[0];
        self.token_loss[1] += sample.token_loss[1];
        self.labels += sample.labels;
        self.reference_has_nan |= sample.reference_has_nan;
    }
}

/// The last axis, unless another holds all the elements.
fn row_width(shape: &[usize]) -> usize {
    let len: usize = shape.iter().product();
    if shape.contains(&len) { len } else { shape.last().copied().unwrap_or(1) }
}
