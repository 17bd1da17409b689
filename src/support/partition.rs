//! Disjoint sets, whose order depends only on their members.

use std::collections::BTreeMap;

pub struct Partition<T> {
    places: BTreeMap<T, usize>,
    parents: Vec<usize>,
}

impl<T> Default for Partition<T> {
    fn default() -> Self {
        Self { places: BTreeMap::new(), parents: Vec::new() }
    }
}

impl<T: Ord> Partition<T> {
    /// Puts two members, which may be new or the same, into one class.
    pub fn join(&mut self, a: T, b: T) {
        let [a, b] = [a, b].map(|member| {
            let place = *self.places.entry(member).or_insert(self.parents.len());
            self.parents.extend((place == self.parents.len()).then_some(place));
            self.root(place)
        });
        self.parents[a.max(b)] = a.min(b);
    }

    fn root(&mut self, mut place: usize) -> usize {
        while self.parents[place] != place {
            self.parents[place] = self.parents[self.parents[place]];
            place = self.parents[place];
        }
        place
    }

    /// Each class with its members sorted, in the order in which the classes were first named.
    pub fn classes(mut self) -> Vec<Vec<T>> {
        let mut classes = BTreeMap::<usize, Vec<T>>::new();
        for (member, place) in std::mem::take(&mut self.places) {
            classes.entry(self.root(place)).or_default().push(member);
        }
        classes.into_values().collect()
    }
}

#[test]
fn joins_are_transitive() {
    let mut partition = Partition::default();
    [(5, 1), (2, 2), (3, 4), (4, 5)].into_iter().for_each(|(a, b)| partition.join(a, b));
    assert_eq!(partition.classes(), [vec![1, 3, 4, 5], vec![2]]);
}
