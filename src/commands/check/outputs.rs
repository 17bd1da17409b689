//! Scores one output: first a sample at a time, on any thread, and then over all samples.

use super::channels::ByChannel;
use super::metrics::{self, Deviation, Mean, SampleMean};
use super::scores::{Accuracy, OutputKind, OutputScore, Perplexity};
use crate::model::tensor::Tensor;

/// What is known of a sample apart from its outputs.
pub struct Truth {
    pub label: Option<usize>,
    /// The shape and the values of the input that may hold token ids.
    pub tokens: Option<(Vec<usize>, Vec<i64>)>,
}

/// Sums for one sample, or for many.
#[derive(Default)]
pub struct Tally {
    kind: Option<OutputKind>,
    pub deviation: Deviation,
    channels: ByChannel,
    agreement: Mean,
    divergence: Mean,
    /// For the reference and for the candidate.
    correct: [Mean; 2],
    loss: [Mean; 2],
    /// Some label was not one of this output's classes.
    mislabelled: bool,
    /// The class that each model chose for one sample, if the output is a single choice.
    pub picks: Option<[usize; 2]>,
}

impl Tally {
    /// Compares two float32 tensors of one shape, which hold plain integers if `is_integer`.
    pub fn measure(
        reference: &Tensor,
        candidate: &Tensor,
        is_integer: bool,
        truth: &Truth,
    ) -> Self {
        let shape = reference.shape();
        let want = reference.cast();
        let got = candidate.cast();
        let width = shape.iter().rev().find(|&&axis| axis == want.len()).or(shape.last());
        let width = width.map_or(1, |&width| width.max(1));
        let rows = || want.chunks(width).zip(got.chunks(width));
        let mut tally = Self { deviation: Deviation::between(want, got), ..Self::default() };
        if want.is_empty() {
            return tally;
        }
        let tokens = truth.tokens.as_ref().filter(|(input, ids)| {
            matches!(shape, [batch, len, _] if input[..] == [*batch, *len])
                && ids.iter().all(|id| (0..width as i64).contains(id))
        });
        let kind = match tokens {
            _ if is_integer => OutputKind::Integers,
            Some(_) => OutputKind::Tokens,
            None if want.chunks(width).all(metrics::is_distribution) => OutputKind::Probabilities,
            None => OutputKind::Values,
        };
        match (kind, tokens) {
            (OutputKind::Integers, _) => {
                want.iter().zip(got).for_each(|(want, got)| tally.agreement.push(want == got));
            }
            (OutputKind::Tokens, Some((_, ids))) => tally.score_tokens(rows(), ids, shape[1]),
            (OutputKind::Probabilities, _) => {
                rows()
                    .for_each(|(want, got)| tally.divergence.push(metrics::divergence(want, got)));
            }
            _ => {}
        }
        if !is_integer {
            if kind != OutputKind::Tokens {
                tally.channels = ByChannel::measure(shape, want, got);
            }
            for (want, got) in rows().filter(|_| width > 1) {
                tally.agreement.push(metrics::argmax(want) == metrics::argmax(got));
            }
        }
        tally.kind = Some(kind);
        tally.score_choice([want, got], width, truth.label);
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
                self.loss[0].push(logs[0] - f64::from(want[next]));
                self.loss[1].push(logs[1] - f64::from(got[next]));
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
                self.agreement.push(picks[0] == picks[1]);
                (picks, 2)
            }
            row if row.len() == width && width > 1 => (sides.map(metrics::argmax), width),
            _ => {
                self.mislabelled = true;
                return;
            }
        };
        self.picks = Some(picks);
        if let Some(label) = label {
            self.mislabelled = label >= classes;
            self.correct.iter_mut().zip(picks).for_each(|(mean, pick)| mean.push(pick == label));
        }
    }
}

/// One output over all samples.
#[derive(Default)]
pub struct Scorer {
    total: Tally,
    mean: SampleMean,
}

impl Scorer {
    pub fn add(&mut self, sample: Tally, reference: &Tensor) {
        let total = &mut self.total;
        total.kind = match (total.kind, sample.kind) {
            (Some(earlier), Some(now)) if earlier != now => Some(OutputKind::Values),
            (earlier, now) => earlier.or(now),
        };
        total.deviation += sample.deviation;
        total.channels.add(sample.channels);
        total.agreement += sample.agreement;
        total.divergence += sample.divergence;
        total.mislabelled |= sample.mislabelled;
        for side in 0..2 {
            total.correct[side] += sample.correct[side];
            total.loss[side] += sample.loss[side];
        }
        self.mean.push(reference.cast());
    }

    pub fn finish(self, name: String) -> OutputScore {
        let Tally { deviation, correct, loss, .. } = self.total;
        let kind = self.total.kind.unwrap_or(OutputKind::Values);
        let centered = self.mean.centered(deviation.signal);
        let accuracy = correct[0].percent().zip(correct[1].percent());
        let perplexity = loss[0].get().zip(loss[1].get()).filter(|_| kind == OutputKind::Tokens);
        OutputScore {
            name,
            kind,
            sqnr_db: deviation.sqnr_db(),
            centered_sqnr_db: centered.map(|signal| Deviation { signal, ..deviation }.sqnr_db()),
            cosine: deviation.cosine(),
            largest_error: deviation.largest_error.min(f32::MAX),
            agreement: self.total.agreement.percent(),
            kl: self.total.divergence.get().filter(|_| kind != OutputKind::Values).map(f64::abs),
            accuracy: accuracy
                .filter(|_| !self.total.mislabelled)
                .map(|(reference, candidate)| Accuracy { reference, candidate }),
            perplexity: perplexity
                .map(|(want, got)| Perplexity { reference: want.exp(), candidate: got.exp() }),
            channels: self.total.channels.finish().filter(|_| kind == OutputKind::Values),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn score(shape: &[usize], sides: [&[f32]; 2], truth: &Truth) -> OutputScore {
        let [want, got] = sides.map(|values| Tensor::new(shape, values).unwrap());
        let mut scorer = Scorer::default();
        scorer.add(Tally::measure(&want, &got, false, truth), &want);
        scorer.finish(String::new())
    }

    #[test]
    fn each_position_predicts_the_next_token() {
        let truth = Truth { label: None, tokens: Some((vec![1, 2], vec![0, 1])) };
        let found = score(&[1, 2, 2], [&[0.0, 3.0_f32.ln(), 5.0, 5.0], &[0.0; 4]], &truth);
        let Perplexity { reference, candidate } = found.perplexity.unwrap();
        assert!((reference - 4.0 / 3.0).abs() < 1e-6 && (candidate - 2.0).abs() < 1e-6);
        let first_row = 0.25 * 0.5_f64.ln() + 0.75 * 1.5_f64.ln();
        assert!((found.kl.unwrap() - first_row / 2.0).abs() < 1e-6);
        assert_eq!(found.agreement, Some(50.0));
    }

    #[test]
    fn one_probability_chooses_between_two_classes() {
        let found = score(&[1, 1], [&[0.6], &[0.4]], &Truth { label: Some(1), tokens: None });
        let Accuracy { reference, candidate } = found.accuracy.unwrap();
        assert_eq!((reference, candidate, found.agreement), (100.0, 0.0, Some(0.0)));
    }
}
