//! A type's shape, found by watching what its `Deserialize` asks for.
//!
//! Each probe follows one path into the type, notes what is asked for at its end, and fails. So no
//! type is ever handed a value that it might refuse, and none can hide the fields after it. Only
//! the elements of a tuple must be passed in order; `sample` makes values for that.

mod probe;
mod sample;

use std::any::TypeId;
use std::collections::VecDeque;
use std::collections::hash_map::{Entry, HashMap};

use xxhash_rust::xxh3::Xxh3Default;

use super::wire::Names;
use super::{MAX_DEPTH, Value, unless_it_panics};
use probe::Probe;
use sample::Choices;

/// Longer tuples are arrays, whose elements are all alike.
const MAX_TUPLE_ELEMENTS: usize = 32;

/// What a `Deserialize` asked for.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
enum Shape {
    Scalar(&'static str),
    /// An option, newtype or sequence.
    Wrapper(&'static str),
    Tuple(usize),
    Map,
    Struct(Names),
    Enum(Names),
}

/// One step of a path.
#[derive(Clone)]
enum Step {
    /// Into a field or variant.
    Name(&'static str),
    /// Into the element at this position, past the ones before it, which are made from these choices.
    Position(usize, Choices),
}

impl Shape {
    /// This text is hashed, so it is part of the stored format.
    fn describe(self) -> String {
        match self {
            Self::Scalar(kind) | Self::Wrapper(kind) => kind.to_owned(),
            Self::Tuple(len) => format!("tuple {len}"),
            Self::Map => "map".to_owned(),
            Self::Struct(names) => format!("struct{}", listed(names)),
            Self::Enum(names) => format!("enum{}", listed(names)),
        }
    }

    fn steps(self) -> Vec<Step> {
        let positions = match self {
            Self::Struct(names) | Self::Enum(names) => {
                return sorted(names).into_iter().map(Step::Name).collect();
            }
            Self::Scalar(_) => 0,
            Self::Wrapper(_) => 1,
            Self::Map => 2,
            Self::Tuple(len) => len.min(MAX_TUPLE_ELEMENTS),
        };
        (0..positions)
            .map(|position| Step::Position(position, Choices::default()))
            .collect()
    }
}

/// Fields are stored by name, so their order is no part of the shape.
fn sorted(names: Names) -> Vec<&'static str> {
    let mut names = names.to_vec();
    names.sort_unstable();
    names
}

fn listed(names: Names) -> String {
    let names = sorted(names).into_iter();
    names
        .map(|name| format!(" {}:{name}", name.len()))
        .collect()
}

/// What a probe found at the end of its path.
struct Finding {
    shape: Shape,
    /// Tells `Page<A>` from `Page<B>`. It differs between builds, so it is compared, never hashed.
    visitor: TypeId,
}

/// A hash of the names of `V`'s fields and variants, and of the kinds of its scalars, at every
/// depth. It is the same in every build, and takes one probe for each field of each distinct type.
pub(crate) fn fingerprint<V: Value>() -> u64 {
    hash_shape(|probe| drop(V::deserialize(probe)))
}

fn hash_shape(deserialize: fn(Probe<'_>)) -> u64 {
    let mut hasher = Xxh3Default::new();
    let mut ordinals = HashMap::new();
    // Breadth first, so that each type is explored where its path is shortest.
    let mut paths = VecDeque::from([Vec::new()]);
    while let Some(mut path) = paths.pop_front() {
        let next_ordinal = ordinals.len();
        let line = match follow(&mut path, deserialize) {
            None => "unknown".to_owned(),
            Some(Finding {
                shape: shape @ Shape::Scalar(_),
                ..
            }) => shape.describe(),
            Some(Finding { shape, visitor }) => match ordinals.entry((visitor, shape)) {
                Entry::Occupied(seen) => format!("as {}", seen.get()),
                Entry::Vacant(unseen) => {
                    unseen.insert(next_ordinal);
                    if path.len() <= MAX_DEPTH {
                        let steps = shape.steps().into_iter();
                        paths.extend(steps.map(|step| [&path[..], &[step]].concat()));
                    }
                    shape.describe()
                }
            },
        };
        hasher.update(line.as_bytes());
        hasher.update(b"\n");
    }
    hasher.digest()
}

/// Probes `path`, revising the samples of its last step until the type accepts them.
fn follow(path: &mut [Step], deserialize: fn(Probe<'_>)) -> Option<Finding> {
    loop {
        let mut finding = None;
        unless_it_panics(|| deserialize(Probe::new(path, &mut finding)));
        let revised = match (&finding, path.last_mut()) {
            (None, Some(Step::Position(_, choices))) => choices.revise(),
            _ => false,
        };
        if !revised {
            return finding;
        }
    }
}
