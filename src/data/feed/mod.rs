//! Joins data to a model: the samples of each entry, in the form that its graph takes.
//!
//! Files are matched to inputs by name. What stored numbers mean, real values
//! or codes, is settled by the first model, so that a second one is given the same real values.

mod matching;
mod metadata;
mod outliers;
mod similarity;
mod synthetic;

use std::collections::BTreeSet;
use std::sync::Arc;

use crate::data::{Data, Labels, Random, Samples, Series, Slot, classes, labels};
use crate::model::ir::{Entry, Model, Port};
use crate::model::tensor::Tensor;
use crate::support::error::{Context, Result, ensure, invalid};
use matching::{EntryInputs, Share};
pub use outliers::Outliers;
pub use similarity::Fingerprint;
pub use synthetic::synthetic;

/// Loud samples that are more common than one in this many belong to the data.
const STRAY_RARITY: usize = 8;

/// The samples of one entry. They are read on demand, and clones share them.
#[derive(Clone)]
pub struct Feed {
    pub entry: Entry,
    columns: Vec<Column>,
    /// The indices of the columns that are in use, if not all.
    picks: Option<Arc<[usize]>>,
    len: usize,
    labels: Option<Arc<[usize]>>,
    notices: Arc<[String]>,
    /// The source indices of the samples that are far louder than the rest, once they are marked.
    loud: Arc<BTreeSet<usize>>,
}

/// See [`Feed::stored`].
pub struct StoredSample(Vec<Tensor>);

/// The samples of one input.
#[derive(Clone)]
struct Column {
    samples: Arc<dyn Samples>,
    /// The place of this column in the feed that it was made for.
    position: usize,
    /// The input that the samples were first matched to, and the one that they go to now. Tensors
    /// that were made for a graph have neither.
    first: Option<Arc<Slot>>,
    slot: Option<Arc<Slot>>,
}

impl Column {
    fn new(position: usize, samples: impl Samples + 'static, slot: Option<&Slot>) -> Self {
        let slot = slot.cloned().map(Arc::new);
        Self { samples: Arc::new(samples), position, first: slot.clone(), slot }
    }

    fn convert(&self, index: usize, sample: Tensor) -> Result<Tensor> {
        let Some(slot) = &self.slot else { return Ok(sample) };
        let coded = self.first.as_ref().unwrap_or(slot).codes_in(&sample);
        let shape = slot.one(sample.shape()).ok_or_else(|| slot.misfit(sample.shape()));
        shape
            .and_then(|shape| slot.convert(sample.reshaped(&shape)?, coded))
            .at(|| self.samples.describe(index))
    }
}

impl Data {
    /// One feed for each entry that the data covers, of which there must be one at least.
    pub(crate) fn feeds(&self, model: &Model) -> Result<Vec<Feed>> {
        ensure!(!self.is_empty(), "no data was given");
        ensure!(
            self.limit != Some(0) && !matches!(self.random, Some((0, _))),
            "at least one sample is needed"
        );
        let entries: Vec<_> =
            model.entries().into_iter().map(|e| EntryInputs::new(model, e)).collect();
        let feeds = match self.random {
            Some((count, seed)) => {
                entries.into_iter().map(|wanted| random(wanted, count, seed)).collect()
            }
            None => self.read_feeds(model, &entries)?,
        };
        let spread = |feed: Feed| match self.limit.filter(|&limit| limit < feed.len) {
            Some(limit) => {
                let pick = |i: usize| (i as u128 * feed.len as u128 / limit as u128) as usize;
                feed.subset(&(0..limit).map(pick).collect::<Vec<_>>())
            }
            None => feed,
        };
        Ok(feeds.into_iter().map(spread).collect())
    }

