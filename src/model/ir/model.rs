//! A whole file: its graphs, the ways into them, and what travels with them.

use std::ops::{Index, IndexMut};

use bytes::Bytes;

use super::{Graph, GraphId, ValueId};
use crate::model::schema::{ExternalBuffer, ExternalBufferGroup};

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Model {
    pub graphs: Vec<Graph>,
    pub signatures: Vec<Signature>,
    pub description: Option<String>,
    pub metadata: Vec<Metadata>,
    /// Metadata in the form that predates names.
    pub unnamed_metadata: Vec<Bytes>,
    /// A zip archive of labels and the like, which follows the flatbuffer.
    pub attachments: Option<Bytes>,
    pub external_buffers: Vec<ExternalBuffer>,
    pub external_buffer_groups: Vec<ExternalBufferGroup>,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Metadata {
    pub name: String,
    pub data: Bytes,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Signature {
    pub key: String,
    pub graph: GraphId,
    pub inputs: Vec<Port>,
    pub outputs: Vec<Port>,
}

/// An input or output under the name that callers know it by.
#[derive(Clone, Debug, PartialEq)]
pub struct Port {
    pub name: String,
    pub value: ValueId,
}

/// A graph that users call. Its ports are in the graph's own order, and have distinct names.
#[derive(Clone, Debug, PartialEq)]
pub struct Entry {
    /// The signature's key; empty for a file without signatures.
    pub key: String,
    pub graph: GraphId,
    pub inputs: Vec<Port>,
    pub outputs: Vec<Port>,
}

impl Model {
    pub fn graphs(&self) -> impl DoubleEndedIterator<Item = (GraphId, &Graph)> + Clone {
        self.graphs.iter().enumerate().map(|(index, graph)| (GraphId::new(index), graph))
    }

    /// One entry for each signature, or the first graph if there are none.
    pub fn entries(&self) -> Vec<Entry> {
        let unsigned = Signature {
            key: String::new(),
            graph: GraphId::new(0),
            inputs: vec![],
            outputs: vec![],
        };
        let signatures =
            if self.signatures.is_empty() { &[unsigned][..] } else { &self.signatures };
        let entry = |signature: &Signature| {
            let graph = &self[signature.graph];
            Entry {
                key: signature.key.clone(),
                graph: signature.graph,
                inputs: ports(graph, &graph.inputs, &signature.inputs),
                outputs: ports(graph, &graph.outputs, &signature.outputs),
            }
        };
        signatures.iter().map(entry).collect()
    }

    pub fn metadata(&self, name: &str) -> Option<&Bytes> {
        self.metadata.iter().find(|entry| entry.name == name).map(|entry| &entry.data)
    }

    /// `root` and every graph that it can call, each once.
    pub fn reachable(&self, root: GraphId) -> Vec<GraphId> {
        let mut seen = vec![false; self.graphs.len()];
        let mut found = vec![];
        let mut next = vec![root];
        while let Some(graph) = next.pop() {
            if !std::mem::replace(&mut seen[graph.index()], true) {
                found.push(graph);
                next.extend(self[graph].nodes().flat_map(|(_, node)| node.callees()));
            }
        }
        found
    }
}

fn ports(graph: &Graph, values: &[ValueId], signed: &[Port]) -> Vec<Port> {
    let mut names = std::collections::HashMap::<_, Vec<&str>>::new();
    signed.iter().rev().for_each(|port| names.entry(port.value).or_default().push(&port.name));
    let mut taken = std::collections::HashSet::new();
    let port = |(position, &value): (usize, &ValueId)| {
        let mut name =
            names.get_mut(&value).and_then(Vec::pop).unwrap_or(&graph[value].name).to_owned();
        while name.is_empty() || !taken.insert(name.clone()) {
            name = format!("{name}_{position}");
        }
        Port { name, value }
    };
    values.iter().enumerate().map(port).collect()
}

impl Index<GraphId> for Model {
    type Output = Graph;

    fn index(&self, id: GraphId) -> &Graph {
        &self.graphs[id.index()]
    }
}

impl IndexMut<GraphId> for Model {
    fn index_mut(&mut self, id: GraphId) -> &mut Graph {
        &mut self.graphs[id.index()]
    }
}
