//! Decides which input each file or array is for.

use std::collections::{BTreeSet, HashMap};

use super::metadata;
use crate::data::{ImageOptions, InputKey, Item, Listing, Slot, classes};
use crate::model::ir::{Entry, Model, Port};
use crate::support::error::{Result, ensure, invalid};

/// An entry with what its inputs take.
pub struct EntryInputs {
    pub entry: Entry,
    pub slots: Vec<Slot>,
    tensor_names: Vec<String>,
}

impl EntryInputs {
    pub fn new(model: &Model, entry: Entry) -> Self {
        let graph = &model[entry.graph];
        let slot = |port: &Port| {
            let value = &graph[port.value];
            let is_open = |axis: &usize| value.shape_signature.get(*axis) == Some(&-1);
            Slot {
                name: super::qualified_name(model, &entry, port),
                dtype: value.dtype,
                shape: value.shape.clone(),
                open: (0..value.shape.len()).filter(is_open).collect(),
                affine: value.affine(),
                ..Slot::default()
            }
        };
        let mut slots: Vec<_> = entry.inputs.iter().map(slot).collect();
        metadata::describe_inputs(model, entry.graph, &mut slots);
        let tensor_names = entry.inputs.iter().map(|p| graph[p.value].name.to_string()).collect();
        Self { entry, slots, tensor_names }
    }
}

/// The items of one input, with the class folder of each.
#[derive(Clone, Default)]
pub struct Share {
    pub items: Vec<Item>,
    pub classes: Vec<Option<String>>,
}

pub struct Matched<'a> {
    /// The entries whose inputs all have data.
    pub entries: Vec<(&'a EntryInputs, Vec<Share>)>,
    pub labels: Vec<Item>,
}

/// An input, by the positions of its entry and its slot.
type Place = (usize, usize);

pub fn assign<'a>(
    listings: Vec<Listing>,
    entries: &'a [EntryInputs],
    images: &ImageOptions,
    notices: &mut Vec<String>,
) -> Result<Matched<'a>> {
    let mut matcher = Matcher {
        entries,
        images,
        names: names(entries),
        shares: entries.iter().map(|wanted| vec![Share::default(); wanted.slots.len()]).collect(),
        labels: Vec::new(),
        unused: BTreeSet::new(),
    };
    listings.into_iter().try_for_each(|listing| matcher.take(listing))?;
    let Matcher { shares, labels, unused, .. } = matcher;
    let mut covered = Vec::new();
    let mut gaps = Vec::new();
    for (wanted, shares) in entries.iter().zip(shares) {
        let lacking = wanted.slots.iter().zip(&shares).filter(|(_, share)| share.items.is_empty());
        let lacking: Vec<_> = lacking.map(|(slot, _)| &slot.name).collect();
        match lacking.len() {
            count if count == shares.len() => {}
            0 => covered.push((wanted, shares)),
            _ => gaps.push(format!("the data has nothing for the input {}", quoted(lacking))),
        }
    }
    let unused = (!unused.is_empty()).then(|| format!("no input is named {}", quoted(&unused)));
    if covered.is_empty() {
        let gap = gaps.into_iter().next();
        let gap = gap.unwrap_or_else(|| format!("the data has nothing for {}", inputs(entries)));
        return Err(invalid!("{gap}{}", unused.map_or(String::new(), |text| format!("; {text}"))));
    }
    notices.extend(gaps.into_iter().map(|gap| format!("{gap}, so its signature is left out")));
    notices.extend(unused.map(|text| format!("{text}, so that data is not used")));
    Ok(Matched { entries: covered, labels })
}

/// The inputs that each name may mean. Signatures' names hide tensors' names.
fn names(entries: &[EntryInputs]) -> HashMap<String, Vec<Place>> {
    let mut names = HashMap::<_, Vec<_>>::new();
    let mut tensors = HashMap::<_, Vec<_>>::new();
    for (d, EntryInputs { entry, tensor_names, .. }) in entries.iter().enumerate() {
        for (s, (port, tensor)) in entry.inputs.iter().zip(tensor_names).enumerate() {
            names.entry(port.name.clone()).or_default().push((d, s));
            names.entry(format!("{}/{}", entry.key, port.name)).or_default().push((d, s));
            tensors.entry(tensor.clone()).or_default().push((d, s));
        }
    }
    tensors.extend(names);
    tensors
}

struct Matcher<'a> {
    entries: &'a [EntryInputs],
    images: &'a ImageOptions,
    names: HashMap<String, Vec<Place>>,
    shares: Vec<Vec<Share>>,
    labels: Vec<Item>,
    unused: BTreeSet<String>,
}

