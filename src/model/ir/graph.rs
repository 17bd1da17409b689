//! One subgraph, and the edits that can be made to it.

use std::ops::{Index, IndexMut};

use smallvec::SmallVec;

use super::{Node, NodeId, Value, ValueId};

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Graph {
    pub name: Option<String>,
    pub inputs: Vec<ValueId>,
    pub outputs: Vec<ValueId>,
    /// The live nodes, in execution order.
    pub order: Vec<NodeId>,
    pub debug_metadata_index: Option<i32>,
    values: Vec<Value>,
    nodes: Vec<Node>,
}

impl Graph {
    pub fn add_value(&mut self, value: Value) -> ValueId {
        self.values.push(value);
        ValueId::new(self.values.len() - 1)
    }

    /// Adds a node at the end of the order.
    pub fn push(&mut self, node: Node) -> NodeId {
        self.nodes.push(node);
        let id = NodeId::new(self.nodes.len() - 1);
        self.order.push(id);
        id
    }

    /// Rebuilds the order. `visit` gets each node in turn and says whether to keep it; the nodes
    /// that it pushes go before that one.
    pub fn rewrite<E>(
        &mut self,
        mut visit: impl FnMut(&mut Self, NodeId) -> Result<bool, E>,
    ) -> Result<(), E> {
        for id in std::mem::take(&mut self.order) {
            if visit(self, id)? {
                self.order.push(id);
            }
        }
        Ok(())
    }

    /// The live nodes, in execution order.
    pub fn nodes(&self) -> impl DoubleEndedIterator<Item = (NodeId, &Node)> + Clone {
        self.order.iter().map(|&id| (id, &self[id]))
    }

    /// Every value, live or not.
    pub fn values(&self) -> impl DoubleEndedIterator<Item = (ValueId, &Value)> + ExactSizeIterator {
        self.values.iter().enumerate().map(|(index, value)| (ValueId::new(index), value))
    }

    /// One more than the largest value id, for tables indexed by id.
    pub fn value_count(&self) -> usize {
        self.values.len()
    }

    /// One more than the largest node id, for tables indexed by id.
    pub fn node_count(&self) -> usize {
        self.nodes.len()
    }

    /// For each value, whether a border, a live node or a live value's quantization names it.
    pub fn live_values(&self) -> Vec<bool> {
        let mut live = vec![false; self.values.len()];
        let named = self.nodes().flat_map(|(_, node)| {
            node.operands().chain(node.outputs.iter().chain(&node.intermediates).copied())
        });
        for id in named.chain(self.inputs.iter().chain(&self.outputs).copied()) {
            live[id.index()] = true;
            for parameter in self[id].quantization.iter().flat_map(|q| q.parameter_values()) {
                live[parameter.index()] = true;
            }
        }
        live
    }

    /// What users call a node: the name of its first output.
    pub fn name_of(&self, node: &Node) -> &str {
        node.outputs.first().map_or("", |&output| &self[output].name)
    }

    /// A node as error messages name it.
    pub fn describe(&self, node: &Node) -> String {
        format!("{} `{}`", node.kind(), self.name_of(node))
    }

    pub fn links(&self) -> Links {
        let mut links = Links { edges: vec![Edge::default(); self.values.len()] };
        for (id, node) in self.nodes() {
            node.operands().for_each(|input| links.edges[input.index()].readers.push(id));
            node.outputs.iter().for_each(|output| links.edges[output.index()].producer = Some(id));
        }
        self.outputs.iter().for_each(|output| links.edges[output.index()].is_output = true);
        links
    }
}

macro_rules! index_by {
    ($id:ty, $field:ident, $item:ty) => {
        impl Index<$id> for Graph {
            type Output = $item;

            fn index(&self, id: $id) -> &$item {
                &self.$field[id.index()]
            }
        }

        impl IndexMut<$id> for Graph {
            fn index_mut(&mut self, id: $id) -> &mut $item {
                &mut self.$field[id.index()]
            }
        }
    };
}

index_by!(ValueId, values, Value);
index_by!(NodeId, nodes, Node);

/// Who writes and who reads each value, as of the call to [`Graph::links`].
pub struct Links {
    edges: Vec<Edge>,
}

#[derive(Clone, Default)]
struct Edge {
    producer: Option<NodeId>,
    readers: SmallVec<[NodeId; 2]>,
    is_output: bool,
}

impl Links {
    pub fn producer(&self, value: ValueId) -> Option<NodeId> {
        self.edges.get(value.index())?.producer
    }

    /// In execution order. A node that reads the value twice is listed twice.
    pub fn readers(&self, value: ValueId) -> &[NodeId] {
        self.edges.get(value.index()).map_or(&[], |edge| &edge.readers)
    }

    pub fn is_output(&self, value: ValueId) -> bool {
        self.edges.get(value.index()).is_some_and(|edge| edge.is_output)
    }

    /// The one node that reads the value, if nothing else does and the graph does not return it.
    pub fn sole_reader(&self, value: ValueId) -> Option<NodeId> {
        match self.readers(value) {
            &[reader] if !self.is_output(value) => Some(reader),
            _ => None,
        }
    }
}
