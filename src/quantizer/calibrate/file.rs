//! Statistics as a file: versioned JSON, tied to the bytes of one model.
//!
//! Tensors go by name, so a file serves whatever options the model is later quantized with.

use std::collections::HashMap;

use serde::{Deserialize, Serialize};
use xxhash_rust::xxh3::xxh3_128;

use super::{Profile, Statistics};
use crate::model::ir::{Model, ValueKey};
use crate::support::error::{Result, ensure, invalid};

const FORMAT: &str = "tflite-quantize statistics";
const VERSION: u32 = 1;

#[derive(Serialize, Deserialize)]
struct Header {
    format: String,
    version: u32,
}

#[derive(Serialize, Deserialize)]
pub struct StatisticsFile {
    #[serde(flatten)]
    header: Header,
    /// The XXH3-128 hash of the model's file.
    model: String,
    pub samples: usize,
    /// Those of them that are no near-duplicates. Files without it count all as distinct.
    #[serde(default)]
    pub distinct: Option<usize>,
    tensors: Vec<Entry>,
}

#[derive(Serialize, Deserialize)]
struct Entry {
    subgraph: usize,
    name: String,
    /// How many float tensors of the subgraph have this name before it.
    namesakes: usize,
    profile: Profile,
}

pub fn fingerprint(model: &[u8]) -> String {
    format!("{:032x}", xxh3_128(model))
}

/// The subgraph, name and count of earlier namesakes of every value that can have a profile.
fn addresses(model: &Model) -> impl Iterator<Item = (ValueKey, (usize, &str, usize))> {
    model.graphs().flat_map(|(id, graph)| {
        let mut seen = HashMap::<&str, usize>::new();
        let computed = graph.values().filter(|(_, value)| value.is_float() && !value.is_constant());
        computed.map(move |(at, value)| {
            let namesakes = *seen.entry(&value.name).and_modify(|count| *count += 1).or_default();
            ((id, at), (id.index(), &*value.name, namesakes))
        })
    })
}

impl StatisticsFile {
    pub fn new(
        fingerprint: String,
        model: &Model,
        statistics: &Statistics,
        samples: usize,
        distinct: usize,
    ) -> Self {
        let entry = |(key, (subgraph, name, namesakes)): (ValueKey, (usize, &str, usize))| {
            let profile = statistics.get(&key)?.clone();
            Some(Entry { subgraph, name: name.to_owned(), namesakes, profile })
        };
        let header = Header { format: FORMAT.to_owned(), version: VERSION };
        let tensors = addresses(model).filter_map(entry).collect();
        Self { header, model: fingerprint, samples, distinct: Some(distinct), tensors }
    }

    /// None if the text is JSON of another kind.
    pub fn parse(json: &[u8]) -> Result<Option<Self>> {
        let header = match serde_json::from_slice::<Header>(json) {
            Ok(header) if header.format == FORMAT => header,
            Err(error) if !error.is_data() => {
                return Err(invalid!("not a statistics file, or a truncated one: {error}"));
            }
            _ => return Ok(None),
        };
        ensure!(
            header.version == VERSION,
            "these statistics have format version {}; this release reads {VERSION}",
            header.version
        );
        let file: Self = serde_json::from_slice(json).map_err(|error| invalid!("{error}"))?;
        if let Some(entry) = file.tensors.iter().find(|entry| !entry.profile.is_sound()) {
            return Err(invalid!("the statistics of `{}` are impossible", entry.name));
        }
        Ok(Some(file))
    }

    pub fn merge_into(
        &self,
        statistics: &mut Statistics,
        model: &Model,
        fingerprint: &str,
    ) -> Result<()> {
        ensure!(
            self.model == fingerprint,
            "these statistics belong to another model; run `quantize calibrate` on this one"
        );
        let keys: HashMap<_, _> = addresses(model).map(|(key, address)| (address, key)).collect();
        for Entry { subgraph, name, namesakes, profile } in &self.tensors {
            if let Some(&key) = keys.get(&(*subgraph, name, *namesakes)) {
                statistics.entry(key).or_default().merge(profile);
            }
        }
        Ok(())
    }
}