impl Matcher<'_> {
    fn named(&self, name: Option<&str>) -> Option<Vec<Place>> {
        self.names.get(name?).cloned()
    }

    /// The input at `position` of each entry that `accepts` its number of inputs.
    fn at(&self, position: usize, accepts: impl Fn(usize) -> bool) -> Vec<Place> {
        let entries =
            self.entries.iter().enumerate().filter(|(_, wanted)| accepts(wanted.slots.len()));
        entries.map(|(entry, _)| (entry, position)).collect()
    }

    fn take(&mut self, Listing { key, folder, mut items }: Listing) -> Result<()> {
        if key == InputKey::Auto || items.len() > 1 {
            let is_labels = |item: &mut Item| {
                let unclaimed = |name: &&str| !self.names.contains_key(*name);
                item.is_array() && item.name().filter(unclaimed).is_some_and(classes::is_label_name)
            };
            let labels: Vec<_> = items.extract_if(.., is_labels).collect();
            self.labels.extend(labels);
        }
        let Some(first) = items.first() else { return Ok(()) };
        let (places, class) = match &key {
            InputKey::Position(at) => (self.at(*at, |count| *at < count), folder),
            InputKey::Name(name) => match self.named(Some(name)) {
                Some(places) => (places, folder),
                None if first.format().is_none() && classes::is_label_name(name) => {
                    self.labels.extend(items);
                    return Ok(());
                }
                None => return Err(invalid!("`{name}` is not among {}", inputs(self.entries))),
            },
            InputKey::Auto if items.iter().any(|item| self.named(item.name()).is_some()) => {
                for item in items {
                    match self.named(item.name()) {
                        Some(places) => self.give(item, None, &places),
                        None => self.unused.extend(item.name().map(str::to_owned)),
                    }
                }
                return Ok(());
            }
            InputKey::Auto => match self.named(folder.as_deref()) {
                Some(places) => (places, None),
                None => (self.at(0, |count| count == 1), folder),
            },
        };
        ensure!(
            !places.is_empty(),
            "{first} matches none of {}; name the arrays after them, or give INPUT=PATH",
            inputs(self.entries)
        );
        let item = self.choose(items, &places)?;
        self.give(item, class, &places);
        Ok(())
    }

    fn fits(&self, item: &Item, &(entry, slot): &Place) -> bool {
        item.fits(&self.entries[entry].slots[slot], self.images)
    }

    /// The one array of an archive that is named after the input, or else that fits it.
    fn choose(&self, mut items: Vec<Item>, places: &[Place]) -> Result<Item> {
        let is_named =
            |item: &Item| self.named(item.name()).is_some_and(|p| p.contains(&places[0]));
        if let Some(position) = items.iter().position(is_named).or((items.len() == 1).then_some(0))
        {
            return Ok(items.swap_remove(position));
        }
        let fitting: Vec<_> =
            items.iter().filter(|item| places.iter().any(|place| self.fits(item, place))).collect();
        let slot = &self.entries[places[0].0].slots[places[0].1];
        match fitting[..] {
            [item] => Ok(item.clone()),
            [] => Err(invalid!("{slot}, which neither {} nor the arrays beside it fit", items[0])),
            [a, b, ..] => Err(invalid!("both {a} and {b} fit; name the right one `{}`", slot.name)),
        }
    }

    /// A name that several signatures share means those that the data fits. If it fits none, the
    /// first one gets it, and reports why.
    fn give(&mut self, item: Item, class: Option<String>, places: &[Place]) {
        let mut chosen = places.to_vec();
        chosen.retain(|place| places.len() > 1 && self.fits(&item, place));
        for &(entry, slot) in if chosen.is_empty() { &places[..1] } else { &chosen } {
            self.shares[entry][slot].items.push(item.clone());
            self.shares[entry][slot].classes.push(class.clone());
        }
    }
}

fn inputs(entries: &[EntryInputs]) -> String {
    let names = entries.iter().flat_map(|wanted| &wanted.slots).map(|slot| &slot.name);
    format!("the model's inputs ({})", quoted(names))
}

/// A list for a message, cut short if it is long.
fn quoted<'a>(names: impl IntoIterator<Item = &'a String>) -> String {
    let mut names = names.into_iter();
    let shown: Vec<_> = names.by_ref().take(8).map(|name| format!("`{name}`")).collect();
    match names.count() {
        0 if shown.is_empty() => "none".to_owned(),
        0 => shown.join(", "),
        more => format!("{} and {more} more", shown.join(", ")),
    }
}
