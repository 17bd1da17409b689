//! The samples of one input, by index, from any thread.

use std::collections::VecDeque;
use std::sync::{Arc, Mutex, PoisonError};

use rayon::prelude::*;

use super::array::Array;
use super::item::Format;
use super::pixels::Frame;
use super::slot::Cut;
use super::{ImageOptions, Item, Normalization, Slot};
use crate::model::numeric::Range;
use crate::model::schema::TensorType;
use crate::model::tensor::{Pool, Tensor};
use crate::support::error::{Context, Result, ensure};

pub trait Samples: Send + Sync {
    fn len(&self) -> usize;

    /// The sample in the input's shape, and in the type that it was stored in.
    fn read(&self, index: usize) -> Result<Tensor>;

    /// Whether the user chose the samples' scale, which images and sound do not leave open.
    fn may_be_misscaled(&self) -> bool {
        false
    }

    /// Where the sample comes from, for messages.
    fn describe(&self, index: usize) -> String {
        format!("sample {index}")
    }
}

impl Samples for Vec<Tensor> {
    fn len(&self) -> usize {
        self[..].len()
    }

    fn read(&self, index: usize) -> Result<Tensor> {
        Ok(self[index].clone())
    }
}

/// Items, one after another.
pub struct Series {
    items: Vec<Item>,
    /// Where each item's rows start, and at last where they all end.
    starts: Vec<usize>,
    /// What one row fills.
    slot: Slot,
    /// Rows in a sample: more than one where the input has a fixed batch that the data lacks.
    batch: usize,
    images: ImageOptions,
    /// What becomes of samples that are pixel bytes.
    pixels: Option<(Frame, Normalization)>,
    /// The class of each row, if the items give them.
    classes: Vec<String>,
    /// The items last opened, as the next row is likely to be in one of them.
    recent: Mutex<VecDeque<(usize, Arc<Array>)>>,
}

impl Series {
    const OPEN_ITEMS: usize = 8;
    const MOST_NOTICES: usize = 3;

    pub fn new(
        items: Vec<Item>,
        slot: &Slot,
        images: &ImageOptions,
        notices: &mut Vec<String>,
    ) -> Result<Self> {
        let survey = |slot: &Slot| -> Result<Vec<_>> {
            let surveyed: Vec<_> = items.par_iter().map(|item| item.survey(slot, images)).collect();
            surveyed.into_iter().collect()
        };
        let (batch, slot, surveyed) = match (survey(slot), slot.row()) {
            (Ok(surveyed), _) => (1, slot.clone(), surveyed),
            (Err(error), None) => return Err(error),
            (Err(error), Some((batch, row))) => {
                // An image is never a whole batch, so that is not what is wrong with it.
                let is_image = items.iter().any(|item| item.format() == Some(Format::Image));
                let surveyed = survey(&row).map_err(|own| if is_image { own } else { error })?;
                (batch, row, surveyed)
            }
        };
        let mut starts = vec![0];
        let mut rows = 0;
        let mut remarks = Vec::new();
        let mut classes = Vec::new();
        for (item, Survey { count, notice, classes: own }) in items.iter().zip(surveyed) {
            rows += count;
            classes.extend(own);
            starts.push(rows);
            if let Some(notice) = notice
                && remarks.len() < Self::MOST_NOTICES
                && !remarks.contains(&notice)
            {
                notices.push(format!("{item}: {notice}"));
                remarks.push(notice);
            }
        }
        let name = &slot.name;
        ensure!(
            rows >= batch,
            "the input `{name}` takes batches of {batch}, but the data has {rows}"
        );
        if rows % batch > 0 {
            notices.push(format!("`{name}` takes batches of {batch}; {} left over", rows % batch));
        }
        let pixels = Frame::of(&slot).zip(slot.normalization(images));
        let images = images.clone();
        Ok(Self { items, starts, slot, batch, images, pixels, classes, recent: Mutex::default() })
    }

    /// The class of each sample: as its file says, or else by the folder of each item.
    pub fn classes<'a>(&'a self, folders: &'a [Option<String>]) -> Option<Vec<&'a str>> {
        let class = |row: usize| match self.classes.len() == self.len() {
            true => Some(&*self.classes[row]),
            false => folders[self.locate(row).0].as_deref(),
        };
        if self.batch == 1 { (0..self.len()).map(class).collect() } else { None }
    }

    fn locate(&self, row: usize) -> (usize, usize) {
        let item = self.starts.partition_point(|&start| start <= row) - 1;
        (item, row - self.starts[item])
    }

    fn holds_one_row(&self, item: usize) -> bool {
        self.starts[item + 1] - self.starts[item] == 1
    }

    fn open(&self, item: usize) -> Result<Arc<Array>> {
        let open = || self.items[item].open(&self.slot, &self.images).map(Arc::new);
        if self.holds_one_row(item) {
            return open();
        }
        let mut recent = self.recent.lock().unwrap_or_else(PoisonError::into_inner);
        if let Some((_, array)) = recent.iter().find(|(opened, _)| *opened == item) {
            return Ok(array.clone());
        }
        let array = open()?;
        recent.push_front((item, array.clone()));
        recent.truncate(Self::OPEN_ITEMS);
        Ok(array)
    }

