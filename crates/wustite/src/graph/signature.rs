//! What a graph does, as bytes that can be compared.

use super::NodeCounts;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum NodeKind {
    Kernel,
    Copy,
    Fill,
    Empty,
    Event,
    Child,
    /// Host calls, allocations, conditionals and the like.
    Other,
}

/// One node as the driver reports it. Its parameters are sorted by what an update may do to them.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Node {
    pub kind: NodeKind,
    /// Whether the fields below say all that the node does. If not, its graph is never shared.
    pub described: bool,
    /// What an update must not change: function, block, shared bytes, launch attributes, copy kinds.
    pub fixed: Vec<u8>,
    /// Grid sizes and copy extents.
    pub extents: Vec<u8>,
    /// Addresses and kernel arguments.
    pub arguments: Vec<u8>,
    /// Incoming edges in the driver's order: the index of the source, and the edge's data.
    pub dependencies: Vec<(usize, [u8; 8])>,
    pub children: Vec<Node>,
}

impl Node {
    pub fn new(kind: NodeKind) -> Self {
        let (fixed, extents, arguments, dependencies, children) = Default::default();
        Self { kind, described: false, fixed, extents, arguments, dependencies, children }
    }
}

/// Two graphs with equal signatures do the same work. The bytes are kept whole, so no hash collision can fold two
/// graphs that differ.
#[derive(Debug, Default, PartialEq, Eq, Hash)]
pub(super) struct Signature {
    /// Topology, edge data and everything fixed: the coarse key.
    pub structure: Vec<u8>,
    /// With `structure`, the exact key.
    pub extents: Vec<u8>,
    arguments: Vec<u8>,
}

impl Signature {
    /// `None` if the graph has a node that cannot be described.
    pub fn of(nodes: &[Node]) -> Option<Self> {
        let mut signature = Self::default();
        signature.append(nodes)?;
        Some(signature)
    }

    fn append(&mut self, nodes: &[Node]) -> Option<()> {
        let order = canonical_order(nodes);
        let mut rank = vec![0; nodes.len()];
        for (position, &index) in order.iter().enumerate() {
            rank[index] = position;
        }
        put_count(&mut self.structure, nodes.len());
        for node in order.into_iter().map(|index| &nodes[index]) {
            if !node.described {
                return None;
            }
            self.structure.push(node.kind as u8);
            put_bytes(&mut self.structure, &node.fixed);
            put_bytes(&mut self.extents, &node.extents);
            put_bytes(&mut self.arguments, &node.arguments);
            put_count(&mut self.structure, node.dependencies.len());
            for (source, data) in &node.dependencies {
                put_count(&mut self.structure, rank[*source]);
                self.structure.extend(data);
            }
            self.append(&node.children)?;
        }
        Some(())
    }
}

/// A topological order that does not depend on how the calls to several streams were interleaved.
///
/// It descends from each sink through dependencies in their order, because that is how `cuGraphExecUpdate` pairs
/// nodes. An order that sorted parallel branches could call two graphs alike whose nodes the driver then crosses.
fn canonical_order(nodes: &[Node]) -> Vec<usize> {
    let mut is_sink = vec![true; nodes.len()];
    for (source, _) in nodes.iter().flat_map(|node| &node.dependencies) {
        is_sink[*source] = false;
    }
    let mut seen = vec![false; nodes.len()];
    let mut order = Vec::with_capacity(nodes.len());
    // An explicit stack: a captured step is one chain, thousands of nodes deep.
    let mut path = Vec::new();
    for sink in (0..nodes.len()).filter(|&index| is_sink[index]) {
        path.push((sink, nodes[sink].dependencies.iter()));
        while let Some((index, dependencies)) = path.last_mut() {
            match dependencies.find(|(source, _)| !seen[*source]) {
                Some(&(source, _)) => {
                    seen[source] = true;
                    path.push((source, nodes[source].dependencies.iter()));
                }
                None => {
                    order.push(*index);
                    path.pop();
                }
            }
        }
    }
    order
}

fn put_count(bytes: &mut Vec<u8>, count: usize) {
    bytes.extend((count as u32).to_le_bytes());
}

fn put_bytes(bytes: &mut Vec<u8>, field: &[u8]) {
    put_count(bytes, field.len());
    bytes.extend(field);
}

impl NodeCounts {
    pub(super) fn add(&mut self, nodes: &[Node]) {
        for node in nodes {
            match node.kind {
                NodeKind::Kernel => self.kernels += 1,
                NodeKind::Copy => self.copies += 1,
                NodeKind::Fill => self.fills += 1,
                NodeKind::Child => self.add(&node.children),
                NodeKind::Empty | NodeKind::Event | NodeKind::Other => self.others += 1,
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn described(kind: NodeKind) -> Node {
        Node { described: true, ..Node::new(kind) }
    }

    fn kernel(function: u8, after: &[usize]) -> Node {
        let dependencies = after.iter().map(|&source| (source, [0; 8])).collect();
        Node { fixed: vec![function], dependencies, ..described(NodeKind::Kernel) }
    }

    fn structure(nodes: &[Node]) -> Vec<u8> {
        Signature::of(nodes).unwrap().structure
    }

    #[test]
    fn the_interleaving_of_streams_does_not_matter() {
        let left_first = [kernel(0, &[]), kernel(1, &[0]), kernel(2, &[0]), kernel(3, &[1, 2])];
        let right_first = [kernel(0, &[]), kernel(2, &[0]), kernel(1, &[0]), kernel(3, &[2, 1])];
        assert_eq!(Signature::of(&left_first), Signature::of(&right_first));
    }

    #[test]
    fn branches_that_the_driver_would_cross_differ() {
        let joined = |order| [kernel(1, &[]), kernel(2, &[]), kernel(3, order)];
        assert_ne!(structure(&joined(&[0, 1])), structure(&joined(&[1, 0])));
    }

    #[test]
    fn edges_their_data_and_children_are_in_the_coarse_key() {
        let chain = vec![kernel(0, &[]), kernel(0, &[0]), kernel(0, &[1])];
        let fan = vec![kernel(0, &[]), kernel(0, &[0]), kernel(0, &[0])];
        let mut programmatic = chain.clone();
        programmatic[2].dependencies[0].1[2] = 1;
        let nested = |children: &[Node]| vec![Node { children: children.to_vec(), ..described(NodeKind::Child) }];
        let graphs = [nested(&chain), nested(&fan), chain, fan, programmatic];
        let keys: std::collections::HashSet<_> = graphs.iter().map(|nodes| structure(nodes)).collect();
        assert_eq!(keys.len(), graphs.len());
    }

    #[test]
    fn bytes_cannot_slide_from_one_node_to_the_next() {
        let pair = |first: &[u8], second: &[u8]| {
            [Node { arguments: first.into(), ..kernel(0, &[]) }, Node { arguments: second.into(), ..kernel(0, &[0]) }]
        };
        assert_ne!(Signature::of(&pair(&[1, 2], &[3])), Signature::of(&pair(&[1], &[2, 3])));
    }

    #[test]
    fn an_undescribed_node_at_any_depth_leaves_no_signature() {
        let child = Node { children: vec![Node::new(NodeKind::Other)], ..described(NodeKind::Child) };
        assert_eq!(Signature::of(&[kernel(0, &[]), child]), None);
    }

    #[test]
    fn a_long_chain_is_walked_in_order() {
        let mut nodes: Vec<_> = (1..200_000).map(|next| kernel(0, &[next])).collect();
        nodes.push(kernel(0, &[]));
        assert!(canonical_order(&nodes).into_iter().eq((0..200_000).rev()));
    }
}
