//! The metadata entries that describe the file itself, and so must follow it.

use bytes::Bytes;

use crate::model::ir::{Metadata, Model};

const MIN_RUNTIME_VERSION: &str = "min_runtime_version";
const BUFFER_LOCATION: &str = "buffer_location";
const CONTROL_DEPENDENCIES: &str = "model_control_dependencies";

/// The model's metadata, for a file whose operators need the runtime `release`.
pub fn updated(model: &Model, release: [u32; 2], buffers_outside: bool) -> Vec<Metadata> {
    let entry = |name: &str, data: Vec<u8>| Metadata { name: name.to_owned(), data: data.into() };
    let ours = [MIN_RUNTIME_VERSION, BUFFER_LOCATION, CONTROL_DEPENDENCIES];
    let mut entries = vec![entry(
        MIN_RUNTIME_VERSION,
        runtime_version(model.metadata(MIN_RUNTIME_VERSION), release),
    )];
    entries.extend(
        model.metadata.iter().filter(|entry| !ours.contains(&entry.name.as_str())).cloned(),
    );
    let dependencies =
        model.metadata(CONTROL_DEPENDENCIES).and_then(|data| remap_dependencies(data, model));
    entries.extend(dependencies.map(|data| entry(CONTROL_DEPENDENCIES, data)));
    entries
        .extend(buffers_outside.then(|| entry(BUFFER_LOCATION, b"outside flatbuffers".to_vec())));
    entries
}

/// The later of the stored version and `release`, padded to 16 bytes as the converter does.
fn runtime_version(stored: Option<&Bytes>, [major, minor]: [u32; 2]) -> Vec<u8> {
    let stored = String::from_utf8_lossy(stored.map_or(&[], |bytes| bytes));
    let parts: Vec<u32> =
        stored.trim_end_matches('\0').split('.').map_while(|part| part.parse().ok()).collect();
    let parts: Vec<String> = parts.max(vec![major, minor, 0]).iter().map(u32::to_string).collect();
    let mut text = parts.join(".").into_bytes();
    text.resize(16, 0);
    text
}

/// The entry is a run of varints: version 1, the graph count, and for each graph an edge count and
/// pairs of zigzag-coded operator positions. Runtimes ignore an entry that they cannot parse.
fn remap_dependencies(stored: &[u8], model: &Model) -> Option<Vec<u8>> {
    let mut numbers = stored.split_inclusive(|byte| byte & 0x80 == 0).map(|bytes| {
        bytes.iter().rev().fold(0_usize, |number, byte| number << 7 | usize::from(byte & 0x7f))
    });
    let mut remapped = vec![1, model.graphs.len()];
    if [numbers.next()?, numbers.next()?] != remapped[..] {
        return None;
    }
    for graph in &model.graphs {
        let mut positions = vec![None; graph.node_count()];
        graph
            .order
            .iter()
            .enumerate()
            .for_each(|(position, id)| positions[id.index()] = Some(2 * position));
        let mut edges = Vec::new();
        for _ in 0..numbers.next()? {
            let edge = [numbers.next()?, numbers.next()?]
                .map(|end| positions.get(end / 2).copied().flatten());
            if let [Some(from), Some(to)] = edge {
                edges.push([from, to]);
            }
        }
        remapped.push(edges.len());
        remapped.extend(edges.as_flattened());
    }
    let mut bytes = Vec::new();
    for mut number in remapped {
        while number >= 0x80 {
            bytes.push(number as u8 | 0x80);
            number >>= 7;
        }
        bytes.push(number as u8);
    }
    Some(bytes)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::model::ir::{Graph, Node};

    #[test]
    fn the_runtime_version_never_falls() {
        let stored = Bytes::from_static(b"2.17.1\0\0");
        assert!(runtime_version(Some(&stored), [2, 3]).starts_with(b"2.17.1\0"));
        assert!(runtime_version(Some(&stored), [2, 18]).starts_with(b"2.18.0\0"));
    }

    #[test]
    fn control_edges_follow_their_operators() {
        let mut graph = Graph::default();
        let [first, dropped, last, inserted] = [(); 4].map(|()| graph.push(Node::default()));
        graph.order = vec![inserted, first, last];
        let stored = [1, 1, 2, 0, 4, 2 * dropped.index() as u8, 4];
        let model = Model { graphs: vec![graph], ..Model::default() };
        assert_eq!(remap_dependencies(&stored, &model), Some(vec![1, 1, 1, 2, 4]));
    }
}