    fn row(&self, row: usize) -> Result<Tensor> {
        let (position, offset) = self.locate(row);
        let item = &self.items[position];
        let array = self.open(position)?;
        let row = array.piece(offset, &item.cut(&array, &self.slot)?.shape).at(|| item)?;
        match self.pixels {
            Some((frame, by)) if row.dtype() == TensorType::UINT8 => frame.normalize(&row, by),
            _ => Ok(row),
        }
    }
}

impl Samples for Series {
    fn len(&self) -> usize {
        self.starts[self.items.len()] / self.batch
    }

    fn read(&self, index: usize) -> Result<Tensor> {
        let first = self.row(index * self.batch)?;
        if self.batch == 1 {
            return Ok(first);
        }
        let shape = [&[self.batch], &first.shape()[1..]].concat();
        let mut batch = Pool::default().tensor(first.dtype(), &shape)?;
        for (offset, bytes) in batch.bytes_mut().chunks_exact_mut(first.bytes().len()).enumerate() {
            let row = if offset == 0 { &first } else { &self.row(index * self.batch + offset)? };
            ensure!(
                (row.dtype(), row.shape()) == (first.dtype(), first.shape()),
                "{}: {first:?} and {row:?} cannot share a batch",
                self.describe(index)
            );
            bytes.copy_from_slice(row.bytes());
        }
        Ok(batch)
    }

    fn may_be_misscaled(&self) -> bool {
        let is_media = |item: &Item| matches!(item.format(), Some(Format::Image | Format::Sound));
        self.slot.is_real() && !self.items.iter().all(is_media)
    }

    fn describe(&self, index: usize) -> String {
        match self.locate(index * self.batch) {
            (item, _) if self.holds_one_row(item) => self.items[item].to_string(),
            (item, offset) => format!("sample {offset} of {}", self.items[item]),
        }
    }
}

/// What an item holds, and what there is to say about reading it.
struct Survey {
    count: usize,
    notice: Option<String>,
    classes: Vec<String>,
}

impl Item {
    /// Whether the item can be cut into samples for `slot`.
    pub fn fits(&self, slot: &Slot, images: &ImageOptions) -> bool {
        let fits = |slot: &Slot| self.survey(slot, images).is_ok();
        fits(slot) || slot.row().is_some_and(|(_, row)| fits(&row))
    }

    fn survey(&self, slot: &Slot, images: &ImageOptions) -> Result<Survey> {
        if self.format() == Some(Format::Image) {
            Frame::for_images(slot, images)?;
            return Ok(Survey { count: 1, notice: None, classes: Vec::new() });
        }
        let array = self.open(slot, images)?;
        let count = self.cut(&array, slot)?.count;
        let is_picture = slot.is_real() && Frame::of(slot).is_some();
        let remark = match (array.dtype, slot.normalization(images)) {
            (TensorType::UINT8, Some(_)) if is_picture => {
                Some("its bytes are normalized as pixels")
            }
            (TensorType::UINT8, None) if is_picture && slot.dtype != array.dtype => Some(
                "its bytes are used as 0..255; give --normalize if the model expects otherwise",
            ),
            _ if is_picture && images.normalize.is_some() => {
                Some("its values are used as they are: --normalize is for images and uint8 arrays")
            }
            _ => None,
        };
        let notice = remark.map(str::to_owned).or(array.notice);
        Ok(Survey { count, notice, classes: array.classes })
    }

    fn cut(&self, array: &Array, slot: &Slot) -> Result<Cut> {
        match (self, slot.one(&array.shape)) {
            (Self::Sample(..), Some(shape)) if !shape.contains(&0) => Ok(Cut { count: 1, shape }),
            _ => slot.cut(&array.shape).at(|| self),
        }
    }
}

/// Uniform noise: over the range of a quantized input, in -1..1 for a float one, and 0 or 1 for
/// plain integers, which may be indices.
pub struct Random {
    pub slot: Slot,
    pub count: usize,
    pub seed: u64,
}

impl Samples for Random {
    fn len(&self) -> usize {
        self.count
    }

    fn read(&self, index: usize) -> Result<Tensor> {
        let seed = xxhash_rust::xxh3::xxh3_64_with_seed(&index.to_le_bytes(), self.seed);
        let mut random = fastrand::Rng::with_seed(seed);
        let range = match (self.slot.dtype, self.slot.affine.zip(self.slot.dtype.codes())) {
            (_, Some((affine, codes))) => Some(affine.range(codes)),
            (dtype, _) if dtype.is_float() => Some(Range { min: -1.0, max: 1.0 }),
            _ => None,
        };
        let mut sample = Pool::default().tensor(TensorType::FLOAT32, &self.slot.shape)?;
        sample.cast_mut().fill_with(|| match range {
            Some(range) => range.min + range.width() * random.f32(),
            None => f32::from(random.bool()),
        });
        Ok(sample)
    }

    fn describe(&self, index: usize) -> String {
        format!("random sample {index}")
    }
}