    fn read_feeds(&self, model: &Model, entries: &[EntryInputs]) -> Result<Vec<Feed>> {
        let mut notices = Vec::new();
        let matched =
            matching::assign(self.list(&mut notices)?, entries, &self.images, &mut notices)?;
        let given = match &self.labels {
            Some(Labels::Given(labels)) => Some(labels.clone()),
            Some(Labels::File(path)) => Some(labels::read_file(path)?.into()),
            None => None,
        };
        // Arrays that are only named like labels may be anything, such as regression targets.
        let found: Result<Vec<_>> = matched.labels.iter().map(labels::read).collect();
        let found: Arc<[usize]> = found.unwrap_or_default().concat().into();
        let mut feeds = Vec::new();
        for (wanted, shares) in matched.entries {
            // What concerns the data as a whole is said once, by the first feed.
            let mut feed = self.feed(model, wanted, shares, std::mem::take(&mut notices))?;
            let candidate = given.as_ref().unwrap_or(&found);
            if candidate.len() == feed.len {
                feed.labels = Some(candidate.clone());
            }
            feeds.push(feed);
        }
        if let Some(given) = given {
            ensure!(
                feeds.iter().any(|feed| feed.len == given.len()),
                "there are {} labels for {} samples",
                given.len(),
                feeds[0].len
            );
        }
        Ok(feeds)
    }

    fn feed(
        &self,
        model: &Model,
        wanted: &EntryInputs,
        shares: Vec<Share>,
        mut notices: Vec<String>,
    ) -> Result<Feed> {
        let mut columns = Vec::<Column>::new();
        let mut labels = None;
        for (slot, Share { items, classes }) in wanted.slots.iter().zip(shares) {
            let series = Series::new(items, slot, &self.images, &mut notices)?;
            let len = columns.first().map_or(series.len(), |first| first.samples.len());
            ensure!(
                series.len() == len,
                "the input `{}` has {len} samples, but `{}` has {}",
                wanted.slots[0].name,
                slot.name,
                series.len()
            );
            labels = labels.or_else(|| numbered(model, &series.classes(&classes)?));
            columns.push(Column::new(columns.len(), series, Some(slot)));
        }
        let len = columns[0].samples.len();
        Ok(Feed {
            labels,
            notices: notices.into(),
            ..Feed::new(wanted.entry.clone(), columns, len)
        })
    }
}

fn random(wanted: EntryInputs, count: usize, seed: u64) -> Feed {
    let column = |(slot, position): (&Slot, usize)| {
        let seed = seed.wrapping_add((position as u64) << 32);
        Column::new(position, Random { slot: slot.clone(), count, seed }, Some(slot))
    };
    Feed::new(wanted.entry, wanted.slots.iter().zip(0..).map(column).collect(), count)
}

/// The number of each sample's class, if there are several classes.
fn numbered(model: &Model, classes: &[&str]) -> Option<Arc<[usize]>> {
    let names: BTreeSet<&str> = classes.iter().copied().collect();
    (names.len() > 1).then(|| {
        let numbers = classes::number_classes(&names, &metadata::class_names(model));
        classes.iter().map(|class| numbers[class]).collect()
    })
}

impl Feed {
    fn new(entry: Entry, columns: Vec<Column>, len: usize) -> Self {
        Self {
            entry,
            columns,
            picks: None,
            len,
            labels: None,
            notices: Arc::default(),
            loud: Arc::default(),
        }
    }

    /// A feed of tensors that are already as the graph takes them, one for each input.
    pub fn from_samples(entry: Entry, samples: Vec<Vec<Tensor>>) -> Self {
        let len = samples.len();
        let mut columns = vec![Vec::new(); entry.inputs.len()];
        for sample in samples {
            columns.iter_mut().zip(sample).for_each(|(all, one)| all.push(one.into_shared()));
        }
        let columns = columns.into_iter().enumerate().map(|(at, all)| Column::new(at, all, None));
        Self::new(entry, columns.collect(), len)
    }

    pub fn len(&self) -> usize {
        self.len
    }

    /// The place of a sample in the data as the user gave it.
    pub fn source_index(&self, index: usize) -> usize {
        self.picks.as_ref().map_or(index, |picks| picks[index])
    }

    /// The inputs of one sample, in the graph's order.
    pub fn sample(&self, index: usize) -> Result<Vec<Tensor>> {
        self.converted(index, &self.stored(index)?)
    }

    /// A sample as it is stored, so that several models can share the cost of decoding it.
    pub fn stored(&self, index: usize) -> Result<StoredSample> {
        let mut columns: Vec<_> = self.columns.iter().collect();
        columns.sort_by_key(|column| column.position);
        let read =
            |column: &Column| Ok(column.samples.read(self.source_index(index))?.into_shared());
        columns.into_iter().map(read).collect::<Result<_>>().map(StoredSample)
    }

