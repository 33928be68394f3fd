//! A map that only grows, for keys from the program's text. A lookup writes to no shared memory.

use std::hash::{BuildHasher, Hash};
use std::iter::successors;
use std::sync::OnceLock;

use foldhash::fast::FixedState;

type Link<K, V> = OnceLock<Box<Node<K, V>>>;

struct Node<K, V> {
    key: K,
    value: V,
    next: Link<K, V>,
}

#[inline]
fn node_at<K, V>(link: &Link<K, V>) -> Option<&Node<K, V>> {
    link.get().map(|node| &**node)
}

pub(crate) struct OnceMap<K, V>([Link<K, V>; 128]);

impl<K, V> Default for OnceMap<K, V> {
    fn default() -> Self {
        Self::new()
    }
}

impl<K, V> OnceMap<K, V> {
    pub const fn new() -> Self {
        Self([const { OnceLock::new() }; _])
    }

    pub fn iter(&self) -> impl Iterator<Item = (&K, &V)> {
        let nodes = |first| successors(node_at(first), |node| node_at(&node.next));
        (self.0.iter().flat_map(nodes)).map(|node| (&node.key, &node.value))
    }
}

impl<K: Copy + Eq + Hash, V> OnceMap<K, V> {
    /// `make` runs under no lock, so two threads may both run it.
    #[inline]
    pub fn get_or_insert_with(&self, key: K, make: impl Fn() -> V) -> &V {
        let mut link = &self.0[FixedState::default().hash_one(key) as usize % self.0.len()];
        loop {
            let node = node_at(link).unwrap_or_else(|| Self::insert(link, key, make()));
            if node.key == key {
                return &node.value;
            }
            link = &node.next;
        }
    }

    #[cold]
    fn insert(link: &Link<K, V>, key: K, value: V) -> &Node<K, V> {
        let next = OnceLock::new();
        link.get_or_init(|| Box::new(Node { key, value, next }))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn threads_that_race_for_a_key_get_one_value() {
        let map = OnceMap::new();
        let fill = |own| Vec::from_iter((0..1000).map(|key| *map.get_or_insert_with(key, || own)));
        let [first, second] = std::thread::scope(|scope| {
            let threads = [1, 2].map(|own| scope.spawn(move || fill(own)));
            threads.map(|thread| thread.join().unwrap())
        });
        assert_eq!(first, second);
        assert_eq!(map.iter().count(), 1000);
    }
}
