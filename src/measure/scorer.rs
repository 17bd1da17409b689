//! Adds up the tallies of one compared value, and states its figures. Only sums are kept.

use super::compared::Compared;
use super::figure::{Figure, Region};
use super::labels::LabelTally;
use super::metrics::{Deviation, SampleMean};
use super::scores::{OutputKind, OutputScore, Perplexity};
use super::tally::Tally;
use crate::model::numeric::decibels;

pub struct Scorer<'a> {
    pub compared: &'a Compared,
    total: Tally,
    /// Of the usual samples, and of the loud ones.
    by_loudness: [Deviation; 2],
    mean: SampleMean,
}

impl<'a> Scorer<'a> {
    pub fn new(compared: &'a Compared) -> Self {
        Self {
            compared,
            total: Tally::default(),
            by_loudness: Default::default(),
            mean: SampleMean::default(),
        }
    }

    pub fn add(&mut self, sample: &Tally, reference: &[f32]) {
        self.total.add(sample);
        self.by_loudness[usize::from(sample.is_loud)] += sample.deviation;
        self.mean.push(reference);
    }

    /// Whether no sample was added, as the candidate has no such value.
    pub fn is_empty(&self) -> bool {
        self.mean.is_empty()
    }

    pub fn total(&self) -> &Tally {
        &self.total
    }

    pub fn labels(&self) -> LabelTally {
        self.total.labels
    }

    fn kind(&self) -> OutputKind {
        self.total.kind.unwrap_or(OutputKind::Values)
    }

    /// The whole value first, and then each region that it could hide.
    pub fn figures(&self) -> Vec<Figure> {
        let name = &self.compared.name;
        let mut regions = vec![(name.clone(), Region::Whole)];
        for (at, slice) in self.compared.parts.iter().enumerate() {
            regions.push((format!("{name}, part {}", at + 1), Region::Part(at, slice.clone())));
        }
        if self.kind() == OutputKind::Values
            && let Some(small) = self.total.channels.small()
            && let slice = self.total.channels.slice(&small.indices)
            && !self.compared.parts.contains(&slice)
        {
            regions.push((format!("{name}, {small}"), Region::SmallChannels(small.indices, slice)));
        }
        if self.by_loudness.iter().all(|group| group.signal > 0.0) {
            regions.push((format!("{name}, usual samples"), Region::Samples { loud: false }));
            regions.push((format!("{name}, loud samples"), Region::Samples { loud: true }));
        }
        let figures = regions.into_iter().map(|(name, region)| self.figure(name, region));
        figures.filter(|figure| figure.signal > 0.0 || figure.region == Region::Whole).collect()
    }

    fn figure(&self, name: String, region: Region) -> Figure {
        let deviation = match region {
            Region::Samples { loud } => self.by_loudness[usize::from(loud)],
            _ => self.total.within(&region).unwrap_or_default(),
        };
        let centred = match &region {
            Region::Whole => self.mean.centred(deviation.signal, None),
            Region::Part(_, slice) | Region::SmallChannels(_, slice) => {
                self.mean.centred(deviation.signal, Some(slice))
            }
            Region::Samples { .. } => None,
        };
        Figure {
            name,
            role: self.compared.role,
            region,
            signal: deviation.signal,
            sqnr_db: deviation.sqnr_db(),
            mean_db: centred.map(|centred| decibels(deviation.signal, centred)),
        }
    }

    pub fn score(&self) -> OutputScore {
        let Tally { deviation, agreement, divergence, token_loss, channels, labels, .. } =
            &self.total;
        let kind = self.kind();
        let centred = self.mean.centred(deviation.signal, None);
        let perplexity = match (kind, token_loss.map(|loss| loss.get())) {
            (OutputKind::Tokens, [Some(want), Some(got)]) => {
                Some(Perplexity { reference: want.exp(), candidate: got.exp() })
            }
            _ => None,
        };
        let is_plain = kind == OutputKind::Values;
        OutputScore {
            name: self.compared.name.clone(),
            kind,
            sqnr_db: deviation.sqnr_db(),
            centered_sqnr_db: centred.map(|signal| decibels(signal, deviation.noise)),
            cosine: deviation.cosine(),
            largest_error: deviation.largest_error.min(f32::MAX),
            agreement: agreement.percent(),
            kl: if is_plain { None } else { divergence.get().map(f64::abs) },
            accuracy: labels.accuracy(),
            perplexity,
            channels: if is_plain { channels.finish() } else { None },
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::measure::{Accuracy, Observed, Role, Truth};
    use crate::model::ir::ValueId;
    use crate::model::numeric::Range;
    use crate::model::tensor::Tensor;

    fn score(shape: &[usize], sides: [&[f32]; 2], truth: &Truth) -> OutputScore {
        let compared = Compared {
            name: String::new(),
            role: Role::Output,
            value: ValueId::new(0),
            port: Some(0),
            is_integer: false,
            logits: None,
            parts: Vec::new(),
        };
        let [want, got] = sides.map(|values| Observed {
            values: Tensor::new(shape, values).unwrap(),
            logits: None,
            logit_range: Range::ALL,
        });
        let mut scorer = Scorer::new(&compared);
        scorer.add(&Tally::measure(&compared, &want, &got, truth), sides[0]);
        scorer.score()
    }

    #[test]
    fn each_position_predicts_the_next_token() {
        let truth = Truth { tokens: Some((vec![1, 2], vec![0, 1])), ..Truth::default() };
        let found = score(&[1, 2, 2], [&[0.0, 3.0_f32.ln(), 5.0, 5.0], &[0.0; 4]], &truth);
        let Perplexity { reference, candidate } = found.perplexity.unwrap();
        assert!((reference - 4.0 / 3.0).abs() < 1e-6 && (candidate - 2.0).abs() < 1e-6);
        let first_row = 0.25 * 0.5_f64.ln() + 0.75 * 1.5_f64.ln();
        assert!((found.kl.unwrap() - first_row / 2.0).abs() < 1e-6);
        assert_eq!(found.agreement, Some(50.0));
    }

    #[test]
    fn one_probability_chooses_between_two_classes() {
        let found = score(&[1, 1], [&[0.6], &[0.4]], &Truth { label: Some(1), ..Truth::default() });
        let Accuracy { reference, candidate } = found.accuracy.unwrap();
        assert_eq!((reference, candidate, found.agreement), (100.0, 0.0, Some(0.0)));
    }

    #[test]
    fn nan_agrees_with_nothing() {
        let row = [1.0, f32::NAN, 0.0];
        let found = score(&[1, 3], [&row, &row], &Truth::default());
        assert_eq!((found.sqnr_db, found.agreement), (-99.0, Some(0.0)));
    }
}