    /// The inputs of a sample that was read by this feed, or by one that shares its samples.
    pub fn converted(&self, index: usize, stored: &StoredSample) -> Result<Vec<Tensor>> {
        let index = self.source_index(index);
        self.columns.iter().map(|c| c.convert(index, stored.0[c.position].clone())).collect()
    }

    /// The file and index of a sample, for messages.
    pub fn describe(&self, index: usize) -> String {
        let index = self.source_index(index);
        self.columns
            .first()
            .map_or_else(|| format!("sample {index}"), |c| c.samples.describe(index))
    }

    pub fn label(&self, index: usize) -> Option<usize> {
        Some(self.labels.as_ref()?[self.source_index(index)])
    }

    pub fn subset(&self, indices: &[usize]) -> Self {
        let picks = indices.iter().map(|&index| self.source_index(index)).collect();
        Self { picks: Some(picks), len: indices.len(), ..self.clone() }
    }

    /// The same samples for another model with the same interface, whatever its border types.
    pub fn for_model(&self, model: &Model) -> Result<Self> {
        let mut entries = model.entries();
        let key = &self.entry.key;
        let only = (entries.len() == 1).then_some(0);
        let position = entries.iter().position(|entry| entry.key == *key).or(only);
        let position = position.ok_or_else(|| invalid!("it has no signature `{key}`"))?;
        let EntryInputs { entry, slots, .. } =
            EntryInputs::new(model, entries.swap_remove(position));
        let sources = pair_ports(&entry.inputs, &self.entry.inputs).ok_or_else(|| {
            invalid!("it has {} inputs, not {}", entry.inputs.len(), self.entry.inputs.len())
        })?;
        let column = |(source, slot): (usize, Slot)| Column {
            slot: Some(Arc::new(slot)),
            ..self.columns[source].clone()
        };
        Ok(Self {
            entry,
            columns: sources.into_iter().zip(slots).map(column).collect(),
            ..self.clone()
        })
    }

    /// What the user should know about how the data was read.
    pub fn notices(&self) -> &[String] {
        &self.notices
    }

    /// For each input, the samples that are scaled unlike the rest. It takes a pass over stored arrays.
    pub fn outliers(&self) -> Vec<Outliers> {
        let indices = Vec::from_iter((0..self.len).map(|index| self.source_index(index)));
        let columns = self.columns.iter().filter(|column| column.samples.may_be_misscaled());
        columns.filter_map(|column| outliers::find(&*column.samples, &indices)).collect()
    }

    /// A feed that can tell which samples are loud, and the outliers that it goes by.
    pub fn with_loud_marked(&self) -> (Self, Vec<Outliers>) {
        let outliers = self.outliers();
        let loud = outliers.iter().flat_map(|found| &found.loud).copied().collect();
        (Self { loud: Arc::new(loud), ..self.clone() }, outliers)
    }

    /// The loud samples, if they are taken for mistakes: a lone one, or raw pictures. Others are
    /// events, which the model must serve.
    pub fn strays(&self, outliers: &[Outliers]) -> Vec<usize> {
        let are_mistakes = self.loud.len() == 1
            || outliers.iter().all(|found| found.loud.is_empty() || found.are_raw_pixels);
        let is_rare = self.len > 2 && self.loud.len() <= self.len.div_ceil(STRAY_RARITY);
        if are_mistakes && is_rare {
            (0..self.len).filter(|&index| self.is_loud(index)).collect()
        } else {
            Vec::new()
        }
    }

    pub fn is_loud(&self, index: usize) -> bool {
        self.loud.contains(&self.source_index(index))
    }
}

/// The position in `theirs` of each of `ours`: by name if all names are there, and otherwise by
/// position, as some tools rename borders. None if they differ in number.
pub fn pair_ports(ours: &[Port], theirs: &[Port]) -> Option<Vec<usize>> {
    let positions: std::collections::HashMap<_, _> =
        theirs.iter().enumerate().map(|(position, port)| (&port.name, position)).collect();
    let by_name: Option<_> = ours.iter().map(|port| positions.get(&port.name).copied()).collect();
    (ours.len() == theirs.len()).then(|| by_name.unwrap_or_else(|| (0..ours.len()).collect()))
}

/// The name of a port in a file of arrays: with its signature where the model has several.
pub fn qualified_name(model: &Model, entry: &Entry, port: &Port) -> String {
    match model.signatures.len() {
        0 | 1 => port.name.clone(),
        _ => format!("{}/{}", entry.key, port.name),
    }
}
